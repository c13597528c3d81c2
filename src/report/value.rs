// SPDX-License-Identifier: GPL-2.0

//! Named facts, which the writers print without knowing what they mean.

use crate::util::text::Text;
use core::fmt;
use kernel::prelude::*;

/// A quotient, shown with as many decimals as it needs for three significant digits.
#[derive(Clone, Copy)]
pub(crate) struct Fraction(pub(crate) u64, pub(crate) u64);

impl fmt::Display for Fraction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The kernel has no floating point, so this is long division.
        let Self(dividend, divisor) = *self;
        let divisor = divisor.max(1);
        let mut scaled = dividend / divisor;
        let mut rest = dividend % divisor;
        let mut decimals = 0;
        while rest != 0 && scaled < 100 && decimals < 9 {
            rest = rest.saturating_mul(10);
            scaled = scaled * 10 + rest / divisor;
            rest %= divisor;
            decimals += 1;
        }
        // Round to the nearest, and then drop trailing zeros.
        scaled += u64::from(rest >= divisor - rest);
        while decimals > 0 && scaled % 10 == 0 {
            scaled /= 10;
            decimals -= 1;
        }
        let unit = 10u64.pow(decimals as u32);
        match decimals {
            0 => write!(f, "{scaled}"),
            _ => write!(f, "{}.{:0decimals$}", scaled / unit, scaled % unit),
        }
    }
}

/// One fact.
pub(crate) enum Value {
    /// Not measured. Never shown as zero.
    Unknown,
    /// Yes or no.
    Bool(bool),
    /// A count.
    Unsigned(u64),
    /// A difference.
    Signed(i64),
    /// A rate.
    Fraction(Fraction),
    /// Words, possibly from outside the module.
    Text(Text),
    /// A sequence. Flat records with the same keys are shown as a table.
    List(KVVec<Value>),
    /// A group of facts.
    Record(Record),
}

/// Converts to a [`Value`], which may need memory.
pub(crate) trait IntoValue {
    /// Does the conversion.
    fn into_value(self) -> Result<Value>;
}

macro_rules! into_value {
    ($($type:ty => |$name:ident| $value:expr,)+) => {$(
        impl IntoValue for $type {
            fn into_value(self) -> Result<Value> {
                let $name = self;
                Ok($value)
            }
        }
    )+};
}

into_value! {
    Value => |value| value,
    bool => |value| Value::Bool(value),
    u32 => |value| Value::Unsigned(value.into()),
    u64 => |value| Value::Unsigned(value),
    usize => |value| Value::Unsigned(value as u64),
    i64 => |value| Value::Signed(value),
    Fraction => |value| Value::Fraction(value),
    Text => |value| Value::Text(value),
    &str => |value| Value::Text(Text::of(value)?),
    Record => |value| Value::Record(value),
}

impl<T: IntoValue> IntoValue for Option<T> {
    fn into_value(self) -> Result<Value> {
        self.map_or(Ok(Value::Unknown), T::into_value)
    }
}

impl<T: IntoValue> IntoValue for Result<T> {
    fn into_value(self) -> Result<Value> {
        self?.into_value()
    }
}

impl Value {
    /// Collects `items` into a list.
    pub(crate) fn list(items: impl IntoIterator<Item: IntoValue>) -> Result<Self> {
        let mut list = KVVec::new();
        for item in items {
            list.push(item.into_value()?, GFP_KERNEL)?;
        }
        Ok(Self::List(list))
    }

    /// Returns a copy.
    pub(crate) fn try_clone(&self) -> Result<Self> {
        Ok(match self {
            Self::Unknown => Self::Unknown,
            Self::Bool(value) => Self::Bool(*value),
            Self::Unsigned(value) => Self::Unsigned(*value),
            Self::Signed(value) => Self::Signed(*value),
            Self::Fraction(value) => Self::Fraction(*value),
            Self::Text(text) => Self::Text(Text::of(text)?),
            Self::List(items) => Self::list(items.iter().map(Self::try_clone))?,
            Self::Record(record) => Self::Record(record.try_clone()?),
        })
    }
}

/// Facts by name, in the order in which they were first set.
#[derive(Default)]
pub(crate) struct Record(KVVec<(&'static str, Value)>);

impl Record {
    /// Sets the fact called `key`.
    pub(crate) fn set(&mut self, key: &'static str, value: impl IntoValue) -> Result {
        let value = value.into_value()?;
        match self.0.iter_mut().find(|(name, _)| *name == key) {
            Some((_, old)) => *old = value,
            None => self.0.push((key, value), GFP_KERNEL)?,
        }
        Ok(())
    }

    /// Returns a copy.
    pub(crate) fn try_clone(&self) -> Result<Self> {
        let mut copy = Self::default();
        for (key, value) in &self.0 {
            copy.set(key, value.try_clone())?;
        }
        Ok(copy)
    }

    /// Tells whether there is a fact called `key`.
    pub(crate) fn has(&self, key: &str) -> bool {
        self.0.iter().any(|(name, _)| *name == key)
    }

    /// Drops the fact called `key`.
    pub(crate) fn remove(&mut self, key: &str) {
        self.0.retain(|(name, _)| *name != key);
    }

    /// Drops the other facts if there is one called `key`, and there is memory to move that.
    pub(super) fn keep_only(&mut self, key: &str) {
        if !self.has(key) {
            return;
        }
        // A list that was only truncated would keep its memory.
        let Ok(kept) = KVVec::with_capacity(1, GFP_KERNEL) else {
            return;
        };
        let mut fields = core::mem::replace(&mut self.0, kept).into_iter();
        if let Some(field) = fields.find(|(name, _)| *name == key) {
            let _ = self.0.push_within_capacity(field);
        }
    }

    /// Cuts its lists, and those of its records, to `quota` rows in all, and lowers that by the
    /// rows that are kept. Tells whether any were cut.
    pub(crate) fn truncate_rows(&mut self, quota: &mut usize) -> Result<bool> {
        let mut is_cut = false;
        for (_, value) in self.0.iter_mut() {
            match value {
                Value::List(rows) if rows.len() > *quota => {
                    // A list that was only truncated would keep its memory.
                    let kept = core::mem::take(rows).into_iter();
                    *value = Value::list(kept.take(core::mem::take(quota)))?;
                    is_cut = true;
                }
                Value::List(rows) => *quota -= rows.len(),
                Value::Record(record) => is_cut |= record.truncate_rows(quota)?,
                _ => (),
            }
        }
        Ok(is_cut)
    }

    /// Returns the names and facts.
    pub(crate) fn fields(&self) -> &[(&'static str, Value)] {
        &self.0
    }
}

/// Builds a `Result<Record>` from `"key": value` pairs.
macro_rules! record {
    ($($key:literal: $value:expr),+ $(,)?) => {{
        let mut record = $crate::report::Record::default();
        Ok(())$(.and(record.set($key, $value)))+.map(|()| record)
    }};
}
pub(crate) use record;
