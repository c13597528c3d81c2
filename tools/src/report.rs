// SPDX-License-Identifier: GPL-2.0

//! A JSON report of version 1, as `Documentation/reports.rst` describes it.
//!
//! Only the fields that the program acts on have names here. The others are kept as they came.

use crate::{baseline::Comparison, source::Inlined, track::Tally};
use anyhow::{bail, Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use std::{fmt, fs::File, io::BufReader, path::Path};

const VERSION: u64 = 1;

/// Fields by name, in the order of the report.
pub type Facts = Map<String, Value>;

/// The result of a run or a report. A later variant outranks an earlier one.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Skip,
    Pass,
    Inconclusive,
    Error,
    Fail,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Deserialize, Serialize)]
pub struct Report {
    version: u64,
    /// The module's verdict, which a baseline does not change.
    verdict: Verdict,
    #[serde(flatten)]
    pub facts: Facts,
    pub findings: Vec<Finding>,
    #[serde(default)]
    pub errors: Vec<Refusal>,
    pub runs: Vec<Run>,
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    pub baseline: Option<Comparison>,
}

#[derive(Deserialize, Serialize)]
pub struct Run {
    /// The host, in a report that `samples/cluster.py` has merged.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    pub name: String,
    #[serde(default)]
    pub command: String,
    pub verdict: Verdict,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// What a track has repeated.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub program: Option<Tally>,
    #[serde(flatten)]
    pub facts: Facts,
    #[serde(default)]
    pub notes: Vec<String>,
    /// Whether it passed in the baseline, and now meets a leak that the baseline has elsewhere.
    #[serde(skip)]
    pub has_gained_known_leak: bool,
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Finding {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    pub kind: String,
    pub summary: String,
    #[serde(default)]
    pub stack: Vec<String>,
    /// `file:line` for each frame of the stack. Empty if no frame has one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub source: Vec<Option<String>>,
    /// The calls that the compiler has folded into those frames.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inlined: Vec<Inlined>,
    #[serde(flatten)]
    pub facts: Facts,
    /// The name of its run.
    #[serde(default)]
    pub run: String,
    #[serde(default)]
    pub command: String,
    /// The program that its track repeated, with the arguments.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub argv: Vec<String>,
    /// Whether the baseline has it too, if there is a baseline.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub known: Option<bool>,
}

/// A write that was refused or cut short.
#[derive(Deserialize, Serialize)]
pub struct Refusal {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub errno: Option<String>,
    pub message: String,
    #[serde(flatten)]
    facts: Facts,
}

impl Report {
    /// Reads a saved report.
    pub fn load(path: &Path) -> Result<Self> {
        let name = path.display();
        let file = File::open(path).with_context(|| format!("cannot open {name}"))?;
        let value = serde_json::from_reader(BufReader::new(file)).with_context(|| {
            format!("{name} is no JSON report, as --json and format=json give one")
        })?;
        Self::from_value(value).with_context(|| format!("cannot use {name}"))
    }

    /// Takes a report as the module or this program wrote it.
    pub fn from_value(value: Value) -> Result<Self> {
        match value.get("version") {
            Some(version) if *version == VERSION => (),
            Some(version) => bail!("it is of version {version}, and this program reads {VERSION}"),
            None => bail!("it is no report of rdmastress, since it has no version"),
        }
        let mut report: Self = serde_json::from_value(value).context("it is malformed")?;
        // These were relative to the baseline of another day.
        report.facts.shift_remove("baseline");
        for finding in &mut report.findings {
            finding.known = None;
        }
        Ok(report)
    }

    /// Brings `verdict` and `totals` up to date, after a run was changed or an error added.
    pub fn recount(&mut self) {
        use Verdict::{Fail, Inconclusive, Pass, Skip};

        self.verdict = self.final_verdict();
        let counts = [Pass, Fail, Inconclusive, Skip];
        let counts = counts.map(|verdict| (verdict.to_string(), self.count(verdict).into()));
        if let Some(Value::Object(totals)) = self.facts.get_mut("totals") {
            totals.extend(counts);
        }
    }

    /// Counts as reached the functions that `other` has reached, in the modules that this covers.
    pub fn add_coverage(&mut self, other: &Self) {
        let Some(Value::Object(modules)) = self.facts.get_mut("coverage") else {
            return;
        };
        for (name, module) in modules {
            let more = other
                .facts
                .get("coverage")
                .and_then(|modules| modules.get(name));
            let more = more.filter(|more| more.get("functions") == module.get("functions"));
            let still_missed = more.and_then(|more| more.get("missed")?.as_array());
            let missed = module.get_mut("missed").and_then(Value::as_array_mut);
            let Some((missed, still_missed)) = missed.zip(still_missed) else {
                continue;
            };
            let before = missed.len();
            // Static functions can share a name, so each entry is matched once.
            let mut unmatched: Vec<_> = still_missed.iter().collect();
            missed.retain(|function| {
                let index = unmatched.iter().position(|other| *other == function);
                index.map(|index| unmatched.swap_remove(index)).is_some()
            });
            let gained = (before - missed.len()) as u64;
            if let Some(reached) = module.get_mut("reached") {
                *reached = reached.as_u64().unwrap_or(0).saturating_add(gained).into();
            }
        }
    }

