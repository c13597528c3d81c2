// SPDX-License-Identifier: GPL-2.0

//! From figures taken between rounds to a judgement.
//!
//! The unit of judgement is the *interval*: one round, or as many short rounds as it takes to cycle a
//! fair number of objects. The first interval is warm-up, and nothing is ever accused for it.
//!
//! Nothing is accused either until the run has *settled*, that is, stood idle for long enough for
//! late frees to arrive. Settling is slow, so a judge asks for it by answering
//! [`Assessment::NeedSettle`], and a healthy driver is usually cleared without it. What still grows then
//! has to outgrow any plausible cache; see [`fill`].

pub(crate) mod capacity;
pub(crate) mod drift;
pub(crate) mod fill;
pub(crate) mod gauge;
mod levels;
pub(crate) mod numbers;
pub(crate) mod schedule;
pub(crate) mod shortage;
pub(crate) mod survivors;

pub(crate) use levels::Levels;

/// Intervals that must show growth before a run that could go on calls it a leak.
const PROOF: usize = 6;
/// Intervals that must show growth, with none that does not, when no more can be run.
const MIN_PROOF: usize = 3;
/// The most windows without growth that are asked of a suspect that has grown before.
const PATIENCE: usize = 4;

/// What the figures so far say. A later variant outranks an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Assessment {
    /// Nothing is wrong.
    Pass,
    /// It cannot be told, and more intervals will not help.
    Inconclusive,
    /// More intervals are needed.
    NeedMore,
    /// The run must settle before it can be told.
    NeedSettle,
    /// It grows as a leak does, but so does a cache that is not full yet.
    NeedFill,
    /// There is a fault.
    Fail,
}

/// The moment at which a judge is asked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stage {
    /// How many intervals in a row without growth clear a suspect.
    pub(crate) window: usize,
    /// Whether the run has settled since its last interval.
    pub(crate) settled: bool,
    /// Whether there will be no more intervals.
    pub(crate) last: bool,
    /// How many objects other consumers of the device have gained during the run.
    pub(crate) foreign: u64,
    /// How often the run has repeated each piece of its work.
    pub(crate) repetitions: u64,
    /// Whether the run may go on to fill a cache.
    pub(crate) can_fill: bool,
    /// Whether work that the run queued is due too late to be waited for.
    pub(crate) has_pending_work: bool,
}

impl Stage {
    /// Returns the window that applies after `intervals`, or `None` if they are too few to clear anyone.
    pub(crate) fn window_after(&self, intervals: usize) -> Option<usize> {
        let measured = intervals.saturating_sub(1);
        (measured >= self.window || self.last && measured > 0).then(|| self.window.min(measured))
    }

    /// Revises the `assessment` after `intervals` of a suspect that another run has proved to leak.
    ///
    /// It is worth neither more intervals nor settling, and so cannot be accused.
    pub(crate) fn given_proof(&self, assessment: Assessment, intervals: usize) -> Assessment {
        match assessment {
            Assessment::Pass => Assessment::Pass,
            _ if self.last || self.window_after(intervals).is_some() => Assessment::Inconclusive,
            _ => Assessment::NeedMore,
        }
    }

    /// Returns how many intervals without growth clear a suspect that has grown in `growing` intervals.
    ///
    /// A leak at random spares a window now and then, so each earlier growth asks for one more.
    fn probation(&self, window: usize, growing: usize) -> usize {
        match self.last {
            true => window,
            false => window * PATIENCE.min(growing + 1),
        }
    }

    /// Tells whether a total that went from `base` to `now` has stopped growing.
    ///
    /// A fall can hide a leak, so it has to do only when there is no time left to look again.
    fn is_level(&self, base: i64, now: i64) -> bool {
        now == base || now < base && self.last
    }

    /// Judges steady growth to `entries`, by something that could be a cache of up to `cache`.
    ///
    /// Each repetition offers a cache an entry, so a rare leak is proved by the repetitions.
    fn accuse(&self, entries: u64, cache: u64) -> Assessment {
        let filled = entries.max(self.repetitions);
        if self.has_pending_work {
            Assessment::Inconclusive
        } else if self.can_fill && filled <= cache {
            Assessment::NeedFill
        } else if filled > fill::SMALL_CACHE {
            Assessment::Fail
        } else {
            self.undecided()
        }
    }

    /// Returns the answer of a judge who cannot tell yet.
    fn undecided(&self) -> Assessment {
        match self.last {
            true => Assessment::Inconclusive,
            false => Assessment::NeedMore,
        }
    }

    /// Tells whether growth in `growing` of `intervals` is enough to accuse.
    fn proves(&self, growing: usize, intervals: usize) -> bool {
        growing >= PROOF || self.last && growing >= MIN_PROOF && growing + 1 == intervals
    }
}
