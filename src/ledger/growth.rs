// SPDX-License-Identifier: GPL-2.0

//! Puts the verdict on a counter into words.

use super::{
    analysis::{gauge::Gauge, Assessment},
    RunSummary,
};
use crate::report::{record, Finding, Fraction, Kind, Run};
use core::fmt;
use kernel::prelude::*;

/// What a gauge counts.
pub(super) struct Subject<'a> {
    /// The sort of finding that a leak is.
    pub(super) kind: Kind,
    /// Its name in the report.
    pub(super) key: &'a str,
    /// What it counts, for a person.
    pub(super) what: &'a dyn fmt::Display,
    /// What a leak means for the user.
    pub(super) consequence: &'a str,
}

impl Subject<'_> {
    /// Records a finding, a doubt or nothing, as `gauge` deserves.
    pub(super) fn conclude(
        &self,
        gauge: &Gauge,
        summary: &RunSummary<'_>,
        run: &mut Run,
    ) -> Result {
        let what = self.what;
        match gauge.judge(&summary.stage) {
            Assessment::Pass if !gauge.is_exact() => run.note(format_args!(
                "something else moved the count of {what}, which could hide a slow leak"
            )),
            Assessment::Pass => Ok(()),
            Assessment::Fail => {
                run.find(self.finding(gauge, summary)?)?;
                run.note(self.consequence)
            }
            _ => {
                let why = summary
                    .why_unproved(|stage| gauge.judge(stage))
                    .unwrap_or(summary.why_undecided(gauge.is_shared(&summary.stage)));
                run.mark_inconclusive(format_args!("{what} rose by {}, but {why}", gauge.change()))
            }
        }
    }

    fn finding(&self, gauge: &Gauge, summary: &RunSummary<'_>) -> Result<Finding> {
        let (since, growth) = gauge.growth();
        let (objects, rounds) = summary.work(since + 1..summary.intervals.len());
        let (per_object, per_round) = (Fraction(growth, objects), Fraction(growth, rounds));
        let (what, noun) = (self.what, summary.noun());
        let finding = Finding::new(
            self.kind,
            format_args!(
                "{what} are never given back: {per_object} per {noun}, {per_round} per round"
            ),
        )?;
        Ok(finding.with_facts(record! {
            "counter": self.key,
            "per_object": per_object,
            "per_round": per_round,
            "lost": gauge.change(),
        }?))
    }
}
