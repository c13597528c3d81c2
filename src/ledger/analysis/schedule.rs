// SPDX-License-Identifier: GPL-2.0

//! Cuts a run into intervals, and decides what follows each.

use super::{Assessment, RunState, WINDOW};

/// The most intervals in a run.
pub(crate) const MAX_INTERVALS: usize = 512;
/// A fixed number of rounds is cut into at most this many intervals...
const MAX_FIXED_INTERVALS: u64 = 128;
/// ...and into at least this many, if there are that many rounds.
const MIN_FIXED_INTERVALS: u64 = 12;
/// How often a run settles before it gives up.
const MAX_SETTLES: usize = 4;

/// What a run does next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum NextStep {
    /// Run an interval of this many rounds.
    Work(u64),
    /// The same, in order to fill what may be a cache. Only the work that adds to it matters.
    FillCache(u64),
    /// Stay idle until late frees have arrived.
    Settle,
    /// Close the session.
    Done,
}

/// The intervals and settles of one run.
#[derive(Debug)]
pub(crate) struct Schedule {
    rounds_per_interval: u64,
    /// Rounds still to run, if their number is fixed.
    remaining_rounds: Option<u64>,
    window: usize,
    /// The intervals, with a warm-up of any length as one.
    intervals: usize,
    /// The intervals that were merged into the warm-up.
    merged_intervals: usize,
    repetitions: u64,
    settles: usize,
    /// The number of intervals when the run last settled.
    settled_after: Option<usize>,
    has_ended: bool,
    may_fill: bool,
    stops_at_fault: bool,
}

impl Schedule {
    /// Plans for rounds of `count` objects, with about `interval_objects` objects in an interval.
    ///
    /// A fixed number of `rounds` is run as it is: no more to fill a cache, and no fewer at a fault.
    pub(crate) fn new(count: u64, rounds: Option<u64>, interval_objects: u64) -> Self {
        let ideal = interval_objects.div_ceil(count.max(1)).max(1);
        let rounds_per_interval = rounds.map_or(ideal, |rounds| {
            let longest = rounds / MIN_FIXED_INTERVALS;
            let shortest = rounds.div_ceil(MAX_FIXED_INTERVALS).max(1);
            ideal.min(longest).max(shortest)
        });
        // Whoever asks for a long run is after a rare leak, so the window grows with it.
        let fixed_intervals = rounds.map_or(0, |rounds| rounds / rounds_per_interval);
        Self {
            rounds_per_interval,
            remaining_rounds: rounds,
            window: WINDOW.max(fixed_intervals as usize / 4),
            intervals: 0,
            merged_intervals: 0,
            repetitions: 0,
            settles: 0,
            settled_after: None,
            has_ended: false,
            may_fill: rounds.is_none(),
            stops_at_fault: rounds.is_none(),
        }
    }

    /// Lets one interval without growth pass, and rules out cache fills.
    ///
    /// Rounds that take all of a device's objects are slow, and lock other consumers out.
    pub(crate) fn shorten_for_exhaustion(&mut self) {
        self.window = 1;
        self.may_fill = false;
    }

    /// Has the run go on after a fault, until the other judges have a verdict too.
    pub(crate) fn continue_after_fault(&mut self) {
        self.stops_at_fault = false;
    }

    /// Tells whether the run is to end once a fault is confirmed.
    pub(crate) fn stops_at_fault(&self) -> bool {
        self.stops_at_fault
    }

    /// Returns the state of the run, as far as the schedule knows it.
    pub(crate) fn state(&self) -> RunState {
        let can_run = !self.has_ended
            && self.remaining_rounds != Some(0)
            && self.merged_intervals + self.intervals < MAX_INTERVALS;
        let has_given_up = self.remaining_rounds.is_none() && self.settles >= MAX_SETTLES;
        RunState {
            window: self.window,
            is_settled: self.settled_after == Some(self.intervals),
            is_final: !can_run || has_given_up,
            foreign_objects: 0,
            repetitions: self.repetitions,
            can_fill: can_run && self.may_fill,
            has_pending_work: false,
            tracked: None,
        }
    }

    /// Returns the rounds in a window.
    pub(crate) fn window_rounds(&self) -> u64 {
        self.rounds_per_interval.saturating_mul(self.window as u64)
    }

    /// Merges all the intervals so far into the warm-up.
    pub(crate) fn extend_warm_up(&mut self) {
        self.merged_intervals += self.intervals.saturating_sub(1);
        self.intervals = self.intervals.min(1);
        self.settles = 0;
        self.settled_after = None;
    }

    /// Records an interval of `rounds`, which did each piece of the work `repetitions` times.
    pub(crate) fn interval_done(&mut self, rounds: u64, repetitions: u64) {
        self.intervals += 1;
        self.repetitions = self.repetitions.saturating_add(repetitions);
        if let Some(remaining) = &mut self.remaining_rounds {
            *remaining = remaining.saturating_sub(rounds);
        }
    }

    /// Records that the run has settled.
    pub(crate) fn settle_done(&mut self) {
        self.settles += 1;
        self.settled_after = Some(self.intervals);
    }

    /// Allows no more intervals.
    pub(crate) fn end(&mut self) {
        self.has_ended = true;
    }

    /// Tells whether fewer rounds were run than were asked for.
    pub(crate) fn is_cut_short(&self) -> bool {
        self.remaining_rounds > Some(0)
    }

    /// Tells whether the run would end now if every ledger passed.
    pub(crate) fn could_end(&self) -> bool {
        self.state().is_final || self.remaining_rounds.is_none() && self.intervals > self.window
    }

    /// Tells whether the run could end after a further interval of `rounds`.
    pub(crate) fn could_end_after(&self, rounds: u64) -> bool {
        match self.remaining_rounds {
            Some(remaining) => remaining <= rounds,
            None => self.intervals >= self.window,
        }
    }

    /// Chooses the next step outside a cache fill, given the gravest `need` of any ledger.
    pub(crate) fn next(&self, need: Assessment) -> NextStep {
        let state = self.state();
        let may_settle = !state.is_settled && (state.is_final || self.is_settle_due());
        match need {
            Assessment::NeedSettle if may_settle => NextStep::Settle,
            _ if state.is_final => NextStep::Done,
            Assessment::Pass | Assessment::Inconclusive if self.could_end() => NextStep::Done,
            // The last interval takes the odd rounds too, since a short one would prove little.
            _ => NextStep::Work(match self.remaining_rounds {
                Some(remaining) if remaining < 2 * self.rounds_per_interval => remaining,
                _ => self.rounds_per_interval,
            }),
        }
    }

    /// Tells whether enough intervals have been run since the last settle for another.
    fn is_settle_due(&self) -> bool {
        // Intervals are cheap and settling is slow, so each gap is twice as long as the last.
        let gap = || self.window << self.settles.saturating_sub(1);
        self.settled_after
            .is_none_or(|last| self.settles < MAX_SETTLES && self.intervals >= last + gap())
    }
}
