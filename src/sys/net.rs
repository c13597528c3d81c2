// SPDX-License-Identifier: GPL-2.0

//! Network namespaces, and their addresses and routes.

use super::{c, compat::ENOBUFS};
use core::net::IpAddr;
use kernel::{error::to_result, prelude::*};

/// An address of a local interface.
#[derive(Clone, Copy)]
pub(crate) struct LocalAddress {
    /// The address.
    pub(crate) ip: IpAddr,
    /// The index of the interface, which is the scope of a link-local address.
    pub(crate) interface: u32,
}

/// Where the routing tables send a packet.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Route {
    interface: c_int,
    gateway: [u8; 16],
    mtu: u32,
}

fn in6_addr(ip: IpAddr) -> c::in6_addr {
    let mut address = c::in6_addr::default();
    address.in6_u.u6_addr8 = match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    };
    address
}

/// A network namespace.
///
/// # Invariants
///
/// `raw` is valid, and this value owns a reference to it.
pub(crate) struct Net {
    raw: *mut c::net,
}

// SAFETY: The reference may be dropped on any thread.
unsafe impl Send for Net {}
// SAFETY: The methods only read the namespace, under RCU where its contents can change.
unsafe impl Sync for Net {}

impl Net {
    /// Returns the namespace of the calling task.
    pub(crate) fn current() -> Self {
        // SAFETY: No preconditions but task context.
        let raw = unsafe { c::rdmastress_get_current_net() };
        // INVARIANT: The shim takes a reference.
        Self { raw }
    }

    /// Returns the C structure, which is valid for as long as `self`.
    pub(crate) fn as_ptr(&self) -> *mut c::net {
        self.raw
    }

    /// Returns the route from a local address to `to`, unless there is none.
    pub(crate) fn route(&self, from: LocalAddress, to: IpAddr) -> Result<Option<Route>> {
        let scope = from.interface.try_into()?;
        let from = in6_addr(from.ip);
        let to = in6_addr(to);
        // SAFETY: The namespace is valid by the invariant, and so are the addresses.
        let route = unsafe { c::rdmastress_route_lookup(self.raw, scope, &from, &to) };
        match to_result(route.error) {
            Ok(()) => Ok(Some(Route {
                interface: route.ifindex,
                // SAFETY: Every member of the union is 16 initialised bytes.
                gateway: unsafe { route.gateway.in6_u.u6_addr8 },
                mtu: route.mtu,
            })),
            // A lookup that ran out of memory says nothing about the tables.
            Err(ENOMEM | ENOBUFS) => Err(ENOMEM),
            Err(_) => Ok(None),
        }
    }

    /// Returns a number that changes whenever a route may have.
    pub(crate) fn route_generation(&self) -> u32 {
        // SAFETY: The namespace is valid by the invariant.
        unsafe { c::rdmastress_route_generation(self.raw) }
    }

    /// Tells whether an interface takes IPv4 packets that come from another of this namespace.
    pub(crate) fn accepts_local(&self, interface: u32) -> bool {
        // SAFETY: The namespace is valid by the invariant, and any index may be looked up.
        unsafe { c::rdmastress_accepts_local(self.raw, interface as c_int) }
    }

    /// Tells whether the interface of `address` is up, and IPv6 has found it to be unique.
    pub(crate) fn is_usable(&self, address: LocalAddress) -> bool {
        let interface = address.interface as c_int;
        // SAFETY: The namespace is valid by the invariant, and any index may be looked up.
        unsafe { c::rdmastress_is_address_usable(self.raw, interface, &in6_addr(address.ip)) }
    }

    /// Returns the addresses of all interfaces.
    pub(crate) fn addresses(&self) -> Result<KVec<LocalAddress>> {
        type Found = Result<KVec<LocalAddress>>;

        /// # Safety
        ///
        /// `found` must be an exclusive pointer to a `Found`, and `bytes` valid for `length`.
        unsafe extern "C" fn add(
            found: *mut c_void,
            index: c_int,
            bytes: *const u8,
            length: usize,
        ) {
            // SAFETY: Guaranteed by the caller.
            let found = unsafe { &mut *found.cast::<Found>() };
            // SAFETY: Guaranteed by the caller.
            let bytes = unsafe { core::slice::from_raw_parts(bytes, length) };
            let ipv4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            let ipv6 = <[u8; 16]>::try_from(bytes).map(IpAddr::from);
            let (Ok(addresses), Ok(ip)) = (&mut *found, ipv4.or(ipv6)) else {
                return;
            };
            let interface = index.unsigned_abs();
            let address = LocalAddress { ip, interface };
            // The caller holds the RCU read lock.
            if addresses.push(address, GFP_ATOMIC).is_err() {
                *found = Err(ENOMEM);
            }
        }

        let mut found: Found = Ok(KVec::new());
        // SAFETY: The namespace is valid by the invariant, and `found` is not otherwise used
        // until the shim, which passes it to `add` with each address, has returned.
        unsafe { c::rdmastress_for_each_address(self.raw, Some(add), (&raw mut found).cast()) };
        found
    }
}

impl Drop for Net {
    fn drop(&mut self) {
        // SAFETY: By the invariant, this value owns a reference.
        unsafe { c::rdmastress_put_net(self.raw) }
    }
}
