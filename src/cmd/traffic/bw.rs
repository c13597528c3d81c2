// SPDX-License-Identifier: GPL-2.0

//! One side of a pass of `bw`.

mod explain;
pub(super) mod layout;
mod verify;

use super::{
    channel::{GRACE_TICKS, PEER_TIMEOUT_TICKS},
    connect::{self, Connector},
    error::PassError,
    model::{
        bw::{split_id, BwState, Timing},
        params::{Bw, Op, TestParams},
        wire::{Message, RemoteBuffer},
        IdleTimer, MIN_STALL_TICKS, TICKS_PER_SECOND,
    },
    object_list::ObjectList,
    pass::Pass,
    stats::Stats,
};
use crate::{
    ib::{
        types::{Opcode, Status},
        Access, Buffer, Cq, MappedMr, MrKeys, OwnedQp, Qp, QpSpec, Span, Transport, WcBatch,
        WorkRequest, WrChain,
    },
    sys::{self, compat::EOPNOTSUPP},
    util::text::{size, text, Text},
};
use core::ops::Range;
use explain::{keep_cause, registration_error};
use kernel::prelude::*;
use layout::Layout;
use verify::Verifier;

/// The QPs on which sends are posted between two polls of the CQ.
const MAX_QPS_PER_POLL: usize = 16;

/// What all the QPs of a side use.
struct SharedObjects<'a> {
    buffer: &'a Buffer<'a>,
    cq: &'a Cq<'a>,
    mr: Option<&'a MappedMr<'a>>,
}

/// Sends and receives the messages of one pass.
struct BwRunner<'a> {
    pass: &'a Pass<'a>,
    params: &'a Bw,
    state: KBox<BwState>,
    cq: &'a Cq<'a>,
    qps: &'a [OwnedQp<'a>],
    chain: KBox<WrChain>,
    verifier: Option<KBox<Verifier<'a>>>,
    /// The keys of this side's MR, if it has one.
    local_mr: Option<MrKeys<'a>>,
    peer_buffer: RemoteBuffer,
    /// Whether a sender must be told of each receive, because the transport has no RNR retry.
    uses_credits: bool,
    /// How many receives of each QP the peer knows of.
    advertised_receives: u64,
    /// The index of the present size, and its bytes.
    index: usize,
    size: u32,
    /// When a poll last returned completions.
    last_busy: u64,
    /// Ticks since the last completion.
    idle_ticks: u32,
    /// Watches the completions of both sides, since the target of RDMA has none of its own.
    idle_timer: IdleTimer,
    stats: &'a mut Stats,
}

fn layout<'a>(pass: &Pass<'a>, params: &'a Bw) -> Layout<'a> {
    Layout {
        port: pass.port,
        role: pass.role,
        params,
    }
}

/// Posts a receive for each of `ids`, which are of `qp`.
fn post_receives(
    qp: &Qp<'_>,
    chain: &mut WrChain,
    params: &Bw,
    local_mr: &Option<MrKeys<'_>>,
    mut ids: Range<u64>,
) -> Result {
    let mut post = |offset: u64, ids| {
        let span = Span {
            offset: offset as usize,
            bytes: params.size,
        };
        let mut request = WorkRequest::new(Opcode::Receive, 0, &span);
        request.local_mr = *local_mr;
        qp.post_copies(chain, &request, ids)
    };
    if !params.verify {
        return post(0, ids);
    }
    ids.try_for_each(|id| {
        let (index, number) = split_id(id);
        let [_, sink] = params.offsets(index, number);
        post(sink, id..id + 1)
    })
}

/// Runs the test, and exchanges results with the peer.
#[inline(never)]
pub(super) fn run(pass: &Pass<'_>, params: &Bw, stats: &mut Stats) -> Result<(), PassError> {
    let start = sys::now();
    let objects = cq_and_buffer(pass, params).map_err(|error| pass.abort(error))?;
    let (cq, buffer) = &*objects;
    let mr = map_mr(pass, params, cq, buffer).map_err(|error| pass.abort(error))?;
    let mut qps = connect::new_list(pass).map_err(|error| pass.abort(error))?;

    let shared = SharedObjects {
        buffer,
        cq,
        mr: mr.as_deref(),
    };
    let runner = set_up(pass, params, &shared, &mut qps, stats);
    let mut runner = runner.map_err(|error| pass.abort(error))?;
    exchange(&mut runner, start)
}

