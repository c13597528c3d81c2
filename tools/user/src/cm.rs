// SPDX-License-Identifier: GPL-2.0

//! `user-cm`: connections through librdmacm that are made, refused and left at each step.

use crate::{
    cmd::check::contract::PairSetup,
    connection::{open_channel, Connection, Endpoint, EVENT_TIME},
    pair::{Buffer, Pair},
    port::Port,
    trials::{grant, need, require, Outcome, Trials},
};
use rdmastress_verbs::{c, Errno, Qp};
use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::Duration,
};

/// The events by which a client learns that nobody has accepted.
const FAILURES: [c::rdma_cm_event_type; 3] = [
    c::RDMA_CM_EVENT_REJECTED,
    c::RDMA_CM_EVENT_UNREACHABLE,
    c::RDMA_CM_EVENT_CONNECT_ERROR,
];

pub fn run(trials: &mut Trials<'_>, port: &Port) -> Outcome {
    // Each trial would be unsupported, and this gives the reason.
    port.socket_address(0)?;
    open_channel()?;

    trials.run("a connection with options, which the client ends", || {
        let client = Endpoint::new(c::RDMA_PS_TCP)?;
        let listener = Endpoint::new(c::RDMA_PS_TCP)?;
        let yes = 1i32.to_ne_bytes();
        for id in [&client.id, &listener.id] {
            grant(
                "rdma_set_option",
                id.set_option(c::RDMA_OPTION_ID_TOS, &[0x20]),
            )?;
            grant(
                "rdma_set_option",
                id.set_option(c::RDMA_OPTION_ID_REUSEADDR, &yes),
            )?;
            grant(
                "rdma_set_option",
                id.set_option(c::RDMA_OPTION_ID_AFONLY, &yes),
            )?;
            grant(
                "rdma_set_option",
                id.set_option(c::RDMA_OPTION_ID_ACK_TIMEOUT, &[16]),
            )?;
        }
        listener.bind(port)?;
        grant("rdma_listen", listener.id.listen(1))?;
        let pair = unconnected(port)?;
        let Connection { client, server } =
            Connection::between(port, client, &listener, [&pair.a.qp, &pair.b.qp])?;
        message(&pair)?;
        disconnect(&client, &server)
    });
    trials.run("a connection that the server ends", || {
        let pair = unconnected(port)?;
        let Connection { client, server } = Connection::new(port, [&pair.a.qp, &pair.b.qp])?;
        disconnect(&server, &client)
    });
    trials.run("a connection whose client is destroyed", || {
        let pair = unconnected(port)?;
        let Connection { client, server } = Connection::new(port, [&pair.a.qp, &pair.b.qp])?;
        drop((client, pair.a));
        server.expect(&[c::RDMA_CM_EVENT_DISCONNECTED]).map(drop)
    });
    trials.run("a connection that its first message establishes", || {
        first_message(port)
    });

    for (port_space, name) in [
        (c::RDMA_PS_TCP, "a connection"),
        (c::RDMA_PS_UDP, "a datagram service"),
    ] {
        trials.run(
            format_args!("a request for {name}, which is rejected"),
            || {
                let request = Request::send(port, port_space)?;
                grant(
                    "rdma_reject",
                    request.listener.take_request()?.id.reject(b"rejected"),
                )?;
                let event = request.client.expect(&FAILURES)?;
                let has_reason = event.private_data.starts_with(b"rejected")
                    || event.event_type != c::RDMA_CM_EVENT_REJECTED;
                require(
                    has_reason,
                    "wrong-field",
                    "the private data of the reject did not arrive",
                )
            },
        );
        trials.run(
            format_args!("a request for {name}, whose listener is destroyed with it unread"),
            || {
                let Request {
                    listener, client, ..
                } = Request::send(port, port_space)?;
                need(listener.channel.has_event(EVENT_TIME)?)?;
                drop(listener);
                client.expect(&FAILURES).map(drop)
            },
        );
    }
    trials.run(
        "a request for a datagram service, which is accepted",
        || {
            let request = Request::send(port, c::RDMA_PS_UDP)?;
            let qp = Qp::new(port.qp_spec(c::IBV_QPT_UD))?;
            let server = request.listener.take_request()?;
            server.accept(port, &qp)?;
            request.client.await_response(&request.qp).map(drop)
        },
    );
    trials.run(
        "an ID that moves to another channel with an event unread",
        || migration(port),
    );
    trials.run("a multicast group that is joined and left", || {
        multicast(port)
    });
    Ok(())
}

