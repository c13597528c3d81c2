// SPDX-License-Identifier: GPL-2.0

//! The control connection of a pass. Polling it also counts the ticks by which stalls are timed.
//!
//! It has a CQ and a buffer of its own, so that it survives a fault on the data connections.

mod resources;

pub(super) use resources::ChannelResources;

use super::{
    error::PassError,
    model::{
        bw::Timing,
        params::SWEEP_SIZES,
        wire::{DecodeError, Message, TestResult, MAX_FRAME_BYTES},
        TICKS_PER_SECOND,
    },
};
use crate::{
    ib::{
        cm::CmId,
        types::{Completion, ConnParams, Opcode, RetryPolicy, Status},
        Span, WcBatch, WorkRequest,
    },
    report::Verdict,
    run::Worker,
    sys::{self, compat::ENOBUFS, PollMode, SECOND},
};
use core::{cell::Cell, fmt};
use kernel::prelude::*;
use resources::{post_receive, slot_span, SLOTS};

/// The most heartbeats that are sent to a peer that does not answer.
const MAX_UNANSWERED_HEARTBEATS: u32 = 8;
/// A peer that has sent nothing for this many ticks may be down.
const PEER_SUSPECT_TICKS: u32 = 3 * TICKS_PER_SECOND;
/// After this many, the channel fails.
pub(super) const PEER_TIMEOUT_TICKS: u32 = 20 * TICKS_PER_SECOND;
/// How long the data connections are given to fail too, after the channel has. Their errors say more.
pub(super) const GRACE_TICKS: u32 = 2 * TICKS_PER_SECOND;
/// How long a side waits for a live peer to take its next step.
const STEP_TIMEOUT: u64 = 120 * SECOND;
/// How long a side that has failed waits for the peer's result.
const RESULT_TIMEOUT: u64 = 3 * SECOND;

/// Why the channel has failed.
#[derive(Clone, Copy)]
enum ChannelError {
    Closed,
    TimedOut,
    Completion(Status),
    Verb(Error),
    Decode(DecodeError),
}

impl fmt::Display for ChannelError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Closed | Self::Completion(Status::FLUSHED) => {
                f.write_str("the peer closed the connection")
            }
            Self::TimedOut => {
                let seconds = PEER_TIMEOUT_TICKS / TICKS_PER_SECOND;
                write!(f, "nothing came from the peer for {seconds} s")
            }
            Self::Completion(status) => write!(
                f,
                "the control connection failed with {status}; likely cause: {}",
                status.cause()
            ),
            Self::Verb(error) => write!(f, "the control connection failed with {error:?}"),
            Self::Decode(error) => write!(f, "the peer was dropped: {error}"),
        }
    }
}

/// An established control connection, and what the peer has sent on it.
pub(super) struct ControlChannel<'a> {
    id: CmId<'a>,
    resources: &'a ChannelResources<'a>,
    worker: &'a Worker<'a>,
    batch: Cell<Option<KBox<WcBatch>>>,
    /// The time of the last poll.
    now: Cell<u64>,
    next_tick: Cell<u64>,
    ticks: Cell<u32>,
    /// The tick of the peer's last message.
    last_received: Cell<Option<u32>>,
    unanswered_heartbeats: Cell<u32>,
    sends_posted: Cell<u64>,
    sends_completed: Cell<u64>,
    /// The first error, and its tick.
    error: Cell<Option<(ChannelError, u32)>>,
    /// How many requests of a `bw` have completed on this side. Each heartbeat carries it.
    pub(super) completions: Cell<u64>,
    /// That count in the peer's last heartbeat.
    pub(super) peer_completions: Cell<u64>,
    /// The key of the peer's buffer, once the peer is ready.
    pub(super) peer_rkey: Cell<Option<u32>>,
    /// How many receives the peer has said that it has posted.
    pub(super) peer_receives: Cell<u64>,
    /// The peer's timing of each size.
    pub(super) peer_timings: [Cell<Option<Timing>>; SWEEP_SIZES],
    /// How the pass ended for the peer.
    pub(super) peer_result: Cell<Option<TestResult>>,
}

impl<'a> ControlChannel<'a> {
    #[inline(never)]
    pub(super) fn new(
        id: CmId<'a>,
        resources: &'a ChannelResources<'a>,
        worker: &'a Worker<'a>,
    ) -> Result<KBox<Self>> {
        let channel = Self {
            id,
            resources,
            worker,
            batch: Cell::new(Some(WcBatch::new()?)),
            now: Cell::new(sys::now()),
            next_tick: Cell::new(0),
            ticks: Cell::new(0),
            last_received: Cell::new(None),
            unanswered_heartbeats: Cell::new(0),
            sends_posted: Cell::new(0),
            sends_completed: Cell::new(0),
            error: Cell::new(None),
            completions: Cell::new(0),
            peer_completions: Cell::new(0),
            peer_rkey: Cell::new(None),
            peer_receives: Cell::new(0),
            peer_timings: Default::default(),
            peer_result: Cell::new(None),
        };
        Ok(KBox::new(channel, GFP_KERNEL)?)
    }

