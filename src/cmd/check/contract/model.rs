// SPDX-License-Identifier: GPL-2.0

//! The state of a trial, from which the model predicts completions, events and memory.
//!
//! The model executes a request as soon as nothing blocks it. Where the specification leaves the
//! rest to the driver, as after an error at the responder, a QP is *failing*: the model posts no
//! more requests to it, and those that it has must still complete once.

mod checks;
mod legality;
mod notify;
mod pending;
mod quirks;
mod shadow;
mod states;
mod transport;

pub(crate) use checks::EventCounts;
pub(crate) use legality::Legality;
pub(crate) use pending::TrialCompletion;

use super::{
    AccessFlags, Arming, DeviceProfile, End, Opcode, PairSetup, Posted, Region, Rule, Step,
    Violation, WrSpec,
};
use crate::{
    ib::types::{Expect, QpState},
    sys::compat::EOPNOTSUPP,
};
use kernel::prelude::*;
use notify::{CqNotifyState, SrqLimitState};
use pending::{PendingWrs, Queue, ANY, ERRORS, FLUSH};
use shadow::ShadowMemory;
use states::StateAfter;

/// The most requests in a trial, and so the most completions that a CQ can hold.
pub(crate) const MAX_REQUESTS: usize = 96;

/// The state of an MR.
#[derive(Clone, Copy, Debug, PartialEq)]
enum MrState {
    /// Allocated or invalidated.
    Invalid,
    Valid(AccessFlags),
    /// Registering it again allocates another MR.
    Deregistered,
    /// A request that changes it may or may not have been executed.
    Unknown,
}

/// What the model knows of one QP and its CQ.
#[derive(Clone, Copy, Default)]
struct QpModel {
    state: QpState,
    /// Whether an error has left what it does next to the driver.
    failing: bool,
    /// Whether its PSNs have advanced since it was last reset.
    has_used_psns: bool,
    state_after: StateAfter,
    cq_notify: CqNotifyState,
}

/// What a pair of QPs should do.
pub(crate) struct Model {
    profile: DeviceProfile,
    setup: PairSetup,
    qps: [QpModel; 2],
    mr_states: [MrState; 2],
    wrs: PendingWrs,
    shadow: ShadowMemory,
    srq_limit: SrqLimitState,
    /// How many `IB_EVENT_SQ_DRAINED` must have come.
    sq_drained: u64,
    /// How many `IB_EVENT_QP_LAST_WQE_REACHED` must have come.
    last_wqe: u64,
    /// How often the QPs have been reconnected.
    epoch: u32,
    /// Whether steps follow each other with no waiting.
    is_pipelining: bool,
    /// Whether a request was executed that has not been waited for.
    in_flight: bool,
    /// Whether a READ or an atomic is among those in flight.
    read_in_flight: bool,
    /// Whether one of those in flight can write memory after the last expected completion.
    may_write_late: bool,
    /// Whether no completion will show that the latest RC request has reached the responder.
    unconfirmed: bool,
}

