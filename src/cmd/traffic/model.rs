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

use crate::ib::types::Completion;
use crate::util::text::named;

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
