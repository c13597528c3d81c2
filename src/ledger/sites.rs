// SPDX-License-Identifier: GPL-2.0

//! The history of a tracker's allocations, site by site.

mod blame;

use super::{
    analysis::{
        fill::{Suspects, LARGE_CACHE, SMALL_CACHE},
        survivors, Assessment, Levels, Stage,
    },
    known_leaks::{KnownLeaks, LeakSource},
    tracker::{Live, Tracker, STACKS},
};
use crate::{
    sys,
    trace::{stack, Space},
    util::text::Text,
};
use kernel::prelude::*;

/// Tells the allocations that are none of a driver's business.
///
/// These describe the kernel's allocators. Never list a driver's function to silence a report.
pub(super) struct Exclusions {
    /// Functions whose own allocations are left out.
    pub(super) callers: &'static [&'static str],
    /// Functions under which pages are left out.
    pub(super) page_users: &'static [&'static str],
    /// Tells the pages that are probably under one of those, when there is no stack to show it.
    pub(super) likely: fn(&Live) -> bool,
    /// Any further test.
    pub(super) other: fn(&Live) -> bool,
}

/// An amount of memory.
#[derive(Clone, Copy, Default)]
pub(super) struct Amount {
    pub(super) allocations: u64,
    pub(super) bytes: u64,
}

impl Amount {
    fn add(&mut self, allocations: u64, bytes: u64) {
        self.allocations = self.allocations.saturating_add(allocations);
        self.bytes = self.bytes.saturating_add(bytes);
    }
}

struct Site {
    space: Space,
    address: usize,
    /// The symbol of the address.
    caller: Text,
    excluded: bool,
    /// Whether an earlier run has proved that it leaks.
    proved: bool,
    /// Whether a stack of the site was excluded. Stacks are then taken for good.
    mixed: bool,
    /// For each interval, how many of its allocations are live.
    born: KVVec<u64>,
    bytes: u64,
    totals: Levels,
    /// See [`survivors::Site::displaced`].
    displaced: u64,
    /// Whether the latest fill is for this site.
    is_filling: bool,
    /// The first of the intervals in which stacks have been taken.
    traced_since: Option<usize>,
}

impl Site {
    fn history(&self) -> survivors::Site<'_> {
        survivors::Site {
            born: &self.born,
            totals: &self.totals,
            bytes: self.bytes,
            displaced: self.displaced,
            // Room for DMA can be scarce, so no more of it is lost than the proof needs.
            cache: match self.space {
                Space::DmaBuffer | Space::DmaMapping => SMALL_CACHE,
                _ => LARGE_CACHE,
            },
        }
    }

    fn live(&self) -> u64 {
        self.born.iter().sum()
    }

    fn judge(&self, stage: &Stage) -> Assessment {
        let assessment = self.history().judge(stage);
        if self.proved {
            stage.given_proof(assessment, self.born.len())
        } else {
            assessment
        }
    }

    /// Returns the module and the size of the live objects, if they could be part of a ring.
    fn ring_class(&self) -> Option<(&str, u64)> {
        let size = self.bytes.checked_div(self.live())?;
        (self.space == Space::Slab).then_some((stack::module(&self.caller)?, size))
    }

    /// Tells whether the site has kept something from after the warm-up through a further interval.
    fn is_suspect(&self, stage: &Stage) -> bool {
        let older = self.born.split_last().map(|it| it.1).unwrap_or_default();
        let mut older = older.iter().skip(self.history().suspect_since(stage));
        older.any(|&count| count > 0)
    }
}

/// What was live at each reading of a tracker.
pub(super) struct Sites {
    exclusions: &'static Exclusions,
    known_leaks: KnownLeaks,
    /// Sorted by address and space.
    sites: KVVec<Site>,
    /// Whether each stack is excluded, once that is known.
    stacks: KVVec<Option<bool>>,
    /// For each interval, what is left of it.
    kept: KVVec<Amount>,
}

impl Sites {
    pub(super) fn new(exclusions: &'static Exclusions, known_leaks: KnownLeaks) -> Result<Self> {
        Ok(Self {
            exclusions,
            known_leaks,
            sites: KVVec::new(),
            stacks: KVVec::from_elem(None, STACKS, GFP_KERNEL)?,
            kept: KVVec::new(),
        })
    }

    /// Returns the site of `live`, unless it is excluded.
    #[inline(always)]
    fn site(&mut self, tracker: &Tracker, live: &Live) -> Result<Option<&mut Site>> {
        let key = (live.site, live.space);
        let found = self
            .sites
            .binary_search_by_key(&key, |it| (it.address, it.space));
        // Most of what outlives an interval is the allocators' own, so that case is the quick one.
        match found.ok().and_then(|index| self.sites.get(index)) {
            Some(site) if site.excluded => Ok(None),
            _ => self.examine(tracker, live, found),
        }
    }

