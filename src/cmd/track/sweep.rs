// SPDX-License-Identifier: GPL-2.0

//! Failure injection under a track: one failure for each repetition of the workload.
//!
//! The workload first runs as it is until it passes, which also shows the sites of its requests.
//! A *sweep* then injects some of the failures once each, as one interval of the ledgers. If that
//! leaves nothing behind, they have passed. If not, each half of them is swept again, down to one
//! failure, which is then repeated until the ledgers can tell a leak from a cache.

use super::Tracker;
use crate::{
    ib::types::{Quirk, Quirks},
    ledger::{
        analysis::Assessment,
        injection::{keys::Inject, FailedSites, Injection},
        FollowedModules, Injector, InjectorSetup,
    },
    report::Run,
    run::MarkAnswer,
    sys::Processes,
    util::{error::DetailedError, text::text},
};
use core::{fmt, ops::Range, sync::atomic::AtomicU64};
use kernel::{prelude::*, sync::Arc};

/// How many repetitions in a row have to fail without injection, for the workload to be broken.
const MAX_FAILED_REPETITIONS: u32 = 3;

#[derive(Clone, PartialEq)]
enum Phase {
    /// Nothing is injected yet.
    Survey,
    /// These failures are injected, of which those before `next` have been.
    Sweep { failures: Range<usize>, next: usize },
    /// This one is injected in every other repetition.
    Repeat(usize),
    /// The verdict is settled. If that is for a leak, this failure causes it.
    Done(Option<usize>),
}

/// The injection of one track.
pub(super) struct Sweeps {
    injector: KBox<Injector>,
    phase: Phase,
    /// The sets of failures that have yet to pass, the next one last.
    pending: KVVec<Range<usize>>,
    marks: u64,
    failed_repetitions: u32,
}

impl Sweeps {
    /// Attaches the hooks.
    pub(super) fn new(
        settings: Inject,
        processes: Option<Arc<Processes>>,
        modules: &FollowedModules,
    ) -> Result<Self, DetailedError> {
        let setup = InjectorSetup {
            settings,
            earlier: FailedSites::default(),
            is_alone: false,
            processes,
            // The workload is not ours to end.
            deadline: Arc::new(AtomicU64::new(0), GFP_KERNEL)?,
        };
        Ok(Self {
            injector: Injector::new(modules.scope(), setup)?,
            phase: Phase::Survey,
            pending: KVVec::new(),
            marks: 0,
            failed_repetitions: 0,
        })
    }

    /// Handles a mark, which says whether the repetition `has_failed`.
    pub(super) fn mark(&mut self, track: &mut Tracker<'_>, has_failed: bool) -> Result<MarkAnswer> {
        let was_injected = self.injector.disarm()?;
        self.marks += 1;
        if !was_injected {
            self.failed_repetitions = if has_failed {
                self.failed_repetitions + 1
            } else {
                0
            };
        }
        match self.phase.clone() {
            Phase::Done(_) => drop(track.mark()?),
            _ if self.failed_repetitions >= MAX_FAILED_REPETITIONS => self.give_up(track)?,
            Phase::Survey => self.survey(track, has_failed)?,
            // A warning ends the injection now, while it is known which failure came last.
            Phase::Sweep { .. } if track.session.assessment() == Assessment::Fail => {
                self.phase = Phase::Done(None);
            }
            // The workload gets a repetition in which it must succeed.
            _ if was_injected && self.needs_recovery() || self.failed_repetitions > 0 => (),
            Phase::Sweep { failures, next } => self.sweep(track, failures, next)?,
            Phase::Repeat(index) => self.repeat(track, index)?,
        }
        let job = track.worker.job();
        job.set_progress(format_args!("tracking; marks: {}; {self}", self.marks));
        Ok(MarkAnswer {
            is_settled: matches!(self.phase, Phase::Done(_)),
            was_injected,
        })
    }

    /// Only the first sweep tests that for each failure. Any ends in the workload's usual state.
    fn needs_recovery(&self) -> bool {
        match &self.phase {
            Phase::Sweep { failures, next } => {
                *next == failures.end || failures.len() == self.injector.injection.failures().len()
            }
            _ => true,
        }
    }

    fn survey(&mut self, track: &mut Tracker<'_>, has_failed: bool) -> Result {
        self.injector.set_surveying(false);
        let trial = (!has_failed).then_some(self.marks as u32);
        self.injector.end_trial(trial)?;
        if !track.mark()? || has_failed {
            // This leaves out the first repetition, which is warm-up.
            self.injector.set_surveying(true);
            return Ok(());
        }
        if track.session.assessment() != Assessment::Pass {
            self.phase = Phase::Done(None);
            return Ok(());
        }
        let common = &track.worker.job().common;
        let settings = &track.scenario.settings;
        let command = |_, inject| text!("{}{common}", settings.with_inject(inject));
        self.injector.injection.plan(true, &command)?;
        let failures = self.injector.injection.failures().len();
        if failures > 0 {
            self.pending.push(0..failures, GFP_KERNEL)?;
        }
        self.begin_sweep(track)
    }

