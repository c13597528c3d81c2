// SPDX-License-Identifier: GPL-2.0

//! `limits` with no sizes: the advertised maxima against the real ones.

use super::{
    accounted::{self, raised_keys, AccountedSearch},
    keys::Limits,
    process::delegate,
    request::check_resize,
    sizing::{
        search::Bound,
        survey::{survey, SurveyRange, SurveyRow},
        Refusal,
    },
};
use crate::{
    cmd::admission::{Admission, Policy},
    drivers::{Driver, Symptom},
    ib::{
        types::{CreateRequest, Field, Object},
        Port,
    },
    ledger::analysis::shortage::Shortage,
    report::{record, Finding, Kind, Record, Run, Value},
    run::{refusal::report_holders, Job, Scenario, Worker},
    sys::compat::EOPNOTSUPP,
    util::text::{text, Named, Text},
};
use core::fmt;
use kernel::prelude::*;

/// A survey of one sort of object, or of all that have sizes.
pub(in crate::cmd) struct SurveyRun {
    pub(in crate::cmd) limits: Limits,
    pub(in crate::cmd) policy: Policy,
}

impl fmt::Display for SurveyRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.limits.fmt(f)
    }
}

impl Scenario for SurveyRun {
    fn title(&self) -> Result<Text> {
        match self.limits.request.object {
            Object::All => text!("limits"),
            object => text!("limits obj={object}"),
        }
    }

    fn run(&self, worker: &Worker<'_>) -> Result {
        let job = worker.job();
        check_resize(&self.limits, job)?;
        let range = self.range(job.port()?);
        accounted::run(worker, &self.limits, self.policy, &|search| {
            delegate(job, &self.limits, search, range)?;
            self.survey_each(worker, search, range).map(|()| None)
        })
    }
}

impl SurveyRun {
    /// Returns how far the survey may go. A size past the advertised one takes an error path.
    #[inline(never)]
    fn range(&self, port: Port<'_>) -> SurveyRange {
        if self.limits.force {
            SurveyRange::Full
        } else if Admission::new(port, self.policy).allows_harm() {
            SurveyRange::PastAdvertised
        } else {
            SurveyRange::Advertised
        }
    }

    fn survey_each(
        &self,
        worker: &Worker<'_>,
        search: &mut AccountedSearch<'_>,
        range: SurveyRange,
    ) -> Result {
        let asked = self.limits.request;
        let mut rows = KVVec::new();
        for object in asked.object.expand() {
            // A connection has the sizes of its QPs.
            if object == Object::Conn || Field::of(object).is_empty() {
                continue;
            }
            let old_rows = rows.len();
            let refusal = survey(search, CreateRequest { object, ..asked }, range, &mut rows)?;
            // Each object is reported at once, so that a run that is cut short keeps its results.
            record_rows(worker.job(), self.policy, &rows, old_rows)?;
            if let Some(refusal) = &refusal {
                self.record_refusal(object, refusal, worker)?;
            }
        }
        Ok(())
    }

    /// Records that not even the smallest `object` was granted.
    #[inline(never)]
    fn record_refusal(&self, object: Object, refusal: &Refusal, worker: &Worker<'_>) -> Result {
        let noun = object.noun();
        let run = &worker.job().run;
        if refusal.error() != Some(EOPNOTSUPP) {
            report_holders(worker, refusal.part().unwrap_or(object), refusal.shortage())?;
            return run.lock().mark_inconclusive(format_args!(
                "even the smallest {noun} is refused with {refusal}: {}",
                refusal.shortage().explanation()
            ));
        }
        let unsupported = text!("the driver does not support this sort of {noun}")?;
        if self.limits.request.object == Object::All {
            run.lock().note(unsupported)
        } else {
            run.lock().skip(unsupported)
        }
    }
}

