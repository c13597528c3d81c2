// SPDX-License-Identifier: GPL-2.0

//! The live allocations of a run, as a probe records them.
//!
//! The probe runs inside the kernel's allocators, in any context and on many CPUs at once. So what
//! it calls here takes no lock and allocates nothing, and all else is left to whoever scans.

use super::untracked::Untracked;
use crate::{
    ledger::analysis::{schedule::MAX_INTERVALS, Merge},
    trace::{
        code_map::CodeMap,
        stack::{self, Frames},
        Allocator, StackDepot,
    },
    util::{hash_table::Table, text::Named},
};
use core::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use kernel::{prelude::*, sync::Arc};

/// The most distinct stacks.
pub(super) const MAX_STACKS: usize = 1023;

/// The bytes that the table takes for each allocation that it has room for.
pub(crate) const ENTRY_BYTES: u64 = 43;

// An entry is three words, to keep the table small. The first two are the site. The last has these
// fields, from its low end, and the size in the rest. Its stack is an index plus 1, or 0 for none.
const ALLOCATOR_BITS: u32 = 3;
const INTERVAL_BITS: u32 = 10;
const STACK_BITS: u32 = 10;
static_assert!(Allocator::ALL.len() <= 1 << ALLOCATOR_BITS);
static_assert!(MAX_INTERVALS < 1 << INTERVAL_BITS && MAX_STACKS < 1 << STACK_BITS);

/// What allocations are grouped by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Site {
    /// The caller's address. For an allocator whose tracepoint lacks that, the size stands in.
    pub(crate) address: usize,
    /// The stable address of the followed code on whose behalf that was called, if it was looked for.
    pub(crate) owner: usize,
    /// Whether the context was out of scope, so that the allocation counts only for its owner.
    pub(crate) is_shared: bool,
}

impl Site {
    /// Returns the site at `address` of an allocation from a context in scope.
    pub(crate) fn in_scope(address: usize) -> Self {
        Self {
            address,
            owner: 0,
            is_shared: false,
        }
    }

    /// Returns the site at `address` of an allocation that counts for its `owner`.
    pub(crate) fn shared(address: usize, owner: usize) -> Self {
        Self {
            address,
            owner,
            is_shared: true,
        }
    }

    #[inline(always)]
    fn words(self) -> [u64; 2] {
        [
            self.address as u64,
            (self.owner as u64) << 1 | u64::from(self.is_shared),
        ]
    }

    /// Returns a number for use in a table, which another site is most unlikely to have.
    #[inline(always)]
    pub(crate) fn key(self) -> u64 {
        let [address, owner] = self.words();
        address ^ owner.wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }
}

/// An allocation that has not been freed.
#[derive(Clone, Copy)]
pub(crate) struct LiveAllocation {
    /// What the probe knows it by.
    pub(crate) key: u64,
    /// Where it comes from.
    pub(crate) allocator: Allocator,
    /// Where it was made.
    pub(crate) site: Site,
    /// Its bytes.
    pub(crate) size: u64,
    /// The interval in which it was made.
    pub(crate) interval: usize,
    /// Its index for [`Tracker::stack`], if a stack was taken.
    pub(crate) stack: Option<usize>,
}

impl LiveAllocation {
    #[inline(always)]
    fn decode(key: u64, [address, owner, mut word]: [u64; 3]) -> Self {
        let mut take_field = |bits: u32| {
            let value = word & ((1 << bits) - 1);
            word >>= bits;
            value as usize
        };
        let allocator = take_field(ALLOCATOR_BITS);
        let interval = take_field(INTERVAL_BITS);
        let stack = take_field(STACK_BITS);
        Self {
            key,
            allocator: Allocator::ALL.get(allocator).copied().unwrap_or_default(),
            site: Site {
                address: address as usize,
                owner: (owner >> 1) as usize,
                is_shared: owner & 1 == 1,
            },
            size: word,
            interval,
            stack: stack.checked_sub(1),
        }
    }
}

