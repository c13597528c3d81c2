// SPDX-License-Identifier: GPL-2.0

//! The keys that describe an object.

use crate::{
    ib::types::{ObjectAttrs, QpCap, QpType},
    parse::{Args, Key},
};

pub(crate) const TYPE: Key =
    Key::choice::<QpType>("type", "the type of a QP").aliases(&["qp_type"]);
pub(crate) const CQE: Key = Key::number("cqe", 1, 1 << 30, "entries in a CQ")
    .default(16)
    .aliases(&["max_cqe"]);
pub(crate) const SEND_WR: Key = Key::number("send_wr", 1, 1 << 24, "send requests of a QP")
    .default(4)
    .aliases(&["max_send_wr"]);
pub(crate) const RECV_WR: Key =
    Key::number("recv_wr", 1, 1 << 24, "receive requests of a QP or SRQ")
        .default(4)
        .aliases(&["max_recv_wr"]);
pub(crate) const SEND_SGE: Key = Key::number("send_sge", 1, 1024, "SGEs in a send request")
    .default(1)
    .aliases(&["max_send_sge"]);
pub(crate) const RECV_SGE: Key = Key::number("recv_sge", 1, 1024, "SGEs in a receive request")
    .default(1)
    .aliases(&["max_recv_sge"]);
pub(crate) const INLINE: Key = Key::number("inline", 0, 1 << 16, "inline bytes in a send request")
    .default(0)
    .aliases(&["max_inline_data"]);
pub(crate) const PAGES: Key = Key::number("pages", 1, 1 << 24, "pages that an MR can map")
    .default(16)
    .aliases(&["max_num_sg"]);

/// Returns the attributes that these keys give.
pub(crate) fn attrs(args: &Args) -> ObjectAttrs {
    ObjectAttrs {
        cqe: args.number(&CQE),
        queues: QpCap {
            send_wr: args.number(&SEND_WR),
            recv_wr: args.number(&RECV_WR),
            send_sge: args.number(&SEND_SGE),
            recv_sge: args.number(&RECV_SGE),
            inline: args.number(&INLINE),
            rdma_ctxs: 0,
        },
        pages: args.number(&PAGES),
        ..ObjectAttrs::MIN
    }
}
