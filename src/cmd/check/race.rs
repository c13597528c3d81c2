// SPDX-License-Identifier: GPL-2.0

//! The group `race`: teardown against traffic, timers and events, on several threads.
//!
//! Only orders that the verbs allow are used. What a race leads to cannot be predicted, so all that
//! is required is that each request completes at most once. Some QPs are flushed and then polled
//! until they are drained, and each request of those must complete.
//!
//! The ledgers and the watchdog see to leaks, warnings and stalls. The seed decides what each thread
//! does, but not how they interleave.

mod connects;
mod multicast;
mod requests;
mod timers;
mod traffic;

use super::{
    cases::Case,
    keys::Check,
    loopback::{self, Loopback, TrialError, TrialResult},
    trials::Trials,
};
use crate::{
    cmd::support,
    ib::{cm::Listener, types::Quirk, Device},
    report::record,
    run::{Accounting, Worker, USUAL_INTERVALS},
    sys::{self, SECOND},
    util::random::Random,
};
use core::{
    fmt,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};
use kernel::prelude::*;

/// The pause between two requests to a subnet manager, in milliseconds.
const PACE_MS: u32 = 10;

/// What has happened in a case.
#[derive(Default)]
struct Totals {
    /// The QPs and rdma_cm identifiers that were torn down during a race.
    teardowns: AtomicU64,
    /// Whether QPs have been torn down under what should be traffic.
    expects_traffic: AtomicBool,
    succeeded: AtomicU64,
    failed: AtomicU64,
}

/// One round of one trial. Any thread may use it.
struct Race<'a> {
    accounting: &'a Accounting<'a>,
    totals: &'a Totals,
    seed: u64,
    deadline: u64,
    /// Whether `trial=` has named it.
    is_requested: bool,
}

/// What one thread does.
type Role<'r> = dyn Fn(&Worker<'_>, usize) -> TrialResult + Sync + 'r;

impl Race<'_> {
    /// Calls `work` until the time is up, and at least once. Each `stream` has its own numbers.
    fn repeat(
        &self,
        worker: &Worker<'_>,
        stream: usize,
        work: &mut dyn FnMut(&mut Random) -> TrialResult,
    ) -> TrialResult {
        let mut random = Random::new(Random::new(self.seed ^ stream as u64).bits());
        loop {
            worker.check_stop()?;
            work(&mut random)?;
            // This tells the watchdog that the destroys which `work` announced are over.
            worker.destroy(());
            if sys::now() >= self.deadline {
                return Ok(());
            }
        }
    }

    /// Calls `role` on that many threads at once, with the index of each.
    ///
    /// A fault outranks an error, which may only be its consequence.
    #[inline(never)]
    fn in_parallel(&self, worker: &Worker<'_>, threads: usize, role: &Role<'_>) -> TrialResult {
        let mut results = KVec::with_capacity(threads, GFP_KERNEL)?;
        for index in 0..threads {
            results.push((index, Ok(())), GFP_KERNEL)?;
        }
        worker.for_each_parallel(&mut results, &|worker, (index, result)| {
            *result = self.accounting.charge(|| role(worker, *index));
        });
        let mut worst = Ok(());
        for (_, result) in results {
            if result.is_err() && !matches!(worst, Err(TrialError::Fault(_))) {
                worst = result;
            }
        }
        worst
    }

    /// Tells whether to avoid the fault that `quirk` stands for, and records it if so.
    fn avoids(&self, device: &Device, quirk: Quirk) -> bool {
        !self.is_requested && device.avoids(quirk)
    }

    fn count_teardowns(&self, count: u64) {
        self.totals.teardowns.fetch_add(count, Relaxed);
    }
}

/// Waits, if each connect or join may load a subnet manager.
fn pace(worker: &Worker<'_>) -> Result {
    if worker
        .job()
        .port()?
        .device()
        .properties()
        .needs_paced_connects
    {
        sys::sleep(PACE_MS);
    }
    Ok(())
}

/// Runs the trials of one case.
struct RaceCase<'a> {
    check: &'a Check,
    totals: Totals,
    /// How many trials have been gone through, which varies the seed.
    count: AtomicU64,
}

