// SPDX-License-Identifier: GPL-2.0

//! The memory ledger: slab, page, vmalloc and per-CPU allocations, made for the run and freed
//! from anywhere.

mod meter;
mod recorder;

pub(crate) use meter::MemoryMeter;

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
    trace::{self, Allocator, Attached},
    util::error::DetailedError,
};
use core::sync::atomic::Ordering::Relaxed;
use kernel::{page::PAGE_SIZE, prelude::*, sync::Arc};
use recorder::{BulkHandler, Recorder, TracepointHandler, BACKS_VMALLOC, PAGE_KEY_SHIFT};

/// The size, and so the site, of the pages in which KASAN and kmemleak save stacks.
const STACK_DEPOT_POOL: usize = 4 * PAGE_SIZE;

const EXCLUSIONS: Exclusions = Exclusions {
    callers: &[
        // Sheaves and object extensions of the slab allocator, wherever the compiler put them.
        "__alloc_empty_sheaf",
        "alloc_empty_sheaf",
        "alloc_full_sheaf",
        "__pcs_replace_empty_main",
        "__pcs_replace_full_main",
        "__kfree_rcu_sheaf",
        "kmem_cache_prefill_sheaf",
        "alloc_slab_obj_exts",
        // The records of vmalloc's address space, which outlive the areas.
        "alloc_vmap_area",
        "__alloc_vmap_area",
        "va_alloc",
        "va_clip",
        "preload_this_cpu_lock",
        // The record that kmemleak keeps of each allocation, among them those above.
        "mem_pool_alloc",
        "__alloc_object",
        "add_scan_area",
        "kmemleak_scan_area",
        // Chunks of the per-CPU allocator.
        "pcpu_mem_zalloc",
        "pcpu_alloc_chunk",
        "pcpu_create_chunk",
        "pcpu_get_vm_areas",
        // The IOMMU's ranges, which each CPU caches. A mapping that leaks shows in the DMA ledger.
        "alloc_iova_mem",
        "alloc_iova",
        "alloc_iova_fast",
        "iova_magazine_alloc",
        "__iova_rcache_insert",
        "iova_rcache_insert",
        "free_iova_fast",
        // What TCP keeps through TIME_WAIT, for a minute after a socket is gone. The record of a
        // port can leak only with a socket, which would be seen.
        "inet_twsk_alloc",
        "inet_bind_bucket_create",
        "inet_bind2_bucket_create",
        "inet_csk_get_port",
        "__inet_hash_connect",
    ],
    users: &[
        // Pinning a process's memory faults it in, and what that takes belongs to the process.
        "handle_mm_fault",
    ],
    page_users: &[
        // Counted as the area.
        "__vmalloc_node_range_noprof",
        // Counted as the variables.
        "pcpu_populate_chunk",
        // The IOMMU's page tables.
        "iommu_alloc_pages_node_sz",
        // The queue of `kfree_rcu`.
        "kvfree_call_rcu",
        "fill_page_cache_func",
        // The stacks that KASAN and kmemleak save, and KASAN's shadow of vmalloc's address space.
        "stack_depot_save_flags",
        "__kasan_populate_vmalloc",
    ],
    is_likely_excluded: |allocation| {
        allocation.allocator == Allocator::Pages && allocation.site.address & BACKS_VMALLOC != 0
    },
    // Slabs are counted as their objects, and page tables belong to an address space.
    is_allocator_page: |allocation| {
        allocation.allocator == Allocator::Pages
            && trace::is_allocator_page(allocation.key >> PAGE_KEY_SHIFT)
    },
};

/// The hooks of a memory ledger.
struct MemoryProbe {
    recorder: Arc<Recorder>,
    _tracepoints: Attached<TracepointHandler>,
    /// Few drivers allocate in bulk, so these are attached only once one has been seen to.
    bulk_hooks: Option<Attached<BulkHandler>>,
}

impl MemoryProbe {
    /// Attaches the tracepoints, with room for so many `allocations`.
    fn attach(scope: &Arc<Scope>, allocations: usize) -> Result<Self, DetailedError> {
        let recorder = Recorder::new(scope, allocations)?;
        // The stack depot's pools are excluded by their stack. It takes one so seldom that stacks
        // would otherwise be turned on too late.
        if cfg!(CONFIG_STACKDEPOT_ALWAYS_INIT) {
            recorder
                .tracker
                .take_stacks(Site::in_scope(STACK_DEPOT_POOL), true);
        }
        Ok(Self {
            _tracepoints: Attached::new(TracepointHandler(recorder.clone()))?,
            recorder,
            bulk_hooks: None,
        })
    }
}

/// Returns how many allocations of each object there is room for.
pub(super) fn allocations_per_object(port: Port<'_>) -> usize {
    port.device().properties().allocations_per_object.into()
}

pub(super) fn open(setup: &Setup<'_>) -> Result<BoxedLedger, DetailedError> {
    let objects = setup.plan.table_objects();
    let allocations = objects.saturating_mul(allocations_per_object(setup.port));
    attach(setup.scope, allocations, setup.known_leaks)
}

/// Opens the ledger, with room for so many `allocations`.
pub(super) fn attach<D>(
    scope: &Arc<Scope>,
    allocations: usize,
    known_leaks: &KnownLeaks,
) -> Result<BoxedLedger<D>, DetailedError> {
    let ledger = AllocationLedger::new(MemoryProbe::attach(scope, allocations)?, known_leaks)?;
    Ok(KBox::new(ledger, GFP_KERNEL)?)
}

impl AllocationProbe for MemoryProbe {
    const KIND: Kind = Kind::Memory;
    const EXCLUSIONS: &'static Exclusions = &EXCLUSIONS;

    fn tracker(&self) -> &Tracker {
        &self.recorder.tracker
    }

    fn attach_needed_hooks(&mut self) -> Result<bool, DetailedError> {
        let is_needed =
            self.bulk_hooks.is_none() && self.recorder.has_bulk_calls.swap(false, Relaxed);
        if is_needed {
            self.bulk_hooks = Some(Attached::new(BulkHandler(self.recorder.clone()))?);
        }
        Ok(is_needed)
    }

    fn level(levels: &mut Levels) -> &mut Option<u64> {
        &mut levels.bytes
    }

    fn add_cost(amount: Amount, objects: u64, cost: &mut Record) -> Result {
        cost.set("bytes", Fraction(amount.bytes, objects))?;
        cost.set("allocations", Fraction(amount.allocations, objects))
    }

    fn add_failures(failures: u64, evidence: &mut Evidence) {
        evidence.failed_allocations = Some(failures);
    }

    fn add_columns(kept: Option<Amount>, row: &mut Record) -> Result {
        row.set("kept_allocations", kept.map(|kept| kept.allocations))?;
        row.set("kept_bytes", kept.map(|kept| kept.bytes))
    }
}
