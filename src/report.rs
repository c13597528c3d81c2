// SPDX-License-Identifier: GPL-2.0

//! What runs found, in one model that both writers print.

pub(crate) mod coverage;
mod json;
mod ktap;
pub(crate) mod latency;
mod summary;
mod value;

pub(crate) use value::{record, Fraction, Record, Value};

use crate::util::{
    error::DetailedError,
    text::{named, Text},
};
use core::fmt;
use coverage::Coverage;
use kernel::prelude::*;

named! {
    /// How a report is written.
    Format {
        /// The kernel's test output format, laid out for a person.
        Ktap = "ktap",
        /// One JSON object.
        Json = "json",
    }
}

named! {
    /// The result of a run or a report. A later variant outranks an earlier one.
    Verdict {
        /// The device can do none of what was asked.
        Skip = "skip",
        /// The work was done and nothing was found.
        Pass = "pass",
        /// The work could not be done, or could not be judged.
        Inconclusive = "inconclusive",
        /// A command was refused or cut short.
        Error = "error",
        /// There is at least one finding.
        Fail = "fail",
    }
}

named! {
    /// The kind of fault that a finding describes.
    Kind {
        /// Host memory that is never freed.
        Memory = "memory",
        /// A DMA allocation or mapping that is never undone.
        Dma = "dma",
        /// Adapter context memory that is never given back to the host.
        Icm = "icm",
        /// Object numbers that are never given back.
        Numbers = "numbers",
        /// A process or a module keeps creating objects, and destroys fewer.
        Growth = "growth",
        /// The device grants fewer objects than it did.
        Capacity = "capacity",
        /// A reference or a tracked resource that is never dropped.
        Reference = "reference",
        /// The device refuses a request, or a size that it advertises.
        Limit = "limit",
        /// A CQ had no room for a completion.
        Overrun = "overrun",
        /// A request never completes, or the event for its completion never comes.
        LostCompletion = "lost-completion",
        /// A message arrived damaged, or a request completed with an error.
        Data = "data",
        /// A verb broke its contract.
        Conformance = "conformance",
        /// A verb blocked, or its caller died.
        Stall = "stall",
        /// The kernel warned or oopsed.
        KernelWarning = "kernel-warning",
        /// A port, or its whole device, is out of service.
        Port = "port",
    }
}

/// One fault.
pub(crate) struct Finding {
    /// Its kind.
    pub(crate) kind: Kind,
    /// What happened and how much, in a sentence.
    pub(crate) summary: Text,
    /// The figures behind the summary.
    pub(crate) facts: Record,
    /// Where it happened, innermost frame first.
    pub(crate) stack: KVVec<Text>,
    /// The command line that repeats it, if there is a shorter one than its run's.
    pub(crate) command: Option<Text>,
}

impl Finding {
    /// Creates a finding with no figures and no stack.
    pub(crate) fn new(kind: Kind, summary: impl fmt::Display) -> Result<Self> {
        Ok(Self {
            kind,
            summary: Text::of(summary)?,
            facts: Record::default(),
            stack: KVVec::new(),
            command: None,
        })
    }

    /// Sets the figures.
    pub(crate) fn with_facts(self, facts: Record) -> Self {
        Self { facts, ..self }
    }

    /// Sets the stack.
    pub(crate) fn with_stack(self, stack: KVVec<Text>) -> Self {
        Self { stack, ..self }
    }

    /// Returns a copy.
    pub(crate) fn try_clone(&self) -> Result<Self> {
        Ok(Self {
            kind: self.kind,
            summary: Text::of(&self.summary)?,
            facts: self.facts.try_clone()?,
            stack: clone_texts(&self.stack)?,
            command: self.command.as_ref().map(Text::of).transpose()?,
        })
    }

    /// Returns the command line that repeats it, given its run.
    fn command_in<'a>(&'a self, run: &'a Run) -> &'a Text {
        self.command.as_ref().unwrap_or(&run.command)
    }
}

fn clone_texts(texts: &[Text]) -> Result<KVVec<Text>> {
    let mut copies = KVVec::new();
    for text in texts {
        copies.push(Text::of(text)?, GFP_KERNEL)?;
    }
    Ok(copies)
}

