// SPDX-License-Identifier: GPL-2.0

//! Numbers that the driver hands out itself, from allocators that all consumers share.

use super::{Coverage, NumberCounter, Supply};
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
    let cache = &device.adapter().allocators;
    if cache.as_ref().is_none() {
        let internals = Internals::of(device);
        let Some(NumberSource::Host(allocators)) = &internals.numbers else {
            return Err(ENODEV.into());
        };
        cache.populate(allocators.find(&internals.locate(device, &Layouts::load()?)?)?);
    }
    Ok(cache.as_ref().ok_or(EBUSY)?)
}

fn supply(allocators: &Allocators, device: &Device, sort: Object) -> Option<Supply> {
    let supplies = allocators.of(sort).filter_map(|allocator| {
        let capacity = allocator.capacity().or(device.most(sort))?;
        let taken = allocator.taken()?.max(0).unsigned_abs();
        let free = capacity.saturating_sub(taken);
        Some(Supply { free, capacity })
    });
    supplies.min_by_key(|supply| supply.free)
}

/// Returns how many numbers the driver has left for objects of `sort`, if that can be read.
///
/// Unlike the core's counts, this allows for AHs, and for numbers that the driver has lost.
pub(crate) fn free_numbers(device: &Device, sort: Object) -> Option<u64> {
    Some(supply(allocators(device).ok()?, device, sort)?.free)
}

struct Host {
    adapter: Arc<Adapter>,
    /// Each allocator that can be read, with what was taken when the ledger was opened.
    initial: KVec<(Object, Allocator, i64)>,
}

pub(super) fn open(device: &Device) -> Result<KBox<dyn NumberCounter>, DetailedError> {
    let allocators = allocators(device)?;
    let mut initial = KVec::new();
    for sort in super::NUMBERED {
        for allocator in allocators.of(sort) {
            let taken = allocator.taken().ok_or(EFAULT)?;
            initial.push((sort, allocator, taken), GFP_KERNEL)?;
        }
    }
    let adapter = device.adapter().clone();
    Ok(KBox::new(Host { adapter, initial }, GFP_KERNEL)?)
}

impl NumberCounter for Host {
    fn coverage(&self, sort: Object) -> Coverage<'_> {
        let Some(allocators) = self.adapter.allocators.as_ref() else {
            return Coverage::Unknown(super::UNKNOWN);
        };
        if let Some(why) = allocators.why_missing(sort) {
            Coverage::Unknown(why)
        } else if allocators.of(sort).next().is_some() {
            Coverage::Counted
        } else if allocators.unnumbered.contains(&sort) {
            Coverage::Unnumbered
        } else {
            Coverage::Unknown(super::UNKNOWN)
        }
    }

    fn supply(&self, device: &Device, sort: Object) -> Option<Supply> {
        supply(self.adapter.allocators.as_ref()?, device, sort)
    }

    /// Where an object needs a number from each of two allocators, the one that loses more counts.
    fn taken(&self, sort: Object) -> Option<i64> {
        let mut allocators = self.initial.iter().filter(|initial| initial.0 == sort);
        allocators.try_fold(i64::MIN, |most, &(_, allocator, initial)| {
            Some(most.max(allocator.taken()?.saturating_sub(initial)))
        })
    }

    /// The core's count takes out the objects of other consumers, however many come or go.
    fn in_use(&self, device: &Device, sort: Object) -> i64 {
        Resource::of(sort).map_or(0, |resource| device.count(resource).into())
    }
}
