// SPDX-License-Identifier: GPL-2.0

//! Numbers that firmware hands out. One is lost if the driver never asks for its destruction.
//!
//! The firmware's allocators cannot be read, so the run's own creates are recorded, and matched
//! with destroys from anywhere.

use super::{Availability, Coverage, NumberCounter, NUMBERED};
use crate::{
    drivers::{
        internals::{
            numbers::{NumberDecoder, NumberEvent},
            CallHooks,
        },
        Internals,
    },
    ib::{types::Object, Device, Resource},
    ledger::{scope::Scope, Setup},
    sys::layout::Layouts,
    trace::{Call, Context, ReturnHandler, ReturnHooks},
    util::{error::DetailedError, hash_table::Table},
};
use core::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use kernel::{prelude::*, sync::Arc};

/// Room for two numbers with each object, as a PD has its key, in the intervals that prove a loss.
const ENTRIES_PER_OBJECT: usize = 8;
/// Six entries share a bucket of 64 bytes.
pub(super) const BYTES_PER_OBJECT: u64 = ENTRIES_PER_OBJECT as u64 * 11;

struct FirmwareNumbers {
    decoder: KBox<dyn NumberDecoder>,
    scope: Arc<Scope>,
    /// The keys of the objects that the run created and that have not been destroyed.
    live: Table<0>,
    /// How many those are, in the order of [`NUMBERED`].
    counts: [AtomicI64; NUMBERED.len()],
    /// Whether a command went unseen, or could not be read.
    has_missed: AtomicBool,
}

pub(super) fn open(
    hooks: &CallHooks<dyn NumberDecoder>,
    setup: &Setup<'_>,
) -> Result<KBox<dyn NumberCounter>, DetailedError> {
    let device = setup.port.device();
    let numbers = FirmwareNumbers {
        decoder: (hooks.decoder)(&Internals::of(device).locate(device, &Layouts::load()?)?)?,
        scope: setup.scope.clone(),
        live: Table::new(
            setup
                .plan
                .table_objects()
                .saturating_mul(ENTRIES_PER_OBJECT),
        )?,
        counts: Default::default(),
        has_missed: AtomicBool::new(false),
    };
    let hooked = ReturnHooks::new(hooks.functions, numbers)?;
    Ok(KBox::new(hooked, GFP_KERNEL)?)
}

impl FirmwareNumbers {
    fn count(&self, object: Object) -> Option<&AtomicI64> {
        let index = NUMBERED.iter().position(|&numbered| numbered == object)?;
        self.counts.get(index)
    }

    fn record(&self, call: &Call<'_>) -> Option<()> {
        match self.decoder.decode(call)? {
            NumberEvent::Created(object, key) if self.scope.includes(Context::current()) => {
                self.live.insert(key, []);
                self.count(object)?.fetch_add(1, Relaxed);
            }
            NumberEvent::Destroyed(object, key) if self.live.remove(key) => {
                self.count(object)?.fetch_sub(1, Relaxed);
            }
            _ => (),
        }
        Some(())
    }
}

impl ReturnHandler for FirmwareNumbers {
    fn returned(&self, call: &Call<'_>) {
        if self.record(call).is_none() {
            self.has_missed.store(true, Relaxed);
        }
    }
}

impl NumberCounter for ReturnHooks<FirmwareNumbers> {
    fn coverage(&self, object: Object) -> Coverage<'_> {
        if self.decoder.is_numbered(object) {
            Coverage::Counted
        } else {
            Coverage::Unnumbered
        }
    }

    fn availability(&self, device: &Device, object: Object) -> Option<Availability> {
        let capacity = device.max_count(object)?;
        let free = capacity.saturating_sub(device.count(Resource::of(object)?).into());
        Some(Availability { free, capacity })
    }

    fn taken(&self, object: Object) -> Option<i64> {
        // A destroy that was missed would look like a loss from then on.
        if !self.is_armed() || self.missed() > 0 || self.live.lost() > 0 {
            self.has_missed.store(true, Relaxed);
        }
        let count = self.count(object)?.load(Relaxed);
        (!self.has_missed.load(Relaxed)).then_some(count)
    }
}
