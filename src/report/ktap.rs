// SPDX-License-Identifier: GPL-2.0

//! The KTAP writer.
//!
//! There is one plan for the whole report, because `kunit.py` overlooks a failure beyond the plan
//! or in a second document. Everything but the results is a diagnostic line.

use super::{summary, Record, Report, Run, Value, Verdict};
use crate::util::text::{display, errno, escaped, joined, one_line};
use core::fmt::{self, Display, Formatter, Result};

/// A group of facts that is wider than this gets a line for each.
const MAX_WIDTH: usize = 90;
/// A table has at most this many columns aligned.
const MAX_COLUMNS: usize = 24;
/// A longer table shows this many rows, half from each end.
const MAX_ROWS: usize = 40;

/// Writes `report` as one document.
pub(super) fn write(report: &Report, f: &mut Formatter<'_>) -> Result {
    writeln!(f, "KTAP version 1")?;
    writeln!(f, "1..{}", report.runs.len() + report.errors.len())?;
    line(f, 0, format_args!("kernel: {}", report.kernel))?;
    let mut numbers = 1..;
    for (run, number) in report.runs.iter().zip(&mut numbers) {
        details(f, run)?;
        result(f, number, &run.title, run.verdict(), run.reason())?;
    }
    for (error, number) in report.errors.iter().zip(numbers) {
        result(f, number, errno(error.errno), Verdict::Error, Some(error))?;
    }
    summary::write(report, f)
}

fn result(
    f: &mut Formatter<'_>,
    number: usize,
    title: impl Display,
    verdict: Verdict,
    reason: Option<impl Display>,
) -> Result {
    // A `#` on a result line starts a directive, so outside text could turn a failure into a skip.
    fn without_directive(text: impl Display) -> impl Display {
        escaped(one_line(text), |c| c == '#', |_, f| f.write_str("\\x23"))
    }

    let (status, directive) = match verdict {
        Verdict::Pass | Verdict::Skip => ("ok", "SKIP"),
        _ => ("not ok", "ERROR"),
    };
    // `kunit.py` drops an ERROR directive, and prints the diagnostics before a failure.
    if let Some(reason) = reason.as_ref().filter(|_| verdict != Verdict::Skip) {
        line(f, 0, format_args!("{verdict}: {reason}"))?;
    }
    write!(f, "{status} {number} {}", without_directive(title))?;
    match reason {
        Some(reason) => writeln!(f, " # {directive} {}", without_directive(reason)),
        None => writeln!(f),
    }
}

fn details(f: &mut Formatter<'_>, run: &Run) -> Result {
    if !run.is_brief || run.verdict() > Verdict::Pass {
        line(f, 0, format_args!("command: {}", run.command))?;
        facts(f, 0, &run.facts)?;
    }
    for finding in &run.findings {
        let (kind, summary) = (finding.kind, &finding.summary);
        line(f, 0, format_args!("FINDING ({kind}): {summary}"))?;
        for frame in &finding.stack {
            line(f, 2, frame)?;
        }
        facts(f, 1, &finding.facts)?;
        let command = finding.command_in(run);
        line(f, 1, format_args!("repeat with: {command}"))?;
    }
    let mut notes = run.notes.iter();
    notes.try_for_each(|note| line(f, 0, format_args!("note: {note}")))
}

/// Writes a diagnostic line.
pub(super) fn line(f: &mut Formatter<'_>, depth: usize, text: impl Display) -> Result {
    writeln!(f, "# {:indent$}{}", "", one_line(text), indent = depth * 2)
}

fn facts(f: &mut Formatter<'_>, depth: usize, record: &Record) -> Result {
    for (key, value) in record.fields() {
        let short = is_flat(value) && width(Inline(value)) <= MAX_WIDTH;
        match value {
            Value::Record(record) if !short => {
                line(f, depth, format_args!("{key}:"))?;
                facts(f, depth + 1, record)?;
            }
            Value::List(items) if !items.is_empty() => {
                line(f, depth, format_args!("{key}:"))?;
                list(f, depth + 1, items)?;
            }
            _ => line(f, depth, format_args!("{key}: {}", Inline(value)))?,
        }
    }
    Ok(())
}

