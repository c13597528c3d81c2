// SPDX-License-Identifier: GPL-2.0

//! Why a pass ends early, and how that is reported to the user and to the peer.

use super::model::{
    diagnosis::{Diagnosis, PathFailure},
    wire::{Reason, TestResult},
    Role,
};
use crate::{
    ib::types::Status,
    report::{record, Finding, Run, Verdict},
    sys::compat::EOPNOTSUPP,
    util::text::{display, errno, text, Named, Text},
};
use core::fmt;
use kernel::{alloc::AllocError, prelude::*};

/// A fault, and the CQ overrun that followed from it if one did.
pub(super) struct Findings {
    fault: Finding,
    overrun: Option<Finding>,
    path_failure: Option<PathFailure>,
}

/// Why a pass did not succeed. Its large parts are boxed, since every frame of a pass holds several.
pub(super) enum PassError {
    /// A fault of this side's device.
    Fault(KBox<Findings>),
    /// A fault that a misbehaving peer could also cause. A client trusts its server and reports
    /// this as a fault. A server does not trust its clients.
    Unproven(KBox<Findings>),
    /// A timeout or a flush, which a fault on the other side would explain.
    Secondary(KBox<Finding>),
    /// A stall that dropped packets would explain, on a transport that retransmits without limit.
    Retransmitting(Text),
    /// The work could not be done.
    Inconclusive(Text),
    /// The peer could not be reached to do the work.
    Unreachable(Text, PathFailure),
    /// The device does not support the work.
    Unsupported(Text),
    /// The peer ended the pass, with this result.
    PeerResult(KBox<TestResult>),
    /// The run was stopped, or timed out.
    Stopped,
}

impl PassError {
    #[inline(never)]
    pub(super) fn fault(fault: Finding, overrun: Option<Finding>) -> Self {
        let findings = Findings {
            fault,
            overrun,
            path_failure: None,
        };
        KBox::new(findings, GFP_KERNEL).map_or_else(Self::from, Self::Fault)
    }

    /// Notes that the fault is a completion with `status`.
    pub(super) fn with_status(mut self, status: Status) -> Self {
        if let (Self::Fault(findings), Status::RETRY_EXCEEDED) = (&mut self, status) {
            findings.path_failure = Some(PathFailure::Lost);
        }
        self
    }

    /// Returns how the path has failed for this side, if it has.
    pub(super) fn path_failure(&self) -> Option<PathFailure> {
        match self {
            Self::Fault(findings) | Self::Unproven(findings) => findings.path_failure,
            Self::Unreachable(_, failure) => Some(*failure),
            _ => None,
        }
    }

    /// Makes exceeded retries no fault, for a path that has never worked.
    #[inline(never)]
    pub(super) fn into_unreachable(self) -> Result<Self> {
        match (&self, self.path_failure()) {
            (Self::Fault(findings) | Self::Unproven(findings), Some(failure))
                if findings.overrun.is_none() =>
            {
                let summary = &findings.fault.summary;
                let reason = text!("the two ports do not reach each other: {summary}")?;
                Ok(Self::Unreachable(reason, failure))
            }
            _ => Ok(self),
        }
    }

    /// Makes a [`Self::Fault`] unproven, if the peer could have caused it.
    pub(super) fn unproven_if(self, peer_could_cause: bool) -> Self {
        match self {
            Self::Fault(findings) if peer_could_cause => Self::Unproven(findings),
            other => other,
        }
    }

    #[inline(never)]
    pub(super) fn secondary(finding: Finding) -> Self {
        KBox::new(finding, GFP_KERNEL).map_or_else(Self::from, Self::Secondary)
    }

    #[inline(never)]
    pub(super) fn inconclusive(reason: impl fmt::Display) -> Self {
        Self::Inconclusive(Text::of(reason).unwrap_or_default())
    }

    pub(super) fn retransmitting(stall: &Finding) -> Self {
        let reason = text!(
            "the transport may still be retransmitting, so a path that drops packets can explain: {}",
            stall.summary
        );
        Self::Retransmitting(reason.unwrap_or_default())
    }

    #[inline(never)]
    pub(super) fn peer_result(result: TestResult) -> Self {
        KBox::new(result, GFP_KERNEL).map_or_else(Self::from, Self::PeerResult)
    }

