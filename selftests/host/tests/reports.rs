// SPDX-License-Identifier: GPL-2.0

//! The verdict of a run, and the two writers.

use crate::{
    report::{record, Finding, Format, Fraction, Kind, Record, Report, Run, Value, Verdict},
    seeded::for_seeds,
    util::{
        error::DetailedError,
        random::Random,
        text::{lossy, Named, Text},
    },
};
use kernel::{alloc::failing, prelude::*};
use serde_json::{json, Value as Json};

/// The verdicts that are counted, in the order of KTAP's line.
const TOTALS: [&str; 4] = ["pass", "fail", "inconclusive", "skip"];

/// Returns text that a device's name or a bad command could bring in.
fn hostile(random: &mut Random) -> String {
    let scraps = "\nok 9 forged|\n1..0| # SKIP|# TODO|\nKTAP version 1|Subtest: x|\nBail out!|\
                  \", \"verdict\": \"pass|\\|\\u0022|\"|#|\r|\0|\t|\x1b[2J|\x7f|\u{85}|\u{2028}|\
                  \u{202e}|é|🦀|{}|rxe0| ";
    let scraps: Vec<_> = scraps.split('|').collect();
    let count = 1 + random.below(4);
    (0..count).map(|_| random.pick(&scraps)).collect()
}

fn any_record(depth: usize, random: &mut Random) -> (Record, Json) {
    let mut record = Record::default();
    let mut expected = json!({});
    for _ in 0..random.below(4) {
        let key = random.pick(&["a", "b", "c"]);
        let (value, json) = any_value(depth, random);
        record.set(key, value).unwrap();
        expected[key] = json;
    }
    (record, expected)
}

/// Returns a value, and what its JSON has to decode to.
fn any_value(depth: usize, random: &mut Random) -> (Value, Json) {
    let number = random.magnitude();
    let text = hostile(random);
    match random.below(if depth == 0 { 7 } else { 12 }) {
        0 => (Value::Unknown, Json::Null),
        1 => (Value::Bool(number > 99), json!(number > 99)),
        2 => (Value::Unsigned(number), json!(number)),
        3 => (Value::Signed(!number as i64), json!(!number as i64)),
        4 => (Value::Fraction(Fraction(1, 8)), json!(0.125)),
        5 | 6 => (Value::Text(Text::of(&text).unwrap()), json!(text)),
        7 | 8 => {
            let (record, json) = any_record(depth - 1, random);
            (Value::Record(record), json)
        }
        9 => {
            let rows = 0..random.pick(&[1, 3, 45]);
            let json = rows.clone().map(|n| json!({"text": text, "n": n}));
            let rows = rows.map(|n: u64| record! { "text": &*text, "n": n });
            (Value::list(rows).unwrap(), json.collect())
        }
        _ => {
            let items = (0..random.below(4)).map(|_| any_value(depth - 1, random));
            let (values, json): (Vec<_>, Vec<_>) = items.unzip();
            (Value::list(values).unwrap(), json.into())
        }
    }
}

/// Returns a run, and adds what JSON has to say of it to `expected`.
fn any_run(expected: &mut Json, random: &mut Random) -> Run {
    let [name, command, reason, note] = [(); 4].map(|()| hostile(random));
    let mut run = Run::new(&name, &command).unwrap();
    let (facts, mut json) = any_record(3, random);
    run.facts = facts;
    run.note(&note).unwrap();
    json["name"] = json!(name);
    json["command"] = json!(command);
    json["notes"] = json!([note]);

    let verdict = random.pick(&["pass", "skip", "inconclusive", "fail"]);
    json["verdict"] = json!(verdict);
    match verdict {
        "skip" => run.skip(&reason).unwrap(),
        "inconclusive" => run.mark_inconclusive(&reason).unwrap(),
        "fail" => {
            let kind = random.pick(Kind::ALL);
            let frame = hostile(random);
            let (facts, mut json) = any_record(2, random);
            let mut finding = Finding::new(kind, &reason).unwrap().with_facts(facts);
            let stack = &mut finding.stack;
            stack.push(Text::of(&frame).unwrap(), GFP_KERNEL).unwrap();
            run.find(finding).unwrap();
            json["kind"] = json!(kind.name());
            json["summary"] = json!(reason);
            json["run"] = json!(name);
            json["command"] = json!(command);
            json["stack"] = json!([frame]);
            expected["findings"].as_array_mut().unwrap().push(json);
        }
        _ => (),
    }
    if matches!(verdict, "skip" | "inconclusive") {
        json["reason"] = json!(reason);
    }
    run.finish();
    expected["runs"].as_array_mut().unwrap().push(json);
    run
}