/// Exchanges the messages, and then the results. The pass began at `start`.
#[inline(never)]
fn exchange(runner: &mut BwRunner<'_>, start: u64) -> Result<(), PassError> {
    let connected = sys::now();
    runner.stats.connect_nanos += connected - start;
    let result = runner.sweep();
    runner.stats.work_nanos += sys::now() - connected;
    runner.stats.completions += runner.state.sends.completed + runner.state.receives.completed;
    runner.pass.finish(result)?;
    runner.check_extra_completions()
}

/// The result is boxed, since it would be on the stack during every verb.
#[inline(never)]
fn cq_and_buffer<'a>(
    pass: &Pass<'a>,
    params: &Bw,
) -> Result<KBox<(Cq<'a>, Buffer<'a>)>, PassError> {
    let device = pass.port.device();
    let buffer = new_buffer(pass, params)?;
    let cq =
        Cq::counted(device, params.cqe, None).map_err(PassError::failed_to("create the CQ"))?;
    Ok(KBox::new((cq, buffer), GFP_KERNEL)?)
}

#[inline(never)]
fn new_buffer<'a>(pass: &Pass<'a>, params: &Bw) -> Result<Buffer<'a>, PassError> {
    let device = pass.port.device();
    let layout = layout(pass, params);
    let bytes = params.buffer_bytes();
    if !layout.fits() {
        return Err(PassError::failed_to(format_args!(
            "reach a buffer of {} that is contiguous for only {} at a time",
            size(bytes),
            size(Buffer::max_chunk_bytes(device).into())
        ))(EMSGSIZE));
    }
    let buffer = Buffer::new(device, bytes as usize, layout.chunk_bytes());
    buffer.map_err(PassError::failed_to("map the buffer"))
}

/// Connects the QPs, and waits until the peer is ready too.
#[inline(never)]
fn set_up<'a, 'b>(
    pass: &'b Pass<'a>,
    params: &'b Bw,
    shared: &SharedObjects<'a>,
    qps: &'b mut ObjectList<'_, OwnedQp<'a>>,
    stats: &'b mut Stats,
) -> Result<KBox<BwRunner<'b>>, PassError> {
    if params.inline > 0 {
        check_inline(pass, shared.cq, params.inline)?;
    }
    let own_buffer = exposed_buffer(pass, shared)?;
    let mut state = new_state(pass, params)?;
    let mut chain = WrChain::new()?;
    let mut connector = Connector {
        pass,
        spec: &|_| Ok(qp_spec(pass, params, shared)),
        prepare: &mut |index, qp| {
            let ids = state.fill_receives(index).ok_or(ERANGE)?;
            // The peer sends only once the MR has been registered.
            post_receives(qp, &mut chain, params, &shared.mr.map(MappedMr::keys), ids)
        },
    };
    connector.connect_all(qps, stats)?;

    let qp = qps.first().ok_or(ERANGE)?.qp()?;
    if let Some(registration) = shared.mr.zip(layout(pass, params).mr_access()) {
        register(pass, qp, shared.cq, registration)?;
    }
    let mut runner = BwRunner::new(pass, params, shared, qps, (state, chain), stats)?;
    pass.channel.send_ready(own_buffer);
    runner.peer_buffer = pass.channel.wait_until_ready()?;
    Ok(runner)
}

/// Fails as unsupported if a QP can be had, but not with `bytes` of inline data.
#[inline(never)]
fn check_inline(pass: &Pass<'_>, cq: &Cq<'_>, bytes: u32) -> Result<(), PassError> {
    let mut spec = QpSpec::smallest(pass.port, pass.pd, cq);
    Qp::new(&spec).map_err(PassError::failed_to("create a QP"))?;
    spec.queues.inline = bytes;
    // mthca refuses it to the kernel, and mlx4 grants none without saying so.
    let error = match Qp::with_grant(&spec) {
        Ok((_, granted)) if granted.inline >= bytes => return Ok(()),
        Ok(_) | Err(EINVAL) => EOPNOTSUPP,
        Err(error) => error,
    };
    Err(PassError::failed_to(format_args!(
        "give a kernel QP {bytes} bytes of inline data"
    ))(error))
}

