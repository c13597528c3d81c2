// SPDX-License-Identifier: GPL-2.0

//! The control channel of a pass. Polling it also counts the ticks by which stalls are timed.
//!
//! Between hosts it is a connection that rdma_cm makes. That has a CQ and a buffer of its own, so
//! that it survives a fault on the data connections. Within one host it is a pair of mailboxes.

mod mailbox;
mod resources;

pub(super) use mailbox::Mailboxes;
pub(super) use resources::ChannelResources;

use super::{
    error::PassError,
    model::{
        bw::Timing,
        params::SWEEP_SIZES,
        wire::{
            DecodeError, Message, PathEnd, QpNumbers, RemoteBuffer, TestResult, MAX_FRAME_BYTES,
        },
        Role, TICKS_PER_SECOND,
    },
};
use crate::{
    ib::{
        cm::CmId,
        types::{Completion, Opcode, Status},
        Port, Span, WcBatch, WorkRequest,
    },
    report::Verdict,
    run::Worker,
    sys::{self, compat::ENOBUFS, PollMode, SECOND},
};
use core::{
    cell::{Cell, RefCell},
    fmt,
};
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
/// The most lists of QP numbers that a peer may send ahead of their use.
pub(super) const MAX_QP_LISTS: usize = 24;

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

/// What carries the messages.
pub(super) enum Link<'a> {
    /// An established connection to another host.
    Connection(CmId<'a>, &'a ChannelResources<'a>),
    /// Memory that this side, of that role, shares with the other.
    Local(&'a Mailboxes, Role),
}

/// An open control channel, and what the peer has sent on it.
pub(super) struct ControlChannel<'a> {
    link: Link<'a>,
    port: Port<'a>,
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
    /// The peer's end of the path, until that is taken.
    pub(super) peer_path: Cell<Option<PathEnd>>,
    /// The numbers of the peer's QPs that have not been taken.
    peer_qps: RefCell<KVVec<QpNumbers>>,
    /// The size of the probe that the client asks for, until that is taken.
    pub(super) peer_probe: Cell<Option<u32>>,
    /// The peer's buffer, once the peer is ready.
    peer_buffer: Cell<Option<RemoteBuffer>>,
    /// How many receives the peer has said that each of its QPs has posted.
    pub(super) peer_receives: Cell<u64>,
    /// The peer's timing of each size.
    pub(super) peer_timings: [Cell<Option<Timing>>; SWEEP_SIZES],
    /// How the pass ended for the peer.
    pub(super) peer_result: Cell<Option<TestResult>>,
    /// How a probe ended for the client, if that was before this side began it.
    early_result: Cell<Option<TestResult>>,
}

impl<'a> ControlChannel<'a> {
    #[inline(never)]
    pub(super) fn new(
        link: Link<'a>,
        port: Port<'a>,
        worker: &'a Worker<'a>,
    ) -> Result<KBox<Self>> {
        let channel = Self {
            link,
            port,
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
            peer_path: Cell::new(None),
            peer_qps: RefCell::new(KVVec::with_capacity(MAX_QP_LISTS, GFP_KERNEL)?),
            peer_probe: Cell::new(None),
            peer_buffer: Cell::new(None),
            peer_receives: Cell::new(0),
            peer_timings: Default::default(),
            peer_result: Cell::new(None),
            early_result: Cell::new(None),
        };
        Ok(KBox::new(channel, GFP_KERNEL)?)
    }

