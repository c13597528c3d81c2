// SPDX-License-Identifier: GPL-2.0

//! Counts the allocations of a tracker by call site and by age.

use super::tracker::{LiveAllocation, Site, Tracker, MAX_STACKS};
use crate::{
    ledger::{
        analysis::{
            cache_fill::{LARGE_CACHE, SMALL_CACHE},
            resizes::{Amount, Resizes},
            survivors::SiteHistory,
            Assessment, Merge, Readings, RunState,
        },
        known_leaks::{KnownLeaks, LeakSource},
    },
    trace::{stack, Allocator},
    util::text::Text,
};
use kernel::prelude::*;

/// The function that gives each object of a process its handle, and those that it may be inlined in.
const USER_OBJECT_ALLOCATORS: &[&str] = &[
    "alloc_uobj",
    "alloc_begin_idr_uobject",
    "alloc_begin_fd_uobject",
];

/// What a stack says about its allocations.
#[derive(Clone, Copy, PartialEq)]
enum StackClass {
    Ordinary,
    Packets,
    Excluded,
}

/// Identifies the allocations that the kernel's allocators make for themselves.
///
/// Never list a driver's function here to silence a report.
pub(crate) struct Exclusions {
    /// Functions whose own allocations are left out.
    pub(crate) callers: &'static [&'static str],
    /// Functions under which everything is left out, anywhere on the stack.
    pub(crate) users: &'static [&'static str],
    /// Functions under which pages are left out, anywhere on the stack.
    pub(crate) page_users: &'static [&'static str],
    /// Guesses whether an allocation is under one of either, when there is no stack to show it.
    pub(crate) is_likely_excluded: fn(&LiveAllocation) -> bool,
    /// Tells the pages that the kernel has since turned into slabs or page tables.
    pub(crate) is_allocator_page: fn(&LiveAllocation) -> bool,
}

impl Exclusions {
    /// Leaves nothing out.
    pub(crate) const NONE: Self = Self {
        callers: &[],
        users: &[],
        page_users: &[],
        is_likely_excluded: |_| false,
        is_allocator_page: |_| false,
    };
}

/// The live allocations that share an allocator and a [`LiveAllocation::site`].
pub(super) struct AllocationSite {
    pub(super) allocator: Allocator,
    pub(super) site: Site,
    /// The symbol of its address.
    caller: Text,
    /// The symbol of its owner, if it has one.
    owner: Option<Text>,
    /// Whether all its allocations are left out.
    is_excluded: bool,
    /// Whether it allocates the handles of processes' objects.
    pub(super) has_user_objects: bool,
    /// Whether a stack has shown that it allocates network buffers.
    has_packets: bool,
    /// Whether some were left out by their stack. Stacks are then taken for the rest of the run.
    pub(super) has_excluded_stack: bool,
    /// Whether an earlier run has reported a leak here.
    is_known_leak: bool,
    /// Whether the latest cache fill is for this site.
    pub(super) is_being_filled: bool,
    /// The first interval whose allocations have stacks, while those are being taken.
    pub(super) stacks_since: Option<usize>,
    /// Whether it is shared, and has grown while the run was idle. That is another consumer's doing.
    pub(super) grows_when_idle: bool,
    /// What was live after each interval.
    amounts: KVVec<Amount>,
    // The rest are as in `SiteHistory`.
    survivors: KVVec<u64>,
    pub(super) totals: Readings,
    bytes: u64,
    older_freed: u64,
}

