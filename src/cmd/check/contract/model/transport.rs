// SPDX-License-Identifier: GPL-2.0

//! Carries out requests, by the rules of each transport and service.

use super::{
    pending::{
        PendingWr, Queue, Statuses, ANY, ERRORS, REMOTE, RETRY_EXCEEDED, RNR_EXCEEDED, SUCCESS,
    },
    Legality, MrState,
};
use crate::{
    cmd::check::contract::{
        layout, AccessFlags, BadKey, End, Model, Opcode, Region, Request, Retries,
    },
    ib::types::{QpState, QpType},
};
use core::iter::once;

const RECEIVES: Queue = Queue::Receives(End::B);

/// What becomes of a send request.
enum ExpectedResult {
    /// It waits, and may give up with one of these.
    Held(Statuses),
    Done,
    /// It fails with one of these, and the responder has no part in that.
    Local(Statuses),
    /// The responder will not have it. If that is because of a receive, this is the one.
    Rejected(Option<usize>),
    Unknown,
}

impl Model {
    /// Tells whether the entries of `request` name memory that it may use.
    fn owns(&self, request: &Request) -> bool {
        let is_mapped = match self.life(Region::Local) {
            _ if !request.via_mr || request.inline || request.bytes == 0 => true,
            MrState::Valid(rights) => rights != AccessFlags::ReadOnly || !request.op.scatters(),
            _ => false,
        };
        is_mapped && !request.twist.is_local()
    }

    /// Tells whether the responder lets `request` at its MR.
    pub(super) fn reaches(&self, request: &Request) -> bool {
        let MrState::Valid(rights) = self.life(Region::Remote) else {
            return false;
        };
        let is_allowed = match rights {
            AccessFlags::All => true,
            AccessFlags::NoRead => !request.op.is_read(),
            AccessFlags::ReadOnly => request.op.is_read(),
            AccessFlags::NoAtomic => !request.op.is_atomic(),
        };
        is_allowed && request.twist.is_legal() && !self.setup.stranger && !self.setup.shut
    }

    /// Tells whether all keys of `request` are good.
    pub(super) fn has_keys(&self, request: &Request) -> bool {
        self.owns(request) && (!request.op.is_remote() || self.reaches(request))
    }

    /// Returns how much of a receive `request` fills.
    pub(super) fn needs(&self, request: &Request) -> u32 {
        u32::from(request.op.is_send()) * (request.bytes + layout::header(self.setup.qp_type))
    }

    fn fate(
        &self,
        PendingWr {
            request, legality, ..
        }: &PendingWr,
    ) -> ExpectedResult {
        let (op, retries) = (request.op, self.setup.retries);
        let retries_at_all = self.setup.qp_type == QpType::Rc && !self.profile.iwarp;
        // InfiniBand checks neither the key nor the address of an empty READ or WRITE.
        let is_empty = request.bytes == 0 && !self.setup.shut;
        match () {
            () if *legality == Legality::Dubious => return ExpectedResult::Unknown,
            () if op.is_local() => return ExpectedResult::Done,
            () if !self.owns(request) => return ExpectedResult::Local(ERRORS),
            () if self.is_ready(End::B) => (),
            () if retries == Retries::FewForAnswers => {
                return ExpectedResult::Local(RETRY_EXCEEDED)
            }
            () if retries_at_all => return ExpectedResult::Held(RETRY_EXCEEDED),
            () => return ExpectedResult::Rejected(None),
        }
        if op.is_remote() && !is_empty && !self.reaches(request)
            || request.twist == BadKey::WrongQkey
        {
            return ExpectedResult::Rejected(None);
        }
        match self.book.next(RECEIVES).filter(|_| op.consumes_receive()) {
            None if !op.consumes_receive() => ExpectedResult::Done,
            None if !retries_at_all => ExpectedResult::Rejected(None),
            None if retries == Retries::FewForReceives => ExpectedResult::Local(RNR_EXCEEDED),
            None => ExpectedResult::Held(0),
            Some((
                id,
                PendingWr {
                    request: receive, ..
                },
            )) => {
                let needed = self.needs(request);
                let owns = self.owns(&receive) && !(receive.via_mr && self.setup.stranger);
                match () {
                    () if needed > receive.bytes => ExpectedResult::Rejected(Some(id)),
                    () if owns => ExpectedResult::Done,
                    // Entries are checked when they are used, or before.
                    () if needed < receive.bytes => ExpectedResult::Unknown,
                    () => ExpectedResult::Rejected(Some(id)),
                }
            }
        }
    }

    /// Carries out the sends that nothing holds back.
    pub(super) fn advance(&mut self) {
        while self.state(End::A) == QpState::Rts {
            let Some((id, owed)) = self.book.next(Queue::Sends) else {
                return;
            };
            self.sides.iter_mut().for_each(|side| side.spent = true);
            match self.fate(&owed) {
                ExpectedResult::Held(allowed) => {
                    // All packets but the last may land.
                    if owed.request.op == Opcode::WriteImm {
                        self.shadow.loosen(layout::target(id, &owed.request));
                    }
                    return self.book.tolerate(id, allowed);
                }
                ExpectedResult::Done => self.carry_out(id, &owed.request),
                fate => self.break_down(id, &owed.request, &fate),
            }
        }
    }

