// SPDX-License-Identifier: GPL-2.0

//! The types of value that a key can take.

use super::{
    number,
    spelling::{is_same_word, Suggestion},
    Members, PrefixList,
};
use crate::util::{
    name::DeviceName,
    text::{display, joined},
};
use core::{fmt, net::IpAddr};

/// The values that a key takes.
#[derive(Clone, Copy)]
pub(crate) enum ValueType {
    /// A number in this inclusive range.
    Number { min: u64, max: u64 },
    /// A number from 1 to `max`, or `all`, which is held as 0.
    NumberOrAll { max: u64 },
    /// A number of 32 bits as a driver logs it, which may be hexadecimal without `0x`.
    LoggedNumber,
    /// A number in this inclusive range, or `max`, which is held as `u64::MAX`. If `is_bare`, that
    /// word needs no key before it.
    NumberOrMax { min: u64, max: u64, is_bare: bool },
    /// A duration from one second to `max` seconds.
    Seconds { max: u64 },
    /// Yes or no, held as 1 or 0.
    Flag,
    /// One of these words, held as its index.
    Choice(&'static [&'static str]),
    /// One or more of these words. The command is run once for each.
    EachOf(&'static [&'static str]),
    /// `all`, `none` or some of `names`, held as a bit each. `a` stands for every `a-*`.
    Set {
        names: &'static [&'static str],
        /// Words that stand for several names, with the bits of those.
        groups: &'static [(&'static str, Members)],
    },
    /// The name of a device.
    Device,
    /// Names of modules, held as one name with commas between them.
    Modules,
    /// The name of a command, which needs no key before it.
    Command,
    /// An IPv4 or IPv6 address.
    Address,
    /// An address, or else the name of a device.
    AddressOrDevice,
    /// Addresses or prefixes.
    Prefixes,
}

/// A value that has been checked against its type.
#[derive(Clone, Copy)]
pub(super) enum Value {
    Number(u64),
    /// The words of a [`ValueType::EachOf`], a bit each.
    EachOf(u64),
    Set(Members),
    Name(DeviceName),
    Address(IpAddr),
    Prefixes(PrefixList),
}

/// Returns the items of a list.
fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim)
}

/// Returns `list` with each name as the kernel has it: with underscores, and without `.ko`.
fn module_list(list: &str) -> Option<DeviceName> {
    let mut bytes = [0; DeviceName::MAX];
    let mut free = bytes.iter_mut();
    for (index, name) in items(list).enumerate() {
        let name = name.strip_suffix(".ko").unwrap_or(name);
        let is_valid = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
        if name.is_empty() || !name.bytes().all(is_valid) {
            return None;
        }
        for byte in Iterator::chain((index > 0).then_some(b',').into_iter(), name.bytes()) {
            *free.next()? = if byte == b'-' { b'_' } else { byte };
        }
    }
    Some(DeviceName::truncated(&bytes))
}

/// Returns those of `names` that `selects` accepts, unless it accepts none.
fn members_of(names: &[&str], selects: impl Fn(&str) -> bool) -> Option<Members> {
    let selected = names.iter().zip(0..).filter(|(name, _)| selects(name));
    selected
        .map(|(_, index)| Members::only(index))
        .reduce(Members::union)
}

impl ValueType {
    /// Returns the value that `text` stands for, if it is of this type.
    pub(super) fn parse(self, text: &str) -> Option<Value> {
        let number_in = |min, max| {
            let value = number::number(text).filter(|_| !number::could_be_list(text));
            value.filter(|value| (min..=max).contains(value))
        };
        let number = match self {
            Self::Number { min, max } => number_in(min, max),
            Self::NumberOrAll { .. } if is_same_word(text, "all") => Some(0),
            Self::NumberOrAll { max } => number_in(1, max),
            Self::LoggedNumber => number::logged(text).map(u64::from),
            Self::NumberOrMax { .. } if is_same_word(text, "max") => Some(u64::MAX),
            Self::NumberOrMax { min, max, .. } => number_in(min, max),
            Self::Seconds { max } => number::seconds(text).filter(|time| (1..=max).contains(time)),
            Self::Flag => number::flag(text),
            Self::Choice(_) => self
                .parse_item(text)
                .map(|one| one.bits().trailing_zeros().into()),
            Self::Set { .. } if is_same_word(text, "all") => return Some(Value::Set(Members::ALL)),
            Self::Set { .. } if is_same_word(text, "none") => {
                return Some(Value::Set(Members::NONE))
            }
            Self::Set { .. } => return self.parse_list(text).map(Value::Set),
            Self::EachOf(_) => {
                return self
                    .parse_list(text)
                    .map(|words| Value::EachOf(words.bits()))
            }
            Self::Device | Self::Command => {
                return DeviceName::new(text.as_bytes()).map(Value::Name)
            }
            Self::Modules => return module_list(text).map(Value::Name),
            Self::Address => return text.parse().ok().map(Value::Address),
            Self::AddressOrDevice => return Self::Address.parse(text).or(Self::Device.parse(text)),
            Self::Prefixes => return PrefixList::parse(items(text)).map(Value::Prefixes),
        };
        number.map(Value::Number)
    }

