// SPDX-License-Identifier: GPL-2.0

//! What the numbers ledger needs to know of a driver.

use super::{CallHooks, DriverDevice, Hop};
use crate::{
    ib::{
        allocator::{Allocator, Allocators},
        types::Object,
    },
    sys::{compat::ENODATA, layout::Address},
    trace::Call,
    util::{
        btf::Types,
        error::{error, DetailedError},
        text::{text, Text},
    },
};
use kernel::prelude::*;

/// A larger bitmap is taken to be misread. Object numbers have at most 24 bits on the wire.
const MAX_BITS: u64 = 1 << 26;

/// Who hands out the object numbers of a device.
pub(crate) enum NumberSource {
    /// The driver, from allocators in host memory.
    Host(HostAllocators),
    /// The firmware. Its allocators cannot be read, so the commands are followed instead.
    Firmware(CallHooks<dyn NumberDecoder>),
}

/// Decodes the firmware commands of one device that create and destroy objects.
pub(crate) trait NumberDecoder: Send + Sync {
    /// Says what `call` did. Returns `None` if that cannot be read.
    ///
    /// This runs in a probe.
    fn decode(&self, call: &Call<'_>) -> Option<NumberEvent>;

    /// Tells whether the firmware numbers objects of this type.
    fn is_numbered(&self, object: Object) -> bool;
}

/// What a firmware command did. A key is the same for the create and the destroy of an object, and
/// differs between all objects that exist at once.
pub(crate) enum NumberEvent {
    /// Nothing to the numbers of this device.
    Unrelated,
    /// The firmware created an object with this key.
    Created(Object, u64),
    /// The driver asked for the object with this key to be destroyed.
    Destroyed(Object, u64),
}

/// Where a driver keeps its allocators.
///
/// A type of object that is in neither list is numbered by the firmware, or from a cache.
pub(crate) struct HostAllocators {
    /// Each type of object, with an allocator that it takes a number from. The hops lead from the
    /// driver's own device to the structure that has the allocator.
    pub(crate) allocators: &'static [(Object, &'static [Hop], AllocatorLayout)],
    /// The types that need no number, unless an allocator is listed and the device has set it up.
    pub(crate) unnumbered: &'static [Object],
}

impl HostAllocators {
    /// Finds those of `device`.
    pub(crate) fn find(&self, device: &DriverDevice<'_>) -> Result<Allocators, DetailedError> {
        let mut all = Allocators::default();
        for &(object, hops, layout) in self.allocators {
            match layout.locate(hops, device) {
                Ok(allocator) => all.found.push((object, allocator), GFP_KERNEL)?,
                // The result is cached, so it must not record a passing lack of memory.
                Err(error) if error.errno == ENOMEM => return Err(error),
                Err(error) if error.errno == ENODATA && self.unnumbered.contains(&object) => (),
                Err(error) => all.missing.push((object, Text::of(error)?), GFP_KERNEL)?,
            }
        }
        for &object in self.unnumbered {
            if all.of(object).next().is_none() && all.why_missing(object).is_none() {
                all.unnumbered.push(object, GFP_KERNEL)?;
            }
        }
        Ok(all)
    }
}

/// How a structure records its numbers. The strings are paths of members.
#[derive(Clone, Copy)]
pub(crate) enum AllocatorLayout {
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

/// Describes a bitmap in which the numbers that are taken are set.
pub(crate) const fn bitmap(
    parent: &'static str,
    table: &'static str,
    bits: &'static str,
) -> AllocatorLayout {
    AllocatorLayout::Bitmap {
        parent,
        table,
        bits,
        marks_free: false,
    }
}

/// Describes a `struct mthca_alloc`, or one of the allocators that descend from it.
pub(crate) const fn id_table(parent: &'static str) -> AllocatorLayout {
    bitmap(parent, "table", "max")
}

impl AllocatorLayout {
    /// Finds the allocator in the structure to which `hops` lead from `device`.
    pub(crate) fn locate(
        self,
        hops: &[Hop],
        device: &DriverDevice<'_>,
    ) -> Result<Allocator, DetailedError> {
        let parent = Hop::follow(hops, device.address, &device.types)?;
        self.find(parent, &device.types)
    }

    /// Finds the allocator in the structure at `address`. Fails with `ENODATA` if the driver has
    /// not set it up.
    fn find(self, address: Address, types: &Types<'_>) -> Result<Allocator, DetailedError> {
        match self {
            Self::Counter(path) => {
                let counter = types.number(path)?;
                Ok(Allocator::Counter {
                    address: address.plus(counter.offset),
                    size: counter.size,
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
                let table = types
                    .pointer(&path, "long unsigned int")
                    .or_else(|_| types.pointer(&path, "unsigned long"))?;
                let bits = types.number(&text!("{parent}.{bits}")?)?;
                match address
                    .follow(table)
                    .zip(address.number(bits))
                    .ok_or(EFAULT)?
                {
                    (Address::NULL, _) | (_, 0) => {
                        Err(error!(ENODATA, "this function has no {path}"))
                    }
                    (_, MAX_BITS..) => Err(error!(EINVAL, "{path} is implausibly large")),
                    (address, bits) => Ok(Allocator::Bitmap {
                        address,
                        bits,
                        marks_free,
                    }),
                }
            }
            Self::XArray(path) => {
                let array = types.structure(path, "xarray")?;
                Ok(Allocator::XArray(address.plus(array.offset)))
            }
            Self::Ida(path) => {
                // Any other structure with an `xa` would have other entries in it.
                types.structure(path, "ida")?;
                let array = types.structure(&text!("{path}.xa")?, "xarray")?;
                Ok(Allocator::Ida(address.plus(array.offset)))
            }
        }
    }
}
