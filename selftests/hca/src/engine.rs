// SPDX-License-Identifier: GPL-2.0

//! The data path of all three adapters: work requests in, completions and events out.
//!
//! A model tells the engine of each object and doorbell, and after each call delivers
//! [`Engine::take_events`]. Its layouts come from a [`Format`]. Messages move whole, within the
//! call that posts them, and only between the QPs of this one adapter.

mod connected;
mod cq;
mod datagram;
mod eq;
mod fabric;
mod format;
mod keys;
mod memory;
mod queue_pair;
mod receive;
mod sa;
mod send;
#[cfg(test)]
mod tests;
mod timers;
mod wqe;

pub use cq::{Arm, Cq};
pub use eq::EventRing;
pub use fabric::{lid, Fabric, Gid, Global, Header, RoceGid, Route, SM_LID};
pub use format::{
    opcode, Announced, Attributes, Completion, CqError, Destination, Event, Format, Limits,
    QpEvent, SendQueue, Service, Wqe,
};
pub use keys::{KeyChange, Keys, PageList, Region};
pub use memory::{low_bits, page_entries, scatter, Buffer, Memory, Pages, Record, Ring};
pub use queue_pair::{QpConfig, Receives, Special};
pub use receive::Srq;
pub use wqe::{Segment, WQE_UNIT};
#[cfg(test)]
pub use {format::Syndrome, keys::access};

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use crate::command::Status;
use crate::link::Link;
use crate::qp::{State, Transition};
use memory::COUNTER_MASK;
use queue_pair::QueuePair;
use timers::Timers;

/// The most WQEs that one call takes from a queue, since the guest can post as fast as they finish.
/// It is more than the ring holds, so all that was posted before the call finishes within it.
fn turn(ring: &Ring) -> u64 {
    ring.slots().min(COUNTER_MASK).saturating_add(1)
}

pub struct Engine {
    format: &'static dyn Format,
    pub fabric: Fabric,
    pub keys: Keys,
    pub cqs: BTreeMap<u64, Cq>,
    pub srqs: BTreeMap<u64, Srq>,
    qps: BTreeMap<u64, QueuePair>,
    /// The number under which each port's QP0 and QP1 were created.
    special_qps: BTreeMap<Special, u64>,
    /// The QPs that may have work. One QP's failure can fail others, which wait here.
    ready: VecDeque<u64>,
    timers: Timers,
    events: Vec<Event>,
    /// How many more RC messages are answered, under `fault vanish`.
    pub answers_left: Option<u64>,
}

impl Engine {
    pub fn new(format: &'static dyn Format, link: Link) -> Self {
        Self {
            format,
            fabric: Fabric::new(link),
            keys: Keys::default(),
            cqs: BTreeMap::new(),
            srqs: BTreeMap::new(),
            qps: BTreeMap::new(),
            special_qps: BTreeMap::new(),
            ready: VecDeque::new(),
            timers: Timers::default(),
            events: Vec::new(),
            answers_left: None,
        }
    }

    /// Forgets every object.
    pub fn reset(&mut self) {
        *self = Self::new(self.format, self.fabric.link());
    }

    /// Adds a QP in RESET, in place of any of the same number.
    pub fn create_qp(&mut self, number: u64, config: QpConfig) {
        self.destroy_qp(number);
        if let Some(special) = config.special {
            self.special_qps.insert(special, number);
        }
        self.qps.insert(number, QueuePair::new(config));
    }

    pub fn destroy_qp(&mut self, number: u64) {
        self.qps.remove(&number);
        self.special_qps.retain(|_, qp| *qp != number);
        self.timers.cancel(number);
    }

