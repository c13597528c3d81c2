// SPDX-License-Identifier: GPL-2.0

//! Runs a session over a simulated driver, with a ledger that reads the driver's units.

use super::{
    driver::Behaviour,
    machine::{cycle, Machine, Others, LIMITS},
};
use crate::{
    cmd::cycle::keys::Order,
    ledger::{
        analysis::{
            cache_fill::LARGE_CACHE, gauge::Gauge, survivors::SiteHistory, Assessment, Merge,
            Readings, RunState,
        },
        gauge_report::GaugeReport,
        interface::{Ledger, PossibleCache, RunSummary},
        known_leaks::LeakSource,
        plan::{Interval, Plan},
        session::DeviceCounts,
    },
    report::{Finding, Kind, Run, Verdict},
    util::random::Random,
};
use kernel::prelude::*;

/// How the simulated counters are reported.
pub const UNITS: GaugeReport<'static> = GaugeReport {
    kind: Kind::Reference,
    key: "units",
    what: &"units",
    consequence: "they are lost",
};

const REFERENCES_PER_OBJECT: u64 = 4;

/// How the driver's units are watched.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Judge {
    /// As the allocations of a site.
    Survivors,
    /// As a counter.
    Gauge,
    /// Only through the creates that fail.
    Capacity,
}

/// One run.
#[derive(Clone, Copy, Debug)]
pub(super) struct Case {
    pub(super) judge: Judge,
    pub(super) behaviour: Behaviour,
    pub(super) others: Others,
    pub(super) count: u64,
    pub(super) rounds: Option<u64>,
    pub(super) order: Order,
    pub(super) interval_objects: u64,
    /// About how long `interval_objects` take.
    pub(super) interval_time: u64,
    /// Objects that the warm-up claims on top of its own, as when one simulated object stands for
    /// many.
    pub(super) repetitions: u64,
}

/// How a run ended.
#[derive(Debug)]
pub(super) struct Outcome {
    pub(super) assessment: Assessment,
    pub(super) rounds: u64,
    pub(super) intervals: usize,
    pub(super) settles: usize,
    /// The units that are live at the end.
    pub(super) live: u64,
}

impl Case {
    pub(super) fn run(self, random: &mut Random) -> Outcome {
        let machine = Machine::new(self.behaviour, self.others, random);
        let ledger: Option<Box<dyn Ledger<Machine>>> = match self.judge {
            Judge::Survivors => Some(Box::<SiteLedger>::default()),
            Judge::Gauge => Some(Box::new(CounterLedger::new(&machine))),
            Judge::Capacity => None,
        };
        let plan = Plan {
            interval_objects: self.interval_objects,
            ..cycle(self.count, self.rounds)
        };
        let mut session = machine.open(plan, LIMITS, ledger);
        let mut shared_units = machine.all_objects();
        let mut extra_objects = self.repetitions;
        let finished = machine.finish(&mut session, |_, rounds| {
            let mut interval = self.interval(&machine, rounds, random);
            interval.objects += std::mem::take(&mut extra_objects);
            // Each new object of another consumer keeps one of the run's allocations alive.
            while self.judge == Judge::Survivors && shared_units < machine.all_objects() {
                machine.driver.borrow_mut().take();
                shared_units += 1;
            }
            interval
        });

        let assessment = session.assessment();
        let verdict = match assessment {
            Assessment::Pass => Verdict::Pass,
            Assessment::Fail => Verdict::Fail,
            _ => Verdict::Inconclusive,
        };
        assert_eq!(finished.run.verdict(), verdict, "{self:?}");
        let live = machine.driver.borrow().live;
        Outcome {
            assessment,
            rounds: session.rounds(),
            intervals: finished.intervals,
            settles: finished.settles,
            live,
        }
    }

    fn interval(&self, machine: &Machine, rounds: u64, random: &mut Random) -> Interval {
        let mode = self.interval_time * random.between(80, 120) / 100 / self.interval_objects;
        let mut interval = Interval {
            rounds,
            granted: self.count,
            ..Interval::default()
        };
        machine.driver.borrow_mut().survivors.push(0);
        for _ in 0..rounds {
            let foreign = machine.foreign_units();
            let mut driver = machine.driver.borrow_mut();
            let granted = driver.round(self.count, self.order, mode, foreign);
            interval.objects += granted;
            interval.granted = interval.granted.min(granted);
        }
        interval.refusal = (interval.granted < self.count).then_some(ENOMEM);
        interval
    }
}

