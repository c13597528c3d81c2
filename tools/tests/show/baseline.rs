// SPDX-License-Identifier: GPL-2.0

//! Which findings are known, new and fixed.

use super::*;

/// Returns the exit status, and how many findings are new, known, fixed and unchecked.
fn tally(baseline: &Value, report: &Value) -> (i32, [usize; 4]) {
    let outcome = compare(&["--json"], baseline, report);
    let comparison = &outcome.json()["baseline"];
    let count = |key| match &comparison[key] {
        Value::Array(findings) => findings.len(),
        number => number.as_u64().unwrap() as usize,
    };
    let counts = ["new", "known", "fixed", "unchecked"].map(count);
    (outcome.status, counts)
}

fn is_known(then: &Value, now: &Value) -> bool {
    let (status, [new, ..]) = tally(&failure(&[then.clone()]), &failure(&[now.clone()]));
    assert_eq!(status as usize, new);
    new == 0
}

/// Requires that `finding` is still known after each of `harmless`, and after none of `telling`.
fn assert_identity(finding: Value, harmless: &[Value], telling: &[Value]) {
    for change in harmless {
        let changed = with(finding.clone(), change.clone());
        assert!(is_known(&finding, &changed), "{change}");
    }
    for change in telling {
        let changed = with(finding.clone(), change.clone());
        assert!(!is_known(&finding, &changed), "{change}");
    }
}

fn breach(case: &str, trial: u32, summary: &str) -> Value {
    with(
        finding(case, "conformance", summary),
        json!({"trial": trial}),
    )
}

fn renamed(report: &Value, from: &str, to: &str) -> Value {
    serde_json::from_str(&report.to_string().replace(from, to)).unwrap()
}

fn as_of_0_2_2(mut report: Value) -> Value {
    report.as_object_mut().unwrap().remove("totals");
    report
}

#[test]
fn a_leak_is_known_by_its_function_until_it_grows() {
    assert_identity(
        with(leak("cycle obj=qp", "f"), json!({"allocation_sizes": [64]})),
        &[
            json!({"summary": "other words", "stack": ["f.isra.0+0x2/0x40 [my_hca]"]}),
            json!({"bytes_per_object": 72, "allocation_sizes": [72], "bytes_lost": 1}),
        ],
        &[
            json!({"function": "g"}),
            json!({"kind": "dma"}),
            json!({"allocator": "vmalloc"}),
            json!({"run": "cycle obj=cq on hca0"}),
            json!({"allocations_per_object": 2}),
            json!({"allocation_sizes": [64, 8]}),
        ],
    );
    let in_trial = with(leak("check bad-qp", "f"), json!({"trial": 3}));
    assert_identity(in_trial, &[], &[json!({"trial": 4})]);
}

#[test]
fn a_counter_and_a_limit_are_known_by_their_names() {
    let counter = json!({"counter": "netdev", "per_object": 1});
    assert_identity(
        with(finding("cycle", "reference", "a"), counter),
        &[json!({"summary": "b", "lost": 9})],
        &[json!({"counter": "gid"}), json!({"per_object": 2})],
    );
    let limit = json!({"object": "qp", "field": "send_wr", "advertised": 64, "largest": 63});
    assert_identity(
        with(finding("limits", "limit", "a"), limit),
        &[json!({"summary": "b"})],
        &[json!({"object": "srq"}), json!({"largest": 32})],
    );
}

#[test]
fn a_warning_is_known_by_its_function() {
    let stack = json!({"stack": ["f+0x1/0x2 [my_hca]", "g+0x1/0x2"], "oops": false});
    assert_identity(
        with(finding("cycle", "kernel-warning", "at f+0x1"), stack),
        &[json!({"summary": "b", "stack": ["f.cold+0x8/0x9 [my_hca]", "h+0x1/0x2"]})],
        &[
            json!({"stack": ["g+0x1/0x2 [my_hca]"]}),
            json!({"stack": ["refcount_warn+0x1/0x2", "f+0x1/0x2 [my_hca]"]}),
            json!({"oops": true}),
        ],
    );
}

