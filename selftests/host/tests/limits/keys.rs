// SPDX-License-Identifier: GPL-2.0

//! The keys, and the estimate that they are checked with.

use super::device::{request, Device};
use crate::{
    cmd::{
        limits::keys::Limits,
        table::{Command, Work},
    },
    commands::{accepted, refused},
    ib::types::{Field::*, Object},
};

fn limits(text: &str) -> Limits {
    match accepted(text) {
        Command::Run(_, Work::Limits(limits)) => limits,
        other => panic!("{other:?}"),
    }
}

#[test]
fn the_object_is_inferred_and_the_command_repeats_itself() {
    for (keys, shown) in [
        ("", "obj=all type=rc"),
        ("type=ud", "obj=qp type=ud"),
        ("cqe=4k", "obj=cq cqe=4096"),
        ("pages=9 force=1", "obj=mr pages=9 force=1"),
        ("obj=srq recv_wr=1", "obj=srq recv_wr=1 recv_sge=1"),
        ("obj=ah COUNT=MAX", "obj=ah count=max"),
        (
            "obj=conn send_wr=1k count=max",
            "obj=conn count=max cqe=1 send_wr=1024 recv_wr=1 rdma_ctxs=0 send_sge=1 recv_sge=1 inline=0",
        ),
        ("srq", "obj=srq"),
        ("pd max", "obj=pd count=max"),
        ("obj=pd count=500", "obj=pd count=500"),
        ("cqe=MAX", "obj=cq cqe=max"),
        ("resize", "obj=cq cqe=1 resize=1"),
        ("integrity", "obj=mr pages=1 mr_type=integrity"),
        (
            "send_wr=max inline=64 recv_wr=0 recv_sge=0",
            "obj=qp type=rc cqe=1 send_wr=max rdma_ctxs=0 send_sge=1 inline=64 recv_wr=0",
        ),
        (
            "srq=1 recv_wr=0 mrs=113 pages=256 sg-gaps",
            "obj=qp type=rc cqe=1 send_wr=1 recv_wr=1 rdma_ctxs=0 send_sge=1 recv_sge=1 inline=0 \
             pages=256 mrs=113 mr_type=sg-gaps srq=1",
        ),
        ("count=max cqe=8", "obj=cq count=max cqe=8"),
        (
            "cqe=8 rdma_ctxs=2",
            "obj=qp type=rc cqe=8 send_wr=1 recv_wr=1 rdma_ctxs=2 send_sge=1 recv_sge=1 inline=0",
        ),
    ] {
        let limits = limits(&format!("limits {keys}"));
        assert_eq!(limits.to_string(), format!("limits {shown}"));
        assert_eq!(self::limits(&limits.to_string()), limits);
    }
}

#[test]
fn keys_that_do_not_belong_together_are_refused() {
    for (keys, reason) in [
        ("obj=srq send_wr=1", "send_wr means nothing for obj=srq"),
        ("pages=1 recv_wr=1", "it is for obj=qp, srq"),
        ("obj=cq type=ud", "type means nothing"),
        ("obj=pd", "add count=max"),
        ("obj=conn send_wr=8", "add count=max"),
        ("count=0", "count takes max, or a whole number from 1"),
        ("send_wr=max inline=max", "only one of send_wr and inline"),
        ("send_wr=max count=5", "a count needs a number for send_wr"),
        ("obj=srq recv_wr=0", "only obj=qp can have recv_wr=0"),
        ("recv_sge=0", "needs recv_wr=0 or srq=1"),
        ("obj=qp pages=4", "pages means nothing for obj=qp"),
        ("obj=cq mrs=4", "mrs means nothing for obj=cq"),
        ("obj=mr resize=1", "it is for obj=cq, qp"),
    ] {
        assert!(refused(format!("limits {keys}")).contains(reason), "{keys}");
    }
}

#[test]
fn the_largest_keys_do_not_overflow_the_estimate() {
    let mut caps = Device::mlx5().caps;
    caps.requests_per_context = 3;
    let qp = limits(
        "limits cqe=1g send_wr=16m recv_wr=16m rdma_ctxs=16m send_sge=1k recv_sge=1k inline=64k",
    );
    assert!(caps.footprint(&qp.request) > 1 << 42);
    assert!(caps.hazard(&qp.request).is_some());
    // 2^24 requests of 256 bytes are 0 bytes to mlx5.
    let wraps = request(Object::Qp, &[(SendWr, 1 << 24), (SendSge, 4)]);
    assert!(caps.hazard(&wraps).is_some());
    let usual = request(Object::Qp, &[(SendWr, 16384), (SendSge, 2)]);
    assert!(caps.hazard(&usual).is_none() && caps.footprint(&usual) < 16 << 20);
}
