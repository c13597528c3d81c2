// SPDX-License-Identifier: GPL-2.0

//! rdma_cm identifiers and their events.

use super::{Handle, Port, QpSpec, OWNER};
use crate::sys::{c, LocalAddress, Net};
use core::{
    net::IpAddr,
    ptr::null_mut,
    sync::atomic::{AtomicPtr, AtomicU32, Ordering::SeqCst},
};
use kernel::{
    error::to_result,
    new_condvar, new_mutex,
    prelude::*,
    sync::{Arc, CondVar, Mutex},
    time::msecs_to_jiffies,
};

/// An address that rdma_cm takes to mean one port.
#[derive(Clone, Copy)]
pub(crate) struct Endpoint<'a> {
    port: Port<'a>,
    net: &'a Net,
    address: LocalAddress,
}

impl<'a> Endpoint<'a> {
    /// Finds an address of `port` in `net`, which must be `wanted` if that is given.
    ///
    /// Only rdma_cm knows which port an address leads to on each transport, so this asks it.
    pub(crate) fn find(
        port: Port<'a>,
        net: &'a Net,
        wanted: Option<IpAddr>,
    ) -> Result<Option<Self>> {
        let mut addresses = net.addresses()?;
        addresses.retain(|address| wanted.is_none_or(|ip| ip == address.ip));
        let rank = |address: &LocalAddress| match address.ip {
            IpAddr::V4(_) => 0,
            IpAddr::V6(ip) => 1 + u8::from(ip.is_unicast_link_local()),
        };
        let ranked =
            (0..3).flat_map(|it| addresses.iter().filter(move |address| rank(address) == it));
        let mut endpoints = ranked.map(|&address| Self { port, net, address });
        Ok(endpoints.find(|endpoint| CmId::bound(endpoint, 0).is_ok()))
    }

    /// Returns the IP address.
    pub(crate) fn ip(&self) -> IpAddr {
        self.address.ip
    }

    pub(super) fn socket_address(&self, tcp_port: u16) -> SocketAddress {
        let mut address = SocketAddress {
            v6: c::sockaddr_in6::default(),
        };
        match self.address.ip {
            IpAddr::V4(ip) => {
                address.v4 = c::sockaddr_in {
                    sin_family: c::AF_INET as u16,
                    sin_port: tcp_port.to_be(),
                    sin_addr: c::in_addr {
                        s_addr: ip.to_bits().to_be(),
                    },
                    ..Default::default()
                }
            }
            IpAddr::V6(ip) => {
                let mut v6 = c::sockaddr_in6 {
                    sin6_family: c::AF_INET6 as u16,
                    sin6_port: tcp_port.to_be(),
                    sin6_scope_id: self.address.interface,
                    ..Default::default()
                };
                v6.sin6_addr.in6_u.u6_addr8 = ip.octets();
                address.v6 = v6;
            }
        }
        address
    }
}

#[repr(C)]
pub(super) union SocketAddress {
    v4: c::sockaddr_in,
    v6: c::sockaddr_in6,
}

impl SocketAddress {
    pub(super) fn as_ptr(&mut self) -> *mut c::sockaddr {
        core::ptr::from_mut(self).cast()
    }
}

/// The events that one identifier has received.
#[pin_data]
pub(super) struct Inbox {
    /// A bit for each type of event.
    seen: AtomicU32,
    /// The identifier that a connection request brought, until a [`CmId`] takes it.
    request: AtomicPtr<c::rdma_cm_id>,
    /// For a listener, the inbox of each request that it expects, by the request's token.
    #[pin]
    pub(super) expected: Mutex<KVec<(u64, Arc<Inbox>)>>,
    #[pin]
    changed: CondVar,
}

impl Inbox {
    pub(super) fn new() -> Result<Arc<Self>> {
        let inbox = pin_init!(Self {
            seen: AtomicU32::new(0),
            request: AtomicPtr::new(null_mut()),
            expected <- new_mutex!(KVec::new()),
            changed <- new_condvar!(),
        });
        Arc::pin_init(inbox, GFP_KERNEL)
    }

    fn post(&self, event: c::rdma_cm_event_type) {
        let _guard = self.expected.lock();
        self.seen
            .fetch_or(1u32.checked_shl(event).unwrap_or(0), SeqCst);
        self.changed.notify_all();
    }

