// SPDX-License-Identifier: GPL-2.0

//! Turns what is wrong in the CQs of a `pingpong` into findings.

use super::{Engine, AFTERMATH_MS};
use crate::{
    cmd::traffic::{
        model::{Failure, Fault},
        stop::Stop,
    },
    ib::{cm::CmId, WcBatch},
    report::{record, Finding, Kind},
    sys,
    util::text::{text, Named},
};
use kernel::prelude::*;

impl Engine<'_> {
    /// Empties the CQs without answering, and calls `each` with what is wrong in them.
    fn empty(&mut self, mut each: impl FnMut(Failure)) -> Result {
        let mut batch = WcBatch::new()?;
        for cq in self.cqs {
            self.pass.worker.beat();
            cq.drain(&mut batch, cq.entries() as usize, |completions| {
                let failures =
                    completions.filter_map(|completion| self.book.complete(completion).err());
                failures.for_each(&mut each);
                Ok::<_, Error>(())
            })??;
        }
        Ok(())
    }

    /// Looks for completions after the last. The peer may be disconnecting, so errors are no fault.
    #[inline(never)]
    pub(super) fn look_for_extras(&mut self) -> Result<(), Stop> {
        let mut extra = None;
        self.empty(|it| extra = extra.or(Some(it).filter(|it| it.fault != Fault::Failed)))?;
        extra.map_or(Ok(()), |failure| Err(self.explain(failure)?))
    }

    #[inline(never)]
    pub(super) fn explain(&mut self, mut failure: Failure) -> Result<Stop> {
        let progress = self.book.progress();
        if failure.is_flush() {
            sys::sleep(AFTERMATH_MS);
            self.empty(|later| failure = failure.or_cause(later))?;
        }
        let qp = self.book.qp_of(failure.completion.qp);
        let qp = qp.and_then(|index| self.qps.get(index as usize));
        let when = text!("at {progress}")?;
        let finding = failure.finding(self.pass.role, qp.map(CmId::qp_number), when)?;
        Ok(match self.overrun()? {
            None if failure.is_flush() => Stop::starved(finding),
            None => Stop::found(finding, None).disputed_if(failure.peer_could_cause()),
            overrun => Stop::found(finding, overrun),
        })
    }

    pub(super) fn overrun(&self) -> Result<Option<Finding>> {
        let Some(cq) = self.cqs.iter().find(|cq| cq.overruns() > 0) else {
            return Ok(None);
        };
        let (side, entries, needed) = (self.pass.role, cq.entries(), self.params.cqe());
        let finding = Finding::new(
            Kind::Overrun,
            format_args!("a CQ of the {side} with {entries} entries overran, although fewer than {needed} requests were outstanding on it"),
        )?;
        let facts = record! { "side": side.name(), "entries": entries, "events": cq.overruns() }?;
        Ok(Some(finding.with_facts(facts)))
    }
}
