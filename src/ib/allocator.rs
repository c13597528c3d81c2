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
    drivers::allocators::Description,
    sys::compat::ENODATA,
    util::{
        btf::{Member, Types},
        error::{error, DetailedError},
        text::{text, Text},
    },
};
use kernel::prelude::*;

/// A larger bitmap is taken to be misread. Object numbers have at most 24 bits on the wire.
const MAX_BITS: u64 = 1 << 26;
/// The size of an `ida_bitmap`.
const IDA_BITS: u64 = 1024;
/// Internal entries of an XArray up to this one are markers, and the rest are nodes.
const LAST_MARKER: u64 = 4096;
/// `XA_RETRY_ENTRY`, which is left behind when an XArray shrinks.
const RETRY: u64 = 256 << 2 | 2;
/// How often an XArray is walked while other consumers make it shrink.
const WALKS: usize = 64;

/// The kernel's memory.
pub(crate) trait Memory {
    /// The layout of an XArray.
    const XARRAY: XArrayLayout;

    /// Fills `to` from `address`, unless that is not mapped.
    fn read(&self, address: u64, to: &mut [u8]) -> Option<()>;

    /// Reads an unsigned number of `size` bytes.
    fn number(&self, address: u64, size: u64) -> Option<u64> {
        let mut bytes = [0; 8];
        self.read(address, bytes.get_mut(..size as usize)?)?;
        Some(u64::from_le_bytes(bytes))
    }
}

/// Offsets in `struct xarray` and `struct xa_node`.
pub(crate) struct XArrayLayout {
    /// `xarray.xa_head`.
    pub(crate) head: u64,
    /// `xa_node.shift`.
    pub(crate) shift: u64,
    /// `xa_node.count`.
    pub(crate) count: u64,
    /// `xa_node.array`.
    pub(crate) array: u64,
    /// `xa_node.slots`.
    pub(crate) slots: u64,
    /// How many slots a node has.
    pub(crate) slot_count: u64,
}

/// A step from one structure of a driver to another. Each names a member and its type.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    /// To the structure in which the present one is this member.
    Container(&'static str, &'static str),
    /// To where this member points.
    Pointer(&'static str, &'static str),
    /// To an element of this array.
    Element(&'static str, &'static str, u64),
}

impl Step {
    /// Takes `steps` from the structure at `start`.
    fn follow(
        steps: &[Self],
        start: u64,
        types: &Types<'_>,
        memory: &impl Memory,
    ) -> Result<u64, DetailedError> {
        steps.iter().try_fold(start, |address, step| match *step {
            Self::Container(path, name) => {
                Ok(address.wrapping_sub(types.structure(path, name)?.offset))
            }
            Self::Pointer(path, name) => match read(memory, address, types.pointer(path, name)?)? {
                0 => Err(error!(ENODATA, "this function has no {path}")),
                target => Ok(target),
            },
            Self::Element(path, name, index) => {
                let array = types.structure(path, name)?;
                if index >= array.length {
                    return Err(error!(EINVAL, "{path} has no element {index}"));
                }
                let offset = array.offset.wrapping_add(index.wrapping_mul(array.size));
                Ok(address.wrapping_add(offset))
            }
        })
    }
}

fn read(memory: &impl Memory, structure: u64, member: Member) -> Result<u64> {
    let address = structure.wrapping_add(member.offset);
    memory.number(address, member.size).ok_or(EFAULT)
}

