// SPDX-License-Identifier: GPL-2.0

//! The state, the messages and the statistics of the data path. Nothing here touches a device.

pub(crate) mod bw;
pub(crate) mod diagnosis;
mod fault;
pub(crate) mod params;
pub(crate) mod payload;
pub(crate) mod peak;
pub(crate) mod pingpong;
mod ready_queue;
mod stall;
pub(crate) mod wire;

pub(crate) use fault::{BadCompletion, CompletionFault};
pub(crate) use stall::{IdleTimer, MIN_STALL_TICKS, SUSPECT_TICKS, TICKS_PER_SECOND};

use crate::{ib::types::Completion, util::text::named};

/// The bit that is set in the identifier of every receive.
const RECEIVE_FLAG: u64 = 1 << 63;

named! {
    /// One side of a run.
    Role {
        /// It connects, and sends first.
        Client = "client",
        /// It accepts.
        Server = "server",
    }
}

impl Role {
    /// Returns the role of the other side.
    pub(crate) fn peer(self) -> Self {
        match self {
            Self::Client => Self::Server,
            Self::Server => Self::Client,
        }
    }
}

impl Completion {
    /// Tells whether it is of a receive. The opcode means nothing in an error completion.
    pub(crate) fn is_receive(&self) -> bool {
        self.id & RECEIVE_FLAG != 0
    }

    fn queue(&self) -> &'static str {
        if self.is_receive() {
            "receive"
        } else {
            "send"
        }
    }
}