    /// Does the rest for [`Self::site`], which has `found` the site or the place for it.
    fn examine(
        &mut self,
        tracker: &Tracker,
        live: &Live,
        found: Result<usize, usize>,
    ) -> Result<Option<&mut Site>> {
        self.examine_stack(tracker, live)?;
        if (self.exclusions.other)(live) {
            return Ok(None);
        }
        if let Err(index) = found {
            let caller = stack::symbol(live.site)?;
            let site = Site {
                space: live.space,
                address: live.site,
                excluded: self.exclusions.callers.contains(&stack::function(&caller))
                    || stack::is_rust(&caller),
                caller,
                proved: self.known_leaks.has(LeakSource::Site(live.site)),
                mixed: false,
                born: KVVec::from_elem(0, self.kept.len(), GFP_KERNEL)?,
                bytes: 0,
                totals: Levels::default(),
                displaced: 0,
                is_filling: false,
                traced_since: None,
            };
            self.sites.reserve(1, GFP_KERNEL)?;
            let inserted = self.sites.insert_within_capacity(index, site);
            inserted.map_err(|_| ENOMEM)?;
        }
        let (Ok(index) | Err(index)) = found;
        let by_stack = self.is_excluded(live);
        let unproven = live.stack.is_none() && (self.exclusions.likely)(live);
        Ok(self.sites.get_mut(index).and_then(|site| {
            site.mixed |= by_stack;
            (!(site.excluded || by_stack || site.mixed && unproven)).then_some(site)
        }))
    }

    fn is_excluded(&self, live: &Live) -> bool {
        let stack = live.stack.and_then(|index| *self.stacks.get(index)?);
        stack == Some(true) || (self.exclusions.other)(live)
    }

    fn examine_stack(&mut self, tracker: &Tracker, live: &Live) -> Result {
        let Some(index) = live.stack else {
            return Ok(());
        };
        let Some(known) = self.stacks.get_mut(index) else {
            return Ok(());
        };
        if let Some(frames) = known.is_none().then(|| tracker.stack(index)).flatten() {
            let symbols = stack::symbols(&frames)?;
            let mut functions = symbols.iter().map(|symbol| stack::function(symbol));
            let is_allocators = live.space == Space::Pages
                && functions.any(|function| self.exclusions.page_users.contains(&function));
            *known = Some(is_allocators || stack::is_own_allocation(&frames)?);
        }
        Ok(())
    }

    /// Counts what is live. What an interval that has not ended allocated is left for later.
    fn count(&mut self, tracker: &Tracker) -> Result {
        let intervals = self.kept.len();
        self.kept.fill(Amount::default());
        for site in self.sites.iter_mut() {
            site.born.resize(intervals, 0, GFP_KERNEL)?;
            site.born.fill(0);
            site.bytes = 0;
        }
        tracker.scan(|live| {
            let Some(site) = self.site(tracker, &live)? else {
                return Ok(());
            };
            if let Some(count) = site.born.get_mut(live.interval) {
                *count += 1;
                site.bytes = site.bytes.saturating_add(live.size);
            }
            if let Some(kept) = self.kept.get_mut(live.interval) {
                kept.add(1, live.size);
            }
            Ok(())
        })?;
        self.count_displaced(tracker)
    }

    fn count_displaced(&mut self, tracker: &Tracker) -> Result {
        for index in 0..self.sites.len() {
            let mut displaced = 0;
            if let Some((module, size)) = self.sites.get(index).and_then(Site::ring_class) {
                displaced = tracker.untracked.fall(module, size)?;
                // An older buffer makes way for one survivor only, and not for one at each site.
                for (other, site) in self.sites.iter().enumerate() {
                    if other != index && site.ring_class() == Some((module, size)) {
                        displaced = displaced.saturating_sub(site.born.iter().skip(1).sum());
                    }
                }
            }
            if let Some(site) = self.sites.get_mut(index) {
                site.displaced = displaced;
            }
        }
        Ok(())
    }

    /// Gives each site a total for every interval. One that is new had nothing live before.
    fn record_totals(&mut self) -> Result {
        let intervals = self.kept.len();
        for site in self.sites.iter_mut() {
            while site.totals.intervals() < intervals {
                let latest = site.totals.intervals() + 1 == intervals;
                let total = if latest { site.live() } else { 0 };
                site.totals.push(total as i64)?;
            }
        }
        Ok(())
    }

    /// Returns what the interval that is running has live.
    pub(super) fn peak(&mut self, tracker: &Tracker) -> Result<Amount> {
        let mut amount = Amount::default();
        tracker.scan(|live| {
            if live.interval == self.kept.len()
                && !(self.exclusions.likely)(&live)
                && self.site(tracker, &live)?.is_some()
            {
                amount.add(1, live.size);
            }
            Ok(())
        })?;
        Ok(amount)
    }

