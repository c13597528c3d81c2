// SPDX-License-Identifier: GPL-2.0

//! Which requests a driver must take, and which steps the model can follow.

use super::{pending::Queue, MrState};
use crate::{
    cmd::check::contract::{
        layout, BadKey, End, Model, Opcode, Region, Request, Retries, Step, MAX_REQUESTS,
    },
    ib::types::{Expect, QpState, QpType},
};

/// What the rules say of posting a request. A later variant outranks an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Legality {
    /// It must be taken, if there is room.
    Valid,
    /// It may be refused. If it is taken, it is like any other.
    Optional,
    /// It may be refused. If it is taken, it must complete once, in any way.
    Dubious,
    /// Its QP is not ready for it.
    Untimely,
}

impl Model {
    fn supports(&self, op: Opcode) -> bool {
        let (profile, qp_type) = (&self.profile, self.setup.qp_type);
        let reliable = qp_type == QpType::Rc;
        match op {
            Opcode::Send | Opcode::Receive => true,
            Opcode::SendImm => !profile.iwarp,
            Opcode::Write => qp_type != QpType::Ud,
            Opcode::WriteImm => qp_type != QpType::Ud && !profile.iwarp,
            Opcode::Read => reliable && profile.read_sge > 0,
            Opcode::ReadInv => profile.iwarp,
            Opcode::SendInv | Opcode::Invalidate => reliable && profile.regions,
            Opcode::Register => {
                profile.regions
                    && (reliable || qp_type == QpType::Uc && profile.driver.registers_on_uc)
            }
            Opcode::CompareSwap | Opcode::FetchAdd => reliable && profile.atomics,
            _ => false,
        }
    }

    pub(super) fn legality(&self, end: End, request: &Request) -> Legality {
        let (profile, queues) = (&self.profile, &self.profile.queues);
        let Request {
            op, bytes, sges, ..
        } = *request;
        let state = self.state(end);
        if op == Opcode::Receive {
            return match () {
                () if end == End::B && self.setup.srq && sges <= queues.recv_sge => Legality::Valid,
                () if end == End::B && self.setup.srq => Legality::Optional,
                () if state == QpState::Reset => Legality::Untimely,
                () if sges > queues.recv_sge || sges == 0 && profile.iwarp => Legality::Optional,
                () => Legality::Valid,
            };
        }
        let most_sges = match op {
            _ if op.is_read() => profile.read_sge.min(queues.send_sge),
            _ if op.is_atomic() => 1,
            _ => queues.send_sge,
        };
        let is_valid = |region| matches!(self.life(region), MrState::Valid(_));
        let gathers = op.is_send() || op.is_write();
        let dubious = [
            !self.supports(op) || sges > most_sges,
            request.inline && (bytes > queues.inline || !gathers),
            self.setup.qp_type == QpType::Ud && bytes > profile.mtu,
            op.is_atomic() && bytes != 8,
            op == Opcode::Register && is_valid(request.region),
            op == Opcode::Invalidate && !is_valid(request.region),
            op == Opcode::SendInv && (!is_valid(Region::Remote) || self.setup.stranger),
            (op.is_local() || op == Opcode::SendInv)
                && !request.twist.is_legal()
                && !request.twist.is_local(),
            op == Opcode::ReadInv && !is_valid(Region::Local),
            // iWARP reads into exactly one range of an MR, and may check the key of an empty write.
            profile.iwarp && op.is_read() && (bytes == 0 || !request.via_mr),
            profile.iwarp && op.is_write() && bytes == 0 && !self.reaches(request),
        ];
        let optional = [
            request.checksum,
            self.may_refuse_read(*request),
            request.inline && bytes == 0,
            op == Opcode::Register && self.setup.qp_type == QpType::Uc,
            // A request that is invalid may be found out early.
            !request.twist.is_legal(),
        ];
        match () {
            () if state < QpState::Rts => Legality::Untimely,
            () if dubious.contains(&true) => Legality::Dubious,
            () if optional.contains(&true) => Legality::Optional,
            () => Legality::Valid,
        }
    }

