// SPDX-License-Identifier: GPL-2.0

//! The requests of a trial, and the completion that each may or must get.

use super::Legality;
use crate::{
    cmd::check::contract::{layout, End, Opcode, Request, Rule, Violation, MAX_REQUESTS},
    ib::types::{QpType, Status},
};
use kernel::prelude::*;

/// A set of statuses, with a bit for each.
pub(super) type Statuses = u32;

pub(super) const SUCCESS: Statuses = 1;
pub(super) const FLUSH: Statuses = 1 << 5;
/// `REM_INV_REQ_ERR`, `REM_ACCESS_ERR` and `REM_OP_ERR`.
pub(super) const REMOTE: Statuses = 0b111 << 9;
pub(super) const RETRY_EXCEEDED: Statuses = 1 << 12;
pub(super) const RNR_EXCEEDED: Statuses = 1 << 13;
/// Every error of `enum ib_wc_status`.
pub(super) const ERRORS: Statuses = (1 << 22) - 2;
pub(super) const ANY: Statuses = SUCCESS | ERRORS;

/// A work completion, in the terms of a trial.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Outcome {
    /// The identifier of its request, if it looks like one.
    pub(crate) id: Option<usize>,
    /// How the request ended.
    pub(crate) status: Status,
    /// Whether it names the QP of its CQ. The rest mean nothing after an error.
    pub(crate) names_qp: bool,
    /// The plainest request that its opcode stands for. For a receive that a write took, that is
    /// [`Opcode::WriteImm`].
    pub(crate) op: Option<Opcode>,
    /// Its `byte_len`.
    pub(crate) bytes: u32,
    /// Its immediate data, if its flags say that it has any.
    pub(crate) immediate: Option<u32>,
    /// If its flags say that a key was invalidated, whether that is the remote MR's.
    pub(crate) invalidated: Option<bool>,
    /// Whether its `src_qp` is the requester.
    pub(crate) from_requester: bool,
}

/// A work queue. B never sends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Queue {
    Sends,
    Receives(End),
}

impl Queue {
    pub(super) fn of(end: End, op: Opcode) -> Self {
        match op {
            Opcode::Receive => Self::Receives(end),
            _ => Self::Sends,
        }
    }