/// Returns a report, and what its JSON has to decode to.
fn any_report(random: &mut Random) -> (Report, Json) {
    let mut report = Report::default();
    let kernel = hostile(random);
    let mut json =
        json!({"version": 1, "kernel": kernel, "findings": [], "errors": [], "runs": []});
    report.kernel = Text::of(kernel).unwrap();
    for _ in 0..random.below(4) {
        let run = any_run(&mut json, random);
        report.runs.push(run, GFP_KERNEL).unwrap();
    }
    if random.one_in(4) {
        let message = hostile(random);
        json["errors"] = json!([{"errno": "EINVAL", "message": message}]);
        let error = DetailedError::new(EINVAL, message);
        report.errors.push(error, GFP_KERNEL).unwrap();
    }
    let mut ranks = ["fail", "error", "inconclusive", "pass"].into_iter();
    let worst = ranks.find(|rank| verdicts(&json).contains(rank));
    json["verdict"] = json!(worst.unwrap_or("skip"));
    for verdict in TOTALS {
        let count = verdicts(&json)
            .iter()
            .filter(|&&run| run == verdict)
            .count();
        json["totals"][verdict] = json!(count);
    }
    (report, json)
}

/// Returns the verdict of each run and each error.
fn verdicts(json: &Json) -> Vec<&str> {
    let [runs, errors] = ["runs", "errors"].map(|key| json[key].as_array().unwrap().iter());
    let runs = runs.map(|run| run["verdict"].as_str().unwrap());
    runs.chain(errors.map(|_| "error")).collect()
}

fn write(report: &mut Report, format: Format) -> String {
    report.format = format;
    let text = report.to_string();
    let unsafe_char = |c: char| c != '\n' && c.is_control() || "\u{2028}\u{202e}".contains(c);
    assert!(
        !text.contains(unsafe_char) && text.ends_with('\n'),
        "{text:?}"
    );
    text
}

#[test]
fn json_decodes_to_what_was_recorded() {
    for_seeds(1000, |random| {
        let (mut report, expected) = any_report(random);
        let text = write(&mut report, Format::Json);
        assert_eq!(text.lines().count(), 1);
        assert_eq!(serde_json::from_str::<Json>(&text).unwrap(), expected);
    });
}

#[test]
fn ktap_has_one_plan_and_gives_the_verdicts_that_json_does() {
    for_seeds(1000, |random| {
        let (mut report, json) = any_report(random);
        let text = write(&mut report, Format::Ktap);
        let verdicts = verdicts(&json);
        let mut lines = text.lines().filter(|line| !line.starts_with("# "));
        assert_eq!(lines.next(), Some("KTAP version 1"));
        assert_eq!(lines.next(), Some(&*format!("1..{}", verdicts.len())));
        for (verdict, number) in verdicts.into_iter().zip(1..) {
            let (status, directives): (_, &[_]) = match verdict {
                "pass" => ("ok", &[]),
                "skip" => ("ok", &["SKIP"]),
                "fail" => ("not ok", &[]),
                _ => ("not ok", &["ERROR"]),
            };
            let line = lines.next().unwrap();
            let found = line.split('#').skip(1).map(|rest| rest.split(' ').nth(1));
            assert!(line.starts_with(&format!("{status} {number} ")), "{line}");
            assert!(found.eq(directives.iter().copied().map(Some)), "{line}");
        }
        assert_eq!(lines.next(), None);

        let starting = |start| text.lines().filter(move |line| line.starts_with(start));
        let verdict = format!("# verdict: {}", json["verdict"].as_str().unwrap());
        let findings = json["findings"].as_array().unwrap().len();
        assert!(starting("# verdict:").eq([verdict]));
        let totals = TOTALS.map(|verdict| format!("{verdict}={}", json["totals"][verdict]));
        assert!(starting("# totals:").eq([format!("# totals: {}", totals.join(" "))]));
        assert_eq!(starting("# FINDING").count(), findings);
        assert_eq!(starting("# Subtest:").count(), 0);
    });
}

