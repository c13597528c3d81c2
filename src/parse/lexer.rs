// SPDX-License-Identifier: GPL-2.0

//! Cuts one line into tokens.

use super::number::split_before;
use crate::util::{
    error::{error, DetailedError},
    name::DeviceName,
    text::display,
};
use core::fmt::Display;
use kernel::prelude::*;

const QUOTES: [char; 2] = ['\'', '"'];

/// A part of a line.
#[derive(Clone, Copy)]
pub(super) enum Token<'a> {
    /// A word with no `=`.
    Word(&'a str),
    /// `key=value`, without any quotes. The value is empty if there is none.
    Setting { key: &'a str, value: &'a str },
    /// The `;` between two commands.
    Semicolon,
}

/// The tokens of a line, up to its comment.
#[derive(Clone)]
pub(super) struct Lexer<'a> {
    rest: &'a str,
}

impl<'a> Lexer<'a> {
    /// Fails if `line` is not text, or has a quote that is not closed.
    pub(super) fn new(line: &'a [u8]) -> Result<Self, DetailedError> {
        // A comment may hold any bytes, since editors save it in whatever encoding they like.
        let utf8 = line.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let (text, _) = split_before(utf8, |c| c == '\0');
        let lexer = Self {
            rest: text.trim_start_matches('\u{feff}'),
        };

        let mut drained = lexer.clone();
        drained.by_ref().for_each(drop);
        if drained.rest.starts_with('#') {
            Ok(lexer)
        } else if text.len() < line.len() {
            Err(error!(
                EINVAL,
                "this is not UTF-8 text; if the file is UTF-16, save it as UTF-8"
            ))
        } else if drained.rest.is_empty() {
            Ok(lexer)
        } else {
            Err(error!(
                EINVAL,
                "the quote in {:.80} is not closed", drained.rest
            ))
        }
    }
}

/// Stops at the end of the line, at a comment, or before a setting whose quote is not closed.
impl<'a> Iterator for Lexer<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        self.rest = self.rest.trim_start();
        if let Some(rest) = self.rest.strip_prefix(';') {
            self.rest = rest;
            return Some(Token::Semicolon);
        }
        let (word, after_word) = split_before(self.rest, |c| c == '=' || is_boundary(c));
        let Some(after_sign) = after_word.trim_start().strip_prefix('=') else {
            let (list, rest) = split_list(self.rest)?;
            self.rest = rest;
            return (!list.is_empty()).then_some(Token::Word(list));
        };
        let (value, rest) = split_value(after_sign)?;
        self.rest = rest;
        Some(Token::Setting { key: word, value })
    }
}

fn is_boundary(c: char) -> bool {
    c.is_whitespace() || c == ';' || c == '#'
}

/// Splits what follows an `=` into the value and the rest of the line.
fn split_value(after_sign: &str) -> Option<(&str, &str)> {
    let text = after_sign.trim_start();
    for quote in QUOTES {
        if let Some(inside) = text.strip_prefix(quote) {
            let (value, rest) = inside.split_at(closing_quote(inside, quote)?);
            return Some((value, rest.strip_prefix(quote)?));
        }
    }
    // In `count= rounds=2`, the word after the space is no value.
    let (word, _) = split_before(text, is_boundary);
    if text.len() < after_sign.len() && word.contains('=') {
        return Some(("", text));
    }
    split_list(text)
}

/// Splits off the first word, and those that continue it as in `cq, qp`.
fn split_list(text: &str) -> Option<(&str, &str)> {
    let (mut word, mut rest) = split_before(text, is_boundary);
    while word.ends_with(',') {
        let (next_word, after_next) = split_before(rest.trim_start(), is_boundary);
        if next_word.is_empty() || next_word.contains('=') {
            break;
        }
        word = next_word;
        rest = after_next;
    }
    Some((text.strip_suffix(rest)?, rest))
}

/// Finds the first `quote` that ends a word. Any other is part of the value.
fn closing_quote(text: &str, quote: char) -> Option<usize> {
    let mut positions = text.match_indices(quote).map(|(position, _)| position);
    positions.find(|position| {
        let after = text.get(position + 1..).unwrap_or_default();
        after.chars().next().is_none_or(is_boundary)
    })
}

/// Displays `name` as the value of a key, in quotes if it would not be read back without them.
pub(crate) fn quoted(name: DeviceName) -> impl Display {
    display(move |f| {
        let text = name.as_str().unwrap_or_default();
        if !text.starts_with(QUOTES) && !text.contains(|c| c == ',' || is_boundary(c)) {
            return name.fmt(f);
        }
        let closes_early = |quote| closing_quote(text, quote).is_some_and(|at| at + 1 < text.len());
        let quote = if closes_early('\'') { '"' } else { '\'' };
        write!(f, "{quote}{text}{quote}")
    })
}
