// SPDX-License-Identifier: GPL-2.0

//! Compares completions, events and memory with what the model predicts.

use super::{
    pending::{Queue, ANY},
    QpModel,
};
use crate::{
    cmd::check::contract::{
        violation::{COMPLETION_EVENT, LAST_WQE_REACHED, SQ_DRAINED},
        End, Model, Rule, TrialCompletion, Violation,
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
    /// Checks and records a completion from the CQ of `end`.
    pub(crate) fn on_completion(
        &mut self,
        end: End,
        completion: &TrialCompletion,
    ) -> Result<(), Violation> {
        let queue = self.wrs.complete(end, completion, self.setup.qp_type)?;
        self.on_status(end, completion.status);
        let qp = self.qp(End::A);
        let is_first_error = !qp.failing && qp.state != QpState::Error;
        // The first error in a send queue ends the connection, whether or not it was predicted.
        if queue == Queue::Sends && completion.status != Status::SUCCESS && is_first_error {
            self.shadow.allow_any_everywhere();
            self.fail(End::A, true);
            self.wrs.abort(Queue::Receives(End::B), ANY, false);
            self.fail(End::B, false);
        }
        Ok(())
    }

    /// Returns the first completion that must come and has not.
    pub(crate) fn missing_completion(&self) -> Option<Violation> {
        self.wrs
            .first_required(&[End::A, End::B])
            .map(|request| Violation::of(request, Rule::Lost))
    }

    /// Checks that the QP of `end`, which has been drained, owes no completion.
    pub(crate) fn check_drained(&self, end: End) -> Result<(), Violation> {
        let late = self.wrs.first_required(&[end]);
        late.map_or(Ok(()), |request| {
            Err(Violation::of(request, Rule::NotDrained))
        })
    }

    /// Returns the first event that must come and has not.
    pub(crate) fn missing_event(&self, counts: &EventCounts) -> Option<Violation> {
        let mut cqs = self.qps.iter().zip(counts.completions);
        let events = [
            (counts.drained < self.sq_drained, SQ_DRAINED),
            (counts.last_wqe < self.last_wqe, LAST_WQE_REACHED),
            (
                self.srq_limit.is_event_missing(counts.limit),
                "IB_EVENT_SRQ_LIMIT_REACHED",
            ),
        ];
        let async_event = events
            .into_iter()
            .find_map(|(is_missing, name)| is_missing.then_some(Rule::MissingEvent(name)));
        let cq_event = cqs.find_map(|(qp, count)| qp.cq_notify.missing_event(count));
        cq_event.or(async_event).map(Violation::from)
    }

    /// Checks that no event has come too often.
    pub(crate) fn check_events(&self, counts: &EventCounts) -> Result<(), Violation> {
        let mut cqs = self.qps.iter().zip(counts.completions);
        let events = [
            (
                cqs.any(|(qp, count)| qp.cq_notify.is_exceeded(count)),
                COMPLETION_EVENT,
            ),
            (
                self.srq_limit.is_exceeded(counts.limit),
                "IB_EVENT_SRQ_LIMIT_REACHED",
            ),
            (counts.overruns > 0, "IB_EVENT_CQ_ERR"),
        ];
        let spurious = events.into_iter().find(|&(is_spurious, _)| is_spurious);
        spurious.map_or(Ok(()), |(_, name)| Err(Rule::SpuriousEvent(name).into()))
    }

    /// Tells whether the device may have written the memory since it was last checked.
    pub(crate) fn may_have_written(&self) -> bool {
        self.in_flight
            || self.shadow.has_unchecked_ranges()
            || self.qps.iter().all(|qp| qp.state == QpState::Error)
    }

    /// Compares `memory` with what it should hold.
    pub(crate) fn check_memory(&mut self, memory: &[u8]) -> Option<Violation> {
        self.shadow.compare(memory).map(Violation::from)
    }

    /// Tells whether memory may still be written after the last expected completion.
    pub(crate) fn may_write_late(&self) -> bool {
        self.may_write_late
    }

    /// Tells whether the device may be doing something that no completion will show.
    pub(crate) fn may_be_busy(&self) -> bool {
        let is_armed = self.qps.iter().any(|qp| qp.cq_notify.is_armed());
        let failing = self
            .qps
            .iter()
            .any(|qp| qp.failing && qp.state != QpState::Error);
        failing || self.wrs.first_waiting(Queue::Sends).is_some() || is_armed && self.in_flight
    }

    /// Notes that every expected completion and event has come.
    pub(crate) fn on_quiescent(&mut self) {
        self.in_flight = false;
        self.read_in_flight = false;
        self.may_write_late = false;
        self.qps
            .iter_mut()
            .for_each(|qp| qp.cq_notify.on_quiescent());
        let is_healthy = |qp: &QpModel| !qp.failing && qp.state != QpState::Error;
        // After an error, or before data is confirmed, the device may still be writing.
        if !self.unconfirmed && self.qps.iter().all(is_healthy) {
            self.shadow.resume_checking();
        }
        self.advance();
    }
}
