// SPDX-License-Identifier: GPL-2.0

//! What is known of one case, and the run that it becomes.

use super::repeat::Abort;
use crate::report::{Facts, Finding, Report, Run, Verdict};
use anyhow::{bail, Context, Result};
use rdmastress_user::protocol::{Assignment, Counts, Event, Fault, Target};
use serde::Deserialize;
use serde_json::json;
use std::collections::BTreeSet;

/// The fact by which the module leaves a case to a process.
const DELEGATION: &str = "for_process";
/// The most findings of a case's trials.
const MAX_FINDINGS: usize = 8;
/// The facts of a track that its cases repeat.
const TRACK_FACTS: [&str; 4] = ["ledgers", "marks", "injection", "quirks"];

#[derive(Deserialize)]
struct Delegation {
    case: String,
    track: String,
    #[serde(flatten)]
    target: Target,
}

#[derive(Default)]
pub struct Case {
    /// Its place among the runs of the report.
    index: usize,
    pub name: String,
    command: String,
    /// The command that keeps its ledgers.
    pub track: String,
    pub assignment: Assignment,
    /// The number and the title of the trial that began last.
    trial: Option<(u32, String)>,
    /// Those of the first repetition.
    counts: Option<Counts>,
    /// The trials that were unsupported in it.
    unsupported: BTreeSet<u32>,
    /// How many trials the latest repetition has run.
    repeated: u32,
    pub findings: Vec<Finding>,
    unlisted: u64,
    doubts: Vec<String>,
    skip_reason: Option<String>,
    /// What a track has said of it. It cannot pass without that.
    track_facts: Option<Facts>,
    notes: Vec<String>,
    known_leak: Option<String>,
}

impl Case {
    pub fn is_delegated(run: &Run) -> bool {
        run.verdict == Verdict::Skip && run.facts.contains_key(DELEGATION)
    }

    /// Takes over `run`, if the module has left it to a process.
    pub fn take(index: usize, run: &mut Run) -> Option<Self> {
        let fact = Self::is_delegated(run).then(|| run.facts.shift_remove(DELEGATION))??;
        run.verdict = Verdict::Inconclusive;
        run.reason = Some("the module and the program are of different releases".into());
        let Delegation {
            case,
            track,
            target,
        } = serde_json::from_value(fact).ok()?;
        Some(Self {
            index,
            name: run.name.clone(),
            command: run.command.clone(),
            track,
            assignment: Assignment {
                case,
                target,
                ..Assignment::default()
            },
            ..Self::default()
        })
    }

    /// Returns the command that asks the module whether it may still run, and how.
    pub fn question(&self) -> String {
        let keys = [("coverage", "0"), ("format", "json")];
        let keys = keys.map(|(key, value)| (key, Some(value.to_owned())));
        self.command_with(&self.assignment.case, &keys)
    }

    /// Takes the answer to [`Self::question`], and tells whether it may run.
    pub fn readmit(&mut self, answer: Result<Report>) -> bool {
        let run = answer.and_then(|mut report| match report.errors.first() {
            Some(error) => bail!("{}", error.text()),
            None => report.runs.pop().context("the module has reported no run"),
        });
        let mut run = match run {
            Ok(run) => run,
            Err(error) => {
                self.doubt(format!("it could not be admitted again: {error:#}"));
                return false;
            }
        };
        if let Some(fresh) = Self::take(0, &mut run) {
            // A consumer that the module saw earlier may come back.
            let was_allowed = self.assignment.target.may_misuse;
            self.assignment.target = fresh.assignment.target;
            self.assignment.target.may_misuse &= was_allowed;
            return true;
        }
        let reason = run
            .reason
            .unwrap_or("the module no longer admits it".into());
        match run.verdict {
            Verdict::Skip => self.record(Event::Skipped(reason)),
            _ => self.doubt(reason),
        }
        false
    }

    /// Tells whether repeating it would run nothing.
    pub fn is_skipped(&self) -> bool {
        self.skip_reason.is_some() || self.counts.is_some_and(|counts| counts.run == 0)
    }

    /// Records why it cannot pass.
    pub fn doubt(&mut self, reason: String) {
        if !self.doubts.contains(&reason) && self.doubts.len() < MAX_FINDINGS {
            self.doubts.push(reason);
        }
    }

    /// Notes which trial is under way, whatever becomes of its result.
    pub fn follow(&mut self, event: &Event) {
        match event {
            Event::Begin { trial, title } => self.trial = Some((*trial, title.clone())),
            Event::Done(_) => self.trial = None,
            _ => (),
        }
    }

