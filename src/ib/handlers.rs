// SPDX-License-Identifier: GPL-2.0

//! Counts the events of a CQ or a QP. Handlers do nothing else, since they run under driver locks.

use crate::{
    sys::{self, c},
    util::text::{joined, lossy},
};
use core::{
    fmt,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst},
};
use kernel::{prelude::*, sync::Arc};

/// The events that one object has received.
#[derive(Default)]
pub(crate) struct Events {
    completions: AtomicU64,
    /// How many of each type of asynchronous event.
    counts: [AtomicU32; 32],
    wakeup: Option<Arc<sys::Completion>>,
}

impl Events {
    /// Creates counters that signal `wakeup`, if there is one, at each event.
    pub(super) fn new(wakeup: Option<Arc<sys::Completion>>) -> Self {
        Self {
            wakeup,
            ..Self::default()
        }
    }

    pub(super) fn count(&self, event: c::ib_event_type) -> u32 {
        let count = self.counts.get(event as usize);
        count.map_or(0, |it| it.load(SeqCst))
    }

    /// Returns how often the completion handler was called.
    pub(crate) fn completions(&self) -> u64 {
        self.completions.load(SeqCst)
    }

    /// Returns how many `IB_EVENT_CQ_ERR` have come, which is how a CQ reports an overrun.
    pub(crate) fn overruns(&self) -> u32 {
        self.count(c::IB_EVENT_CQ_ERR)
    }

    /// Returns the name and the count of each type of asynchronous event that has come.
    pub(crate) fn seen(&self) -> impl Iterator<Item = (impl fmt::Display, u32)> + Clone + '_ {
        let types = (0..self.counts.len() as u32).filter(|&it| self.count(it) > 0);
        types.map(|event| {
            // SAFETY: This returns a static string for any number.
            let name = unsafe { CStr::from_char_ptr(c::ib_event_msg(event)) };
            (lossy(name.to_bytes()), self.count(event))
        })
    }

    fn wake(&self) {
        if let Some(wakeup) = &self.wakeup {
            wakeup.complete();
        }
    }
}

/// Writes the names of the asynchronous events that have come.
impl fmt::Display for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.seen().next() {
            Some(_) => joined(self.seen().map(|(name, _)| name), ", ").fmt(f),
            None => f.write_str("none"),
        }
    }
}

/// The completion handler. Some drivers call it without checking that there is one.
///
/// # Safety
///
/// `context` must be null or a live [`Events`].
pub(super) unsafe extern "C" fn completed(_: *mut c::ib_cq, context: *mut c_void) {
    // SAFETY: Guaranteed by the caller.
    if let Some(events) = unsafe { context.cast::<Events>().as_ref() } {
        events.completions.fetch_add(1, SeqCst);
        events.wake();
    }
}

/// The handler of asynchronous events. Some drivers call it without checking that there is one.
///
/// # Safety
///
/// `event` must be valid, and `context` null or a live [`Events`].
pub(super) unsafe extern "C" fn happened(event: *mut c::ib_event, context: *mut c_void) {
    // SAFETY: Guaranteed by the caller.
    let (event, events) = unsafe { ((*event).event, context.cast::<Events>().as_ref()) };
    if let Some(events) = events {
        if let Some(count) = events.counts.get(event as usize) {
            count.fetch_add(1, SeqCst);
        }
        events.wake();
    }
}
