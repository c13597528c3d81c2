// SPDX-License-Identifier: GPL-2.0

//! The bookkeeping of the data path. Nothing here touches a device.

mod fault;
pub(crate) mod overflow;
pub(crate) mod path;
pub(crate) mod payload;
pub(crate) mod peak;
pub(crate) mod rally;
mod status;
pub(crate) mod stream;
pub(crate) mod terms;
mod timeout;
pub(crate) mod wire;

pub(crate) use fault::{Failure, Fault};
pub(crate) use status::Status;
pub(crate) use timeout::RetryPolicy;

use crate::text::named;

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

/// A work completion, as the driver gave it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Completion {
    /// The identifier of its request.
    pub(crate) id: u64,
    /// How the request ended.
    pub(crate) status: Status,
    /// The vendor's code for an error.
    pub(crate) vendor: u32,
    /// The length of a message that was received.
    pub(crate) bytes: u32,
    /// Tells its QP from others. It is an address, so it is not for reports.
    pub(crate) qp: u64,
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
