// SPDX-License-Identifier: GPL-2.0

//! Numbers that the driver hands out itself, from allocators that all consumers share.

use super::{Availability, Coverage, NumberCounter};
use crate::{
    drivers::{internals::numbers::NumberSource, Internals},
    ib::{
        allocator::{Allocator, Allocators},
        types::Object,
        Adapter, Device, Resource,
    },
    sys::layout::Layouts,
    util::error::DetailedError,
};
use kernel::{prelude::*, sync::Arc};

/// Returns the allocators of `device`. Reading BTF is slow, so they are looked for only once.
fn allocators(device: &Device) -> Result<&Allocators, DetailedError> {
    allocators_in(device, None)
}

/// Has [`free_numbers`] use `layouts`, which the caller has already loaded.
pub(crate) fn find_allocators(device: &Device, layouts: &Layouts) {
    // Where there are none to be found, `free_numbers` says so.
    let _ = allocators_in(device, Some(layouts));
}

fn allocators_in<'a>(
    device: &'a Device,
    layouts: Option<&Layouts>,
) -> Result<&'a Allocators, DetailedError> {
    let cache = &device.adapter().allocators;
    if cache.as_ref().is_none() {
        let internals = Internals::of(device);
        let Some(NumberSource::Host(allocators)) = &internals.numbers else {
            return Err(ENODEV.into());
        };
        let find = |layouts: &Layouts| allocators.find(&internals.locate(device, layouts)?);
        cache.populate(match layouts {
            Some(layouts) => find(layouts)?,
            None => find(&Layouts::load()?)?,
        });
    }
    Ok(cache.as_ref().ok_or(EBUSY)?)
}

fn availability(allocators: &Allocators, device: &Device, object: Object) -> Option<Availability> {
    let availabilities = allocators.of(object).filter_map(|allocator| {
        let capacity = allocator.capacity().or(device.max_count(object))?;
        let taken = allocator.taken()?.max(0).unsigned_abs();
        let free = capacity.saturating_sub(taken);
        Some(Availability { free, capacity })
    });
    availabilities.min_by_key(|availability| availability.free)
}

/// Returns how many numbers the driver has left for this type of object, if that can be read.
///
/// Unlike the core's counts, this allows for AHs, and for numbers that the driver has lost.
pub(crate) fn free_numbers(device: &Device, object: Object) -> Option<u64> {
    Some(availability(allocators(device).ok()?, device, object)?.free)
}

struct HostNumbers {
    adapter: Arc<Adapter>,
    /// Each allocator that can be read, with what was taken when the ledger was opened.
    initial: KVec<(Object, Allocator, i64)>,
}

pub(super) fn open(device: &Device) -> Result<KBox<dyn NumberCounter>, DetailedError> {
    let allocators = allocators(device)?;
    let mut initial = KVec::new();
    for object in super::NUMBERED {
        for allocator in allocators.of(object) {
            let taken = allocator.taken().ok_or(EFAULT)?;
            initial.push((object, allocator, taken), GFP_KERNEL)?;
        }
    }
    let adapter = device.adapter().clone();
    Ok(KBox::new(HostNumbers { adapter, initial }, GFP_KERNEL)?)
}

impl NumberCounter for HostNumbers {
    fn coverage(&self, object: Object) -> Coverage<'_> {
        let Some(allocators) = self.adapter.allocators.as_ref() else {
            return Coverage::Unknown(super::UNKNOWN);
        };
        if let Some(why) = allocators.why_missing(object) {
            Coverage::Unknown(why)
        } else if allocators.of(object).next().is_some() {
            Coverage::Counted
        } else if allocators.unnumbered.contains(&object) {
            Coverage::Unnumbered
        } else {
            Coverage::Unknown(super::UNKNOWN)
        }
    }

    fn availability(&self, device: &Device, object: Object) -> Option<Availability> {
        availability(self.adapter.allocators.as_ref()?, device, object)
    }

    /// Where an object needs a number from each of two allocators, the one that loses more counts.
    fn taken(&self, object: Object) -> Option<i64> {
        let mut allocators = self
            .initial
            .iter()
            .filter(|(numbered, ..)| *numbered == object);
        allocators.try_fold(i64::MIN, |max, &(_, allocator, initial)| {
            Some(max.max(allocator.taken()?.saturating_sub(initial)))
        })
    }

    /// The core's count cancels out the objects of other consumers, however many come or go.
    fn in_use(&self, device: &Device, object: Object) -> i64 {
        Resource::of(object).map_or(0, |resource| device.count(resource).into())
    }
}
