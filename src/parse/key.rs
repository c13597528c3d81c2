// SPDX-License-Identifier: GPL-2.0

//! Keys, the values that they take, and the keys given on one line.

use super::prefixes::Networks;
use crate::util::name::DeviceName;
use crate::util::{
    error::{error, DetailedError},
    text::{display, joined, Named},
};
use core::{fmt, net::IpAddr};
use kernel::prelude::*;

/// One `key=value` that a command accepts.
pub(crate) struct Key {
    pub(crate) name: &'static str,
    pub(crate) takes: Takes,
    /// Absent where the default depends on the device or other keys; `help` then explains it.
    pub(crate) default: Option<u64>,
    pub(crate) help: &'static str,
}

/// Declares a key that takes a number.
pub(crate) const fn number(
    name: &'static str,
    min: u64,
    max: u64,
    default: u64,
    help: &'static str,
) -> Key {
    Key {
        name,
        takes: Takes::Number(min, max),
        default: Some(default),
        help,
    }
}

/// Declares a key that takes a `T`, by default the first.
pub(crate) const fn choice<T: Named>(name: &'static str, help: &'static str) -> Key {
    Key {
        name,
        takes: Takes::Choice(T::NAMES),
        default: Some(0),
        help,
    }
}

/// The values that a key takes.
pub(crate) enum Takes {
    /// A number in this inclusive range.
    Number(u64, u64),
    /// A number from 1 to this, or `all`, which is held as 0.
    NumberOrAll(u64),
    /// One of these words, held as its index.
    Choice(&'static [&'static str]),
    /// `all`, `none` or some of these words, held as a bit each. `a` stands for every `a-*`, and
    /// each word of the second list for its bits.
    Set(&'static [&'static str], &'static [(&'static str, u64)]),
    /// The name of a device.
    Name,
    /// An IPv4 or IPv6 address.
    Address,
    /// An address, or else the name of a device.
    Peer,
    /// Addresses or prefixes.
    Networks,
}

impl Takes {
    /// Displays a value as a user would write it.
    pub(crate) fn show(&self, value: u64) -> impl fmt::Display + '_ {
        display(move |f| match *self {
            Self::Choice(names) => f.write_str(names.get(value as usize).unwrap_or(&"")),
            Self::Set(..) if value == u64::MAX => f.write_str("all"),
            Self::Set(..) if value == 0 => f.write_str("none"),
            Self::Set(names, _) => {
                let names = names.iter().zip(0..);
                let chosen = names.filter(|(_, bit)| value >> bit & 1 == 1);
                write!(f, "{}", joined(chosen.map(|(name, _)| name), ","))
            }
            _ => write!(f, "{value}"),
        })
    }

    fn parse(&self, word: &str) -> Option<Given> {
        let index = |names: &[&str], word: &str| {
            let found = names.iter().position(|it| it.eq_ignore_ascii_case(word));
            found.map(|index| index as u64)
        };
        let number = match *self {
            Self::Number(min, max) => parse_number(word).filter(|n| (min..=max).contains(n)),
            Self::NumberOrAll(_) if word.eq_ignore_ascii_case("all") => Some(0),
            Self::NumberOrAll(max) => parse_number(word).filter(|n| (1..=max).contains(n)),
            Self::Choice(names) => index(names, word),
            Self::Set(..) if word.eq_ignore_ascii_case("all") => Some(u64::MAX),
            Self::Set(..) if word.eq_ignore_ascii_case("none") => Some(0),
            Self::Set(names, groups) => word.split(',').try_fold(0, |set, word| {
                let group = groups
                    .iter()
                    .find(|(name, _)| name.eq_ignore_ascii_case(word));
                if let Some((_, members)) = group {
                    return Some(set | members);
                }
                let is_named = |name: &str| {
                    [Some(name), name.split('-').next()]
                        .into_iter()
                        .flatten()
                        .any(|it| it.eq_ignore_ascii_case(word))
                };
                let named = names.iter().zip(0..).filter(|(name, _)| is_named(name));
                Some(
                    set | named
                        .map(|(_, bit)| 1 << bit)
                        .reduce(|all: u64, it| all | it)?,
                )
            }),
            Self::Name => return DeviceName::new(word.as_bytes()).map(Given::Name),
            Self::Address => return word.parse().ok().map(Given::Address),
            Self::Peer => return Self::Address.parse(word).or(Self::Name.parse(word)),
            Self::Networks => return Networks::parse(word).map(Given::Networks),
        };
        number.map(Given::Number)
    }
}

