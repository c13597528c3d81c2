// SPDX-License-Identifier: GPL-2.0

//! The group `user` of `check`, whose cases a child process runs under a track.
//!
//! The module parses the command and admits each case as it does any other. It then reports the
//! case as skipped, with a fact that says how to run it, and this replaces those runs. That
//! can be minutes earlier, so the module is asked again before each track.
//!
//! The cases share one track, since most have nothing to find. Only if that finds something does
//! each get a track of its own.

mod case;
mod child;
pub mod limits;
mod repeat;
#[cfg(test)]
mod tests;

pub use child::ARGUMENT;

use crate::{
    device::{Device, Interrupts},
    progress,
    report::{Finding, Refusal, Report, Run, Verdict},
    track::ActiveTrack,
};
use anyhow::{Context, Result};
use case::Case;
use child::Child;
use repeat::Abort;
use std::{fs, sync::Arc};

/// How many cases may hang. Each further one would take as long, and add nothing.
const MAX_HUNG_CASES: u32 = 2;

/// What has come of one track.
struct Tracked {
    report: Report,
    /// The index of the case that ended it early, if one did.
    abort: Option<(usize, Abort)>,
}

/// Runs the cases that `report` leaves to a process, and puts their results in it.
pub fn complete(report: &mut Report) -> Result<()> {
    if !report.runs.iter().any(Case::is_delegated) {
        return Ok(());
    }
    let interrupts = Interrupts::catch()?;
    let has_signal = || interrupts.has_come();
    complete_with(report, &has_signal, &ask, |cases| track(cases, &interrupts));
    Ok(())
}

/// Returns the module's answer to `line`.
fn ask(line: &str) -> Result<Report> {
    let device = Device::open()?;
    device.result_of(device.write(line))
}

/// Repeats `cases` under one track.
fn track(cases: &mut [&mut Case], interrupts: &Interrupts) -> Result<Tracked> {
    let first = cases.first().context("there is no case to run")?;
    let mut line = format!("{} format=json", first.track);
    if first.assignment.target.injects {
        // By default, a track would also fail the other commands of the caller's script.
        line += &format!(" pid={}", std::process::id());
    }
    let title = match cases.len() {
        1 => first.name.clone(),
        _ => format!("check user on {}", first.assignment.target.device),
    };
    let device = Arc::new(Device::open()?);
    let read = || {
        let mut report = device.read().ok()?;
        let tracks = report.runs.iter_mut().filter(|run| run.is_track());
        tracks.for_each(|run| run.name.clone_from(&title));
        Some(report)
    };
    let (abort, written) = progress::show_during("check", read, |_| {
        let track = ActiveTrack::start(&device, &line, interrupts.signal())?;
        let abort = repeat::repeat(cases, &track, &Child::of_program);
        anyhow::Ok((abort, track.end()?))
    })?;
    Ok(Tracked {
        report: device.result_of(written)?,
        abort: abort?,
    })
}

fn complete_with(
    report: &mut Report,
    has_signal: &dyn Fn() -> bool,
    ask: &dyn Fn(&str) -> Result<Report>,
    track: impl FnMut(&mut [&mut Case]) -> Result<Tracked>,
) {
    let was_cut_short = report.was_cut_short();
    let runs = report.runs.iter_mut().enumerate();
    let mut cases: Vec<_> = runs
        .filter_map(|(index, run)| Case::take(index, run))
        .collect();
    let mut group = Group {
        reported: report.findings.clone(),
        report,
        has_signal,
        ask,
        track,
        is_stopped: was_cut_short,
        hung_cases: 0,
    };
    // Those of one command on one device can share a track.
    for batch in cases.chunk_by_mut(|one, next| one.track == next.track) {
        group.judge(batch.iter_mut().collect());
    }
    if group.is_cut_short() && !was_cut_short {
        let message = "the cases of the group user were stopped or interrupted".into();
        report.errors.push(Refusal::new("EINTR".into(), message));
    }
    cases.into_iter().for_each(|case| case.finish(report));
    report.recount();
}

struct Group<'a, T> {
    report: &'a mut Report,
    has_signal: &'a dyn Fn() -> bool,
    ask: &'a dyn Fn(&str) -> Result<Report>,
    track: T,
    /// Whether one of the module's runs was cut short, as by `stop`.
    is_stopped: bool,
    /// The findings of the module's cases, and of the tracks so far.
    reported: Vec<Finding>,
    hung_cases: u32,
}

