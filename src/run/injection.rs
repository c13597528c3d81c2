// SPDX-License-Identifier: GPL-2.0

//! Repeats a run's trials under the ledgers, each time with another failure.
//!
//! The work asks [`InjectedRounds::next`] what to do, so no frame of this file is under a verb:
//!
//! 1. Every trial runs once as it is, which shows the sites of its requests.
//! 2. A round goes through the failures. It runs the trial of each with that failure, whatever comes
//!    of it, and then again without, which must succeed.
//! 3. Each interval of the ledgers has such a round, so a leak on an error path shows as growth.
//!    Further rounds, to tell that from a cache, have only the failures that add to it.

use super::{Accounting, Job, Worker};
use crate::{
    ib::types::Quirk,
    ledger::{
        injection::{keys::Inject, CommandFor, Injection},
        Injector, InjectorSetup, Interval, Trial,
    },
    report::Run,
    sys::{self, MILLISECOND},
    util::text::{text, Text},
};
use kernel::prelude::*;

/// A trial with a failure may wait for a packet that is lost. It is ended this long after the
/// failure, in which a QP retransmits.
const PATIENCE: u64 = 150 * MILLISECOND;
/// The same in the thousands of rounds that fill a cache.
const FILL_PATIENCE: u64 = 10 * MILLISECOND;
/// How often the work has to fail after a failure. What that left behind may take a while to go.
const RECOVERY_TRIES: u32 = 3;
const RECOVERY_PAUSE_MS: u32 = 200;
/// How often a failure is armed before its site counts as one that the work no longer gets to.
const MAX_MISSES: u32 = 2;
/// How many rounds of a cache fill try all the failures, to see which add to it.
const FULL_MEASURED_ROUNDS: u32 = 2;

/// What the work does next.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum InjectedStep {
    /// Run every trial, and call [`Job::end_surveyed_trial`] after each.
    Survey,
    /// Run this trial, into which a failure is injected.
    Fail(u32),
    /// Run this trial, which should succeed.
    Recover(u32),
}

/// What a run keeps of each failure.
#[derive(Default)]
struct FailureState {
    misses: u32,
    /// Whether it was seen to add to what may be a leak or a cache.
    is_growing: bool,
    /// The latest interval in which it was logged, from 1.
    logged_in: u32,
}

/// The injection of a job, which the supervisor reports on even if the worker never returns.
pub(super) struct JobInjection {
    injector: KBox<Injector>,
    /// How the first of the trials that fail without injection did, and how many there are.
    unusable: Option<(Text, u64)>,
}

/// The rounds of a run with injection.
pub(crate) struct InjectedRounds<'a> {
    worker: &'a Worker<'a>,
    accounting: &'a Accounting<'a>,
    command: &'a CommandFor<'a>,
    /// What the work is doing, unless it has not begun.
    step: Option<InjectedStep>,
    failures: KVVec<FailureState>,
    /// The index of the present failure, and the number of the present round within its interval.
    index: usize,
    round: u64,
    recovery_tries: u32,
    interval: Interval,
    intervals: u32,
    measured_rounds: u32,
}

impl<'a> InjectedRounds<'a> {
    /// Attaches the hooks, or records why that cannot be done.
    #[inline(never)]
    pub(crate) fn new(
        worker: &'a Worker<'a>,
        accounting: &'a Accounting<'a>,
        settings: Inject,
        command: &'a CommandFor<'a>,
    ) -> Result<Option<KBox<Self>>> {
        let job = worker.job();
        let setup = InjectorSetup {
            settings,
            earlier: job.scenario.failed_sites(),
            deadline: job.deadline.clone(),
            is_alone: job.scenario.is_alone(),
            processes: None,
        };
        let injector = match worker.outside_verbs(|| Injector::new(accounting.scope(), setup)) {
            Ok(injector) => injector,
            Err(error) => {
                let reason = text!("failures cannot be injected: {error}")?;
                return job.run.lock().mark_inconclusive(reason).map(|()| None);
            }
        };
        job.device()?.expect_lost_packets();
        *job.injection.lock() = Some(JobInjection {
            injector,
            unusable: None,
        });
        let rounds = Self {
            worker,
            accounting,
            command,
            step: None,
            failures: KVVec::new(),
            index: 0,
            round: 0,
            recovery_tries: 0,
            interval: Interval::default(),
            intervals: 0,
            measured_rounds: 0,
        };
        Ok(Some(KBox::new(rounds, GFP_KERNEL)?))
    }

