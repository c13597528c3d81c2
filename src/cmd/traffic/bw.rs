// SPDX-License-Identifier: GPL-2.0

//! One side of a pass of `bw`.

mod explain;

use super::{
    channel::{GRACE_TICKS, PEER_TIMEOUT_TICKS},
    error::PassError,
    model::{
        bw::BwState,
        params::{Bw, Op, TestParams},
        wire::Message,
        IdleTimer, MIN_STALL_TICKS, TICKS_PER_SECOND,
    },
    object_list::ObjectList,
    pass::Pass,
    side::PostReceives,
    stats::Stats,
};
use crate::{
    ib::{
        cm::CmId,
        types::{Opcode, Status},
        Access, Buffer, Cq, MappedMr, MrKeys, Qp, QpSpec, Span, Transport, WcBatch, WorkRequest,
        WrChain,
    },
    sys,
    util::text::{size, text, Text},
};
use core::ops::Range;
use explain::{keep_cause, registration_error};
use kernel::prelude::*;

/// Sends and receives the messages of one pass.
struct BwRunner<'a> {
    pass: &'a Pass<'a>,
    params: &'a Bw,
    state: &'a mut BwState,
    cq: &'a Cq<'a>,
    qp: &'a Qp<'a>,
    chain: &'a mut WrChain,
    opcode: Opcode,
    /// The keys of this side's MR, if it has one.
    local_mr: Option<MrKeys<'a>>,
    /// The key of the peer's MR.
    rkey: u32,
    /// Whether a sender must be told of each receive, because the transport has no RNR retry.
    uses_credits: bool,
    /// How many receives the peer knows of.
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

/// Returns what the MR of a side is registered for, if it needs one.
fn access(pass: &Pass<'_>, params: &Bw) -> Option<Access> {
    let is_target = params.is_target(pass.role);
    // On iWARP the response to a READ is a WRITE to the requester.
    let is_read_sink = pass.port.transport() == Transport::Iwarp && params.sends(pass.role);
    let access = Access {
        local_write: true,
        remote_read: params.op == Op::Read && is_target,
        remote_write: params.op == Op::Write && is_target || params.op == Op::Read && is_read_sink,
        remote_atomic: false,
    };
    (access.remote_read || access.remote_write).then_some(access)
}

/// Posts a receive into the whole buffer for each of `ids`.
fn post_receives(qp: &Qp<'_>, chain: &mut WrChain, params: &Bw, ids: Range<u64>) -> Result {
    let span = Span {
        offset: 0,
        bytes: params.largest(),
    };
    qp.post_copies(chain, &WorkRequest::new(Opcode::Receive, 0, &span), ids)
}

/// Runs the test, and exchanges results with the peer.
#[inline(never)]
pub(super) fn run(pass: &Pass<'_>, params: &Bw, stats: &mut Stats) -> Result<(), PassError> {
    let start = sys::now();
    let device = pass.port.device();
    let abort = |action, error| pass.abort(PassError::failed_to(action)(error));
    let mut state = new_state(pass, params).map_err(|error| pass.abort(error))?;
    // The buffer is both source and sink, and stays all zeros.
    let buffer = Buffer::new(device, params.largest() as usize, params.largest());
    let buffer = buffer.map_err(|error| abort("map the buffer", error))?;
    let cq =
        Cq::counted(device, params.cqe, None).map_err(|error| abort("create the CQ", error))?;
    let mr = map_mr(pass, params, &cq, &buffer).map_err(|error| pass.abort(error))?;
    let mut chain = WrChain::new().map_err(|error| pass.abort(error))?;

    let receives = state.next_receives();
    let connections = connect(pass, params, &cq, &buffer, &mut |id| {
        post_receives(id.qp()?, &mut chain, params, receives.clone())
    });
    let connections = connections.map_err(|error| pass.abort(error))?;
    let qp = connections.first().ok_or(ERANGE)?.qp()?;
    if let Some(registration) = mr.as_deref().zip(access(pass, params)) {
        register(pass, qp, &cq, registration).map_err(|error| pass.abort(error))?;
    }
    let local_mr = mr.as_deref().map(MappedMr::keys);
    pass.channel
        .send_ready(local_mr.map_or(0, |keys| keys.rkey));
    let rkey = pass
        .channel
        .wait_until_ready()
        .map_err(|error| pass.abort(error))?;

    let connected = sys::now();
    stats.connect_nanos += connected - start;
    let mut runner = BwRunner {
        pass,
        params,
        state: &mut state,
        cq: &cq,
        qp,
        chain: &mut chain,
        local_mr,
        rkey,
        opcode: match params.op {
            Op::Send => Opcode::Send,
            Op::Write => Opcode::Write,
            Op::Read => Opcode::Read,
        },
        uses_credits: params.op == Op::Send && pass.port.transport() == Transport::Iwarp,
        advertised_receives: params.receives().into(),
        index: 0,
        size: 0,
        last_busy: connected,
        idle_ticks: 0,
        idle_timer: IdleTimer::default(),
        stats,
    };
    let result = runner.sweep();
    runner.stats.work_nanos += sys::now() - connected;
    runner.stats.completions += runner.state.sends.completed + runner.state.receives.completed;
    pass.finish(result)?;
    runner.check_extra_completions()
}

