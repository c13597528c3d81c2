// SPDX-License-Identifier: GPL-2.0

//! The sizes and times that follow from the parameters of a run, and what a peer can be blamed for.

use crate::{
    cmd::traffic::model::{
        params::{Mode, Pingpong},
        BadCompletion, CompletionFault, IdleTimer,
    },
    ib::types::{Completion, Status},
    seeded::for_seeds,
};

#[test]
fn each_cq_holds_all_that_a_peer_can_steer_to_it() {
    for_seeds(500, |random| {
        let qps = random.between(1, 300) as u32;
        let params = Pingpong {
            qps,
            rounds: 1,
            size: 64,
            cqs: random.between(1, qps.into()) as u32,
            mode: Mode::Poll,
            split: random.one_in(2),
            srq: random.one_in(2),
        };
        for cq in 0..params.all_cqs() as usize {
            let [sends, receivers] = [0, 1].map(|queue| {
                (0..qps)
                    .filter(|&qp| params.cqs_of(qp)[queue] == cq)
                    .count()
            });
            let receives = if params.srq && receivers > 0 {
                qps as usize
            } else {
                receivers
            };
            assert!(sends + receives <= params.cqe() as usize, "{params:?}");
        }

        let room = random.between(0, 700) as u32;
        let fewest = (1..=qps).find(|&cqs| Pingpong { cqs, ..params }.cqe() <= room);
        assert_eq!(params.fewest_cqs(room), fewest.unwrap_or(1), "{params:?}");
    });
}

#[test]
fn only_a_count_that_rises_is_progress() {
    let mut idle_timer = IdleTimer::default();
    let caps = [[0, 0], [0, 5], [0, 5], [0, 4], [0, 5], [1, 5], [1, 5]];
    assert_eq!(
        caps.map(|counts| idle_timer.tick(counts)),
        [1, 0, 1, 2, 3, 0, 1]
    );
}

#[test]
fn a_peer_is_suspected_only_of_what_it_can_do() {
    let suspects = |fault, status| {
        let completion = Completion {
            status: Status(status),
            ..Completion::default()
        };
        let failure = BadCompletion {
            fault,
            completion,
            posted: 1,
            completed: 0,
        };
        failure.peer_could_cause()
    };
    let statuses: Vec<_> = (1..30)
        .filter(|&status| suspects(CompletionFault::Failed, status))
        .collect();
    assert_eq!(statuses, [1, 5, 7, 8, 9, 10, 11, 12, 13, 15, 16, 20]);
    assert!(suspects(CompletionFault::Length(1), 0) && suspects(CompletionFault::Extra, 0));
    assert!(![
        CompletionFault::Duplicate,
        CompletionFault::Stray,
        CompletionFault::Skipped(1)
    ]
    .into_iter()
    .any(|fault| suspects(fault, 0)));
}
