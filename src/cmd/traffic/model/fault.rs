// SPDX-License-Identifier: GPL-2.0

//! What can be wrong with a completion, and the finding for it.

use super::{payload::Damage, Role};
use crate::{
    ib::types::{Completion, Status},
    report::{record, Finding, Kind},
    util::text::{text, Named},
};
use core::fmt;
use kernel::prelude::*;

/// A completion that must not be.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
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
    Corrupt(Damage),
}

/// A fault, and the counts when it was seen.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Failure {
    /// What is wrong.
    pub(crate) fault: Fault,
    /// With which completion.
    pub(crate) completion: Completion,
    /// Requests posted on queues of its sort.
    pub(crate) posted: u64,
    /// How many of those had completed well.
    pub(crate) completed: u64,
}

impl Failure {
    /// Tells whether this only follows from an error that is reported elsewhere.
    pub(crate) fn is_flush(&self) -> bool {
        self.fault == Fault::Failed && self.completion.status == Status::FLUSHED
    }

    /// Tells whether a sound device would show this too, given a peer that misbehaves or leaves.
    pub(crate) fn peer_could_cause(&self) -> bool {
        match self.fault {
            Fault::Failed => self.completion.status.peer_could_cause(),
            Fault::Length(_) | Fault::Corrupt(_) | Fault::Extra => true,
            Fault::Duplicate | Fault::Stray | Fault::Skipped(_) => false,
        }
    }

    /// Keeps the first failure, unless it is a flush and `later` is an error that explains it.
    pub(crate) fn or_cause(self, later: Self) -> Self {
        match self.is_flush() && later.fault == Fault::Failed && !later.is_flush() {
            true => later,
            false => self,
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
        let (queue, status, vendor) = (completion.queue(), completion.status, completion.vendor);
        let place = match qp {
            Some(number) => text!("on QP {number} of the {side}")?,
            None => text!("on an unknown QP of the {side}")?,
        };
        let mut facts = record! {
            "side": side.name(), "qp": qp, "queue": queue, "posted": posted, "completed": completed,
        }?;
        let (kind, fault, summary) = match self.fault {
            Fault::Failed => {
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
            Fault::Duplicate => {
                let summary = text!("a {queue} completed twice {place}, {when}");
                (Kind::Conformance, "duplicate", summary)
            }
            Fault::Extra => {
                let summary = text!("a message arrived that was not due {place}, {when}");
                (Kind::Conformance, "extra", summary)
            }
            Fault::Stray => {
                let summary = text!("a {queue} that was never posted completed {place}, {when}");
                (Kind::Conformance, "stray", summary)
            }
            Fault::Skipped(count) => {
                facts.set("skipped", count)?;
                let summary =
                    text!("a {queue} completed before {count} earlier ones {place}, {when}");
                (Kind::LostCompletion, "skipped", summary)
            }
            Fault::Length(sent) => {
                let bytes = completion.bytes;
                let summary = text!("a message of {sent} bytes arrived as {bytes} {place}, {when}");
                (Kind::Data, "length", summary)
            }
            Fault::Corrupt(Damage {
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
