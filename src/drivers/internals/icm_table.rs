// SPDX-License-Identifier: GPL-2.0

//! The ICM tables of mthca and mlx4, which have the same form.
//!
//! A table is an array of pointers to `*_icm` structures, each mapped on demand. Such a structure
//! has a reference for each entry in use, and its memory is a list of chunks of segments.

use super::icm::{CounterUnit, IcmCounter};
use crate::{
    sys::layout::Address,
    util::{
        btf::{Member, Types},
        error::DetailedError,
        page_map::ICM_PAGE,
        text::text,
    },
};
use kernel::prelude::*;

/// An entry that is never released pins its pages. Once the entry's number is used again the pages
/// stop growing, and only this count still does.
pub(crate) const ENTRIES: IcmCounter = IcmCounter {
    key: "icm_entries",
    noun: "ICM table entries",
    unit: CounterUnit::Entries,
    // A QP has entries in five tables, and its queues and key in three more.
    per_object: 16,
};

/// A longer table is taken to be misread.
const MAX_TABLE_LENGTH: u64 = 1 << 20;
/// A higher count was read from memory that another consumer has just freed.
const MAX_REFERENCES: u64 = 1 << 30;
/// A longer list is taken to be broken. A table grows by 64 pages, so by at most as many chunks.
const MAX_CHUNKS: usize = 4096;
const POINTER_SIZE: u64 = 8;

/// The tables of one device.
pub(crate) struct IcmTables {
    /// The array of each table, and its length.
    arrays: KVec<(Address, u64)>,
    references: Member,
}

impl IcmTables {
    /// Starts an empty list of tables, whose arrays point to `structure`s.
    pub(crate) fn new(types: &Types<'_>, structure: &str) -> Result<Self, DetailedError> {
        Ok(Self {
            arrays: KVec::new(),
            references: types.number(&text!("{structure}.refcount")?)?,
        })
    }

    /// Adds the table that has `length` pointers at `array`.
    pub(crate) fn add(&mut self, array: Address, length: u64) -> Result {
        if length > MAX_TABLE_LENGTH {
            return Err(EFAULT);
        }
        Ok(self.arrays.push((array, length), GFP_KERNEL)?)
    }

    /// Counts the entries of all consumers.
    pub(crate) fn entries(&self) -> Result<i64> {
        let references = |icm: Address| icm.number(self.references);
        let entries = self.sum(|icm| references(icm).filter(|&count| count <= MAX_REFERENCES))?;
        Ok(entries as i64)
    }

    /// Adds up what `read` gives for each structure that is mapped, unless it has just been freed.
    pub(crate) fn sum(&self, read: impl Fn(Address) -> Option<u64>) -> Result<u64> {
        let mut sum = 0u64;
        for &(array, length) in &self.arrays {
            for index in 0..length {
                let slot = array.plus(index * POINTER_SIZE);
                let icm = Address(slot.unsigned(POINTER_SIZE).ok_or(EFAULT)?);
                if icm != Address::NULL {
                    sum = sum.saturating_add(read(icm).unwrap_or(0));
                }
            }
        }
        Ok(sum)
    }
}

/// The layout of an array of segments in a chunk.
#[derive(Clone, Copy)]
pub(crate) struct Segments {
    array: Member,
    bytes: Member,
}

impl Segments {
    /// Finds the array at `path`, whose elements are `structure`s with their size in `member`.
    pub(crate) fn new(
        types: &Types<'_>,
        path: &str,
        structure: &str,
        member: &str,
    ) -> Result<Self, DetailedError> {
        Ok(Self {
            array: types.structure(path, structure)?,
            bytes: types.number(&text!("{structure}.{member}")?)?,
        })
    }
}

/// The layout of the list of chunks in a `*_icm` structure.
pub(crate) struct ChunkList {
    head: Member,
    link: Member,
    next: Member,
    segment_count: Member,
}

impl ChunkList {
    /// Finds the layout of `structure` and of its chunks.
    pub(crate) fn new(types: &Types<'_>, structure: &str) -> Result<Self, DetailedError> {
        Ok(Self {
            head: types.structure(&text!("{structure}.chunk_list")?, "list_head")?,
            link: types.structure(&text!("{structure}_chunk.list")?, "list_head")?,
            next: types.pointer("list_head.next", "list_head")?,
            segment_count: types.number(&text!("{structure}_chunk.nsg")?)?,
        })
    }

    /// Adds up the pages of `icm`, given which segments each chunk uses.
    pub(crate) fn pages(
        &self,
        icm: Address,
        segments_of: impl Fn(Address) -> Option<Segments>,
    ) -> Option<u64> {
        let head = icm.plus(self.head.offset);
        let mut link = head;
        let mut bytes = 0u64;
        for _ in 0..MAX_CHUNKS {
            link = link.follow(self.next)?;
            if link == head {
                return Some(bytes / ICM_PAGE);
            }
            let chunk = link.container(self.link);
            let segments = segments_of(chunk)?;
            for index in 0..chunk.number(self.segment_count)? {
                let segment = chunk.element(segments.array, index)?;
                bytes = bytes.checked_add(segment.number(segments.bytes)?)?;
            }
        }
        None
    }
}
