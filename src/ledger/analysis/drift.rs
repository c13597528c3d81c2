// SPDX-License-Identifier: GPL-2.0

//! Judges the ICM addresses that each interval was the first to use.
//!
//! Intervals are alike, so after the warm-up a healthy driver uses the same addresses again. One
//! that keeps moving may be running out of them while it holds no more pages. Such drift is no
//! fault by itself: a fall in capacity proves one, and the run passes if the drift ends.

use super::{Assessment, RunState};
use kernel::prelude::*;

/// This many intervals without a new address end a [`DriftSpan`].
const MAX_GAP: usize = 3;

/// What one interval did.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct AddressUsage {
    /// New addresses, apart from the `numbered` ones.
    pub(crate) addresses: u64,
    /// New addresses that follow from object numbers which are handed out round-robin.
    pub(crate) numbered: u64,
    /// The change in pages held.
    pub(crate) pages: i64,
}

/// A series of intervals after the warm-up, of which at least two had new addresses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DriftSpan {
    /// Its first interval.
    pub(crate) start: usize,
    /// The interval after its last.
    pub(crate) end: usize,
    /// Its new addresses.
    pub(crate) addresses: u64,
    /// Its change in pages held.
    pub(crate) pages: i64,
}

impl DriftSpan {
    /// Tells whether the drift was under way when `interval` began.
    pub(crate) fn leads_to(&self, interval: usize) -> bool {
        (self.start + 1..self.end + MAX_GAP).contains(&interval)
    }
}

/// The history of a driver's addresses.
#[derive(Default)]
pub(crate) struct Drift {
    intervals: KVVec<AddressUsage>,
}

impl Drift {
    /// Adds an interval.
    pub(crate) fn interval(&mut self, usage: AddressUsage) -> Result {
        Ok(self.intervals.push(usage, GFP_KERNEL)?)
    }

    /// Makes all the intervals so far the warm-up, whose addresses do not count.
    pub(crate) fn extend_warm_up(&mut self) {
        self.intervals.truncate(1);
    }

    /// Returns the intervals after the warm-up, latest first.
    fn measured(&self) -> impl Iterator<Item = (usize, &AddressUsage)> {
        self.intervals.iter().enumerate().skip(1).rev()
    }

    /// Returns the latest span of drift, if there has been one.
    pub(crate) fn latest_span(&self) -> Option<DriftSpan> {
        let mut moving = self.measured().filter(|(_, usage)| usage.addresses > 0);
        let (last, _) = moving.next()?;
        let mut start = last;
        while let Some((earlier, _)) = moving
            .next()
            .filter(|(interval, _)| interval + MAX_GAP >= start)
        {
            start = earlier;
        }
        let intervals = self
            .intervals
            .get(start..=last)
            .filter(|intervals| intervals.len() > 1)?;
        Some(DriftSpan {
            start,
            end: last + 1,
            addresses: intervals.iter().map(|usage| usage.addresses).sum(),
            pages: intervals.iter().map(|usage| usage.pages).sum(),
        })
    }

    /// Returns the new addresses after the warm-up that round-robin numbers explain.
    pub(crate) fn numbered(&self) -> u64 {
        self.measured().map(|(_, usage)| usage.numbered).sum()
    }

    /// Tells whether round-robin numbers have yet to come back to addresses that were seen.
    fn is_advancing(&self, state: &RunState) -> bool {
        let mut recent = self.measured().take(state.window);
        recent.any(|(_, usage)| usage.numbered > 0)
    }

    /// Judges the history. With `await_wrap`, the run goes on until round-robin numbers wrap.
    pub(crate) fn judge(&self, state: &RunState, await_wrap: bool) -> Assessment {
        let quiet = self
            .measured()
            .take_while(|(_, usage)| usage.addresses == 0)
            .count();
        let has_stopped = quiet >= state.window;
        let passes = if state.is_final {
            let never_moved = quiet == self.measured().count();
            // One interval with new addresses, and then none, is the rest of the warm-up.
            let was_warm_up = quiet > 0 && self.latest_span().is_none();
            has_stopped || never_moved || was_warm_up
        } else {
            has_stopped && !(await_wrap && self.is_advancing(state))
        };
        if passes {
            Assessment::Pass
        } else {
            state.undecided()
        }
    }
}
