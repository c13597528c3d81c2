// SPDX-License-Identifier: GPL-2.0

//! Event queues. Each event raises its queue's MSI-X vector, whether or not the queue is armed.

use crate::command::Status;
use crate::field::{build, Field};
use crate::host::{Host, PAGE_SHIFT, PAGE_SIZE};
use crate::icm::PageMap;
use crate::objects::Table;

pub const CONTEXT_LOG_ENTRIES: Field = Field::word(0x0c, 28, 24);
pub const CONTEXT_INTERRUPT: Field = Field::bytes(0x17, 1);

const MAX_LOG_ENTRIES: u64 = 22;
const MTT_SIZE: usize = 8;
const MTT_PAGE: Field = Field::bits(0, 52);
/// In the modifier of MAP_EQ.
const UNMAP_EVENTS: u64 = 1 << 31;

const ENTRY_SIZE: usize = 32;
const ENTRIES_PER_PAGE: usize = PAGE_SIZE as usize / ENTRY_SIZE;
const TYPE: Field = Field::bytes(0x01, 1);
const OWNER: Field = Field::word(0x1c, 7, 7);
const COMMAND_TOKEN: Field = Field::bytes(0x06, 2);
const COMMAND_STATUS: Field = Field::bytes(0x0f, 1);
const COMMAND_OUTPUT: Field = Field::bytes(0x10, 8);
const CQ_NUMBER: Field = Field::bytes(0x04, 4);
const CQ_SYNDROME: Field = Field::bytes(0x0f, 1);

const TYPE_CQ_ERROR: u64 = 0x04;
const TYPE_COMMAND: u64 = 0x0a;
const SYNDROME_OVERRUN: u64 = 1;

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

    pub fn overrun(cqn: u64) -> Self {
        let fields = [
            (TYPE, TYPE_CQ_ERROR),
            (CQ_NUMBER, cqn),
            (CQ_SYNDROME, SYNDROME_OVERRUN),
        ];
        Self(build(ENTRY_SIZE, &fields))
    }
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
    /// The ICM address of the translations of the ring's 4 KiB pages.
    pub translations: u64,
    pub log_entries: u64,
    pub vector: u64,
    pub ownership: Ownership,
}

struct Queue {
    config: EqConfig,
    pages: Vec<u64>,
    produced: u64,
    /// A bit for each event type that MAP_EQ has routed to this queue.
    types: u64,
}

impl Queue {
    fn push(&mut self, host: &Host, Event(mut entry): Event) -> Option<()> {
        let wraps = self.produced >> self.config.log_entries;
        let index = (self.produced ^ (wraps << self.config.log_entries)) as usize;
        let page = self.pages.get(index / ENTRIES_PER_PAGE)?;
        let offset = (index % ENTRIES_PER_PAGE).checked_mul(ENTRY_SIZE)?;
        if self.config.ownership == Ownership::Alternating {
            OWNER.set(&mut entry, wraps);
        }
        host.publish(page | offset as u64, &entry).ok()?;
        self.produced = self.produced.wrapping_add(1);
        host.interrupt(self.config.vector);
        Some(())
    }
}

#[derive(Default)]
pub struct EventQueues(Table<Queue>);

impl EventQueues {
    pub fn create(
        &mut self,
        host: &Host,
        icm: &PageMap,
        number: u64,
        config: EqConfig,
    ) -> Result<(), Status> {
        if config.log_entries > MAX_LOG_ENTRIES {
            return Err(Status::ExceedsLimit);
        }
        // The driver has written the translations straight into ICM.
        let length = (1usize << config.log_entries).div_ceil(ENTRIES_PER_PAGE);
        let mut pages = Vec::with_capacity(length);
        for address in (config.translations..u64::MAX)
            .step_by(MTT_SIZE)
            .take(length)
        {
            let translation = host.read(icm.translate(address)?, MTT_SIZE)?;
            pages.push(MTT_PAGE.get(&translation) << PAGE_SHIFT);
        }
        if config.ownership == Ownership::Alternating {
            let empty = build(ENTRY_SIZE, &[(OWNER, 1)]).repeat(ENTRIES_PER_PAGE);
            for page in &pages {
                host.write(*page, &empty)?;
            }
        }
        let queue = Queue {
            config,
            pages,
            produced: 0,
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
            if queue.push(host, event).is_none() {
                eprintln!("rdmastress-hca: an event queue lies outside guest memory");
            }
        }
    }

    pub fn count(&self) -> u64 {
        self.0.count()
    }
}
