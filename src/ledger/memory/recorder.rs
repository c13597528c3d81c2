// SPDX-License-Identifier: GPL-2.0

//! Records the allocators' events in a tracker. All of this runs inside the allocators.

use crate::{
    ledger::{
        allocations::tracker::{Site, Tracker},
        Scope,
    },
    trace::{Allocation, Allocator, Context, Event, EventHandler, Hooks},
    util::hash_table::Table,
};
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use kernel::{page::PAGE_SIZE, prelude::*, sync::Arc};

pub(super) const PAGE: u64 = PAGE_SIZE as u64;
/// Set in the site of pages that probably back a vmalloc area, and so are counted with it.
pub(super) const BACKS_VMALLOC: usize = 1;
/// Makes the keys of adjacent pages as far apart as those of small slab objects.
pub(super) const PAGE_KEY_SHIFT: u32 = 5;
/// What `kmalloc` returns for no bytes.
const ZERO_SIZE_PTR: u64 = 16;
/// From this size on, pages and vmalloc areas are grouped by their owner and not by their size, so
/// that a buffer which grows stays at one site.
const LARGE_BUFFER: u64 = 128 << 10;
/// Room for the sites whose blocks of pages are split.
const MAX_SPLIT_SITES: usize = 64;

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

/// What the hooks of one memory ledger share.
pub(super) struct Recorder {
    pub(super) scope: Arc<Scope>,
    pub(super) tracker: Tracker,
    /// The sites at which a block has been freed only in part. Their pages are recorded one by one.
    split_sites: Table<0>,
    /// Whether the followed code has called a bulk allocator.
    pub(super) has_bulk_calls: AtomicBool,
}

impl Recorder {
    /// Creates a recorder with room for so many `allocations`.
    pub(super) fn new(scope: &Arc<Scope>, allocations: usize) -> Result<Arc<Self>> {
        let recorder = Self {
            scope: scope.clone(),
            tracker: Tracker::new(allocations, &scope.code.map)?,
            split_sites: Table::new(MAX_SPLIT_SITES)?,
            has_bulk_calls: AtomicBool::new(false),
        };
        Ok(Arc::new(recorder, GFP_KERNEL)?)
    }

    #[inline(always)]
    fn allocated(&self, context: Context, allocation: Allocation) {
        let Allocation {
            allocator, object, ..
        } = allocation;
        // An address that is handed out again was freed, even if that was not seen.
        let key = key(allocator, object);
        self.tracker.freed(key);

        let unbacked_bytes = self.scope.unbacked_vmalloc_bytes(context);
        if object == 0 {
            // A caller with a fallback fails often on a healthy machine, which is no shortage.
            if unbacked_bytes.is_some() && allocation.tries_hard() {
                self.tracker.failed();
            }
            return;
        }
        if allocator == Allocator::Slab && object == ZERO_SIZE_PTR {
            return;
        }
        let size = match allocator {
            Allocator::Vmalloc => allocation.size.saturating_sub(PAGE),
            _ => allocation.size,
        };
        let site = match unbacked_bytes {
            Some(unbacked_bytes) => self.site_in_scope(&allocation, size, unbacked_bytes),
            None => match self.shared_site(context, &allocation) {
                Some(site) => site,
                None if allocator == Allocator::Slab => {
                    return self.tracker.untracked.allocated(allocation.site, size);
                }
                None => return,
            },
        };
        if allocator == Allocator::Pages
            && size > PAGE
            && self.split_sites.get(site.key()).is_some()
        {
            return self.add_single_pages(object, size, site);
        }
        self.tracker.allocated(key, allocator, site, size);
    }

