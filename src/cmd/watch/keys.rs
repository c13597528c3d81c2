// SPDX-License-Identifier: GPL-2.0

//! The keys and settings of `watch`.

use crate::parse::{optional, Args, Key, ValueType};
use core::fmt;

const CQ: Key = Key::new(
    "cq",
    ValueType::LoggedNumber,
    "look up the CQ that the driver logs by this number, and end at once",
)
.aliases(&["cqn"]);

pub(crate) const KEYS: &[&Key] = &[&CQ];

/// The settings of a `watch`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Watch {
    /// The driver's number for the CQ to look up.
    pub(crate) cq: Option<u32>,
}

impl Watch {
    pub(crate) fn new(args: &Args) -> Self {
        Self {
            cq: args.given(&CQ),
        }
    }
}

/// Writes the command so that parsing it gives the same work.
impl fmt::Display for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("watch")?;
        optional(f, &CQ, self.cq)
    }
}
