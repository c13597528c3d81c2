// SPDX-License-Identifier: GPL-2.0

//! A simulated run, which consults the judges as `src/ledger/{audit,books,sites}.rs` do.

use super::driver::{Driver, Habits, SECOND};
use crate::{
    cmd::cycle::keys::Order,
    ledger::analysis::{
        capacity::Capacity,
        fill::{Fill, Progress, Suspects, LARGE_CACHE},
        gauge::Gauge,
        schedule::{Schedule, Step, MAX_INTERVALS},
        survivors::Site,
        Assessment, Levels, Stage,
    },
    util::random::Random,
};

const POLL: u64 = SECOND / 5;
const QUIET: u64 = 10 * SECOND;
const TIMEOUT: u64 = 600 * SECOND;
const QUIET_INTERVALS: u64 = 3;
const LONGEST_SETTLE: u64 = 6;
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

/// One run.
#[derive(Clone, Copy, Debug)]
pub(super) struct Case {
    pub(super) judge: Judge,
    pub(super) habits: Habits,
    pub(super) others: Others,
    pub(super) count: u64,
    pub(super) rounds: Option<u64>,
    pub(super) order: Order,
    pub(super) interval_objects: u64,
    /// About how long `interval_objects` take.
    pub(super) interval_time: u64,
    /// How often the run has done its work before, as when one simulated object stands for many.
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

struct Audit {
    case: Case,
    random: Random,
    driver: Driver,
    schedule: Schedule,
    fill: Fill,
    /// The rounds so far, and the time that they took.
    work: (u64, u64),
    totals: Levels,
    gauge: Gauge,
    capacity: Capacity,
    objects: Levels,
    objects_before: i64,
    /// Allocations of ours that the objects of others keep alive.
    pinned: u64,
    longest_interval: u64,
}

impl Case {
    pub(super) fn run(self, random: &mut Random) -> Outcome {
        let mut audit = Audit {
            case: self,
            random: Random::new(random.bits()),
            driver: Driver::new(self.habits, Random::new(random.bits())),
            schedule: Schedule::new(self.count, self.rounds, self.interval_objects),
            fill: Fill::default(),
            work: (0, 0),
            totals: Levels::default(),
            gauge: Gauge::new(0, REFERENCES_PER_OBJECT),
            capacity: Capacity::new(self.count),
            objects: Levels::default(),
            objects_before: 0,
            pinned: 0,
            longest_interval: 0,
        };
        let initial = audit.counter();
        audit.gauge.restart(initial);
        audit.pinned = audit.foreign_objects();
        audit.objects_before = audit.pinned as i64;

        let (mut rounds, mut intervals, mut settles) = (0, 0, 0);
        loop {
            match audit.next() {
                Step::Interval(more) => {
                    audit.interval(more);
                    (rounds, intervals) = (rounds + more, intervals + 1);
                }
                Step::Settle => {
                    audit.settle();
                    settles += 1;
                }
                Step::Conclude => break,
            }
            assert!(
                intervals <= MAX_INTERVALS && settles <= intervals,
                "no end: {self:?}"
            );
        }
        Outcome {
            assessment: audit.assessment(),
            rounds,
            intervals,
            settles,
            live: audit.driver.live,
        }
    }
}

impl Audit {
    fn foreign_objects(&self) -> u64 {
        match self.case.others {
            Others::Objects(period) => self.driver.now / period,
            _ => 0,
        }
    }

    fn foreign_units(&mut self) -> u64 {
        match self.case.others {
            Others::Nothing => 0,
            Others::Noise(most) => self.random.between(0, most),
            Others::Units(period) | Others::Objects(period) => self.driver.now / period,
        }
    }

    fn counter(&mut self) -> i64 {
        (self.driver.live + self.foreign_units()) as i64
    }

    fn stage(&self) -> Stage {
        let growth = self
            .objects
            .now()
            .map_or(0, |now| now - self.objects_before);
        self.schedule.stage(growth as u64)
    }

    fn assessment(&self) -> Assessment {
        let stage = self.stage();
        let site = Site {
            born: &self.driver.born,
            totals: &self.totals,
            bytes: 0,
            displaced: 0,
            cache: LARGE_CACHE,
        };
        match self.case.judge {
            Judge::Survivors => site.judge(&stage),
            Judge::Gauge => self.gauge.judge(&stage),
            Judge::Capacity => self.capacity.judge(&stage, None),
        }
    }

