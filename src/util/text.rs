// SPDX-License-Identifier: GPL-2.0

//! Owned text whose allocations can fail.

mod demangle;

pub(crate) use demangle::demangle;

use core::{fmt, ops::Deref};
use kernel::prelude::*;

/// A growable UTF-8 string.
#[derive(Default, PartialEq, Eq)]
pub(crate) struct Text(KVVec<u8>);

impl Text {
    /// Creates an empty string.
    pub(crate) const fn new() -> Self {
        Self(KVVec::new())
    }

    /// Creates a string from anything that can be displayed.
    pub(crate) fn of(value: impl fmt::Display) -> Result<Self> {
        let mut text = Self::new();
        text.push(value)?;
        Ok(text)
    }

    /// Appends anything that can be displayed.
    pub(crate) fn push(&mut self, value: impl fmt::Display) -> Result {
        fmt::write(self, format_args!("{value}")).map_err(|_| ENOMEM)
    }
}

impl Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        core::str::from_utf8(&self.0).unwrap_or_default()
    }
}

impl AsRef<str> for Text {
    fn as_ref(&self) -> &str {
        self
    }
}

impl fmt::Write for Text {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0
            .extend_from_slice(text.as_bytes(), GFP_KERNEL)
            .map_err(|_| fmt::Error)
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self)
    }
}

/// Formats its arguments into a `Result<Text>`.
macro_rules! text {
    ($($arg:tt)*) => { $crate::util::text::Text::of(format_args!($($arg)*)) };
}
pub(crate) use text;

/// Displays whatever a closure writes.
pub(crate) fn display(write: impl Fn(&mut fmt::Formatter<'_>) -> fmt::Result) -> impl fmt::Display {
    struct Closure<F>(F);

    impl<F: Fn(&mut fmt::Formatter<'_>) -> fmt::Result> fmt::Display for Closure<F> {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            self.0(f)
        }
    }

    Closure(write)
}

/// Displays `items` with `separator` between them.
pub(crate) fn joined<I>(items: I, separator: &'static str) -> impl fmt::Display
where
    I: IntoIterator<Item: fmt::Display> + Clone,
{
    display(move |f| {
        for (index, item) in items.clone().into_iter().enumerate() {
            write!(f, "{}{item}", if index == 0 { "" } else { separator })?;
        }
        Ok(())
    })
}

/// Displays a C string from outside the module, which need not be UTF-8 or terminated.
pub(crate) fn lossy(bytes: &[u8]) -> impl fmt::Display + '_ {
    display(move |f| {
        let name = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
        for chunk in name.utf8_chunks() {
            write!(f, "{}{}", chunk.valid(), chunk.invalid().escape_ascii())?;
        }
        Ok(())
    })
}

/// Displays `value` with each character for which `special` holds written by `escape`.
pub(crate) fn escaped(
    value: impl fmt::Display,
    special: fn(char) -> bool,
    escape: fn(char, &mut fmt::Formatter<'_>) -> fmt::Result,
) -> impl fmt::Display {
    struct Filter<'a, 'b> {
        out: &'a mut fmt::Formatter<'b>,
        special: fn(char) -> bool,
        escape: fn(char, &mut fmt::Formatter<'_>) -> fmt::Result,
    }

    impl fmt::Write for Filter<'_, '_> {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            text.chars().try_for_each(|c| {
                if (self.special)(c) {
                    (self.escape)(c, self.out)
                } else {
                    self.out.write_char(c)
                }
            })
        }
    }

    display(move |out| {
        let mut filter = Filter {
            out,
            special,
            escape,
        };
        fmt::write(&mut filter, format_args!("{value}"))
    })
}

/// Tells whether `c` could end a line, control a terminal or reorder the text around it.
pub(crate) fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Displays `value` on one line that is safe for a terminal or a log.
pub(crate) fn one_line(value: impl fmt::Display) -> impl fmt::Display {
    escaped(value, is_unprintable, |c, f| {
        write!(f, "{}", c.escape_default())
    })
}

/// Displays a number of bytes for a person: `72 bytes`, `4.5 KiB`.
pub(crate) fn size(bytes: u64) -> impl fmt::Display {
    display(move |f| {
        let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
        match units.into_iter().find(|(shift, _)| bytes >> shift >= 4) {
            Some((shift, unit)) => {
                let tenths = ((bytes >> (shift - 10)) * 10 + 512) >> 10;
                write!(f, "{}.{} {unit}", tenths / 10, tenths % 10)
            }
            None => write!(f, "{bytes} bytes"),
        }
    })
}

/// Displays an errno by its name.
pub(crate) fn errno(error: Error) -> impl fmt::Display {
    display(move |f| write!(f, "{error:?}"))
}

/// Declares an enum whose variants have fixed names in commands or reports.
macro_rules! named {
    ($(#[$meta:meta])* $type:ident { $($(#[$doc:meta])* $variant:ident = $name:literal,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
        pub(crate) enum $type {
            #[default]
            $($(#[$doc])* $variant,)+
        }

        impl $crate::util::text::Named for $type {
            const ALL: &'static [Self] = &[$(Self::$variant),+];
            const NAMES: &'static [&'static str] = &[$($name),+];
        }

        impl core::fmt::Display for $type {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.pad($crate::util::text::Named::name(*self))
            }
        }
    };
}
pub(crate) use named;

/// An enum declared with [`named!`].
pub(crate) trait Named: Copy + Default + PartialEq + 'static {
    /// Every variant, in order.
    const ALL: &'static [Self];
    /// The names of [`Self::ALL`].
    const NAMES: &'static [&'static str];

    /// Returns the name of this variant.
    fn name(self) -> &'static str {
        let mut pairs = Self::ALL.iter().zip(Self::NAMES);
        pairs
            .find(|(variant, _)| **variant == self)
            .map_or("", |(_, name)| name)
    }
}
