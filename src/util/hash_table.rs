// SPDX-License-Identifier: GPL-2.0

//! A hash table that probes can use from any context, on any number of CPUs.
//!
//! Every free on the machine looks here, so a miss costs one cache line, read without a lock. The
//! atomics are those of `core`: no C code shares them, and the kernel's are function calls.

use core::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Relaxed, Release},
};
use kernel::prelude::*;

const EMPTY: u64 = 0;
/// The key of a slot whose value is being written.
const CLAIMED: u64 = u64::MAX;
const WAYS: usize = 7;
/// The most buckets that an insertion tries, besides the key's home bucket.
const MAX_PROBES: usize = 256;
/// The distance between those. A prime above any number of buckets visits each before it repeats.
const STRIDE: usize = 2_654_435_761;
/// Keys that differ only in this many low bits share a home bucket.
const NEAR_BITS: u32 = 7;
/// Keys that differ only in this many low bits have consecutive home buckets.
const REGION_BITS: u32 = 14;

/// `keys` and `overflowed` fill the first cache line, which is all that a miss reads.
#[repr(C, align(64))]
struct Bucket<const N: usize> {
    keys: [AtomicU64; WAYS],
    /// How many entries found this bucket full, and are in a later bucket of their probe sequence.
    overflowed: AtomicU64,
    values: [[AtomicU64; N]; WAYS],
}

impl<const N: usize> Bucket<N> {
    const fn new() -> Self {
        Self {
            keys: [const { AtomicU64::new(EMPTY) }; WAYS],
            overflowed: AtomicU64::new(0),
            values: [const { [const { AtomicU64::new(0) }; N] }; WAYS],
        }
    }

    /// Returns the slots that hold `key`.
    #[inline(always)]
    fn slots(&self, key: u64) -> impl Iterator<Item = Slot<'_, N>> {
        let all = self.keys.iter().zip(&self.values);
        let found = all.filter(move |(held, _)| held.load(Acquire) == key);
        found.map(|(key, value)| Slot { key, value })
    }

    #[inline(always)]
    fn has_overflowed(&self) -> bool {
        self.overflowed.load(Relaxed) != 0
    }
}

struct Slot<'a, const N: usize> {
    key: &'a AtomicU64,
    value: &'a [AtomicU64; N],
}

impl<const N: usize> Slot<'_, N> {
    /// Empties the slot, unless another CPU has taken `key` from it.
    #[inline(always)]
    fn take(&self, key: u64) -> bool {
        let taken = self.key.compare_exchange(key, EMPTY, Release, Relaxed);
        taken.is_ok()
    }

    /// Fills the slot, unless another CPU has.
    #[inline(always)]
    fn fill(&self, key: u64, value: [u64; N]) -> bool {
        let claim = self.key.compare_exchange(EMPTY, CLAIMED, Acquire, Relaxed);
        if claim.is_ok() {
            for (word, new) in self.value.iter().zip(value) {
                word.store(new, Release);
            }
            self.key.store(key, Release);
        }
        claim.is_ok()
    }
}

/// Maps `key` evenly to a number below `count`.
#[inline(always)]
fn hash(key: u64, count: usize) -> usize {
    let mix = |bits: u64| bits.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mix(mix(key) ^ mix(key) >> 32) >> 32).wrapping_mul(count as u64) >> 32) as usize
}

/// A multimap of fixed capacity, from keys other than 0 and `u64::MAX` to `N` words.
///
/// Each operation makes one inlined try in the key's home bucket. Only if that is full, or another
/// CPU races with it, does it walk the key's whole probe sequence.
pub(crate) struct Table<const N: usize> {
    buckets: KVVec<Bucket<N>>,
    lost: AtomicU64,
}

impl<const N: usize> Table<N> {
    /// Creates a table with room for at least `entries`.
    pub(crate) fn new(entries: usize) -> Result<Self> {
        // The last free slots of a table are hard to find, so each bucket has one to spare.
        let count = entries.div_ceil(WAYS - 1).max(1);
        // More would be past what `kvmalloc` takes without a warning.
        if count.saturating_mul(size_of::<Bucket<N>>()) > i32::MAX as usize {
            return Err(ENOMEM);
        }
        let mut buckets = KVVec::with_capacity(count, GFP_KERNEL)?;
        for _ in 0..count {
            buckets.push(Bucket::new(), GFP_KERNEL)?;
        }
        Ok(Self {
            buckets,
            lost: AtomicU64::new(0),
        })
    }

    /// Returns the first bucket for `key`. Allocators return neighboring addresses, so keeping
    /// those together saves cache and TLB misses.
    #[inline(always)]
    fn home(&self, key: u64) -> Option<&Bucket<N>> {
        let count = self.buckets.len();
        let index =
            hash(key >> REGION_BITS, count) + (key as usize % (1 << REGION_BITS) >> NEAR_BITS);
        let wrapped = || self.buckets.get(index.checked_rem(count)?);
        let bucket = self.buckets.get(index).or_else(wrapped);
        bucket.filter(|_| key != EMPTY && key != CLAIMED)
    }

