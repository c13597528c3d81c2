// SPDX-License-Identifier: GPL-2.0

//! The state of a trial, and what it makes due.
//!
//! A request is carried out, on paper, as soon as nothing holds it back. Where the rules leave the
//! rest to the driver, as after an error at the responder, an end is *failing*: it takes no more
//! requests, and those that it has must still complete once.

mod admission;
pub(crate) mod delivery;
mod notify;
pub(crate) mod pending;
mod quirks;
mod shadow;
mod transport;

pub(crate) use admission::Legality;
pub(crate) use delivery::EventCounts;
pub(crate) use pending::Outcome;

use super::{
    AccessFlags, Arming, End, Opcode, Posted, Profile, Region, Request, Rule, Setup, Step,
    Violation,
};
use crate::{
    ib::types::{Expect, QpState},
    sys::compat::EOPNOTSUPP,
};
use kernel::prelude::*;
use notify::{Bell, Limit};
use pending::{Book, Queue, ANY, ERRORS, FLUSH};
use shadow::Shadow;

/// The most requests in a trial, and so the most completions that a CQ can hold.
pub(crate) const MAX_REQUESTS: usize = 96;

/// The life of an MR.
#[derive(Clone, Copy, Debug, PartialEq)]
enum MrState {
    /// Allocated or invalidated.
    Invalid,
    Valid(AccessFlags),
    /// Deregistered. Registering it allocates another.
    Gone,
    /// A request that changes it may or may not have been carried out.
    Unknown,
}

#[derive(Clone, Copy, Default)]
struct Side {
    state: QpState,
    failing: bool,
    /// Whether its packet numbers have moved since it was last reset.
    spent: bool,
    bell: Bell,
}

/// What a pair of QPs should do.
pub(crate) struct Model {
    profile: Profile,
    setup: Setup,
    sides: [Side; 2],
    lives: [MrState; 2],
    book: Book,
    shadow: Shadow,
    limit: Limit,
    drained: u64,
    last_wqe: u64,
    epoch: u32,
    rushing: bool,
    /// Whether something was carried out that has not been waited for.
    in_flight: bool,
    /// Whether a READ or an atomic is among that.
    reading: bool,
    /// Whether any of it can reach memory after all that is due has completed.
    trailing: bool,
    /// Whether no completion will show that the latest request of a reliable connection has landed.
    unconfirmed: bool,
}

