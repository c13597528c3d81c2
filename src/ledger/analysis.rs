// SPDX-License-Identifier: GPL-2.0

//! Judges the figures that the ledgers read. Nothing here calls the kernel.
//!
//! The ledgers are read after each *interval*: one round, or as many short rounds as it takes to
//! cycle a fair number of objects. Every object is destroyed by then, so whatever an interval has
//! left behind is a leak, or else one of these:
//!
//! - **One-time set-up.** The first interval is the *warm-up*, and never counts as growth.
//! - **A late free.** No leak is reported until the run has *settled*, that is, been idle for long
//!   enough for late frees to arrive. That is slow, so it is done only when a judge answers
//!   [`Assessment::NeedSettle`]. A healthy driver usually passes without it.
//! - **A cache.** What still grows has to outgrow any plausible cache; see [`cache_fill`].
//! - **Another consumer's growth.** See [`gauge`], and [`RunState::foreign_objects`].
//!
//! To pass is easier: it takes a *window*, which is a few intervals in a row without growth.
//!
//! A track has no say in its work, and so is judged by the rules of [`tracked`].

pub(crate) mod cache_fill;
pub(crate) mod capacity;
pub(crate) mod drift;
pub(crate) mod gauge;
mod merge;
pub(crate) mod numbers;
mod readings;
pub(crate) mod resizes;
pub(crate) mod schedule;
pub(crate) mod shortage;
pub(crate) mod survivors;
pub(crate) mod takers;
pub(crate) mod tracked;
pub(crate) mod trend;

pub(crate) use merge::Merge;
pub(crate) use readings::Readings;

/// The intervals in a row without growth that make a pass.
pub(crate) const WINDOW: usize = 3;
/// The intervals that must show growth before a run that could go on reports a leak.
const GROWING_INTERVALS: usize = 6;
/// The same when no more intervals can be run, provided that every interval has shown growth.
const MIN_GROWING_INTERVALS: usize = 3;
/// The most windows without growth that are asked of something that has grown before.
const MAX_CLEAN_WINDOWS: usize = 4;

/// What the figures so far say. A later variant outranks an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Assessment {
    /// Nothing is wrong.
    Pass,
    /// There is no verdict, and more intervals will not give one.
    Inconclusive,
    /// More intervals are needed.
    NeedMore,
    /// The run must settle first.
    NeedSettle,
    /// Something grows as a leak does, but so does a cache that is not full yet.
    NeedFill,
    /// There is a fault.
    Fail,
}

/// The state of the run when a judge is asked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RunState {
    /// How many intervals in a row without growth make a pass.
    pub(crate) window: usize,
    /// Whether the run has settled since its last interval.
    pub(crate) is_settled: bool,
    /// Whether there will be no more intervals.
    pub(crate) is_final: bool,
    /// How many objects other consumers of the device have gained during the run.
    pub(crate) foreign_objects: u64,
    /// How often the run has repeated each piece of its work.
    pub(crate) repetitions: u64,
    /// Whether the run may go on to fill a cache.
    pub(crate) can_fill: bool,
    /// Whether work that the run queued is due too late to be waited for.
    pub(crate) has_pending_work: bool,
    /// What else there is to know, if the run is a track.
    pub(crate) tracked: Option<tracked::TrackState>,
}

impl RunState {
    /// Returns the window that applies after `intervals`, or `None` if they are too few for a pass.
    ///
    /// A run that cannot go on makes do with the intervals that it has after the warm-up.
    pub(crate) fn window_after(&self, intervals: usize) -> Option<usize> {
        let measured = intervals.saturating_sub(1);
        let has_enough = measured >= self.window || self.is_final && measured > 0;
        has_enough.then(|| self.window.min(measured))
    }

    /// Revises the `assessment`, after `intervals`, of a leak that another run has reported.
    ///
    /// A second proof would take as long as the first, so the run only sees whether it passes in
    /// the first window.
    pub(crate) fn for_known_leak(&self, assessment: Assessment, intervals: usize) -> Assessment {
        if assessment == Assessment::Pass {
            Assessment::Pass
        } else if self.is_final || self.window_after(intervals).is_some() {
            Assessment::Inconclusive
        } else {
            Assessment::NeedMore
        }
    }

    /// Returns how many intervals without growth make a pass, after growth in `growing` intervals.
    ///
    /// A leak that strikes at random misses a window now and then. So each interval that has grown
    /// asks for one more window, as long as the run can go on.
    fn clean_intervals_needed(&self, window: usize, growing: usize) -> usize {
        if self.is_final {
            window
        } else {
            window * MAX_CLEAN_WINDOWS.min(growing + 1)
        }
    }

    /// Tells whether a total that went from `earlier` to `now` has stopped growing.
    ///
    /// A pool that shrinks can hide a leak, so a fall is accepted only if the run cannot go on.
    fn has_stopped_growing(&self, earlier: i64, now: i64) -> bool {
        now == earlier || now < earlier && self.is_final
    }

    /// Judges steady growth to `entries`, by something that could be a cache of `max_entries`.
    fn judge_steady_growth(&self, entries: u64, max_entries: u64) -> Assessment {
        // Each repetition offers a cache an entry. So a cache would be full after that many, even
        // if a rare leak has kept only a few entries by then.
        let offered = entries.max(self.repetitions);
        if self.has_pending_work {
            // That work may yet free it all.
            Assessment::Inconclusive
        } else if self.can_fill && offered <= max_entries {
            Assessment::NeedFill
        } else if offered > cache_fill::SMALL_CACHE {
            Assessment::Fail
        } else {
            self.undecided()
        }
    }

    /// Returns the answer of a judge that has no verdict yet.
    pub(crate) fn undecided(&self) -> Assessment {
        if self.is_final {
            Assessment::Inconclusive
        } else {
            Assessment::NeedMore
        }
    }

    /// Tells whether growth in `growing` of `intervals` is too frequent to be one-time set-up.
    fn grew_often_enough(&self, growing: usize, intervals: usize) -> bool {
        let always_grew = growing + 1 == intervals;
        growing >= GROWING_INTERVALS
            || self.is_final && always_grew && growing >= MIN_GROWING_INTERVALS
    }
}
