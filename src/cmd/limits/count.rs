// SPDX-License-Identifier: GPL-2.0

//! `limits count=`: how many objects can exist, or whether so many can, and what runs out.
//!
//! This is a `cycle` of at least two rounds. For `max` it asks for more than the device should have.

use super::{
    keys::{Limits, LimitsMode},
    request::check_resize,
};
use crate::{
    cmd::{
        admission::{self, Count, Demand, Grant, Policy},
        cycle::keys::{Cycle, FinalState, Order},
    },
    ib::{
        types::{ConnParams, CreateRequest, Object, ObjectAttrs},
        Port,
    },
    ledger::{analysis::shortage::Evidence, Session, Workload},
    report::{record, Finding, Kind, Run},
    run::{Scenario, Worker},
    sys::compat::EOPNOTSUPP,
    util::text::{errno, text, Named, Text},
};
use core::fmt;
use kernel::prelude::*;

/// The count of one sort of object.
pub(in crate::cmd) struct CountRun {
    limits: Limits,
    cycle: Cycle,
    /// What it asks for.
    pub(in crate::cmd) demand: Demand,
    /// What it is allowed.
    pub(in crate::cmd) policy: Policy,
}

impl fmt::Display for CountRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.limits.fmt(f)
    }
}

impl Scenario for CountRun {
    fn title(&self) -> Result<Text> {
        text!(
            "limits obj={} {}",
            self.cycle.object,
            self.limits.count_key()
        )
    }

    fn run(&self, worker: &Worker<'_>) -> Result {
        check_resize(&self.limits, worker.job())?;
        match admission::start(worker, self.policy, &self.demand)? {
            Some(grant) => self.run_granted(worker, &grant),
            None => Ok(()),
        }
    }
}

impl CountRun {
    /// Returns the count of `object`, with the sizes in `limits`.
    #[inline(never)]
    pub(in crate::cmd) fn new(
        limits: &Limits,
        object: Object,
        conn_params: ConnParams,
        port: Port<'_>,
        policy: Policy,
    ) -> Result<KBox<Self>> {
        let limits = Limits {
            mode: LimitsMode::Count(conn_params),
            request: CreateRequest {
                object,
                ..limits.request
            },
            ..*limits
        };
        let count = limits.count.map(|count| Count::Exactly(count.get().into()));
        let cycle = Cycle {
            object,
            count: None,
            rounds: None,
            order: Order::Fifo,
            threads: 1,
            qp: Some((limits.request.qp_type, FinalState::Reset)),
            attrs: limits.request.attrs,
            conn_params,
            inject: None,
            force: policy.force,
        };
        let run = Self {
            limits,
            cycle,
            demand: cycle.demand(port, count.unwrap_or(Count::Max)),
            policy,
        };
        Ok(KBox::new(run, GFP_KERNEL)?)
    }

    /// Runs the rounds, and reports what they got.
    pub(in crate::cmd) fn run_granted(&self, worker: &Worker<'_>, grant: &Grant) -> Result {
        let job = worker.job();
        let result = self.cycle.rounds(worker, grant, Workload::Exhaustion, 1);
        let port = job.port()?;
        let mut run = job.run.lock();
        if let Some(session) = &*job.session.lock() {
            self.describe(session, grant, port, &mut run)?;
            // A device that is being removed refuses everything.
            if result.is_ok() && !job.is_stopping() {
                match self.limits.count {
                    Some(_) => self.judge_fit(session, grant.count, &mut run)?,
                    None => self.judge(session, port, &mut run)?,
                }
            }
        }
        result
    }

    /// Records a finding if a round got fewer objects than were `asked` for.
    #[inline(never)]
    fn judge_fit(&self, session: &Session, asked: u64, run: &mut Run) -> Result {
        let mut intervals = session.intervals().iter();
        let error = intervals.rfind(|interval| interval.refusal.is_some());
        let Some((error, evidence)) = error.and_then(|last| last.refusal).zip(session.refusal())
        else {
            return Ok(());
        };
        let (noun, held) = (self.cycle.object.noun(), evidence.held);
        let summary = text!(
            "only {held} of {asked} {noun}s fit; the next is refused with {}: {}",
            errno(error),
            evidence.explanation()
        )?;
        match error {
            // The session has skipped the run.
            EOPNOTSUPP => Ok(()),
            _ if evidence.unanswered => run.mark_inconclusive(summary),
            _ => run.find(Finding::new(Kind::Limit, summary)?.with_facts(record! {
                "errno": Text::of(errno(error)),
                "cause": evidence.shortage().name(),
                "field": "count",
                "asked": asked,
                "largest": held,
            }?)),
        }
    }

