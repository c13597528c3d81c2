// SPDX-License-Identifier: GPL-2.0

//! The ways in which a driver can break the contract.

use super::{layout, End, Opcode, WrSpec};
use crate::{
    ib::types::{QpState, Status},
    report::{Kind, Record},
    util::text::{errno, text, Named, Text},
};
use core::fmt;
use kernel::prelude::*;

// The names of the events by which known faults are recognised.
pub(super) const ARMED_CQ_EVENT: &str = "the completion event of an armed CQ";
pub(super) const COMPLETION_EVENT: &str = "a completion event";
pub(super) const SQ_DRAINED: &str = "IB_EVENT_SQ_DRAINED";
pub(super) const LAST_WQE_REACHED: &str = "IB_EVENT_QP_LAST_WQE_REACHED";

/// What a driver did.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Rule {
    /// It refused a valid request, and the queue had room.
    Refused(Error),
    /// It failed a post without pointing `bad_wr` into the list.
    NoBadWr,
    /// A request that it accepted did not complete.
    Lost,
    /// A request had not completed when `ib_drain_qp` returned.
    NotDrained,
    /// A request completed for a second time.
    CompletedTwice(Status),
    /// A request completed that it had refused.
    CompletedAfterRefusal(Status),
    /// A request completed that should still have been blocked.
    CompletedEarly(Status),
    /// A request completed after a later one of its queue.
    OutOfOrder,
    /// A request that must complete had not, when a later one of its queue did.
    Overtaken,
    /// An unsignalled request reported its success.
    UnsignalledSuccess,
    /// A request should have succeeded.
    Failed(Status),
    /// A request should have failed.
    Succeeded,
    /// A request should have failed in another way.
    WrongError(Status),
    /// This field of a completion is wrong.
    WrongField(&'static str),
    /// A completion belongs to no request.
    UnknownWrId(End, Status),
    /// The memory is wrong, from this offset and in this many bytes.
    WrongMemory(usize, usize),
    /// A message arrived wrongly: from this offset in it, which may be outside, in this many bytes.
    WrongData(isize, usize),
    /// This event did not come.
    MissingEvent(&'static str),
    /// This event came without cause.
    SpuriousEvent(&'static str),
    /// Arming a CQ that held a completion neither said so nor raised an event.
    MissedEventUnreported,
    /// After an error, this QP is in the first state and not the second.
    WrongState(End, QpState, QpState),
    /// It refused a legal transition.
    ModifyFailed(QpState, QpState, Error),
    /// This verb failed.
    VerbFailed(&'static str, Error),
}

impl Rule {
    /// Returns the name that reports give it. Baselines rely on these names.
    fn name(self) -> &'static str {
        match self {
            Self::Refused(_) => "valid-request-refused",
            Self::NoBadWr => "no-bad-wr",
            Self::Lost => "never-completed",
            Self::NotDrained => "not-drained",
            Self::CompletedTwice(_) => "completed-twice",
            Self::CompletedAfterRefusal(_) => "completed-after-refusal",
            Self::CompletedEarly(_) => "completed-early",
            Self::OutOfOrder => "out-of-order",
            Self::Overtaken => "overtaken",
            Self::UnsignalledSuccess => "unsignalled-success",
            Self::Failed(_) => "valid-request-failed",
            Self::Succeeded => "bad-request-succeeded",
            Self::WrongError(_) => "wrong-error",
            Self::WrongField(_) => "wrong-field",
            Self::UnknownWrId(..) => "unknown-wr-id",
            Self::WrongMemory(..) | Self::WrongData(..) => "wrong-memory",
            Self::MissingEvent(_) => "missing-event",
            Self::SpuriousEvent(_) => "spurious-event",
            Self::MissedEventUnreported => "missed-event-unreported",
            Self::WrongState(..) => "wrong-state",
            Self::ModifyFailed(..) => "transition-refused",
            Self::VerbFailed(..) => "verb-failed",
        }
    }
}

/// A rule that was broken, and the request that it was broken for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Violation {
    /// What the driver did.
    pub(crate) rule: Rule,
    /// The request, if it concerns one.
    pub(crate) request: Option<WrSpec>,
}

impl From<Rule> for Violation {
    fn from(rule: Rule) -> Self {
        Self {
            rule,
            request: None,
        }
    }
}

impl Violation {
    /// Returns the violation of `rule` for `request`.
    pub(crate) fn of(request: WrSpec, rule: Rule) -> Self {
        Self {
            rule,
            request: Some(request),
        }
    }

    /// Returns the sort of finding that it is.
    pub(crate) fn kind(&self) -> Kind {
        match self.rule {
            Rule::Lost
            | Rule::NotDrained
            | Rule::Overtaken
            | Rule::MissingEvent(_)
            | Rule::MissedEventUnreported => Kind::LostCompletion,
            Rule::WrongMemory(..) | Rule::WrongData(..) | Rule::Failed(_) => Kind::Data,
            _ => Kind::Conformance,
        }
    }

    /// Tells whether it could be seen only by waiting for the whole timeout.
    pub(crate) fn needs_timeout(&self) -> bool {
        matches!(
            self.rule,
            Rule::Lost
                | Rule::MissingEvent(_)
                | Rule::MissedEventUnreported
                | Rule::WrongMemory(..)
                | Rule::WrongData(..)
                | Rule::WrongState(..)
        )
    }

    /// Tells whether a send would end in this way if all its packets were dropped.
    pub(crate) fn suggests_packet_loss(&self) -> bool {
        matches!(self.rule, Rule::Lost | Rule::Failed(Status::RETRY_EXCEEDED))
    }

    /// Returns the opcode of its request, if that says something about the fault.
    fn opcode(&self) -> Option<Opcode> {
        // A queue that has stopped accepting requests refuses whichever comes next.
        let request = self.request.filter(|_| self.rule != Rule::Refused(ENOMEM));
        request.map(|request| request.op)
    }

    /// Returns the facts that name the fault. None depends on a size, an offset or a seed.
    pub(crate) fn facts(&self) -> Result<Record> {
        let mut facts = Record::default();
        facts.set("rule", self.rule.name())?;
        if let Some(opcode) = self.opcode() {
            facts.set("opcode", opcode.name())?;
        }
        match self.rule {
            Rule::CompletedTwice(status)
            | Rule::CompletedAfterRefusal(status)
            | Rule::CompletedEarly(status)
            | Rule::Failed(status)
            | Rule::WrongError(status)
            | Rule::UnknownWrId(_, status) => facts.set("status", status.name()),
            Rule::WrongField(field) => facts.set("field", field),
            Rule::WrongMemory(offset, _) => facts.set("buffer", layout::zone(offset)),
            Rule::MissingEvent(event) | Rule::SpuriousEvent(event) => facts.set("event", event),
            Rule::ModifyFailed(from, to, _) => facts.set("transition", text!("{from} to {to}")),
            Rule::WrongState(end, state, _) => facts.set("state", text!("{end} in {state}")),
            Rule::VerbFailed(verb, _) => facts.set("verb", verb),
            _ => Ok(()),
        }?;
        if let Rule::Refused(error) | Rule::ModifyFailed(.., error) | Rule::VerbFailed(_, error) =
            self.rule
        {
            facts.set("errno", Text::of(errno(error)))?;
        }
        Ok(facts)
    }

    /// Tells whether `other` is probably the same fault.
    #[inline(never)]
    pub(crate) fn resembles(&self, other: &Self) -> bool {
        let signature = |violation: &Self| -> (Rule, Option<Opcode>) {
            let rule = match violation.rule {
                Rule::WrongMemory(offset, _) => Rule::WrongField(layout::zone(offset)),
                Rule::WrongData(..) => Rule::WrongData(0, 0),
                rule => rule,
            };
            (rule, violation.opcode())
        };
        signature(self) == signature(other)
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(request) = self.request {
            write!(f, "{request}: ")?;
        }
        match self.rule {
            Rule::Refused(error) => write!(f, "it was refused with {}, although it is valid and the queue has room", errno(error)),
            Rule::NoBadWr => f.write_str("the post failed, and bad_wr does not say at which request"),
            Rule::Lost => f.write_str("the post returned 0, and it never completed"),
            Rule::NotDrained => f.write_str("it had not completed when ib_drain_qp returned"),
            Rule::CompletedTwice(status) => write!(f, "it completed twice, the second time with {status}"),
            Rule::CompletedAfterRefusal(status) => write!(f, "it was refused, and later completed with {status}"),
            Rule::CompletedEarly(status) => write!(f, "it completed with {status}, when it should have waited"),
            Rule::OutOfOrder => f.write_str("it completed out of order"),
            Rule::Overtaken => f.write_str("the post returned 0, and it had not completed when a later request did"),
            Rule::UnsignalledSuccess => f.write_str("it completed with success, although it was not signalled"),
            Rule::Failed(status) => write!(f, "it should have succeeded, and completed with {status}"),
            Rule::Succeeded => f.write_str("it should have failed, and completed with success"),
            Rule::WrongError(status) => write!(f, "it completed with {status}, which is the wrong error"),
            Rule::WrongField(field) => write!(f, "its completion has the wrong {field}"),
            Rule::UnknownWrId(end, status) => write!(f, "{end}'s CQ gave a completion with {status} that belongs to no request"),
            Rule::WrongMemory(offset, bytes) => write!(f, "{bytes} bytes of {} are not what they should be", layout::zone(offset)),
            Rule::WrongData(offset, bytes) => write!(f, "{bytes} bytes at its destination are not what they should be, the first at offset {offset}"),
            Rule::MissingEvent(event) => write!(f, "{event} never came"),
            Rule::SpuriousEvent(event) => write!(f, "{event} came without cause"),
            Rule::MissedEventUnreported => f.write_str("arming with IB_CQ_REPORT_MISSED_EVENTS over a queued completion returned 0, and no event came"),
            Rule::WrongState(end, state, expected) => write!(f, "after the error, {end} is in {state} and should be in {expected}"),
            Rule::ModifyFailed(from, to, error) => write!(f, "modifying a QP from {from} to {to} failed with {}", errno(error)),
            Rule::VerbFailed(verb, error) => write!(f, "{verb} failed with {}", errno(error)),
        }
    }
}