    pub(super) fn has_room(&self, queue: Queue) -> bool {
        let queues = &self.profile.queues;
        let depth = if queue == Queue::Sends {
            queues.send_wr
        } else {
            queues.recv_wr
        };
        self.book.open(queue) < depth
    }

    /// Tells whether the QP of `end` takes packets.
    pub(super) fn is_ready(&self, end: End) -> bool {
        let side = self.side(end);
        !side.failing && matches!(side.state, QpState::Rtr | QpState::Rts | QpState::Sqd)
    }

    /// Tells whether a request can be laid out, and makes sense on this device.
    fn can_describe(&self, end: End, request: &Request) -> bool {
        let (
            profile,
            Request {
                op,
                bytes,
                sges,
                twist,
                ..
            },
        ) = (&self.profile, *request);
        let is_datagram = self.setup.qp_type == QpType::Ud;
        let twist_applies = match twist {
            BadKey::None => true,
            BadKey::WrongLkey | BadKey::LocalPast => bytes > 0 && !request.inline,
            BadKey::WrongQkey => is_datagram,
            BadKey::WrongRkey | BadKey::StaleRkey => {
                op.is_remote() || op == Opcode::SendInv || op == Opcode::Invalidate
            }
            BadKey::Misaligned => op.is_atomic(),
            BadKey::Tail => op.is_remote() && bytes <= layout::LONGEST_TAIL,
            // iWARP checks each segment as it comes.
            _ => op.is_remote() && bytes <= 256,
        };
        let needs_mr = request.via_mr || op.is_remote() || op.is_local() || op == Opcode::SendInv;
        [
            end == End::A || op == Opcode::Receive,
            bytes <= layout::LONGEST + layout::GRH && sges as usize <= layout::MAX_SGES,
            (sges > 0) == (bytes > 0) && sges <= bytes || sges > 0 && self.may_post_empty_sges(),
            // The entries of an inline request hold CPU addresses, which an adapter that ignores
            // the flag would use for DMA.
            !request.inline
                || profile.driver.uses_cpu_addresses
                || profile.queues.inline > 0 && !op.scatters(),
            twist_applies,
            self.supports(op) || self.setup.any_opcode,
            !needs_mr || profile.regions && !self.lives.contains(&MrState::Unknown),
            op != Opcode::Register || !request.unsignalled && self.supports(op),
            op != Opcode::ReadInv || request.via_mr || !profile.iwarp,
        ]
        .iter()
        .all(|&it| it)
    }

    /// `coming` is a receive that is posted first.
    fn admits_post(&self, end: End, request: &Request, coming: Option<Request>) -> bool {
        let (side, legality) = (self.side(end), self.legality(end, request));
        let queue = Queue::of(end, request.op);
        let is_plain =
            legality <= Legality::Optional && request.twist.is_legal() && self.has_keys(request);
        if !self.can_describe(end, request)
            || !(self.setup.misuse || is_plain && self.has_room(queue))
        {
            return false;
        }
        if queue == Queue::Receives(End::B) && self.setup.srq {
            return self.sides.iter().all(|it| !it.failing) && self.state(End::B) != QpState::Error;
        }
        if side.failing || side.state == QpState::Error {
            return side.state == QpState::Error;
        }
        if queue != Queue::Sends || legality == Legality::Untimely {
            return true;
        }

        // What a request does to an MR, or where it fails, can be told only if it goes at once.
        let receive = self
            .book
            .next(Queue::Receives(End::B))
            .map(|(_, it)| it.request)
            .or(coming);
        let lacks_receive = request.op.consumes_receive() && receive.is_none();
        let is_too_long = receive.is_some_and(|it| it.bytes < self.needs(request));
        let goes = side.state == QpState::Rts && self.book.next(queue).is_none() && !lacks_receive;
        let reliable = self.setup.qp_type == QpType::Rc && !self.profile.iwarp;
        match self.setup.retries {
            _ if self.side(End::B).failing || is_too_long && !self.setup.misuse => false,
            Retries::FewForAnswers => is_plain && (request.op.is_local() || !self.is_ready(End::B)),
            _ if request.op.changes_mr() => goes && !self.in_flight && self.is_ready(End::B),
            _ if !is_plain => goes && self.is_ready(End::B),
            // A message that is on its way may meet a receive that is posted after it.
            _ => reliable || goes && self.is_ready(End::B) || !self.rushing && self.setup.misuse,
        }
    }

