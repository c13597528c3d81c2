// SPDX-License-Identifier: GPL-2.0

//! How many events must have come, and how many may have.

use crate::cmd::check::contract::{violation::ARMED_CQ_EVENT, Rule};

/// The completion events of a CQ.
#[derive(Clone, Copy, Default)]
pub(super) struct Bell {
    /// If it is armed, whether only for solicited completions.
    armed: Option<bool>,
    least: u64,
    /// How many more than that may have come.
    slack: u64,
    /// Whether it has rung for a completion that has not been polled.
    rung: bool,
    /// Whether the latest event is owed for a completion that was queued before the arming.
    missed: bool,
}

impl Bell {
    /// Arming for any completion outranks arming for a solicited one, in either order.
    pub(super) fn arm(&mut self, solicited: bool) {
        self.armed = Some(solicited && self.armed != Some(false));
    }

    /// An adapter that cannot report a queued completion raises an event for it at once.
    pub(super) fn rearm(&mut self, reported: bool) {
        self.least += u64::from(!reported);
        self.missed = !reported;
        self.forget();
    }

    pub(super) fn ring(&mut self, solicited: bool) {
        if self.armed.take_if(|only| solicited || !*only).is_some() {
            self.least += 1;
            (self.rung, self.missed) = (true, false);
        }
    }

    pub(super) fn ring_perhaps_solicited(&mut self) {
        self.ring(false);
        self.forget();
    }

    /// Notes that completions may come that cannot be foreseen.
    pub(super) fn forget(&mut self) {
        self.slack = self
            .slack
            .saturating_add(self.armed.take().is_some().into());
        if self.rung {
            self.slack = u64::MAX;
        }
    }

    /// Notes that a completion for which it has rung may not come after all.
    pub(super) fn mark_inconclusive(&mut self) {
        self.forget();
        if core::mem::take(&mut self.rung) && !self.missed {
            self.least -= 1;
        }
    }

    pub(super) fn settle(&mut self) {
        self.rung = false;
    }

    pub(super) fn is_armed(&self) -> bool {
        self.armed.is_some()
    }

    /// Tells whether its next event shows that a completion is queued.
    pub(super) fn has_rung(&self) -> bool {
        self.rung && self.slack == 0
    }

    pub(super) fn lacks(&self, heard: u64) -> Option<Rule> {
        (heard < self.least).then_some(match self.missed {
            true => Rule::Missed,
            false => Rule::Unheard(ARMED_CQ_EVENT),
        })
    }

    pub(super) fn is_exceeded(&self, heard: u64) -> bool {
        heard > self.least.saturating_add(self.slack)
    }
}

/// The limit events of an SRQ. Drivers differ on whether reaching the limit is enough.
#[derive(Clone, Copy, Default)]
pub(super) struct Limit {
    armed: u32,
    /// Whether the event of this arming is counted in `most`.
    allowed: bool,
    least: u64,
    most: u64,
}

impl Limit {
    pub(super) fn arm(&mut self, limit: u32, waiting: u32) {
        (self.armed, self.allowed) = (limit, false);
        self.allow(waiting);
    }

    fn allow(&mut self, waiting: u32) {
        if self.armed > 0 && waiting <= self.armed && !core::mem::replace(&mut self.allowed, true) {
            self.most = self.most.saturating_add(1);
        }
    }

    /// Notes that a receive was taken, which leaves `waiting`.
    pub(super) fn taken(&mut self, waiting: u32) {
        self.allow(waiting);
        if waiting < self.armed {
            (self.least, self.armed) = (self.least + 1, 0);
        }
    }

    /// Notes that it cannot be told how many receives were taken.
    pub(super) fn forget(&mut self) {
        (self.least, self.most, self.armed) = (0, u64::MAX, 0);
    }

    pub(super) fn lacks(&self, heard: u64) -> bool {
        heard < self.least
    }

    pub(super) fn is_exceeded(&self, heard: u64) -> bool {
        heard > self.most
    }
}
