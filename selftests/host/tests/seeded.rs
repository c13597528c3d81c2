// SPDX-License-Identifier: GPL-2.0

//! Random cases that are the same in every run.

use crate::util::random::Random;
use std::{env, panic};

/// Calls `case` with the generators of `count` seeds, and names the seed if it panics.
pub(crate) fn for_seeds(count: u64, mut case: impl FnMut(&mut Random)) {
    let effort = env::var("RDMASTRESS_EFFORT").map_or(1, |it| it.parse().unwrap());
    for seed in 0..count * effort {
        let case = panic::AssertUnwindSafe(|| case(&mut Random::new(seed)));
        assert!(panic::catch_unwind(case).is_ok(), "with seed {seed}");
    }
}

impl Random {
    /// Returns one of `choices`.
    pub(crate) fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// Returns a number from `least` to `most`.
    pub(crate) fn between(&mut self, least: u64, most: u64) -> u64 {
        let bits = self.bits();
        let choices = (most - least).checked_add(1);
        least + choices.map_or(bits, |choices| bits % choices)
    }

    /// Returns true once in `times`.
    pub(crate) fn one_in(&mut self, times: u64) -> bool {
        self.bits() % times == 0
    }

    /// Returns a number of any magnitude, often a power of two or next to one.
    pub(crate) fn magnitude(&mut self) -> u64 {
        let shift = self.below(64);
        let choices = [self.bits() >> shift, 1 << shift, u64::MAX >> shift];
        match self.one_in(2) {
            true => choices[0],
            false => self.pick(&choices).saturating_sub(self.between(0, 1)),
        }
    }
}
