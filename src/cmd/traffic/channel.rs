// SPDX-License-Identifier: GPL-2.0

//! The control connection of a pass, and the clock of one side.
//!
//! It has a CQ and a buffer of its own, so that it outlives a fault on the data connections.

use super::{
    channel_resources::{post_receive, span, ChannelResources, SLOT, SLOTS},
    model::{
        bw::Timing,
        params::SIZES,
        wire::{DecodeError, Message, TestResult, LONGEST},
        TICKS,
    },
    stop::Stop,
};
use crate::{
    ib::{
        cm::CmId,
        types::{Completion, Opcode, Status},
        Port, WcBatch, WorkRequest,
    },
    report::Verdict,
    run::Worker,
    sys::{self, compat::ENOBUFS, Pace, SECOND},
};
use core::{cell::Cell, fmt};
use kernel::prelude::*;

/// Beats that are sent to a peer that does not answer.
const MAX_BEATS: u32 = 8;
/// A peer that has been silent for this many ticks may be down.
const QUIET: u32 = 3 * TICKS;
/// It is given up on after this many.
pub(super) const SILENT: u32 = 20 * TICKS;
/// Ticks that a side waits for the other to do its part.
const LONGEST_WAIT: u64 = 120 * SECOND;

/// Why nothing more will be heard.
#[derive(Clone, Copy)]
enum Break {
    Closed,
    Silent,
    Failed(Status),
    Verb(Error),
    Garbled(DecodeError),
}

impl fmt::Display for Break {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Closed | Self::Failed(Status::FLUSHED) => {
                f.write_str("the peer closed the connection")
            }
            Self::Silent => write!(f, "nothing came from the peer for {} s", SILENT / TICKS),
            Self::Failed(it) => write!(
                f,
                "the control connection failed with {it}; likely cause: {}",
                it.cause()
            ),
            Self::Verb(error) => write!(f, "the control connection failed with {error:?}"),
            Self::Garbled(flaw) => write!(f, "the peer was dropped: {flaw}"),
        }
    }
}

/// An established control connection, and what has been heard on it.
pub(super) struct ControlChannel<'a> {
    id: CmId<'a>,
    kit: &'a ChannelResources<'a>,
    worker: &'a Worker<'a>,
    port: Port<'a>,
    batch: Cell<Option<KBox<WcBatch>>>,
    now: Cell<u64>,
    next_tick: Cell<u64>,
    ticks: Cell<u32>,
    heard: Cell<Option<u32>>,
    beats: Cell<u32>,
    posted: Cell<u64>,
    sent: Cell<u64>,
    broken: Cell<Option<(Break, u32)>>,
    /// How many requests of a `bw` have completed on this side, for the beats to say.
    pub(super) done: Cell<u64>,
    /// What the peer's last beat said.
    pub(super) peer_done: Cell<u64>,
    /// The key of the peer's buffer, once it is ready.
    pub(super) ready: Cell<Option<u32>>,
    /// How many receives the peer has said that it has posted.
    pub(super) credit: Cell<u64>,
    /// The peer's timing of each size.
    pub(super) timings: [Cell<Option<Timing>>; SIZES],
    /// How the pass ended for the peer.
    pub(super) farewell: Cell<Option<TestResult>>,
}

impl<'a> ControlChannel<'a> {
    #[inline(never)]
    pub(super) fn new(
        id: CmId<'a>,
        kit: &'a ChannelResources<'a>,
        worker: &'a Worker<'a>,
        port: Port<'a>,
    ) -> Result<KBox<Self>> {
        let line = Self {
            id,
            kit,
            worker,
            port,
            batch: Cell::new(Some(WcBatch::new()?)),
            now: Cell::new(sys::now()),
            next_tick: Cell::new(0),
            ticks: Cell::new(0),
            heard: Cell::new(None),
            beats: Cell::new(0),
            posted: Cell::new(0),
            sent: Cell::new(0),
            broken: Cell::new(None),
            done: Cell::new(0),
            peer_done: Cell::new(0),
            ready: Cell::new(None),
            credit: Cell::new(0),
            timings: Default::default(),
            farewell: Cell::new(None),
        };
        Ok(KBox::new(line, GFP_KERNEL)?)
    }

