// SPDX-License-Identifier: GPL-2.0

//! The report for a person: findings first, then whatever else needs attention, and totals last.

use super::{
    facts, finding,
    page::{Layout, Page},
};
use crate::{
    baseline::Comparison,
    report::{Finding, Report, Run, Verdict},
};
use console::Style;
use serde_json::Value;

/// The commands whose answer is their verdict. That of any other is in its facts.
const VERDICT_COMMANDS: [&str; 2] = ["check", "cycle"];
/// The facts that say how a run was carried out, and not what it found.
const BOOKKEEPING: [&str; 9] = [
    "budget_sample",
    "device",
    "inconclusive",
    "injection_sites",
    "ledgers",
    "memory_budget",
    "repeated_refusals",
    "rounds",
    "timeline",
];
/// A list of runs names this many, except with `--verbose`.
const MAX_NAMES: usize = 12;
/// A run has this many lines of notes, except with `--verbose`.
const MAX_NOTES: usize = 4;

/// Returns the report, with the program's own `advice`.
pub fn text(report: &Report, advice: &[String], layout: Layout) -> String {
    let mut page = Page::new(layout);
    if is_answer(report) {
        report.runs.iter().for_each(|run| answer(&mut page, run));
        return page.into_text();
    }

    findings(&mut page, report);
    page.gap();
    problems(&mut page, report);
    for run in &report.runs {
        details(&mut page, run);
    }
    page.gap();
    if let Some(comparison) = &report.baseline {
        compared(&mut page, report, comparison);
        page.gap();
    }
    coverage(&mut page, report);
    skips(&mut page, report);
    notes(&mut page, report);
    advice.iter().for_each(|line| page.line(0, line));
    page.gap();
    totals(&mut page, report);
    page.into_text()
}

/// Tells whether the report only answers commands that test nothing, such as `help`.
fn is_answer(report: &Report) -> bool {
    let tests_nothing =
        |run: &Run| run.verdict == Verdict::Pass && !run.name.contains(" on ") && !run.is_track();
    report.final_verdict() == Verdict::Pass
        && report.baseline.is_none()
        && report.runs.iter().all(tests_nothing)
}

fn answer(page: &mut Page, run: &Run) {
    for (key, value) in &run.facts {
        match (key.as_str(), value) {
            ("help", Value::Array(lines)) => {
                (lines.iter()).for_each(|line| page.line(0, &facts::inline(line)));
            }
            _ => facts::fact(page, 0, key, value),
        }
    }
    run.notes.iter().for_each(|note| page.line(0, note));
}

fn style(verdict: Verdict) -> Style {
    let bold = Style::new().bold();
    match verdict {
        Verdict::Pass => bold.green(),
        Verdict::Fail | Verdict::Error => bold.red(),
        Verdict::Inconclusive | Verdict::Skip => bold.yellow(),
    }
}

fn findings(page: &mut Page, report: &Report) {
    let mut findings: Vec<_> = report.new_findings().collect();
    // What an unmodified driver does too is least likely to be the reader's own doing.
    findings.sort_by_key(|finding| finding.fact("known_fault").is_some());
    let is_verbose = page.layout.is_verbose;
    let label = report
        .baseline
        .as_ref()
        .map_or("FINDING", |_| "NEW FINDING");
    for alike in findings.chunk_by(|first, next| !is_verbose && is_alike(first, next)) {
        let Some((first, others)) = alike.split_first() else {
            continue;
        };
        let heading = format!("{label} ({}) in {}", first.kind, first.title());
        page.gap();
        page.styled(0, &heading, &style(Verdict::Fail));
        finding::body(page, first);
        for other in others {
            let trial = other.fact("trial").map(facts::inline).unwrap_or_default();
            page.line(1, &format!("also in trial {trial}: {}", other.summary));
        }
    }
}

/// Tells whether two trials of a run have failed in one way, as they do for a fault that all
/// opcodes share.
fn is_alike(first: &Finding, next: &Finding) -> bool {
    let is_breach = |finding: &Finding| finding.fact("steps").is_some();
    let agrees_on = |key| first.fact(key) == next.fact(key);
    is_breach(first)
        && is_breach(next)
        && (first.title(), &first.kind) == (next.title(), &next.kind)
        && agrees_on("rule")
        && agrees_on("known_fault")
}

