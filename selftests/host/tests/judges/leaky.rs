// SPDX-License-Identifier: GPL-2.0

//! Leaks never pass within the sensitivity that a report states, and an open run reports them.

use super::{
    driver::{Leak, WarmUp},
    *,
};
use crate::ledger::analysis::{
    gauge::Gauge,
    schedule::{NextStep, Schedule},
    Assessment::{Fail, Pass},
};

fn is_reported(outcome: &Outcome) -> bool {
    outcome.assessment == Fail
}

fn does_not_pass(outcome: &Outcome) -> bool {
    outcome.assessment != Pass
}

fn leak(case: &mut Case, one_in: u64) -> &mut Leak {
    case.behaviour.leak.insert(Leak {
        one_in,
        at_random: false,
        from_round: 0,
    })
}

/// Gives the driver a leak as rare as the `finds_one_leak_in` of its report, or a commoner one.
fn leak_within_sensitivity(case: &mut Case, random: &mut Random) {
    let mut schedule = Schedule::new(case.count, case.rounds, case.interval_objects);
    let mut intervals = Vec::new();
    while let NextStep::Work(rounds) = schedule.next(Pass) {
        schedule.interval_done(rounds, 0);
        intervals.push(rounds * case.count);
    }
    let window = schedule.state().window_after(intervals.len()).unwrap_or(0);
    let rarest = intervals[1..=window].iter().sum::<u64>().max(1);
    let between = random.between(1, rarest);
    leak(case, random.pick(&[1, between, between, rarest]));
}

/// Puts a cache, late frees or both at the site of the leak.
fn cover(case: &mut Case, random: &mut Random) {
    let (cache, late) = random.pick(&[(true, false), (false, true), (true, true)]);
    if cache {
        case.add_cache(&CACHES, random);
    }
    if late {
        case.add_lateness(random);
    }
}

#[test]
fn a_leak_of_every_object_is_reported_promptly() {
    let arrange = |case: &mut Case, _: &mut Random| _ = leak(case, 1);
    always(&[Judge::Survivors], arrange, |outcome| {
        is_reported(outcome) && (outcome.intervals, outcome.settles) == (7, 1)
    });
    always(&[Judge::Gauge], arrange, |outcome| {
        is_reported(outcome) && (outcome.intervals, outcome.settles) == (10, 2)
    });
}

#[test]
fn a_leak_of_every_object_is_reported_in_four_rounds_or_more() {
    let arrange = |case: &mut Case, random: &mut Random| {
        leak(case, 1);
        case.rounds = Some(random.between(4, 40));
    };
    always(&JUDGES, arrange, is_reported);
}

#[test]
fn one_object_in_a_thousand_or_in_ten_thousand_is_reported() {
    for (one_in, at_random) in [(1000, false), (1000, true), (10_000, false)] {
        let arrange = |case: &mut Case, _: &mut Random| leak(case, one_in).at_random = at_random;
        let (share, examples) = failures(&JUDGES, (20, INTERVAL), arrange, is_reported);
        assert!(share == 0.0, "{examples}");
    }
}

#[test]
fn an_open_run_reports_a_leak_within_its_sensitivity() {
    always(&JUDGES, leak_within_sensitivity, is_reported);
}

#[test]
fn an_open_run_reports_a_leak_under_a_cache_or_late_frees() {
    let arrange = |case: &mut Case, random: &mut Random| {
        leak_within_sensitivity(case, random);
        cover(case, random);
    };
    // Close to the limit, a pool or pending frees can make up exactly for what is leaked.
    all_but_one_in(1000, &JUDGES, arrange, is_reported);
}

#[test]
fn no_fixed_run_passes_a_leak_within_its_sensitivity() {
    let bare = |case: &mut Case, random: &mut Random| {
        let max = random.pick(&[8, 60]);
        case.rounds = Some(random.between(1, max));
        leak_within_sensitivity(case, random);
    };
    let covered = |case: &mut Case, random: &mut Random| {
        bare(case, random);
        cover(case, random);
    };
    always(&JUDGES, bare, does_not_pass);
    all_but_one_in(1000, &JUDGES, covered, does_not_pass);
}