    fn fail(&self, why: Break) {
        self.broken
            .set(self.broken.get().or(Some((why, self.ticks.get()))));
    }

    /// Sends `message`. A failure shows in [`Self::check`].
    #[inline(never)]
    pub(super) fn say(&self, message: Message) {
        let (frame, number) = (message.encode(), self.posted.get());
        let (id, span) = (
            SLOTS + number,
            span(SLOTS + number % SLOTS, frame.bytes().len()),
        );
        let result = match number - self.sent.get() {
            _ if self.broken.get().is_some() => return,
            SLOTS.. => Err(ENOBUFS),
            _ => self.kit.buffer.write(span.offset, frame.bytes()),
        };
        let request = WorkRequest::new(Opcode::Send, id, &span);
        match result.and_then(|()| self.id.qp()?.post(&request)) {
            Ok(()) => self.posted.set(number + 1),
            Err(error) => self.fail(Break::Verb(error)),
        }
    }

    #[inline(never)]
    fn take(&self, completion: Completion) -> Result<(), Break> {
        let slot = completion.id;
        if completion.status != Status::SUCCESS {
            return Err(Break::Failed(completion.status));
        }
        if slot >= SLOTS {
            self.sent
                .set((slot - SLOTS).saturating_add(1).min(self.posted.get()));
            return Ok(());
        }
        let mut room = [0; LONGEST];
        let bytes = room.get_mut(..completion.bytes as usize);
        let (bytes, span) = (
            bytes.ok_or(Break::Garbled(DecodeError::Oversized))?,
            span(slot, SLOT),
        );
        self.kit
            .buffer
            .read(span.offset, bytes)
            .map_err(Break::Verb)?;
        match Message::decode(bytes).map_err(Break::Garbled)? {
            Message::Beat(count) => self.peer_done.set(count),
            Message::Ready(rkey) => self.ready.set(Some(rkey)),
            Message::Credit(count) => self.credit.set(count),
            Message::Timed(index, timing) => self
                .timings
                .get(usize::from(index))
                .iter()
                .for_each(|it| it.set(Some(timing))),
            Message::Bye(farewell) => self.farewell.set(Some(farewell)),
            _ => return Err(Break::Garbled(DecodeError::Invalid)),
        }
        self.heard.set(Some(self.ticks.get()));
        self.beats.set(0);
        post_receive(&self.id, slot).map_err(Break::Verb)
    }

    /// Reads the clock and the messages, keeps the line alive, and tells whether a tick has passed.
    fn listen(&self) -> bool {
        self.now.set(sys::now());
        let tick = self.now() >= self.next_tick.get();
        // Asked before the poll, so that the peer's last message is not missed.
        let closed = tick && self.id.is_disconnected();
        if let Some(mut batch) = self.batch.take() {
            match self.kit.cq.poll(&mut batch) {
                Ok(polled) => polled
                    .filter_map(|it| self.take(it).err())
                    .for_each(|why| self.fail(why)),
                Err(error) => self.fail(Break::Verb(error)),
            }
            self.batch.set(Some(batch));
        }
        if !tick {
            return false;
        }
        self.next_tick.set(self.now() + SECOND / u64::from(TICKS));
        self.ticks.set(self.ticks.get() + 1);
        // A server waits for the client's first message, which shows that it can receive.
        let may_speak = self.has_spoken() || self.posted.get() > 0;
        if closed {
            self.fail(Break::Closed);
        } else if self.silence() >= SILENT {
            self.fail(Break::Silent);
        } else if self.is_new_second() && may_speak && self.beats.get() < MAX_BEATS {
            self.beats.set(self.beats.get() + 1);
            self.say(Message::Beat(self.done.get()));
        }
        true
    }

