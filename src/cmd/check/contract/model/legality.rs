// SPDX-License-Identifier: GPL-2.0

//! Which requests a driver must accept, and which steps have a result that the model can predict.

use super::{pending::Queue, MrState, QpModel};
use crate::{
    cmd::check::contract::{
        layout, BadKey, End, Model, Opcode, Region, Retries, Step, WrSpec, MAX_REQUESTS,
    },
    ib::types::{CqKind, Expect, QpState, QpType},
};

/// What the specification says of posting a request. A later variant outranks an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Legality {
    /// It must be accepted, if there is room.
    Valid,
    /// It may be refused. If it is accepted, it is like any other.
    Optional,
    /// It may be refused. If it is accepted, it must complete once, with any status.
    Undefined,
    /// Its QP is not in a state that allows it.
    WrongState,
}

impl Model {
    fn supports(&self, op: Opcode) -> bool {
        let profile = &self.profile;
        let qp_type = self.setup.qp_type;
        let reliable = qp_type == QpType::Rc;
        match op {
            Opcode::Send | Opcode::Receive => true,
            Opcode::SendImm => !profile.iwarp,
            Opcode::Write => qp_type != QpType::Ud,
            Opcode::WriteImm => qp_type != QpType::Ud && !profile.iwarp,
            Opcode::Read => reliable && profile.read_sge > 0,
            Opcode::ReadInv => profile.iwarp && !profile.is_process,
            Opcode::SendInv if profile.is_process => reliable && profile.has_window,
            Opcode::SendInv | Opcode::Invalidate => reliable && profile.regions,
            Opcode::Register => {
                profile.regions
                    && (reliable || qp_type == QpType::Uc && profile.driver.registers_on_uc)
            }
            Opcode::CompareSwap | Opcode::FetchAdd => reliable && profile.atomics,
            _ => false,
        }
    }

    pub(super) fn legality(&self, end: End, request: &WrSpec) -> Legality {
        let profile = &self.profile;
        let queues = &profile.queues;
        let WrSpec {
            op, bytes, sges, ..
        } = *request;
        let state = self.state(end);
        if op == Opcode::Receive {
            let uses_srq = end == End::B && self.setup.srq;
            let is_empty_on_iwarp = sges == 0 && profile.iwarp && !uses_srq;
            return if state == QpState::Reset && !uses_srq {
                Legality::WrongState
            } else if sges > queues.recv_sge || is_empty_on_iwarp {
                Legality::Optional
            } else {
                Legality::Valid
            };
        }
        let max_sges = match op {
            _ if op.is_read() => profile.read_sge.min(queues.send_sge),
            _ if op.is_atomic() => 1,
            _ => queues.send_sge,
        };
        let is_valid = |region| matches!(self.mr_state(region), MrState::Valid(_));
        let gathers = op.is_send() || op.is_write();
        let undefined = [
            !self.supports(op) || sges > max_sges,
            request.inline && (bytes > queues.inline || !gathers),
            self.setup.qp_type == QpType::Ud && bytes > profile.mtu,
            op.is_atomic() && bytes != 8,
            op == Opcode::Register && is_valid(request.region),
            op == Opcode::Invalidate && !is_valid(request.region),
            op == Opcode::SendInv && (!is_valid(Region::Remote) || self.setup.other_pd),
            (op.is_local() || op == Opcode::SendInv)
                && !request.bad_key.is_legal()
                && !request.bad_key.is_local(),
            op == Opcode::ReadInv && !is_valid(Region::Local),
            // iWARP reads into exactly one range of an MR, and may check the key of an empty write.
            profile.iwarp && op.is_read() && (bytes == 0 || !request.via_mr),
            profile.iwarp && op.is_write() && bytes == 0 && !self.has_remote_access(request),
        ];
        let optional = [
            request.checksum,
            self.may_refuse_read(*request),
            request.inline && bytes == 0,
            op == Opcode::Register && self.setup.qp_type == QpType::Uc,
            // A driver may notice a bad key when the request is posted.
            !request.bad_key.is_legal(),
        ];
        if state < QpState::Rts {
            Legality::WrongState
        } else if undefined.contains(&true) {
            Legality::Undefined
        } else if optional.contains(&true) {
            Legality::Optional
        } else {
            Legality::Valid
        }
    }

    /// Tells whether `queue` certainly has a free slot.
    pub(super) fn has_room(&self, queue: Queue) -> bool {
        let queues = &self.profile.queues;
        let depth = if queue == Queue::Sends {
            queues.send_wr
        } else {
            queues.recv_wr
        };
        self.wrs.outstanding(queue) < depth
    }

    /// Tells whether the QP of `end` accepts packets.
    pub(super) fn is_ready(&self, end: End) -> bool {
        let qp = self.qp(end);
        !qp.failing && matches!(qp.state, QpState::Rtr | QpState::Rts | QpState::Sqd)
    }

