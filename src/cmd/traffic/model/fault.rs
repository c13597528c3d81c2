// SPDX-License-Identifier: GPL-2.0

//! What can be wrong with a completion, and the finding for it.

use super::{payload::Corruption, Role};
use crate::{
    ib::types::{Completion, Status},
    report::{record, Finding, Kind},
    util::text::{text, Named},
};
use core::fmt;
use kernel::prelude::*;

/// What is wrong with a completion.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum CompletionFault {
    /// Its status is an error.
    Failed,
    /// Its request has completed before.
    Duplicate,
    /// Its receive was posted, but no message was due.
    Extra,
    /// No such request was posted on its QP.
    Stray,
    /// This many earlier requests of its queue have not completed.
    Skipped(u64),
    /// Its message should have this length.
    Length(u32),
    /// Its message is not what was sent.
    Corrupt(Corruption),
}

/// A completion that is wrong, and the counts when it was polled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct BadCompletion {
    /// What is wrong.
    pub(crate) fault: CompletionFault,
    /// The completion.
    pub(crate) completion: Completion,
    /// Requests posted on queues of the same kind, send or receive.
    pub(crate) posted: u64,
    /// How many of those had completed successfully.
    pub(crate) completed: u64,
}

impl BadCompletion {
    /// Tells whether this only follows from an error that is reported elsewhere.
    pub(crate) fn is_flush(&self) -> bool {
        self.fault == CompletionFault::Failed && self.completion.status == Status::FLUSHED
    }

    /// Tells whether a healthy device would show this too, given a peer that misbehaves or leaves.
    pub(crate) fn peer_could_cause(&self) -> bool {
        match self.fault {
            CompletionFault::Failed => self.completion.status.peer_could_cause(),
            CompletionFault::Length(_) | CompletionFault::Corrupt(_) | CompletionFault::Extra => {
                true
            }
            CompletionFault::Duplicate | CompletionFault::Stray | CompletionFault::Skipped(_) => {
                false
            }
        }
    }

    /// Returns the one to report: this one, unless it is a flush and `later` is an error that explains it.
    pub(crate) fn or_cause(self, later: Self) -> Self {
        let is_cause = later.fault == CompletionFault::Failed && !later.is_flush();
        if self.is_flush() && is_cause {
            later
        } else {
            self
        }
    }

    /// Returns the finding. `qp` is the QP's number if it is known, and `when` how far the run was.
    pub(crate) fn finding(
        &self,
        side: Role,
        qp: Option<u32>,
        when: impl fmt::Display,
    ) -> Result<Finding> {
        let Self {
            completion,
            posted,
            completed,
            ..
        } = *self;
        let queue = completion.queue();
        let status = completion.status;
        let vendor = completion.vendor;
        let place = match qp {
            Some(number) => text!("on QP {number} of the {side}")?,
            None => text!("on an unknown QP of the {side}")?,
        };
        let mut facts = record! {
            "side": side.name(), "qp": qp, "queue": queue, "posted": posted, "completed": completed,
        }?;
        let (kind, fault, summary) = match self.fault {
            CompletionFault::Failed => {
                let cause = status.cause();
                facts.set("status", status.name())?;
                facts.set("status_code", status.0)?;
                facts.set("vendor_error", vendor)?;
                facts.set("likely_cause", cause)?;
                let summary = text!(
                    "a {queue} failed with {status} {place}, with {posted} posted and {completed} \
                     completed, {when}; vendor code {vendor:#x}; likely cause: {cause}"
                );
                (Kind::Data, "error-completion", summary)
            }
            CompletionFault::Duplicate => {
                let summary = text!("a {queue} completed twice {place}, {when}");
                (Kind::Conformance, "duplicate", summary)
            }
            CompletionFault::Extra => {
                let summary = text!("a message arrived that was not due {place}, {when}");
                (Kind::Conformance, "extra", summary)
            }
            CompletionFault::Stray => {
                let summary = text!("a {queue} that was never posted completed {place}, {when}");
                (Kind::Conformance, "stray", summary)
            }
            CompletionFault::Skipped(count) => {
                facts.set("skipped", count)?;
                let summary =
                    text!("a {queue} completed before {count} earlier ones {place}, {when}");
                (Kind::LostCompletion, "skipped", summary)
            }
            CompletionFault::Length(sent) => {
                let bytes = completion.bytes;
                let summary = text!("a message of {sent} bytes arrived as {bytes} {place}, {when}");
                (Kind::Data, "length", summary)
            }
            CompletionFault::Corrupt(Corruption {
                offset,
                expected,
                found,
                bytes,
            }) => {
                facts.set("offset", offset)?;
                facts.set("wrong_bytes", bytes)?;
                let summary = text!(
                    "a message arrived corrupted {place}, {when}: {bytes} of its {} bytes are \
                     wrong, the first at offset {offset} being {found:#04x} for {expected:#04x}",
                    completion.bytes
                );
                (Kind::Data, "corrupt", summary)
            }
        };
        facts.set("fault", fault)?;
        Ok(Finding::new(kind, summary?)?.with_facts(facts))
    }
}
