// SPDX-License-Identifier: GPL-2.0

//! The keys of `overrun`.

use crate::{
    cmd::conn_keys::{self, ACK_TIMEOUT, ADDR, GID, PKEY, RDMA_CM, RETRY, TCP_PORT, TOS},
    ib::types::ConnParams,
    parse::{optional, Args, Key},
    run::keys::FORCE,
    util::{error::DetailedError, text::named},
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

const SIDE: Key = Key::choice::<Side>("side", "the CQ to overfill");
const CQE: Key = Key::number("cqe", 1, 1024, "its entries").default(16);
const ROUNDS: Key = Key::number(
    "rounds",
    1,
    Overrun::MAX_ROUNDS,
    "how often to do it; by default until the verdict is settled",
);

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
    &GID,
    &PKEY,
    &RDMA_CM,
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

    pub(crate) fn new(args: &Args) -> Result<Self, DetailedError> {
        Ok(Self {
            side: args.choice(&SIDE),
            cqe: args.number(&CQE),
            rounds: args.given(&ROUNDS),
            force: args.flag(&FORCE),
            conn_params: conn_keys::checked_params(args)?,
        })
    }
}

/// Writes the command so that parsing it gives the same work.
impl fmt::Display for Overrun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "overrun side={} cqe={}", self.side, self.cqe)?;
        optional(f, &FORCE, self.force.then_some(1))?;
        optional(f, &ROUNDS, self.rounds)?;
        conn_keys::write(f, &self.conn_params)
    }
}
