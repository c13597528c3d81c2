// SPDX-License-Identifier: GPL-2.0

//! One side of a pass of `pingpong`.

mod explain;
mod stall;

use super::{
    held::Held,
    model::{
        params::{Mode, Pingpong, TestParams},
        payload::Payload,
        pingpong::{PingpongState, Turn},
        wire::Message,
        Failure, Fault, Role, TICKS,
    },
    side::Pass,
    stats::Stats,
    stop::Stop,
};
use crate::{
    ib::{
        cm::CmId,
        types::{Completion, Opcode},
        Buffer, Completions, Cq, QpSpec, Span, Srq, WcBatch, WorkRequest,
    },
    sys,
};
use kernel::{prelude::*, sync::Arc};

/// Sends that are posted between two looks at the CQs.
const POSTS: usize = 64;
/// How long completions are given to slip in between the last poll and arming.
const LINGER_MS: u32 = 20;
/// How long the errors or events that go with a fault are given to arrive.
const AFTERMATH_MS: u32 = 200;

/// What is to be done about a CQ.
#[derive(Clone, Copy, PartialEq)]
enum Watch {
    Poll,
    Arm,
    /// Nothing, until it has had more events than this.
    Sleep(u64),
}

struct Engine<'a> {
    pass: &'a Pass<'a>,
    params: Pingpong,
    book: PingpongState,
    buffer: &'a Buffer<'a>,
    cqs: &'a [Cq<'a>],
    srq: Option<&'a Srq<'a>>,
    qps: &'a [CmId<'a>],
    watches: KVVec<Watch>,
    arms: u64,
    /// When each QP last sent.
    times: KVVec<u64>,
    message: KVVec<u8>,
    stats: &'a mut Stats,
}

/// Returns where the message of `slot` is received. The one that it sends follows.
fn inbound(params: &Pingpong, slot: u32) -> Span {
    Span {
        offset: 2 * slot as usize * params.stride(),
        bytes: params.size,
    }
}

fn events(cq: &Cq<'_>) -> u64 {
    cq.events().completions()
}

/// Runs the pass, and takes leave of the peer.
#[inline(never)]
pub(super) fn run(pass: &Pass<'_>, params: Pingpong, stats: &mut Stats) -> Result<(), Stop> {
    let part = |stop| pass.part(Err(stop)).err().unwrap_or(Stop::Halted);
    let start = sys::now();
    let wakeup = sys::Completion::new().map_err(|error| part(error.into()))?;
    let buffer = Buffer::new(
        pass.port.device(),
        inbound(&params, params.qps).offset,
        params.size,
    );
    let buffer = buffer.map_err(Stop::at("map the buffers")).map_err(part)?;
    let cqs = create_cqs(pass, &params, &wakeup).map_err(part)?;
    let srq = params
        .srq
        .then(|| Srq::with_buffer(pass.pd, params.qps, 1, &buffer).map(|(srq, _)| srq));
    let srq = srq
        .transpose()
        .map_err(Stop::at("create an SRQ"))
        .map_err(part)?;
    let mut qps =
        Held::new(pass.worker, params.qps, Some(pass.port)).map_err(|it| part(it.into()))?;

    let book = connect(pass, &params, &buffer, &cqs, srq.as_ref(), &mut qps).map_err(part)?;
    let connected = sys::now();
    stats.connecting += connected - start;
    let engine = || -> Result<Engine<'_>> {
        Ok(Engine {
            pass,
            params,
            book,
            buffer: &buffer,
            cqs: &cqs,
            srq: srq.as_ref(),
            qps: &qps,
            watches: KVVec::from_elem(Watch::Poll, cqs.len(), GFP_KERNEL)?,
            arms: 0,
            times: KVVec::from_elem(0, qps.len(), GFP_KERNEL)?,
            message: KVVec::from_elem(0, params.size as usize, GFP_KERNEL)?,
            stats: { stats },
        })
    };
    let mut engine = engine().map_err(|it| part(it.into()))?;
    let result = engine.play(&wakeup);
    engine.stats.working += sys::now() - connected;
    engine.stats.completions += engine.book.completions();
    engine.stats.events += cqs.iter().map(events).sum::<u64>();
    if result.is_ok() {
        pass.announce(engine.book.progress());
    }
    pass.part(result)?;
    engine.look_for_extras()
}

