// SPDX-License-Identifier: GPL-2.0

//! Receive queues, a QP's own or shared. Posting to one rings no doorbell, so its record is read
//! when a message arrives, and polled while its QP is in error.

use std::time::Duration;

use super::format::{Completion, Event, Format, QpEvent, Syndrome};
use super::memory::{Memory, Record, Ring};
use super::queue_pair::Receives;
use super::wqe::{scatter_list, Segment};
use super::{turn, Engine};
use crate::field::tail;
use crate::host::BadAddress;
use crate::qp::State;

/// The bytes before the scatter list in an SRQ's entry.
const SRQ_HEADER: usize = 16;
/// A QP in error is polled less often the longer it is idle, as there may be thousands.
const FIRST_FLUSH_INTERVAL: Duration = Duration::from_millis(1);
const LAST_FLUSH_INTERVAL: Duration = Duration::from_millis(64);

/// A receive WQE that has been taken from its queue.
pub struct Receive {
    /// The PD against which its keys are checked.
    pub pd: u64,
    pub list: Vec<Segment>,
    index: u64,
    offset: u64,
}

/// A shared receive queue, whose entries form a linked list from entry 0.
pub struct Srq {
    ring: Ring,
    /// The count of posted entries.
    record: Record,
    pd: u64,
    head: u64,
    taken: u64,
    /// One event is raised when fewer entries than this remain, and it is then 0 again.
    pub limit: u64,
}

impl Srq {
    pub fn new(ring: Ring, record: Record, pd: u64) -> Self {
        Self {
            ring,
            record,
            pd,
            head: 0,
            taken: 0,
            limit: 0,
        }
    }

    /// The next entry, and whether taking it passed the limit.
    fn take(
        &mut self,
        memory: &dyn Memory,
        format: &dyn Format,
    ) -> Result<Option<(Receive, bool)>, BadAddress> {
        let Some(left) = self.record.ahead_of(memory, self.taken)?.checked_sub(1) else {
            return Ok(None);
        };
        let entry = self.ring.read(memory, self.head, self.ring.stride())?;
        let receive = Receive {
            pd: self.pd,
            list: scatter_list(tail(&entry, SRQ_HEADER)),
            index: self.head,
            offset: self.ring.offset_of(self.head),
        };
        self.head = format.srq_link(&entry, self.ring.log_stride);
        self.taken = self.taken.wrapping_add(1);
        let is_low = left < self.limit;
        if is_low {
            self.limit = 0;
        }
        Ok(Some((receive, is_low)))
    }
}

impl Engine {
    /// Takes a QP's next receive. A queue that cannot be read fails the QP.
    pub(super) fn take_receive(&mut self, memory: &dyn Memory, number: u64) -> Option<Receive> {
        self.read_receive(memory, number).unwrap_or_else(|_| {
            self.fail(number, Some(QpEvent::Fatal));
            None
        })
    }

    fn read_receive(
        &mut self,
        memory: &dyn Memory,
        number: u64,
    ) -> Result<Option<Receive>, BadAddress> {
        let qp = self.qps.get_mut(&number).ok_or(BadAddress)?;
        match &qp.config.receives {
            Receives::None => Ok(None),
            Receives::Own { ring, record } => {
                let index = qp.received;
                if record.ahead_of(memory, index)? == 0 {
                    return Ok(None);
                }
                let wqe = ring.read(memory, index, ring.stride())?;
                qp.received = index.wrapping_add(1);
                Ok(Some(Receive {
                    pd: qp.attributes.pd,
                    list: scatter_list(tail(&wqe, self.format.limits().receive_header)),
                    index,
                    offset: ring.offset_of(index),
                }))
            }
            &Receives::Shared(srq) => {
                let queue = self.srqs.get_mut(&srq).ok_or(BadAddress)?;
                let Some((receive, is_low)) = queue.take(memory, self.format)? else {
                    return Ok(None);
                };
                self.events
                    .extend(is_low.then_some(Event::SrqLimit { srq }));
                Ok(Some(receive))
            }
        }
    }

    /// Completes a receive with what `message` says of the message. An error fails the QP.
    pub(super) fn complete_receive(
        &mut self,
        memory: &dyn Memory,
        number: u64,
        receive: &Receive,
        message: Completion,
    ) {
        let Some(config) = self.qps.get(&number).map(|qp| &qp.config) else {
            return;
        };
        let completion = Completion {
            qp: number,
            index: receive.index,
            offset: receive.offset,
            srq: match config.receives {
                Receives::Shared(srq) => Some(srq),
                _ => None,
            },
            is_special: config.special.is_some(),
            ..message
        };
        let cq = config.receive_cq;
        if completion.error.is_some() {
            self.fail(number, None);
        }
        self.complete(memory, cq, &completion);
    }

    /// Flushes a QP's own receives if it is in error. An SRQ keeps its entries for other QPs.
    pub(super) fn flush_receives(&mut self, memory: &dyn Memory, number: u64) {
        let qp = self
            .qps
            .get(&number)
            .filter(|qp| qp.state() == State::Error);
        let Some(Receives::Own { ring, .. }) = qp.map(|qp| &qp.config.receives) else {
            return;
        };
        let mut was_idle = true;
        for _ in 0..turn(ring) {
            let receive = match self.read_receive(memory, number) {
                Ok(Some(receive)) => receive,
                Ok(None) => break,
                Err(BadAddress) => return,
            };
            let flushed = Completion {
                error: Some(Syndrome::Flushed),
                ..Completion::default()
            };
            self.complete_receive(memory, number, &receive, flushed);
            was_idle = false;
        }
        if let Some(qp) = self.qps.get_mut(&number) {
            let interval = qp
                .flush_interval
                .saturating_mul(if was_idle { 2 } else { 0 });
            qp.flush_interval = interval.clamp(FIRST_FLUSH_INTERVAL, LAST_FLUSH_INTERVAL);
            self.timers.start(number, qp.flush_interval);
        }
    }
}
