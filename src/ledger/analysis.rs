// SPDX-License-Identifier: GPL-2.0

//! From figures taken between rounds to a judgement.
//!
//! The unit of judgement is the *lap*: one round, or as many short rounds as it takes to cycle a
//! fair number of objects. The first lap is warm-up, and nothing is ever accused for it.
//!
//! Nothing is accused either until the run has *settled*, that is, stood idle for long enough for
//! late frees to arrive. Settling is slow, so a judge asks for it by answering
//! [`Standing::Ripe`], and a healthy driver is usually cleared without it. What still grows then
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

/// Laps that must show growth before a run that could go on calls it a leak.
const PROOF: usize = 6;
/// Laps that must show growth, with none that does not, when no more can be run.
const LEAST_PROOF: usize = 3;
/// The most windows without growth that are asked of a suspect that has grown before.
const PATIENCE: usize = 4;

/// What the figures so far say. A later variant outranks an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Standing {
    /// Nothing is wrong.
    Clear,
    /// It cannot be told, and more laps will not help.
    Unclear,
    /// More laps are needed.
    Open,
    /// The run must settle before it can be told.
    Ripe,
    /// It grows as a leak does, but so does a cache that is not full yet.
    Filling,
    /// There is a fault.
    Faulty,
}

/// The moment at which a judge is asked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stage {
    /// How many laps in a row without growth clear a suspect.
    pub(crate) window: usize,
    /// Whether the run has settled since its last lap.
    pub(crate) settled: bool,
    /// Whether there will be no more laps.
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
    /// Returns the window that applies after `laps`, or `None` if they are too few to clear anyone.
    pub(crate) fn window_after(&self, laps: usize) -> Option<usize> {
        let measured = laps.saturating_sub(1);
        (measured >= self.window || self.last && measured > 0).then(|| self.window.min(measured))
    }

    /// Revises the `standing` after `laps` of a suspect that another run has proved to leak.
    ///
    /// It is worth neither more laps nor settling, and so cannot be accused.
    pub(crate) fn given_proof(&self, standing: Standing, laps: usize) -> Standing {
        match standing {
            Standing::Clear => Standing::Clear,
            _ if self.last || self.window_after(laps).is_some() => Standing::Unclear,
            _ => Standing::Open,
        }
    }

    /// Returns how many laps without growth clear a suspect that has grown in `growing` laps.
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
    fn accuse(&self, entries: u64, cache: u64) -> Standing {
        let filled = entries.max(self.repetitions);
        if self.has_pending_work {
            Standing::Unclear
        } else if self.can_fill && filled <= cache {
            Standing::Filling
        } else if filled > fill::SMALL_CACHE {
            Standing::Faulty
        } else {
            self.undecided()
        }
    }

    /// Returns the answer of a judge who cannot tell yet.
    fn undecided(&self) -> Standing {
        match self.last {
            true => Standing::Unclear,
            false => Standing::Open,
        }
    }

    /// Tells whether growth in `growing` of `laps` is enough to accuse.
    fn proves(&self, growing: usize, laps: usize) -> bool {
        growing >= PROOF || self.last && growing >= LEAST_PROOF && growing + 1 == laps
    }
}