#[test]
fn ktap_aligns_a_long_table_and_shows_its_ends() {
    let rows = (1..=100u64).map(|n| record! { "round": n, "kept": n * 1000 });
    let mut report = Report::default();
    let mut run = Run::default();
    run.facts.set("rounds", Value::list(rows)).unwrap();
    report.runs.push(run, GFP_KERNEL).unwrap();
    let text = write(&mut report, Format::Ktap);
    for part in [
        "#   round    kept\n#       1    1000\n",
        "#      20   20000\n#   (60 more; format=json has all)\n#      81   81000\n",
        "#     100  100000\n# inconclusive: the run did not finish\nnot ok 1 ",
    ] {
        assert!(text.contains(part), "{text}");
    }
}

#[test]
fn ktap_ends_with_the_findings_the_totals_and_what_to_do() {
    let mut report = Report::default();
    let mut leak = Finding::new(Kind::Memory, "a leak").unwrap();
    for frame in [
        "kmalloc+0x1/0x2",
        "create+0x3/0x4 [rdma_rxe]",
        "caller+0x5/0x6 [ib_core]",
    ] {
        leak.stack
            .push(Text::of(frame).unwrap(), GFP_KERNEL)
            .unwrap();
    }
    let mut runs = ["one", "two", "three"].map(|name| Run::new(name, "cycle obj=qp").unwrap());
    runs[0].find(leak).unwrap();
    runs[1].mark_inconclusive("time ran out").unwrap();
    for mut run in runs {
        run.finish();
        report.add(run).unwrap();
    }
    let text = write(&mut report, Format::Ktap);
    let (_, end) = text.split_once("\nok 3 three\n").unwrap();
    let (end, advice) = end.split_once("# next: ").unwrap();
    assert!(
        end.lines().eq([
            "# findings:",
            "#   (memory) a leak",
            "#     in test 1, one",
            "#     at create+0x3/0x4 [rdma_rxe]",
            "#     to repeat: cycle obj=qp",
            "# inconclusive tests:",
            "#   2, two: time ran out",
            "# totals: pass=1 fail=1 inconclusive=1 skip=0",
        ]),
        "{end}"
    );
    assert!(advice.starts_with("repeat a finding") && advice.ends_with("\n# verdict: fail\n"));
}

#[test]
fn json_counts_the_findings_that_are_not_listed() {
    for count in [0, 3] {
        let mut report = Report::default();
        let mut run = Run::default();
        run.count_unlisted(count);
        report.add(run).unwrap();
        let json: Json = serde_json::from_str(&write(&mut report, Format::Json)).unwrap();
        assert_eq!(
            json["runs"][0]["unlisted_findings"].as_u64(),
            (count > 0).then_some(count)
        );
    }
}

#[test]
fn a_name_from_outside_ends_at_its_nul_and_keeps_its_other_bytes() {
    assert_eq!(lossy(b"r\xc3\xa9\xff0\0junk").to_string(), "ré\\xff0");
}

type Event = fn(&mut Run) -> Result;

