// SPDX-License-Identifier: GPL-2.0

//! The events of rdma_cm identifiers.

use super::listener::Backlog;
use crate::{
    ib::Events,
    sys::{
        c,
        compat::{
            EADDRNOTAVAIL, ECONNABORTED, ECONNREFUSED, ECONNRESET, EHOSTUNREACH, ENETUNREACH,
        },
    },
};
use core::{
    ptr::null_mut,
    sync::atomic::{AtomicPtr, AtomicU32, Ordering::SeqCst},
};
use kernel::{
    new_condvar, new_mutex,
    prelude::*,
    sync::{Arc, CondVar, Mutex},
    time::msecs_to_jiffies,
};

/// The events that one identifier has received.
#[pin_data]
pub(in crate::ib) struct CmEvents {
    /// A bit for each type of event.
    seen: AtomicU32,
    /// The identifier that a connection request brought, until a [`CmId`] takes it.
    pub(in crate::ib) request: AtomicPtr<c::rdma_cm_id>,
    /// The asynchronous events of its QP.
    pub(in crate::ib) qp_events: Events,
    #[pin]
    pub(in crate::ib) mail: Mutex<Mail>,
    #[pin]
    pub(in crate::ib) changed: CondVar,
}

/// What events have brought.
#[derive(Default)]
pub(in crate::ib) struct Mail {
    /// For a listener, the inbox of each request that it expects, by the request's token.
    pub(in crate::ib) expected: KVec<(u64, Arc<CmEvents>)>,
    /// For a listener that takes requests from anyone, those that are waiting.
    pub(in crate::ib) lobby: Option<Backlog>,
    /// The private data with which the peer rejected us.
    pub(in crate::ib) rejection: KVec<u8>,
}

/// Returns the private data of an event.
///
/// # Safety
///
/// `event` must be that of a running handler, for a connected port space.
pub(in crate::ib) unsafe fn private_data(event: &c::rdma_cm_event) -> &[u8] {
    // SAFETY: In a connected port space `conn` is the active member.
    let param = unsafe { &event.param.conn };
    if param.private_data.is_null() {
        return &[];
    }
    // SAFETY: The private data is valid during the call, and that long.
    unsafe { core::slice::from_raw_parts(param.private_data.cast(), param.private_data_len.into()) }
}

impl CmEvents {
    pub(in crate::ib) fn new() -> Result<Arc<Self>> {
        let inbox = pin_init!(Self {
            seen: AtomicU32::new(0),
            request: AtomicPtr::new(null_mut()),
            qp_events: Events::default(),
            mail <- new_mutex!(Mail::default()),
            changed <- new_condvar!(),
        });
        Arc::pin_init(inbox, GFP_KERNEL)
    }

    fn post(&self, event: c::rdma_cm_event_type) {
        let _guard = self.mail.lock();
        self.seen
            .fetch_or(1u32.checked_shl(event).unwrap_or(0), SeqCst);
        self.changed.notify_all();
    }

    /// Waits up to `millis` for `event`, and tells whether it has come.
    ///
    /// Fails if an event has come that rules it out.
    pub(in crate::ib) fn wait(&self, event: c::rdma_cm_event_type, millis: u32) -> Result<bool> {
        const FAILURES: [(c::rdma_cm_event_type, Error); 7] = [
            (c::RDMA_CM_EVENT_DEVICE_REMOVAL, ENODEV),
            (c::RDMA_CM_EVENT_ADDR_ERROR, EADDRNOTAVAIL),
            (c::RDMA_CM_EVENT_ROUTE_ERROR, ENETUNREACH),
            (c::RDMA_CM_EVENT_UNREACHABLE, EHOSTUNREACH),
            (c::RDMA_CM_EVENT_REJECTED, ECONNREFUSED),
            (c::RDMA_CM_EVENT_CONNECT_ERROR, ECONNABORTED),
            (c::RDMA_CM_EVENT_DISCONNECTED, ECONNRESET),
        ];
        let has = |event: u32| self.seen.load(SeqCst) >> event & 1 == 1;
        let state = || match FAILURES.iter().find(|(failure, _)| has(*failure)) {
            Some((_, error)) if !has(event) => Err(*error),
            _ => Ok(has(event)),
        };
        let mut guard = self.mail.lock();
        if !state()? && millis > 0 {
            let jiffies = msecs_to_jiffies(millis);
            let _ = self.changed.wait_interruptible_timeout(&mut guard, jiffies);
        }
        state()
    }

    /// Hands a connection request to whoever expects it. Anyone else's is rejected.
    ///
    /// # Safety
    ///
    /// The arguments must be those of a handler call for `RDMA_CM_EVENT_CONNECT_REQUEST`.
    unsafe fn admit(&self, id: *mut c::rdma_cm_id, event: &c::rdma_cm_event) -> Option<()> {
        let mut mail = self.mail.lock();
        if let Some(lobby) = &mut mail.lobby {
            // SAFETY: Guaranteed by the caller.
            unsafe { lobby.admit(id, event) }?;
            self.changed.notify_all();
            return Some(());
        }
        // SAFETY: Guaranteed by the caller.
        let token = u64::from_ne_bytes(*unsafe { private_data(event) }.first_chunk()?);
        let index = mail.expected.iter().position(|(it, _)| *it == token)?;
        let (_, inbox) = mail.expected.remove(index).ok()?;
        // SAFETY: No other event of `id` is handled meanwhile. Whoever expected the request keeps
        // the inbox until it has taken the identifier, which it looks for under the same lock.
        unsafe { (*id).context = Arc::as_ptr(&inbox).cast_mut().cast() };
        inbox.request.store(id, SeqCst);
        drop(mail);
        inbox.post(event.event);
        Some(())
    }
}

/// # Safety
///
/// Only for rdma_cm to call, on an identifier whose context is a live [`CmEvents`].
pub(in crate::ib) unsafe extern "C" fn handler(
    id: *mut c::rdma_cm_id,
    event: *mut c::rdma_cm_event,
) -> c_int {
    // SAFETY: Guaranteed by the caller. A new request has the context of its listener.
    let (inbox, event) = unsafe { (&*(*id).context.cast::<CmEvents>(), &*event) };
    if event.event == c::RDMA_CM_EVENT_REJECTED {
        // SAFETY: This is the handler.
        let data = unsafe { private_data(event) };
        // Without memory the reason is lost, and the rejection is not.
        let _ = inbox
            .mail
            .lock()
            .rejection
            .extend_from_slice(data, GFP_KERNEL);
    }
    if event.event != c::RDMA_CM_EVENT_CONNECT_REQUEST {
        inbox.post(event.event);
        return 0;
    }
    // SAFETY: This is such a call. Failing makes rdma_cm reject and destroy the new identifier.
    unsafe { inbox.admit(id, event) }.map_or(ECONNREFUSED.to_errno(), |()| 0)
}
