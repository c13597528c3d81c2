// SPDX-License-Identifier: GPL-2.0

//! Runs shell scripts as the child, under a mock track. `selftests/tests/check/user.sh` has the
//! real ones.

use super::*;
use crate::track::{Mark, Track};
use nix::sys::signal::Signal;
use serde_json::{json, Value};
use std::{cell::Cell, process::Command};

const DONE: &str = r#"echo '{"Done": {"run": 2, "unsupported": 0, "last": 2, "must_end": false}}'"#;
const BEGIN: &str = r#"echo '{"Begin": {"trial": 2, "title": "a PD"}}'"#;

/// A track that settles at its third mark.
#[derive(Default)]
struct Mock {
    marks: Cell<u32>,
}

impl Track for Mock {
    fn is_tracking(&self) -> Result<bool> {
        Ok(true)
    }

    fn has_ended(&self) -> bool {
        false
    }

    fn signal(&self) -> Option<Signal> {
        None
    }

    fn mark(&self, _has_failed: bool) -> Result<Mark> {
        self.marks.set(self.marks.get() + 1);
        Ok(if self.marks.get() < 3 {
            Mark::Unsettled
        } else {
            Mark::Settled
        })
    }
}

fn leak(run: &str) -> Value {
    json!({"kind": "memory", "summary": "leak", "function": "f", "run": run})
}

/// Returns the module's report on the cases a, b and c, with one that has `findings` before them.
fn delegating(findings: &[Value]) -> Report {
    let run = |case: &str| {
        let mut fact = serde_json::to_value(rdmastress_user::protocol::Target::default()).unwrap();
        fact["case"] = case.into();
        fact["track"] = "track".into();
        json!({"name": format!("check {case} on d"), "command": format!("check only={case} dev=d"),
            "verdict": "skip", "for_process": fact})
    };
    let verdict = if findings.is_empty() { "pass" } else { "fail" };
    let first = json!({"name": "check first on d", "verdict": verdict});
    let report = json!({"version": 1, "verdict": verdict, "totals": {}, "findings": findings,
        "runs": [first, run("a"), run("b"), run("c")]});
    Report::from_value(report).unwrap()
}

/// Completes `report`, and also returns the cases of each track. The child runs `script` for the
/// case b, and a track has what `finds` returns for its cases.
fn run(report: Report, script: &str, finds: fn(&str) -> Option<Value>) -> (Value, Vec<String>) {
    run_with(report, script, finds, &|_| Ok(admitting()), false)
}

/// Returns an answer of the module that admits a case.
fn admitting() -> Report {
    delegating(&[])
}

/// The same, where the module answers as `ask` does, and each track `is_stopped` or not.
fn run_with(
    mut report: Report,
    script: &str,
    finds: fn(&str) -> Option<Value>,
    ask: &dyn Fn(&str) -> Result<Report>,
    is_stopped: bool,
) -> (Value, Vec<String>) {
    let script = format!(
        r#"while read -r line; do case $line in *'"case":"b"'*) {script};; esac; {DONE}; done"#
    );
    let mut tracks = Vec::new();
    complete_with(&mut report, &|| false, ask, |cases| {
        let names: String = cases.iter().map(|case| &*case.assignment.case).collect();
        let spawn = || Child::spawn(Command::new("sh").args(["-c", &script]));
        let abort = repeat::repeat(cases, &Mock::default(), &spawn)?;
        let findings = Vec::from_iter(finds(&names));
        let verdict = if findings.is_empty() { "pass" } else { "fail" };
        let track = json!({"name": "track", "verdict": verdict, "ledgers": {"memory": "on"},
            "stopped": is_stopped});
        tracks.push(names);
        let report =
            json!({"version": 1, "verdict": verdict, "findings": findings, "runs": [track]});
        Ok(Tracked {
            report: Report::from_value(report)?,
            abort,
        })
    });
    (serde_json::to_value(report).unwrap(), tracks)
}

fn verdicts(report: &Value) -> Vec<&str> {
    let runs = report["runs"].as_array().unwrap().iter().skip(1);
    runs.map(|run| run["verdict"].as_str().unwrap()).collect()
}

