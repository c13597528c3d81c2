// SPDX-License-Identifier: GPL-2.0

//! The report of a track.

use super::*;

fn growth() -> Value {
    let facts = json!({"owner": "app", "pid": 4711, "object": "qp", "per_repetition": 4});
    with(finding("track", "growth", "app keeps creating QPs"), facts)
}

/// Returns the report of a track over `argv`, with `findings`.
fn tracked(argv: &[&str], findings: &[Value]) -> Value {
    let verdict = if findings.is_empty() { "pass" } else { "fail" };
    let facts = json!({"marks": 8, "modules": ["ib_core", "my_hca"],
        "timeline": [{"seconds": 0, "marks": 0, "bytes": 987654}],
        "program": {"argv": argv, "repetitions": 8, "injected": 0, "cut_short": true,
            "failures": {"SIGSEGV": 1, "exit status 1": 2}}});
    let findings = findings.iter().cloned();
    let findings: Vec<_> = findings
        .map(|finding| with(finding, json!({"argv": argv})))
        .collect();
    report(verdict, &[with(run("track", verdict), facts)], &findings)
}

#[test]
fn the_report_has_the_owner_and_the_program() {
    let report = tracked(&["sh", "-c", "a 'b'\x1b", ""], &[growth()]);
    let outcome = show(&["--junit", "junit.xml"], &report);
    assert_eq!(outcome.status, 1);
    assert!(outcome.junit.contains(r#"type="growth""#));
    assert!(outcome.junit.contains("pid: 4711\n"));
    let repetitions = "repetitions: 8, of which 3 failed (1 with SIGSEGV, 2 with exit status 1), \
                       and one that was ended with the track\n";
    for part in ["(growth)", "app keeps creating QPs\n", repetitions] {
        assert!(outcome.stdout.contains(part), "{}", outcome.stdout);
        assert!(outcome.junit.contains(part), "{}", outcome.junit);
    }
    let command = r"rdmastress track dev=hca0 seed=1 -- sh -c 'a '\''b'\''\x1b' ''";
    assert!(outcome.stdout.contains(command), "{}", outcome.stdout);

    let json = show(&["--json"], &report).json();
    assert_eq!(json["runs"][0]["program"], report["runs"][0]["program"]);
}

#[test]
fn the_timeline_is_left_out_of_the_short_report() {
    let report = tracked(&["app"], &[]);
    let text = show(&[], &report).stdout;
    assert!(text.contains("  modules: ib_core, my_hca\n") && !text.contains("987654"));
    assert!(show(&["-v"], &report).stdout.contains("987654"));
}

#[test]
fn a_finding_is_known_until_it_has_another_owner_or_a_higher_rate() {
    let leak = with(leak("track", "f"), json!({"bytes_per_round": 64}));
    for (finding, change, status) in [
        (growth(), json!({"pid": 1, "summary": "other words"}), 0),
        (growth(), json!({"per_repetition": 5}), 0),
        (growth(), json!({"per_repetition": 6}), 1),
        (growth(), json!({"owner": "other"}), 1),
        (growth(), json!({"object": "cq"}), 1),
        (
            with(growth(), json!({"per_hour": 1})),
            json!({"per_hour": 9}),
            0,
        ),
        (leak.clone(), json!({"bytes_per_round": 80}), 0),
        (leak, json!({"bytes_per_round": 128}), 1),
    ] {
        let now = tracked(&["app"], &[with(finding.clone(), change.clone())]);
        let outcome = compare(&[], &tracked(&["app"], &[finding]), &now);
        assert_eq!(outcome.status, status, "{change}");
    }
}

#[test]
fn only_the_same_program_shows_that_a_finding_is_fixed() {
    let then = tracked(&["app", "1"], &[growth()]);
    for (argument, list) in [("1", "fixed"), ("2", "unchecked")] {
        let outcome = compare(&["--json"], &then, &tracked(&["app", argument], &[]));
        assert_eq!(outcome.json()["baseline"][list][0]["kind"], "growth");
    }
}
