// SPDX-License-Identifier: GPL-2.0

//! A completion queue: its ring, its arming and its overrun.

use super::format::{Completion, CqError, Event, Format};
use super::memory::{unread, Memory, Record, Ring, INDEX_MASK};

/// A request for one completion event.
#[derive(Clone, Copy)]
pub struct Arm {
    /// Two bits, which the driver advances at each event.
    pub sequence: u64,
    pub solicited_only: bool,
    /// The consumer index.
    pub consumed: u64,
}

pub struct Cq {
    ring: Ring,
    /// The consumer index.
    record: Record,
    eq: u64,
    produced: u64,
    /// What `produced` was after the last solicited or failed completion.
    solicited: u64,
    armed: Option<Arm>,
    /// The sequence number of the request that the last event answered.
    answered: Option<u64>,
    error: Option<CqError>,
}

impl Cq {
    pub fn new(ring: Ring, record: Record, eq: u64) -> Self {
        Self {
            ring,
            record,
            eq,
            produced: 0,
            solicited: 0,
            armed: None,
            answered: None,
            error: None,
        }
    }

    pub fn error(&self) -> Option<CqError> {
        self.error
    }

    /// The producer index.
    pub fn produced(&self) -> u64 {
        self.produced & INDEX_MASK
    }

    /// The drivers report no missed completions: they rely on an event at once for any that wait.
    pub(super) fn arm(&mut self, number: u64, mut arm: Arm) -> Option<Event> {
        // The driver has yet to see the last event, and will ask again when it does.
        if self.answered == Some(arm.sequence) {
            return None;
        }
        arm.solicited_only &= self.armed.is_none_or(|armed| armed.solicited_only);
        self.armed = Some(arm);
        let unread = unread(self.produced, arm.consumed);
        let unwanted = match arm.solicited_only {
            true => self.produced.wrapping_sub(self.solicited),
            false => 0,
        };
        (unread > unwanted).then(|| self.notify(number))?
    }

    fn notify(&mut self, cq: u64) -> Option<Event> {
        self.answered = Some(self.armed.take()?.sequence);
        Some(Event::Completion { eq: self.eq, cq })
    }

    /// Writes a CQE, and returns the event that it raises. After one error it writes no more.
    pub(super) fn push(
        &mut self,
        memory: &dyn Memory,
        format: &dyn Format,
        number: u64,
        completion: &Completion,
    ) -> Result<Option<Event>, CqError> {
        if self.error.is_none() {
            let entry = format.cqe(completion, self.ring.lap(self.produced));
            self.error = self.write(memory, &entry).err();
        }
        if let Some(error) = self.error {
            return Err(error);
        }
        self.produced = self.produced.wrapping_add(1);
        let is_solicited = completion.solicited || completion.error.is_some();
        if is_solicited {
            self.solicited = self.produced;
        }
        let is_wanted = is_solicited || self.armed.is_some_and(|arm| !arm.solicited_only);
        Ok(is_wanted.then(|| self.notify(number)).flatten())
    }

    fn write(&self, memory: &dyn Memory, entry: &[u8]) -> Result<(), CqError> {
        let consumed = self.record.read(memory).or(Err(CqError::AccessViolation))?;
        if !self.ring.has_room(self.produced, consumed) {
            return Err(CqError::Overrun);
        }
        let written = self.ring.publish(memory, self.produced, entry);
        written.or(Err(CqError::AccessViolation))
    }
}