#[inline(never)]
fn create_cqs<'a>(
    pass: &Pass<'a>,
    params: &Pingpong,
    wakeup: &Arc<sys::Completion>,
) -> Result<Held<'a, Cq<'a>>, Stop> {
    let mut cqs = Held::new(pass.worker, params.all_cqs(), None)?;
    for number in 1..=params.all_cqs() {
        pass.line.check_stop()?;
        let cq = Cq::counted(pass.port.device(), params.cqe(), Some(wakeup));
        cqs.push(cq.map_err(Stop::at(format_args!("create CQ {number}")))?)?;
    }
    Ok(cqs)
}

/// Connects the QPs, each with a receive posted.
#[inline(never)]
fn connect<'a>(
    pass: &Pass<'a>,
    params: &Pingpong,
    buffer: &'a Buffer<'a>,
    cqs: &'a [Cq<'a>],
    srq: Option<&'a Srq<'a>>,
    qps: &mut Held<'_, CmId<'a>>,
) -> Result<PingpongState, Stop> {
    let (line, queues) = (pass.line, TestParams::Pingpong(*params).attrs(1).queues);
    let mut book = PingpongState::new(*params, pass.role, pass.side.burst)?;
    match pass.role {
        // A local run finds its stalls even if the control connection has one too.
        _ if pass.side.local => (),
        Role::Server => line.say(Message::Ready(0)),
        Role::Client => line.until("get ready", || Ok(line.ready.get())).map(drop)?,
    }
    let mut announced = line.now();
    for qp in 0..params.qps {
        line.check_stop()?;
        if line.now() - announced >= sys::SECOND {
            pass.announce(format_args!("{qp}/{} connections", params.qps));
            announced = line.now();
        }
        let [cq, recv_cq] = params.cqs_of(qp).map(|index| cqs.get(index));
        let plain = QpSpec::new(pass.port, pass.pd, cq.ok_or(ERANGE)?, queues);
        let spec = QpSpec {
            recv_cq,
            srq,
            buffer: Some(buffer),
            ..plain
        };
        let (id, span) = (book.next_receive(qp).ok_or(ERANGE)?, inbound(params, qp));
        let receive = WorkRequest::new(Opcode::Receive, id, &span);
        srq.iter().try_for_each(|srq| srq.post(&receive))?;
        let connection = pass.connect(qp, &spec, &mut |it| match srq {
            Some(_) => Ok(()),
            None => it.qp()?.post(&receive),
        })?;
        book.enrol(connection.qp()?.address())?;
        qps.push(connection)?;
    }
    pass.connected();
    Ok(book)
}

