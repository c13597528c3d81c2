// SPDX-License-Identifier: GPL-2.0

//! Counts the object numbers that are taken in a driver's allocator.
//!
//! The numbers that objects get do not show a leak: round-robin allocation climbs just as a leak
//! does, until it wraps. The allocator's own record shows it at once, whatever its policy, and also
//! shows what a refused create has kept.
//!
//! No lock of the driver is taken, so everything is read by copies that can fail.

use super::types::Object;
use crate::{
    sys::layout::{Address, XARRAY},
    util::text::Text,
};
use kernel::prelude::*;

/// The size of an `ida_bitmap`.
const IDA_BITS: u64 = 1024;
/// Internal entries of an XArray up to this one are markers, and the rest are nodes.
const LAST_MARKER: u64 = 4096;
/// `XA_RETRY_ENTRY`, which is left behind when an XArray shrinks.
const RETRY: u64 = 256 << 2 | 2;
/// How often an XArray is walked while other consumers make it shrink.
const MAX_WALKS: usize = 64;

/// The allocators of one device.
#[derive(Default)]
pub(crate) struct Allocators {
    /// Those that were found, each with the type of object that it numbers.
    pub(crate) found: KVec<(Object, Allocator)>,
    /// The types of object that need no number.
    pub(crate) unnumbered: KVec<Object>,
    /// The types with an allocator that could not be found, and why.
    pub(crate) missing: KVec<(Object, Text)>,
}

impl Allocators {
    /// Returns those that `object` takes a number from.
    pub(crate) fn of(&self, object: Object) -> impl Iterator<Item = Allocator> + '_ {
        let found = self.found.iter();
        found.filter_map(move |&(numbered, allocator)| (numbered == object).then_some(allocator))
    }

    /// Says why an allocator of `object` was not found, if one was not.
    pub(crate) fn why_missing(&self, object: Object) -> Option<&str> {
        let (_, why) = self
            .missing
            .iter()
            .find(|(missing, _)| *missing == object)?;
        Some(why)
    }
}

/// An allocator of one device. It stays where it is for as long as the device is registered.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Allocator {
    /// A signed count.
    Counter {
        /// Where it is.
        address: Address,
        /// Its size in bytes.
        size: u64,
    },
    /// A bit for each number.
    Bitmap {
        /// Where the bits are.
        address: Address,
        /// How many there are.
        bits: u64,
        /// Whether a set bit is a free number.
        marks_free: bool,
    },
    /// The XArray at this address.
    XArray(Address),
    /// The XArray of an IDA.
    Ida(Address),
}

impl Allocator {
    /// Returns how many numbers it has, if it records that.
    pub(crate) fn capacity(self) -> Option<u64> {
        match self {
            Self::Bitmap { bits, .. } => Some(bits),
            _ => None,
        }
    }

    /// Counts the numbers that are taken, those that the driver reserves included.
    pub(crate) fn taken(self) -> Option<i64> {
        let count = match self {
            Self::Counter { address, size } => {
                // Extend the sign: a driver that frees a number twice takes the count below zero.
                let unused_bits = u32::try_from(8u64.checked_sub(size)? * 8).ok()?;
                let value = address.unsigned(size)?.checked_shl(unused_bits)?;
                return Some(value as i64 >> unused_bits);
            }
            Self::Bitmap {
                address,
                bits,
                marks_free: true,
            } => bits - count_set_bits(address, bits)?,
            Self::Bitmap { address, bits, .. } => count_set_bits(address, bits)?,
            Self::XArray(array) | Self::Ida(array) => {
                let walk = XArrayWalk {
                    array,
                    is_ida: matches!(self, Self::Ida(_)),
                };
                let head = || array.plus(XARRAY.head).unsigned(8);
                (0..MAX_WALKS).find_map(|_| walk.count(head()?, u64::BITS.into(), true))?
            }
        };
        count.try_into().ok()
    }
}

/// Counts the bits that are set among the first `bits` at `address`.
fn count_set_bits(address: Address, bits: u64) -> Option<u64> {
    const CHUNK: usize = 256;
    let whole_bytes = bits / 8;
    let odd_bits = bits % 8;
    let mut buffer = [0; CHUNK];
    let mut count = 0;
    for start in (0..whole_bytes).step_by(CHUNK) {
        let chunk = buffer.get_mut(..(whole_bytes - start).min(CHUNK as u64) as usize)?;
        address.plus(start).copy(chunk)?;
        let ones = chunk.iter().map(|byte| u64::from(byte.count_ones()));
        count += ones.sum::<u64>();
    }
    if odd_bits > 0 {
        let last = address.plus(whole_bytes).unsigned(1)?;
        count += u64::from((last & ((1 << odd_bits) - 1)).count_ones());
    }
    Some(count)
}

/// A walk over an XArray, whose entries are tagged as `include/linux/xarray.h` describes.
///
/// `xa_find` would skip a number that is reserved with no object yet, as rxe's are at first.
struct XArrayWalk {
    array: Address,
    is_ida: bool,
}

impl XArrayWalk {
    /// Counts the numbers under `entry`, which `is_first` if it covers number 0. Fails if the array
    /// shrinks meanwhile.
    fn count(&self, entry: u64, parent_shift: u64, is_first: bool) -> Option<u64> {
        let is_internal = entry & 3 == 2;
        if !is_internal || entry <= LAST_MARKER {
            return match entry {
                0 => Some(0),
                RETRY => None,
                _ if !self.is_ida => Some(1),
                _ if is_internal => None,
                // An IDA keeps a sparse chunk in the entry itself, above the tag.
                _ if entry & 1 == 1 => Some((entry >> 1).count_ones().into()),
                _ => count_set_bits(Address(entry), IDA_BITS),
            };
        }

        let node = Address(entry - 2);
        if Address(node.plus(XARRAY.array).unsigned(8)?) != self.array {
            // The node has been freed. Either it was empty, or it was the root and its first child
            // has taken its place, in which case the walk has to start again.
            return (!is_first).then_some(0);
        }
        // Each level takes at least four bits of the index, which bounds the recursion.
        let shift = node.plus(XARRAY.shift).unsigned(1)?;
        if shift + 4 > parent_shift {
            return None;
        }
        if shift == 0 && !self.is_ida {
            return node.plus(XARRAY.count).unsigned(1);
        }
        (0..XARRAY.slot_count).try_fold(0u64, |sum, slot| {
            let child = node.plus(XARRAY.slots + slot * 8).unsigned(8)?;
            sum.checked_add(self.count(child, shift, is_first && slot == 0)?)
        })
    }
}
