// SPDX-License-Identifier: GPL-2.0

//! A fixed number of records, in which a hook describes the first of each sort of occurrence and
//! counts the rest. It takes no lock and allocates nothing, so it is safe in any context.

use core::{
    hash::{Hash, Hasher},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};
use kernel::{prelude::*, sync::SetOnce};

/// Returns a key for the sort that `traits` describe.
pub(super) fn key(traits: &impl Hash) -> u64 {
    /// FNV-1a.
    struct Fnv(u64);

    impl Hasher for Fnv {
        fn write(&mut self, bytes: &[u8]) {
            for &byte in bytes {
                self.0 = (self.0 ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
            }
        }

        fn finish(&self) -> u64 {
            self.0
        }
    }

    let mut hasher = Fnv(0xcbf2_9ce4_8422_2325);
    traits.hash(&mut hasher);
    hasher.finish().max(1)
}

/// All occurrences of one sort. `T` describes the first, and `X` is whatever else is kept.
pub(super) struct Slot<T, X> {
    /// What tells the sort from all others, or 0 while the slot is free.
    key: AtomicU64,
    count: AtomicU64,
    first: SetOnce<T>,
    pub(super) extra: X,
}

impl<T, X> Slot<T, X> {
    pub(super) fn count(&self) -> u64 {
        self.count.load(Relaxed)
    }

    /// Counts one more occurrence.
    pub(super) fn add(&self) {
        self.count.fetch_add(1, Relaxed);
    }
}

pub(super) struct Slots<T, X = ()> {
    slots: KVVec<Slot<T, X>>,
    unrecorded: AtomicU64,
}

impl<T, X> Slots<T, X> {
    pub(super) fn new(count: usize, extra: impl Fn() -> Result<X>) -> Result<Self> {
        let mut slots = KVVec::with_capacity(count, GFP_KERNEL)?;
        for _ in 0..count {
            let slot = Slot {
                key: AtomicU64::new(0),
                count: AtomicU64::new(0),
                first: SetOnce::new(),
                extra: extra()?,
            };
            slots.push(slot, GFP_KERNEL)?;
        }
        Ok(Self {
            slots,
            unrecorded: AtomicU64::new(0),
        })
    }

    /// Counts an occurrence under `key`, which is not 0, and has `describe` it if it is the first.
    pub(super) fn record(&self, key: u64, describe: impl FnOnce(&X) -> T) -> Option<&Slot<T, X>> {
        // Find the key's slot, or claim the first free one. Other CPUs may be doing the same.
        for slot in &self.slots {
            let claim = match slot.key.load(Relaxed) {
                0 => slot.key.compare_exchange(0, key, Relaxed, Relaxed),
                claim => Err(claim),
            };
            if claim.is_err_and(|claim| claim != key) {
                continue;
            }
            slot.add();
            if claim.is_ok() {
                slot.first.populate(describe(&slot.extra));
            }
            return Some(slot);
        }
        self.unrecorded.fetch_add(1, Relaxed);
        None
    }

    /// Returns the sorts in the order in which they came, up to one that is still being described.
    pub(super) fn iter(&self) -> impl Iterator<Item = (&Slot<T, X>, &T)> + Clone {
        let slots = self.slots.iter();
        slots.map_while(|slot| Some((slot, slot.first.as_ref()?)))
    }

    /// Returns how many occurrences came when all slots were taken.
    pub(super) fn unrecorded(&self) -> u64 {
        self.unrecorded.load(Relaxed)
    }
}