    /// Returns the next step, unless the run is over. `fault` says how the last one went wrong.
    #[inline(never)]
    pub(crate) fn next(&mut self, fault: Option<&str>) -> Result<Option<InjectedStep>> {
        let job = self.worker.job();
        let was_injected = job.with_injection(|state| state.injector.disarm())?;
        self.worker.check_stop()?;
        self.interval.objects += 1;
        self.step = match self.step {
            None => self.begin_survey()?,
            Some(InjectedStep::Survey) => self.end_survey()?,
            Some(InjectedStep::Fail(trial)) => self.after_failure(trial, was_injected)?,
            Some(InjectedStep::Recover(trial)) => self.after_recovery(trial, fault)?,
        };
        Ok(self.step)
    }

    fn begin_survey(&mut self) -> Result<Option<InjectedStep>> {
        if !self.begin_interval()? {
            return Ok(None);
        }
        self.worker.job().with_injection(|state| {
            state.injector.set_surveying(true);
            Ok(Some(InjectedStep::Survey))
        })
    }

    fn end_survey(&mut self) -> Result<Option<InjectedStep>> {
        let job = self.worker.job();
        let (failures, has_spared) = job.with_injection(|state| {
            state.injector.set_surveying(false);
            let injection = &mut state.injector.injection;
            injection.plan(false, self.command)?;
            Ok((injection.failures().len(), injection.has_spared()))
        })?;
        if has_spared {
            job.device()?.apply_quirk(Quirk::FragileErrorPaths);
        }
        for _ in 0..failures {
            self.failures.push(FailureState::default(), GFP_KERNEL)?;
        }
        if failures == 0 || self.accounting.has_fault()? {
            return Ok(None);
        }
        self.next_failure(0)
    }

    fn after_failure(&mut self, trial: u32, was_injected: bool) -> Result<Option<InjectedStep>> {
        let state = self.failures.get_mut(self.index).ok_or(EINVAL)?;
        if self.round > 0 {
            return self.next_failure(self.index + 1);
        }
        if was_injected {
            state.misses = 0;
            self.recovery_tries = 0;
            return Ok(Some(InjectedStep::Recover(trial)));
        }
        state.misses += 1;
        self.next_failure(self.index)
    }

    fn after_recovery(&mut self, trial: u32, fault: Option<&str>) -> Result<Option<InjectedStep>> {
        let job = self.worker.job();
        // A warning ends the run now, while it is known which failure came last.
        if self.accounting.has_fault()? {
            return Ok(None);
        }
        let Some(fault) = fault else {
            self.measure()?;
            return self.next_failure(self.index + 1);
        };
        self.recovery_tries += 1;
        if self.recovery_tries < RECOVERY_TRIES {
            sys::sleep(RECOVERY_PAUSE_MS);
            return Ok(Some(InjectedStep::Recover(trial)));
        }
        // The failures that are left would only meet the same fault.
        let finding = Injection::later_failure(fault)?;
        job.run.lock().find(finding).map(|()| None)
    }

    /// During a cache fill, notes whether the present failure has added to it.
    fn measure(&mut self) -> Result {
        let command = self.worker.job().with_injection(|state| {
            let failure = state.injector.injection.failures().get(self.index);
            Text::of(&failure.ok_or(EINVAL)?.command)
        })?;
        let has_grown = self.accounting.measure_trial(Some(Trial {
            number: self.index as u32,
            command: &command,
        }))?;
        self.failures.get_mut(self.index).ok_or(EINVAL)?.is_growing |= has_grown;
        Ok(())
    }

