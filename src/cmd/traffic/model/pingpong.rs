// SPDX-License-Identifier: GPL-2.0

//! The books of one side of a `pingpong`: what each QP has posted and is waiting for.
//!
//! A QP has at most one send outstanding. There are as many receive slots as QPs, each of which is
//! its QP's own unless they are on an SRQ.

use super::{params::Pingpong, Failure, Fault, Role, RECEIVE};
use crate::{
    ib::types::{Completion, Status},
    util::{
        hash_table::Table,
        text::{display, named},
    },
};
use core::{fmt, sync::atomic::Ordering::Relaxed};
use kernel::prelude::*;

/// A QP is stuck among others that work once one of them is this many rounds further on.
const OVERTAKEN: u32 = 4;
/// Once there is a stall, a QP that has waited this many ticks is named too.
pub(crate) const SUSPECT: u32 = 20;

named! {
    /// What a QP is waiting for.
    Step {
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

#[derive(Clone, Copy, Default)]
struct Player {
    key: u64,
    posted: u32,
    sent: u32,
    received: u32,
    /// The tick of its last send.
    began: u32,
    /// The tick of its last send or completion, and the leading round then.
    moved: u32,
    mark: u32,
    queued: bool,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    posted: u32,
    done: u32,
}

/// One message, to be sent or just received.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Turn {
    /// The index of its QP.
    pub(crate) qp: u32,
    /// Its round, from 0.
    pub(crate) round: u32,
    /// Its place in the buffer.
    pub(crate) slot: u32,
}

impl Turn {
    /// Returns the identifier of the send.
    pub(crate) fn id(&self) -> u64 {
        u64::from(self.slot) << 32 | u64::from(self.round)
    }
}

/// A QP that is not getting on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stuck {
    /// Its index.
    pub(crate) qp: u32,
    /// What it waits for.
    pub(crate) step: Step,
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
    players: KVVec<Player>,
    by_key: Table<1>,
    slots: KVVec<Slot>,
    /// A ring of the QPs whose turn it is to send, and how many have joined and left it.
    queue: KVVec<u32>,
    joined: u64,
    posted: u64,
    sent: u64,
    receives: u64,
    received: u64,
    leader: u32,
    tick: u32,
    last_completion: u32,
    /// The most exchanges that may be young and unanswered, and those of even and odd ticks. Older
    /// ones do not count, so that stuck QPs cannot keep the rest from being tried.
    burst: u32,
    young: [u32; 2],
}

impl PingpongState {
    /// Opens the books, with no QP enrolled.
    pub(crate) fn new(params: Pingpong, role: Role, burst: u32) -> Result<Self> {
        let qps = params.qps as usize;
        Ok(Self {
            params,
            role,
            players: KVVec::with_capacity(qps, GFP_KERNEL)?,
            by_key: Table::new(qps * 4)?,
            slots: KVVec::from_elem(Slot::default(), qps, GFP_KERNEL)?,
            queue: KVVec::from_elem(0, qps, GFP_KERNEL)?,
            joined: 0,
            posted: 0,
            sent: 0,
            receives: 0,
            received: 0,
            leader: 0,
            tick: 0,
            last_completion: 0,
            burst,
            young: [0; 2],
        })
    }

    /// Adds the next QP, whose completions have `key` as their `qp`.
    pub(crate) fn enrol(&mut self, key: u64) -> Result {
        let qp = self.players.len() as u32;
        self.players.push(
            Player {
                key,
                ..Player::default()
            },
            GFP_KERNEL,
        )?;
        self.by_key.insert(key, [qp.into()]);
        self.offer(qp);
        self.qp_of(key).map(drop).ok_or(ENOSPC)
    }

    /// Returns the index of the QP that has `key`.
    pub(crate) fn qp_of(&self, key: u64) -> Option<u32> {
        let [qp] = self.by_key.get(key)?;
        let qp = qp.load(Relaxed) as u32;
        (self.players.get(qp as usize)?.key == key).then_some(qp)
    }

    /// Queues `qp` if it is its turn to send.
    fn offer(&mut self, qp: u32) {
        let Some(player) = self.players.get_mut(qp as usize) else {
            return;
        };
        let prompted = player.received >= player.posted + u32::from(self.role == Role::Server);
        let free = player.sent == player.posted && player.posted < self.params.rounds;
        let tail = self
            .queue
            .get_mut((self.joined % u64::from(self.params.qps)) as usize);
        if let (true, Some(tail)) = (prompted && free && !player.queued, tail) {
            (*tail, player.queued) = (qp, true);
            self.joined += 1;
        }
    }

