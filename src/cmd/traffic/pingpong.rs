// SPDX-License-Identifier: GPL-2.0

//! One side of a pass of `pingpong`.

mod explain;
mod stall;

use super::{
    channel::GRACE_TICKS,
    connect::{self, Connector},
    error::PassError,
    model::{
        params::{Mode, Pingpong, TestParams},
        payload::Payload,
        pingpong::{PingpongState, Transfer},
        wire::RemoteBuffer,
        CompletionFault, Role,
    },
    object_list::ObjectList,
    pass::Pass,
    stats::Stats,
};
use crate::{
    ib::{
        types::Opcode, Buffer, Completions, Cq, OwnedQp, Qp, QpSpec, Span, Srq, WcBatch,
        WorkRequest,
    },
    sys,
};
use kernel::{prelude::*, sync::Arc};

/// Sends that are posted between two polls of the CQs.
const MAX_POSTS_PER_POLL: usize = 64;
/// The pause between the last poll and arming, in which a completion can arrive.
const ARM_DELAY_MS: u32 = 20;
/// How long the errors or events that go with a fault are given to arrive.
const LATE_EVENT_MS: u32 = 200;
/// The longest sleep for an event between two polls of the control channel.
const EVENT_WAIT_MS: u32 = 20;

/// What is to be done next with a CQ.
#[derive(Clone, Copy, PartialEq)]
enum CqAction {
    Poll,
    Arm,
    /// Nothing, until it has had more events than this.
    Sleep(u64),
}

/// What all the QPs of a side use.
#[derive(Clone, Copy)]
struct SharedObjects<'a> {
    buffer: &'a Buffer<'a>,
    cqs: &'a [Cq<'a>],
    srq: Option<&'a Srq<'a>>,
}

/// Exchanges the messages of one pass.
struct PingpongRunner<'a> {
    pass: &'a Pass<'a>,
    params: &'a Pingpong,
    state: KBox<PingpongState>,
    buffer: &'a Buffer<'a>,
    cqs: &'a [Cq<'a>],
    qps: &'a [OwnedQp<'a>],
    cq_actions: KVVec<CqAction>,
    /// How often CQs have been armed.
    arms: u64,
    /// When each QP last sent.
    send_times: KVVec<u64>,
    /// A copy of the message that is being written or checked.
    message: KVVec<u8>,
    stats: &'a mut Stats,
}

/// Returns where the message of `slot` is received. The one that is sent from it follows that.
fn receive_span(params: &Pingpong, slot: u32) -> Span {
    Span {
        offset: 2 * slot as usize * params.stride(),
        bytes: params.size,
    }
}

fn events(cq: &Cq<'_>) -> u64 {
    cq.events().completions()
}

/// Runs the test, and exchanges results with the peer.
#[inline(never)]
pub(super) fn run(pass: &Pass<'_>, params: &Pingpong, stats: &mut Stats) -> Result<(), PassError> {
    let start = sys::now();
    let abort = |action, error| pass.abort(PassError::failed_to(action)(error));
    let wakeup = sys::Completion::new().map_err(|error| pass.abort(error))?;
    let bytes = receive_span(params, params.qps).offset;
    let buffer = Buffer::new(pass.port.device(), bytes, params.size);
    let buffer = buffer.map_err(|error| abort("map the buffers", error))?;
    let cqs = create_cqs(pass, params, &wakeup).map_err(|error| pass.abort(error))?;
    let srq = create_srq(pass, params, &buffer).map_err(|error| abort("create an SRQ", error))?;
    let mut qps = connect::new_list(pass).map_err(|error| pass.abort(error))?;

    let shared = SharedObjects {
        buffer: &buffer,
        cqs: &cqs,
        srq: srq.as_deref(),
    };
    let state = connect_all(pass, params, &shared, &mut qps, stats);
    let state = state.map_err(|error| pass.abort(error))?;
    stats.connect_nanos += sys::now() - start;
    exchange(pass, params, &shared, &qps, state, &wakeup, stats)
}

