// SPDX-License-Identifier: GPL-2.0

//! An event queue. It interrupts once each time that it is armed and has unread entries.

use crate::command::Status;
use crate::engine::{self, page_entries, Buffer, EventRing, Pages, Ring};
use crate::field::{build, tail, Field};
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

// `struct mlx5_eqe`.
const LOG_ENTRY_SIZE: u64 = 6;
const ENTRY_SIZE: usize = 1 << LOG_ENTRY_SIZE;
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
    ring: EventRing,
    vector: u64,
    types: u64,
    armed: bool,
}

impl Eq {
    /// A queue as the input of CREATE_EQ describes it.
    pub fn new(input: &[u8]) -> Result<Self, Status> {
        let pages = page_entries(tail(input, PAGES));
        let page_count = pages.len() as u64;
        let log_page_size = LOG_PAGE_MULTIPLE
            .get(input)
            .saturating_add(PAGE_SHIFT.into());
        let ring = Ring {
            buffer: Buffer {
                pages: Pages::List(pages),
                log_page_size,
            },
            offset: 0,
            log_slots: LOG_ENTRIES.get(input),
            log_stride: LOG_ENTRY_SIZE,
        };
        if page_count < ring.size().div_ceil(1 << log_page_size) {
            return Err(Status::BadParameter);
        }
        Ok(Self {
            ring: EventRing::new(ring, Some(OWNER)),
            vector: VECTOR.get(input),
            types: TYPES.get(input),
            armed: false,
        })
    }

    pub fn takes(&self, kind: u64) -> bool {
        self.types & (1 << kind) != 0
    }

    pub fn push(&mut self, host: &Host, event: Event) {
        self.ring.push(host, event.0);
        self.interrupt(host);
    }

    /// The driver reads a bounded number of entries at a time, so arming may interrupt at once.
    pub fn ring(&mut self, host: &Host, doorbell: &[u8], arms: bool) {
        self.ring.consume(host, DOORBELL_CONSUMED.get(doorbell));
        self.armed |= arms;
        self.interrupt(host);
    }

    fn interrupt(&mut self, host: &Host) {
        if self.armed && self.ring.unread() != 0 {
            self.armed = false;
            host.interrupt(self.vector);
        }
    }
}
