// SPDX-License-Identifier: GPL-2.0

//! The keys of `pingpong`, `bw` and `serve`.

use super::model::{
    params::{self, Bw, Mode, Op, Pingpong, TestParams},
    wire::MAX_PASSES,
};
use crate::{
    cmd::conn_keys::{self, ACK_TIMEOUT, RETRY, TOS},
    ib::types::ConnParams,
    parse::{choice, number, Args, Key, Networks, Takes},
    run::keys::{optional, FORCE},
    util::{
        error::{error, DetailedError},
        name::DeviceName,
    },
};
use core::{fmt, net::IpAddr};
use kernel::prelude::*;

/// Where `serve` listens by default.
const SERVICE: u16 = 18616;

/// Declares a key whose default depends on the device or on other keys.
const fn open(name: &'static str, most: u32, help: &'static str) -> Key {
    Key {
        name,
        takes: Takes::Number(1, most as u64),
        default: None,
        help,
    }
}

const QPS: Key = open(
    "qps",
    params::MAX_QPS,
    "QPs on each side; by default 4000, or fewer if they would not fit",
);
const ROUNDS: Key = number(
    "rounds",
    1,
    params::MAX_REPEATS as u64,
    4,
    "exchanges on each QP in a pass",
);
const PING_SIZE: Key = number(
    "size",
    1,
    params::LARGEST_PING as u64,
    64,
    "bytes in a message",
);
const CQS: Key = Key {
    name: "cqs",
    takes: Takes::NumberOrAll(params::MAX_QPS as u64),
    default: None,
    help: "CQs on each side, or all for one to each QP; by default as few as hold a flush",
};
const MODE: Key = choice::<Mode>("mode", "how completions are noticed");
const SPLIT: Key = number("split", 0, 1, 0, "1 gives receives CQs of their own");
const SRQ: Key = number("srq", 0, 1, 0, "1 posts all receives to one SRQ");
const BURST: Key = open(
    "burst",
    params::MAX_QPS,
    "exchanges begun at once; by default all, or up to 256 on rxe and siw",
);

const OP: Key = choice::<Op>("op", "the operation");
const SIZE: Key = Key {
    name: "size",
    takes: Takes::NumberOrAll(params::LARGEST as u64),
    default: Some(65536),
    help: "bytes in a message, or all for the powers of two from 2 to 8M",
};
const ITERS: Key = open(
    "iters",
    params::MAX_REPEATS,
    "messages of each size in a pass; by default 1000, up to 16M bytes on rxe and siw",
);
const TX_DEPTH: Key = number(
    "tx_depth",
    1,
    params::DEEPEST as u64,
    128,
    "sends outstanding",
);
const RX_DEPTH: Key = number(
    "rx_depth",
    1,
    params::DEEPEST as u64,
    512,
    "receives posted, for op=send",
);
const CQE: Key = open(
    "cqe",
    params::MAX_CQE,
    "entries in the CQ; by default enough for a flush of both queues",
);
const BIDIR: Key = number("bidir", 0, 1, 0, "1 sends both ways, and adds up the two");
const MIN_BW: Key = open(
    "min_bw",
    u32::MAX,
    "fail unless the best size averages this many MiB/s",
);

const PEER: Key = Key {
    name: "peer",
    takes: Takes::Peer,
    default: None,
    help: "a host that runs serve, or another local device; by default the port itself",
};
const PEER_PORT: Key = open(
    "peer_port",
    65535,
    "the port of a local peer; by default its first active one",
);
const PASSES: Key = open(
    "passes",
    MAX_PASSES as u32,
    "times to connect, work and disconnect; by default until the verdict is settled",
);
const TCP_PORT: Key = Key {
    default: None,
    help: "the server's port; by default 18616, or any within one host",
    ..conn_keys::TCP_PORT
};
const ADDR: Key = conn_keys::ADDR;
const LISTEN: Key = Key {
    help: "the local address to listen on; must be given",
    ..conn_keys::ADDR
};
const ALLOW: Key = Key {
    name: "allow",
    takes: Takes::Networks,
    default: None,
    help: "who may connect; by default whoever can reach addr",
};
const CLIENTS: Key = open(
    "clients",
    u32::MAX,
    "end after this many runs of clients; by default at the timeout",
);

