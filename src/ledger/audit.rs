// SPDX-License-Identifier: GPL-2.0

//! Repeats a scenario's work until the ledgers can tell.

use super::{
    analysis::{
        capacity::Capacity,
        schedule::{Schedule, Step},
        shortage::Evidence,
    },
    scope::{Pending, Scope},
    Books,
};
use crate::{
    ib::types::Object,
    report::Run,
    run::Worker,
    sys::{self, MILLISECOND, SECOND},
};
use kernel::{prelude::*, sync::Arc};

/// How often the ledgers are read while the run settles.
const POLL_MS: u32 = 200;
/// How often queued work is looked for while the run waits for it.
const WORK_POLL_MS: u32 = 20;
/// A quiet period lasts at least as long as this many intervals.
const QUIET_INTERVALS: u64 = 3;
/// Settling ends after this many quiet periods' worth of time, even if frees keep trickling in.
const LONGEST_SETTLE: u64 = 6;
/// A large queue has entries for each page, so this much of it takes the room of an object.
const BYTES_PER_OBJECT: u64 = 128 << 10;

/// What the rounds of an audit ask of the device.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Aim {
    /// Objects that it should grant.
    Cycle,
    /// A pass of traffic, on connections that it should grant.
    Traffic,
    /// As many objects as it will grant.
    Fill,
    /// Objects of any sort, one at a time, most of which it should refuse.
    Sizes,
    /// The trials of a case.
    Trials,
}

/// The work that an audit is for.
pub(crate) struct Plan {
    /// What the rounds ask for.
    pub(crate) aim: Aim,
    /// What is created.
    pub(crate) object: Object,
    /// How many a round asks for.
    pub(crate) count: u64,
    /// The most memory that they take together, in bytes.
    pub(crate) bytes: u64,
    /// How many rounds to run, if not until the ledgers can tell.
    pub(crate) rounds: Option<u64>,
    /// How many objects make a fair interval.
    pub(crate) interval_objects: u64,
}

impl Plan {
    /// Returns how many objects the ledgers take one `object` for.
    pub(super) fn parts(object: Object) -> u64 {
        match object {
            Object::Conn => 4,
            _ => 1,
        }
    }

    /// Returns how many objects the ledgers need room for.
    pub(super) fn room(&self) -> usize {
        let parts = self.count.saturating_mul(Self::parts(self.object));
        parts.max(self.bytes / BYTES_PER_OBJECT).max(4096) as usize
    }

    pub(super) fn schedule(&self) -> Schedule {
        let schedule = Schedule::new(self.count, self.rounds, self.interval_objects);
        match self.aim {
            Aim::Fill => schedule.brief(),
            _ => schedule,
        }
    }

    /// Returns how often the interval of `tally` did each piece of the work.
    pub(super) fn repetitions(&self, tally: &Tally) -> u64 {
        match self.aim {
            Aim::Cycle | Aim::Fill => tally.objects,
            Aim::Traffic | Aim::Sizes => tally.rounds,
            // Later rounds of an interval run only the trials that leave something behind.
            Aim::Trials => 1,
        }
    }

    pub(super) fn capacity(&self) -> Capacity {
        match self.aim {
            Aim::Cycle | Aim::Traffic => Capacity::new(self.count),
            _ => Capacity::open_ended(),
        }
    }
}

/// How the waits for the work that a run has queued went.
#[derive(Clone, Copy, Default)]
pub(super) struct WorkWait {
    /// How long they took, in nanoseconds.
    pub(super) nanos: u64,
    /// Work that the latest could not wait for.
    pub(super) unfinished: Option<Pending>,
    /// Whether the latest left a timer that had armed itself again, and may do so for ever.
    pub(super) is_periodic: bool,
}

/// What one interval did.
#[derive(Default)]
pub(crate) struct Tally {
    /// Rounds run.
    pub(crate) rounds: u64,
    /// Objects created and destroyed.
    pub(crate) objects: u64,
    /// The fewest objects that a round got.
    pub(crate) granted: u64,
    /// The error of the last create that failed.
    pub(crate) refusal: Option<Error>,
    /// How long it took.
    pub(crate) nanos: u64,
}