    /// Records a capacity that was far below the advertised one from the start.
    #[inline(never)]
    fn judge(&self, session: &Session, port: Port<'_>, run: &mut Run) -> Result {
        let request = self.limits.request;
        // Larger objects rightly run out sooner, and so do the IP ports of connections.
        let is_advertised = request.attrs == ObjectAttrs::MIN && request.object != Object::Conn;
        let intervals = session.intervals();
        // Every round must have been refused, or the shortage may have been a brief one.
        let is_steady =
            intervals.len() > 1 && intervals.iter().all(|interval| interval.refusal.is_some());
        let Some(evidence) = session.refusal().filter(|_| is_advertised && is_steady) else {
            return Ok(());
        };
        let held = intervals
            .iter()
            .map(|interval| interval.granted)
            .max()
            .unwrap_or(0);
        let evidence = Evidence { held, ..evidence };
        let others = port.device().objects();
        let Some(advertised) = evidence
            .advertised
            .filter(|_| evidence.is_far_short(others))
        else {
            return Ok(());
        };
        let noun = request.object.noun();
        let foreign = evidence.foreign;
        let summary = text!(
            "the device grants only {held} of the {advertised} {noun}s that it advertises, and \
             other consumers hold {foreign}"
        )?;
        if let Some(reason) = evidence.unwatched() {
            return run.mark_inconclusive(format_args!("{summary}; {reason}"));
        }
        let summary = text!("{summary}; neither the host nor the firmware ran out of anything")?;
        run.find(Finding::new(Kind::Capacity, summary)?.with_facts(record! {
            "advertised": advertised,
            "now": held,
            "held_by_others": foreign,
            "ran_out": evidence.shortage().name(),
        }?))?;
        run.note("if the driver has lost the rest, reloading it should bring them back")
    }

    /// Records how many objects the rounds got, and why no more.
    #[inline(never)]
    fn describe(&self, session: &Session, grant: &Grant, port: Port<'_>, run: &mut Run) -> Result {
        let object = self.cycle.object;
        let [first, later @ ..] = session.intervals() else {
            return Ok(());
        };
        let again = later.last();
        let last = again.unwrap_or(first).granted;
        let error = again.unwrap_or(first).refusal;
        let evidence = session.refusal().filter(|_| error.is_some());
        let bound = match error {
            Some(_) => "refused",
            None if grant.is_budgeted => "budget",
            None if self.limits.count.is_some() => "asked",
            None => "untried",
        };
        let count = record! {
            "advertised": port.device().max_count(object),
            "first": first.granted,
            "again": again.map(|interval| interval.granted),
            "held_by_others": evidence.map(|evidence| evidence.foreign),
            "bound": bound,
            "errno": error.map(|error| Text::of(errno(error))),
            "ran_out": evidence.map(|evidence| evidence.shortage().name()),
        };
        run.facts.set("count", count)?;
        let each = admission::caps(port).estimate(&self.limits.request);
        run.facts.set("estimated_bytes", each)?;

        let noun = object.noun();
        match error.zip(evidence) {
            // The session explains a run that got nothing, and a finding one that got too few.
            Some(_) if last == 0 || self.limits.count.is_some() => Ok(()),
            None if self.limits.count.is_some() => run.note(format_args!("{last} {noun}s fit")),
            Some((error, evidence)) => run.note(format_args!(
                "after {last} {noun}s a create fails with {}: {}",
                errno(error),
                evidence.explanation()
            )),
            None if grant.is_budgeted => run.note(format_args!(
                "the memory budget allows only {last} {noun}s, so the device's limit was not \
                 reached; raise mem= to go on"
            )),
            None => run.note(format_args!(
                "{last} {noun}s were granted, and no more asked for"
            )),
        }
    }
}
