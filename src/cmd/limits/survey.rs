// SPDX-License-Identifier: GPL-2.0

//! `limits` with no sizes: the advertised maxima against the real ones.

use super::{
    keys::Limits,
    rig::{audited, keys},
    sizing::{
        search::Bound,
        survey::{survey, Reach, Row},
        Denial,
    },
    why,
};
use crate::{
    cmd::admission::{Admission, Policy},
    drivers::{Driver, Symptom},
    ib::types::{CreateRequest, Field, Object},
    ledger::analysis::shortage::Shortage,
    report::{record, Finding, Kind, Record, Run, Value},
    run::{Scenario, Worker},
    sys::compat::EOPNOTSUPP,
    util::text::{text, Named, Text},
};
use core::fmt;
use kernel::prelude::*;

/// A survey of one sort of object, or of all that have sizes.
pub(super) struct Survey(pub(super) Limits, pub(super) Policy);

impl fmt::Display for Survey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Scenario for Survey {
    fn title(&self) -> Result<Text> {
        match self.0.request.object {
            Object::All => text!("limits"),
            object => text!("limits obj={object}"),
        }
    }

    fn run(&self, worker: &Worker<'_>) -> Result {
        let (job, asked) = (worker.job(), self.0.request);
        let driver = job.port()?.device().properties();
        let has_sizes = |object| object != Object::Conn && !Field::of(object).is_empty();
        let is_asked = |object| has_sizes(object) && [object, Object::All].contains(&asked.object);
        // A size past the advertised one drives the device into its error paths.
        let reach = if self.0.force {
            Reach::All
        } else if Admission::new(job.port()?, self.1).allows_harm() {
            Reach::QpCap
        } else {
            Reach::Advertised
        };
        audited(worker, &self.0, self.1, &|search| {
            let mut rows = KVVec::new();
            for &object in Object::ALL.iter().filter(|&&it| is_asked(it)) {
                let done = rows.len();
                let denial = survey(search, CreateRequest { object, ..asked }, reach, &mut rows)?;
                let mut run = job.run.lock();
                run.facts
                    .set("limits", Value::list(rows.iter().map(cells)))?;
                rows.iter()
                    .skip(done)
                    .try_for_each(|row| judge(row, driver, &mut run))?;
                if let Some(denial) = denial {
                    refused(object, denial, asked.object == object, &mut run)?;
                }
            }
            Ok(None)
        })
    }
}

/// Records that not even the least `object` was granted.
fn refused(object: Object, denial: Denial, alone: bool, run: &mut Run) -> Result {
    let noun = object.noun();
    let unsupported = text!("the driver does not support this sort of {noun}")?;
    match denial.error() == Some(EOPNOTSUPP) {
        true if alone => run.skip(unsupported),
        true => run.note(unsupported),
        false => run.mark_inconclusive(format_args!(
            "even the least {noun} is refused with {denial}: {}",
            why(denial.shortage())
        )),
    }
}

fn cells(row: &Row) -> Result<Record> {
    let Row { limit, .. } = row;
    let past = limit.bound.denial().map(|denial| match denial {
        Denial::Short { granted, .. } => text!("grants {granted}"),
        Denial::Failed(..) => Text::of(denial),
    });
    record! {
        "object": limit.request.object.name(),
        "field": limit.field.name(),
        "with": Text::of(keys(limit.request.with(limit.field, limit.field.min_value()))),
        "advertised": row.advertised,
        "largest": limit.largest(),
        "bound": limit.bound.name(),
        "one_more": past,
        "cause": limit.bound.cause().map(Named::name),
    }
}

/// Records what `row` means for the verdict.
fn judge(row: &Row, driver: &Driver, run: &mut Run) -> Result {
    let Row { limit, .. } = row;
    let (field, largest, noun) = (limit.field, limit.largest(), limit.request.object.noun());
    match (limit.bound, row.unmet()) {
        (Bound::Refused(denial), Some(advertised)) if row.is_false_claim() => {
            let finding = Finding::new(
                Kind::Limit,
                format_args!(
                    "the device advertises {field}={advertised} for {noun}s, but with every other \
                     field at its least it grants at most {largest}; one more gives {denial}"
                ),
            )?;
            let mut finding = finding.with_facts(cells(row)?);
            let is_srq_depth = (limit.request.object, field) == (Object::Srq, Field::RecvWr);
            let is_one_short = advertised.abs_diff(largest) == 1;
            driver.name_known_fault(&mut finding, |symptom| {
                symptom == Symptom::SrqDepthOffByOne && is_srq_depth && is_one_short
            })?;
            run.find(finding)
        }
        (Bound::Refused(denial), _) => match denial.cause() {
            Shortage::Size => Ok(()),
            // What was advertised has been granted, so only the cause is missing.
            Shortage::Unknown if row.unmet().is_none() => Ok(()),
            cause => run.mark_inconclusive(format_args!(
                "{field} of {noun}s ends at {largest} with {denial}, maybe short of its limit: {}",
                why(cause)
            )),
        },
        (Bound::Unsteady(denial), _) => run.mark_inconclusive(format_args!(
            "{field} of {noun}s was refused with {denial} near {largest}, but not steadily: {}",
            why(denial.shortage())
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
