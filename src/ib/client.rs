// SPDX-License-Identifier: GPL-2.0

//! The `ib_client`, which keeps the list of devices.

use super::{
    allocator::Allocators, history::History, qp::SupportedQpTypes, types::Properties, Device,
    Handle, Restrack, RestrackLayout,
};
use crate::{
    sys::{self, c, Net},
    util::{name::DeviceName, text::Text},
};
use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use kernel::{
    error::to_result,
    prelude::*,
    sync::{Arc, SetOnce},
    types::Opaque,
};

kernel::sync::global_lock! {
    // SAFETY: Initialised by `Client::register`, before the first use.
    unsafe(uninit) static ADAPTERS: Mutex<KVec<Arc<Adapter>>> = KVec::new();
}

/// Returns the properties of the driver with this `enum rdma_driver_id`.
type PropertiesOf = fn(u32) -> &'static Properties;

/// Set by [`Client::register`], since the core passes no context to [`add`].
static PROPERTIES_OF: SetOnce<PropertiesOf> = SetOnce::new();

/// A device whose driver has no kernel verbs, as efa and usnic have none.
pub(crate) struct UserOnlyDevice {
    /// Its name.
    pub(crate) name: DeviceName,
    /// The name of the driver's module.
    pub(crate) driver: Text,
}

/// A device that exists or once existed. To use it, get a [`Device`].
///
/// # Invariants
///
/// `raw` is valid from a successful [`Self::acquire`] until the matching [`Self::release`].
pub(crate) struct Adapter {
    pub(super) raw: Handle<c::ib_device>,
    /// Without kernel verbs the driver lacks methods that the core calls unchecked, so such an
    /// adapter is never passed to code outside this file.
    has_kernel_verbs: bool,
    pub(super) properties: &'static Properties,
    pub(super) qp_types: SupportedQpTypes,
    users: AtomicUsize,
    removed: AtomicBool,
    /// Its allocators of object numbers, once a run has looked for them.
    pub(crate) allocators: SetOnce<Allocators>,
    /// Its resets and events.
    pub(crate) history: History,
}

impl Adapter {
    /// Tells whether the device has been removed, or is waiting for its users so that it can be.
    pub(crate) fn is_removed(&self) -> bool {
        self.removed.load(SeqCst)
    }

    /// Blocks removal, or fails with `ENODEV` if that has begun.
    pub(super) fn acquire(&self) -> Result {
        // `remove` sets the flag and then reads the count, so one of the two sees the other.
        self.users.fetch_add(1, SeqCst);
        if self.is_removed() {
            self.release();
            return Err(ENODEV);
        }
        Ok(())
    }

    pub(super) fn release(&self) {
        self.users.fetch_sub(1, SeqCst);
    }
}

/// The registration with the RDMA core.
///
/// # Invariants
///
/// `raw` is registered, and `ADAPTERS` is initialised.
pub(crate) struct Client {
    raw: KBox<Opaque<c::ib_client>>,
}

// SAFETY: A client may be unregistered from any thread.
unsafe impl Send for Client {}
// SAFETY: No method that takes `&self` touches `raw`, and `ADAPTERS` has its own lock.
unsafe impl Sync for Client {}

impl Client {
    /// Registers the client. Fails with `EEXIST` if that has been done before.
    pub(crate) fn register(properties_of: PropertiesOf) -> Result<Self> {
        if !PROPERTIES_OF.populate(properties_of) {
            return Err(EEXIST);
        }
        // SAFETY: `populate` succeeds only once, and no `Client` exists yet to use the lock.
        unsafe { ADAPTERS.init() };

        let mut raw = c::ib_client {
            name: super::OWNER.as_char_ptr(),
            add: Some(add),
            remove: Some(remove),
            ..Default::default()
        };
        // Devices without kernel verbs cannot be tested, but a user who has no others must be told why.
        raw.set_no_kverbs_req(1);
        let raw = KBox::new(Opaque::new(raw), GFP_KERNEL)?;
        // SAFETY: The structure stays where it is until `drop` has unregistered it.
        to_result(unsafe { c::ib_register_client(raw.get()) })?;
        // INVARIANT: Just registered.
        Ok(Self { raw })
    }

