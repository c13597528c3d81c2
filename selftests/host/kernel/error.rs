// SPDX-License-Identifier: GPL-2.0

//! Errnos.

use crate::alloc::AllocError;
use std::fmt;

/// An errno, which `Debug` shows by its name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Error {
    number: i32,
}

impl Error {
    /// Takes the negative number.
    pub fn from_errno(errno: i32) -> Self {
        Self { number: -errno }
    }

    /// Returns the negative number.
    pub fn to_errno(self) -> i32 {
        -self.number
    }
}

/// A result whose error is an errno by default.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match code::NAMES.iter().find(|(error, _)| error == self) {
            Some((_, name)) => f.write_str(name),
            None => write!(f, "errno {}", self.number),
        }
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
        ($($name:ident = $number:literal)+) => {
            $(pub const $name: super::Error = super::Error { number: $number };)+
            pub(super) const NAMES: &[(super::Error, &str)] = &[$(($name, stringify!($name))),+];
        };
    }

    codes! {
        E2BIG=7 EAGAIN=11 EBUSY=16 EFAULT=14 EINTR=4 EINVAL=22 EIO=5 ENODATA=61 ENODEV=19
        ENOENT=2 ENOMEM=12 ENOSPC=28 EOPNOTSUPP=95 EOVERFLOW=75 EPERM=1 ERANGE=34 ETIMEDOUT=110
        EUCLEAN=117 ECONNABORTED=103 ECONNREFUSED=111 ECONNRESET=104 EHOSTUNREACH=113
        ENETUNREACH=101
    }
}
