// SPDX-License-Identifier: GPL-2.0

//! `overrun`: overfills a CQ on purpose, and checks that this is reported and contained.

pub(crate) mod keys;
mod model;
mod trial;

use super::{
    admission::{self, Admission, Cost, Count, Demand, Policy},
    local_path,
    qp_pair::Route,
    support::NO_RC,
    Target,
};
use crate::{
    ib::{
        types::{CreateRequest, Object, ObjectAttrs},
        Buffer, Pd, Port,
    },
    ledger::{Interval, Plan, Workload},
    report::{record, Finding, Kind, Record, Run, Value},
    run::{Accounting, Scenario, Worker},
    sys::compat::{ECANCELED, EOPNOTSUPP},
    util::{
        error::DetailedError,
        text::{text, Named, Text},
    },
};
use core::fmt;
use kernel::prelude::*;
use keys::{Overrun, Side};
use model::{OverrunCounts, OverrunResult};
use trial::{Observation, OverrunFixture};

/// The overrun of one side.
struct OverrunRun {
    overrun: Overrun,
    policy: Policy,
}

/// Admits a trial, and returns the most memory that it takes if the driver doubles the CQ.
#[inline(never)]
fn admit_trial(overrun: &Overrun, port: Port<'_>, policy: Policy) -> Result<u64, DetailedError> {
    let admission = Admission::new(port, policy);
    admission.allow("an overrun can take a whole adapter down")?;
    let messages = trial::messages(overrun.cqe.saturating_mul(2));
    let attrs = ObjectAttrs {
        cqe: messages.saturating_mul(4),
        queues: trial::queues(messages),
        pages: 0,
        ..ObjectAttrs::MIN
    };
    let request = CreateRequest::new(Object::Conn, attrs);
    let demand = Demand {
        cqs: 2,
        ..Demand::new(request, Count::Exactly(2))
    };
    // The sizes depend on what the driver grants, so there is no create to measure beforehand.
    admission.admit(&demand, Cost::Estimated)?;
    Ok(admission.caps.footprint(&request).saturating_mul(2))
}

/// Calls `add` with the run for each side that `overrun` asks for.
#[inline(never)]
pub(super) fn plan(
    overrun: Overrun,
    target: &Target<'_>,
    add: &mut dyn FnMut(KBox<dyn Scenario>) -> Result,
) -> Result<(), DetailedError> {
    let policy = Policy::new(overrun.force, target.budget);
    local_path::check_keys(target.port, &overrun.conn_params)?;
    admit_trial(&overrun, target.port, policy)?;
    let sides = Side::ALL.iter().filter(|&&side| side != Side::All);
    for &side in sides.filter(|&&side| [side, Side::All].contains(&overrun.side)) {
        let overrun = Overrun { side, ..overrun };
        add(KBox::new(OverrunRun { overrun, policy }, GFP_KERNEL)?)?;
    }
    Ok(())
}

impl fmt::Display for OverrunRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.overrun.fmt(f)
    }
}

impl Scenario for OverrunRun {
    fn title(&self) -> Result<Text> {
        text!("overrun side={}", self.overrun.side)
    }

    fn run(&self, worker: &Worker<'_>) -> Result {
        let port = worker.job().port()?;
        match admit_trial(&self.overrun, port, self.policy) {
            Ok(bytes) => self.overrun.trials(worker, bytes),
            Err(error) => admission::refuse(worker, self.policy, error),
        }
    }
}

