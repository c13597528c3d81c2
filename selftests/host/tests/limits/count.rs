// SPDX-License-Identifier: GPL-2.0

//! The judgement of rounds that take all they can get.

use crate::ledger::analysis::{
    capacity::Capacity,
    schedule::{NextStep, Schedule},
    Assessment,
};

/// Returns the assessment at the end, and how many of `grants` it took.
fn judge(grants: &[u64]) -> (Assessment, usize) {
    let mut capacity = Capacity::open_ended();
    let mut schedule = Schedule::new(1, None, 1);
    schedule.shorten_for_exhaustion();
    let mut intervals = 0;
    loop {
        let assessment = capacity.judge(&schedule.state(), None);
        match schedule.next(assessment) {
            _ if assessment == Assessment::Fail => return (assessment, intervals),
            NextStep::Done => return (assessment, intervals),
            NextStep::Settle => {
                capacity.settle();
                schedule.settle_done();
            }
            NextStep::Work(rounds) | NextStep::FillCache(rounds) => {
                capacity
                    .interval(grants[intervals.min(grants.len() - 1)])
                    .unwrap();
                schedule.interval_done(rounds, rounds);
                intervals += 1;
            }
        }
    }
}

#[test]
fn two_equal_counts_are_enough() {
    assert_eq!(judge(&[500, 500]), (Assessment::Pass, 2));
}

#[test]
fn capacity_is_lost_only_if_it_stays_away_after_a_wait() {
    assert_eq!(judge(&[500, 499, 499]).0, Assessment::Fail);
    assert_eq!(judge(&[500, 400, 500]).0, Assessment::Pass);
}