/// Exchanges the messages, and then the results.
#[inline(never)]
fn exchange(
    pass: &Pass<'_>,
    params: &Pingpong,
    shared: &SharedObjects<'_>,
    qps: &[OwnedQp<'_>],
    state: KBox<PingpongState>,
    wakeup: &sys::Completion,
    stats: &mut Stats,
) -> Result<(), PassError> {
    let start = sys::now();
    let SharedObjects { buffer, cqs, .. } = *shared;
    let out_of_memory = |error| pass.abort(error);
    let mut runner = PingpongRunner {
        pass,
        params,
        state,
        buffer,
        cqs,
        qps,
        cq_actions: KVVec::from_elem(CqAction::Poll, cqs.len(), GFP_KERNEL)
            .map_err(out_of_memory)?,
        arms: 0,
        send_times: KVVec::from_elem(0, qps.len(), GFP_KERNEL).map_err(out_of_memory)?,
        message: KVVec::from_elem(0, params.size as usize, GFP_KERNEL).map_err(out_of_memory)?,
        stats,
    };
    let result = runner.run(wakeup);
    runner.stats.work_nanos += sys::now() - start;
    runner.stats.completions += runner.state.completions();
    runner.stats.events += cqs.iter().map(events).sum::<u64>();
    if result.is_ok() {
        pass.announce(runner.state.progress());
    }
    pass.finish(result)?;
    runner.check_extra_completions()
}

#[inline(never)]
fn new_state(pass: &Pass<'_>, params: &Pingpong) -> Result<KBox<PingpongState>> {
    let state = PingpongState::new(*params, pass.role, pass.side.burst)?;
    Ok(KBox::new(state, GFP_KERNEL)?)
}

#[inline(never)]
fn create_srq<'a>(
    pass: &Pass<'a>,
    params: &Pingpong,
    buffer: &'a Buffer<'a>,
) -> Result<Option<KBox<Srq<'a>>>> {
    if !params.srq {
        return Ok(None);
    }
    let (srq, _) = Srq::with_buffer(pass.pd, params.qps, 1, buffer)?;
    Ok(Some(KBox::new(srq, GFP_KERNEL)?))
}

#[inline(never)]
fn create_cqs<'a>(
    pass: &Pass<'a>,
    params: &Pingpong,
    wakeup: &Arc<sys::Completion>,
) -> Result<ObjectList<'a, Cq<'a>>, PassError> {
    let mut cqs = ObjectList::new(pass.worker, params.all_cqs(), None)?;
    for number in 1..=params.all_cqs() {
        pass.channel.poll_and_check()?;
        let cq = Cq::counted(pass.port.device(), params.cqe(), Some(wakeup));
        cqs.push(cq.map_err(PassError::failed_to(format_args!("create CQ {number}")))?)?;
    }
    Ok(cqs)
}

/// Connects the QPs, each with a receive posted.
#[inline(never)]
fn connect_all<'a>(
    pass: &Pass<'a>,
    params: &Pingpong,
    shared: &SharedObjects<'a>,
    qps: &mut ObjectList<'_, OwnedQp<'a>>,
    stats: &mut Stats,
) -> Result<KBox<PingpongState>, PassError> {
    let channel = pass.channel;
    let uses_cm = pass.side.test.uses_cm;
    let mut state = new_state(pass, params)?;
    match pass.role {
        // A request must not time out while another host is still creating its CQs.
        _ if !uses_cm || pass.side.is_local => (),
        Role::Server => channel.send_ready(RemoteBuffer::default()),
        Role::Client => channel.wait_until_ready().map(drop)?,
    }
    let mut connector = Connector {
        pass,
        spec: &|index| qp_spec(pass, params, shared, index),
        prepare: &mut |index, qp| {
            let id = state.next_receive(index).ok_or(ERANGE)?;
            post_receive(qp, id, &receive_span(params, index))?;
            state.add_qp(qp.address())
        },
    };
    connector.connect_all(qps, stats)?;
    if !uses_cm {
        channel.send_ready(RemoteBuffer::default());
        channel.wait_until_ready()?;
    }
    Ok(state)
}

#[inline(never)]
fn qp_spec<'a>(
    pass: &Pass<'a>,
    params: &Pingpong,
    shared: &SharedObjects<'a>,
    qp: u32,
) -> Result<QpSpec<'a>> {
    let queues = TestParams::Pingpong(*params).attrs(1).queues;
    let [cq, recv_cq] = params.cqs_of(qp).map(|index| shared.cqs.get(index));
    Ok(QpSpec {
        recv_cq,
        srq: shared.srq,
        buffer: Some(shared.buffer),
        ..QpSpec::new(pass.port, pass.pd, cq.ok_or(ERANGE)?, queues)
    })
}

/// Posts to the SRQ of `qp`, if it has one.
#[inline(never)]
fn post_receive(qp: &Qp<'_>, id: u64, span: &Span) -> Result {
    qp.post(&WorkRequest::new(Opcode::Receive, id, span))
}

