// SPDX-License-Identifier: GPL-2.0

//! A session waits for the timers that the run has armed, within its timeout and not for ever.

use super::{
    allocations::Slab,
    machine::{cycle, json, Finished, Machine, LATEST_TIME, LIMITS},
};
use crate::{
    ledger::{
        analysis::{Assessment, RunState},
        interface::{Ledger, PendingWork, RunSummary},
        plan::Interval,
        session::Clock,
    },
    report::{Run, Verdict},
    sys::SECOND,
    trace::unwind::{CREATE_QP, FREE_BUFFER},
};
use kernel::prelude::*;
use std::cell::Cell;

const COUNT: u64 = 64;

thread_local! {
    /// When the timer is due, in the machine's time.
    static EXPIRY: Cell<Option<u64>> = const { Cell::new(None) };
}

/// Follows one timer, which arms itself again after `period` if there is one.
struct Timer {
    period: Option<u64>,
}

impl Ledger<Machine> for Timer {
    fn pending_work(&self, horizon: u64) -> Result<Option<PendingWork>> {
        let now = LATEST_TIME.get();
        if EXPIRY.get().is_some_and(|expiry| expiry <= now) {
            EXPIRY.set(self.period.map(|period| now + period));
        }
        let work = EXPIRY.get().map(|expiry| PendingWork {
            function: FREE_BUFFER,
            due_in: expiry - now,
        });
        Ok(work.filter(|work| work.due_in <= horizon))
    }

    fn assess(&self, _: &RunState) -> Assessment {
        Assessment::Pass
    }

    fn report_findings(&self, summary: &RunSummary<'_>, run: &mut Run) -> Result {
        match summary.unfinished_work {
            Some(_) => run.mark_inconclusive("the timer is due too late"),
            None => Ok(()),
        }
    }
}

/// Runs a `cycle` in which each interval sets `timer` to expire after `delay`, and `leaks` or not.
fn run(timer: Timer, delay: u64, leaks: bool) -> Finished {
    let slab = Slab::new();
    let machine = &slab.machine;
    let ledgers = [slab.ledger(), Box::new(timer)];
    let mut session = machine.open(cycle(COUNT, None), LIMITS, ledgers);
    machine.finish(&mut session, |_, rounds| {
        EXPIRY.set(Some(machine.now() + delay));
        if leaks {
            (0..rounds * COUNT).for_each(|_| _ = slab.allocate(CREATE_QP, 64));
        }
        Interval::granted(rounds, COUNT)
    })
}

#[test]
fn a_healthy_run_waits_once_for_its_timers() {
    let run = json(run(Timer { period: None }, 20 * SECOND, false).run);
    assert_eq!(run["verdict"], "pass");
    assert!((20_000..21_000).contains(&run["queued_work_ms"].as_u64().unwrap()));
    assert_eq!(run["finds_one_leak_in"], 3 * COUNT);
}

#[test]
fn a_periodic_timer_is_waited_for_once_and_rules_out_no_slow_leak() {
    let period = Some(5 * SECOND);
    let run = json(run(Timer { period }, 5 * SECOND, false).run);
    assert_eq!(run["verdict"], "pass");
    assert!((5000..6000).contains(&run["queued_work_ms"].as_u64().unwrap()));
    assert!(run.get("finds_one_leak_in").is_none());
}

#[test]
fn no_leak_is_reported_while_a_timer_that_is_too_late_to_wait_for_could_free_it() {
    let soon = run(Timer { period: None }, SECOND, true);
    assert_eq!(soon.run.verdict(), Verdict::Fail);
    let late = run(Timer { period: None }, LIMITS.timeout, true);
    assert_eq!(late.run.verdict(), Verdict::Inconclusive);
    assert!(late.run.reason().unwrap().contains("has yet to run"));
}
