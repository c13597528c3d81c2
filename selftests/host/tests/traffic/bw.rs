// SPDX-License-Identifier: GPL-2.0

//! The state of `bw`.

use crate::{
    cmd::traffic::model::{
        bw::{BwState, SizeStats},
        params::{Bw, Op},
        peak::PeakRate,
        CompletionFault, Role,
    },
    ib::types::{Completion, Status},
    seeded::for_seeds,
};

const PARAMS: Bw = Bw {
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
    let mut state = BwState::new(
        Bw {
            tx_depth: 1,
            ..PARAMS
        },
        Role::Client,
    )
    .unwrap();
    let mut now = 5;
    state.begin(80);
    // The first half takes 1 ms for each MiB, and the second 3 ms.
    while state.timing().is_none() {
        let id = state.next_sends(u64::MAX, now).start;
        let latency = if id < 40 { 1_000_000 } else { 3_000_000 };
        now += latency;
        assert_eq!(state.complete(done(id, 0), now), Ok(Some(latency)));
    }
    let mut row = SizeStats::new((1 << 20, 80)).unwrap();
    row.add([state.timing(), None]);
    assert_eq!(row.average().to_string(), "500");
    assert_eq!(state.timing().unwrap().peak, 1000 * 1000);
    row.add([state.timing(); 2]);
    assert_eq!(row.average().to_string(), "1000");
}

/// Requires that the peak of these posts and completions is the best that any pair of them gives.
fn assert_peak_is_exact(times: &[(u64, u64)]) {
    let mut peak = PeakRate::new().unwrap();
    let mut best = (0, 1);
    for (last, &(posted, completed)) in times.iter().enumerate() {
        peak.add(posted, completed);
        for (first, &(start, _)) in times[..=last].iter().enumerate() {
            let run = ((last - first + 1) as u64, completed - start);
            if run.0 * best.1 > best.0 * run.1 {
                best = run;
            }
        }
    }
    let (messages, nanos) = peak.best().unwrap();
    assert_eq!(messages * best.1, best.0 * nanos);
}

#[test]
fn the_peak_is_that_of_the_best_run_of_messages() {
    for_seeds(200, |random| {
        let depth = random.pick(&[1, 2, 16, 128]);
        let mut times = Vec::<(u64, u64)>::new();
        let mut now = 1;
        let mut mode = 100;
        for number in 0..random.between(1, 600) as usize {
            if random.one_in(40) {
                mode = random.between(1, 1000);
            }
            // A message is posted when the one that is `depth` ahead of it has completed.
            let posted = number.checked_sub(depth).map_or(0, |ahead| times[ahead].1);
            now = (now + random.between(0, mode)).max(posted + 1);
            times.push((posted, now));
        }
        assert_peak_is_exact(&times);
    });
}

#[test]
fn a_rate_that_keeps_rising_does_not_lose_the_peak() {
    let mut now = 0;
    let times = (1000..3000).rev().map(|gap| {
        now += gap;
        (now, now + 20_000)
    });
    assert_peak_is_exact(&times.collect::<Vec<_>>());
}

#[test]
fn a_deep_queue_does_not_hide_the_peak() {
    let mut state = BwState::new(
        Bw {
            tx_depth: 128,
            ..PARAMS
        },
        Role::Client,
    )
    .unwrap();
    let mut now = 0;
    state.begin(256);
    // The first half takes 1 ms for each message, and the second 3 ms.
    for id in 0..256 {
        state.next_sends(u64::MAX, now);
        now += if id < 128 { 1_000_000 } else { 3_000_000 };
        state.complete(done(id, 0), now).unwrap();
    }
    assert_eq!(state.timing().unwrap().peak, 1000 * 1000);
    state.begin(1);
    let id = state.next_sends(u64::MAX, now).start;
    state.complete(done(id, 0), now + 10_000_000).unwrap();
    assert_eq!(state.timing().unwrap().peak, 100 * 1000);
}

#[test]
fn a_brief_burst_is_the_peak() {
    let mut state = BwState::new(
        Bw {
            tx_depth: 1,
            ..PARAMS
        },
        Role::Client,
    )
    .unwrap();
    let mut now = 0;
    state.begin(800);
    for id in 0..800 {
        state.next_sends(u64::MAX, now);
        now += if (150..160).contains(&id) {
            1_000_000
        } else {
            3_000_000
        };
        state.complete(done(id, 0), now).unwrap();
    }
    assert_eq!(state.timing().unwrap().peak, 1000 * 1000);
}

#[test]
fn sends_keep_within_the_depth_and_the_credit() {
    let mut state = BwState::new(PARAMS, Role::Client).unwrap();
    state.begin(1000);
    assert_eq!(state.next_sends(10, 0), 0..10);
    assert!(state.next_sends(0, 0).is_empty());
    assert_eq!(state.next_sends(u64::MAX, 0), 10..300);
}

#[test]
fn each_send_completes_once_and_in_order() {
    let mut state = BwState::new(PARAMS, Role::Client).unwrap();
    state.begin(5);
    state.next_sends(u64::MAX, 0);
    assert!(state.complete(done(0, 0), 1).is_ok());
    for (id, fault) in [
        (0, CompletionFault::Duplicate),
        (3, CompletionFault::Skipped(2)),
        (5, CompletionFault::Stray),
    ] {
        assert_eq!(state.complete(done(id, 0), 1).unwrap_err().fault, fault);
    }
}

#[test]
fn the_receiver_follows_a_sweep() {
    let mut state = BwState::new(PARAMS, Role::Server).unwrap();
    let mut ids = state.next_receives();
    for (size, iters) in PARAMS.sizes() {
        for id in ids.by_ref().take(iters as usize) {
            assert!(state.is_expecting());
            let short = state.complete(done(id, size - 1), 0);
            assert_eq!(short.unwrap_err().fault, CompletionFault::Length(size));
            assert_eq!(state.complete(done(id, size), 0), Ok(None));
        }
    }
    assert!(!state.is_expecting() && state.receives.completed == 23 * 3);
    assert!(state.complete(done(ids.start, 8 << 20), 0).is_err());
}

#[test]
fn an_error_is_named_with_its_counts_and_outranks_a_flush() {
    let mut state = BwState::new(PARAMS, Role::Client).unwrap();
    state.begin(1000);
    for id in state.next_sends(u64::MAX, 0) {
        state.complete(done(id, 0), 1).unwrap();
    }
    state.next_sends(u64::MAX, 1);
    let mut fail = |id, status| {
        state
            .complete(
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
