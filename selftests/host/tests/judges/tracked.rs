// SPDX-License-Identifier: GPL-2.0

//! A simulated machine with consumers, under a track.

use super::{
    allocations::Slab,
    case::UNITS,
    driver::SECOND as TICKS,
    machine::{Machine, LIMITS},
};
use crate::{
    ledger::{
        analysis::{
            gauge::Gauge,
            tracked::{TrackState, MAX_TRACKED_INTERVALS},
            trend, Assessment, Merge, Readings, RunState,
        },
        interface::{Ledger, RunSummary},
        session::Clock,
        track::TrackSession,
    },
    report::Run,
    sys::MILLISECOND,
    trace::unwind::{CREATE_QP, MODIFY_QP},
    util::random::Random,
};
use kernel::prelude::*;
use std::{
    cell::Cell,
    collections::VecDeque,
    sync::{Arc, Mutex},
};

pub const SIZE: u64 = 64;

/// What the simulated consumers have done.
#[derive(Default)]
pub struct Consumers {
    /// For each live object, its allocation and the interval in which it was created.
    objects: Vec<(u64, usize)>,
    interval: usize,
    /// The references that are held by no object.
    pub references: i64,
    is_active: bool,
}

/// Stands in for the census of objects, and reads a counter that each object raises.
struct CensusLedger {
    consumers: Arc<Mutex<Consumers>>,
    totals: Readings,
    with_objects: u64,
    active: usize,
    gauge: Gauge,
}

impl CensusLedger {
    fn read(&mut self) -> i64 {
        let consumers = self.consumers.lock().unwrap();
        let bits = consumers.objects.iter().map(|(_, interval)| 1 << interval);
        self.with_objects = bits.fold(0, |all, bit| all | bit);
        consumers.objects.len() as i64 + consumers.references
    }
}

impl Ledger<Machine> for CensusLedger {
    fn begin_interval(&mut self, _: &Machine, index: usize) -> Result {
        self.consumers.lock().unwrap().interval = index;
        Ok(())
    }

    fn end_interval(&mut self, _: &Machine, _: u64, _: &RunState) -> Result {
        let references = self.read();
        let mut consumers = self.consumers.lock().unwrap();
        self.totals.push(consumers.objects.len() as i64)?;
        assert!(self.totals.intervals() <= MAX_TRACKED_INTERVALS);
        if std::mem::take(&mut consumers.is_active) {
            self.active = self.totals.intervals();
        }
        self.gauge.interval(references)
    }

    fn read_idle(&mut self, _: &Machine) -> Result<bool> {
        let references = self.read();
        Ok(self.gauge.idle(references))
    }

    fn merge_intervals(&mut self, merge: Merge) {
        self.totals.merge(merge);
        self.gauge.merge(merge);
        self.active = merge.count(self.active);
        for (_, interval) in &mut self.consumers.lock().unwrap().objects {
            *interval = merge.index(*interval);
        }
        self.read();
    }

    fn add_track_state(&self, state: &mut TrackState) {
        state.active = self.active;
        state.with_objects = self.with_objects;
        state.objects_grow = trend::may_be_rising(self.totals.values());
    }

    fn assess(&self, state: &RunState) -> Assessment {
        self.gauge.judge(state)
    }

    fn report_findings(&self, summary: &RunSummary<'_>, run: &mut Run) -> Result {
        UNITS.record(&self.gauge, summary, run)
    }
}

pub struct Tracked {
    pub slab: Slab,
    pub consumers: Arc<Mutex<Consumers>>,
    pub session: TrackSession<Machine>,
    /// The allocations that are to be freed, with their times.
    pub late_frees: VecDeque<(u64, u64)>,
    pub announced: Cell<usize>,
}

impl Tracked {
    pub fn new() -> Self {
        let slab = Slab::with_table(1 << 17);
        let consumers = Arc::new(Mutex::new(Consumers::default()));
        let census = CensusLedger {
            consumers: consumers.clone(),
            totals: Readings::default(),
            with_objects: 0,
            active: 0,
            gauge: Gauge::new(0, 1),
        };
        let mut ledgers = KVec::new();
        for ledger in [Box::new(census) as Box<dyn Ledger<Machine>>, slab.ledger()] {
            ledgers.push(ledger, GFP_KERNEL).unwrap();
        }
        let machine = &slab.machine;
        Self {
            session: TrackSession::open(LIMITS, ledgers, machine, machine).unwrap(),
            slab,
            consumers,
            late_frees: VecDeque::new(),
            announced: Cell::new(0),
        }
    }

    pub fn allocate(&self, site: usize) -> u64 {
        self.consumers.lock().unwrap().is_active = true;
        self.slab.allocate_shared(site, SIZE)
    }

    pub fn leak(&self, count: u64) {
        (0..count).for_each(|_| _ = self.allocate(MODIFY_QP));
    }

    pub fn create(&self) {
        let allocation = self.allocate(CREATE_QP);
        let mut consumers = self.consumers.lock().unwrap();
        let interval = consumers.interval;
        consumers.objects.push((allocation, interval));
    }

    /// Destroys each object with a chance of one in `lifetime`, and creates about as many as would
    /// keep `population` alive.
    pub fn churn(&self, population: u64, lifetime: u64, random: &mut Random) {
        self.consumers
            .lock()
            .unwrap()
            .objects
            .retain(|&(allocation, _)| {
                let dies = random.one_in(lifetime);
                if dies {
                    self.slab.free(allocation);
                }
                !dies
            });
        (0..population)
            .filter(|_| random.one_in(lifetime))
            .for_each(|_| self.create());
    }

    fn pass_time(&mut self, millis: u64) {
        let machine = &self.slab.machine;
        machine.driver.borrow_mut().wait(millis * TICKS / 1000);
        while self
            .late_frees
            .front()
            .is_some_and(|&(_, due)| due <= machine.now())
        {
            self.slab.free(self.late_frees.pop_front().unwrap().0);
        }
    }

    pub fn mark(&mut self, millis: u64) {
        self.pass_time(millis);
        let machine = &self.slab.machine;
        if self.session.mark(machine, machine).unwrap() {
            self.report();
        }
    }

    pub fn tick(&mut self) {
        self.pass_time(10_000);
        let machine = &self.slab.machine;
        if self.session.tick(machine, machine).unwrap() {
            self.report();
        }
    }

    pub fn report(&mut self) -> Run {
        let mut run = Run::default();
        let announce = |_: &_| self.announced.set(self.announced.get() + 1);
        self.session.report(&mut run, &announce).unwrap();
        run.finish();
        run
    }

    pub fn stop(&mut self) -> Run {
        // The machine's clock frees nothing, so what would be freed during the wait goes first.
        self.pass_time(LIMITS.settle / MILLISECOND);
        let machine = &self.slab.machine;
        self.session.end(machine, machine).unwrap();
        self.session.settle(machine, machine).unwrap();
        self.report()
    }

    /// Repeats `work`, which takes `millis`, until the verdict is settled.
    pub fn repeat(&mut self, millis: u64, mut work: impl FnMut(&mut Self)) -> Run {
        loop {
            work(self);
            self.mark(millis);
            match self.session.assessment() {
                Assessment::Fail => return self.stop(),
                Assessment::Pass if self.session.could_pass() => return self.stop(),
                _ => assert!(self.session.marks() < 5000),
            }
        }
    }
}
