// SPDX-License-Identifier: GPL-2.0

//! Kernel warnings and oopses raised during a run.

use super::{scope::Scope, stacks::Stacks, Course, Ledger, Setup};
use crate::{
    probe::{
        stack::{self, Frames},
        Attached, Context, Event, Hooks, Listener,
    },
    refusal::Refusal,
    report::{record, Finding, Kind, Run},
    sys,
    text::Text,
    verbs::Port,
    verdict::{Stage, Standing},
};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use kernel::{prelude::*, sync::Arc};

/// The most distinct stacks of each sort.
const STACKS: usize = 8;
/// The modules that do the work of a run, besides the driver.
const RDMA_MODULES: &[&str] = &["ib_core", "ib_cm", "iw_cm", "rdma_cm", "rdmavt"];

struct Probe {
    scope: Arc<Scope>,
    in_scope: Stacks,
    elsewhere: Stacks,
    oopses: Stacks,
    count: AtomicU64,
}

impl Listener for Probe {
    const HOOKS: Hooks = Hooks::Warnings;

    fn event(&self, context: Context, event: Event) {
        let (Event::Warned(site) | Event::Oopsed(site)) = event else {
            return;
        };
        let frames = stack::capture(site);
        if matches!(event, Event::Oopsed(_)) {
            self.oopses.save(&frames);
        }
        match self.scope.has(context) {
            true => self.in_scope.save(&frames),
            false => self.elsewhere.save(&frames),
        };
        self.count.fetch_add(1, Relaxed);
    }
}

struct Warnings {
    probe: Attached<Probe>,
    driver: Text,
    warned_before: bool,
}

pub(super) fn open(setup: &Setup<'_>) -> Result<KBox<dyn Ledger>, Refusal> {
    let warnings = Warnings {
        driver: setup.port.device().driver()?,
        warned_before: sys::has_warned(),
        probe: Attached::new(Probe {
            scope: setup.scope.clone(),
            in_scope: Stacks::new(STACKS)?,
            elsewhere: Stacks::new(STACKS)?,
            oopses: Stacks::new(STACKS)?,
            count: AtomicU64::new(0),
        })?,
    };
    Ok(KBox::new(warnings, GFP_KERNEL)?)
}

impl Warnings {
    /// Returns each stack, and whether it has to do with the run.
    fn all(&self) -> impl Iterator<Item = (Frames, bool)> + '_ {
        let elsewhere = self.probe.elsewhere.all();
        let elsewhere = elsewhere.map(|frames| (frames, self.is_rdma(&frames)));
        Iterator::chain(self.probe.in_scope.all().map(|it| (it, true)), elsewhere)
    }

    fn is_rdma(&self, frames: &Frames) -> bool {
        let symbols = stack::symbols(frames).unwrap_or_default();
        let mut modules = symbols.iter().filter_map(|symbol| stack::module(symbol));
        modules.any(|it| it == &*self.driver || RDMA_MODULES.contains(&it))
    }
}

impl Ledger for Warnings {
    fn lap(&mut self, _: Port<'_>, _: &Stage) -> Result {
        Ok(())
    }

    fn idle(&mut self, _: Port<'_>) -> Result<bool> {
        Ok(false)
    }

    fn standing(&self, _: &Stage) -> Standing {
        let standings = self.all().map(|(_, ours)| match ours {
            true => Standing::Faulty,
            false => Standing::Unclear,
        });
        standings.fold(Standing::Clear, Standing::max)
    }

    fn conclude(&self, _: &Course<'_>, run: &mut Run) -> Result {
        for (frames, ours) in self.all() {
            let symbols = stack::symbols(&frames)?;
            let place = symbols.first().map_or("an unknown place", |it| it);
            let oopsed = self.probe.oopses.all().any(|it| it == frames);
            let what = if oopsed { "oopsed" } else { "warned" };
            if !ours {
                run.doubt(format_args!(
                    "the kernel {what} at {place}, with no sign that the run caused it; see dmesg"
                ))?;
                continue;
            }
            let finding = Finding::new(
                Kind::KernelWarning,
                format_args!("the kernel {what} at {place}; dmesg has its message"),
            )?;
            let facts = record! { "oops": oopsed, "all_warnings": self.probe.count.load(Relaxed) }?;
            run.find(finding.with_facts(facts).with_stack(symbols))?;
        }
        if self.warned_before {
            run.note("the kernel has warned before, and a WARN_ONCE does not fire twice")?;
        }
        Ok(())
    }
}
