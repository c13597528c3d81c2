// SPDX-License-Identifier: GPL-2.0

//! The keys of the three commands.

use crate::{
    cmd::table::parse,
    cmd::{
        table::{Command, Work},
        traffic::keys::Peer,
    },
    parse::Input,
};

fn work(line: &str) -> Result<Work, String> {
    let script = Input::default().feed(line.as_bytes()).ok().unwrap();
    match parse(&script).map_err(|it| it.to_string())?[0].1 {
        Command::Run(_, work) => Ok(work),
        other => panic!("not a run: {other:?}"),
    }
}

fn shown(line: &str) -> String {
    match work(line).unwrap() {
        Work::Exchange(it) => it.to_string(),
        Work::Serve(it) => it.to_string(),
        other => panic!("not an exchange: {other:?}"),
    }
}

#[test]
fn a_displayed_command_parses_back_to_the_same() {
    for line in [
        "pingpong qps=9 cqs=all mode=event srq=1 split=1 burst=3 peer=rxe1 peer_port=2 passes=5",
        "pingpong qps=1 cqs=1 peer=2001:db8::2 addr=2001:db8::1 tos=8 ack_timeout=20",
        "bw size=ALL op=read bidir=1 min_bw=10 cqe=4 force=1",
        "bw size=8M iters=7 rx_depth=9 peer=192.0.2.2 tcp_port=7",
        "bw qps=9 duration=2m inline=64 verify=1 op=write tx_depth=4 burst=7 gid=3 pkey=1 mtu=512",
        "pingpong qps=2 cqs=1 rdma_cm=1",
        "serve addr=192.0.2.1 gid=3 pkey=2",
        "serve addr=192.0.2.1 allow=192.0.2.0/24,::1 clients=2 force=1",
    ] {
        assert_eq!(work(&shown(line)), work(line));
    }
}

#[test]
fn a_cq_holds_a_flush_by_default() {
    assert!(shown("bw tx_depth=300 rx_depth=300").contains(" cqe=600 "));
    assert!(shown("bw tx_depth=300 op=write").contains(" cqe=300 "));
    assert!(shown("bw tx_depth=300 op=write qps=5").contains(" cqe=1500 "));
    // Each WRITE is followed by a SEND.
    assert!(shown("bw tx_depth=3 rx_depth=4 op=write verify=1").contains(" cqe=10 "));
}

#[test]
fn only_default_depths_are_lowered() {
    assert!(shown("bw verify=1").contains(" tx_depth=2 rx_depth=8 "));
    assert!(shown("bw verify=1 size=all").contains(" tx_depth=1 rx_depth=1 "));
    assert!(shown("bw verify=1 rx_depth=64").contains(" tx_depth=128 rx_depth=64 "));
    assert!(shown("bw qps=16384").contains(" tx_depth=32 rx_depth=128 "));
}

#[test]
fn a_peer_is_an_address_or_else_a_device() {
    let peer = |text| match work(&format!("bw peer={text}")).unwrap() {
        Work::Exchange(it) => it.peer,
        _ => unreachable!(),
    };
    assert!(matches!(peer("::1"), Peer::Remote(_)));
    assert!(matches!(peer("mlx5_1"), Peer::Local(Some(_), None)));
}

#[test]
fn nonsense_is_refused() {
    for (line, reason) in [
        ("serve", "needs addr="),
        ("serve addr=0.0.0.0", "needs addr="),
        ("serve addr=::1 allow=192.0.2.0/33", "prefixes"),
        ("serve addr=::1 allow=::1,::2,::3,::4,::5", "up to 4"),
        ("pingpong qps=2 cqs=3", "more than the 2 QPs"),
        ("bw size=0", "all, or a whole number"),
        ("bw peer=::1 addr=192.0.2.1", "both IPv4"),
        ("bw mtu=1500", "256, 512, 1024"),
        ("pingpong gid=1 rdma_cm=1", "rdma_cm chooses"),
        ("overrun pkey=1 rdma_cm=1", "rdma_cm chooses"),
        ("bw size=all duration=5", "one size"),
        ("bw iters=5 duration=5", "place of iters"),
        ("bw op=read inline=8", "no inline"),
        ("bw qps=16384 tx_depth=1000", "need a CQ of"),
        ("bw peer=224.0.0.1", "one host"),
    ] {
        assert!(work(line).unwrap_err().contains(reason), "{line}");
    }
}

#[test]
fn allow_matches_prefixes_of_the_same_family() {
    let Ok(Work::Serve(serve)) = work("serve addr=::1 allow=192.0.2.0/25,2001:db8::7") else {
        panic!("refused");
    };
    let allows = |ip: &str| serve.allow.unwrap().contains(ip.parse().unwrap());
    assert!(["192.0.2.127", "::ffff:192.0.2.1", "2001:db8::7"]
        .into_iter()
        .all(allows));
    assert!(!["192.0.2.128", "c000:200::", "2001:db8::6"]
        .into_iter()
        .any(allows));
}
