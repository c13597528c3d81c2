// SPDX-License-Identifier: GPL-2.0

//! Closes a session, and turns it into a report.

use super::{DeviceCounts, Refusal, Session};
use crate::{
    ledger::{
        analysis::{
            shortage::{Evidence, Shortage},
            Assessment,
        },
        interface::RunSummary,
        plan::Workload,
    },
    report::{record, Finding, Fraction, Kind, Run, Value},
    sys::{compat::EOPNOTSUPP, MILLISECOND},
    util::text::{display, errno, Named},
};
use core::fmt;
use kernel::prelude::*;

const RECOVERY: &str = "reloading the driver should bring the lost capacity back";

/// Records that the driver had lost capacity before the run began.
fn report_lost_pages(
    evidence: &Evidence,
    error: &dyn fmt::Display,
    noun: &str,
    run: &mut Run,
) -> Result {
    let pages = u32::from(evidence.unused_doorbell_pages);
    let finding = Finding::new(
        Kind::Capacity,
        format_args!(
            "capacity is down to {} {noun}s; creates fail with {error}: {}; the driver finds no \
             room for a doorbell record, although {pages} of its pages for them are unmapped",
            evidence.held,
            evidence.explanation()
        ),
    )?;
    run.find(finding.with_facts(record! {
        "now": evidence.held,
        "ran_out": evidence.shortage().name(),
        "unused_doorbell_pages": pages,
    }?))?;
    run.note(RECOVERY)
}

impl<D: DeviceCounts> Session<D> {
    /// Writes the results into `run`. This calls no driver, and may come at any time.
    pub(crate) fn close(&mut self, run: &mut Run) -> Result {
        self.report_measurements(run)?;
        if !self.is_done {
            // Whoever cut the run short says why it is inconclusive. A leak is only found in a
            // settled run, so the intervals since the last settle must not hide one.
            let mut findings = self.findings()?;
            if findings.len() < self.confirmed.len() {
                findings = core::mem::take(&mut self.confirmed);
            }
            return findings
                .into_iter()
                .try_for_each(|finding| run.find(finding));
        }

        let summary = RunSummary {
            is_final_report: true,
            ..self.summary()
        };
        self.report_findings(&summary, run)?;
        let has_worked = self.intervals.iter().any(|interval| interval.objects > 0);
        if self.schedule.is_cut_short() && has_worked {
            run.mark_inconclusive(format_args!(
                "stopped after {} rounds, since more was kept than the budget or the ledger allows",
                self.rounds()
            ))?;
        }
        if let Some(objects) = self.rarest_detectable_leak() {
            run.facts.set("finds_one_leak_in", objects)?;
        }
        Ok(())
    }

    /// Returns the faults that have been found so far.
    pub(super) fn findings(&self) -> Result<KVVec<Finding>> {
        let mut scratch = Run::default();
        self.report_findings(&self.summary(), &mut scratch)?;
        Ok(scratch.into_findings())
    }

