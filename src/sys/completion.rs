// SPDX-License-Identifier: GPL-2.0

//! `struct completion`, with a timed wait.

use super::c;
use kernel::{bindings, prelude::*, sync::Arc, time::msecs_to_jiffies, types::Opaque};

/// Wakes threads from any context.
///
/// [`kernel::sync::Completion`] has no timed wait and does not expose its `struct completion`, and
/// no wait of this module may be unbounded.
///
/// # Invariants
///
/// `inner` is an initialised `struct completion`.
#[pin_data]
pub(crate) struct Completion {
    #[pin]
    inner: Opaque<bindings::completion>,
}

// SAFETY: A `struct completion` belongs to no thread.
unsafe impl Send for Completion {}
// SAFETY: Every function that is called on `inner` takes the lock inside it.
unsafe impl Sync for Completion {}

impl Completion {
    /// Creates a completion that has not been signalled.
    pub(crate) fn new() -> Result<Arc<Self>> {
        let completion = pin_init!(Self {
            // INVARIANT: Initialised here.
            inner <- Opaque::ffi_init(|slot: *mut bindings::completion| {
                // SAFETY: `slot` is valid for writes, and pinned.
                unsafe { c::rdmastress_init_completion(slot.cast()) }
            }),
        });
        Arc::pin_init(completion, GFP_KERNEL)
    }

    /// Ends the present wait or the next, unless an earlier signal is still there to do that.
    ///
    /// Signals do not add up, so a waiter that was busy through many wakes once. It must look at
    /// its condition after every wait. An interrupt handler may call this.
    pub(crate) fn complete(&self) {
        if !self.is_done() {
            // SAFETY: `inner` is initialised, by the type invariant.
            unsafe { bindings::complete(self.inner.get()) }
        }
    }

    /// Ends every wait, now and later.
    pub(crate) fn complete_all(&self) {
        // SAFETY: `inner` is initialised, by the type invariant.
        unsafe { bindings::complete_all(self.inner.get()) }
    }

    /// Tells whether a wait would end at once.
    pub(crate) fn is_done(&self) -> bool {
        // SAFETY: `inner` is initialised, by the type invariant.
        unsafe { bindings::completion_done(self.inner.get()) }
    }

    /// Waits up to `millis`, and tells whether the completion was signalled.
    ///
    /// The wait is interruptible, so that it does not add to the load average. A kernel thread
    /// gets no signals.
    pub(crate) fn wait(&self, millis: u32) -> bool {
        let jiffies = msecs_to_jiffies(millis);
        // SAFETY: `inner` is initialised, by the type invariant.
        let left = unsafe {
            bindings::wait_for_completion_interruptible_timeout(self.inner.get(), jiffies)
        };
        left > 0
    }
}
