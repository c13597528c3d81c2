// SPDX-License-Identifier: GPL-2.0

//! The memory ledger: slab, page, vmalloc and per-CPU allocations, made in scope and freed from
//! anywhere.

mod meter;

pub(crate) use meter::MemoryMeter;

use super::{
    allocations::{tracker::Tracker, AllocationLedger, AllocationProbe, Amount, Exclusions},
    analysis::shortage::Evidence,
    BoxedLedger, Scope, Setup,
};
use crate::{
    ib::Port,
    report::{Fraction, Kind, Record},
    trace::{self, Allocation, Allocator, Attached, Context, Event, EventHandler, Hooks},
    util::error::DetailedError,
};
use core::sync::atomic::Ordering::Relaxed;
use kernel::{page::PAGE_SIZE, prelude::*, sync::Arc};

const PAGE: u64 = PAGE_SIZE as u64;
/// Set in the site of pages that probably back a vmalloc area, and so are counted with it.
const BACKS_VMALLOC: usize = 1;
/// Makes the keys of adjacent pages as far apart as those of small slab objects.
const PAGE_KEY_SHIFT: u32 = 5;
/// The size, and so the site, of the pages in which KASAN and kmemleak save stacks.
const STACK_DEPOT_POOL: usize = 4 * PAGE_SIZE;
/// What `kmalloc` returns for no bytes.
const ZERO_SIZE_PTR: u64 = 16;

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
    is_likely_page_user: |allocation| {
        allocation.allocator == Allocator::Pages && allocation.site & BACKS_VMALLOC != 0
    },
    // Slabs are counted as their objects, and page tables belong to an address space.
    is_allocator_page: |allocation| {
        allocation.allocator == Allocator::Pages
            && trace::is_allocator_page(allocation.key >> PAGE_KEY_SHIFT)
    },
};

/// Returns the tracker's key for an address or a page frame number.
///
/// Addresses are aligned, so the two low bits are free to tell the allocators apart. Neighbours
/// get keys that are close, which the table keeps in the same cache lines.
#[inline(always)]
fn key(allocator: Allocator, object: u64) -> u64 {
    match allocator {
        Allocator::Pages => object << PAGE_KEY_SHIFT | 1,
        Allocator::PerCpu => object | 2,
        Allocator::Vmalloc => (object / PAGE) << (PAGE_KEY_SHIFT - 1) | 3,
        _ => object,
    }
}

struct MemoryProbe {
    scope: Arc<Scope>,
    tracker: Tracker,
}

/// Returns how many allocations of each object there is room for.
pub(super) fn allocations_per_object(port: Port<'_>) -> usize {
    port.device().properties().allocations_per_object.into()
}

pub(super) fn open(setup: &Setup<'_>) -> Result<BoxedLedger, DetailedError> {
    let objects = setup.plan.table_objects();
    let allocations = objects.saturating_mul(allocations_per_object(setup.port));
    let tracker = Tracker::new(allocations, setup.port.device().text_ranges())?;
    // The stack depot's pools are excluded by their stack. It takes one so seldom that stacks
    // would otherwise be turned on too late.
    if cfg!(CONFIG_STACKDEPOT_ALWAYS_INIT) {
        tracker.take_stacks(STACK_DEPOT_POOL, true);
    }
    let scope = setup.scope.clone();
    let probe = Attached::new(MemoryProbe { scope, tracker })?;
    let ledger = AllocationLedger::new(probe, setup.known_leaks)?;
    Ok(KBox::new(ledger, GFP_KERNEL)?)
}

impl MemoryProbe {
    #[inline(always)]
    fn allocated(&self, context: Context, allocation: Allocation) {
        let Allocation {
            allocator,
            object,
            size,
            site,
            ..
        } = allocation;
        // An address that is handed out again was freed, even if that was not seen.
        let key = key(allocator, object);
        self.tracker.freed(key);

        let Some(unbacked_bytes) = self.scope.unbacked_vmalloc_bytes(context) else {
            if allocator == Allocator::Slab && object > ZERO_SIZE_PTR {
                self.tracker.untracked.allocated(site, size);
            }
            return;
        };
        if object == 0 {
            // A caller with a fallback fails often on a healthy machine, which is no shortage.
            if allocation.tries_hard() {
                self.tracker.failed();
            }
            return;
        }
        // The tracepoints of pages and of vmalloc name no caller, so the size stands in.
        let (site, size) = match allocator {
            Allocator::Slab if object == ZERO_SIZE_PTR => return,
            Allocator::Vmalloc => {
                let without_guard = size.saturating_sub(PAGE);
                // A large area gets another for its list of pages, before it gets the pages. Those
                // of both are then still to come.
                let outer_area = unbacked_bytes.load(Relaxed);
                let page_list = outer_area / PAGE * size_of::<usize>() as u64;
                let is_page_list = without_guard == page_list.next_multiple_of(PAGE);
                let unbacked = without_guard + if is_page_list { outer_area } else { 0 };
                unbacked_bytes.store(unbacked, Relaxed);
                (size as usize, without_guard)
            }
            // Backing taken in bulk is not traced, so this is a guess. It only affects the cost of
            // an object: if such pages stay, their stack decides what they are.
            Allocator::Pages => match unbacked_bytes.load(Relaxed).checked_sub(size) {
                Some(rest) if allocation.may_be_highmem() => {
                    unbacked_bytes.store(rest, Relaxed);
                    (size as usize | BACKS_VMALLOC, size)
                }
                _ => (size as usize, size),
            },
            _ => (site, size),
        };
        self.tracker.allocated(key, allocator, site, size);
    }
}

impl EventHandler for MemoryProbe {
    const HOOKS: Hooks = Hooks::Memory;

    #[inline(always)]
    fn handle(&self, context: Context, event: Event) {
        match event {
            Event::Allocated(allocation) => self.allocated(context, allocation),
            Event::Freeing(object) if object.address() > ZERO_SIZE_PTR => {
                if !self.tracker.freed(object.address()) {
                    self.tracker.untracked.freed(object.site, || object.size());
                }
            }
            Event::Freed(allocator, object) => drop(self.tracker.freed(key(allocator, object))),
            _ => (),
        }
    }
}

impl AllocationProbe for Attached<MemoryProbe> {
    const KIND: Kind = Kind::Memory;
    const EXCLUSIONS: &'static Exclusions = &EXCLUSIONS;

    fn tracker(&self) -> &Tracker {
        &self.tracker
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
