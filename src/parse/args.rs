// SPDX-License-Identifier: GPL-2.0

//! The keys and values that one command was given.

use super::{value::Value, Key, Members, PrefixList};
use crate::util::{
    error::{error, DetailedError},
    name::DeviceName,
    text::Named,
};
use core::net::IpAddr;
use kernel::prelude::*;

/// The checked settings of one command.
#[derive(Default)]
pub(crate) struct Args {
    settings: KVVec<(&'static str, Value)>,
    /// The word of a [`Value::EachOf`] for which the command is being built, as its index.
    current: u64,
}

impl Args {
    /// Checks `text` against the type of `key`, and adds it.
    pub(super) fn add(&mut self, key: &Key, text: &str) -> Result<(), DetailedError> {
        let Key {
            name, value_type, ..
        } = *key;
        if text.is_empty() {
            return Err(error!(
                EINVAL,
                "'{name}' has no value; write {name}=VALUE, where VALUE is {value_type}"
            ));
        }
        if self.has(key) {
            return Err(error!(EINVAL, "{name} is given twice"));
        }
        let Some(value) = value_type.parse(text) else {
            let hint = value_type.hint(text);
            return Err(error!(
                EINVAL,
                "{name}={text:.80}{hint}: {name} takes {value_type}"
            ));
        };
        Ok(self.settings.push((name, value), GFP_KERNEL)?)
    }

    /// Gives `key` a value, unless it has one.
    pub(super) fn add_default(&mut self, key: &Key, value: u64) -> Result {
        if !self.has(key) {
            self.settings
                .push((key.name, Value::Number(value)), GFP_KERNEL)?;
        }
        Ok(())
    }

    /// Calls `build` once, or once for each word if a key has a list of them to run.
    pub(super) fn for_each_run(
        mut self,
        mut build: impl FnMut(&Self) -> Result<(), DetailedError>,
    ) -> Result<(), DetailedError> {
        let list = self.settings.iter().find_map(|(_, value)| match value {
            Value::EachOf(words) => Some(*words),
            _ => None,
        });
        for index in (0..u64::BITS.into()).filter(|index| list.unwrap_or(1) >> index & 1 == 1) {
            self.current = index;
            build(&self)?;
        }
        Ok(())
    }

    /// Returns a copy with only the keys whose names `keeps` accepts.
    pub(crate) fn filtered(&self, keeps: impl Fn(&str) -> bool) -> Result<Self> {
        let mut settings = KVVec::new();
        for setting in self.settings.iter().filter(|(name, _)| keeps(name)) {
            settings.push(*setting, GFP_KERNEL)?;
        }
        Ok(Self { settings, ..*self })
    }

    fn find(&self, key: &Key) -> Option<Value> {
        let found = self.settings.iter().find(|(name, _)| *name == key.name);
        found.map(|(_, value)| *value)
    }

    /// Tells whether `key` was given.
    pub(crate) fn has(&self, key: &Key) -> bool {
        self.find(key).is_some()
    }

    /// Returns the number that was given, if any.
    ///
    /// `T` must hold the whole range of `key`.
    pub(crate) fn given<T: TryFrom<u64>>(&self, key: &Key) -> Option<T> {
        match self.find(key)? {
            Value::Number(number) => number.try_into().ok(),
            Value::EachOf(_) => self.current.try_into().ok(),
            _ => None,
        }
    }

    /// Like [`Self::given`], or else the default.
    pub(crate) fn number<T: TryFrom<u64> + Default>(&self, key: &Key) -> T {
        let default = || key.default?.try_into().ok();
        self.given(key).or_else(default).unwrap_or_default()
    }

    /// Tells whether `key` was given as yes.
    pub(crate) fn flag(&self, key: &Key) -> bool {
        self.given(key) == Some(1u64)
    }

    /// Returns the choice that was given, or the default. Of a list, that is the current word.
    pub(crate) fn choice<T: Named>(&self, key: &Key) -> T {
        let choice = T::ALL.get(self.number::<usize>(key));
        choice.copied().unwrap_or_default()
    }

    /// Returns every word of the list that `key` was given, or else just `default`.
    pub(crate) fn choices<T: Named>(
        &self,
        key: &Key,
        default: T,
    ) -> impl Iterator<Item = T> + Clone {
        let list = self.find(key);
        let numbered = T::ALL.iter().copied().zip(0..);
        let chosen = numbered.filter(move |&(word, bit)| match list {
            Some(Value::EachOf(words)) => words >> bit & 1 == 1,
            _ => word == default,
        });
        chosen.map(|(word, _)| word)
    }

    /// Returns the names that a set was given, or else its default.
    pub(crate) fn set(&self, key: &Key) -> Members {
        match self.find(key) {
            Some(Value::Set(members)) => members,
            _ => Members::from_bits(self.number(key)),
        }
    }

    /// Returns the name that was given, if any.
    pub(crate) fn name(&self, key: &Key) -> Option<DeviceName> {
        match self.find(key)? {
            Value::Name(name) => Some(name),
            _ => None,
        }
    }

    /// Returns the prefixes that were given, if any.
    pub(crate) fn prefixes(&self, key: &Key) -> Option<PrefixList> {
        match self.find(key)? {
            Value::Prefixes(prefixes) => Some(prefixes),
            _ => None,
        }
    }

    /// Returns the address that was given, if any.
    pub(crate) fn address(&self, key: &Key) -> Option<IpAddr> {
        match self.find(key)? {
            Value::Address(address) => Some(address),
            _ => None,
        }
    }
}