fn list(f: &mut Formatter<'_>, depth: usize, items: &[Value]) -> Result {
    let keys = |item| fields(item).iter().map(|(key, _)| *key);
    let mut rows = items.iter();
    let first = rows.next().filter(|first| !fields(first).is_empty());
    if first.is_some_and(|first| is_flat(first) && rows.all(|row| keys(row).eq(keys(first)))) {
        return table(f, depth, items);
    }
    for (item, number) in items.iter().zip(1..) {
        match item {
            Value::Record(record) => {
                line(f, depth, format_args!("{number}."))?;
                facts(f, depth + 1, record)?;
            }
            _ => line(f, depth, Inline(item))?,
        }
    }
    Ok(())
}

fn table(f: &mut Formatter<'_>, depth: usize, rows: &[Value]) -> Result {
    let heading = rows.first().map(fields).unwrap_or_default();
    let mut widths = [0; MAX_COLUMNS];
    for row in rows {
        for (column, (key, value)) in widths.iter_mut().zip(fields(row)) {
            *column = key.len().max(width(Inline(value))).max(*column);
        }
    }
    // Words are aligned left and figures right.
    let cell = |index: usize, text: &dyn Display, f: &mut Formatter<'_>| {
        let padding = widths
            .get(index)
            .map_or(0, |column| column.saturating_sub(width(text)));
        // Formatting panics at a greater width.
        let padding = padding.min(u16::MAX.into());
        let gap = if index == 0 { "" } else { "  " };
        match heading.get(index) {
            Some((_, Value::Text(_))) if index + 1 == heading.len() => write!(f, "{gap}{text}"),
            Some((_, Value::Text(_))) => write!(f, "{gap}{text}{:padding$}", ""),
            _ => write!(f, "{gap}{:padding$}{text}", ""),
        }
    };

    let keys = heading.iter().enumerate();
    let keys = display(|f| {
        keys.clone()
            .try_for_each(|(column, (key, _))| cell(column, key, f))
    });
    line(f, depth, keys)?;
    let left_out = MAX_ROWS / 2..rows.len().saturating_sub(MAX_ROWS / 2);
    for (index, row) in rows.iter().enumerate() {
        let cells = fields(row)
            .iter()
            .map(|(_, value)| Inline(value))
            .enumerate();
        if !left_out.contains(&index) {
            let cells = display(|f| {
                cells
                    .clone()
                    .try_for_each(|(column, value)| cell(column, &value, f))
            });
            line(f, depth, cells)?;
        } else if index == left_out.start {
            let count = left_out.len();
            line(
                f,
                depth,
                format_args!("({count} more; format=json has all)"),
            )?;
        }
    }
    Ok(())
}

fn fields(value: &Value) -> &[(&'static str, Value)] {
    match value {
        Value::Record(record) => record.fields(),
        _ => &[],
    }
}

fn is_flat(value: &Value) -> bool {
    let mut fields = fields(value).iter();
    !fields.any(|(_, value)| matches!(value, Value::List(_) | Value::Record(_)))
}

fn width(text: impl Display) -> usize {
    struct Counter(usize);

    impl fmt::Write for Counter {
        fn write_str(&mut self, text: &str) -> Result {
            self.0 += text.chars().count();
            Ok(())
        }
    }

    let mut counter = Counter(0);
    fmt::write(&mut counter, format_args!("{text}")).map_or(0, |()| counter.0)
}

/// A value on one line.
struct Inline<'a>(&'a Value);

impl Display for Inline<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self.0 {
            Value::Unknown => f.write_str("-"),
            Value::Bool(value) => f.write_str(if *value { "yes" } else { "no" }),
            Value::Unsigned(value) => value.fmt(f),
            Value::Signed(value) => value.fmt(f),
            Value::Fraction(value) => value.fmt(f),
            Value::Text(text) => text.fmt(f),
            Value::List(items) if items.is_empty() => f.write_str("none"),
            Value::List(items) => joined(items.iter().map(Inline), ", ").fmt(f),
            Value::Record(record) => {
                let fields = record.fields().iter();
                let pairs = fields
                    .map(|(key, value)| display(move |f| write!(f, "{key}={}", Inline(value))));
                joined(pairs, " ").fmt(f)
            }
        }
    }
}
