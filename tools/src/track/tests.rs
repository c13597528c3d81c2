// SPDX-License-Identifier: GPL-2.0

//! Repeats real programs under a mock track. `selftests/tests/track/program.sh` has the real one.

use super::*;
use crate::report::Verdict;
use indicatif::ProgressBar;
use serde_json::json;
use std::{cell::Cell, fs, path::Path};
use tempfile::TempDir;

/// A track whose events the program sets off, by making files in `directory`.
struct Mock {
    directory: TempDir,
    /// How often the progress has been read.
    reads: Cell<u32>,
    marks: Cell<u32>,
    settles_at: u32,
}

impl Mock {
    fn settling_at(settles_at: u32) -> Self {
        Self {
            directory: TempDir::new().unwrap(),
            reads: Cell::new(0),
            marks: Cell::new(0),
            settles_at,
        }
    }

    fn has(&self, name: &str) -> bool {
        self.directory.path().join(name).exists()
    }

    fn file(&self, name: &str) -> String {
        fs::read_to_string(self.directory.path().join(name)).unwrap()
    }

    fn shell(&self, script: &str) -> Workload {
        let script = format!("cd \"$0\" || exit; {script}");
        Workload {
            program: "sh".into(),
            args: vec!["-c".into(), script.into(), self.directory.path().into()],
            ends_at_verdict: true,
            ignores_failure: false,
        }
    }

    /// Repeats `workload`, and returns what becomes of a report in which the module says `verdict`.
    fn report(&self, workload: &Workload, verdict: &str) -> Value {
        let findings = match verdict {
            "fail" => json!([{"kind": "memory", "summary": "leak", "run": "track on a"}]),
            _ => json!([]),
        };
        let report = json!({"version": 1, "verdict": verdict, "findings": findings,
            "totals": {"pass": 1, "fail": 0, "inconclusive": 0, "skip": 0},
            "runs": [{"name": "track on a", "verdict": verdict}]});
        let mut report = Report::from_value(report).unwrap();
        let relay = Relay::new(&ProgressBar::hidden()).unwrap();
        let (tally, error) = repeat::repeat(workload, self, &relay);
        tally.add_to(&mut report, workload, error);
        let value = serde_json::to_value(&report).unwrap();
        let stated: Verdict = serde_json::from_value(value["verdict"].clone()).unwrap();
        assert_eq!(stated, report.final_verdict());
        value
    }

    fn run(&self, script: &str) -> Value {
        self.report(&self.shell(script), "pass")
    }
}

impl Track for Mock {
    fn is_tracking(&self) -> Result<bool> {
        self.reads.set(self.reads.get() + 1);
        if self.reads.get() == 2 {
            fs::write(self.directory.path().join("attached"), "")?;
        }
        Ok(self.reads.get() >= 2)
    }

    fn has_ended(&self) -> bool {
        self.has("ended")
    }

    fn signal(&self) -> Option<Signal> {
        self.has("interrupted").then_some(Signal::SIGINT)
    }

    fn mark(&self, has_failed: bool) -> Result<Mark> {
        if self.has("broken") {
            bail!("no memory");
        } else if self.has("ending") {
            return Ok(Mark::TooLate);
        }
        self.marks.set(self.marks.get() + 1);
        if has_failed && self.has("injecting") {
            Ok(Mark::Injected)
        } else if self.marks.get() < self.settles_at {
            Ok(Mark::Unsettled)
        } else {
            Ok(Mark::Settled)
        }
    }
}

fn is_alive(pid: &str) -> bool {
    let status = fs::read_to_string(Path::new("/proc").join(pid.trim()).join("status"));
    status.is_ok_and(|status| !status.contains("zombie"))
}

#[test]
fn the_program_is_repeated_from_the_attachment_to_the_verdict() {
    let track = Mock::settling_at(3);
    let report = track.run("test -e attached && readlink /proc/$$/fd/0 >>log");
    assert_eq!(track.file("log"), "/dev/null\n".repeat(3));
    assert_eq!((track.marks.get(), &report["verdict"]), (3, &json!("pass")));
    assert_eq!(report["runs"][0]["program"]["repetitions"], 3);
}

#[test]
fn a_track_may_go_on_after_its_verdict() {
    let track = Mock::settling_at(3);
    let mut workload = track.shell("echo >>log; [ $(wc -l <log) -lt 10 ] || touch ending");
    workload.ends_at_verdict = false;
    track.report(&workload, "pass");
    assert_eq!(track.file("log").len(), 10);
}

