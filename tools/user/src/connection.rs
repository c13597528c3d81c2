// SPDX-License-Identifier: GPL-2.0

//! Connects two QPs of one port through rdma_cm, a step at a time.

use crate::{
    port::Port,
    report::Kind,
    trials::{grant, require, Failure, Outcome},
};
use rdmastress_verbs::{c, CmEvent, CmId, ConnParam, Errno, EventChannel, Qp};
use std::{process, time::Duration};

/// How long an event may take. The CM repeats a lost message after about four seconds.
pub const EVENT_TIME: Duration = Duration::from_secs(15);

pub fn open_channel() -> Outcome<EventChannel> {
    let channel = EventChannel::new()
        .map_err(|error| Failure::Unsupported(format!("librdmacm cannot be loaded: {error}")))?;
    channel.map_err(|errno| match errno {
        Errno::ENODEV | Errno::ENOENT => {
            Failure::Unsupported("the module rdma_ucm is not loaded".into())
        }
        errno => errno.into(),
    })
}

fn event_name(event_type: c::rdma_cm_event_type) -> &'static str {
    const NAMES: [&str; 16] = [
        "ADDR_RESOLVED",
        "ADDR_ERROR",
        "ROUTE_RESOLVED",
        "ROUTE_ERROR",
        "CONNECT_REQUEST",
        "CONNECT_RESPONSE",
        "CONNECT_ERROR",
        "UNREACHABLE",
        "REJECTED",
        "ESTABLISHED",
        "DISCONNECTED",
        "DEVICE_REMOVAL",
        "MULTICAST_JOIN",
        "MULTICAST_ERROR",
        "ADDR_CHANGE",
        "TIMEWAIT_EXIT",
    ];
    NAMES
        .get(event_type as usize)
        .unwrap_or(&"an unknown event")
}

/// Returns what tells this process's connections from any other's.
fn token() -> Vec<u8> {
    [&b"rdmastress"[..], &process::id().to_be_bytes()].concat()
}

/// An ID, with a channel of its own.
pub struct Endpoint {
    pub id: CmId,
    pub channel: EventChannel,
}

impl Endpoint {
    pub fn new(port_space: c::rdma_port_space) -> Outcome<Self> {
        let channel = open_channel()?;
        let id = grant("rdma_create_id", CmId::new(&channel, port_space))?;
        Ok(Self { id, channel })
    }

    /// Binds the ID to the port's address. Another device may have that address too.
    pub fn bind(&self, port: &Port) -> Outcome {
        self.id.bind(port.socket_address(0)?)?;
        self.require_device(port)
    }

    fn require_device(&self, port: &Port) -> Outcome {
        match self.id.device_name() {
            Some(name) if name == port.target.device => Ok(()),
            _ => Err(Failure::Inconclusive(
                "rdma_cm chose another device for the address".into(),
            )),
        }
    }

    pub fn listening(port: &Port, port_space: c::rdma_port_space) -> Outcome<Self> {
        let listener = Self::new(port_space)?;
        listener.bind(port)?;
        grant("rdma_listen", listener.id.listen(8))?;
        Ok(listener)
    }

    /// Resolves the address and the route to `listener`.
    pub fn resolve(&self, port: &Port, listener: &Self) -> Outcome {
        let destination = port.socket_address(listener.id.port())?;
        self.id.resolve_addr(port.socket_address(0)?, destination)?;
        self.expect(&[c::RDMA_CM_EVENT_ADDR_RESOLVED])?;
        self.require_device(port)?;
        self.id.resolve_route()?;
        self.expect(&[c::RDMA_CM_EVENT_ROUTE_RESOLVED]).map(drop)
    }

    /// Waits for the next event, which must be one of `wanted`.
    pub fn expect(&self, wanted: &[c::rdma_cm_event_type]) -> Outcome<CmEvent> {
        let name = wanted.first().map_or("", |&first| event_name(first));
        // A route, a filter or the subnet manager can be the cause of most that goes wrong here.
        let Some(event) = self.channel.next_event(EVENT_TIME)? else {
            return Err(Failure::Inconclusive(format!("{name} did not come")));
        };
        let came = event_name(event.event_type);
        let what = format!(
            "{came} came with status {}, in place of {name}",
            event.status
        );
        match event.event_type {
            event_type if wanted.contains(&event_type) => Ok(event),
            c::RDMA_CM_EVENT_ADDR_ERROR
            | c::RDMA_CM_EVENT_ROUTE_ERROR
            | c::RDMA_CM_EVENT_CONNECT_ERROR
            | c::RDMA_CM_EVENT_UNREACHABLE
            | c::RDMA_CM_EVENT_REJECTED
            | c::RDMA_CM_EVENT_DEVICE_REMOVAL
            | c::RDMA_CM_EVENT_MULTICAST_ERROR
            | c::RDMA_CM_EVENT_ADDR_CHANGE => Err(Failure::Inconclusive(what)),
            _ => {
                Err(Failure::breach(Kind::Conformance, "spurious-event", what).with("event", came))
            }
        }
    }