    fn end(self) -> End {
        match self {
            Self::Sends => End::A,
            Self::Receives(end) => end,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Refused,
    /// Something holds it back.
    Waiting,
    /// It was carried out, or given up.
    Started,
    /// A later one has completed, so this one no longer can.
    Passed,
    Completed,
}

#[derive(Clone, Copy)]
pub(super) struct PendingWr {
    pub(super) request: Request,
    pub(super) legality: Legality,
    queue: Queue,
    stage: Stage,
    allowed: Statuses,
    required: bool,
    /// Whether it must complete once its queue is flushed.
    at_flush: bool,
    /// For a receive, the request that took it.
    taker: Option<(usize, Request)>,
}

impl PendingWr {
    fn is_open(&self, queue: Queue) -> bool {
        self.queue == queue && matches!(self.stage, Stage::Waiting | Stage::Started)
    }

    fn check_status(&self, status: Status) -> Result<(), Rule> {
        let is_success = status == Status::SUCCESS;
        match self.stage {
            Stage::Refused => Err(Rule::Revived(status)),
            Stage::Completed => Err(Rule::Twice(status)),
            Stage::Passed => Err(Rule::Disordered),
            _ if self
                .allowed
                .checked_shr(status.0)
                .is_some_and(|it| it & 1 == 1) =>
            {
                Ok(())
            }
            Stage::Waiting => Err(Rule::Early(status)),
            _ if is_success && !self.at_flush && self.request.unsignalled => Err(Rule::Unasked),
            _ if is_success => Err(Rule::Succeeded),
            _ if self.allowed & SUCCESS != 0 || self.allowed == 0 => Err(Rule::Failed(status)),
            _ => Err(Rule::Misreported(status)),
        }
    }

    /// Returns the field of a successful completion that is wrong, if one is.
    fn wrong_field(&self, outcome: &Outcome, qp_type: QpType) -> Option<&'static str> {
        let Some((id, taker)) = self.taker else {
            let op = match self.request.op {
                _ if self.legality == Legality::Dubious => return None,
                op if op.is_send() => Opcode::Send,
                op if op.is_write() => Opcode::Write,
                op if op.is_read() => Opcode::Read,
                Opcode::Receive => return None,
                op => op,
            };
            return (outcome.op != Some(op)).then_some("opcode");
        };
        let is_datagram = qp_type == QpType::Ud;
        let op = if taker.op.is_write() {
            Opcode::WriteImm
        } else {
            Opcode::Receive
        };
        let immediate =
            matches!(taker.op, Opcode::SendImm | Opcode::WriteImm).then(|| layout::immediate(id));
        let fields = [
            (outcome.op == Some(op), "opcode"),
            (
                outcome.bytes == taker.bytes + layout::header(qp_type),
                "byte_len",
            ),
            (outcome.immediate == immediate, "immediate data"),
            (
                outcome.invalidated == (taker.op == Opcode::SendInv).then_some(true),
                "invalidated key",
            ),
            (outcome.from_requester || !is_datagram, "src_qp"),
        ];
        fields.iter().find(|it| !it.0).map(|it| it.1)
    }
}

/// Every request of a trial, by its identifier.
pub(super) struct Book(KVVec<PendingWr>);

impl Book {
    pub(super) fn new() -> Result<Self> {
        Ok(Self(KVVec::with_capacity(MAX_REQUESTS, GFP_KERNEL)?))
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    fn add(&mut self, queue: Queue, request: Request, legality: Legality, stage: Stage) -> usize {
        let owed = PendingWr {
            request,
            legality,
            queue,
            stage,
            allowed: 0,
            required: false,
            at_flush: true,
            taker: None,
        };
        // No request is admitted unless there is room.
        let _ = self.0.push_within_capacity(owed);
        self.len() - 1
    }

    pub(super) fn accept(&mut self, queue: Queue, request: Request, legality: Legality) -> usize {
        self.add(queue, request, legality, Stage::Waiting)
    }

    pub(super) fn refuse(&mut self, queue: Queue, request: Request) {
        self.add(queue, request, Legality::Valid, Stage::Refused);
    }

    fn change(&mut self, id: usize, change: impl FnOnce(&mut PendingWr)) {
        self.0.get_mut(id).map(change).unwrap_or_default();
    }

    /// Returns the first request of `queue` that is held back.
    pub(super) fn next(&self, queue: Queue) -> Option<(usize, PendingWr)> {
        let mut all = self.0.iter().copied().enumerate();
        all.find(|(_, it)| it.queue == queue && it.stage == Stage::Waiting)
    }

    /// Returns how many requests of `queue` are held back.
    pub(super) fn waiting(&self, queue: Queue) -> u32 {
        let open = self.0.iter().filter(|it| it.is_open(queue));
        open.filter(|it| it.stage == Stage::Waiting).count() as u32
    }

    /// Returns how many slots of `queue` may be in use.
    pub(super) fn open(&self, queue: Queue) -> u32 {
        self.0.iter().filter(|it| it.is_open(queue)).count() as u32
    }

    /// Returns the first request that must still complete.
    pub(super) fn due(&self) -> Option<Request> {
        let mut due = self
            .0
            .iter()
            .filter(|it| it.stage == Stage::Started && it.required);
        due.next().map(|it| it.request)
    }

    /// Lets request `id` complete with one of `allowed`.
    pub(super) fn start(&mut self, id: usize, allowed: Statuses, required: bool) {
        self.change(id, |it| {
            (it.stage, it.allowed, it.required) = (Stage::Started, allowed, required)
        });
    }

    /// Lets a request that is held back complete with one of `allowed`.
    pub(super) fn tolerate(&mut self, id: usize, allowed: Statuses) {
        self.change(id, |it| it.allowed = allowed);
    }

    pub(super) fn set_owed_at_flush(&mut self, id: usize, owed: bool) {
        self.change(id, |it| it.at_flush = owed);
    }

    pub(super) fn set_taker(&mut self, id: usize, taker: (usize, Request)) {
        self.change(id, |it| it.taker = Some(taker));
    }

    /// Lets all that is open in `queue`, and is not bound to succeed, complete with `allowed`.
    pub(super) fn abort(&mut self, queue: Queue, allowed: Statuses, required: bool) {
        for owed in self.0.iter_mut().filter(|it| it.is_open(queue)) {
            if !owed.required {
                owed.allowed |= allowed;
            }
            owed.stage = Stage::Started;
            owed.required |= required && owed.at_flush;
        }
    }

    /// Lets all that was started fail, and wait for a flush.
    pub(super) fn relax(&mut self) {
        for owed in self.0.iter_mut().filter(|it| it.stage == Stage::Started) {
            (owed.allowed, owed.required) = (owed.allowed | ERRORS, false);
        }
    }

    /// Notes that `queue` was reset. What it had completed by then may still be in the CQ.
    pub(super) fn discard(&mut self, queue: Queue) {
        for owed in self.0.iter_mut().filter(|it| it.is_open(queue)) {
            (owed.stage, owed.required, owed.at_flush) = (Stage::Started, false, false);
        }
    }

    /// Checks a completion from the CQ of `end`, and returns the queue of its request.
    pub(super) fn complete(
        &mut self,
        end: End,
        outcome: &Outcome,
        qp_type: QpType,
    ) -> Result<Queue, Violation> {
        let found = outcome
            .id
            .and_then(|id| self.0.get_mut(..=id)?.split_last_mut());
        let Some((owed, earlier)) = found.filter(|(owed, _)| owed.queue.end() == end) else {
            return Err(Rule::Stray(end, outcome.status).into());
        };
        let (request, queue) = (owed.request, owed.queue);
        let violation = |rule| Violation::of(request, rule);
        owed.check_status(outcome.status).map_err(violation)?;
        let field = match outcome.status {
            _ if !outcome.names_qp => Some("qp"),
            Status::SUCCESS => owed.wrong_field(outcome, qp_type),
            _ => None,
        };
        field.map_or(Ok(()), |field| Err(violation(Rule::Field(field))))?;
        owed.stage = Stage::Completed;

        for passed in earlier.iter_mut().filter(|it| it.is_open(queue)) {
            if passed.required || passed.stage == Stage::Waiting {
                return Err(Violation::of(passed.request, Rule::Overtaken));
            }
            passed.stage = Stage::Passed;
        }
        Ok(queue)
    }
}