    /// Returns the next send to post, and counts it as posted.
    pub(crate) fn next_send(&mut self) -> Option<Turn> {
        if self.posted == self.joined || self.young[0] + self.young[1] >= self.burst {
            return None;
        }
        let qp = *self
            .queue
            .get((self.posted % u64::from(self.params.qps)) as usize)?;
        let player = self.players.get_mut(qp as usize)?;
        let round = player.posted;
        (player.posted, player.queued) = (round + 1, false);
        (player.began, player.moved, player.mark) = (self.tick, self.tick, self.leader);
        self.young[self.tick as usize % 2] += u32::from(self.role == Role::Client);
        self.posted += 1;
        Some(Turn {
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
        Some(RECEIVE | u64::from(slot) << 32 | u64::from(state.done))
    }

    /// Counts a completion. Returns the message, if it is of a receive.
    pub(crate) fn complete(&mut self, completion: Completion) -> Result<Option<Turn>, Failure> {
        self.count(completion)
            .map_err(|fault| self.failure(fault, completion))
    }

    /// Adds the present counts to `fault`.
    pub(crate) fn failure(&self, fault: Fault, completion: Completion) -> Failure {
        let (posted, completed) = match completion.is_receive() {
            true => (self.receives, self.received),
            false => (self.posted, self.sent),
        };
        Failure {
            fault,
            completion,
            posted,
            completed,
        }
    }

    fn count(&mut self, completion: Completion) -> Result<Option<Turn>, Fault> {
        if completion.status != Status::SUCCESS {
            return Err(Fault::Failed);
        }
        let (slot, number) = (
            ((completion.id & !RECEIVE) >> 32) as u32,
            completion.id as u32,
        );
        let qp = self.qp_of(completion.qp).ok_or(Fault::Stray)?;
        let player = self.players.get_mut(qp as usize).ok_or(Fault::Stray)?;
        if slot != qp && !(self.params.srq && completion.is_receive()) {
            return Err(Fault::Stray);
        }
        let due = |done: u32, posted: u32| match number {
            _ if number == done && done != posted => Ok(()),
            _ if number < done => Err(Fault::Duplicate),
            _ => Err(Fault::Stray),
        };

        let mut turn = None;
        if completion.is_receive() {
            let state = self.slots.get_mut(slot as usize).ok_or(Fault::Stray)?;
            due(state.done, state.posted)?;
            // The peer sends only when it has had our last message, so this one came twice.
            let expected = player.posted + u32::from(self.role == Role::Server);
            if player.received >= expected.min(self.params.rounds) {
                return Err(Fault::Extra);
            }
            if completion.bytes != self.params.size {
                return Err(Fault::Length(self.params.size));
            }
            turn = Some(Turn {
                qp,
                round: player.received,
                slot,
            });
            state.done = state.posted;
            player.received += 1;
            self.received += 1;
            self.leader = self.leader.max(player.received);
            if self.role == Role::Client && self.tick - player.began < 2 {
                let young = &mut self.young[player.began as usize % 2];
                *young = young.saturating_sub(1);
            }
        } else {
            due(player.sent, player.posted)?;
            player.sent += 1;
            self.sent += 1;
        }
        (player.moved, player.mark) = (self.tick, self.leader);
        self.last_completion = self.tick;
        self.offer(qp);
        Ok(turn)
    }

    fn total(&self) -> u64 {
        u64::from(self.params.qps) * u64::from(self.params.rounds)
    }

    /// Returns how many requests have completed.
    pub(crate) fn completions(&self) -> u64 {
        self.sent + self.received
    }

    /// Tells whether every send has been posted.
    pub(crate) fn is_ending(&self) -> bool {
        self.posted == self.total()
    }

    /// Tells whether every request has completed.
    pub(crate) fn is_done(&self) -> bool {
        self.completions() == 2 * self.total()
    }

    /// Counts a tick.
    pub(crate) fn tick(&mut self) {
        self.tick += 1;
        self.young[self.tick as usize % 2] = 0;
    }

    /// Returns the QPs that have waited `ticks`, unless the wait is explained by a long queue: that
    /// is, completions keep coming and no QP has got `rounds` ahead meanwhile.
    fn waiting(&self, ticks: u32, rounds: u32) -> impl Iterator<Item = Stuck> + '_ {
        let silent = self.tick - self.last_completion >= ticks;
        self.players
            .iter()
            .zip(0..)
            .filter_map(move |(player, qp)| {
                let expected = player.posted + u32::from(self.role == Role::Server);
                let (step, round) = match (player.sent < player.posted, player.received < expected)
                {
                    (true, true) => (Step::Send, player.sent),
                    (true, false) => (Step::SendCompletion, player.sent),
                    (false, true) if player.received < self.params.rounds => {
                        (Step::Receive, player.received)
                    }
                    _ => return None,
                };
                let (waited, completions) =
                    (self.tick - player.moved, player.sent + player.received);
                let stuck = waited >= ticks && (silent || self.leader - player.mark >= rounds);
                stuck.then_some(Stuck {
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
        self.waiting(ticks, OVERTAKEN).next().is_some()
    }

    /// Returns the QPs to name in a stall.
    pub(crate) fn suspects(&self) -> impl Iterator<Item = Stuck> + '_ {
        self.waiting(SUSPECT, OVERTAKEN / 2)
    }

    /// Tells whether a request of the QP has completed since it was found to be stuck.
    pub(crate) fn has_moved(&self, stuck: &Stuck) -> bool {
        let player = self.players.get(stuck.qp as usize);
        player.is_some_and(|it| it.sent + it.received != stuck.completions)
    }

    /// Says how many QPs have finished the earliest round that not all have.
    pub(crate) fn progress(&self) -> impl fmt::Display {
        let Pingpong { qps, rounds, .. } = self.params;
        let finished = || self.players.iter().map(|it| it.sent.min(it.received));
        let round = (finished().min().unwrap_or(0) + 1).min(rounds);
        let count = finished().filter(|&it| it >= round).count();
        display(move |f| write!(f, "{count}/{qps} completions in round {round} of {rounds}"))
    }
}
