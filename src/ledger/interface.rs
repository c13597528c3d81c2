// SPDX-License-Identifier: GPL-2.0

//! What a session asks of each ledger, and what it tells them.

use super::{
    analysis::{
        cache_fill::SMALL_CACHE, drift::DriftSpan, gauge::Gauge, shortage::Evidence,
        tracked::TrackState, Assessment, Merge, RunState,
    },
    known_leaks::{KnownLeaks, LeakSource},
    leaking_trials::LeakingTrials,
    plan::{Interval, Plan},
};
use crate::{
    report::{Finding, Fraction, Record, Run},
    util::text::{display, Text},
};
use core::{cell::RefCell, fmt, ops::Range};
use kernel::prelude::*;

/// The account of one resource of a device `D`, which is simulated in the host tests.
///
/// The methods are called by one thread at a time. A ledger keeps no reference to the device, so
/// it can still report when the driver has hung.
pub(crate) trait Ledger<D>: Send {
    // Taking readings.

    /// Notes that the interval numbered `index` is about to start. Number 0 is the warm-up.
    fn begin_interval(&mut self, _device: &D, _index: usize) -> Result {
        Ok(())
    }

    /// Adds to `cost` what each of `objects` takes, all of which are alive now.
    fn measure_cost(&mut self, _device: &D, _objects: u64, _cost: &mut Record) -> Result {
        Ok(())
    }

    /// Adds what was seen during this interval that could explain a refused create.
    fn add_evidence(&self, _evidence: &mut Evidence) {}

    /// Takes the reading at the end of an interval that has cycled `objects`.
    fn end_interval(&mut self, _device: &D, _objects: u64, _state: &RunState) -> Result {
        Ok(())
    }

    /// Takes a reading while the run is idle, and tells whether something was freed.
    fn read_idle(&mut self, _device: &D) -> Result<bool> {
        Ok(false)
    }

    /// Notes that the run has been idle for so long that no late free is still to come.
    fn mark_settled(&mut self) {}

    /// Returns the last of the run's queued work that is running or is due within `horizon`
    /// nanoseconds, if this ledger follows such work.
    fn pending_work(&self, _horizon: u64) -> Result<Option<PendingWork>> {
        Ok(None)
    }

    // Judging them.

    /// Judges the readings so far.
    fn assess(&self, state: &RunState) -> Assessment;

    /// Tells whether this ledger sees the run itself add to the device's count of objects.
    fn sees_leaked_objects(&self, _state: &RunState) -> bool {
        false
    }

    /// Tells whether another interval could overflow the ledger, or lose more than `budget` bytes.
    fn must_stop(&self, _budget: u64) -> bool {
        false
    }

    /// Returns the most objects that the next interval should cycle, if the device could run short.
    fn max_interval_objects(&self) -> Option<u64> {
        None
    }

    // Telling a leak from a cache; see `analysis::cache_fill`.

    /// Remembers what is [`Assessment::NeedFill`] now, as the possible caches that are to be filled.
    fn begin_cache_fill(&mut self, _state: &RunState) {}

    /// Adds to `caches` what each of those holds now. This may be called during an interval.
    fn read_caches(&self, _device: &D, _budget: u64, _caches: &mut KVVec<PossibleCache>) -> Result {
        Ok(())
    }

    /// Joins some of the intervals so far.
    fn merge_intervals(&mut self, _merge: Merge) {}

    // Tracking; see `analysis::tracked`.

    /// Adds to `state` what this ledger knows of the workload.
    fn add_track_state(&self, _state: &mut TrackState) {}

    /// Returns how much `source` holds now, in any unit, if it is this ledger's.
    fn held(&self, _source: LeakSource) -> Option<u64> {
        None
    }

    /// Adds what it read last to a point of the timeline.
    fn add_levels(&self, _levels: &mut Levels) {}

    // Reporting.

    /// Tells whether a pass rules out every leak that recurs within the window of `state`.
    fn rules_out_slow_leaks(&self, _state: &RunState) -> bool {
        true
    }

    /// Adds the columns of the interval numbered `index` to its row in the report.
    fn add_columns(&self, _index: usize, _row: &mut Record) -> Result {
        Ok(())
    }

    /// Records what was measured over the whole run, even one that was cut short.
    fn report_totals(&self, _summary: &RunSummary<'_>, _run: &mut Run) -> Result {
        Ok(())
    }