    fn admits_move(&self, end: End, to: QpState) -> bool {
        let side = self.side(end);
        let is_calm = !self.rushing && !side.failing;
        match to {
            QpState::Error => true,
            _ if self.profile.iwarp || side.state.expect(to) == Expect::Refuse => false,
            QpState::Reset => !self.rushing,
            QpState::Init if side.state == QpState::Reset => {
                let is_srq_known = !self.setup.srq
                    || self.book.open(Queue::Receives(End::B))
                        == self.book.waiting(Queue::Receives(End::B));
                is_calm && is_srq_known && self.sides.iter().all(|it| !it.spent && !it.failing)
            }
            QpState::Sqd if !self.profile.driver.supports_sqd && !self.setup.misuse => false,
            // A send that waits for a receive would never drain.
            QpState::Sqd => is_calm && end == End::A && self.book.next(Queue::Sends).is_none(),
            QpState::Rts if side.state == QpState::Sqd => {
                is_calm && (self.setup.strict || self.book.next(Queue::Sends).is_none())
            }
            _ => is_calm,
        }
    }

    /// Tells whether `step` can be taken now with a result that can be judged.
    pub(crate) fn admits(&self, step: &Step) -> bool {
        let is_calm = !self.rushing && self.sides.iter().all(|it| !it.failing);
        let has_room = self.book.len() + 3 <= MAX_REQUESTS;
        match *step {
            Step::Post(end, request) => has_room && self.admits_post(end, &request, None),
            Step::Deliver(request) => {
                has_room
                    && request.op != Opcode::Receive
                    && self.admits_post(End::A, &request, self.receive_for(&request))
            }
            Step::Among(end, request) => {
                let queue = Queue::of(end, request.op);
                let has_receives =
                    queue != Queue::Sends || self.book.waiting(Queue::Receives(End::B)) >= 3;
                let mut list = Self::list(request).into_iter();
                has_room
                    && is_calm
                    && has_receives
                    && !request.op.changes_mr()
                    && (self.setup.misuse
                        || self.book.open(queue) + 3
                            <= self.profile.queues.send_wr.min(self.profile.queues.recv_wr))
                    && list.all(|it| self.admits_post(end, &it, None))
            }
            Step::Move(end, to) => self.admits_move(end, to),
            // An unsignalled request may be flushed at any time.
            Step::Arm(..) => {
                let is_sound = self.sides.iter().all(|it| it.state != QpState::Error);
                is_calm && (is_sound || self.book.open(Queue::Sends) == 0)
            }
            Step::Rearm(end) => self.rushing && self.side(end).bell.has_rung(),
            Step::Free(region) => {
                let is_idle = self.book.next(Queue::Sends).is_none();
                is_calm
                    && is_idle
                    && self.profile.regions
                    && self.life(region) != MrState::Gone
 // No MR can be freed while a registration may be queued.
 && !self.lives.contains(&MrState::Unknown)
            }
            Step::Limit(limit) => {
                self.setup.srq
                    && is_calm
                    && (self.setup.misuse || limit < self.profile.queues.recv_wr)
            }
            Step::Resize(requests) => {
                let fits = requests >= self.book.waiting(Queue::Receives(End::B)).max(1);
                self.setup.srq && is_calm && (self.setup.misuse || fits)
            }
            Step::Rush => !self.rushing,
            Step::Wait => self.rushing,
            Step::Abandon => true,
        }
    }
}