#[test]
fn a_fault_in_traffic_is_known_on_any_qp() {
    let fault = json!({"fault": "corrupt", "qp": 17, "offset": 3});
    assert_identity(
        with(finding("pingpong", "data", "on QP 17"), fault),
        &[json!({"summary": "on QP 99", "qp": 99, "offset": 8})],
        &[json!({"fault": "length"})],
    );
    let stall = json!({"fault": "stall", "lost": "completion", "side": "client"});
    assert_identity(
        with(finding("pingpong", "lost-completion", "QP 17"), stall),
        &[json!({"side": "server"})],
        &[json!({"lost": "event"})],
    );
    let reported = json!({"fault": "reported"});
    assert_identity(
        with(finding("pingpong", "data", "QP 17: corrupt"), reported),
        &[json!({"summary": "QP 99: corrupt"})],
        &[json!({"summary": "QP 17: too short"})],
    );
}

#[test]
fn a_breach_is_known_by_its_trial_and_its_rule() {
    let twice = breach("check flags", 5, "SEND of 64 bytes: completed twice");
    assert_identity(
        twice.clone(),
        &[json!({"trial": 6}), json!({"steps": ["another"]})],
        &[
            json!({"summary": "SEND of 64 bytes: completed out of order"}),
            json!({"summary": "SEND of 0 bytes: completed twice", "trial": 6}),
            json!({"run": "check flush on hca0"}),
        ],
    );
    assert_identity(
        with(twice.clone(), json!({"rule": "twice", "opcode": "SEND"})),
        &[json!({"summary": "other words"})],
        &[json!({"rule": "lost"}), json!({"opcode": "RDMA_READ"})],
    );
    for key in [
        "buffer",
        "errno",
        "event",
        "field",
        "status",
        "transition",
        "verb",
    ] {
        let named = with(twice.clone(), json!({"rule": "a", key: "b"}));
        assert_identity(named, &[], &[json!({key: "c"})]);
    }
    assert_identity(
        with(twice, json!({"known_fault": "a"})),
        &[json!({"summary": "other words", "trial": 9})],
        &[
            json!({"known_fault": "b"}),
            json!({"known_fault": null}),
            json!({"run": "check flush on hca0"}),
        ],
    );
}

#[test]
fn another_seed_may_come_upon_any_known_breach() {
    let then = breach("check flags", 5, "SEND of 64 bytes: completed twice");
    let now = breach("check random", 31, "SEND of 7 bytes: completed twice");
    assert!(is_known(&then, &now));
    assert!(!is_known(&now, &then));
    let other = with(now, json!({"summary": "SEND of 7 bytes: never completed"}));
    assert!(!is_known(&then, &other));

    // With a rule, the flags of the request may differ too.
    let rule = json!({"rule": "completed-twice", "opcode": "SEND"});
    let fenced = breach(
        "check random",
        9,
        "SEND of 7 bytes, fenced: completed twice",
    );
    let fenced = with(fenced, rule.clone());
    assert!(!is_known(&then, &fenced));
    let then = with(then, rule);
    assert!(is_known(&then, &fenced));
    assert!(!is_known(
        &then,
        &with(fenced, json!({"opcode": "RDMA_WRITE"}))
    ));
}

#[test]
fn one_finding_excuses_only_one() {
    let stack = |offset| json!({"stack": [format!("f+{offset}/0x90 [my_hca]")]});
    let warning = |offset| with(finding("cycle", "kernel-warning", ""), stack(offset));
    let both = failure(&[warning("0x10"), warning("0x80")]);
    assert_eq!(
        tally(&failure(&[warning("0x10")]), &both),
        (1, [1, 1, 0, 0])
    );
}

#[test]
fn a_device_may_be_renamed_but_not_exchanged() {
    let then = failure(&[leak("cycle", "f")]);
    let elsewhere = renamed(&then, "hca0", "hca1");
    assert_eq!(tally(&then, &elsewhere), (0, [0, 1, 0, 0]));
    assert_eq!(
        tally(&then, &renamed(&then, "my_hca", "other")),
        (1, [1, 0, 0, 1])
    );

    let mut healthy_beside = then.clone();
    let healthy = renamed(&run("cycle", "pass"), "hca0", "hca1");
    healthy_beside["runs"].as_array_mut().unwrap().push(healthy);
    assert_eq!(tally(&healthy_beside, &elsewhere), (1, [1, 0, 0, 1]));
}

