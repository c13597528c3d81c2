// SPDX-License-Identifier: GPL-2.0

//! Tracks of simulated workloads, with marks and without.

use super::{
    allocations::Slab,
    driver::SECOND as TICKS,
    machine::{json, Machine, LIMITS},
};
use crate::{
    ledger::{
        analysis::{
            gauge::Gauge,
            tracked::{TrackState, MAX_TRACKED_INTERVALS},
            trend, Assessment, Merge, Readings, RunState,
        },
        gauge_report::GaugeReport,
        interface::{Ledger, RunSummary},
        session::Clock,
        track::TrackSession,
    },
    report::{Kind, Run, Verdict},
    seeded::for_seeds,
    sys::{MILLISECOND, SECOND},
    trace::unwind::{CREATE_QP, MODIFY_QP, POST_BUFFER},
    util::random::Random,
};
use kernel::prelude::*;
use std::{
    cell::Cell,
    collections::VecDeque,
    sync::{Arc, Mutex},
};

const SIZE: u64 = 64;

/// What the simulated consumers have done.
#[derive(Default)]
struct Consumers {
    /// For each live object, its allocation and the interval in which it was created.
    objects: Vec<(u64, usize)>,
    interval: usize,
    /// The references that are held by no object.
    references: i64,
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
        let report = GaugeReport {
            kind: Kind::Reference,
            key: "units",
            what: &"units",
            consequence: "they are lost",
        };
        report.record(&self.gauge, summary, run)
    }
}

/// A machine with consumers, under a track.
struct Tracked {
    slab: Slab,
    consumers: Arc<Mutex<Consumers>>,
    session: TrackSession<Machine>,
    /// The allocations that are to be freed, with their times.
    late_frees: VecDeque<(u64, u64)>,
    announced: Cell<usize>,
}

