// SPDX-License-Identifier: GPL-2.0

//! Makes the symbols of Rust functions readable. The kernel prints them mangled.
//!
//! A report needs only the names in a symbol, so this lists them in order and does not rebuild
//! the types around them.

use super::display;
use core::fmt;

/// Displays a symbol such as `_RNvCs1_6kernel4init+0x1c/0x80` as `kernel::init+0x1c/0x80`, and any
/// that is not Rust's as it is.
pub(crate) fn demangle(symbol: &str) -> impl fmt::Display + '_ {
    display(move |f| {
        let end = symbol.find(['+', '.', ' ']).unwrap_or(symbol.len());
        let (mangled, suffix) = symbol.split_at(end);
        let mut names = Names(mangled.strip_prefix("_R").unwrap_or_default()).peekable();
        let Some(first) = names.next() else {
            return f.write_str(symbol);
        };
        f.write_str(first.text)?;
        while let Some(name) = names.next() {
            // A generic function ends with the crate that it was compiled in.
            if !name.is_crate || names.peek().is_some() {
                write!(f, "::{}", name.text)?;
            }
        }
        f.write_str(suffix)
    })
}

struct Name<'a> {
    text: &'a str,
    is_crate: bool,
}

/// The names in what is left of a symbol in the "v0" scheme.
struct Names<'a>(&'a str);

impl<'a> Iterator for Names<'a> {
    type Item = Name<'a>;

    fn next(&mut self) -> Option<Name<'a>> {
        let mut is_crate = false;
        loop {
            let (tag, rest) = self.0.split_at_checked(1)?;
            self.0 = match tag {
                // The length of a closure's name.
                "0" => rest,
                _ if tag.starts_with(|c: char| c.is_ascii_digit()) => break,
                // The letter after this is a namespace, and not a tag.
                "N" => rest.get(1..)?,
                // These are followed by a number, which ends with an underscore.
                "B" | "G" | "K" | "L" | "s" => rest.split_once('_')?.1,
                _ => rest,
            };
            is_crate = tag == "C" || is_crate && tag == "s";
        }
        let digits = self.0.find(|c: char| !c.is_ascii_digit())?;
        let (length, rest) = self.0.split_at(digits);
        // An underscore separates the length from a name that begins with a digit or an underscore.
        let rest = rest.strip_prefix('_').unwrap_or(rest);
        let (text, rest) = rest.split_at_checked(length.parse().ok()?)?;
        self.0 = rest;
        Some(Name { text, is_crate })
    }
}