    fn progress(&mut self) -> Progress {
        let mut suspects = Suspects::default();
        if self.case.judge == Judge::Survivors {
            suspects.add(self.driver.live, LARGE_CACHE);
        } else {
            let counter = self.counter();
            self.gauge.add_to(&mut suspects, counter);
        }
        Progress {
            rounds: self.work.0,
            nanos: self.work.1 * 1000,
            repetitions: self.stage().repetitions,
            suspects,
        }
    }

    fn next_fill(&mut self) -> Option<u64> {
        let time_left = TIMEOUT.saturating_sub(self.driver.now) * 1000;
        if self.fill.is_active() {
            let progress = self.progress();
            return self.fill.advance(progress, time_left);
        }
        if self.assessment() != Assessment::NeedFill {
            return None;
        }
        self.gauge.mark(Assessment::NeedFill);
        let progress = self.progress();
        let rounds = self
            .fill
            .start(progress, self.schedule.window_rounds(), time_left);
        if rounds.is_none() {
            self.schedule.end();
        }
        rounds
    }

    fn next(&mut self) -> Step {
        if let Some(rounds) = self.next_fill() {
            return Step::Interval(rounds);
        }
        let assessment = self.assessment();
        if assessment != Assessment::Fail {
            return self.schedule.next(assessment);
        }
        if self.schedule.stops_at_fault() {
            self.schedule.end();
        }
        self.schedule.next(Assessment::Pass)
    }

    fn interval(&mut self, rounds: u64) {
        let (case, start) = (self.case, self.driver.now);
        let pace = case.interval_time * self.random.between(80, 120) / 100 / case.interval_objects;
        let mut granted = case.count;
        self.driver.born.push(0);
        for _ in 0..rounds {
            let foreign = self.foreign_units();
            granted = granted.min(self.driver.round(case.count, case.order, pace, foreign));
        }
        while case.judge == Judge::Survivors && self.pinned < self.foreign_objects() {
            self.driver.take();
            self.pinned += 1;
        }
        let took = self.driver.now - start;
        let earlier = if self.work.0 == 0 {
            case.repetitions
        } else {
            0
        };
        self.work = (self.work.0 + rounds, self.work.1 + took);

        let counter = self.counter();
        self.gauge.interval(counter).unwrap();
        self.totals.push(self.driver.live as i64).unwrap();
        self.capacity.interval(granted).unwrap();
        self.objects.push(self.foreign_objects() as i64).unwrap();
        self.schedule
            .interval_done(rounds, earlier + rounds * granted);
        if self.fill.is_active() {
            self.driver.extend_warm_up();
            self.schedule.extend_warm_up();
            self.gauge.extend_warm_up();
            self.capacity.extend_warm_up();
            self.totals.merge();
            self.objects.merge();
        } else {
            self.longest_interval = self.longest_interval.max(took);
        }
        if self.schedule.could_end() && self.assessment() != Assessment::Pass {
            self.idle(SECOND / 50);
        }
    }

    /// Takes a reading after `time`, and tells whether something came back.
    fn idle(&mut self, time: u64) -> bool {
        self.driver.wait(time);
        let (live, counter) = (self.driver.live as i64, self.counter());
        let freed = self.totals.now().is_some_and(|before| live < before);
        self.totals.revise(live);
        let fell = self.gauge.idle(counter);
        freed || fell && self.case.judge == Judge::Gauge
    }

    fn settle(&mut self) {
        let (quiet, start) = (
            QUIET.max(QUIET_INTERVALS * self.longest_interval),
            self.driver.now,
        );
        let mut last_change = start;
        let waited = loop {
            if self.idle(POLL) {
                last_change = self.driver.now;
            }
            let now = self.driver.now;
            let waited = now - last_change >= quiet || now - start >= quiet * LONGEST_SETTLE;
            if waited || self.assessment() == Assessment::Pass {
                break waited;
            }
        };
        if waited {
            self.totals.settle();
            self.gauge.settle();
            self.capacity.settle();
        }
        self.schedule.settle_done();
    }
}