impl Model {
    /// Creates a model, and all the memory that its trials take.
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            profile: Profile::default(),
            setup: Setup::default(),
            sides: Default::default(),
            lives: [MrState::Invalid; 2],
            book: Book::new()?,
            shadow: Shadow::new()?,
            limit: Limit::default(),
            drained: 0,
            last_wqe: 0,
            epoch: 0,
            rushing: false,
            in_flight: false,
            reading: false,
            trailing: false,
            unconfirmed: false,
        })
    }

    /// Begins a trial, and returns what its memory must hold.
    pub(crate) fn begin(&mut self, profile: Profile, setup: Setup) -> &[u8] {
        let side = Side {
            state: if setup.unconnected {
                QpState::Reset
            } else {
                QpState::Rts
            },
            ..Side::default()
        };
        (self.profile, self.setup, self.sides) = (profile, setup, [side; 2]);
        (self.lives, self.limit) = ([MrState::Invalid; 2], Limit::default());
        (self.drained, self.last_wqe, self.epoch) = (0, 0, 0);
        (self.rushing, self.in_flight, self.reading, self.trailing) = Default::default();
        self.unconfirmed = false;
        self.book.clear();
        self.shadow.reset()
    }

    fn side(&self, end: End) -> &Side {
        &self.sides[end as usize]
    }

    fn side_mut(&mut self, end: End) -> &mut Side {
        &mut self.sides[end as usize]
    }

    fn life(&self, region: Region) -> MrState {
        self.lives[region as usize]
    }

    /// Returns the state that a QP was last put in.
    pub(crate) fn state(&self, end: End) -> QpState {
        self.side(end).state
    }

    /// Returns how often the connection has been made anew.
    pub(crate) fn epoch(&self) -> u32 {
        self.epoch
    }

    /// Returns the identifier of the next request.
    pub(crate) fn next_id(&self) -> usize {
        self.book.len()
    }

    /// Tells whether an MR is certainly not registered, so that it may be mapped again.
    pub(crate) fn is_idle(&self, region: Region) -> bool {
        matches!(self.life(region), MrState::Invalid | MrState::Gone)
    }

    /// Returns the list that [`Step::Among`] posts.
    pub(crate) fn list(request: Request) -> [Request; 3] {
        let plain = match request.op {
            Opcode::Receive => Request::new(Opcode::Receive, 128),
            _ => Request::new(Opcode::Send, 16),
        };
        [plain, request, plain]
    }

    /// Returns the receive that [`Step::Deliver`] posts for `request`, if it posts one.
    pub(crate) fn receive_for(&self, request: &Request) -> Option<Request> {
        let receive = Request::room_for(request.bytes, self.setup.qp_type);
        let is_wanted = request.op.consumes_receive() && self.state(End::A) != QpState::Error;
        (is_wanted && self.admits(&Step::Post(End::B, receive))).then_some(receive)
    }

    /// Takes in what posting `requests` returned.
    pub(crate) fn posted(
        &mut self,
        end: End,
        requests: &[Request],
        posted: Posted,
    ) -> Result<(), Violation> {
        for (index, &request) in requests.iter().enumerate() {
            let (queue, legality) = (Queue::of(end, request.op), self.legality(end, &request));
            match posted {
                Posted::Refused(_, None) => return Err(Violation::of(request, Rule::NoBadWr)),
                Posted::Refused(error, Some(bad)) if index >= bad => {
                    if index == bad && legality == Legality::Valid && self.has_room(queue) {
                        return Err(Violation::of(request, Rule::Refused(error)));
                    }
                    self.book.refuse(queue, request);
                    if request.op == Opcode::Register {
                        self.lives[request.region as usize] = MrState::Unknown;
                    }
                }
                _ => self.accept(end, queue, request, legality),
            }
        }
        Ok(())
    }

    fn accept(&mut self, end: End, queue: Queue, request: Request, legality: Legality) {
        let id = self.book.accept(queue, request, legality);
        let side = *self.side(end);
        if request.op.is_local() && (side.state != QpState::Rts || side.failing) {
            self.lives[request.region as usize] = MrState::Unknown;
        }
        match side.state {
            _ if queue == Queue::Receives(End::B) && self.setup.srq => self.overtake(),
            QpState::Error if request.op == Opcode::Receive || !side.failing => {
                self.book.start(id, FLUSH, true);
                self.ring(end, None);
            }
            QpState::Error => self.book.start(id, ERRORS, true),
            _ if side.failing => self.book.start(id, ANY, false),
            // Adapters do not check the state. What they do with such a request is their affair.
            state if legality == Legality::Untimely => {
                self.book.start(id, ERRORS, false);
                self.book
                    .set_owed_at_flush(id, state != QpState::Reset || self.profile.iwarp);
                self.fail(end, false);
            }
            _ => (),
        }
        self.advance();
    }

    /// Makes `end` a failing one. With `flushes`, its QP is bound to enter the error state.
    fn fail(&mut self, end: End, flushes: bool) {
        let side = self.side_mut(end);
        side.failing = true;
        side.bell.forget();
        if end == End::A {
            self.book.abort(Queue::Sends, ERRORS, flushes);
        }
        if end == End::A || !self.setup.srq {
            self.book.abort(Queue::Receives(end), ERRORS, flushes);
        }
    }

    /// Notes a change to the SRQ, which a message in flight may meet or miss.
    fn overtake(&mut self) {
        if self.in_flight {
            self.limit.forget();
        }
    }

    /// Notes that whatever is in flight may be cut short.
    fn disrupt(&mut self) {
        let blocked = self.book.next(Queue::Sends).is_some() && self.is_ready(End::B);
        if self.in_flight || blocked {
            self.shadow.loosen_all();
        }
        if self.in_flight {
            self.lives = self.lives.map(|it| {
                if it == MrState::Gone {
                    it
                } else {
                    MrState::Unknown
                }
            });
            self.book.relax();
            self.limit.forget();
            self.sides
                .iter_mut()
                .for_each(|side| side.bell.mark_inconclusive());
            self.fail(End::A, false);
            self.fail(End::B, false);
        }
    }

    /// Notes that a completion is due at `end`: an error, or a success that is solicited or not.
    fn ring(&mut self, end: End, solicited: Option<bool>) {
        let strict = self.setup.strict;
        let bell = &mut self.side_mut(end).bell;
        match solicited {
            Some(solicited) => bell.ring(solicited),
            None if strict => bell.ring(true),
            None => bell.ring_perhaps_solicited(),
        }
    }

    /// Takes in what modifying a QP returned.
    pub(crate) fn moved(&mut self, end: End, to: QpState, result: Result) -> Result<(), Violation> {
        let from = self.state(end);
        if let Err(error) = result {
            let may_refuse = from.expect(to) != Expect::Grant && !self.profile.iwarp;
            return may_refuse
                .then_some(())
                .ok_or(Rule::Stuck(from, to, error).into());
        }
        if matches!(to, QpState::Error | QpState::Reset) {
            self.disrupt();
        }
        match to {
            QpState::Error => self.flush(end),
            QpState::Reset => self.reset(end),
            QpState::Sqd if from == QpState::Rts => self.drained += 1,
            _ => (),
        }
        self.side_mut(end).state = to;
        self.advance();
        Ok(())
    }

    /// Returns the queues that the QP of `end` has to itself.
    fn queues(&self, end: End) -> impl Iterator<Item = Queue> {
        let sends = (end == End::A).then_some(Queue::Sends);
        let receives = (end == End::A || !self.setup.srq).then_some(Queue::Receives(end));
        [sends, receives].into_iter().flatten()
    }

    fn flush(&mut self, end: End) {
        for queue in self.queues(end) {
            if self.book.next(queue).is_some() {
                self.ring(end, None);
            }
            self.book.abort(queue, FLUSH, true);
        }
        // An unsignalled request that has not been acknowledged is flushed too.
        self.side_mut(end).bell.forget();
        let (iwarp, from) = (self.profile.iwarp, self.state(end));
        if end == End::B && self.setup.srq && !iwarp && from != QpState::Reset {
            self.last_wqe = 1;
        }
        if iwarp && !self.setup.unconnected {
            self.fail(if end == End::A { End::B } else { End::A }, false);
        }
    }

    fn reset(&mut self, end: End) {
        let is_spoilt = self.is_broken_by_reset(end);
        self.queues(end).for_each(|queue| self.book.discard(queue));
        let side = self.side_mut(end);
        let was_spent = core::mem::take(&mut side.spent);
        side.failing = is_spoilt;
        self.epoch += u32::from(was_spent && self.sides.iter().all(|it| !it.spent));
    }

    /// Takes in that a CQ was armed while it was empty.
    pub(crate) fn armed(&mut self, end: End, arming: Arming) {
        self.side_mut(end).bell.arm(arming.solicited);
    }

    /// Takes in whether arming a CQ that held a completion said so.
    pub(crate) fn rearmed(&mut self, end: End, reported: bool) {
        self.side_mut(end).bell.rearm(reported);
    }

    /// Takes in that an MR was deregistered.
    pub(crate) fn freed(&mut self, region: Region) {
        self.lives[region as usize] = MrState::Gone;
    }

    /// Takes in what setting the limit of the SRQ returned.
    pub(crate) fn limited(&mut self, limit: u32, result: Result) -> Result<(), Violation> {
        self.overtake();
        let waiting = self.book.waiting(Queue::Receives(End::B));
        match result {
            Ok(()) => self.limit.arm(limit, waiting),
            Err(error) if error == EOPNOTSUPP || self.setup.misuse => (),
            Err(error) => {
                return Err(Rule::VerbFailed("setting the limit of the SRQ", error).into())
            }
        }
        Ok(())
    }

    /// Takes in what resizing the SRQ returned.
    pub(crate) fn resized(&mut self, requests: u32, result: Result) -> Result<(), Violation> {
        match result {
            Ok(()) => self.profile.queues.recv_wr = requests,
            Err(_) if !self.profile.resizes || self.setup.misuse => (),
            Err(error) => return Err(Rule::VerbFailed("resizing the SRQ", error).into()),
        }
        Ok(())
    }

    /// Stops or starts the waiting after each step.
    pub(crate) fn rush(&mut self, rushing: bool) {
        self.rushing = rushing;
    }

    /// Tells whether steps follow each other with no waiting.
    pub(crate) fn is_rushing(&self) -> bool {
        self.rushing
    }
}
