// SPDX-License-Identifier: GPL-2.0

//! The ring of an event queue. Each model has its own entries, and its own rule for interrupts.
//!
//! One CQ's overrun can fail thousands of QPs at once, far more than the ring for their events
//! holds. What does not fit waits until the driver has made room.

use std::collections::VecDeque;

use super::memory::{unread, Memory, Ring};
use crate::field::Field;

/// The most events that wait for one ring. Any more are lost.
const MAX_BACKLOG: usize = 1 << 20;

pub struct EventRing {
    ring: Ring,
    /// The bit of an entry that is inverted at each wrap, if there is one.
    lap: Option<Field>,
    produced: u64,
    consumed: u64,
    backlog: VecDeque<Vec<u8>>,
}

impl EventRing {
    pub fn new(ring: Ring, lap: Option<Field>) -> Self {
        Self {
            ring,
            lap,
            produced: 0,
            consumed: 0,
            backlog: VecDeque::new(),
        }
    }

    /// Adds an event, and returns how many entries were written.
    pub fn push(&mut self, memory: &dyn Memory, entry: Vec<u8>) -> u64 {
        if self.backlog.len() < MAX_BACKLOG {
            self.backlog.push_back(entry);
        }
        self.write_backlog(memory)
    }

    /// Takes the driver's consumer index, and returns how many entries were written.
    pub fn consume(&mut self, memory: &dyn Memory, consumed: u64) -> u64 {
        self.consumed = consumed;
        self.write_backlog(memory)
    }

    pub fn unread(&self) -> u64 {
        unread(self.produced, self.consumed)
    }

    fn write_backlog(&mut self, memory: &dyn Memory) -> u64 {
        let first = self.produced;
        while self.ring.has_room(self.produced, self.consumed) {
            let Some(mut entry) = self.backlog.pop_front() else {
                break;
            };
            if let Some(lap) = self.lap {
                lap.set(&mut entry, self.ring.lap(self.produced));
            }
            if self.ring.publish(memory, self.produced, &entry).is_err() {
                eprintln!("rdmastress-hca: an event queue lies outside guest memory");
                break;
            }
            self.produced = self.produced.wrapping_add(1);
        }
        self.produced.wrapping_sub(first)
    }
}