/// Reads the driver's units as the allocations of one site.
#[derive(Default)]
struct SiteLedger {
    survivors: Vec<u64>,
    totals: Readings,
    /// The last of the driver's intervals that belong to the warm-up.
    warm_up_end: usize,
}

impl SiteLedger {
    fn count(&mut self, machine: &Machine) -> i64 {
        let driver = machine.driver.borrow();
        let (warm_up, later) = driver.survivors.split_at(self.warm_up_end + 1);
        self.survivors = [&[warm_up.iter().sum()], later].concat();
        driver.live as i64
    }
}

impl Ledger<Machine> for SiteLedger {
    fn end_interval(&mut self, machine: &Machine, _: u64, _: &RunState) -> Result {
        let live = self.count(machine);
        self.totals.push(live)
    }

    fn read_idle(&mut self, machine: &Machine) -> Result<bool> {
        let live = self.count(machine);
        let was_freed = Some(live) < self.totals.latest();
        self.totals.revise(live);
        Ok(was_freed)
    }

    fn mark_settled(&mut self) {
        self.totals.settle();
    }

    fn assess(&self, state: &RunState) -> Assessment {
        let history = SiteHistory {
            survivors: &self.survivors,
            totals: &self.totals,
            bytes: 0,
            older_freed: 0,
            is_indirect: false,
            has_packets: false,
            max_cache_entries: LARGE_CACHE,
        };
        history.judge(state)
    }

    fn read_caches(&self, machine: &Machine, _: u64, caches: &mut KVVec<PossibleCache>) -> Result {
        let cache = PossibleCache {
            source: LeakSource::Site(crate::trace::Allocator::Slab, 0),
            entries: machine.driver.borrow().live,
            max_entries: LARGE_CACHE,
            headroom: u64::MAX,
        };
        Ok(caches.push(cache, GFP_KERNEL)?)
    }

    fn merge_intervals(&mut self, merge: Merge) {
        assert_eq!(merge, Merge::ALL);
        self.warm_up_end += self.survivors.len() - 1;
        self.survivors = vec![self.survivors.iter().sum()];
        self.totals.merge(merge);
    }

    fn report_findings(&self, summary: &RunSummary<'_>, run: &mut Run) -> Result {
        match self.assess(&summary.state) {
            Assessment::Pass => Ok(()),
            Assessment::Fail => run.find(Finding::new(Kind::Memory, "leak")?),
            _ => run.mark_inconclusive("growth"),
        }
    }
}

/// Reads the units of the driver and of its other consumers as one counter.
struct CounterLedger {
    gauge: Gauge,
}

fn read_counter(machine: &Machine) -> i64 {
    let live = machine.driver.borrow().live;
    (live + machine.foreign_units()) as i64
}

impl CounterLedger {
    fn new(machine: &Machine) -> Self {
        let gauge = Gauge::new(read_counter(machine), REFERENCES_PER_OBJECT);
        Self { gauge }
    }
}

impl Ledger<Machine> for CounterLedger {
    fn end_interval(&mut self, machine: &Machine, _: u64, _: &RunState) -> Result {
        self.gauge.interval(read_counter(machine))
    }

    fn read_idle(&mut self, machine: &Machine) -> Result<bool> {
        Ok(self.gauge.idle(read_counter(machine)))
    }

    fn mark_settled(&mut self) {
        self.gauge.settle();
    }

    fn assess(&self, state: &RunState) -> Assessment {
        self.gauge.judge(state)
    }

    fn begin_cache_fill(&mut self, state: &RunState) {
        self.gauge.begin_cache_fill(self.assess(state));
    }

    fn read_caches(&self, machine: &Machine, _: u64, caches: &mut KVVec<PossibleCache>) -> Result {
        PossibleCache::add_counter(caches, "units", &self.gauge, read_counter(machine))
    }

    fn merge_intervals(&mut self, merge: Merge) {
        self.gauge.merge(merge);
    }

    fn report_findings(&self, summary: &RunSummary<'_>, run: &mut Run) -> Result {
        UNITS.record(&self.gauge, summary, run)
    }
}
