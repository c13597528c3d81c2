// SPDX-License-Identifier: GPL-2.0

//! Wakes a thread from any context.

use super::c;
use core::sync::atomic::{AtomicBool, Ordering::SeqCst};
use kernel::{bindings, prelude::*, sync::Arc, time::msecs_to_jiffies, types::Opaque};

/// A wake-up for one thread. Rings that it has not yet heard count as one.
#[pin_data]
pub(crate) struct Bell {
    #[pin]
    inner: Opaque<bindings::completion>,
    rung: AtomicBool,
}

// SAFETY: A completion belongs to no thread.
unsafe impl Send for Bell {}
// SAFETY: A completion does its own locking.
unsafe impl Sync for Bell {}

impl Bell {
    /// Creates a bell that has not rung.
    pub(crate) fn new() -> Result<Arc<Self>> {
        let bell = pin_init!(Self {
            inner <- Opaque::ffi_init(|slot: *mut bindings::completion| {
                // SAFETY: `slot` is valid for writes and stays where it is.
                unsafe { c::rdmastress_init_completion(slot.cast()) }
            }),
            rung: AtomicBool::new(false),
        });
        Arc::pin_init(bell, GFP_KERNEL)
    }

    /// Ends the present wait, or the next. An interrupt handler may call this.
    pub(crate) fn ring(&self) {
        if !self.rung.swap(true, SeqCst) {
            // SAFETY: `inner` is initialised.
            unsafe { bindings::complete(self.inner.get()) }
        }
    }

    /// Waits up to `millis` for a ring. The wait is interruptible so that it adds no load.
    pub(crate) fn wait(&self, millis: u32) {
        let jiffies = msecs_to_jiffies(millis);
        // SAFETY: `inner` is initialised.
        let left = unsafe {
            bindings::wait_for_completion_interruptible_timeout(self.inner.get(), jiffies)
        };
        if left > 0 {
            self.rung.store(false, SeqCst);
        }
    }
}
