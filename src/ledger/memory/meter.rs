// SPDX-License-Identifier: GPL-2.0

//! Measures the host memory of a few objects, outside any audit and whatever `account=` says.

use super::{per_object, Probe, EXCLUSIONS, PAGE};
use crate::{
    ib::Port,
    ledger::{scope::Scope, sites::Sites, tracker::Tracker, warnings::Warnings, KnownLeaks},
    report::Run,
    trace::Attached,
    util::error::DetailedError,
};
use core::sync::atomic::AtomicU64;
use kernel::prelude::*;

/// The probes of the memory ledger, without its judge.
pub(crate) struct Meter {
    probe: Attached<Probe>,
    /// Many warnings come only once, so the run itself would miss one that a sample sets off.
    warnings: Warnings,
    sites: Sites,
}

impl Meter {
    /// Attaches the probes, with room for `objects` that take at most `bytes` together.
    pub(crate) fn open(port: Port<'_>, objects: u64, bytes: u64) -> Result<Self, DetailedError> {
        // A page of a queue can come with an allocation that describes it.
        let for_objects = objects.saturating_mul(per_object(port) as u64);
        let allocations = for_objects.saturating_add(bytes / PAGE * 2);
        let probe = Probe {
            scope: Scope::new(1)?,
            tracker: Tracker::new(port.device(), allocations as usize)?,
            failures: AtomicU64::new(0),
        };
        Ok(Self {
            sites: Sites::new(&EXCLUSIONS, KnownLeaks::default())?,
            warnings: Warnings::attach(port, &probe.scope)?,
            probe: Attached::new(probe)?,
        })
    }

    /// Calls `work`, and counts what it allocates.
    pub(crate) fn charge<T>(&self, work: impl FnOnce() -> T) -> T {
        self.probe.scope.within(work)
    }

    /// Returns the bytes that were counted and are still allocated. Fails if some were missed.
    pub(crate) fn bytes(&mut self) -> Result<u64> {
        if self.probe.tracker.lost() > 0 {
            return Err(EOVERFLOW);
        }
        Ok(self.sites.peak(&self.probe.tracker)?.bytes)
    }

    /// Records what the kernel has reported as a bug since the probes were attached.
    pub(crate) fn record_warnings(&self, run: &mut Run) -> Result {
        self.warnings.record(run)
    }
}
