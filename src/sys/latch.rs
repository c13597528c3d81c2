// SPDX-License-Identifier: GPL-2.0

//! A one-way flag that can be waited for with a time limit.

use super::c;
use kernel::{bindings, prelude::*, time::msecs_to_jiffies, types::Opaque};

/// A `struct completion` that is only ever completed for all.
///
/// [`kernel::sync::Completion`] has no timed wait, and no wait of this module may be unbounded.
#[pin_data]
pub(crate) struct Latch {
    #[pin]
    inner: Opaque<bindings::completion>,
}

// SAFETY: A completion belongs to no thread.
unsafe impl Send for Latch {}
// SAFETY: A completion does its own locking.
unsafe impl Sync for Latch {}

impl Latch {
    /// Creates a closed latch.
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            inner <- Opaque::ffi_init(|slot: *mut bindings::completion| {
                // SAFETY: `slot` is valid for writes and stays where it is.
                unsafe { c::rdmastress_init_completion(slot.cast()) }
            }),
        })
    }

    /// Opens the latch for good.
    pub(crate) fn open(&self) {
        // SAFETY: `inner` is initialised.
        unsafe { bindings::complete_all(self.inner.get()) }
    }

    /// Tells whether the latch is open.
    pub(crate) fn is_open(&self) -> bool {
        // SAFETY: `inner` is initialised.
        unsafe { bindings::try_wait_for_completion(self.inner.get()) }
    }

    /// Waits up to `millis` or for a signal, and tells whether the latch is open.
    ///
    /// A kernel thread gets no signals. Its wait is interruptible so that it adds no load.
    pub(crate) fn wait(&self, millis: u32) -> bool {
        let jiffies = msecs_to_jiffies(millis);
        // SAFETY: `inner` is initialised.
        unsafe {
            bindings::wait_for_completion_interruptible_timeout(self.inner.get(), jiffies) > 0
        }
    }
}
