// SPDX-License-Identifier: GPL-2.0

//! Choosing cases and trials.

use crate::{
    cmd::{
        check::{
            cases::Case,
            contract::scripts::{self, ScriptParams},
            keys::Check,
        },
        table::{Command, Work},
    },
    commands::{accepted, refused},
    util::text::Named,
};

#[track_caller]
fn check(text: &str) -> Check {
    match accepted(text) {
        Command::Run(_, Work::Check(check)) => check,
        other => panic!("not a check: {other:?}"),
    }
}

fn names(text: &str) -> Vec<&'static str> {
    check(text).cases().map(Named::name).collect()
}

#[test]
fn cases_are_chosen_by_name_and_by_group() {
    assert_eq!(names("check"), Case::NAMES);
    assert_eq!(names("check only=Arming,flush"), ["flush", "arming"]);
    assert_eq!(
        names("check only=zero"),
        ["zero-cq", "zero-sizes", "zero-sge"]
    );
    assert_eq!(
        names("check only=srq,zero skip=zero-cq"),
        ["srq", "zero-sizes", "zero-sge"]
    );
    assert!(check("check only=user").cases().eq(Case::ALL
        .iter()
        .copied()
        .filter(|case| case.needs_process())));
    assert!(refused("check only=bad-").contains("bad-keys"));
    assert!(refused("check only=flush skip=flush").contains("no case"));
}

#[test]
fn the_traffic_group_has_every_case_with_scripts() {
    let with = check("check only=traffic");
    let without = check("check skip=Traffic");
    for &case in Case::ALL {
        let params = ScriptParams {
            seed: 0,
            sequences: 1,
            vectors: 1,
        };
        let mut has_scripts = false;
        scripts::each(case, params, &mut |_, _| {
            has_scripts = true;
            Ok(())
        })
        .unwrap();
        let has_own_traffic = matches!(
            case,
            Case::RdmaRw | Case::Boundaries | Case::Timers | Case::RaceDestroy | Case::RaceTimers
        );
        // The program has the scripts of a process.
        if !case.needs_process() {
            let sends_traffic = has_scripts || case.tests_connections() || has_own_traffic;
            assert_eq!(case.sends_traffic(), sends_traffic, "{case}");
        }
        // A case that must be named is not named by the group.
        let is_member = case.sends_traffic() && without.skip_reason(case).is_none();
        assert_eq!(with.cases().any(|chosen| chosen == case), is_member);
        assert_eq!(without.cases().any(|chosen| chosen == case), !is_member);
    }
}

#[test]
fn a_case_that_fails_on_a_healthy_kernel_must_be_named() {
    for text in ["check", "check only=all force=1", "check skip=cycle"] {
        assert!(check(text).skip_reason(Case::ZeroCq).is_some());
        assert!(check(text).skip_reason(Case::BadCq).is_none());
    }
    assert!(check("check only=zero-cq")
        .skip_reason(Case::ZeroCq)
        .is_none());
}

#[test]
fn a_trial_belongs_to_one_case() {
    assert!(refused("check trial=3").contains("one case"));
    assert!(refused("check only=limits trial=3").contains("no trials"));
    assert!(refused("check only=flush steps=3").contains("trial="));
}

#[test]
fn a_printed_command_parses_to_itself() {
    for text in [
        "check",
        "check skip=cycle,limits force=1 addr=2001:db8::1 tcp_port=7",
        "check only=random trial=9 steps=0xffffffffffffffff sequences=9",
        "check only=race duration=2m",
    ] {
        assert_eq!(check(&check(text).to_string()), check(text));
    }
}

#[test]
fn races_run_longer_with_force() {
    assert_eq!(names("check only=race").len(), 4);
    assert_eq!(check("check").race_seconds(), 1);
    assert_eq!(check("check force=1").race_seconds(), 20);
    assert_eq!(check("check force=1 duration=2m").race_seconds(), 120);
}
