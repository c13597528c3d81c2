// SPDX-License-Identifier: GPL-2.0

//! Executes requests in the model, by the rules of each transport and QP type.

use super::{
    pending::{
        PendingWr, Queue, Statuses, ANY, ERRORS, REMOTE, RETRY_EXCEEDED, RNR_EXCEEDED, SUCCESS,
    },
    states::Failure,
    Legality, MrState,
};
use crate::{
    cmd::check::contract::{
        layout, AccessFlags, BadKey, End, Model, Opcode, Region, Retries, WrSpec,
    },
    ib::types::{QpState, QpType},
};
use core::{cmp::Ordering, iter::once};

const RECEIVES: Queue = Queue::Receives(End::B);

/// What becomes of a send request.
enum ExpectedResult {
    /// It is blocked, and may fail meanwhile with one of these statuses.
    Waits(Statuses),
    Done,
    /// It fails at the requester, with one of these statuses.
    Local(Statuses),
    /// The responder rejects it. If a receive is the cause, this is its identifier.
    Rejected(Option<usize>),
    /// The specification does not say.
    Unknown,
}

impl Model {
    /// Tells whether the SGEs of `request` name memory that it may use.
    fn has_local_access(&self, request: &WrSpec) -> bool {
        let is_mapped = match self.mr_state(Region::Local) {
            _ if !request.via_mr || request.inline || request.bytes == 0 => true,
            MrState::Valid(access) => access != AccessFlags::ReadOnly || !request.op.scatters(),
            _ => false,
        };
        is_mapped && !request.bad_key.is_local()
    }

    /// Tells whether the responder lets `request` access its MR.
    pub(super) fn has_remote_access(&self, request: &WrSpec) -> bool {
        let MrState::Valid(access) = self.mr_state(Region::Remote) else {
            return false;
        };
        let is_allowed = match access {
            AccessFlags::All => true,
            AccessFlags::NoRead => !request.op.is_read(),
            AccessFlags::ReadOnly => request.op.is_read(),
            AccessFlags::NoAtomic => !request.op.is_atomic(),
        };
        is_allowed
            && request.bad_key.is_legal()
            && !self.setup.other_pd
            && !self.setup.no_remote_access
    }

    /// Tells whether all keys of `request` are valid.
    pub(super) fn has_valid_keys(&self, request: &WrSpec) -> bool {
        self.has_local_access(request)
            && (!request.op.is_remote() || self.has_remote_access(request))
    }

    /// Returns how much of a receive `request` fills.
    pub(super) fn receive_bytes_needed(&self, request: &WrSpec) -> u32 {
        u32::from(request.op.is_send()) * (request.bytes + layout::header(self.setup.qp_type))
    }

    /// Predicts what becomes of the send request `wr`, if it is executed now.
    fn expected_result(&self, wr: &PendingWr) -> ExpectedResult {
        let request = &wr.request;
        let op = request.op;
        let retries = self.setup.retries;
        let retransmits = self.setup.qp_type == QpType::Rc && !self.profile.iwarp;
        if wr.legality == Legality::Undefined {
            return ExpectedResult::Unknown;
        }
        if op.is_local() {
            return ExpectedResult::Done;
        }
        if !self.has_local_access(request) {
            return ExpectedResult::Local(ERRORS);
        }
        if !self.is_ready(End::B) {
            return match retries {
                Retries::OneRetry => ExpectedResult::Local(RETRY_EXCEEDED),
                _ if retransmits => ExpectedResult::Waits(RETRY_EXCEEDED),
                _ => ExpectedResult::Rejected(None),
            };
        }
        // InfiniBand checks neither the key nor the address of an empty READ or WRITE.
        let is_unchecked = request.bytes == 0 && !self.setup.no_remote_access;
        let is_denied = op.is_remote() && !is_unchecked && !self.has_remote_access(request);
        if is_denied || request.bad_key == BadKey::WrongQkey {
            return ExpectedResult::Rejected(None);
        }
        if !op.consumes_receive() {
            return ExpectedResult::Done;
        }
        let Some((
            id,
            PendingWr {
                request: receive, ..
            },
        )) = self.wrs.first_waiting(RECEIVES)
        else {
            return match retries {
                _ if !retransmits => ExpectedResult::Rejected(None),
                Retries::OneRnrRetry => ExpectedResult::Local(RNR_EXCEEDED),
                _ => ExpectedResult::Waits(0),
            };
        };
        let is_in_other_pd = receive.via_mr && self.setup.other_pd;
        let is_writable = self.has_local_access(&receive) && !is_in_other_pd;
        match self.receive_bytes_needed(request).cmp(&receive.bytes) {
            Ordering::Greater => ExpectedResult::Rejected(Some(id)),
            _ if is_writable => ExpectedResult::Done,
            // A driver may check an SGE only as far as it uses it, and so miss the bad part.
            Ordering::Less => ExpectedResult::Unknown,
            Ordering::Equal => ExpectedResult::Rejected(Some(id)),
        }
    }