    /// To be called in every loop. Tells whether a tick has passed, and fails if the run is to end.
    pub(super) fn tend(&self) -> Result<bool, Stop> {
        self.worker.check_stop()?;
        let (tick, device) = (self.listen(), self.port.device());
        match tick && device.adapter().is_leaving() {
            true => Err(Stop::mark_inconclusive(format_args!(
                "{} was removed",
                device.name()
            ))),
            false => Ok(tick),
        }
    }

    /// Returns the time of the last [`Self::tend`].
    pub(super) fn now(&self) -> u64 {
        self.now.get()
    }

    /// Tells whether the last tick began a second.
    pub(super) fn is_new_second(&self) -> bool {
        self.ticks.get() % TICKS == 0
    }

    /// Tells whether anything has come from the peer.
    pub(super) fn has_spoken(&self) -> bool {
        self.heard.get().is_some()
    }

    fn silence(&self) -> u32 {
        self.ticks.get() - self.heard.get().unwrap_or(0)
    }

    /// Tells whether the peer has been heard lately, so that its absence explains nothing.
    pub(super) fn is_alive(&self) -> bool {
        self.silence() < QUIET && self.broken.get().is_none()
    }

    /// Fails if the peer has given up, or if the line broke `grace` ticks ago. The grace lets the
    /// data connections fail too, which says more.
    #[inline(never)]
    pub(super) fn check(&self, grace: u32) -> Result<(), Stop> {
        match (self.farewell.get(), self.broken.get()) {
            (Some(told), _) if told.verdict != Verdict::Pass => Err(Stop::told(told)),
            (_, Some((why, tick))) if self.ticks.get() - tick >= grace => {
                Err(Stop::mark_inconclusive(why))
            }
            _ => Ok(()),
        }
    }

    /// Both [`Self::tend`] and [`Self::check`], for loops that are not hot.
    pub(super) fn check_stop(&self) -> Result<bool, Stop> {
        let tick = self.tend()?;
        self.check(0).map(|()| tick)
    }

    /// Returns how to poll this device.
    fn pace(&self) -> Pace {
        // The device may need the CPU that spinning would take.
        if self.port.device().properties().moves_data_on_cpu {
            Pace::Backoff
        } else {
            Pace::Spin
        }
    }

    /// Passes some time in a loop that has been idle for `nanos`.
    pub(super) fn rest(&self, nanos: u64) {
        self.pace().rest(nanos);
    }

    /// Waits until `ready` gives something. `what` completes "the peer did not".
    pub(super) fn until<T>(
        &self,
        what: &str,
        mut ready: impl FnMut() -> Result<Option<T>, Stop>,
    ) -> Result<T, Stop> {
        let mut value = None;
        self.worker.wait_until(LONGEST_WAIT, self.pace(), |_| {
            self.tend()?;
            value = ready()?;
            if value.is_none() {
                self.check(0)?;
            }
            Ok::<_, Stop>(value.is_some())
        })?;
        value.ok_or_else(|| {
            let seconds = LONGEST_WAIT / SECOND;
            Stop::mark_inconclusive(format_args!("the peer did not {what} within {seconds} s"))
        })
    }

    /// Says how the pass ended, and gives the peer time to look at its QPs while they are intact.
    #[inline(never)]
    pub(super) fn part(&self, farewell: TestResult) -> Result<(), Stop> {
        self.say(Message::Bye(farewell));
        let heard = match farewell.verdict {
            Verdict::Pass => self.until("finish", || Ok(self.farewell.get())).map(drop),
            _ => Ok(()),
        };
        // The peer is told the result even if the run is to end, so this only feeds the watchdog.
        let beat = || {
            self.worker.beat();
            Ok(())
        };
        let timeout = u64::from(QUIET / TICKS) * SECOND;
        sys::wait_until(&beat, timeout, self.pace(), |_| {
            self.listen();
            let parted = self.farewell.get().is_some() && self.sent.get() == self.posted.get();
            Ok::<_, Stop>(parted || !self.is_alive())
        })?;
        heard.and_then(|()| self.check(u32::MAX))
    }
}
