// SPDX-License-Identifier: GPL-2.0

//! The cases of a `check`: a leak names its trial, and is a failure only of the first case.

use super::{
    allocations::Slab,
    machine::{cycle, json, LIMITS},
};
use crate::{
    ledger::{
        analysis::{schedule::NextStep, Assessment},
        known_leaks::KnownLeaks,
        leaking_trials::Trial,
        plan::{Interval, Plan, Workload},
    },
    trace::unwind::{CREATE_QP, MODIFY_QP},
    util::random::Random,
};
use serde_json::{json, Value};

const TRIALS: u32 = 20;

/// Runs the case called `title`, choosing trials as `check` does, and returns its report.
fn run_case(title: &str, known_leaks: &KnownLeaks, mut run_trial: impl FnMut(&Slab, u32)) -> Value {
    let mut slab = Slab::new();
    slab.machine.title = title.into();
    slab.machine.known_leaks = known_leaks.clone();
    let machine = &slab.machine;
    let plan = Plan {
        workload: Workload::Trials,
        ..cycle(1, None)
    };
    let mut session = slab.open(plan, LIMITS);
    let mut growing = Vec::new();
    let finished = machine.finish(&mut session, |session, rounds| {
        session.measure_trial(machine, machine, None).unwrap();
        for number in 1..=TRIALS {
            run_trial(&slab, number);
            let command = &format!("{title} trial={number}");
            let trial = Some(Trial { number, command });
            if session.measure_trial(machine, machine, trial).unwrap() && !growing.contains(&number)
            {
                growing.push(number);
            }
        }
        for _ in 1..rounds {
            growing.iter().for_each(|&number| run_trial(&slab, number));
        }
        Interval {
            rounds,
            objects: u64::from(TRIALS) + (rounds - 1) * growing.len() as u64,
            granted: 1,
            ..Interval::default()
        }
    });
    json(finished.run)
}

/// Returns the `key` of each finding of `run`.
fn of_findings(run: &Value, key: &str) -> Value {
    let findings = run["findings"].as_array().unwrap().iter();
    findings.map(|finding| finding[key].clone()).collect()
}

/// Returns trials of which `leaking` leaks at `site`.
fn leak_in(leaking: u32, site: usize) -> impl FnMut(&Slab, u32) {
    move |slab, number| {
        let address = slab.allocate(site, 64);
        if number != leaking {
            slab.free(address);
        }
    }
}

#[test]
fn each_leak_names_its_own_trial_and_a_command_for_it() {
    let mut first = leak_in(7, CREATE_QP);
    let mut second = leak_in(TRIALS, MODIFY_QP);
    let run = run_case("check a", &KnownLeaks::default(), |slab, number| {
        first(slab, number);
        second(slab, number);
    });
    let mut found: Vec<_> = (0..2)
        .map(|index| ["function", "trial", "command"].map(|key| &run["findings"][index][key]))
        .collect();
    found.sort_by_key(|[function, ..]| function.as_str());
    assert_eq!(
        json!(found),
        json!([
            ["drv_create_qp", 7, "check a trial=7"],
            ["drv_modify_qp", 20, "check a trial=20"]
        ])
    );
}

#[test]
fn a_leak_in_every_trial_names_the_first() {
    let run = run_case("check a", &KnownLeaks::default(), |slab, _| {
        slab.allocate(CREATE_QP, 64);
    });
    assert_eq!(of_findings(&run, "trial"), json!([1]));
}

#[test]
fn trials_that_hold_an_allocation_for_a_moment_now_and_then_are_not_named() {
    let mut random = Random::new(1);
    let mut held = None;
    let mut leak = leak_in(15, CREATE_QP);
    let run = run_case("check a", &KnownLeaks::default(), |slab, number| {
        leak(slab, number);
        match held.take() {
            Some(address) => slab.free(address),
            None if number < 14 && random.one_in(4) => held = Some(slab.allocate(CREATE_QP, 64)),
            None => (),
        }
    });
    assert_eq!(of_findings(&run, "trial"), json!([15]));
}

