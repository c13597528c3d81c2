// SPDX-License-Identifier: GPL-2.0

//! Finds out what a stalled `pingpong` has lost.

use super::{events, receive_span, CqAction, PingpongRunner, LATE_EVENT_MS};
use crate::{
    cmd::traffic::{
        error::PassError,
        model::{
            pingpong::{StuckQp, StuckStep},
            wire::MAX_FRAME_BYTES,
            TICKS_PER_SECOND,
        },
    },
    ib::{OwnedQp, Transport, WcBatch},
    report::{record, Finding, Fraction, Kind, Record, Value},
    sys,
    util::text::{display, joined, text, Named, Text},
};
use core::fmt;
use kernel::prelude::*;

/// The most QPs in each list of a finding.
const MAX_LISTED: usize = 16384;
/// The most QPs in its summary.
const MAX_NAMED: usize = 8;
/// A shorter message could match the contents of a buffer by chance.
const MIN_UNIQUE_BYTES: u32 = 8;
/// A known fault of siw, when its accept is delayed just after it has sent its reply.
const SIW_EARLY_MESSAGE: &str =
    "; likely cause, if the server is siw: the first message came before it had \
                     finished accepting, and lies unread in its socket";

/// What a QP is missing.
#[derive(Clone, Copy, PartialEq)]
enum Lost {
    /// A completion, which is not in the CQ.
    Completion,
    /// Only the event: the completion was in the CQ.
    Event,
    /// A message that may never have been sent.
    Message,
}

/// A QP that is reported in a stall.
struct ReportedQp {
    stuck: StuckQp,
    lost: Lost,
    /// The state that the driver gives for the QP.
    state: Option<&'static str>,
}

impl ReportedQp {
    /// A QP that only waits for a message is listed apart, since the fault may be the sender's.
    fn is_stuck(&self) -> bool {
        self.lost != Lost::Message
    }
}

