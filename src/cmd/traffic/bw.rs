// SPDX-License-Identifier: GPL-2.0

//! One side of a pass of `bw`.

mod explain;

use super::{
    channel::SILENT,
    held::Held,
    model::{
        bw::{Headway, Stream},
        params::{Bw, Op, TestParams},
        wire::Message,
        Failure, Fault, PATIENCE, TICKS,
    },
    side::Pass,
    stats::Stats,
    stop::Stop,
};
use crate::{
    ib::{
        types::{Opcode, Status},
        Access, Buffer, Cq, MappedMr, MrKeys, Qp, QpSpec, Span, Transport, WcBatch, WorkRequest,
        WrChain,
    },
    report::{Finding, Kind},
    sys,
    util::text::{size, text, Text},
};
use core::ops::Range;
use kernel::prelude::*;

struct Engine<'a> {
    pass: &'a Pass<'a>,
    params: Bw,
    book: Stream,
    cq: &'a Cq<'a>,
    qp: &'a Qp<'a>,
    chain: KBox<WrChain>,
    opcode: Opcode,
    /// The keys of this side's MR, if it has one.
    local_mr: Option<MrKeys<'a>>,
    /// The key of the peer's MR.
    rkey: u32,
    /// Whether a sender must be told of each receive, because the transport cannot wait for one.
    credits: bool,
    /// How many receives the peer knows of.
    told: u64,
    /// The index of the present size, and its bytes.
    index: usize,
    size: u32,
    last_busy: u64,
    /// Ticks since the last completion.
    quiet: u32,
    /// The completions of both sides. The target of RDMA has none of its own to go by.
    headway: Headway,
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

/// Runs the pass, and takes leave of the peer.
#[inline(never)]
pub(super) fn run(pass: &Pass<'_>, params: Bw, stats: &mut Stats) -> Result<(), Stop> {
    let part = |stop| pass.part(Err(stop)).err().unwrap_or(Stop::Halted);
    let (start, line) = (sys::now(), pass.line);
    let mut book = Stream::new(params, pass.role).map_err(|it| part(it.into()))?;
    // The buffer is both source and sink, and stays all zeros.
    let bytes = params.largest();
    let buffer = Buffer::new(pass.port.device(), bytes as usize, bytes);
    let buffer = buffer.map_err(Stop::at("map the buffer")).map_err(part)?;
    let cq = Cq::counted(pass.port.device(), params.cqe, None);
    let cq = cq.map_err(Stop::at("create the CQ")).map_err(part)?;
    let access = access(pass, &params);
    let mr = access
        .map(|_| MappedMr::whole(pass.pd, &cq, &buffer))
        .transpose();
    let mr = mr
        .map_err(Stop::at(format_args!(
            "register {} for RDMA",
            size(bytes.into())
        )))
        .map_err(part)?;
    let mut chain = WrChain::new().map_err(|error| part(error.into()))?;
    let queues = TestParams::Bw(params)
        .attrs(Buffer::sges(params.largest()))
        .queues;
    let spec = QpSpec {
        buffer: Some(&buffer),
        ..QpSpec::new(pass.port, pass.pd, &cq, queues)
    };

    let mut held = Held::new(pass.worker, 1, None).map_err(|it| part(it.into()))?;
    let ids = book.next_receives();
    let qp = pass.connect(0, &spec, &mut |id| {
        post_receives(id.qp()?, &mut chain, &params, ids.clone())
    });
    held.push(qp.map_err(part)?)?;
    let qp = held.first().ok_or(ERANGE)?.qp()?;
    pass.connected();
    if let Some(registration) = mr.as_ref().zip(access) {
        register(pass, qp, &cq, registration).map_err(part)?;
    }
    let local_mr = mr.as_ref().map(MappedMr::keys);
    line.say(Message::Ready(local_mr.map_or(0, |keys| keys.rkey)));
    let rkey = line
        .until("get ready", || Ok(line.ready.get()))
        .map_err(part)?;

    let connected = sys::now();
    stats.connecting += connected - start;
    let mut engine = Engine {
        pass,
        params,
        book,
        cq: &cq,
        qp,
        chain,
        local_mr,
        rkey,
        opcode: match params.op {
            Op::Send => Opcode::Send,
            Op::Write => Opcode::Write,
            Op::Read => Opcode::Read,
        },
        credits: params.op == Op::Send && pass.port.transport() == Transport::Iwarp,
        told: params.receives().into(),
        index: 0,
        size: 0,
        last_busy: connected,
        quiet: 0,
        headway: Headway::default(),
        stats,
    };
    let result = engine.sweep();
    engine.stats.working += sys::now() - connected;
    engine.stats.completions += engine.book.sends.completed + engine.book.receives.completed;
    pass.part(result)?;
    engine.look_for_extras()
}

