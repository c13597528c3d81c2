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
/// More would be past what `kvmalloc` takes without a warning.
const MOST_BUCKETS: usize = 1 << 23;
const WAYS: usize = 7;
/// The most buckets that an insertion tries.
const REACH: usize = 256;

#[derive(Default)]
#[repr(align(64))]
struct Bucket {
    keys: [AtomicU64; WAYS],
    /// How many entries found this bucket full and live further on.
    passed: AtomicU64,
}

/// A multimap of fixed capacity, from keys other than 0 and `u64::MAX` to `N` words.
pub(crate) struct Table<const N: usize> {
    buckets: KVVec<Bucket>,
    values: KVVec<[[AtomicU64; N]; WAYS]>,
    lost: AtomicU64,
}

impl<const N: usize> Table<N> {
    /// Creates a table with room for at least `entries`.
    pub(crate) fn new(entries: usize) -> Result<Self> {
        let count = entries.div_ceil(WAYS).checked_next_power_of_two();
        let count = count.filter(|&it| it <= MOST_BUCKETS).ok_or(ENOMEM)?;
        let mut buckets = KVVec::with_capacity(count, GFP_KERNEL)?;
        let mut values = KVVec::with_capacity(count, GFP_KERNEL)?;
        for _ in 0..count {
            buckets.push(Bucket::default(), GFP_KERNEL)?;
            let zeros = [const { [const { AtomicU64::new(0) }; N] }; WAYS];
            values.push(zeros, GFP_KERNEL)?;
        }
        Ok(Self {
            buckets,
            values,
            lost: AtomicU64::new(0),
        })
    }

    /// Returns the buckets in which `key` may be, in order.
    #[inline(always)]
    fn path(&self, key: u64) -> impl Iterator<Item = (usize, &Bucket)> {
        // Allocators hand out neighbours, and keeping their keys together saves cache and TLB
        // misses. Keys that collide part ways after the first bucket.
        let mix = |bits: u64| bits.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let hash = |key: u64| (mix(mix(key) ^ mix(key) >> 32) >> 32) as usize;
        let first = hash(key >> 12) + (key as usize >> 6 & 63);
        let stride = hash(key) | 1;
        let mask = self.buckets.len().wrapping_sub(1);
        (0..REACH).map_while(move |step| {
            let index = first.wrapping_add(step.wrapping_mul(stride)) & mask;
            Some((index, self.buckets.get(index)?))
        })
    }

    fn slot(&self, bucket: usize, way: usize) -> Option<&[AtomicU64; N]> {
        self.values.get(bucket)?.get(way)
    }

    /// Returns the first entry for `key` that `take` accepts, and how many buckets it passed.
    #[inline(always)]
    fn search<'a, T>(
        &'a self,
        key: u64,
        take: impl Fn(&AtomicU64, &'a [AtomicU64; N]) -> Option<T>,
    ) -> Option<(usize, T)> {
        if key == EMPTY || key == CLAIMED {
            return None;
        }
        for (step, (index, bucket)) in self.path(key).enumerate() {
            for (way, held) in bucket.keys.iter().enumerate() {
                if held.load(Acquire) == key {
                    if let Some(found) = take(held, self.slot(index, way)?) {
                        return Some((step, found));
                    }
                }
            }
            if bucket.passed.load(Relaxed) == 0 {
                break;
            }
        }
        None
    }

    fn unpass(&self, key: u64, buckets: usize) {
        for (_, bucket) in self.path(key).take(buckets) {
            bucket.passed.fetch_sub(1, Relaxed);
        }
    }

    /// Returns the value of an entry for `key`.
    #[inline]
    pub(crate) fn get(&self, key: u64) -> Option<&[AtomicU64; N]> {
        self.search(key, |_, value| Some(value)).map(|it| it.1)
    }

    /// Removes an entry for `key`, and tells whether there was one.
    #[inline]
    pub(crate) fn remove(&self, key: u64) -> bool {
        let take = |held: &AtomicU64, _| held.compare_exchange(key, EMPTY, Release, Relaxed).ok();
        let found = self.search(key, take);
        found.map(|(passed, _)| self.unpass(key, passed)).is_some()
    }

    /// Adds an entry, or counts it as lost if there is no room.
    #[inline]
    pub(crate) fn insert(&self, key: u64, value: [u64; N]) {
        if key != EMPTY && key != CLAIMED {
            for (index, bucket) in self.path(key) {
                for (way, held) in bucket.keys.iter().enumerate() {
                    let claim = || held.compare_exchange(EMPTY, CLAIMED, Acquire, Relaxed);
                    if held.load(Relaxed) == EMPTY && claim().is_ok() {
                        for (word, new) in self.slot(index, way).into_iter().flatten().zip(value) {
                            word.store(new, Relaxed);
                        }
                        return held.store(key, Release);
                    }
                }
                bucket.passed.fetch_add(1, Relaxed);
            }
            self.unpass(key, REACH);
        }
        self.lost.fetch_add(1, Relaxed);
    }

    /// Calls `visit` with each entry. One that comes or goes meanwhile may or may not be seen.
    pub(crate) fn scan(&self, mut visit: impl FnMut(u64, [u64; N]) -> Result) -> Result {
        for (bucket, values) in self.buckets.iter().zip(self.values.iter()) {
            for (held, value) in bucket.keys.iter().zip(values) {
                let key = held.load(Acquire);
                if key != EMPTY && key != CLAIMED {
                    let value = value.each_ref().map(|word| word.load(Acquire));
                    if held.load(Relaxed) == key {
                        visit(key, value)?;
                    }
                }
            }
        }
        Ok(())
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