    /// Returns the site of an allocation of `size` usable bytes, from a context in scope.
    #[inline(always)]
    fn site_in_scope(
        &self,
        allocation: &Allocation,
        size: u64,
        unbacked_bytes: &AtomicU64,
    ) -> Site {
        let needs_owner = match allocation.allocator {
            Allocator::Vmalloc => {
                // A large area gets another for its list of pages, before it gets the pages. Those
                // of both are then still to come.
                let outer_area = unbacked_bytes.load(Relaxed);
                let page_list = outer_area / PAGE * size_of::<usize>() as u64;
                let is_page_list = size == page_list.next_multiple_of(PAGE);
                unbacked_bytes.store(size + if is_page_list { outer_area } else { 0 }, Relaxed);
                size >= LARGE_BUFFER
            }
            // Backing taken in bulk is not traced, so this is a guess. It only affects the cost of
            // an object: if such pages stay, their stack decides what they are.
            Allocator::Pages => match unbacked_bytes.load(Relaxed).checked_sub(size) {
                Some(rest) if allocation.may_be_highmem() => {
                    unbacked_bytes.store(rest, Relaxed);
                    return Site::in_scope(size as usize | BACKS_VMALLOC);
                }
                _ => size >= LARGE_BUFFER || size > PAGE && !allocation.is_compound(),
            },
            _ => return Site::in_scope(allocation.site),
        };
        // The tracepoints of pages and of vmalloc name no caller, so the size stands in.
        match needs_owner.then(|| self.scope.code.owner()).flatten() {
            Some(owner) => Site {
                owner,
                ..Site::in_scope(size_as_address(allocation.size))
            },
            None => Site::in_scope(allocation.size as usize),
        }
    }

    /// Returns the site of an allocation from a context that is not in scope, if it counts.
    #[inline(always)]
    fn shared_site(&self, context: Context, allocation: &Allocation) -> Option<Site> {
        // A process's memory and the page cache are not the RDMA stack's, even if it touches them.
        if allocation.allocator == Allocator::Pages && allocation.is_movable() {
            return None;
        }
        let owner = self.scope.owner(context, allocation.site)?;
        let address = match allocation.allocator {
            Allocator::Pages if allocation.may_be_highmem() => BACKS_VMALLOC,
            Allocator::Pages | Allocator::Vmalloc => size_as_address(allocation.size),
            _ => self.scope.code.map.stable(allocation.site),
        };
        Some(Site::shared(address, owner))
    }

    #[cold]
    fn add_single_pages(&self, pfn: u64, size: u64, site: Site) {
        for pfn in pfn..pfn + size / PAGE {
            let key = key(Allocator::Pages, pfn);
            self.tracker.allocated(key, Allocator::Pages, site, PAGE);
        }
    }

    #[inline(always)]
    fn pages_freed(&self, pfn: u64, size: u64) {
        let Some(block) = self.tracker.take(key(Allocator::Pages, pfn)) else {
            return;
        };
        if block.size < size {
            for pfn in pfn + 1..pfn + size / PAGE {
                self.tracker.freed(key(Allocator::Pages, pfn));
            }
        } else if block.size > size
            && block.site.owner != 0
            && block.site.address & BACKS_VMALLOC == 0
        {
            // Nothing tells whether the rest of this block has been freed, but a leak recurs.
            if self.split_sites.get(block.site.key()).is_none() {
                self.split_sites.insert(block.site.key(), []);
            }
        }
    }
}

/// Returns what stands in for the caller of an allocation of `size`, whose owner is known.
#[inline(always)]
fn size_as_address(size: u64) -> usize {
    size.min(LARGE_BUFFER) as usize
}

/// Records the events of the tracepoints.
pub(super) struct TracepointHandler(pub(super) Arc<Recorder>);

impl EventHandler for TracepointHandler {
    const HOOKS: Hooks = Hooks::Memory;

    #[inline(always)]
    fn handle(&self, context: Context, event: Event) {
        let Self(recorder) = self;
        let tracker = &recorder.tracker;
        match event {
            Event::Allocated(allocation) => recorder.allocated(context, allocation),
            Event::Freeing(object) if object.address() > ZERO_SIZE_PTR => {
                if !tracker.freed(object.address()) {
                    tracker.untracked.freed(object.site, || object.size());
                }
            }
            Event::Freed(allocator, object) => drop(tracker.freed(key(allocator, object))),
            Event::PagesFreed { pfn, size } => recorder.pages_freed(pfn, size),
            Event::BulkCall(site) => {
                let scope = &recorder.scope;
                let is_followed = scope.code.followed(site).is_some();
                if scope.contains(context) || is_followed && scope.owner(context, site).is_some() {
                    recorder.has_bulk_calls.store(true, Relaxed);
                }
            }
            _ => (),
        }
    }
}

/// Records what the bulk allocators return.
pub(super) struct BulkHandler(pub(super) Arc<Recorder>);

impl EventHandler for BulkHandler {
    const HOOKS: Hooks = Hooks::Bulk;

    fn handle(&self, context: Context, event: Event) {
        let Self(recorder) = self;
        if let Event::Allocated(allocation) = event {
            recorder.allocated(context, allocation);
        }
    }
}
