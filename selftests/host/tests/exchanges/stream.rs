// SPDX-License-Identifier: GPL-2.0

//! The books of `bw`.

use crate::traffic::{
    stream::{Row, Stream},
    terms::{Bw, Op},
    Completion, Fault, Role, Status,
};

const TERMS: Bw = Bw {
    op: Op::Send,
    size: None,
    iters: 3,
    capped: false,
    tx_depth: 300,
    rx_depth: 300,
    cqe: 600,
    bidir: false,
};

fn done(id: u64, bytes: u32) -> Completion {
    Completion {
        id,
        bytes,
        ..Completion::default()
    }
}

#[test]
fn the_figures_are_those_of_the_clock() {
    let mut book = Stream::new(
        Bw {
            tx_depth: 1,
            ..TERMS
        },
        Role::Client,
    )
    .unwrap();
    let mut now = 5;
    book.begin(80);
    // The first half takes 1 ms for each MiB, and the second 3 ms.
    while book.timing().is_none() {
        let id = book.next_sends(u64::MAX, now).start;
        let latency = if id < 40 { 1_000_000 } else { 3_000_000 };
        now += latency;
        assert_eq!(book.complete(done(id, 0), now), Ok(Some(latency)));
    }
    let mut row = Row::new((1 << 20, 80)).unwrap();
    row.add([book.timing(), None]);
    assert_eq!(row.average().1.to_string(), "500");
    assert_eq!(book.timing().unwrap().peak, 1000 * 1000);
    row.add([book.timing(); 2]);
    assert_eq!(row.average().1.to_string(), "1000");
}

#[test]
fn sends_keep_within_the_depth_and_the_credit() {
    let mut book = Stream::new(TERMS, Role::Client).unwrap();
    book.begin(1000);
    assert_eq!(book.next_sends(10, 0), 0..10);
    assert!(book.next_sends(0, 0).is_empty());
    assert_eq!(book.next_sends(u64::MAX, 0), 10..300);
}

#[test]
fn each_send_completes_once_and_in_order() {
    let mut book = Stream::new(TERMS, Role::Client).unwrap();
    book.begin(5);
    book.next_sends(u64::MAX, 0);
    assert!(book.complete(done(0, 0), 1).is_ok());
    for (id, fault) in [
        (0, Fault::Duplicate),
        (3, Fault::Skipped(2)),
        (5, Fault::Stray),
    ] {
        assert_eq!(book.complete(done(id, 0), 1).unwrap_err().fault, fault);
    }
}

#[test]
fn the_receiver_follows_a_sweep() {
    let mut book = Stream::new(TERMS, Role::Server).unwrap();
    let mut ids = book.next_receives();
    for (size, iters) in TERMS.sizes() {
        for id in ids.by_ref().take(iters as usize) {
            assert!(book.is_expecting());
            let short = book.complete(done(id, size - 1), 0);
            assert_eq!(short.unwrap_err().fault, Fault::Length(size));
            assert_eq!(book.complete(done(id, size), 0), Ok(None));
        }
    }
    assert!(!book.is_expecting() && book.receives.completed == 23 * 3);
    assert!(book.complete(done(ids.start, 8 << 20), 0).is_err());
}

#[test]
fn an_error_is_named_with_its_counts_and_outranks_a_flush() {
    let mut book = Stream::new(TERMS, Role::Client).unwrap();
    book.begin(1000);
    for id in book.next_sends(u64::MAX, 0) {
        book.complete(done(id, 0), 1).unwrap();
    }
    book.next_sends(u64::MAX, 1);
    let mut fail = |id, status| {
        book.complete(
            Completion {
                status,
                ..done(id, 0)
            },
            2,
        )
        .unwrap_err()
    };
    let failure = fail(301, Status::FLUSHED).or_cause(fail(300, Status(12)));
    let summary = failure
        .finding(Role::Client, Some(17), "")
        .ok()
        .unwrap()
        .summary;
    for part in [
        "RETRY_EXC_ERR",
        "600 posted and 300 completed",
        "ack_timeout",
    ] {
        assert!(summary.contains(part), "{summary}");
    }
}
