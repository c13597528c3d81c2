// SPDX-License-Identifier: GPL-2.0

//! The clock and the device on which the tests run real sessions.

use super::driver::{Behaviour, Driver, SECOND};
use crate::{
    ib::types::Object,
    ledger::{
        analysis::schedule::{NextStep, MAX_INTERVALS},
        interface::Ledger,
        known_leaks::KnownLeaks,
        plan::{Interval, Plan, Workload},
        session::{Clock, DeviceCounts, Ledgers, Session, SessionLimits},
    },
    report::{Format, Report, Run},
    sys,
    util::random::Random,
};
use kernel::prelude::*;
use std::{
    cell::{Cell, RefCell},
    fmt,
};

/// The defaults of a run.
pub(super) const LIMITS: SessionLimits = SessionLimits {
    budget: 1 << 30,
    timeout: 600 * sys::SECOND,
    settle: 10 * sys::SECOND,
};
const GRACE_PERIOD: u64 = SECOND / 50;

thread_local! {
    /// The time that [`Clock::now`] last returned, for a ledger that is not given the machine.
    pub(super) static LATEST_TIME: Cell<u64> = const { Cell::new(0) };
}

/// What other consumers hold.
#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Others {
    #[default]
    Nothing,
    /// Up to this many units, and a different number at each reading.
    Noise(u64),
    /// One more unit each time that this long has passed.
    Units(u64),
    /// The same, with an object of theirs to show for each unit.
    Objects(u64),
}

/// A simulated driver, whose time is the machine's, and its other consumers.
pub(super) struct Machine {
    pub(super) driver: RefCell<Driver>,
    others: Others,
    random: RefCell<Random>,
    /// The title of the run, and the leaks that earlier runs have reported.
    pub(super) title: String,
    pub(super) known_leaks: KnownLeaks,
}

impl Machine {
    pub(super) fn new(behaviour: Behaviour, others: Others, random: &mut Random) -> Self {
        Self {
            random: RefCell::new(Random::new(random.bits())),
            driver: RefCell::new(Driver::new(behaviour, Random::new(random.bits()))),
            others,
            title: String::new(),
            known_leaks: KnownLeaks::default(),
        }
    }

    /// Returns a machine on which only time passes.
    pub(super) fn idle() -> Self {
        Self::new(Behaviour::default(), Others::Nothing, &mut Random::new(0))
    }

    /// Returns the units that other consumers hold.
    pub(super) fn foreign_units(&self) -> u64 {
        match self.others {
            Others::Nothing => 0,
            Others::Noise(max) => self.random.borrow_mut().between(0, max),
            Others::Units(period) | Others::Objects(period) => self.driver.borrow().now / period,
        }
    }

    /// Opens a session over `ledgers`.
    pub(super) fn open(
        &self,
        plan: Plan,
        limits: SessionLimits,
        ledgers: impl IntoIterator<Item = Box<dyn Ledger<Self>>>,
    ) -> Session<Self> {
        let mut list = KVec::new();
        for ledger in ledgers {
            list.push(ledger, GFP_KERNEL).unwrap();
        }
        let ledgers = Ledgers {
            list,
            is_complete: true,
            known_leaks: self.known_leaks.clone(),
        };
        Session::open(plan, limits, ledgers, self)
    }

    /// Does the one step that `session` asks for, calling `work` with any rounds.
    pub(super) fn step(
        &self,
        session: &mut Session<Self>,
        work: impl FnOnce(&mut Session<Self>, u64) -> Interval,
    ) -> NextStep {
        let step = session.next(self, self).unwrap();
        match step {
            NextStep::Work(rounds) | NextStep::FillCache(rounds) => {
                let interval = work(session, rounds);
                session.mark(self, self, interval).unwrap();
            }
            NextStep::Settle => Session::settle(&mut |call| call(session), self, self).unwrap(),
            NextStep::Done => (),
        }
        step
    }

    /// Follows `session` to its end, and closes it.
    pub(super) fn finish(
        &self,
        session: &mut Session<Self>,
        mut work: impl FnMut(&mut Session<Self>, u64) -> Interval,
    ) -> Finished {
        let mut finished = Finished {
            run: Run::new(&self.title, &self.title).unwrap(),
            ..Finished::default()
        };
        loop {
            match self.step(session, &mut work) {
                NextStep::Work(_) => finished.intervals += 1,
                NextStep::FillCache(_) => {
                    finished.intervals += 1;
                    finished.fill_intervals += 1;
                }
                NextStep::Settle => finished.settles += 1,
                NextStep::Done => break,
            }
            assert!(finished.intervals <= MAX_INTERVALS && finished.settles <= finished.intervals);
        }
        session.close(&mut finished.run).unwrap();
        finished.run.finish();
        finished
    }
}

/// What a session did and reported.
#[derive(Default)]
pub(super) struct Finished {
    pub(super) run: Run,
    pub(super) intervals: usize,
    pub(super) fill_intervals: usize,
    pub(super) settles: usize,
}

/// Returns `run` as it is in a JSON report, with the report's findings.
pub(super) fn json(run: Run) -> serde_json::Value {
    let mut report = Report {
        format: Format::Json,
        ..Report::default()
    };
    report.add(run).unwrap();
    let mut report: serde_json::Value = serde_json::from_str(&report.to_string()).unwrap();
    let mut run = report["runs"][0].take();
    run["findings"] = report["findings"].take();
    run
}

/// Returns the plan of a `cycle` of QPs, with one round in each interval.
pub(super) fn cycle(count: u64, rounds: Option<u64>) -> Plan {
    Plan {
        workload: Workload::Cycle,
        object: Object::Qp,
        count,
        bytes: 0,
        rounds,
        interval_objects: count,
    }
}

impl Clock for Machine {
    fn now(&self) -> u64 {
        LATEST_TIME.set(self.driver.borrow().now * (sys::SECOND / SECOND));
        LATEST_TIME.get()
    }

    fn poll(&self, period_ms: u32, is_done: &mut dyn FnMut() -> Result<bool>) -> Result {
        while !is_done()? {
            let period = u64::from(period_ms) * SECOND / 1000;
            self.driver.borrow_mut().wait(period);
        }
        Ok(())
    }

    fn flush_rcu(&self) {
        self.driver.borrow_mut().wait(GRACE_PERIOD);
    }

    fn announce_wait(&self, _: fmt::Arguments<'_>) {}
}

impl DeviceCounts for Machine {
    fn all_objects(&self) -> u64 {
        match self.others {
            Others::Objects(_) => self.foreign_units(),
            _ => 0,
        }
    }

    fn objects_of(&self, _: Object) -> u64 {
        self.all_objects()
    }

    fn advertised(&self, _: Object) -> Option<u64> {
        None
    }

    fn has_failed_destroys(&self) -> bool {
        false
    }

    fn has_firmware(&self) -> bool {
        false
    }
}