    /// Returns a function for `map_err`, which describes an errno as a failure to do `action`.
    pub(super) fn failed_to(action: impl fmt::Display) -> impl FnOnce(Error) -> Self {
        move |error| Self::from_errno(&action, error)
    }

    #[cold]
    #[inline(never)]
    fn from_errno(action: &dyn fmt::Display, error: Error) -> Self {
        match error {
            EINTR => Self::Stopped,
            EOPNOTSUPP | EMSGSIZE => {
                let reason = text!("the device cannot {action}: {}", errno(error));
                Self::Unsupported(reason.unwrap_or_default())
            }
            _ => Self::inconclusive(format_args!("could not {action}: {}", errno(error))),
        }
    }

    /// Orders the errors of the two sides of a local run. The highest is the likeliest cause.
    pub(super) fn priority(&self) -> u8 {
        match self {
            Self::Fault(_) | Self::Unproven(_) => 5,
            Self::Stopped => 4,
            Self::Secondary(_) | Self::Retransmitting(_) => 3,
            Self::Unsupported(_) | Self::Unreachable(..) => 2,
            Self::Inconclusive(_) => 1,
            Self::PeerResult(_) => 0,
        }
    }

    /// Returns the result to send to the peer.
    pub(super) fn to_result(&self) -> TestResult {
        let inconclusive = |reason: &str| TestResult::new(Verdict::Inconclusive, reason);
        let result = match self {
            Self::Fault(findings) | Self::Unproven(findings) => failed_result(&findings.fault),
            Self::Secondary(finding) => failed_result(finding),
            Self::Retransmitting(reason)
            | Self::Inconclusive(reason)
            | Self::Unreachable(reason, _) => inconclusive(reason),
            Self::Unsupported(reason) => TestResult::new(Verdict::Skip, reason),
            Self::PeerResult(_) => inconclusive("its peer gave up"),
            Self::Stopped => inconclusive("its run was stopped or ran out of time"),
        };
        TestResult {
            path_failure: self.path_failure(),
            ..result
        }
    }

    /// Records this in `run`. `peer` is the role of the other side.
    pub(super) fn report(self, peer: Role, run: &mut Run) -> Result {
        self.report_with(peer, None, run)
    }

    /// Like [`Self::report`], with what the probes have shown at the end of its sentence.
    #[inline(never)]
    pub(super) fn report_with(
        self,
        peer: Role,
        diagnosis: Option<&Diagnosis>,
        run: &mut Run,
    ) -> Result {
        let narrowed =
            display(|f| diagnosis.map_or(Ok(()), |found| write!(f, "; narrowed down: {found}")));
        match self {
            Self::Fault(findings) | Self::Unproven(findings) => {
                let Findings {
                    mut fault, overrun, ..
                } = KBox::into_inner(findings);
                fault.summary = text!("{}{narrowed}", fault.summary)?;
                run.find(fault)?;
                overrun.map_or(Ok(()), |overrun| run.find(overrun))
            }
            Self::Secondary(finding) => run.find(KBox::into_inner(finding)),
            Self::Retransmitting(reason)
            | Self::Inconclusive(reason)
            | Self::Unreachable(reason, _) => {
                run.mark_inconclusive(format_args!("{reason}{narrowed}"))
            }
            Self::Unsupported(reason) => run.skip(reason),
            Self::Stopped => Err(EINTR),
            Self::PeerResult(result) => {
                let summary = text!("the {peer} reports: {}{narrowed}", result.reason)?;
                match result.verdict {
                    // A client must not be able to make a server fail by saying so.
                    Verdict::Fail if peer == Role::Server => {
                        let facts = record! { "side": peer.name(), "fault": "reported" }?;
                        run.find(Finding::new(result.kind, summary)?.with_facts(facts))
                    }
                    Verdict::Skip => run.skip(summary),
                    _ => run.mark_inconclusive(summary),
                }
            }
        }
    }
}

/// Returns the result that tells the peer of `finding`.
pub(super) fn failed_result(finding: &Finding) -> TestResult {
    TestResult {
        verdict: Verdict::Fail,
        kind: finding.kind,
        reason: Reason::of(&finding.summary),
        path_failure: None,
    }
}

impl From<Error> for PassError {
    fn from(error: Error) -> Self {
        Self::from_errno(&"do the work", error)
    }
}

impl From<AllocError> for PassError {
    fn from(_: AllocError) -> Self {
        ENOMEM.into()
    }
}
