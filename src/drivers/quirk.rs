// SPDX-License-Identifier: GPL-2.0

//! The departures from the verbs that `check` allows a driver, and says that it did.

use crate::{
    report::{Run, Value},
    util::text::{named, Named},
};
use kernel::prelude::*;

named! {
    /// A departure that no consumer in the kernel runs into.
    Quirk {
        /// The device advertises atomics, which only user processes can post.
        NoKernelAtomics = "no-kernel-atomics",
        /// A READ of no bytes is refused unless it has an SGE.
        ReadNeedsSge = "read-needs-sge",
        /// A send queue that was reset with requests in it stalls when it is used again.
        ResetBreaksSendQueue = "reset-breaks-send-queue",
    }
}

impl Quirk {
    /// Says what `check` does about it.
    fn effect(self) -> &'static str {
        match self {
            Self::NoKernelAtomics => {
                "atomics are not required, since only user processes have them"
            }
            Self::ReadNeedsSge => "a READ of no SGE may be refused, except in only=strict",
            Self::ResetBreaksSendQueue => {
                "a QP that was reset with sends outstanding is not reused, except in only=strict"
            }
        }
    }
}

/// A set of quirks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Quirks(u32);

impl Quirks {
    /// The empty set.
    pub(crate) const NONE: Self = Self(0);

    /// Returns the set with `quirk` added.
    pub(crate) const fn with(self, quirk: Quirk) -> Self {
        Self(self.0 | (1 << quirk as u32))
    }

    /// Tells whether `quirk` is in the set.
    pub(crate) fn has(self, quirk: Quirk) -> bool {
        self.with(quirk) == self
    }

    /// Records that `run` applied these quirks.
    pub(crate) fn report(self, run: &mut Run) -> Result {
        let applied = || Quirk::ALL.iter().filter(|&&quirk| self.has(quirk));
        let names = applied().map(|quirk| quirk.name());
        run.facts.set("quirks", Value::list(names))?;
        // KTAP leaves out the facts of a case that passes, but not its notes.
        applied().try_for_each(|quirk| run.note(format_args!("quirk {quirk}: {}", quirk.effect())))
    }
}
