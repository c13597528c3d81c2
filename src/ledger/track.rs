// SPDX-License-Identifier: GPL-2.0

//! The session of a track: ledgers that are kept over other consumers' work, for any length of time.
//!
//! Its user calls [`TrackSession::mark`] after each repetition of the work, or else
//! [`TrackSession::tick`] by the clock. Each such call is a round. The history has a fixed size:
//! when it is full, pairs of intervals are joined, and later ones have twice the rounds.
//!
//! Like a [`super::session::Session`], it reaches the kernel only through a [`Clock`] and the
//! ledgers, so the host tests run it as it is.

mod confirmed;
mod timeline;

use super::{
    analysis::{
        tracked::{TrackState, MAX_TRACKED_INTERVALS, MIN_PASSING_INTERVALS},
        Assessment, Merge, RunState, WINDOW,
    },
    interface::{Ledger, Levels, RunSummary},
    known_leaks::KnownLeaks,
    leaking_trials::LeakingTrials,
    plan::{Interval, Plan},
    session::{Clock, SessionLimits},
};
use crate::{
    report::{Finding, Run},
    sys::{MILLISECOND, SECOND},
};
use confirmed::ConfirmedLeaks;
use core::cell::RefCell;
use kernel::prelude::*;
use timeline::Timeline;

/// Intervals stop doubling at this length. The oldest are then dropped instead, so that a leak
/// which begins late is still found within hours.
const MAX_INTERVAL_NANOS: u64 = 1200 * SECOND;
/// The time that the function of a timer gets to finish.
const TIMER_MARGIN: u64 = SECOND;
/// How often the ledgers are read while the track settles.
const SETTLE_POLL_MS: u32 = 200;
/// A settle waits for timers for at most this many times `settle=`, or for a minute.
const MAX_SETTLE_FACTOR: u64 = 6;

/// The ledgers of a track on a machine `D`, and the intervals after which they were read.
pub(crate) struct TrackSession<D> {
    limits: SessionLimits,
    ledgers: KVec<KBox<dyn Ledger<D>>>,
    intervals: KVVec<Interval>,
    /// For each interval, the time by which its late frees will have arrived.
    matures_at: KVVec<u64>,
    rounds_per_interval: u64,
    /// The rounds of the interval that is running, and when it began.
    rounds: u64,
    interval_start: u64,
    started: u64,
    /// When the ledgers were last read.
    read_at: u64,
    marks: u64,
    has_ended: bool,
    confirmed: ConfirmedLeaks,
    timeline: Timeline,
}

impl<D> TrackSession<D> {
    /// Opens a session, and takes its first reading.
    pub(crate) fn open(
        limits: SessionLimits,
        ledgers: KVec<KBox<dyn Ledger<D>>>,
        machine: &D,
        clock: &dyn Clock,
    ) -> Result<Self> {
        let now = clock.now();
        let mut session = Self {
            limits,
            ledgers,
            intervals: KVVec::new(),
            matures_at: KVVec::new(),
            rounds_per_interval: 1,
            rounds: 0,
            interval_start: now,
            started: now,
            read_at: now,
            marks: 0,
            has_ended: false,
            confirmed: ConfirmedLeaks::default(),
            timeline: Timeline::default(),
        };
        session.begin_interval(machine)?;
        // A warm-up ends with the first mark. Without marks, nothing says when it would.
        session.end_interval(machine, clock)?;
        session.begin_interval(machine)?;
        Ok(session)
    }

    /// Returns the longest time that [`Self::settle`] takes, given `settle=`.
    pub(crate) fn max_settle_time(settle: u64) -> u64 {
        settle.saturating_mul(MAX_SETTLE_FACTOR).max(60 * SECOND)
    }

    /// Returns how many marks there have been.
    pub(crate) fn marks(&self) -> u64 {
        self.marks
    }

    /// Ends a repetition of the work. Tells whether the ledgers were read.
    pub(crate) fn mark(&mut self, machine: &D, clock: &dyn Clock) -> Result<bool> {
        self.marks += 1;
        if self.marks == 1 {
            // Whatever the clock has cut up so far was the first repetition, or came before it.
            // Within one repetition, a workload may gather all the objects that it likes.
            self.confirmed.forget_growth();
            return self.restart(machine, clock).map(|()| true);
        }
        let was_read = self.end_round(machine, clock)?;
        // Most of what is outstanding waits only for a grace period.
        if was_read && self.intervals.len() > WINDOW && self.assessment() != Assessment::Pass {
            clock.flush_rcu();
            self.read_again(machine, clock)?;
        }
        Ok(was_read)
    }

