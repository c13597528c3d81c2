// SPDX-License-Identifier: GPL-2.0

//! The keys of `overrun`.

use crate::{
    cmd::conn_keys::{self, ACK_TIMEOUT, ADDR, RETRY, TCP_PORT, TOS},
    ib::types::ConnParams,
    parse::{choice, number, Args, Key, Takes},
    run::keys::{optional, FORCE},
    util::text::named,
};
use core::fmt;

named! {
    /// Which CQ is overfilled.
    Side {
        /// Each of the others in turn.
        All = "all",
        /// That of a send queue.
        Send = "send",
        /// That of a receive queue.
        Recv = "recv",
        /// One that both a send queue and a receive queue complete to.
        Shared = "shared",
    }
}

const SIDE: Key = choice::<Side>("side", "the CQ to overfill");
const CQE: Key = number("cqe", 1, 1024, 16, "its entries");
const ROUNDS: Key = Key {
    name: "rounds",
    takes: Takes::Number(1, Overrun::MAX_ROUNDS),
    default: None,
    help: "how often to do it; by default until the verdict is settled",
};

pub(crate) const KEYS: &[&Key] = &[
    &SIDE,
    &CQE,
    &ROUNDS,
    &FORCE,
    &ADDR,
    &TCP_PORT,
    &TOS,
    &RETRY,
    &ACK_TIMEOUT,
];

/// The settings of an `overrun`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Overrun {
    /// The CQ to overfill.
    pub(crate) side: Side,
    /// The entries to ask for.
    pub(crate) cqe: u32,
    /// How often to do it, if not until the verdict is settled.
    pub(crate) rounds: Option<u64>,
    /// Whether harm is allowed.
    pub(crate) force: bool,
    /// How to connect.
    pub(crate) conn_params: ConnParams,
}

impl Overrun {
    /// The most rounds that can be asked for, and that a report lists.
    pub(crate) const MAX_ROUNDS: u64 = 1000;

    pub(crate) fn new(args: &Args<'_>) -> Self {
        Self {
            side: args.choice(&SIDE),
            cqe: args.small(&CQE),
            rounds: args.given(&ROUNDS),
            force: args.number(&FORCE) == 1,
            conn_params: conn_keys::params(args),
        }
    }
}

/// Writes the command so that parsing it gives the same work.
impl fmt::Display for Overrun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (side, cqe) = (self.side, self.cqe);
        let force = if self.force { " force=1" } else { "" };
        write!(f, "overrun side={side} cqe={cqe}{force}")?;
        optional(f, &ROUNDS, self.rounds)?;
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
