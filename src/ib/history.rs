// SPDX-License-Identifier: GPL-2.0

//! What has happened to a device while this module was loaded. The kernel keeps no such record.

use crate::sys::{self, c};
use core::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use kernel::types::Opaque;

/// A driver resets its adapter by removing the device and adding it again. So these are the GUIDs
/// of the devices that were removed last, each with its count of resets if it comes back.
static REMOVED: [[AtomicU64; 2]; 128] = [const { [const { AtomicU64::new(0) }; 2] }; 128];
/// Counts the removals, and so picks the entry of [`REMOVED`] to replace.
static REMOVALS: AtomicUsize = AtomicUsize::new(0);

/// The record of one device.
#[repr(C)]
pub(crate) struct History {
    handler: Opaque<c::ib_event_handler>,
    guid: u64,
    /// When the device was added, or else when this module was loaded.
    pub(crate) since: u64,
    /// How often a device of its GUID had been removed by then.
    pub(crate) resets: u64,
    port_errors: AtomicU64,
    /// The time of the latest fatal error, or 0.
    fatal_error: AtomicU64,
}

// SAFETY: Only the core touches `handler`, under its own lock, and any thread may unregister it.
unsafe impl Send for History {}
// SAFETY: The same. The other fields are constant or atomic.
unsafe impl Sync for History {}

impl History {
    /// Returns an empty record.
    ///
    /// # Safety
    ///
    /// `device` must be valid.
    pub(super) unsafe fn new(device: *mut c::ib_device) -> Self {
        // SAFETY: The caller guarantees that the device is valid.
        let guid = unsafe { (*device).node_guid };
        let mut removed = REMOVED.iter();
        // Claiming the entry keeps a second device of the same GUID from taking it too.
        let is_own = |[other, _]: &&[AtomicU64; 2]| {
            guid != 0 && other.compare_exchange(guid, 0, Relaxed, Relaxed).is_ok()
        };
        Self {
            handler: Opaque::new(c::ib_event_handler {
                device,
                handler: Some(Self::deliver),
                ..Default::default()
            }),
            guid,
            since: sys::now(),
            resets: removed
                .find(is_own)
                .map_or(0, |[_, count]| count.load(Relaxed)),
            port_errors: AtomicU64::new(0),
            fatal_error: AtomicU64::new(0),
        }
    }

    /// Begins to count the device's events.
    ///
    /// # Safety
    ///
    /// This may be called only once. The device must stay valid, and `self` where it is, until
    /// [`Self::end`] has returned.
    pub(super) unsafe fn begin(&self) {
        // SAFETY: The caller guarantees it. The pointer is to all of `self`, for `deliver`.
        unsafe { c::ib_register_event_handler(core::ptr::from_ref(self).cast_mut().cast()) }
    }

    /// Stops counting, and remembers that the device was removed.
    ///
    /// # Safety
    ///
    /// This may be called only once, after [`Self::begin`].
    pub(super) unsafe fn end(&self) {
        // SAFETY: The caller guarantees that it is registered. This waits for a call under way.
        unsafe { c::ib_unregister_event_handler(self.handler.get()) };
        if let Some([guid, resets]) = REMOVED.get(REMOVALS.fetch_add(1, Relaxed) % REMOVED.len()) {
            resets.store(self.resets.saturating_add(1), Relaxed);
            guid.store(self.guid, Relaxed);
        }
    }

    /// # Safety
    ///
    /// `handler` must point to a live `History`, and `event` to an event.
    unsafe extern "C" fn deliver(handler: *mut c::ib_event_handler, event: *mut c::ib_event) {
        // SAFETY: The caller guarantees it, and `handler` is the first field of a `repr(C)` structure.
        let (history, code) = unsafe { (&*handler.cast::<Self>(), (*event).event) };
        if code == c::IB_EVENT_PORT_ERR {
            history.port_errors.fetch_add(1, Relaxed);
        } else if code == c::IB_EVENT_DEVICE_FATAL {
            history.fatal_error.store(sys::now(), Relaxed);
        }
    }

    /// Returns how often a port has gone down.
    pub(crate) fn port_errors(&self) -> u64 {
        self.port_errors.load(Relaxed)
    }

    /// Returns when the device last reported a fatal error, if it has.
    pub(crate) fn fatal_error(&self) -> Option<u64> {
        Some(self.fatal_error.load(Relaxed)).filter(|&time| time > 0)
    }
}
