// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use super::{
    handlers,
    types::{Completion, Status},
    Device, Events, Handle, OWNER,
};
use crate::{
    cmd::check::contract::Arming,
    sys::{self, c, compat},
};
use core::ptr::null_mut;
use kernel::{error::to_result, prelude::*, sync::Arc};

/// The most completions that one poll returns.
pub(crate) const BATCH: usize = 16;

/// Room for the result of one poll.
#[derive(Default)]
pub(crate) struct Batch([c::ib_wc; BATCH]);

impl Batch {
    /// Allocates one. A few of them would take much of a kernel stack.
    #[inline(never)]
    pub(crate) fn boxed() -> Result<KBox<Self>> {
        Ok(KBox::new(Self::default(), GFP_KERNEL)?)
    }
}

fn sized(entries: u32) -> c::ib_cq_init_attr {
    c::ib_cq_init_attr {
        // The core warns about a size of zero.
        cqe: entries.max(1),
        ..Default::default()
    }
}

/// A completion queue.
///
/// # Invariants
///
/// `raw` is a CQ of `device` that this value owns. Its context is `events`, or null.
pub(crate) struct Cq<'a> {
    pub(super) raw: Handle<c::ib_cq>,
    device: &'a Device,
    events: Option<Arc<Events>>,
}

impl<'a> Cq<'a> {
    /// Creates a CQ of at least `entries`, whose events are ignored.
    pub(crate) fn new(device: &'a Device, entries: u32) -> Result<Self> {
        Self::create(device, sized(entries), None)
    }

    /// Creates a CQ whose events are counted, and signal `wakeup` if there is one.
    pub(crate) fn counted(
        device: &'a Device,
        entries: u32,
        wakeup: Option<&Arc<sys::Completion>>,
    ) -> Result<Self> {
        let events = Arc::new(Events::new(wakeup.cloned()), GFP_KERNEL)?;
        Self::create(device, sized(entries), Some(events))
    }

    pub(super) fn create(
        device: &'a Device,
        attr: c::ib_cq_init_attr,
        events: Option<Arc<Events>>,
    ) -> Result<Self> {
        let context = events.as_ref().map(|it| Arc::as_ptr(it).cast_mut().cast());
        // SAFETY: The device is valid, the name is static, and the context outlives the CQ.
        let raw = Handle::new(unsafe {
            c::__ib_create_cq(
                device.as_ptr(),
                Some(handlers::completed),
                Some(handlers::happened),
                context.unwrap_or(null_mut()),
                &attr,
                OWNER.as_char_ptr(),
            )
        })?;
        // INVARIANT: Just created.
        Ok(Self {
            raw,
            device,
            events,
        })
    }

    /// Returns how many entries were granted.
    pub(crate) fn entries(&self) -> u32 {
        // SAFETY: The CQ is valid by the invariant, and is never resized.
        compat::unsigned(unsafe { (*self.raw.0).cqe })
    }

    /// Returns the counters, if the CQ was made by [`Self::counted`].
    pub(crate) fn events(&self) -> Option<&Events> {
        self.events.as_deref()
    }

    /// Returns how many overruns have been counted.
    pub(crate) fn overruns(&self) -> u32 {
        self.events().map_or(0, Events::overruns)
    }

    pub(super) fn take<'b>(&self, batch: &'b mut Batch) -> Result<&'b [c::ib_wc]> {
        let room = batch.0.as_mut_ptr();
        // SAFETY: The CQ is valid by the invariant, and there is room for that many.
        let count = unsafe { c::rdmastress_poll_cq(self.raw.0, BATCH as c_int, room) };
        to_result(count)?;
        batch.0.get(..count as usize).ok_or(EOVERFLOW)
    }

    /// Takes up to [`BATCH`] completions. Fewer means that the CQ was emptied.
    pub(crate) fn poll<'b>(
        &self,
        batch: &'b mut Batch,
    ) -> Result<impl ExactSizeIterator<Item = Completion> + use<'b>> {
        let polled = self.take(batch)?;
        Ok(polled.iter().map(|wc| Completion {
            // SAFETY: Both members are eight plain bytes.
            id: unsafe { wc.__bindgen_anon_1.wr_id },
            status: Status(wc.status),
            vendor: wc.vendor_err,
            bytes: wc.byte_len,
            qp: wc.qp as u64,
        }))
    }

    /// Asks for an event at the next completion, and tells whether one may have been missed since
    /// the last poll. If so, the caller must poll again.
    pub(crate) fn arm(&self) -> Result<bool> {
        self.arm_for(Arming {
            solicited: false,
            report_missed: true,
        })
    }

    /// Like [`Self::arm`], in any mode.
    pub(crate) fn arm_for(&self, arming: Arming) -> Result<bool> {
        let mode = if arming.solicited {
            c::IB_CQ_SOLICITED
        } else {
            c::IB_CQ_NEXT_COMP
        };
        let flags = mode | (u32::from(arming.report_missed) * c::IB_CQ_REPORT_MISSED_EVENTS);
        // SAFETY: The CQ is valid by the invariant, and has a handler.
        let missed = unsafe { c::rdmastress_arm_cq(self.raw.0, flags) };
        to_result(missed).map(|()| missed > 0)
    }
}

impl Drop for Cq<'_> {
    fn drop(&mut self) {
        // SAFETY: By the invariant we own the CQ. The core refuses if a QP still uses it.
        let result = unsafe { c::ib_destroy_cq_user(self.raw.0, null_mut()) };
        self.device.destroyed(result);
        if result != 0 {
            core::mem::forget(self.events.take());
        }
    }
}
