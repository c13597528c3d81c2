// SPDX-License-Identifier: GPL-2.0

//! Judges the ICM addresses that each interval was the first to use.
//!
//! Intervals are alike, so after the warm-up a healthy driver uses the same addresses again. One that
//! keeps moving may be running out of them while it holds no more pages. That is only a suspicion:
//! the proof is a fall in capacity, and the end of the drift clears it.

use super::{Assessment, RunState};
use kernel::prelude::*;

/// This many intervals without a new address end a streak.
const GAP: usize = 3;

/// What one interval did.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Movement {
    /// New addresses, but for the `numbered` ones.
    pub(crate) addresses: u64,
    /// New addresses that follow from object numbers which are handed out round-robin.
    pub(crate) numbered: u64,
    /// The change in pages held.
    pub(crate) pages: i64,
}

/// A stretch of intervals after the warm-up, of which at least two had new addresses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Streak {
    /// Its first interval.
    pub(crate) start: usize,
    /// The interval after its last.
    pub(crate) end: usize,
    /// Its new addresses.
    pub(crate) addresses: u64,
    /// Its change in pages held.
    pub(crate) pages: i64,
}

impl Streak {
    /// Tells whether the drift was under way when `interval` began.
    pub(crate) fn leads_to(&self, interval: usize) -> bool {
        (self.start + 1..self.end + GAP).contains(&interval)
    }
}

/// The history of a driver's addresses.
#[derive(Default)]
pub(crate) struct Drift(KVVec<Movement>);

impl Drift {
    /// Adds an interval.
    pub(crate) fn interval(&mut self, movement: Movement) -> Result {
        Ok(self.0.push(movement, GFP_KERNEL)?)
    }

    /// Makes all the intervals so far the warm-up, whose addresses do not count.
    pub(crate) fn extend_warm_up(&mut self) {
        self.0.truncate(1);
    }

    /// Returns the intervals after the warm-up, latest first.
    fn measured(&self) -> impl Iterator<Item = (usize, &Movement)> {
        self.0.iter().enumerate().skip(1).rev()
    }

    /// Returns the latest streak, if there is ground for suspicion.
    pub(crate) fn streak(&self) -> Option<Streak> {
        let mut moving = self.measured().filter(|(_, it)| it.addresses > 0);
        let last = moving.next()?.0;
        let mut start = last;
        while let Some((earlier, _)) = moving
            .next()
            .filter(|(interval, _)| interval + GAP >= start)
        {
            start = earlier;
        }
        let intervals = self
            .0
            .get(start..=last)
            .filter(|intervals| intervals.len() > 1)?;
        Some(Streak {
            start,
            end: last + 1,
            addresses: intervals.iter().map(|it| it.addresses).sum(),
            pages: intervals.iter().map(|it| it.pages).sum(),
        })
    }

    /// Returns the new addresses after the warm-up that round-robin numbers explain.
    pub(crate) fn numbered(&self) -> u64 {
        self.measured().map(|(_, it)| it.numbered).sum()
    }

    /// Tells whether round-robin numbers have yet to come back to addresses that were seen.
    fn is_advancing(&self, state: &RunState) -> bool {
        let mut recent = self.measured().take(state.window);
        recent.any(|(_, it)| it.numbered > 0)
    }

    /// Judges the history. With `await_wrap`, the run goes on until round-robin numbers wrap.
    pub(crate) fn judge(&self, state: &RunState, await_wrap: bool) -> Assessment {
        let quiet = self.measured().take_while(|(_, it)| it.addresses == 0);
        let (quiet, measured) = (quiet.count(), self.0.len().saturating_sub(1));
        let is_still = quiet >= state.window;
        match state.is_final {
            // One interval with new addresses, and then none, is the rest of the warm-up.
            true if is_still || quiet == measured || quiet > 0 && self.streak().is_none() => {
                Assessment::Pass
            }
            false if is_still && !(await_wrap && self.is_advancing(state)) => Assessment::Pass,
            _ => state.undecided(),
        }
    }
}
