// SPDX-License-Identifier: GPL-2.0

//! Why a pass ends early, and what each side makes of that.

use super::model::{
    wire::{Reason, TestResult},
    Role,
};
use crate::{
    report::{record, Finding, Run, Verdict},
    sys::compat::EOPNOTSUPP,
    util::text::{errno, text, Named, Text},
};
use core::fmt;
use kernel::{alloc::AllocError, prelude::*};

/// Why a pass did not succeed. It is small, since every step of a pass has room for several.
pub(super) enum Stop {
    /// A fault on this side, and the overrun that followed from it if one did.
    Found(KBox<(Finding, Option<Finding>)>),
    /// The same, where a peer that misbehaves would cause it too. Only a client trusts its peer.
    Disputed(KBox<(Finding, Option<Finding>)>),
    /// This side waited in vain or was cut off, which a fault on the other side would explain.
    Starved(KBox<Finding>),
    /// A stall that dropped packets would explain, on a transport that does not give up on them.
    Retrying(Text),
    /// The work could not be done.
    Doubt(Text),
    /// The device cannot do it.
    Unsupported(Text),
    /// The peer gave up, and said this.
    Told(KBox<TestResult>),
    /// The run is to end.
    Halted,
}

impl Stop {
    pub(super) fn found(finding: Finding, overrun: Option<Finding>) -> Self {
        KBox::new((finding, overrun), GFP_KERNEL).map_or_else(Self::from, Self::Found)
    }

    /// Notes whether the peer could have caused what was found.
    pub(super) fn disputed_if(self, disputed: bool) -> Self {
        match self {
            Self::Found(findings) if disputed => Self::Disputed(findings),
            other => other,
        }
    }

    pub(super) fn starved(finding: Finding) -> Self {
        KBox::new(finding, GFP_KERNEL).map_or_else(Self::from, Self::Starved)
    }

    #[inline(never)]
    pub(super) fn mark_inconclusive(reason: impl fmt::Display) -> Self {
        Self::Doubt(Text::of(reason).unwrap_or_default())
    }

    pub(super) fn retrying(stall: &Finding) -> Self {
        let reason = text!(
            "the transport may still be retransmitting, so a path that drops packets can explain: {}",
            stall.summary
        );
        Self::Retrying(reason.unwrap_or_default())
    }

    pub(super) fn told(farewell: TestResult) -> Self {
        KBox::new(farewell, GFP_KERNEL).map_or_else(Self::from, Self::Told)
    }

    /// Returns what turns an error into a stop, for a failure to do `what`.
    pub(super) fn at(what: impl fmt::Display) -> impl FnOnce(Error) -> Self {
        move |error| match error {
            EINTR => Self::Halted,
            EOPNOTSUPP | EMSGSIZE => {
                let reason = text!("the device cannot {what}: {}", errno(error));
                Self::Unsupported(reason.unwrap_or_default())
            }
            _ => Self::mark_inconclusive(format_args!("could not {what}: {}", errno(error))),
        }
    }

    /// Tells how much this explains, among the stops of the two sides of a local run.
    pub(super) fn rank(&self) -> u8 {
        match self {
            Self::Found(_) | Self::Disputed(_) => 5,
            Self::Halted => 4,
            Self::Starved(_) | Self::Retrying(_) => 3,
            Self::Unsupported(_) => 2,
            Self::Doubt(_) => 1,
            Self::Told(_) => 0,
        }
    }

    /// Returns what to tell the peer.
    pub(super) fn farewell(&self) -> TestResult {
        match self {
            Self::Found(findings) | Self::Disputed(findings) => failed(&findings.0),
            Self::Starved(finding) => failed(finding),
            Self::Retrying(reason) | Self::Doubt(reason) => {
                TestResult::new(Verdict::Inconclusive, reason)
            }
            Self::Unsupported(reason) => TestResult::new(Verdict::Skip, reason),
            Self::Told(_) => TestResult::new(Verdict::Inconclusive, "its peer gave up"),
            Self::Halted => TestResult::new(
                Verdict::Inconclusive,
                "its run was stopped or ran out of time",
            ),
        }
    }

    /// Records this in `run`. `peer` is the other side.
    #[inline(never)]
    pub(super) fn report(self, peer: Role, run: &mut Run) -> Result {
        match self {
            Self::Found(findings) | Self::Disputed(findings) => {
                let (first, second) = KBox::into_inner(findings);
                run.find(first)?;
                second.map_or(Ok(()), |it| run.find(it))
            }
            Self::Starved(finding) => run.find(KBox::into_inner(finding)),
            Self::Retrying(reason) | Self::Doubt(reason) => run.mark_inconclusive(reason),
            Self::Unsupported(reason) => run.skip(reason),
            Self::Halted => Err(EINTR),
            Self::Told(told) => {
                let said = text!("the {peer} reports: {}", told.reason)?;
                match told.verdict {
                    // A client must not be able to make a server fail by saying so.
                    Verdict::Fail if peer == Role::Server => {
                        let facts = record! { "side": peer.name(), "fault": "reported" }?;
                        run.find(Finding::new(told.kind, said)?.with_facts(facts))
                    }
                    Verdict::Skip => run.skip(said),
                    _ => run.mark_inconclusive(said),
                }
            }
        }
    }
}

/// Returns the farewell of a side that has made `finding`.
pub(super) fn failed(finding: &Finding) -> TestResult {
    TestResult {
        verdict: Verdict::Fail,
        kind: finding.kind,
        reason: Reason::of(&finding.summary),
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::at("do the work")(error)
    }
}

impl From<AllocError> for Stop {
    fn from(_: AllocError) -> Self {
        ENOMEM.into()
    }
}