/// Adds the errors, and the runs that did not come to an end.
fn problems(page: &mut Page, report: &Report) {
    let doubt = |run: &Run| match run.verdict {
        Verdict::Pass | Verdict::Skip if !run.has_gained_known_leak => None,
        Verdict::Fail if report.findings_of(run).next().is_some() => run.why_incomplete(),
        _ => Some(run.reason.clone().unwrap_or("no reason is given".into())),
    };
    for (reason, runs) in grouped(report.runs.iter().map(|run| (doubt(run), run))) {
        let heading = format!("INCONCLUSIVE: {}", names(page, &runs));
        page.styled(0, &heading, &style(Verdict::Inconclusive));
        page.line(1, &reason);
    }
    for error in &report.errors {
        let heading = format!("ERROR ({})", error.title());
        page.styled(0, &heading, &style(Verdict::Error));
        page.line(1, error.text());
    }
}

fn details(page: &mut Page, run: &Run) {
    let is_verbose = page.layout.is_verbose;
    let is_result =
        |key: &str| !VERDICT_COMMANDS.contains(&run.command_name()) && !BOOKKEEPING.contains(&key);
    let facts = run.facts.iter();
    let shown: Vec<_> = facts
        .filter(|(key, _)| is_verbose || is_result(key))
        .collect();
    if shown.is_empty() && run.program.is_none() && !is_verbose {
        return;
    }
    page.gap();
    let heading = format!("{}: {}", run.verdict, run.title());
    page.styled(0, &heading, &style(run.verdict));
    if let Some(program) = &run.program {
        let words: Vec<_> = program.argv.iter().map(String::as_str).collect();
        page.command(1, "program:", &words);
        page.line(1, &format!("repetitions: {}", program.describe()));
    }
    for (key, value) in shown {
        if key == "modules" {
            page.line(1, &format!("{key}: {}", facts::inline(value)));
        } else {
            facts::fact(page, 1, key, value);
        }
    }
}

fn compared(page: &mut Page, report: &Report, comparison: &Comparison) {
    let known = report.findings.iter().filter(|finding| finding.is_known());
    briefly(page, "Known from the baseline:", known.collect());
    briefly(page, "Fixed:", comparison.fixed.iter().collect());
    let unchecked = comparison.unchecked.iter().collect();
    briefly(page, "In the baseline, and not ruled out:", unchecked);
    if !comparison.newly_skipped.is_empty() {
        let runs = comparison.newly_skipped.join(", ");
        let text = format!("Run in the baseline, but skipped now: {runs}");
        page.styled(0, &text, &style(Verdict::Skip));
    }
}

fn briefly(page: &mut Page, heading: &str, findings: Vec<&Finding>) {
    if !findings.is_empty() {
        page.styled(0, heading, &Style::new().bold());
    }
    for finding in findings {
        let name = finding.fact("known_fault").and_then(Value::as_str);
        let name = name.filter(|_| !page.layout.is_verbose);
        let text = format!("{}: {}", finding.title(), name.unwrap_or(&finding.summary));
        page.clipped(1, &text);
    }
}

fn coverage(page: &mut Page, report: &Report) {
    let Some(Value::Object(modules)) = report.facts.get("coverage") else {
        return;
    };
    page.line(0, "Functions that ran; --json names the others:");
    for (name, module) in modules {
        let count = |key| module.get(key).and_then(Value::as_u64).unwrap_or(0);
        let (reached, all) = (count("reached"), count("functions"));
        let percent = reached.saturating_mul(100) / all.max(1);
        page.line(1, &format!("{name}: {reached} of {all} ({percent}%)"));
    }
    page.gap();
}

fn skips(page: &mut Page, report: &Report) {
    let skipped = (report.runs.iter()).filter(|run| run.verdict == Verdict::Skip);
    let leak = |run: &Run| run.leak_reported_in().map(str::to_owned);
    for (reported_in, runs) in grouped(skipped.clone().map(|run| (leak(run), run))) {
        let runs = names(page, &runs);
        let text =
            format!("Leaks were not judged in {runs}: that of {reported_in} shows there too");
        page.line(0, &text);
    }

    let skipped = skipped.filter(|run| run.leak_reported_in().is_none());
    let groups = grouped(skipped.clone().map(|run| (run.reason.clone(), run)));
    if groups.len() <= 3 || page.layout.is_verbose {
        for (reason, runs) in groups {
            page.line(0, &format!("Skipped {}: {reason}", names(page, &runs)));
        }
    } else {
        let runs = names(page, &skipped.collect::<Vec<_>>());
        page.line(0, &format!("Skipped {runs}; --verbose says why"));
    }
}

