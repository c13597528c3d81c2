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
/// The most buckets that an insertion tries, besides the key's home.
const REACH: usize = 256;
/// The distance between those. It is a prime, and more than any count, so it reaches them all.
const STRIDE: usize = 2_654_435_761;
/// Keys that differ only in this many low bits share a home...
const NEAR_BITS: u32 = 7;
/// ...and those that differ in this many have homes in a row.
const REGION_BITS: u32 = 14;

#[derive(Default)]
#[repr(align(64))]
struct Bucket {
    keys: [AtomicU64; WAYS],
    /// How many entries found this bucket full and live further on.
    passed: AtomicU64,
}

impl Bucket {
    /// Returns the first way that holds `key` and that `accept` takes.
    #[inline(always)]
    fn find(&self, key: u64, accept: &impl Fn(&AtomicU64) -> bool) -> Option<usize> {
        let mut keys = self.keys.iter();
        keys.position(|held| held.load(Acquire) == key && accept(held))
    }
}

/// Maps `key` evenly to a number below `count`.
#[inline(always)]
fn hash(key: u64, count: usize) -> usize {
    let mix = |bits: u64| bits.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (((mix(mix(key) ^ mix(key) >> 32) >> 32) * count as u64) >> 32) as usize
}

/// A multimap of fixed capacity, from keys other than 0 and `u64::MAX` to `N` words.
///
/// A key is in its home bucket unless that was full. Only that rare case is not inlined.
pub(crate) struct Table<const N: usize> {
    buckets: KVVec<Bucket>,
    values: KVVec<[[AtomicU64; N]; WAYS]>,
    lost: AtomicU64,
}

impl<const N: usize> Table<N> {
    /// Creates a table with room for at least `entries`.
    pub(crate) fn new(entries: usize) -> Result<Self> {
        // The last free slots of a table are hard to find, so each bucket has one to spare.
        let count = entries.div_ceil(WAYS - 1).max(1);
        if count > MOST_BUCKETS {
            return Err(ENOMEM);
        }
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

    /// Allocators hand out neighbours, and keeping their keys together saves cache and TLB misses.
    #[inline(always)]
    fn home(&self, key: u64) -> Option<(usize, &Bucket)> {
        let count = self.buckets.len();
        let index =
            hash(key >> REGION_BITS, count) + (key as usize % (1 << REGION_BITS) >> NEAR_BITS);
        let index = if index < count {
            index
        } else {
            index.checked_rem(count)?
        };
        let bucket = self.buckets.get(index)?;
        (key != EMPTY && key != CLAIMED).then_some((index, bucket))
    }

    /// Returns the buckets in which `key` may be, in order. Neighbours part ways after the first.
    fn path(&self, key: u64) -> impl Iterator<Item = (usize, &Bucket)> {
        let count = self.buckets.len();
        let second = hash(key, count);
        let rest = (0..REACH).map_while(move |step| {
            let index = (second + step * STRIDE).checked_rem(count)?;
            Some((index, self.buckets.get(index)?))
        });
        Iterator::chain(self.home(key).into_iter(), rest)
    }

    #[inline(always)]
    fn slot(&self, bucket: usize, way: usize) -> Option<&[AtomicU64; N]> {
        self.values.get(bucket)?.get(way)
    }

    /// Returns the place of the first entry for `key` that `accept` takes, and how many buckets
    /// it passed.
    #[inline(always)]
    fn search(&self, key: u64, accept: impl Fn(&AtomicU64) -> bool) -> Option<[usize; 3]> {
        let (index, home) = self.home(key)?;
        match home.find(key, &accept) {
            Some(way) => Some([index, way, 0]),
            None if home.passed.load(Relaxed) == 0 => None,
            None => self.search_further(key, &accept),
        }
    }

    #[cold]
    fn search_further(&self, key: u64, accept: &dyn Fn(&AtomicU64) -> bool) -> Option<[usize; 3]> {
        for (passed, (index, bucket)) in self.path(key).enumerate().skip(1) {
            if let Some(way) = bucket.find(key, &accept) {
                return Some([index, way, passed]);
            }
            if bucket.passed.load(Relaxed) == 0 {
                break;
            }
        }
        None
    }

    #[cold]
    fn unpass(&self, key: u64, buckets: usize) {
        for (_, bucket) in self.path(key).take(buckets) {
            bucket.passed.fetch_sub(1, Relaxed);
        }
    }

    /// Returns the value of an entry for `key`.
    #[inline(always)]
    pub(crate) fn get(&self, key: u64) -> Option<&[AtomicU64; N]> {
        let [index, way, _] = self.search(key, |_| true)?;
        self.slot(index, way)
    }

    /// Removes an entry for `key`, and tells whether there was one.
    #[inline(always)]
    pub(crate) fn remove(&self, key: u64) -> bool {
        let take = |held: &AtomicU64| held.compare_exchange(key, EMPTY, Release, Relaxed).is_ok();
        let found = self.search(key, take);
        if let Some([_, _, passed @ (1..)]) = found {
            self.unpass(key, passed);
        }
        found.is_some()
    }

    /// Adds an entry to one bucket, if that has room.
    #[inline(always)]
    fn place(&self, (index, bucket): (usize, &Bucket), key: u64, value: [u64; N]) -> Option<()> {
        let claim = |held: &AtomicU64| {
            held.compare_exchange(EMPTY, CLAIMED, Acquire, Relaxed)
                .is_ok()
        };
        let way = bucket.find(EMPTY, &claim)?;
        for (word, new) in self.slot(index, way)?.iter().zip(value) {
            word.store(new, Relaxed);
        }
        bucket.keys.get(way).map(|held| held.store(key, Release))
    }

    /// Adds an entry, or counts it as lost if there is no room.
    #[inline(always)]
    pub(crate) fn insert(&self, key: u64, value: [u64; N]) {
        if self
            .home(key)
            .and_then(|home| self.place(home, key, value))
            .is_none()
        {
            self.insert_further(key, value);
        }
    }

    #[cold]
    fn insert_further(&self, key: u64, value: [u64; N]) {
        if self.home(key).is_some() {
            for next in self.path(key) {
                if self.place(next, key, value).is_some() {
                    return;
                }
                next.1.passed.fetch_add(1, Relaxed);
            }
            self.unpass(key, usize::MAX);
        }
        self.lost.fetch_add(1, Relaxed);
    }

    /// Calls `visit` with each entry. One that comes or goes meanwhile may or may not be seen.
    pub(crate) fn scan(&self, mut visit: impl FnMut(u64, [u64; N]) -> Result) -> Result {
        for (bucket, values) in self.buckets.iter().zip(self.values.iter()) {
            let keys = bucket.keys.iter().map(|held| held.load(Relaxed));
            if keys.fold(EMPTY, |any, key| any | key) == EMPTY {
                continue;
            }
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
