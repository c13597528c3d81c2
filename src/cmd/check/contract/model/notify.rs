// SPDX-License-Identifier: GPL-2.0

//! How many events must have come, and how many may have.

use crate::cmd::check::contract::{violation::ARMED_CQ_EVENT, Rule};

/// Whether a CQ is armed, and how many completion events it must and may have raised.
#[derive(Clone, Copy, Default)]
pub(super) struct CqNotifyState {
    /// If it is armed, whether only for solicited completions.
    armed: Option<bool>,
    min_events: u64,
    /// How many more than that may have come.
    extra_events: u64,
    /// Whether an event is expected for a completion that has not been polled.
    is_completion_queued: bool,
    /// Whether the latest expected event is for a completion that was queued before the arming.
    missed: bool,
}

impl CqNotifyState {
    /// Arming for any completion outranks arming for a solicited one, in either order.
    pub(super) fn arm(&mut self, solicited: bool) {
        self.armed = Some(solicited && self.armed != Some(false));
    }

    /// An adapter that cannot report a queued completion raises an event for it at once.
    pub(super) fn rearm(&mut self, reported: bool) {
        self.min_events += u64::from(!reported);
        self.missed = !reported;
        self.allow_unpredicted();
    }

    /// Expects an event, if the CQ is armed for such a completion.
    pub(super) fn on_completion(&mut self, solicited: bool) {
        if self
            .armed
            .take_if(|solicited_only| solicited || !*solicited_only)
            .is_some()
        {
            self.min_events += 1;
            self.is_completion_queued = true;
            self.missed = false;
        }
    }

    /// Drivers differ on whether an error counts as solicited, so either result is allowed.
    pub(super) fn on_error_completion(&mut self) {
        self.on_completion(false);
        self.allow_unpredicted();
    }

    /// Notes that completions may come that cannot be predicted.
    pub(super) fn allow_unpredicted(&mut self) {
        self.extra_events = self
            .extra_events
            .saturating_add(self.armed.take().is_some().into());
        if self.is_completion_queued {
            self.extra_events = u64::MAX;
        }
    }

    /// Notes that the completion for which an event is expected may not come after all.
    pub(super) fn retract_event(&mut self) {
        self.allow_unpredicted();
        if core::mem::take(&mut self.is_completion_queued) && !self.missed {
            self.min_events -= 1;
        }
    }

    pub(super) fn on_quiescent(&mut self) {
        self.is_completion_queued = false;
    }

    pub(super) fn is_armed(&self) -> bool {
        self.armed.is_some()
    }

    /// Tells whether its next event shows that a completion is queued.
    pub(super) fn has_queued_completion(&self) -> bool {
        self.is_completion_queued && self.extra_events == 0
    }

    pub(super) fn missing_event(&self, count: u64) -> Option<Rule> {
        let rule = if self.missed {
            Rule::MissedEventUnreported
        } else {
            Rule::MissingEvent(ARMED_CQ_EVENT)
        };
        (count < self.min_events).then_some(rule)
    }

    pub(super) fn is_exceeded(&self, count: u64) -> bool {
        count > self.min_events.saturating_add(self.extra_events)
    }
}

/// The limit events of an SRQ. Drivers differ on whether reaching the limit is enough.
#[derive(Clone, Copy, Default)]
pub(super) struct SrqLimitState {
    /// The limit, or 0 if the SRQ is not armed.
    limit: u32,
    /// Whether the event of this arming is counted in `max_events`.
    allowed: bool,
    min_events: u64,
    max_events: u64,
}

impl SrqLimitState {
    pub(super) fn arm(&mut self, limit: u32, waiting: u32) {
        self.limit = limit;
        self.allowed = false;
        self.allow_event(waiting);
    }

    /// Allows one event for each arming, once no more receives are left than the limit.
    fn allow_event(&mut self, waiting: u32) {
        if self.limit > 0 && waiting <= self.limit && !core::mem::replace(&mut self.allowed, true) {
            self.max_events = self.max_events.saturating_add(1);
        }
    }

    /// Notes that a receive was consumed, which leaves `waiting`.
    pub(super) fn on_receive_consumed(&mut self, waiting: u32) {
        self.allow_event(waiting);
        if waiting < self.limit {
            self.min_events += 1;
            self.limit = 0;
        }
    }

    /// Notes that the number of receives that were consumed is unknown.
    pub(super) fn allow_unpredicted(&mut self) {
        self.min_events = 0;
        self.max_events = u64::MAX;
        self.limit = 0;
    }

    pub(super) fn is_event_missing(&self, count: u64) -> bool {
        count < self.min_events
    }

    pub(super) fn is_exceeded(&self, count: u64) -> bool {
        count > self.max_events
    }
}