fn unconnected(port: &Port) -> Outcome<Pair<'_>> {
    Pair::new(
        port,
        PairSetup {
            unconnected: true,
            ..PairSetup::default()
        },
        0,
    )
}

fn message(pair: &Pair<'_>) -> Outcome {
    let buffer = Buffer::new(pair.port, 8, c::IBV_ACCESS_LOCAL_WRITE)?;
    pair.send(&buffer, 0)?;
    pair.b.succeeds(Ok::<_, Errno>(())).map(drop)
}

fn disconnect(first: &Endpoint, second: &Endpoint) -> Outcome {
    grant("rdma_disconnect", first.id.disconnect())?;
    second.expect(&[c::RDMA_CM_EVENT_DISCONNECTED])?;
    // On iWARP the connection may have gone by now.
    let _ = second.id.disconnect();
    first.expect(&[c::RDMA_CM_EVENT_DISCONNECTED]).map(drop)
}

/// A request that has been sent to a listener.
pub struct Request {
    pub client: Endpoint,
    pub listener: Endpoint,
    qp: Qp,
}

impl Request {
    pub fn send(port: &Port, port_space: c::rdma_port_space) -> Outcome<Self> {
        let qp_type = if port_space == c::RDMA_PS_UDP {
            c::IBV_QPT_UD
        } else {
            c::IBV_QPT_RC
        };
        need(qp_type == c::IBV_QPT_RC || !port.target.is_iwarp)?;
        let request = Self {
            qp: Qp::new(port.qp_spec(qp_type))?,
            listener: Endpoint::listening(port, port_space)?,
            client: Endpoint::new(port_space)?,
        };
        request.client.resolve(port, &request.listener)?;
        request.client.connect(port, &request.qp)?;
        Ok(request)
    }
}

/// The client sends before it answers the accept, and the server tells rdma_cm of that.
fn first_message(port: &Port) -> Outcome {
    need(!port.target.is_iwarp)?;
    let pair = unconnected(port)?;
    let listener = Endpoint::listening(port, c::RDMA_PS_TCP)?;
    let client = Endpoint::new(c::RDMA_PS_TCP)?;
    client.resolve(port, &listener)?;
    client.connect(port, &pair.a.qp)?;
    let server = listener.take_request()?;
    server.accept(port, &pair.b.qp)?;
    client.await_response(&pair.a.qp)?;
    message(&pair)?;
    grant("rdma_notify", server.id.notify())?;
    server.expect(&[c::RDMA_CM_EVENT_ESTABLISHED])?;
    grant("rdma_establish", client.id.establish())?;
    disconnect(&client, &server)
}

fn migration(port: &Port) -> Outcome {
    let Endpoint { id, channel: first } = Endpoint::new(c::RDMA_PS_TCP)?;
    id.resolve_addr(port.socket_address(0)?, port.socket_address(1)?)?;
    need(first.has_event(EVENT_TIME)?)?;
    let channel = open_channel()?;
    grant("rdma_migrate_id", id.migrate(&channel))?;
    let has_moved = !first.has_event(Duration::ZERO)? && channel.has_event(Duration::ZERO)?;
    require(
        has_moved,
        "missing-event",
        "the event has not moved with its ID",
    )?;
    Endpoint { id, channel }
        .expect(&[c::RDMA_CM_EVENT_ADDR_RESOLVED])
        .map(drop)
}

/// Returns an ID that has asked to join a group, and the address of the group.
pub fn join(port: &Port) -> Outcome<(Endpoint, std::net::SocketAddr)> {
    // Switches and the subnet manager learn of a join.
    need(port.target.may_misuse && !port.target.is_iwarp)?;
    let endpoint = Endpoint::new(c::RDMA_PS_UDP)?;
    endpoint.bind(port)?;
    // These groups are set aside for documentation.
    let group: IpAddr = match port.socket_address(0)?.ip() {
        IpAddr::V4(_) => Ipv4Addr::new(233, 252, 0, 126).into(),
        IpAddr::V6(_) => Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0xdb8, 0, 0x7e).into(),
    };
    endpoint.id.join((group, 0).into())?;
    Ok((endpoint, (group, 0).into()))
}

fn multicast(port: &Port) -> Outcome {
    let (endpoint, group) = join(port)?;
    endpoint.expect(&[c::RDMA_CM_EVENT_MULTICAST_JOIN])?;
    grant("rdma_leave_multicast", endpoint.id.leave(group))?;
    // This one is left by destroying the ID, with its event unread.
    Ok(endpoint.id.join(group)?)
}
