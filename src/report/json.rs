// SPDX-License-Identifier: GPL-2.0

//! The JSON writer. `Documentation/reports.rst` describes the format.

use super::{coverage::ModuleCoverage, Finding, Record, Report, Run, Value};
use crate::util::text::{display, errno, escaped, is_unprintable, joined};
use core::fmt::{Display, Formatter, Result};

/// Rises only when a field is removed or changes its meaning.
const VERSION: u32 = 1;

/// Writes `report` as one object on one line.
pub(super) fn write(report: &Report, f: &mut Formatter<'_>) -> Result {
    let findings = report.runs.iter().flat_map(findings);
    let errors = report.errors.iter().map(|error| {
        let (errno, message) = (string(errno(error.errno)), string(error));
        display(move |f| write!(f, r#"{{"errno": {errno}, "message": {message}}}"#))
    });
    let totals = report.totals().into_iter();
    let totals =
        totals.map(|(verdict, count)| display(move |f| write!(f, "{}: {count}", string(verdict))));
    write!(f, r#"{{"version": {VERSION}"#)?;
    member(f, "verdict", string(report.verdict()))?;
    member(f, "totals", format_args!("{{{}}}", joined(totals, ", ")))?;
    member(f, "kernel", string(&report.kernel))?;
    if let modules @ [_, ..] = report.coverage.modules() {
        let modules = joined(modules.iter().map(coverage), ", ");
        member(f, "coverage", format_args!("{{{modules}}}"))?;
    }
    member(f, "findings", array(findings))?;
    member(f, "errors", array(errors))?;
    member(f, "runs", array(report.runs.iter().map(run)))?;
    writeln!(f, "}}")
}

fn coverage(module: &ModuleCoverage) -> impl Display + '_ {
    display(move |f| {
        let name = string(&module.name);
        write!(f, r#"{name}: {{"reached": {}"#, module.reached())?;
        member(f, "functions", module.functions.len())?;
        member(f, "missed", array(module.missed().map(string)))?;
        write!(f, "}}")
    })
}

fn run(run: &Run) -> impl Display + '_ {
    display(move |f| {
        write!(f, r#"{{"name": {}"#, string(&run.title))?;
        member(f, "command", string(&run.command))?;
        member(f, "verdict", string(run.verdict()))?;
        if let Some(reason) = run.reason() {
            member(f, "reason", string(reason))?;
        }
        if let Some(reason) = run.why_incomplete() {
            member(f, "inconclusive", string(reason))?;
        }
        if run.unlisted_findings > 0 {
            member(f, "unlisted_findings", run.unlisted_findings)?;
        }
        members(f, &run.facts)?;
        member(f, "notes", array(run.notes.iter().map(string)))?;
        write!(f, "}}")
    })
}

fn findings(run: &Run) -> impl Iterator<Item = impl Display + '_> + Clone {
    run.findings.iter().map(move |finding: &Finding| {
        display(move |f| {
            write!(f, r#"{{"kind": {}"#, string(finding.kind))?;
            member(f, "summary", string(&finding.summary))?;
            member(f, "stack", array(finding.stack.iter().map(string)))?;
            members(f, &finding.facts)?;
            member(f, "run", string(&run.title))?;
            member(f, "command", string(finding.command_in(run)))?;
            write!(f, "}}")
        })
    })
}

/// Writes a member that follows another.
fn member(f: &mut Formatter<'_>, key: &str, value: impl Display) -> Result {
    write!(f, ", {}: {value}", string(key))
}

fn members(f: &mut Formatter<'_>, record: &Record) -> Result {
    let mut fields = record.fields().iter();
    fields.try_for_each(|(key, value)| member(f, key, Json(value)))
}

fn array(items: impl Iterator<Item: Display> + Clone) -> impl Display {
    display(move |f| write!(f, "[{}]", joined(items.clone(), ", ")))
}

fn string(text: impl Display) -> impl Display {
    let text = escaped(
        text,
        |c| is_unprintable(c) || matches!(c, '"' | '\\'),
        |c, f| match c {
            '"' | '\\' => write!(f, "\\{c}"),
            _ => write!(f, "\\u{:04x}", u32::from(c)),
        },
    );
    display(move |f| write!(f, "\"{text}\""))
}

struct Json<'a>(&'a Value);

impl Display for Json<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self.0 {
            Value::Unknown => f.write_str("null"),
            Value::Bool(value) => value.fmt(f),
            Value::Unsigned(value) => value.fmt(f),
            Value::Signed(value) => value.fmt(f),
            Value::Fraction(value) => value.fmt(f),
            Value::Text(text) => string(text).fmt(f),
            Value::List(items) => array(items.iter().map(Json)).fmt(f),
            Value::Record(record) => {
                let fields = record.fields().iter().map(|(key, value)| {
                    display(move |f| write!(f, "{}: {}", string(key), Json(value)))
                });
                write!(f, "{{{}}}", joined(fields, ", "))
            }
        }
    }
}
