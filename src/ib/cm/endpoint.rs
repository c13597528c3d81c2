// SPDX-License-Identifier: GPL-2.0

//! IP addresses, as rdma_cm takes them.

use super::id::CmId;
use crate::{
    ib::{Port, Transport},
    sys::{
        c,
        compat::{ECONNREFUSED, EHOSTUNREACH, EINPROGRESS, ENETUNREACH},
        LocalAddress, Net,
    },
};
use core::net::{IpAddr, SocketAddr};
use kernel::{error::to_result, prelude::*};

/// A local IP address that rdma_cm resolves to one RDMA port.
#[derive(Clone, Copy)]
pub(crate) struct Endpoint<'a> {
    port: Port<'a>,
    pub(super) net: &'a Net,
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
        // IPv4 comes first, and link-local IPv6 last.
        let rank_of = |address: &LocalAddress| match address.ip {
            IpAddr::V4(_) => 0,
            IpAddr::V6(ip) => 1 + u8::from(ip.is_unicast_link_local()),
        };
        let with_rank = |rank| {
            addresses
                .iter()
                .filter(move |address| rank_of(address) == rank)
        };
        let ranked = (0..3).flat_map(with_rank);
        let mut endpoints = ranked.map(|&address| Self { port, net, address });
        Ok(endpoints.find(Self::can_bind))
    }

    /// Like [`Self::find`], for the address that shares the longest prefix with `peer`.
    pub(crate) fn toward(
        port: Port<'a>,
        net: &'a Net,
        wanted: Option<IpAddr>,
        peer: IpAddr,
    ) -> Result<Option<Self>> {
        let shared_bits = |endpoint: &Self| match (endpoint.ip(), peer) {
            (IpAddr::V4(ip), IpAddr::V4(peer)) => {
                Some((ip.to_bits() ^ peer.to_bits()).leading_zeros())
            }
            (IpAddr::V6(ip), IpAddr::V6(peer)) => {
                Some((ip.to_bits() ^ peer.to_bits()).leading_zeros())
            }
            _ => None,
        };
        let addresses = net.addresses()?;
        let endpoints = addresses.iter().map(|&address| Self { port, net, address });
        Ok(endpoints
            .filter(|endpoint| wanted.is_none_or(|ip| ip == endpoint.ip()))
            .filter(|endpoint| shared_bits(endpoint).is_some() && endpoint.can_bind())
            .max_by_key(shared_bits))
    }

    /// Takes any local address, although rdma_cm may not resolve it to `port`.
    pub(crate) fn at(port: Port<'a>, net: &'a Net, address: LocalAddress) -> Self {
        Self { port, net, address }
    }

    /// Binds `id` to the address, and tells whether rdma_cm chose this port.
    ///
    /// # Safety
    ///
    /// `id` must be a valid identifier.
    pub(super) unsafe fn bind(&self, id: *mut c::rdma_cm_id, tcp_port: u16) -> Result<bool> {
        let mut address = self.socket_address(self.ip(), tcp_port);
        // SAFETY: The caller guarantees the identifier, and rdma_cm copies the address. The device
        // and the port are constant once it is bound.
        unsafe {
            to_result(c::rdma_bind_addr(id, address.as_ptr()))?;
            Ok((*id).device == self.port.device().as_ptr() && (*id).port_num == self.port.number())
        }
    }

    /// Binds a new identifier. The inner result is that of [`Self::bind`].
    pub(crate) fn try_bind(&self) -> Result<Result<bool>> {
        let id = CmId::new(self)?;
        // SAFETY: The identifier is valid by its invariant.
        Ok(unsafe { self.bind(id.raw.as_ptr(), 0) })
    }

    /// Tells whether rdma_cm binds this address to this port.
    fn can_bind(&self) -> bool {
        CmId::bound(self, 0).is_ok()
    }

    /// Returns the port.
    pub(crate) fn port(&self) -> Port<'a> {
        self.port
    }

    /// Returns the IP address.
    pub(crate) fn ip(&self) -> IpAddr {
        self.address.ip
    }

    /// Returns the IP address and its interface.
    pub(crate) fn address(&self) -> LocalAddress {
        self.address
    }

    /// Tells whether `peer` is on another interface of this host, and a sysctl keeps the two apart.
    ///
    /// RoCE crosses the wire even within one host. IPv4 then drops the ARP packets, since they come
    /// in with a local source address.
    pub(crate) fn needs_accept_local(&self, peer: IpAddr) -> Result<bool> {
        if self.port.transport() != Transport::Roce || !peer.is_ipv4() {
            return Ok(false);
        }
        let addresses = self.net.addresses()?;
        let Some(peer) = addresses.iter().find(|address| address.ip == peer) else {
            return Ok(false);
        };
        let own = self.address.interface;
        let both_accept = self.net.accepts_local(own) && self.net.accepts_local(peer.interface);
        Ok(peer.interface != own && !both_accept)
    }

    /// Tells whether the host of `to` accepts or refuses a TCP connection within `millis`.
    pub(crate) fn is_answered_over_tcp(&self, to: SocketAddr, millis: u32) -> Result<bool> {
        let mut from = self.socket_address(self.ip(), 0);
        let mut to = self.socket_address(to.ip(), to.port());
        // SAFETY: The namespace is valid by its invariant, and each address has room for either
        // family.
        let result = unsafe {
            c::rdmastress_tcp_handshake(self.net.as_ptr(), from.as_ptr(), to.as_ptr(), millis)
        };
        match to_result(result) {
            Ok(()) | Err(ECONNREFUSED) => Ok(true),
            Err(EINPROGRESS | ETIMEDOUT | EHOSTUNREACH | ENETUNREACH) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Returns a `sockaddr` for `ip`. A link-local address gets the scope of this endpoint.
    pub(super) fn socket_address(&self, ip: IpAddr, tcp_port: u16) -> SocketAddress {
        let mut address = SocketAddress {
            v6: c::sockaddr_in6::default(),
        };
        match ip {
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

/// A `sockaddr` of either family.
///
/// # Invariants
///
/// The member that the family names is initialised.
#[repr(C)]
pub(super) union SocketAddress {
    v4: c::sockaddr_in,
    v6: c::sockaddr_in6,
}

impl SocketAddress {
    /// Returns the IP address, if it is of either family.
    pub(super) fn ip(&self) -> Option<IpAddr> {
        // SAFETY: Both members start with the family. By the invariant, the member that it names
        // is initialised.
        unsafe {
            match u32::from(self.v4.sin_family) {
                c::AF_INET => Some(self.v4.sin_addr.s_addr.to_ne_bytes().into()),
                c::AF_INET6 => Some(self.v6.sin6_addr.in6_u.u6_addr8.into()),
                _ => None,
            }
        }
    }

    pub(super) fn as_ptr(&mut self) -> *mut c::sockaddr {
        core::ptr::from_mut(self).cast()
    }
}
