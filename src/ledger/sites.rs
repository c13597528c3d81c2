// SPDX-License-Identifier: GPL-2.0

//! The history of a tracker's allocations, site by site.

mod blame;

use super::{
    precedents::{Culprit, Precedents},
    tracker::{Live, Tracker, STACKS},
};
use crate::{
    probe::{stack, Space},
    sys,
    verdict::{survivors, Levels, Stage, Standing},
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
    excluded: bool,
    /// Whether an earlier run has proved that it leaks.
    proved: bool,
    /// Whether a stack of the site was excluded. Stacks are then taken for good.
    mixed: bool,
    /// For each lap, how many of its allocations are live.
    born: KVVec<u64>,
    bytes: u64,
    totals: Levels,
    /// How many older allocations like these the same module freed during the run.
    displaced: u64,
    /// The first of the laps in which stacks have been taken.
    traced_since: Option<usize>,
}

impl Site {
    fn history(&self) -> survivors::Site<'_> {
        survivors::Site {
            born: &self.born,
            totals: &self.totals,
        }
    }

    fn live(&self) -> u64 {
        self.born.iter().sum()
    }

    fn is_ring(&self) -> bool {
        survivors::is_ring(self.live(), self.displaced)
    }

    fn judge(&self, stage: &Stage) -> Standing {
        match self.history().judge(stage) {
            Standing::Clear => Standing::Clear,
            standing if self.proved => stage.given_proof(standing, self.born.len()),
            // A run of few connections would take dozens of laps to turn the ring over.
            _ if self.is_ring() => {
                match stage.last || stage.window_after(self.history().born.len()).is_some() {
                    true => Standing::Clear,
                    false => Standing::Open,
                }
            }
            standing => standing,
        }
    }

    fn count_displaced(&mut self, tracker: &Tracker) -> Result {
        self.displaced = 0;
        let size = self.bytes.checked_div(self.live());
        let Some(size) = size.filter(|_| self.space == Space::Slab) else {
            return Ok(());
        };
        tracker.scan_displaced(size, |site, count| {
            let (freer, owner) = (stack::symbol(site)?, stack::symbol(self.address)?);
            if stack::module(&freer).is_some_and(|it| Some(it) == stack::module(&owner)) {
                self.displaced = self.displaced.saturating_add(count);
            }
            Ok(())
        })
    }

    /// Tells whether the site has kept something from after the warm-up through a further lap.
    fn is_suspect(&self, stage: &Stage) -> bool {
        let older = self.born.split_last().map(|it| it.1).unwrap_or_default();
        let mut older = older.iter().skip(self.history().suspect_since(stage));
        older.any(|&count| count > 0)
    }
}

/// What was live at each reading of a tracker.
pub(super) struct Sites {
    exclusions: &'static Exclusions,
    precedents: Precedents,
    /// Sorted by address and space.
    sites: KVVec<Site>,
    /// Whether each stack is excluded, once that is known.
    stacks: KVVec<Option<bool>>,
    /// For each lap, what is left of it.
    kept: KVVec<Amount>,
}

impl Sites {
    pub(super) fn new(exclusions: &'static Exclusions, precedents: Precedents) -> Result<Self> {
        Ok(Self {
            exclusions,
            precedents,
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
        // Most of what outlives a lap is the allocators' own, so that case is the quick one.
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
                excluded: self.exclusions.callers.contains(&stack::function(&caller)),
                proved: self.precedents.has(Culprit::Site(live.site)),
                mixed: false,
                born: KVVec::from_elem(0, self.kept.len(), GFP_KERNEL)?,
                bytes: 0,
                totals: Levels::default(),
                displaced: 0,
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
        let index = live.stack.filter(|_| live.space == Space::Pages);
        let Some((index, known)) = index.and_then(|it| Some((it, self.stacks.get_mut(it)?))) else {
            return Ok(());
        };
        if let Some(frames) = known.is_none().then(|| tracker.stack(index)).flatten() {
            let symbols = stack::symbols(&frames)?;
            let mut functions = symbols.iter().map(|symbol| stack::function(symbol));
            *known = Some(functions.any(|it| self.exclusions.page_users.contains(&it)));
        }
        Ok(())
    }

    /// Counts what is live. What a lap that has not ended allocated is left for later.
    fn count(&mut self, tracker: &Tracker) -> Result {
        let laps = self.kept.len();
        self.kept.fill(Amount::default());
        for site in self.sites.iter_mut() {
            site.born.resize(laps, 0, GFP_KERNEL)?;
            site.born.fill(0);
            site.bytes = 0;
        }
        tracker.scan(|live| {
            let Some(site) = self.site(tracker, &live)? else {
                return Ok(());
            };
            if let Some(count) = site.born.get_mut(live.lap) {
                *count += 1;
                site.bytes = site.bytes.saturating_add(live.size);
            }
            if let Some(kept) = self.kept.get_mut(live.lap) {
                kept.add(1, live.size);
            }
            Ok(())
        })?;
        self.sites
            .iter_mut()
            .try_for_each(|site| site.count_displaced(tracker))
    }

    /// Gives each site a total for every lap. One that is new had nothing live before.
    fn record_totals(&mut self) -> Result {
        let laps = self.kept.len();
        for site in self.sites.iter_mut() {
            while site.totals.laps() < laps {
                let latest = site.totals.laps() + 1 == laps;
                let total = if latest { site.live() } else { 0 };
                site.totals.push(total as i64)?;
            }
        }
        Ok(())
    }

    /// Returns what the lap that is running has live.
    pub(super) fn peak(&mut self, tracker: &Tracker) -> Result<Amount> {
        let mut amount = Amount::default();
        tracker.scan(|live| {
            if live.lap == self.kept.len()
                && !(self.exclusions.likely)(&live)
                && self.site(tracker, &live)?.is_some()
            {
                amount.add(1, live.size);
            }
            Ok(())
        })?;
        Ok(amount)
    }

    /// Takes the reading at the end of a lap, and chooses the sites to take stacks at.
    pub(super) fn lap(&mut self, tracker: &Tracker, stage: &Stage) -> Result {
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

    /// Returns what is left of `lap`.
    pub(super) fn kept(&self, lap: usize) -> Option<Amount> {
        self.kept.get(lap).copied()
    }

    /// Tells whether another lap could overflow `tracker`, or more than `budget` is gone.
    pub(super) fn is_spent(&self, tracker: &Tracker, budget: u64) -> bool {
        let mut total = Amount::default();
        self.kept
            .iter()
            .for_each(|it| total.add(it.allocations, it.bytes));
        tracker.lost() > 0 || total.allocations > tracker.capacity() / 4 * 3 || total.bytes > budget
    }

    pub(super) fn standing(&self, tracker: &Tracker, stage: &Stage) -> Standing {
        let least = match tracker.lost() {
            0 if stage.last || stage.window_after(self.kept.len()).is_some() => Standing::Clear,
            0 => Standing::Open,
            _ => Standing::Unclear,
        };
        let standings = self.sites.iter().map(|site| site.judge(stage));
        standings.fold(least, Standing::max)
    }
}
