// SPDX-License-Identifier: GPL-2.0

//! Counting the completions in a ring.

use crate::drivers::internals::cq_state::count_filled;

#[test]
fn every_fill_level_is_counted() {
    for entries in [1, 2, 3, 8, 127, 128] {
        for filled in 0..=entries {
            let is_filled = |index| (index < entries).then_some(index < filled);
            assert_eq!(count_filled(entries, is_filled), Some(filled));
        }
    }
    assert_eq!(count_filled(u32::MAX, |_| Some(true)), Some(u32::MAX));
}

#[test]
fn a_ring_that_cannot_be_read_has_no_count() {
    assert_eq!(count_filled(64, |index| (index < 8).then_some(true)), None);
}
