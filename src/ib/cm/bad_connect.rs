// SPDX-License-Identifier: GPL-2.0

//! Binds and connections that go wrong on purpose. None goes to any address but the port's own.

use super::{
    endpoint::Endpoint,
    id::{wait, CmId},
    listener::Door,
};
use crate::{
    ib::{types::ConnParams, QpSpec, Transport},
    sys::{c, compat::EOPNOTSUPP},
    util::text::named,
};
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use kernel::{error::to_result, prelude::*};

named! {
    /// A call that rdma_cm should refuse.
    BadBind {
        /// An address that is reserved for benchmarks.
        Foreign = "binding to an IPv4 address of no interface",
        /// One from the block that is to be discarded.
        Foreign6 = "binding to an IPv6 address of no interface",
        /// Neither of those.
        Family = "binding to an address of an unknown family",
        /// By another identifier.
        Taken = "binding to a port that is taken",
        /// The same identifier.
        Twice = "binding twice",
        /// The same identifier.
        ListenTwice = "listening twice",
        /// Out of order, like the rest.
        RouteFirst = "resolving a route before an address",
        /// There is no route.
        ConnectFirst = "connecting before resolving a route",
        /// There is no request.
        AcceptFirst = "accepting with no request",
        /// The two addresses differ in family.
        Mixed = "resolving an address of the other family",
    }
}

impl BadBind {
    /// Makes the call, and returns its result, unless what leads up to it fails.
    pub(crate) fn commit(self, endpoint: &Endpoint<'_>) -> Result<Result> {
        let (bound, fresh) = (CmId::bound(endpoint, 0)?, CmId::new(endpoint)?);
        let (ip, id) = (endpoint.ip(), bound.raw.0);
        let ipv4 = IpAddr::from(Ipv4Addr::new(198, 19, 255, 251));
        let ipv6 = IpAddr::from(Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, 0xfb));
        let mut address = match self {
            Self::Foreign => endpoint.socket_address(ipv4, 0),
            Self::Foreign6 => endpoint.socket_address(ipv6, 0),
            Self::Mixed if ip.is_ipv4() => endpoint.socket_address(Ipv6Addr::LOCALHOST.into(), 0),
            Self::Mixed => endpoint.socket_address(Ipv4Addr::LOCALHOST.into(), 0),
            Self::Taken => endpoint.socket_address(ip, bound.tcp_port()),
            _ => endpoint.socket_address(ip, 0),
        };
        let (address, mut param) = (address.as_ptr(), c::rdma_conn_param::default());
        // SAFETY: The identifiers are valid, rdma_cm checks their states, and it copies the rest.
        Ok(to_result(unsafe {
            match self {
                Self::Foreign | Self::Foreign6 | Self::Taken => {
                    c::rdma_bind_addr(fresh.raw.0, address)
                }
                Self::Family => {
                    *address.cast::<u16>() = 0x7f;
                    c::rdma_bind_addr(fresh.raw.0, address)
                }
                Self::Twice => c::rdma_bind_addr(id, address),
                Self::ListenTwice => {
                    to_result(c::rdma_listen(id, 1))?;
                    c::rdma_listen(id, 1)
                }
                Self::RouteFirst => c::rdma_resolve_route(id, 1000),
                Self::ConnectFirst => c::rdma_connect(id, &mut param),
                Self::AcceptFirst => return Ok(bound.accept_with(param)),
                Self::Mixed => c::rdma_resolve_addr(id, core::ptr::null_mut(), address, 1000),
            }
        }))
    }
}