    /// Goes on to the next set of failures, if there is one.
    fn begin_sweep(&mut self, track: &mut Tracker<'_>) -> Result {
        let Some(failures) = self.pending.pop() else {
            self.injector.injection.clear_latest();
            self.phase = Phase::Done(None);
            return Ok(());
        };
        track.restart()?;
        let first = failures.start;
        self.sweep(track, failures, first)
    }

    /// Arms the failure at `next`, or judges the sweep if that is past its `failures`.
    fn sweep(&mut self, track: &mut Tracker<'_>, failures: Range<usize>, next: usize) -> Result {
        if next < failures.end {
            self.phase = Phase::Sweep {
                failures,
                next: next + 1,
            };
            return self.arm(track, next);
        }
        let client = &track.scenario.client;
        if track.session.has_kept_nothing(client, track.worker)? {
            return self.begin_sweep(track);
        }
        if failures.len() == 1 {
            self.phase = Phase::Repeat(failures.start);
            track.restart()?;
            return self.arm(track, failures.start);
        }
        let middle = failures.start + failures.len() / 2;
        self.pending.push(middle..failures.end, GFP_KERNEL)?;
        self.pending.push(failures.start..middle, GFP_KERNEL)?;
        self.begin_sweep(track)
    }

    fn repeat(&mut self, track: &mut Tracker<'_>, index: usize) -> Result {
        if !track.mark()? {
            return self.arm(track, index);
        }
        if track.session.assessment() == Assessment::Pass {
            return self.begin_sweep(track);
        }
        self.phase = Phase::Done(Some(index));
        Ok(())
    }

    fn arm(&mut self, track: &Tracker<'_>, index: usize) -> Result {
        self.injector.log(index, track.worker.job().title())?;
        self.injector.arm(index, 0)
    }

    /// Ends the injection into a workload that fails without any.
    fn give_up(&mut self, track: &Tracker<'_>) -> Result {
        self.phase = Phase::Done(None);
        self.injector.set_surveying(false);
        let injection = &self.injector.injection;
        let mut run = track.worker.job().run.lock();
        match injection.latest() {
            Some(_) => run.find(Injection::later_failure(
                "the workload says so in its marks",
            )?),
            None => run.mark_inconclusive("the workload fails even though nothing is injected"),
        }
    }

    /// Ends the injection, and records in `run` if it has not been finished.
    pub(super) fn end(&mut self, run: &mut Run) -> Result {
        self.injector.disarm()?;
        self.injector.set_surveying(false);
        let injection = &self.injector.injection;
        match self.phase {
            Phase::Survey => run.mark_inconclusive(
                "nothing was failed, since that begins once the marks have shown a pass without",
            ),
            Phase::Sweep { .. } | Phase::Repeat(_) => {
                run.mark_inconclusive(format_args!("the track ended while {self}"))
            }
            Phase::Done(_) if injection.injected() == 0 => {
                run.mark_inconclusive("nothing was failed; pid= says whose work may be")
            }
            Phase::Done(_) => Ok(()),
        }
    }

    /// Records in `run` what was injected, and which failures led to its findings.
    pub(super) fn report(&self, run: &mut Run) -> Result {
        let injection = &self.injector.injection;
        if let Phase::Repeat(index) | Phase::Done(Some(index)) = self.phase {
            for finding in run.findings_mut() {
                injection.blame(index, finding)?;
            }
            if run.findings().is_empty() {
                let site = injection.describe(index)?;
                run.mark_inconclusive(format_args!(
                    "something was left after a failed {site}, and not proved to be a leak"
                ))?;
            }
        }
        if injection.has_spared() {
            Quirks::NONE.with(Quirk::FragileErrorPaths).report(run)?;
        }
        run.facts.set("marks", self.marks)?;
        self.injector.report(run)
    }
}

/// Says how far the injection is.
impl fmt::Display for Sweeps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = self.injector.injection.failures().len();
        match &self.phase {
            Phase::Survey => f.write_str("finding the sites"),
            Phase::Sweep { failures, next } if failures.len() == all => {
                write!(f, "injecting failure {next} of {all}")
            }
            Phase::Sweep { failures, .. } => write!(
                f,
                "looking among failures {} to {} for one that leaks",
                failures.start + 1,
                failures.end
            ),
            Phase::Repeat(index) => write!(f, "repeating failure {}", index + 1),
            Phase::Done(_) => f.write_str("no longer injecting"),
        }
    }
}
