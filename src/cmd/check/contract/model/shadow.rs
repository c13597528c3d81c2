// SPDX-License-Identifier: GPL-2.0

//! What the memory of a trial should hold.

use crate::cmd::check::contract::{layout, Rule};
use core::ops::Range;
use kernel::prelude::*;

/// The most ranges that are left open one by one.
const MAX_LOOSE: usize = 256;

pub(super) struct Shadow {
    first: KVVec<u8>,
    bytes: KVVec<u8>,
    /// What the device is free to write.
    loose: KVVec<Range<usize>>,
}

impl Shadow {
    pub(super) fn new() -> Result<Self> {
        let mut first = KVVec::from_elem(0, layout::BYTES, GFP_KERNEL)?;
        layout::fill(&mut first);
        Ok(Self {
            first,
            bytes: KVVec::from_elem(0, layout::BYTES, GFP_KERNEL)?,
            loose: KVVec::with_capacity(MAX_LOOSE, GFP_KERNEL)?,
        })
    }

    pub(super) fn reset(&mut self) -> &[u8] {
        self.bytes.copy_from_slice(&self.first);
        self.loose.clear();
        &self.bytes
    }

    /// Copies the parts of `from` into the parts of `to`, after the first `skip` bytes of those.
    pub(super) fn copy(
        &mut self,
        from: impl Iterator<Item = Range<usize>>,
        mut to: impl Iterator<Item = Range<usize>>,
        mut skip: usize,
    ) {
        let mut room = 0..0;
        for mut part in Iterator::chain(core::iter::once(0..skip), from) {
            while !part.is_empty() {
                if room.is_empty() {
                    let Some(next) = to.next() else { return };
                    self.loose.retain(|it| *it != next);
                    room = next;
                }
                let length = part.len().min(room.len());
                match skip {
                    0 => self
                        .bytes
                        .copy_within(part.start..part.start + length, room.start),
                    _ => self.loosen(room.start..room.start + length),
                }
                skip = skip.saturating_sub(length);
                (part.start, room.start) = (part.start + length, room.start + length);
            }
        }
    }

    /// Replaces each byte of the word that atomics work on.
    pub(super) fn change_word(&mut self, change: impl Fn(u8) -> u8) {
        let word = self.bytes.get_mut(layout::WORD).unwrap_or_default();
        word.iter_mut().for_each(|byte| *byte = change(*byte));
    }

    /// Lets the device write anything to `range`.
    pub(super) fn loosen(&mut self, range: Range<usize>) {
        if !self.loose.contains(&range) && self.loose.push_within_capacity(range).is_err() {
            self.loosen_all();
        }
    }

    /// Lets the device write anything, anywhere.
    pub(super) fn loosen_all(&mut self) {
        self.loose.clear();
        // There is room.
        let _ = self.loose.push_within_capacity(0..layout::BYTES);
    }

    pub(super) fn is_loose(&self) -> bool {
        !self.loose.is_empty()
    }

    /// Holds the device to what it has written so far.
    pub(super) fn tighten(&mut self) {
        self.loose.clear();
    }

    /// Says where `memory` is wrong, if it is.
    pub(super) fn compare(&mut self, memory: &[u8]) -> Option<Rule> {
        for range in &self.loose {
            if let Some((ours, real)) = self
                .bytes
                .get_mut(range.clone())
                .zip(memory.get(range.clone()))
            {
                ours.copy_from_slice(real);
            }
        }
        if *self.bytes == *memory {
            return None;
        }
        let pairs = self.bytes.iter().zip(memory).enumerate();
        let mut wrong = pairs.filter(|(_, (ours, real))| ours != real);
        let (first, _) = wrong.next()?;
        Some(Rule::Memory(first, 1 + wrong.count()))
    }
}