    /// Takes all the work so far as warm-up, so that the ledgers judge afresh.
    pub(crate) fn restart(&mut self, machine: &D, clock: &dyn Clock) -> Result {
        self.end_interval(machine, clock)?;
        self.merge(Merge::ALL);
        self.rounds_per_interval = 1;
        self.begin_interval(machine)
    }

    /// Marks, and tells whether the track would pass if it ended now. It waits for late frees.
    pub(crate) fn has_kept_nothing(&mut self, machine: &D, clock: &dyn Clock) -> Result<bool> {
        self.mark(machine, clock)?;
        self.has_ended = true;
        let settled = self.settle(machine, clock);
        let passes = self.assessments().all(|one| one == Assessment::Pass);
        self.has_ended = false;
        settled.map(|()| passes)
    }

    /// Ends a span of time, which counts only if nobody marks. Tells whether the ledgers were read.
    pub(crate) fn tick(&mut self, machine: &D, clock: &dyn Clock) -> Result<bool> {
        if self.marks > 0 {
            return Ok(false);
        }
        self.end_round(machine, clock)
    }

    /// Takes the last reading. The ledgers then judge by what they have.
    pub(crate) fn end(&mut self, machine: &D, clock: &dyn Clock) -> Result {
        self.has_ended = true;
        if self.marks == 0 {
            return self.end_interval(machine, clock);
        }
        // What follows the last mark is no whole repetition.
        self.read_again(machine, clock)
    }

    /// Waits until every ledger passes, or until the late frees of all intervals have arrived.
    pub(crate) fn settle(&mut self, machine: &D, clock: &dyn Clock) -> Result {
        let limit = Self::max_settle_time(self.limits.settle);
        let due = self.matures_at.iter().copied().max().unwrap_or(0);
        let deadline = due.min(clock.now().saturating_add(limit));
        let passes = |session: &Self| session.assessments().all(|one| one == Assessment::Pass);
        if passes(self) || self.intervals.len() < 2 {
            return Ok(());
        }
        clock.announce_wait(format_args!("late frees"));
        clock.poll(SETTLE_POLL_MS, &mut || {
            clock.flush_rcu();
            self.read_again(machine, clock)?;
            Ok(self.read_at >= deadline || passes(self))
        })
    }

    /// Returns the gravest assessment. It is [`Assessment::NeedSettle`] if something leaks, unless
    /// late frees make up for it.
    pub(crate) fn assessment(&self) -> Assessment {
        let assessment = self.assessments().max().unwrap_or(Assessment::Pass);
        if assessment == Assessment::Fail || !self.confirmed.is_empty() {
            return Assessment::Fail;
        }
        let matured = self.state_with(self.intervals.len());
        if self
            .ledgers()
            .any(|ledger| ledger.assess(&matured) == Assessment::Fail)
        {
            return Assessment::NeedSettle;
        }
        assessment
    }

    /// Tells whether there have been enough intervals for a pass to be settled.
    pub(crate) fn could_pass(&self) -> bool {
        self.intervals.len() >= MIN_PASSING_INTERVALS
    }

    /// Tells whether a ledger has no room to go on.
    pub(crate) fn is_full(&self) -> bool {
        // The budget does not apply, since the track is not what takes the memory.
        self.ledgers().any(|ledger| ledger.must_stop(u64::MAX))
    }

    /// Writes the results so far into `run`, and calls `announce` with each leak that is new.
    pub(crate) fn report(&mut self, run: &mut Run, announce: &dyn Fn(&Finding)) -> Result {
        let proved_leaks = RefCell::new(KVVec::new());
        let summary = RunSummary {
            state: self.state(),
            plan: &Plan::TRACKED,
            intervals: &self.intervals,
            unfinished_work: None,
            leaking_trials: &LeakingTrials::default(),
            known_leaks: &KnownLeaks::default(),
            is_final_report: false,
            proved_leaks: Some(&proved_leaks),
        };
        run.facts.set("marks", self.marks)?;
        run.facts
            .set("tracked_ms", (self.read_at - self.started) / MILLISECOND)?;
        if self.has_ended && self.intervals.len() < 2 {
            run.mark_inconclusive("the first repetition is warm-up, and there was no other")?;
        }
        for ledger in self.ledgers() {
            ledger.report_totals(&summary, run)?;
            ledger.report_findings(&summary, run)?;
        }
        run.facts.set("timeline", self.timeline.rows())?;

        let ledgers = &self.ledgers;
        let held = |source| ledgers.iter().find_map(|ledger| ledger.held(source));
        self.confirmed
            .update(proved_leaks.into_inner(), &held, announce)?;
        self.confirmed.report(run)
    }

