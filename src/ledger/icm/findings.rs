// SPDX-License-Identifier: GPL-2.0

//! Puts the ICM ledger into words.

use super::{
    activity::{Activity, Release},
    Icm,
};
use crate::{
    drivers::internals::icm::{CommandError, CounterUnit, IcmCounter},
    ledger::{
        analysis::{gauge::Gauge, Assessment},
        gauge_report::GaugeReport,
        known_leaks::LeakSource,
        ProvedLeak, RunSummary,
    },
    report::{record, Finding, Fraction, Kind, Run},
    trace::stack,
    util::text::{errno, text},
};
use kernel::prelude::*;

const RECOVERY: &str = "reloading the driver should bring back what the adapter has kept";

/// Records the totals, and what the addresses did.
pub(super) fn summarise(icm: &Icm, summary: &RunSummary<'_>, run: &mut Run) -> Result {
    let totals = icm.totals();
    let facts = record! {
        "mapped": icm.seen(totals.mapped),
        "unmapped": icm.seen(totals.unmapped),
        "held": icm.seen(totals.held()),
        "fresh": icm.addressed(totals.fresh),
        "new_addresses": icm.addressed(totals.addresses),
        "refused_commands": icm.probe.activity.refused_commands(),
    };
    run.facts.set("icm", facts)?;

    if let Some(why) = icm.probe.decoder.why_hidden() {
        run.note(format_args!("ICM pages were not counted: {why}"))?;
    }
    if icm.counters.len() < icm.hooks.counters.len() && !summary.intervals.is_empty() {
        run.note("the firmware does not tell how much ICM is in use, only what it was lent")?;
    }
    if let Some(streak) = icm.drift.streak() {
        let drift = summary.drift(streak);
        run.note(format_args!("ICM addresses drifted: {drift}"))?;
    }
    let (objects, _) = summary.work(0..summary.intervals.len());
    let is_short = icm.probe.decoder.round_robin_numbers() > Some(objects);
    match (icm.drift.numbered(), is_short) {
        (0, _) => Ok(()),
        (count, true) => run.note(format_args!(
            "{count} new ICM addresses are in tables indexed by QP number, which the driver hands \
             out round-robin; the numbers were counted instead, and were not followed to the wrap"
        )),
        (count, false) => run.note(format_args!(
            "{count} new ICM addresses followed the driver's round-robin QP numbers, until those \
             wrapped"
        )),
    }
}

/// Records a finding for each command with which the driver failed to take something back.
pub(super) fn refusals(
    activity: &Activity,
    verbs_failed: bool,
    summary: &RunSummary<'_>,
    run: &mut Run,
) -> Result {
    for release in activity.refused_releases() {
        summary.report_leak(
            ProvedLeak {
                name: &format_args!("firmware's refusal of {}", release.name),
                sources: &[LeakSource::Counter(release.name)],
                finding: refused(release, verbs_failed, summary)?,
                consequence: RECOVERY,
            },
            run,
        )?;
    }
    Ok(())
}

pub(super) fn conclude(icm: &Icm, summary: &RunSummary<'_>, run: &mut Run) -> Result {
    refusals(&icm.probe.activity, icm.verbs_failed, summary, run)?;
    if let lost @ 1.. = icm.lost() {
        return run.mark_inconclusive(format_args!(
            "events were lost: the icm ledger missed at least {lost} calls"
        ));
    }

    // Pages stay because what is in them does, so one finding is enough for both.
    let is_faulty = |gauge: &Gauge| gauge.judge(&summary.state) == Assessment::Fail;
    let is_in_pages = |counter: &IcmCounter| counter.unit != CounterUnit::Numbers;
    let leaks = is_faulty(&icm.held);
    if leaks
        || !icm
            .judged()
            .any(|(counter, gauge)| is_in_pages(counter) && is_faulty(gauge))
    {
        judge("icm_held", "ICM pages", &icm.held, summary, run)?;
    }
    for (counter, gauge) in icm
        .judged()
        .filter(|(counter, _)| !(leaks && is_in_pages(counter)))
    {
        judge(counter.key, counter.noun, gauge, summary, run)?;
    }

    // Pages that stay need new addresses, and a refused create has its own verdict.
    let is_explained = leaks
        || summary
            .intervals
            .iter()
            .any(|interval| interval.refusal.is_some());
    if is_explained || icm.drift.judge(&summary.state, false) == Assessment::Pass {
        return Ok(());
    }
    let why = match summary.state.foreign_objects {
        0 => "more rounds would show whether they run out",
        _ => summary.why_undecided(true),
    };
    run.mark_inconclusive(format_args!(
        "the driver was still moving to new ICM addresses at the end; {why}"
    ))
}

fn judge(
    key: &'static str,
    what: &str,
    gauge: &Gauge,
    summary: &RunSummary<'_>,
    run: &mut Run,
) -> Result {
    let report = GaugeReport {
        kind: Kind::Icm,
        key,
        what: &what,
        consequence: RECOVERY,
    };
    report.record(gauge, summary, run)
}

fn refused(release: &Release, verbs_failed: bool, summary: &RunSummary<'_>) -> Result<Finding> {
    let (name, count) = (release.name, release.count());
    let answer = match release.answer() {
        CommandError::Status(status) => text!("status {status:#x}")?,
        CommandError::Errno(code) => text!("{}", errno(Error::from_errno(code)))?,
    };
    let verb = match verbs_failed {
        true => "",
        false => ", and yet every destroy returned 0",
    };
    let (objects, rounds) = summary.work(0..summary.intervals.len());
    let noun = summary.noun();
    let finding = Finding::new(
        Kind::Icm,
        format_args!(
            "the firmware refused {name} with {answer} for {count} of {objects} {noun}s{verb}; \
             the adapter keeps what it was to release"
        ),
    )?;
    let facts = record! {
        "firmware_command": name,
        "answer": answer,
        "refused": count,
        "per_object": Fraction(count, objects),
        "per_round": Fraction(count, rounds),
    }?;
    let stack = release.stack().map(|it| stack::symbols(&it)).transpose()?;
    Ok(finding
        .with_facts(facts)
        .with_stack(stack.unwrap_or_default()))
}
