// SPDX-License-Identifier: GPL-2.0

//! Prints facts without knowing what they mean, so that the module can add any.

use super::{escaped, page::Page};
use console::{measure_text_width, pad_str, Alignment};
use serde_json::Value;

/// A longer list shows only this many items, except with `--verbose`.
const MAX_ITEMS: usize = 40;
/// A wider group of facts gets a line for each, even where nothing is wrapped.
const MAX_INLINE: usize = 100;

/// Adds one named fact.
pub fn fact(page: &mut Page, depth: usize, key: &str, value: &Value) {
    let one_line = format!("{key}: {}", inline(value));
    match value {
        Value::Object(facts) if !is_flat(value) || !is_short(page, depth, &one_line) => {
            page.line(depth, &format!("{key}:"));
            for (key, value) in facts {
                fact(page, depth + 1, key, value);
            }
        }
        Value::Array(items) if !items.iter().all(Value::is_number) => {
            page.line(depth, &format!("{key}:"));
            list(page, depth + 1, items);
        }
        _ => page.line(depth, &one_line),
    }
}

fn is_short(page: &Page, depth: usize, line: &str) -> bool {
    line.len() <= MAX_INLINE && page.fits(depth, line)
}

fn list(page: &mut Page, depth: usize, items: &[Value]) {
    let shown = items.get(..MAX_ITEMS).filter(|_| !page.layout.is_verbose);
    let shown = shown.unwrap_or(items);
    // A table that only just fails to fit is set closer.
    let mut tables = ["  ", " "].into_iter().filter_map(|gap| table(shown, gap));
    match tables.find(|rows| rows.iter().all(|row| page.fits(depth, row))) {
        Some(rows) => rows.iter().for_each(|row| page.line(depth, row)),
        None => {
            (shown.iter().zip(1..)).for_each(|(value, number)| item(page, depth, number, value))
        }
    }
    if shown.len() < items.len() {
        let more = items.len() - shown.len();
        page.line(depth, &format!("({more} more; --verbose has all)"));
    }
}

fn item(page: &mut Page, depth: usize, number: usize, value: &Value) {
    if is_flat(value) {
        page.line(depth, &inline(value));
    } else {
        fact(page, depth, &number.to_string(), value);
    }
}

/// Returns the lines of a table, if `rows` are flat records with the same keys.
fn table(rows: &[Value], gap: &str) -> Option<Vec<String>> {
    let first = rows.first()?.as_object()?;
    let mut cells = vec![first.keys().map(|key| escaped(key)).collect::<Vec<_>>()];
    for row in rows {
        let record = row.as_object()?;
        if !is_flat(row) || !record.keys().eq(first.keys()) {
            return None;
        }
        cells.push(record.values().map(|cell| escaped(&inline(cell))).collect());
    }

    let mut lines = vec![Vec::new(); cells.len()];
    for (index, key) in first.keys().enumerate() {
        let column = || cells.iter().filter_map(|row| row.get(index));
        let width = column().map(|cell| measure_text_width(cell)).max()?;
        let mut values = rows.iter().filter_map(|row| row.get(key));
        let alignment = if values.any(Value::is_number) {
            Alignment::Right
        } else {
            Alignment::Left
        };
        for (line, cell) in lines.iter_mut().zip(column()) {
            line.push(pad_str(cell, width, alignment, None));
        }
    }
    let lines = lines.iter().map(|line| line.join(gap));
    Some(lines.map(|line| line.trim_end().to_owned()).collect())
}

fn is_flat(value: &Value) -> bool {
    let mut fields = value
        .as_object()
        .into_iter()
        .flat_map(|facts| facts.values());
    !fields.any(|field| field.is_array() || field.is_object())
}

/// Returns `value` on one line, as KTAP has it.
pub fn inline(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::Bool(true) => "yes".into(),
        Value::Bool(false) => "no".into(),
        Value::Number(number) => number.to_string(),
        Value::String(text) => text.clone(),
        Value::Array(items) if items.is_empty() => "none".into(),
        Value::Array(items) => items.iter().map(inline).collect::<Vec<_>>().join(", "),
        Value::Object(facts) => {
            let pairs = (facts.iter()).map(|(key, value)| format!("{key}={}", inline(value)));
            pairs.collect::<Vec<_>>().join(" ")
        }
    }
}