impl AllocationSite {
    pub(super) fn history(&self) -> SiteHistory<'_> {
        SiteHistory {
            survivors: &self.survivors,
            totals: &self.totals,
            bytes: self.bytes,
            older_freed: self.older_freed,
            // Room for DMA can be scarce, so no more of it is lost than the proof needs.
            max_cache_entries: match self.allocator {
                Allocator::DmaBuffer | Allocator::DmaMapping => SMALL_CACHE,
                _ => LARGE_CACHE,
            },
            is_indirect: self.ring_key().is_none(),
            has_packets: self.has_packets,
        }
    }

    pub(super) fn source(&self) -> LeakSource {
        LeakSource::Site(self.allocator, self.site.key())
    }

    /// Returns the code that makes its allocations, if that is known without a stack.
    pub(super) fn name(&self) -> Option<&str> {
        // The other allocators' tracepoints name no caller.
        let has_caller = matches!(self.allocator, Allocator::Slab | Allocator::PerCpu);
        self.owner
            .as_deref()
            .or(has_caller.then_some(&*self.caller))
    }

    /// Returns its resizes, if it is a buffer that has not been seen to stop growing.
    pub(super) fn resizes(&self, state: &RunState) -> Option<Resizes> {
        // A mapping follows the size of an application's buffer.
        let resizes =
            Resizes::of(&self.amounts).filter(|_| self.allocator != Allocator::DmaMapping);
        resizes.filter(|resizes| resizes.judge(state) != Assessment::Pass)
    }

    /// Tells whether `allocation` was made here.
    pub(super) fn has(&self, allocation: &LiveAllocation) -> bool {
        self.site == allocation.site && self.allocator == allocation.allocator
    }

    /// Returns how many allocations were live at the latest count.
    pub(super) fn live(&self) -> u64 {
        self.survivors.iter().sum()
    }

    fn judge_figures(&self, state: &RunState) -> Assessment {
        match self.resizes(state) {
            _ if self.grows_when_idle => Assessment::Pass,
            Some(resizes) => resizes.judge(state),
            None => self.history().judge(state),
        }
    }

    pub(super) fn judge(&self, state: &RunState) -> Assessment {
        let assessment = self.judge_figures(state);
        // A track can see a large leak before it has the stacks, which may yet exclude it.
        let has_stacks = self
            .stacks_since
            .is_some_and(|since| since < self.survivors.len());
        if assessment == Assessment::Fail
            && state.tracked.is_some()
            && !has_stacks
            && !state.is_final
        {
            return Assessment::NeedMore;
        }
        if self.is_known_leak {
            state.for_known_leak(assessment, self.survivors.len())
        } else {
            assessment
        }
    }

    /// Tells whether its stacks may be needed for a finding.
    pub(super) fn is_suspect(&self, state: &RunState) -> bool {
        self.resizes(state).is_some()
            || self.history().is_suspect(state)
            || self.judge_figures(state) == Assessment::Fail
    }

    /// Returns the module and the size of the live objects, if they could be part of a ring.
    fn ring_key(&self) -> Option<(&str, u64)> {
        let size = self.bytes.checked_div(self.live())?;
        let symbol = match self.allocator {
            Allocator::Slab => &self.caller,
            Allocator::DmaMapping => self.owner.as_ref()?,
            _ => return None,
        };
        Some((stack::module(symbol)?, size))
    }
}

/// Every site that had an allocation live at some count.
pub(super) struct Sites {
    exclusions: &'static Exclusions,
    known_leaks: KnownLeaks,
    /// Sorted by site and allocator.
    sites: KVVec<AllocationSite>,
    /// The class of each of the tracker's stacks, once that has been looked up.
    stack_classes: KVVec<Option<StackClass>>,
    /// For each interval, what is left of it over all sites.
    kept: KVVec<Amount>,
}

