// SPDX-License-Identifier: GPL-2.0

//! The keys of `pingpong`, `bw` and `serve`.

use super::model::{
    params::{self, Bw, Mode, Op, Pingpong, TestParams},
    wire::MAX_PASSES,
};
use crate::{
    cmd::conn_keys::{self, ACK_TIMEOUT, GID, MTU, PKEY, RDMA_CM, RETRY, TOS},
    ib::types::ConnParams,
    parse::{optional, quoted, Args, Key, PrefixList, ValueType},
    run::keys::FORCE,
    util::{
        error::{error, DetailedError},
        name::DeviceName,
    },
};
use core::{fmt, net::IpAddr};
use kernel::prelude::*;

/// Where `serve` listens by default.
const DEFAULT_TCP_PORT: u16 = 18616;

const QPS: Key = Key::number(
    "qps",
    1,
    params::MAX_QPS as u64,
    "QPs on each side; by default 4000, or fewer if they would not fit",
);
const ROUNDS: Key = Key::number(
    "rounds",
    1,
    params::MAX_REPEATS as u64,
    "exchanges on each QP in a pass",
)
.default(4);
const PING_SIZE: Key = Key::number(
    "size",
    1,
    params::MAX_PINGPONG_SIZE as u64,
    "bytes in a message",
)
.default(64);
const CQS: Key = Key::new(
    "cqs",
    ValueType::NumberOrAll {
        max: params::MAX_QPS as u64,
    },
    "CQs on each side, or all for one to each QP; by default as few as hold a flush",
);
const MODE: Key = Key::choice::<Mode>("mode", "how completions are noticed");
const SPLIT: Key = Key::flag("split", "give receives CQs of their own");
const SRQ: Key = Key::flag("srq", "post all receives to one SRQ");
const BURST: Key = Key::number(
    "burst",
    1,
    params::MAX_QPS as u64,
    "exchanges begun at once; by default all, or up to 256 on rxe and siw",
);

const OP: Key = Key::choice::<Op>("op", "the operation");
const BW_QPS: Key = Key::number("qps", 1, params::MAX_BW_QPS as u64, "QPs on each side").default(1);
const SIZE: Key = Key::new(
    "size",
    ValueType::NumberOrAll {
        max: params::MAX_BW_SIZE as u64,
    },
    "bytes in a message, or all for the powers of two from 2 to 8M",
)
.default(65536);
const ITERS: Key = Key::number(
    "iters",
    1,
    params::MAX_REPEATS as u64,
    "messages of each size on each QP in a pass; by default 1000, up to 16M bytes on rxe and siw",
)
.aliases(&["iterations"]);
const DURATION: Key = Key::new(
    "duration",
    ValueType::Seconds {
        max: params::MAX_DURATION as u64,
    },
    "how long to send for in each pass, in place of iters",
);
const INLINE: Key = Key::number(
    "inline",
    0,
    params::MAX_INLINE as u64,
    "send messages of up to this many bytes inline",
)
.default(0)
.aliases(&["inline_size"]);
const VERIFY: Key = Key::flag("verify", "check the contents of every message");
const BW_BURST: Key = Key {
    help: "messages outstanding over all QPs; by default no limit, except on rxe and siw",
    ..BURST
};
const TX_DEPTH: Key = Key::number(
    "tx_depth",
    1,
    params::MAX_DEPTH as u64,
    "sends outstanding on each QP",
)
.default(128);
const RX_DEPTH: Key = Key::number(
    "rx_depth",
    1,
    params::MAX_DEPTH as u64,
    "receives posted on each QP, for op=send",
)
.default(512);
const CQE: Key = Key::number(
    "cqe",
    1,
    params::MAX_CQE as u64,
    "entries in the CQ; by default enough for a flush of all queues",
);
const BIDIR: Key =
    Key::flag("bidir", "send both ways, and add up the two").aliases(&["bidirectional"]);
const MIN_BW: Key = Key::number(
    "min_bw",
    1,
    u32::MAX as u64,
    "fail unless the best size averages this many MiB/s",
);

