// SPDX-License-Identifier: GPL-2.0

//! The entries that are in use in the ICM tables of mthca and mlx4.
//!
//! An entry that is never released pins its chunk. Once the entry's number is used again the pages
//! stop growing, and only the chunk's reference count still does.

use super::{Counts, Meter};
use crate::{
    sys::layout::Address,
    util::{
        btf::{Member, Types},
        error::DetailedError,
        text::text,
    },
};
use kernel::prelude::*;

pub(super) const ENTRIES: Meter = Meter {
    key: "icm_entries",
    what: "ICM table entries",
    counts: Counts::Entries,
    // A QP has entries in five tables, and its queues and key in three more.
    per_object: 16,
};

/// A table of more chunks is taken to be misread.
const MAX_CHUNKS: u64 = 1 << 20;
/// A higher count was read from a chunk that another consumer has just freed.
const MAX_REFERENCES: u64 = 1 << 30;
const POINTER: Member = Member {
    offset: 0,
    size: 8,
    length: 1,
};

/// The tables of one device.
pub(super) struct Tables {
    /// The array of each table's pointers to its chunks, and its length.
    arrays: KVec<(Address, u64)>,
    references: Member,
}

impl Tables {
    /// Starts an empty list of tables, whose chunks are each a `structure`.
    pub(super) fn new(types: &Types<'_>, structure: &str) -> Result<Self, DetailedError> {
        Ok(Self {
            arrays: KVec::new(),
            references: types.number(&text!("{structure}.refcount")?)?,
        })
    }

    /// Adds the table that has `length` pointers to chunks at `array`.
    pub(super) fn add(&mut self, array: Address, length: Option<u64>) -> Result {
        let length = length
            .filter(|&length| length <= MAX_CHUNKS)
            .ok_or(EFAULT)?;
        Ok(self.arrays.push((array, length), GFP_KERNEL)?)
    }

    /// Counts the entries of all consumers.
    pub(super) fn entries(&self) -> Result<i64> {
        let mut entries = 0;
        for &(array, length) in &self.arrays {
            for index in 0..length {
                let slot = array.plus(index * POINTER.size);
                let chunk = slot.follow(POINTER).ok_or(EFAULT)?;
                if chunk != Address(0) {
                    let references = chunk.number(self.references);
                    entries += references
                        .filter(|&count| count <= MAX_REFERENCES)
                        .unwrap_or(0);
                }
            }
        }
        Ok(entries as i64)
    }
}
