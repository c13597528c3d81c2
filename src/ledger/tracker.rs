// SPDX-License-Identifier: GPL-2.0

//! The live allocations of a run, as its probes record them.

use super::{analysis::schedule::MAX_INTERVALS, untracked::Untracked};
use crate::{
    ib::Device,
    trace::{
        stack::{self, Frames},
        Space, Stacks,
    },
    util::{hash_table::Table, text::Named},
};
use core::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use kernel::prelude::*;

/// The most distinct stacks.
pub(super) const STACKS: usize = 1023;

// The fields of an entry's second word, from its low end. The size has the rest.
const SPACE_BITS: u32 = 3;
const INTERVAL_BITS: u32 = 10;
const STACK_BITS: u32 = 10;
static_assert!(MAX_INTERVALS < 1 << INTERVAL_BITS && STACKS < 1 << STACK_BITS);
static_assert!(Space::ALL.len() <= 1 << SPACE_BITS);

/// One live allocation.
#[derive(Clone, Copy)]
pub(super) struct Live {
    pub(super) key: u64,
    pub(super) space: Space,
    /// The caller's address; or, from an allocator that does not tell it, any other way to sort.
    pub(super) site: usize,
    pub(super) size: u64,
    pub(super) interval: usize,
    pub(super) stack: Option<usize>,
}

/// A table of allocations.
///
/// A stack costs several times what a create does, so one is taken only for a suspect site.
pub(super) struct Tracker {
    live: Table<2>,
    /// What is not in that table.
    pub(super) untracked: Untracked,
    /// The interval that is running, as entries record it.
    interval: AtomicU64,
    /// Entries of this interval and earlier ones belong to the warm-up.
    merged: AtomicUsize,
    suspects: Table<0>,
    suspect_count: AtomicUsize,
    stacks: Stacks,
}

impl Tracker {
    /// Creates a tracker with room for at least `allocations` for `device`.
    pub(super) fn new(device: &Device, allocations: usize) -> Result<Self> {
        Ok(Self {
            live: Table::new(allocations)?,
            untracked: Untracked::new(device)?,
            interval: AtomicU64::new(0),
            merged: AtomicUsize::new(0),
            suspects: Table::new(STACKS)?,
            suspect_count: AtomicUsize::new(0),
            stacks: Stacks::new(STACKS)?,
        })
    }

    /// Records an allocation by the calling context.
    #[inline(always)]
    pub(super) fn allocated(&self, key: u64, space: Space, site: usize, size: u64) {
        let any = self.suspect_count.load(Relaxed) > 0;
        let stack = match any && self.suspects.get(site as u64).is_some() {
            true => self.save_stack(site),
            false => 0,
        };
        let word = (size << STACK_BITS | stack) << INTERVAL_BITS | self.interval.load(Relaxed);
        let word = word << SPACE_BITS | space as u64;
        self.live.insert(key, [site as u64, word]);
    }

    /// Kept apart, so that only this path needs room for the frames.
    #[cold]
    #[inline(never)]
    fn save_stack(&self, site: usize) -> u64 {
        let index = self.stacks.save(&stack::capture(site));
        index.map_or(0, |index| index as u64 + 1)
    }

    /// Records a free by anyone, and tells whether the allocation was the run's.
    #[inline(always)]
    pub(super) fn freed(&self, key: u64) -> bool {
        self.live.remove(key)
    }

    /// Dates later allocations to `interval`.
    pub(super) fn begin(&self, interval: usize) {
        self.untracked.start();
        let interval = interval.saturating_add(self.merged.load(Relaxed));
        self.interval
            .store(interval.min(MAX_INTERVALS) as u64, Relaxed);
    }

    /// Dates the allocations of all intervals so far to the first.
    pub(super) fn extend_warm_up(&self) {
        self.merged
            .store(self.interval.load(Relaxed) as usize, Relaxed);
    }

    /// Starts or stops taking stacks at `site`.
    pub(super) fn trace(&self, site: usize, on: bool) {
        if on {
            self.suspects.insert(site as u64, []);
            self.suspect_count.fetch_add(1, Relaxed);
        } else if self.suspects.remove(site as u64) {
            self.suspect_count.fetch_sub(1, Relaxed);
        }
    }

    /// Calls `visit` with each live allocation.
    pub(super) fn scan(&self, mut visit: impl FnMut(Live) -> Result) -> Result {
        let merged = self.merged.load(Relaxed);
        self.live.scan(|key, [site, mut word]| {
            let mut field = |bits: u32| {
                let value = word & ((1 << bits) - 1);
                word >>= bits;
                value as usize
            };
            let (space, interval, stack) =
                (field(SPACE_BITS), field(INTERVAL_BITS), field(STACK_BITS));
            visit(Live {
                key,
                space: Space::ALL.get(space).copied().unwrap_or_default(),
                site: site as usize,
                size: word,
                interval: interval.saturating_sub(merged),
                stack: stack.checked_sub(1),
            })
        })
    }

    /// Returns the stack of [`Live::stack`].
    pub(super) fn stack(&self, index: usize) -> Option<Frames> {
        self.stacks.get(index)
    }

    /// Returns how many allocations fit.
    pub(super) fn capacity(&self) -> u64 {
        self.live.capacity() as u64
    }

    /// Returns how many allocations found no room.
    pub(super) fn lost(&self) -> u64 {
        self.live.lost()
    }
}