    /// Returns how the control QP retransmits. The data QPs have the same parameters.
    pub(super) fn retry_policy(&self, conn_params: &ConnParams) -> RetryPolicy {
        self.id.retry_policy(conn_params)
    }

    fn fail(&self, error: ChannelError) {
        if self.error.get().is_none() {
            self.error.set(Some((error, self.ticks.get())));
        }
    }

    /// Sends `message`. A failure shows in [`Self::check_peer`].
    #[inline(never)]
    pub(super) fn send(&self, message: &Message) {
        if self.error.get().is_some() {
            return;
        }
        let number = self.sends_posted.get();
        if number - self.sends_completed.get() >= SLOTS {
            return self.fail(ChannelError::Verb(ENOBUFS));
        }
        // The identifiers of sends, like their slots, follow those of receives.
        let posted = self
            .write(SLOTS + number % SLOTS, message)
            .and_then(|span| {
                self.id
                    .qp()?
                    .post(&WorkRequest::new(Opcode::Send, SLOTS + number, &span))
            });
        match posted {
            Ok(()) => self.sends_posted.set(number + 1),
            Err(error) => self.fail(ChannelError::Verb(error)),
        }
    }

    /// Encodes `message` into a slot, and returns where it is.
    #[inline(never)]
    fn write(&self, slot: u64, message: &Message) -> Result<Span> {
        let frame = message.encode();
        let span = slot_span(slot, frame.bytes().len());
        self.resources.buffer.write(span.offset, frame.bytes())?;
        Ok(span)
    }

    fn handle_completion(&self, completion: Completion) -> Result<(), ChannelError> {
        if completion.status != Status::SUCCESS {
            return Err(ChannelError::Completion(completion.status));
        }
        if let Some(number) = completion.id.checked_sub(SLOTS) {
            // The identifier comes from the driver, and could be any number.
            let completed = number.saturating_add(1).min(self.sends_posted.get());
            self.sends_completed.set(completed);
            return Ok(());
        }
        self.read(completion.id, completion.bytes as usize)?;
        self.last_received.set(Some(self.ticks.get()));
        self.unanswered_heartbeats.set(0);
        post_receive(&self.id, completion.id).map_err(ChannelError::Verb)
    }

    /// Decodes the message of `length` bytes in a slot, and stores what it says.
    #[inline(never)]
    fn read(&self, slot: u64, length: usize) -> Result<(), ChannelError> {
        let mut frame = [0; MAX_FRAME_BYTES];
        let frame = frame.get_mut(..length);
        let frame = frame.ok_or(ChannelError::Decode(DecodeError::Oversized))?;
        let offset = slot_span(slot, length).offset;
        self.resources
            .buffer
            .read(offset, frame)
            .map_err(ChannelError::Verb)?;
        match Message::decode(frame).map_err(ChannelError::Decode)? {
            Message::Heartbeat(count) => self.peer_completions.set(count),
            Message::Ready(rkey) => self.peer_rkey.set(Some(rkey)),
            Message::Credit(count) => self.peer_receives.set(count),
            Message::Timing(index, timing) => {
                if let Some(stored) = self.peer_timings.get(usize::from(index)) {
                    stored.set(Some(timing));
                }
            }
            Message::Result(result) => self.peer_result.set(Some(result)),
            _ => return Err(ChannelError::Decode(DecodeError::Invalid)),
        }
        Ok(())
    }

    /// Reads the clock and the messages, sends heartbeats, and tells whether a tick has passed.
    fn service(&self) -> bool {
        self.now.set(sys::now());
        let is_tick = self.now() >= self.next_tick.get();
        // This is read before the poll, so that the peer's last message is not missed.
        let is_closed = is_tick && self.id.is_disconnected();
        if let Some(mut batch) = self.batch.take() {
            match self.resources.cq.poll(&mut batch) {
                Ok(completions) => completions
                    .filter_map(|completion| self.handle_completion(completion).err())
                    .for_each(|error| self.fail(error)),
                Err(error) => self.fail(ChannelError::Verb(error)),
            }
            self.batch.set(Some(batch));
        }
        if is_tick {
            self.tick(is_closed);
        }
        is_tick
    }

    #[inline(never)]
    fn tick(&self, is_closed: bool) {
        self.next_tick
            .set(self.now() + SECOND / u64::from(TICKS_PER_SECOND));
        self.ticks.set(self.ticks.get() + 1);
        // A server waits for the client's first message, which shows that the client can receive.
        let may_send = self.has_received() || self.sends_posted.get() > 0;
        let unanswered = self.unanswered_heartbeats.get();
        if is_closed {
            self.fail(ChannelError::Closed);
        } else if self.ticks_since_received() >= PEER_TIMEOUT_TICKS {
            self.fail(ChannelError::TimedOut);
        } else if self.is_new_second() && may_send && unanswered < MAX_UNANSWERED_HEARTBEATS {
            self.unanswered_heartbeats.set(unanswered + 1);
            self.send(&Message::Heartbeat(self.completions.get()));
        }
    }

