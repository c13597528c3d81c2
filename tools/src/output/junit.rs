// SPDX-License-Identifier: GPL-2.0

//! JUnit XML: a test case for each run, and one for each error.

use super::{
    escaped, finding,
    page::{Layout, Page},
};
use crate::report::{Finding, Report, Run, Verdict};
use anyhow::Result;
use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

const NAME: &str = "rdmastress";

pub fn junit(report: &Report) -> Result<String> {
    let mut suite = TestSuite::new(NAME);
    suite.add_test_cases(report.runs.iter().map(|run| run_case(report, run)));
    for error in &report.errors {
        let status = problem(NonSuccessKind::Error, "error", &error.message);
        suite.add_test_case(case(&error.title(), status));
    }
    // A CI server looks at the cases alone, so a report that has none to fail needs one.
    let verdict = report.final_verdict();
    if verdict > Verdict::Pass && suite.failures + suite.errors == 0 {
        let status = problem(
            NonSuccessKind::Error,
            "error",
            &format!("verdict: {verdict}"),
        );
        suite.add_test_case(case("report", status));
    }
    let mut document = quick_junit::Report::new(NAME);
    document.add_test_suite(suite);
    Ok(document.to_string()?)
}

fn run_case(report: &Report, run: &Run) -> TestCase {
    let (known, new): (Vec<_>, Vec<_>) =
        (report.findings_of(run)).partition(|finding| finding.is_known());
    let reason = (run.reason.clone()).or_else(|| run.why_incomplete());
    let reason = reason.unwrap_or_default();

    let status = match report.final_verdict_of(run) {
        Verdict::Pass => TestCaseStatus::success(),
        Verdict::Skip => {
            let mut status = TestCaseStatus::skipped();
            status.set_message(escaped(&reason));
            status
        }
        Verdict::Inconclusive | Verdict::Error => {
            problem(NonSuccessKind::Error, "inconclusive", &reason)
        }
        Verdict::Fail => {
            let (kind, summary) = (new.first()).map_or(("fail", &reason), |finding| {
                (finding.kind.as_str(), &finding.summary)
            });
            let mut status = problem(NonSuccessKind::Failure, kind, summary);
            status.set_description(described("FINDING", &new));
            status
        }
    };

    let mut case = case(&run.title(), status);
    let repetitions =
        (run.program.as_ref()).map(|program| format!("repetitions: {}", program.describe()));
    let notes = repetitions.iter().chain(&run.notes);
    let notes = notes.map(|note| escaped(note) + "\n");
    let remarks = described("KNOWN FINDING", &known) + &notes.collect::<String>();
    if !remarks.is_empty() {
        case.set_system_out(remarks);
    }
    case
}

fn case(name: &str, status: TestCaseStatus) -> TestCase {
    let mut case = TestCase::new(escaped(name), status);
    case.set_classname(NAME);
    case
}

fn problem(severity: NonSuccessKind, kind: &str, message: &str) -> TestCaseStatus {
    let mut status = TestCaseStatus::non_success(severity);
    status.set_type(escaped(kind)).set_message(escaped(message));
    status
}

fn described(label: &str, findings: &[&Finding]) -> String {
    let mut page = Page::new(Layout {
        is_verbose: true,
        ..Layout::default()
    });
    for finding in findings {
        page.line(0, &format!("{label} ({})", finding.kind));
        finding::body(&mut page, finding);
    }
    page.into_text()
}
