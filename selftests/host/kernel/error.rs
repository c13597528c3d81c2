// SPDX-License-Identifier: GPL-2.0

//! Errnos.

use crate::alloc::AllocError;
use std::fmt;

/// An errno, which `Debug` shows by its name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Error(&'static str);

/// A result whose error is an errno by default.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl From<AllocError> for Error {
    fn from(_: AllocError) -> Self {
        code::ENOMEM
    }
}

/// The errnos by name.
pub mod code {
    macro_rules! codes {
        ($($name:ident)+) => {
            $(pub const $name: super::Error = super::Error(stringify!($name));)+
        };
    }

    codes! {
        E2BIG EAGAIN EBUSY EFAULT EINTR EINVAL EIO ENODATA ENODEV ENOENT ENOMEM ENOSPC EOPNOTSUPP
        EOVERFLOW EPERM ERANGE ETIMEDOUT EUCLEAN
        ECONNABORTED ECONNREFUSED ECONNRESET EHOSTUNREACH ENETUNREACH
    }
}