impl<T: FnMut(&mut [&mut Case]) -> Result<Tracked>> Group<'_, T> {
    fn is_cut_short(&self) -> bool {
        self.is_stopped || (self.has_signal)()
    }

    /// Tells whether `case` may run now. If not, it records why.
    fn admits(&mut self, case: &mut Case) -> bool {
        let reason = if self.is_cut_short() {
            "not run, since the check was cut short"
        } else if self.hung_cases >= MAX_HUNG_CASES {
            "not run, since two cases have stalled"
        } else {
            let answer = (self.ask)(&case.question());
            self.is_stopped |= answer.as_ref().is_ok_and(Report::was_cut_short);
            return case.readmit(answer);
        };
        case.doubt(reason.into());
        false
    }

    fn judge(&mut self, mut cases: Vec<&mut Case>) {
        loop {
            cases.retain_mut(|case| self.admits(case));
            if cases.is_empty() {
                return;
            }
            if self.is_cut_short() {
                // That came while the module was asked. The next turn ends the other cases too.
                continue;
            }
            let Tracked { mut report, abort } = match (self.track)(&mut cases) {
                Ok(tracked) => tracked,
                Err(error) => {
                    return cases
                        .into_iter()
                        .for_each(|case| case.doubt(format!("{error:#}")))
                }
            };
            self.report.add_coverage(&report);
            // In these two ways, it is the program that stops a track.
            let was_abandoned = abort.is_some() || cases.iter().all(|case| case.is_skipped());
            self.is_stopped |= !was_abandoned && report.runs.iter().any(Run::was_stopped);
            let Some((index, abort)) = abort.filter(|(index, _)| *index < cases.len()) else {
                return self.attribute(cases, report);
            };
            // What the process has left behind says nothing of the other cases, which start again.
            self.hung_cases += u32::from(matches!(abort, Abort::Hung(_)));
            report
                .findings
                .retain(|finding| finding.kind == "kernel-warning");
            cases.remove(index).abort(abort, report);
        }
    }

    /// Gives `cases` the result of a track that has repeated them together.
    fn attribute(&mut self, mut cases: Vec<&mut Case>, mut track: Report) {
        cases.retain(|case| !case.is_skipped());
        let (foreign, mut findings): (Vec<_>, Vec<_>) =
            track.findings.drain(..).partition(is_foreign_growth);
        let run = track.runs.first();
        let doubt = match (track.errors.first(), foreign.first(), run) {
            (Some(error), ..) => Some(format!("the ledgers could not be kept: {}", error.text())),
            (_, Some(growth), _) => Some(format!(
                "another consumer can hide a leak: {}",
                growth.summary
            )),
            (.., Some(run)) if run.verdict == Verdict::Pass => None,
            (.., Some(run)) if run.verdict == Verdict::Fail => run.why_incomplete(),
            _ => Some(
                run.and_then(|run| run.reason.clone())
                    .unwrap_or("the track has no verdict".into()),
            ),
        };
        let mut known_leak = findings
            .iter()
            .find_map(|finding| self.earlier_leak(finding));
        findings.retain(|finding| self.earlier_leak(finding).is_none());

        let is_shared = cases.len() > 1;
        let names: Vec<_> = cases
            .iter()
            .map(|case| case.assignment.case.clone())
            .collect();
        for case in &mut cases {
            if is_shared && !findings.is_empty() {
                self.judge(vec![case]);
                let count = findings.len();
                findings
                    .retain(|finding| !case.findings.iter().any(|own| is_same_fault(finding, own)));
                known_leak = known_leak.or((findings.len() < count).then(|| case.name.clone()));
                continue;
            }
            case.judged_by(run, doubt.clone(), known_leak.clone());
        }
        // What no case shows alone takes all of them to repeat.
        if let Some(first) = cases.first_mut() {
            for finding in findings {
                first.adopt(finding, &names.join(","));
                self.reported.extend(first.findings.last().cloned());
            }
        }
    }

    /// Returns the name of the run that has reported the same leak.
    fn earlier_leak(&self, leak: &Finding) -> Option<String> {
        let is_leak = leak.fact("function").or(leak.fact("counter")).is_some();
        let mut earlier = self.reported.iter().filter(|_| is_leak);
        let same = earlier.find(|finding| is_same_fault(leak, finding));
        same.map(|finding| finding.run.clone())
    }
}

fn is_same_fault(one: &Finding, other: &Finding) -> bool {
    let agrees_on = |key| one.fact(key) == other.fact(key);
    one.kind == other.kind && ["function", "counter", "object"].into_iter().all(agrees_on)
}

/// Tells whether `finding` is of the objects of another program, which a track also sees.
fn is_foreign_growth(finding: &Finding) -> bool {
    let name = fs::read_to_string("/proc/self/comm").unwrap_or_default();
    finding.kind == "growth"
        && finding
            .fact("owner")
            .is_none_or(|owner| owner != name.trim_end())
}