impl Sites {
    pub(super) fn new(exclusions: &'static Exclusions, known_leaks: KnownLeaks) -> Result<Self> {
        Ok(Self {
            exclusions,
            known_leaks,
            sites: KVVec::new(),
            stack_classes: KVVec::from_elem(None, MAX_STACKS, GFP_KERNEL)?,
            kept: KVVec::new(),
        })
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &AllocationSite> {
        self.sites.iter()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut AllocationSite> {
        self.sites.iter_mut()
    }

    /// Returns how many intervals have ended.
    pub(super) fn intervals(&self) -> usize {
        self.kept.len()
    }

    /// Returns what is left of `interval`.
    pub(super) fn kept(&self, interval: usize) -> Option<Amount> {
        self.kept.get(interval).copied()
    }

    /// Returns what is left of all the intervals that have ended.
    pub(super) fn total_kept(&self) -> Amount {
        let mut total = Amount::default();
        for kept in &self.kept {
            total.add(kept.allocations, kept.bytes);
        }
        total
    }

    /// Returns what the interval that is running has live.
    pub(super) fn current_amount(&mut self, tracker: &Tracker) -> Result<Amount> {
        let mut amount = Amount::default();
        tracker.scan(|allocation| {
            // What is shared may be another consumer's.
            if allocation.interval == self.intervals()
                && !allocation.site.is_shared
                && !(self.exclusions.is_likely_excluded)(&allocation)
                && self.site_of(tracker, &allocation)?.is_some()
            {
                amount.add(1, allocation.size);
            }
            Ok(())
        })?;
        Ok(amount)
    }

    /// Adds an interval, and counts what is live after it.
    pub(super) fn end_interval(&mut self, tracker: &Tracker) -> Result {
        self.kept.push(Amount::default(), GFP_KERNEL)?;
        self.count(tracker)
    }

    /// Counts what is live. What an interval that has not ended allocated is left for later.
    pub(super) fn count(&mut self, tracker: &Tracker) -> Result {
        let intervals = self.intervals();
        self.kept.fill(Amount::default());
        for site in self.sites.iter_mut() {
            site.survivors.resize(intervals, 0, GFP_KERNEL)?;
            site.survivors.fill(0);
            site.bytes = 0;
        }
        tracker.scan(|allocation| {
            let Some(site) = self.site_of(tracker, &allocation)? else {
                return Ok(());
            };
            if let Some(count) = site.survivors.get_mut(allocation.interval) {
                *count += 1;
                site.bytes = site.bytes.saturating_add(allocation.size);
            }
            if let Some(kept) = self.kept.get_mut(allocation.interval) {
                kept.add(1, allocation.size);
            }
            Ok(())
        })?;

        // Each site needs a total for every interval. One that is new had nothing live before.
        for site in self.sites.iter_mut() {
            while site.totals.intervals() < intervals {
                let is_latest = site.totals.intervals() + 1 == intervals;
                let total = if is_latest { site.live() } else { 0 };
                site.totals.push(total as i64)?;
            }
            site.amounts
                .resize(intervals, Amount::default(), GFP_KERNEL)?;
            let allocations = site.live();
            if let Some(latest) = site.amounts.last_mut() {
                *latest = Amount {
                    allocations,
                    bytes: site.bytes,
                };
            }
        }
        self.count_older_freed(tracker)
    }

    /// Works out [`SiteHistory::older_freed`] for each site.
    fn count_older_freed(&mut self, tracker: &Tracker) -> Result {
        // Looking up the modules of the untracked sites is slow, so it is done once, if at all.
        let may_have_ring = self.iter().any(|site| site.ring_key().is_some());
        let net_frees = may_have_ring.then(|| tracker.untracked.net_frees());
        let net_frees = net_frees.transpose()?.unwrap_or_default();

        let mut counts = KVVec::new();
        for site in self.iter() {
            let count = site.ring_key().map_or(0, |key @ (module, size)| {
                // An older buffer makes way for one survivor only, and not for one at each site.
                let rivals = self
                    .iter()
                    .filter(|other| other.site != site.site && other.ring_key() == Some(key));
                let claimed = rivals
                    .flat_map(|other| other.survivors.iter().skip(1))
                    .sum();
                net_frees.of(module, size).saturating_sub(claimed)
            });
            counts.push(count, GFP_KERNEL)?;
        }
        for (site, count) in self.iter_mut().zip(counts) {
            site.older_freed = count;
        }
        Ok(())
    }

    /// Joins intervals.
    pub(super) fn merge(&mut self, merge: Merge) {
        merge.fold(&mut self.kept, |sum, later| {
            sum.add(later.allocations, later.bytes)
        });
        for site in self.iter_mut() {
            merge.fold(&mut site.survivors, |sum, later| *sum += later);
            merge.keep_last(&mut site.amounts);
            site.totals.merge(merge);
        }
    }

    /// Tells whether `allocation` is left out although its site is not.
    pub(super) fn is_excluded(&self, allocation: &LiveAllocation) -> bool {
        self.stack_class(allocation) == Some(StackClass::Excluded)
            || (self.exclusions.is_allocator_page)(allocation)
    }

    fn stack_class(&self, allocation: &LiveAllocation) -> Option<StackClass> {
        *self.stack_classes.get(allocation.stack?)?
    }

    /// Returns the site of `allocation`, which is added if it is new, unless it is left out.
    #[inline(always)]
    fn site_of(
        &mut self,
        tracker: &Tracker,
        allocation: &LiveAllocation,
    ) -> Result<Option<&mut AllocationSite>> {
        let key = (allocation.site, allocation.allocator);
        let place = self
            .sites
            .binary_search_by_key(&key, |site| (site.site, site.allocator));
        // Most of what outlives an interval is the allocators' own, so that case is the quick one.
        match place.ok().and_then(|index| self.sites.get(index)) {
            Some(site) if site.is_excluded => Ok(None),
            _ => self.site_of_slow(tracker, allocation, place),
        }
    }

    /// Does the rest for [`Self::site_of`], which has found the site or the `place` to insert it.
    fn site_of_slow(
        &mut self,
        tracker: &Tracker,
        allocation: &LiveAllocation,
        place: Result<usize, usize>,
    ) -> Result<Option<&mut AllocationSite>> {
        self.classify_stack(tracker, allocation)?;
        if (self.exclusions.is_allocator_page)(allocation) {
            return Ok(None);
        }
        if let Err(index) = place {
            self.insert_site(tracker, index, allocation)?;
        }
        let class = self.stack_class(allocation);
        let has_excluded_stack = class == Some(StackClass::Excluded);
        let is_guessed =
            allocation.stack.is_none() && (self.exclusions.is_likely_excluded)(allocation);
        let (Ok(index) | Err(index)) = place;
        Ok(self.sites.get_mut(index).and_then(|site| {
            site.has_excluded_stack |= has_excluded_stack;
            site.has_packets |= class == Some(StackClass::Packets);
            // A guess alone could hide a leak, so it counts only once a stack has borne it out.
            let is_guess_confirmed = is_guessed && site.has_excluded_stack;
            let is_excluded = site.is_excluded || has_excluded_stack || is_guess_confirmed;
            (!is_excluded).then_some(site)
        }))
    }

    fn insert_site(
        &mut self,
        tracker: &Tracker,
        index: usize,
        allocation: &LiveAllocation,
    ) -> Result {
        let Site { address, owner, .. } = allocation.site;
        let caller = tracker.code.symbol(address)?;
        let owner = (owner != 0)
            .then(|| tracker.code.symbol(owner))
            .transpose()?;
        let function = stack::function(&caller);
        let site = AllocationSite {
            allocator: allocation.allocator,
            site: allocation.site,
            has_user_objects: USER_OBJECT_ALLOCATORS.contains(&function),
            has_packets: false,
            // Rust code is this module's own.
            is_excluded: self.exclusions.callers.contains(&function) || stack::is_rust(&caller),
            caller,
            owner,
            has_excluded_stack: false,
            is_known_leak: self.known_leaks.has(LeakSource::Site(
                allocation.allocator,
                allocation.site.key(),
            )),
            is_being_filled: false,
            stacks_since: None,
            grows_when_idle: false,
            amounts: KVVec::new(),
            survivors: KVVec::from_elem(0, self.intervals(), GFP_KERNEL)?,
            totals: Readings::default(),
            bytes: 0,
            older_freed: 0,
        };
        self.sites.reserve(1, GFP_KERNEL)?;
        let inserted = self.sites.insert_within_capacity(index, site);
        inserted.map_err(|_| ENOMEM)
    }

    /// Decides the class of the stack of `allocation`, if it has one that is new.
    fn classify_stack(&mut self, tracker: &Tracker, allocation: &LiveAllocation) -> Result {
        let Some(index) = allocation.stack else {
            return Ok(());
        };
        let Some(class @ None) = self.stack_classes.get_mut(index) else {
            return Ok(());
        };
        // A probe may still be writing the stack, in which case the next count decides.
        if let Some(frames) = tracker.stack(index) {
            let symbols = tracker.code.symbols(&frames)?;
            let Exclusions {
                users, page_users, ..
            } = self.exclusions;
            let is_pages = allocation.allocator == Allocator::Pages;
            let mut functions = symbols.iter().map(|symbol| stack::function(symbol));
            let has_user = functions.any(|function| {
                users.contains(&function) || is_pages && page_users.contains(&function)
            });
            *class = Some(if has_user || stack::is_own_allocation(&symbols) {
                StackClass::Excluded
            } else if symbols
                .iter()
                .any(|symbol| stack::function(symbol).ends_with("_alloc_skb"))
            {
                StackClass::Packets
            } else {
                StackClass::Ordinary
            });
        }
        Ok(())
    }
}
