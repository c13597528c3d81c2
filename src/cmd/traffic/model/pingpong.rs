// SPDX-License-Identifier: GPL-2.0

//! The state of one side of a `pingpong`: what each QP has posted and is waiting for.
//!
//! A QP has at most one send outstanding. There are as many receive slots as QPs. Without an SRQ,
//! each QP receives into the slot of its own index.

use super::{params::Pingpong, BadCompletion, CompletionFault, Role, RECEIVE_FLAG, SUSPECT_TICKS};
use crate::{
    ib::types::{Completion, Status},
    util::{
        hash_table::Table,
        text::{display, named},
    },
};
use core::{fmt, sync::atomic::Ordering::Relaxed};
use kernel::prelude::*;

/// While other QPs make progress, a QP is stuck only once one of them has gained this many rounds.
const OVERTAKE_ROUNDS: u32 = 4;

named! {
    /// What a QP is waiting for.
    StuckStep {
        /// Its send has not completed, and there is no sign that it arrived.
        Send = "send",
        /// Its send was answered, and has not completed.
        SendCompletion = "send-completion",
        /// The peer's message has not come.
        Receive = "receive",
        /// The peer's message is in the buffer, and the receive has not completed.
        ReceiveCompletion = "receive-completion",
    }
}

/// How far one QP has got.
#[derive(Clone, Copy, Default)]
struct QpProgress {
    key: u64,
    /// Sends posted.
    posted: u32,
    /// Sends completed.
    sent: u32,
    /// Receives completed.
    received: u32,
    /// The tick of its last send.
    last_send: u32,
    /// The tick of its last send or completion.
    last_active: u32,
    /// The highest round of any QP at that time.
    leading_round: u32,
    is_queued: bool,
}

/// How many receives have been posted into one part of the buffer, and have completed.
#[derive(Clone, Copy, Default)]
struct ReceiveSlot {
    posted: u32,
    done: u32,
}

/// One message, to be sent or just received.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Transfer {
    /// The index of its QP.
    pub(crate) qp: u32,
    /// Its round, from 0.
    pub(crate) round: u32,
    /// Its place in the buffer.
    pub(crate) slot: u32,
}

impl Transfer {
    /// Returns the identifier of the send.
    pub(crate) fn id(&self) -> u64 {
        u64::from(self.slot) << 32 | u64::from(self.round)
    }
}

/// A QP that is making no progress.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct StuckQp {
    /// Its index.
    pub(crate) qp: u32,
    /// What it waits for.
    pub(crate) step: StuckStep,
    /// In which round, from 0.
    pub(crate) round: u32,
    /// For how many ticks.
    pub(crate) ticks: u32,
    completions: u32,
}

/// The state of one pass.
pub(crate) struct PingpongState {
    params: Pingpong,
    role: Role,
    qps: KVVec<QpProgress>,
    by_key: Table<1>,
    slots: KVVec<ReceiveSlot>,
    /// A ring of the QPs that are ready to send. Its tail is `queued`, and its head `posted`.
    queue: KVVec<u32>,
    queued: u64,
    /// Sends posted, and completed.
    posted: u64,
    sent: u64,
    /// Receives posted, and completed.
    receives: u64,
    received: u64,
    /// The most receives that any QP has completed.
    leading_round: u32,
    tick: u32,
    /// The tick of the last completion on any QP.
    last_completion: u32,
    /// The most exchanges that may be recent and unanswered.
    burst: u32,
    /// The unanswered exchanges of this tick and the last, by the tick's parity. Older ones do not
    /// count, so that stuck QPs cannot keep the rest from being tried.
    recent: [u32; 2],
}

impl PingpongState {
    /// Creates the state for the start of a pass, with no QPs yet.
    pub(crate) fn new(params: Pingpong, role: Role, burst: u32) -> Result<Self> {
        let qps = params.qps as usize;
        Ok(Self {
            params,
            role,
            qps: KVVec::with_capacity(qps, GFP_KERNEL)?,
            by_key: Table::new(qps * 4)?,
            slots: KVVec::from_elem(ReceiveSlot::default(), qps, GFP_KERNEL)?,
            queue: KVVec::from_elem(0, qps, GFP_KERNEL)?,
            queued: 0,
            posted: 0,
            sent: 0,
            receives: 0,
            received: 0,
            leading_round: 0,
            tick: 0,
            last_completion: 0,
            burst,
            recent: [0; 2],
        })
    }

