// SPDX-License-Identifier: GPL-2.0

//! The judge of object numbers, on simulated allocators.

use crate::{
    ledger::analysis::{
        cache_fill::SMALL_CACHE,
        numbers::{largest_round, NumberHistory},
        schedule::{NextStep, Schedule},
        Assessment,
    },
    seeded::for_seeds,
    util::random::Random,
};
use std::collections::{BTreeSet, VecDeque};

const INTERVAL: u64 = 4096;
/// Time passes in ticks: one for each interval, and this many for each wait.
const WAIT: u64 = 10;

#[derive(Clone, Copy, Debug)]
enum Policy {
    LowestFree,
    RoundRobin,
    Random,
}

/// What the driver does with the number of an object that is destroyed.
#[derive(Clone, Copy, Debug)]
enum Release {
    AtOnce,
    /// It keeps all of them for its next creates.
    Cache,
    /// It holds back the latest so many from reuse.
    Quarantine(usize),
    /// It frees each after so many ticks.
    Late(u64),
    /// It loses one in so many.
    Lose(u64),
}

/// What another consumer holds, of which the core's counts show nothing.
#[derive(Clone, Copy, Debug)]
enum Neighbour {
    Nothing,
    /// Up to this many numbers, and a different count at each reading.
    Churns(u64),
    /// This many more with each tick.
    Grows(u64),
    /// This many more during each of the first two intervals.
    Starts(u64),
}

#[derive(Clone, Copy, Debug)]
struct Case {
    policy: Policy,
    release: Release,
    neighbour: Neighbour,
    capacity: u64,
    /// The numbers that are free before the run.
    free: u64,
    count: u64,
}

#[derive(Debug)]
struct Outcome {
    assessment: Assessment,
    intervals: u64,
    settles: u64,
    /// Numbers that the driver still had at the end.
    kept: u64,
}

struct Driver {
    case: Case,
    random: Random,
    free: BTreeSet<u64>,
    next: u64,
    /// Numbers that are neither in use nor free, each with the tick of its release.
    held: VecDeque<(u64, u64)>,
    destroyed: u64,
    now: u64,
}

impl Driver {
    fn create(&mut self) -> u64 {
        if let (Release::Cache, Some(&(number, _))) = (self.case.release, self.held.front()) {
            self.held.pop_front();
            return number;
        }
        let from = match self.case.policy {
            Policy::LowestFree => 0,
            Policy::RoundRobin => self.next,
            Policy::Random => self.random.between(0, self.case.free),
        };
        let found = self.free.range(from..).next().or(self.free.first());
        let number = *found.expect("the run has used up the numbers");
        self.free.remove(&number);
        self.next = number + 1;
        number
    }

    fn destroy(&mut self, number: u64) {
        self.destroyed += 1;
        match self.case.release {
            Release::Lose(every) if self.destroyed % every == 0 => (),
            Release::AtOnce | Release::Lose(_) => drop(self.free.insert(number)),
            _ => self.held.push_back((number, self.now)),
        }
        self.expire();
    }

    fn expire(&mut self) {
        while let Some(&(number, since)) = self.held.front() {
            match self.case.release {
                Release::Quarantine(most) if self.held.len() > most => (),
                Release::Late(ticks) if self.now >= since + ticks => (),
                _ => break,
            }
            self.held.pop_front();
            self.free.insert(number);
        }
    }

    fn kept(&self) -> u64 {
        self.case.free - self.free.len() as u64
    }

    /// Lets a tick pass, and counts the numbers that are taken.
    fn read(&mut self) -> i64 {
        self.now += 1;
        self.expire();
        let others = match self.case.neighbour {
            Neighbour::Nothing => 0,
            Neighbour::Churns(most) => self.random.between(0, most),
            Neighbour::Grows(rate) => rate * self.now,
            Neighbour::Starts(rate) => rate * self.now.min(2),
        };
        (self.kept() + others) as i64
    }
}

impl Case {
    /// Returns a flawless driver of any policy and size, with the default count or a smaller one.
    fn any(random: &mut Random) -> Self {
        let (capacity, free) =
            random.pick(&[(1024, 1008), (32768, 2764), (32768, 32762), (65536, 65000)]);
        let usual = INTERVAL.min(largest_round(free));
        Self {
            policy: random.pick(&[Policy::LowestFree, Policy::RoundRobin, Policy::Random]),
            release: Release::AtOnce,
            neighbour: Neighbour::Nothing,
            capacity,
            free,
            count: random.pick(&[1, usual, usual]),
        }
    }

    /// Returns the verdict on a total loss, which cannot outgrow a cache if others hold nearly all.
    fn verdict_of_a_loss(&self) -> Assessment {
        if self.free < self.capacity / 2 {
            Assessment::Inconclusive
        } else {
            Assessment::Fail
        }
    }