#[test]
fn nothing_is_run_without_a_track() {
    let track = Mock::settling_at(3);
    fs::write(track.directory.path().join("ended"), "").unwrap();
    assert_eq!(track.run("touch ran")["verdict"], "inconclusive");
    assert!(!track.has("ran"));

    let track = Mock::settling_at(3);
    assert_eq!(track.run("echo >>log; touch ending")["verdict"], "pass");
    assert_eq!(track.file("log").len(), 1);
}

#[test]
fn failures_are_counted_and_most_must_not_fail() {
    let script = "echo >>log; case $(wc -l <log) in 2) exit 7;; 3 | 5) kill -KILL $$;; esac";
    let report = Mock::settling_at(4).run(script);
    let failures = &report["runs"][0]["program"]["failures"];
    assert_eq!(*failures, json!({"exit status 7": 1, "SIGKILL": 1}));
    assert_eq!(report["verdict"], "pass");

    let report = Mock::settling_at(5).run(script);
    assert_eq!(report["verdict"], "inconclusive");
    let totals = json!({"pass": 0, "fail": 0, "inconclusive": 1, "skip": 0});
    assert_eq!(report["totals"], totals);
    let reason = report["runs"][0]["reason"].as_str().unwrap();
    assert!(reason.contains("3 of 5") && reason.contains("--ignore-failure"));
}

#[test]
fn a_repetition_with_an_injected_failure_may_fail() {
    let script = "touch injecting; echo >>log; [ $(wc -l <log) -gt 3 ]";
    let report = Mock::settling_at(4).run(script);
    let program = &report["runs"][0]["program"];
    assert_eq!(program["injected"], 3);
    assert_eq!(program["failures"], json!({}));
    assert_eq!(report["verdict"], "pass");
}

#[test]
fn failures_can_be_ignored_and_excuse_no_finding() {
    let track = Mock::settling_at(2);
    let mut workload = track.shell("exit 1");
    let report = track.report(&workload, "fail");
    assert_eq!(report["verdict"], "fail");
    assert!(report["runs"][0]["inconclusive"].is_string());
    assert_eq!(report["findings"][0]["argv"][0], "sh");

    workload.ignores_failure = true;
    let report = track.report(&workload, "pass");
    assert_eq!(report["verdict"], "pass");
    assert_eq!(report["runs"][0]["program"]["failures"]["exit status 1"], 1);
}

#[test]
fn a_program_that_cannot_be_started_is_an_error() {
    for (program, errno) in [("/nonexistent", "ENOENT"), ("/", "EACCES")] {
        let track = Mock::settling_at(3);
        let mut workload = track.shell("");
        workload.program = program.into();
        let report = track.report(&workload, "pass");
        assert_eq!(report["verdict"], "error");
        assert_eq!(report["errors"][0]["errno"], errno);
        assert_eq!((track.marks.get(), &report["runs"]), (0, &json!([])));
    }
}

#[test]
fn a_mark_that_fails_is_an_error() {
    let report = Mock::settling_at(3).run("touch broken");
    assert_eq!(report["verdict"], "error");
    assert_eq!(report["runs"][0]["verdict"], "inconclusive");
    let message = "cannot mark the repetition: no memory";
    assert_eq!(report["errors"][0]["message"], message);
}

#[test]
fn the_program_is_ended_with_the_track_and_is_not_marked() {
    for (event, signal) in [("interrupted", "INT\n"), ("ended", "TERM\n")] {
        let track = Mock::settling_at(3);
        let mut workload = track.shell(&format!(
            "for s in INT TERM; do trap \"echo $s >got; exit 1\" $s; done
             sleep 100 & echo $! >pid; touch {event}; wait"
        ));
        // The tests may themselves be a background job, which ignores `SIGINT`.
        let prefix = ["--default-signal".into(), workload.program];
        workload.args.splice(..0, prefix);
        workload.program = "env".into();

        let report = track.report(&workload, "pass");
        assert_eq!((&*track.file("got"), track.marks.get()), (signal, 0));
        assert!(!is_alive(&track.file("pid")));
        let program = &report["runs"][0]["program"];
        assert_eq!(program["cut_short"], true);
        assert_eq!(program["failures"], json!({}));
    }
}

#[test]
fn a_program_that_ignores_signals_is_killed() {
    let track = Mock::settling_at(3);
    track.run("trap '' INT TERM; echo $$ >pid; touch interrupted; exec sleep 100");
    assert!(!is_alive(&track.file("pid")));
}

#[test]
fn a_program_that_waits_for_the_terminal_is_an_error() {
    let track = Mock::settling_at(3);
    let report = track.run("echo $$ >pid; kill -TTIN $$");
    let message = report["errors"][0]["message"].as_str().unwrap();
    assert!(message.contains("terminal"));
    assert!(!is_alive(&track.file("pid")));
}