/// A worker's handle on the open ledgers of its job.
pub(crate) struct Audit<'a> {
    worker: &'a Worker<'a>,
    scope: Arc<Scope>,
    opened: u64,
}

impl<'a> Audit<'a> {
    /// Opens the ledgers. They are closed, and report, when the job ends.
    pub(crate) fn open(worker: &'a Worker<'a>, plan: Plan) -> Result<Self> {
        let (job, scope) = (worker.job(), Scope::new(plan.room())?);
        let (accounts, known_leaks) = (job.common.accounts, job.known_leaks());
        let port = job.port()?;
        let books =
            worker.aside(|| Books::open(port, plan, accounts, &scope, &known_leaks, &job.run))?;
        *job.books.lock() = Some(books);
        Ok(Self {
            worker,
            scope,
            opened: sys::now(),
        })
    }

    /// Closes the ledgers before the job ends, and has them report to `run`.
    pub(crate) fn close(self, run: &mut Run) -> Result {
        let books = self.worker.job().books.lock().take();
        self.worker.aside(|| books.ok_or(EINTR)?.close(run))
    }

    fn books<T>(&self, with: impl FnOnce(&mut Books) -> Result<T>) -> Result<T> {
        self.worker.aside(|| {
            let mut books = self.worker.job().books.lock();
            with((*books).as_mut().ok_or(EINTR)?)
        })
    }

    /// Calls `work`, charging to the run what it allocates and queues. Any thread may call this.
    pub(crate) fn charge<T>(&self, work: impl FnOnce() -> T) -> T {
        self.scope.within(work)
    }

    /// Tells the ledgers that `objects` are alive now, so that they can measure their cost.
    pub(crate) fn peak(&self, objects: u64) -> Result {
        let port = self.worker.job().port()?;
        self.books(|books| books.peak(port, objects))
    }

    /// Returns what the ledgers have seen since this interval began that could explain a refusal.
    pub(crate) fn evidence(&self) -> Result<Evidence> {
        self.books(|books| Ok(books.evidence(Evidence::default())))
    }

    /// Has the run go on after a kernel warning, which its work is known to cause.
    pub(crate) fn expect_warning(&self) -> Result {
        self.books(|books| {
            books.schedule.outlast_faults();
            Ok(())
        })
    }

    /// During a fill, returns how many entries its suspects hold. A scenario can tell from this
    /// which part of its work to repeat.
    pub(crate) fn suspect_entries(&self) -> Result<Option<u64>> {
        let job = self.worker.job();
        let port = job.port()?;
        // What the latest work has started belongs to it.
        self.await_work(0, SECOND)?;
        self.books(|books| books.suspect_entries(port, job.budget))
    }

    /// Returns the nanoseconds until the run's timeout.
    fn time_left(&self) -> u64 {
        let timeout = self.worker.job().common.timeout.saturating_mul(SECOND);
        timeout.saturating_sub(sys::now().saturating_sub(self.opened))
    }

    /// Calls `interval` with a number of rounds to run, as often as it takes.
    pub(crate) fn repeat(&self, interval: &mut dyn FnMut(u64) -> Result<Tally>) -> Result {
        let job = self.worker.job();
        let port = job.port()?;
        // Queued work is waited for from the first interval that could be the last. A healthy run then
        // waits only once, and what late work leaks shows in each interval from there on.
        let mut awaits_work = false;
        loop {
            self.worker.check_stop()?;
            // A fill is followed by up to two waits for late frees.
            let settling = job.common.settle.saturating_mul(2 * SECOND);
            let time_left = self.time_left().saturating_sub(settling);
            match self.books(|books| books.next(port, job.budget, time_left))? {
                Step::Interval(rounds) => {
                    let (done, is_filling) = self.books(|books| {
                        books.begin(port)?;
                        awaits_work |= books.schedule.could_end_after(rounds);
                        Ok((books.rounds(), books.is_filling()))
                    })?;
                    let purpose = if is_filling {
                        ", to tell a leak from a cache"
                    } else {
                        ""
                    };
                    job.set_progress(format_args!("round {}{purpose}", done + 1));
                    let tally = interval(rounds)?;
                    if awaits_work {
                        self.await_queued_work()?;
                    }
                    self.books(|books| {
                        books.interval(port, tally)?;
                        // Most of what is outstanding waits only for a grace period.
                        if books.schedule.could_end() && !books.is_clear() {
                            sys::flush_rcu();
                            books.idle(port)?;
                        }
                        Ok(())
                    })?;
                }
                Step::Settle => self.settle()?,
                Step::Conclude => {
                    return self.books(|books| {
                        books.complete = true;
                        Ok(())
                    })
                }
            }
        }
    }

