// SPDX-License-Identifier: GPL-2.0

//! Binds, and calls out of order, that rdma_cm should refuse. None sends a packet.

use super::{CmId, Endpoint};
use crate::{sys::c, util::text::named};
use core::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ptr::null_mut,
};
use kernel::{error::to_result, prelude::*};

/// An address from the block that is reserved for benchmarks (RFC 2544).
const FOREIGN_IPV4: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 19, 255, 251));
/// An address from the discard prefix (RFC 6666).
const FOREIGN_IPV6: IpAddr = IpAddr::V6(Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, 0xfb));
const UNKNOWN_FAMILY: u16 = 0x7f;
const RESOLVE_MS: usize = 1000;

named! {
    /// A call that rdma_cm should refuse.
    BadBind {
        /// Binds to [`FOREIGN_IPV4`].
        ForeignIpv4 = "binding to an IPv4 address of no interface",
        /// Binds to [`FOREIGN_IPV6`].
        ForeignIpv6 = "binding to an IPv6 address of no interface",
        /// Binds to an address that is neither IPv4 nor IPv6.
        UnknownFamily = "binding to an address of an unknown family",
        /// Binds to the TCP port of another identifier.
        PortInUse = "binding to a port that is taken",
        /// Binds an identifier that is bound.
        BindTwice = "binding twice",
        /// Listens on an identifier that listens.
        ListenTwice = "listening twice",
        /// Resolves the route of an identifier that has no destination.
        RouteFirst = "resolving a route before an address",
        /// Connects an identifier that has no route.
        ConnectFirst = "connecting before resolving a route",
        /// Accepts on an identifier that no request created.
        AcceptFirst = "accepting with no request",
        /// Resolves an IPv6 destination from an IPv4 source, or the reverse.
        MixedFamilies = "resolving an address of the other family",
    }
}

impl BadBind {
    /// Makes the call. The inner result is the call's, and the outer one that of its set-up.
    pub(crate) fn attempt(self, endpoint: &Endpoint<'_>) -> Result<Result> {
        let bound = CmId::bound(endpoint, 0)?;
        let unbound = CmId::new(endpoint)?;
        let ip = endpoint.ip();
        let mut address = match self {
            Self::ForeignIpv4 => endpoint.socket_address(FOREIGN_IPV4, 0),
            Self::ForeignIpv6 => endpoint.socket_address(FOREIGN_IPV6, 0),
            Self::MixedFamilies if ip.is_ipv4() => {
                endpoint.socket_address(Ipv6Addr::LOCALHOST.into(), 0)
            }
            Self::MixedFamilies => endpoint.socket_address(Ipv4Addr::LOCALHOST.into(), 0),
            Self::PortInUse => endpoint.socket_address(ip, bound.tcp_port()),
            _ => endpoint.socket_address(ip, 0),
        };
        let address = address.as_ptr();
        let mut param = c::rdma_conn_param::default();
        // SAFETY: The identifiers are valid by their invariant, and rdma_cm checks their states.
        // `address` points to a local that starts with its family, and `param` points to nothing.
        Ok(to_result(unsafe {
            match self {
                Self::ForeignIpv4 | Self::ForeignIpv6 | Self::PortInUse => {
                    c::rdma_bind_addr(unbound.raw.as_ptr(), address)
                }
                Self::UnknownFamily => {
                    *address.cast::<u16>() = UNKNOWN_FAMILY;
                    c::rdma_bind_addr(unbound.raw.as_ptr(), address)
                }
                Self::BindTwice => c::rdma_bind_addr(bound.raw.as_ptr(), address),
                Self::ListenTwice => {
                    to_result(c::rdma_listen(bound.raw.as_ptr(), 1))?;
                    c::rdma_listen(bound.raw.as_ptr(), 1)
                }
                Self::RouteFirst => c::rdma_resolve_route(bound.raw.as_ptr(), RESOLVE_MS),
                Self::ConnectFirst => c::rdma_connect(bound.raw.as_ptr(), &mut param),
                Self::AcceptFirst => return Ok(bound.send_accept(param, &[])),
                Self::MixedFamilies => {
                    c::rdma_resolve_addr(bound.raw.as_ptr(), null_mut(), address, RESOLVE_MS)
                }
            }
        }))
    }
}
