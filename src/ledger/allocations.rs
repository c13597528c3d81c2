// SPDX-License-Identifier: GPL-2.0

//! A ledger of allocations, of which the memory and DMA ledgers are the two instances.
//!
//! A probe records each allocation of the run in a [`Tracker`], and removes it when it is freed.
//! Between intervals, [`Sites`] counts what is left by call site and by age, and
//! [`super::analysis::survivors`] judges each site.

mod findings;
mod sites;
pub(crate) mod tracker;
pub(crate) mod untracked;

pub(crate) use super::analysis::resizes::Amount;
pub(crate) use sites::Exclusions;

use super::{
    analysis::{
        shortage::Evidence,
        survivors,
        tracked::{interval_bits, TrackState},
        trend, Assessment, Merge, RunState,
    },
    interface::{Ledger, Levels, PossibleCache, RunSummary},
    known_leaks::{KnownLeaks, LeakSource},
};
use crate::{
    report::{Kind, Record, Run},
    sys,
    util::error::DetailedError,
};
use kernel::prelude::*;
use sites::Sites;
use tracker::Tracker;

/// What differs between the ledgers of allocations. It feeds its tracker until it is dropped.
pub(crate) trait AllocationProbe: Send {
    /// The kind of finding that a leak is.
    const KIND: Kind;
    /// The allocations that are not the driver's doing.
    const EXCLUSIONS: &'static Exclusions;

    /// Returns the table that the probe records into.
    fn tracker(&self) -> &Tracker;

    /// Attaches the hooks that the work has turned out to need. Tells whether there were any.
    fn attach_needed_hooks(&mut self) -> Result<bool, DetailedError> {
        Ok(false)
    }

    /// Returns where its live bytes go in a timeline.
    fn level(levels: &mut Levels) -> &mut Option<u64>;

    /// Adds to `cost` what one object takes, given that `objects` take `amount`.
    fn add_cost(amount: Amount, objects: u64, cost: &mut Record) -> Result;

    /// Adds to `evidence` that so many allocations have failed during this interval.
    fn add_failures(failures: u64, evidence: &mut Evidence);

    /// Adds to the `row` of an interval how much of what it allocated is still `kept`.
    fn add_columns(kept: Option<Amount>, row: &mut Record) -> Result;
}

/// The allocations that a probe `P` has seen, and their history.
pub(crate) struct AllocationLedger<P> {
    probe: P,
    sites: Sites,
    /// The intervals that had ended when the last of the probe's hooks were attached.
    hooked_after: usize,
    /// Why hooks that were needed could not be attached.
    hook_error: Option<DetailedError>,
}

impl<P: AllocationProbe> AllocationLedger<P> {
    /// Creates the ledger for `probe`.
    pub(crate) fn new(probe: P, known_leaks: &KnownLeaks) -> Result<Self> {
        let sites = Sites::new(P::EXCLUSIONS, known_leaks.clone())?;
        Ok(Self {
            probe,
            sites,
            hooked_after: 0,
            hook_error: None,
        })
    }

    /// Returns the probe.
    pub(crate) fn probe(&self) -> &P {
        &self.probe
    }

    /// Returns what the current interval has allocated and not freed.
    pub(crate) fn current_amount(&mut self) -> Result<Amount> {
        self.sites.current_amount(self.probe.tracker())
    }

    /// Counts what is live now, and tells whether that is less at any site than it was.
    fn recount(&mut self) -> Result<bool> {
        self.sites.count(self.probe.tracker())?;
        let mut was_freed = false;
        for site in self.sites.iter_mut() {
            let live = site.live() as i64;
            was_freed |= site.totals.latest().is_some_and(|before| live < before);
            site.totals.revise(live);
        }
        Ok(was_freed)
    }

    /// Returns how many times what has been kept would fit in `budget` and in the tracker.
    fn headroom(&self, budget: u64) -> u64 {
        let kept = self.sites.total_kept();
        // A quarter of the table is left for the objects of the interval that is running.
        let max_entries = self.probe.tracker().capacity() / 4 * 3;
        let by_entries = max_entries
            .checked_div(kept.allocations)
            .unwrap_or(u64::MAX);
        let by_bytes = budget.checked_div(kept.bytes).unwrap_or(u64::MAX);
        by_entries.min(by_bytes)
    }
}

impl<D, P: AllocationProbe> Ledger<D> for AllocationLedger<P> {
    fn begin_interval(&mut self, _: &D, index: usize) -> Result {
        self.probe.tracker().begin_interval(index);
        Ok(())
    }

    fn measure_cost(&mut self, _: &D, objects: u64, cost: &mut Record) -> Result {
        P::add_cost(self.current_amount()?, objects, cost)
    }

    fn add_evidence(&self, evidence: &mut Evidence) {
        P::add_failures(self.probe.tracker().failures(), evidence);
    }