    /// Executes the send requests that nothing blocks.
    pub(super) fn advance(&mut self) {
        while self.state(End::A) == QpState::Rts {
            let Some((id, wr)) = self.wrs.first_waiting(Queue::Sends) else {
                return;
            };
            self.qps.iter_mut().for_each(|qp| qp.has_used_psns = true);
            match self.expected_result(&wr) {
                ExpectedResult::Waits(allowed) => {
                    // Only the last packet needs a receive, so the earlier ones may be written.
                    if wr.request.op == Opcode::WriteImm {
                        self.shadow.allow_any(layout::target(id, &wr.request));
                    }
                    return self.wrs.allow_while_waiting(id, allowed);
                }
                ExpectedResult::Done => self.execute(id, &wr.request),
                expected => self.execute_failure(id, &wr.request, &expected),
            }
        }
    }

    /// Expects request `id` to succeed.
    fn succeed(&mut self, id: usize, request: &WrSpec) {
        let is_signalled = !request.unsignalled || self.setup.signal_all;
        self.wrs
            .start(id, SUCCESS * u32::from(is_signalled), is_signalled);
        self.wrs.set_required_at_flush(id, is_signalled);
        if is_signalled {
            self.expect_completion(End::A, Some(false));
        }
        // Only the acknowledgement of InfiniBand's RC says that the responder has the data.
        let reliable = self.setup.qp_type == QpType::Rc;
        self.may_write_late |= !is_signalled || self.profile.iwarp || !reliable;
        // On iWARP, the response to a READ confirms every request before it.
        let is_answered = !self.profile.iwarp || request.op.is_read();
        self.unconfirmed = reliable && !(is_signalled && is_answered);
    }

    /// Applies the effects of request `id`, which succeeds, to the MRs, the memory and a receive.
    fn execute(&mut self, id: usize, request: &WrSpec) {
        let op = request.op;
        let entries = layout::entries(id, request);
        let target = layout::target(id, request);
        // A READ may see what a later request writes, unless that one is fenced.
        if self.read_in_flight && !request.fence && (op.is_write() || op.is_atomic()) {
            self.shadow.allow_any_everywhere();
        }
        self.succeed(id, request);
        self.in_flight = true;
        self.read_in_flight |= op.is_read() || op.is_atomic();

        match op {
            Opcode::Register => {
                self.mr_states[request.region as usize] = MrState::Valid(request.access)
            }
            Opcode::Invalidate => self.mr_states[request.region as usize] = MrState::Invalid,
            Opcode::SendInv => self.mr_states[Region::Remote as usize] = MrState::Invalid,
            Opcode::ReadInv => self.mr_states[Region::Local as usize] = MrState::Invalid,
            _ => (),
        }
        if op.is_write() {
            self.shadow.copy(entries.clone(), once(target), 0);
        } else if op.is_remote() {
            self.shadow.copy(once(target), entries.clone(), 0);
        }
        self.shadow.change_word(|byte| match op {
            Opcode::CompareSwap if byte == layout::FIRST => layout::SWAPPED,
            Opcode::FetchAdd => byte.wrapping_add(layout::ADDED),
            _ => byte,
        });

        if let Some((receive, wr)) = self
            .wrs
            .first_waiting(RECEIVES)
            .filter(|_| op.consumes_receive())
        {
            if op.is_send() {
                let buffers = layout::entries(receive, &wr.request);
                let header = layout::header(self.setup.qp_type);
                self.shadow.copy(entries, buffers, header as usize);
            }
            self.wrs.start(receive, SUCCESS, true);
            self.wrs.set_sender(receive, (id, *request));
            self.expect_completion(End::B, Some(request.solicited));
            self.srq_limit
                .on_receive_consumed(self.wrs.waiting(RECEIVES));
        }
    }

