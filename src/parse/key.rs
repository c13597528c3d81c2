// SPDX-License-Identifier: GPL-2.0

//! The declaration of a key.

use super::{spelling::is_same_word, ValueType};
use crate::util::text::Named;
use core::fmt;

/// One `key=value` that a command accepts.
pub(crate) struct Key {
    /// The name that the help and reports show.
    pub(crate) name: &'static str,
    /// Other names, such as the one that the verbs use.
    pub(crate) aliases: &'static [&'static str],
    /// The values that it takes.
    pub(crate) value_type: ValueType,
    /// Absent where the default depends on the device or on other keys. `help` then explains it.
    pub(crate) default: Option<u64>,
    /// What it means.
    pub(crate) help: &'static str,
}

impl Key {
    /// Declares a key with no default.
    pub(crate) const fn new(name: &'static str, value_type: ValueType, help: &'static str) -> Self {
        Self {
            name,
            aliases: &[],
            value_type,
            default: None,
            help,
        }
    }

    /// Declares a key that takes a number from `min` to `max`.
    pub(crate) const fn number(name: &'static str, min: u64, max: u64, help: &'static str) -> Self {
        Self::new(name, ValueType::Number { min, max }, help)
    }

    /// Declares a key that takes yes or no, by default no.
    pub(crate) const fn flag(name: &'static str, help: &'static str) -> Self {
        Self::new(name, ValueType::Flag, help).default(0)
    }

    /// Declares a key that takes a `T`, by default the first.
    pub(crate) const fn choice<T: Named>(name: &'static str, help: &'static str) -> Self {
        Self::new(name, ValueType::Choice(T::NAMES), help).default(0)
    }

    /// Sets the default.
    pub(crate) const fn default(mut self, value: u64) -> Self {
        self.default = Some(value);
        self
    }

    /// Sets the other names.
    pub(crate) const fn aliases(mut self, aliases: &'static [&'static str]) -> Self {
        self.aliases = aliases;
        self
    }

    /// Tells whether `word` is its name or one of its aliases.
    pub(super) fn is_named(&self, word: &str) -> bool {
        is_same_word(self.name, word) || self.aliases.iter().any(|alias| is_same_word(alias, word))
    }
}

/// Writes ` key=value` if there is a value.
pub(crate) fn optional(
    f: &mut fmt::Formatter<'_>,
    key: &Key,
    value: Option<impl fmt::Display>,
) -> fmt::Result {
    value.map_or(Ok(()), |value| write!(f, " {}={value}", key.name))
}
