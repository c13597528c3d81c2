// SPDX-License-Identifier: GPL-2.0

//! Whatever the judges answer, a schedule ends.

use crate::{
    ledger::analysis::{
        schedule::{Schedule, Step, MAX_LAPS},
        Standing::{Clear, Open, Ripe, Unclear},
    },
    seeded::for_seeds,
};

#[test]
fn every_schedule_ends_and_runs_the_rounds_that_were_asked_for() {
    for_seeds(3000, |random| {
        let count = 1 + random.magnitude() % (1 << 24);
        let asked = 1 + random.magnitude() % 1_000_000_000;
        let asked = random.one_in(2).then_some(asked);
        let answers = [0; 2].map(|_| random.pick(&[Clear, Unclear, Open, Ripe]));
        let mut schedule = Schedule::new(count, asked, random.pick(&[128, 4096]));

        let (mut rounds, mut laps, mut settles) = (0, 0, 0);
        loop {
            let (answer, stage) = (random.pick(&answers), schedule.stage(0));
            match schedule.next(answer) {
                Step::Lap(more) => {
                    assert!(more > 0 && !stage.last);
                    schedule.lap_done(more, more);
                    (rounds, laps) = (rounds + more, laps + 1);
                }
                Step::Settle => {
                    assert!(answer == Ripe && !stage.settled);
                    schedule.settle_done();
                    settles += 1;
                }
                Step::Conclude => {
                    assert!(answer != Ripe || stage.settled);
                    assert!(stage.last || answer < Open && laps > stage.window);
                    break;
                }
            }
            assert!(laps <= MAX_LAPS && settles <= 5);
        }
        assert!(asked.is_none_or(|asked| asked == rounds));
        assert!(!schedule.is_cut_short());
    });
}