/// Where a structure records its numbers. The strings are paths of members.
#[derive(Clone, Copy)]
pub(crate) enum Layout {
    /// A count of those that are taken.
    Counter(&'static str),
    /// A pointer to a bitmap, and its size in bits.
    Bitmap {
        /// The structure that has both.
        parent: &'static str,
        /// The pointer.
        table: &'static str,
        /// The size.
        bits: &'static str,
        /// Whether a bit is set while its number is free, and not while it is taken.
        marks_free: bool,
    },
    /// An XArray with an entry for each.
    XArray(&'static str),
    /// An IDA.
    Ida(&'static str),
}

impl Layout {
    /// Finds the allocator in the structure at `address`. Fails with `ENODATA` if the driver has
    /// not set it up.
    fn find(
        self,
        address: u64,
        types: &Types<'_>,
        memory: &impl Memory,
    ) -> Result<Allocator, DetailedError> {
        let at = |member: Member| address.wrapping_add(member.offset);
        match self {
            Self::Counter(path) => {
                let member = types.number(path)?;
                Ok(Allocator::Counter {
                    address: at(member),
                    size: member.size,
                })
            }
            Self::Bitmap {
                parent,
                table,
                bits,
                marks_free,
            } => {
                let path = text!("{parent}.{table}")?;
                // GCC and Clang spell the type differently.
                let table = (types.pointer(&path, "long unsigned int"))
                    .or_else(|_| types.pointer(&path, "unsigned long"))?;
                let bits = types.number(&text!("{parent}.{bits}")?)?;
                match (read(memory, address, table)?, read(memory, address, bits)?) {
                    (0, _) | (_, 0) => Err(error!(ENODATA, "this function has no {path}")),
                    (_, MAX_BITS..) => Err(error!(EINVAL, "{path} is implausibly large")),
                    (address, bits) => Ok(Allocator::Bitmap {
                        address,
                        bits,
                        marks_free,
                    }),
                }
            }
            Self::XArray(path) => Ok(Allocator::XArray(at(types.structure(path, "xarray")?))),
            Self::Ida(path) => {
                types.structure(path, "ida")?;
                let array = types.structure(&text!("{path}.xa")?, "xarray")?;
                Ok(Allocator::Ida(at(array)))
            }
        }
    }
}

/// The allocators of one device.
#[derive(Default)]
pub(crate) struct Allocators {
    /// Those that were found.
    found: KVec<(Object, Allocator)>,
    /// The sorts of object that need no number.
    pub(crate) unnumbered: KVec<Object>,
    /// The sorts with an allocator that could not be found, and why.
    missing: KVec<(Object, Text)>,
}

impl Allocators {
    /// Finds those of the `ib_device` at `device`, given the types of the modules in `description`.
    pub(crate) fn find(
        description: &Description,
        device: u64,
        types: &Types<'_>,
        core: Option<&Types<'_>>,
        memory: &impl Memory,
    ) -> Result<Self, DetailedError> {
        let root = Step::follow(description.root, device, types, memory)?;
        let types = core.unwrap_or(types);
        let mut all = Self::default();
        for &(sort, steps, layout) in description.allocators {
            let parent = Step::follow(steps, root, types, memory);
            match parent.and_then(|parent| layout.find(parent, types, memory)) {
                Ok(allocator) => all.found.push((sort, allocator), GFP_KERNEL)?,
                Err(why) if why.errno == ENOMEM => return Err(why),
                Err(why) if why.errno == ENODATA && description.unnumbered.contains(&sort) => (),
                Err(why) => all.missing.push((sort, Text::of(why)?), GFP_KERNEL)?,
            }
        }
        for &sort in description.unnumbered {
            if all.of(sort).next().is_none() && all.why_missing(sort).is_none() {
                all.unnumbered.push(sort, GFP_KERNEL)?;
            }
        }
        Ok(all)
    }

    /// Returns those that `sort` takes a number from.
    pub(crate) fn of(&self, sort: Object) -> impl Iterator<Item = Allocator> + '_ {
        let found = self.found.iter().filter(move |found| found.0 == sort);
        found.map(|found| found.1)
    }

    /// Says why an allocator of `sort` was not found, if one was not.
    pub(crate) fn why_missing(&self, sort: Object) -> Option<&str> {
        let missing = self.missing.iter().find(|missing| missing.0 == sort);
        missing.map(|missing| &*missing.1)
    }
}

/// An allocator of one device. It stays where it is for as long as the device is registered.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Allocator {
    /// A signed count.
    Counter {
        /// Where it is.
        address: u64,
        /// Its bytes.
        size: u64,
    },
    /// A bit for each number.
    Bitmap {
        /// Where they are.
        address: u64,
        /// How many there are.
        bits: u64,
        /// Whether a set bit is a free number.
        marks_free: bool,
    },
    /// The XArray at this address.
    XArray(u64),
    /// The XArray of an IDA.
    Ida(u64),
}

impl Allocator {
    /// Returns how many numbers it has, if it says.
    pub(crate) fn capacity(self) -> Option<u64> {
        match self {
            Self::Bitmap { bits, .. } => Some(bits),
            _ => None,
        }
    }

