// SPDX-License-Identifier: GPL-2.0

//! How the repetitions ended, and what that means for the report. The module cannot see it.

use super::Workload;
use crate::report::{Refusal, Report, Run, Verdict};
use nix::{errno::Errno, sys::signal::Signal};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, io, iter, os::unix::process::ExitStatusExt, process::ExitStatus};

/// The `program` of a run.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Tally {
    pub argv: Vec<String>,
    /// Those that ended by themselves.
    pub repetitions: u64,
    /// How many of them had a failure injected, and so could end in any way.
    pub injected: u64,
    /// How many of the others failed in each way, such as `exit status 1`.
    pub failures: BTreeMap<String, u64>,
    /// Whether one more was ended with the track.
    #[serde(rename = "cut_short")]
    pub was_cut_short: bool,
}

impl Tally {
    pub(super) fn new(workload: &Workload) -> Self {
        let argv = iter::once(&workload.program).chain(&workload.args);
        Self {
            argv: argv.map(|arg| arg.to_string_lossy().into()).collect(),
            ..Self::default()
        }
    }

    pub(super) fn count(&mut self, status: ExitStatus) {
        self.repetitions += 1;
        let failure = match (status.code(), status.signal().map(Signal::try_from)) {
            (Some(0), _) => return,
            (Some(code), _) => format!("exit status {code}"),
            (None, Some(Ok(signal))) => signal.to_string(),
            (None, _) => status.to_string(),
        };
        *self.failures.entry(failure).or_default() += 1;
    }

    pub(super) fn count_injected(&mut self) {
        self.repetitions += 1;
        self.injected += 1;
    }

    fn failed(&self) -> u64 {
        let counts = self.failures.values();
        counts.fold(0, |sum, &count| sum.saturating_add(count))
    }

    /// Returns the counts in words, as in `8, of which 2 failed (exit status 1)`.
    pub fn describe(&self) -> String {
        let ways = self.failures.iter().map(|(way, count)| {
            if self.failures.len() == 1 {
                way.clone()
            } else {
                format!("{count} with {way}")
            }
        });
        let mut text = self.repetitions.to_string();
        if self.failed() > 0 {
            let ways = ways.collect::<Vec<_>>().join(", ");
            text += &format!(", of which {} failed ({ways})", self.failed());
        }
        if self.injected > 0 {
            text += &format!(", {} with an injected failure", self.injected);
        }
        if self.was_cut_short {
            text += ", and one that was ended with the track";
        }
        text
    }

    fn has_run(&self) -> bool {
        self.repetitions > 0 || self.was_cut_short
    }

    /// Says why a pass would vouch for work that may not have been done.
    fn doubt(&self, workload: &Workload) -> Option<String> {
        if !self.has_run() {
            return Some("the program never ran".into());
        }
        // A few successes will not do: the first repetition, above all, counts as warm-up.
        let has_mostly_failed = self.failed() > self.repetitions / 2;
        (has_mostly_failed && !workload.ignores_failure).then(|| {
            format!(
                "the program failed in {} of {} repetitions, so it may not have done its work; \
                 if that is expected, give --ignore-failure",
                self.failed(),
                self.repetitions
            )
        })
    }

    /// Adds this to the `report` of the track, with the `error` that ended the repetitions.
    pub(super) fn add_to(
        self,
        report: &mut Report,
        workload: &Workload,
        error: Option<anyhow::Error>,
    ) {
        let mut doubt = self.doubt(workload);
        if let Some(error) = error {
            let os_error = error.downcast_ref().and_then(io::Error::raw_os_error);
            let errno = os_error.map_or(Errno::EINVAL, Errno::from_raw);
            (report.errors).push(Refusal::new(format!("{errno:?}"), format!("{error:#}")));
            doubt = Some("the program could not be repeated to the end".into());
            // Like a refused command, this has only a reason.
            if !self.has_run() && report.findings.is_empty() {
                report.runs.clear();
            }
        }
        for finding in &mut report.findings {
            finding.argv.clone_from(&self.argv);
        }
        if let Some(run) = report.runs.first_mut() {
            doubt.into_iter().for_each(|doubt| cast_doubt(run, doubt));
            run.program = Some(self);
        }
        report.recount();
    }
}

fn cast_doubt(run: &mut Run, doubt: String) {
    match run.verdict {
        Verdict::Pass => {
            run.verdict = Verdict::Inconclusive;
            run.reason = Some(doubt);
        }
        Verdict::Fail if run.why_incomplete().is_none() => {
            run.facts.insert("inconclusive".into(), doubt.into());
        }
        Verdict::Skip => (),
        _ => run.notes.insert(0, doubt),
    }
}
