// SPDX-License-Identifier: GPL-2.0

//! Host memory: slab, page, vmalloc and per-CPU allocations in scope, freed from anywhere.

pub(crate) mod meter;

pub(crate) use meter::Meter;

use super::{
    analysis::{fill::Suspects, shortage::Evidence, Assessment, Stage},
    scope::Scope,
    sites::{Exclusions, Sites},
    tracker::{Live, Tracker},
    Ledger, RunSummary, Setup,
};
use crate::{
    ib::Port,
    report::{Fraction, Kind, Record, Run},
    trace::{self, Allocation, Attached, Context, Event, Hooks, Listener, Space},
    util::error::DetailedError,
};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use kernel::{page::PAGE_SIZE, prelude::*, sync::Arc};

const PAGE: u64 = PAGE_SIZE as u64;
/// Marks the site of pages that probably back a vmalloc area, and so are counted with it.
const BACKING: usize = 1;
/// Makes the keys of adjacent pages as far apart as those of small slab objects.
const PAGE_KEY_SHIFT: u32 = 5;
/// The size, and so the site, of the pages in which KASAN and kmemleak save stacks.
const DEPOT_POOL: usize = 4 * PAGE_SIZE;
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
    likely: is_backing,
    // Counted as the objects, or part of an address space.
    other: |live| {
        live.space == Space::Pages && trace::is_allocator_page(live.key >> PAGE_KEY_SHIFT)
    },
};

fn is_backing(live: &Live) -> bool {
    live.space == Space::Pages && live.site & BACKING != 0
}

/// Returns a key that no live object of another allocator has, with neighbours kept close.
#[inline(always)]
fn key(space: Space, object: u64) -> u64 {
    match space {
        Space::Pages => object << PAGE_KEY_SHIFT | 1,
        Space::Vmalloc => (object / PAGE) << (PAGE_KEY_SHIFT - 1) | 3,
        Space::PerCpu => object | 2,
        _ => object,
    }
}

struct Probe {
    scope: Arc<Scope>,
    tracker: Tracker,
    failures: AtomicU64,
}

impl Probe {
    #[inline(always)]
    fn allocated(&self, context: Context, allocation: Allocation) {
        let Allocation {
            space,
            object,
            size,
            site,
            ..
        } = allocation;
        // An address that is handed out again was freed, even if that was not seen.
        let key = key(space, object);
        self.tracker.freed(key);

        let Some(unbacked) = self.scope.word(context) else {
            if space == Space::Slab && object > ZERO_SIZE_PTR {
                self.tracker.untracked.allocated(site, size);
            }
            return;
        };
        if object == 0 {
            let failed = allocation.is_insistent();
            self.failures.fetch_add(failed.into(), Relaxed);
            return;
        }
        let (site, size) = match space {
            Space::Slab if object == ZERO_SIZE_PTR => return,
            Space::Vmalloc => {
                let mapped = size.saturating_sub(PAGE);
                // A large area gets another for its list of pages, before it gets the pages.
                let outer = unbacked.load(Relaxed);
                let is_list = mapped == (outer / PAGE * 8).next_multiple_of(PAGE);
                unbacked.store(mapped + if is_list { outer } else { 0 }, Relaxed);
                (size as usize, mapped)
            }
            // Backing taken in bulk is not traced, so this is a guess. It only affects the cost of
            // an object: if such pages stay, their stack decides what they are.
            Space::Pages => match unbacked.load(Relaxed).checked_sub(size) {
                Some(rest) if allocation.may_be_unmapped() => {
                    unbacked.store(rest, Relaxed);
                    (size as usize | BACKING, size)
                }
                _ => (size as usize, size),
            },
            _ => (site, size),
        };
        self.tracker.allocated(key, space, site, size);
    }
}

impl Listener for Probe {
    const HOOKS: Hooks = Hooks::Memory;

    #[inline(always)]
    fn event(&self, context: Context, event: Event) {
        match event {
            Event::Allocated(allocation) => self.allocated(context, allocation),
            Event::Freeing(object) if object.address() > ZERO_SIZE_PTR => {
                if !self.tracker.freed(object.address()) {
                    self.tracker.untracked.freed(object);
                }
            }
            Event::Freed(space, object) => drop(self.tracker.freed(key(space, object))),
            _ => (),
        }
    }
}

struct Memory {
    probe: Attached<Probe>,
    sites: Sites,
}

/// Returns how many allocations of each object there is room for.
pub(super) fn per_object(port: Port<'_>) -> usize {
    port.device().properties().allocations_per_object.into()
}

pub(super) fn open(setup: &Setup<'_>) -> Result<KBox<dyn Ledger>, DetailedError> {
    let each = per_object(setup.port);
    let probe = Probe {
        scope: setup.scope.clone(),
        tracker: Tracker::new(setup.port.device(), setup.plan.room().saturating_mul(each))?,
        failures: AtomicU64::new(0),
    };
    // The stack depot takes a pool too seldom for its site to become a suspect in time.
    if cfg!(CONFIG_STACKDEPOT_ALWAYS_INIT) {
        probe.tracker.trace(DEPOT_POOL, true);
    }
    let sites = Sites::new(&EXCLUSIONS, setup.known_leaks.clone())?;
    let probe = Attached::new(probe)?;
    Ok(KBox::new(Memory { probe, sites }, GFP_KERNEL)?)
}

impl Ledger for Memory {
    fn begin(&mut self, _: Port<'_>, interval: usize) -> Result {
        self.probe.tracker.begin(interval);
        self.probe.failures.store(0, Relaxed);
        Ok(())
    }

    fn peak(&mut self, _: Port<'_>, objects: u64, cost: &mut Record) -> Result {
        let amount = self.sites.peak(&self.probe.tracker)?;
        cost.set("bytes", Fraction(amount.bytes, objects))?;
        cost.set("allocations", Fraction(amount.allocations, objects))
    }

    fn evidence(&self, evidence: &mut Evidence) {
        evidence.failed_allocations = Some(self.probe.failures.load(Relaxed));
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
        let kept = self.sites.kept(interval);
        row.set("kept_allocations", kept.map(|it| it.allocations))?;
        row.set("kept_bytes", kept.map(|it| it.bytes))
    }

    fn conclude(&self, summary: &RunSummary<'_>, run: &mut Run) -> Result {
        let tracker = &self.probe.tracker;
        self.sites.conclude(tracker, Kind::Memory, summary, run)
    }
}
