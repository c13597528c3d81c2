// SPDX-License-Identifier: GPL-2.0

//! Judges a counter that other consumers of the device move too.
//!
//! Nothing says who moved it, so the evidence is timing: growth is the run's if it comes with the
//! intervals, stops while the run is idle, and comes again with the next intervals.

use super::{cache_fill::SMALL_CACHE, Assessment, Merge, Readings, RunState, GROWING_INTERVALS};
use kernel::prelude::*;

/// Others are taken to add at most this many times as much in an interval as they did in a wait.
/// A wait is longer than an interval, so all of this is a margin.
const NOISE_MARGIN: u64 = 3;

/// The history of one counter.
pub(crate) struct Gauge {
    initial: i64,
    readings: Readings,
    /// The most that the counter has risen while the run was idle, which others must have caused.
    idle_rise: u64,
    per_foreign_object: u64,
    /// Whether the latest cache fill is for this counter.
    is_being_filled: bool,
}

impl Gauge {
    /// Starts from the reading before the first interval.
    ///
    /// One object of another consumer can raise the counter by at most `per_foreign_object`.
    pub(crate) fn new(initial: i64, per_foreign_object: u64) -> Self {
        Self {
            initial,
            readings: Readings::default(),
            idle_rise: 0,
            per_foreign_object,
            is_being_filled: false,
        }
    }

    /// Starts again from `initial`.
    pub(crate) fn restart(&mut self, initial: i64) {
        *self = Self::new(initial, self.per_foreign_object);
    }

    /// Adds the reading at the end of an interval.
    pub(crate) fn interval(&mut self, value: i64) -> Result {
        self.readings.push(value)
    }

    /// Adds a reading taken while idle, and tells whether it is the lowest since the last interval.
    pub(crate) fn idle(&mut self, value: i64) -> bool {
        let lowest = self.readings.latest().unwrap_or(value);
        self.idle_rise = self.idle_rise.max(rise(lowest, value));
        self.readings.revise(value);
        value < lowest
    }

    /// Records that the run has settled since the last interval.
    pub(crate) fn settle(&mut self) {
        self.readings.settle();
    }

    /// Remembers, by the counter's `assessment`, whether the cache fill that starts is for it.
    pub(crate) fn begin_cache_fill(&mut self, assessment: Assessment) {
        self.is_being_filled = assessment == Assessment::NeedFill;
    }

    /// Returns the entries that a reading of `value` stands for, if the counter is being filled.
    pub(crate) fn cache_entries(&self, value: i64) -> Option<u64> {
        self.is_being_filled.then(|| rise(self.initial, value))
    }

    /// Joins intervals.
    pub(crate) fn merge(&mut self, merge: Merge) {
        self.readings.merge(merge);
    }

    /// Returns the number of intervals.
    pub(crate) fn intervals(&self) -> usize {
        self.readings.intervals()
    }

    /// Returns the change from before the first interval to the end of `interval`.
    pub(crate) fn change_after(&self, interval: usize) -> Option<i64> {
        Some(self.readings.after(interval)?.saturating_sub(self.initial))
    }

    /// Returns the change from before the first interval to now.
    pub(crate) fn change(&self) -> i64 {
        let latest = self.readings.latest();
        latest.map_or(0, |latest| latest.saturating_sub(self.initial))
    }

    /// Returns the first interval with a reliable reading, and the growth since that.
    ///
    /// A track takes no reliable readings, and goes by the end of its warm-up.
    pub(crate) fn growth(&self) -> (usize, u64) {
        let reliable = self.readings.reliable().next();
        let since = reliable.map_or(0, |reading| reading.interval);
        let readings = self.readings.after(since).zip(self.readings.latest());
        (
            since,
            readings.map_or(0, |(first, latest)| rise(first, latest)),
        )
    }

    /// Tells whether nothing else was seen to move the counter, which could hide a slow leak.
    pub(crate) fn is_undisturbed(&self) -> bool {
        // Growth that never fell back is the run's own warm-up, if the counter passes.
        let only_warmed_up = self.change() > 0 && !self.readings.has_fallen();
        self.idle_rise == 0 && (self.change() == 0 || only_warmed_up)
    }