    fn end_interval(&mut self, _: &D, _: u64, state: &RunState) -> Result {
        self.sites.end_interval(self.probe.tracker())?;
        match self.probe.attach_needed_hooks() {
            Ok(true) => self.hooked_after = self.sites.intervals() - 1,
            Ok(false) => (),
            Err(error) => self.hook_error = Some(error),
        }

        // Taking stacks slows the work down, so first rule out frees that only wait for RCU.
        let has_new_suspect = self
            .sites
            .iter()
            .any(|site| site.stacks_since.is_none() && site.is_suspect(state));
        if has_new_suspect {
            sys::flush_rcu();
            self.recount()?;
        }
        let next_interval = self.sites.intervals();
        for site in self.sites.iter_mut() {
            let needs_stacks = site.has_excluded_stack || site.is_suspect(state);
            if needs_stacks != site.stacks_since.is_some() {
                self.probe.tracker().take_stacks(site.site, needs_stacks);
                site.stacks_since = needs_stacks.then_some(next_interval);
            }
        }
        Ok(())
    }

    fn read_idle(&mut self, _: &D) -> Result<bool> {
        self.recount()
    }

    fn mark_settled(&mut self) {
        for site in self.sites.iter_mut() {
            site.totals.settle();
            // The total is the lowest since the last interval, and a settle lasts for several.
            let idle_gain = site.live() as i64 - site.totals.latest().unwrap_or(0);
            let per_interval = site.live() / site.totals.intervals().max(1) as u64;
            site.grows_when_idle |= site.site.is_shared && idle_gain > (per_interval / 2) as i64;
        }
    }

    fn assess(&self, state: &RunState) -> Assessment {
        // What applies even if no site has anything left.
        let hooked_intervals = self.sites.intervals().saturating_sub(self.hooked_after);
        let baseline = if self.probe.tracker().lost() > 0 || self.hook_error.is_some() {
            // An allocation that was not recorded could be a leak.
            Assessment::Inconclusive
        } else if state.is_final || state.window_after(hooked_intervals).is_some() {
            Assessment::Pass
        } else {
            Assessment::NeedMore
        };
        let of_sites = self.sites.iter().map(|site| site.judge(state));
        of_sites.fold(baseline, Assessment::max)
    }

    fn must_stop(&self, budget: u64) -> bool {
        self.probe.tracker().lost() > 0 || self.headroom(budget) == 0
    }

    fn begin_cache_fill(&mut self, state: &RunState) {
        for site in self.sites.iter_mut() {
            site.is_being_filled = site.judge(state) == Assessment::NeedFill;
        }
    }

    fn read_caches(&self, _: &D, budget: u64, caches: &mut KVVec<PossibleCache>) -> Result {
        // The sites' own counts leave out the interval that is running, so the table is read.
        let mut amounts = KVVec::new();
        for site in self.sites.iter().filter(|site| site.is_being_filled) {
            amounts.push((site, Amount::default()), GFP_KERNEL)?;
        }
        if amounts.is_empty() {
            return Ok(());
        }
        self.probe.tracker().scan(|allocation| {
            for (site, amount) in amounts.iter_mut() {
                if site.has(&allocation) && !self.sites.is_excluded(&allocation) {
                    amount.add(1, allocation.size);
                }
            }
            Ok(())
        })?;
        for (site, amount) in &amounts {
            let cache = PossibleCache {
                source: site.source(),
                entries: survivors::cache_entries(amount.allocations, amount.bytes),
                max_entries: site.history().max_cache_entries,
                headroom: self.headroom(budget),
            };
            caches.push(cache, GFP_KERNEL)?;
        }
        Ok(())
    }

    fn merge_intervals(&mut self, merge: Merge) {
        let tracker = self.probe.tracker();
        tracker.merge(merge);
        self.sites.merge(merge);
        self.hooked_after = merge.index(self.hooked_after);
        for site in self.sites.iter_mut() {
            // Stacks are slow to take, and those of the warm-up are never shown. They are still
            // needed where they decide which allocations are excluded.
            if merge != Merge::ALL || site.has_excluded_stack {
                site.stacks_since = site.stacks_since.map(|since| merge.count(since).max(1));
            } else if site.stacks_since.take().is_some() {
                tracker.take_stacks(site.site, false);
            }
        }
    }

    fn rules_out_slow_leaks(&self, state: &RunState) -> bool {
        // The counts that excuse a ring have a margin, in which a slow leak could hide.
        let mut sites = self.sites.iter();
        !sites.any(|site| site.grows_when_idle || site.history().passes_only_as_ring(state))
    }

    /// Restrack does not list every type of object that a process can have, but each has a handle.
    fn add_track_state(&self, state: &mut TrackState) {
        // With no process left, a handle that is still there has leaked.
        let has_processes = state.has_processes;
        for site in self
            .sites
            .iter()
            .filter(|site| site.has_user_objects && has_processes)
        {
            state.with_objects |= interval_bits(site.history().survivors);
            state.objects_grow |= trend::may_be_rising(site.totals.values());
        }
    }

    fn held(&self, source: LeakSource) -> Option<u64> {
        let site = self.sites.iter().find(|site| site.source() == source)?;
        Some(site.history().bytes)
    }

    fn add_levels(&self, levels: &mut Levels) {
        *P::level(levels) = Some(self.sites.total_kept().bytes);
    }

    fn add_columns(&self, index: usize, row: &mut Record) -> Result {
        P::add_columns(self.sites.kept(index), row)
    }

    fn report_findings(&self, summary: &RunSummary<'_>, run: &mut Run) -> Result {
        if let Some(error) = &self.hook_error {
            run.mark_inconclusive(format_args!("some allocations were not seen: {error}"))?;
        }
        findings::report(&self.sites, self.probe.tracker(), P::KIND, summary, run)
    }
}