    /// Arms the first failure from `index` on that this round has, or goes on to the next round.
    fn next_failure(&mut self, mut index: usize) -> Result<Option<InjectedStep>> {
        loop {
            let is_narrow = self.round > 0
                || self.measured_rounds > FULL_MEASURED_ROUNDS
                    && self.failures.iter().any(|state| state.is_growing);
            let is_due = |state: &FailureState| {
                state.misses < MAX_MISSES && (state.is_growing || !is_narrow)
            };
            if let Some(skipped) = self.failures.iter().skip(index).position(is_due) {
                self.index = index + skipped;
                return self.arm().map(Some);
            }
            index = 0;
            self.round += 1;
            if self.round >= self.interval.rounds && !self.next_interval()? {
                return Ok(None);
            }
        }
    }

    fn arm(&mut self) -> Result<InjectedStep> {
        let job = self.worker.job();
        let index = self.index;
        let logged_in = &mut self.failures.get_mut(index).ok_or(EINVAL)?.logged_in;
        let is_logged = core::mem::replace(logged_in, self.intervals) == self.intervals;
        let patience = if self.round > 0 {
            FILL_PATIENCE
        } else {
            PATIENCE
        };
        job.with_injection(|state| {
            let injector = &mut state.injector;
            if !is_logged {
                injector.log(index, job.title())?;
            }
            injector.arm(index, patience)?;
            let trial = injector
                .injection
                .failures()
                .get(index)
                .ok_or(EINVAL)?
                .trial;
            Ok(InjectedStep::Fail(trial))
        })
    }

    /// Ends the interval, and tells whether there is another.
    fn next_interval(&mut self) -> Result<bool> {
        self.worker.job().with_injection(|state| {
            state.injector.injection.clear_latest();
            Ok(())
        })?;
        self.accounting.mark(self.interval)?;
        self.begin_interval()
    }

    fn begin_interval(&mut self) -> Result<bool> {
        let Some(rounds) = self.accounting.next_interval()? else {
            return Ok(false);
        };
        self.interval = Interval {
            rounds,
            granted: 1,
            ..Interval::default()
        };
        self.round = 0;
        self.intervals += 1;
        // Only an interval that fills caches has several rounds.
        self.measured_rounds = if rounds > 1 {
            self.measured_rounds + 1
        } else {
            0
        };
        self.accounting.measure_trial(None).map(|_| true)
    }
}

impl Job {
    /// Fails with `EINTR` if the supervisor has already taken the injection.
    fn with_injection<T>(&self, call: impl FnOnce(&mut JobInjection) -> Result<T>) -> Result<T> {
        call((*self.injection.lock()).as_mut().ok_or(EINTR)?)
    }

    /// Ends a `trial` of the survey. One that went wrong, as `fault` says, gets no failure.
    #[inline(never)]
    pub(crate) fn end_surveyed_trial(&self, trial: u32, fault: Option<Text>) -> Result {
        self.with_injection(|state| {
            state.injector.end_trial(fault.is_none().then_some(trial))?;
            if let Some(fault) = fault {
                state.unusable.get_or_insert((fault, 0)).1 += 1;
            }
            Ok(())
        })
    }
}

/// Detaches the hooks of `job`, if it has any, and adds to its `run` what they did.
#[inline(never)]
pub(super) fn close(job: &Job, run: &mut Run) -> Result {
    let Some(mut state) = job.injection.lock().take() else {
        return Ok(());
    };
    state.injector.disarm()?;
    state.injector.report(run)?;
    if let Some((fault, count)) = &state.unusable {
        let text = text!(
            "no failure was injected into {count} trials that go wrong without one; first: {fault}"
        )?;
        // Another run of the command has the finding for such a trial.
        if job.scenario.repeats_earlier_run() {
            run.note(text)?;
        } else {
            run.mark_inconclusive(text)?;
        }
    }
    let injection = &state.injector.injection;
    match injection.injected() {
        0 if job.is_stopping() => Ok(()),
        0 if injection.is_for_one_site() => {
            run.mark_inconclusive("the work did not get to that site, or not for that call")
        }
        0 if injection.failures().is_empty() => {
            run.skip("the work makes no request that is left to fail")
        }
        0 if injection.has_only_leftovers() => {
            run.skip("the requests that earlier cases had not failed did not come again")
        }
        0 => run.mark_inconclusive("nothing was failed, since none of the planned calls came"),
        _ => Ok(()),
    }
}