#[inline(never)]
fn new_state(pass: &Pass<'_>, params: &Bw) -> Result<KBox<BwState>> {
    let state = BwState::new(*params, pass.role, pass.side.burst)?;
    Ok(KBox::new(state, GFP_KERNEL)?)
}

fn qp_spec<'a>(pass: &Pass<'a>, params: &Bw, shared: &SharedObjects<'a>) -> QpSpec<'a> {
    let attrs = TestParams::Bw(*params).attrs(layout(pass, params).sges());
    QpSpec {
        buffer: Some(shared.buffer),
        ..QpSpec::new(pass.port, pass.pd, shared.cq, attrs.queues)
    }
}

/// Returns an MR for the whole buffer, if this side needs one and has no global rkey instead.
#[inline(never)]
fn map_mr<'a>(
    pass: &Pass<'a>,
    params: &Bw,
    cq: &'a Cq<'a>,
    buffer: &'a Buffer<'a>,
) -> Result<Option<KBox<MappedMr<'a>>>, PassError> {
    if layout(pass, params).mr_access().is_none() {
        return Ok(None);
    }
    let bytes = size(params.buffer_bytes());
    let mr = MappedMr::whole(pass.pd, cq, buffer).map_err(PassError::failed_to(format_args!(
        "register {bytes} for RDMA"
    )))?;
    Ok(Some(KBox::new(mr, GFP_KERNEL)?))
}

/// Returns how the peer reaches the buffer, if it is to.
#[inline(never)]
fn exposed_buffer(pass: &Pass<'_>, shared: &SharedObjects<'_>) -> Result<RemoteBuffer, PassError> {
    let by_mr = shared.mr.map(|mr| (MappedMr::IOVA, mr.keys().rkey));
    let by_global_rkey = pass.pd.global_address(shared.buffer)?;
    let (address, rkey) = by_mr.or(by_global_rkey).unwrap_or_default();
    Ok(RemoteBuffer { address, rkey })
}