/// Registers the MR of the QP's buffer.
#[inline(never)]
fn register(
    pass: &Pass<'_>,
    qp: &Qp<'_>,
    cq: &Cq<'_>,
    registration: (&MappedMr<'_>, Access),
) -> Result<(), Stop> {
    let request = WorkRequest {
        opcode: Opcode::Register,
        registration: Some(registration),
        ..WorkRequest::default()
    };
    qp.post(&request).map_err(Stop::at("post a registration"))?;
    let (mut batch, mut ticks, side) = (WcBatch::new()?, 0, pass.role);
    while ticks < PATIENCE {
        ticks += u32::from(pass.line.check_stop()?);
        match cq.poll(&mut batch)?.next() {
            None => sys::nap(200),
            Some(completion) if completion.status == Status::SUCCESS => return Ok(()),
            Some(completion) => {
                let failure = Failure {
                    fault: Fault::Failed,
                    completion,
                    posted: 1,
                    completed: 0,
                };
                let finding = failure.finding(side, Some(qp.number()), "registering its MR")?;
                return Err(match failure.is_flush() {
                    true => Stop::starved(finding),
                    false => Stop::found(finding, None),
                });
            }
        }
    }
    let summary = text!(
        "the registration of an MR never completed on QP {} of the {side}",
        qp.number()
    )?;
    Err(Stop::found(
        Finding::new(Kind::LostCompletion, summary)?,
        None,
    ))
}

impl Engine<'_> {
    #[inline(never)]
    fn sweep(&mut self) -> Result<(), Stop> {
        let (line, role, mut batch) = (self.pass.line, self.pass.role, WcBatch::new()?);
        for (index, (size, iters)) in self.params.sizes().enumerate() {
            (self.index, self.size) = (index, size);
            let mut timings = [None; 2];
            if self.params.sends(role) {
                self.book.begin(iters);
                while self.book.timing().is_none() {
                    self.pump(&mut batch)?;
                }
                timings[0] = self.book.timing();
                line.say(Message::Timed(index as u8, timings[0].unwrap_or_default()));
            }
            // This also keeps the two directions on the same size.
            while self.params.is_target(role) && timings[1].is_none() {
                self.pump(&mut batch)?;
                timings[1] = line.timings.get(index).ok_or(ERANGE)?.get();
            }
            self.stats.rows.get_mut(index).ok_or(ERANGE)?.add(timings);
        }
        while self.book.is_expecting() {
            self.pump(&mut batch)?;
        }
        Ok(())
    }

    /// Posts what there is room for, and takes what has completed.
    fn pump(&mut self, batch: &mut WcBatch) -> Result<(), Stop> {
        let line = self.pass.line;
        if line.tend()? {
            self.tick()?;
        }
        let depth = u64::from(self.params.receives());
        let credit = if self.credits {
            line.credit.get().max(depth)
        } else {
            u64::MAX
        };
        let sends = self.book.next_sends(credit, line.now());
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
                .post_copies(&mut self.chain, &request, sends)
                .map_err(|it| self.refused(it))?;
        }

        if self.poll(batch)? == 0 {
            line.rest(line.now().saturating_sub(self.last_busy));
            return Ok(());
        }
        (self.last_busy, self.quiet) = (line.now(), 0);
        let receives = self.book.next_receives();
        if !receives.is_empty() {
            post_receives(self.qp, &mut self.chain, &self.params, receives)
                .map_err(|it| self.refused(it))?;
        }
        if self.credits && self.book.receives.posted - self.told >= depth.div_ceil(4) {
            self.told = self.book.receives.posted;
            line.say(Message::Credit(self.told));
        }
        Ok(())
    }

    /// Empties the CQ, and returns how many completions it held. No more can come than were posted.
    fn poll(&mut self, batch: &mut WcBatch) -> Result<usize, Stop> {
        let row = self.stats.rows.get_mut(self.index).ok_or(ERANGE)?;
        let drained = self.cq.drain(batch, usize::MAX, |completions| {
            let now = sys::now();
            let mut failure = None::<Failure>;
            for completion in completions {
                match self.book.complete(completion, now) {
                    Ok(latency) => latency.into_iter().for_each(|nanos| row.latency.add(nanos)),
                    Err(next) => failure = Some(failure.map_or(next, |first| first.or_cause(next))),
                }
            }
            failure.map_or(Ok(()), Err)
        });
        let drained = drained.map_err(Stop::at("poll the CQ"))?;
        drained.or_else(|failure| Err(self.explain(Some(failure))?.unwrap_or(Stop::Halted)))
    }

    fn when(&self) -> Result<Text> {
        text!("at {} bytes", self.size)
    }

    #[inline(never)]
    fn tick(&mut self) -> Result<(), Stop> {
        let (line, sends) = (self.pass.line, self.book.sends);
        if line.is_new_second() {
            let (size, received) = (self.size, self.book.receives.completed);
            self.pass.announce(format_args!(
                "{size} bytes: {}/{} completions of sends, {received} of receives",
                sends.completed, sends.posted
            ));
        }
        if self.cq.overruns() > 0 {
            return self.explain(None)?.map_or(Ok(()), Err);
        }
        let waiting = sends.outstanding() > 0 || self.book.is_expecting();
        self.quiet = if waiting { self.quiet + 1 } else { 0 };
        let patience = self
            .pass
            .stall_ticks()
            .saturating_add(self.params.transit());
        if self.quiet >= patience && self.pass.may_blame() && self.poll(&mut *WcBatch::new()?)? == 0
        {
            return Err(self.stall()?);
        }
        line.check(2 * TICKS)?;

        let done = sends.completed + self.book.receives.completed;
        line.done.set(done);
        // By then a sound peer has reported its own stall, and a dead one has been given up on.
        match self.headway.tick([done, line.peer_done.get()]) {
            idle if idle < patience + SILENT => Ok(()),
            idle => Err(Stop::mark_inconclusive(format_args!(
                "the peer did no work for {} s",
                idle / TICKS
            ))),
        }
    }
}
