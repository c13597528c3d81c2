// SPDX-License-Identifier: GPL-2.0

//! The end of a KTAP report, which is the part that stays on the screen.

use super::{ktap::line, Finding, Report, Verdict};
use crate::util::text::{display, joined};
use core::fmt::{Formatter, Result};
use kernel::error::code::{E2BIG, EINVAL, EPERM};

/// At most this many findings are repeated at the end, and as many inconclusive runs.
const MAX_LISTED: usize = 10;

/// Writes the coverage, the findings, the totals, what to do next, and the verdict.
pub(super) fn write(report: &Report, f: &mut Formatter<'_>) -> Result {
    coverage(report, f)?;
    let tests = report.runs.iter().zip(1usize..);
    let findings = tests.clone().flat_map(|(run, number)| {
        let findings = run.findings.iter();
        findings.map(move |finding| (run, number, finding))
    });
    list(f, "findings", findings, |f, (run, number, finding)| {
        line(f, 1, format_args!("({}) {}", finding.kind, finding.summary))?;
        line(f, 2, format_args!("in test {number}, {}", run.title))?;
        if let Some(frame) = innermost_module_frame(finding) {
            line(f, 2, format_args!("at {frame}"))?;
        }
        line(f, 2, format_args!("to repeat: {}", finding.command_in(run)))
    })?;

    let inconclusive = tests.filter(|(run, _)| run.verdict() == Verdict::Inconclusive);
    list(f, "inconclusive tests", inconclusive, |f, (run, number)| {
        let reason = run.reason().unwrap_or_default();
        line(f, 1, format_args!("{number}, {}: {reason}", run.title))
    })?;

    let totals = report.totals().into_iter();
    let totals = totals.map(|(verdict, count)| display(move |f| write!(f, "{verdict}={count}")));
    line(f, 0, format_args!("totals: {}", joined(totals, " ")))?;
    if let Some(advice) = advice(report) {
        line(f, 0, format_args!("next: {advice}"))?;
    }
    line(f, 0, format_args!("verdict: {}", report.verdict()))
}

fn coverage(report: &Report, f: &mut Formatter<'_>) -> Result {
    for (index, module) in report.coverage.modules().iter().enumerate() {
        if index == 0 {
            line(f, 0, "coverage (format=json names the missed functions):")?;
        }
        let (reached, all) = (module.reached(), module.functions.len());
        let percent = reached * 100 / all.max(1);
        let name = &module.name;
        line(
            f,
            1,
            format_args!("{name}: {reached} of {all} ({percent}%)"),
        )?;
    }
    Ok(())
}

/// Writes `heading` and the first of `items`, if there are any.
fn list<T>(
    f: &mut Formatter<'_>,
    heading: &str,
    mut items: impl Iterator<Item = T>,
    write_item: impl Fn(&mut Formatter<'_>, T) -> Result,
) -> Result {
    for (index, item) in items.by_ref().take(MAX_LISTED).enumerate() {
        if index == 0 {
            line(f, 0, format_args!("{heading}:"))?;
        }
        write_item(f, item)?;
    }
    match items.count() {
        0 => Ok(()),
        more => line(f, 1, format_args!("and {more} more, above")),
    }
}

/// The frames above it are those of an allocator or a warning, which are the same for every fault.
fn innermost_module_frame(finding: &Finding) -> Option<&str> {
    let mut frames = finding.stack.iter().map(|frame| &**frame);
    frames.find(|frame| frame.ends_with(']') && !frame.ends_with("[rdmastress]"))
}

fn advice(report: &Report) -> Option<&'static str> {
    if report.runs.iter().any(|run| run.facts.has("running")) {
        return Some("read again for the result, or write stop");
    }
    let last_errno = report.errors.last().map(|error| error.errno);
    Some(match (report.verdict(), last_errno) {
        (Verdict::Fail, _) => {
            "repeat a finding with its command; the rdmastress program adds source lines"
        }
        (_, Some(EINVAL | E2BIG)) => "correct the command; help COMMAND lists its keys",
        (_, Some(EPERM)) => {
            "add force=1 only if harm to the device's other consumers is acceptable"
        }
        (Verdict::Error, _) => "the error above says why the command did not run to its end",
        (Verdict::Inconclusive, _) => "this is no pass; remove the causes above, and run it again",
        (Verdict::Skip, _) => "nothing was tested; devices lists what each device has",
        // `help`, `devices` and the like have no result to act on.
        (Verdict::Pass, _) if !report.runs.iter().any(|run| run.facts.has("device")) => {
            return None
        }
        (Verdict::Pass, _) => "nothing was found; help lists the other commands",
    })
}
