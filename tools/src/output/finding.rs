// SPDX-License-Identifier: GPL-2.0

//! One finding in full, for the terminal and for JUnit.

use super::{facts, page::Page};
use crate::{
    report::Finding,
    source::{owner, Frame},
};

/// Deeper frames are left out, except with `--verbose`.
const MAX_FRAMES: usize = 8;
/// Longer names do not push the other frames' lines to the right.
const MAX_NAME: usize = 32;
/// The facts that a summary does not repeat, in the order in which they are shown.
const SHOWN_FACTS: [&str; 4] = ["known_cause", "trial", "setup", "steps"];

/// Adds all of `finding` but its heading.
pub fn body(page: &mut Page, finding: &Finding) {
    page.line(1, &finding.summary);
    stack(page, finding);

    if page.layout.is_verbose {
        for (key, value) in &finding.facts {
            facts::fact(page, 1, key, value);
        }
    } else {
        for key in SHOWN_FACTS {
            if let Some(value) = finding.fact(key) {
                facts::fact(page, 1, key, value);
            }
        }
        let parts = finding.fact("parts").and_then(|parts| parts.as_array());
        if let Some(count) = parts.map(Vec::len) {
            let text = format!("This is the largest of {count} stacks; --verbose has all.");
            page.line(1, &text);
        }
    }
    if !finding.command.is_empty() {
        let mut words: Vec<_> = finding.command.split(' ').collect();
        words.extend((!finding.argv.is_empty()).then_some("--"));
        words.extend(finding.argv.iter().map(String::as_str));
        page.command(1, "repeat with: rdmastress", &words);
    }
}

fn stack(page: &mut Page, finding: &Finding) {
    let depth = finding.stack.len();
    let (first, end) = if page.layout.is_verbose {
        (0, depth)
    } else {
        // Of the kernel's frames above the driver's, such as an allocator's, one says enough.
        let first = owner(&finding.stack).saturating_sub(1);
        (first, depth.min(first + MAX_FRAMES))
    };
    let rows: Vec<_> = (first..end)
        .flat_map(|index| rows(finding, index))
        .collect();

    let resolved = rows.iter().filter(|(_, place)| place.is_some());
    let width = resolved.map(|(name, _)| name.len()).max();
    let width = width.unwrap_or(0).min(MAX_NAME);
    for (name, place) in &rows {
        match place {
            Some(place) => page.line(2, &format!("{name:width$}  {place}")),
            None => page.line(2, name),
        }
    }
    if end < depth {
        page.line(2, &format!("({} more; --verbose has all)", depth - end));
    }
}

/// Returns the function and `file:line` of each call in a frame, or else the frame as it is.
fn rows(finding: &Finding, index: usize) -> Vec<(String, Option<&str>)> {
    let text = finding.stack.get(index).map_or("", String::as_str);
    let source = finding.source.get(index).and_then(Option::as_deref);
    let Some((frame, mut place)) = Frame::parse(text).zip(source) else {
        return vec![(text.to_owned(), None)];
    };
    let mut rows = Vec::new();
    for call in finding.inlined.iter().filter(|call| call.frame == index) {
        rows.push((call.function.clone(), Some(place)));
        place = &call.called_at;
    }
    rows.push((frame.function().to_owned(), Some(place)));
    rows
}
