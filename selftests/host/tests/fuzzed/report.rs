// SPDX-License-Identifier: GPL-2.0

//! Any text from outside, in every place of a report that can hold text.

use crate::{
    report::{record, Finding, Format, Kind, Record, Report, Run, Value},
    util::{
        error::DetailedError,
        text::{lossy, one_line, Text},
    },
};
use kernel::prelude::*;
use serde_json::{json, Value as Json};

/// Requires that `bytes` decode from JSON unchanged, and add no line or directive to KTAP.
pub fn check(bytes: &[u8]) {
    for text in [&*String::from_utf8_lossy(bytes), &lossy(bytes).to_string()] {
        assert!(is_one_line(&one_line(text).to_string()));
        // An empty reason is replaced by a standard one.
        if !text.is_empty() {
            let mut report = report(text).unwrap();
            report.format = Format::Ktap;
            check_ktap(&report.to_string());
            report.format = Format::Json;
            check_json(&report.to_string(), text);
        }
    }
}

/// Tells whether `text` has nothing that ends a line, commands a terminal or reorders text.
fn is_one_line(text: &str) -> bool {
    let active = |c| matches!(c as u32, 0..0x20 | 0x7f..0xa0 | 0x2028..0x202f | 0x2066..0x206a);
    !text.contains(active)
}

fn facts(text: &str) -> Result<Record> {
    let row = || record! { "left": text, "n": 1u64, "last": text };
    record! {
        "text": text,
        "list": Value::list([text]),
        "group": row(),
        "table": Value::list([row(), row()]),
    }
}

/// Returns a pass, a skip, an inconclusive run, a failure and an error.
fn report(text: &str) -> Result<Report> {
    let mut runs = [(); 4].map(|()| Run::new(text, text).unwrap());
    let mut finding = Finding::new(Kind::Memory, text)?.with_facts(facts(text)?);
    finding.stack.push(Text::of(text)?, GFP_KERNEL)?;
    runs[0].facts = facts(text)?;
    runs[0].note(text)?;
    runs[1].skip(text)?;
    runs[2].mark_inconclusive(text)?;
    runs[3].find(finding)?;

    let mut report = Report {
        kernel: Text::of(text)?,
        ..Report::default()
    };
    for mut run in runs {
        run.finish();
        report.runs.push(run, GFP_KERNEL)?;
    }
    report
        .errors
        .push(DetailedError::new(EINVAL, text), GFP_KERNEL)?;
    Ok(report)
}

fn check_ktap(ktap: &str) {
    assert!(ktap.split('\n').all(is_one_line), "{ktap:?}");
    let mut lines = ktap.lines().filter(|line| !line.starts_with("# "));
    assert!(lines.by_ref().take(2).eq(["KTAP version 1", "1..5"]));
    for (start, directive) in [
        ("ok 1 ", None),
        ("ok 2 ", Some("SKIP")),
        ("not ok 3 ", Some("ERROR")),
        ("not ok 4 ", None),
        ("not ok 5 ", Some("ERROR")),
    ] {
        let line = lines.next().unwrap();
        let found = line.split('#').skip(1).map(|rest| rest.split(' ').nth(1));
        assert!(line.starts_with(start), "{line}");
        assert!(found.eq(directive.map(Some)), "{line}");
    }
    assert_eq!(lines.next(), None);

    let starting = |start| ktap.lines().filter(move |line| line.starts_with(start));
    assert!(starting("# verdict:").eq(["# verdict: fail"]), "{ktap}");
    assert_eq!(starting("# FINDING").count(), 1, "{ktap}");
    assert_eq!(starting("# Subtest:").count(), 0, "{ktap}");
}

fn check_json(written: &str, text: &str) {
    assert!(is_one_line(written.strip_suffix('\n').unwrap()));
    let row = json!({"left": text, "n": 1, "last": text});
    let expected = json!({
        "version": 1, "verdict": "fail", "kernel": text,
        "totals": {"pass": 1, "fail": 1, "inconclusive": 1, "skip": 1},
        "findings": [{
            "kind": "memory", "summary": text, "stack": [text], "run": text, "command": text,
            "text": text, "list": [text], "group": row, "table": [row, row],
        }],
        "errors": [{"errno": "EINVAL", "message": text}],
        "runs": [
            {
                "name": text, "command": text, "verdict": "pass", "notes": [text],
                "text": text, "list": [text], "group": row, "table": [row, row],
            },
            {"name": text, "command": text, "verdict": "skip", "reason": text, "notes": []},
            {"name": text, "command": text, "verdict": "inconclusive", "reason": text, "notes": []},
            {"name": text, "command": text, "verdict": "fail", "notes": []},
        ],
    });
    assert_eq!(serde_json::from_str::<Json>(written).unwrap(), expected);
}
