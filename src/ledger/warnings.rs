// SPDX-License-Identifier: GPL-2.0

//! The warnings ledger: what the kernel reports as a bug during a run, in a warning, an oops, a
//! log message or a taint.

use super::{
    analysis::{Assessment, RunState},
    BoxedLedger, Ledger, RunSummary, Scope, Setup,
};
use crate::{
    report::{record, Finding, Kind, Run},
    trace::{
        code_map::Role, stack, Attached, Context, Event, EventHandler, Hooks, StackDepot, Taint,
    },
    util::{
        error::DetailedError,
        text::{Named, Text},
    },
};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use kernel::{prelude::*, sync::Arc};

/// The most distinct stacks for each type of report.
const MAX_STACKS: usize = 8;

/// The stacks of one type of report.
struct ReportStacks {
    in_scope: StackDepot,
    elsewhere: StackDepot,
}

impl ReportStacks {
    fn new() -> Result<Self> {
        Ok(Self {
            in_scope: StackDepot::new(MAX_STACKS)?,
            elsewhere: StackDepot::new(MAX_STACKS)?,
        })
    }
}

struct WarningProbe {
    scope: Arc<Scope>,
    oopses: ReportStacks,
    warnings: ReportStacks,
    messages: ReportStacks,
    /// The oopses and warnings. Each logs a message too.
    count: AtomicU64,
    message_count: AtomicU64,
}

impl EventHandler for WarningProbe {
    const HOOKS: Hooks = Hooks::Warnings;

    fn handle(&self, context: Context, event: Event) {
        let (stacks, count, site) = match event {
            Event::Oopsed(site) => (&self.oopses, &self.count, site),
            Event::Warned(site) => (&self.warnings, &self.count, site),
            Event::LoggedBug => (&self.messages, &self.message_count, 0),
            _ => return,
        };
        let stacks = if self.scope.contains(context) {
            &stacks.in_scope
        } else {
            &stacks.elsewhere
        };
        // The module may be gone by the time of the report.
        let code = &self.scope.code.map;
        stacks.save(&stack::capture(site).map(|frame| code.stable(frame)));
        count.fetch_add(1, Relaxed);
    }
}

#[derive(Clone, Copy, PartialEq)]
enum ReportType {
    Oops,
    Warning,
    Message,
}

/// One place at which the kernel reported a bug.
struct BugReport {
    report_type: ReportType,
    stack: KVVec<Text>,
    /// Whether it came from the run's scope, or from the driver or the RDMA core in any context.
    is_ours: bool,
}

impl BugReport {
    /// Returns the function that the report is about.
    fn function(&self) -> &str {
        stack::function(stack::owner(&self.stack))
    }
}

pub(super) struct Warnings {
    probe: Attached<WarningProbe>,
    taints_before: KVec<Taint>,
}

pub(super) fn open(setup: &Setup<'_>) -> Result<BoxedLedger, DetailedError> {
    Ok(KBox::new(Warnings::attach(setup.scope)?, GFP_KERNEL)?)
}

impl Warnings {
    /// Starts to watch for reports. Those from `scope` are the run's.
    pub(super) fn attach(scope: &Arc<Scope>) -> Result<Self, DetailedError> {
        let probe = Attached::new(WarningProbe {
            scope: scope.clone(),
            oopses: ReportStacks::new()?,
            warnings: ReportStacks::new()?,
            messages: ReportStacks::new()?,
            count: AtomicU64::new(0),
            message_count: AtomicU64::new(0),
        })?;
        // After attaching, so that no new taint comes from a report that was missed.
        let mut taints_before = KVec::new();
        for &taint in Taint::ALL.iter().filter(|taint| taint.is_set()) {
            taints_before.push(taint, GFP_KERNEL)?;
        }
        Ok(Self {
            probe,
            taints_before,
        })
    }

