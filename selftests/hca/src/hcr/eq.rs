// SPDX-License-Identifier: GPL-2.0

//! Event queues. Each event raises its queue's MSI-X vector, whether or not the queue is armed.

use crate::command::Status;
use crate::engine::{self, scatter, Buffer, CqError, EventRing, Memory, Pages, Ring};
use crate::field::{build, Field};
use crate::host::{BadAddress, Host, PAGE_SHIFT, PAGE_SIZE};
use crate::objects::Table;

pub const CONTEXT_LOG_ENTRIES: Field = Field::word(0x0c, 28, 24);
pub const CONTEXT_INTERRUPT: Field = Field::bytes(0x17, 1);

const MAX_LOG_ENTRIES: u64 = 22;
/// In the modifier of MAP_EQ.
const UNMAP_EVENTS: u64 = 1 << 31;

const LOG_ENTRY_SIZE: u64 = 5;
const ENTRY_SIZE: usize = 1 << LOG_ENTRY_SIZE;
const TYPE: Field = Field::bytes(0x01, 1);
const OWNER: Field = Field::word(0x1c, 7, 7);
const COMMAND_TOKEN: Field = Field::bytes(0x06, 2);
const COMMAND_STATUS: Field = Field::bytes(0x0f, 1);
const COMMAND_OUTPUT: Field = Field::bytes(0x10, 8);
const OBJECT_NUMBER: Field = Field::bytes(0x04, 4);
const CQ_SYNDROME: Field = Field::bytes(0x0f, 1);

const TYPE_SQ_DRAINED: u64 = 0x03;
const TYPE_COMMAND: u64 = 0x0a;

pub struct Event(Vec<u8>);

impl Event {
    pub fn command(token: u64, status: u64, output: u64) -> Self {
        let fields = [
            (TYPE, TYPE_COMMAND),
            (COMMAND_TOKEN, token),
            (COMMAND_STATUS, status),
            (COMMAND_OUTPUT, output),
        ];
        Self(build(ENTRY_SIZE, &fields))
    }

    pub fn drained(qp: u64) -> Self {
        let fields = [(TYPE, TYPE_SQ_DRAINED), (OBJECT_NUMBER, qp)];
        Self(build(ENTRY_SIZE, &fields))
    }

    pub fn overrun(cq: u64) -> Self {
        let error = CqError::Overrun;
        engine::Event::Cq { cq, error }.into()
    }
}

impl From<engine::Event> for Event {
    fn from(event: engine::Event) -> Self {
        let fields = [(TYPE, event.kind()), (OBJECT_NUMBER, event.number())];
        let mut entry = build(ENTRY_SIZE, &fields);
        if let engine::Event::Cq { error, .. } = event {
            CQ_SYNDROME.set(&mut entry, error as u64);
        }
        Self(entry)
    }
}

/// Sets the owner bit in each entry of a new ring of EQEs, or of CQEs, which have it in the same
/// place.
pub fn mark_empty(memory: &dyn Memory, ring: &Ring) -> Result<(), BadAddress> {
    let length = ring.size().min(PAGE_SIZE);
    let empty = build(ENTRY_SIZE, &[(OWNER, 1)]).repeat(length as usize / ENTRY_SIZE);
    for offset in (0..ring.size()).step_by(PAGE_SIZE as usize) {
        scatter(memory, &ring.buffer.spans(memory, offset, length)?, &empty)?;
    }
    Ok(())
}

/// How the owner bit hands an entry to the driver.
#[derive(Clone, Copy, PartialEq)]
pub enum Ownership {
    /// Always 0. The driver sets it again once it has read the entry.
    Cleared,
    /// 0 on the first pass through the ring, and inverted at each wrap. The firmware sets the bit
    /// in every entry of a new ring.
    Alternating,
}

/// An EQ's location, size and interrupt, from its context.
pub struct EqConfig {
    pub buffer: Buffer,
    pub log_entries: u64,
    pub vector: u64,
    pub ownership: Ownership,
}

struct Queue {
    ring: EventRing,
    vector: u64,
    /// A bit for each event type that MAP_EQ has routed to this queue.
    types: u64,
}

impl Queue {
    fn push(&mut self, host: &Host, event: Event) {
        let written = self.ring.push(host, event.0);
        self.interrupt(host, written);
    }

    fn interrupt(&self, host: &Host, events: u64) {
        (0..events).for_each(|_| host.interrupt(self.vector));
    }
}

#[derive(Default)]
pub struct EventQueues(Table<Queue>);

impl EventQueues {
    pub fn create(
        &mut self,
        memory: &dyn Memory,
        number: u64,
        config: EqConfig,
    ) -> Result<(), Status> {
        if config.log_entries > MAX_LOG_ENTRIES {
            return Err(Status::ExceedsLimit);
        }
        let mut ring = Ring {
            buffer: config.buffer,
            offset: 0,
            log_slots: config.log_entries,
            log_stride: LOG_ENTRY_SIZE,
        };
        let alternates = config.ownership == Ownership::Alternating;
        if alternates {
            mark_empty(memory, &ring)?;
        }
        // The pages are looked up now, so that events do not depend on what ICM is mapped later.
        ring.buffer = resolve(memory, &ring)?;
        let queue = Queue {
            ring: EventRing::new(ring, alternates.then_some(OWNER)),
            vector: config.vector,
            types: 0,
        };
        self.0.insert(number, queue);
        Ok(())
    }

    pub fn destroy(&mut self, number: u64) -> Result<(), Status> {
        self.0.remove(number).map(drop)
    }

    /// MAP_EQ: starts or stops sending `types` to the queue that `modifier` names.
    pub fn route(&mut self, modifier: u64, types: u64) -> Result<(), Status> {
        let queue = self.0.get(modifier & !UNMAP_EVENTS)?;
        if modifier & UNMAP_EVENTS == 0 {
            queue.types |= types;
        } else {
            queue.types &= !types;
        }
        Ok(())
    }

    /// Delivers an event, if its type is routed to a queue.
    pub fn post(&mut self, host: &Host, event: Event) {
        let bit = 1 << TYPE.get(&event.0);
        if let Some(queue) = self.0.values().find(|queue| queue.types & bit != 0) {
            queue.push(host, event);
        }
    }

    /// Delivers an event to the queue that its object names.
    pub fn post_to(&mut self, host: &Host, number: u64, event: Event) {
        if let Ok(queue) = self.0.get(number) {
            queue.push(host, event);
        }
    }

    pub fn consumed(&mut self, host: &Host, number: u64, count: u64) {
        if let Ok(queue) = self.0.get(number) {
            let written = queue.ring.consume(host, count);
            queue.interrupt(host, written);
        }
    }

    pub fn count(&self) -> u64 {
        self.0.count()
    }
}

/// The buffer of a ring, as a list of bus addresses.
fn resolve(memory: &dyn Memory, ring: &Ring) -> Result<Buffer, BadAddress> {
    let mut pages = Vec::new();
    for offset in (0..ring.size()).step_by(PAGE_SIZE as usize) {
        let first_byte = ring.buffer.spans(memory, offset, 1)?;
        pages.extend(first_byte.iter().map(|span| span.address));
    }
    Ok(Buffer {
        pages: Pages::List(pages),
        log_page_size: PAGE_SHIFT.into(),
    })
}
