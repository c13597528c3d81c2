// SPDX-License-Identifier: GPL-2.0

//! Teardown against traffic and events.
//!
//! Each of two connected QPs has a thread that posts and polls, and another that flushes or
//! disconnects it meanwhile. Whichever is the last to finish destroys the QP, while the other QP
//! may still be sending to it.

use super::{
    pace,
    requests::{Requests, MAX_REQUESTS},
    Race,
};
use crate::{
    cmd::check::{
        connector::Qps,
        contract::{Arming, End, Opcode, Rule},
        loopback::{Loopback, TrialError, TrialResult},
    },
    ib::{
        cm::Listener,
        types::{CqKind, QpCap, Quirk},
        Buffer, Cq, MappedMr, MrKeys, QpSpec, SharedQp, Span, Srq, Transport, WcBatch, WorkRequest,
    },
    run::Worker,
    sys::{self, compat::EOPNOTSUPP, PollMode, MILLISECOND},
    util::random::Random,
};
use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// Two threads that disturb, and then two that post. If threads cannot be started, the roles are
/// done one after the other in that order.
const THREADS: usize = 4;
/// The most requests that a thread keeps in a queue.
const WINDOW: usize = 6;
const MAX_BYTES: u32 = 9001;
/// The longest that a thread waits for the others to get somewhere.
const PATIENCE: u64 = 20 * MILLISECOND;
/// The most requests that one end posts.
const MAX_POSTS: usize = MAX_REQUESTS / 2 - 8;

/// What the second thread of a QP does while the first is posting.
#[derive(Clone, Copy, PartialEq)]
enum Disturbance {
    Query,
    Flush,
    /// This flushes a QP that rdma_cm did not connect.
    Disconnect,
    Deregister,
}

/// What becomes of a QP once its posting has ended.
#[derive(Clone, Copy, PartialEq)]
enum Ending {
    /// It is flushed, and all its requests must complete.
    Flush,
    Reset,
    Destroy,
}

/// The plan and the progress of one QP.
struct EndState {
    posts: usize,
    disturbance: Disturbance,
    /// How many requests both ends have posted when it comes.
    disturb_after: usize,
    ending: Ending,
    seed: u64,
    /// Whether a thread has begun to flush the QP, and whether it has done so.
    is_flushing: AtomicBool,
    is_flushed: AtomicBool,
}

impl EndState {
    fn new(random: &mut Random) -> Self {
        use Disturbance::{Deregister, Disconnect, Query};
        let posts = 1 + random.below(MAX_POSTS);
        let disturbances = [Query, Deregister, Disconnect, Disturbance::Flush];
        let endings = [Ending::Flush, Ending::Flush, Ending::Reset, Ending::Destroy];
        Self {
            posts,
            disturbance: disturbances[random.below(disturbances.len())],
            disturb_after: random.below(2 * posts),
            ending: endings[random.below(endings.len())],
            seed: random.bits(),
            is_flushing: AtomicBool::new(false),
            is_flushed: AtomicBool::new(false),
        }
    }
}

/// What the threads take when they start, and destroy when they are done.
struct Owned<'a> {
    /// The reference of each thread to its QP. These go before the MR that they may register.
    qps: [Option<Arc<SharedQp<'a>>>; THREADS],
    mr: Option<MappedMr<'a>>,
}

/// One race between two QPs.
struct PairRace<'a> {
    owned: Pin<KBox<Mutex<Owned<'a>>>>,
    ends: [EndState; 2],
    cqs: [&'a Cq<'a>; 2],
    srq: Option<&'a Srq<'a>>,
    keys: Option<MrKeys<'a>>,
    /// The opcodes of the sends.
    opcodes: &'static [Opcode],
    requests: Requests<'a>,
    started: AtomicUsize,
    is_iwarp: bool,
    timeout: u64,
}