impl Overrun {
    /// Repeats the trial, which takes at most `bytes`, in a session.
    #[inline(never)]
    fn trials(&self, worker: &Worker<'_>, bytes: u64) -> Result {
        let job = worker.job();
        let port = job.port()?;
        let Some(route) = Route::find(job, port, &self.conn_params)? else {
            return Ok(());
        };
        let plan = Plan {
            workload: Workload::Traffic,
            object: Object::Conn,
            count: 1,
            bytes,
            rounds: self.rounds,
            interval_objects: 1,
        };
        let accounting = Accounting::open(worker, plan)?;
        let pd = &Pd::new(port.device())?;
        let fixture = OverrunFixture {
            worker,
            port,
            pd,
            buffer: &Buffer::new(port.device(), trial::BUFFER_BYTES, trial::MESSAGE_BYTES)?,
            route: &route,
            conn_params: &self.conn_params,
        };

        // Growing the list during a trial would be charged to the driver.
        let mut overruns = KVVec::with_capacity(Self::MAX_ROUNDS as usize, GFP_KERNEL)?;
        let mut has_verdict = false;
        let result = accounting.repeat(&mut |rounds| {
            for _ in 0..rounds {
                let mut record = |observation| {
                    if let Observation::Overrun(counts) = observation {
                        let _ = overruns.push_within_capacity(counts);
                    }
                    has_verdict |= record_if_wrong(observation, &mut job.run.lock())?;
                    Ok(())
                };
                accounting.charge(|| fixture.trial(self.side, self.cqe, &mut record))?;
                // A device that has gone wrong once is not overrun again.
                if has_verdict {
                    return Err(ECANCELED);
                }
            }
            Ok(Interval::granted(rounds, 1))
        });
        let rows = Value::list(overruns.iter().map(counts_record));
        job.run.lock().facts.set("overruns", rows)?;
        worker.begin_teardown();
        match result {
            Err(_) if has_verdict => Ok(()),
            Err(EOPNOTSUPP) if overruns.is_empty() => job.run.lock().skip(NO_RC),
            result => result,
        }
    }
}

fn counts_record(counts: &OverrunCounts) -> Result<Record> {
    record! {
        "entries": counts.entries,
        "owed": counts.owed,
        "kept": counts.kept,
        "lost": counts.lost(),
        "spurious": counts.spurious,
        "events": counts.events,
    }
}

/// Records what is wrong with `observation`, and tells whether anything is.
#[inline(never)]
fn record_if_wrong(observation: Observation, run: &mut Run) -> Result<bool> {
    let finding = |rule: &str, mut facts: Record, summary: fmt::Arguments<'_>| {
        facts.set("rule", rule)?;
        Finding::new(Kind::Overrun, summary).map(|finding| finding.with_facts(facts))
    };
    match observation {
        Observation::BrokenBefore(fault) => run.mark_inconclusive(format_args!(
            "traffic does not work even before an overrun: {fault}"
        ))?,
        Observation::OtherConnectionBroken(fault) => run.find(finding(
            "other-connection-broken",
            Record::default(),
            format_args!("the overrun broke a connection that did not use the CQ: {fault}"),
        )?)?,
        Observation::NewConnectionBroken(fault) => run.find(finding(
            "new-connection-broken",
            Record::default(),
            format_args!("after the overrun, a new connection does not work: {fault}"),
        )?)?,
        Observation::Overrun(counts) => {
            let OverrunCounts {
                entries,
                owed,
                kept,
                ..
            } = counts;
            let lost = counts.lost();
            let mut find = |rule, summary: fmt::Arguments<'_>| {
                run.find(finding(rule, counts_record(&counts)?, summary)?)
            };
            match counts.result() {
                OverrunResult::Reported => return Ok(false),
                OverrunResult::Unreported => find(
                    "overrun-unreported",
                    format_args!(
                        "a CQ of {entries} lost {lost} of {owed} completions, and raised no \
                     IB_EVENT_CQ_ERR"
                    ),
                )?,
                OverrunResult::FalseAlarm => find(
                    "overrun-without-loss",
                    format_args!(
                        "a CQ of {entries} raised IB_EVENT_CQ_ERR, yet kept all {owed} completions"
                    ),
                )?,
                OverrunResult::NoOverrun => run.mark_inconclusive(format_args!(
                    "nothing overran: a CQ of {entries} was owed {owed} completions, \
                     and held {kept}"
                ))?,
            }
        }
    }
    Ok(true)
}
