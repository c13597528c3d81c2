// SPDX-License-Identifier: GPL-2.0

//! Counts the events of a CQ, a QP or an SRQ.
//!
//! The handlers run under driver locks and in interrupts, so they only count and wake a thread.

use super::events::event_name;
use crate::{
    sys::{self, c},
    util::text::joined,
};
use core::{
    fmt,
    ptr::null_mut,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst},
};
use kernel::{prelude::*, sync::Arc};

/// More than there are values of `enum ib_event_type`.
const EVENT_TYPES: usize = 32;

/// The events that one object has received.
pub(crate) struct EventCounters {
    completions: AtomicU64,
    by_type: [AtomicU32; EVENT_TYPES],
    wakeup: Option<Arc<sys::Completion>>,
}

impl EventCounters {
    const fn new(wakeup: Option<Arc<sys::Completion>>) -> Self {
        Self {
            completions: AtomicU64::new(0),
            by_type: [const { AtomicU32::new(0) }; EVENT_TYPES],
            wakeup,
        }
    }

    fn count(&self, event: c::ib_event_type) -> u32 {
        let counter = self.by_type.get(event as usize);
        counter.map_or(0, |counter| counter.load(SeqCst))
    }

    /// Returns how often the completion handler was called.
    pub(crate) fn completions(&self) -> u64 {
        self.completions.load(SeqCst)
    }

    /// Returns the count of `IB_EVENT_CQ_ERR`, which is how a CQ reports an overrun.
    pub(crate) fn overruns(&self) -> u32 {
        self.count(c::IB_EVENT_CQ_ERR)
    }

    /// Returns the count of `IB_EVENT_SQ_DRAINED`.
    pub(crate) fn sq_drained(&self) -> u32 {
        self.count(c::IB_EVENT_SQ_DRAINED)
    }

    /// Returns the count of `IB_EVENT_QP_LAST_WQE_REACHED`.
    pub(crate) fn last_wqe_reached(&self) -> u32 {
        self.count(c::IB_EVENT_QP_LAST_WQE_REACHED)
    }

    /// Returns the count of `IB_EVENT_SRQ_LIMIT_REACHED`.
    pub(crate) fn srq_limit_reached(&self) -> u32 {
        self.count(c::IB_EVENT_SRQ_LIMIT_REACHED)
    }

    fn wake(&self) {
        if let Some(wakeup) = &self.wakeup {
            wakeup.complete();
        }
    }
}

/// Writes the names of the asynchronous events that have come.
impl fmt::Display for EventCounters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seen = (0..EVENT_TYPES as u32).filter(|&event| self.count(event) > 0);
        if seen.clone().next().is_none() {
            return f.write_str("none");
        }
        joined(seen.map(event_name), ", ").fmt(f)
    }
}

/// The context that an object's handlers are given. By default its events are not counted.
#[derive(Default)]
pub(super) struct HandlerContext(Option<Arc<EventCounters>>);

impl HandlerContext {
    /// Creates a context that counts events, and signals `wakeup` at each if there is one.
    pub(super) fn counting(wakeup: Option<Arc<sys::Completion>>) -> Result<Self> {
        let counters = Arc::new(EventCounters::new(wakeup), GFP_KERNEL)?;
        Ok(Self(Some(counters)))
    }

    /// Returns null, or a pointer to [`EventCounters`] that is valid for as long as `self`.
    pub(super) fn as_ptr(&self) -> *mut c_void {
        let counters = self.0.as_ref();
        counters.map_or(null_mut(), |arc| Arc::as_ptr(arc).cast_mut().cast())
    }

    pub(super) fn counters(&self) -> &EventCounters {
        static ZEROS: EventCounters = EventCounters::new(None);
        self.0.as_deref().unwrap_or(&ZEROS)
    }

    /// Keeps the pointer valid for ever, for an object that could not be destroyed.
    pub(super) fn leak(&mut self) {
        core::mem::forget(self.0.take());
    }
}

/// The completion handler. Some drivers call it without checking that there is one.
///
/// # Safety
///
/// `context` must come from [`HandlerContext::as_ptr`], and still be valid.
pub(super) unsafe extern "C" fn completion_handler(_: *mut c::ib_cq, context: *mut c_void) {
    // SAFETY: The caller guarantees that this is null or valid.
    if let Some(counters) = unsafe { context.cast::<EventCounters>().as_ref() } {
        counters.completions.fetch_add(1, SeqCst);
        counters.wake();
    }
}

/// The handler of asynchronous events. Some drivers call it without checking that there is one.
///
/// # Safety
///
/// `event` must be valid. `context` must come from [`HandlerContext::as_ptr`], and still be valid.
pub(super) unsafe extern "C" fn event_handler(event: *mut c::ib_event, context: *mut c_void) {
    // SAFETY: The caller guarantees that this is null or valid.
    let Some(counters) = (unsafe { context.cast::<EventCounters>().as_ref() }) else {
        return;
    };
    // SAFETY: The caller guarantees that the event is valid.
    let event_type = unsafe { (*event).event };
    if let Some(counter) = counters.by_type.get(event_type as usize) {
        counter.fetch_add(1, SeqCst);
    }
    counters.wake();
}
