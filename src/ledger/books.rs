// SPDX-License-Identifier: GPL-2.0

//! All the ledgers of one run, and the intervals that they were read after.

mod closing;

use super::{
    account::{Account, Accounts},
    analysis::{
        capacity::Capacity,
        fill::{Fill, Progress, Suspects},
        schedule::{Schedule, Step},
        shortage::{is_adapter_lack, Evidence},
        Assessment, Levels, Stage,
    },
    audit::WorkWait,
    icm,
    scope::{Follower, Scope},
    KnownLeaks, Ledger, Plan, Setup, Tally, LEDGERS,
};
use crate::{
    ib::{Port, Resource},
    report::{Finding, Record, Run},
    sys::compat::{ECONNABORTED, ECONNREFUSED, ECONNRESET, EHOSTUNREACH, ENETUNREACH},
    trace::Attached,
    util::text::{text, Named},
};
use kernel::{
    prelude::*,
    sync::{Arc, Mutex},
};

/// The errors that speak of the network or of a silent adapter, and not of a shortage.
const UNANSWERED: [Error; 6] = [
    ETIMEDOUT,
    ECONNABORTED,
    ECONNREFUSED,
    ECONNRESET,
    EHOSTUNREACH,
    ENETUNREACH,
];

/// A create that failed.
#[derive(Clone, Copy)]
struct Refused {
    error: Error,
    evidence: Evidence,
}

/// The state of an audit.
///
/// It belongs to the job and not to the worker, so that it can be closed, and its probes detached,
/// even if the worker never returns.
pub(crate) struct Books {
    pub(super) schedule: Schedule,
    fill: Fill,
    plan: Plan,
    ledgers: KVec<(Account, KBox<dyn Ledger>)>,
    /// Whether those are all the ledgers that the device has.
    has_all_ledgers: bool,
    follower: Option<Attached<Follower>>,
    pub(super) work_wait: WorkWait,
    intervals: KVVec<Tally>,
    capacity: Capacity,
    refused: Option<Refused>,
    /// The objects of all consumers, read while we have none.
    objects: Levels,
    objects_before: i64,
    cost: Record,
    /// What had been found when the run last settled, in case it is cut short.
    confirmed: KVVec<Finding>,
    pub(super) complete: bool,
}

impl Books {
    /// Opens the ledgers of `accounts`, and records in `run` which are on.
    ///
    /// Opening may hang, so `run` is not kept locked.
    pub(super) fn open(
        port: Port<'_>,
        plan: Plan,
        accounts: Accounts,
        scope: &Arc<Scope>,
        known_leaks: &KnownLeaks,
        run: &Mutex<Run>,
    ) -> Result<Self> {
        let follower = (!accounts.is_empty()).then(|| Attached::new(Follower(scope.clone())));
        if let Some(Err(refusal)) = &follower {
            run.lock()
                .mark_inconclusive(format_args!("queued work cannot be followed: {refusal}"))?;
        }
        let setup = Setup {
            port,
            plan: &plan,
            accounts,
            scope,
            known_leaks,
        };
        let (mut ledgers, mut states) = (KVec::new(), Record::default());
        for kind in LEDGERS {
            let account = kind.account;
            let state = match (kind.absent)(port) {
                Some(reason) => text!("off: {reason}"),
                None if !accounts.has(account) => text!("off: not in account="),
                None => match (kind.open)(&setup) {
                    Ok(ledger) => {
                        ledgers.push((account, ledger), GFP_KERNEL)?;
                        text!("on")
                    }
                    // Most drivers' allocators cannot be read, so that is no reason for doubt.
                    Err(refusal) if account == Account::Numbers => text!("off: {refusal}"),
                    Err(refusal) => {
                        run.lock().mark_inconclusive(format_args!(
                            "the {account} ledger is off: {refusal}"
                        ))?;
                        text!("off: {refusal}")
                    }
                },
            };
            states.set(account.name(), state)?;
        }
        let usable = LEDGERS.iter().filter(|kind| (kind.absent)(port).is_none());
        let counts_numbers = ledgers
            .iter()
            .any(|(account, _)| *account == Account::Numbers);
        let has_all_ledgers = counts_numbers && ledgers.len() == usable.count();
        if let Some(ledger) = icm::commands::open_instead(&setup, run)? {
            ledgers.push((Account::Icm, ledger), GFP_KERNEL)?;
        }
        let mut run = run.lock();
        if accounts.has(Account::Numbers) && !counts_numbers {
            run.note("object numbers were not checked")?;
        }
        run.facts.set("ledgers", states)?;
        if ledgers.is_empty() {
            run.note("no ledger was on, so leaks were not checked")?;
        }
        Ok(Self {
            schedule: plan.schedule(),
            fill: Fill::default(),
            capacity: plan.capacity(),
            plan,
            has_all_ledgers,
            ledgers,
            follower: follower.and_then(Result::ok),
            work_wait: WorkWait::default(),
            intervals: KVVec::new(),
            refused: None,
            objects: Levels::default(),
            objects_before: 0,
            cost: Record::default(),
            confirmed: KVVec::new(),
            complete: false,
        })
    }

