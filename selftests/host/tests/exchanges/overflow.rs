// SPDX-License-Identifier: GPL-2.0

//! The judge of a deliberate overrun.

use crate::{
    cmd::overrun::model::{Outcome, Overflow},
    seeded::for_seeds,
};

#[test]
fn each_way_to_handle_a_full_cq_is_told_apart() {
    for (kept, spurious, events, outcome) in [
        (31, 0, 2, Outcome::Reported),
        // A CQ that has overrun may refuse to be polled.
        (0, 0, 1, Outcome::Reported),
        (31, 0, 0, Outcome::Silent),
        // A ring that has wrapped gives some entries twice.
        (8, 23, 0, Outcome::Silent),
        (70, 0, 1, Outcome::FalseAlarm),
        (70, 0, 0, Outcome::Missed),
        (30, 0, 0, Outcome::Missed),
    ] {
        let counts = Overflow {
            entries: 31,
            owed: 70,
            kept,
            spurious,
            events,
        };
        assert_eq!(counts.outcome(), outcome, "{counts:?}");
        assert_eq!(counts.lost(), 70 - kept);
    }
}

#[test]
fn only_a_loss_with_an_event_passes() {
    for_seeds(1000, |random| {
        let [entries, owed, kept, spurious, events] =
            [(); 5].map(|()| random.pick(&[0, 1, 31, 70, u64::MAX]));
        let counts = Overflow {
            entries,
            owed,
            kept,
            spurious,
            events,
        };
        let passes = counts.outcome() == Outcome::Reported;
        assert_eq!(passes, kept < owed && events > 0, "{counts:?}");
    });
}
