// SPDX-License-Identifier: GPL-2.0

//! Measures the host memory of a few objects, outside any session and whatever `account=` says.

use super::{allocations_per_object, recorder::PAGE, MemoryProbe};
use crate::{
    ib::Port,
    ledger::{
        allocations::{AllocationLedger, AllocationProbe},
        warnings::Warnings,
        KnownLeaks, Scope,
    },
    report::Run,
    util::error::DetailedError,
};
use kernel::prelude::*;

/// A memory ledger that is only read, and never judged.
pub(crate) struct MemoryMeter {
    ledger: AllocationLedger<MemoryProbe>,
    /// Many warnings come only once, so the run itself would miss one that a sample sets off.
    warnings: Warnings,
}

impl MemoryMeter {
    /// Attaches the probes, with room for `objects` that take at most `bytes` together.
    pub(crate) fn open(port: Port<'_>, objects: u64, bytes: u64) -> Result<Self, DetailedError> {
        let for_objects = objects.saturating_mul(allocations_per_object(port) as u64);
        // A page of a queue can come with an allocation that describes it.
        let allocations = for_objects.saturating_add(bytes / PAGE * 2);
        let scope = Scope::for_callers(port.device())?;
        let warnings = Warnings::attach(&scope)?;
        let probe = MemoryProbe::attach(&scope, allocations as usize)?;
        Ok(Self {
            warnings,
            ledger: AllocationLedger::new(probe, &KnownLeaks::default())?,
        })
    }

    /// Calls `work`, and counts what it allocates.
    pub(crate) fn charge<T>(&self, work: impl FnOnce() -> T) -> T {
        self.ledger.probe().recorder.scope.within(work)
    }

    /// Returns the bytes that were counted and are still allocated. Fails if some were missed.
    pub(crate) fn bytes(&mut self) -> Result<u64> {
        if self.ledger.probe().tracker().lost() > 0 {
            return Err(EOVERFLOW);
        }
        Ok(self.ledger.current_amount()?.bytes)
    }

    /// Records what the kernel has reported as a bug since the probes were attached.
    pub(crate) fn record_warnings(&self, run: &mut Run) -> Result {
        self.warnings.record(run)
    }
}
