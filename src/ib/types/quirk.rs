// SPDX-License-Identifier: GPL-2.0

//! The departures from the verbs that a run allows one driver, and then lists in its report.

use crate::{
    report::{Run, Value},
    util::text::{named, Named},
};
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};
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
        /// A request with an SGE of length 0 makes the driver oops.
        EmptySgeOopses = "empty-sge-oopses",
        /// A poll fails while another thread destroys a QP that has completions in that CQ.
        DestroyBreaksPoll = "destroy-breaks-poll",
        /// The driver takes the logarithm of a size of 0, and the kernel warns.
        ZeroSizeIsUndefined = "zero-size-is-undefined",
        /// The ACK timeout runs during the wait that an RNR NAK asks for.
        RnrWaitTimesOut = "rnr-wait-times-out",
        /// A UC message that is too long for its receive fails the responder.
        LongMessageFailsUc = "long-message-fails-uc",
        /// A QP that is attached to a group while its last member is detached is lost.
        LastDetachLosesQp = "last-detach-loses-qp",
        /// An MR takes pages of any size, although the device advertises only one.
        UnadvertisedPageSizes = "unadvertised-page-sizes",
        /// A failure at some site makes the kernel oops, or damages the device.
        FragileErrorPaths = "fragile-error-paths",
    }
}

impl Quirk {
    /// Says what a run does about it.
    fn effect(self) -> &'static str {
        match self {
            Self::NoKernelAtomics => {
                "atomics are not required, since only user processes have them"
            }
            Self::ReadNeedsSge => "a READ of no SGE may be refused, except in only=strict",
            Self::ResetBreaksSendQueue => {
                "a QP that was reset with sends outstanding is not reused, except in only=strict"
            }
            Self::EmptySgeOopses => "SGEs of length 0 are not posted, except in only=zero-sge",
            Self::DestroyBreaksPoll => "QPs that race do not share a CQ, except with trial=",
            Self::ZeroSizeIsUndefined => {
                "recv_sge=0, a QP of no requests and an MR of no pages are not tried, except in only=zero-sizes"
            }
            Self::RnrWaitTimesOut => {
                "an RNR timer above the ACK timeout has unlimited retries, except with trial="
            }
            Self::LongMessageFailsUc => {
                "a UC QP may fail at a message that is too long, except in only=strict"
            }
            Self::LastDetachLosesQp => {
                "one QP stays in the group while others race to attach, except with trial="
            }
            Self::UnadvertisedPageSizes => {
                "an MR was mapped with larger pages than the device advertises"
            }
            Self::FragileErrorPaths => {
                "the sites that are listed as spared were not failed, except with site="
            }
        }
    }
}

/// A set of quirks.
#[derive(Clone, Copy, Debug, PartialEq)]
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

    /// Lists these quirks in the report of a `run` that applied them.
    pub(crate) fn report(self, run: &mut Run) -> Result {
        let applied = || Quirk::ALL.iter().filter(|&&quirk| self.has(quirk));
        let names = applied().map(|quirk| quirk.name());
        run.facts.set("quirks", Value::list(names))?;
        // KTAP leaves out the facts of a case that passes, but not its notes.
        applied().try_for_each(|quirk| run.note(format_args!("quirk {quirk}: {}", quirk.effect())))
    }
}

/// A set of quirks that several threads add to.
#[derive(Default)]
pub(crate) struct AtomicQuirks(AtomicU32);

impl AtomicQuirks {
    /// Adds `quirks` to the set.
    pub(crate) fn add(&self, quirks: Quirks) {
        self.0.fetch_or(quirks.0, Relaxed);
    }

    /// Returns the set.
    pub(crate) fn get(&self) -> Quirks {
        Quirks(self.0.load(Relaxed))
    }
}
