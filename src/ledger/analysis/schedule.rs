// SPDX-License-Identifier: GPL-2.0

//! Cuts a run into intervals, and decides what follows each.

use super::{Assessment, Stage};

/// The most intervals in a run.
pub(crate) const MAX_INTERVALS: usize = 512;
/// A fixed number of rounds is cut into at most this many intervals...
const MAX_FIXED_INTERVALS: u64 = 128;
/// ...and into at least this many, if there are that many rounds.
const MIN_FIXED_INTERVALS: u64 = 12;
/// Intervals in a row without growth that clear a suspect.
const WINDOW: usize = 3;
/// How often a run settles before it gives up.
const MAX_SETTLES: usize = 4;

/// What to do next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Step {
    /// Run an interval of this many rounds.
    Interval(u64),
    /// Stand idle until late frees have arrived.
    Settle,
    /// Write the report.
    Conclude,
}

/// The course of one run.
#[derive(Debug)]
pub(crate) struct Schedule {
    rounds_per_interval: u64,
    /// Rounds still to run, if their number is fixed.
    remaining: Option<u64>,
    window: usize,
    /// The intervals, with a warm-up of any length as one.
    intervals: usize,
    /// The intervals that were merged into the warm-up.
    merged: usize,
    repetitions: u64,
    settles: usize,
    settled_after: Option<usize>,
    ended: bool,
    may_fill: bool,
    stops_at_fault: bool,
}

impl Schedule {
    /// Plans for rounds of `count` objects, with about `interval_objects` objects in an interval.
    pub(crate) fn new(count: u64, rounds: Option<u64>, interval_objects: u64) -> Self {
        let ideal = interval_objects.div_ceil(count.max(1)).max(1);
        let rounds_per_interval = rounds.map_or(ideal, |rounds| {
            let longest = rounds / MIN_FIXED_INTERVALS;
            ideal
                .min(longest)
                .max(rounds.div_ceil(MAX_FIXED_INTERVALS))
                .max(1)
        });
        // Whoever asks for a long run is after a rare leak, so the window grows with it.
        let fixed_intervals = rounds.map_or(0, |rounds| rounds / rounds_per_interval);
        Self {
            rounds_per_interval,
            remaining: rounds,
            window: WINDOW.max(fixed_intervals as usize / 4),
            intervals: 0,
            merged: 0,
            repetitions: 0,
            settles: 0,
            settled_after: None,
            ended: false,
            may_fill: rounds.is_none(),
            stops_at_fault: rounds.is_none(),
        }
    }

    /// Lets one interval without growth clear a suspect, for intervals that fill the device.
    pub(crate) fn brief(self) -> Self {
        Self {
            window: 1,
            may_fill: false,
            ..self
        }
    }

    /// Has the run go on after a fault, until the other judges can tell too.
    pub(crate) fn outlast_faults(&mut self) {
        self.stops_at_fault = false;
    }

    /// Returns the present moment, for a judge.
    pub(crate) fn stage(&self, foreign: u64) -> Stage {
        let can_run = !self.ended
            && self.remaining != Some(0)
            && self.merged + self.intervals < MAX_INTERVALS;
        let gave_up = self.remaining.is_none() && self.settles >= MAX_SETTLES;
        Stage {
            window: self.window,
            settled: self.settled_after == Some(self.intervals),
            last: !can_run || gave_up,
            foreign,
            repetitions: self.repetitions,
            can_fill: can_run && self.may_fill,
            has_pending_work: false,
        }
    }

    /// Returns the rounds that it takes to clear a suspect.
    pub(crate) fn window_rounds(&self) -> u64 {
        self.rounds_per_interval.saturating_mul(self.window as u64)
    }

    /// Makes all the intervals so far the warm-up.
    pub(crate) fn extend_warm_up(&mut self) {
        self.merged += self.intervals.saturating_sub(1);
        self.intervals = self.intervals.min(1);
        self.settles = 0;
        self.settled_after = None;
    }

    /// Records an interval of `rounds`, which did each piece of the work `repetitions` times.
    pub(crate) fn interval_done(&mut self, rounds: u64, repetitions: u64) {
        self.intervals += 1;
        self.repetitions = self.repetitions.saturating_add(repetitions);
        self.remaining = self.remaining.map(|left| left.saturating_sub(rounds));
    }

    /// Records that the run has settled.
    pub(crate) fn settle_done(&mut self) {
        self.settles += 1;
        self.settled_after = Some(self.intervals);
    }

    /// Allows no more intervals.
    pub(crate) fn end(&mut self) {
        self.ended = true;
    }

    /// Tells whether fewer rounds were run than were asked for.
    pub(crate) fn is_cut_short(&self) -> bool {
        self.remaining > Some(0)
    }

    /// Tells whether this is a moment at which the run could end.
    pub(crate) fn could_end(&self) -> bool {
        self.stage(0).last || self.remaining.is_none() && self.intervals > self.window
    }

    /// Tells whether the run could end after a further interval of `rounds`.
    pub(crate) fn could_end_after(&self, rounds: u64) -> bool {
        match self.remaining {
            Some(left) => left <= rounds,
            None => self.intervals >= self.window,
        }
    }

    /// Chooses the next step, given the gravest standing of any ledger.
    ///
    /// Call [`Self::end`] first if that is [`Assessment::Fail`] and [`Self::stops_at_fault`].
    pub(crate) fn next(&self, assessment: Assessment) -> Step {
        let stage = self.stage(0);
        // Intervals are cheap and settling is slow, so each pause is twice as long as the one before.
        let pause = || self.window << self.settles.saturating_sub(1);
        let rested =
            |interval: usize| self.settles < MAX_SETTLES && self.intervals >= interval + pause();
        let may_settle = !stage.settled && (stage.last || self.settled_after.is_none_or(rested));
        match assessment {
            Assessment::NeedSettle if may_settle => Step::Settle,
            _ if stage.last => Step::Conclude,
            Assessment::Pass | Assessment::Inconclusive if self.could_end() => Step::Conclude,
            // The last interval takes the odd rounds too, since a short interval would prove little.
            _ => Step::Interval(match self.remaining {
                Some(left) if left < 2 * self.rounds_per_interval => left,
                _ => self.rounds_per_interval,
            }),
        }
    }

    /// Tells whether the run ends once a fault is confirmed, since a faulty driver keeps what it
    /// leaks. A fixed number of rounds overrides that.
    pub(crate) fn stops_at_fault(&self) -> bool {
        self.stops_at_fault
    }
}
