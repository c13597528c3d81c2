// SPDX-License-Identifier: GPL-2.0

//! The keys that describe a connection.

use crate::{
    ib::types::{path::MTUS, ConnParams},
    parse::{optional, Args, Key, ValueType},
    util::error::{error, DetailedError},
};
use core::fmt;
use kernel::prelude::*;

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
    "wait 4.096 us times 2 to this power for an ACK; by default to suit the path",
);
pub(crate) const GID: Key = Key::number(
    "gid",
    0,
    u8::MAX as u64,
    "the index of the GID to send from; by default that of the port's address",
)
.aliases(&["gid_index"]);
pub(crate) const PKEY: Key = Key::number(
    "pkey",
    0,
    u16::MAX as u64,
    "the index of the P_Key; by default the first full member of a partition",
)
.aliases(&["pkey_index"]);
pub(crate) const MTU: Key = Key::number(
    "mtu",
    256,
    4096,
    "the path MTU, a power of two; by default the largest that both ports allow",
);
pub(crate) const RDMA_CM: Key = Key::flag(
    "rdma_cm",
    "connect each QP through rdma_cm, as iWARP always does",
);

/// Returns the parameters that these keys give.
pub(crate) fn params(args: &Args) -> ConnParams {
    ConnParams {
        addr: args.address(&ADDR),
        tcp_port: args.number(&TCP_PORT),
        tos: args.number(&TOS),
        retry: args.number(&RETRY),
        ack_timeout: args.given(&ACK_TIMEOUT),
        gid: args.given(&GID),
        pkey: args.given(&PKEY),
        mtu: args.given(&MTU),
        rdma_cm: args.flag(&RDMA_CM),
        ..ConnParams::DEFAULT
    }
}

/// Like [`params`], for a command that takes [`MTU`] or [`RDMA_CM`].
pub(crate) fn checked_params(args: &Args) -> Result<ConnParams, DetailedError> {
    let params = params(args);
    if let Some(mtu) = params.mtu.filter(|mtu| !MTUS.contains(mtu)) {
        return Err(error!(
            EINVAL,
            "mtu={mtu}: mtu takes 256, 512, 1024, 2048 or 4096"
        ));
    }
    if params.rdma_cm && params.chooses_path() {
        return Err(error!(
            EINVAL,
            "rdma_cm chooses the GID, the P_Key and the MTU itself; leave out rdma_cm=1, or those keys"
        ));
    }
    Ok(params)
}

/// Writes [`GID`] and [`PKEY`] if they have values, each after a space.
pub(crate) fn write_indices(f: &mut fmt::Formatter<'_>, params: &ConnParams) -> fmt::Result {
    optional(f, &GID, params.gid)?;
    optional(f, &PKEY, params.pkey)
}

/// Writes every one of these keys that has a value, each after a space.
pub(crate) fn write(f: &mut fmt::Formatter<'_>, params: &ConnParams) -> fmt::Result {
    optional(f, &ADDR, params.addr)?;
    optional(f, &TCP_PORT, Some(params.tcp_port))?;
    optional(f, &TOS, Some(params.tos))?;
    optional(f, &RETRY, Some(params.retry))?;
    optional(f, &ACK_TIMEOUT, params.ack_timeout)?;
    write_indices(f, params)?;
    optional(f, &MTU, params.mtu)?;
    optional(f, &RDMA_CM, params.rdma_cm.then_some(1))
}