#[rustfmt::skip]
pub(crate) const PINGPONG_KEYS: &[&Key] = &[
    &QPS, &ROUNDS, &PING_SIZE, &CQS, &MODE, &SPLIT, &SRQ, &BURST, &FORCE,
    &PEER, &PEER_PORT, &PASSES, &ADDR, &TCP_PORT, &TOS, &RETRY, &ACK_TIMEOUT,
];
#[rustfmt::skip]
pub(crate) const BW_KEYS: &[&Key] = &[
    &OP, &SIZE, &ITERS, &TX_DEPTH, &RX_DEPTH, &CQE, &BIDIR, &MIN_BW, &FORCE,
    &PEER, &PEER_PORT, &PASSES, &ADDR, &TCP_PORT, &TOS, &RETRY, &ACK_TIMEOUT,
];
pub(crate) const SERVE_KEYS: &[&Key] = &[&LISTEN, &TCP_PORT, &ALLOW, &CLIENTS, &FORCE];

/// Where the other side is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Peer {
    /// On this host: a device and a port, each by default the run's own.
    Local(Option<DeviceName>, Option<u32>),
    /// On a host that runs `serve`.
    Remote(IpAddr),
}

/// The settings of a `pingpong` or a `bw`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Exchange {
    /// The work of a pass.
    pub(crate) params: TestParams,
    /// Whether `qps` was left to be fitted to the device.
    pub(crate) open_qps: bool,
    /// Whether `cqs` was.
    pub(crate) open_cqs: bool,
    /// The most exchanges of a `pingpong` that are begun at once.
    pub(crate) burst: Option<u32>,
    /// The least bandwidth that passes, in MiB/s.
    pub(crate) min_bw: Option<u32>,
    /// Whether an overrun may be risked.
    pub(crate) force: bool,
    /// The other side.
    pub(crate) peer: Peer,
    /// Passes to run, if not until the verdict is settled.
    pub(crate) passes: Option<u16>,
    /// How to connect.
    pub(crate) conn_params: ConnParams,
}

/// Returns the number on the line, for a key whose range fits in 32 bits.
fn given(args: &Args<'_>, key: &Key) -> Option<u32> {
    args.has(key).then(|| args.small(key))
}

fn conn_params(args: &Args<'_>, remote: bool) -> ConnParams {
    let conn_params = conn_keys::params(args);
    match conn_params.tcp_port {
        0 if remote => ConnParams {
            tcp_port: SERVICE,
            ..conn_params
        },
        _ => conn_params,
    }
}

impl Exchange {
    pub(crate) fn pingpong(args: &Args<'_>) -> Result<Self, DetailedError> {
        let qps = given(args, &QPS).unwrap_or(4000);
        let params = Pingpong {
            qps,
            rounds: args.small(&ROUNDS),
            size: args.small(&PING_SIZE),
            cqs: given(args, &CQS).map_or(1, |cqs| if cqs == 0 { qps } else { cqs }),
            mode: args.choice(&MODE),
            split: args.number(&SPLIT) == 1,
            srq: args.number(&SRQ) == 1,
        };
        if params.cqs > qps {
            return Err(error!(
                EINVAL,
                "cqs={} is more than the {qps} QPs", params.cqs
            ));
        }
        Self::new(args, TestParams::Pingpong(params))
    }

    pub(crate) fn bw(args: &Args<'_>) -> Result<Self, DetailedError> {
        let mut params = Bw {
            op: args.choice(&OP),
            size: Some(args.small(&SIZE)).filter(|&it| it != 0),
            iters: given(args, &ITERS).unwrap_or(1000),
            capped: !args.has(&ITERS),
            tx_depth: args.small(&TX_DEPTH),
            rx_depth: args.small(&RX_DEPTH),
            cqe: 0,
            bidir: args.number(&BIDIR) == 1,
        };
        params.cqe = given(args, &CQE).unwrap_or(params.safe_cqe());
        Self::new(args, TestParams::Bw(params))
    }

