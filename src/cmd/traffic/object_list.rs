// SPDX-License-Identifier: GPL-2.0

//! A list of objects that keeps the watchdog informed while it destroys them.

use crate::{ib::Port, run::Worker, sys};
use core::ops::Deref;
use kernel::prelude::*;

/// The pause between two connects or disconnects. On InfiniBand each loads the subnet manager.
const THROTTLE_MICROS: u32 = 1000;

/// Pauses between two connects or disconnects, if `port` needs that.
pub(super) fn throttle(port: Port<'_>) {
    if port.device().properties().needs_paced_connects {
        sys::sleep_micros(THROTTLE_MICROS);
    }
}

/// Objects that are destroyed one at a time through [`Worker::destroy`], however the pass ends.
pub(super) struct ObjectList<'a, T> {
    objects: KVVec<T>,
    worker: &'a Worker<'a>,
    /// The port, if each destroy sends a disconnect through it.
    throttled: Option<Port<'a>>,
}

impl<'a, T> ObjectList<'a, T> {
    pub(super) fn new(
        worker: &'a Worker<'a>,
        capacity: u32,
        throttled: Option<Port<'a>>,
    ) -> Result<Self> {
        Ok(Self {
            objects: KVVec::with_capacity(capacity as usize, GFP_KERNEL)?,
            worker,
            throttled,
        })
    }

    pub(super) fn push(&mut self, object: T) -> Result {
        Ok(self.objects.push(object, GFP_KERNEL)?)
    }
}

impl<T> Deref for ObjectList<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.objects
    }
}

impl<T> Drop for ObjectList<'_, T> {
    #[inline(never)]
    fn drop(&mut self) {
        for object in self.objects.drain_all() {
            self.worker.destroy(object);
            if let Some(port) = self.throttled {
                throttle(port);
            }
        }
    }
}