    /// Takes the reading at the end of an interval, and chooses the sites to take stacks at.
    pub(super) fn interval(&mut self, tracker: &Tracker, stage: &Stage) -> Result {
        self.kept.push(Amount::default(), GFP_KERNEL)?;
        self.count(tracker)?;
        self.record_totals()?;
        let mut untraced = self.sites.iter().filter(|it| it.traced_since.is_none());
        if untraced.any(|site| site.is_suspect(stage)) {
            sys::flush_rcu();
            self.idle(tracker)?;
        }
        for site in self.sites.iter_mut() {
            let suspect = site.mixed || site.is_suspect(stage);
            if suspect != site.traced_since.is_some() {
                tracker.trace(site.address, suspect);
                site.traced_since = suspect.then_some(self.kept.len());
            }
        }
        Ok(())
    }

    /// Takes a reading while idle, and tells whether anything was freed.
    pub(super) fn idle(&mut self, tracker: &Tracker) -> Result<bool> {
        self.count(tracker)?;
        self.record_totals()?;
        let mut freed = false;
        for site in self.sites.iter_mut() {
            let live = site.live() as i64;
            freed |= site.totals.now().is_some_and(|before| live < before);
            site.totals.revise(live);
        }
        Ok(freed)
    }

    pub(super) fn settle(&mut self) {
        self.sites.iter_mut().for_each(|site| site.totals.settle());
    }

    pub(super) fn mark_suspects(&mut self, stage: &Stage) {
        for site in self.sites.iter_mut() {
            site.is_filling = site.judge(stage) == Assessment::NeedFill;
        }
    }

    pub(super) fn read_suspects(
        &self,
        tracker: &Tracker,
        budget: u64,
        suspects: &mut Suspects,
    ) -> Result {
        let mut amounts = KVVec::new();
        for site in self.sites.iter().filter(|site| site.is_filling) {
            amounts.push((site, Amount::default()), GFP_KERNEL)?;
        }
        if amounts.is_empty() {
            return Ok(());
        }
        tracker.scan(|live| {
            for (site, amount) in amounts.iter_mut() {
                let is_here = (site.address, site.space) == (live.site, live.space);
                if is_here && !self.is_excluded(&live) {
                    amount.add(1, live.size);
                }
            }
            Ok(())
        })?;
        for (site, amount) in &amounts {
            let entries = survivors::cache_entries(amount.allocations, amount.bytes);
            suspects.add(entries, site.history().cache);
        }
        suspects.headroom = suspects.headroom.min(self.headroom(tracker, budget));
        Ok(())
    }

    pub(super) fn extend_warm_up(&mut self, tracker: &Tracker) {
        tracker.extend_warm_up();
        let kept = self.all_kept();
        self.kept.truncate(1);
        self.kept.fill(kept);
        for site in self.sites.iter_mut() {
            let live = site.live();
            site.born.truncate(1);
            site.born.fill(live);
            site.totals.merge();
            // Stacks are slow to take, and those of the warm-up are never shown.
            if site.mixed {
                site.traced_since = site.traced_since.and(Some(1));
            } else if site.traced_since.take().is_some() {
                tracker.trace(site.address, false);
            }
        }
    }

    /// Tells whether every site was cleared by the ages of its survivors, or by their total.
    pub(super) fn is_exact(&self, stage: &Stage) -> bool {
        !self
            .sites
            .iter()
            .any(|site| site.history().is_excused(stage))
    }

    /// Returns what is left of `interval`.
    pub(super) fn kept(&self, interval: usize) -> Option<Amount> {
        self.kept.get(interval).copied()
    }

    fn all_kept(&self) -> Amount {
        let mut total = Amount::default();
        for interval in &self.kept {
            total.add(interval.allocations, interval.bytes);
        }
        total
    }

    /// Returns how many times what has been kept fits in `budget`, and in `tracker` beside an interval.
    fn headroom(&self, tracker: &Tracker, budget: u64) -> u64 {
        let kept = self.all_kept();
        let by_entries = (tracker.capacity() / 4 * 3).checked_div(kept.allocations);
        let by_bytes = budget.checked_div(kept.bytes);
        by_entries
            .unwrap_or(u64::MAX)
            .min(by_bytes.unwrap_or(u64::MAX))
    }

    /// Tells whether another interval could overflow `tracker`, or more than `budget` is gone.
    pub(super) fn is_spent(&self, tracker: &Tracker, budget: u64) -> bool {
        tracker.lost() > 0 || self.headroom(tracker, budget) == 0
    }

    pub(super) fn assessment(&self, tracker: &Tracker, stage: &Stage) -> Assessment {
        let least = match tracker.lost() {
            0 if stage.last || stage.window_after(self.kept.len()).is_some() => Assessment::Pass,
            0 => Assessment::NeedMore,
            _ => Assessment::Inconclusive,
        };
        let standings = self.sites.iter().map(|site| site.judge(stage));
        standings.fold(least, Assessment::max)
    }
}
