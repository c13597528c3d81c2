// SPDX-License-Identifier: GPL-2.0

//! The keys that describe a connection.

use crate::{
    ib::types::ConnParams,
    parse::{number, Args, Key, Takes},
};

pub(crate) const ADDR: Key = Key {
    name: "addr",
    takes: Takes::Address,
    default: None,
    help: "the local address for rdma_cm; by default the port's first",
};
pub(crate) const TCP_PORT: Key = number("tcp_port", 0, 65535, 0, "the port to listen on; 0 is any");
pub(crate) const TOS: Key = number("tos", 0, 255, 0, "the type of service of a connection");
pub(crate) const RETRY: Key = number("retry", 0, 7, 6, "transport retries; 7 can mean for ever");
pub(crate) const ACK_TIMEOUT: Key = Key {
    name: "ack_timeout",
    takes: Takes::Number(0, 31),
    default: None,
    help: "wait 4.096 us times 2 to this power for an ACK; by default rdma_cm's choice",
};

/// Returns the parameters that these keys give.
pub(crate) fn params(args: &Args<'_>) -> ConnParams {
    // The ranges of the keys make these casts exact.
    ConnParams {
        addr: args.address(&ADDR),
        tcp_port: args.number(&TCP_PORT) as u16,
        tos: args.number(&TOS) as u8,
        retry: args.number(&RETRY) as u8,
        ack_timeout: args.given(&ACK_TIMEOUT).map(|it| it as u8),
    }
}
