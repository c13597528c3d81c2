// SPDX-License-Identifier: GPL-2.0

//! Compares typed words with known ones.

use core::fmt;

/// No word that is longer than this is suggested or corrected.
const MAX_LENGTH: usize = 32;

/// Makes case irrelevant, and `-` the same as `_`.
fn normalize(byte: u8) -> u8 {
    match byte {
        b'-' => b'_',
        _ => byte.to_ascii_lowercase(),
    }
}

/// Tells whether two words differ only in case, or in `-` against `_`.
pub(super) fn is_same_word(a: &str, b: &str) -> bool {
    a.bytes().map(normalize).eq(b.bytes().map(normalize))
}

/// Returns how many characters must be added, dropped, replaced or swapped with their neighbor to
/// turn `a` into `b`: the optimal string alignment distance.
fn edit_distance(a: &[u8], b: &[u8]) -> Option<usize> {
    if a.len().max(b.len()) > MAX_LENGTH {
        return None;
    }
    // Only the last three rows of the table are needed. The lengths bound every index and entry.
    let mut before_last = [0u8; MAX_LENGTH + 1];
    let mut last: [u8; MAX_LENGTH + 1] = core::array::from_fn(|column| column as u8);
    let matches = |i: usize, j: usize| normalize(a[i]) == normalize(b[j]);
    for i in 0..a.len() {
        let mut row = [i as u8 + 1; MAX_LENGTH + 1];
        for j in 0..b.len() {
            let replaced = last[j] + u8::from(!matches(i, j));
            row[j + 1] = replaced.min(last[j + 1] + 1).min(row[j] + 1);
            if i > 0 && j > 0 && matches(i, j - 1) && matches(i - 1, j) {
                row[j + 1] = row[j + 1].min(before_last[j - 1] + 1);
            }
        }
        before_last = core::mem::replace(&mut last, row);
    }
    Some(last[b.len()].into())
}

/// Returns how far `typed` is from `known`, if it is near enough to be a mistake for it.
fn near_miss(typed: &str, known: &str) -> Option<usize> {
    let distance = edit_distance(typed.as_bytes(), known.as_bytes())?;
    let tolerance = if typed.len() > 4 { 2 } else { 1 };
    let start = known.get(..typed.len());
    let is_abbreviation = typed.len() > 2 && start.is_some_and(|start| is_same_word(start, typed));
    // One character is within one edit of every other, which says nothing.
    (distance <= tolerance && distance < typed.len() || is_abbreviation).then_some(distance)
}

/// The known word that is nearest to a typed one.
///
/// It displays as ` (did you mean WORD?)`, or as nothing if no word is near or two are as near.
pub(crate) struct Suggestion<'a, S> {
    typed: &'a str,
    min_distance: usize,
    nearest: Option<S>,
}

impl<'a, S: AsRef<str>> Suggestion<'a, S> {
    /// Finds the nearest of `known` to `typed`.
    pub(crate) fn new(typed: &'a str, known: impl Iterator<Item = S>) -> Self {
        let mut suggestion = Self {
            typed,
            min_distance: usize::MAX,
            nearest: None,
        };
        suggestion.consider(known);
        suggestion
    }

    /// Adds further known words.
    pub(super) fn consider(&mut self, known: impl Iterator<Item = S>) {
        for word in known {
            match near_miss(self.typed, word.as_ref()) {
                Some(distance) if distance < self.min_distance => {
                    self.min_distance = distance;
                    self.nearest = Some(word);
                }
                Some(distance) if distance == self.min_distance => self.nearest = None,
                _ => (),
            }
        }
    }
}

impl<S: AsRef<str>> fmt::Display for Suggestion<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.nearest {
            Some(word) => write!(f, " (did you mean {}?)", word.as_ref()),
            None => Ok(()),
        }
    }
}
