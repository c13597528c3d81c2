// SPDX-License-Identifier: GPL-2.0

//! Runs the program on saved reports. `selftests/tests/program` runs it on the module.

#![allow(
    clippy::indexing_slicing,
    clippy::unwrap_used,
    reason = "these are tests"
)]

mod baseline;
mod output;
mod track;

use serde_json::{json, Value};
use std::{fs, process::Command};
use tempfile::TempDir;

/// What one call of the program gave.
struct Outcome {
    status: i32,
    stdout: String,
    stderr: String,
    junit: String,
}

impl Outcome {
    fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

/// Runs the program in a directory that has `files`. It may write `junit.xml`.
fn rdmastress(args: &[&str], files: &[(&str, &[u8])]) -> Outcome {
    let directory = TempDir::new().unwrap();
    for (name, bytes) in files {
        fs::write(directory.path().join(name), bytes).unwrap();
    }
    let mut command = Command::new(env!("CARGO_BIN_EXE_rdmastress"));
    command.args(args).env_clear().current_dir(directory.path());
    let output = command.output().unwrap();
    Outcome {
        status: output.status.code().unwrap(),
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::from_utf8(output.stderr).unwrap(),
        junit: fs::read_to_string(directory.path().join("junit.xml")).unwrap_or_default(),
    }
}

fn show(options: &[&str], report: &Value) -> Outcome {
    let args = [options, &["show", "report"]].concat();
    rdmastress(&args, &[("report", report.to_string().as_bytes())])
}

fn compare(options: &[&str], baseline: &Value, report: &Value) -> Outcome {
    let args = [options, &["--baseline", "old", "show", "new"]].concat();
    let (old, new) = (baseline.to_string(), report.to_string());
    rdmastress(&args, &[("old", old.as_bytes()), ("new", new.as_bytes())])
}

/// Returns a run on `hca0` of `case`, such as `check flags`.
fn run(case: &str, verdict: &str) -> Value {
    json!({"name": format!("{case} on hca0"), "command": format!("{case} dev=hca0 seed=1"),
        "verdict": verdict, "device": {"name": "hca0", "driver": "my_hca"}, "notes": []})
}

/// Returns a finding of the run of `case`.
fn finding(case: &str, kind: &str, summary: &str) -> Value {
    json!({"kind": kind, "summary": summary, "stack": [], "run": format!("{case} on hca0"),
        "command": format!("{case} dev=hca0 seed=1")})
}

fn leak(case: &str, function: &str) -> Value {
    let facts = json!({"function": function, "allocator": "slab", "bytes_per_object": 64,
        "allocations_per_object": 1, "stack": [format!("{function}+0x1f/0x30 [my_hca]")]});
    with(
        finding(case, "memory", &format!("leak in {function}")),
        facts,
    )
}

fn report(verdict: &str, runs: &[Value], findings: &[Value]) -> Value {
    json!({"version": 1, "verdict": verdict, "totals": {}, "kernel": "7.3.0-test",
        "findings": findings, "errors": [], "runs": runs})
}

/// Returns a report of `findings`, with a failed run for each that they name.
fn failure(findings: &[Value]) -> Value {
    let names = findings
        .iter()
        .map(|finding| finding["run"].as_str().unwrap());
    let cases = names.map(|name| name.trim_end_matches(" on hca0"));
    let mut runs: Vec<_> = cases.map(|case| run(case, "fail")).collect();
    runs.dedup();
    report("fail", &runs, findings)
}

/// Returns `object` with `fields` set.
fn with(mut object: Value, fields: Value) -> Value {
    let fields = fields.as_object().unwrap().clone();
    object.as_object_mut().unwrap().extend(fields);
    object
}

/// Returns a report in `selftests/data`.
fn saved(name: &str) -> Value {
    let path = format!("{}/../selftests/data/{name}", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}