#[test]
fn a_trial_that_fills_a_cache_at_the_site_of_the_leak_is_not_named() {
    let mut cached = 0;
    let mut leak = leak_in(15, CREATE_QP);
    let run = run_case("check a", &KnownLeaks::default(), |slab, number| {
        leak(slab, number);
        if number == 2 && cached < 128 {
            cached += 1;
            slab.allocate(CREATE_QP, 64);
        }
    });
    assert_eq!(of_findings(&run, "trial"), json!([15]));
}

#[test]
fn a_later_case_refers_to_a_known_leak_and_neither_fails_nor_passes() {
    let known_leaks = KnownLeaks::new().unwrap();
    let first = run_case("check a", &known_leaks, leak_in(3, CREATE_QP));
    assert_eq!(first["verdict"], "fail");
    assert!(first.get("leak_reported_in").is_none());

    let later = run_case("check b", &known_leaks, leak_in(5, CREATE_QP));
    assert_eq!(later["verdict"], "skip");
    assert_eq!(later["findings"], json!([]));
    assert_eq!(later["leak_reported_in"], "check a");
    let reason = later["reason"].as_str().unwrap();
    assert!(reason.contains("memory leak in drv_create_qp"), "{reason}");
    assert_eq!(later["rounds"].as_array().unwrap().len(), 4);

    let healthy = run_case("check c", &known_leaks, leak_in(0, CREATE_QP));
    assert_eq!(healthy["verdict"], "pass");
    assert!(healthy.get("leak_reported_in").is_none());
}

#[test]
fn a_later_case_still_fails_for_a_leak_of_its_own() {
    let known_leaks = KnownLeaks::new().unwrap();
    run_case("check a", &known_leaks, leak_in(3, CREATE_QP));
    let mut known = leak_in(3, CREATE_QP);
    let mut new = leak_in(4, MODIFY_QP);
    let later = run_case("check b", &known_leaks, |slab, number| {
        known(slab, number);
        new(slab, number);
    });
    assert_eq!(later["verdict"], "fail");
    assert_eq!(of_findings(&later, "function"), json!(["drv_modify_qp"]));
}

#[test]
fn a_function_that_leaks_through_another_site_in_a_later_case_is_still_one_finding() {
    let known_leaks = KnownLeaks::new().unwrap();
    run_case("check a", &known_leaks, leak_in(3, CREATE_QP));
    let later = run_case("check b", &known_leaks, |slab, _| {
        slab.kmemdup(CREATE_QP, 32);
    });
    assert_eq!(later["verdict"], "skip");
    assert_eq!(later["leak_reported_in"], "check a");
}

#[test]
fn a_leak_is_known_only_once_a_report_has_it() {
    let mut slab = Slab::new();
    let known_leaks = KnownLeaks::new().unwrap();
    slab.machine.known_leaks = known_leaks.clone();
    let mut session = slab.open(cycle(1024, None), LIMITS);
    let leak = |_: &mut _, rounds| {
        (0..rounds * 1024).for_each(|_| _ = slab.allocate(CREATE_QP, 64));
        Interval::granted(rounds, 1024)
    };
    while slab.machine.step(&mut session, leak) != NextStep::Done {}
    assert_eq!(session.assessment(), Assessment::Fail);
    drop(session);
    let later = run_case("check b", &known_leaks, leak_in(3, CREATE_QP));
    assert_eq!(later["verdict"], "fail");
}

#[test]
fn a_leak_whose_finding_was_withdrawn_fails_the_next_case() {
    let known_leaks = KnownLeaks::new().unwrap();
    let verdict = |title| run_case(title, &known_leaks, leak_in(7, CREATE_QP))["verdict"].clone();
    assert_eq!([verdict("check a"), verdict("check b")], ["fail", "skip"]);
    known_leaks.forget(&crate::report::Run::new("check a", "").unwrap());
    assert_eq!(verdict("check c"), "fail");
}
