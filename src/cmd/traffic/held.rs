// SPDX-License-Identifier: GPL-2.0

//! Orderly creation and destruction of many objects.

use crate::{ib::Port, run::Worker, sys};
use core::ops::Deref;
use kernel::prelude::*;

/// The pause between two connections on hardware, whose set-up loads the subnet's manager.
const PACE_MICROS: u32 = 1000;

/// Pauses between two connects or disconnects, if `port` needs that.
pub(super) fn pace(port: Port<'_>) {
    if port.device().properties().needs_paced_connects {
        sys::nap(PACE_MICROS);
    }
}

/// Objects that are destroyed one by one under the eye of the watchdog, however the pass ends.
pub(super) struct Held<'a, T> {
    objects: KVVec<T>,
    worker: &'a Worker<'a>,
    /// The port, if each destroy sends a message through it.
    paced: Option<Port<'a>>,
}

impl<'a, T> Held<'a, T> {
    pub(super) fn new(worker: &'a Worker<'a>, room: u32, paced: Option<Port<'a>>) -> Result<Self> {
        Ok(Self {
            objects: KVVec::with_capacity(room as usize, GFP_KERNEL)?,
            worker,
            paced,
        })
    }

    pub(super) fn push(&mut self, object: T) -> Result {
        Ok(self.objects.push(object, GFP_KERNEL)?)
    }
}

impl<T> Deref for Held<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.objects
    }
}

impl<T> Drop for Held<'_, T> {
    fn drop(&mut self) {
        for object in self.objects.drain_all() {
            self.worker.destroy(object);
            self.paced.into_iter().for_each(pace);
        }
    }
}
