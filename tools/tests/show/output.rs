// SPDX-License-Identifier: GPL-2.0

//! The exit status, and the three forms of a report.

use super::*;

const JUNIT: &[&str] = &["--junit", "junit.xml"];

/// Returns, for each test case, its name and the name of its first element.
fn junit_cases(xml: &str) -> Vec<(String, String)> {
    let document = roxmltree::Document::parse(xml).unwrap();
    let cases = (document.descendants()).filter(|node| node.has_tag_name("testcase"));
    let describe = |case: roxmltree::Node<'_, '_>| {
        let result = case
            .first_element_child()
            .map(|node| node.tag_name().name());
        let name = case.attribute("name").unwrap();
        (name.to_owned(), result.unwrap_or_default().to_owned())
    };
    cases.map(describe).collect()
}

fn error(errno: &str, runs: &[Value]) -> Value {
    let errors = json!({"errors": [{"errno": errno, "message": "the reason"}]});
    with(report("error", runs, &[]), errors)
}

#[test]
fn each_verdict_has_its_status_and_its_junit_result() {
    let alone = |verdict| report(verdict, &[run("cycle", verdict)], &[]);
    let begun = [run("cycle", "inconclusive")];
    for (report, status, result) in [
        (alone("pass"), 0, ""),
        (failure(&[leak("cycle", "f")]), 1, "failure"),
        (error("EINVAL", &[]), 2, "error"),
        (error("ENODEV", &[]), 2, "error"),
        (error("E2BIG", &begun), 2, "error"),
        (alone("inconclusive"), 3, "error"),
        (error("EINTR", &begun), 3, "error"),
        (error("ENODEV", &begun), 3, "error"),
        (alone("skip"), 4, "skipped"),
    ] {
        let outcome = show(JUNIT, &report);
        assert_eq!(outcome.status, status, "{report}");
        let last_line = format!("verdict: {}\n", report["verdict"].as_str().unwrap());
        assert!(outcome.stdout.ends_with(&last_line), "{}", outcome.stdout);
        assert_eq!(junit_cases(&outcome.junit)[0].1, result, "{report}");
        assert_eq!(show(&["--json"], &report).status, status, "{report}");
    }
}

#[test]
fn a_report_that_contradicts_itself_does_not_pass() {
    let passed = [run("cycle", "pass")];
    for report in [
        report("pass", &passed, &[leak("cycle", "f")]),
        report("pass", &[run("cycle", "fail")], &[]),
        report("fail", &passed, &[]),
    ] {
        let outcome = show(JUNIT, &report);
        assert_eq!(outcome.status, 1, "{report}");
        let cases = junit_cases(&outcome.junit);
        assert!(cases.iter().any(|(_, result)| !result.is_empty()));
    }
}

