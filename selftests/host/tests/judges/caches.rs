// SPDX-License-Identifier: GPL-2.0

//! A cache, a ring or a late free is ruled out before a leak is reported, however short the intervals.

use super::{driver::Leak, *};
use crate::ledger::analysis::{
    cache_fill::{CacheFill, CacheSizes, FillProgress, MAX_CACHE_BYTES, SMALL_CACHE},
    survivors::SiteHistory,
    Assessment::{self, Fail, Inconclusive, NeedFill, NeedMore, Pass},
    Readings, RunState,
};

/// Makes the intervals as short as those of `check`, each taking up to `slowest` for an object.
fn short_intervals(case: &mut Case, slowest: u64, random: &mut Random) {
    case.interval_objects = random.between(1, 4);
    case.count = case.interval_objects;
    case.interval_time = case.interval_objects * random.between(slowest / 10, slowest);
    case.repetitions = 0;
}

fn leak(case: &mut Case, one_in: u64) {
    case.behaviour.leak = Some(Leak {
        one_in,
        at_random: false,
        from_round: 0,
    });
}

#[test]
fn a_cache_passes_short_intervals() {
    let arrange = |case: &mut Case, random: &mut Random| {
        short_intervals(case, SECOND / 100, random);
        let largest = random.pick(&[64, 256, SMALL_CACHE]);
        case.behaviour.cache = Some((random.pick(&CACHES), random.between(1, largest)));
    };
    always(&JUDGES, arrange, |outcome| outcome.assessment == Pass);
}

#[test]
fn a_cache_is_not_reported_however_slow_or_short_the_run() {
    let arrange = |case: &mut Case, random: &mut Random| {
        short_intervals(case, random.pick(&[SECOND / 10, 3 * SECOND]), random);
        case.behaviour.cache = Some((random.pick(&CACHES), random.between(1, SMALL_CACHE)));
        if random.one_in(2) {
            case.rounds = Some(random.between(1, 500));
        }
    };
    always(&JUDGES, arrange, |outcome| outcome.assessment != Fail);
}

#[test]
fn a_large_cache_of_host_memory_passes_a_quick_cycle() {
    let arrange = |case: &mut Case, random: &mut Random| {
        (case.count, case.interval_time, case.repetitions) = (INTERVAL, SECOND / 2, 0);
        case.behaviour.cache = Some((
            random.pick(&CACHES),
            random.between(6 * INTERVAL, LARGE_CACHE),
        ));
    };
    let passes = |outcome: &Outcome| outcome.assessment == Pass;
    let (share, examples) = failures(&[Judge::Survivors], (40, INTERVAL), arrange, passes);
    assert!(share == 0.0, "{examples}");
}

#[test]
fn a_leak_is_reported_in_short_intervals_with_or_without_a_cache_above_it() {
    let arrange = |case: &mut Case, random: &mut Random| {
        short_intervals(case, SECOND / 100, random);
        leak(case, random.between(1, 2));
        if random.one_in(2) {
            case.behaviour.cache = Some((random.pick(&CACHES), random.between(1, 256)));
        }
    };
    always(&JUDGES, arrange, |outcome| {
        outcome.assessment == Fail && outcome.live < 2 * LARGE_CACHE
    });
}

#[test]
fn a_leak_that_is_too_slow_to_prove_is_inconclusive_and_does_not_use_up_the_timeout() {
    let arrange = |case: &mut Case, random: &mut Random| {
        short_intervals(case, SECOND, random);
        case.interval_time += case.interval_objects * SECOND / 5;
        leak(case, 1);
    };
    always(&JUDGES, arrange, |outcome| {
        outcome.assessment == Inconclusive && outcome.live < 500
    });
}

#[test]
fn a_fill_that_is_not_needed_stays_within_the_budget() {
    let with_headroom = |headroom| {
        let mut caches = CacheSizes {
            headroom,
            ..CacheSizes::default()
        };
        caches.add(7 * INTERVAL, LARGE_CACHE);
        let progress = FillProgress {
            rounds: 7,
            nanos: 1000 * SECOND,
            repetitions: 7 * INTERVAL,
            caches,
        };
        CacheFill::default().start(progress, 3, 600_000 * SECOND)
    };
    assert_eq!((with_headroom(3), with_headroom(4)), (None, Some(3)));
}

const SETTLED: RunState = RunState {
    window: 3,
    is_settled: true,
    is_final: false,
    foreign_objects: 0,
    repetitions: 7,
    can_fill: true,
    has_pending_work: false,
    tracked: None,
};

/// Judges a site of which seven intervals have each left `per_interval` allocations of `size`.
fn judge_steady(per_interval: u64, size: u64, older_freed: u64, state: RunState) -> Assessment {
    let mut totals = Readings::default();
    for interval in 1..=7 {
        totals.push(interval * per_interval as i64).unwrap();
    }
    totals.settle();
    let site = SiteHistory {
        is_indirect: false,
        has_packets: false,
        survivors: &[per_interval; 7],
        totals: &totals,
        bytes: 7 * per_interval * size,
        older_freed,
        max_cache_entries: LARGE_CACHE,
    };
    site.judge(&state)
}

#[test]
fn a_few_huge_allocations_are_no_cache() {
    assert_eq!(judge_steady(1, MAX_CACHE_BYTES / 8, 0, SETTLED), NeedFill);
    assert_eq!(judge_steady(1, MAX_CACHE_BYTES / 6, 0, SETTLED), Fail);
}

#[test]
fn nothing_is_reported_while_queued_work_could_free_it() {
    let waiting = RunState {
        has_pending_work: true,
        ..SETTLED
    };
    assert_eq!(judge_steady(LARGE_CACHE, 64, 0, SETTLED), Fail);
    assert_eq!(judge_steady(LARGE_CACHE, 64, 0, waiting), Inconclusive);
}

#[test]
fn only_a_ring_that_adds_nothing_is_excused() {
    assert_eq!(judge_steady(20, 64, 140, SETTLED), Pass);
    // Nothing older freed, a leak on top of a ring, and a leak beside a larger flow.
    for older_freed in [0, 139, 4096] {
        assert_eq!(judge_steady(20, 64, older_freed, SETTLED), NeedFill);
    }
}

#[test]
fn a_ring_that_can_be_turned_over_has_to_be() {
    assert_eq!(judge_steady(INTERVAL, 64, 7 * INTERVAL, SETTLED), NeedMore);
    assert_eq!(
        judge_steady(LARGE_CACHE, 64, 7 * LARGE_CACHE, SETTLED),
        Fail
    );
}