    /// Waits for the timers and the work items that the run has given to modules, since they may
    /// free what it left or leak something themselves. Tells the books of any that are too late.
    fn await_queued_work(&self) -> Result {
        let (job, start) = (self.worker.job(), sys::now());
        let deadline = start.saturating_add(self.time_left() / 2);
        let (mut wait, mut awaited) = (WorkWait::default(), KVec::new());
        // Work can queue further work, so each function is waited for once.
        while let Some(last) = self.scope.pending(u64::MAX)? {
            wait.is_periodic = awaited.contains(&last.function);
            if wait.is_periodic {
                break;
            }
            awaited.push(last.function, GFP_KERNEL)?;
            let patience = deadline.saturating_sub(sys::now());
            wait.unfinished = if last.due_in > patience {
                Some(last)
            } else {
                let seconds = last.due_in.div_ceil(SECOND);
                job.set_progress(format_args!("waiting {seconds} s for queued work"));
                let running = job.common.settle.saturating_mul(LONGEST_SETTLE * SECOND);
                self.await_work(
                    last.due_in,
                    patience.min(last.due_in.saturating_add(running)),
                )?
            };
            wait.nanos = sys::now().saturating_sub(start);
            if wait.unfinished.is_some() {
                break;
            }
        }
        self.books(|books| {
            wait.nanos = wait.nanos.saturating_add(books.work_wait.nanos);
            books.work_wait = wait;
            Ok(())
        })
    }

    /// Waits up to `patience` for the work that is due within `horizon`, and returns any that is
    /// left. A timer that is armed again meanwhile is not waited for twice.
    fn await_work(&self, horizon: u64, patience: u64) -> Result<Option<Pending>> {
        let start = sys::now();
        let mut was_pending = false;
        loop {
            let elapsed = sys::now().saturating_sub(start);
            // Expiries are known only to the jiffy.
            let slack = u64::from(WORK_POLL_MS) * MILLISECOND;
            let pending = self
                .scope
                .pending(horizon.saturating_add(slack).saturating_sub(elapsed))?;
            // Nothing shows between a timer's expiry and the start of its work, so look twice.
            if pending.is_none() && !was_pending || elapsed > patience {
                return Ok(pending);
            }
            was_pending = pending.is_some();
            sys::sleep(WORK_POLL_MS);
            self.worker.check_stop()?;
        }
    }

    /// Stands idle until all is clear, or nothing has come back for a while.
    fn settle(&self) -> Result {
        let job = self.worker.job();
        let port = job.port()?;
        self.await_queued_work()?;
        let (rounds, interval) =
            self.books(|books| Ok((books.rounds(), books.longest_interval())))?;
        job.set_progress(format_args!("waiting for late frees after round {rounds}"));

        // Long enough for a consumer that grew in every interval to show itself.
        let quiet = (job.common.settle * SECOND).max(QUIET_INTERVALS * interval);
        let start = sys::now();
        let mut last_change = start;
        loop {
            self.worker.aside(sys::flush_rcu);
            let (changed, clear) = self.books(|books| Ok((books.idle(port)?, books.is_clear())))?;
            let now = sys::now();
            if changed {
                last_change = now;
            }
            let waited = now - last_change >= quiet || now - start >= quiet * LONGEST_SETTLE;
            if clear || waited {
                return self.books(|books| books.settle(waited));
            }
            sys::sleep(POLL_MS);
            self.worker.check_stop()?;
        }
    }
}
