// SPDX-License-Identifier: GPL-2.0

//! Finds out what a stalled `pingpong` has lost.

use super::{events, inbound, Engine, Watch, AFTERMATH_MS};
use crate::{
    cmd::traffic::{
        model::{
            pingpong::{Step, Stuck},
            wire::LONGEST,
            TICKS,
        },
        stop::Stop,
    },
    ib::{cm::CmId, Transport, WcBatch},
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
/// A shorter message could be in a buffer by chance.
const TELLING: u32 = 8;
/// What siw is known to do, if its accept is held up just after it has answered.
const EARLY: &str = "; likely cause, if the server is siw: the first message came before it had \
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

impl Engine<'_> {
    /// Fails with the finding, unless a last look shows that the pass is getting on.
    #[inline(never)]
    pub(super) fn diagnose(&mut self, patience: u32) -> Result<(), Stop> {
        let (progress, mut suspects) = (self.book.progress(), KVVec::new());
        for stuck in self.book.suspects() {
            suspects.push((stuck, Lost::Completion), GFP_KERNEL)?;
        }
        let mute = self.find_mute_cqs()?;
        if !mute.contains(&true) && !self.book.is_stalled(patience) {
            return Ok(());
        }

        for (stuck, lost) in suspects.iter_mut() {
            if self.book.has_moved(stuck) {
                *lost = Lost::Event;
            } else if stuck.step == Step::Receive && self.has_arrived(stuck)? {
                stuck.step = Step::ReceiveCompletion;
            } else if stuck.step == Step::Receive {
                *lost = Lost::Message;
            }
        }
        // One that moved on a CQ whose event came was only slow.
        let is_mute = |qp| {
            self.params
                .cqs_of(qp)
                .iter()
                .any(|&it| mute.get(it) == Some(&true))
        };
        suspects.retain(|(stuck, lost)| *lost != Lost::Event || is_mute(stuck.qp));
        match suspects.is_empty() {
            true => Ok(()),
            false => Err(self.accuse(&suspects, progress)?),
        }
    }

    /// Empties every CQ, and returns for each whether it was armed, held completions and had no
    /// event for them.
    fn find_mute_cqs(&mut self) -> Result<KVVec<bool>, Stop> {
        let (mut batch, mut mute) = (WcBatch::new()?, KVVec::new());
        for cq in self.cqs {
            self.pass.worker.beat();
            let drained = cq.drain(&mut batch, cq.entries() as usize, |completions| {
                self.complete(completions)
            });
            let found = drained.map_err(Stop::at("poll a CQ"))??;
            mute.push(found > 0, GFP_KERNEL)?;
        }
        // The event of a completion that has only just come may be on its way.
        if mute.contains(&true) {
            sys::sleep(AFTERMATH_MS);
        }
        for ((mute, watch), cq) in mute.iter_mut().zip(self.watches.iter_mut()).zip(self.cqs) {
            *mute &= *watch == Watch::Sleep(events(cq));
            *watch = Watch::Poll;
        }
        Ok(mute)
    }

    /// Tells whether the message that a QP waits for is in its buffer.
    fn has_arrived(&mut self, stuck: &Stuck) -> Result<bool> {
        if self.params.srq || self.params.size < TELLING {
            return Ok(false);
        }
        self.buffer
            .read(inbound(&self.params, stuck.qp).offset, &mut self.message)?;
        Ok(self
            .payload(stuck.qp, stuck.round, false)
            .check(&self.message)
            .is_ok())
    }

    /// Tells whether all that is missing is the one message that can overtake an accept on iWARP.
    /// The server has finished with each other connection before it answers for the next.
    fn was_early(&self, suspects: &[(Stuck, Lost)]) -> bool {
        let is_first_on_last = |it: &Stuck| it.round == 0 && it.qp + 1 == self.params.qps;
        self.pass.port.transport() == Transport::Iwarp
            && matches!(suspects, [(stuck, Lost::Message)] if is_first_on_last(stuck))
    }

    fn row(&self, &(stuck, lost): &(Stuck, Lost)) -> Result<Record> {
        self.pass.worker.beat();
        let qp = self.qps.get(stuck.qp as usize).ok_or(ERANGE)?;
        record! {
            "qp": qp.qp_number(),
            "index": stuck.qp,
            "round": stuck.round + 1,
            "step": stuck.step.name(),
            "state": qp.qp()?.state_name().ok(),
            "lost": match lost {
                Lost::Completion => "completion",
                Lost::Event => "event",
                Lost::Message => "unknown",
            },
            "seconds": Fraction(stuck.ticks.into(), TICKS.into()),
            "events": Text::of(qp.qp()?.events()),
        }
    }

    #[inline(never)]
    fn accuse(&self, suspects: &[(Stuck, Lost)], progress: impl fmt::Display) -> Result<Stop> {
        let those = |stuck| {
            suspects
                .iter()
                .filter(move |it| (it.1 != Lost::Message) == stuck)
        };
        let count = |lost| suspects.iter().filter(|it| it.1 == lost).count();
        let (completions, events) = (count(Lost::Completion), count(Lost::Event));
        let (stuck, waiting) = (completions + events, count(Lost::Message));
        let (side, all) = (self.pass.role, self.params.qps);

        let (lost, what) = match (completions, events) {
            (0, 0) => ("unknown", text!("{waiting} of {all} QPs of the {side} wait for a message that does not come")),
            (0, _) => ("event", text!("lost event: {stuck} of {all} QPs of the {side} are stuck on completions that were in an armed CQ")),
            (_, 0) => ("completion", text!("lost completion: {stuck} of {all} QPs of the {side} are stuck on requests that never completed")),
            _ => ("both", text!("{stuck} of {all} QPs of the {side} are stuck, {completions} on a lost completion and {events} on a lost event")),
        };
        let named = those(stuck > 0).filter_map(|it| self.qps.get(it.0.qp as usize));
        let numbers = joined(named.clone().take(MAX_NAMED).map(CmId::qp_number), ", ");
        let more = display(|f| match named.clone().count().saturating_sub(MAX_NAMED) {
            0 => Ok(()),
            more => write!(f, " and {more} more"),
        });
        let cause = if self.was_early(suspects) { EARLY } else { "" };
        let finding = Finding::new(
            Kind::LostCompletion,
            format_args!("{}, at {progress}: QP {numbers}{more}{cause}", what?),
        )?;

        let ticks = suspects.iter().map(|it| it.0.ticks).max().unwrap_or(0);
        let list = |stuck| Value::list(those(stuck).take(MAX_LISTED).map(|it| self.row(it)));
        let finding = finding.with_facts(record! {
            "side": side.name(),
            "fault": "stall",
            "lost": lost,
            "seconds": Fraction(ticks.into(), TICKS.into()),
            "stuck_qps": stuck,
            "waiting_qps": waiting,
            "stuck": list(true),
            "waiting": list(false),
        }?);
        // Neither the network nor the peer can keep back an event, or the completion of a message
        // that has arrived.
        let is_local_fault =
            |&(qp, lost): &(Stuck, Lost)| lost == Lost::Event || qp.step == Step::ReceiveCompletion;
        // The control connection shows that the path carries messages as short as its own.
        let is_short = self.params.size as usize <= LONGEST;
        Ok(if suspects.iter().any(is_local_fault) {
            Stop::found(finding, None)
        } else if is_short && self.was_early(suspects) {
            Stop::starved(finding)
        } else {
            self.pass.stalled(finding, stuck > 0)
        })
    }
}
