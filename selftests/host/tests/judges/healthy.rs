// SPDX-License-Identifier: GPL-2.0

//! Healthy drivers are never reported, and pass wherever the run is long enough to tell.

use super::{driver::WarmUp, *};
use crate::ledger::analysis::Assessment::{Fail, Pass};

fn passes(outcome: &Outcome) -> bool {
    outcome.assessment == Pass
}

fn is_not_reported(outcome: &Outcome) -> bool {
    outcome.assessment != Fail
}

fn warm_up(case: &mut Case, last_round: u64, random: &mut Random) {
    case.behaviour.warm_up = Some(WarmUp {
        round: random.between(0, last_round),
        units: random.pick(&[1, 3, 50, 1000]),
        until: None,
    });
}

/// Gives the driver any mixture of a cache and late frees.
fn mixture(case: &mut Case, random: &mut Random) {
    if !random.one_in(4) {
        case.add_cache(&CACHES, random);
    }
    if random.one_in(2) {
        case.add_lateness(random);
    }
}

#[test]
fn a_driver_that_warms_up_in_one_interval_passes_in_four_without_settling() {
    always(
        &[Judge::Survivors, Judge::Gauge, Judge::Capacity],
        |case, random| warm_up(case, case.rounds_of(1) - 1, random),
        |outcome| passes(outcome) && (outcome.intervals, outcome.settles) == (4, 0),
    );
}

#[test]
fn a_healthy_driver_passes_any_number_of_rounds_without_settling() {
    always(
        &JUDGES,
        |case, random| case.rounds = Some(random.between(1, 30)),
        |outcome| passes(outcome) && outcome.settles == 0,
    );
}

#[test]
fn a_later_warm_up_costs_only_intervals() {
    always(
        &JUDGES,
        |case, random| warm_up(case, case.rounds_of(5), random),
        |outcome| passes(outcome) && outcome.intervals <= 10 && outcome.settles == 0,
    );
}

#[test]
fn a_warm_up_in_any_round_is_not_a_leak() {
    let within = |percent: u64, min: u64| {
        move |case: &mut Case, random: &mut Random| {
            let rounds = random.between(min, 60);
            case.rounds = Some(rounds);
            warm_up(case, (rounds - 1) * percent / 100, random);
        }
    };
    always(&JUDGES, within(100, 1), is_not_reported);
    always(&JUDGES, within(60, 8), passes);
}

#[test]
fn a_small_pool_passes_without_settling() {
    let pool = |case: &mut Case, random: &mut Random| {
        (case.count, case.order) = (SHORT_INTERVAL, random.pick(Order::ALL));
        case.behaviour.cache = Some((Cache::StackPool, 3));
    };
    always(&JUDGES, pool, |outcome| {
        passes(outcome) && outcome.settles == 0
    });
}

#[test]
fn caches_and_late_frees_pass_an_open_run() {
    always(&JUDGES, mixture, passes);
}

#[test]
fn caches_and_late_frees_pass_a_fixed_run() {
    let arrange = |case: &mut Case, random: &mut Random| {
        mixture(case, random);
        case.fix_rounds(16, 60, random);
    };
    always(&JUDGES, arrange, is_not_reported);
    // Lateness that first shows near the end leaves no settled total to compare with.
    all_but_one_in(200, &JUDGES, arrange, passes);
}

#[test]
fn a_cache_that_is_full_by_the_middle_of_a_short_run_is_not_a_leak() {
    let arrange = |case: &mut Case, random: &mut Random| {
        mixture(case, random);
        let rounds = random.between(1, 16);
        case.rounds = Some(rounds);
        if let Some((_, size)) = &mut case.behaviour.cache {
            *size = random.between(1, (rounds * case.count).div_ceil(2));
        }
    };
    always(&JUDGES, arrange, is_not_reported);
}

#[test]
fn a_cache_that_fills_ever_more_slowly_is_not_a_leak() {
    let arrange = |case: &mut Case, random: &mut Random| {
        mixture(case, random);
        case.add_cache(&[Cache::Hashed], random);
    };
    always(&JUDGES, arrange, is_not_reported);
}

#[test]
fn noise_on_a_counter_is_not_a_leak() {
    let arrange = |case: &mut Case, random: &mut Random| {
        case.others = Others::Noise(random.pick(&[1, 3, 10, 100]));
        if random.one_in(2) {
            case.fix_rounds(4, 40, random);
        }
    };
    always(&[Judge::Gauge], arrange, is_not_reported);
}

#[test]
fn an_open_run_passes_under_noise() {
    let arrange = |case: &mut Case, random: &mut Random| {
        case.others = Others::Noise(random.between(1, 10));
        warm_up(case, 0, random);
    };
    always(&[Judge::Gauge], arrange, passes);
}

#[test]
fn the_growth_of_other_consumers_is_not_a_leak() {
    let growing = |others: fn(u64) -> Others| {
        move |case: &mut Case, random: &mut Random| {
            let longest = random.pick(&[SECOND / 10, SECOND, 8 * SECOND]);
            case.others = others(random.between(longest / 10, longest));
            mixture(case, random);
            if random.one_in(2) {
                case.fix_rounds(8, 40, random);
            }
        }
    };
    always(&[Judge::Gauge], growing(Others::Units), is_not_reported);
    always(&JUDGES, growing(Others::Objects), is_not_reported);
}

#[test]
fn a_device_that_is_merely_full_has_not_lost_capacity() {
    let arrange = |case: &mut Case, random: &mut Random| {
        case.count = SHORT_INTERVAL;
        case.behaviour.limit = Some(random.between(SHORT_INTERVAL / 2, 3 * SHORT_INTERVAL));
        if random.one_in(2) {
            case.add_lateness(random);
        }
        if random.one_in(2) {
            case.fix_rounds(1, 20, random);
        }
        if random.one_in(2) {
            case.others = Others::Objects(random.between(SECOND / 100, 8 * SECOND));
        }
    };
    always(&[Judge::Capacity], arrange, is_not_reported);
}