named! {
    /// What goes wrong with a connection.
    BadConnect {
        /// The port had a listener a moment ago.
        NoListener = "a connection to a port where nobody listens",
        /// With private data.
        Rejected = "a connection that is rejected",
        /// Without an answer.
        Dropped = "a connection whose request is destroyed",
        /// Without an answer.
        Unaccepted = "a connection whose request gets a QP and is destroyed",
        /// More than InfiniBand has room for.
        LongRequest = "a request with 255 bytes of private data",
        /// The same.
        LongAnswer = "an accept with 255 bytes of private data",
        /// More than most devices have.
        GreedyRequest = "a request for 255 outstanding READs",
        /// The same.
        GreedyAnswer = "an accept of 255 outstanding READs",
        /// iWARP cannot call off a request.
        CallerGone = "an accept after the caller is destroyed",
        /// Without a disconnect.
        CallerDies = "a connection whose caller is destroyed",
        /// The same.
        CalleeDies = "a connection whose callee is destroyed",
        /// Nothing: all the others must leave the port usable.
        None = "a plain connection",
    }
}

fn param(is_long: bool, is_greedy: bool) -> c::rdma_conn_param {
    static DATA: [u8; 255] = [0x5a; 255];
    let reads = if is_greedy { u8::MAX } else { 1 };
    c::rdma_conn_param {
        private_data: DATA.as_ptr().cast(),
        private_data_len: if is_long { u8::MAX } else { 8 },
        responder_resources: reads,
        initiator_depth: reads,
        retry_count: 6,
        ..Default::default()
    }
}

impl BadConnect {
    /// Tries the connection, and returns how it ended for whoever was left, unless what leads up to
    /// it fails. `ETIMEDOUT` means that the end was never told.
    pub(crate) fn commit<'a>(
        self,
        endpoint: &Endpoint<'a>,
        conn_params: &ConnParams,
        spec: &QpSpec<'a>,
        check_stop: &dyn Fn() -> Result,
    ) -> Result<Result> {
        if self == Self::CallerGone && endpoint.port().transport() == Transport::Iwarp {
            return Err(EOPNOTSUPP);
        }
        let door = Door::new(*endpoint, conn_params.tcp_port, &[])?;
        let mut caller = CmId::resolve(endpoint, door.address(), conn_params, check_stop)?;
        caller.create_qp(spec)?;
        let door = (self != Self::NoListener).then_some(door);
        door.iter().for_each(Door::open);

        let mut request = param(self == Self::LongRequest, self == Self::GreedyRequest);
        // SAFETY: The identifier has a route and a QP, and the private data is copied at once.
        if let Err(error) = to_result(unsafe { c::rdma_connect(caller.raw.0, &mut request) }) {
            return Ok(Err(error));
        }
        let connected = |id: &CmId<'_>| wait(&id.inbox, c::RDMA_CM_EVENT_ESTABLISHED, check_stop);
        let is_waiting = || {
            caller.inbox.wait(c::RDMA_CM_EVENT_ESTABLISHED, 0) == Ok(false) && check_stop().is_ok()
        };
        let mut polls = (0..1000).take_while(|_| is_waiting());
        let Some(request) = door
            .as_ref()
            .and_then(|door| polls.find_map(|_| door.next(10)))
        else {
            return Ok(connected(&caller));
        };
        let mut callee = match self {
            Self::Rejected => {
                request.reject(b"no");
                return Ok(connected(&caller));
            }
            _ => request.into_id(),
        };
        if self != Self::Dropped {
            callee.create_qp(spec)?;
        }
        let answer = param(self == Self::LongAnswer, self == Self::GreedyAnswer);
        if self == Self::CallerGone {
            drop(caller);
            return Ok(callee.accept_with(answer).and_then(|()| connected(&callee)));
        }
        if matches!(self, Self::Dropped | Self::Unaccepted) || callee.accept_with(answer).is_err() {
            drop(callee);
            return Ok(connected(&caller));
        }
        let result = connected(&caller).and_then(|()| connected(&callee));
        let (first, last) = if self == Self::CalleeDies {
            (callee, caller)
        } else {
            (caller, callee)
        };
        drop(first);
        Ok(result.and_then(|()| {
            match wait(&last.inbox, c::RDMA_CM_EVENT_DISCONNECTED, check_stop) {
                Err(ETIMEDOUT) => Err(ETIMEDOUT),
                _ => Ok(()),
            }
        }))
    }
}