    /// Counts the numbers that are taken, those that the driver reserves included.
    pub(crate) fn taken<M: Memory>(self, memory: &M) -> Option<i64> {
        let count = match self {
            Self::Counter { address, size } => {
                // A driver that gives a number back twice takes the count below zero.
                let spare = u32::try_from(8u64.checked_sub(size)? * 8).ok()?;
                let value = memory.number(address, size)?.checked_shl(spare)?;
                return Some(value as i64 >> spare);
            }
            Self::Bitmap {
                address,
                bits,
                marks_free: true,
            } => bits - set_bits(memory, address, bits)?,
            Self::Bitmap { address, bits, .. } => set_bits(memory, address, bits)?,
            Self::XArray(array) | Self::Ida(array) => {
                let walk = Walk {
                    memory,
                    array,
                    is_ida: matches!(self, Self::Ida(_)),
                };
                let head = || memory.number(array.wrapping_add(M::XARRAY.head), 8);
                (0..WALKS).find_map(|_| walk.count(head()?, u64::BITS.into(), true))?
            }
        };
        count.try_into().ok()
    }
}

/// Counts the bits that are set among the first `bits` at `address`.
fn set_bits(memory: &impl Memory, address: u64, bits: u64) -> Option<u64> {
    const CHUNK: usize = 256;
    let (whole_bytes, odd_bits) = (bits / 8, bits % 8);
    let mut buffer = [0; CHUNK];
    let mut count = 0;
    for start in (0..whole_bytes).step_by(CHUNK) {
        let chunk = buffer.get_mut(..(whole_bytes - start).min(CHUNK as u64) as usize)?;
        memory.read(address.wrapping_add(start), chunk)?;
        let ones = chunk.iter().map(|byte| u64::from(byte.count_ones()));
        count += ones.sum::<u64>();
    }
    if odd_bits > 0 {
        let last = memory.number(address.wrapping_add(whole_bytes), 1)?;
        count += u64::from((last & ((1 << odd_bits) - 1)).count_ones());
    }
    Some(count)
}

/// A walk over an XArray, whose entries are tagged as `include/linux/xarray.h` describes.
///
/// `xa_find` would skip a number that is reserved with no object yet, as rxe's are at first.
struct Walk<'a, M> {
    memory: &'a M,
    array: u64,
    is_ida: bool,
}

impl<M: Memory> Walk<'_, M> {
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
                _ => set_bits(self.memory, entry, IDA_BITS),
            };
        }

        let (node, layout) = (entry - 2, M::XARRAY);
        let member = |offset: u64, size| self.memory.number(node.wrapping_add(offset), size);
        if member(layout.array, 8)? != self.array {
            // A node is freed once it is empty, or else when its first child takes its place.
            return (!is_first).then_some(0);
        }
        // Each level takes at least four bits of the index, which bounds the recursion.
        let shift = member(layout.shift, 1).filter(|shift| shift + 4 <= parent_shift)?;
        if shift == 0 && !self.is_ida {
            return member(layout.count, 1);
        }
        (0..layout.slot_count).try_fold(0u64, |sum, slot| {
            let child = member(layout.slots + slot * 8, 8)?;
            sum.checked_add(self.count(child, shift, is_first && slot == 0)?)
        })
    }
}