    /// Tells whether a request can be laid out, and makes sense on this device.
    fn can_describe(&self, end: End, request: &WrSpec) -> bool {
        let profile = &self.profile;
        let WrSpec {
            op,
            bytes,
            sges,
            bad_key,
            ..
        } = *request;
        let is_datagram = self.setup.qp_type == QpType::Ud;
        let bad_key_applies = match bad_key {
            BadKey::None => true,
            BadKey::WrongLkey | BadKey::LocalPast => bytes > 0 && !request.inline,
            BadKey::WrongQkey => is_datagram,
            BadKey::WrongRkey | BadKey::StaleRkey => {
                op.is_remote() || op == Opcode::SendInv || op == Opcode::Invalidate
            }
            BadKey::Misaligned => op.is_atomic(),
            BadKey::Tail => op.is_remote() && bytes <= layout::MAX_BYTES_TAIL,
            // iWARP checks each segment as it comes.
            _ => op.is_remote() && bytes <= 256,
        };
        let needs_mr = request.via_mr || op.is_remote() || op.is_local() || op == Opcode::SendInv;
        [
            end == End::A || op == Opcode::Receive,
            bytes <= layout::MAX_BYTES + layout::GRH && sges as usize <= layout::MAX_SGES,
            (sges > 0) == (bytes > 0) && sges <= bytes || sges > 0 && self.may_post_empty_sges(),
            // The entries of an inline request hold CPU addresses, which an adapter that ignores
            // the flag would use for DMA.
            !request.inline
                || profile.driver.uses_cpu_addresses
                || profile.queues.inline > 0 && !op.scatters(),
            bad_key_applies,
            self.supports(op) || self.setup.any_opcode,
            !needs_mr || profile.regions && !self.mr_states.contains(&MrState::Unknown),
            op != Opcode::Register || !request.unsignalled && self.supports(op),
            !request.unsignalled || !self.setup.cq.is_pooled(),
            op != Opcode::ReadInv || request.via_mr || !profile.iwarp,
        ]
        .into_iter()
        .all(|holds| holds)
    }

    /// Tells whether a process can now change an MR as `request` says, with nothing using it.
    fn can_call_registration_verb(&self, request: &WrSpec) -> bool {
        let is_valid = matches!(self.mr_state(request.region), MrState::Valid(_));
        // Binding a window takes a QP that can send.
        let is_ready = |qp: &QpModel| qp.state == QpState::Rts && !qp.failing;
        self.qps.iter().all(is_ready)
            && !self.is_pipelining
            && self.wrs.first_waiting(Queue::Sends).is_none()
            && (is_valid || request.op == Opcode::Register)
    }

    /// Tells whether the result of posting `request` can be predicted. `next_receive` is a receive
    /// that will be posted before it.
    fn can_post(&self, end: End, request: &WrSpec, next_receive: Option<WrSpec>) -> bool {
        if self.profile.is_process && request.op.is_local() {
            return self.can_call_registration_verb(request);
        }
        let qp = self.qp(end);
        let legality = self.legality(end, request);
        let queue = Queue::of(end, request.op);
        let is_plain = legality <= Legality::Optional
            && request.bad_key.is_legal()
            && self.has_valid_keys(request);
        if !self.can_describe(end, request)
            || !(self.setup.misuse || is_plain && self.has_room(queue))
        {
            return false;
        }
        if queue == Queue::Receives(End::B) && self.setup.srq {
            return self.qps.iter().all(|qp| !qp.failing) && self.state(End::B) != QpState::Error;
        }
        if qp.failing || qp.state == QpState::Error {
            return qp.state == QpState::Error;
        }
        if queue != Queue::Sends || legality == Legality::WrongState {
            return true;
        }

        // What a request does to an MR, or where it fails, can be predicted only if it
        // executes at once.
        let receive = self
            .wrs
            .first_waiting(Queue::Receives(End::B))
            .map(|(_, wr)| wr.request)
            .or(next_receive);
        let lacks_receive = request.op.consumes_receive() && receive.is_none();
        let is_too_long =
            receive.is_some_and(|receive| receive.bytes < self.receive_bytes_needed(request));
        let executes_at_once =
            qp.state == QpState::Rts && self.wrs.first_waiting(queue).is_none() && !lacks_receive;
        let reliable = self.setup.qp_type == QpType::Rc && !self.profile.iwarp;
        match self.setup.retries {
            _ if self.qp(End::B).failing || is_too_long && !self.setup.misuse => false,
            Retries::OneRetry => is_plain && (request.op.is_local() || !self.is_ready(End::B)),
            _ if request.op.changes_mr() => {
                executes_at_once && !self.in_flight && self.is_ready(End::B)
            }
            _ if !is_plain => executes_at_once && self.is_ready(End::B),
            // A message that is in flight may consume a receive that is posted after it.
            _ => {
                reliable
                    || executes_at_once && self.is_ready(End::B)
                    || !self.is_pipelining && self.setup.misuse
            }
        }
    }