    fn each(&mut self) -> impl Iterator<Item = &mut KBox<dyn Ledger>> {
        self.ledgers.iter_mut().map(|(_, ledger)| ledger)
    }

    fn all_objects(port: Port<'_>) -> i64 {
        let counts = Resource::ALL.iter().map(|&it| port.device().count(it));
        counts.map(i64::from).sum()
    }

    /// Returns the rounds run so far.
    pub(super) fn rounds(&self) -> u64 {
        self.intervals.iter().map(|interval| interval.rounds).sum()
    }

    /// Returns how long the longest interval took, in nanoseconds. A fill's intervals do not count.
    pub(super) fn longest_interval(&self) -> u64 {
        let intervals = self.intervals.iter().skip(self.fill.has_run().into());
        intervals.map(|interval| interval.nanos).max().unwrap_or(0)
    }

    pub(super) fn begin(&mut self, port: Port<'_>) -> Result {
        let interval = self.intervals.len();
        if interval == 0 {
            self.objects_before = Self::all_objects(port);
        }
        self.each()
            .try_for_each(|ledger| ledger.begin(port, interval))
    }

    /// Measures the cost of an object, in the warm-up and then better in the interval after it.
    pub(super) fn peak(&mut self, port: Port<'_>, objects: u64) -> Result {
        if self.intervals.len() < 2 && objects > 0 && !self.is_filling() {
            for (_, ledger) in self.ledgers.iter_mut() {
                ledger.peak(port, objects, &mut self.cost)?;
            }
        }
        Ok(())
    }

    /// Adds to `evidence` what the ledgers have seen during this interval.
    pub(super) fn evidence(&mut self, mut evidence: Evidence) -> Evidence {
        self.each().for_each(|it| it.evidence(&mut evidence));
        evidence
    }

