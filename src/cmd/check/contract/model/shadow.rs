// SPDX-License-Identifier: GPL-2.0

//! What the memory of a trial should hold.

use crate::cmd::check::contract::{layout, Rule};
use core::ops::Range;
use kernel::prelude::*;

/// The most ranges that are exempted singly. With more, all of the memory is.
const MAX_UNCHECKED: usize = 256;

/// The predicted contents of the memory.
pub(super) struct ShadowMemory {
    initial: KVVec<u8>,
    bytes: KVVec<u8>,
    /// The ranges whose contents cannot be predicted.
    unchecked: KVVec<Range<usize>>,
}

impl ShadowMemory {
    pub(super) fn new() -> Result<Self> {
        let mut initial = KVVec::from_elem(0, layout::BYTES, GFP_KERNEL)?;
        layout::fill(&mut initial);
        Ok(Self {
            initial,
            bytes: KVVec::from_elem(0, layout::BYTES, GFP_KERNEL)?,
            unchecked: KVVec::with_capacity(MAX_UNCHECKED, GFP_KERNEL)?,
        })
    }

    pub(super) fn reset(&mut self) -> &[u8] {
        self.bytes.copy_from_slice(&self.initial);
        self.unchecked.clear();
        &self.bytes
    }

    /// Copies the ranges of `from` into the ranges of `to`.
    ///
    /// The first `skip` bytes of `to` get a header, whose contents are not checked.
    pub(super) fn copy(
        &mut self,
        from: impl Iterator<Item = Range<usize>>,
        mut to: impl Iterator<Item = Range<usize>>,
        mut skip: usize,
    ) {
        let mut destination = 0..0;
        for mut source in Iterator::chain(core::iter::once(0..skip), from) {
            while !source.is_empty() {
                if destination.is_empty() {
                    let Some(next) = to.next() else { return };
                    self.unchecked.retain(|range| *range != next);
                    destination = next;
                }
                let length = source.len().min(destination.len());
                match skip {
                    0 => self
                        .bytes
                        .copy_within(source.start..source.start + length, destination.start),
                    _ => self.allow_any(destination.start..destination.start + length),
                }
                skip = skip.saturating_sub(length);
                source.start += length;
                destination.start += length;
            }
        }
    }

    /// Replaces each byte of the word that atomics work on.
    pub(super) fn change_word(&mut self, change: impl Fn(u8) -> u8) {
        let word = self.bytes.get_mut(layout::WORD).unwrap_or_default();
        word.iter_mut().for_each(|byte| *byte = change(*byte));
    }

    /// Lets the device write anything to `range`.
    pub(super) fn allow_any(&mut self, range: Range<usize>) {
        if !self.unchecked.contains(&range) && self.unchecked.push_within_capacity(range).is_err() {
            self.allow_any_everywhere();
        }
    }

    /// Lets the device write anything, anywhere.
    pub(super) fn allow_any_everywhere(&mut self) {
        self.unchecked.clear();
        // The list is empty, so this cannot fail.
        let _ = self.unchecked.push_within_capacity(0..layout::BYTES);
    }

    pub(super) fn has_unchecked_ranges(&self) -> bool {
        !self.unchecked.is_empty()
    }

    /// Expects the unchecked ranges to keep the contents that they were last seen with.
    pub(super) fn resume_checking(&mut self) {
        self.unchecked.clear();
    }

    /// Says where `memory` is wrong, if it is.
    pub(super) fn compare(&mut self, memory: &[u8]) -> Option<Rule> {
        // Whatever the device wrote to an unchecked range becomes the expected contents.
        for range in &self.unchecked {
            if let Some((expected, actual)) = self
                .bytes
                .get_mut(range.clone())
                .zip(memory.get(range.clone()))
            {
                expected.copy_from_slice(actual);
            }
        }
        if *self.bytes == *memory {
            return None;
        }
        let pairs = self.bytes.iter().zip(memory).enumerate();
        let mut wrong = pairs.filter(|(_, (expected, actual))| expected != actual);
        let (offset, _) = wrong.next()?;
        Some(Rule::WrongMemory(offset, 1 + wrong.count()))
    }
}
