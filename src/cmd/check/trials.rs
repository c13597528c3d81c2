// SPDX-License-Identifier: GPL-2.0

//! Repeats the trials of a case under the ledgers, and records their results.
//!
//! A case's table is a function that runs its trials in a fixed order, and so numbers them. Each
//! interval goes through the whole table, so a leak in any trial shows as growth. A trial that has
//! failed is not repeated.
//!
//! Telling such growth from a cache takes thousands of repetitions. So an interval of several
//! rounds finds in its first round which trials add to the growth, and repeats only those.
//!
//! With injection, [`InjectedRounds`] says which trials to run. They are then not judged here: a
//! trial that goes wrong only says how, in [`Trials::fault`].

use super::{cases::Case, keys::Check};
use crate::{
    drivers::{Driver, Symptom},
    ib::{
        factory::Parents,
        types::{CreateRequest, Expect, Field, Object, ObjectAttrs, QpCap},
        Port, QpSpec,
    },
    ledger::{injection::keys::Inject, Interval, Plan, Trial, Workload},
    report::{record, Finding, Kind},
    run::{Accounting, InjectedRounds, InjectedStep, Worker},
    sys::compat::{ECANCELED, EOPNOTSUPP},
    util::text::{display, errno, text, Named, Text},
};
use core::fmt;
use kernel::prelude::*;

/// The most findings in a case.
const MAX_FINDINGS: u32 = 8;

/// The sizes of a QP or an SRQ, where they do not matter.
pub(super) const SMALL: QpCap = QpCap {
    send_wr: 4,
    recv_wr: 4,
    send_sge: 1,
    recv_sge: 1,
    inline: 0,
    rdma_ctxs: 0,
};

/// Returns the request for an `object` whose sizes do not matter.
pub(super) fn small(object: Object) -> CreateRequest {
    let attrs = ObjectAttrs {
        cqe: 4,
        queues: SMALL,
        pages: 4,
        ..ObjectAttrs::MIN
    };
    CreateRequest::new(object, attrs)
}

/// The result of the verb that a trial tests.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum VerbResult {
    Granted,
    Refused(Error),
    /// Whatever it returned, its effect was wrong: the name of the rule, and what happened.
    Wrong(&'static str, &'static str),
    /// The same, with a symptom that some drivers are known for, and that names the rule.
    KnownSymptom(Symptom, &'static str),
    /// A query gave this attribute wrongly.
    WrongAttribute(&'static str),
}

impl<T> From<Result<T>> for VerbResult {
    fn from(result: Result<T>) -> Self {
        result.map_or_else(Self::Refused, |_| Self::Granted)
    }
}

/// The state of a case.
pub(super) struct Trials<'a> {
    pub(super) worker: &'a Worker<'a>,
    pub(super) accounting: &'a Accounting<'a>,
    pub(super) port: Port<'a>,
    pub(super) check: &'a Check,
    /// A PD and a CQ that outlive the intervals.
    pub(super) parents: &'a Parents<'a>,
    /// A small RC QP on those.
    pub(super) spec: QpSpec<'a>,
    /// The number of the present trial, from 1.
    number: u32,
    /// How many trials of the present round were run.
    ran: u64,
    /// How many needed something that the device does not have.
    unsupported: u64,
    /// The trials that failed or could not be judged, and are not run again.
    failed: KVVec<u32>,
    findings: u32,
    selection: Selection,
    /// The trials that were seen to add to allocations that may be a leak or a cache.
    growing: KVVec<u32>,
    /// With injection, how the latest trial went wrong, if it did.
    fault: Option<Text>,
}

/// The trials that a round runs.
#[derive(Clone, Copy, PartialEq)]
enum Selection {
    All,
    /// All, with [`Accounting::measure_trial`] after each.
    Measured,
    /// Those in [`Trials::growing`].
    Growing,
    /// Those of a step of the injection.
    Injected(InjectedStep),
}