    fn new(args: &Args<'_>, params: TestParams) -> Result<Self, DetailedError> {
        let (conn_params, port) = (
            conn_params(args, args.address(&PEER).is_some()),
            given(args, &PEER_PORT),
        );
        let peer = match args.address(&PEER) {
            None => Peer::Local(args.name(&PEER), port),
            Some(ip) if port.is_some() => {
                return Err(error!(
                    EINVAL,
                    "peer_port is for a local peer; for peer={ip}, give port= to its serve"
                ))
            }
            Some(ip) if ip.is_unspecified() || ip.is_multicast() => {
                return Err(error!(EINVAL, "peer={ip} is not the address of one host"))
            }
            Some(ip)
                if conn_params
                    .addr
                    .is_some_and(|it| it.is_ipv4() != ip.is_ipv4()) =>
            {
                return Err(error!(
                    EINVAL,
                    "addr and peer={ip} must be both IPv4 or both IPv6"
                ))
            }
            Some(ip) => Peer::Remote(ip),
        };
        Ok(Self {
            params,
            open_qps: !args.has(&QPS),
            open_cqs: !args.has(&CQS),
            burst: given(args, &BURST),
            min_bw: given(args, &MIN_BW),
            force: args.number(&FORCE) == 1,
            peer,
            passes: args.given(&PASSES).map(|it| it as u16),
            conn_params,
        })
    }
}

/// Writes the command so that parsing it gives the same work.
impl fmt::Display for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.params.fmt(f)?;
        optional(f, &BURST, self.burst)?;
        optional(f, &MIN_BW, self.min_bw)?;
        optional(f, &FORCE, self.force.then_some(1))?;
        match self.peer {
            Peer::Local(name, port) => {
                optional(f, &PEER, name.map(DeviceName::as_value))?;
                optional(f, &PEER_PORT, port)
            }
            Peer::Remote(ip) => optional(f, &PEER, Some(ip)),
        }?;
        optional(f, &PASSES, self.passes)?;
        let conn_params = &self.conn_params;
        optional(f, &ADDR, conn_params.addr)?;
        write!(
            f,
            " tcp_port={} tos={} retry={}",
            conn_params.tcp_port, conn_params.tos, conn_params.retry
        )?;
        optional(f, &ACK_TIMEOUT, conn_params.ack_timeout)
    }
}

/// The settings of a `serve`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Serve {
    /// Where to listen.
    pub(crate) addr: IpAddr,
    /// How to connect. The rest of it comes with each request.
    pub(crate) conn_params: ConnParams,
    /// Who may connect, if not anyone.
    pub(crate) allow: Option<Networks>,
    /// How many runs to serve, if not until the timeout.
    pub(crate) clients: Option<u32>,
    /// Whether a client may risk an overrun.
    pub(crate) force: bool,
}

impl Serve {
    pub(crate) fn new(args: &Args<'_>) -> Result<Self, DetailedError> {
        let addr = args.address(&LISTEN).filter(|it| !it.is_unspecified());
        Ok(Self {
            addr: addr.ok_or_else(|| {
                error!(
                    EINVAL,
                    "serve needs addr=, one address of the port to listen on"
                )
            })?,
            conn_params: conn_params(args, true),
            allow: args.networks(&ALLOW),
            clients: given(args, &CLIENTS),
            force: args.number(&FORCE) == 1,
        })
    }
}

/// Writes the command so that parsing it gives the same work.
impl fmt::Display for Serve {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "serve addr={} tcp_port={}",
            self.addr, self.conn_params.tcp_port
        )?;
        optional(f, &ALLOW, self.allow)?;
        optional(f, &CLIENTS, self.clients)?;
        optional(f, &FORCE, self.force.then_some(1))
    }
}
