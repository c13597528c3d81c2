// SPDX-License-Identifier: GPL-2.0

//! Judges one allocation site by the ages of its *survivors*, the allocations that are still live.
//!
//! A leak leaves survivors from every part of the run. So a site passes once a *clean window*, a
//! few intervals in a row, has left none. It does not matter what came before that (warm-up, a pool
//! filling) or what the last intervals still hold (late frees, a cache of the newest objects).
//! Late frees can delay a clean window, but cannot produce one.
//!
//! Survivors for each interval, oldest first:
//!
//! ```text
//! one-time set-up    9 0 0 0 0 0 0    passes by its clean window
//! late frees         0 0 0 0 0 2 5    passes once a clean window has aged
//! random eviction    1 1 2 3 4 6 9    passes since its total has stopped growing
//! leak               5 4 4 4 4 4 4    fails once it has outgrown any cache
//! ```

use super::{
    cache_fill::{LARGE_CACHE, MAX_CACHE_BYTES},
    readings::Reading,
    Assessment, Readings, RunState, GROWING_INTERVALS,
};

/// The intervals after a clean window that may still have survivors.
const RECENT_INTERVALS: usize = 2;
/// The allocations by which those intervals may raise the total above any that was seen before.
const MAX_RECENT_GROWTH: i64 = 8;
/// The survivors of one half of a leak's intervals are at most this percentage of the other's...
pub(super) const ROUGHLY_EVEN_PERCENT: u64 = 300;
/// ...and at most this, if there is no reliable total to confirm the leak.
const EVEN_PERCENT: u64 = 115;
/// The run's allocations that one object of another consumer can keep alive, by sharing them.
///
/// One mlx4 QP holds a chunk of ICM in each of six tables, and they come from the same sites.
const SHARED_PER_FOREIGN_OBJECT: u64 = 8;

/// The most entries that a ring is taken to have.
const MAX_RING_ENTRIES: u64 = 1 << 15;
/// A ring that gains this many entries in an interval soon wraps, so the run waits for that.
const FAST_RING_ENTRIES: i64 = 1 << 9;

/// The history of one allocation site.
pub(crate) struct SiteHistory<'a> {
    /// For each interval, how many of its allocations are live now.
    pub(crate) survivors: &'a [u64],
    /// How many allocations were live after each interval.
    pub(crate) totals: &'a Readings,
    /// The bytes that are live.
    pub(crate) bytes: u64,
    /// How many allocations of this size, from before the run, the same module has freed since.
    pub(crate) older_freed: u64,
    /// The most entries that a cache at this site is taken to have.
    pub(crate) max_cache_entries: u64,
    /// Whether the module allocates through a helper, so that `older_freed` is not known.
    pub(crate) is_indirect: bool,
    /// Whether it allocates network buffers, which a receive ring keeps and the network stack frees.
    pub(crate) has_packets: bool,
}

/// Returns the entries that `allocations` of so many `bytes` count as, against the size of a cache.
pub(crate) fn cache_entries(allocations: u64, bytes: u64) -> u64 {
    // Repeating a huge leak thousands of times would exhaust the machine, so it counts as having
    // outgrown every cache already.
    if bytes > MAX_CACHE_BYTES {
        allocations.saturating_add(LARGE_CACHE)
    } else {
        allocations
    }
}

