// SPDX-License-Identifier: GPL-2.0

//! DMA allocations and mappings for the device that are made in scope, and undone from anywhere.
//!
//! The scope is what keeps out the Ethernet traffic of the same PCI function.

use super::{
    analysis::{fill::Suspects, shortage::Evidence, Assessment, Stage},
    scope::Scope,
    sites::{Exclusions, Sites},
    tracker::Tracker,
    Ledger, RunSummary, Setup,
};
use crate::{
    ib::Port,
    report::{Fraction, Kind, Record, Run},
    trace::{Attached, Context, Event, Hooks, Listener},
    util::error::DetailedError,
};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use kernel::{prelude::*, sync::Arc};

/// Room for the mappings of one object. A queue can have one for each page.
pub(super) const PER_OBJECT: usize = 48;

/// The DMA API keeps nothing for itself that its tracepoints show.
const EXCLUSIONS: Exclusions = Exclusions {
    callers: &[],
    page_users: &[],
    likely: |_| false,
    other: |_| false,
};

struct Probe {
    device: u64,
    scope: Arc<Scope>,
    tracker: Tracker,
    /// Mappings and allocations that have failed in this interval.
    failures: AtomicU64,
}

impl Listener for Probe {
    const HOOKS: Hooks = Hooks::Dma;

    #[inline(always)]
    fn event(&self, context: Context, event: Event) {
        // 0 is a DMA address like any other, and no key.
        let key = |address: u64| address.wrapping_add(1);
        match event {
            Event::Mapped(space, it) if it.device == self.device && self.scope.has(context) => {
                // The tracepoints name no caller, so mappings are sorted by size until one is
                // suspect.
                let site = it.size as usize;
                self.tracker
                    .allocated(key(it.address), space, site, it.size);
            }
            Event::MapFailed(device) if device == self.device && self.scope.has(context) => {
                self.failures.fetch_add(1, Relaxed);
            }
            Event::Unmapped(it) if it.device == self.device => {
                self.tracker.freed(key(it.address));
            }
            _ => (),
        }
    }
}

struct Dma {
    probe: Attached<Probe>,
    sites: Sites,
}

pub(super) fn absent(port: Port<'_>) -> Option<&'static str> {
    let device = port.device().dma_device();
    device.is_none().then_some("the driver does no DMA")
}

pub(super) fn open(setup: &Setup<'_>) -> Result<KBox<dyn Ledger>, DetailedError> {
    let probe = Probe {
        device: setup.port.device().dma_device().ok_or(ENODEV)?,
        scope: setup.scope.clone(),
        tracker: Tracker::new(
            setup.port.device(),
            setup.plan.room().saturating_mul(PER_OBJECT),
        )?,
        failures: AtomicU64::new(0),
    };
    let sites = Sites::new(&EXCLUSIONS, setup.known_leaks.clone())?;
    let probe = Attached::new(probe)?;
    Ok(KBox::new(Dma { probe, sites }, GFP_KERNEL)?)
}

impl Ledger for Dma {
    fn begin(&mut self, _: Port<'_>, interval: usize) -> Result {
        self.probe.tracker.begin(interval);
        self.probe.failures.store(0, Relaxed);
        Ok(())
    }

    fn peak(&mut self, _: Port<'_>, objects: u64, cost: &mut Record) -> Result {
        let amount = self.sites.peak(&self.probe.tracker)?;
        cost.set("dma_bytes", Fraction(amount.bytes, objects))
    }

    fn evidence(&self, evidence: &mut Evidence) {
        evidence.failed_mappings = Some(self.probe.failures.load(Relaxed));
    }

    fn interval(&mut self, _: Port<'_>, stage: &Stage) -> Result {
        self.sites.interval(&self.probe.tracker, stage)
    }

    fn idle(&mut self, _: Port<'_>) -> Result<bool> {
        self.sites.idle(&self.probe.tracker)
    }

    fn settle(&mut self) {
        self.sites.settle();
    }

    fn is_spent(&self, budget: u64) -> bool {
        self.sites.is_spent(&self.probe.tracker, budget)
    }

    fn assessment(&self, stage: &Stage) -> Assessment {
        self.sites.assessment(&self.probe.tracker, stage)
    }

    fn mark_suspects(&mut self, stage: &Stage) {
        self.sites.mark_suspects(stage);
    }

    fn read_suspects(&self, _: Port<'_>, budget: u64, suspects: &mut Suspects) -> Result {
        self.sites
            .read_suspects(&self.probe.tracker, budget, suspects)
    }

    fn extend_warm_up(&mut self) {
        self.sites.extend_warm_up(&self.probe.tracker);
    }

    fn is_exact(&self, stage: &Stage) -> bool {
        self.sites.is_exact(stage)
    }

    fn row(&self, interval: usize, row: &mut Record) -> Result {
        row.set("kept_dma", self.sites.kept(interval).map(|it| it.bytes))
    }

    fn conclude(&self, summary: &RunSummary<'_>, run: &mut Run) -> Result {
        let tracker = &self.probe.tracker;
        self.sites.conclude(tracker, Kind::Dma, summary, run)
    }
}