    /// Adds the next QP, whose completions have `key` as their `qp`.
    pub(crate) fn add_qp(&mut self, key: u64) -> Result {
        let qp = self.qps.len() as u32;
        self.qps.push(
            QpProgress {
                key,
                ..QpProgress::default()
            },
            GFP_KERNEL,
        )?;
        self.by_key.insert(key, [qp.into()]);
        self.queue_if_ready(qp);
        self.qp_of(key).map(drop).ok_or(ENOSPC)
    }

    /// Returns the index of the QP that has `key`.
    pub(crate) fn qp_of(&self, key: u64) -> Option<u32> {
        let [qp] = self.by_key.get(key)?;
        let qp = qp.load(Relaxed) as u32;
        (self.qps.get(qp as usize)?.key == key).then_some(qp)
    }

    /// Queues `qp` if its next send is due: the client's after a reply, the server's after a message.
    fn queue_if_ready(&mut self, qp: u32) {
        let Some(progress) = self.qps.get_mut(qp as usize) else {
            return;
        };
        let is_due = progress.received >= progress.posted + u32::from(self.role == Role::Server);
        let has_room = progress.sent == progress.posted && progress.posted < self.params.rounds;
        let tail = self
            .queue
            .get_mut((self.queued % u64::from(self.params.qps)) as usize);
        if let Some(tail) = tail.filter(|_| is_due && has_room && !progress.is_queued) {
            *tail = qp;
            progress.is_queued = true;
            self.queued += 1;
        }
    }

    /// Returns the next send to post, and counts it as posted.
    pub(crate) fn next_send(&mut self) -> Option<Transfer> {
        if self.posted == self.queued || self.recent[0] + self.recent[1] >= self.burst {
            return None;
        }
        let qp = *self
            .queue
            .get((self.posted % u64::from(self.params.qps)) as usize)?;
        let progress = self.qps.get_mut(qp as usize)?;
        let round = progress.posted;
        progress.posted = round + 1;
        progress.is_queued = false;
        progress.last_send = self.tick;
        progress.last_active = self.tick;
        progress.leading_round = self.leading_round;
        self.recent[self.tick as usize % 2] += u32::from(self.role == Role::Client);
        self.posted += 1;
        Some(Transfer {
            qp,
            round,
            slot: qp,
        })
    }

    /// Returns the identifier of the next receive into `slot` if one is due, and counts it.
    pub(crate) fn next_receive(&mut self, slot: u32) -> Option<u64> {
        let state = self.slots.get_mut(slot as usize)?;
        if state.posted != state.done || !self.params.srq && state.done == self.params.rounds {
            return None;
        }
        state.posted = state.done.wrapping_add(1);
        self.receives += 1;
        Some(RECEIVE_FLAG | u64::from(slot) << 32 | u64::from(state.done))
    }

    /// Counts a completion. Returns the message, if it is of a receive.
    pub(crate) fn complete(
        &mut self,
        completion: Completion,
    ) -> Result<Option<Transfer>, BadCompletion> {
        self.count(completion)
            .map_err(|fault| self.failure(fault, completion))
    }

    /// Adds the present counts to `fault`.
    pub(crate) fn failure(&self, fault: CompletionFault, completion: Completion) -> BadCompletion {
        let (posted, completed) = if completion.is_receive() {
            (self.receives, self.received)
        } else {
            (self.posted, self.sent)
        };
        BadCompletion {
            fault,
            completion,
            posted,
            completed,
        }
    }