/// Registers the MR of the QP's buffer.
#[inline(never)]
fn register(
    pass: &Pass<'_>,
    qp: &Qp<'_>,
    cq: &Cq<'_>,
    registration: (&MappedMr<'_>, Access),
) -> Result<(), PassError> {
    let request = WorkRequest {
        opcode: Opcode::Register,
        registration: Some(registration),
        ..WorkRequest::default()
    };
    qp.post(&request)
        .map_err(PassError::failed_to("post a registration"))?;
    let mut batch = WcBatch::new()?;
    let mut ticks = 0;
    while ticks < MIN_STALL_TICKS {
        ticks += u32::from(pass.channel.poll_and_check()?);
        match cq.poll(&mut batch)?.next() {
            None => sys::sleep_micros(200),
            Some(completion) if completion.status == Status::SUCCESS => return Ok(()),
            Some(failed) => return Err(registration_error(pass.role, qp.number(), Some(&failed))?),
        }
    }
    Err(registration_error(pass.role, qp.number(), None)?)
}

impl<'a> BwRunner<'a> {
    /// The result is boxed, since it would be on the stack during every verb.
    #[inline(never)]
    fn new(
        pass: &'a Pass<'a>,
        params: &'a Bw,
        shared: &SharedObjects<'a>,
        qps: &'a [OwnedQp<'a>],
        (state, chain): (KBox<BwState>, KBox<WrChain>),
        stats: &'a mut Stats,
    ) -> Result<KBox<Self>> {
        let verifier = params
            .verify
            .then(|| Verifier::new(pass, params, shared.buffer));
        let runner = Self {
            pass,
            params,
            state,
            cq: shared.cq,
            qps,
            chain,
            verifier: verifier.transpose()?,
            local_mr: shared.mr.map(MappedMr::keys),
            peer_buffer: RemoteBuffer::default(),
            uses_credits: params.receives() > 0 && pass.port.transport() == Transport::Iwarp,
            advertised_receives: params.receives().into(),
            index: 0,
            size: 0,
            last_busy: sys::now(),
            idle_ticks: 0,
            idle_timer: IdleTimer::default(),
            stats,
        };
        Ok(KBox::new(runner, GFP_KERNEL)?)
    }

    /// Returns the QP that the request `id` is for.
    fn qp_of(&self, id: u64) -> Result<&'a Qp<'a>> {
        self.qps.get(split_id(id).0 as usize).ok_or(ERANGE)?.qp()
    }

    /// Sends and receives the messages of each size.
    #[inline(never)]
    fn sweep(&mut self) -> Result<(), PassError> {
        let channel = self.pass.channel;
        let role = self.pass.role;
        let mut batch = WcBatch::new()?;
        for (index, (size, iters)) in self.params.sizes().enumerate() {
            self.index = index;
            self.size = size;
            self.stats.message_bytes = size;
            if self.params.sends(role) {
                self.state.begin(iters);
                while self.state.timing().is_none() {
                    self.step(&mut batch)?;
                }
                self.send_timing();
            }
            // Waiting for the peer's timing also keeps the two directions on the same size.
            let peer_timing = channel.peer_timings.get(index).ok_or(ERANGE)?;
            while self.params.is_target(role) && peer_timing.get().is_none() {
                self.step(&mut batch)?;
            }
            self.end_size(peer_timing.get().filter(|_| self.params.is_target(role)))?;
        }
        while self.state.is_expecting() {
            self.step(&mut batch)?;
        }
        Ok(())
    }

    #[inline(never)]
    fn send_timing(&self) {
        let timing = self.state.timing().unwrap_or_default();
        let message = Message::Timing(self.index as u8, timing);
        self.pass.channel.send(&message);
    }

    /// Adds the timings of the present size to the figures.
    #[inline(never)]
    fn end_size(&mut self, peer_timing: Option<Timing>) -> Result<(), PassError> {
        let sends = self.params.sends(self.pass.role);
        let timings = [self.state.timing().filter(|_| sends), peer_timing];
        let size_stats = self.stats.sizes.get_mut(self.index).ok_or(ERANGE)?;
        size_stats.add(timings);
        match peer_timing.map(|timing| self.state.expect(timing.messages)) {
            Some(Err(extra)) => self.explain(&mut Some(extra))?.map_or(Ok(()), Err),
            _ => Ok(()),
        }
    }

    /// Posts what there is room for, and takes what has completed.
    fn step(&mut self, batch: &mut WcBatch) -> Result<(), PassError> {
        let channel = self.pass.channel;
        if channel.poll()? {
            self.tick()?;
        }
        if self.uses_credits {
            let depth = u64::from(self.params.receives());
            self.state
                .set_credit(channel.peer_receives.get().max(depth));
        }
        let mut has_posted = false;
        for _ in 0..MAX_QPS_PER_POLL {
            let Some(ids) = self.state.next_sends(channel.now()) else {
                break;
            };
            self.post_sends(ids)
                .map_err(|error| self.explain_post_error(error))?;
            has_posted = true;
        }

        if self.poll(batch)? == 0 {
            if !has_posted {
                let idle_nanos = channel.now().saturating_sub(self.last_busy);
                channel.mode().rest(idle_nanos);
            }
            return Ok(());
        }
        self.last_busy = channel.now();
        self.idle_ticks = 0;
        while let Some(ids) = self.state.next_receives() {
            post_receives(
                self.qp_of(ids.start)?,
                &mut self.chain,
                self.params,
                &self.local_mr,
                ids,
            )
            .map_err(|error| self.explain_post_error(error))?;
        }
        if self.uses_credits {
            self.send_credit();
        }
        Ok(())
    }

    #[inline(never)]
    fn send_credit(&mut self) {
        if let Some(credit) = self.state.next_credit(self.advertised_receives) {
            self.advertised_receives = credit;
            self.pass.channel.send(&Message::Credit(credit));
        }
    }

    /// Posts a message for each of `ids`, which are of one QP.
    #[inline(never)]
    fn post_sends(&mut self, mut ids: Range<u64>) -> Result {
        if self.verifier.is_none() {
            return self.post_copies([0; 2], ids);
        }
        ids.try_for_each(|id| {
            let (index, number) = split_id(id);
            let verifier = self.verifier.as_mut().ok_or(EINVAL)?;
            verifier.fill(index, number, self.size)?;
            self.post_copies(self.params.offsets(index, number), id..id + 1)?;
            if self.params.notifies() {
                let empty = Span::default();
                let request = WorkRequest::new(Opcode::Send, id, &empty);
                self.qp_of(id)?
                    .post_copies(&mut self.chain, &request, id..id + 1)?;
            }
            Ok(())
        })
    }

    /// Posts a message from `source` to `sink` for each of `ids`.
    fn post_copies(&mut self, [source, sink]: [u64; 2], ids: Range<u64>) -> Result {
        let (opcode, local, remote) = match self.params.op {
            Op::Send => (Opcode::Send, source, sink),
            Op::Write => (Opcode::Write, source, sink),
            Op::Read => (Opcode::Read, sink, source),
        };
        let span = Span {
            offset: local as usize,
            bytes: self.size,
        };
        let request = WorkRequest {
            local_mr: self.local_mr,
            remote_addr: self.peer_buffer.address.wrapping_add(remote),
            rkey: self.peer_buffer.rkey,
            inline: self.size <= self.params.inline,
            // The SEND that follows it completes for both.
            unsignalled: self.params.notifies(),
            ..WorkRequest::new(opcode, 0, &span)
        };
        self.qp_of(ids.start)?
            .post_copies(&mut self.chain, &request, ids)
    }

    /// Empties the CQ, and returns how many completions it held. No more can come than were posted.
    fn poll(&mut self, batch: &mut WcBatch) -> Result<usize, PassError> {
        let size_stats = self.stats.sizes.get_mut(self.index).ok_or(ERANGE)?;
        let mut failure = None;
        let drained = self.cq.drain(batch, None, |completions| {
            let now = sys::now();
            for completion in completions {
                let mut counted = self.state.complete(completion, now);
                if let (Ok(_), Some(verifier)) = (&counted, &mut self.verifier) {
                    let checked = verifier.check(&self.state, completion, self.size);
                    counted = checked.and(counted);
                }
                match counted {
                    Ok(Some(nanos)) => size_stats.latency.add(nanos),
                    Ok(None) => (),
                    Err(next) => keep_cause(&mut failure, next),
                }
            }
            failure.as_ref().map_or(Ok(()), |_| Err(()))
        });
        let drained = drained.map_err(PassError::failed_to("poll the CQ"))?;
        drained.or_else(|()| Err(self.explain(&mut failure)?.unwrap_or(PassError::Stopped)))
    }

    /// Says how far the pass is, for a finding.
    fn when(&self) -> Result<Text> {
        text!("at {} bytes", self.size)
    }

    /// Logs the progress, and looks for an overrun, a stall or a failure of the peer.
    #[inline(never)]
    fn tick(&mut self) -> Result<(), PassError> {
        let channel = self.pass.channel;
        let sends = self.state.sends;
        if channel.is_new_second() {
            let size = self.size;
            let received = self.state.receives.completed;
            self.pass.announce(format_args!(
                "{size} bytes: {}/{} completions of sends, {received} of receives",
                sends.completed, sends.posted
            ));
        }
        if self.cq.overruns() > 0 {
            return self.explain(&mut None)?.map_or(Ok(()), Err);
        }
        let waiting = sends.outstanding() > 0 || self.state.is_expecting();
        self.idle_ticks = if waiting { self.idle_ticks + 1 } else { 0 };
        let stall_ticks = self
            .pass
            .stall_ticks()
            .saturating_add(self.params.transit_ticks());
        // One last poll keeps a completion that has only just come from being reported as lost.
        if self.idle_ticks >= stall_ticks
            && self.pass.can_blame_device()
            && self.poll(&mut *WcBatch::new()?)? == 0
        {
            return Err(self.stall()?);
        }
        channel.check_peer(GRACE_TICKS)?;

        let done = sends.completed + self.state.receives.completed;
        channel.completions.set(done);
        // By this time a working peer has reported its own stall, and a dead one has timed out.
        match self.idle_timer.tick([done, channel.peer_completions.get()]) {
            idle if idle < stall_ticks + PEER_TIMEOUT_TICKS => Ok(()),
            idle => Err(PassError::inconclusive(format_args!(
                "the peer did no work for {} s",
                idle / TICKS_PER_SECOND
            ))),
        }
    }
}