const PEER: Key = Key::new(
    "peer",
    ValueType::AddressOrDevice,
    "a host that runs serve, or another local device; by default the port itself",
);
const PEER_PORT: Key = Key::number(
    "peer_port",
    1,
    65535,
    "the port of a local peer; by default its first active one",
);
const PASSES: Key = Key::number(
    "passes",
    1,
    MAX_PASSES as u64,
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
const ALLOW: Key = Key::new(
    "allow",
    ValueType::Prefixes,
    "who may connect; by default whoever can reach addr",
);
const SERVE_GID: Key = Key {
    help: "the index of the GID to send from; by default the closest to the client's",
    ..GID
};
const SERVE_PKEY: Key = Key {
    help: "the index of the P_Key; by default one of the client's partition",
    ..PKEY
};
const CLIENTS: Key = Key::number(
    "clients",
    1,
    u32::MAX as u64,
    "end after this many runs of clients; by default at the timeout",
);

#[rustfmt::skip]
pub(crate) const PINGPONG_KEYS: &[&Key] = &[
    &QPS, &ROUNDS, &PING_SIZE, &CQS, &MODE, &SPLIT, &SRQ, &BURST, &FORCE,
    &PEER, &PEER_PORT, &PASSES, &ADDR, &TCP_PORT, &TOS, &RETRY, &ACK_TIMEOUT,
    &GID, &PKEY, &MTU, &RDMA_CM,
];
#[rustfmt::skip]
pub(crate) const BW_KEYS: &[&Key] = &[
    &OP, &SIZE, &ITERS, &DURATION, &BW_QPS, &TX_DEPTH, &RX_DEPTH, &CQE, &BW_BURST, &INLINE,
    &BIDIR, &VERIFY, &MIN_BW, &FORCE,
    &PEER, &PEER_PORT, &PASSES, &ADDR, &TCP_PORT, &TOS, &RETRY, &ACK_TIMEOUT,
    &GID, &PKEY, &MTU, &RDMA_CM,
];
pub(crate) const SERVE_KEYS: &[&Key] = &[
    &LISTEN,
    &TCP_PORT,
    &ALLOW,
    &CLIENTS,
    &FORCE,
    &SERVE_GID,
    &SERVE_PKEY,
];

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
    /// Whether `qps` was not given, and so may be lowered to fit the device.
    pub(crate) open_qps: bool,
    /// Whether `cqs` was not given, and so may be raised to fit the device.
    pub(crate) open_cqs: bool,
    /// Whether the depths and `cqe` of a `bw` were not given, and so may be lowered to fit.
    pub(crate) open_depths: bool,
    /// The most exchanges of a `pingpong` that are begun at once, or messages of a `bw`.
    pub(crate) burst: Option<u32>,
    /// The minimum bandwidth that passes, in MiB/s.
    pub(crate) min_bw: Option<u32>,
    /// Whether an overrun may be risked, and a global rkey used.
    pub(crate) force: bool,
    /// The other side.
    pub(crate) peer: Peer,
    /// Passes to run, if not until the verdict is settled.
    pub(crate) passes: Option<u16>,
    /// How to connect.
    pub(crate) conn_params: ConnParams,
}

/// Two hosts cannot agree on just any port, so between them 0 means the default.
fn conn_params(args: &Args, is_remote: bool) -> Result<ConnParams, DetailedError> {
    let mut params = conn_keys::checked_params(args)?;
    if is_remote && params.tcp_port == 0 {
        params.tcp_port = DEFAULT_TCP_PORT;
    }
    Ok(params)
}

fn has_open_depths(args: &Args) -> bool {
    !args.has(&TX_DEPTH) && !args.has(&RX_DEPTH) && !args.has(&CQE)
}

impl Exchange {
    pub(crate) fn pingpong(args: &Args) -> Result<Self, DetailedError> {
        let qps = args.given(&QPS).unwrap_or(4000);
        let params = Pingpong {
            qps,
            rounds: args.number(&ROUNDS),
            size: args.number(&PING_SIZE),
            cqs: args
                .given(&CQS)
                .map_or(1, |cqs: u32| if cqs == 0 { qps } else { cqs }),
            mode: args.choice(&MODE),
            split: args.flag(&SPLIT),
            srq: args.flag(&SRQ),
        };
        if params.cqs > qps {
            return Err(error!(
                EINVAL,
                "cqs={} is more than the {qps} QPs", params.cqs
            ));
        }
        Self::new(args, TestParams::Pingpong(params))
    }