impl fmt::Display for Takes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Number(min, max) => write!(f, "a whole number from {min} to {max}"),
            Self::Choice(names) => write!(f, "one of {}", joined(names, ", ")),
            Self::Set(names, groups) => {
                let words = Iterator::chain(names.iter(), groups.iter().map(|(name, _)| name));
                write!(f, "all, none or a list of {}", joined(words, ","))
            }
            Self::Name => write!(f, "a device name of up to {} bytes", DeviceName::MAX),
            Self::Address => f.write_str("an IPv4 or IPv6 address"),
            Self::NumberOrAll(max) => write!(f, "all, or a whole number from 1 to {max}"),
            Self::Peer => f.write_str("an IPv4 or IPv6 address, or a device name"),
            Self::Networks => write!(
                f,
                "a list of up to {} addresses or prefixes, such as 192.0.2.0/24",
                Networks::MAX
            ),
        }
    }
}

/// Reads `4096`, `0x1000`, or a decimal number with a binary unit: `4k`, `4K`, `4KB`, `4KiB`.
fn parse_number(word: &str) -> Option<u64> {
    if word.contains('+') {
        return None;
    }
    if let Some(digits) = word.strip_prefix("0x").or(word.strip_prefix("0X")) {
        return u64::from_str_radix(digits, 16).ok();
    }
    let digits = word.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let mut unit = word.strip_prefix(digits)?.chars();
    let shift = match unit.next().map(|c| c.to_ascii_lowercase()) {
        None => 0,
        Some('k') => 10,
        Some('m') => 20,
        Some('g') => 30,
        Some('t') => 40,
        Some(_) => return None,
    };
    let mut endings = ["", "b", "ib"].into_iter();
    endings.find(|it| it.eq_ignore_ascii_case(unit.as_str()))?;
    digits.parse::<u64>().ok()?.checked_mul(1 << shift)
}

#[derive(Clone, Copy)]
enum Given {
    Number(u64),
    Name(DeviceName),
    Address(IpAddr),
    Networks(Networks),
}

/// The checked keys of one line.
#[derive(Default)]
pub(crate) struct Args<'a>(KVVec<(&'a Key, Given)>);

impl<'a> Args<'a> {
    /// Checks `value` and adds it.
    pub(crate) fn add(&mut self, key: &'a Key, value: &str) -> Result<(), DetailedError> {
        let (name, takes) = (key.name, &key.takes);
        if self.has(key) {
            return Err(error!(EINVAL, "{name} is given twice"));
        }
        let unquoted = ['"', '\''].map(|quote| value.strip_prefix(quote)?.strip_suffix(quote));
        let given = takes.parse(unquoted.into_iter().flatten().next().unwrap_or(value));
        let given =
            given.ok_or_else(|| error!(EINVAL, "{name}={value:.80}: {name} takes {takes}"))?;
        Ok(self.0.push((key, given), GFP_KERNEL)?)
    }

    fn find(&self, key: &Key) -> Option<Given> {
        let found = self.0.iter().find(|(it, _)| it.name == key.name);
        found.map(|(_, given)| *given)
    }

    /// Tells whether the line has `key`.
    pub(crate) fn has(&self, key: &Key) -> bool {
        self.find(key).is_some()
    }

    /// Returns the number on the line, if there is one.
    pub(crate) fn given(&self, key: &Key) -> Option<u64> {
        match self.find(key)? {
            Given::Number(number) => Some(number),
            _ => None,
        }
    }

    /// Returns the number on the line, or the default.
    pub(crate) fn number(&self, key: &Key) -> u64 {
        self.given(key).or(key.default).unwrap_or_default()
    }

    /// Like [`Self::number`], for a key whose range fits in 32 bits.
    pub(crate) fn small(&self, key: &Key) -> u32 {
        self.number(key).try_into().unwrap_or(u32::MAX)
    }

    /// Returns the choice on the line, or the default.
    pub(crate) fn choice<T: Named>(&self, key: &Key) -> T {
        let choice = T::ALL.get(self.number(key) as usize);
        choice.copied().unwrap_or_default()
    }

    /// Returns the name on the line, if there is one.
    pub(crate) fn name(&self, key: &Key) -> Option<DeviceName> {
        match self.find(key)? {
            Given::Name(name) => Some(name),
            _ => None,
        }
    }

    /// Returns the networks on the line, if there are any.
    pub(crate) fn networks(&self, key: &Key) -> Option<Networks> {
        match self.find(key)? {
            Given::Networks(networks) => Some(networks),
            _ => None,
        }
    }

    /// Returns the address on the line, if there is one.
    pub(crate) fn address(&self, key: &Key) -> Option<IpAddr> {
        match self.find(key)? {
            Given::Address(address) => Some(address),
            _ => None,
        }
    }
}