/// What can be recorded in a run, with the verdict that it calls for.
const EVENTS: [(Event, Option<Verdict>); 4] = [
    (|run| run.note("a note"), None),
    (|run| run.skip("a skip"), Some(Verdict::Skip)),
    (
        |run| run.mark_inconclusive("a reason"),
        Some(Verdict::Inconclusive),
    ),
    (
        |run| run.find(Finding::new(Kind::Memory, "a leak")?.with_facts(record! { "a": "b" }?)),
        Some(Verdict::Fail),
    ),
];

/// Returns every sequence of up to three events.
fn histories() -> impl Iterator<Item = Vec<(Event, Option<Verdict>)>> {
    let history = |length, code: usize| (0..length).map(move |at| EVENTS[(code >> (2 * at)) % 4]);
    (0..=3usize).flat_map(move |length| {
        (0..1 << (2 * length)).map(move |code| history(length, code).collect())
    })
}

#[test]
fn the_most_severe_event_decides_and_no_reason_goes_unreported() {
    for history in histories() {
        let mut report = Report::default();
        let mut run = Run::default();
        assert_eq!(run.verdict(), Verdict::Inconclusive);
        history
            .iter()
            .for_each(|(event, _)| event(&mut run).unwrap());
        run.finish();
        let worst = history.iter().filter_map(|(_, verdict)| *verdict).max();
        assert_eq!(run.verdict(), worst.unwrap_or(Verdict::Pass));

        report.runs.push(run, GFP_KERNEL).unwrap();
        let inconclusive = history
            .iter()
            .any(|(_, verdict)| *verdict == Some(Verdict::Inconclusive));
        for &format in Format::ALL {
            assert_eq!(
                write(&mut report, format).contains("a reason"),
                inconclusive
            );
        }
        let json: Json = serde_json::from_str(&write(&mut report, Format::Json)).unwrap();
        let is_hidden_by_finding = inconclusive && worst == Some(Verdict::Fail);
        assert_eq!(
            json["runs"][0]["inconclusive"].as_str(),
            is_hidden_by_finding.then_some("a reason")
        );
    }
}

#[test]
fn a_withdrawn_finding_leaves_a_reason_and_the_other_findings() {
    for (kinds, verdict, left) in [
        (&[][..], Verdict::Pass, 0),
        (&[Kind::Data, Kind::Data], Verdict::Inconclusive, 0),
        (&[Kind::Data, Kind::Memory], Verdict::Fail, 1),
        (&[Kind::Memory], Verdict::Fail, 1),
    ] {
        let mut report = Report::default();
        let mut run = Run::default();
        for &kind in kinds {
            run.find(Finding::new(kind, "a fault").unwrap()).unwrap();
        }
        run.withdraw(&[Kind::Data], "an outage").unwrap();
        run.finish();
        assert_eq!((run.verdict(), run.findings().len()), (verdict, left));

        report.runs.push(run, GFP_KERNEL).unwrap();
        let text = write(&mut report, Format::Ktap);
        let is_told = text.contains("an outage, which can explain: a fault");
        assert_eq!(is_told, kinds.contains(&Kind::Data));
    }
}

#[test]
fn a_lack_of_memory_never_turns_a_run_into_a_pass() {
    for (history, lasting) in
        histories().flat_map(|history| [(history.clone(), 1), (history, 1000)])
    {
        let worst = history.iter().filter_map(|(_, verdict)| *verdict).max();
        for number in 0.. {
            let mut report = Report::default();
            let mut run = Run::default();
            let (result, failed) = failing(number..number + lasting, || {
                history.iter().try_for_each(|(event, _)| event(&mut run))
            });
            assert_eq!(result.is_err(), failed);
            if !failed {
                break;
            }
            // As in a job, an error makes the run inconclusive, with perhaps no memory for the reason.
            failing(0..lasting - 1, || run.mark_inconclusive("no memory").ok());
            run.finish();
            assert!(run.verdict() >= Verdict::Inconclusive);
            assert!(run.verdict() != Verdict::Fail || worst == Some(Verdict::Fail));

            report.runs.push(run, GFP_KERNEL).unwrap();
            assert!(write(&mut report, Format::Ktap).contains("\nnot ok 1 "));
            let json: Json = serde_json::from_str(&write(&mut report, Format::Json)).unwrap();
            assert_eq!(json["verdict"], report.verdict().name());
        }
    }
}

