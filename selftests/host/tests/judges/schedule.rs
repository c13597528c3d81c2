// SPDX-License-Identifier: GPL-2.0

//! Whatever the judges answer, a schedule ends.

use crate::{
    ledger::analysis::{
        schedule::{NextStep, Schedule, MAX_INTERVALS},
        Assessment::{Inconclusive, NeedMore, NeedSettle, Pass},
    },
    seeded::for_seeds,
};

#[test]
fn every_schedule_ends_and_runs_the_rounds_that_were_asked_for() {
    for_seeds(3000, |random| {
        let count = 1 + random.magnitude() % (1 << 24);
        let asked = 1 + random.magnitude() % 1_000_000_000;
        let asked = random.one_in(2).then_some(asked);
        let answers = [0; 2].map(|_| random.pick(&[Pass, Inconclusive, NeedMore, NeedSettle]));
        let mut schedule = Schedule::new(count, asked, random.pick(&[128, 4096]));

        let mut rounds = 0;
        let mut intervals = 0;
        let mut settles = 0;
        loop {
            let answer = random.pick(&answers);
            let state = schedule.state();
            match schedule.next(answer) {
                NextStep::Work(more) => {
                    assert!(more > 0 && !state.is_final);
                    schedule.interval_done(more, more);
                    rounds += more;
                    intervals += 1;
                }
                NextStep::FillCache(_) => panic!("only a session starts a cache fill"),
                NextStep::Settle => {
                    assert!(answer == NeedSettle && !state.is_settled);
                    schedule.settle_done();
                    settles += 1;
                }
                NextStep::Done => {
                    assert!(answer != NeedSettle || state.is_settled);
                    assert!(state.is_final || answer < NeedMore && intervals > state.window);
                    break;
                }
            }
            assert!(intervals <= MAX_INTERVALS && settles <= 5);
        }
        assert!(asked.is_none_or(|asked| asked == rounds));
        assert!(!schedule.is_cut_short());
    });
}