    /// Consults the judge as `src/ledger/numbers.rs` does.
    fn run(self, random: &mut Random) -> Outcome {
        let mut driver = Driver {
            case: self,
            random: Random::new(random.bits()),
            free: (0..self.free).collect(),
            next: 0,
            held: VecDeque::new(),
            destroyed: 0,
            now: 0,
        };
        let mut schedule = Schedule::new(self.count, None, INTERVAL);
        let mut numbers = NumberHistory::new(0, self.free, self.capacity);
        let mut intervals = 0;
        let mut settles = 0;
        loop {
            if numbers.is_scarce() || numbers.has_recurred() {
                schedule.end();
            }
            // With no fill, a slow loss is judged on the intervals so far.
            if numbers.judge(&schedule.state()) == Assessment::NeedFill {
                schedule.end();
            }
            let assessment = numbers.judge(&schedule.state());
            match schedule.next(assessment) {
                NextStep::Work(rounds) if assessment != Assessment::Fail => {
                    let limit = numbers.interval_limit(true).unwrap_or(u64::MAX);
                    let rounds = rounds.min(limit / self.count).max(1);
                    for _ in 0..rounds {
                        let objects: Vec<_> = (0..self.count).map(|_| driver.create()).collect();
                        objects
                            .into_iter()
                            .for_each(|number| driver.destroy(number));
                    }
                    numbers
                        .interval(driver.read(), rounds * self.count)
                        .unwrap();
                    schedule.interval_done(rounds, rounds * self.count);
                    intervals += 1;
                }
                NextStep::Settle => {
                    let mut quiet = 0;
                    while quiet < WAIT {
                        quiet = if numbers.idle(driver.read()) {
                            0
                        } else {
                            quiet + 1
                        };
                    }
                    numbers.settle();
                    schedule.settle_done();
                    settles += 1;
                }
                _ => {
                    let kept = driver.kept();
                    return Outcome {
                        assessment,
                        intervals,
                        settles,
                        kept,
                    };
                }
            }
        }
    }
}

#[track_caller]
fn always(arrange: impl Fn(&mut Case, &mut Random), good: impl Fn(&Case, &Outcome) -> bool) {
    for_seeds(40, |random| {
        let mut case = Case::any(random);
        arrange(&mut case, random);
        let outcome = case.run(random);
        assert!(good(&case, &outcome), "{outcome:?} for {case:?}");
    });
}

#[test]
fn every_policy_passes_in_four_intervals_without_waiting() {
    always(
        |_, _| (),
        |_, outcome| {
            (outcome.assessment, outcome.intervals, outcome.settles) == (Assessment::Pass, 4, 0)
        },
    );
}

#[test]
fn numbers_that_are_held_back_are_not_accused() {
    always(
        |case, random| {
            let quarantine = random.between(1, SMALL_CACHE.min(case.capacity / 4)) as usize;
            let late = random.between(1, 2 * WAIT);
            case.release = random.pick(&[
                Release::Cache,
                Release::Quarantine(quarantine),
                Release::Late(late),
            ]);
        },
        |_, outcome| outcome.assessment != Assessment::Fail,
    );
}

#[test]
fn a_cache_passes() {
    always(
        |case, _| case.release = Release::Cache,
        |_, outcome| outcome.assessment == Assessment::Pass,
    );
}

#[test]
fn neighbours_are_not_accused() {
    always(
        |case, random| {
            let rate = random.between(1, case.free / 8);
            case.neighbour = random.pick(&[
                Neighbour::Churns(rate),
                Neighbour::Grows(rate),
                Neighbour::Starts(rate),
            ]);
        },
        |_, outcome| outcome.assessment != Assessment::Fail,
    );
}

#[test]
fn a_total_loss_is_proved_in_three_intervals_and_spares_half() {
    always(
        |case, random| {
            case.release = Release::Lose(1);
            case.neighbour = random.pick(&[Neighbour::Nothing, Neighbour::Churns(4)]);
        },
        |case, outcome| {
            outcome.assessment == case.verdict_of_a_loss()
                && outcome.intervals == 3
                && outcome.kept <= case.free / 2
        },
    );
}

#[test]
fn a_partial_loss_is_found_and_spares_half() {
    always(
        |case, random| {
            case.release = Release::Lose(random.pick(&[2, 3, 10, 100]));
            case.free = case.capacity - 16;
        },
        |case, outcome| {
            outcome.assessment == Assessment::Fail && outcome.kept <= case.free / 2 + case.free / 64
        },
    );
}

#[test]
fn a_count_that_leaves_no_room_for_the_proof_is_inconclusive() {
    always(
        |case, _| {
            case.release = Release::Lose(1);
            case.count = case.free / 2;
        },
        |_, outcome| outcome.assessment == Assessment::Inconclusive && outcome.intervals == 1,
    );
}
