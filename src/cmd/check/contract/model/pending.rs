// SPDX-License-Identifier: GPL-2.0

//! The requests of a trial, and the completion that each may or must get.

use super::Legality;
use crate::{
    cmd::check::contract::{layout, End, Opcode, Rule, Violation, WrSpec, MAX_REQUESTS},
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
pub(crate) struct TrialCompletion {
    /// The identifier of its request, if it looks like one.
    pub(crate) id: Option<usize>,
    /// How the request ended.
    pub(crate) status: Status,
    /// Whether its `qp` is right. The fields that follow are undefined after an error.
    pub(crate) names_qp: bool,
    /// The basic request that its opcode stands for. For a receive that a write consumed, that is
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
enum WrState {
    Refused,
    /// It is blocked, as by a missing receive or an earlier request.
    Waiting,
    /// It was executed or aborted.
    Started,
    /// A later one has completed, so this one no longer can.
    Skipped,
    Completed,
}

/// A request that was posted, and the completion that it may or must get.
#[derive(Clone, Copy)]
pub(super) struct PendingWr {
    pub(super) request: WrSpec,
    pub(super) legality: Legality,
    queue: Queue,
    state: WrState,
    /// The statuses with which it may complete.
    allowed: Statuses,
    /// Whether it must complete.
    required: bool,
    /// Whether it must complete once its queue is flushed.
    required_at_flush: bool,
    /// For a receive, the request that consumed it, and its identifier.
    sender: Option<(usize, WrSpec)>,
}

impl PendingWr {
    fn is_outstanding(&self, queue: Queue) -> bool {
        self.queue == queue && matches!(self.state, WrState::Waiting | WrState::Started)
    }

    fn check_status(&self, status: Status) -> Result<(), Rule> {
        let is_success = status == Status::SUCCESS;
        // The status comes from the driver, so it may be too large to shift by.
        let status_bit = 1u32.checked_shl(status.0).unwrap_or(0);
        match self.state {
            WrState::Refused => Err(Rule::CompletedAfterRefusal(status)),
            WrState::Completed => Err(Rule::CompletedTwice(status)),
            WrState::Skipped => Err(Rule::OutOfOrder),
            _ if self.allowed & status_bit != 0 => Ok(()),
            WrState::Waiting => Err(Rule::CompletedEarly(status)),
            _ if is_success && !self.required_at_flush && self.request.unsignalled => {
                Err(Rule::UnsignalledSuccess)
            }
            _ if is_success => Err(Rule::Succeeded),
            _ if self.allowed & SUCCESS != 0 || self.allowed == 0 => Err(Rule::Failed(status)),
            _ => Err(Rule::WrongError(status)),
        }
    }

    /// Returns the field of a successful completion that is wrong, if one is.
    fn wrong_field(&self, completion: &TrialCompletion, qp_type: QpType) -> Option<&'static str> {
        let Some((id, sender)) = self.sender else {
            let op = match self.request.op {
                _ if self.legality == Legality::Undefined => return None,
                op if op.is_send() => Opcode::Send,
                op if op.is_write() => Opcode::Write,
                op if op.is_read() => Opcode::Read,
                Opcode::Receive => return None,
                op => op,
            };
            return (completion.op != Some(op)).then_some("opcode");
        };
        let is_datagram = qp_type == QpType::Ud;
        let op = if sender.op.is_write() {
            Opcode::WriteImm
        } else {
            Opcode::Receive
        };
        let immediate =
            matches!(sender.op, Opcode::SendImm | Opcode::WriteImm).then(|| layout::immediate(id));
        let fields = [
            (completion.op == Some(op), "opcode"),
            (
                completion.bytes == sender.bytes + layout::header(qp_type),
                "byte_len",
            ),
            (completion.immediate == immediate, "immediate data"),
            (
                completion.invalidated == (sender.op == Opcode::SendInv).then_some(true),
                "invalidated key",
            ),
            (completion.from_requester || !is_datagram, "src_qp"),
        ];
        fields
            .into_iter()
            .find_map(|(is_right, name)| (!is_right).then_some(name))
    }
}

/// Every request of a trial, by its identifier.
pub(super) struct PendingWrs {
    wrs: KVVec<PendingWr>,
}

impl PendingWrs {
    pub(super) fn new() -> Result<Self> {
        let wrs = KVVec::with_capacity(MAX_REQUESTS, GFP_KERNEL)?;
        Ok(Self { wrs })
    }

    pub(super) fn clear(&mut self) {
        self.wrs.clear();
    }

    pub(super) fn len(&self) -> usize {
        self.wrs.len()
    }

    fn add(&mut self, queue: Queue, request: WrSpec, legality: Legality, state: WrState) -> usize {
        let wr = PendingWr {
            request,
            legality,
            queue,
            state,
            allowed: 0,
            required: false,
            required_at_flush: true,
            sender: None,
        };
        // `Model::can_predict` allows no post unless there is room.
        let _ = self.wrs.push_within_capacity(wr);
        self.len() - 1
    }

    pub(super) fn accept(&mut self, queue: Queue, request: WrSpec, legality: Legality) -> usize {
        self.add(queue, request, legality, WrState::Waiting)
    }

    pub(super) fn refuse(&mut self, queue: Queue, request: WrSpec) {
        self.add(queue, request, Legality::Valid, WrState::Refused);
    }

    fn update(&mut self, id: usize, update: impl FnOnce(&mut PendingWr)) {
        self.wrs.get_mut(id).map(update).unwrap_or_default();
    }

    /// Returns the first request of `queue` that is blocked.
    pub(super) fn first_waiting(&self, queue: Queue) -> Option<(usize, PendingWr)> {
        let mut all = self.wrs.iter().copied().enumerate();
        all.find(|(_, wr)| wr.queue == queue && wr.state == WrState::Waiting)
    }

    /// Returns how many requests of `queue` are blocked.
    pub(super) fn waiting(&self, queue: Queue) -> u32 {
        let open = self.wrs.iter().filter(|wr| wr.is_outstanding(queue));
        open.filter(|wr| wr.state == WrState::Waiting).count() as u32
    }

    /// Returns how many slots of `queue` may be in use.
    pub(super) fn outstanding(&self, queue: Queue) -> u32 {
        self.wrs
            .iter()
            .filter(|wr| wr.is_outstanding(queue))
            .count() as u32
    }

    /// Returns the first request that must still complete on the CQ of one of `ends`.
    pub(super) fn first_required(&self, ends: &[End]) -> Option<WrSpec> {
        let is_required = |wr: &&PendingWr| {
            wr.state == WrState::Started && wr.required && ends.contains(&wr.queue.end())
        };
        self.wrs.iter().find(is_required).map(|wr| wr.request)
    }

    /// Lets request `id` complete with one of `allowed`.
    pub(super) fn start(&mut self, id: usize, allowed: Statuses, required: bool) {
        self.update(id, |wr| {
            wr.state = WrState::Started;
            wr.allowed = allowed;
            wr.required = required;
        });
    }

    /// Lets a request that is blocked complete with one of `allowed`.
    pub(super) fn allow_while_waiting(&mut self, id: usize, allowed: Statuses) {
        self.update(id, |wr| wr.allowed = allowed);
    }

    pub(super) fn set_required_at_flush(&mut self, id: usize, required: bool) {
        self.update(id, |wr| wr.required_at_flush = required);
    }

    pub(super) fn set_sender(&mut self, id: usize, sender: (usize, WrSpec)) {
        self.update(id, |wr| wr.sender = Some(sender));
    }

    /// Lets the outstanding requests of `queue` complete with `allowed` too, except those whose
    /// completion is already required.
    pub(super) fn abort(&mut self, queue: Queue, allowed: Statuses, required: bool) {
        for wr in self.wrs.iter_mut().filter(|wr| wr.is_outstanding(queue)) {
            if !wr.required {
                wr.allowed |= allowed;
            }
            wr.state = WrState::Started;
            wr.required |= required && wr.required_at_flush;
        }
    }

    /// Lets every started request fail, or not complete until it is flushed.
    pub(super) fn allow_errors(&mut self) {
        for wr in self
            .wrs
            .iter_mut()
            .filter(|wr| wr.state == WrState::Started)
        {
            wr.allowed |= ERRORS;
            wr.required = false;
        }
    }

    /// Notes that `queue` was reset. What it had completed by then may still be in the CQ.
    pub(super) fn discard(&mut self, queue: Queue) {
        for wr in self.wrs.iter_mut().filter(|wr| wr.is_outstanding(queue)) {
            wr.state = WrState::Started;
            wr.required = false;
            wr.required_at_flush = false;
        }
    }

    /// Checks a completion from the CQ of `end`, and returns the queue of its request.
    pub(super) fn complete(
        &mut self,
        end: End,
        completion: &TrialCompletion,
        qp_type: QpType,
    ) -> Result<Queue, Violation> {
        let found = completion
            .id
            .and_then(|id| self.wrs.get_mut(..=id)?.split_last_mut());
        let Some((wr, earlier)) = found.filter(|(wr, _)| wr.queue.end() == end) else {
            return Err(Rule::UnknownWrId(end, completion.status).into());
        };
        let PendingWr { request, queue, .. } = *wr;
        let violation = |rule| Violation::of(request, rule);
        wr.check_status(completion.status).map_err(violation)?;
        let field = match completion.status {
            _ if !completion.names_qp => Some("qp"),
            Status::SUCCESS => wr.wrong_field(completion, qp_type),
            _ => None,
        };
        field.map_or(Ok(()), |field| Err(violation(Rule::WrongField(field))))?;
        wr.state = WrState::Completed;

        // A queue completes in order, so no earlier request of it can complete after this one.
        for skipped in earlier.iter_mut().filter(|wr| wr.is_outstanding(queue)) {
            if skipped.required || skipped.state == WrState::Waiting {
                return Err(Violation::of(skipped.request, Rule::Overtaken));
            }
            skipped.state = WrState::Skipped;
        }
        Ok(queue)
    }
}