impl Trials<'_> {
    /// Goes on to the next trial, and tells whether to run it.
    pub(super) fn next(&mut self) -> Result<bool> {
        if let Selection::Injected(InjectedStep::Fail(trial) | InjectedStep::Recover(trial)) =
            self.selection
        {
            self.number = self.number.saturating_add(1);
            // The error spares the rest of the table.
            return (self.number <= trial)
                .then_some(self.number == trial)
                .ok_or(ECANCELED);
        }
        self.worker.check_stop()?;
        self.end_trial()?;
        self.number = self.number.saturating_add(1);
        let is_selected = match self.selection {
            Selection::Growing => self.growing.contains(&self.number),
            _ => self.check.trial.is_none_or(|trial| trial == self.number),
        };
        Ok(is_selected && !self.failed.contains(&self.number))
    }

    /// Notes what the latest trial has asked for or left behind, if this round looks at that.
    fn end_trial(&mut self) -> Result {
        match self.selection {
            Selection::Measured => self.check_growth(),
            Selection::Injected(InjectedStep::Survey) => {
                let job = self.worker.job();
                job.end_surveyed_trial(self.number, self.fault.take())
            }
            _ => Ok(()),
        }
    }

    /// Returns the step of the injection that the present round is, if it is one.
    pub(super) fn injected_step(&self) -> Option<InjectedStep> {
        match self.selection {
            Selection::Injected(step) => Some(step),
            _ => None,
        }
    }

    /// With injection, records how the trial went wrong. That is no finding by itself.
    #[inline(never)]
    pub(super) fn set_fault(&mut self, fault: &dyn fmt::Display) -> Result {
        self.fault = Some(Text::of(fault)?);
        Ok(())
    }

    /// Returns the command line that runs `trial` alone, with other failures.
    #[inline(never)]
    fn injecting_command(
        check: &Check,
        worker: &Worker<'_>,
        trial: u32,
        inject: Inject,
    ) -> Result<Text> {
        let mut check = *check;
        check.trial = Some(trial);
        check.inject = Some(inject);
        text!("{check}{}", worker.job().common)
    }

    /// Adds the latest trial to [`Self::growing`] if it belongs there.
    fn check_growth(&mut self) -> Result {
        let number = self.number;
        let has_grown = {
            let command = &self.command(self.check.steps);
            // Number 0 is the start of the round.
            let trial = (number > 0).then_some(Trial { number, command });
            self.accounting.measure_trial(trial)?
        };
        if has_grown && !self.growing.contains(&number) {
            self.growing.push(number, GFP_KERNEL)?;
        }
        Ok(())
    }

    /// Displays the command line that runs the latest trial alone, or only some `steps` of it.
    fn command(&self, steps: Option<u64>) -> impl fmt::Display + '_ {
        display(move |f| {
            let mut check = *self.check;
            check.trial = Some(self.number);
            check.steps = steps;
            write!(f, "{check}{}", self.worker.job().common)
        })
    }

    /// Goes through `table` once, and returns how many trials ran.
    fn round(
        &mut self,
        table: &dyn Fn(&mut Trials<'_>) -> Result,
        selection: Selection,
    ) -> Result<u64> {
        self.number = 0;
        self.ran = 0;
        self.unsupported = 0;
        self.selection = selection;
        table(self)?;
        self.end_trial()?;
        Ok(self.ran)
    }

    /// Counts the trial as run, or as unsupported.
    pub(super) fn count(&mut self, ran: bool) {
        self.ran += u64::from(ran);
        self.unsupported += u64::from(!ran);
    }

    /// Keeps the trial from being run again.
    pub(super) fn retire(&mut self) -> Result {
        Ok(self.failed.push(self.number, GFP_KERNEL)?)
    }

    /// Tells whether the report has room for another finding.
    pub(super) fn has_room(&self) -> bool {
        self.findings < MAX_FINDINGS
    }

    /// Records that the trial failed. `steps` are the fewest of its steps that still fail.
    #[inline(never)]
    pub(super) fn find(&mut self, mut finding: Finding, steps: Option<u64>) -> Result {
        if self.injected_step().is_some() {
            return self.set_fault(&finding.summary);
        }
        let job = self.worker.job();
        self.retire()?;
        if !self.has_room() {
            let mut run = job.run.lock();
            run.count_unlisted(1);
            return run.note("more trials failed than are listed");
        }
        self.findings += 1;
        finding.facts.set("trial", self.number)?;
        finding.command = Some(Text::of(self.command(steps))?);
        job.run.lock().find(finding)
    }

    /// Records that the trial could not be judged.
    pub(super) fn mark_inconclusive(&mut self, reason: impl fmt::Display) -> Result {
        if self.injected_step().is_some() {
            return self.set_fault(&reason);
        }
        // A device that is being removed refuses everything.
        self.worker.check_stop()?;
        self.retire()?;
        let number = self.number;
        self.worker
            .job()
            .run
            .lock()
            .mark_inconclusive(format_args!("trial {number}: {reason}"))
    }

    /// Runs a trial of one verb.
    ///
    /// `work` returns the verb's result inside `Ok`. Its own error means that the set-up failed.
    pub(super) fn attempt<R: Into<VerbResult>>(
        &mut self,
        expect: Expect,
        what: impl fmt::Display,
        work: impl FnOnce() -> Result<R>,
    ) -> Result {
        if !self.next()? {
            return Ok(());
        }
        let result = self.accounting.charge(work).map(R::into);
        self.judge(expect, &what, result)
    }

    #[inline(never)]
    fn judge(
        &mut self,
        expect: Expect,
        what: &dyn fmt::Display,
        result: Result<VerbResult>,
    ) -> Result {
        let is_unsupported = result == Err(EOPNOTSUPP)
            || expect == Expect::Grant && result == Ok(VerbResult::Refused(EOPNOTSUPP));
        self.count(!is_unsupported);
        let (rule, fault) = match (result, expect) {
            _ if is_unsupported => return Ok(()),
            // A lack of memory says nothing about the driver's conformance.
            (Err(error), _) | (Ok(VerbResult::Refused(error @ ENOMEM)), Expect::Grant) => {
                return self
                    .mark_inconclusive(format_args!("{what} could not be tried: {}", errno(error)))
            }
            (Ok(VerbResult::Wrong(rule, fault)), _) => (rule, Text::of(fault)),
            (Ok(VerbResult::WrongAttribute(name)), _) => {
                ("query-differs", text!("{name} is not what was set"))
            }
            (Ok(VerbResult::KnownSymptom(seen, fault)), _) => (seen.name(), Text::of(fault)),
            (Ok(VerbResult::Granted), Expect::Refuse) => {
                ("bad-call-succeeded", text!("it succeeded, and must fail"))
            }
            (Ok(VerbResult::Refused(error)), Expect::Grant) => (
                "valid-call-failed",
                text!("it failed with {}, and must succeed", errno(error)),
            ),
            _ => return Ok(()),
        };
        // The driver is not blamed for what it does while its device is removed.
        self.worker.check_stop()?;
        let mut finding = Finding::new(Kind::Conformance, format_args!("{what}: {}", fault?))?;
        finding.facts.set("rule", rule)?;
        if let Ok(VerbResult::Refused(error)) = result {
            finding.facts.set("errno", Text::of(errno(error)))?;
        }
        if let Ok(VerbResult::KnownSymptom(seen, _)) = result {
            let driver = Driver::of(self.port.device());
            driver.name_known_fault(&mut finding, |symptom| symptom == seen)?;
        }
        self.find(finding, None)
    }

    /// Records how many trials a whole round has. A case that finished with none does not pass.
    #[inline(never)]
    fn record_counts(&self, ran: u64, unsupported: u64, is_finished: bool) -> Result {
        let counts =
            record! { "run": ran, "failed": self.failed.len(), "unsupported": unsupported };
        let mut run = self.worker.job().run.lock();
        run.facts.set("trials", counts)?;
        if ran > 0 || !is_finished {
            return Ok(());
        }
        match self.check.trial {
            Some(trial) if unsupported == 0 => run.mark_inconclusive(format_args!(
                "there is no trial {trial}; the last is {}",
                self.number
            )),
            _ => run.skip("the device supports nothing that this case tests"),
        }
    }
}