    fn succeed(&mut self, id: usize, request: &Request) {
        let is_signalled = !request.unsignalled || self.setup.signal_all;
        self.book
            .start(id, SUCCESS * u32::from(is_signalled), is_signalled);
        self.book.set_owed_at_flush(id, is_signalled);
        if is_signalled {
            self.ring(End::A, Some(false));
        }
        // Only the acknowledgement of InfiniBand's RC says that the responder has the data.
        let reliable = self.setup.qp_type == QpType::Rc;
        self.trailing |= !is_signalled || self.profile.iwarp || !reliable;
        // On iWARP, the answer to a READ says so of all that went before it.
        let is_answered = !self.profile.iwarp || request.op.is_read();
        self.unconfirmed = reliable && !(is_signalled && is_answered);
    }

    fn carry_out(&mut self, id: usize, request: &Request) {
        let (op, entries) = (request.op, layout::entries(id, request));
        let target = layout::target(id, request);
        // A READ may see what a later request writes, unless that one is fenced.
        if self.reading && !request.fence && (op.is_write() || op.is_atomic()) {
            self.shadow.loosen_all();
        }
        self.succeed(id, request);
        self.in_flight = true;
        self.reading |= op.is_read() || op.is_atomic();

        match op {
            Opcode::Register => {
                self.lives[request.region as usize] = MrState::Valid(request.rights)
            }
            Opcode::Invalidate => self.lives[request.region as usize] = MrState::Invalid,
            Opcode::SendInv => self.lives[Region::Remote as usize] = MrState::Invalid,
            Opcode::ReadInv => self.lives[Region::Local as usize] = MrState::Invalid,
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

        if let Some((receive, owed)) = self.book.next(RECEIVES).filter(|_| op.consumes_receive()) {
            if op.is_send() {
                let (room, header) = (
                    layout::entries(receive, &owed.request),
                    layout::header(self.setup.qp_type),
                );
                self.shadow.copy(entries, room, header as usize);
            }
            self.book.start(receive, SUCCESS, true);
            self.book.set_taker(receive, (id, *request));
            self.ring(End::B, Some(request.solicited));
            self.limit.taken(self.book.waiting(RECEIVES));
        }
    }

    /// Ends the connection with request `id`.
    fn break_down(&mut self, id: usize, request: &Request, fate: &ExpectedResult) {
        let (iwarp, qp_type) = (self.profile.iwarp, self.setup.qp_type);
        let reliable = qp_type == QpType::Rc;
        let was_in_flight = self.in_flight;
        // Keeps the request from looking as if it were held back.
        self.book.start(id, 0, false);
        if was_in_flight {
            self.disrupt();
        }
        // The failure is waited for, or a later step could forestall it.
        self.rushing = false;
        self.limit.forget();
        let is_signalled = !request.unsignalled || self.setup.signal_all;
        let (allowed, required) = match *fate {
            ExpectedResult::Local(allowed) => (allowed, true),
            // The requester hears nothing of it, or only after its request has completed.
            ExpectedResult::Rejected(_) if !reliable => (SUCCESS, is_signalled),
            ExpectedResult::Rejected(_) if iwarp && request.op.is_read() => (ERRORS, true),
            ExpectedResult::Rejected(_) if !iwarp => (REMOTE, true),
            _ => (ANY, is_signalled),
        };
        let cut_short = if was_in_flight { ERRORS } else { 0 };
        self.book.start(id, allowed | cut_short, required);
        self.book.set_owed_at_flush(id, required);
        self.in_flight = true;

        // A request may have got some way before it failed, but only where its keys are good.
        let taken = self
            .book
            .next(RECEIVES)
            .filter(|_| request.op.consumes_receive());
        if matches!(fate, ExpectedResult::Unknown) {
            self.shadow.loosen_all();
            self.lives = [MrState::Unknown; 2];
            self.book.abort(RECEIVES, ANY, false);
        } else if let Some((receive, owed)) = taken {
            if self.owns(&owed.request) {
                layout::entries(receive, &owed.request).for_each(|it| self.shadow.loosen(it));
            }
            let is_cause = matches!(*fate, ExpectedResult::Rejected(Some(_)));
            self.book.start(receive, ERRORS, is_cause && reliable);
        }
        if request.op.is_remote()
            && self.reaches(&request.twisted(BadKey::None))
            && (request.twist.is_legal() || request.twist.is_local())
        {
            self.shadow.loosen(layout::target(id, request));
        }

        // An error ends an RC QP. On iWARP the responder ends both, but an end that fails while it
        // sends, be it a request or the answer to a READ, leaves the flush to its consumer.
        let is_fatal = match fate {
            ExpectedResult::Rejected(_) => reliable,
            ExpectedResult::Local(_) => reliable && !iwarp,
            _ => false,
        };
        self.fail(End::A, is_fatal);
        self.fail(End::B, is_fatal && iwarp && !request.op.is_read());
        if is_fatal && !iwarp {
            self.side_mut(End::A).state = QpState::Error;
        }
    }
}
