// SPDX-License-Identifier: GPL-2.0

//! An event queue. It interrupts once each time that it is armed and has unread entries.

use std::collections::VecDeque;

use super::queue::addresses;
use crate::command::Status;
use crate::engine;
use crate::field::{build, Field};
use crate::host::{Host, PAGE_SHIFT};

// `create_eq_in`.
const CONTEXT: usize = 0x10;
const LOG_ENTRIES: Field = Field::bits(0x63, 5).within(CONTEXT);
const VECTOR: Field = Field::bits(0xb4, 12).within(CONTEXT);
const LOG_PAGE_MULTIPLE: Field = Field::bits(0xc3, 5).within(CONTEXT);
const TYPES: Field = Field::bits(0x2c0, 64);
const PAGES: usize = 0x110;

pub const DOORBELL_NUMBER: Field = Field::bytes(0, 1);
const DOORBELL_CONSUMED: Field = Field::bytes(1, 3);
/// The consumer index wraps at 24 bits.
const INDEX_MASK: u64 = 0xff_ffff;

// `struct mlx5_eqe`.
const ENTRY_SIZE: usize = 64;
const TYPE: Field = Field::bytes(0x01, 1);
const COMMAND_SLOTS: Field = Field::bytes(0x20, 4);
const REQUESTED_PAGES: Field = Field::bytes(0x24, 4);
const CQ_NUMBER: Field = Field::bytes(0x20, 4);
const CQ_SYNDROME: Field = Field::bytes(0x2b, 1);
/// Of the CQ, QP or SRQ, in every other event about one.
const OBJECT_NUMBER: Field = Field::bytes(0x38, 4);
const OWNER: Field = Field::word(0x3c, 0, 0);

const TYPE_COMMAND: u64 = 0x0a;
pub const TYPE_PAGE_REQUEST: u64 = 0x0b;
/// The most events that wait for room in a ring. Later ones are lost.
const MAX_BACKLOG: usize = 1 << 20;

pub struct Event(Vec<u8>);

impl Event {
    pub fn command(slot: u32) -> Self {
        let fields = [(TYPE, TYPE_COMMAND), (COMMAND_SLOTS, 1 << slot)];
        Self(build(ENTRY_SIZE, &fields))
    }

    /// Asks for `pages` pages, or offers them back if the number is negative.
    pub fn page_request(pages: i64) -> Self {
        let fields = [(TYPE, TYPE_PAGE_REQUEST), (REQUESTED_PAGES, pages as u64)];
        Self(build(ENTRY_SIZE, &fields))
    }

    pub fn kind(&self) -> u64 {
        TYPE.get(&self.0)
    }
}

impl From<engine::Event> for Event {
    fn from(event: engine::Event) -> Self {
        let mut entry = build(ENTRY_SIZE, &[(TYPE, event.kind())]);
        if let engine::Event::Cq { cq, error } = event {
            CQ_NUMBER.set(&mut entry, cq);
            CQ_SYNDROME.set(&mut entry, error as u64);
        } else {
            OBJECT_NUMBER.set(&mut entry, event.number());
        }
        Self(entry)
    }
}

/// Whether the input of CREATE_EQ is for the queue that reports finished commands.
pub fn takes_commands(input: &[u8]) -> bool {
    TYPES.get(input) & (1 << TYPE_COMMAND) != 0
}

pub struct Eq {
    pages: Vec<u64>,
    log_page_size: u64,
    log_entries: u64,
    vector: u64,
    types: u64,
    produced: u64,
    consumed: u64,
    armed: bool,
    /// The events for which the ring has had no room yet.
    backlog: VecDeque<Event>,
}

impl Eq {
    /// A queue as the input of CREATE_EQ describes it.
    pub fn new(input: &[u8]) -> Result<Self, Status> {
        let eq = Self {
            pages: addresses(input, PAGES).collect(),
            log_page_size: LOG_PAGE_MULTIPLE
                .get(input)
                .saturating_add(PAGE_SHIFT.into()),
            log_entries: LOG_ENTRIES.get(input),
            vector: VECTOR.get(input),
            types: TYPES.get(input),
            produced: 0,
            consumed: 0,
            armed: false,
            backlog: VecDeque::new(),
        };
        // This index is masked to the ring's last entry, so it checks that there are enough pages.
        eq.address(u64::MAX).ok_or(Status::BadParameter)?;
        Ok(eq)
    }

    pub fn takes(&self, kind: u64) -> bool {
        self.types & (1 << kind) != 0
    }

    fn address(&self, index: u64) -> Option<u64> {
        let index = index & !(u64::MAX << self.log_entries);
        let offset = index.checked_mul(ENTRY_SIZE as u64)?;
        let page = self.pages.get((offset >> self.log_page_size) as usize)?;
        page.checked_add(offset & !(u64::MAX << self.log_page_size))
    }

    pub fn push(&mut self, host: &Host, event: Event) {
        if self.backlog.len() < MAX_BACKLOG {
            self.backlog.push_back(event);
        }
        self.deliver(host);
    }

    /// The driver reads a bounded number of entries at a time, so arming may interrupt at once.
    pub fn ring(&mut self, host: &Host, doorbell: &[u8], arms: bool) {
        self.consumed = DOORBELL_CONSUMED.get(doorbell);
        self.armed |= arms;
        self.deliver(host);
    }

    fn deliver(&mut self, host: &Host) {
        while (self.produced.wrapping_sub(self.consumed) & INDEX_MASK) >> self.log_entries == 0 {
            let Some(Event(mut entry)) = self.backlog.pop_front() else {
                break;
            };
            // The owner bit is inverted at each wrap of the ring.
            OWNER.set(&mut entry, self.produced >> self.log_entries);
            let slot = self.address(self.produced);
            match slot.map(|address| host.publish(address, &entry)) {
                Some(Ok(())) => self.produced = self.produced.wrapping_add(1),
                _ => eprintln!("rdmastress-hca: an event queue lies outside guest memory"),
            }
        }
        if self.armed && self.produced & INDEX_MASK != self.consumed {
            self.armed = false;
            host.interrupt(self.vector);
        }
    }
}
