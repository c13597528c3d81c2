// SPDX-License-Identifier: GPL-2.0

//! Turns a stream that has failed or stalled into findings.

use super::Engine;
use crate::{
    cmd::traffic::{
        model::{Failure, Fault, TICKS},
        stop::Stop,
    },
    ib::WcBatch,
    report::{record, Finding, Fraction, Kind},
    sys,
    util::text::{text, Named, Text},
};
use kernel::prelude::*;

/// How long a QP that has failed is given to flush.
const FLUSH_MS: u32 = 300;

impl Engine<'_> {
    #[inline(never)]
    pub(super) fn stall(&self) -> Result<Stop> {
        let stuck = self.book.sends.outstanding() > 0;
        let (name, queue) = match stuck {
            true => ("send", self.book.sends),
            false => ("receive", self.book.receives),
        };
        let (side, qp, state) = (self.pass.role, self.qp.number(), self.qp.state_name().ok());
        let seconds = Fraction(self.quiet.into(), TICKS.into());
        let (posted, completed, when) = (queue.posted, queue.completed, self.when()?);
        let finding = Finding::new(
            Kind::LostCompletion,
            format_args!("no {name} completed for {seconds} s on QP {qp} of the {side}, with {posted} posted and {completed} completed, {when}"),
        )?;
        let finding = finding.with_facts(record! {
            "side": side.name(), "fault": "stall", "qp": qp, "queue": name, "state": state,
            "posted": posted, "completed": completed, "seconds": seconds,
        }?);
        Ok(self.pass.stalled(finding, stuck))
    }

    /// Explains a post that failed, which is most often because the QP has.
    pub(super) fn refused(&mut self, error: Error) -> Stop {
        let found = self.explain(None).ok().flatten();
        found.unwrap_or_else(|| Stop::at("post a request")(error))
    }

    /// Empties the CQ without answering, and calls `each` with what is wrong in it.
    fn empty(&mut self, mut each: impl FnMut(Failure)) -> Result {
        let mut batch = WcBatch::new()?;
        self.cq
            .drain(&mut batch, self.cq.entries() as usize, |completions| {
                self.pass.worker.beat();
                let failures =
                    completions.filter_map(|completion| self.book.complete(completion, 0).err());
                failures.for_each(&mut each);
                Ok::<_, Error>(())
            })??;
        Ok(())
    }

    /// Looks for completions after the last. The peer may be disconnecting, so errors are no fault.
    #[inline(never)]
    pub(super) fn look_for_extras(&mut self) -> Result<(), Stop> {
        let mut extra = None;
        self.empty(|it| extra = extra.or(Some(it).filter(|it| it.fault != Fault::Failed)))?;
        match extra {
            Some(_) => self.explain(extra)?.map_or(Ok(()), Err),
            None => Ok(()),
        }
    }

    /// Lets the QP flush, as it would under a consumer that has stopped at its first error, and
    /// says what went wrong.
    #[inline(never)]
    pub(super) fn explain(&mut self, mut failure: Option<Failure>) -> Result<Option<Stop>> {
        let (sends, receives) = (self.book.sends, self.book.receives);
        let unfinished = [sends, receives].map(|it| it.posted - it.completed);
        sys::sleep(FLUSH_MS);
        // A CQ that has overrun may refuse to be polled.
        let _ = self.empty(|it| failure = Some(failure.map_or(it, |first| first.or_cause(it))));

        let flushed = failure.is_some_and(|it| it.fault == Fault::Failed && !it.is_flush());
        let overrun = (self.cq.overruns() > 0).then(|| self.overrun(flushed, unfinished));
        let overrun = overrun.transpose()?;
        // The client chose the size of the CQ.
        let is_small = self.cq.entries() < self.params.safe_cqe();
        let Some(failure) = failure else {
            return Ok(overrun.map(|it| Stop::found(it, None).disputed_if(is_small)));
        };
        let mut finding = failure.finding(self.pass.role, Some(self.qp.number()), self.when()?)?;
        finding.facts.set("bytes", self.size)?;
        finding.facts.set("qp_events", Text::of(self.qp.events()))?;
        Ok(Some(match overrun {
            // Gaps and flushes are what an overrun leads to.
            Some(overrun) if !flushed => Stop::found(overrun, None).disputed_if(is_small),
            None if failure.is_flush() => Stop::starved(finding),
            overrun => {
                let disputed = failure.peer_could_cause() && (overrun.is_none() || is_small);
                Stop::found(finding, overrun).disputed_if(disputed)
            }
        }))
    }

    #[inline(never)]
    fn overrun(&self, flushed: bool, [sends, receives]: [u64; 2]) -> Result<Finding> {
        let (side, entries, safe) = (self.pass.role, self.cq.entries(), self.params.safe_cqe());
        let (cqe, events) = (self.params.cqe, self.cq.overruns());
        let why = match flushed {
            true => text!("the error flushed {sends} sends and {receives} receives into it"),
            false => text!("{sends} sends and {receives} receives were outstanding on it"),
        }?;
        let advice = match entries < safe {
            true => text!("cqe={safe} cannot overrun"),
            false => text!("it has room for all, so the driver is at fault"),
        }?;
        let finding = Finding::new(
            Kind::Overrun,
            format_args!(
                "the CQ of the {side} overran with {entries} entries (cqe={cqe}): {why}; {advice}"
            ),
        )?;
        Ok(finding.with_facts(record! {
            "side": side.name(), "entries": entries, "safe_cqe": safe, "events": events,
            "sends": sends, "receives": receives, "after_error": flushed,
        }?))
    }
}
