// SPDX-License-Identifier: GPL-2.0

//! The keys that describe an object.

use crate::{
    ib::types::{ObjectAttrs, QpCap, QpType},
    parse::{choice, number, Key},
};

pub(crate) const TYPE: Key = choice::<QpType>("type", "the service of a QP");
pub(crate) const CQE: Key = number("cqe", 1, 1 << 30, 16, "entries in a CQ");
pub(crate) const SEND_WR: Key = number("send_wr", 1, 1 << 24, 4, "send requests of a QP");
pub(crate) const RECV_WR: Key = number("recv_wr", 1, 1 << 24, 4, "receive requests of a QP or SRQ");
pub(crate) const SEND_SGE: Key = number("send_sge", 1, 1024, 1, "SGEs in a send request");
pub(crate) const RECV_SGE: Key = number("recv_sge", 1, 1024, 1, "SGEs in a receive request");
pub(crate) const INLINE: Key = number("inline", 0, 1 << 16, 0, "inline bytes in a send request");
pub(crate) const PAGES: Key = number("pages", 1, 1 << 24, 16, "pages that an MR can map");

/// Returns the shape that has `value` for each of these keys.
pub(crate) fn attrs(value: impl Fn(&Key) -> u32) -> ObjectAttrs {
    ObjectAttrs {
        cqe: value(&CQE),
        queues: QpCap {
            send_wr: value(&SEND_WR),
            recv_wr: value(&RECV_WR),
            send_sge: value(&SEND_SGE),
            recv_sge: value(&RECV_SGE),
            inline: value(&INLINE),
            rdma_ctxs: 0,
        },
        pages: value(&PAGES),
    }
}