    /// Services the channel, and tells whether a tick has passed. Fails if the run is to end.
    ///
    /// Every loop of a pass calls this.
    pub(super) fn poll(&self) -> Result<bool, PassError> {
        self.worker.check_stop()?;
        let is_tick = self.service();
        let device = self.resources.port.device();
        if is_tick && device.adapter().is_removed() {
            return Err(PassError::inconclusive(format_args!(
                "{} was removed",
                device.name()
            )));
        }
        Ok(is_tick)
    }

    /// Fails if the peer has reported a failure, or if the channel failed `grace_ticks` ago.
    #[inline(never)]
    pub(super) fn check_peer(&self, grace_ticks: u32) -> Result<(), PassError> {
        match (self.peer_result.get(), self.error.get()) {
            (Some(result), _) if result.verdict != Verdict::Pass => {
                Err(PassError::peer_result(result))
            }
            (_, Some((error, tick))) if self.ticks.get() - tick >= grace_ticks => {
                Err(PassError::inconclusive(error))
            }
            _ => Ok(()),
        }
    }

    /// Both [`Self::poll`] and [`Self::check_peer`], for loops that are not hot.
    pub(super) fn poll_and_check(&self) -> Result<bool, PassError> {
        let is_tick = self.poll()?;
        self.check_peer(0).map(|()| is_tick)
    }

    /// Returns the time of the last [`Self::poll`].
    pub(super) fn now(&self) -> u64 {
        self.now.get()
    }

    /// Tells whether the last tick began a second.
    pub(super) fn is_new_second(&self) -> bool {
        self.ticks.get() % TICKS_PER_SECOND == 0
    }

    /// Tells whether anything has come from the peer.
    pub(super) fn has_received(&self) -> bool {
        self.last_received.get().is_some()
    }

    fn ticks_since_received(&self) -> u32 {
        self.ticks.get() - self.last_received.get().unwrap_or(0)
    }

    /// Tells whether the channel works, and the peer has sent something recently.
    pub(super) fn is_peer_alive(&self) -> bool {
        self.ticks_since_received() < PEER_SUSPECT_TICKS && self.error.get().is_none()
    }

    /// Returns the verdict of the peer's pass, once that has ended.
    pub(super) fn peer_verdict(&self) -> Option<Verdict> {
        self.peer_result.get().map(|result| result.verdict)
    }

    /// Returns how to poll this device.
    pub(super) fn mode(&self) -> PollMode {
        // The device may need the CPU that spinning would take.
        if self.resources.port.device().properties().moves_data_on_cpu {
            PollMode::Backoff
        } else {
            PollMode::Spin
        }
    }

    /// Waits until `get` returns something. `action` completes the sentence "the peer did not".
    pub(super) fn wait_for<T>(
        &self,
        action: &str,
        mut get: impl FnMut() -> Option<T>,
    ) -> Result<T, PassError> {
        let mut value = None;
        self.worker.wait_until(STEP_TIMEOUT, self.mode(), |_| {
            self.poll()?;
            value = get();
            if value.is_none() {
                self.check_peer(0)?;
            }
            Ok::<_, PassError>(value.is_some())
        })?;
        value.ok_or_else(|| {
            let seconds = STEP_TIMEOUT / SECOND;
            PassError::inconclusive(format_args!("the peer did not {action} within {seconds} s"))
        })
    }

    /// Tells the peer that this side is set up, and the key of its buffer.
    #[inline(never)]
    pub(super) fn send_ready(&self, rkey: u32) {
        self.send(&Message::Ready(rkey));
    }

    /// Waits for the peer's [`Message::Ready`], and returns the key in it.
    #[inline(never)]
    pub(super) fn wait_until_ready(&self) -> Result<u32, PassError> {
        self.wait_for("get ready", || self.peer_rkey.get())
    }

    /// Waits for the peer's result, after this side has sent its own. That gives the peer time to
    /// examine its QPs while they are still connected.
    #[inline(never)]
    pub(super) fn wait_for_result(&self, has_passed: bool) -> Result<(), PassError> {
        // A side that has passed must learn whether the peer did, however long that takes it.
        let finished = if has_passed {
            self.wait_for("finish", || self.peer_verdict()).map(drop)
        } else {
            Ok(())
        };
        // The result must be delivered even if the run is to end, so this only feeds the watchdog.
        let feed_watchdog = || {
            self.worker.beat();
            Ok(())
        };
        sys::wait_until(&feed_watchdog, RESULT_TIMEOUT, self.mode(), |_| {
            self.service();
            let is_delivered = self.sends_completed.get() == self.sends_posted.get();
            let is_done = is_delivered && self.peer_verdict().is_some();
            Ok::<_, PassError>(is_done || !self.is_peer_alive())
        })?;
        finished.and_then(|()| self.check_peer(u32::MAX))
    }
}
