// SPDX-License-Identifier: GPL-2.0

//! The DMA ledger: allocations and mappings for the device, made in scope and undone from anywhere.
//!
//! The scope is what keeps out the Ethernet traffic of the same PCI function.

use super::{
    allocations::{tracker::Tracker, AllocationLedger, AllocationProbe, Amount, Exclusions},
    analysis::shortage::Evidence,
    BoxedLedger, Scope, Setup,
};
use crate::{
    ib::Port,
    report::{Fraction, Kind, Record},
    trace::{Attached, Context, Event, EventHandler, Hooks},
    util::error::DetailedError,
};
use kernel::{prelude::*, sync::Arc};

/// Room for the mappings of one object. A queue can have one for each page.
pub(super) const MAPPINGS_PER_OBJECT: usize = 48;

struct DmaProbe {
    /// The address of the `struct device`.
    device: u64,
    scope: Arc<Scope>,
    tracker: Tracker,
}

pub(super) fn absent(port: Port<'_>) -> Option<&'static str> {
    let device = port.device().dma_device();
    device.is_none().then_some("the driver does no DMA")
}

pub(super) fn open(setup: &Setup<'_>) -> Result<BoxedLedger, DetailedError> {
    let device = setup.port.device();
    let mappings = setup
        .plan
        .table_objects()
        .saturating_mul(MAPPINGS_PER_OBJECT);
    let probe = Attached::new(DmaProbe {
        device: device.dma_device().ok_or(ENODEV)?,
        scope: setup.scope.clone(),
        tracker: Tracker::new(mappings, device.text_ranges())?,
    })?;
    let ledger = AllocationLedger::new(probe, setup.known_leaks)?;
    Ok(KBox::new(ledger, GFP_KERNEL)?)
}

impl EventHandler for DmaProbe {
    const HOOKS: Hooks = Hooks::Dma;

    #[inline(always)]
    fn handle(&self, context: Context, event: Event) {
        // 0 is a valid DMA address, but marks an empty slot in the table.
        let key = |address: u64| address.wrapping_add(1);
        let is_ours = |device: u64| device == self.device && self.scope.contains(context);
        match event {
            Event::Mapped(allocator, mapping) if is_ours(mapping.device) => {
                // The tracepoints name no caller, so the size stands in for the site.
                let site = mapping.size as usize;
                self.tracker
                    .allocated(key(mapping.address), allocator, site, mapping.size);
            }
            Event::MapFailed(device) if is_ours(device) => self.tracker.failed(),
            Event::Unmapped(mapping) if mapping.device == self.device => {
                self.tracker.freed(key(mapping.address));
            }
            _ => (),
        }
    }
}

impl AllocationProbe for Attached<DmaProbe> {
    const KIND: Kind = Kind::Dma;
    // The DMA API keeps nothing for itself that its tracepoints show.
    const EXCLUSIONS: &'static Exclusions = &Exclusions::NONE;

    fn tracker(&self) -> &Tracker {
        &self.tracker
    }

    fn add_cost(amount: Amount, objects: u64, cost: &mut Record) -> Result {
        cost.set("dma_bytes", Fraction(amount.bytes, objects))
    }

    fn add_failures(failures: u64, evidence: &mut Evidence) {
        evidence.failed_mappings = Some(failures);
    }

    fn add_columns(kept: Option<Amount>, row: &mut Record) -> Result {
        row.set("kept_dma", kept.map(|kept| kept.bytes))
    }
}
