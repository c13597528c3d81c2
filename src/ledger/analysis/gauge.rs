// SPDX-License-Identifier: GPL-2.0

//! Judges a counter that other users of the device move too.
//!
//! Nothing says who moved it, so the evidence is timing: growth is ours if it comes with our intervals,
//! stops when we stand idle, and comes again with the next intervals.

use super::{
    fill::{Suspects, SMALL_CACHE},
    Assessment, Levels, Stage, PROOF,
};
use kernel::prelude::*;

/// The history of one counter.
pub(crate) struct Gauge {
    initial: i64,
    levels: Levels,
    idle_rise: u64,
    per_object: u64,
    is_suspect: bool,
}

impl Gauge {
    /// Starts from the reading before the first interval.
    ///
    /// One object of another consumer can raise the counter by at most `per_object`.
    pub(crate) fn new(initial: i64, per_object: u64) -> Self {
        Self {
            initial,
            levels: Levels::default(),
            idle_rise: 0,
            per_object,
            is_suspect: false,
        }
    }

    /// Starts again from `initial`.
    pub(crate) fn restart(&mut self, initial: i64) {
        *self = Self::new(initial, self.per_object);
    }

    /// Makes all the intervals so far the warm-up.
    pub(crate) fn extend_warm_up(&mut self) {
        self.levels.merge();
    }

    /// Remembers whether the fill that is about to start is for this counter.
    pub(crate) fn mark(&mut self, assessment: Assessment) {
        self.is_suspect = assessment == Assessment::NeedFill;
    }

    /// Adds the counter, which reads `value` now, to `suspects` if it was marked as one.
    pub(crate) fn add_to(&self, suspects: &mut Suspects, value: i64) {
        if self.is_suspect {
            suspects.add(self.rise_to(value), SMALL_CACHE);
        }
    }

    fn rise_to(&self, value: i64) -> u64 {
        value.saturating_sub(self.initial).max(0).unsigned_abs()
    }

    /// Tells whether nothing else was seen to move the counter, which could hide a slow leak.
    pub(crate) fn is_exact(&self) -> bool {
        self.idle_rise == 0 && (self.change() == 0 || self.change() > 0 && !self.levels.is_late())
    }

    /// Adds the reading at the end of an interval.
    pub(crate) fn interval(&mut self, value: i64) -> Result {
        self.levels.push(value)
    }

    /// Adds a reading taken while idle, and tells whether it is the lowest since the last interval.
    pub(crate) fn idle(&mut self, value: i64) -> bool {
        let lowest = self.levels.now().unwrap_or(value);
        let rise = value.saturating_sub(lowest).max(0).unsigned_abs();
        self.idle_rise = self.idle_rise.max(rise);
        self.levels.revise(value);
        value < lowest
    }

    /// Records that the run has settled since the last interval.
    pub(crate) fn settle(&mut self) {
        self.levels.settle();
    }

    /// Returns the change from before the first interval to the end of `interval`.
    pub(crate) fn change_after(&self, interval: usize) -> Option<i64> {
        Some(self.levels.after(interval)?.saturating_sub(self.initial))
    }

    /// Returns the change from before the first interval to now.
    pub(crate) fn change(&self) -> i64 {
        self.levels
            .now()
            .map_or(0, |now| now.saturating_sub(self.initial))
    }

    /// Returns the first interval that can be believed, and the growth since it ended.
    pub(crate) fn growth(&self) -> (usize, u64) {
        let now = self.levels.now().unwrap_or(self.initial);
        let (interval, base) = self.levels.trusted().next().unwrap_or((0, now));
        (interval, now.saturating_sub(base).max(0).unsigned_abs())
    }

    /// Tells whether other users could account for the growth.
    pub(crate) fn is_shared(&self, stage: &Stage) -> bool {
        // The latest stretch is the least likely to include a cache that is filling.
        let (since, growth) = self.growth();
        let (intervals, growth) = match self.levels.stretches().next() {
            Some([from, to]) => (to.0 - from.0, to.1.saturating_sub(from.1).max(0) as u64),
            None => (self.levels.intervals() - since, growth),
        };
        // A wait lasts at least as long as an interval, so others add no more in an interval than in a wait.
        let unseen = self.idle_rise.saturating_mul(3 * intervals as u64);
        let others = unseen.max(stage.foreign.saturating_mul(self.per_object));
        others > 0 && growth <= others
    }

    /// Judges the counter.
    pub(crate) fn judge(&self, stage: &Stage) -> Assessment {
        let (levels, intervals) = (&self.levels, self.levels.intervals());
        let window = stage.window_after(intervals);
        // What others gave back during the warm-up can make up for a leak that is still growing.
        let has_risen = self.change() < 0 && levels.now() > levels.after(0);
        if self.change() <= 0 && !has_risen && (window.is_some() || stage.last) {
            return Assessment::Pass;
        }
        if let Some((window, now)) = window.zip(levels.now()) {
            let span = match levels.is_late() {
                true => window,
                false => stage.probation(window, levels.rises()),
            };
            let base = levels
                .trusted()
                .rfind(|&(interval, _)| interval + span < intervals);
            if base.is_some_and(|(_, base)| stage.is_level(base, now)) {
                return Assessment::Pass;
            }
        }
        if !stage.settled {
            let suspect = levels.rises() >= PROOF || levels.is_late() || intervals > 4 * PROOF;
            return match stage.last || suspect && intervals > PROOF {
                true => Assessment::NeedSettle,
                false => Assessment::NeedMore,
            };
        }

        // The readings of a counter that falls say nothing unless they were taken after settling.
        let stretch = levels.stretches().next();
        let repeats = stretch.is_some_and(|[from, to]| to.1 > from.1);
        let plain =
            !levels.is_late() && levels.is_even() && stage.proves(levels.rises(), intervals);
        let proved = plain && (repeats || stage.last) || levels.climbs(stage);
        if !proved || self.is_shared(stage) {
            return stage.undecided();
        }
        stage.accuse(self.change().max(0).unsigned_abs(), SMALL_CACHE)
    }
}