    /// Tells whether other consumers could account for the growth.
    pub(crate) fn others_could_explain(&self, state: &RunState) -> bool {
        // The latest span is the least likely to include a cache that is filling.
        let (intervals, growth) = match self.readings.settled_spans().next() {
            Some(span) => (span.intervals(), span.growth().max(0) as u64),
            None => {
                let (since, growth) = self.growth();
                (self.readings.intervals() - since, growth)
            }
        };
        // What others did during the intervals is estimated in two ways: from what they did while
        // the run was idle, and from the objects that they have gained.
        let by_noise = self
            .idle_rise
            .saturating_mul(NOISE_MARGIN * intervals as u64);
        let by_objects = state
            .foreign_objects
            .saturating_mul(self.per_foreign_object);
        let by_others = by_noise.max(by_objects);
        by_others > 0 && growth <= by_others
    }

    /// Judges the counter.
    pub(crate) fn judge(&self, state: &RunState) -> Assessment {
        let readings = &self.readings;
        if let Some(tracked) = state.tracked {
            return tracked.judge_totals(readings.values(), SMALL_CACHE, state);
        }
        let intervals = readings.intervals();
        if self.is_back_at_start(state) || self.has_stopped_growing(state) {
            return Assessment::Pass;
        }

        if !state.is_settled {
            // Settling is slow, so it waits until more intervals alone cannot give a pass: the
            // counter has grown often, or no new reading is reliable, or the run is already long.
            let is_worth_settling = readings.rises() >= GROWING_INTERVALS
                || readings.has_fallen()
                || intervals > 4 * GROWING_INTERVALS;
            return if state.is_final || is_worth_settling && intervals > GROWING_INTERVALS {
                Assessment::NeedSettle
            } else {
                Assessment::NeedMore
            };
        }

        // Every reading of a counter that has never fallen is reliable, so even growth is enough.
        let grows_steadily = !readings.has_fallen()
            && readings.grows_evenly()
            && state.grew_often_enough(readings.rises(), intervals);
        // Another consumer may have stopped just as the run did. It is unlikely to do so twice.
        let latest_span = readings.settled_spans().next();
        let grew_again = latest_span.is_some_and(|span| span.growth() > 0);
        let is_ours = grows_steadily && (grew_again || state.is_final)
            || readings.rises_across_settles(state);
        if !is_ours || self.others_could_explain(state) {
            return state.undecided();
        }
        state.judge_steady_growth(self.change().max(0).unsigned_abs(), SMALL_CACHE)
    }

    /// Tells whether the counter is no higher than before the run, after enough intervals.
    fn is_back_at_start(&self, state: &RunState) -> bool {
        let readings = &self.readings;
        let has_run_enough = state.is_final || state.window_after(readings.intervals()).is_some();
        // What others gave back during the warm-up can make up for a leak that is still growing.
        let may_hide_leak = self.change() < 0 && readings.latest() > readings.after(0);
        has_run_enough && self.change() <= 0 && !may_hide_leak
    }

    /// Tells whether the counter is where it was at least a window ago.
    fn has_stopped_growing(&self, state: &RunState) -> bool {
        let readings = &self.readings;
        let intervals = readings.intervals();
        let Some((window, latest)) = state.window_after(intervals).zip(readings.latest()) else {
            return false;
        };
        // With late frees a rise says nothing, so it is no reason to ask for more clean intervals.
        let clean_intervals = if readings.has_fallen() {
            window
        } else {
            state.clean_intervals_needed(window, readings.rises())
        };
        let mut reliable = readings.reliable();
        let earlier = reliable.rfind(|reading| reading.interval + clean_intervals < intervals);
        earlier.is_some_and(|earlier| state.has_stopped_growing(earlier.value, latest))
    }
}

/// Returns by how much `to` is above `from`, or 0.
fn rise(from: i64, to: i64) -> u64 {
    to.saturating_sub(from).max(0).unsigned_abs()
}