    fn summary(&self) -> RunSummary<'_> {
        RunSummary {
            state: self.state(),
            plan: &self.plan,
            intervals: &self.intervals,
            unfinished_work: self.queued_work.unfinished,
            leaking_trials: &self.leaking_trials,
            known_leaks: &self.ledgers.known_leaks,
            is_final_report: false,
            proved_leaks: None,
        }
    }

    fn report_measurements(&mut self, run: &mut Run) -> Result {
        if !self.cost.fields().is_empty() {
            let cost = core::mem::take(&mut self.cost);
            run.facts.set("object_cost", cost)?;
        }
        run.facts.set("rounds", self.rows())?;
        let summary = self.summary();
        for ledger in self.ledgers() {
            ledger.report_totals(&summary, run)?;
        }
        if self.queued_work.nanos > 0 {
            let waited = Fraction(self.queued_work.nanos, MILLISECOND);
            run.facts.set("queued_work_ms", waited)?;
        }
        Ok(())
    }

    /// Returns a table with a row for each interval.
    fn rows(&self) -> Result<Value> {
        let groups_rounds = self.intervals.iter().any(|interval| interval.rounds > 1);
        let mut rounds = 0;
        Value::list(self.intervals.iter().enumerate().map(|(index, interval)| {
            let mut row = record! { "round": rounds + 1 }?;
            rounds += interval.rounds;
            if groups_rounds {
                row.set("last_round", rounds)?;
                row.set("objects", interval.objects)?;
            }
            match self.plan.workload {
                Workload::Trials => row.set("trials", interval.objects)?,
                Workload::SizeSearch => row.set("repeated", interval.granted)?,
                _ => row.set("created", interval.granted)?,
            }
            row.set("ms", Fraction(interval.nanos, MILLISECOND))?;
            for ledger in self.ledgers() {
                ledger.add_columns(index, &mut row)?;
            }
            Ok(row)
        }))
    }

    fn report_findings(&self, summary: &RunSummary<'_>, run: &mut Run) -> Result {
        self.report_capacity(summary, run)?;
        self.ledgers()
            .try_for_each(|ledger| ledger.report_findings(summary, run))
    }

    /// Explains a round that got fewer objects than it should, if there was one.
    fn report_capacity(&self, summary: &RunSummary<'_>, run: &mut Run) -> Result {
        let Some(Refusal { error, evidence }) = self.latest_refusal else {
            return Ok(());
        };
        // Pages that the driver has lost show even to a run that takes all it can get.
        let has_lost_pages = evidence.has_lost_doorbell_pages();
        let shortfall = self.capacity.shortfall();
        let Some(min_granted) = shortfall.or(has_lost_pages.then_some(evidence.held)) else {
            return Ok(());
        };
        let noun = summary.noun();
        if error == EOPNOTSUPP && !evidence.size_works {
            return run.skip(format_args!(
                "the driver does not support this sort of {noun}"
            ));
        }
        let shortage = evidence.shortage();
        let why = evidence.explanation();
        run.facts.set("refusal", shortage.describe(error, why))?;
        let error = errno(error);

        // A device that is merely full is not faulty, but neither was it tested as planned.
        let is_faulty = self.capacity.judge(&summary.state, Some(shortage)) == Assessment::Fail;
        let Some(fall) = self.capacity.fall().filter(|_| is_faulty) else {
            if has_lost_pages && shortage == Shortage::Addresses {
                return report_lost_pages(&evidence, &error, noun, run);
            }
            return run.mark_inconclusive(format_args!(
                "a round got only {min_granted} of {} {noun}s, then {error}: {why}",
                self.capacity.expected()
            ));
        };
        let (_, rounds_before) = summary.work(0..fall.interval);
        let round = rounds_before + 1;
        let drift = display(|f| match evidence.drift {
            Some(span) => write!(f, "; the driver had used {}", summary.drift(span)),
            None => Ok(()),
        });
        let finding = Finding::new(
            Kind::Capacity,
            format_args!(
                "capacity fell from {} {noun}s to {} in round {round}, and is now {}; creates \
                 fail with {error}: {why}{drift}",
                fall.from, fall.to, fall.now
            ),
        )?;
        run.find(finding.with_facts(record! {
            "from": fall.from,
            "to": fall.to,
            "round": round,
            "now": fall.now,
            "ran_out": shortage.name(),
        }?))?;
        run.note(RECOVERY)
    }

    /// Returns N, if no leak of one object in N or more often could have passed.
    fn rarest_detectable_leak(&self) -> Option<u64> {
        let state = self.state();
        let waits = &self.queued_work;
        let passes = self.passes() && waits.unfinished.is_none();
        // The trials of a case, or the parts of a pass, differ, so there is no rate per object.
        let is_uniform = matches!(self.plan.workload, Workload::Cycle | Workload::Exhaustion);
        // A run with `rounds=` waits for queued work only in its last interval, where a few
        // survivors are allowed. What that work leaks could be among them.
        let saw_late_work =
            (self.plan.rounds.is_none() || waits.nanos == 0) && !waits.has_periodic_timer;
        let sees_every_leak = self.ledgers.is_complete
            && self
                .ledgers()
                .all(|ledger| ledger.rules_out_slow_leaks(&state));
        if !(passes && is_uniform && saw_late_work && sees_every_leak) {
            return None;
        }
        // A pass needs a window of intervals that left nothing, and such a leak would hit each one.
        let window = state.window_after(self.intervals.len())?;
        let (objects, _) = self.summary().work(1..1 + window);
        Some(objects)
    }
}