fn notes(page: &mut Page, report: &Report) {
    // The cases of a check have many notes between them.
    let is_minor = |run: &Run| run.command_name() == "check" && run.verdict <= Verdict::Pass;
    let is_verbose = page.layout.is_verbose;
    let runs = (report.runs.iter()).filter(|run| is_verbose || !is_minor(run));
    let mut notes = Vec::new();
    for run in runs {
        // The reason why a failed run is incomplete has been shown.
        let reason = run.why_incomplete();
        let own = run
            .notes
            .iter()
            .filter(|&note| Some(note) != reason.as_ref());
        let mut own: Vec<_> = own.cloned().collect();
        if own.len() > MAX_NOTES && !is_verbose {
            let more = own.drain(MAX_NOTES - 1..).count();
            own.push(format!("({more} more; --verbose has all)"));
        }
        notes.extend(own.into_iter().map(|note| (Some(note), run)));
    }
    for (note, runs) in grouped(notes.into_iter()) {
        if report.runs.len() == 1 {
            page.line(0, &format!("Note: {note}"));
        } else {
            page.line(0, &format!("Note on {}: {note}", names(page, &runs)));
        }
    }
}

fn totals(page: &mut Page, report: &Report) {
    use Verdict::{Fail, Inconclusive, Pass, Skip};

    let passed = (report.runs.iter()).filter(|run| run.verdict == Pass);
    let passed: Vec<_> = passed.filter(|run| run.command_name() == "cycle").collect();
    if !passed.is_empty() {
        page.line(0, &format!("Passed {}", names(page, &passed)));
    }
    let counts = [Pass, Fail, Inconclusive, Skip];
    let counts = counts.map(|verdict| format!("{verdict}={}", report.count(verdict)));
    page.line(0, &format!("totals: {}", counts.join(" ")));
    if let Some(comparison) = &report.baseline {
        let Comparison { new, known, .. } = comparison;
        let fixed = comparison.fixed.len();
        let text = format!("findings: new={new} known={known} fixed={fixed}");
        page.line(0, &text);
    }
    let verdict = report.final_verdict();
    page.styled(0, &format!("verdict: {verdict}"), &style(verdict));
}

/// Collects the runs that have the same text, in order.
fn grouped<'a>(
    texts: impl Iterator<Item = (Option<String>, &'a Run)>,
) -> Vec<(String, Vec<&'a Run>)> {
    let mut groups: Vec<(String, Vec<&Run>)> = Vec::new();
    for (text, run) in texts.filter_map(|(text, run)| Some((text?, run))) {
        match groups.iter_mut().find(|(known, _)| *known == text) {
            Some((_, runs)) => runs.push(run),
            None => groups.push((text, vec![run])),
        }
    }
    groups
}

/// Lists `runs`, as in `check flags, flush on siw0` if they differ only in the middle.
fn names(page: &Page, runs: &[&Run]) -> String {
    let shown = runs.get(..MAX_NAMES).filter(|_| !page.layout.is_verbose);
    let titles: Vec<_> = shown
        .unwrap_or(runs)
        .iter()
        .map(|run| run.title())
        .collect();
    let more = match runs.len() - titles.len() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    let shortened = || {
        let (command, rest) = titles.first()?.split_once(' ')?;
        let (_, device) = rest.split_once(" on ")?;
        let (prefix, suffix) = (format!("{command} "), format!(" on {device}"));
        let cases = (titles.iter()).map(|title| title.strip_prefix(&prefix)?.strip_suffix(&suffix));
        let cases = cases.collect::<Option<Vec<_>>>()?.join(", ");
        Some(format!("{prefix}{cases}{suffix}"))
    };
    shortened().unwrap_or_else(|| titles.join(", ")) + &more
}