    /// Takes `qp` through `states`, with the attributes that rdma_cm gives.
    fn advance(&self, qp: &Qp, states: &[c::ibv_qp_state]) -> Outcome {
        for &state in states {
            let (attr, mask) = grant("rdma_init_qp_attr", self.id.qp_attr(state))?;
            grant("ibv_modify_qp", qp.modify(attr, mask))?;
        }
        Ok(())
    }

    /// Sends the request for a connection from `qp`.
    pub fn connect(&self, port: &Port, qp: &Qp) -> Outcome {
        self.advance(qp, &[c::IBV_QPS_INIT])?;
        grant("rdma_connect", self.id.connect(param(port, qp, &token())))
    }

    /// For a listener, waits for a request and returns its ID.
    pub fn take_request(&self) -> Outcome<Self> {
        let event = self.expect(&[c::RDMA_CM_EVENT_CONNECT_REQUEST])?;
        let id = event
            .request
            .filter(|_| event.private_data.starts_with(&token()));
        let id = id.ok_or_else(|| {
            Failure::Inconclusive("a request came without this process's private data".into())
        })?;
        require(
            event.id == self.id.address(),
            "wrong-field",
            "the request names another listener",
        )?;
        Ok(Self {
            id,
            channel: self.channel.clone(),
        })
    }

    pub fn accept(&self, port: &Port, qp: &Qp) -> Outcome {
        // A datagram service only gives the number of its QP.
        if qp.qp_type() != c::IBV_QPT_UD {
            self.advance(qp, &[c::IBV_QPS_INIT, c::IBV_QPS_RTR, c::IBV_QPS_RTS])?;
        }
        grant("rdma_accept", self.id.accept(param(port, qp, b"accepted")))
    }

    /// Waits for the accept, takes `qp` to RTS, and tells whether the other end needs an answer.
    pub fn await_response(&self, qp: &Qp) -> Outcome<bool> {
        let event = self.expect(&[
            c::RDMA_CM_EVENT_CONNECT_RESPONSE,
            c::RDMA_CM_EVENT_ESTABLISHED,
        ])?;
        let is_intact = event.private_data.starts_with(b"accepted");
        require(
            is_intact,
            "wrong-field",
            "the private data of the accept did not arrive",
        )?;
        // iWARP and datagrams have no third message, and iWARP moves the QP itself.
        let needs_answer = event.event_type == c::RDMA_CM_EVENT_CONNECT_RESPONSE;
        if needs_answer {
            self.advance(qp, &[c::IBV_QPS_INIT, c::IBV_QPS_RTR, c::IBV_QPS_RTS])?;
        }
        Ok(needs_answer)
    }
}

fn param<'a>(port: &Port, qp: &Qp, private_data: &'a [u8]) -> ConnParam<'a> {
    ConnParam {
        qpn: qp.number(),
        reads: port.reads(),
        private_data,
    }
}

/// Both ends of a connection.
pub struct Connection {
    pub client: Endpoint,
    pub server: Endpoint,
}

impl Connection {
    pub fn new(port: &Port, qps: [&Qp; 2]) -> Outcome<Self> {
        let listener = Endpoint::listening(port, c::RDMA_PS_TCP)?;
        Self::between(port, Endpoint::new(c::RDMA_PS_TCP)?, &listener, qps)
    }

    /// Connects the first of `qps`, through `client`, to the second.
    pub fn between(
        port: &Port,
        client: Endpoint,
        listener: &Endpoint,
        [a, b]: [&Qp; 2],
    ) -> Outcome<Self> {
        client.resolve(port, listener)?;
        client.connect(port, a)?;
        let server = listener.take_request()?;
        server.accept(port, b)?;
        if client.await_response(a)? {
            grant("rdma_establish", client.id.establish())?;
        }
        server.expect(&[c::RDMA_CM_EVENT_ESTABLISHED])?;
        Ok(Self { client, server })
    }
}
