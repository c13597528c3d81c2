// SPDX-License-Identifier: GPL-2.0

//! The asynchronous events of a device and its ports.
//!
//! The events of a CQ, QP or SRQ go only to the owner of that object.

use super::Device;
use crate::{
    sys::{
        c,
        layout::{member, Address},
    },
    util::text::lossy,
};
use core::{fmt, marker::PhantomData, mem::offset_of};
use kernel::{prelude::*, sync::Arc, types::Opaque};

/// Displays the core's name for a value of `enum ib_event_type`.
pub(crate) fn event_name(code: c::ib_event_type) -> impl fmt::Display {
    // SAFETY: `ib_event_msg` takes any number, and returns a static C string.
    lossy(unsafe { CStr::from_char_ptr(c::ib_event_msg(code)) }.to_bytes())
}

/// One event.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct AsyncEvent {
    /// Its `enum ib_event_type`.
    pub(crate) code: u32,
    /// Its port, unless it is about the whole device.
    pub(crate) port: Option<u32>,
}

impl AsyncEvent {
    /// Displays the core's name for it.
    pub(crate) fn name(self) -> impl fmt::Display {
        event_name(self.code)
    }

    /// Tells whether it says that the device has failed.
    pub(crate) fn is_fatal(self) -> bool {
        self.code == c::IB_EVENT_DEVICE_FATAL
    }
}

/// An event of a CQ, QP or SRQ, on its way to the owner.
pub(crate) struct ObjectEvent {
    /// The `ib_cq`, `ib_qp` or `ib_srq`.
    pub(crate) object: Address,
    /// Its `enum ib_event_type`.
    pub(crate) code: u32,
}

impl ObjectEvent {
    /// Reads the `ib_event` at `event`. This is safe in any context.
    pub(crate) fn read(event: Address) -> Option<Self> {
        let element = event.plus(offset_of!(c::ib_event, element) as u64);
        Some(Self {
            object: Address(u64::from_ne_bytes(element.bytes()?)),
            code: event.number(member!(c::ib_event, event))? as u32,
        })
    }
}

/// Receives the events of a device.
pub(crate) trait Subscriber: Send + Sync + 'static {
    /// Handles an event. It may sleep, but delays every other subscriber meanwhile.
    fn event(&self, event: AsyncEvent);
}

#[repr(C)]
struct Handler<S> {
    raw: Opaque<c::ib_event_handler>,
    subscriber: Arc<S>,
}

/// A registered `ib_event_handler`.
///
/// # Invariants
///
/// `handler.raw` is registered with a device that outlives `'a`.
pub(crate) struct Subscription<'a, S> {
    handler: Arc<Handler<S>>,
    device: PhantomData<&'a Device>,
}

impl<'a, S: Subscriber> Subscription<'a, S> {
    /// Passes the events of `device` to `subscriber` until the value is dropped.
    pub(crate) fn new(device: &'a Device, subscriber: Arc<S>) -> Result<Self> {
        let raw = Opaque::new(c::ib_event_handler {
            device: device.as_ptr(),
            handler: Some(Self::deliver),
            ..Default::default()
        });
        let handler = Arc::new(Handler { raw, subscriber }, GFP_KERNEL)?;
        // SAFETY: The device is valid, and the handler stays until `drop` has unregistered it.
        unsafe { c::ib_register_event_handler(Arc::as_ptr(&handler).cast_mut().cast()) };
        // INVARIANT: Just registered.
        Ok(Self {
            handler,
            device: PhantomData,
        })
    }

    /// # Safety
    ///
    /// `handler` must point to a live `Handler<S>`, and `event` to an event.
    unsafe extern "C" fn deliver(handler: *mut c::ib_event_handler, event: *mut c::ib_event) {
        // SAFETY: The caller guarantees it, and `raw` is the first field of a `repr(C)` structure.
        let handler = unsafe { &*handler.cast::<Handler<S>>() };
        // SAFETY: The caller guarantees that the event is valid.
        let code = unsafe { (*event).event };
        let has_port = matches!(
            code,
            c::IB_EVENT_PORT_ACTIVE
                | c::IB_EVENT_PORT_ERR
                | c::IB_EVENT_LID_CHANGE
                | c::IB_EVENT_PKEY_CHANGE
                | c::IB_EVENT_SM_CHANGE
                | c::IB_EVENT_CLIENT_REREGISTER
                | c::IB_EVENT_GID_CHANGE
        );
        // SAFETY: The event is valid, and for these types the port is the active member.
        let port = has_port.then(|| unsafe { (*event).element.port_num });
        handler.subscriber.event(AsyncEvent { code, port });
    }
}

impl<S> Drop for Subscription<'_, S> {
    fn drop(&mut self) {
        // SAFETY: It is registered, by the type invariant. This waits for a call that is under way.
        unsafe { c::ib_unregister_event_handler(self.handler.raw.get()) }
    }
}
