// SPDX-License-Identifier: GPL-2.0

//! An errno together with its reason.

use super::text::Text;
use core::fmt;
use kernel::{alloc::AllocError, prelude::*};

/// An error with a message for the user.
pub(crate) struct DetailedError {
    /// The errno, which a write to the device returns.
    pub(crate) errno: Error,
    message: Text,
}

impl DetailedError {
    /// Creates an error. The message is lost if there is no memory for it; the errno never is.
    pub(crate) fn new(errno: Error, message: impl fmt::Display) -> Self {
        let message = Text::of(message).unwrap_or_default();
        Self { errno, message }
    }

    /// Names the line of input that is at fault.
    pub(crate) fn on_line(self, line: usize) -> Self {
        Self::new(self.errno, format_args!("line {line}: {self}"))
    }
}

impl fmt::Display for DetailedError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.message {
            "" => write!(f, "failed with {:?}", self.errno),
            message => f.write_str(message),
        }
    }
}

impl From<Error> for DetailedError {
    fn from(errno: Error) -> Self {
        Self::new(errno, "")
    }
}

impl From<AllocError> for DetailedError {
    fn from(_: AllocError) -> Self {
        ENOMEM.into()
    }
}

/// Creates a [`DetailedError`] from an errno and a format string.
macro_rules! error {
    ($errno:expr, $($arg:tt)+) => {
        $crate::util::error::DetailedError::new($errno, format_args!($($arg)+))
    };
}
pub(crate) use error;