    /// Returns the control connection, if the peer is on another host.
    pub(super) fn connection(&self) -> Option<&CmId<'a>> {
        match &self.link {
            Link::Connection(id, _) => Some(id),
            Link::Local(..) => None,
        }
    }

    /// Forgets what the peer has said of a test that has ended, so that a probe can follow.
    pub(super) fn forget_test(&self) {
        if let Ok(mut lists) = self.peer_qps.try_borrow_mut() {
            lists.clear();
        }
        self.peer_buffer.set(None);
        self.peer_timings.iter().for_each(|timing| timing.set(None));
        self.peer_result.set(self.early_result.take());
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
        let sent = match &self.link {
            Link::Connection(id, resources) => self.post(id, resources, number, message),
            Link::Local(mailboxes, role) => {
                Self::push(mailboxes, *role, message).map(|()| self.sends_completed.set(number + 1))
            }
        };
        match sent {
            Ok(()) => self.sends_posted.set(number + 1),
            Err(error) => self.fail(ChannelError::Verb(error)),
        }
    }

    #[inline(never)]
    fn push(mailboxes: &Mailboxes, sender: Role, message: &Message) -> Result {
        mailboxes.of(sender).push(message.encode())
    }

    /// Posts `message` as send `number` of the connection.
    fn post(
        &self,
        id: &CmId<'_>,
        resources: &ChannelResources<'_>,
        number: u64,
        message: &Message,
    ) -> Result {
        if number - self.sends_completed.get() >= SLOTS {
            return Err(ENOBUFS);
        }
        // The identifiers of sends, like their slots, follow those of receives.
        let span = Self::write(resources, SLOTS + number % SLOTS, message)?;
        id.qp()?
            .post(&WorkRequest::new(Opcode::Send, SLOTS + number, &span))
    }

    /// Encodes `message` into a slot, and returns where it is.
    #[inline(never)]
    fn write(resources: &ChannelResources<'_>, slot: u64, message: &Message) -> Result<Span> {
        let frame = message.encode();
        let span = slot_span(slot, frame.bytes().len());
        resources.buffer.write(span.offset, frame.bytes())?;
        Ok(span)
    }

    fn handle_completion(
        &self,
        id: &CmId<'_>,
        resources: &ChannelResources<'_>,
        completion: Completion,
    ) -> Result<(), ChannelError> {
        if completion.status != Status::SUCCESS {
            return Err(ChannelError::Completion(completion.status));
        }
        if let Some(number) = completion.id.checked_sub(SLOTS) {
            // The identifier comes from the driver, and could be any number.
            let completed = number.saturating_add(1).min(self.sends_posted.get());
            self.sends_completed.set(completed);
            return Ok(());
        }
        self.read(resources, completion.id, completion.bytes as usize)?;
        post_receive(id.qp().map_err(ChannelError::Verb)?, completion.id)
            .map_err(ChannelError::Verb)
    }

    /// Takes the frame of `length` bytes in a slot.
    #[inline(never)]
    fn read(
        &self,
        resources: &ChannelResources<'_>,
        slot: u64,
        length: usize,
    ) -> Result<(), ChannelError> {
        let mut frame = [0; MAX_FRAME_BYTES];
        let frame = frame.get_mut(..length);
        let frame = frame.ok_or(ChannelError::Decode(DecodeError::Oversized))?;
        let offset = slot_span(slot, length).offset;
        resources
            .buffer
            .read(offset, frame)
            .map_err(ChannelError::Verb)?;
        self.receive(frame).map_err(ChannelError::Decode)
    }

    /// Takes the frames that `sender` has left.
    #[inline(never)]
    fn empty_mailbox(&self, mailboxes: &Mailboxes, sender: Role) {
        while let Some(frame) = mailboxes.of(sender).pop() {
            if let Err(error) = self.receive(frame.bytes()) {
                self.fail(ChannelError::Decode(error));
            }
        }
    }

    /// Decodes a frame, and stores what it says.
    #[inline(never)]
    fn receive(&self, frame: &[u8]) -> Result<(), DecodeError> {
        match Message::decode(frame)? {
            Message::Heartbeat(count) => self.peer_completions.set(count),
            Message::Path(end) => self.peer_path.set(Some(end)),
            Message::Qps(list) => {
                let lists = self.peer_qps.try_borrow_mut();
                let mut lists = lists.map_err(|_| DecodeError::Invalid)?;
                let pushed = lists.push_within_capacity(list);
                pushed.map_err(|_| DecodeError::Oversized)?;
            }
            Message::Ready(buffer) => self.peer_buffer.set(Some(buffer)),
            Message::Credit(count) => self.peer_receives.set(count),
            Message::Timing(index, timing) => {
                if let Some(stored) = self.peer_timings.get(usize::from(index)) {
                    stored.set(Some(timing));
                }
            }
            Message::Result(result) if self.peer_probe.get().is_some() => {
                self.early_result.set(Some(result))
            }
            Message::Result(result) => self.peer_result.set(Some(result)),
            Message::Probe(bytes) => {
                // A path that the last test did not take must not pass for that of the probe.
                self.peer_path.set(None);
                self.peer_probe.set(Some(bytes));
            }
            _ => return Err(DecodeError::Invalid),
        }
        self.last_received.set(Some(self.ticks.get()));
        self.unanswered_heartbeats.set(0);
        Ok(())
    }

    /// Reads the clock and the messages, sends heartbeats, and tells whether a tick has passed.
    fn service(&self) -> bool {
        self.now.set(sys::now());
        let is_tick = self.now() >= self.next_tick.get();
        // A close is looked for before the poll, so that the peer's last message is not missed.
        let is_closed;
        match &self.link {
            Link::Connection(id, resources) => {
                is_closed = is_tick && id.is_disconnected();
                self.poll_connection(id, resources);
            }
            Link::Local(mailboxes, role) => {
                let mailbox = mailboxes.of(role.peer());
                is_closed = is_tick && mailbox.is_closed();
                if mailbox.has_frames() {
                    self.empty_mailbox(mailboxes, role.peer());
                }
            }
        }
        if is_tick {
            self.tick(is_closed);
        }
        is_tick
    }

    fn poll_connection(&self, id: &CmId<'_>, resources: &ChannelResources<'_>) {
        let Some(mut batch) = self.batch.take() else {
            return;
        };
        match resources.cq.poll(&mut batch) {
            Ok(completions) => completions
                .filter_map(|completion| self.handle_completion(id, resources, completion).err())
                .for_each(|error| self.fail(error)),
            Err(error) => self.fail(ChannelError::Verb(error)),
        }
        self.batch.set(Some(batch));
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
        let device = self.port.device();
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

    /// Tells whether the channel has failed because nothing gets to the peer or back.
    pub(super) fn is_cut_off(&self) -> bool {
        use ChannelError::{Completion, TimedOut};
        let error = self.error.get().map(|(error, _)| error);
        matches!(error, Some(TimedOut | Completion(Status::RETRY_EXCEEDED)))
    }

    /// Returns the verdict of the peer's pass, once that has ended.
    pub(super) fn peer_verdict(&self) -> Option<Verdict> {
        self.peer_result.get().map(|result| result.verdict)
    }

    /// Returns how to poll this device.
    pub(super) fn mode(&self) -> PollMode {
        // The device may need the CPU that spinning would take.
        if self.port.device().properties().moves_data_on_cpu {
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

    /// Waits until `is_done`, whatever the peer has reported. Fails if the channel does.
    #[inline(never)]
    pub(super) fn wait_while_open(&self, is_done: &dyn Fn() -> bool) -> Result {
        let has_failed = || self.error.get().is_some();
        self.worker.wait_until(STEP_TIMEOUT, self.mode(), |_| {
            self.poll().map_err(|_| EINTR)?;
            Ok::<_, Error>(is_done() || has_failed())
        })?;
        is_done().then_some(()).ok_or(EPIPE)
    }

    /// Waits for the numbers of the peer's next QPs.
    #[inline(never)]
    pub(super) fn wait_for_qps(&self) -> Result<KBox<QpNumbers>, PassError> {
        let has_list = || self.peer_qps.try_borrow().ok()?.first().map(drop);
        self.wait_for("create its QPs", has_list)?;
        Ok(self.take_qps()?)
    }

    /// A list is large. This keeps it out of the stack frame from which the channel is polled.
    #[inline(never)]
    fn take_qps(&self) -> Result<KBox<QpNumbers>> {
        let mut lists = self.peer_qps.try_borrow_mut().map_err(|_| EBUSY)?;
        let list = lists.remove(0).map_err(|_| ERANGE)?;
        Ok(KBox::new(list, GFP_KERNEL)?)
    }

    /// Tells the peer that this side is set up, and which memory it exposes.
    #[inline(never)]
    pub(super) fn send_ready(&self, buffer: RemoteBuffer) {
        self.send(&Message::Ready(buffer));
    }

    /// Waits for the peer's [`Message::Ready`], and returns the buffer in it.
    #[inline(never)]
    pub(super) fn wait_until_ready(&self) -> Result<RemoteBuffer, PassError> {
        self.wait_for("get ready", || self.peer_buffer.get())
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