/// A table of the live allocations.
pub(crate) struct Tracker {
    live: Table<3>,
    /// The modules that sites and stacks lie in.
    pub(crate) code: Arc<CodeMap>,
    /// Counts of the allocations that are not in that table.
    pub(crate) untracked: Untracked,
    /// The allocations that have failed during this interval.
    failures: AtomicU64,
    /// The interval that is running.
    interval: AtomicU64,
    /// The sites at which stacks are taken. A stack costs several times what a create does, so
    /// these are only the sites that have kept something.
    stack_sites: Table<0>,
    /// Their number, which spares a healthy run the look-up.
    stack_site_count: AtomicUsize,
    stacks: StackDepot,
}

impl Tracker {
    /// Creates a tracker with room for at least `allocations`.
    pub(crate) fn new(allocations: usize, code: &Arc<CodeMap>) -> Result<Self> {
        Ok(Self {
            live: Table::new(allocations)?,
            untracked: Untracked::new(code.clone())?,
            code: code.clone(),
            failures: AtomicU64::new(0),
            interval: AtomicU64::new(0),
            stack_sites: Table::new(MAX_STACKS)?,
            stack_site_count: AtomicUsize::new(0),
            stacks: StackDepot::new(MAX_STACKS)?,
        })
    }

    /// Records an allocation by the calling context.
    #[inline(always)]
    pub(crate) fn allocated(&self, key: u64, allocator: Allocator, site: Site, size: u64) {
        let needs_stack =
            self.stack_site_count.load(Relaxed) > 0 && self.stack_sites.get(site.key()).is_some();
        let stack = if needs_stack {
            self.save_stack(site.address)
        } else {
            0
        };
        let word = (size << STACK_BITS | stack) << INTERVAL_BITS | self.interval.load(Relaxed);
        let word = word << ALLOCATOR_BITS | allocator as u64;
        let [address, owner] = site.words();
        self.live.insert(key, [address, owner, word]);
    }

    /// Not inlined, so that only this path needs room on the stack for the frames.
    #[cold]
    #[inline(never)]
    fn save_stack(&self, site: usize) -> u64 {
        let mut frames = stack::capture_context(site);
        for frame in frames.iter_mut() {
            *frame = self.code.stable(*frame);
        }
        // The site may be a stable address too, which the frames have only now become.
        stack::start_at(&mut frames, site);
        let index = self.stacks.save(&frames);
        index.map_or(0, |index| index as u64 + 1)
    }

    /// Records a free by anyone, and tells whether the allocation was the run's.
    #[inline(always)]
    pub(crate) fn freed(&self, key: u64) -> bool {
        self.live.remove(key)
    }

    /// Like [`Self::freed`], and returns the allocation.
    #[inline(always)]
    pub(crate) fn take(&self, key: u64) -> Option<LiveAllocation> {
        self.live
            .take(key)
            .map(|words| LiveAllocation::decode(key, words))
    }

    /// Records an allocation that has failed.
    pub(crate) fn failed(&self) {
        self.failures.fetch_add(1, Relaxed);
    }

    /// Starts or stops taking stacks at `site`.
    pub(crate) fn take_stacks(&self, site: Site, enable: bool) {
        if enable {
            self.stack_sites.insert(site.key(), []);
            self.stack_site_count.fetch_add(1, Relaxed);
        } else if self.stack_sites.remove(site.key()) {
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
        self.interval
            .store(index.min(MAX_INTERVALS) as u64, Relaxed);
    }

    /// Dates the allocations to the intervals that `merge` makes.
    ///
    /// One that is made meanwhile may keep its old number, and then looks newer than it is.
    pub(super) fn merge(&self, merge: Merge) {
        const FIELD: u64 = ((1 << INTERVAL_BITS) - 1) << ALLOCATOR_BITS;

        let renumber = |old: u64| merge.index(old as usize) as u64;
        self.live.change_last_words(|word| {
            word & !FIELD | renumber((word & FIELD) >> ALLOCATOR_BITS) << ALLOCATOR_BITS
        });
        self.interval
            .store(renumber(self.interval.load(Relaxed)), Relaxed);
    }

    /// Calls `visit` with each live allocation.
    pub(super) fn scan(&self, mut visit: impl FnMut(LiveAllocation) -> Result) -> Result {
        self.live
            .scan(|key, words| visit(LiveAllocation::decode(key, words)))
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
