// SPDX-License-Identifier: GPL-2.0

//! Turns the books into a report.

use super::{Books, Refused};
use crate::{
    ledger::{analysis::Assessment, Aim, RunSummary},
    report::{record, Finding, Fraction, Kind, Run, Value},
    sys::{compat::EOPNOTSUPP, thread, MILLISECOND, SECOND},
    trace::stack,
    util::text::{display, errno, text, Named},
};
use kernel::prelude::*;

impl Books {
    fn summary(&self) -> RunSummary<'_> {
        RunSummary {
            stage: self.stage(),
            plan: &self.plan,
            intervals: &self.intervals,
        }
    }

    fn conclude(&self, run: &mut Run) -> Result {
        let summary = self.summary();
        self.conclude_capacity(&summary, run)?;
        let mut ledgers = self.ledgers.iter();
        ledgers.try_for_each(|(_, ledger)| ledger.conclude(&summary, run))
    }

    pub(super) fn findings_only(&self) -> Result<KVVec<Finding>> {
        let mut scratch = Run::default();
        self.conclude(&mut scratch)?;
        Ok(scratch.into_findings())
    }

    fn conclude_capacity(&self, summary: &RunSummary<'_>, run: &mut Run) -> Result {
        let Some((Refused { error, evidence }, least)) =
            self.refused.zip(self.capacity.shortfall())
        else {
            return Ok(());
        };
        let (noun, asked, name) = (summary.noun(), self.capacity.expected(), errno(error));
        let (shortage, why) = (evidence.shortage(), evidence.explanation());
        if error == EOPNOTSUPP && !evidence.size_works {
            return run.skip(format_args!(
                "the driver does not support this sort of {noun}"
            ));
        }
        let refusal = record! { "errno": text!("{name}"), "ran_out": shortage.name(), "why": why };
        run.facts.set("refusal", refusal)?;

        let faulty = self.capacity.judge(&summary.stage, Some(shortage)) == Assessment::Fail;
        let Some(fall) = self.capacity.fall().filter(|_| faulty) else {
            return run.mark_inconclusive(format_args!(
                "a round got only {least} of {asked} {noun}s, then {name}: {why}"
            ));
        };
        let (from, to, now) = (fall.from, fall.to, fall.now);
        let round = summary.work(0..fall.interval).1 + 1;
        let drift = display(|f| match evidence.drift {
            Some(streak) => write!(f, "; the driver had used {}", summary.drift(streak)),
            None => Ok(()),
        });
        let finding = Finding::new(
            Kind::Capacity,
            format_args!(
                "capacity fell from {from} {noun}s to {to} in round {round}, and is now {now}; \
                 creates fail with {name}: {why}{drift}"
            ),
        )?;
        run.find(finding.with_facts(record! {
            "from": from, "to": to, "round": round, "now": now, "ran_out": shortage.name(),
        }?))?;
        run.note("reloading the driver should bring the lost capacity back")
    }

    fn rows(&self) -> Result<Value> {
        let condensed = self.intervals.iter().any(|interval| interval.rounds > 1);
        let mut before = 0;
        Value::list(self.intervals.iter().enumerate().map(|(index, interval)| {
            let mut row = record! { "round": before + 1 }?;
            before += interval.rounds;
            if condensed {
                row.set("last_round", before)?;
                row.set("objects", interval.objects)?;
            }
            match self.plan.aim {
                Aim::Trials => row.set("trials", interval.objects)?,
                Aim::Sizes => row.set("repeated", interval.granted)?,
                _ => row.set("created", interval.granted)?,
            }
            row.set("ms", Fraction(interval.nanos, MILLISECOND))?;
            for (_, ledger) in &self.ledgers {
                ledger.row(index, &mut row)?;
            }
            Ok(row)
        }))
    }

    /// Writes the results into `run`, and detaches the probes.
    pub(crate) fn close(mut self, run: &mut Run) -> Result {
        let result = self.report(run);
        // Each probe waits for a grace period as it is detached, and they can share one.
        let mut parts = KVec::<Option<KBox<dyn Send>>>::new();
        parts.push(Some(KBox::new(self.follower, GFP_KERNEL)?), GFP_KERNEL)?;
        for ledger in self.ledgers {
            parts.push(Some(KBox::new(ledger, GFP_KERNEL)?), GFP_KERNEL)?;
        }
        thread::each(&mut parts, &|part| *part = None, &|| ());
        result
    }

    fn report(&mut self, run: &mut Run) -> Result {
        if !self.cost.fields().is_empty() {
            let cost = core::mem::take(&mut self.cost);
            run.facts.set("object_cost", cost)?;
        }
        run.facts.set("rounds", self.rows())?;
        for (_, ledger) in &self.ledgers {
            ledger.summarise(&self.summary(), run)?;
        }
        if self.work_wait.nanos > 0 {
            let waited = Fraction(self.work_wait.nanos, MILLISECOND);
            run.facts.set("queued_work_ms", waited)?;
        }
        if !self.complete {
            let findings = match self.findings_only()? {
                now if now.len() >= self.confirmed.len() => now,
                _ => core::mem::take(&mut self.confirmed),
            };
            return findings.into_iter().try_for_each(|it| run.find(it));
        }

        self.conclude(run)?;
        if let Some(lost @ 1..) = self.follower.as_ref().map(|it| it.0.lost()) {
            run.mark_inconclusive(format_args!(
                "events were lost: {lost} work items were not followed"
            ))?;
        }
        if self.schedule.is_cut_short()
            && self.intervals.iter().any(|interval| interval.objects > 0)
        {
            let rounds = self.rounds();
            run.mark_inconclusive(format_args!(
                "stopped after {rounds} rounds, since more was kept than the budget or the \
                 ledger allows"
            ))?;
        }
        if let Some(pending) = self.work_wait.unfinished {
            let symbol = stack::symbol(pending.function)?;
            let (function, seconds) = (stack::function(&symbol), pending.due_in.div_ceil(SECOND));
            run.mark_inconclusive(display(|f| match seconds {
                0 => write!(f, "{function}, which the run queued, did not finish"),
                _ => write!(
                    f,
                    "{function}, which the run queued, is due only in {seconds} s; the run waits \
                     for that with a timeout= of over twice as long"
                ),
            }))?;
        }
        if let Some(objects) = self.rarest_leak() {
            run.facts.set("finds_one_leak_in", objects)?;
        }
        Ok(())
    }

    /// Returns the number of objects within which a leak cannot recur and pass, if there is one.
    fn rarest_leak(&self) -> Option<u64> {
        let stage = self.stage();
        // The trials of a case, or the parts of a pass, are not alike as objects are.
        let is_uniform = matches!(self.plan.aim, Aim::Cycle | Aim::Fill);
        // A fixed run waits for queued work only at its end, where a few survivors are allowed.
        let wait = self.work_wait;
        let saw_late_work = (self.plan.rounds.is_none() || wait.nanos == 0) && !wait.is_periodic;
        let is_exact = self
            .ledgers
            .iter()
            .all(|(_, ledger)| ledger.is_exact(&stage));
        let is_clear = self.is_clear() && wait.unfinished.is_none();
        if !(is_clear && is_uniform && saw_late_work && is_exact && self.has_all_ledgers) {
            return None;
        }
        let window = self
            .intervals
            .iter()
            .skip(1)
            .take(stage.window_after(self.intervals.len())?);
        Some(window.map(|interval| interval.objects).sum())
    }
}