/// The result of one command on one device.
///
/// The verdict is derived. It stays inconclusive until [`Run::finish`]. A finding or a reason to be
/// inconclusive counts even when there is no memory to describe it, so no error path can end in a
/// pass.
#[derive(Default)]
pub(crate) struct Run {
    /// A short name for the result line.
    pub(crate) title: Text,
    /// The command line that repeats this run.
    pub(crate) command: Text,
    /// Everything that was measured.
    pub(crate) facts: Record,
    /// Whether KTAP leaves out its facts if it passes, since a similar run has just shown them.
    pub(crate) is_brief: bool,
    /// The functions that ran. [`Report::add`] moves this into the report.
    pub(crate) coverage: Coverage,
    findings: KVVec<Finding>,
    notes: KVVec<Text>,
    state: Option<Verdict>,
    /// Why it is skipped or inconclusive.
    reason: Text,
    /// Whether it would be inconclusive if it had no finding.
    is_incomplete: bool,
    /// How many findings were left out of `findings`.
    unlisted_findings: u64,
}

impl Run {
    /// Creates a run that has not finished.
    pub(crate) fn new(title: impl fmt::Display, command: impl fmt::Display) -> Result<Self> {
        Ok(Self {
            title: Text::of(title)?,
            command: Text::of(command)?,
            ..Self::default()
        })
    }

    /// Returns a copy.
    pub(crate) fn try_clone(&self) -> Result<Self> {
        let mut findings = KVVec::new();
        for finding in &self.findings {
            findings.push(finding.try_clone()?, GFP_KERNEL)?;
        }
        Ok(Self {
            title: Text::of(&self.title)?,
            command: Text::of(&self.command)?,
            facts: self.facts.try_clone()?,
            coverage: self.coverage.try_clone()?,
            findings,
            notes: clone_texts(&self.notes)?,
            reason: Text::of(&self.reason)?,
            ..*self
        })
    }

    /// Returns the result so far.
    pub(crate) fn verdict(&self) -> Verdict {
        self.state.unwrap_or(Verdict::Inconclusive)
    }

    /// Returns why the run was skipped or is inconclusive.
    pub(crate) fn reason(&self) -> Option<&str> {
        let has_reason = !matches!(self.verdict(), Verdict::Pass | Verdict::Fail);
        has_reason.then(|| self.reason_or_default())
    }

    /// Returns why a run that failed may have further faults that it did not find.
    fn why_incomplete(&self) -> Option<&str> {
        let is_hidden = self.is_incomplete && self.verdict() == Verdict::Fail;
        is_hidden.then(|| self.reason_or_default())
    }

    fn reason_or_default(&self) -> &str {
        match &*self.reason {
            "" => "the run did not finish",
            reason => reason,
        }
    }

    /// Returns the faults found.
    pub(crate) fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// Returns the faults found, so that they can be explained further.
    pub(crate) fn findings_mut(&mut self) -> &mut [Finding] {
        &mut self.findings
    }

    /// Returns the faults found, and drops the rest.
    pub(crate) fn into_findings(self) -> KVVec<Finding> {
        self.findings
    }

    /// Records a fault, which fails the run.
    pub(crate) fn find(&mut self, finding: Finding) -> Result {
        if self.state.replace(Verdict::Fail) == Some(Verdict::Inconclusive) {
            // A failure has no reason of its own, so the reader gets this one as a note.
            self.notes.push(Text::of(&self.reason)?, GFP_KERNEL)?;
        }
        Ok(self.findings.push(finding, GFP_KERNEL)?)
    }

    /// Records that `count` further faults were found, and are too many to list.
    pub(crate) fn count_unlisted(&mut self, count: u64) {
        self.unlisted_findings = self.unlisted_findings.saturating_add(count);
    }

    /// Drops the findings of `kinds`, since `cause` can explain them, and marks the run inconclusive.
    pub(crate) fn withdraw(&mut self, kinds: &[Kind], cause: &str) -> Result {
        let is_explained = |finding: &Finding| kinds.contains(&finding.kind);
        let Some(first) = self.findings.iter().find(|finding| is_explained(finding)) else {
            return Ok(());
        };
        let reason = Text::of(format_args!(
            "{cause}, which can explain: {}",
            first.summary
        ))?;
        self.findings.retain(|finding| !is_explained(finding));
        if self.findings.is_empty() {
            self.state = None;
        }
        self.mark_inconclusive(reason)
    }

