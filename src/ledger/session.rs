// SPDX-License-Identifier: GPL-2.0

//! A session: the ledgers of one run, and the decision of what the run does next.
//!
//! A session never calls the work. Its user opens it, follows [`Session::next`] until that says
//! [`NextStep::Done`], and closes it:
//!
//! - For [`NextStep::Work`] and [`NextStep::FillCache`], do the rounds and call [`Session::mark`].
//! - For [`NextStep::Settle`], call [`Session::settle`].
//!
//! It reaches the kernel only through a [`Clock`], the [`DeviceCounts`] and the ledgers, so the
//! host tests run it as it is.

mod report;
mod wait;

use super::{
    analysis::{
        cache_fill::{CacheFill, CacheSizes, FillProgress},
        capacity::Capacity,
        schedule::{NextStep, Schedule},
        shortage::{is_adapter_shortage_errno, Evidence},
        Assessment, Merge, Readings, RunState,
    },
    interface::{Ledger, PossibleCache},
    known_leaks::KnownLeaks,
    leaking_trials::{LeakingTrials, Trial},
    plan::{Interval, Plan, Workload},
};
use crate::{
    ib::types::Object,
    report::{Finding, Record},
    sys::compat::{ECONNABORTED, ECONNREFUSED, ECONNRESET, EHOSTUNREACH, ENETUNREACH},
};
use core::fmt;
use kernel::prelude::*;
use wait::QueuedWorkWaits;

/// The errors that come from the network or from a silent adapter, and not from a shortage.
const UNANSWERED: [Error; 6] = [
    ETIMEDOUT,
    ECONNABORTED,
    ECONNREFUSED,
    ECONNRESET,
    EHOSTUNREACH,
    ENETUNREACH,
];

/// How a session tells the time and waits.
pub(crate) trait Clock {
    /// Returns the time in nanoseconds.
    fn now(&self) -> u64;

    /// Calls `is_done` every `period_ms` until it returns true. Fails if the run is to end.
    fn poll(&self, period_ms: u32, is_done: &mut dyn FnMut() -> Result<bool>) -> Result;

    /// Waits for the RCU callbacks that are queued.
    fn flush_rcu(&self);

    /// Tells the user what a long wait is for.
    fn announce_wait(&self, purpose: fmt::Arguments<'_>);
}

/// What a session reads from the device itself.
pub(crate) trait DeviceCounts {
    /// Returns how many objects of all types exist, over all consumers.
    fn all_objects(&self) -> u64;

    /// Returns how many of `object` exist, over all consumers.
    fn objects_of(&self, object: Object) -> u64;

    /// Returns how many of `object` the device says can exist, if it says.
    fn advertised(&self, object: Object) -> Option<u64>;

    /// Tells whether one of the run's destroys has failed.
    fn has_failed_destroys(&self) -> bool;

    /// Tells whether a create can fail for lack of the adapter's resources.
    fn has_firmware(&self) -> bool;
}

/// What a session may spend.
#[derive(Clone, Copy)]
pub(crate) struct SessionLimits {
    /// The most memory that a leak may take, in bytes.
    pub(crate) budget: u64,
    /// The time for the whole session, in nanoseconds.
    pub(crate) timeout: u64,
    /// The time without a late free after which the run has settled, in nanoseconds.
    pub(crate) settle: u64,
}

/// The open ledgers of a session.
pub(crate) struct Ledgers<D> {
    /// The ledgers, in the order of the report.
    pub(crate) list: KVec<KBox<dyn Ledger<D>>>,
    /// Whether they cover every resource that the device could leak.
    pub(crate) is_complete: bool,
    /// The leaks that earlier runs have reported, to which the session adds its own.
    pub(crate) known_leaks: KnownLeaks,
}

/// A create that failed.
#[derive(Clone, Copy)]
struct Refusal {
    error: Error,
    evidence: Evidence,
}

/// The ledgers of one run on a device `D`, and the intervals after which they were read.
pub(crate) struct Session<D> {
    plan: Plan,
    limits: SessionLimits,
    ledgers: Ledgers<D>,
    schedule: Schedule,
    cache_fill: CacheFill,
    leaking_trials: LeakingTrials,
    /// When the timeout expires.
    deadline: u64,
    /// When the current interval began.
    interval_start: u64,
    intervals: KVVec<Interval>,
    /// Whether each interval now ends with a wait for the work that it has queued.
    awaits_queued_work: bool,
    queued_work: QueuedWorkWaits,
    capacity: Capacity,
    latest_refusal: Option<Refusal>,
    /// The objects of all consumers, read between intervals, when the run's own are gone.
    all_objects: Readings,
    /// The same before the first interval.
    initial_objects: i64,
    /// What one object costs.
    cost: Record,
    /// What had been found when the run last settled, in case it is cut short.
    confirmed: KVVec<Finding>,
    /// Whether [`Self::next`] has returned [`NextStep::Done`].
    is_done: bool,
}

impl<D: DeviceCounts> Session<D> {
    /// Opens a session. Its timeout starts now.
    pub(crate) fn open(
        plan: Plan,
        limits: SessionLimits,
        ledgers: Ledgers<D>,
        clock: &dyn Clock,
    ) -> Self {
        let mut schedule = Schedule::new(plan.count, plan.rounds, plan.interval_objects);
        if plan.workload == Workload::Exhaustion {
            schedule.shorten_for_exhaustion();
        }
        let capacity = match plan.workload {
            Workload::Cycle | Workload::Traffic => Capacity::new(plan.count),
            _ => Capacity::open_ended(),
        };
        Self {
            plan,
            limits,
            ledgers,
            schedule,
            cache_fill: CacheFill::default(),
            leaking_trials: LeakingTrials::default(),
            deadline: clock.now().saturating_add(limits.timeout),
            interval_start: 0,
            intervals: KVVec::new(),
            awaits_queued_work: false,
            queued_work: QueuedWorkWaits::default(),
            capacity,
            latest_refusal: None,
            all_objects: Readings::default(),
            initial_objects: 0,
            cost: Record::default(),
            confirmed: KVVec::new(),
            is_done: false,
        }
    }

