// SPDX-License-Identifier: GPL-2.0

//! Turns a `bw` that has failed or stalled into findings.

use super::BwRunner;
use crate::{
    cmd::traffic::{
        error::PassError,
        model::{
            bw::{QpCounts, QueueCounts},
            BadCompletion, CompletionFault, Role, TICKS_PER_SECOND,
        },
    },
    ib::{types::Completion, Qp, WcBatch},
    report::{record, Finding, Fraction, Kind},
    sys,
    util::text::{text, Named, Text},
};
use kernel::prelude::*;

/// How long a QP that has failed is given to flush.
const FLUSH_MS: u32 = 300;

/// Stores `next` in `first` if it is the first bad completion, or the cause of that.
#[cold]
pub(super) fn keep_cause(first: &mut Option<BadCompletion>, next: BadCompletion) {
    *first = Some(first.map_or(next, |first| first.or_cause(next)));
}

/// Returns the error for the registration of an MR, which ended with `completion` or not at all.
#[inline(never)]
pub(super) fn registration_error(
    side: Role,
    qp: u32,
    completion: Option<&Completion>,
) -> Result<PassError> {
    let Some(&completion) = completion else {
        let summary = text!("the registration of an MR never completed on QP {qp} of the {side}")?;
        return Ok(PassError::fault(
            Finding::new(Kind::LostCompletion, summary)?,
            None,
        ));
    };
    let failure = BadCompletion {
        fault: CompletionFault::Failed,
        completion,
        posted: 1,
        completed: 0,
    };
    let finding = failure.finding(side, Some(qp), "registering its MR")?;
    Ok(if failure.is_flush() {
        PassError::secondary(finding)
    } else {
        PassError::fault(finding, None)
    })
}