    /// Makes a transition as [`crate::qp::Qp::modify`] does, and then any work that it allows.
    pub fn modify_qp(
        &mut self,
        memory: &dyn Memory,
        number: u64,
        transition: Transition,
        mask: u64,
        given: &[u8],
    ) -> Result<(), Status> {
        let qp = self.qps.get_mut(&number).ok_or(Status::BadResource)?;
        if let Transition::ToError = transition {
            self.fail(number, None);
        } else {
            qp.modify(self.format, transition, mask, given)?;
            if qp.state() == State::Reset {
                self.timers.cancel(number);
            }
        }
        self.ready.push_back(number);
        self.run(memory);
        Ok(())
    }

    /// A QP's context, with the state that its traffic has left it in.
    pub fn query_qp(&self, number: u64) -> Result<Vec<u8>, Status> {
        let qp = self.qps.get(&number).ok_or(Status::BadResource)?;
        Ok(qp.context(self.format))
    }

    pub fn service(&self, number: u64) -> Option<Service> {
        Some(self.qps.get(&number)?.config.service)
    }

    pub fn qp_count(&self) -> u64 {
        self.qps.len() as u64
    }

    /// A send doorbell.
    pub fn ring(&mut self, memory: &dyn Memory, number: u64, announced: Option<Announced>) {
        let qp = self.qps.get_mut(&number);
        if let Some(queue) = qp.and_then(|qp| qp.config.sends.as_mut()) {
            let is_next = |wqe: &Announced| wqe.index == queue.index & COUNTER_MASK;
            queue.announced = announced.filter(is_next).or(queue.announced);
            self.ready.push_back(number);
            self.run(memory);
        }
    }

    /// A CQ's doorbell.
    pub fn arm_cq(&mut self, number: u64, arm: Arm) {
        if let Some(cq) = self.cqs.get_mut(&number) {
            self.events.extend(cq.arm(number, arm));
        }
    }

    /// Whether [`Self::tick`] has anything to wait for.
    pub fn has_timers(&self) -> bool {
        !self.timers.is_empty()
    }

    /// Resumes the sends whose wait or turn is over, and flushes the receives of QPs in error.
    pub fn tick(&mut self, memory: &dyn Memory, now: Instant) {
        for number in self.timers.take_due(now) {
            if let Some(qp) = self.qps.get_mut(&number) {
                qp.is_waiting = false;
                self.ready.push_back(number);
            }
        }
        self.run(memory);
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    fn run(&mut self, memory: &dyn Memory) {
        while let Some(number) = self.ready.pop_front() {
            self.run_sends(memory, number);
            self.flush_receives(memory, number);
        }
    }

    /// Moves a QP to ERR, with the event that says why if no completion does.
    fn fail(&mut self, number: u64, cause: Option<QpEvent>) {
        let Some(qp) = self.qps.get_mut(&number) else {
            return;
        };
        if qp.state() == State::Error {
            return;
        }
        qp.fail(State::Error);
        let last_wqe = matches!(qp.config.receives, Receives::Shared(_));
        for event in cause
            .into_iter()
            .chain(last_wqe.then_some(QpEvent::LastWqe))
        {
            self.events.push(Event::Qp { qp: number, event });
        }
        self.timers.cancel(number);
        self.ready.push_back(number);
    }

    /// Writes a CQE. A CQ that cannot take it fails, and so does each QP that uses that CQ.
    fn complete(&mut self, memory: &dyn Memory, number: u64, completion: &Completion) {
        let Some(cq) = self.cqs.get_mut(&number) else {
            return;
        };
        let had_failed = cq.error().is_some();
        match cq.push(memory, self.format, number, completion) {
            Ok(event) => self.events.extend(event),
            Err(_) if had_failed => self.fail(completion.qp, Some(QpEvent::Fatal)),
            Err(error) => {
                self.events.push(Event::Cq { cq: number, error });
                let users = self.qps.iter().filter(|(_, qp)| qp.uses_cq(number));
                for qp in users.map(|(qp, _)| *qp).collect::<Vec<_>>() {
                    self.fail(qp, Some(QpEvent::Fatal));
                }
            }
        }
    }
}