    /// Records a finding for each fault. Whatever else has not passed makes the run inconclusive.
    fn report_findings(&self, summary: &RunSummary<'_>, run: &mut Run) -> Result;
}

/// What is held at one time, as far as the ledgers that are on can tell.
#[derive(Clone, Copy, Default)]
pub(crate) struct Levels {
    /// The host memory that was allocated during the track.
    pub(crate) bytes: Option<u64>,
    /// The same for DMA.
    pub(crate) dma_bytes: Option<u64>,
    /// The user memory that was pinned during the track.
    pub(crate) pinned_bytes: Option<u64>,
    /// The objects of all devices.
    pub(crate) objects: Option<u64>,
}

/// A timer or work item that the run has given to a module, and that has not finished.
#[derive(Clone, Copy)]
pub(crate) struct PendingWork {
    /// The address of its function.
    pub(crate) function: usize,
    /// The time until it is due, in nanoseconds. It is 0 for work that is running.
    pub(crate) due_in: u64,
}

/// Something that grows steadily, and so is either a leak or a cache that is not full yet.
pub(crate) struct PossibleCache {
    /// What it is.
    pub(crate) source: LeakSource,
    /// How many entries it holds.
    pub(crate) entries: u64,
    /// The most entries that it could hold if it were a cache.
    pub(crate) max_entries: u64,
    /// How many times what has been kept would fit in its ledger and in the memory budget.
    pub(crate) headroom: u64,
}

impl PossibleCache {
    /// Adds the counter called `key`, which reads `value` now, to `caches` if it is being filled.
    pub(crate) fn add_counter(
        caches: &mut KVVec<Self>,
        key: &'static str,
        gauge: &Gauge,
        value: i64,
    ) -> Result {
        if let Some(entries) = gauge.cache_entries(value) {
            let cache = Self {
                source: LeakSource::Counter(key),
                entries,
                max_entries: SMALL_CACHE,
                headroom: u64::MAX,
            };
            caches.push(cache, GFP_KERNEL)?;
        }
        Ok(())
    }
}

/// The work of a run, against which a ledger reports its readings.
pub(crate) struct RunSummary<'a> {
    /// The state to judge by.
    pub(crate) state: RunState,
    /// What was planned.
    pub(crate) plan: &'a Plan,
    /// What was done.
    pub(crate) intervals: &'a [Interval],
    /// Queued work that was due too late to be waited for.
    pub(crate) unfinished_work: Option<PendingWork>,
    pub(super) leaking_trials: &'a LeakingTrials,
    pub(super) known_leaks: &'a KnownLeaks,
    /// Whether the findings go into the report, and are not just a look at the state so far.
    pub(super) is_final_report: bool,
    /// Where leaks go instead of the run, for a track, which keeps them from one report to the next.
    pub(super) proved_leaks: Option<&'a RefCell<KVVec<KeptLeak>>>,
}

/// A leak that a ledger has proved.
pub(crate) struct ProvedLeak<'a> {
    /// What a report calls it. Runs that find a leak of the same name have found the same leak.
    pub(crate) name: &'a dyn fmt::Display,
    /// What leaks, the largest part first.
    pub(crate) sources: &'a [LeakSource],
    /// Its finding.
    pub(crate) finding: Finding,
    /// What it means for the user.
    pub(crate) consequence: &'a str,
}

/// A [`ProvedLeak`] that owns its parts.
pub(super) struct KeptLeak {
    pub(super) name: Text,
    /// The largest of its sources.
    pub(super) source: Option<LeakSource>,
    pub(super) finding: Finding,
    pub(super) consequence: Text,
}