impl SiteHistory<'_> {
    /// Judges the site.
    pub(crate) fn judge(&self, state: &RunState) -> Assessment {
        if let Some(tracked) = state.tracked {
            return tracked.judge_site(self, state);
        }
        let assessment = self.judge_survivors(state);
        if assessment == Assessment::Pass || !self.is_ring() {
            return assessment;
        }
        // A leak looks like a ring too while the module drains a pool of the same size. So where
        // it takes few intervals, the run goes on until the ring wraps or the pool is empty.
        let intervals = self.survivors.len();
        let previous = intervals.checked_sub(2);
        let previous_total = previous.and_then(|interval| self.totals.after(interval));
        let wraps_soon = self.live() - previous_total.unwrap_or(0) >= FAST_RING_ENTRIES;
        if state.is_final || state.window_after(intervals).is_some() && !wraps_soon {
            Assessment::Pass
        } else {
            Assessment::NeedMore
        }
    }

    /// Tells whether the site would not pass if it were not taken for a ring.
    pub(crate) fn passes_only_as_ring(&self, state: &RunState) -> bool {
        self.is_ring() && self.judge_survivors(state) != Assessment::Pass
    }

    /// Tells whether something from after the warm-up has outlived a further interval.
    pub(crate) fn is_suspect(&self, state: &RunState) -> bool {
        if let Some(tracked) = state.tracked {
            return tracked.is_suspect(self);
        }
        let last = self.survivors.len().saturating_sub(1);
        let survivors = self.survivors.get(self.first_suspect_interval(state)..last);
        intervals_with_survivors(survivors.unwrap_or_default()) > 0
    }

    /// Returns the first interval whose survivors count against the site.
    pub(crate) fn first_suspect_interval(&self, state: &RunState) -> usize {
        if state.tracked.is_some() {
            let mut later = self.survivors.iter().skip(1);
            return 1 + later.position(|&count| count > 0).unwrap_or(0);
        }
        let window = state.window_after(self.survivors.len());
        let after_clean = window.and_then(|window| self.after_last_clean_window(window));
        after_clean.unwrap_or(1)
    }

    /// Tells whether objects that other consumers gained could account for the growth.
    pub(crate) fn others_could_explain(&self, state: &RunState) -> bool {
        let growth = match self.earlier_total(state) {
            Some(earlier) => (self.live() - earlier.value).max(0).unsigned_abs(),
            None => {
                let first = self.first_suspect_interval(state);
                self.survivors.iter().skip(first).sum()
            }
        };
        let max_shared = state
            .foreign_objects
            .saturating_mul(SHARED_PER_FOREIGN_OBJECT);
        (1..=max_shared).contains(&growth)
    }

    pub(super) fn live(&self) -> i64 {
        self.survivors.iter().sum::<u64>() as i64
    }

    /// Returns the interval that follows the last clean window, if there was one.
    fn after_last_clean_window(&self, window: usize) -> Option<usize> {
        let after_warm_up = self.survivors.get(1..)?;
        let mut windows = after_warm_up.windows(window.max(1));
        let start = windows.rposition(|survivors| intervals_with_survivors(survivors) == 0)?;
        Some(1 + start + window)
    }

    /// Returns the reliable total, at least a window old, with which the present one is compared.
    fn earlier_total(&self, state: &RunState) -> Option<Reading> {
        let intervals = self.survivors.len();
        let window = state.window_after(intervals)?;
        let reliable = self.totals.reliable();
        let mut old_enough = reliable.filter(|reading| reading.interval + window < intervals);
        // One from the middle of the suspect intervals gives a cache the first half to fill in.
        let middle = (self.first_suspect_interval(state) + intervals) / 2;
        let near_middle = old_enough
            .clone()
            .rfind(|reading| reading.interval < middle);
        near_middle.or(old_enough.next())
    }

    /// Tells whether the survivors have only taken the place of allocations from before the run.
    ///
    /// A ring of buffers that was full before the run, such as the receive queue of the MAD layer,
    /// keeps all that the run allocates until it has wrapped. A run of few connections would take
    /// hundreds of intervals for that, but the counts show that the module holds no more than it
    /// did. Far more frees than survivors have some other cause, and excuse nothing.
    pub(super) fn is_ring(&self) -> bool {
        let live = self.live().unsigned_abs();
        (1..=MAX_RING_ENTRIES).contains(&live)
            && (live..=live + live / 8).contains(&self.older_freed)
    }

    /// Judges the site as if it could not be a ring.
    fn judge_survivors(&self, state: &RunState) -> Assessment {
        let intervals = self.survivors.len();
        let Some(window) = state.window_after(intervals) else {
            // A run that ends with its warm-up passes only if nothing at all is left.
            return if state.is_final && self.live() == 0 {
                Assessment::Pass
            } else if state.is_final && !state.is_settled {
                Assessment::NeedSettle
            } else {
                state.undecided()
            };
        };
        let after_clean = self.after_last_clean_window(window);
        let first_suspect = after_clean.unwrap_or(1);
        let suspect = self.survivors.get(first_suspect..).unwrap_or_default();
        let growing = intervals_with_survivors(suspect);
        // A pool at the same site hands out old allocations for new objects. What then leaks is
        // old, so the ages can show a clean window, and only the totals show the leak.
        let total_keeps_rising = self.totals.rises_across_settles(state);

        // The usual way to pass: a clean window, and little since.
        let is_quiet_since = growing <= RECENT_INTERVALS && !self.has_new_peak();
        if after_clean.is_some() && is_quiet_since && !total_keeps_rising {
            let earlier = self.survivors.get(1..first_suspect).unwrap_or_default();
            let clean = earlier
                .iter()
                .rev()
                .take_while(|&&count| count == 0)
                .count();
            let needed = state.clean_intervals_needed(window, intervals_with_survivors(earlier));
            return if clean >= needed {
                Assessment::Pass
            } else {
                Assessment::NeedMore
            };
        }

        // The other way: a cache that replaces its entries slowly has survivors of every age, but
        // its total is level. Totals include late frees, so they count only after settling.
        let earlier_total = self.earlier_total(state);
        let is_level = earlier_total
            .is_some_and(|earlier| state.has_stopped_growing(earlier.value, self.live()));
        if !state.is_settled {
            // Settling is slow, so it waits until it could confirm a level total, give the first
            // reliable one or confirm a leak, or until the run is already long.
            let needs_total =
                intervals > GROWING_INTERVALS && (is_level || earlier_total.is_none());
            let is_worth_settling = needs_total
                || growing >= GROWING_INTERVALS
                || suspect.len() > 4 * GROWING_INTERVALS;
            return if state.is_final || is_worth_settling {
                Assessment::NeedSettle
            } else {
                Assessment::NeedMore
            };
        }
        if is_level {
            return Assessment::Pass;
        }

        let grows_as_leak = total_keeps_rising || self.accumulates_evenly(state, suspect);
        if !grows_as_leak || self.others_could_explain(state) {
            return state.undecided();
        }
        let entries = cache_entries(self.live().unsigned_abs(), self.bytes);
        state.judge_steady_growth(entries, self.max_cache_entries)
    }

    /// Tells whether the `suspect` intervals left survivors evenly, and added them to the total.
    fn accumulates_evenly(&self, state: &RunState, suspect: &[u64]) -> bool {
        let intervals = self.survivors.len();
        let growing = intervals_with_survivors(suspect);
        // Survivors that only replaced others in a cache add nothing to the total.
        let adds_to_total = match self.earlier_total(state) {
            Some(earlier) => {
                // The last interval may hold a cache's newest entries on top of the leak.
                let since = self.survivors.get(earlier.interval + 1..intervals - 1);
                let survivors: u64 = since.unwrap_or_default().iter().sum();
                self.live() - earlier.value >= survivors.max(1) as i64
            }
            // With no reliable total, replacement shows only in the ages: the old ones are fewer.
            None => {
                state.is_final && growing >= GROWING_INTERVALS && is_even(suspect, EVEN_PERCENT)
            }
        };
        // If every total is reliable, an interval has grown only if its total has too.
        let grown = if self.totals.has_fallen() {
            growing
        } else {
            growing.min(self.totals.rises())
        };
        state.grew_often_enough(grown, intervals)
            && adds_to_total
            && is_even(suspect, ROUGHLY_EVEN_PERCENT)
    }

    /// Tells whether the recent intervals hold more than ever before, as when a leak has just begun.
    fn has_new_peak(&self) -> bool {
        let earlier = 0..self.survivors.len().saturating_sub(RECENT_INTERVALS).max(1);
        let totals = earlier.filter_map(|interval| self.totals.after(interval));
        totals
            .max()
            .is_some_and(|peak| self.live() > peak + MAX_RECENT_GROWTH)
    }
}

pub(super) fn intervals_with_survivors(survivors: &[u64]) -> usize {
    survivors.iter().filter(|&&count| count > 0).count()
}

/// Tells whether `survivors` are spread evenly, unlike those of a cache that is filling or ageing.
///
/// Neither half of the intervals may have more than `percent` of what the other has.
pub(super) fn is_even(survivors: &[u64], percent: u64) -> bool {
    // The last interval may hold a cache's newest entries on top of the leak.
    let Some((&last, others)) = survivors.split_last() else {
        return false;
    };
    // The halves can differ in length, so each sum is weighted by the length of the other.
    let (older, newer) = others.split_at(others.len() / 2);
    let older_rate = older.iter().sum::<u64>() * newer.len() as u64;
    let newer_rate = newer.iter().sum::<u64>() * older.len() as u64;
    let is_balanced = 100 * older_rate.max(newer_rate) <= percent * older_rate.min(newer_rate);
    // A last interval that left much less than any other shows a cache that has just become full.
    let has_stopped = 2 * last < others.iter().copied().min().unwrap_or(0);
    is_balanced && !has_stopped
}
