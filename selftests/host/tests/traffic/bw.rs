// SPDX-License-Identifier: GPL-2.0

//! The state of `bw`.

use std::collections::{HashMap, VecDeque};

use crate::{
    cmd::traffic::model::{
        bw::{split_id, BwState, SizeStats},
        params::{Bw, Op, MAX_BW_SIZE},
        peak::PeakRate,
        CompletionFault, Role,
    },
    ib::types::{Completion, Status},
    report::{Format, Report, Run},
    seeded::for_seeds,
};

const PARAMS: Bw = Bw {
    op: Op::Send,
    qps: 1,
    size: MAX_BW_SIZE,
    sweep: true,
    iters: 3,
    duration: None,
    capped: false,
    tx_depth: 300,
    rx_depth: 300,
    cqe: 600,
    bidir: false,
    inline: 0,
    verify: false,
};

fn new_state(params: Bw, role: Role) -> BwState {
    BwState::new(params, role, u32::MAX).unwrap()
}

fn done(id: u64, bytes: u32) -> Completion {
    Completion {
        id,
        bytes,
        ..Completion::default()
    }
}

#[test]
fn the_figures_are_those_of_the_clock() {
    let mut state = new_state(
        Bw {
            tx_depth: 1,
            ..PARAMS
        },
        Role::Client,
    );
    let mut now = 5;
    state.begin(80);
    // The first half takes 1 ms for each MiB, and the second 3 ms.
    while state.timing().is_none() {
        let id = state.next_sends(now).unwrap().start;
        let latency = if id < 40 { 1_000_000 } else { 3_000_000 };
        now += latency;
        assert_eq!(state.complete(done(id, 0), now), Ok(Some(latency)));
    }
    let mut row = SizeStats::new(1 << 20, 1).unwrap();
    row.add([state.timing(), None]);
    assert_eq!(row.average().to_string(), "500");
    assert_eq!(state.timing().unwrap().peak, 1000 * 1000);
    row.add([state.timing(); 2]);
    assert_eq!(row.average().to_string(), "1000");
    let mut report = Report::default();
    let mut run = Run::new("", "").unwrap();
    run.facts = row.record().unwrap();
    report.add(run).unwrap();
    report.format = Format::Json;
    assert!(report.to_string().contains(r#""average_gbit_s": 8.39,"#));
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
    let mut state = new_state(
        Bw {
            tx_depth: 128,
            ..PARAMS
        },
        Role::Client,
    );
    let mut now = 0;
    state.begin(256);
    // The first half takes 1 ms for each message, and the second 3 ms.
    for id in 0..256 {
        state.next_sends(now);
        now += if id < 128 { 1_000_000 } else { 3_000_000 };
        state.complete(done(id, 0), now).unwrap();
    }
    assert_eq!(state.timing().unwrap().peak, 1000 * 1000);
    state.begin(1);
    let id = state.next_sends(now).unwrap().start;
    state.complete(done(id, 0), now + 10_000_000).unwrap();
    assert_eq!(state.timing().unwrap().peak, 100 * 1000);
}

#[test]
fn a_brief_burst_is_the_peak() {
    let mut state = new_state(
        Bw {
            tx_depth: 1,
            ..PARAMS
        },
        Role::Client,
    );
    let mut now = 0;
    state.begin(800);
    for id in 0..800 {
        state.next_sends(now);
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
    let mut state = new_state(PARAMS, Role::Client);
    state.begin(1000);
    state.set_credit(10);
    assert_eq!(state.next_sends(0), Some(0..10));
    assert_eq!(state.next_sends(0), None);
    state.set_credit(u64::MAX);
    assert_eq!(state.next_sends(0), Some(10..300));
}

#[test]
fn each_send_completes_once_and_in_order() {
    let mut state = new_state(PARAMS, Role::Client);
    state.begin(5);
    state.next_sends(0);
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
    let mut state = new_state(PARAMS, Role::Server);
    let mut ids = state.fill_receives(0).unwrap();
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
    let mut state = new_state(PARAMS, Role::Client);
    state.begin(1000);
    for id in state.next_sends(0).unwrap() {
        state.complete(done(id, 0), 1).unwrap();
    }
    state.next_sends(1);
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

/// Two sides on a device that completes the requests of each QP in order, and QPs in any order.
#[test]
fn many_qps_send_everything_and_overwrite_nothing_unchecked() {
    for_seeds(300, |random| {
        let params = Bw {
            op: random.pick(&[Op::Send, Op::Write]),
            qps: random.between(1, 9) as u32,
            size: 8,
            iters: random.between(1, 30) as u32,
            tx_depth: random.between(1, 6) as u32,
            rx_depth: random.between(1, 6) as u32,
            verify: true,
            ..PARAMS
        };
        let burst = random.between(1, 20);
        let uses_credits = random.one_in(2);
        let mut sender = BwState::new(params, Role::Client, burst as u32).unwrap();
        let mut receiver = new_state(params, Role::Server);
        let qps = params.qps as usize;
        let mut receives: Vec<VecDeque<u64>> = (0..params.qps)
            .map(|qp| receiver.fill_receives(qp).unwrap().collect())
            .collect();
        let mut sends = vec![VecDeque::new(); qps];
        let mut arrivals = VecDeque::new();
        let mut unchecked = HashMap::new();
        let mut credit = params.rx_depth.into();

        for (size, iters) in params.sizes() {
            sender.begin(iters);
            let mut steps = 0;
            while sender.timing().is_none() || !arrivals.is_empty() {
                steps += 1;
                assert!(steps < 100_000, "stuck: {params:?}");
                sender.set_credit(if uses_credits { credit } else { u64::MAX });
                for id in sender.next_sends(0).into_iter().flatten() {
                    let (qp, number) = split_id(id);
                    // A WRITE can land as soon as it is posted.
                    let [source, sink] = params.offsets(qp, number);
                    assert!(source != sink && sink + u64::from(size) <= params.buffer_bytes());
                    assert_eq!(unchecked.insert(sink, id), None, "{params:?}");
                    sends[qp as usize].push_back(id);
                }
                assert!(sender.sends.outstanding() <= burst);
                assert!(sends
                    .iter()
                    .all(|queue| queue.len() <= params.tx_depth as usize));

                let qp = random.below(qps);
                assert!(!uses_credits || sends[qp].len() <= receives[qp].len());
                if !sends[qp].is_empty() && !receives[qp].is_empty() {
                    let id = sends[qp].pop_front().unwrap();
                    assert!(sender.complete(done(id, 0), 1).is_ok());
                    arrivals.push_back(receives[qp].pop_front().unwrap());
                }
                if random.one_in(4) && !arrivals.is_empty() {
                    let id = arrivals.pop_front().unwrap();
                    let (qp, number) = split_id(id);
                    let bytes = if params.notifies() { 0 } else { size };
                    assert_eq!(receiver.complete(done(id, bytes), 1), Ok(None));
                    assert_eq!(receiver.arrived_size(qp), Some(size));
                    assert!(unchecked.remove(&params.offsets(qp, number)[1]).is_some());
                    receives[qp as usize].extend(receiver.next_receives().unwrap());
                    credit = receiver.next_credit(credit).unwrap_or(credit);
                }
            }
            let messages = sender.timing().unwrap().messages;
            assert_eq!(messages, u64::from(iters * params.qps));
        }
        assert!(!receiver.is_expecting() && unchecked.is_empty());
    });
}

#[test]
fn a_stall_names_the_qp_that_is_stuck() {
    let mut state = new_state(Bw { qps: 3, ..PARAMS }, Role::Client);
    state.begin(2);
    while let Some(ids) = state.next_sends(0) {
        for id in ids.filter(|&id| split_id(id) != (1, 1)) {
            state.complete(done(id, 0), 1).unwrap();
        }
    }
    let (qp, counts) = state.slowest_qp().unwrap();
    assert_eq!((qp, counts.sends.posted, counts.sends.completed), (1, 2, 1));
    let of_no_qp = state.complete(done(3 << 42, 0), 1).unwrap_err();
    assert_eq!(of_no_qp.fault, CompletionFault::Stray);
}

#[test]
fn a_duration_ends_by_the_clock_and_the_receiver_learns_the_count() {
    let params = Bw {
        size: 64,
        sweep: false,
        duration: Some(2),
        tx_depth: 1,
        ..PARAMS
    };
    let mut sender = new_state(params, Role::Client);
    let mut now = 7_000_000_000;
    sender.begin(params.iters);
    while let Some(ids) = sender.next_sends(now) {
        assert_eq!(sender.timing(), None);
        now += 100_000_000;
        sender.complete(done(ids.start, 0), now).unwrap();
    }
    let timing = sender.timing().unwrap();
    assert_eq!((timing.messages, timing.nanos), (20, 2_000_000_000));

    for (claimed, is_expecting) in [
        (21, Ok(true)),
        (20, Ok(false)),
        (19, Err(CompletionFault::Extra)),
    ] {
        let mut receiver = new_state(params, Role::Server);
        for id in receiver.fill_receives(0).unwrap().take(20) {
            receiver.complete(done(id, 64), 0).unwrap();
        }
        assert!(receiver.is_expecting());
        let result = receiver.expect(claimed).map_err(|failure| failure.fault);
        assert_eq!(result.map(|()| receiver.is_expecting()), is_expecting);
    }
}