/// Records the table of `rows`, and judges all but the first `old_rows`.
#[inline(never)]
pub(super) fn record_rows(
    job: &Job,
    policy: Policy,
    rows: &[SurveyRow],
    old_rows: usize,
) -> Result {
    let device = job.port()?.device();
    let driver = Driver::of(device);
    // `check` judges only the driver, which does not choose the size of a bounce buffer.
    let allows_bounce_limit = policy.is_case && device.max_mapping_bytes().is_some();
    let mut run = job.run.lock();
    run.facts
        .set("limits", Value::list(rows.iter().map(cells)))?;
    let mut new_rows = rows.iter().skip(old_rows);
    new_rows.try_for_each(|row| judge(row, driver, allows_bounce_limit, &mut run))
}

fn cells(row: &SurveyRow) -> Result<Record> {
    let limit = &row.limit;
    let one_more = limit.bound.refusal().map(|refusal| match refusal {
        Refusal::Short { granted, .. } => text!("grants {granted}"),
        Refusal::Failed { .. } => Text::of(refusal),
    });
    record! {
        "object": limit.request.object.name(),
        "field": limit.field.name(),
        "with": Text::of(raised_keys(limit.request.with(limit.field, limit.field.min_value()))),
        "advertised": row.advertised,
        "largest": limit.largest(),
        "bound": limit.bound.name(),
        "one_more": one_more,
        "cause": limit.bound.cause().map(Named::name),
    }
}

/// Records what `row` means for the verdict.
fn judge(row: &SurveyRow, driver: &Driver, allows_bounce_limit: bool, run: &mut Run) -> Result {
    let limit = &row.limit;
    let field = limit.field;
    let largest = limit.largest();
    let noun = limit.request.object.noun();
    match (limit.bound, row.unmet_advertised()) {
        (Bound::Refused(refusal), Some(advertised)) if row.is_falsely_advertised() => {
            let finding = Finding::new(
                Kind::Limit,
                format_args!(
                    "the device advertises {field}={advertised} for {noun}s, but with every other \
                     field at its minimum it grants at most {largest}; one more gives {refusal}"
                ),
            )?;
            let mut finding = finding.with_facts(cells(row)?);
            let is_srq_depth = limit.request.object == Object::Srq && field == Field::RecvWr;
            let is_one_short = advertised.abs_diff(largest) == 1;
            driver.name_known_fault(&mut finding, |symptom| {
                symptom == Symptom::SrqDepthOffByOne && is_srq_depth && is_one_short
            })?;
            run.find(finding)
        }
        (Bound::Refused(refusal), _) => match refusal.cause() {
            Shortage::Size => Ok(()),
            // What was advertised has been granted, so only the cause is missing.
            Shortage::Unknown if row.unmet_advertised().is_none() => Ok(()),
            Shortage::DmaMapping if allows_bounce_limit => run.note(format_args!(
                "{field} of {noun}s was checked up to {largest}, since bounce buffers hold no more"
            )),
            cause => run.mark_inconclusive(format_args!(
                "{field} of {noun}s ends at {largest} with {refusal}, maybe short of its limit: {}",
                cause.explanation()
            )),
        },
        (Bound::Unsteady(refusal), _) => run.mark_inconclusive(format_args!(
            "{field} of {noun}s was refused with {refusal} near {largest}, but not steadily: {}",
            refusal.shortage().explanation()
        )),
        (Bound::Budget, _) => run.note(
            "bound=budget: one more would not fit the memory budget, so the limit may be higher, \
             and an advertised value above it was not checked; raise mem= to go on",
        ),
        (Bound::Advertised, _) => run.note(
            "bound=advertised: the advertised value was granted, and the limit may be higher; \
             add force=1 to try more",
        ),
        (Bound::Contiguous, _) => run.note(
            "bound=contiguous: the driver may allocate a queue in one piece, and one more could \
             exceed the kernel's largest, so an advertised value above it was not checked; limits \
             force=1 goes on, and may make a healthy kernel warn",
        ),
        (Bound::Untried, _) => run.note(
            "bound=untried: the driver refused nothing, and the search stops at 16 times the \
             advertised value, or short of what could upset the kernel; for the pages of an MR \
             it stops at one more than is advertised, unless force=1",
        ),
    }
}
