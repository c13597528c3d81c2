// SPDX-License-Identifier: GPL-2.0

//! Turns what is wrong in the CQs of a `pingpong` into findings.

use super::{PingpongRunner, LATE_EVENT_MS};
use crate::{
    cmd::traffic::{
        error::PassError,
        model::{BadCompletion, CompletionFault},
    },
    ib::{types::Completion, Completions, OwnedQp, WcBatch},
    report::{record, Finding, Kind},
    sys,
    util::text::{text, Named},
};
use core::fmt;
use kernel::prelude::*;

impl PingpongRunner<'_> {
    /// Empties the CQs without posting anything, and calls `on_failure` with each bad completion.
    #[inline(never)]
    fn drain(&mut self, on_failure: &mut dyn FnMut(BadCompletion)) -> Result {
        let mut batch = WcBatch::new()?;
        for cq in self.cqs {
            self.pass.worker.beat();
            cq.drain(&mut batch, Some(cq.entries() as usize), |completions| {
                let failures =
                    completions.filter_map(|completion| self.state.complete(completion).err());
                failures.for_each(&mut *on_failure);
                Ok::<_, Error>(())
            })??;
        }
        Ok(())
    }

    /// Looks for completions after the last. The peer may be disconnecting, so errors are no fault.
    #[inline(never)]
    pub(super) fn check_extra_completions(&mut self) -> Result<(), PassError> {
        let mut extra = None;
        self.drain(&mut |failure| {
            if failure.fault != CompletionFault::Failed {
                extra.get_or_insert(failure);
            }
        })?;
        extra
            .as_mut()
            .map_or(Ok(()), |failure| Err(self.explain(failure)?))
    }

    /// Returns the error for a `completion` with `fault`, after which a batch has the `rest`.
    #[inline(never)]
    pub(super) fn explain_batch(
        &mut self,
        fault: CompletionFault,
        completion: &Completion,
        rest: Completions<'_>,
    ) -> Result<PassError> {
        let mut failure = self.state.failure(fault, *completion);
        self.find_cause_in(rest, &mut failure);
        self.explain(&mut failure)
    }

    /// If `failure` is a flush, replaces it with its cause, if that is among `completions`.
    #[inline(never)]
    fn find_cause_in(&mut self, completions: Completions<'_>, failure: &mut BadCompletion) {
        for later in completions.filter_map(|completion| self.state.complete(completion).err()) {
            *failure = failure.or_cause(later);
        }
    }

    /// Returns the error for a bad completion.
    #[inline(never)]
    fn explain(&mut self, failure: &mut BadCompletion) -> Result<PassError> {
        let progress = self.state.progress();
        // The error that caused a flush can be on another CQ, or arrive later.
        if failure.is_flush() {
            sys::sleep(LATE_EVENT_MS);
            self.drain(&mut |later| *failure = failure.or_cause(later))?;
        }
        self.failure_error(failure, &progress)
    }

    #[inline(never)]
    fn failure_error(
        &self,
        failure: &BadCompletion,
        progress: &dyn fmt::Display,
    ) -> Result<PassError> {
        let qp = self.state.qp_of(failure.completion.qp);
        let qp = qp.and_then(|index| self.qps.get(index as usize));
        let when = text!("at {progress}")?;
        let finding = failure.finding(self.pass.role, qp.map(OwnedQp::number), when)?;
        Ok(match self.overrun()? {
            None if failure.is_flush() => PassError::secondary(finding),
            None => PassError::fault(finding, None)
                .with_status(failure.completion.status)
                .unproven_if(failure.peer_could_cause()),
            overrun => PassError::fault(finding, overrun),
        })
    }

    /// Fails if a CQ has overrun.
    #[inline(never)]
    pub(super) fn check_overrun(&self) -> Result<(), PassError> {
        self.overrun()?
            .map_or(Ok(()), |overrun| Err(PassError::fault(overrun, None)))
    }

    /// Returns a finding if a CQ has overrun. Each has room for all that can be outstanding on it.
    #[inline(never)]
    fn overrun(&self) -> Result<Option<Finding>> {
        let Some(cq) = self.cqs.iter().find(|cq| cq.overruns() > 0) else {
            return Ok(None);
        };
        let side = self.pass.role;
        let entries = cq.entries();
        let needed = self.params.cqe();
        let finding = Finding::new(
            Kind::Overrun,
            format_args!("a CQ of the {side} with {entries} entries overran, although fewer than {needed} requests were outstanding on it"),
        )?;
        let facts = record! { "side": side.name(), "entries": entries, "events": cq.overruns() }?;
        Ok(Some(finding.with_facts(facts)))
    }
}