#[test]
fn healthy_cases_share_one_track() {
    let (report, tracks) = run(delegating(&[]), "echo noise", |_| None);
    assert_eq!(tracks, ["abc"]);
    assert_eq!(verdicts(&report), ["pass"; 3]);
    assert_eq!(report["totals"]["pass"], 4);
    assert_eq!(report["runs"][2]["ledgers"]["memory"], "on");
    assert!(!report.to_string().contains("for_process"));
}

#[test]
fn a_failed_trial_has_its_command_and_is_retired() {
    let fault = r#"{"kind": "data", "summary": "wrong", "facts": {}, "steps": 5}"#;
    let script = format!(
        r#"case $line in *'"retired":[]'*) echo '{{"Failed": {{"trial": 2, "fault": {fault}}}}}';; esac"#
    );
    let (report, _) = run(delegating(&[]), &script, |_| None);
    assert_eq!(verdicts(&report), ["pass", "fail", "pass"]);
    assert_eq!(report["findings"].as_array().unwrap().len(), 1);
    assert_eq!(
        report["findings"][0]["command"],
        "check only=b trial=2 steps=0x5 dev=d"
    );
    assert_eq!(report["verdict"], "fail");
}

#[test]
fn a_leak_goes_to_the_case_that_shows_it_alone() {
    let (report, tracks) = run(delegating(&[]), ":", |cases| {
        cases.contains('b').then(|| leak("track"))
    });
    assert_eq!(tracks, ["abc", "a", "b"]);
    assert_eq!(verdicts(&report), ["pass", "fail", "skip"]);
    assert_eq!(report["findings"][0]["command"], "check only=b dev=d");
    assert_eq!(report["runs"][3]["leak_reported_in"], "check b on d");
}

#[test]
fn a_leak_that_no_case_shows_alone_is_kept() {
    let (report, _) = run(delegating(&[]), ":", |cases| {
        (cases == "abc").then(|| leak("track"))
    });
    assert_eq!(verdicts(&report), ["fail", "pass", "pass"]);
    assert_eq!(report["findings"][0]["command"], "check only=a,b,c dev=d");
}

#[test]
fn a_leak_that_the_module_has_found_is_not_looked_for_again() {
    let (report, tracks) = run(delegating(&[leak("check first on d")]), ":", |_| {
        Some(leak("track"))
    });
    assert_eq!(tracks, ["abc"]);
    assert_eq!(verdicts(&report), ["skip"; 3]);
    assert_eq!(report["findings"].as_array().unwrap().len(), 1);
}

#[test]
fn another_programs_growth_is_no_finding_and_no_pass() {
    let growth = |_: &str| Some(json!({"kind": "growth", "summary": "PDs", "owner": "other"}));
    let (report, _) = run(delegating(&[]), ":", growth);
    assert_eq!(verdicts(&report), ["inconclusive"; 3]);
    assert_eq!(report["findings"], json!([]));
}

#[test]
fn a_process_that_hangs_is_a_stall_of_its_trial() {
    let (report, tracks) = run(delegating(&[]), &format!("{BEGIN}; exec sleep 600"), |_| {
        None
    });
    assert_eq!(tracks, ["abc", "ac"]);
    assert_eq!(verdicts(&report), ["pass", "fail", "pass"]);
    assert_eq!(report["findings"][0]["kind"], "stall");
    assert_eq!(
        report["findings"][0]["command"],
        "check only=b trial=2 dev=d"
    );
}

#[test]
fn a_process_that_dies_or_is_stopped_is_inconclusive() {
    for (signal, reason) in [
        ("SEGV", "SIGSEGV in trial 2"),
        ("STOP", "stopped it in trial 2"),
    ] {
        let (report, _) = run(
            delegating(&[]),
            &format!("{BEGIN}; kill -{signal} $$"),
            |_| None,
        );
        assert_eq!(verdicts(&report), ["pass", "inconclusive", "pass"]);
        assert!(report["runs"][2]["reason"]
            .as_str()
            .unwrap()
            .contains(reason));
    }
}