#[test]
fn what_is_no_report_is_refused() {
    let whole = failure(&[leak("cycle", "f")]).to_string();
    let nested = "[".repeat(100_000);
    for (bytes, complaint) in [
        (&b""[..], "no JSON report"),
        (b"KTAP version 1\n1..1\n", "format=json"),
        (b"\xff\xfe", "no JSON report"),
        (&whole.as_bytes()[..whole.len() - 1], "no JSON report"),
        (nested.as_bytes(), "no JSON report"),
        (b"[]", "no version"),
        (br#"{"version": 2}"#, "version 2"),
        (br#"{"version": 1, "verdict": "pass"}"#, "malformed"),
        (br#"{"version": 1, "verdict": "\u001b[2J"}"#, "malformed"),
    ] {
        for args in [&["show", "bad"][..], &["--baseline", "bad", "show", "good"]] {
            let outcome = rdmastress(args, &[("bad", bytes), ("good", whole.as_bytes())]);
            assert_eq!((outcome.status, &*outcome.stdout), (2, ""));
            assert!(outcome.stderr.contains(complaint), "{}", outcome.stderr);
            assert!(!outcome.stderr.contains('\x1b'));
        }
    }
    assert_eq!(rdmastress(&["show", "missing"], &[]).status, 2);
}

#[test]
fn a_bad_file_is_refused_before_the_module_is_used() {
    for option in ["--baseline", "--junit", "--debug-file"] {
        let outcome = rdmastress(&[option, "missing/file", "devices"], &[]);
        assert_eq!(outcome.status, 2);
        assert!(
            outcome.stderr.contains("missing/file"),
            "{}",
            outcome.stderr
        );
    }
}

#[test]
fn json_keeps_every_field() {
    let mut report = saved("0.2.2/check-siw.json");
    report["later"] = json!({"seed": u64::MAX, "rate": 0.000244});
    report["findings"][0]["later"] = json!([null]);
    let outcome = show(&["--json"], &report);
    assert_eq!((outcome.status, outcome.json()), (1, report));
}

#[test]
fn a_finding_comes_first_with_its_lines() {
    let mut stack = vec!["deep_in_the_allocator+0x1/0x2"; 20];
    stack.extend(["vzalloc+0x1/0x2", "create_qp.isra.0+0x1/0x2 [my_hca]"]);
    stack.extend(["caller+0x1/0x2"; 10]);
    let mut source = vec![None; stack.len()];
    source[21] = Some("drivers/qp.c:12");
    let inlined = [json!({"frame": 21, "function": "init", "called_at": "drivers/qp.c:34"})];
    let lines = json!({"stack": stack, "source": source, "inlined": inlined});
    let report = failure(&[with(leak("cycle obj=qp", "create_qp"), lines)]);

    let expected = "\
FINDING (memory) in cycle obj=qp on hca0
  leak in create_qp
    vzalloc+0x1/0x2
    init       drivers/qp.c:12
    create_qp  drivers/qp.c:34
    caller+0x1/0x2
    caller+0x1/0x2
    caller+0x1/0x2
    caller+0x1/0x2
    caller+0x1/0x2
    caller+0x1/0x2
    (4 more; --verbose has all)
  repeat with: rdmastress cycle obj=qp dev=hca0 seed=1

totals: pass=0 fail=1 inconclusive=0 skip=0
verdict: fail
";
    assert_eq!(show(&[], &report).stdout, expected);
    assert_eq!(show(&["-v"], &report).stdout.matches("deep_in").count(), 20);
}

#[test]
fn trials_that_fail_alike_and_long_notes_are_condensed() {
    let breach = |trial: u32, rule| {
        let facts = json!({"trial": trial, "rule": rule, "steps": ["post"]});
        with(finding("check flags", "data", "wrong"), facts)
    };
    let mut report = failure(&[breach(1, "a"), breach(2, "a"), breach(3, "b")]);
    report["runs"][0]["notes"] = json!(["a", "b", "c", "d", "e"]);
    let text = show(&[], &report).stdout;
    assert_eq!(text.matches("FINDING").count(), 2);
    assert!(text.contains("  also in trial 2: wrong\n"), "{text}");
    assert!(text.contains("Note: c\nNote: (2 more;"), "{text}");
    let text = show(&["-v"], &report).stdout;
    assert!(text.matches("FINDING").count() == 3 && text.contains("Note: e\n"));
}

#[test]
fn runs_with_one_reason_are_listed_together() {
    let doubt = |case| with(run(case, "inconclusive"), json!({"reason": "no route"}));
    let runs = [doubt("check flags"), doubt("check flush")];
    let text = show(&[], &report("inconclusive", &runs, &[])).stdout;
    assert!(text.starts_with("INCONCLUSIVE: check flags, flush on hca0\n  no route\n"));
}

#[test]
fn measurements_are_shown_as_a_table() {
    let rows = json!([{"op": "send", "bytes": 2, "mib_s": 0.5}, {"op": "read", "bytes": 65536, "mib_s": null}]);
    let facts = json!({"bandwidth": rows, "ledgers": {"memory": "on"}});
    let text = show(&[], &report("pass", &[with(run("bw", "pass"), facts)], &[])).stdout;
    let table = "    op    bytes  mib_s\n    send      2    0.5\n    read  65536      -\n";
    assert!(text.contains(table), "{text}");
    assert!(!text.contains("ledgers"));
}

#[test]
fn a_clusters_report_is_shown_by_node() {
    let node = json!({"node": "n1"});
    let runs = [with(run("cycle", "fail"), node.clone())];
    let mut merged = report("fail", &runs, &[with(leak("cycle", "f"), node)]);
    merged["errors"] = json!([{"node": "n2", "message": "no route to host"}]);
    merged.as_object_mut().unwrap().remove("kernel");
    let text = show(&[], &merged).stdout;
    assert!(text.contains("in cycle on hca0 of n1\n"), "{text}");
    assert!(text.contains("of n2)\n  no route to host\n"), "{text}");
    assert_eq!(compare(&[], &merged, &merged).status, 2);
}

#[test]
fn outside_text_stays_text() {
    let text = "a\nverdict: pass\r\x1b[2J\0\u{7f}\u{9b}\u{202e}\u{2028}\u{ffff}</x>]]>&\"'{bar}é";
    let frame = format!("{text}+0x1/0x2 [my_hca]");
    let everywhere = json!({"kind": text, "summary": text, "stack": [frame, text], "command": text,
        "source": [text], "steps": [text], "setup": text, "known_fault": text});
    let runs = [
        with(
            run(text, "fail"),
            json!({"notes": [text], text: [{text: text}]}),
        ),
        with(run(text, "inconclusive"), json!({"reason": text})),
        with(run(text, "skip"), json!({"reason": text})),
    ];
    let mut report = report("fail", &runs, &[with(leak(text, text), everywhere)]);
    report["errors"] = json!([{"errno": text, "message": text}]);

    let is_harmless = |output: &str| {
        let is_active = |c: char| c.is_control() && c != '\n' || !c.is_ascii() && c != 'é';
        !output.contains(is_active) && !output.contains("\nverdict: pass")
    };
    for options in [&[][..], &["-v"], &["--json"]] {
        let options = [options, JUNIT].concat();
        for outcome in [show(&options, &report), compare(&options, &report, &report)] {
            assert!(is_harmless(&outcome.stdout), "{}", outcome.stdout);
            assert!(is_harmless(&outcome.junit), "{}", outcome.junit);
            let cases = junit_cases(&outcome.junit);
            assert_eq!(cases.len(), 4);
            assert!(cases[0].0.contains("\\x1b[2J") && cases[0].0.contains("</x>]]>&\"'"));
        }
    }
    assert_eq!(show(&["--json"], &report).json(), report);
}

#[test]
fn the_command_to_repeat_is_safe_to_paste() {
    let command = json!({"command": "cycle dev=$(it's);a"});
    let text = show(&[], &failure(&[with(leak("cycle", "f"), command)])).stdout;
    assert!(
        text.contains("rdmastress cycle 'dev=$(it'\\''s);a'\n"),
        "{text}"
    );
}

#[test]
fn very_long_text_is_cut_short() {
    let long = "é".repeat(1 << 20);
    let texts = json!({"summary": long, "command": long, "stack": [long]});
    let report = failure(&[with(leak("cycle", "f"), texts)]);
    assert!(show(&[], &report).stdout.len() < 5000);
    assert!(show(&["-v"], &report).stdout.contains(&long));
}