    pub(crate) fn bw(args: &Args) -> Result<Self, DetailedError> {
        let size = Some(args.number(&SIZE)).filter(|&size| size != 0);
        let mut params = Bw {
            op: args.choice(&OP),
            qps: args.number(&BW_QPS),
            size: size.unwrap_or(params::MAX_BW_SIZE),
            sweep: size.is_none(),
            iters: args.given(&ITERS).unwrap_or(1000),
            duration: args.given(&DURATION),
            capped: !args.has(&ITERS) && !args.has(&DURATION),
            tx_depth: args.number(&TX_DEPTH),
            rx_depth: args.number(&RX_DEPTH),
            cqe: 0,
            bidir: args.flag(&BIDIR),
            inline: args.number(&INLINE),
            verify: args.flag(&VERIFY),
        };
        if params.duration.is_some() && (params.sweep || args.has(&ITERS)) {
            return Err(error!(
                EINVAL,
                "duration= is for one size, and takes the place of iters="
            ));
        }
        if params.op == Op::Read && params.inline > 0 {
            return Err(error!(EINVAL, "op=read has no inline data"));
        }
        params.cqe = args.given(&CQE).unwrap_or(params.safe_cqe());
        // To be checked, each message in flight needs memory of its own.
        let is_too_deep = |params: &Bw| {
            params.cqe > params::MAX_CQE
                || params.verify && params.buffer_bytes() > params::CONTIGUOUS_BYTES
        };
        while has_open_depths(args) && is_too_deep(&params) && params.halve_depths() {}
        if params.cqe > params::MAX_CQE {
            return Err(error!(
                EINVAL,
                "these QPs and depths need a CQ of {} entries, and the most is {}",
                params.cqe,
                params::MAX_CQE
            ));
        }
        Self::new(args, TestParams::Bw(params))
    }

    fn new(args: &Args, params: TestParams) -> Result<Self, DetailedError> {
        let conn_params = conn_params(args, args.address(&PEER).is_some())?;
        let port = args.given(&PEER_PORT);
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
                    .is_some_and(|local| local.is_ipv4() != ip.is_ipv4()) =>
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
            open_qps: matches!(params, TestParams::Pingpong(_)) && !args.has(&QPS),
            open_cqs: !args.has(&CQS),
            open_depths: has_open_depths(args),
            burst: args.given(&BURST),
            min_bw: args.given(&MIN_BW),
            force: args.flag(&FORCE),
            peer,
            passes: args.given(&PASSES),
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
                optional(f, &PEER, name.map(quoted))?;
                optional(f, &PEER_PORT, port)
            }
            Peer::Remote(ip) => optional(f, &PEER, Some(ip)),
        }?;
        optional(f, &PASSES, self.passes)?;
        conn_keys::write(f, &self.conn_params)
    }
}

/// The settings of a `serve`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Serve {
    /// Where to listen.
    pub(crate) addr: IpAddr,
    /// The TCP port to listen on, the GID and the P_Key. The other parameters come with each request.
    pub(crate) conn_params: ConnParams,
    /// Who may connect, if not anyone.
    pub(crate) allow: Option<PrefixList>,
    /// How many runs to serve, if not until the timeout.
    pub(crate) clients: Option<u32>,
    /// Whether a client may risk an overrun, or have a global rkey.
    pub(crate) force: bool,
}

impl Serve {
    pub(crate) fn new(args: &Args) -> Result<Self, DetailedError> {
        let addr = args.address(&LISTEN).filter(|ip| !ip.is_unspecified());
        Ok(Self {
            addr: addr.ok_or_else(|| {
                error!(
                    EINVAL,
                    "serve needs addr=, one address of the port to listen on"
                )
            })?,
            conn_params: conn_params(args, true)?,
            allow: args.prefixes(&ALLOW),
            clients: args.given(&CLIENTS),
            force: args.flag(&FORCE),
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
        conn_keys::write_indices(f, &self.conn_params)?;
        optional(f, &FORCE, self.force.then_some(1))
    }
}
