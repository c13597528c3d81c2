// SPDX-License-Identifier: GPL-2.0

//! Sessions and their judges, on simulated drivers: no false alarm, and no false pass.

mod allocations;
mod caches;
mod case;
mod driver;
mod healthy;
mod leaky;
mod machine;
mod queued_work;
mod schedule;
mod tracked;
mod tracks;
mod trials;

use crate::{
    cmd::cycle::keys::Order,
    ledger::analysis::cache_fill::LARGE_CACHE,
    seeded::for_seeds,
    util::{random::Random, text::Named},
};
use case::{Case, Judge, Outcome};
use driver::{Behaviour, Cache, Frees, SECOND};
use machine::Others;

/// Objects in an interval of most sorts of object.
const INTERVAL: u64 = 4096;
/// Objects in an interval of connections. Most tests use it, since the judges count in intervals.
const SHORT_INTERVAL: u64 = 128;

/// The judges of what is left after an interval.
const JUDGES: [Judge; 2] = [Judge::Survivors, Judge::Gauge];

/// The caches that are full once they have been offered as much as they hold.
const CACHES: [Cache; 5] = [
    Cache::StackPool,
    Cache::QueuePool,
    Cache::Lifo,
    Cache::Fifo,
    Cache::Random,
];

impl Case {
    /// Returns an open run on a healthy driver, with any count and order and at any speed.
    ///
    /// It takes any cache to be full, so that only the judges of growth decide; see `caches`.
    fn any(judge: Judge, interval_objects: u64, random: &mut Random) -> Self {
        let uneven = random.between(2, interval_objects);
        Self {
            judge,
            behaviour: Behaviour::default(),
            others: Others::Nothing,
            count: random.pick(&[1, uneven, interval_objects, interval_objects]),
            rounds: None,
            order: random.pick(Order::ALL),
            interval_objects,
            interval_time: SECOND * random.pick(&[3, 10, 30, 100, 150]) / 100,
            repetitions: LARGE_CACHE,
        }
    }

    /// Returns how many rounds do the work of `intervals` of an open run.
    fn rounds_of(&self, intervals: u64) -> u64 {
        intervals * self.interval_objects.div_ceil(self.count)
    }

    /// Fixes the rounds at the work of `min` to `max` intervals, and returns their number.
    fn fix_rounds(&mut self, min: u64, max: u64, random: &mut Random) -> u64 {
        let rounds = random.between(self.rounds_of(min), self.rounds_of(max));
        *self.rounds.insert(rounds)
    }

    /// Gives the driver one of `caches`, of up to three intervals' worth.
    fn add_cache(&mut self, caches: &[Cache], random: &mut Random) {
        let max = random.pick(&[8, self.interval_objects, 3 * self.interval_objects]);
        self.behaviour.cache = Some((random.pick(caches), random.between(1, max)));
    }

    /// Makes the driver free up to eight seconds late.
    fn add_lateness(&mut self, random: &mut Random) {
        let max = random.pick(&[SECOND / 10, SECOND, 8 * SECOND]);
        let time = random.between(max / 10, max);
        self.behaviour.frees = random.pick(&[Frees::After(time), Frees::Every(time)]);
    }
}

/// Runs `seeds` cases for each of `judges`, as changed by `arrange`, and returns the share of them
/// whose outcome is not `good`, with the first as an example.
fn failures(
    judges: &[Judge],
    (seeds, interval_objects): (u64, u64),
    arrange: impl Fn(&mut Case, &mut Random),
    good: impl Fn(&Outcome) -> bool,
) -> (f64, String) {
    let shares = judges.iter().map(|&judge| {
        let mut all = 0;
        let mut bad = 0;
        let mut example = None;
        for_seeds(seeds, |random| {
            let mut case = Case::any(judge, interval_objects, random);
            arrange(&mut case, random);
            let outcome = case.run(random);
            assert!(case.rounds.is_none_or(|rounds| rounds == outcome.rounds));
            all += 1;
            if !good(&outcome) {
                bad += 1;
                example.get_or_insert(format!("{outcome:?} for {case:?}"));
            }
        });
        let example = example.map(|first| format!("{bad} of {all}, such as {first}\n"));
        (f64::from(bad) / f64::from(all), example.unwrap_or_default())
    });
    shares.fold((0.0, String::new()), |(worst, examples), (share, more)| {
        (share.max(worst), examples + &more)
    })
}

/// Asserts that every outcome is `good`.
#[track_caller]
fn always(
    judges: &[Judge],
    arrange: impl Fn(&mut Case, &mut Random),
    good: impl Fn(&Outcome) -> bool,
) {
    all_but_one_in(u32::MAX, judges, arrange, good);
}

/// Asserts that at most one outcome in `cases` is not `good`, where chance alone can mislead.
#[track_caller]
fn all_but_one_in(
    cases: u32,
    judges: &[Judge],
    arrange: impl Fn(&mut Case, &mut Random),
    good: impl Fn(&Outcome) -> bool,
) {
    let (share, examples) = failures(judges, (300, SHORT_INTERVAL), arrange, good);
    assert!(share * f64::from(cases) <= 1.0, "{examples}");
}