    /// Tells whether the result of modifying the QP of `end` can be predicted.
    fn can_modify(&self, end: End, to: QpState) -> bool {
        let qp = self.qp(end);
        let is_quiescent = !self.is_pipelining && !qp.failing;
        match to {
            QpState::Error => true,
            _ if self.profile.iwarp || qp.state.expect(to) == Expect::Refuse => false,
            QpState::Reset => !self.is_pipelining,
            QpState::Init if qp.state == QpState::Reset => {
                let is_srq_known = !self.setup.srq
                    || self.wrs.outstanding(Queue::Receives(End::B))
                        == self.wrs.waiting(Queue::Receives(End::B));
                is_quiescent
                    && is_srq_known
                    && self.qps.iter().all(|qp| !qp.has_used_psns && !qp.failing)
            }
            QpState::Sqd if !self.profile.driver.supports_sqd && !self.setup.misuse => false,
            // A send that waits for a receive would never drain.
            QpState::Sqd => {
                is_quiescent && end == End::A && self.wrs.first_waiting(Queue::Sends).is_none()
            }
            QpState::Rts if qp.state == QpState::Sqd => {
                is_quiescent
                    && (self.setup.strict || self.wrs.first_waiting(Queue::Sends).is_none())
            }
            _ => is_quiescent,
        }
    }

    /// Tells whether the QP of `end` meets the conditions of `ib_drain_qp`.
    fn can_drain(&self, end: End) -> bool {
        let state = self.state(end);
        // The core waits for the last-WQE event, which iWARP does not have.
        let has_last_wqe = state == QpState::Error && !self.profile.iwarp && !self.is_pipelining;
        self.setup.cq != CqKind::Created
            && self.setup.qp_type == QpType::Rc
            && state != QpState::Reset
            && self.queues(end).all(|queue| self.has_room(queue))
            && (end == End::A || !self.setup.srq || has_last_wqe)
    }

    /// Tells whether `step` can be taken now with a result that can be judged.
    pub(crate) fn can_predict(&self, step: &Step) -> bool {
        let is_quiescent = !self.is_pipelining && self.qps.iter().all(|qp| !qp.failing);
        let has_room = self.wrs.len() + 3 <= MAX_REQUESTS;
        match *step {
            Step::Post(end, request) => has_room && self.can_post(end, &request, None),
            Step::Deliver(request) => {
                has_room
                    && request.op != Opcode::Receive
                    && self.can_post(End::A, &request, self.receive_for(&request))
            }
            Step::PostInList(end, request) => {
                let queue = Queue::of(end, request.op);
                let has_receives =
                    queue != Queue::Sends || self.wrs.waiting(Queue::Receives(End::B)) >= 3;
                let mut list = Self::list(request).into_iter();
                has_room
                    && is_quiescent
                    && has_receives
                    && !request.op.changes_mr()
                    && (self.setup.misuse
                        || self.wrs.outstanding(queue) + 3
                            <= self.profile.queues.send_wr.min(self.profile.queues.recv_wr))
                    && list.all(|request| self.can_post(end, &request, None))
            }
            Step::Modify(end, to) => self.can_modify(end, to),
            Step::Drain(end) => self.can_drain(end),
            Step::Arm(..) if self.setup.cq != CqKind::Created => false,
            // An unsignalled request may be flushed at any time.
            Step::Arm(..) => {
                let is_healthy = self.qps.iter().all(|qp| qp.state != QpState::Error);
                is_quiescent && (is_healthy || self.wrs.outstanding(Queue::Sends) == 0)
            }
            Step::Rearm(end) => {
                self.is_pipelining && self.qp(end).cq_notify.has_queued_completion()
            }
            Step::Deregister(region) => {
                let is_idle = self.wrs.first_waiting(Queue::Sends).is_none();
                is_quiescent
                    && is_idle
                    && self.profile.regions
                    && self.mr_state(region) != MrState::Deregistered
 // No MR can be freed while a registration may be queued.
 && !self.mr_states.contains(&MrState::Unknown)
            }
            Step::SetSrqLimit(limit) => {
                self.setup.srq
                    && is_quiescent
                    && (self.setup.misuse || limit < self.profile.queues.recv_wr)
            }
            Step::ResizeSrq(requests) => {
                let fits = requests >= self.wrs.waiting(Queue::Receives(End::B)).max(1);
                self.setup.srq && is_quiescent && (self.setup.misuse || fits)
            }
            Step::Pipeline => !self.is_pipelining,
            Step::Wait => self.is_pipelining,
            Step::Destroy => true,
        }
    }
}