    /// Records why the run cannot pass.
    pub(crate) fn mark_inconclusive(&mut self, reason: impl fmt::Display) -> Result {
        let was_incomplete = core::mem::replace(&mut self.is_incomplete, true);
        if self.state < Some(Verdict::Inconclusive) {
            self.state = Some(Verdict::Inconclusive);
            self.reason = Text::of(reason)?;
            return Ok(());
        }
        if !was_incomplete {
            self.reason = Text::of(&reason)?;
        }
        self.note(reason)
    }

    /// Appends `more` to the reason why the run is inconclusive.
    pub(crate) fn extend_reason(&mut self, more: impl fmt::Display) -> Result {
        self.reason.push(more)
    }

    /// Records that the run has not ended, which outranks any other reason not to pass.
    pub(crate) fn mark_unfinished(&mut self, reason: impl fmt::Display) -> Result {
        let earlier = core::mem::replace(&mut self.reason, Text::of(reason)?);
        if self.state == Some(Verdict::Inconclusive) {
            self.note(earlier)?;
        }
        self.state = self.state.max(Some(Verdict::Inconclusive));
        self.is_incomplete = true;
        Ok(())
    }

    /// Records that the device cannot do what was asked.
    pub(crate) fn skip(&mut self, reason: impl fmt::Display) -> Result {
        if self.state.is_some() {
            return self.note(reason);
        }
        self.state = Some(Verdict::Skip);
        self.reason = Text::of(reason)?;
        Ok(())
    }

    /// Records something that the reader should know and that does not change the verdict.
    pub(crate) fn note(&mut self, note: impl fmt::Display) -> Result {
        let note = Text::of(note)?;
        if !self.notes.contains(&note) {
            self.notes.push(note, GFP_KERNEL)?;
        }
        Ok(())
    }

    /// Marks the work as done: the run passes unless something was recorded against it.
    pub(crate) fn finish(&mut self) {
        self.state.get_or_insert(Verdict::Pass);
    }
}

/// The results of the commands written through one open file.
#[derive(Default)]
pub(crate) struct Report {
    /// How to write it.
    pub(crate) format: Format,
    /// The release of the running kernel.
    pub(crate) kernel: Text,
    /// The runs, in order.
    pub(crate) runs: KVVec<Run>,
    /// The writes that were refused or cut short.
    pub(crate) errors: KVVec<DetailedError>,
    /// The functions that ran in any of the runs which recorded that.
    pub(crate) coverage: Coverage,
}

impl Report {
    /// This many runs are kept in full. After them, only those that went wrong are.
    pub(crate) const DETAILED_RUNS: usize = 1024;

    /// Adds `run`.
    pub(crate) fn add(&mut self, mut run: Run) -> Result {
        // A check of hundreds of VFs would otherwise hold hundreds of megabytes of figures.
        if self.runs.len() >= Self::DETAILED_RUNS && run.verdict() <= Verdict::Pass {
            run.facts.keep_only("device");
        }
        let coverage = core::mem::take(&mut run.coverage);
        self.runs.push(run, GFP_KERNEL)?;
        self.coverage.merge(coverage)
    }

    /// Returns the most severe verdict.
    pub(crate) fn verdict(&self) -> Verdict {
        let runs = self.runs.iter().map(Run::verdict);
        let errors = self.errors.iter().map(|_| Verdict::Error);
        Iterator::chain(runs, errors).max().unwrap_or_default()
    }

    /// Returns how many runs have each of the verdicts that a run can have.
    fn totals(&self) -> [(Verdict, usize); 4] {
        use Verdict::{Fail, Inconclusive, Pass, Skip};
        [Pass, Fail, Inconclusive, Skip].map(|verdict| {
            let runs = self.runs.iter().filter(|run| run.verdict() == verdict);
            (verdict, runs.count())
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.format {
            Format::Ktap => ktap::write(self, f),
            Format::Json => json::write(self, f),
        }
    }
}
