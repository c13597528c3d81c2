// SPDX-License-Identifier: GPL-2.0

//! The live allocations of a run, as a probe records them.
//!
//! The probe runs inside the kernel's allocators, in any context and on many CPUs at once. So what
//! it calls here takes no lock and allocates nothing, and all else is left to whoever scans.

use super::untracked::Untracked;
use crate::{
    ledger::analysis::schedule::MAX_INTERVALS,
    trace::{
        stack::{self, Frames},
        Allocator, StackDepot,
    },
    util::{hash_table::Table, text::Named},
};
use core::{
    ops::Range,
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};
use kernel::prelude::*;

/// The most distinct stacks.
pub(super) const MAX_STACKS: usize = 1023;

// An entry is two words, to keep the table small. The first is the site. The second has these
// fields, from its low end, and the size in the rest. Its stack is an index plus 1, or 0 for none.
const ALLOCATOR_BITS: u32 = 3;
const INTERVAL_BITS: u32 = 10;
const STACK_BITS: u32 = 10;
static_assert!(Allocator::ALL.len() <= 1 << ALLOCATOR_BITS);
static_assert!(MAX_INTERVALS < 1 << INTERVAL_BITS && MAX_STACKS < 1 << STACK_BITS);

/// An allocation that has not been freed.
#[derive(Clone, Copy)]
pub(crate) struct LiveAllocation {
    /// What the probe knows it by.
    pub(crate) key: u64,
    /// Where it comes from.
    pub(crate) allocator: Allocator,
    /// The caller's address. For an allocator whose tracepoint lacks that, the size stands in.
    pub(crate) site: usize,
    /// Its bytes.
    pub(crate) size: u64,
    /// The interval in which it was made.
    pub(crate) interval: usize,
    /// Its index for [`Tracker::stack`], if a stack was taken.
    pub(crate) stack: Option<usize>,
}

/// A table of the live allocations.
pub(crate) struct Tracker {
    live: Table<2>,
    /// Counts of the allocations that are not in that table.
    pub(crate) untracked: Untracked,
    /// The allocations that have failed during this interval.
    failures: AtomicU64,
    /// The interval that is running, counted from the start of the run.
    interval: AtomicU64,
    /// The last of the intervals that make up the warm-up. A scan subtracts this, so extending
    /// the warm-up needs no change to the entries, with which the probe could race.
    warm_up_end: AtomicUsize,
    /// The sites at which stacks are taken. A stack costs several times what a create does, so
    /// these are only the sites that have kept something.
    stack_sites: Table<0>,
    /// Their number, which spares a healthy run the look-up.
    stack_site_count: AtomicUsize,
    stacks: StackDepot,
}

impl Tracker {
    /// Creates a tracker with room for at least `allocations`.
    ///
    /// Rings of buffers are recognised in `ring_code`, the code of the driver and the RDMA core.
    pub(crate) fn new(allocations: usize, ring_code: [Range<usize>; 2]) -> Result<Self> {
        Ok(Self {
            live: Table::new(allocations)?,
            untracked: Untracked::new(ring_code)?,
            failures: AtomicU64::new(0),
            interval: AtomicU64::new(0),
            warm_up_end: AtomicUsize::new(0),
            stack_sites: Table::new(MAX_STACKS)?,
            stack_site_count: AtomicUsize::new(0),
            stacks: StackDepot::new(MAX_STACKS)?,
        })
    }

    /// Records an allocation by the calling context.
    #[inline(always)]
    pub(crate) fn allocated(&self, key: u64, allocator: Allocator, site: usize, size: u64) {
        let needs_stack =
            self.stack_site_count.load(Relaxed) > 0 && self.stack_sites.get(site as u64).is_some();
        let stack = if needs_stack {
            self.save_stack(site)
        } else {
            0
        };
        let word = (size << STACK_BITS | stack) << INTERVAL_BITS | self.interval.load(Relaxed);
        let word = word << ALLOCATOR_BITS | allocator as u64;
        self.live.insert(key, [site as u64, word]);
    }

    /// Not inlined, so that only this path needs room on the stack for the frames.
    #[cold]
    #[inline(never)]
    fn save_stack(&self, site: usize) -> u64 {
        let index = self.stacks.save(&stack::capture(site));
        index.map_or(0, |index| index as u64 + 1)
    }

    /// Records a free by anyone, and tells whether the allocation was the run's.
    #[inline(always)]
    pub(crate) fn freed(&self, key: u64) -> bool {
        self.live.remove(key)
    }

    /// Records an allocation that has failed.
    pub(crate) fn failed(&self) {
        self.failures.fetch_add(1, Relaxed);
    }

    /// Starts or stops taking stacks at `site`.
    pub(crate) fn take_stacks(&self, site: usize, enable: bool) {
        if enable {
            self.stack_sites.insert(site as u64, []);
            self.stack_site_count.fetch_add(1, Relaxed);
        } else if self.stack_sites.remove(site as u64) {
            self.stack_site_count.fetch_sub(1, Relaxed);
        }
    }

    /// Returns how many allocations found no room.
    pub(crate) fn lost(&self) -> u64 {
        self.live.lost()
    }

    /// Dates later allocations to the interval numbered `index`.
    pub(super) fn begin_interval(&self, index: usize) {
        self.untracked.start();
        self.failures.store(0, Relaxed);
        let interval = index.saturating_add(self.warm_up_end.load(Relaxed));
        self.interval
            .store(interval.min(MAX_INTERVALS) as u64, Relaxed);
    }

    /// Dates the allocations of all intervals so far to the warm-up.
    pub(super) fn extend_warm_up(&self) {
        self.warm_up_end
            .store(self.interval.load(Relaxed) as usize, Relaxed);
    }

    /// Calls `visit` with each live allocation.
    pub(super) fn scan(&self, mut visit: impl FnMut(LiveAllocation) -> Result) -> Result {
        let warm_up_end = self.warm_up_end.load(Relaxed);
        self.live.scan(|key, [site, mut word]| {
            let mut take_field = |bits: u32| {
                let value = word & ((1 << bits) - 1);
                word >>= bits;
                value as usize
            };
            let allocator = take_field(ALLOCATOR_BITS);
            let interval = take_field(INTERVAL_BITS);
            let stack = take_field(STACK_BITS);
            visit(LiveAllocation {
                key,
                allocator: Allocator::ALL.get(allocator).copied().unwrap_or_default(),
                site: site as usize,
                size: word,
                interval: interval.saturating_sub(warm_up_end),
                stack: stack.checked_sub(1),
            })
        })
    }

    /// Returns the stack of [`LiveAllocation::stack`].
    pub(super) fn stack(&self, index: usize) -> Option<Frames> {
        self.stacks.get(index)
    }

    /// Returns how many allocations fit.
    pub(super) fn capacity(&self) -> u64 {
        self.live.capacity() as u64
    }

    /// Returns how many allocations have failed during this interval.
    pub(super) fn failures(&self) -> u64 {
        self.failures.load(Relaxed)
    }
}