    /// Decides what the run does next. If that is an interval of work, the interval begins now.
    pub(crate) fn next(&mut self, device: &D, clock: &dyn Clock) -> Result<NextStep> {
        // A faulty driver keeps what it leaks, so a run stops as soon as it has its proof.
        // A leak that an earlier run has reported gives no finding, and is no reason to stop.
        let has_proof = self.schedule.stops_at_fault()
            && self.assessment() == Assessment::Fail
            && !self.findings()?.is_empty();
        let budget = self.limits.budget;
        if has_proof || self.ledgers().any(|ledger| ledger.must_stop(budget)) {
            self.schedule.end();
        }

        let mut step = match self.next_cache_fill(device, clock)? {
            Some(rounds) => NextStep::FillCache(rounds),
            None => {
                // A fault needs nothing more, but must not hide what the other ledgers need.
                let needs = self.assessments().filter(|&need| need != Assessment::Fail);
                self.schedule.next(needs.max().unwrap_or(Assessment::Pass))
            }
        };
        match &mut step {
            NextStep::Work(rounds) | NextStep::FillCache(rounds) => {
                *rounds = self.affordable_rounds(*rounds);
                self.begin_interval(device, clock, *rounds)?;
            }
            NextStep::Settle => (),
            NextStep::Done => self.is_done = true,
        }
        Ok(step)
    }

    /// Ends the current interval, whose objects have all been destroyed, and reads the ledgers.
    pub(crate) fn mark(&mut self, device: &D, clock: &dyn Clock, mut interval: Interval) -> Result {
        interval.nanos = clock.now().saturating_sub(self.interval_start);
        if self.awaits_queued_work {
            self.await_queued_work(clock)?;
        }
        self.end_interval(device, interval)?;

        // Most of what is outstanding waits only for a grace period. Waiting for that here lets a
        // healthy driver pass without settling, which takes far longer.
        if self.schedule.could_end() && !self.passes() {
            clock.flush_rcu();
            self.read_idle(device)?;
        }
        Ok(())
    }

    /// Measures the cost of an object, of which the current interval has `objects` alive now.
    pub(crate) fn measure_cost(&mut self, device: &D, objects: u64) -> Result {
        // The warm-up gives a first figure, and the interval after it one without one-time costs.
        if self.intervals.len() < 2 && objects > 0 && !self.cache_fill.is_active() {
            for ledger in self.ledgers.list.iter_mut() {
                ledger.measure_cost(device, objects, &mut self.cost)?;
            }
        }
        Ok(())
    }

    /// Adds to `evidence` what the ledgers have seen during this interval.
    pub(crate) fn add_evidence(&self, mut evidence: Evidence) -> Evidence {
        for ledger in self.ledgers() {
            ledger.add_evidence(&mut evidence);
        }
        evidence
    }

    /// Has the run go on after a fault, until the other ledgers have a verdict too.
    pub(crate) fn continue_after_fault(&mut self) {
        self.schedule.continue_after_fault();
    }

    /// During a cache fill, tells whether `trial` has just added to what is being filled.
    ///
    /// To measure a round, call this with no trial before it, and then after each trial. The work
    /// can then repeat only the trials that matter, and the finding of a leak names one of them.
    pub(crate) fn measure_trial(
        &mut self,
        device: &D,
        clock: &dyn Clock,
        trial: Option<Trial<'_>>,
    ) -> Result<bool> {
        if !self.cache_fill.is_active() {
            return Ok(false);
        }
        self.await_running_work(clock)?;
        let mut caches = self.read_caches(device)?;
        // A trial must not be named for what only waits for a grace period. Waiting after every
        // trial would be slow, so it is done only where the reading would count.
        if self.leaking_trials.would_count(&caches) {
            clock.flush_rcu();
            caches = self.read_caches(device)?;
        }
        self.leaking_trials.record(trial, &caches)
    }