    fn parse_list(self, list: &str) -> Option<Members> {
        items(list).try_fold(Members::NONE, |all, item| {
            Some(all.union(self.parse_item(item)?))
        })
    }

    /// Returns the names that one word stands for.
    fn parse_item(self, word: &str) -> Option<Members> {
        match self {
            Self::Choice(names) | Self::EachOf(names) => {
                members_of(names, |name| is_same_word(name, word))
            }
            Self::Set { names, groups } => {
                let group = groups.iter().find(|(name, _)| is_same_word(name, word));
                group.map(|(_, members)| *members).or_else(|| {
                    members_of(names, |name| {
                        let family = name.split('-').next().unwrap_or(name);
                        is_same_word(name, word) || is_same_word(family, word)
                    })
                })
            }
            _ => None,
        }
    }

    /// Tells whether `word`, with no key before it, could be meant as a value of this type.
    ///
    /// Numbers, addresses and devices always need their key, since most commands have several.
    pub(super) fn takes_bare(self, word: &str) -> bool {
        match self {
            Self::Choice(_) | Self::EachOf(_) | Self::Set { .. } => self.parse(word).is_some(),
            Self::NumberOrMax { is_bare, .. } => is_bare && is_same_word(word, "max"),
            _ => false,
        }
    }

    /// Returns the words that it takes.
    pub(super) fn words(self) -> impl Iterator<Item = &'static str> + Clone {
        let (names, groups): (&[_], &[_]) = match self {
            Self::Choice(names) | Self::EachOf(names) => (names, &[]),
            Self::Set { names, groups } => (names, groups),
            _ => (&[], &[]),
        };
        Iterator::chain(names.iter().copied(), groups.iter().map(|(name, _)| *name))
    }

    /// Displays, in parentheses, what was probably meant by `text`, which is not of this type.
    pub(super) fn hint(self, text: &str) -> impl fmt::Display + '_ {
        display(move |f| {
            let is_number = matches!(
                self,
                Self::Number { .. } | Self::NumberOrAll { .. } | Self::NumberOrMax { .. }
            );
            if is_number && number::could_be_list(text) {
                return f.write_str(" (a list is not taken; for one number, drop the commas)");
            }
            match items(text).find(|item| self.parse_item(item).is_none()) {
                Some(item) => write!(f, "{}", Suggestion::new(item, self.words())),
                None => Ok(()),
            }
        })
    }

    /// Displays a value that is held as a number, as a user would write it.
    pub(crate) fn show(self, value: u64) -> impl fmt::Display {
        display(move |f| match self {
            Self::Choice(names) | Self::EachOf(names) => {
                f.write_str(names.get(value as usize).unwrap_or(&""))
            }
            Self::Set { .. } => write!(f, "{}", self.show_set(Members::from_bits(value))),
            _ => write!(f, "{value}"),
        })
    }

    /// The same for the value of a [`Self::Set`].
    pub(crate) fn show_set(self, members: Members) -> impl fmt::Display {
        display(move |f| match self {
            Self::Set { names, .. } if members != Members::ALL && members != Members::NONE => {
                let chosen = names
                    .iter()
                    .zip(0..)
                    .filter(|(_, index)| members.has(*index));
                write!(f, "{}", joined(chosen.map(|(name, _)| name), ","))
            }
            _ if members == Members::ALL => f.write_str("all"),
            _ => f.write_str("none"),
        })
    }
}

impl fmt::Display for ValueType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = joined(self.words(), ", ");
        match *self {
            Self::Number { min, max } => write!(f, "a whole number from {min} to {max}"),
            Self::NumberOrAll { max } => write!(f, "all, or a whole number from 1 to {max}"),
            Self::LoggedNumber => f.write_str("a number as logged, such as 2, 0x80 or 00008a"),
            Self::NumberOrMax { min, max, .. } => {
                write!(f, "max, or a whole number from {min} to {max}")
            }
            Self::Seconds { max } => {
                write!(f, "a time such as 90, 5m or 2h, of 1 to {max} seconds")
            }
            Self::Flag => f.write_str("yes or no (1 or 0)"),
            Self::Choice(_) => write!(f, "one of {words}"),
            Self::EachOf(_) => write!(f, "one or more of {words}"),
            Self::Set { .. } => write!(f, "all, none or a list of {words}"),
            Self::Device => write!(f, "a device name of up to {} bytes", DeviceName::MAX),
            Self::Modules => write!(
                f,
                "a list of module names, of up to {} bytes in all",
                DeviceName::MAX
            ),
            Self::Command => f.write_str("the name of a command, or all"),
            Self::Address => f.write_str("an IPv4 or IPv6 address"),
            Self::AddressOrDevice => f.write_str("an IPv4 or IPv6 address, or a device name"),
            Self::Prefixes => write!(
                f,
                "a list of up to {} addresses or prefixes, such as 192.0.2.0/24",
                PrefixList::MAX
            ),
        }
    }
}
