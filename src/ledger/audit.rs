// SPDX-License-Identifier: GPL-2.0

//! Repeats a scenario's work until the ledgers can tell.

use super::{scope::Scope, Books};
use crate::{
    job::Worker,
    report::Run,
    shape::Object,
    sys::{self, SECOND},
    verdict::{
        capacity::Capacity,
        schedule::{Schedule, Step},
        shortage::Evidence,
    },
};
use kernel::{prelude::*, sync::Arc};

/// How often the ledgers are read while the run settles.
const POLL_MS: u32 = 200;
/// A quiet period lasts at least as long as this many laps.
const QUIET_LAPS: u64 = 3;
/// Settling ends after this many quiet periods' worth of time, even if frees keep trickling in.
const LONGEST_SETTLE: u64 = 6;
/// A large queue has entries for each page, so this much of it takes the room of an object.
const BYTES_PER_OBJECT: u64 = 128 << 10;

/// What the rounds of an audit ask of the device.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Aim {
    /// Objects that it should grant.
    Cycle,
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
    /// How many objects make a fair lap.
    pub(crate) lap_objects: u64,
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
        let schedule = Schedule::new(self.count, self.rounds, self.lap_objects);
        match self.aim {
            Aim::Fill => schedule.brief(),
            _ => schedule,
        }
    }

    pub(super) fn capacity(&self) -> Capacity {
        match self.aim {
            Aim::Cycle => Capacity::new(self.count),
            _ => Capacity::open_ended(),
        }
    }
}

/// What one lap did.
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
}

impl<'a> Audit<'a> {
    /// Opens the ledgers. They are closed, and report, when the job ends.
    pub(crate) fn open(worker: &'a Worker<'a>, plan: Plan) -> Result<Self> {
        let (job, scope) = (worker.job(), Scope::new(plan.room())?);
        let (accounts, precedents) = (job.common.accounts, job.precedents());
        let port = job.port()?;
        let books =
            worker.aside(|| Books::open(port, plan, accounts, &scope, &precedents, &job.run))?;
        *job.books.lock() = Some(books);
        Ok(Self { worker, scope })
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

    /// Returns what the ledgers have seen since this lap began that could explain a refusal.
    pub(crate) fn evidence(&self) -> Result<Evidence> {
        self.books(|books| Ok(books.evidence(Evidence::default())))
    }

    /// Calls `lap` with a number of rounds to run, as often as it takes.
    pub(crate) fn repeat(&self, lap: &mut dyn FnMut(u64) -> Result<Tally>) -> Result {
        let job = self.worker.job();
        let port = job.port()?;
        loop {
            self.worker.go_on()?;
            match self.books(|books| Ok(books.next(job.budget)))? {
                Step::Lap(rounds) => {
                    let done = self.books(|books| {
                        books.begin(port)?;
                        Ok(books.rounds())
                    })?;
                    job.set_progress(format_args!("round {}", done + 1));
                    let tally = lap(rounds)?;
                    self.books(|books| {
                        books.lap(port, tally)?;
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

    /// Stands idle until all is clear, or nothing has come back for a while.
    fn settle(&self) -> Result {
        let job = self.worker.job();
        let port = job.port()?;
        let (rounds, lap) = self.books(|books| Ok((books.rounds(), books.longest_lap())))?;
        job.set_progress(format_args!("waiting for late frees after round {rounds}"));

        // Long enough for a consumer that grew in every lap to show itself.
        let quiet = (job.common.settle * SECOND).max(QUIET_LAPS * lap);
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
            self.worker.go_on()?;
        }
    }
}