    /// Returns what each interval was granted, with the error that ended it.
    pub(crate) fn grants(&self) -> impl DoubleEndedIterator<Item = (u64, Option<Error>)> + '_ {
        self.intervals
            .iter()
            .map(|interval| (interval.granted, interval.refusal))
    }

    /// Returns what was observed around the latest refusal.
    pub(crate) fn refusal(&self) -> Option<Evidence> {
        self.refused.map(|it| it.evidence)
    }

    pub(super) fn interval(&mut self, port: Port<'_>, tally: Tally) -> Result {
        self.capacity.interval(tally.granted)?;
        if let Some(error) = tally.refusal {
            let device = port.device();
            let resource = Resource::of(self.plan.object);
            let mut evidence = self.evidence(Evidence {
                held: tally.granted,
                foreign: resource.map_or(0, |it| device.count(it).into()),
                advertised: device.most(self.plan.object),
                size_works: tally.objects > 0
                    || self.intervals.iter().any(|interval| interval.objects > 0),
                adapter_may_lack: device.properties().has_firmware && is_adapter_lack(error),
                unanswered: UNANSWERED.contains(&error),
                ..Evidence::default()
            });
            let fall = self.capacity.fall();
            evidence.drift = evidence
                .drift
                .filter(|it| fall.is_some_and(|fall| it.leads_to(fall.interval)));
            self.refused = Some(Refused { error, evidence });
        }
        let is_losing = port.device().failed_destroys().is_some() && self.schedule.stops_at_fault();
        if is_losing || tally.objects == 0 && self.intervals.is_empty() {
            self.schedule.end();
        }
        self.objects.push(Self::all_objects(port))?;
        self.schedule
            .interval_done(tally.rounds, self.plan.repetitions(&tally));
        self.each().for_each(|ledger| ledger.cycled(tally.objects));
        self.intervals.push(tally, GFP_KERNEL)?;
        let stage = self.schedule.stage(0);
        self.each().try_for_each(|it| it.interval(port, &stage))?;
        // A refusal ends the fill, and its explanation needs the intervals that led up to it.
        if self.is_filling() && self.capacity.shortfall().is_none() {
            self.extend_warm_up();
        }
        Ok(())
    }

    /// Makes one interval of all the intervals so far.
    fn extend_warm_up(&mut self) {
        if let Some((warm_up, later)) = self.intervals.split_first_mut() {
            for interval in later {
                warm_up.rounds += interval.rounds;
                warm_up.objects += interval.objects;
                warm_up.granted = warm_up.granted.min(interval.granted);
                warm_up.refusal = interval.refusal.or(warm_up.refusal);
                warm_up.nanos += interval.nanos;
            }
        }
        self.intervals.truncate(1);
        self.schedule.extend_warm_up();
        self.capacity.extend_warm_up();
        self.objects.merge();
        self.each().for_each(|ledger| ledger.extend_warm_up());
    }

    /// Tells whether the intervals are those of a fill.
    pub(super) fn is_filling(&self) -> bool {
        self.fill.is_active()
    }

    /// During a fill, returns how many entries its suspects hold.
    pub(super) fn suspect_entries(&self, port: Port<'_>, budget: u64) -> Result<Option<u64>> {
        if !self.is_filling() {
            return Ok(None);
        }
        Ok(self.progress(port, budget)?.suspects.total)
    }

    fn progress(&self, port: Port<'_>, budget: u64) -> Result<Progress> {
        let mut suspects = Suspects::default();
        for (_, ledger) in &self.ledgers {
            ledger.read_suspects(port, budget, &mut suspects)?;
        }
        // A driver that leaks an object's memory may well lose its place in the device too.
        if let Some(advertised) = port.device().most(self.plan.object) {
            let objects = self.intervals.iter().map(|interval| interval.objects).sum();
            let by_device = (advertised / 2).checked_div(objects).unwrap_or(u64::MAX);
            suspects.headroom = suspects.headroom.min(by_device);
        }
        Ok(Progress {
            rounds: self.rounds(),
            nanos: self.work_wait.nanos
                + self
                    .intervals
                    .iter()
                    .map(|interval| interval.nanos)
                    .sum::<u64>(),
            repetitions: self.schedule.stage(0).repetitions,
            suspects,
        })
    }

    /// Takes a reading while idle, and tells whether something came back.
    pub(super) fn idle(&mut self, port: Port<'_>) -> Result<bool> {
        self.objects.revise(Self::all_objects(port));
        self.each()
            .try_fold(false, |any, it| Ok(any | it.idle(port)?))
    }

    /// Ends a wait. One that was cut short because all was clear vouches for no reading.
    pub(super) fn settle(&mut self, waited: bool) -> Result {
        if waited {
            self.each().for_each(|ledger| ledger.settle());
            self.capacity.settle();
        }
        self.schedule.settle_done();
        self.confirmed = self.findings_only()?;
        Ok(())
    }

    fn stage(&self) -> Stage {
        let growth = self
            .objects
            .now()
            .map_or(0, |now| now - self.objects_before);
        let growth = growth.max(0).unsigned_abs();
        let stage = Stage {
            has_pending_work: self.work_wait.unfinished.is_some(),
            ..self.schedule.stage(growth)
        };
        let mut restrack = self.ledgers.iter().filter(|it| it.0 == Account::Restrack);
        match restrack.any(|(_, ledger)| ledger.assessment(&stage) >= Assessment::NeedFill) {
            true => Stage {
                foreign: 0,
                ..stage
            },
            false => stage,
        }
    }

    fn standings(&self) -> impl Iterator<Item = Assessment> + '_ {
        let stage = self.stage();
        let shortage = self.refused.map(|it| it.evidence.shortage());
        let ledgers = self
            .ledgers
            .iter()
            .map(move |(_, it)| it.assessment(&stage));
        Iterator::chain(ledgers, [self.capacity.judge(&stage, shortage)])
    }

    /// Tells whether no ledger has anything against the run.
    pub(super) fn is_clear(&self) -> bool {
        self.standings().all(|it| it == Assessment::Pass)
    }

    /// Decides what follows, with `budget` bytes to lose and `time_left` nanoseconds to spend.
    pub(super) fn next(&mut self, port: Port<'_>, budget: u64, time_left: u64) -> Result<Step> {
        let faulty = self.standings().any(|it| it == Assessment::Fail);
        let spent = self.ledgers.iter().any(|(_, it)| it.is_spent(budget));
        if spent || faulty && self.schedule.stops_at_fault() {
            self.schedule.end();
        }
        if let Some(rounds) = self.next_fill(port, budget, time_left)? {
            return Ok(self.affordable_interval(rounds));
        }
        let pending = self.standings().filter(|&it| it != Assessment::Fail).max();
        Ok(
            match self.schedule.next(pending.unwrap_or(Assessment::Pass)) {
                Step::Interval(rounds) => self.affordable_interval(rounds),
                step => step,
            },
        )
    }

    /// Returns an interval of `rounds`, or of fewer if a ledger fears that the device could run short.
    fn affordable_interval(&self, rounds: u64) -> Step {
        let limits = self
            .ledgers
            .iter()
            .filter_map(|(_, ledger)| ledger.interval_limit());
        let objects = limits.min().unwrap_or(u64::MAX);
        Step::Interval(rounds.min(objects / self.plan.count.max(1)).max(1))
    }

    /// Returns the rounds of the next interval, if that is to be part of a fill.
    fn next_fill(&mut self, port: Port<'_>, budget: u64, time_left: u64) -> Result<Option<u64>> {
        let stage = self.stage();
        // A device that has begun to refuse creates is not pressed further.
        let can_fill = stage.can_fill && self.capacity.shortfall().is_none();
        if self.is_filling() && can_fill {
            let progress = self.progress(port, budget)?;
            return Ok(self.fill.advance(progress, time_left));
        }
        self.fill.stop();
        if !self
            .standings()
            .any(|assessment| assessment == Assessment::NeedFill)
        {
            return Ok(None);
        }
        let mut rounds = None;
        if can_fill {
            self.each().for_each(|ledger| ledger.mark_suspects(&stage));
            let progress = self.progress(port, budget)?;
            rounds = self
                .fill
                .start(progress, self.schedule.window_rounds(), time_left);
        }
        // Without a fill, the judges make what they can of the intervals so far.
        if rounds.is_none() {
            self.schedule.end();
        }
        Ok(rounds)
    }
}