impl Tracked {
    fn new() -> Self {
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

    fn allocate(&self, site: usize) -> u64 {
        self.consumers.lock().unwrap().is_active = true;
        self.slab.allocate_shared(site, SIZE)
    }

    fn leak(&self, count: u64) {
        (0..count).for_each(|_| _ = self.allocate(MODIFY_QP));
    }

    fn create(&self) {
        let allocation = self.allocate(CREATE_QP);
        let mut consumers = self.consumers.lock().unwrap();
        let interval = consumers.interval;
        consumers.objects.push((allocation, interval));
    }

    /// Destroys each object with a chance of one in `lifetime`, and creates about as many as would
    /// keep `population` alive.
    fn churn(&self, population: u64, lifetime: u64, random: &mut Random) {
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

    fn mark(&mut self, millis: u64) {
        self.pass_time(millis);
        let machine = &self.slab.machine;
        if self.session.mark(machine, machine).unwrap() {
            self.report();
        }
    }

    fn tick(&mut self) {
        self.pass_time(10_000);
        let machine = &self.slab.machine;
        if self.session.tick(machine, machine).unwrap() {
            self.report();
        }
    }

    fn report(&mut self) -> Run {
        let mut run = Run::default();
        let announce = |_: &_| self.announced.set(self.announced.get() + 1);
        self.session.report(&mut run, &announce).unwrap();
        run.finish();
        run
    }

    fn stop(&mut self) -> Run {
        // The machine's clock frees nothing, so what would be freed during the wait goes first.
        self.pass_time(LIMITS.settle / MILLISECOND);
        let machine = &self.slab.machine;
        self.session.end(machine, machine).unwrap();
        self.session.settle(machine, machine).unwrap();
        self.report()
    }

    /// Repeats `work`, which takes `millis`, until the verdict is settled.
    fn repeat(&mut self, millis: u64, mut work: impl FnMut(&mut Self)) -> Run {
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

fn summaries(run: &Run) -> Vec<&str> {
    run.findings()
        .iter()
        .map(|finding| &*finding.summary)
        .collect()
}

#[test]
fn a_healthy_workload_passes_at_its_eighth_mark() {
    let mut tracked = Tracked::new();
    tracked.leak(100);
    let run = tracked.repeat(100, |tracked| {
        tracked.slab.free(tracked.allocate(CREATE_QP))
    });
    assert_eq!((run.verdict(), tracked.session.marks()), (Verdict::Pass, 8));
}

#[test]
fn a_leak_is_found_with_its_rate_at_any_pace_and_announced_once() {
    for (millis, count) in [(20, 1), (1000, 2), (60_000, 2), (100, 1000)] {
        let mut tracked = Tracked::new();
        let run = tracked.repeat(millis, |tracked| tracked.leak(count));
        let [summary] = summaries(&run)[..] else {
            panic!("{:?}", summaries(&run));
        };
        let expected = format!(
            "memory leak in drv_modify_qp: {} bytes per repetition",
            count * SIZE
        );
        assert!(summary.starts_with(&expected), "{summary}");
        assert_eq!(tracked.announced.get(), 1);
    }
}

#[test]
fn a_script_finds_a_leak_with_seven_marks_and_cannot_tell_with_fewer() {
    for marks in 0..12 {
        let mut tracked = Tracked::new();
        for _ in 0..marks {
            tracked.leak(2);
            tracked.mark(100);
        }
        if marks == 0 {
            tracked.leak(2);
        }
        let expected = if marks < 7 {
            Verdict::Inconclusive
        } else {
            Verdict::Fail
        };
        assert_eq!(tracked.stop().verdict(), expected, "with {marks} marks");
    }
}

#[test]
fn a_rare_leak_never_passes_a_long_script() {
    for_seeds(20, |random| {
        let mut tracked = Tracked::new();
        for _ in 0..1000 {
            tracked.leak(random.one_in(20).into());
            tracked.mark(100);
        }
        assert_eq!(tracked.stop().verdict(), Verdict::Fail);
    });
}

#[test]
fn a_cache_that_fills_within_the_time_allowed_passes() {
    for (entries, per_repetition) in [(64, 2), (256, 100), (4000, 10), (50_000, 1000)] {
        let mut cache = VecDeque::new();
        let run = Tracked::new().repeat(100, |tracked| {
            for _ in 0..per_repetition {
                cache.push_back(tracked.allocate(POST_BUFFER));
                if cache.len() > entries {
                    tracked.slab.free(cache.pop_front().unwrap());
                }
            }
        });
        assert_eq!(
            run.verdict(),
            Verdict::Pass,
            "with {entries} entries: {:?}",
            run.reason()
        );
    }
}

#[test]
fn late_frees_pass_and_do_not_hide_a_leak_at_their_site() {
    for leaks in [false, true] {
        let mut tracked = Tracked::new();
        for _ in 0..300 {
            let due = tracked.slab.machine.now() + 8 * SECOND;
            for _ in 0..10 {
                tracked
                    .late_frees
                    .push_back((tracked.allocate(MODIFY_QP), due));
            }
            tracked.leak(leaks.into());
            tracked.mark(100);
        }
        let expected = if leaks { Verdict::Fail } else { Verdict::Pass };
        assert_eq!(tracked.stop().verdict(), expected);
    }
}

#[test]
fn a_busy_workload_is_never_accused_and_seldom_inconclusive() {
    let (mut runs, mut passes) = (0, 0);
    for_seeds(200, |random| {
        let (population, lifetime) = (random.between(2, 300), random.pick(&[1, 2, 5, 20, 1000]));
        let mut tracked = Tracked::new();
        for _ in 0..random.between(40, 300) {
            tracked.churn(population, lifetime, random);
            tracked.tick();
        }
        let run = tracked.stop();
        assert_eq!(tracked.announced.get(), 0, "{:?}", summaries(&run));
        // The population of long-lived objects is still growing, so there is no telling.
        if lifetime <= 5 {
            runs += 1;
            passes += u32::from(run.verdict() == Verdict::Pass);
        }
    });
    assert!(passes * 100 >= runs * 95, "{passes} of {runs}");
}

#[test]
fn a_slow_leak_is_found_among_a_busy_workload_even_at_the_same_site() {
    for_seeds(20, |random| {
        let site = random.pick(&[CREATE_QP, MODIFY_QP]);
        let mut tracked = Tracked::new();
        for _ in 0..200 {
            tracked.churn(100, 2, random);
            tracked.allocate(site);
            tracked.tick();
        }
        let run = json(tracked.stop());
        assert_eq!(run["verdict"], "fail", "{}", run["reason"]);
        let rate = run["findings"][0]["bytes_per_hour"].as_f64().unwrap();
        assert!((0.8..1.5).contains(&(rate / (360 * SIZE) as f64)), "{rate}");
    });
}

#[test]
fn objects_that_pile_up_are_no_leak_of_the_kernel() {
    let mut tracked = Tracked::new();
    for _ in 0..200 {
        (0..50).for_each(|_| tracked.create());
        tracked.mark(1000);
    }
    let run = tracked.stop();
    assert!(run.findings().is_empty());
    assert!(run.reason().unwrap().contains("objects were accumulating"));
}

#[test]
fn a_leaked_reference_is_found_among_a_busy_workload() {
    for_seeds(20, |random| {
        let mut tracked = Tracked::new();
        for _ in 0..600 {
            tracked.churn(20, 2, random);
            tracked.consumers.lock().unwrap().references += 1;
            tracked.tick();
        }
        let run = tracked.stop();
        assert!(
            summaries(&run)[0].starts_with("units are never given back: 3"),
            "{:?}",
            summaries(&run)
        );
    });
}

#[test]
fn a_leak_that_begins_after_days_is_found_within_hours_and_stays_when_it_stops() {
    let mut tracked = Tracked::new();
    let ticks_per_hour = 360;
    (0..5 * 24 * ticks_per_hour).for_each(|_| tracked.tick());
    for _ in 0..10 * ticks_per_hour {
        tracked.leak(1);
        tracked.tick();
    }
    assert_eq!(tracked.announced.get(), 1);
    (0..5 * 24 * ticks_per_hour).for_each(|_| tracked.tick());
    let run = json(tracked.stop());
    assert_eq!(run["verdict"], "fail");
    let timeline = run["timeline"].as_array().unwrap();
    assert!((64..=128).contains(&timeline.len()));
    assert_eq!(
        timeline.last().unwrap()["bytes"],
        10 * ticks_per_hour * SIZE
    );
}

#[test]
fn a_finding_is_withdrawn_if_its_memory_comes_back() {
    let mut tracked = Tracked::new();
    let mut kept = Vec::new();
    for _ in 0..40 {
        kept.push(tracked.allocate(MODIFY_QP));
        tracked.tick();
    }
    assert_eq!(tracked.report().verdict(), Verdict::Fail);
    kept.into_iter()
        .for_each(|address| tracked.slab.free(address));
    tracked.tick();
    let run = json(tracked.stop());
    assert_eq!(run["verdict"], "pass");
    assert!(run["notes"].to_string().contains("withdrawn"));
}

#[test]
fn a_short_workload_that_has_leaked_does_not_pass_for_the_idle_time_after_it() {
    for (ticks, count, expected) in [
        (10, 5, Verdict::Inconclusive),
        (2, 5000, Verdict::Inconclusive),
        (2, 40_000, Verdict::Fail),
    ] {
        let mut tracked = Tracked::new();
        tracked.tick();
        for _ in 0..ticks {
            tracked.leak(count);
            tracked.tick();
        }
        (0..30).for_each(|_| tracked.tick());
        assert_eq!(tracked.stop().verdict(), expected, "with {count}");
    }
}

#[test]
fn a_counter_that_leaks_does_not_pass_after_a_burst_or_after_a_fall_in_the_warm_up() {
    let change = |tracked: &Tracked, by| tracked.consumers.lock().unwrap().references += by;
    let mut burst = Tracked::new();
    for tick in 0..30 {
        change(&burst, if tick < 3 { 5000 } else { 0 });
        burst.tick();
    }
    assert_eq!(burst.stop().verdict(), Verdict::Inconclusive);

    let mut after_fall = Tracked::new();
    for by in [-100, 1, 1, 1, 1] {
        change(&after_fall, by);
        after_fall.mark(100);
    }
    assert!(after_fall.stop().reason().unwrap().contains("rose by 4"));
}

#[test]
fn a_counter_is_judged_without_the_ledgers_of_allocations() {
    let mut tracked = Tracked::new();
    for _ in 0..40 {
        tracked.consumers.lock().unwrap().references += 1;
        tracked.tick();
    }
    assert_eq!(tracked.stop().verdict(), Verdict::Fail);
}

#[test]
fn a_ring_from_before_the_track_passes() {
    let mut tracked = Tracked::new();
    let mut ring: VecDeque<_> = (0..512).map(|_| tracked.slab.new_address()).collect();
    let run = tracked.repeat(1000, |tracked| {
        tracked.slab.free(ring.pop_front().unwrap());
        ring.push_back(tracked.allocate(POST_BUFFER));
    });
    assert_eq!((run.verdict(), tracked.session.marks()), (Verdict::Pass, 8));
}