    /// Waits up to `millis` for `event`, and tells whether it has come.
    ///
    /// Fails if an event has come that rules it out.
    pub(super) fn wait(&self, event: c::rdma_cm_event_type, millis: u32) -> Result<bool> {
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
        let mut guard = self.expected.lock();
        if !state()? {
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
        // SAFETY: The listener is of a connected port space, so `conn` is the active member.
        let param = unsafe { &event.param.conn };
        if param.private_data.is_null() || usize::from(param.private_data_len) < size_of::<u64>() {
            return None;
        }
        // SAFETY: The private data is valid during the call, and long enough.
        let token = unsafe { param.private_data.cast::<u64>().read_unaligned() };
        let mut expected = self.expected.lock();
        let index = expected.iter().position(|(it, _)| *it == token)?;
        let (_, inbox) = expected.remove(index).ok()?;
        // SAFETY: No other event of `id` is handled meanwhile. Whoever expected the request keeps
        // the inbox until it has taken the identifier, which it looks for under the same lock.
        unsafe { (*id).context = Arc::as_ptr(&inbox).cast_mut().cast() };
        inbox.request.store(id, SeqCst);
        drop(expected);
        inbox.post(event.event);
        Some(())
    }
}

/// # Safety
///
/// Only for rdma_cm to call, on an identifier whose context is a live [`Inbox`].
unsafe extern "C" fn handler(id: *mut c::rdma_cm_id, event: *mut c::rdma_cm_event) -> c_int {
    // SAFETY: Guaranteed by the caller. A new request has the context of its listener.
    let (inbox, event) = unsafe { (&*(*id).context.cast::<Inbox>(), &*event) };
    if event.event != c::RDMA_CM_EVENT_CONNECT_REQUEST {
        inbox.post(event.event);
        return 0;
    }
    // SAFETY: This is such a call. Failing makes rdma_cm reject and destroy the new identifier.
    unsafe { inbox.admit(id, event) }.map_or(ECONNREFUSED.to_errno(), |()| 0)
}

/// An rdma_cm identifier, and its QP if it has one.
///
/// # Invariants
///
/// `raw` is an identifier that this value owns, with `inbox` as its context. If it has a QP, that
/// one's PD and CQ live for `'a`.
pub(crate) struct CmId<'a> {
    pub(super) raw: Handle<c::rdma_cm_id>,
    pub(super) inbox: Arc<Inbox>,
    port: Port<'a>,
}

impl<'a> CmId<'a> {
    /// Creates an identifier that is not bound.
    pub(super) fn new(endpoint: &Endpoint<'a>) -> Result<Self> {
        let inbox = Inbox::new()?;
        // SAFETY: The namespace is valid, the name is static, and the inbox outlives the identifier.
        let raw = Handle::new(unsafe {
            c::__rdma_create_kernel_id(
                endpoint.net.as_ptr(),
                Some(handler),
                Arc::as_ptr(&inbox).cast_mut().cast(),
                c::RDMA_PS_TCP,
                c::IB_QPT_RC,
                OWNER.as_char_ptr(),
            )
        })?;
        let port = endpoint.port;
        // INVARIANT: Just created.
        Ok(Self { raw, inbox, port })
    }

    /// Creates an identifier and binds it to `tcp_port`, or to any if that is 0.
    pub(crate) fn bound(endpoint: &Endpoint<'a>, tcp_port: u16) -> Result<Self> {
        let id = Self::new(endpoint)?;
        let mut address = endpoint.socket_address(tcp_port);
        // SAFETY: The identifier is valid by the invariant, and so is the address.
        to_result(unsafe { c::rdma_bind_addr(id.raw.0, address.as_ptr()) })?;
        id.check_port()?;
        Ok(id)
    }

    /// Takes the identifier that a connection request left in `inbox`.
    pub(super) fn requested(endpoint: &Endpoint<'a>, inbox: Arc<Inbox>) -> Option<Self> {
        let raw = Handle::new(inbox.request.swap(null_mut(), SeqCst)).ok()?;
        let port = endpoint.port;
        // INVARIANT: `admit` kept the identifier and set its context, and only we have taken it.
        Some(Self { raw, inbox, port })
    }

    /// Fails unless rdma_cm chose our port. Another device can share its address.
    fn check_port(&self) -> Result {
        // SAFETY: The identifier is valid by the invariant, and binding has finished.
        let bound = unsafe { ((*self.raw.0).device, (*self.raw.0).port_num) };
        match bound == (self.port.device().as_ptr(), self.port.number()) {
            true => Ok(()),
            false => Err(EADDRNOTAVAIL),
        }
    }

    /// Returns the TCP port that the identifier is bound to.
    pub(super) fn tcp_port(&self) -> u16 {
        // SAFETY: The identifier is valid by the invariant, and its address is constant once it is
        // bound. The port is at the same offset for IPv4 and IPv6.
        u16::from_be(unsafe {
            let address = &raw const (*self.raw.0).route.addr.src_addr;
            (*address.cast::<c::sockaddr_in>()).sin_port
        })
    }

    /// Creates the QP, which rdma_cm then takes through its states.
    pub(super) fn create_qp(&mut self, spec: &QpSpec<'a>) -> Result {
        self.check_port()?;
        // SAFETY: The identifier is valid by the invariant.
        // INVARIANT: The PD and the CQ live for `'a`.
        to_result(unsafe { c::rdma_create_qp(self.raw.0, spec.pd.raw.0, &mut spec.init_attr()) })
    }
}

impl Drop for CmId<'_> {
    fn drop(&mut self) {
        // SAFETY: By the invariant we own the identifier and its QP. Destroying it waits for its
        // handler, so the inbox may go afterwards.
        unsafe {
            if !(*self.raw.0).qp.is_null() {
                c::rdma_destroy_qp(self.raw.0);
            }
            c::rdma_destroy_id(self.raw.0);
        }
    }
}
