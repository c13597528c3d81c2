// SPDX-License-Identifier: GPL-2.0

//! Works out which trial of a case of `check` causes a leak.
//!
//! During a cache fill, some rounds are *measured*: whatever is being filled is read after each
//! trial. Another consumer or a late free can make any trial seem to add to it once, so the trial
//! that is named is the one that does so most often.

use super::{interface::PossibleCache, known_leaks::LeakSource};
use crate::util::text::Text;
use core::fmt;
use kernel::prelude::*;

/// A trial is named only if it has added to a leak in at least this many measured rounds, and
/// in a third of them all.
const MIN_ROUNDS: u32 = 2;

/// A trial that has just run.
#[derive(Clone, Copy)]
pub(crate) struct Trial<'a> {
    /// Its number within its case.
    pub(crate) number: u32,
    /// The command line that runs it alone.
    pub(crate) command: &'a dyn fmt::Display,
}

/// A trial that was seen to add to one source.
pub(super) struct LeakingTrial {
    pub(super) number: u32,
    pub(super) command: Text,
    /// In how many measured rounds it did, and the number of the latest.
    rounds: u32,
    latest_round: u32,
}

struct SourceHistory {
    source: LeakSource,
    /// Its entries at the latest reading.
    entries: u64,
    /// The measured rounds, with the current one.
    rounds: u32,
    /// In the order in which they were first seen.
    trials: KVVec<LeakingTrial>,
}

impl SourceHistory {
    /// Tells whether a trial has added to it in every round, so that no later trial can do better.
    fn is_round_decided(&self) -> bool {
        self.trials.iter().any(|trial| trial.rounds == self.rounds)
    }

    fn count(&mut self, trial: Trial<'_>) -> Result {
        let mut trials = self.trials.iter_mut();
        if let Some(known) = trials.find(|known| known.number == trial.number) {
            known.rounds += 1;
            known.latest_round = self.rounds;
            return Ok(());
        }
        let trial = LeakingTrial {
            number: trial.number,
            command: Text::of(trial.command)?,
            rounds: 1,
            latest_round: self.rounds,
        };
        Ok(self.trials.push(trial, GFP_KERNEL)?)
    }
}

/// For each source that has been filled, the trials that added to it.
#[derive(Default)]
pub(crate) struct LeakingTrials {
    sources: KVVec<SourceHistory>,
}

impl LeakingTrials {
    /// Follows those of `caches` that are new.
    fn follow(&mut self, caches: &[PossibleCache]) -> Result {
        for cache in caches {
            if self.history(cache.source).is_none() {
                let history = SourceHistory {
                    source: cache.source,
                    entries: cache.entries,
                    rounds: 0,
                    trials: KVVec::new(),
                };
                self.sources.push(history, GFP_KERNEL)?;
            }
        }
        Ok(())
    }

    fn history(&self, source: LeakSource) -> Option<&SourceHistory> {
        self.sources.iter().find(|history| history.source == source)
    }

    /// Tells whether `caches` show growth that would count towards naming a trial.
    pub(super) fn would_count(&self, caches: &[PossibleCache]) -> bool {
        self.sources.iter().any(|history| {
            entries_of(history.source, caches) > Some(history.entries)
                && !history.is_round_decided()
        })
    }

    /// Takes the reading after `trial`, and tells whether that added to any of `caches`.
    ///
    /// With no trial, this is the reading with which a measured round begins.
    pub(super) fn record(
        &mut self,
        trial: Option<Trial<'_>>,
        caches: &[PossibleCache],
    ) -> Result<bool> {
        self.follow(caches)?;
        let mut has_added = false;
        for history in self.sources.iter_mut() {
            let Some(entries) = entries_of(history.source, caches) else {
                continue;
            };
            let before = core::mem::replace(&mut history.entries, entries);
            match trial {
                None => history.rounds += 1,
                Some(trial) if entries > before => {
                    has_added = true;
                    if !history.is_round_decided() {
                        history.count(trial)?;
                    }
                }
                Some(_) => (),
            }
        }
        Ok(has_added)
    }

    /// Returns the trial that leaks `source`, if one stands out. Of several, it is the first.
    pub(super) fn of(&self, source: LeakSource) -> Option<&LeakingTrial> {
        let history = self.history(source)?;
        // A trial that fed a real cache at the same source stopped adding when that was full.
        let trials = history.trials.iter();
        let still_adding = trials.filter(|trial| trial.latest_round + 1 >= history.rounds);
        // `max_by_key` returns the last of equals.
        let most_often = still_adding.rev().max_by_key(|trial| trial.rounds);
        most_often.filter(|trial| trial.rounds >= MIN_ROUNDS.max(history.rounds / 3))
    }
}

/// Returns the entries of `source`, if it is among `caches`.
fn entries_of(source: LeakSource, caches: &[PossibleCache]) -> Option<u64> {
    // Two allocators that name no caller can have the same site.
    let matching = caches.iter().filter(|cache| cache.source == source);
    matching
        .map(|cache| cache.entries)
        .reduce(u64::saturating_add)
}
