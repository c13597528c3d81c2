// SPDX-License-Identifier: GPL-2.0

//! The DMA ledger: allocations and mappings for the device, made for the run and undone from anywhere.
//!
//! The [`Scope`] is what keeps out the Ethernet traffic of the same PCI function.

use super::{
    allocations::{
        tracker::{Site, Tracker},
        AllocationLedger, AllocationProbe, Amount, Exclusions,
    },
    analysis::shortage::Evidence,
    interface::Levels,
    BoxedLedger, KnownLeaks, Scope, Setup,
};
use crate::{
    ib::Port,
    report::{Fraction, Kind, Record},
    trace::{Allocator, Attached, Context, DmaRange, Event, EventHandler, Hooks},
    util::error::DetailedError,
};
use kernel::{prelude::*, sync::Arc};

/// Room for the mappings of one object. A queue can have one for each page.
pub(super) const MAPPINGS_PER_OBJECT: usize = 48;

struct DmaProbe {
    /// The address of the `struct device`, unless the mappings of every device count.
    device: Option<u64>,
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
    let device = device.dma_device().ok_or(ENODEV)?;
    attach(Some(device), setup.scope, mappings, setup.known_leaks)
}

/// Opens the ledger for `device`, or else for all, with room for so many `mappings`.
pub(super) fn attach<D>(
    device: Option<u64>,
    scope: &Arc<Scope>,
    mappings: usize,
    known_leaks: &KnownLeaks,
) -> Result<BoxedLedger<D>, DetailedError> {
    let probe = Attached::new(DmaProbe {
        device,
        scope: scope.clone(),
        tracker: Tracker::new(mappings, &scope.code.map)?,
    })?;
    let ledger = AllocationLedger::new(probe, known_leaks)?;
    Ok(KBox::new(ledger, GFP_KERNEL)?)
}

/// Returns the tracker's key for a mapping. Behind an IOMMU, each device has addresses of its own.
#[inline(always)]
fn key(mapping: DmaRange) -> u64 {
    // The high bits stay clear of the two keys that the table reserves.
    let device = mapping.device.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32 << 30;
    (mapping.address ^ device) & u64::MAX >> 2 | 1 << 62
}

impl DmaProbe {
    #[inline(always)]
    fn is_for(&self, device: u64) -> bool {
        self.device.is_none_or(|own| own == device)
    }

    #[inline(always)]
    fn mapped(&self, context: Context, allocator: Allocator, mapping: DmaRange) {
        // The tracepoints name no caller, so the size or the owner stands in.
        let site = if self.scope.contains(context) {
            Site::in_scope(mapping.size as usize)
        } else if let Some(owner) = self.scope.owner(context, 0) {
            Site::shared(0, owner)
        } else {
            return;
        };
        self.tracker
            .allocated(key(mapping), allocator, site, mapping.size);
    }

    #[inline(always)]
    fn unmapped(&self, context: Context, mapping: DmaRange) {
        // A ring of receive buffers, such as the MAD layer's, unmaps an old one for each new one.
        if !self.tracker.freed(key(mapping)) && mapping.size > 0 {
            if let Some(owner) = self.scope.owner(context, 0) {
                self.tracker.untracked.freed_by(owner, mapping.size);
            }
        }
    }
}

impl EventHandler for DmaProbe {
    const HOOKS: Hooks = Hooks::Dma;

    #[inline(always)]
    fn handle(&self, context: Context, event: Event) {
        match event {
            Event::Mapped(allocator, mapping) if self.is_for(mapping.device) => {
                self.mapped(context, allocator, mapping);
            }
            Event::MapFailed(device) if self.is_for(device) && self.scope.contains(context) => {
                self.tracker.failed();
            }
            Event::Unmapped(mapping) if self.is_for(mapping.device) => {
                self.unmapped(context, mapping)
            }
            _ => (),
        }
    }
}

impl AllocationProbe for Attached<DmaProbe> {
    const KIND: Kind = Kind::Dma;
    // The DMA API keeps nothing for itself that its tracepoints show.
    const EXCLUSIONS: &'static Exclusions = &Exclusions {
        // On-demand paging maps a process's pages as it touches them, long after their MR was made.
        users: &["hmm_dma_map_pfn"],
        is_likely_excluded: |allocation| allocation.site.is_shared,
        ..Exclusions::NONE
    };

    fn tracker(&self) -> &Tracker {
        &self.tracker
    }

    fn level(levels: &mut Levels) -> &mut Option<u64> {
        &mut levels.dma_bytes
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