    /// Returns the devices that have kernel verbs, oldest first.
    pub(crate) fn adapters(&self) -> Result<KVec<Arc<Adapter>>> {
        let mut adapters = KVec::new();
        adapters.extend_from_slice(&ADAPTERS.lock(), GFP_KERNEL)?;
        adapters.retain(|adapter| adapter.has_kernel_verbs);
        Ok(adapters)
    }

    /// Returns the lists of objects of every device, whether or not it has kernel verbs.
    pub(crate) fn restracks(&self, layout: RestrackLayout) -> Result<KVec<Restrack>> {
        let mut restracks = KVec::new();
        for device in ADAPTERS.lock().iter().flat_map(Device::open) {
            if let Ok(restrack) = Restrack::open(&device, layout) {
                restracks.push(restrack, GFP_KERNEL)?;
            }
        }
        Ok(restracks)
    }

    /// Returns the other devices that tasks in `net` can see.
    pub(crate) fn user_only_devices(&self, net: &Net) -> Result<KVec<UserOnlyDevice>> {
        let mut devices = KVec::new();
        let adapters = ADAPTERS.lock();
        let user_only = adapters.iter().filter(|adapter| !adapter.has_kernel_verbs);
        for device in user_only.flat_map(Device::open) {
            if device.is_visible_in(net) {
                let name = device.name();
                let driver = device.driver()?;
                devices.push(UserOnlyDevice { name, driver }, GFP_KERNEL)?;
            }
        }
        Ok(devices)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // SAFETY: The client is registered, by the type invariant.
        unsafe { c::ib_unregister_client(self.raw.get()) };
        *ADAPTERS.lock() = KVec::new();
    }
}

/// # Safety
///
/// `raw` must be a device that stays valid until [`remove`] has returned for it.
unsafe extern "C" fn add(raw: *mut c::ib_device) -> c_int {
    kernel::error::from_result(|| {
        let properties_of = PROPERTIES_OF.copy().ok_or(EINVAL)?;
        // SAFETY: The caller guarantees that the device is valid.
        let driver_id = unsafe { (*raw).ops.driver_id };
        // INVARIANT: The core keeps the device until `remove` returns, which waits for all users.
        let adapter = Adapter {
            raw: Handle(raw),
            // SAFETY: The caller guarantees that the device is valid.
            has_kernel_verbs: unsafe { c::rdmastress_has_kernel_verbs(raw) },
            properties: properties_of(driver_id),
            qp_types: SupportedQpTypes::default(),
            users: AtomicUsize::new(0),
            removed: AtomicBool::new(false),
            allocators: SetOnce::new(),
            // SAFETY: The caller guarantees that the device is valid.
            history: unsafe { History::new(raw) },
        };
        let adapter = Arc::new(adapter, GFP_KERNEL)?;
        ADAPTERS.lock().push(adapter.clone(), GFP_KERNEL)?;
        // SAFETY: The list keeps the adapter until `remove`, which the core calls after this has
        // returned, while the device is still valid.
        unsafe { adapter.history.begin() };
        Ok(0)
    })
}

/// Waits for every user of the device, since the core allows no failure and no object to remain.
/// A run sees `removed` and ends. If a verb never returns, neither does this.
extern "C" fn remove(raw: *mut c::ib_device, _: *mut c_void) {
    let adapter = {
        let mut adapters = ADAPTERS.lock();
        let index = adapters
            .iter()
            .position(|adapter| adapter.raw.as_ptr() == raw);
        index.and_then(|index| adapters.remove(index).ok())
    };
    if let Some(adapter) = adapter {
        // SAFETY: `add` began it, and only this call has taken the adapter from the list.
        unsafe { adapter.history.end() };
        adapter.removed.store(true, SeqCst);
        while adapter.users.load(SeqCst) > 0 {
            sys::sleep(10);
        }
    }
}