/// Races pair after pair, connected through `listener` if there is one.
#[inline(never)]
pub(super) fn run(
    race: &Race<'_>,
    loopback: &Loopback<'_>,
    listener: Option<&Listener<'_>>,
) -> TrialResult {
    let device = loopback.port.device();
    let buffer = KBox::new(
        Buffer::new(device, MAX_BYTES as usize, MAX_BYTES)?,
        GFP_KERNEL,
    )?;
    let mut batch = WcBatch::new()?;
    race.repeat(loopback.worker, 0, &mut |random| {
        let cqs = create_cqs(loopback, random)?;
        let srq = create_srq(loopback, &buffer, random)?;
        let srq = srq.as_deref();
        let mut pair = PairRace::new(race, loopback, &cqs, srq, random)?;
        pair.connect(loopback, &buffer, listener)?;
        race.in_parallel(loopback.worker, THREADS, &|worker, role| {
            pair.play(worker, role)
        })?;
        race.count_teardowns(2);
        race.totals.expects_traffic.store(true, SeqCst);
        // A driver that leaves the completions of a destroyed QP may have left one too many.
        for cq in &*cqs {
            pair.requests.poll(cq, &mut batch)?;
        }
        listener.map_or(Ok(()), |_| pace(loopback.worker))?;
        loopback.worker.begin_teardown();
        Ok(())
    })
}

#[inline(never)]
fn create_cqs<'a>(loopback: &Loopback<'a>, random: &mut Random) -> Result<KBox<[Cq<'a>; 2]>> {
    let device = loopback.port.device();
    let mut create = || {
        // An adapter keeps an EQ for each vector that has been used.
        let vector = random.below(device.vectors().min(2) as usize) as u16;
        Cq::of_kind(device, CqKind::Created, MAX_REQUESTS as u16, vector)
    };
    Ok(KBox::new([create()?, create()?], GFP_KERNEL)?)
}

/// Sometimes creates an SRQ for both ends.
#[inline(never)]
fn create_srq<'a>(
    loopback: &'a Loopback<'a>,
    buffer: &'a Buffer<'a>,
    random: &mut Random,
) -> Result<Option<KBox<Srq<'a>>>> {
    if random.below(4) != 0 {
        return Ok(None);
    }
    // A receive that a QP has taken when it is reset or destroyed may keep its slot.
    match Srq::with_buffer(&loopback.pd, MAX_REQUESTS as u32, 1, buffer) {
        Ok((srq, _)) => Ok(Some(KBox::new(srq, GFP_KERNEL)?)),
        Err(EOPNOTSUPP) => Ok(None),
        Err(error) => Err(error),
    }
}