impl RunSummary<'_> {
    /// Records the finding of `leak` with its trial, or refers to an earlier run that has it.
    pub(crate) fn report_leak(&self, leak: ProvedLeak<'_>, run: &mut Run) -> Result {
        let name = Text::of(leak.name)?;
        if let Some(proved_leaks) = self.proved_leaks {
            let leak = KeptLeak {
                name,
                source: leak.sources.first().copied(),
                finding: leak.finding,
                consequence: Text::of(leak.consequence)?,
            };
            return Ok(proved_leaks.borrow_mut().push(leak, GFP_KERNEL)?);
        }
        if !self.known_leaks.refer_to(run, |known| known.name == name)? {
            let mut finding = leak.finding;
            let mut sources = leak.sources.iter();
            if let Some(trial) = sources.find_map(|&source| self.leaking_trials.of(source)) {
                finding.facts.set("trial", trial.number)?;
                finding.command = Some(Text::of(&trial.command)?);
            }
            run.find(finding)?;
            run.note(leak.consequence)?;
        }
        // Later runs do not fail for a known leak, so one that no report has must not be known.
        if self.is_final_report {
            for &source in leak.sources {
                self.known_leaks.add(source, &name, run)?;
            }
        }
        Ok(())
    }

    /// If an earlier run has reported a leak of `source`, refers to that and returns true.
    ///
    /// This is for a source that has not passed. It then needs no finding or reason of its own.
    pub(crate) fn refer_to_known_leak(&self, source: LeakSource, run: &mut Run) -> Result<bool> {
        self.known_leaks
            .refer_to(run, |known| known.source == source)
    }

    /// Returns what a report calls one unit of the work.
    pub(crate) fn noun(&self) -> &'static str {
        if self.is_timed() {
            "hour"
        } else {
            self.plan.noun()
        }
    }

    /// Tells whether a report leaves out something that has not passed, and has `gained` so much
    /// since the warm-up. Early in a track nothing has passed yet, which is not worth a line each.
    pub(crate) fn has_nothing_to_show(&self, gained: u64) -> bool {
        self.state.tracked.is_some() && (gained == 0 || self.intervals.len() < 2)
    }

    /// Tells whether the run is a track without marks. Its intervals count seconds as objects.
    pub(crate) fn is_timed(&self) -> bool {
        self.state.tracked.is_some_and(|tracked| !tracked.has_marks)
    }

    /// Returns how many objects make one [`Self::noun`].
    pub(crate) fn unit(&self) -> u64 {
        if self.is_timed() {
            3600
        } else {
            1
        }
    }

    /// Returns the rate for each [`Self::noun`] of `amount` over so many `objects`.
    pub(crate) fn rate(&self, amount: u64, objects: u64) -> Fraction {
        Fraction(amount.saturating_mul(self.unit()), objects)
    }

    /// Displays a `rate` for each round after that for each object, unless the run is a track.
    pub(crate) fn and_per_round(&self, rate: Fraction) -> impl fmt::Display {
        let has_rounds = self.state.tracked.is_none();
        display(move |f| {
            if has_rounds {
                write!(f, ", {rate} per round")?;
            }
            Ok(())
        })
    }

    /// Returns the objects cycled and the rounds run in the intervals of `range`.
    pub(crate) fn work(&self, range: Range<usize>) -> (u64, u64) {
        let intervals = || self.intervals.iter().take(range.end).skip(range.start);
        let objects = intervals().map(|interval| interval.objects).sum();
        let rounds = intervals().map(|interval| interval.rounds).sum();
        (objects, rounds)
    }

    /// Describes a drift of ICM addresses.
    pub(crate) fn drift(&self, span: DriftSpan) -> impl fmt::Display {
        let (_, rounds_before) = self.work(0..span.start);
        let (_, rounds) = self.work(span.start..span.end);
        display(move |f| {
            write!(
                f,
                "{} new addresses a round in rounds {} to {}, at a net of {} pages",
                Fraction(span.addresses, rounds),
                rounds_before + 1,
                rounds_before + rounds,
                span.pages
            )
        })
    }

    /// Says why steady growth is not reported as a leak, if `judge` would report it once caches
    /// and queued work were ruled out.
    pub(crate) fn why_unproved(
        &self,
        judge: impl Fn(&RunState) -> Assessment,
    ) -> Option<&'static str> {
        if let Some(tracked) = self.state.tracked {
            let matured = RunState {
                tracked: Some(TrackState {
                    mature: self.intervals.len(),
                    ..tracked
                }),
                ..self.state
            };
            let is_early = judge(&matured) == Assessment::Fail;
            return is_early.then_some("they may still be given back late");
        }
        let ruled_out = RunState {
            repetitions: u64::MAX,
            has_pending_work: false,
            ..self.state
        };
        if judge(&ruled_out) != Assessment::Fail {
            None
        } else if self.state.has_pending_work {
            Some("work that the run queued has yet to run, and may give them back")
        } else if self.plan.rounds.is_some() {
            Some("more rounds are needed to tell a leak from a cache that is filling")
        } else {
            Some(
                "the run ended before it could fill a cache, which grows in the same way; \
                 a longer timeout= may tell",
            )
        }
    }

    /// Says why growth that was seen could not be judged.
    pub(crate) fn why_undecided(&self, others_could_explain: bool) -> &'static str {
        if let Some(tracked) = self.state.tracked {
            match (tracked.objects_grow, tracked.has_marks) {
                (true, _) => "objects were accumulating too, and could account for it",
                (_, true) => "more repetitions are needed to tell a leak from set-up or a cache",
                _ => "a longer track, or marks, are needed to tell a leak from set-up or a cache",
            }
        } else if others_could_explain {
            "other consumers were growing too, and could account for it"
        } else if self.plan.rounds.is_some() {
            "more rounds are needed to tell a leak from warm-up or a cache"
        } else {
            "the growth is too uneven to tell a leak from a cache"
        }
    }
}