    /// Returns where `request` fails, if the specification says.
    fn failure(&self, request: &WrSpec, expected: &ExpectedResult) -> Option<Failure> {
        let needed = self.receive_bytes_needed(request);
        let receive = self.wrs.first_waiting(RECEIVES).map(|(_, wr)| wr.request);
        match (expected, receive) {
            // The state of a responder that has failed is not known.
            _ if self.qp(End::B).failing => None,
            (ExpectedResult::Local(_), _) => Some(Failure::AtRequester),
            (ExpectedResult::Rejected(None), _) => Some(Failure::Refused),
            (ExpectedResult::Rejected(_), Some(receive))
                if needed > receive.bytes && self.has_local_access(&receive) =>
            {
                Some(Failure::TooLong)
            }
            (ExpectedResult::Rejected(_), _) => Some(Failure::BadReceive),
            _ => None,
        }
    }

    /// Applies the effects of request `id`, which fails and so ends the connection.
    fn execute_failure(&mut self, id: usize, request: &WrSpec, expected: &ExpectedResult) {
        let iwarp = self.profile.iwarp;
        let reliable = self.setup.qp_type == QpType::Rc;
        let was_in_flight = self.in_flight;
        if let Some(failure) = self.failure(request, expected).filter(|_| !was_in_flight) {
            self.expect_states(failure);
        }
        // Keeps the request from looking blocked to `abort_in_flight`.
        self.wrs.start(id, 0, false);
        if was_in_flight {
            self.abort_in_flight();
        }
        // The failure is waited for, or a later step could flush the request first.
        self.is_pipelining = false;
        self.srq_limit.allow_unpredicted();
        let is_signalled = !request.unsignalled || self.setup.signal_all;
        let (allowed, required) = match *expected {
            ExpectedResult::Local(allowed) => (allowed, true),
            // The requester is not told, or only after its request has completed.
            ExpectedResult::Rejected(_) if !reliable => (SUCCESS, is_signalled),
            ExpectedResult::Rejected(_) if iwarp && request.op.is_read() => (ERRORS, true),
            ExpectedResult::Rejected(_) if !iwarp => (REMOTE, true),
            _ => (ANY, is_signalled),
        };
        let abort_statuses = if was_in_flight { ERRORS } else { 0 };
        self.wrs.start(id, allowed | abort_statuses, required);
        self.wrs.set_required_at_flush(id, required);
        self.in_flight = true;

        // A request may have written some data before it failed, but only where its keys are valid.
        let taken = self
            .wrs
            .first_waiting(RECEIVES)
            .filter(|_| request.op.consumes_receive());
        if matches!(expected, ExpectedResult::Unknown) {
            self.shadow.allow_any_everywhere();
            self.mr_states = [MrState::Unknown; 2];
            self.wrs.abort(RECEIVES, ANY, false);
        } else if let Some((receive, wr)) = taken {
            if self.has_local_access(&wr.request) {
                layout::entries(receive, &wr.request)
                    .for_each(|range| self.shadow.allow_any(range));
            }
            let is_cause = matches!(*expected, ExpectedResult::Rejected(Some(_)));
            self.wrs.start(receive, ERRORS, is_cause && reliable);
        }
        if request.op.is_remote()
            && self.has_remote_access(&request.with_bad_key(BadKey::None))
            && (request.bad_key.is_legal() || request.bad_key.is_local())
        {
            self.shadow.allow_any(layout::target(id, request));
        }

        // An error ends an RC QP. On iWARP the responder ends both, but a QP that fails while it
        // sends a request or a READ response leaves the flush to its consumer.
        let ends_qp = match expected {
            ExpectedResult::Rejected(_) => reliable,
            ExpectedResult::Local(_) => reliable && !iwarp,
            _ => false,
        };
        self.fail(End::A, ends_qp);
        self.fail(End::B, ends_qp && iwarp && !request.op.is_read());
        if ends_qp && !iwarp {
            self.qp_mut(End::A).state = QpState::Error;
        }
    }
}
