// SPDX-License-Identifier: GPL-2.0

//! The bookkeeping of the data path. Nothing here touches a device.

pub(crate) mod bw;
mod fault;
pub(crate) mod params;
pub(crate) mod payload;
pub(crate) mod peak;
pub(crate) mod pingpong;
pub(crate) mod wire;

pub(crate) use fault::{Failure, Fault};

use crate::{
    ib::types::{Completion, RetryPolicy},
    util::text::named,
};
use pingpong::SUSPECT;

/// Ticks in a second. A side counts at most one each time that it runs, so a machine that is paused
/// or slow as a whole does not look like a stall.
pub(crate) const TICKS: u32 = 10;
/// The fewest ticks without progress that make a stall.
pub(crate) const PATIENCE: u32 = 65;
/// Marks the identifier of a receive.
const RECEIVE: u64 = 1 << 63;

named! {
    /// One side of a run.
    Role {
        /// It connects, and sends first.
        Client = "client",
        /// It accepts.
        Server = "server",
    }
}

impl RetryPolicy {
    /// Returns the ticks without progress that make a stall.
    ///
    /// A side whose peer has failed is about to lose its connections, so it judges as soon as its
    /// retries can have run out. Otherwise it waits longer. That way the sender, which knows more,
    /// can give its account when the receiver gives up.
    pub(crate) fn stall_ticks(self, peer_has_failed: bool) -> u32 {
        let ticks = self.max_nanos().div_ceil(1_000_000_000 / u64::from(TICKS));
        let retrying = u32::try_from(ticks).unwrap_or(u32::MAX);
        if peer_has_failed {
            retrying.max(SUSPECT)
        } else {
            PATIENCE.max(retrying.saturating_add(SUSPECT.max(retrying / 4)))
        }
    }
}

impl Completion {
    /// Tells whether it is of a receive. The opcode means nothing in an error completion.
    pub(crate) fn is_receive(&self) -> bool {
        self.id & RECEIVE != 0
    }

    fn queue(&self) -> &'static str {
        match self.is_receive() {
            true => "receive",
            false => "send",
        }
    }
}