impl Model {
    /// Creates a model, and all the memory that its trials take.
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            profile: DeviceProfile::default(),
            setup: PairSetup::default(),
            qps: Default::default(),
            mr_states: [MrState::Invalid; 2],
            wrs: PendingWrs::new()?,
            shadow: ShadowMemory::new()?,
            srq_limit: SrqLimitState::default(),
            sq_drained: 0,
            last_wqe: 0,
            epoch: 0,
            is_pipelining: false,
            in_flight: false,
            read_in_flight: false,
            may_write_late: false,
            unconfirmed: false,
        })
    }

    /// Begins a trial, and returns what its memory must hold.
    pub(crate) fn begin(&mut self, profile: DeviceProfile, setup: PairSetup) -> &[u8] {
        let qp = QpModel {
            state: if setup.unconnected {
                QpState::Reset
            } else {
                QpState::Rts
            },
            ..QpModel::default()
        };
        self.profile = profile;
        self.setup = setup;
        self.qps = [qp; 2];
        self.mr_states = [MrState::Invalid; 2];
        self.srq_limit = SrqLimitState::default();
        self.sq_drained = 0;
        self.last_wqe = 0;
        self.epoch = 0;
        self.is_pipelining = false;
        self.in_flight = false;
        self.read_in_flight = false;
        self.may_write_late = false;
        self.unconfirmed = false;
        self.wrs.clear();
        self.shadow.reset()
    }

    fn qp(&self, end: End) -> &QpModel {
        &self.qps[end as usize]
    }

    fn qp_mut(&mut self, end: End) -> &mut QpModel {
        &mut self.qps[end as usize]
    }

    fn mr_state(&self, region: Region) -> MrState {
        self.mr_states[region as usize]
    }

    /// Returns the state that a QP was last put in.
    pub(crate) fn state(&self, end: End) -> QpState {
        self.qp(end).state
    }

    /// Returns how often the QPs have been reconnected.
    pub(crate) fn epoch(&self) -> u32 {
        self.epoch
    }

    /// Returns the identifier of the next request.
    pub(crate) fn next_id(&self) -> usize {
        self.wrs.len()
    }

    /// Tells whether an MR is certainly not registered, so that it may be mapped again.
    pub(crate) fn is_unregistered(&self, region: Region) -> bool {
        matches!(
            self.mr_state(region),
            MrState::Invalid | MrState::Deregistered
        )
    }

    /// Returns the list that [`Step::PostInList`] posts.
    pub(crate) fn list(request: WrSpec) -> [WrSpec; 3] {
        let plain = match request.op {
            Opcode::Receive => WrSpec::new(Opcode::Receive, 128),
            _ => WrSpec::new(Opcode::Send, 16),
        };
        [plain, request, plain]
    }

    /// Returns the receive that [`Step::Deliver`] posts for `request`, if it posts one.
    pub(crate) fn receive_for(&self, request: &WrSpec) -> Option<WrSpec> {
        let receive = WrSpec::room_for(request.bytes, self.setup.qp_type);
        let is_wanted = request.op.consumes_receive() && self.state(End::A) != QpState::Error;
        (is_wanted && self.can_predict(&Step::Post(End::B, receive))).then_some(receive)
    }

    /// Records  what posting `requests` returned.
    pub(crate) fn on_post(
        &mut self,
        end: End,
        requests: &[WrSpec],
        posted: Posted,
    ) -> Result<(), Violation> {
        for (index, &request) in requests.iter().enumerate() {
            let queue = Queue::of(end, request.op);
            let legality = self.legality(end, &request);
            match posted {
                Posted::Refused(_, None) => return Err(Violation::of(request, Rule::NoBadWr)),
                Posted::Refused(error, Some(bad)) if index >= bad => {
                    if index == bad && legality == Legality::Valid && self.has_room(queue) {
                        return Err(Violation::of(request, Rule::Refused(error)));
                    }
                    self.wrs.refuse(queue, request);
                    if request.op == Opcode::Register {
                        self.mr_states[request.region as usize] = MrState::Unknown;
                    }
                }
                _ => self.accept(end, queue, request, legality),
            }
        }
        Ok(())
    }

    fn accept(&mut self, end: End, queue: Queue, request: WrSpec, legality: Legality) {
        let id = self.wrs.accept(queue, request, legality);
        let qp = *self.qp(end);
        if request.op.is_local() && (qp.state != QpState::Rts || qp.failing) {
            self.mr_states[request.region as usize] = MrState::Unknown;
        }
        match qp.state {
            _ if queue == Queue::Receives(End::B) && self.setup.srq => self.on_srq_change(),
            QpState::Error if request.op == Opcode::Receive || !qp.failing => {
                self.wrs.start(id, FLUSH, true);
                self.expect_completion(end, None);
            }
            QpState::Error => self.wrs.start(id, ERRORS, true),
            _ if qp.failing => self.wrs.start(id, ANY, false),
            // Adapters do not check the state. The result of such a request is undefined.
            state if legality == Legality::WrongState => {
                self.wrs.start(id, ERRORS, false);
                self.wrs
                    .set_required_at_flush(id, state != QpState::Reset || self.profile.iwarp);
                self.fail(end, false);
            }
            _ => (),
        }
        self.advance();
    }

    /// Marks the QP of `end` as failing. With `flushes`, it is certain to enter the error state.
    fn fail(&mut self, end: End, flushes: bool) {
        let qp = self.qp_mut(end);
        qp.failing = true;
        qp.cq_notify.allow_unpredicted();
        if end == End::A {
            self.wrs.abort(Queue::Sends, ERRORS, flushes);
        }
        if end == End::A || !self.setup.srq {
            self.wrs.abort(Queue::Receives(end), ERRORS, flushes);
        }
    }

    /// Notes a change to the SRQ, which may come before or after a message that is in flight.
    fn on_srq_change(&mut self) {
        if self.in_flight {
            self.srq_limit.allow_unpredicted();
        }
    }

    /// Notes that the requests in flight may be aborted.
    fn abort_in_flight(&mut self) {
        let blocked = self.wrs.first_waiting(Queue::Sends).is_some() && self.is_ready(End::B);
        if self.in_flight || blocked {
            self.shadow.allow_any_everywhere();
        }
        if self.in_flight {
            self.mr_states = self.mr_states.map(|state| match state {
                MrState::Deregistered => state,
                _ => MrState::Unknown,
            });
            self.wrs.allow_errors();
            self.srq_limit.allow_unpredicted();
            self.qps
                .iter_mut()
                .for_each(|qp| qp.cq_notify.retract_event());
            self.fail(End::A, false);
            self.fail(End::B, false);
        }
    }

    /// Notes that the CQ of `end` must get a completion. `solicited` is `None` for an error.
    fn expect_completion(&mut self, end: End, solicited: Option<bool>) {
        let strict = self.setup.strict;
        let cq_notify = &mut self.qp_mut(end).cq_notify;
        match solicited {
            Some(solicited) => cq_notify.on_completion(solicited),
            // The specification counts an error as solicited, but only `strict` insists on that.
            None if strict => cq_notify.on_completion(true),
            None => cq_notify.on_error_completion(),
        }
    }

    /// Records  what modifying a QP returned.
    pub(crate) fn on_modify(
        &mut self,
        end: End,
        to: QpState,
        result: Result,
    ) -> Result<(), Violation> {
        let from = self.state(end);
        if let Err(error) = result {
            let may_refuse = from.expect(to) != Expect::Grant && !self.profile.iwarp;
            return may_refuse
                .then_some(())
                .ok_or(Rule::ModifyFailed(from, to, error).into());
        }
        if matches!(to, QpState::Error | QpState::Reset) {
            self.abort_in_flight();
        }
        match to {
            QpState::Error => self.flush(end),
            QpState::Reset => self.reset(end),
            QpState::Sqd if from == QpState::Rts => self.sq_drained += 1,
            _ => (),
        }
        self.qp_mut(end).state = to;
        self.advance();
        Ok(())
    }

    /// Records that `ib_drain_qp` has returned.
    pub(crate) fn on_drain(&mut self, end: End) -> Result<(), Violation> {
        self.is_pipelining = false;
        self.on_modify(end, QpState::Error, Ok(()))
    }

    /// Returns the queues that the QP of `end` has to itself.
    fn queues(&self, end: End) -> impl Iterator<Item = Queue> {
        let sends = (end == End::A).then_some(Queue::Sends);
        let receives = (end == End::A || !self.setup.srq).then_some(Queue::Receives(end));
        [sends, receives].into_iter().flatten()
    }

    fn flush(&mut self, end: End) {
        // An unsignalled request can have arrived while its sender is still at work on it. Closing
        // the TCP connection then aborts it, like any other request in flight.
        if end == End::A && self.profile.iwarp && self.state(end) == QpState::Rts {
            self.wrs.abort(Queue::Sends, ERRORS, true);
        }
        for queue in self.queues(end) {
            if self.wrs.first_waiting(queue).is_some() {
                self.expect_completion(end, None);
            }
            self.wrs.abort(queue, FLUSH, true);
        }
        // An unsignalled request that has not been acknowledged is flushed too.
        self.qp_mut(end).cq_notify.allow_unpredicted();
        let iwarp = self.profile.iwarp;
        let from = self.state(end);
        if end == End::B && self.setup.srq && !iwarp && from != QpState::Reset {
            self.last_wqe = 1;
        }
        // On iWARP this closes the TCP connection, which the other QP notices.
        if iwarp && !self.setup.unconnected {
            self.fail(if end == End::A { End::B } else { End::A }, false);
        }
    }

    fn reset(&mut self, end: End) {
        let is_broken = self.is_broken_by_reset(end);
        self.queues(end).for_each(|queue| self.wrs.discard(queue));
        let qp = self.qp_mut(end);
        let had_used_psns = core::mem::take(&mut qp.has_used_psns);
        qp.failing = is_broken;
        // The connection is new once both QPs have been reset.
        self.epoch += u32::from(had_used_psns && self.qps.iter().all(|qp| !qp.has_used_psns));
    }

    /// Records  that a CQ was armed while it was empty.
    pub(crate) fn on_arm(&mut self, end: End, arming: Arming) {
        self.qp_mut(end).cq_notify.arm(arming.solicited);
    }

    /// Records  whether arming a CQ that held a completion said so.
    pub(crate) fn on_rearm(&mut self, end: End, reported: bool) {
        self.qp_mut(end).cq_notify.rearm(reported);
    }

    /// Records that a process has changed an MR as `request` says.
    #[allow(dead_code, reason = "only the program has a process")]
    pub(crate) fn on_registration_verb(&mut self, request: WrSpec) {
        self.mr_states[request.region as usize] = match request.op {
            Opcode::Register => MrState::Valid(request.access),
            _ => MrState::Invalid,
        };
    }

    /// Records that an MR was deregistered.
    pub(crate) fn on_deregister(&mut self, region: Region) {
        self.mr_states[region as usize] = MrState::Deregistered;
    }

    /// Records  what setting the limit of the SRQ returned.
    pub(crate) fn on_srq_limit(&mut self, limit: u32, result: Result) -> Result<(), Violation> {
        self.on_srq_change();
        let waiting = self.wrs.waiting(Queue::Receives(End::B));
        match result {
            Ok(()) => self.srq_limit.arm(limit, waiting),
            Err(error) if error == EOPNOTSUPP || self.setup.misuse => (),
            Err(error) => {
                return Err(Rule::VerbFailed("setting the limit of the SRQ", error).into())
            }
        }
        Ok(())
    }

    /// Records  what resizing the SRQ returned.
    pub(crate) fn on_srq_resize(&mut self, requests: u32, result: Result) -> Result<(), Violation> {
        match result {
            Ok(()) => self.profile.queues.recv_wr = requests,
            Err(_) if !self.profile.resizes || self.setup.misuse => (),
            Err(error) => return Err(Rule::VerbFailed("resizing the SRQ", error).into()),
        }
        Ok(())
    }

    /// Sets whether steps follow each other with no waiting.
    pub(crate) fn set_pipelining(&mut self, is_pipelining: bool) {
        self.is_pipelining = is_pipelining;
    }

    /// Tells whether steps follow each other with no waiting.
    pub(crate) fn is_pipelining(&self) -> bool {
        self.is_pipelining
    }
}