    fn reports(&self) -> Result<KVVec<BugReport>> {
        let mut reports = KVVec::<BugReport>::new();
        for (report_type, stacks) in [
            (ReportType::Oops, &self.probe.oopses),
            (ReportType::Warning, &self.probe.warnings),
            (ReportType::Message, &self.probe.messages),
        ] {
            let in_scope = stacks.in_scope.all().map(|frames| (frames, true));
            let elsewhere = stacks.elsewhere.all().map(|frames| (frames, false));
            for (frames, is_in_scope) in Iterator::chain(in_scope, elsewhere) {
                let mut stack = self.probe.scope.code.map.symbols(&frames)?;
                if report_type == ReportType::Message {
                    drop_logging_frames(&mut stack);
                }
                let report = BugReport {
                    report_type,
                    is_ours: is_in_scope || self.is_rdma(&stack),
                    stack,
                };
                // Oopses and warnings log messages too.
                let is_repeat = report_type == ReportType::Message
                    && reports.iter().any(|known| {
                        known.is_ours == report.is_ours && known.function() == report.function()
                    });
                if !is_repeat {
                    reports.push(report, GFP_KERNEL)?;
                }
            }
        }
        Ok(reports)
    }

    /// Records a finding for each report that is the run's. Any other makes the run inconclusive.
    pub(super) fn record(&self, run: &mut Run) -> Result {
        for report in self.reports()? {
            let innermost = report
                .stack
                .first()
                .map_or("an unknown place", |frame| frame);
            let (what, place) = match report.report_type {
                ReportType::Oops => ("oopsed", innermost),
                ReportType::Warning => ("warned", innermost),
                ReportType::Message => ("reported a bug", stack::owner(&report.stack)),
            };
            if !report.is_ours {
                run.mark_inconclusive(format_args!(
                    "the kernel {what} at {place}, with no sign that the run caused it; see dmesg"
                ))?;
                continue;
            }
            let finding = Finding::new(
                Kind::KernelWarning,
                format_args!("the kernel {what} at {place}; dmesg has its message"),
            )?;
            let facts = record! {
                "oops": report.report_type == ReportType::Oops,
                "all_warnings": self.count(),
            }?;
            run.find(finding.with_facts(facts).with_stack(report.stack))?;
        }
        if let Some(taint) = self.unexplained_taint() {
            let finding = Finding::new(
                Kind::KernelWarning,
                format_args!("the kernel gained the taint {taint} during the run; see dmesg"),
            )?;
            run.find(finding.with_facts(record! { "oops": false, "taint": taint.name() }?))?;
        }
        Ok(())
    }

    fn is_rdma(&self, symbols: &[Text]) -> bool {
        let mut modules = symbols.iter().filter_map(|symbol| stack::module(symbol));
        let scope = &self.probe.scope;
        modules.any(|module| match scope.code.map.role_of(module) {
            Some(Role::Provider) => true,
            Some(Role::Consumer) => scope.is_track(),
            _ => false,
        })
    }

    /// Returns a taint that the kernel has gained with no report to explain it.
    fn unexplained_taint(&self) -> Option<Taint> {
        let mut taints = Taint::ALL.iter().copied();
        let new = taints.find(|taint| taint.is_set() && !self.taints_before.contains(taint));
        // A report is logged before it taints the kernel.
        new.filter(|_| self.count() == 0)
    }

    fn count(&self) -> u64 {
        let probe = &self.probe;
        // Not their sum, since an oops or a warning is counted in both.
        probe
            .count
            .load(Relaxed)
            .max(probe.message_count.load(Relaxed))
    }
}

/// Removes the innermost frames, which are those of `printk`.
fn drop_logging_frames(stack: &mut KVVec<Text>) {
    let is_logging = |symbol: &&Text| {
        let function = stack::function(symbol);
        function.contains("printk") || function.starts_with("trace_")
    };
    let logging = stack.iter().take_while(is_logging).count();
    stack.rotate_left(logging);
    stack.truncate(stack.len() - logging);
}

impl<D> Ledger<D> for Warnings {
    fn assess(&self, _: &RunState) -> Assessment {
        if self.unexplained_taint().is_some() {
            Assessment::Fail
        } else if self.count() == 0 {
            Assessment::Pass
        } else if self
            .reports()
            .is_ok_and(|all| all.iter().any(|report| report.is_ours))
        {
            Assessment::Fail
        } else {
            Assessment::Inconclusive
        }
    }

    fn report_findings(&self, _: &RunSummary<'_>, run: &mut Run) -> Result {
        self.record(run)?;
        if self.taints_before.contains(&Taint::Warn) {
            run.note("the kernel has warned before, and a WARN_ONCE does not fire twice")?;
        }
        Ok(())
    }
}