#[test]
fn a_baseline_hides_nothing_but_its_findings() {
    let known = [leak("cycle", "f")];
    let then = failure(&known);
    let status = |runs: &[Value]| tally(&then, &report("fail", runs, &known)).0;
    let failed = run("cycle", "fail");

    assert_eq!(status(&[failed.clone(), run("limits", "skip")]), 0);
    assert_eq!(status(&[failed.clone(), run("limits", "inconclusive")]), 3);
    assert_eq!(status(&[failed.clone(), run("limits", "fail")]), 1);
    for gap in [
        json!({"inconclusive": "timed out"}),
        json!({"unlisted_findings": 2}),
    ] {
        assert_eq!(status(&[with(failed.clone(), gap)]), 3);
    }
    for (errno, status) in [("EINTR", 3), ("EBUSY", 2)] {
        let errors = json!({"errors": [{"errno": errno, "message": ""}]});
        assert_eq!(tally(&then, &with(then.clone(), errors)).0, status);
    }
    let doubtful = report("inconclusive", &[run("cycle", "inconclusive")], &[]);
    assert_eq!(tally(&doubtful, &doubtful).0, 3);
}

#[test]
fn a_known_leak_may_not_spread_to_a_case_that_passed() {
    let beside = |other| {
        let runs = [run("check cycle-qp", "fail"), other];
        report("fail", &runs, &[leak("check cycle-qp", "f")])
    };
    let referral = json!({"leak_reported_in": "check cycle-qp on hca0", "reason": "it shows here"});
    let spread = beside(with(run("check flags", "skip"), referral));

    let unchanged = compare(&[], &spread, &spread);
    assert_eq!(unchanged.status, 0);
    assert!(unchanged
        .stdout
        .contains("not judged in check flags on hca0"));

    let worse = compare(&[], &beside(run("check flags", "pass")), &spread);
    assert_eq!(worse.status, 3);
    assert!(worse
        .stdout
        .starts_with("INCONCLUSIVE: check flags on hca0\n  it shows here\n"));
}

#[test]
fn only_what_was_looked_for_again_is_fixed() {
    let then = failure(&[leak("cycle", "f")]);
    let after = |verdict, run| tally(&then, &report(verdict, &[run], &[]));
    let passed = |command| with(run("cycle", "pass"), json!({"command": command}));

    assert_eq!(after("pass", passed("cycle seed=2")), (0, [0, 0, 1, 0]));
    assert_eq!(
        after("pass", passed("cycle account=none")),
        (0, [0, 0, 0, 1])
    );
    assert_eq!(after("pass", run("limits", "pass")), (0, [0, 0, 0, 1]));
    assert_eq!(after("skip", run("cycle", "skip")), (4, [0, 0, 0, 1]));
    let doubtful = run("cycle", "inconclusive");
    assert_eq!(after("inconclusive", doubtful), (3, [0, 0, 0, 1]));
    // The run has stopped at the other leak.
    assert_eq!(
        tally(&then, &failure(&[leak("cycle", "g")])),
        (1, [1, 0, 0, 1])
    );

    let blind = with(
        run("cycle", "pass"),
        json!({"ledgers": {"memory": "off: no ftrace"}}),
    );
    let mut seeing = then.clone();
    seeing["runs"][0]["ledgers"] = json!({"memory": "on"});
    assert_eq!(
        tally(&seeing, &report("pass", &[blind], &[])),
        (0, [0, 0, 0, 1])
    );
}

#[test]
fn a_breach_is_fixed_if_its_trial_ran_again() {
    let (first, second) = (breach("check flags", 1, "a"), breach("check flags", 2, "b"));
    let both = failure(&[first.clone(), second]);
    assert_eq!(tally(&both, &failure(&[first])), (0, [0, 1, 1, 0]));

    let masking = with(breach("check flags", 1, "c"), json!({"kind": "data"}));
    assert_eq!(tally(&both, &failure(&[masking])), (1, [1, 0, 0, 2]));

    let random = failure(&[breach("check random", 1, "a")]);
    let passed = report("pass", &[run("check random", "pass")], &[]);
    assert_eq!(tally(&random, &passed), (0, [0, 0, 1, 0]));
    let reseeded = renamed(&passed, "seed=1", "seed=2");
    assert_eq!(tally(&random, &reseeded), (0, [0, 0, 0, 1]));
}