/// A leak at random can spare the three intervals that clear a healthy driver. Little else is missed.
#[test]
fn a_leak_at_random_passes_about_as_rarely_as_it_spares_three_intervals() {
    for one_in in [
        SHORT_INTERVAL / 2,
        SHORT_INTERVAL,
        SHORT_INTERVAL * 10_000 / INTERVAL,
    ] {
        let arrange = |case: &mut Case, _: &mut Random| {
            case.count = SHORT_INTERVAL;
            leak(case, one_in).at_random = true;
        };
        let spared = (-3.0 * SHORT_INTERVAL as f64 / one_in as f64).exp();
        let (share, examples) = failures(&JUDGES, (1000, SHORT_INTERVAL), arrange, does_not_pass);
        assert!(share <= 1.5 * spared + 0.01, "{spared}: {examples}");
    }
}

#[test]
fn a_leak_that_starts_late_in_a_long_run_does_not_pass() {
    let starting = |first: u64, last: u64, rarest: u64, covered: bool| {
        move |case: &mut Case, random: &mut Random| {
            let rounds = case.fix_rounds(40, 130, random);
            let from_round = (rounds - 1) * random.between(first, last) / 100;
            leak(case, random.between(1, rarest)).from_round = from_round;
            if covered {
                cover(case, random);
            }
        }
    };
    always(&JUDGES, starting(10, 75, 64, false), is_reported);
    always(&JUDGES, starting(10, 85, 64, true), does_not_pass);
    always(&JUDGES, starting(90, 99, 1, false), does_not_pass);
}

#[test]
fn a_pool_that_shrinks_does_not_hide_a_leak() {
    let within = |intervals: u64| {
        move |case: &mut Case, random: &mut Random| {
            leak_within_sensitivity(case, random);
            case.behaviour.warm_up = Some(WarmUp {
                round: 0,
                units: 10_000,
                until: Some(random.between(1, case.rounds_of(intervals) - 1)),
            });
        }
    };
    always(&JUDGES, within(10), is_reported);
    always(&[Judge::Survivors], within(30), is_reported);
    always(&[Judge::Gauge], within(30), does_not_pass);
}

#[test]
fn a_reference_leak_that_outgrows_the_noise_is_reported() {
    let under = |max: u64| {
        move |case: &mut Case, random: &mut Random| {
            leak(case, 1);
            case.others = Others::Noise(random.between(1, max));
        }
    };
    always(&[Judge::Gauge], under(SHORT_INTERVAL / 4), is_reported);
    always(&[Judge::Gauge], under(2 * SHORT_INTERVAL), does_not_pass);
}

#[test]
fn the_growth_of_other_consumers_does_not_clear_a_leak() {
    let arrange = |case: &mut Case, random: &mut Random| {
        leak_within_sensitivity(case, random);
        case.others = Others::Objects(random.between(SECOND / 10, 8 * SECOND));
    };
    always(&JUDGES, arrange, does_not_pass);
}

#[test]
fn capacity_that_leaks_away_is_reported() {
    let arrange = |case: &mut Case, random: &mut Random| {
        leak(case, random.between(1, SHORT_INTERVAL / 4));
        case.count = SHORT_INTERVAL;
        case.behaviour.limit = Some(random.between(SHORT_INTERVAL / 2, SHORT_INTERVAL));
    };
    always(&[Judge::Capacity], arrange, is_reported);
}

#[test]
fn references_that_others_drop_during_the_warm_up_do_not_hide_a_leak() {
    let mut gauge = Gauge::new(100, 0);
    let mut schedule = Schedule::new(INTERVAL, None, INTERVAL);
    for value in [10, 20, 30, 40] {
        gauge.interval(value).unwrap();
        schedule.interval_done(1, INTERVAL);
    }
    assert_ne!(gauge.judge(&schedule.state()), Pass);
    assert!(!gauge.is_undisturbed());
}
