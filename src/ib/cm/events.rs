// SPDX-License-Identifier: GPL-2.0

//! The event handler of rdma_cm identifiers, and waiting for their events.

use super::listener::Backlog;
use crate::sys::{
    self, c,
    compat::{EADDRNOTAVAIL, ECONNABORTED, ECONNREFUSED, ECONNRESET, EHOSTUNREACH, ENETUNREACH},
    PollMode, SECOND,
};
use kernel::{
    new_condvar, new_mutex,
    prelude::*,
    sync::{Arc, CondVar, Mutex},
    time::msecs_to_jiffies,
};

/// How long one step of connecting may take. The CM retries lost messages within this.
const STEP_TIMEOUT: u64 = 30 * SECOND;
/// The longest sleep between two checks for a stop.
const CHECK_STOP_MS: u32 = 100;

/// The events after which no other can be expected, with the errno for each.
const FAILURES: [(c::rdma_cm_event_type, Error); 7] = [
    (c::RDMA_CM_EVENT_DEVICE_REMOVAL, ENODEV),
    (c::RDMA_CM_EVENT_ADDR_ERROR, EADDRNOTAVAIL),
    (c::RDMA_CM_EVENT_ROUTE_ERROR, ENETUNREACH),
    (c::RDMA_CM_EVENT_UNREACHABLE, EHOSTUNREACH),
    (c::RDMA_CM_EVENT_REJECTED, ECONNREFUSED),
    (c::RDMA_CM_EVENT_CONNECT_ERROR, ECONNABORTED),
    (c::RDMA_CM_EVENT_DISCONNECTED, ECONNRESET),
];

/// The context of an identifier: the events that it has received.
///
/// `state` nests inside rdma_cm's handler mutex. No two of these locks are ever held at once.
#[pin_data]
pub(super) struct CmEvents {
    #[pin]
    pub(super) state: Mutex<CmState>,
    #[pin]
    pub(super) changed: CondVar,
}

/// What the events of an identifier have delivered.
#[derive(Default)]
pub(super) struct CmState {
    /// A bit for each type of event that has arrived.
    seen: u32,
    /// The connection requests, if the identifier listens.
    pub(super) backlog: Backlog,
    /// The private data of the peer's rejection.
    pub(super) reject_data: KVec<u8>,
}

impl CmState {
    /// Tells whether `event` has arrived. Fails if it has not, and one of [`FAILURES`] has.
    fn has(&self, event: c::rdma_cm_event_type) -> Result<bool> {
        let is_seen = |event: u32| self.seen >> event & 1 == 1;
        if is_seen(event) {
            return Ok(true);
        }
        let failure = FAILURES.iter().find(|(failure, _)| is_seen(*failure));
        failure.map_or(Ok(false), |(_, error)| Err(*error))
    }
}

impl CmEvents {
    pub(super) fn new() -> Result<Arc<Self>> {
        let events = pin_init!(Self {
            state <- new_mutex!(CmState::default()),
            changed <- new_condvar!(),
        });
        Arc::pin_init(events, GFP_KERNEL)
    }

    /// Records `event`, and wakes the thread that waits for it.
    fn record(&self, event: c::rdma_cm_event_type) {
        let mut state = self.state.lock();
        state.seen |= 1u32.checked_shl(event).unwrap_or(0);
        self.changed.notify_all();
    }

    /// Sleeps for up to `millis` or until any event, and tells whether `event` has arrived.
    ///
    /// Fails if an event has arrived that rules it out.
    pub(super) fn poll(&self, event: c::rdma_cm_event_type, millis: u32) -> Result<bool> {
        let mut state = self.state.lock();
        if !state.has(event)? && millis > 0 {
            let jiffies = msecs_to_jiffies(millis);
            let _ = self.changed.wait_interruptible_timeout(&mut state, jiffies);
        }
        state.has(event)
    }

    /// Waits for `event`, which ends one step of connecting. An error from `check_stop` ends the wait.
    pub(super) fn wait_for(
        &self,
        event: c::rdma_cm_event_type,
        check_stop: &dyn Fn() -> Result,
    ) -> Result {
        let mode = PollMode::BlockingMs(CHECK_STOP_MS);
        let poll = |_| self.poll(event, CHECK_STOP_MS);
        let has_arrived = sys::wait_until(check_stop, STEP_TIMEOUT, mode, poll)?;
        has_arrived.then_some(()).ok_or(ETIMEDOUT)
    }
}

/// Returns the private data of an event.
///
/// # Safety
///
/// `event` must be the argument of a running handler, for a connected port space.
pub(super) unsafe fn private_data(event: &c::rdma_cm_event) -> &[u8] {
    // SAFETY: In a connected port space `conn` is the active member.
    let param = unsafe { &event.param.conn };
    if param.private_data.is_null() {
        return &[];
    }
    // SAFETY: rdma_cm keeps that many bytes valid until the handler returns.
    unsafe { core::slice::from_raw_parts(param.private_data.cast(), param.private_data_len.into()) }
}

/// The event handler of every identifier.
///
/// # Safety
///
/// Only rdma_cm may call this, for an identifier in `RDMA_PS_TCP` whose context is a live
/// [`CmEvents`].
pub(super) unsafe extern "C" fn handler(
    id: *mut c::rdma_cm_id,
    event: *mut c::rdma_cm_event,
) -> c_int {
    // SAFETY: The caller guarantees the context. The identifier of a new request has that of its
    // listener, which cannot be destroyed during this call.
    let events = unsafe { &*(*id).context.cast::<CmEvents>() };
    // SAFETY: rdma_cm passes a valid event.
    let event = unsafe { &*event };

    if event.event == c::RDMA_CM_EVENT_CONNECT_REQUEST {
        // SAFETY: These are the arguments of a handler call for a request.
        let added = unsafe { events.state.lock().backlog.add(id, event) };
        match added {
            // Each local client has its own waiter, so a request wakes one thread and not all.
            Ok(Some(client)) => client.record(event.event),
            Ok(None) => events.changed.notify_all(),
            // An error makes rdma_cm reject the request and destroy its identifier.
            Err(error) => return error.to_errno(),
        }
        return 0;
    }
    if event.event == c::RDMA_CM_EVENT_REJECTED {
        // SAFETY: This is the handler, and the port space is a connected one.
        let data = unsafe { private_data(event) };
        let mut state = events.state.lock();
        // Without memory only the reason for the rejection is lost.
        let _ = state.reject_data.extend_from_slice(data, GFP_KERNEL);
    }
    events.record(event.event);
    0
}
