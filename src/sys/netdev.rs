// SPDX-License-Identifier: GPL-2.0

//! Notifies of those events of network interfaces that can cause packet loss.

use super::{c, Net};
use kernel::{error::to_result, prelude::*, sync::Arc, types::Opaque};

/// What happened to an interface.
#[derive(Clone, Copy)]
pub(crate) enum NetdevEvent {
    /// It is being taken down, or has lost its carrier.
    Down,
    /// Its MTU changed.
    Mtu,
    /// Its hardware address changed.
    Mac,
    /// It is a bond, and changed to another of its ports.
    Failover,
}

/// Receives the events of interfaces.
pub(crate) trait NetdevSubscriber: Send + Sync + 'static {
    /// Handles an event of the interface with this index. The caller holds the RTNL lock.
    fn netdev_event(&self, interface: u32, event: NetdevEvent);
}

/// Passes one event from the C notifier to the subscriber.
///
/// # Safety
///
/// `subscriber` must point to a live `S`.
unsafe extern "C" fn deliver<S: NetdevSubscriber>(
    subscriber: *const c_void,
    interface: c_int,
    event: c::rdmastress_netdev_event,
) {
    let event = match event {
        c::RDMASTRESS_NETDEV_DOWN => NetdevEvent::Down,
        c::RDMASTRESS_NETDEV_MTU => NetdevEvent::Mtu,
        c::RDMASTRESS_NETDEV_MAC => NetdevEvent::Mac,
        _ => NetdevEvent::Failover,
    };
    // SAFETY: Guaranteed by the caller.
    let subscriber = unsafe { &*subscriber.cast::<S>() };
    subscriber.netdev_event(interface.unsigned_abs(), event);
}

/// Passes the events of a namespace's interfaces to a subscriber, until it is dropped.
///
/// Both creating and dropping it wait for the RTNL lock.
///
/// # Invariants
///
/// `raw` is registered with `net`, and points to `_subscriber`.
pub(crate) struct NetdevSubscription<'a, S> {
    raw: Arc<Opaque<c::rdmastress_netdev_notifier>>,
    net: &'a Net,
    _subscriber: Arc<S>,
}

impl<'a, S: NetdevSubscriber> NetdevSubscription<'a, S> {
    /// Registers with the netdevice notifier chain of `net`.
    pub(crate) fn new(net: &'a Net, subscriber: Arc<S>) -> Result<Self> {
        let notifier = c::rdmastress_netdev_notifier {
            call: Some(deliver::<S>),
            data: Arc::as_ptr(&subscriber).cast(),
            ..Default::default()
        };
        let raw = Arc::new(Opaque::new(notifier), GFP_KERNEL)?;
        // SAFETY: The namespace is valid. The notifier and the subscriber stay in place until `drop`
        // has unregistered the notifier.
        to_result(unsafe { c::rdmastress_netdev_notifier_register(net.as_ptr(), raw.get()) })?;
        // INVARIANT: Just registered.
        Ok(Self {
            raw,
            net,
            _subscriber: subscriber,
        })
    }
}

impl<S> Drop for NetdevSubscription<'_, S> {
    fn drop(&mut self) {
        // SAFETY: Registered, by the invariant. This waits for a delivery that is under way.
        unsafe { c::rdmastress_netdev_notifier_unregister(self.net.as_ptr(), self.raw.get()) }
    }
}
