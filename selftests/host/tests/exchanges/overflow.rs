// SPDX-License-Identifier: GPL-2.0

//! The judge of a deliberate overrun.

use crate::{
    cmd::overrun::model::{OverrunCounts, OverrunResult},
    seeded::for_seeds,
};

#[test]
fn each_way_to_handle_a_full_cq_is_told_apart() {
    for (kept, spurious, events, result) in [
        (31, 0, 2, OverrunResult::Reported),
        // A CQ that has overrun may refuse to be polled.
        (0, 0, 1, OverrunResult::Reported),
        (31, 0, 0, OverrunResult::Unreported),
        // A ring that has wrapped gives some entries twice.
        (8, 23, 0, OverrunResult::Unreported),
        (70, 0, 1, OverrunResult::FalseAlarm),
        (70, 0, 0, OverrunResult::NoOverrun),
        (30, 0, 0, OverrunResult::NoOverrun),
    ] {
        let counts = OverrunCounts {
            entries: 31,
            owed: 70,
            kept,
            spurious,
            events,
        };
        assert_eq!(counts.result(), result, "{counts:?}");
        assert_eq!(counts.lost(), 70 - kept);
    }
}

#[test]
fn only_a_loss_with_an_event_passes() {
    for_seeds(1000, |random| {
        let [entries, owed, kept, spurious, events] =
            [(); 5].map(|()| random.pick(&[0, 1, 31, 70, u64::MAX]));
        let counts = OverrunCounts {
            entries,
            owed,
            kept,
            spurious,
            events,
        };
        let passes = counts.result() == OverrunResult::Reported;
        assert_eq!(passes, kept < owed && events > 0, "{counts:?}");
    });
}