impl Engine<'_> {
    #[inline(never)]
    fn play(&mut self, wakeup: &sys::Completion) -> Result<(), Stop> {
        let (line, mut batch) = (self.pass.line, WcBatch::new()?);
        let mut last_busy = sys::now();
        while !self.book.is_done() {
            let tick = line.tend()?;
            let mut busy = self.sweep(&mut batch)?;
            busy |= self.post()?;
            if self.params.mode == Mode::Event && !self.book.is_done() {
                busy |= self.arm()?;
            }
            if tick {
                self.tick()?;
            }
            match self.params.mode {
                _ if busy => last_busy = line.now(),
                Mode::Poll => line.rest(line.now().saturating_sub(last_busy)),
                Mode::Event => _ = wakeup.wait(20),
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn tick(&mut self) -> Result<(), Stop> {
        let line = self.pass.line;
        self.book.tick();
        if line.is_new_second() {
            self.pass.announce(self.book.progress());
        }
        if let Some(overrun) = self.overrun()? {
            return Err(Stop::found(overrun, None));
        }
        let patience = self.pass.stall_ticks();
        if self.book.is_stalled(patience) && self.pass.may_blame() {
            self.diagnose(patience)?;
        }
        line.check(2 * TICKS)
    }

    fn payload(&self, qp: u32, round: u32, own: bool) -> Payload {
        let sender = match own == (self.pass.role == Role::Client) {
            true => Role::Client,
            false => Role::Server,
        };
        Payload {
            seed: self.pass.side.offer.seed,
            qp,
            round,
            sender,
        }
    }

    /// Posts some of the sends that are due, and tells whether there were any.
    fn post(&mut self) -> Result<bool, Stop> {
        for count in 0..POSTS {
            let Some(turn) = self.book.next_send() else {
                return Ok(count > 0);
            };
            let mut span = inbound(&self.params, turn.slot);
            span.offset += self.params.stride();
            self.payload(turn.qp, turn.round, true)
                .write(&mut self.message);
            self.buffer.write(span.offset, &self.message)?;
            let (index, id) = (turn.qp as usize, turn.id());
            *self.times.get_mut(index).ok_or(ERANGE)? = sys::now();
            let posted = self
                .qps
                .get(index)
                .ok_or(ERANGE)?
                .qp()?
                .post(&WorkRequest::new(Opcode::Send, id, &span));
            posted.map_err(Stop::at("post a send"))?;
        }
        Ok(true)
    }

    /// Polls each CQ that is due once, and tells whether there were completions.
    fn sweep(&mut self, batch: &mut WcBatch) -> Result<bool, Stop> {
        let mut busy = false;
        for (index, cq) in self.cqs.iter().enumerate() {
            if self.watches.get(index) == Some(&Watch::Sleep(events(cq))) {
                continue;
            }
            let completions = cq.poll(batch).map_err(Stop::at("poll a CQ"))?;
            let count = completions.len();
            self.complete(completions)?;
            busy |= count > 0;
            *self.watches.get_mut(index).ok_or(ERANGE)? = match self.params.mode {
                Mode::Event if count < WcBatch::CAPACITY => Watch::Arm,
                _ => Watch::Poll,
            };
        }
        Ok(busy)
    }

    fn complete(&mut self, mut polled: Completions<'_>) -> Result<(), Stop> {
        while let Some(completion) = polled.next() {
            let failure = match self.book.complete(completion) {
                Ok(Some(turn)) => self.receive(turn, completion)?,
                Ok(None) => None,
                Err(failure) => Some(failure),
            };
            if let Some(failure) = failure {
                let rest = polled.filter_map(|it| self.book.complete(it).err());
                let failure = rest.fold(failure, Failure::or_cause);
                return Err(self.explain(failure)?);
            }
        }
        Ok(())
    }

    /// Checks a message, and posts the next receive in its place.
    fn receive(&mut self, turn: Turn, completion: Completion) -> Result<Option<Failure>, Stop> {
        let (index, span) = (turn.qp as usize, inbound(&self.params, turn.slot));
        if let (Role::Client, Some(&sent)) = (self.pass.role, self.times.get(index)) {
            self.stats.round_trips.add(sys::now().saturating_sub(sent));
        }
        self.buffer.read(span.offset, &mut self.message)?;
        if let Err(damage) = self
            .payload(turn.qp, turn.round, false)
            .check(&self.message)
        {
            return Ok(Some(self.book.failure(Fault::Corrupt(damage), completion)));
        }
        let posted = match (self.book.next_receive(turn.slot), self.srq) {
            (None, _) => Ok(()),
            (Some(id), Some(srq)) => srq.post(&WorkRequest::new(Opcode::Receive, id, &span)),
            (Some(id), None) => self
                .qps
                .get(index)
                .ok_or(ERANGE)?
                .qp()?
                .post(&WorkRequest::new(Opcode::Receive, id, &span)),
        };
        posted.map(|()| None).map_err(Stop::at("post a receive"))
    }

    /// Arms the CQs that were emptied, and tells whether one must be polled again.
    fn arm(&mut self) -> Result<bool, Stop> {
        if !self.watches.contains(&Watch::Arm) {
            return Ok(false);
        }
        // Arming must report a completion that came after the last poll. That seldom happens by
        // chance, and only the last such completion has no later event to hide its loss.
        self.arms += 1;
        if self.book.is_ending() || self.arms.is_power_of_two() {
            sys::sleep(LINGER_MS);
        }
        let mut missed = false;
        for (watch, cq) in self
            .watches
            .iter_mut()
            .zip(self.cqs)
            .filter(|it| *it.0 == Watch::Arm)
        {
            *watch = Watch::Sleep(events(cq));
            if cq.arm().map_err(Stop::at("arm a CQ"))? {
                (*watch, missed) = (Watch::Poll, true);
            }
        }
        Ok(missed)
    }
}