#[test]
fn a_warning_goes_to_the_trial_that_was_running() {
    let warning = |cases: &str| {
        cases
            .contains('b')
            .then(|| json!({"kind": "kernel-warning", "summary": "warned"}))
    };
    let (report, _) = run(
        delegating(&[]),
        &format!(r#"{BEGIN}; echo '"Warned"'; exit"#),
        warning,
    );
    assert_eq!(verdicts(&report), ["pass", "fail", "pass"]);
    assert_eq!(report["findings"][0]["summary"], "trial 2 (a PD): warned");
}

#[test]
fn a_process_that_kills_itself_is_replaced() {
    let (report, tracks) = run(
        delegating(&[]),
        r#"echo '"Killing"'; kill -KILL $$"#,
        |_| None,
    );
    assert_eq!(tracks, ["abc"]);
    assert_eq!(verdicts(&report), ["pass"; 3]);
}

#[test]
fn a_trial_that_stops_working_is_no_pass() {
    let refused = r#"echo '{"Unsupported": {"trial": 2, "title": "a UC QP"}}'"#;
    let (report, _) = run(delegating(&[]), refused, |_| None);
    assert_eq!(verdicts(&report), ["pass"; 3]);

    let fewer = DONE.replace(r#""last": 2"#, r#""last": 1"#) + "; continue";
    for (later, reason) in [
        (refused, "a UC QP: it worked"),
        (&fewer, "2 trials at first"),
    ] {
        let script = format!(r#"case $line in *'"is_repeat":true'*) {later};; esac"#);
        let (report, _) = run(delegating(&[]), &script, |_| None);
        assert_eq!(verdicts(&report), ["pass", "inconclusive", "pass"]);
        assert!(report["runs"][2]["reason"]
            .as_str()
            .unwrap()
            .contains(reason));
    }
}

#[test]
fn stop_ends_the_command() {
    let mut report = delegating(&[]);
    report.runs.last_mut().unwrap().facts["for_process"]["track"] = "track inject=1".into();
    let (report, tracks) = run_with(report, ":", |_| None, &|_| Ok(admitting()), true);
    assert_eq!(tracks, ["ab"]);
    assert_eq!(
        report["runs"][3]["reason"],
        "not run, since the check was cut short"
    );
    assert_eq!(report["errors"][0]["errno"], "EINTR");
}

#[test]
fn a_track_that_the_program_stops_does_not_end_the_command() {
    let (report, tracks) = run_with(
        delegating(&[]),
        "exit",
        |_| None,
        &|_| Ok(admitting()),
        true,
    );
    assert_eq!(tracks, ["abc", "ac"]);
    assert_eq!(verdicts(&report), ["pass", "inconclusive", "pass"]);
}

#[test]
fn a_case_that_is_no_longer_admitted_is_not_run() {
    let ask = |line: &str| match line {
        "check only=a coverage=0 format=json dev=d" => Ok(admitting()),
        "check only=b coverage=0 format=json dev=d" => {
            let run = json!({"name": "check b on d", "verdict": "skip", "reason": "needs force=1"});
            Report::from_value(
                json!({"version": 1, "verdict": "skip", "findings": [], "runs": [run]}),
            )
        }
        _ => anyhow::bail!("busy"),
    };
    let (report, tracks) = run_with(delegating(&[]), ":", |_| None, &ask, false);
    assert_eq!(tracks, ["a"]);
    assert_eq!(verdicts(&report), ["pass", "skip", "inconclusive"]);
}

#[test]
fn misuse_needs_both_admissions() {
    let allowing = |may_misuse: bool| {
        let mut report = delegating(&[]);
        for run in report.runs.iter_mut().skip(1) {
            run.facts["for_process"]["may_misuse"] = may_misuse.into();
        }
        report
    };
    let script = r#"case $line in *'"may_misuse":true'*) exit;; esac"#;
    for (first, fresh) in [(true, true), (true, false), (false, true)] {
        let (report, _) = run_with(
            allowing(first),
            script,
            |_| None,
            &|_| Ok(allowing(fresh)),
            false,
        );
        assert_eq!(report["runs"][2]["verdict"] != "pass", first && fresh);
    }
}

#[test]
fn coverage_adds_up() {
    let report = |reached: u32, missed: Value| {
        let module = json!({"reached": reached, "functions": 5, "missed": missed});
        let report = json!({"version": 1, "verdict": "pass", "findings": [], "runs": [], "coverage": {"m": module}});
        Report::from_value(report).unwrap()
    };
    let mut sum = report(1, json!(["a", "b", "b", "c"]));
    sum.add_coverage(&report(2, json!(["b", "c", "d"])));
    assert_eq!(
        sum.facts["coverage"]["m"],
        json!({"reached": 3, "functions": 5, "missed": ["b", "c"]})
    );
}
