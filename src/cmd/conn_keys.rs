// SPDX-License-Identifier: GPL-2.0

//! The keys that describe a connection.

use crate::{
    ib::types::ConnParams,
    parse::{optional, Args, Key, ValueType},
};
use core::fmt;

pub(crate) const ADDR: Key = Key::new(
    "addr",
    ValueType::Address,
    "the local address for rdma_cm; by default the port's first",
);
pub(crate) const TCP_PORT: Key =
    Key::number("tcp_port", 0, 65535, "the port to listen on; 0 is any").default(0);
pub(crate) const TOS: Key =
    Key::number("tos", 0, 255, "the type of service of a connection").default(0);
pub(crate) const RETRY: Key = Key::number("retry", 0, 7, "transport retries; 7 can mean for ever")
    .default(6)
    .aliases(&["retry_cnt"]);
pub(crate) const ACK_TIMEOUT: Key = Key::number(
    "ack_timeout",
    0,
    31,
    "wait 4.096 us times 2 to this power for an ACK; by default rdma_cm's choice",
);

/// Returns the parameters that these keys give.
pub(crate) fn params(args: &Args) -> ConnParams {
    ConnParams {
        addr: args.address(&ADDR),
        tcp_port: args.number(&TCP_PORT),
        tos: args.number(&TOS),
        retry: args.number(&RETRY),
        ack_timeout: args.given(&ACK_TIMEOUT),
        ..ConnParams::DEFAULT
    }
}

/// Writes every one of these keys that has a value, each after a space.
pub(crate) fn write(f: &mut fmt::Formatter<'_>, params: &ConnParams) -> fmt::Result {
    optional(f, &ADDR, params.addr)?;
    optional(f, &TCP_PORT, Some(params.tcp_port))?;
    optional(f, &TOS, Some(params.tos))?;
    optional(f, &RETRY, Some(params.retry))?;
    optional(f, &ACK_TIMEOUT, params.ack_timeout)
}