#[inline(never)]
fn new_state(pass: &Pass<'_>, params: &Bw) -> Result<KBox<BwState>> {
    Ok(KBox::new(BwState::new(*params, pass.role)?, GFP_KERNEL)?)
}

/// Returns an MR for the whole buffer, if this side needs one.
#[inline(never)]
fn map_mr<'a>(
    pass: &Pass<'a>,
    params: &Bw,
    cq: &'a Cq<'a>,
    buffer: &'a Buffer<'a>,
) -> Result<Option<KBox<MappedMr<'a>>>, PassError> {
    if access(pass, params).is_none() {
        return Ok(None);
    }
    let bytes = size(params.largest().into());
    let mr = MappedMr::whole(pass.pd, cq, buffer).map_err(PassError::failed_to(format_args!(
        "register {bytes} for RDMA"
    )))?;
    Ok(Some(KBox::new(mr, GFP_KERNEL)?))
}

/// Makes the one data connection.
#[inline(never)]
fn connect<'a>(
    pass: &Pass<'a>,
    params: &Bw,
    cq: &'a Cq<'a>,
    buffer: &'a Buffer<'a>,
    post_receives: PostReceives<'a, '_>,
) -> Result<ObjectList<'a, CmId<'a>>, PassError> {
    let attrs = TestParams::Bw(*params).attrs(Buffer::sges(params.largest()));
    let spec = QpSpec {
        buffer: Some(buffer),
        ..QpSpec::new(pass.port, pass.pd, cq, attrs.queues)
    };
    let mut connections = ObjectList::new(pass.worker, 1, None)?;
    connections.push(pass.connect(0, &spec, post_receives)?)?;
    pass.close_listener();
    Ok(connections)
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

impl BwRunner<'_> {
    /// Sends and receives the messages of each size.
    #[inline(never)]
    fn sweep(&mut self) -> Result<(), PassError> {
        let channel = self.pass.channel;
        let role = self.pass.role;
        let mut batch = WcBatch::new()?;
        for (index, (size, iters)) in self.params.sizes().enumerate() {
            self.index = index;
            self.size = size;
            let mut own_timing = None;
            let mut peer_timing = None;
            if self.params.sends(role) {
                self.state.begin(iters);
                while self.state.timing().is_none() {
                    self.step(&mut batch)?;
                }
                own_timing = self.state.timing();
                channel.send(&Message::Timing(
                    index as u8,
                    own_timing.unwrap_or_default(),
                ));
            }
            // Waiting for the peer's timing also keeps the two directions on the same size.
            while self.params.is_target(role) && peer_timing.is_none() {
                self.step(&mut batch)?;
                peer_timing = channel.peer_timings.get(index).ok_or(ERANGE)?.get();
            }
            self.stats
                .sizes
                .get_mut(index)
                .ok_or(ERANGE)?
                .add([own_timing, peer_timing]);
        }
        while self.state.is_expecting() {
            self.step(&mut batch)?;
        }
        Ok(())
    }

    /// Posts what there is room for, and takes what has completed.
    fn step(&mut self, batch: &mut WcBatch) -> Result<(), PassError> {
        let channel = self.pass.channel;
        if channel.poll()? {
            self.tick()?;
        }
        let depth = u64::from(self.params.receives());
        let credit = if self.uses_credits {
            channel.peer_receives.get().max(depth)
        } else {
            u64::MAX
        };
        let sends = self.state.next_sends(credit, channel.now());
        if !sends.is_empty() {
            let span = Span {
                offset: 0,
                bytes: self.size,
            };
            let request = WorkRequest {
                local_mr: self.local_mr,
                remote_addr: MappedMr::IOVA,
                rkey: self.rkey,
                ..WorkRequest::new(self.opcode, 0, &span)
            };
            self.qp
                .post_copies(self.chain, &request, sends)
                .map_err(|error| self.explain_post_error(error))?;
        }

        if self.poll(batch)? == 0 {
            channel
                .mode()
                .rest(channel.now().saturating_sub(self.last_busy));
            return Ok(());
        }
        self.last_busy = channel.now();
        self.idle_ticks = 0;
        let receives = self.state.next_receives();
        if !receives.is_empty() {
            post_receives(self.qp, self.chain, self.params, receives)
                .map_err(|error| self.explain_post_error(error))?;
        }
        if self.uses_credits
            && self.state.receives.posted - self.advertised_receives >= depth.div_ceil(4)
        {
            self.advertised_receives = self.state.receives.posted;
            channel.send(&Message::Credit(self.advertised_receives));
        }
        Ok(())
    }

    /// Empties the CQ, and returns how many completions it held. No more can come than were posted.
    fn poll(&mut self, batch: &mut WcBatch) -> Result<usize, PassError> {
        let size_stats = self.stats.sizes.get_mut(self.index).ok_or(ERANGE)?;
        let mut failure = None;
        let drained = self.cq.drain(batch, None, |completions| {
            let now = sys::now();
            for completion in completions {
                match self.state.complete(completion, now) {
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
            return Err(self.stall(self.qp.state_name().ok())?);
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