/// Calls `table` until the ledgers have a verdict.
#[inline(always)]
pub(super) fn run(
    worker: &Worker<'_>,
    check: &Check,
    table: &dyn Fn(&mut Trials<'_>) -> Result,
) -> Result {
    match check.inject {
        Some(settings) => run_injected(worker, check, settings, table),
        None => run_plain(worker, check, table),
    }
}

#[inline(never)]
fn run_injected(
    worker: &Worker<'_>,
    check: &Check,
    settings: Inject,
    table: &dyn Fn(&mut Trials<'_>) -> Result,
) -> Result {
    let port = worker.job().port()?;
    let accounting = &open_session(worker, check)?;
    let command = &|trial, inject| Trials::injecting_command(check, worker, trial, inject);
    let Some(mut rounds) = InjectedRounds::new(worker, accounting, settings, command)? else {
        return Ok(());
    };
    let parents = &Parents::new(port, &small(Object::Qp).with(Field::Cqe, 16))?;
    let mut trials = new_trials(worker, accounting, check, parents)?;
    while let Some(step) = rounds.next(trials.fault.take().as_deref())? {
        match trials.round(table, Selection::Injected(step)) {
            Ok(_) | Err(ECANCELED) => (),
            Err(error) if step == InjectedStep::Survey => return Err(error),
            Err(error) => trials.set_fault(&errno(error))?,
        }
    }
    worker.begin_teardown();
    Ok(())
}

#[inline(never)]
fn run_plain(
    worker: &Worker<'_>,
    check: &Check,
    table: &dyn Fn(&mut Trials<'_>) -> Result,
) -> Result {
    let accounting = &open_session(worker, check)?;
    let parents = &Parents::new(
        worker.job().port()?,
        &small(Object::Qp).with(Field::Cqe, 16),
    )?;
    let mut trials = new_trials(worker, accounting, check, parents)?;
    let mut first_round = None;
    let result = accounting.repeat(&mut |rounds| {
        // Only an interval that fills caches has several rounds.
        let selection = if rounds > 1 {
            Selection::Measured
        } else {
            Selection::All
        };
        let mut objects = trials.round(table, selection)?;
        first_round.get_or_insert((trials.ran, trials.unsupported));
        for _ in 1..rounds {
            objects += trials.round(table, Selection::Growing)?;
        }
        Ok(Interval {
            rounds,
            objects,
            granted: 1,
            ..Interval::default()
        })
    });
    // A reference that a trial leaked on the PD or the CQ shows when those are destroyed.
    worker.begin_teardown();
    let (ran, unsupported) = first_round.unwrap_or((trials.ran, trials.unsupported));
    trials.record_counts(ran, unsupported, result.is_ok())?;
    result
}

#[inline(never)]
fn open_session<'a>(worker: &'a Worker<'a>, check: &Check) -> Result<Accounting<'a>> {
    let plan = Plan {
        workload: Workload::Trials,
        object: Object::All,
        count: 1,
        bytes: 0,
        rounds: None,
        interval_objects: 1,
    };
    let accounting = Accounting::open(worker, plan)?;
    // The core warns at a CQ of no entries, and a warning would end the run.
    if check.cases().eq([Case::ZeroCq]) {
        accounting.expect_warning()?;
    }
    Ok(accounting)
}

/// The result is boxed, since it would be on the stack during every verb.
#[inline(never)]
fn new_trials<'a>(
    worker: &'a Worker<'a>,
    accounting: &'a Accounting<'a>,
    check: &'a Check,
    parents: &'a Parents<'a>,
) -> Result<KBox<Trials<'a>>> {
    let trials = Trials {
        worker,
        accounting,
        port: worker.job().port()?,
        check,
        parents,
        spec: parents.qp_spec(&small(Object::Qp))?,
        number: 0,
        ran: 0,
        unsupported: 0,
        failed: KVVec::new(),
        findings: 0,
        selection: Selection::All,
        growing: KVVec::new(),
        fault: None,
    };
    Ok(KBox::new(trials, GFP_KERNEL)?)
}
