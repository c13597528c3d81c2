// SPDX-License-Identifier: GPL-2.0

//! Reports on a counter, for the ledgers that keep a [`Gauge`].

use super::{
    analysis::{gauge::Gauge, Assessment},
    interface::{ProvedLeak, RunSummary},
    known_leaks::LeakSource,
};
use crate::report::{record, Finding, Fraction, Kind, Run};
use core::fmt;
use kernel::prelude::*;

/// What a report says of one counter.
pub(crate) struct GaugeReport<'a> {
    /// The kind of finding that a leak is.
    pub(crate) kind: Kind,
    /// The counter's name in JSON.
    pub(crate) key: &'static str,
    /// What it counts, in the plural.
    pub(crate) what: &'a dyn fmt::Display,
    /// What a leak means for the user.
    pub(crate) consequence: &'a str,
}

impl GaugeReport<'_> {
    /// Records a finding if `gauge` shows a leak, and makes the run inconclusive if it may.
    pub(crate) fn record(&self, gauge: &Gauge, summary: &RunSummary<'_>, run: &mut Run) -> Result {
        self.record_with(gauge, summary, run, &|| self.finding(gauge, summary))
    }

    /// Like [`Self::record`], for a ledger that describes a leak by its own `finding`.
    pub(crate) fn record_with(
        &self,
        gauge: &Gauge,
        summary: &RunSummary<'_>,
        run: &mut Run,
        finding: &dyn Fn() -> Result<Finding>,
    ) -> Result {
        let what = self.what;
        let source = LeakSource::Counter(self.key);
        // A track's warm-up may have given back much that was taken before it.
        let gained = match summary.state.tracked {
            Some(_) => gauge.growth().1,
            None => gauge.change().max(0).unsigned_abs(),
        };
        match gauge.judge(&summary.state) {
            // In a track, everything is the doing of others.
            Assessment::Pass if gauge.is_undisturbed() || summary.state.tracked.is_some() => Ok(()),
            Assessment::Pass => run.note(format_args!(
                "something else moved the count of {what}, which could hide a slow leak"
            )),
            _ if summary.refer_to_known_leak(source, run)? => Ok(()),
            Assessment::Fail => summary.report_leak(
                ProvedLeak {
                    name: &format_args!("leak of {what}"),
                    sources: &[source],
                    finding: finding()?,
                    consequence: self.consequence,
                },
                run,
            ),
            _ if summary.has_nothing_to_show(gained) => Ok(()),
            _ => {
                let undecided = summary.why_undecided(gauge.others_could_explain(&summary.state));
                let unproved = summary.why_unproved(|state| gauge.judge(state));
                let why = unproved.unwrap_or(undecided);
                run.mark_inconclusive(format_args!("{what} rose by {gained}, but {why}"))
            }
        }
    }

    /// Describes the leak that `gauge` shows.
    pub(crate) fn finding(&self, gauge: &Gauge, summary: &RunSummary<'_>) -> Result<Finding> {
        let (since, growth) = gauge.growth();
        let (objects, rounds) = summary.work(since + 1..summary.intervals.len());
        let per_object = summary.rate(growth, objects);
        let per_round = Fraction(growth, rounds);
        let and_per_round = summary.and_per_round(per_round);
        let finding = Finding::new(
            self.kind,
            format_args!(
                "{} are never given back: {per_object} per {}{and_per_round}",
                self.what,
                summary.noun()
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