    /// Takes the ledgers out of a session that has ended.
    pub(crate) fn take_ledgers(&mut self) -> KVec<KBox<dyn Ledger<D>>> {
        core::mem::take(&mut self.ledgers)
    }

    fn ledgers(&self) -> impl Iterator<Item = &dyn Ledger<D>> {
        self.ledgers.iter().map(|ledger| &**ledger)
    }

    fn assessments(&self) -> impl Iterator<Item = Assessment> + '_ {
        let state = self.state();
        self.ledgers().map(move |ledger| ledger.assess(&state))
    }

    fn state(&self) -> RunState {
        let is_mature = |time: &&u64| **time <= self.read_at;
        self.state_with(self.matures_at.iter().take_while(is_mature).count())
    }

    /// Returns the state by which the ledgers judge, if so many intervals are `mature`.
    fn state_with(&self, mature: usize) -> RunState {
        let mut tracked = TrackState {
            has_marks: self.marks > 0,
            nanos: self
                .intervals
                .iter()
                .skip(1)
                .map(|interval| interval.nanos)
                .sum(),
            mature,
            ..TrackState::default()
        };
        for ledger in self.ledgers() {
            ledger.add_track_state(&mut tracked);
        }
        RunState {
            window: WINDOW,
            is_settled: false,
            is_final: self.has_ended,
            foreign_objects: 0,
            repetitions: self.marks,
            can_fill: false,
            has_pending_work: false,
            tracked: Some(tracked),
        }
    }

    fn end_round(&mut self, machine: &D, clock: &dyn Clock) -> Result<bool> {
        self.rounds += 1;
        if self.rounds < self.rounds_per_interval {
            return Ok(false);
        }
        self.end_interval(machine, clock)?;
        if self.intervals.len() == MAX_TRACKED_INTERVALS {
            if self
                .intervals
                .last()
                .is_some_and(|last| last.nanos < MAX_INTERVAL_NANOS)
            {
                self.merge(Merge::Pairs);
                self.rounds_per_interval = self.rounds_per_interval.saturating_mul(2);
            } else {
                self.merge(Merge::IntoWarmUp(1));
            }
        }
        self.begin_interval(machine).map(|()| true)
    }

    fn begin_interval(&mut self, machine: &D) -> Result {
        let index = self.intervals.len();
        let mut ledgers = self.ledgers.iter_mut();
        ledgers.try_for_each(|ledger| ledger.begin_interval(machine, index))
    }

    fn end_interval(&mut self, machine: &D, clock: &dyn Clock) -> Result {
        let now = clock.now();
        let seconds = |time: u64| (time - self.started) / SECOND;
        let rounds = core::mem::take(&mut self.rounds).max(1);
        let interval = Interval {
            rounds,
            // Rates are for each repetition, or else for each second.
            objects: match self.marks {
                0 => seconds(now) - seconds(self.interval_start),
                _ => rounds,
            },
            nanos: now - self.interval_start,
            ..Interval::default()
        };
        self.intervals.push(interval, GFP_KERNEL)?;
        self.interval_start = now;
        self.read_at = now;

        let mut delay = self.limits.settle;
        for ledger in self.ledgers() {
            if let Some(work) = ledger.pending_work(u64::MAX)? {
                delay = delay.max(work.due_in.saturating_add(TIMER_MARGIN));
            }
        }
        self.matures_at
            .push(now.saturating_add(delay), GFP_KERNEL)?;

        // Each ledger goes by what those before it have just read.
        for index in 0..self.ledgers.len() {
            let state = self.state();
            if let Some(ledger) = self.ledgers.get_mut(index) {
                ledger.end_interval(machine, interval.objects, &state)?;
            }
        }
        let mut levels = Levels::default();
        self.ledgers()
            .for_each(|ledger| ledger.add_levels(&mut levels));
        self.timeline.add(now - self.started, self.marks, levels)
    }

    /// Reads the ledgers for what has been given back since the last interval.
    fn read_again(&mut self, machine: &D, clock: &dyn Clock) -> Result {
        self.read_at = clock.now();
        let mut ledgers = self.ledgers.iter_mut();
        ledgers.try_for_each(|ledger| ledger.read_idle(machine).map(drop))
    }

    fn merge(&mut self, merge: Merge) {
        merge.fold(&mut self.intervals, |sum, later| sum.append(&later));
        merge.fold(&mut self.matures_at, |time, later| *time = later.max(*time));
        for ledger in self.ledgers.iter_mut() {
            ledger.merge_intervals(merge);
        }
    }
}
