// SPDX-License-Identifier: GPL-2.0

//! Tracks of simulated workloads, with marks and without.

use super::{
    machine::json,
    tracked::{Tracked, SIZE},
};
use crate::{
    ledger::session::Clock,
    report::{Run, Verdict},
    seeded::for_seeds,
    sys::SECOND,
    trace::unwind::{CREATE_QP, MODIFY_QP, POST_BUFFER},
};
use std::collections::VecDeque;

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
fn long_lives_pass_once_their_number_is_level_and_hide_no_leak() {
    let (mut healthy, mut passes) = (0, 0);
    for_seeds(200, |random| {
        let leaks = random.one_in(4);
        let mut tracked = Tracked::new();
        for _ in 0..60 {
            tracked.churn(50, 5, random);
            if leaks {
                tracked.allocate(CREATE_QP);
            }
            tracked.tick();
        }
        let has_passed = tracked.stop().verdict() == Verdict::Pass;
        assert!(!(leaks && has_passed));
        healthy += u32::from(!leaks);
        passes += u32::from(has_passed);
    });
    // The rest end on a rise that a leak could have made.
    assert!(passes * 100 >= healthy * 95, "{passes} of {healthy}");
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
