// SPDX-License-Identifier: GPL-2.0

//! The names of RDMA devices.

use super::text::lossy;
use core::fmt;

/// The name of a device, which may hold any bytes but NUL.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DeviceName([u8; Self::MAX]);

impl DeviceName {
    /// The longest name, in bytes.
    pub(crate) const MAX: usize = 63;

    /// Returns the name, unless `bytes` is empty or too long to be one.
    pub(crate) fn new(bytes: &[u8]) -> Option<Self> {
        (1..=Self::MAX)
            .contains(&bytes.len())
            .then(|| Self::truncated(bytes))
    }

    /// Returns the name in `bytes`, up to the first NUL.
    pub(crate) fn truncated(bytes: &[u8]) -> Self {
        let mut name = [0; Self::MAX];
        for (to, from) in name
            .iter_mut()
            .zip(bytes.iter().take_while(|&&byte| byte != 0))
        {
            *to = *from;
        }
        Self(name)
    }

    /// Returns the name, if it is UTF-8, as any that was typed is.
    pub(crate) fn as_str(&self) -> Option<&str> {
        let bytes = self.0.split(|&byte| byte == 0).next()?;
        core::str::from_utf8(bytes).ok()
    }

    /// Tells whether this is `all`, which stands for every device.
    pub(crate) fn is_all(&self) -> bool {
        Self::new(b"all").is_some_and(|all| all.0.eq_ignore_ascii_case(&self.0))
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        lossy(&self.0).fmt(f)
    }
}