    /// Like [`Self::complete`], with only the fault as the error.
    pub(crate) fn count(
        &mut self,
        completion: Completion,
    ) -> Result<Option<Transfer>, CompletionFault> {
        if completion.status != Status::SUCCESS {
            return Err(CompletionFault::Failed);
        }
        let slot = ((completion.id & !RECEIVE_FLAG) >> 32) as u32;
        let number = completion.id as u32;
        let qp = self.qp_of(completion.qp).ok_or(CompletionFault::Stray)?;
        let progress = self
            .qps
            .get_mut(qp as usize)
            .ok_or(CompletionFault::Stray)?;
        if slot != qp && !(self.params.srq && completion.is_receive()) {
            return Err(CompletionFault::Stray);
        }
        let check_number = |done: u32, posted: u32| match number {
            _ if number == done && done != posted => Ok(()),
            _ if number < done => Err(CompletionFault::Duplicate),
            _ => Err(CompletionFault::Stray),
        };

        let mut transfer = None;
        if completion.is_receive() {
            let state = self
                .slots
                .get_mut(slot as usize)
                .ok_or(CompletionFault::Stray)?;
            check_number(state.done, state.posted)?;
            // The peer sends only when it has had our last message, so this one came twice.
            let expected = progress.posted + u32::from(self.role == Role::Server);
            if progress.received >= expected.min(self.params.rounds) {
                return Err(CompletionFault::Extra);
            }
            if completion.bytes != self.params.size {
                return Err(CompletionFault::Length(self.params.size));
            }
            transfer = Some(Transfer {
                qp,
                round: progress.received,
                slot,
            });
            state.done = state.posted;
            progress.received += 1;
            self.received += 1;
            self.leading_round = self.leading_round.max(progress.received);
            if self.role == Role::Client && self.tick - progress.last_send < 2 {
                let recent = &mut self.recent[progress.last_send as usize % 2];
                *recent = recent.saturating_sub(1);
            }
        } else {
            check_number(progress.sent, progress.posted)?;
            progress.sent += 1;
            self.sent += 1;
        }
        progress.last_active = self.tick;
        progress.leading_round = self.leading_round;
        self.last_completion = self.tick;
        self.queue_if_ready(qp);
        Ok(transfer)
    }

    fn total(&self) -> u64 {
        u64::from(self.params.qps) * u64::from(self.params.rounds)
    }

    /// Returns how many requests have completed.
    pub(crate) fn completions(&self) -> u64 {
        self.sent + self.received
    }

    /// Tells whether every send has been posted.
    pub(crate) fn has_posted_all(&self) -> bool {
        self.posted == self.total()
    }

    /// Tells whether every request has completed.
    pub(crate) fn is_done(&self) -> bool {
        self.completions() == 2 * self.total()
    }

    /// Counts a tick.
    pub(crate) fn tick(&mut self) {
        self.tick += 1;
        self.recent[self.tick as usize % 2] = 0;
    }

    /// Returns the QPs that have waited `ticks`, unless the wait is explained by a long queue: that
    /// is, completions keep coming and no QP has got `rounds` ahead meanwhile.
    fn waiting(&self, ticks: u32, rounds: u32) -> impl Iterator<Item = StuckQp> + '_ {
        let is_silent = self.tick - self.last_completion >= ticks;
        self.qps.iter().zip(0..).filter_map(move |(progress, qp)| {
            let expected = progress.posted + u32::from(self.role == Role::Server);
            let (step, round) = match (
                progress.sent < progress.posted,
                progress.received < expected,
            ) {
                (true, true) => (StuckStep::Send, progress.sent),
                (true, false) => (StuckStep::SendCompletion, progress.sent),
                (false, true) if progress.received < self.params.rounds => {
                    (StuckStep::Receive, progress.received)
                }
                _ => return None,
            };
            let waited = self.tick - progress.last_active;
            let completions = progress.sent + progress.received;
            let stuck = waited >= ticks
                && (is_silent || self.leading_round - progress.leading_round >= rounds);
            stuck.then_some(StuckQp {
                qp,
                step,
                round,
                ticks: waited,
                completions,
            })
        })
    }

    /// Tells whether a QP has been stuck for `ticks`.
    pub(crate) fn is_stalled(&self, ticks: u32) -> bool {
        self.waiting(ticks, OVERTAKE_ROUNDS).next().is_some()
    }

    /// Returns the QPs to report in a stall.
    pub(crate) fn suspects(&self) -> impl Iterator<Item = StuckQp> + '_ {
        self.waiting(SUSPECT_TICKS, OVERTAKE_ROUNDS / 2)
    }

    /// Tells whether a request of the QP has completed since it was found to be stuck.
    pub(crate) fn has_moved(&self, stuck: &StuckQp) -> bool {
        let progress = self.qps.get(stuck.qp as usize);
        progress.is_some_and(|qp| qp.sent + qp.received != stuck.completions)
    }

    /// Says how many QPs have finished the earliest round that not all have.
    pub(crate) fn progress(&self) -> impl fmt::Display {
        let Pingpong { qps, rounds, .. } = self.params;
        let finished = || self.qps.iter().map(|qp| qp.sent.min(qp.received));
        let round = (finished().min().unwrap_or(0) + 1).min(rounds);
        let count = finished().filter(|&rounds| rounds >= round).count();
        display(move |f| write!(f, "{count}/{qps} completions in round {round} of {rounds}"))
    }
}
