// SPDX-License-Identifier: GPL-2.0

//! IP addresses, as rdma_cm takes them.

use super::id::CmId;
use crate::{
    ib::{Port, Transport},
    sys::{c, LocalAddress, Net},
};
use core::net::IpAddr;
use kernel::prelude::*;

/// An address that rdma_cm takes to mean one port.
#[derive(Clone, Copy)]
pub(crate) struct Endpoint<'a> {
    port: Port<'a>,
    pub(in crate::ib) net: &'a Net,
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

    /// Like [`Self::find`], for the address of the same family that is most like `peer`.
    pub(crate) fn toward(
        port: Port<'a>,
        net: &'a Net,
        wanted: Option<IpAddr>,
        peer: IpAddr,
    ) -> Result<Option<Self>> {
        let likeness = |ip: IpAddr| match (ip, peer) {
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
            .filter(|it| wanted.is_none_or(|ip| ip == it.ip()) && likeness(it.ip()).is_some())
            .filter(|it| CmId::bound(it, 0).is_ok())
            .max_by_key(|it| likeness(it.ip())))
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
        let (addresses, here) = (self.net.addresses()?, self.address.interface);
        let there = addresses.iter().find(|address| address.ip == peer);
        Ok(there.is_some_and(|there| {
            there.interface != here
                && !(self.net.accepts_local(here) && self.net.accepts_local(there.interface))
        }))
    }

    /// Returns `ip`, which is this address or one that is reached from it, as C takes it.
    pub(in crate::ib) fn socket_address(&self, ip: IpAddr, tcp_port: u16) -> SocketAddress {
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

#[repr(C)]
pub(in crate::ib) union SocketAddress {
    v4: c::sockaddr_in,
    v6: c::sockaddr_in6,
}

impl SocketAddress {
    /// Returns the IP address, if it is of either family.
    pub(in crate::ib) fn ip(&self) -> Option<IpAddr> {
        // SAFETY: Both members are plain bytes and start with the family, which says how many of
        // them are initialised.
        unsafe {
            match u32::from(self.v4.sin_family) {
                c::AF_INET => Some(self.v4.sin_addr.s_addr.to_ne_bytes().into()),
                c::AF_INET6 => Some(self.v6.sin6_addr.in6_u.u6_addr8.into()),
                _ => None,
            }
        }
    }

    pub(in crate::ib) fn as_ptr(&mut self) -> *mut c::sockaddr {
        core::ptr::from_mut(self).cast()
    }
}