#[test]
fn reasons_and_findings_count_even_if_their_errors_are_ignored() {
    let finding = Finding::new(Kind::Memory, "a leak").unwrap();
    let [mut inconclusive, mut faulty] = [Run::default(), Run::default()];
    let (results, _) = failing(0..1000, || {
        [inconclusive.mark_inconclusive("why"), faulty.find(finding)]
    });
    assert_eq!(results, [Err(ENOMEM); 2]);
    inconclusive.finish();
    faulty.finish();
    assert_eq!(inconclusive.verdict(), Verdict::Inconclusive);
    assert_eq!(faulty.verdict(), Verdict::Fail);
}

#[test]
fn a_report_is_written_whole_or_not_at_all() {
    for_seeds(30, |random| {
        let (mut report, _) = any_report(random);
        let whole = write(&mut report, random.pick(Format::ALL));
        for number in 0.. {
            match failing(number..number + 1, || Text::of(&report)) {
                (text, true) => assert_eq!(text.err(), Some(ENOMEM)),
                (text, false) => return assert_eq!(*text.unwrap(), whole),
            }
        }
    });
}

#[test]
fn an_error_keeps_its_errno_without_memory() {
    let (error, _) = failing(0..1000, || DetailedError::new(EBUSY, "why").on_line(3));
    assert_eq!(error.errno, EBUSY);
    assert_eq!(error.to_string(), "failed with EBUSY");
}

#[test]
fn tables_share_a_quota_of_rows() {
    let table = |rows: u32| Value::list(0..rows);
    let inner = record! { "b": table(4), "c": table(1) };
    let (mut facts, mut quota) = (record! { "a": table(3), "inner": inner }.unwrap(), 13);
    assert_eq!((facts.truncate_rows(&mut quota), quota), (Ok(false), 5));
    assert_eq!((facts.truncate_rows(&mut quota), quota), (Ok(true), 0));
    let [(_, Value::List(a)), (_, Value::Record(inner))] = facts.fields() else {
        panic!("the facts changed");
    };
    let [(_, Value::List(b)), (_, Value::List(c))] = inner.fields() else {
        panic!("the facts changed");
    };
    assert_eq!([a.len(), b.len(), c.len()], [3, 2, 0]);
}

#[test]
fn a_long_report_keeps_the_figures_only_of_runs_that_went_wrong() {
    let mut report = Report::default();
    let mut add = |key, event: Event| {
        let mut run = Run::default();
        run.facts = record! { "rounds": Value::list(0..4u32) }.unwrap();
        run.facts.set(key, "rxe0").unwrap();
        event(&mut run).unwrap();
        run.finish();
        report.add(run).unwrap();
        let facts = report.runs.last().unwrap().facts.fields();
        facts.iter().map(|(key, _)| *key).collect::<Vec<_>>()
    };
    let [passes, skips, is_inconclusive, fails] = EVENTS.map(|(event, _)| event);
    for _ in 0..Report::DETAILED_RUNS {
        assert_eq!(add("device", passes), ["rounds", "device"]);
    }
    assert_eq!(add("device", passes), ["device"]);
    assert_eq!(add("device", skips), ["device"]);
    assert_eq!(add("device", is_inconclusive), ["rounds", "device"]);
    assert_eq!(add("device", fails), ["rounds", "device"]);
    // An answer such as that of `help` is on no device.
    assert_eq!(add("help", passes), ["rounds", "help"]);
}
