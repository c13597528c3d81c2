// SPDX-License-Identifier: GPL-2.0

//! Which pages of an adapter's ICM address space are mapped, and which have ever been.
//!
//! Probes update it from any number of CPUs, so it takes no lock and never allocates.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use kernel::prelude::*;

/// The bytes in a page of ICM, whatever the host's page size.
pub(crate) const ICM_PAGE: u64 = 4096;
/// The pages of a block, one for each bit of a word.
const BLOCK_PAGES: u64 = u64::BITS as u64;
/// The most slots that a search tries.
const MAX_PROBES: usize = 256;

/// The state of 64 pages, with a bit for each in every word but `key`.
///
/// A page that is neither `held` nor `released` is as it was before the run, which is not known.
#[derive(Default)]
struct Block {
    /// The number of the block plus one, or 0 while the slot is free.
    key: AtomicU64,
    /// The pages that were last mapped.
    held: AtomicU64,
    /// The pages that were last unmapped.
    released: AtomicU64,
    /// The pages that have ever been mapped.
    seen: AtomicU64,
    /// The pages at which a map has started.
    starts: AtomicU64,
}

/// What a map changed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Mapping {
    /// Pages that were not held before.
    pub(crate) pages: u64,
    /// Pages that had never been mapped.
    pub(crate) fresh: u64,
    /// Whether no map had started at this address.
    pub(crate) is_new_address: bool,
}

/// A sparse map of fixed capacity.
pub(crate) struct PageMap {
    slots: KVVec<Block>,
}

impl PageMap {
    /// Creates a map with room for about `blocks` of 64 pages.
    pub(crate) fn new(blocks: usize) -> Result<Self> {
        let mut slots = KVVec::with_capacity(blocks, GFP_KERNEL)?;
        for _ in 0..blocks {
            slots.push(Block::default(), GFP_KERNEL)?;
        }
        Ok(Self { slots })
    }

    /// Finds the slot of a block by linear probing, and claims a free one if it has none.
    fn block(&self, number: u64) -> Option<&Block> {
        let key = number + 1;
        let hash = (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize;
        let (before, after) = self
            .slots
            .split_at_checked(hash.checked_rem(self.slots.len())?)?;
        Iterator::chain(after.iter(), before)
            .take(MAX_PROBES)
            .find(|block| {
                let claim = block.key.compare_exchange(0, key, Relaxed, Relaxed);
                claim.is_ok() || claim == Err(key)
            })
    }

    /// Calls `visit` with each block of a range, and the bits of the range in it.
    fn for_each_block(
        &self,
        address: u64,
        pages: u64,
        mut visit: impl FnMut(&Block, u64),
    ) -> Option<()> {
        let mut page = address / ICM_PAGE;
        let end = page.checked_add(pages)?;
        while page < end {
            let count = (end - page).min(BLOCK_PAGES - page % BLOCK_PAGES);
            let bits = u64::MAX >> (BLOCK_PAGES - count) << (page % BLOCK_PAGES);
            visit(self.block(page / BLOCK_PAGES)?, bits);
            page += count;
        }
        Some(())
    }

    /// Records a map. Returns `None` if there is no room.
    pub(crate) fn map(&self, address: u64, pages: u64) -> Option<Mapping> {
        let mut mapping = Mapping::default();
        self.for_each_block(address, pages.min(1), |block, bit| {
            mapping.is_new_address = set_bits(&block.starts, bit) > 0;
        })?;
        self.for_each_block(address, pages, |block, bits| {
            block.released.fetch_and(!bits, Relaxed);
            mapping.pages += set_bits(&block.held, bits);
            mapping.fresh += set_bits(&block.seen, bits);
        })?;
        Some(mapping)
    }

    /// Records an unmap, and returns how many pages it released. A page that the run has not seen
    /// is taken to have been mapped before it. Returns `None` if there is no room.
    pub(crate) fn unmap(&self, address: u64, pages: u64) -> Option<u64> {
        let mut count = 0;
        self.for_each_block(address, pages, |block, bits| {
            block.held.fetch_and(!bits, Relaxed);
            count += set_bits(&block.released, bits);
        })?;
        Some(count)
    }
}

/// Sets `bits`, and returns how many of them were clear.
fn set_bits(word: &AtomicU64, bits: u64) -> u64 {
    (bits & !word.fetch_or(bits, Relaxed)).count_ones().into()
}