impl BwRunner<'_> {
    /// Returns the error for a stall, which names the QP that is furthest behind.
    #[inline(never)]
    pub(super) fn stall(&self) -> Result<PassError> {
        let (index, counts) = self.state.slowest_qp().ok_or(ERANGE)?;
        let qp = self.qps.get(index as usize).ok_or(ERANGE)?.qp()?;
        self.stall_error(qp.number(), qp.state_name().ok(), &counts)
    }

    #[inline(never)]
    fn stall_error(
        &self,
        qp: u32,
        state: Option<&'static str>,
        counts: &QpCounts,
    ) -> Result<PassError> {
        let has_stuck_send = counts.sends.outstanding() > 0;
        let (name, queue) = if has_stuck_send {
            ("send", counts.sends)
        } else {
            ("receive", counts.receives)
        };
        let side = self.pass.role;
        let seconds = Fraction(self.idle_ticks.into(), TICKS_PER_SECOND.into());
        let QueueCounts {
            posted, completed, ..
        } = queue;
        let when = self.when()?;
        let finding = Finding::new(
            Kind::LostCompletion,
            format_args!("no {name} completed for {seconds} s on QP {qp} of the {side}, with {posted} posted and {completed} completed, {when}"),
        )?;
        let finding = finding.with_facts(record! {
            "side": side.name(), "fault": "stall", "qp": qp, "queue": name, "state": state,
            "posted": posted, "completed": completed, "seconds": seconds,
        }?);
        Ok(self.pass.classify_stall(finding, has_stuck_send))
    }

    /// Explains a post that failed, which is most often because the QP is in the error state.
    #[inline(never)]
    pub(super) fn explain_post_error(&mut self, error: Error) -> PassError {
        let found = self.explain(&mut None).ok().flatten();
        found.unwrap_or_else(|| PassError::failed_to("post a request")(error))
    }

    /// Empties the CQ without posting anything, and calls `on_failure` with each bad completion.
    #[inline(never)]
    fn drain(&mut self, on_failure: &mut dyn FnMut(BadCompletion)) -> Result {
        let mut batch = WcBatch::new()?;
        self.cq.drain(
            &mut batch,
            Some(self.cq.entries() as usize),
            |completions| {
                self.pass.worker.beat();
                let failures =
                    completions.filter_map(|completion| self.state.complete(completion, 0).err());
                failures.for_each(&mut *on_failure);
                Ok::<_, Error>(())
            },
        )??;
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
        match extra {
            Some(_) => self.explain(&mut extra)?.map_or(Ok(()), Err),
            None => Ok(()),
        }
    }

    /// Lets the QP flush, as it would under a consumer that has stopped at its first error, and
    /// says what went wrong.
    #[inline(never)]
    pub(super) fn explain(
        &mut self,
        failure: &mut Option<BadCompletion>,
    ) -> Result<Option<PassError>> {
        let queues = [self.state.sends, self.state.receives];
        let unfinished = queues.map(|queue| queue.posted - queue.completed);
        sys::sleep(FLUSH_MS);
        // A CQ that has overrun may refuse to be polled.
        let _ = self.drain(&mut |next| keep_cause(failure, next));
        self.failure_error(failure.as_ref(), unfinished)
    }

    /// Returns the error for `failure` or an overrun. `unfinished` are the sends and the receives
    /// that were outstanding when it was seen.
    #[inline(never)]
    fn failure_error(
        &self,
        failure: Option<&BadCompletion>,
        unfinished: [u64; 2],
    ) -> Result<Option<PassError>> {
        // An error that is not itself a flush came first, and flushed the other requests.
        let after_error = failure
            .is_some_and(|first| first.fault == CompletionFault::Failed && !first.is_flush());
        let overrun = (self.cq.overruns() > 0).then(|| self.overrun(after_error, unfinished));
        let overrun = overrun.transpose()?;
        // The client chose the size of the CQ, so an overrun of a small one proves nothing.
        let is_small = self.cq.entries() < self.params.safe_cqe();
        let Some(failure) = failure else {
            return Ok(overrun.map(|overrun| PassError::fault(overrun, None).unproven_if(is_small)));
        };
        let qp = self.qp_of(failure.completion.id).ok();
        let mut finding = failure.finding(self.pass.role, qp.map(Qp::number), self.when()?)?;
        finding.facts.set("bytes", self.size)?;
        finding
            .facts
            .set("qp_events", qp.map(|qp| Text::of(qp.events())))?;
        Ok(Some(match overrun {
            // Gaps and flushes are consequences of an overrun, and are not reported with it.
            Some(overrun) if !after_error => PassError::fault(overrun, None).unproven_if(is_small),
            None if failure.is_flush() => PassError::secondary(finding),
            overrun => {
                let peer_could_cause =
                    failure.peer_could_cause() && (overrun.is_none() || is_small);
                PassError::fault(finding, overrun)
                    .with_status(failure.completion.status)
                    .unproven_if(peer_could_cause)
            }
        }))
    }

    #[inline(never)]
    fn overrun(&self, after_error: bool, [sends, receives]: [u64; 2]) -> Result<Finding> {
        let side = self.pass.role;
        let entries = self.cq.entries();
        let safe = self.params.safe_cqe();
        let cqe = self.params.cqe;
        let events = self.cq.overruns();
        let why = if after_error {
            text!("the error flushed {sends} sends and {receives} receives into it")
        } else {
            text!("{sends} sends and {receives} receives were outstanding on it")
        }?;
        let advice = if entries < safe {
            text!("cqe={safe} cannot overrun")
        } else {
            text!("it has room for all, so the driver is at fault")
        }?;
        let finding = Finding::new(
            Kind::Overrun,
            format_args!(
                "the CQ of the {side} overran with {entries} entries (cqe={cqe}): {why}; {advice}"
            ),
        )?;
        Ok(finding.with_facts(record! {
            "side": side.name(), "entries": entries, "safe_cqe": safe, "events": events,
            "sends": sends, "receives": receives, "after_error": after_error,
        }?))
    }
}
