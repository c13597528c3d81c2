// SPDX-License-Identifier: GPL-2.0

//! Whatever the judges answer, a schedule ends.

use crate::{
    ledger::analysis::{
        schedule::{Schedule, Step, MAX_INTERVALS},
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

        let (mut rounds, mut intervals, mut settles) = (0, 0, 0);
        loop {
            let (answer, stage) = (random.pick(&answers), schedule.stage(0));
            match schedule.next(answer) {
                Step::Interval(more) => {
                    assert!(more > 0 && !stage.last);
                    schedule.interval_done(more, more);
                    (rounds, intervals) = (rounds + more, intervals + 1);
                }
                Step::Settle => {
                    assert!(answer == NeedSettle && !stage.settled);
                    schedule.settle_done();
                    settles += 1;
                }
                Step::Conclude => {
                    assert!(answer != NeedSettle || stage.settled);
                    assert!(stage.last || answer < NeedMore && intervals > stage.window);
                    break;
                }
            }
            assert!(intervals <= MAX_INTERVALS && settles <= 5);
        }
        assert!(asked.is_none_or(|asked| asked == rounds));
        assert!(!schedule.is_cut_short());
    });
}
