// SPDX-License-Identifier: GPL-2.0

//! The three forms of a report: for a person, as JSON and as JUnit XML.
//!
//! Device names, a peer's messages and saved files are outside text. None of it may act on a
//! terminal, begin a line or break a document.

mod facts;
mod finding;
mod junit;
mod page;
mod text;

pub use junit::junit;
pub use page::Layout;
pub use text::text;

use crate::report::Report;
use anyhow::Result;

/// Returns `report` as one object on one line, as the module writes it.
pub fn json(report: &Report) -> Result<String> {
    // JSON allows most of these characters as they are. Here they can only be in strings.
    let text = serde_json::to_string(report)?;
    Ok(replace_unprintable(&text, |code| format!("\\u{code:04x}")) + "\n")
}

/// Returns `text` with its control characters spelt out.
pub fn escaped(text: &str) -> String {
    replace_unprintable(text, |code| match code {
        ..0x80 => format!("\\x{code:02x}"),
        _ => format!("\\u{code:04x}"),
    })
}

fn replace_unprintable(text: &str, spell: impl Fn(u32) -> String) -> String {
    let mut result = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unprintable(c) {
            result.push_str(&spell(c.into()));
        } else {
            result.push(c);
        }
    }
    result
}

fn is_unprintable(c: char) -> bool {
    let ends_or_reorders_line = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let is_illegal_in_xml = matches!(c, '\u{fffe}' | '\u{ffff}');
    c.is_control() || ends_or_reorders_line || is_illegal_in_xml
}