impl RaceCase<'_> {
    /// Runs one of `share` trials that share a round.
    fn trial(
        &self,
        loopback: &Loopback<'_>,
        trials: &mut Trials<'_>,
        (what, share): (&dyn fmt::Display, u64),
        work: &dyn Fn(&Race<'_>) -> TrialResult,
    ) -> Result {
        let seed = trials.worker.job().common.seed.unwrap_or(0);
        // Each interval of the ledgers has one round, and they share the case's duration.
        let round_nanos = self.check.race_seconds().saturating_mul(SECOND) / USUAL_INTERVALS as u64;
        let nanos = round_nanos / share.max(1);
        let race = Race {
            accounting: trials.accounting,
            totals: &self.totals,
            seed: seed.wrapping_add(self.count.fetch_add(1, Relaxed) << 32),
            deadline: sys::now().saturating_add(nanos),
            is_requested: self.check.trial.is_some(),
        };
        loopback.trial(trials, what, &|| work(&race))
    }

    #[inline(never)]
    fn destroy(&self, worker: &Worker<'_>) -> Result {
        loopback::run(worker, self.check, &|loopback, trials| {
            let what = "flushing, resetting and destroying QPs under traffic";
            self.trial(loopback, trials, (&what, 1), &|race| {
                traffic::run(race, loopback, loopback.connector.listener())
            })
        })
    }

    #[inline(never)]
    fn timers(&self, worker: &Worker<'_>) -> Result {
        loopback::run(worker, self.check, &|loopback, trials| {
            let what = "flushing, resetting and destroying QPs as their timers expire";
            self.trial(loopback, trials, (&what, 1), &|race| {
                timers::run(race, loopback)
            })
        })
    }

    #[inline(never)]
    fn disconnect(&self, worker: &Worker<'_>) -> Result {
        let job = worker.job();
        let mut conn_params = self.check.conn_params;
        let Some(endpoint) = support::endpoint(job, job.port()?, conn_params.addr, None)? else {
            return Ok(());
        };
        // There are several listeners at once.
        conn_params.tcp_port = 0;
        let listener = KBox::new(Listener::new(endpoint, conn_params)?, GFP_KERNEL)?;
        loopback::run(worker, self.check, &|loopback, trials| {
            let what = "disconnecting and destroying QPs under traffic";
            self.trial(loopback, trials, (&what, 2), &|race| {
                traffic::run(race, loopback, Some(&listener))
            })?;
            let what = "abandoning connections on several threads";
            self.trial(loopback, trials, (&what, 2), &|race| {
                connects::run(race, loopback, &listener)
            })
        })
    }

    #[inline(never)]
    fn multicast(&self, worker: &Worker<'_>) -> Result {
        super::multicast::with_group(worker, self.check, &|loopback, multicast, trials| {
            let what = "leaving a group while it is being joined";
            self.trial(loopback, trials, (&what, 2), &|race| {
                multicast::joins(race, worker, multicast)
            })?;
            let what = "attaching and detaching QPs under datagrams";
            self.trial(loopback, trials, (&what, 2), &|race| {
                multicast::attachments(race, loopback, multicast)
            })
        })
    }

    #[inline(never)]
    fn report(&self, worker: &Worker<'_>) -> Result {
        let totals = &self.totals;
        if self.count.load(Relaxed) == 0 {
            return Ok(());
        }
        let facts = record! {
            "teardowns": totals.teardowns.load(Relaxed),
            "requests_succeeded": totals.succeeded.load(Relaxed),
            "requests_failed": totals.failed.load(Relaxed),
        };
        let mut run = worker.job().run.lock();
        if totals.expects_traffic.load(Relaxed) && totals.succeeded.load(Relaxed) == 0 {
            run.mark_inconclusive("no request succeeded, so no teardown raced with traffic")?;
        }
        run.facts.set("race", facts)
    }
}

/// Runs a case of the group.
#[inline(never)]
pub(super) fn run(worker: &Worker<'_>, check: &Check, case: Case) -> Result {
    let races = RaceCase {
        check,
        totals: Totals::default(),
        count: AtomicU64::new(0),
    };
    let result = match case {
        Case::RaceDestroy => races.destroy(worker),
        Case::RaceTimers => races.timers(worker),
        Case::RaceDisconnect => races.disconnect(worker),
        Case::RaceMulticast => races.multicast(worker),
        _ => Err(EINVAL),
    };
    result.and(races.report(worker))
}
