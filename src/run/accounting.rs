// SPDX-License-Identifier: GPL-2.0

//! Drives a session of the ledgers for a worker.

use super::Worker;
use crate::{
    ib::Device,
    ledger::{
        self,
        analysis::{schedule::NextStep, shortage::Evidence, Assessment, WINDOW},
        Clock, Interval, Plan, Scope, Session, SessionLimits, Setup, Trial,
    },
    report::Run,
    sys::{self, PollMode, SECOND},
};
use core::fmt;
use kernel::{prelude::*, sync::Arc};

/// The intervals of a run that finds nothing, with its warm-up. This only serves to show progress.
pub(crate) const USUAL_INTERVALS: usize = 1 + WINDOW;

/// A worker's handle on the session of its job.
///
/// The session belongs to the job, so that the supervisor can close it, and detach its probes,
/// even if the worker never returns from a verb.
pub(crate) struct Accounting<'a> {
    worker: &'a Worker<'a>,
    scope: Arc<Scope>,
    /// How many rounds to run, if not until the ledgers have a verdict.
    fixed_rounds: Option<u64>,
}

impl<'a> Accounting<'a> {
    /// Opens a session for `plan`. It is closed, and reports, when the job ends.
    pub(crate) fn open(worker: &'a Worker<'a>, plan: Plan) -> Result<Self> {
        let job = worker.job();
        let scope = Scope::for_plan(&plan, job.port()?.device())?;
        let setup = Setup {
            port: job.port()?,
            plan: &plan,
            accounts: job.common.accounts,
            scope: &scope,
            known_leaks: &job.known_leaks(),
        };
        let limits = SessionLimits {
            budget: job.budget,
            timeout: job.common.timeout.saturating_mul(SECOND),
            settle: job.common.settle.saturating_mul(SECOND),
        };
        let session = worker.outside_verbs(|| ledger::open(&setup, limits, worker, &job.run))?;
        *job.session.lock() = Some(session);
        *job.scope.lock() = Some(scope.clone());
        Ok(Self {
            worker,
            scope,
            fixed_rounds: plan.rounds,
        })
    }

    /// Returns another handle on the job's session, if one is open.
    pub(super) fn resume(worker: &'a Worker<'a>) -> Option<Self> {
        let job = worker.job();
        let is_open = job.session.lock().is_some();
        Some(Self {
            worker,
            scope: job.scope.lock().clone().filter(|_| is_open)?,
            fixed_rounds: None,
        })
    }

    /// Closes the session before the job ends, and has it report to `run`.
    pub(crate) fn close(self, run: &mut Run) -> Result {
        let session = self.worker.job().session.lock().take().ok_or(EINTR)?;
        self.worker.job().extent.set(0, 0);
        self.worker.outside_verbs(|| ledger::close(session, run))
    }

    /// Calls `work` with a number of rounds to run, until the ledgers have a verdict.
    pub(crate) fn repeat(&self, work: &mut dyn FnMut(u64) -> Result<Interval>) -> Result {
        // `work` calls verbs, so the session's large frames are kept out of this one.
        while let Some(rounds) = self.next_interval()? {
            self.mark(work(rounds)?)?;
        }
        Ok(())
    }

    /// Returns the rounds of the next interval, unless the session has finished.
    #[inline(never)]
    pub(super) fn next_interval(&self) -> Result<Option<u64>> {
        let worker = self.worker;
        loop {
            worker.check_stop()?;
            let step = self.with_session(|session, device| session.next(device, worker))?;
            let (rounds, purpose) = match step {
                NextStep::Work(rounds) => (rounds, ""),
                NextStep::FillCache(rounds) => (rounds, ", to tell a leak from a cache"),
                NextStep::Settle => {
                    let device = worker.job().device()?;
                    worker.outside_verbs(|| {
                        Session::settle(&mut |call| self.locked(call), device, worker)
                    })?;
                    continue;
                }
                NextStep::Done => return Ok(None),
            };
            self.announce_interval(rounds, purpose)?;
            return Ok(Some(rounds));
        }
    }