    /// Returns the intervals so far. All those up to the end of a cache fill count as one.
    pub(crate) fn intervals(&self) -> &[Interval] {
        &self.intervals
    }

    /// Returns the rounds run so far.
    pub(crate) fn rounds(&self) -> u64 {
        self.intervals.iter().map(|interval| interval.rounds).sum()
    }

    /// Returns what was observed around the latest refused create.
    pub(crate) fn refusal(&self) -> Option<Evidence> {
        self.latest_refusal.map(|refusal| refusal.evidence)
    }

    /// Returns the gravest assessment of any ledger, or of the device's capacity.
    pub(crate) fn assessment(&self) -> Assessment {
        self.assessments().max().unwrap_or(Assessment::Pass)
    }

    /// Takes the ledgers out of a session that has been closed.
    pub(crate) fn take_ledgers(&mut self) -> KVec<KBox<dyn Ledger<D>>> {
        core::mem::take(&mut self.ledgers.list)
    }

    fn ledgers(&self) -> impl Iterator<Item = &dyn Ledger<D>> {
        self.ledgers.list.iter().map(|ledger| &**ledger)
    }

    fn time_left(&self, clock: &dyn Clock) -> u64 {
        self.deadline.saturating_sub(clock.now())
    }

    /// Returns the state by which the ledgers judge.
    fn state(&self) -> RunState {
        let latest_objects = self.all_objects.latest().unwrap_or(self.initial_objects);
        let mut state = RunState {
            foreign_objects: (latest_objects - self.initial_objects).max(0) as u64,
            has_pending_work: self.queued_work.unfinished.is_some(),
            ..self.schedule.state()
        };
        // Objects that the run has leaked look like those of another consumer, and would then
        // excuse the memory and the references that were leaked with them.
        if self
            .ledgers()
            .any(|ledger| ledger.sees_leaked_objects(&state))
        {
            state.foreign_objects = 0;
        }
        state
    }

    fn assessments(&self) -> impl Iterator<Item = Assessment> + '_ {
        let state = self.state();
        let shortage = self.refusal().map(|evidence| evidence.shortage());
        let of_ledgers = self.ledgers().map(move |ledger| ledger.assess(&state));
        Iterator::chain(of_ledgers, [self.capacity.judge(&state, shortage)])
    }

    fn passes(&self) -> bool {
        self.assessments()
            .all(|assessment| assessment == Assessment::Pass)
    }

    /// Returns `rounds`, or fewer if a leak could make the device run short in that many.
    fn affordable_rounds(&self, rounds: u64) -> u64 {
        let limits = self.ledgers().filter_map(Ledger::max_interval_objects);
        let max_objects = limits.min().unwrap_or(u64::MAX);
        rounds.min(max_objects / self.plan.count.max(1)).max(1)
    }

    fn begin_interval(&mut self, device: &D, clock: &dyn Clock, rounds: u64) -> Result {
        let index = self.intervals.len();
        // This is later than `open`, so that the PD and CQ which the work has set up are included.
        if index == 0 {
            self.initial_objects = device.all_objects() as i64;
        }
        for ledger in self.ledgers.list.iter_mut() {
            ledger.begin_interval(device, index)?;
        }
        // Queued work is waited for from the first interval that could be the last. A healthy run
        // then waits only once, and what late work leaks shows in each interval from there on.
        self.awaits_queued_work |= self.schedule.could_end_after(rounds);
        self.interval_start = clock.now();
        Ok(())
    }

    fn end_interval(&mut self, device: &D, interval: Interval) -> Result {
        self.capacity.interval(interval.granted)?;
        if let Some(error) = interval.refusal {
            self.record_refusal(device, &interval, error);
        }
        // Each failed destroy loses an object, and a device that grants nothing has no more to show.
        let loses_objects = device.has_failed_destroys() && self.schedule.stops_at_fault();
        let grants_nothing = interval.objects == 0 && self.intervals.is_empty();
        if loses_objects || grants_nothing {
            self.schedule.end();
        }

        let objects = interval.objects;
        self.all_objects.push(device.all_objects() as i64)?;
        self.schedule
            .interval_done(interval.rounds, self.plan.repetitions(&interval));
        self.intervals.push(interval, GFP_KERNEL)?;
        let state = self.schedule.state();
        for ledger in self.ledgers.list.iter_mut() {
            ledger.end_interval(device, objects, &state)?;
        }

        // A refusal ends the fill, and its explanation needs the intervals that led up to it.
        if self.cache_fill.is_active() && self.capacity.shortfall().is_none() {
            self.extend_warm_up();
        }
        Ok(())
    }