    /// Returns the buckets in which `key` may be, in order. Neighbors share only the first.
    fn probe_sequence(&self, key: u64) -> impl Iterator<Item = &Bucket<N>> {
        let count = self.buckets.len();
        let home = self.home(key);
        let second = hash(key, count);
        let rest = (0..MAX_PROBES).map_while(move |step| {
            home.and(
                self.buckets
                    .get((second + step * STRIDE).checked_rem(count)?),
            )
        });
        Iterator::chain(home.into_iter(), rest)
    }

    /// Returns the first slot of `key` that `accept` takes, and how many buckets came before it.
    #[cold]
    fn search(
        &self,
        key: u64,
        accept: impl Fn(&Slot<'_, N>) -> bool,
    ) -> Option<(Slot<'_, N>, usize)> {
        for (skipped, bucket) in self.probe_sequence(key).enumerate() {
            if let Some(slot) = bucket.slots(key).find(&accept) {
                return Some((slot, skipped));
            }
            if !bucket.has_overflowed() {
                break;
            }
        }
        None
    }

    /// Undoes what an insertion of `key` counted in its first `buckets`.
    fn uncount_overflow(&self, key: u64, buckets: usize) {
        for bucket in self.probe_sequence(key).take(buckets) {
            bucket.overflowed.fetch_sub(1, Relaxed);
        }
    }

    /// Returns the value of an entry for `key`.
    #[inline(always)]
    pub(crate) fn get(&self, key: u64) -> Option<&[AtomicU64; N]> {
        let home = self.home(key)?;
        match home.slots(key).next() {
            Some(slot) => Some(slot.value),
            None if home.has_overflowed() => self.search(key, |_| true).map(|(slot, _)| slot.value),
            None => None,
        }
    }

    /// Removes an entry for `key`, and tells whether there was one.
    #[inline(always)]
    pub(crate) fn remove(&self, key: u64) -> bool {
        self.home(key)
            .is_some_and(|home| match home.slots(key).next() {
                Some(slot) => slot.take(key) || self.remove_slow(key),
                None => home.has_overflowed() && self.remove_slow(key),
            })
    }

    /// Removes an entry for `key`, and returns its value. No other CPU may be removing that key.
    #[inline(always)]
    pub(crate) fn take(&self, key: u64) -> Option<[u64; N]> {
        let value = self.get(key)?.each_ref().map(|word| word.load(Acquire));
        self.remove(key).then_some(value)
    }

    #[cold]
    fn remove_slow(&self, key: u64) -> bool {
        let found = self.search(key, |slot| slot.take(key));
        found
            .map(|(_, skipped)| self.uncount_overflow(key, skipped))
            .is_some()
    }

    /// Adds an entry, or counts it as lost if there is no room.
    #[inline(always)]
    pub(crate) fn insert(&self, key: u64, value: [u64; N]) {
        let slot = self.home(key).and_then(|home| home.slots(EMPTY).next());
        if !slot.is_some_and(|slot| slot.fill(key, value)) {
            self.insert_slow(key, value);
        }
    }

    /// Adds an entry if its home bucket has room. This stays quick when the table is full.
    #[inline(always)]
    pub(crate) fn insert_if_room(&self, key: u64, value: [u64; N]) {
        if let Some(slot) = self.home(key).and_then(|home| home.slots(EMPTY).next()) {
            slot.fill(key, value);
        }
    }

    #[cold]
    fn insert_slow(&self, key: u64, value: [u64; N]) {
        for bucket in self.probe_sequence(key) {
            if bucket.slots(EMPTY).any(|slot| slot.fill(key, value)) {
                return;
            }
            bucket.overflowed.fetch_add(1, Relaxed);
        }
        self.uncount_overflow(key, usize::MAX);
        self.lost.fetch_add(1, Relaxed);
    }

    /// Calls `visit` with each entry. One that comes or goes meanwhile may or may not be seen,
    /// and one that goes and comes back may be seen with words of both its values.
    pub(crate) fn scan(&self, mut visit: impl FnMut(u64, [u64; N]) -> Result) -> Result {
        for bucket in self.buckets.iter() {
            // Most buckets are empty, and this test has no branch for each key.
            let keys = bucket.keys.iter().map(|held| held.load(Relaxed));
            if keys.fold(EMPTY, |any, key| any | key) == EMPTY {
                continue;
            }
            for (held, value) in bucket.keys.iter().zip(&bucket.values) {
                let key = held.load(Acquire);
                if key != EMPTY && key != CLAIMED {
                    let value = value.each_ref().map(|word| word.load(Acquire));
                    // The slot may have been reused while its value was read.
                    if held.load(Relaxed) == key {
                        visit(key, value)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Replaces the last word of each value by what `change` makes of it.
    ///
    /// An entry that is added meanwhile may or may not be changed.
    pub(crate) fn change_last_words(&self, change: impl Fn(u64) -> u64) {
        for bucket in self.buckets.iter() {
            for (held, value) in bucket.keys.iter().zip(&bucket.values) {
                if let Some(word) = value.last().filter(|_| held.load(Acquire) != EMPTY) {
                    let old = word.load(Relaxed);
                    // If this fails, the slot has been reused.
                    let _ = word.compare_exchange(old, change(old), Relaxed, Relaxed);
                }
            }
        }
    }

    /// Returns how many entries fit.
    pub(crate) fn capacity(&self) -> usize {
        self.buckets.len() * WAYS
    }

    /// Returns how many entries found no room.
    pub(crate) fn lost(&self) -> u64 {
        self.lost.load(Relaxed)
    }
}