    /// Shows readers that an interval of `rounds` begins, and how many rounds are to be expected.
    #[inline(never)]
    fn announce_interval(&self, rounds: u64, purpose: &str) -> Result {
        let job = self.worker.job();
        let (done, intervals) =
            self.with_session(|session, _| Ok((session.rounds(), session.intervals().len())))?;
        let intervals_left = USUAL_INTERVALS.saturating_sub(intervals).max(1) as u64;
        let estimate = done.saturating_add(rounds.saturating_mul(intervals_left));
        job.extent.set(done, self.fixed_rounds.unwrap_or(estimate));
        let (first, last) = (done.saturating_add(1), done.saturating_add(rounds));
        match rounds {
            1 => job.set_progress(format_args!("round {first}{purpose}")),
            _ => job.set_progress(format_args!("rounds {first} to {last}{purpose}")),
        }
        Ok(())
    }

    #[inline(never)]
    pub(super) fn mark(&self, interval: Interval) -> Result {
        self.with_session(|session, device| {
            session.mark(device, self.worker, interval)?;
            self.worker.job().extent.reach(session.rounds());
            Ok(())
        })
    }

    /// Calls `work`, charging to the run what it allocates and queues. Any thread may call this.
    pub(crate) fn charge<T>(&self, work: impl FnOnce() -> T) -> T {
        self.scope.within(work)
    }

    /// Returns the contexts that [`Self::charge`] covers.
    pub(super) fn scope(&self) -> &Arc<Scope> {
        &self.scope
    }

    /// Tells whether a ledger has found a fault by now, such as a kernel warning.
    pub(super) fn has_fault(&self) -> Result<bool> {
        self.with_session(|session, _| Ok(session.assessment() == Assessment::Fail))
    }

    /// Tells the ledgers that `objects` are alive now, so that they can measure their cost.
    pub(crate) fn measure_cost(&self, objects: u64) -> Result {
        self.with_session(|session, device| session.measure_cost(device, objects))
    }

    /// Returns what the ledgers have seen during this interval that could explain a refusal.
    pub(crate) fn evidence(&self) -> Result<Evidence> {
        self.with_session(|session, _| Ok(session.add_evidence(Evidence::default())))
    }

    /// Has the run go on after a kernel warning, which its work is known to cause.
    pub(crate) fn expect_warning(&self) -> Result {
        self.with_session(|session, _| {
            session.continue_after_fault();
            Ok(())
        })
    }

    /// See [`Session::measure_trial`].
    pub(crate) fn measure_trial(&self, trial: Option<Trial<'_>>) -> Result<bool> {
        self.with_session(|session, device| session.measure_trial(device, self.worker, trial))
    }

    fn with_session<T>(&self, call: impl FnOnce(&mut Session, &Device) -> Result<T>) -> Result<T> {
        let device = self.worker.job().device()?;
        self.worker
            .outside_verbs(|| self.locked(|session| call(session, device)))
    }

    /// Fails with `EINTR` if the supervisor has already closed the session.
    fn locked<T>(&self, call: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
        let mut session = self.worker.job().session.lock();
        call(session.as_deref_mut().ok_or(EINTR)?)
    }
}

impl Clock for Worker<'_> {
    fn now(&self) -> u64 {
        sys::now()
    }

    fn poll(&self, period_ms: u32, is_done: &mut dyn FnMut() -> Result<bool>) -> Result {
        // The session applies its own time limits.
        self.wait_until(u64::MAX, PollMode::SleepMs(period_ms), |_| is_done())
            .map(drop)
    }

    fn flush_rcu(&self) {
        sys::flush_rcu();
    }

    fn announce_wait(&self, purpose: fmt::Arguments<'_>) {
        self.job()
            .set_progress(format_args!("waiting for {purpose}"));
    }
}
