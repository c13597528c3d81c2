// SPDX-License-Identifier: GPL-2.0

//! Call stacks kept by probes, each stored once.
//!
//! The kernel's stack depot would keep them until reboot.

use super::stack::{Frames, DEPTH};
use core::sync::atomic::{
    AtomicBool, AtomicUsize,
    Ordering::{Acquire, Relaxed, Release},
};
use kernel::prelude::*;

#[derive(Default)]
struct Slot {
    /// Not 0 once the slot is taken.
    hash: AtomicUsize,
    /// Whether the frames are complete.
    written: AtomicBool,
    frames: [AtomicUsize; DEPTH],
}

/// A set of stacks of fixed capacity.
pub(crate) struct StackDepot {
    slots: KVVec<Slot>,
}

impl StackDepot {
    /// Creates a set with room for `capacity` stacks.
    pub(crate) fn new(capacity: usize) -> Result<Self> {
        let mut slots = KVVec::with_capacity(capacity, GFP_KERNEL)?;
        for _ in 0..capacity {
            slots.push(Slot::default(), GFP_KERNEL)?;
        }
        Ok(Self { slots })
    }

    /// Returns the index of `frames`, storing them if they are new. Safe in any context.
    pub(crate) fn save(&self, frames: &Frames) -> Option<usize> {
        let mix = |hash: usize, frame: &usize| {
            (hash.rotate_left(23) ^ frame).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        // Stacks are told apart by their hashes alone, since the frames may not be written yet.
        let hash = frames.iter().fold(0, mix) | 1;
        let first = (hash >> 32).checked_rem(self.slots.len())?;
        Iterator::chain(first..self.slots.len(), 0..first).find(|&index| {
            self.slots.get(index).is_some_and(|slot| {
                let claim = slot.hash.compare_exchange(0, hash, Relaxed, Relaxed);
                if claim.is_ok() {
                    let pairs = slot.frames.iter().zip(frames);
                    pairs.for_each(|(to, from)| to.store(*from, Relaxed));
                    slot.written.store(true, Release);
                }
                claim.is_ok() || claim == Err(hash)
            })
        })
    }

    /// Returns the stack at `index`.
    pub(crate) fn get(&self, index: usize) -> Option<Frames> {
        let slot = self
            .slots
            .get(index)
            .filter(|slot| slot.written.load(Acquire))?;
        Some(slot.frames.each_ref().map(|frame| frame.load(Relaxed)))
    }

    /// Returns all the stacks.
    pub(crate) fn all(&self) -> impl Iterator<Item = Frames> + '_ {
        (0..self.slots.len()).filter_map(|index| self.get(index))
    }
}