impl PingpongRunner<'_> {
    /// Fails with the finding, unless one more poll shows that the pass is making progress.
    #[inline(never)]
    pub(super) fn diagnose(&mut self, stall_ticks: u32) -> Result<(), PassError> {
        // The suspects are listed before the poll, which completes those that only lost an event.
        let progress = self.state.progress();
        let mut suspects = KVVec::new();
        for stuck in self.state.suspects() {
            suspects.push(
                ReportedQp {
                    stuck,
                    lost: Lost::Completion,
                    state: None,
                },
                GFP_KERNEL,
            )?;
        }
        let missed_event = self.find_cqs_without_event()?;
        if !missed_event.contains(&true) && !self.state.is_stalled(stall_ticks) {
            return Ok(());
        }

        for ReportedQp { stuck, lost, .. } in suspects.iter_mut() {
            if self.state.has_moved(stuck) {
                *lost = Lost::Event;
            } else if stuck.step == StuckStep::Receive && self.has_arrived(stuck)? {
                stuck.step = StuckStep::ReceiveCompletion;
            } else if stuck.step == StuckStep::Receive {
                *lost = Lost::Message;
            }
        }
        // A QP that the poll completed was only slow, unless one of its CQs missed its event.
        let has_missed_event = |qp| {
            let cqs = self.params.cqs_of(qp);
            cqs.iter().any(|&cq| missed_event.get(cq) == Some(&true))
        };
        suspects
            .retain(|suspect| suspect.lost != Lost::Event || has_missed_event(suspect.stuck.qp));
        if suspects.is_empty() {
            return Ok(());
        }
        self.query_states(&mut suspects)?;
        Err(self.stall_error(&suspects, progress)?)
    }

    /// Asks the driver for the state of each suspect that the finding will list.
    #[inline(never)]
    fn query_states(&self, suspects: &mut [ReportedQp]) -> Result {
        for is_stuck in [true, false] {
            let list = suspects
                .iter_mut()
                .filter(|suspect| suspect.is_stuck() == is_stuck);
            for suspect in list.take(MAX_LISTED) {
                self.pass.worker.beat();
                let id = self.qps.get(suspect.stuck.qp as usize).ok_or(ERANGE)?;
                suspect.state = id.qp()?.state_name().ok();
            }
        }
        Ok(())
    }

    /// Empties every CQ, and returns for each whether it was armed, held completions and had no
    /// event for them.
    fn find_cqs_without_event(&mut self) -> Result<KVVec<bool>, PassError> {
        let mut batch = WcBatch::new()?;
        let mut missed_event = KVVec::new();
        for cq in self.cqs {
            self.pass.worker.beat();
            let drained = cq.drain(&mut batch, Some(cq.entries() as usize), |completions| {
                self.complete(completions)
            });
            let found = drained.map_err(PassError::failed_to("poll a CQ"))??;
            missed_event.push(found > 0, GFP_KERNEL)?;
        }
        // The event of a completion that has only just come may be on its way.
        if missed_event.contains(&true) {
            sys::sleep(LATE_EVENT_MS);
        }
        for ((missed, action), cq) in missed_event
            .iter_mut()
            .zip(self.cq_actions.iter_mut())
            .zip(self.cqs)
        {
            *missed &= *action == CqAction::Sleep(events(cq));
            *action = CqAction::Poll;
        }
        Ok(missed_event)
    }

    /// Tells whether the message that a QP waits for is in its buffer.
    fn has_arrived(&mut self, stuck: &StuckQp) -> Result<bool> {
        if self.params.srq || self.params.size < MIN_UNIQUE_BYTES {
            return Ok(false);
        }
        self.buffer.read(
            receive_span(self.params, stuck.qp).offset,
            &mut self.message,
        )?;
        Ok(self
            .payload(stuck.qp, stuck.round, self.pass.role.peer())
            .check(&self.message)
            .is_ok())
    }

    /// Tells whether all that is missing is the one message that can overtake an accept on iWARP.
    /// The server has finished with each other connection before it answers for the next.
    fn only_first_message_is_lost(&self, suspects: &[ReportedQp]) -> bool {
        let is_first_on_last =
            |stuck: &StuckQp| stuck.round == 0 && stuck.qp + 1 == self.params.qps;
        self.pass.port.transport() == Transport::Iwarp
            && matches!(suspects, [ReportedQp { stuck, lost: Lost::Message, .. }] if is_first_on_last(stuck))
    }

    fn record(&self, ReportedQp { stuck, lost, state }: &ReportedQp) -> Result<Record> {
        self.pass.worker.beat();
        let qp = self.qps.get(stuck.qp as usize).ok_or(ERANGE)?;
        record! {
            "qp": qp.number(),
            "index": stuck.qp,
            "round": stuck.round + 1,
            "step": stuck.step.name(),
            "state": *state,
            "lost": match lost {
                Lost::Completion => "completion",
                Lost::Event => "event",
                Lost::Message => "unknown",
            },
            "seconds": Fraction(stuck.ticks.into(), TICKS_PER_SECOND.into()),
            "events": Text::of(qp.qp()?.events()),
        }
    }

    #[inline(never)]
    fn stall_error(
        &self,
        suspects: &[ReportedQp],
        progress: impl fmt::Display,
    ) -> Result<PassError> {
        let select = |is_stuck| {
            suspects
                .iter()
                .filter(move |suspect| suspect.is_stuck() == is_stuck)
        };
        let count = |lost| {
            suspects
                .iter()
                .filter(|suspect| suspect.lost == lost)
                .count()
        };
        let completions = count(Lost::Completion);
        let events = count(Lost::Event);
        let stuck = completions + events;
        let waiting = count(Lost::Message);
        let side = self.pass.role;
        let all = self.params.qps;

        let (lost, what) = match (completions, events) {
            (0, 0) => ("unknown", text!("{waiting} of {all} QPs of the {side} wait for a message that does not come")),
            (0, _) => ("event", text!("lost event: {stuck} of {all} QPs of the {side} are stuck on completions that were in an armed CQ")),
            (_, 0) => ("completion", text!("lost completion: {stuck} of {all} QPs of the {side} are stuck on requests that never completed")),
            _ => ("both", text!("{stuck} of {all} QPs of the {side} are stuck, {completions} on a lost completion and {events} on a lost event")),
        };
        let named = select(stuck > 0).filter_map(|suspect| self.qps.get(suspect.stuck.qp as usize));
        let numbers = joined(named.clone().take(MAX_NAMED).map(OwnedQp::number), ", ");
        let more = display(|f| match named.clone().count().saturating_sub(MAX_NAMED) {
            0 => Ok(()),
            more => write!(f, " and {more} more"),
        });
        let cause = if self.only_first_message_is_lost(suspects) {
            SIW_EARLY_MESSAGE
        } else {
            ""
        };
        let finding = Finding::new(
            Kind::LostCompletion,
            format_args!("{}, at {progress}: QP {numbers}{more}{cause}", what?),
        )?;

        let ticks = suspects
            .iter()
            .map(|suspect| suspect.stuck.ticks)
            .max()
            .unwrap_or(0);
        let list = |is_stuck| {
            Value::list(
                select(is_stuck)
                    .take(MAX_LISTED)
                    .map(|suspect| self.record(suspect)),
            )
        };
        let finding = finding.with_facts(record! {
            "side": side.name(),
            "fault": "stall",
            "lost": lost,
            "seconds": Fraction(ticks.into(), TICKS_PER_SECOND.into()),
            "stuck_qps": stuck,
            "waiting_qps": waiting,
            "stuck": list(true),
            "waiting": list(false),
        }?);
        // Neither the network nor the peer can suppress an event, or the completion of a message
        // that has arrived.
        let is_local_fault = |suspect: &ReportedQp| {
            suspect.lost == Lost::Event || suspect.stuck.step == StuckStep::ReceiveCompletion
        };
        // Connecting has shown that the path carries messages as short as a request.
        let is_short = self.params.size as usize <= MAX_FRAME_BYTES;
        Ok(if suspects.iter().any(is_local_fault) {
            PassError::fault(finding, None)
        } else if is_short && self.only_first_message_is_lost(suspects) {
            PassError::secondary(finding)
        } else {
            self.pass.classify_stall(finding, stuck > 0)
        })
    }
}