#[test]
fn other_words_are_allowed_only_between_releases() {
    let then = failure(&[breach("check flags", 5, "SEND: it was refused with ENOMEM")]);
    let now = |trial, summary| failure(&[breach("check flags", trial, summary)]);
    let reworded = "ENOMEM for a valid SEND";
    assert_eq!(tally(&then, &now(5, reworded)).0, 1);

    let then = as_of_0_2_2(then);
    assert_eq!(tally(&then, &now(5, reworded)).0, 0);
    assert_eq!(tally(&then, &now(6, reworded)).0, 1);
    assert_eq!(tally(&then, &now(5, "EINVAL for a valid SEND")).0, 1);
}

#[test]
fn siw_of_0_2_2_matches_siw_of_today_with_other_seeds_and_words() {
    let (then, mut now) = (saved("0.2.2/check-siw.json"), saved("check-siw.json"));
    assert_eq!(tally(&then, &then).0, 0);
    assert_eq!(tally(&then, &now).0, 0);
    for finding in now["findings"].as_array_mut().unwrap() {
        finding["summary"] = json!("other words");
    }
    assert_eq!(tally(&then, &now).0, 0);

    now["findings"][0]["known_fault"] = Value::Null;
    let (status, [new, ..]) = tally(&then, &now);
    assert_eq!((status, new), (1, 1));
}

#[test]
fn every_report_of_0_2_2_is_shown_and_is_its_own_baseline() {
    let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/../selftests/data/0.2.2");
    let mut findings = 0;
    for entry in fs::read_dir(directory).unwrap() {
        let name = format!("0.2.2/{}", entry.unwrap().file_name().to_str().unwrap());
        let then = saved(&name);
        let count = then["findings"].as_array().unwrap().len();
        let shown = show(&["-v", "--junit", "junit.xml"], &then);
        assert_eq!(shown.stderr, "", "{name}");
        assert_eq!(shown.stdout.matches("FINDING (").count(), count, "{name}");
        assert_eq!(show(&["--json"], &then).json(), then, "{name}");

        // Today's module has other words for all but the constants.
        let mut now = with(then.clone(), json!({"totals": {}}));
        for finding in now["findings"].as_array_mut().unwrap() {
            let words = finding["summary"].as_str().unwrap().split(' ');
            let constants = words.filter(|word| word.contains(char::is_uppercase));
            finding["summary"] = json!(constants.collect::<Vec<_>>().join(" and "));
        }
        assert_eq!(tally(&then, &now).1, [0, count, 0, 0], "{name}");
        findings += count;
    }
    assert!(findings > 20);
}

#[test]
fn each_form_tells_new_from_known_and_fixed() {
    let (known, new) = (leak("cycle a", "old_leak"), leak("cycle b", "new_leak"));
    let mut then = failure(&[known.clone(), leak("cycle c", "gone_leak")]);
    (then["runs"].as_array_mut().unwrap()).push(run("cycle d", "pass"));
    let mut now = failure(&[known, new]);
    (now["runs"].as_array_mut().unwrap()).extend([run("cycle c", "pass"), run("cycle d", "skip")]);

    let outcome = compare(&["--junit", "junit.xml"], &then, &now);
    for part in [
        "Known from the baseline:\n  cycle a on hca0: leak in old_leak\n",
        "Fixed:\n  cycle c on hca0: leak in gone_leak\n",
        "skipped now: cycle d on hca0\n",
        "findings: new=1 known=1 fixed=1\nverdict: fail\n",
    ] {
        assert!(outcome.stdout.contains(part), "{}", outcome.stdout);
    }
    assert!(outcome
        .stdout
        .starts_with("NEW FINDING (memory) in cycle b"));
    assert_eq!(outcome.stdout.matches("FINDING").count(), 1);
    assert_eq!(outcome.junit.matches("<failure").count(), 1);
    assert!(outcome
        .junit
        .contains("<failure message=\"leak in new_leak\""));

    let json = compare(&["--json"], &then, &now).json();
    assert_eq!(json["findings"][0]["known"], true);
    assert_eq!(json["findings"][1]["known"], false);
}

#[test]
fn a_saved_comparison_is_forgotten() {
    let report = failure(&[leak("cycle", "f")]);
    let compared = compare(&["--json"], &report, &report).json();
    assert_eq!(compared["verdict"], "fail");
    assert_eq!(compared["baseline"]["verdict"], "pass");
    let outcome = show(&["--json"], &compared);
    assert_eq!((outcome.status, outcome.json()), (1, report));
}