impl<'a> PairRace<'a> {
    #[inline(never)]
    fn new(
        race: &'a Race<'a>,
        loopback: &Loopback<'_>,
        [first, second]: &'a [Cq<'a>; 2],
        srq: Option<&'a Srq<'a>>,
        random: &mut Random,
    ) -> Result<KBox<Self>> {
        let device = loopback.port.device();
        let owned = Owned {
            qps: [const { None }; THREADS],
            mr: None,
        };
        let mixes: [&[Opcode]; 4] = [
            &[Opcode::Send],
            &[Opcode::Write],
            &[Opcode::Read],
            &[Opcode::Send, Opcode::Write, Opcode::Read],
        ];
        let has_rdma = device.has_fast_registration() && device.max_read_sges() > 0;
        let shares_cq = random.below(3) == 0 && !race.avoids(device, Quirk::DestroyBreaksPoll);
        let pair = Self {
            owned: KBox::pin_init(new_mutex!(owned), GFP_KERNEL)?,
            ends: [EndState::new(random), EndState::new(random)],
            cqs: [first, if shares_cq { first } else { second }],
            srq,
            keys: None,
            opcodes: mixes[random.below(mixes.len()) * usize::from(has_rdma)],
            requests: Requests::new(race.totals)?,
            started: AtomicUsize::new(0),
            is_iwarp: loopback.port.transport() == Transport::Iwarp,
            timeout: loopback.connector.timeout,
        };
        Ok(KBox::new(pair, GFP_KERNEL)?)
    }

    #[inline(never)]
    fn specs(
        &self,
        loopback: &'a Loopback<'a>,
        buffer: &'a Buffer<'a>,
    ) -> Result<KBox<[QpSpec<'a>; 2]>> {
        let queues = QpCap {
            send_wr: 2 * WINDOW as u32,
            recv_wr: 2 * WINDOW as u32,
            send_sge: 1,
            recv_sge: 1,
            ..QpCap::default()
        };
        let specs = self.cqs.map(|cq| QpSpec {
            srq: self.srq,
            buffer: Some(buffer),
            ..QpSpec::new(loopback.port, &loopback.pd, cq, queues)
        });
        Ok(KBox::new(specs, GFP_KERNEL)?)
    }

    /// Connects the QPs, and registers the MR if the opcodes need one.
    #[inline(never)]
    fn connect(
        &mut self,
        loopback: &'a Loopback<'a>,
        buffer: &'a Buffer<'a>,
        listener: Option<&'a Listener<'a>>,
    ) -> TrialResult {
        if self.opcodes.iter().any(|opcode| opcode.is_remote()) {
            self.map(loopback, buffer)?;
        }
        let specs = self.specs(loopback, buffer)?;
        let check_stop = || loopback.worker.check_stop();
        let qps = match listener {
            Some(listener) => Qps::connect(&specs, listener, &check_stop)?.0,
            None => loopback.connector.connect(&specs, &check_stop)?,
        };
        let mut owned = self.owned.lock();
        if let Some(mr) = &owned.mr {
            loopback.register(qps.get(End::A)?, self.cqs[End::A as usize], mr)?;
        }
        let [a, b] = Qps::share(qps)?;
        // iWARP ends the connection at a message that finds no receive.
        for (end, qp) in [&a, &b].into_iter().enumerate() {
            (0..WINDOW).try_for_each(|_| self.post(qp, end, Opcode::Receive, MAX_BYTES))?;
        }
        owned.qps = [Some(a.clone()), Some(b.clone()), Some(a), Some(b)];
        Ok(())
    }

    #[inline(never)]
    fn map(&mut self, loopback: &'a Loopback<'a>, buffer: &'a Buffer<'a>) -> Result {
        let mr = MappedMr::whole(&loopback.pd, self.cqs[End::A as usize], buffer)?;
        self.keys = Some(mr.keys());
        self.owned.lock().mr = Some(mr);
        Ok(())
    }

    /// Returns the numbers of the send and the receive queue of `end`.
    fn queues(end: usize) -> [u8; 2] {
        [2 * end as u8, 2 * end as u8 + 1]
    }

    #[inline(never)]
    fn post(&self, qp: &SharedQp<'_>, end: usize, opcode: Opcode, bytes: u32) -> TrialResult {
        let span = Span { offset: 0, bytes };
        let request = WorkRequest {
            local_mr: self.keys.filter(|_| self.is_iwarp && opcode.is_read()),
            remote_addr: MappedMr::IOVA,
            rkey: self.keys.map_or(0, |keys| keys.rkey),
            ..WorkRequest::new(opcode, 0, &span)
        };
        let queue = Self::queues(end)[usize::from(opcode == Opcode::Receive)];
        self.requests
            .post(queue, request, &|request| qp.post(request))
    }

    /// The body of each thread.
    fn play(&self, worker: &Worker<'_>, role: usize) -> TrialResult {
        let qp = self.owned.lock().qps.get_mut(role).and_then(Option::take);
        let qp = qp.ok_or(EINVAL)?;
        let end = role % 2;
        self.started.fetch_add(1, SeqCst);
        let all_started = |_| Ok::<_, Error>(self.started.load(SeqCst) == THREADS);
        worker.wait_until(PATIENCE, PollMode::Backoff, all_started)?;
        if role < 2 {
            self.disturb(worker, &qp, end)?;
        } else {
            self.post_and_poll(worker, &qp, end)?;
        }
        worker.destroying(|| match Arc::into_unique_or_drop(qp) {
            Some(qp) if self.ends[end].ending == Ending::Reset => {
                let reset = Pin::into_inner(qp).reset();
                reset.map_err(|error| Rule::VerbFailed("resetting a QP", error).into())
            }
            _ => Ok(()),
        })
    }

    #[inline(never)]
    fn disturb(&self, worker: &Worker<'_>, qp: &SharedQp<'_>, end: usize) -> TrialResult {
        let state = &self.ends[end];
        let is_due = |_| Ok::<_, Error>(self.requests.posted() >= 2 * WINDOW + state.disturb_after);
        worker.wait_until(PATIENCE, PollMode::Backoff, is_due)?;
        match state.disturbance {
            Disturbance::Query => {
                qp.state()
                    .map_err(|error| Rule::VerbFailed("ib_query_qp", error))?;
            }
            Disturbance::Deregister => {
                let mr = self.owned.lock().mr.take();
                worker.destroy(mr);
            }
            Disturbance::Flush => self.flush(qp, end, false)?,
            Disturbance::Disconnect => self.flush(qp, end, true)?,
        }
        Ok(())
    }

    /// Flushes the QP only once, since a second time could make up for a request that the first lost.
    fn flush(&self, qp: &SharedQp<'_>, end: usize, disconnects: bool) -> TrialResult {
        let state = &self.ends[end];
        if state.is_flushing.swap(true, SeqCst) {
            return Ok(());
        }
        // On iWARP a disconnect only closes the connection.
        let is_flushed = disconnects && qp.disconnect().is_ok() && !self.is_iwarp;
        let result = if is_flushed { Ok(()) } else { qp.flush() };
        state.is_flushed.store(true, SeqCst);
        result.map_err(|error| Rule::VerbFailed("moving a QP to the error state", error).into())
    }

    #[inline(never)]
    fn post_and_poll(&self, worker: &Worker<'_>, qp: &SharedQp<'_>, end: usize) -> TrialResult {
        let state = &self.ends[end];
        let cq = self.cqs[end];
        let [sends, receives] = Self::queues(end);
        let mut batch = WcBatch::new()?;
        let mut random = Random::new(state.seed);
        let mut posts = 0;
        let mut last_post = sys::now();
        // The queues stay full if the peer has gone.
        while posts < state.posts && sys::now().saturating_sub(last_post) < PATIENCE / 4 {
            worker.check_stop()?;
            let (opcode, bytes) = if self.requests.pending(receives) < WINDOW {
                (Opcode::Receive, MAX_BYTES)
            } else if self.requests.pending(sends) < WINDOW {
                let sizes = [1, 64, 1500, MAX_BYTES];
                let opcode = self.opcodes[random.below(self.opcodes.len())];
                (opcode, sizes[random.below(sizes.len())])
            } else {
                sys::sleep_micros(50);
                self.requests.poll(cq, &mut batch)?;
                continue;
            };
            match self.post(qp, end, opcode, bytes) {
                // An iWARP QP has states between RTS and the error state, in which it takes nothing.
                Err(TrialError::Fault(_)) if self.is_iwarp => (),
                result => result?,
            }
            posts += 1;
            last_post = sys::now();
            self.ask_for_events(cq, &mut random)?;
        }
        if state.ending != Ending::Flush {
            return Ok(());
        }

        self.flush(qp, end, false)?;
        // The watchdog reports the other thread if its flush hangs.
        let is_flushed = |_| Ok::<_, Error>(state.is_flushed.load(SeqCst));
        worker.wait_until(u64::MAX, PollMode::Backoff, is_flushed)?;
        // An SRQ is not flushed.
        let queues = [sends, receives];
        let queues = &queues[..2 - usize::from(self.srq.is_some())];
        self.requests
            .wait(worker, self.timeout, (cq, &mut batch), queues)
    }

    /// Now and then arms the CQ or the SRQ, so that their events race with the teardown too.
    fn ask_for_events(&self, cq: &Cq<'_>, random: &mut Random) -> TrialResult {
        match (random.below(8), self.srq) {
            (0..2, _) => {
                let armed = cq.arm_for(Arming::default());
                armed.map_err(|error| Rule::VerbFailed("ib_req_notify_cq", error))?;
            }
            // Modifying an SRQ is optional.
            (2, Some(srq)) => _ = srq.modify(None, Some(2 * WINDOW as u32)),
            _ => (),
        }
        Ok(())
    }
}
