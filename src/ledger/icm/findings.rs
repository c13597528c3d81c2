// SPDX-License-Identifier: GPL-2.0

//! The facts, notes and findings of the ICM ledger.

use super::{
    activity::{IcmActivity, ReleaseRefusals},
    IcmLedger,
};
use crate::{
    drivers::internals::icm::{CounterUnit, IcmCounter},
    ledger::{
        analysis::{gauge::Gauge, Assessment},
        gauge_report::GaugeReport,
        known_leaks::LeakSource,
        ProvedLeak, RunSummary,
    },
    report::{record, Finding, Fraction, Kind, Run},
    trace::stack,
    util::text::Text,
};
use kernel::prelude::*;

const RECOVERY: &str = "reloading the driver should bring back what the adapter has kept";

/// Records the totals, and what the addresses did.
pub(super) fn report_totals(icm: &IcmLedger, summary: &RunSummary<'_>, run: &mut Run) -> Result {
    let totals = icm.totals();
    let facts = record! {
        "mapped": icm.if_visible(totals.mapped),
        "unmapped": icm.if_visible(totals.unmapped),
        "held": icm.if_visible(totals.held()),
        "fresh": icm.if_addressed(totals.fresh),
        "new_addresses": icm.if_addressed(totals.addresses),
        "refused_commands": icm.probe.activity.refused_commands(),
    };
    run.facts.set("icm", facts)?;

    if let Some(why) = icm.probe.decoder.why_hidden() {
        run.note(format_args!("ICM pages were not counted: {why}"))?;
    }
    if icm.counters.len() < icm.hooks.counters.len() && !summary.intervals.is_empty() {
        run.note("the firmware does not tell how much ICM is in use, only what it was lent")?;
    }
    if summary.state.tracked.is_some() {
        return Ok(());
    }
    if let Some(span) = icm.drift.latest_span() {
        let drift = summary.drift(span);
        run.note(format_args!("ICM addresses drifted: {drift}"))?;
    }
    let (objects, _) = summary.work(0..summary.intervals.len());
    let count = icm.drift.numbered();
    if count == 0 {
        Ok(())
    } else if icm.probe.decoder.round_robin_numbers() > Some(objects) {
        run.note(format_args!(
            "{count} new ICM addresses are in tables indexed by QP number, which the driver hands \
             out round-robin; the numbers were counted instead, and were not followed to the wrap"
        ))
    } else {
        run.note(format_args!(
            "{count} new ICM addresses followed the driver's round-robin QP numbers, until those \
             wrapped"
        ))
    }
}

/// Records a finding for each command with which the driver failed to release an object.
pub(super) fn report_refusals(
    activity: &IcmActivity,
    has_failed_destroys: bool,
    summary: &RunSummary<'_>,
    run: &mut Run,
) -> Result {
    for release in activity.refused_releases() {
        // An application may destroy objects in the wrong order, and then try again. What it really
        // loses shows in the counts.
        if summary.state.tracked.is_some() {
            run.note(format_args!(
                "the firmware refused {} {} times",
                release.name,
                release.count()
            ))?;
            continue;
        }
        summary.report_leak(
            ProvedLeak {
                name: &format_args!("firmware's refusal of {}", release.name),
                sources: &[LeakSource::Counter(release.name)],
                finding: refusal_finding(release, has_failed_destroys, summary)?,
                consequence: RECOVERY,
            },
            run,
        )?;
    }
    Ok(())
}

pub(super) fn report_findings(icm: &IcmLedger, summary: &RunSummary<'_>, run: &mut Run) -> Result {
    report_refusals(&icm.probe.activity, icm.has_failed_destroys, summary, run)?;
    if let missed @ 1.. = icm.missed_calls() {
        return run.mark_inconclusive(format_args!(
            "events were lost: the icm ledger missed at least {missed} calls"
        ));
    }

    // A leak of table entries is also a leak of the pages that hold them, and gets one finding: for
    // the pages if their growth is proved, and otherwise for the finer counter.
    let is_leaking = |gauge: &Gauge| gauge.judge(&summary.state) == Assessment::Fail;
    let occupies_pages = |counter: &IcmCounter| counter.unit != CounterUnit::Numbers;
    let leaks_pages = is_leaking(&icm.held);
    let leaks_contents = icm
        .judged_counters()
        .any(|(counter, gauge)| occupies_pages(counter) && is_leaking(gauge));
    if leaks_pages || !leaks_contents {
        report_gauge("icm_held", "ICM pages", &icm.held, summary, run)?;
    }
    for (counter, gauge) in icm.judged_counters() {
        if !(leaks_pages && occupies_pages(counter)) {
            report_gauge(counter.key, counter.noun, gauge, summary, run)?;
        }
    }

    // Drift needs no report of its own if leaked pages caused it, or if it ended in a refused
    // create, which the capacity finding describes.
    let is_explained = leaks_pages
        || summary
            .intervals
            .iter()
            .any(|interval| interval.refusal.is_some());
    let is_judged = !is_explained && summary.state.tracked.is_none();
    if !is_judged || icm.drift.judge(&summary.state, false) == Assessment::Pass {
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

fn report_gauge(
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

fn refusal_finding(
    release: &ReleaseRefusals,
    has_failed_destroys: bool,
    summary: &RunSummary<'_>,
) -> Result<Finding> {
    let name = release.name;
    let count = release.count();
    let answer = Text::of(release.answer())?;
    let verb = if has_failed_destroys {
        ""
    } else {
        ", and yet every destroy returned 0"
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
    let stack = release
        .stack()
        .map(|frames| stack::symbols(&frames))
        .transpose()?;
    Ok(finding
        .with_facts(facts)
        .with_stack(stack.unwrap_or_default()))
}