    /// Tells whether `event` fits a repetition that does all that the first one did.
    pub fn is_as_at_first(&self, event: &Event) -> bool {
        let retired = self.assignment.retired.len();
        match event {
            Event::Done(counts) => self
                .counts
                .is_none_or(|first| counts.run as usize + retired >= first.run as usize),
            Event::Unsupported { trial, .. } => self.unsupported.contains(trial),
            _ => matches!(event, Event::Begin { .. } | Event::Progress),
        }
    }

    pub fn record(&mut self, event: Event) {
        match event {
            Event::Failed { trial, fault } => {
                self.assignment.retired.insert(trial);
                match fault {
                    Some(fault) if self.findings.len() < MAX_FINDINGS => {
                        self.find(fault, Some(trial).filter(|&trial| trial > 0))
                    }
                    Some(_) => self.unlisted += 1,
                    None => (),
                }
            }
            Event::Inconclusive {
                trial: Some(trial),
                reason,
            } => {
                self.assignment.retired.insert(trial);
                self.doubt(format!("trial {trial}: {reason}"));
            }
            Event::Inconclusive {
                trial: None,
                reason,
            } => self.doubt(reason),
            Event::Unsupported { trial, .. } if self.counts.is_none() => {
                self.unsupported.insert(trial);
            }
            Event::Unsupported { trial, title } if !self.unsupported.contains(&trial) => {
                self.assignment.retired.insert(trial);
                self.doubt(format!(
                    "trial {trial}: {title}: it worked at first, and was later refused"
                ));
            }
            Event::Skipped(reason) if self.counts.is_none() => self.skip_reason = Some(reason),
            Event::Skipped(reason) => self.doubt(format!("it could not be repeated: {reason}")),
            Event::Done(counts) => {
                let first = self.counts.get_or_insert(counts).last;
                if counts.last != first {
                    self.doubt(format!(
                        "it had {first} trials at first, and later {}",
                        counts.last
                    ));
                }
                self.repeated = counts.run;
                self.assignment.is_repeat = true;
            }
            _ => (),
        }
    }

    /// Returns the command with `only` for its cases, and with the keys of `more`.
    fn command_with(&self, only: &str, more: &[(&str, Option<String>)]) -> String {
        let given = || {
            more.iter()
                .filter_map(|(key, value)| Some((*key, value.as_ref()?)))
        };
        let is_replaced = |word: &str| {
            word.split_once('=')
                .is_some_and(|(name, _)| name == "only" || given().any(|(key, _)| key == name))
        };
        let mut words = vec![format!("check only={only}")];
        words.extend(given().map(|(key, value)| format!("{key}={value}")));
        words.extend(
            self.command
                .split(' ')
                .skip(1)
                .filter(|word| !is_replaced(word))
                .map(str::to_owned),
        );
        words.join(" ")
    }

    /// Makes a finding of a track one of this case. It takes the cases in `only` to repeat it.
    pub fn adopt(&mut self, finding: Finding, only: &str) {
        // These name the injected failure that it takes.
        let keys = ["site", "call"].map(|key| {
            let mut words = finding
                .command
                .split(' ')
                .filter_map(|word| word.split_once('='));
            (
                key,
                words
                    .find(|(name, _)| *name == key)
                    .map(|(_, value)| value.to_owned()),
            )
        });
        let command = self.command_with(only, &keys);
        self.findings.push(Finding {
            run: self.name.clone(),
            command,
            ..finding
        });
    }

    fn push(&mut self, mut finding: Finding, trial: Option<u32>, steps: Option<u64>) {
        finding
            .facts
            .extend(trial.map(|trial| ("trial".into(), trial.into())));
        let keys = [
            ("trial", trial.map(|trial| trial.to_string())),
            ("steps", steps.map(|steps| format!("{steps:#x}"))),
        ];
        finding.run.clone_from(&self.name);
        finding.command = self.command_with(&self.assignment.case, &keys);
        self.findings.push(finding);
    }

    fn find(
        &mut self,
        Fault {
            kind,
            summary,
            facts,
            steps,
        }: Fault,
        trial: Option<u32>,
    ) {
        self.push(
            Finding {
                kind,
                summary,
                facts,
                ..Finding::default()
            },
            trial,
            steps,
        );
    }

    /// Says where the process was when it was last heard of.
    pub fn place(&self) -> String {
        match &self.trial {
            Some((trial, title)) => format!("trial {trial} ({title})"),
            None => "the work around its trials".into(),
        }
    }