    /// Returns the verdict that decides the exit status.
    ///
    /// Only a failed run whose findings are all known counts for less than the module said. A
    /// saved file may have been edited, so the verdict is never milder than its contents.
    pub fn final_verdict(&self) -> Verdict {
        let runs = self.runs.iter().map(|run| self.final_verdict_of(run));
        let errors = self.errors.iter().map(|_| Verdict::Error);
        let findings = self.new_findings().map(|_| Verdict::Fail);
        let is_derived = self.verdict == Verdict::Fail && self.count(Verdict::Fail) > 0;
        let stated = (!is_derived).then_some(self.verdict);
        let verdicts = runs.chain(errors).chain(findings).chain(stated);
        verdicts.max().unwrap_or(self.verdict)
    }

    /// Returns the verdict of `run` once its known findings are set aside.
    pub fn final_verdict_of(&self, run: &Run) -> Verdict {
        let mut findings = self.findings_of(run).peekable();
        let is_known = findings.peek().is_some() && findings.all(Finding::is_known);
        if run.has_gained_known_leak {
            Verdict::Inconclusive
        } else if run.verdict != Verdict::Fail || !is_known {
            run.verdict
        } else if run.why_incomplete().is_some() {
            Verdict::Inconclusive
        } else {
            Verdict::Pass
        }
    }

    /// Tells whether the errors ended runs that had begun, and did not refuse a command.
    pub fn was_cut_short(&self) -> bool {
        let ended_a_run = |error: &Refusal| match error.errno.as_deref() {
            Some("EINTR") => true,
            Some("ENODEV") => !self.runs.is_empty(),
            _ => false,
        };
        !self.errors.is_empty() && self.errors.iter().all(ended_a_run)
    }

    /// Tells whether this is the progress of a run, and not its result.
    pub fn is_progress(&self) -> bool {
        self.runs.iter().any(Run::is_running)
    }

    /// Tells whether the module was 0.2.2 or older. Its summaries had other words.
    pub fn predates_0_3(&self) -> bool {
        !self.facts.contains_key("totals")
    }

    /// Returns how many runs the module gave `verdict`.
    pub fn count(&self, verdict: Verdict) -> usize {
        let runs = self.runs.iter();
        runs.filter(|run| run.verdict == verdict).count()
    }

    /// Returns the findings that no baseline has.
    pub fn new_findings(&self) -> impl Iterator<Item = &Finding> {
        self.findings.iter().filter(|finding| !finding.is_known())
    }

    pub fn findings_of<'a>(&'a self, run: &'a Run) -> impl Iterator<Item = &'a Finding> {
        self.findings.iter().filter(|finding| finding.is_from(run))
    }
}

impl Run {
    /// Returns the name, with the host if there is one.
    pub fn title(&self) -> String {
        on_node(&self.name, self.node.as_deref())
    }

    /// Returns the first word of the name, such as `check`.
    pub fn command_name(&self) -> &str {
        self.name.split(' ').next().unwrap_or_default()
    }

    /// Returns one of the facts about the device, such as `driver`.
    pub fn device_fact(&self, key: &str) -> Option<&str> {
        self.facts.get("device")?.get(key)?.as_str()
    }

    /// Returns the run that has the finding for a leak which made the module skip this one.
    pub fn leak_reported_in(&self) -> Option<&str> {
        let name = self.facts.get("leak_reported_in")?.as_str();
        name.filter(|_| self.verdict == Verdict::Skip)
    }

    pub fn is_track(&self) -> bool {
        self.command_name() == "track"
    }

    /// Returns the program that it repeated with its arguments, or else nothing.
    pub fn argv(&self) -> &[String] {
        self.program.as_ref().map_or(&[], |program| &program.argv)
    }

    pub fn is_running(&self) -> bool {
        self.facts.get("running") == Some(&Value::Bool(true))
    }

    /// Tells whether it is a track that was stopped before its verdict was settled.
    pub fn was_stopped(&self) -> bool {
        self.facts.get("stopped") == Some(&Value::Bool(true))
    }

    /// Says why a failed run may have faults beside the findings that it lists.
    pub fn why_incomplete(&self) -> Option<String> {
        let doubt = self.facts.get("inconclusive").and_then(Value::as_str);
        let unlisted = self.facts.get("unlisted_findings").and_then(Value::as_u64);
        let unlisted = unlisted.filter(|&count| count > 0);
        doubt.map(str::to_owned).or_else(|| {
            unlisted.map(|count| format!("it has {count} more findings than the report lists"))
        })
    }
}

impl Finding {
    pub fn is_known(&self) -> bool {
        self.known == Some(true)
    }

    /// Tells whether it names `run`. The runs of one write can share a name, but one that has
    /// not failed has no findings.
    pub fn is_from(&self, run: &Run) -> bool {
        run.verdict == Verdict::Fail && self.run == run.name && self.node == run.node
    }

    /// Returns the title of its run.
    pub fn title(&self) -> String {
        on_node(&self.run, self.node.as_deref())
    }

    /// Returns a fact, unless it is absent or was not measured.
    pub fn fact(&self, key: &str) -> Option<&Value> {
        self.facts.get(key).filter(|value| !value.is_null())
    }
}

impl Refusal {
    pub fn new(errno: String, message: String) -> Self {
        Self {
            node: None,
            errno: Some(errno),
            message,
            facts: Facts::new(),
        }
    }

    /// Returns the message without the number of its line, if that is the first.
    pub fn text(&self) -> &str {
        let text = self.message.strip_prefix("line 1: ");
        text.unwrap_or(&self.message)
    }

    /// Returns the errno, with the host if there is one.
    pub fn title(&self) -> String {
        let errno = self.errno.as_deref().unwrap_or("no report");
        on_node(errno, self.node.as_deref())
    }
}

fn on_node(name: &str, node: Option<&str>) -> String {
    node.map_or_else(|| name.to_owned(), |node| format!("{name} of {node}"))
}