    /// Gathers what could explain why a create of `interval` failed with `error`.
    fn record_refusal(&mut self, device: &D, interval: &Interval, error: Error) {
        let mut all_intervals = Iterator::chain(self.intervals.iter(), [interval]);
        let mut evidence = self.add_evidence(Evidence {
            held: interval.granted,
            // The run's own objects are gone by now.
            foreign: device.objects_of(self.plan.object),
            advertised: device.advertised(self.plan.object),
            size_works: all_intervals.any(|interval| interval.objects > 0),
            may_be_adapter_shortage: device.has_firmware() && is_adapter_shortage_errno(error),
            unanswered: UNANSWERED.contains(&error),
            ..Evidence::default()
        });
        // A drift of ICM addresses explains only a fall in capacity that came right after it.
        let fall = self.capacity.fall();
        evidence.drift = evidence
            .drift
            .filter(|drift| fall.is_some_and(|fall| drift.leads_to(fall.interval)));
        self.latest_refusal = Some(Refusal { error, evidence });
    }

    /// Takes a reading while the run is idle, and tells whether something was freed.
    fn read_idle(&mut self, device: &D) -> Result<bool> {
        self.all_objects.revise(device.all_objects() as i64);
        let mut was_freed = false;
        for ledger in self.ledgers.list.iter_mut() {
            was_freed |= ledger.read_idle(device)?;
        }
        Ok(was_freed)
    }

    /// Returns the rounds of the next interval, if that is to fill caches.
    fn next_cache_fill(&mut self, device: &D, clock: &dyn Clock) -> Result<Option<u64>> {
        let state = self.state();
        // A fill is followed by up to two waits for late frees, which need time too.
        let settling = self.limits.settle.saturating_mul(2);
        let time_left = self.time_left(clock).saturating_sub(settling);
        // A device that has begun to refuse creates is not pressed further.
        let can_fill = state.can_fill && self.capacity.shortfall().is_none();
        if self.cache_fill.is_active() && can_fill {
            let progress = self.fill_progress(device)?;
            return Ok(self.cache_fill.advance(progress, time_left));
        }
        self.cache_fill.stop();
        if !self.assessments().any(|need| need == Assessment::NeedFill) {
            return Ok(None);
        }

        let mut rounds = None;
        if can_fill {
            for ledger in self.ledgers.list.iter_mut() {
                ledger.begin_cache_fill(&state);
            }
            let progress = self.fill_progress(device)?;
            let window_rounds = self.schedule.window_rounds();
            rounds = self.cache_fill.start(progress, window_rounds, time_left);
        }
        // More intervals of the usual length would not tell, so the ledgers judge what they have.
        if rounds.is_none() {
            self.schedule.end();
        }
        Ok(rounds)
    }

    fn read_caches(&self, device: &D) -> Result<KVVec<PossibleCache>> {
        let mut caches = KVVec::new();
        for ledger in self.ledgers() {
            ledger.read_caches(device, self.limits.budget, &mut caches)?;
        }
        Ok(caches)
    }

    fn fill_progress(&self, device: &D) -> Result<FillProgress> {
        let mut caches = CacheSizes::default();
        for cache in &self.read_caches(device)? {
            caches.add(cache.entries, cache.max_entries);
            caches.headroom = caches.headroom.min(cache.headroom);
        }
        // A driver that leaks an object's memory may well lose its slot in the device too, so a
        // fill that is not needed for the proof stays within half of the device's objects.
        if let Some(advertised) = device.advertised(self.plan.object) {
            let cycled = self.intervals.iter().map(|interval| interval.objects).sum();
            let by_device = (advertised / 2).checked_div(cycled).unwrap_or(u64::MAX);
            caches.headroom = caches.headroom.min(by_device);
        }
        let work_nanos: u64 = self.intervals.iter().map(|interval| interval.nanos).sum();
        Ok(FillProgress {
            rounds: self.rounds(),
            nanos: work_nanos + self.queued_work.nanos,
            repetitions: self.schedule.state().repetitions,
            caches,
        })
    }

    /// Merges all the intervals so far into the warm-up, so that the ledgers judge afresh.
    fn extend_warm_up(&mut self) {
        Merge::ALL.fold(&mut self.intervals, |warm_up, later| warm_up.append(&later));
        self.schedule.extend_warm_up();
        self.capacity.extend_warm_up();
        self.all_objects.merge(Merge::ALL);
        for ledger in self.ledgers.list.iter_mut() {
            ledger.merge_intervals(Merge::ALL);
        }
    }
}
