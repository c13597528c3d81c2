// SPDX-License-Identifier: GPL-2.0

//! Judges what a device has delivered, and says what is still to be waited for.

use super::{
    pending::{Queue, ANY},
    Side,
};
use crate::{
    cmd::check::contract::{
        violation::{COMPLETION_EVENT, LAST_WQE_REACHED, SQ_DRAINED},
        End, Model, Outcome, Rule, Violation,
    },
    ib::types::{QpState, Status},
};

/// How many of each event have come.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct EventCounts {
    /// Calls of each end's completion handler.
    pub(crate) completions: [u64; 2],
    /// `IB_EVENT_CQ_ERR`, on either CQ.
    pub(crate) overruns: u64,
    /// `IB_EVENT_SQ_DRAINED`, on A.
    pub(crate) drained: u64,
    /// `IB_EVENT_QP_LAST_WQE_REACHED`, on B.
    pub(crate) last_wqe: u64,
    /// `IB_EVENT_SRQ_LIMIT_REACHED`.
    pub(crate) limit: u64,
}

impl Model {
    /// Takes in a completion from the CQ of `end`.
    pub(crate) fn completed(&mut self, end: End, outcome: &Outcome) -> Result<(), Violation> {
        let queue = self.book.complete(end, outcome, self.setup.qp_type)?;
        let side = self.side(End::A);
        let is_news = !side.failing && side.state != QpState::Error;
        if queue == Queue::Sends && outcome.status != Status::SUCCESS && is_news {
            self.shadow.loosen_all();
            self.fail(End::A, true);
            self.book.abort(Queue::Receives(End::B), ANY, false);
            self.fail(End::B, false);
        }
        Ok(())
    }

    /// Returns the first completion that is still due.
    pub(crate) fn lacks_completion(&self) -> Option<Violation> {
        self.book
            .due()
            .map(|request| Violation::of(request, Rule::Lost))
    }

    /// Returns the first event that is still due.
    pub(crate) fn lacks_event(&self, heard: &EventCounts) -> Option<Violation> {
        let mut bells = self.sides.iter().zip(heard.completions);
        let events = [
            (heard.drained < self.drained, SQ_DRAINED),
            (heard.last_wqe < self.last_wqe, LAST_WQE_REACHED),
            (self.limit.lacks(heard.limit), "IB_EVENT_SRQ_LIMIT_REACHED"),
        ];
        let event = events.iter().find(|it| it.0).map(|it| Rule::Unheard(it.1));
        let bell = bells.find_map(|(side, heard)| side.bell.lacks(heard));
        bell.or(event).map(Violation::from)
    }

    /// Checks that no event has come too often.
    pub(crate) fn heard(&self, heard: &EventCounts) -> Result<(), Violation> {
        let mut bells = self.sides.iter().zip(heard.completions);
        let events = [
            (
                bells.any(|(side, heard)| side.bell.is_exceeded(heard)),
                COMPLETION_EVENT,
            ),
            (
                self.limit.is_exceeded(heard.limit),
                "IB_EVENT_SRQ_LIMIT_REACHED",
            ),
            (heard.overruns > 0, "IB_EVENT_CQ_ERR"),
        ];
        let spurious = events.iter().find(|it| it.0);
        spurious.map_or(Ok(()), |it| Err(Rule::Spurious(it.1).into()))
    }

    /// Tells whether the device has had cause to touch the memory since it was last inspected.
    pub(crate) fn may_have_written(&self) -> bool {
        self.in_flight
            || self.shadow.is_loose()
            || self.sides.iter().all(|it| it.state == QpState::Error)
    }

    /// Compares `memory` with what it should hold.
    pub(crate) fn inspect(&mut self, memory: &[u8]) -> Option<Violation> {
        self.shadow.compare(memory).map(Violation::from)
    }

    /// Tells whether memory may still be written when all that is due has completed.
    pub(crate) fn is_trailing(&self) -> bool {
        self.trailing
    }

    /// Tells whether the device is at work on something that no completion will show.
    pub(crate) fn is_uneasy(&self) -> bool {
        let unheard = self.sides.iter().any(|side| side.bell.is_armed());
        let failing = self
            .sides
            .iter()
            .any(|it| it.failing && it.state != QpState::Error);
        failing || self.book.next(Queue::Sends).is_some() || unheard && self.in_flight
    }

    /// Notes that all that was due has come.
    pub(crate) fn settled(&mut self) {
        (self.in_flight, self.reading, self.trailing) = (false, false, false);
        self.sides.iter_mut().for_each(|side| side.bell.settle());
        let is_sound = |it: &Side| !it.failing && it.state != QpState::Error;
        if !self.unconfirmed && self.sides.iter().all(is_sound) {
            self.shadow.tighten();
        }
        self.advance();
    }
}