    /// Ends the case, whose process has not come to its end. `track` has the kernel's warnings.
    pub fn abort(&mut self, abort: Abort, track: Report) {
        let place = self.place();
        let trial = self.trial.as_ref().map(|(trial, _)| *trial);
        let is_explained = !track.findings.is_empty();
        for mut warning in track.findings {
            warning.summary = format!("{place}: {}", warning.summary);
            self.push(warning, trial, None);
        }
        self.judged_by(track.runs.first(), None, None);
        let reason = match abort {
            Abort::Warned if is_explained => {
                format!("it was ended by the kernel's warning in {place}")
            }
            Abort::Warned => format!(
                "the kernel warned during {place}, with no sign that this caused it; see dmesg"
            ),
            Abort::Died(how) => format!("its process ended with {how} in {place}"),
            Abort::Hung(hang) => {
                let summary = format!("{place}: the process did not go on for {} s", hang.seconds);
                let facts = Facts::from_iter([("seconds".into(), hang.seconds.into())]);
                self.push(
                    Finding {
                        kind: "stall".into(),
                        summary,
                        stack: hang.stack,
                        facts,
                        ..Finding::default()
                    },
                    trial,
                    None,
                );
                self.notes.extend(
                    hang.survivor
                        .map(|pid| format!("process {pid} has outlived SIGKILL")),
                );
                format!("its process hung in {place}")
            }
        };
        self.doubt(reason);
    }

    /// Records that `track` has kept the ledgers, and has no finding for this case.
    ///
    /// `known_leak` is the run that has the finding for a leak which the track saw too.
    pub fn judged_by(
        &mut self,
        track: Option<&Run>,
        doubt: Option<String>,
        known_leak: Option<String>,
    ) {
        doubt.into_iter().for_each(|doubt| self.doubt(doubt));
        self.known_leak = known_leak;
        self.track_facts = track.map(|track| {
            let facts = track
                .facts
                .iter()
                .filter(|(key, _)| TRACK_FACTS.contains(&key.as_str()));
            facts
                .map(|(key, value)| (key.clone(), value.clone()))
                .collect()
        });
        self.notes
            .extend(track.iter().flat_map(|track| track.notes.clone()));
    }

    /// Returns the verdict, with its reason, of a case that has no finding.
    fn verdict(&self) -> (Verdict, Option<String>) {
        let is_single = self.assignment.target.trial;
        let (verdict, reason) = match (
            self.doubts.first(),
            &self.skip_reason,
            self.counts,
            is_single,
        ) {
            (Some(doubt), ..) => (Verdict::Inconclusive, doubt.clone()),
            (_, Some(reason), ..) => (Verdict::Skip, reason.clone()),
            (
                ..,
                Some(Counts {
                    run: 0,
                    unsupported: 0,
                    last,
                    ..
                }),
                Some(trial),
            ) => (
                Verdict::Inconclusive,
                format!("there is no trial {trial}; the last is {last}"),
            ),
            (.., Some(Counts { run: 0, .. }), _) => (
                Verdict::Skip,
                "the device supports nothing that this case tests".into(),
            ),
            (.., Some(_), _) if self.track_facts.is_some() => match &self.known_leak {
                Some(run) => (
                    Verdict::Skip,
                    format!("it shares its track with the leak that {run} has found"),
                ),
                None => return (Verdict::Pass, None),
            },
            _ => (Verdict::Inconclusive, "the run did not finish".into()),
        };
        (verdict, Some(reason))
    }

    /// Puts the result in place of the module's run.
    pub fn finish(mut self, report: &mut Report) {
        let (verdict, reason) = self.verdict();
        let has_failed = !self.findings.is_empty();
        report.findings.append(&mut self.findings);
        let Some(run) = report.runs.get_mut(self.index) else {
            return;
        };
        run.facts.extend(self.track_facts.unwrap_or_default());
        if let Some(Counts {
            run: count,
            unsupported,
            ..
        }) = self.counts.filter(|_| self.skip_reason.is_none())
        {
            let failed = self.assignment.retired.len();
            let trials = json!({"run": count, "failed": failed, "unsupported": unsupported, "repeated": self.repeated});
            run.facts.insert("trials".into(), trials);
        }
        run.notes.append(&mut self.notes);
        if has_failed {
            run.verdict = Verdict::Fail;
            run.reason = None;
            run.facts.extend(
                self.doubts
                    .first()
                    .map(|doubt| ("inconclusive".into(), doubt.as_str().into())),
            );
            run.facts.extend(
                (self.unlisted > 0).then(|| ("unlisted_findings".into(), self.unlisted.into())),
            );
        } else {
            run.verdict = verdict;
            run.reason = reason;
            let known_leak = self.known_leak.filter(|_| verdict == Verdict::Skip);
            run.facts
                .extend(known_leak.map(|name| ("leak_reported_in".into(), name.into())));
        }
        run.notes
            .extend(self.doubts.into_iter().skip(usize::from(!has_failed)));
    }
}
