// SPDX-License-Identifier: GPL-2.0

//! The judgement of rounds that take all they can get.

use crate::ledger::analysis::{
    capacity::Capacity,
    schedule::{Schedule, Step},
    Standing,
};

/// Returns the standing at the end, and how many of `grants` it took.
fn judge(grants: &[u64]) -> (Standing, usize) {
    let (mut capacity, mut schedule) = (Capacity::open_ended(), Schedule::new(1, None, 1).brief());
    let mut laps = 0;
    loop {
        let standing = capacity.judge(&schedule.stage(0), None);
        match schedule.next(standing) {
            _ if standing == Standing::Faulty => return (standing, laps),
            Step::Conclude => return (standing, laps),
            Step::Settle => {
                capacity.settle();
                schedule.settle_done();
            }
            Step::Lap(rounds) => {
                capacity.lap(grants[laps.min(grants.len() - 1)]).unwrap();
                schedule.lap_done(rounds, rounds);
                laps += 1;
            }
        }
    }
}

#[test]
fn two_equal_counts_are_enough() {
    assert_eq!(judge(&[500, 500]), (Standing::Clear, 2));
}

#[test]
fn capacity_is_lost_only_if_it_stays_away_after_a_wait() {
    assert_eq!(judge(&[500, 499, 499]).0, Standing::Faulty);
    assert_eq!(judge(&[500, 400, 500]).0, Standing::Clear);
}
