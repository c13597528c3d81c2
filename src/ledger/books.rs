// SPDX-License-Identifier: GPL-2.0

//! All the ledgers of one run, and the laps that they were read after.

mod closing;

use super::{
    scope::{Follower, Scope},
    Ledger, Plan, Precedents, Setup, Tally, LEDGERS,
};
use crate::{
    command::common::{Account, Accounts},
    probe::Attached,
    report::{Finding, Record, Run},
    sys::compat::{ECONNABORTED, ECONNREFUSED, ECONNRESET, EHOSTUNREACH, ENETUNREACH},
    text::{text, Named},
    verbs::{Port, Resource},
    verdict::{
        capacity::Capacity,
        schedule::{Schedule, Step},
        shortage::Evidence,
        Levels, Stage, Standing,
    },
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
    plan: Plan,
    ledgers: KVec<(Account, KBox<dyn Ledger>)>,
    follower: Option<Attached<Follower>>,
    laps: KVVec<Tally>,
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
        precedents: &Precedents,
        run: &Mutex<Run>,
    ) -> Result<Self> {
        let follower = (!accounts.is_empty()).then(|| Attached::new(Follower(scope.clone())));
        if let Some(Err(refusal)) = &follower {
            run.lock()
                .doubt(format_args!("queued work cannot be followed: {refusal}"))?;
        }
        let setup = Setup {
            port,
            plan: &plan,
            scope,
            precedents,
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
                    Err(refusal) => {
                        run.lock()
                            .doubt(format_args!("the {account} ledger is off: {refusal}"))?;
                        text!("off: {refusal}")
                    }
                },
            };
            states.set(account.name(), state)?;
        }
        let mut run = run.lock();
        run.facts.set("ledgers", states)?;
        if ledgers.is_empty() {
            run.note("no ledger was on, so leaks were not checked")?;
        }
        Ok(Self {
            schedule: plan.schedule(),
            capacity: plan.capacity(),
            plan,
            ledgers,
            follower: follower.and_then(Result::ok),
            laps: KVVec::new(),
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
        self.laps.iter().map(|lap| lap.rounds).sum()
    }

    /// Returns how long the longest lap took, in nanoseconds.
    pub(super) fn longest_lap(&self) -> u64 {
        self.laps.iter().map(|lap| lap.nanos).max().unwrap_or(0)
    }

    pub(super) fn begin(&mut self, port: Port<'_>) -> Result {
        let lap = self.laps.len();
        if lap == 0 {
            self.objects_before = Self::all_objects(port);
        }
        self.each().try_for_each(|ledger| ledger.begin(port, lap))
    }

    /// Measures the cost of an object, in the warm-up and then better in the lap after it.
    pub(super) fn peak(&mut self, port: Port<'_>, objects: u64) -> Result {
        if self.laps.len() < 2 && objects > 0 {
            for (_, ledger) in self.ledgers.iter_mut() {
                ledger.peak(port, objects, &mut self.cost)?;
            }
        }
        Ok(())
    }

    /// Adds to `evidence` what the ledgers have seen during this lap.
    pub(super) fn evidence(&mut self, mut evidence: Evidence) -> Evidence {
        self.each().for_each(|it| it.evidence(&mut evidence));
        evidence
    }

    /// Returns what each lap was granted, with the error that ended it.
    pub(crate) fn grants(&self) -> impl DoubleEndedIterator<Item = (u64, Option<Error>)> + '_ {
        self.laps.iter().map(|lap| (lap.granted, lap.refusal))
    }

    /// Returns what was observed around the latest refusal.
    pub(crate) fn refusal(&self) -> Option<Evidence> {
        self.refused.map(|it| it.evidence)
    }

    pub(super) fn lap(&mut self, port: Port<'_>, tally: Tally) -> Result {
        self.capacity.lap(tally.granted)?;
        if let Some(error) = tally.refusal {
            let device = port.device();
            let resource = Resource::of(self.plan.object);
            let mut evidence = self.evidence(Evidence {
                held: tally.granted,
                foreign: resource.map_or(0, |it| device.count(it).into()),
                advertised: device.most(self.plan.object),
                size_works: tally.objects > 0 || self.laps.iter().any(|lap| lap.objects > 0),
                unanswered: UNANSWERED.contains(&error),
                ..Evidence::default()
            });
            let fall = self.capacity.fall();
            evidence.drift = evidence
                .drift
                .filter(|it| fall.is_some_and(|fall| it.leads_to(fall.lap)));
            self.refused = Some(Refused { error, evidence });
        }
        let is_losing = port.device().failed_destroys().is_some() && self.schedule.stops_at_fault();
        if is_losing || tally.objects == 0 && self.laps.is_empty() {
            self.schedule.end();
        }
        self.objects.push(Self::all_objects(port))?;
        self.schedule.lap_done(tally.rounds);
        self.laps.push(tally, GFP_KERNEL)?;
        let stage = self.schedule.stage(0);
        self.each().try_for_each(|it| it.lap(port, &stage))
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
        let stage = self.schedule.stage(growth);
        let mut restrack = self.ledgers.iter().filter(|it| it.0 == Account::Restrack);
        match restrack.any(|(_, ledger)| ledger.standing(&stage) == Standing::Faulty) {
            true => self.schedule.stage(0),
            false => stage,
        }
    }

    fn standings(&self) -> impl Iterator<Item = Standing> + '_ {
        let stage = self.stage();
        let shortage = self.refused.map(|it| it.evidence.shortage());
        let ledgers = self.ledgers.iter().map(move |(_, it)| it.standing(&stage));
        Iterator::chain(ledgers, [self.capacity.judge(&stage, shortage)])
    }

    /// Tells whether no ledger has anything against the run.
    pub(super) fn is_clear(&self) -> bool {
        self.standings().all(|it| it == Standing::Clear)
    }

    /// Decides what follows.
    pub(super) fn next(&mut self, budget: u64) -> Step {
        let faulty = self.standings().any(|it| it == Standing::Faulty);
        let spent = self.ledgers.iter().any(|(_, it)| it.is_spent(budget));
        if spent || faulty && self.schedule.stops_at_fault() {
            self.schedule.end();
        }
        let pending = self.standings().filter(|&it| it != Standing::Faulty).max();
        self.schedule.next(pending.unwrap_or(Standing::Clear))
    }
}