impl PingpongRunner<'_> {
    /// Exchanges messages until every request has completed.
    #[inline(never)]
    fn run(&mut self, wakeup: &sys::Completion) -> Result<(), PassError> {
        let channel = self.pass.channel;
        let mut batch = WcBatch::new()?;
        let mut last_busy = sys::now();
        while !self.state.is_done() {
            let is_tick = channel.poll()?;
            let mut is_busy = self.poll_cqs(&mut batch)?;
            is_busy |= self.post()?;
            if self.params.mode == Mode::Event && !self.state.is_done() {
                is_busy |= self.arm()?;
            }
            if is_tick {
                self.tick()?;
            }
            match self.params.mode {
                _ if is_busy => last_busy = channel.now(),
                Mode::Poll => channel.mode().rest(channel.now().saturating_sub(last_busy)),
                Mode::Event => _ = wakeup.wait(EVENT_WAIT_MS),
            }
        }
        Ok(())
    }

    /// Logs the progress, and looks for an overrun, a stall or a failure of the peer.
    #[inline(never)]
    fn tick(&mut self) -> Result<(), PassError> {
        let channel = self.pass.channel;
        self.state.tick();
        if channel.is_new_second() {
            self.pass.announce(self.state.progress());
        }
        self.check_overrun()?;
        let stall_ticks = self.pass.stall_ticks();
        if self.state.is_stalled(stall_ticks) && self.pass.can_blame_device() {
            self.diagnose(stall_ticks)?;
        }
        channel.check_peer(GRACE_TICKS)
    }

    fn payload(&self, qp: u32, round: u32, sender: Role) -> Payload {
        Payload {
            seed: self.pass.side.test.seed,
            qp,
            round,
            sender,
        }
    }

    /// Posts some of the sends that are due, and tells whether there were any.
    #[inline(never)]
    fn post(&mut self) -> Result<bool, PassError> {
        for count in 0..MAX_POSTS_PER_POLL {
            let Some(transfer) = self.state.next_send() else {
                return Ok(count > 0);
            };
            let mut span = receive_span(self.params, transfer.slot);
            span.offset += self.params.stride();
            self.payload(transfer.qp, transfer.round, self.pass.role)
                .write(&mut self.message);
            self.buffer.write(span.offset, &self.message)?;
            let index = transfer.qp as usize;
            let id = transfer.id();
            *self.send_times.get_mut(index).ok_or(ERANGE)? = sys::now();
            let posted = self
                .qps
                .get(index)
                .ok_or(ERANGE)?
                .qp()?
                .post(&WorkRequest::new(Opcode::Send, id, &span));
            posted.map_err(PassError::failed_to("post a send"))?;
        }
        Ok(true)
    }

    /// Polls each CQ that is due once, and tells whether there were completions.
    fn poll_cqs(&mut self, batch: &mut WcBatch) -> Result<bool, PassError> {
        let mut is_busy = false;
        for (index, cq) in self.cqs.iter().enumerate() {
            if self.cq_actions.get(index) == Some(&CqAction::Sleep(events(cq))) {
                continue;
            }
            let completions = cq.poll(batch).map_err(PassError::failed_to("poll a CQ"))?;
            let count = completions.len();
            self.complete(completions)?;
            is_busy |= count > 0;
            *self.cq_actions.get_mut(index).ok_or(ERANGE)? = match self.params.mode {
                Mode::Event if count < WcBatch::CAPACITY => CqAction::Arm,
                _ => CqAction::Poll,
            };
        }
        Ok(is_busy)
    }

    /// Handles a batch of completions.
    #[inline(never)]
    fn complete(&mut self, mut polled: Completions<'_>) -> Result<(), PassError> {
        while let Some(completion) = polled.next() {
            let fault = match self.state.count(completion) {
                Ok(Some(transfer)) => self.receive(transfer)?,
                Ok(None) => None,
                Err(fault) => Some(fault),
            };
            if let Some(fault) = fault {
                return Err(self.explain_batch(fault, &completion, polled)?);
            }
        }
        Ok(())
    }

    /// Checks a message, and posts the next receive in its place.
    fn receive(&mut self, transfer: Transfer) -> Result<Option<CompletionFault>, PassError> {
        let index = transfer.qp as usize;
        let span = receive_span(self.params, transfer.slot);
        if let (Role::Client, Some(&sent)) = (self.pass.role, self.send_times.get(index)) {
            self.stats.round_trips.add(sys::now().saturating_sub(sent));
        }
        self.buffer.read(span.offset, &mut self.message)?;
        let payload = self.payload(transfer.qp, transfer.round, self.pass.role.peer());
        if let Err(corruption) = payload.check(&self.message) {
            return Ok(Some(CompletionFault::Corrupt(corruption)));
        }
        if let Some(id) = self.state.next_receive(transfer.slot) {
            let qp = self.qps.get(index).ok_or(ERANGE)?.qp()?;
            post_receive(qp, id, &span).map_err(PassError::failed_to("post a receive"))?;
        }
        Ok(None)
    }

    /// Arms the CQs that were emptied, and tells whether one must be polled again.
    fn arm(&mut self) -> Result<bool, PassError> {
        if !self.cq_actions.contains(&CqAction::Arm) {
            return Ok(false);
        }
        // Arming must report a completion that came after the last poll. That seldom happens by
        // chance, and only the last such completion has no later event to hide its loss.
        self.arms += 1;
        if self.state.has_posted_all() || self.arms.is_power_of_two() {
            sys::sleep(ARM_DELAY_MS);
        }
        let mut missed = false;
        for (action, cq) in self
            .cq_actions
            .iter_mut()
            .zip(self.cqs)
            .filter(|(action, _)| **action == CqAction::Arm)
        {
            // The count is read first, so that an event right after arming is seen as new.
            *action = CqAction::Sleep(events(cq));
            if cq.arm().map_err(PassError::failed_to("arm a CQ"))? {
                *action = CqAction::Poll;
                missed = true;
            }
        }
        Ok(missed)
    }
}
