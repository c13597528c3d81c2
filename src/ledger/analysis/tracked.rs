// SPDX-License-Identifier: GPL-2.0

//! Judges the figures of a track, whose work is somebody else's.
//!
//! That work cannot be paused for late frees, and need not destroy its objects between readings.
//! So two other pieces of evidence stand in:
//!
//! - An interval is *mature* once its late frees have had the time to arrive.
//! - What survives from an interval is *unowned* if none of the objects that were created in that
//!   interval still exists.
//!
//! A leak leaves unowned survivors in one mature interval after another. Where every interval
//! leaves objects, it shows as a total that keeps rising while the objects do not.

use super::{
    cache_fill::{LARGE_CACHE, SMALL_CACHE},
    survivors::{
        cache_entries, intervals_with_survivors, is_even, SiteHistory, ROUGHLY_EVEN_PERCENT,
    },
    trend, Assessment, RunState, GROWING_INTERVALS,
};
use crate::sys::SECOND;
use core::ops::Range;

/// The most intervals that a track keeps, with the warm-up. Each has a bit in a word.
pub(crate) const MAX_TRACKED_INTERVALS: usize = 61;
/// The intervals that a pass takes, with the warm-up, while the track can go on.
pub(crate) const MIN_PASSING_INTERVALS: usize = 8;
/// With marks, growth by fewer entries than a cache may have must show in this many intervals...
const MARKED_GROWING_INTERVALS: usize = 12;
/// ...and go on for this long, in which most caches fill.
const SMALL_FILL_TIME: u64 = 60 * SECOND;
/// Without marks, it must show in this many.
const TIMED_GROWING_INTERVALS: usize = 24;
/// A total whose survivors could all belong to objects passes after this many recent rises.
const MAX_OWNED_RISES: usize = 2;
/// Growth is followed until it has outgrown a large cache, if that takes no longer than this.
const LARGE_FILL_TIME: u64 = 120 * SECOND;

/// What a track knows besides the figures that are judged.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TrackState {
    /// Whether marks end the intervals, and not the clock.
    pub(crate) has_marks: bool,
    /// How long the intervals took together, in nanoseconds.
    pub(crate) nanos: u64,
    /// How many of the first intervals are mature.
    pub(crate) mature: usize,
    /// How many intervals there are up to the last in which the followed code allocated anything.
    pub(crate) active: usize,
    /// A bit for each interval that has left objects.
    pub(crate) with_objects: u64,
    /// Whether the objects that were created during the track are still getting more.
    pub(crate) objects_grow: bool,
    /// Whether any process has a device open.
    pub(crate) has_processes: bool,
}

/// Returns a bit for each interval whose count is not 0.
pub(crate) fn interval_bits(counts: &[u64]) -> u64 {
    let bits = counts.iter().zip(0..u64::BITS);
    bits.fold(0, |all, (&count, bit)| all | u64::from(count > 0) << bit)
}

/// Something that grows as a leak does.
struct Growth {
    /// In how many intervals it grew.
    intervals: usize,
    entries: u64,
    /// The most entries that it could hold if it were a cache.
    max_entries: u64,
    /// Whether it could be a ring whose older entries are freed unseen.
    may_be_ring: bool,
}

impl TrackState {
    pub(super) fn has_objects(&self, interval: usize) -> bool {
        // A reading can come between the creation of an object and its allocations.
        let bits = self.with_objects | self.with_objects << 1 | self.with_objects >> 1;
        bits.checked_shr(interval as u32)
            .is_none_or(|bits| bits & 1 == 1)
    }

    /// Returns the unowned survivors of each of `intervals` that is mature.
    fn unowned<'a>(
        &'a self,
        survivors: &'a [u64],
        intervals: Range<usize>,
    ) -> impl Iterator<Item = u64> + Clone + 'a {
        let end = intervals.end.min(self.mature);
        let numbered = survivors.iter().enumerate().take(end).skip(intervals.start);
        numbered.map(|(interval, &count)| if self.has_objects(interval) { 0 } else { count })
    }

    fn unowned_intervals(&self, survivors: &[u64], intervals: Range<usize>) -> usize {
        let unowned = self.unowned(survivors, intervals);
        unowned.filter(|&count| count > 0).count()
    }

    /// Returns how many of `intervals` are judged, for something that has grown in `growing`.
    ///
    /// Growth that stopped only when the workload did has not been seen to end.
    fn judged_intervals(&self, intervals: usize, growing: usize) -> usize {
        // Only the ledgers of allocations see activity, and they may be off.
        if self.has_marks || growing < GROWING_INTERVALS || self.active == 0 {
            intervals
        } else {
            intervals.min(self.active)
        }
    }

    /// Judges a site.
    pub(super) fn judge_site(&self, site: &SiteHistory<'_>, state: &RunState) -> Assessment {
        let all = 1..site.survivors.len();
        let growing = self.unowned_intervals(site.survivors, all.clone());
        let count = self.judged_intervals(all.end, growing);
        let survivors = site.survivors.get(..count).unwrap_or_default();
        let totals = site.totals.values().get(..count).unwrap_or_default();
        if count < 2 || count < MIN_PASSING_INTERVALS && !state.is_final {
            return state.undecided();
        }
        if site.is_ring() {
            return Assessment::Pass;
        }

        // No cache keeps this much, though one buffer that is set up late may.
        let live = site.live().unsigned_abs();
        let unowned: u64 = self.unowned(site.survivors, all).sum();
        let gained = live.saturating_sub(totals.first().map_or(0, |total| total.unsigned_abs()));
        let kept = unowned.min(gained);
        let kept = cache_entries(kept, (site.bytes / live.max(1)).saturating_mul(kept));
        if kept > LARGE_CACHE && growing > 1 {
            return Assessment::Fail;
        }
        // With no marks, a short workload that has leaked looks like a cache that has filled.
        let is_doubtful = !self.has_marks && kept > SMALL_CACHE;
        if !is_doubtful && self.has_stopped_growing(survivors, totals) {
            return Assessment::Pass;
        }

        let mut stretches = trend::stretches(1..count.min(self.mature).max(1));
        let growing = stretches.find_map(|stretch| self.leaking_intervals(site, totals, stretch));
        let Some(intervals) = growing else {
            return state.undecided();
        };
        let growth = Growth {
            intervals,
            entries: cache_entries(live, site.bytes),
            max_entries: site.max_cache_entries,
            may_be_ring: site.has_packets || site.is_indirect && !self.has_marks,
        };
        self.judge_growth(&growth, state)
    }

    fn has_stopped_growing(&self, survivors: &[u64], totals: &[i64]) -> bool {
        let recent = trend::recent(survivors.len());
        if intervals_with_survivors(survivors.get(recent.clone()).unwrap_or_default()) == 0 {
            return true;
        }
        // What objects share, such as the nodes of an xarray, reaches a new high now and then.
        let mut kept = recent
            .clone()
            .filter(|&interval| survivors.get(interval) > Some(&0));
        let rises = trend::rises(totals.get(recent.start - 1..).unwrap_or_default());
        let is_seldom = rises <= MAX_OWNED_RISES && survivors.len() >= MIN_PASSING_INTERVALS;
        if is_seldom && kept.all(|interval| self.has_objects(interval)) {
            return true;
        }
        // Late frees leave survivors only in the newest intervals.
        let mature = survivors.get(recent.start..self.mature.min(recent.end));
        if mature.is_some_and(|mature| {
            mature.len() >= recent.len().div_ceil(2) && intervals_with_survivors(mature) == 0
        }) && !trend::keeps_rising(totals.get(recent.start..).unwrap_or_default())
        {
            return true;
        }
        // The ups and downs of a total can hide a slow leak, which the ages still show.
        let judged = 1..survivors.len().min(self.mature);
        let may_hide_leak = trend::is_noisy(totals.get(recent.start..).unwrap_or_default())
            && self.unowned_intervals(survivors, judged.clone()) >= GROWING_INTERVALS
            && is_even(
                survivors.get(judged).unwrap_or_default(),
                ROUGHLY_EVEN_PERCENT,
            );
        trend::is_level(totals) && !may_hide_leak
    }

    /// Returns how many of the intervals of `stretch` have leaked, if the site has throughout it.
    fn leaking_intervals(
        &self,
        site: &SiteHistory<'_>,
        totals: &[i64],
        stretch: Range<usize>,
    ) -> Option<usize> {
        let survivors = site.survivors.get(stretch.clone())?;
        let totals = totals.get(stretch.start.checked_sub(1)?..)?;
        // Survivors that only replaced others in a cache add nothing to the total.
        let gained = site
            .live()
            .saturating_sub(*totals.first()?)
            .max(0)
            .unsigned_abs();
        if !is_even(survivors, ROUGHLY_EVEN_PERCENT) || 2 * gained < survivors.iter().sum() {
            return None;
        }
        let growing = intervals_with_survivors(survivors);
        // A cache that is full replaces its entries, or stops where it grew in most intervals.
        let is_flat = totals
            .last_chunk()
            .is_some_and(|&[a, b, c]| a == b && b == c);
        let last_two = site.survivors.last_chunk::<2>();
        let replaces = last_two.is_some_and(|last| intervals_with_survivors(last) == 2);
        if is_flat && (replaces || 4 * growing >= 3 * survivors.len()) {
            return None;
        }
        let unowned = self.unowned_intervals(site.survivors, stretch);
        let intervals = if !self.objects_grow && trend::keeps_rising(totals) {
            growing
        } else {
            unowned
        };
        (intervals >= GROWING_INTERVALS).then_some(intervals)
    }

    /// Judges a counter by its `totals`. It could be a cache of up to `max_entries`.
    pub(crate) fn judge_totals(
        &self,
        totals: &[i64],
        max_entries: u64,
        state: &RunState,
    ) -> Assessment {
        let latest = totals.last().copied().unwrap_or(0);
        let entries = latest.saturating_sub(totals.first().copied().unwrap_or(0));
        let count = self.judged_intervals(totals.len(), trend::rises(totals));
        let totals = totals.get(..count).unwrap_or_default();
        if count < 2 || count < MIN_PASSING_INTERVALS && !state.is_final {
            return state.undecided();
        }
        // With no marks, a short workload that has leaked looks like a cache that has filled.
        let is_unowned = max_entries > 0 && self.with_objects == 0;
        let is_doubtful = !self.has_marks && is_unowned && entries > SMALL_CACHE as i64;
        // With few readings, there is no telling ups and downs from a rise.
        let is_level = count >= MIN_PASSING_INTERVALS && trend::is_level(totals);
        if entries <= 0 || is_level && !is_doubtful {
            return Assessment::Pass;
        }
        let growing = trend::stretches(0..count).find_map(|stretch| {
            // What is given back late makes a total rise for as long as the delay.
            let is_mature = self.mature >= stretch.end - stretch.len() / 2;
            let values = totals.get(stretch)?;
            let has_stayed = values.last().is_some_and(|&last| latest >= last);
            (is_mature && has_stayed && trend::keeps_rising(values)).then(|| trend::rises(values))
        });
        match growing {
            Some(intervals @ GROWING_INTERVALS..) if !self.objects_grow => {
                let growth = Growth {
                    intervals,
                    entries: entries.unsigned_abs(),
                    max_entries,
                    may_be_ring: false,
                };
                self.judge_growth(&growth, state)
            }
            _ => state.undecided(),
        }
    }

    /// Tells a leak from a cache, as far as the pace of the workload allows.
    fn judge_growth(&self, growth: &Growth, state: &RunState) -> Assessment {
        let can_wait = self.has_marks && !state.is_final;
        let is_proved = if growth.entries > SMALL_CACHE {
            let fill_time = (self.nanos / growth.entries).saturating_mul(growth.max_entries);
            growth.entries > growth.max_entries || !can_wait || fill_time > LARGE_FILL_TIME
        } else if growth.may_be_ring {
            false
        } else if can_wait {
            let has_had_time = self.nanos >= SMALL_FILL_TIME || growth.max_entries == 0;
            growth.intervals >= MARKED_GROWING_INTERVALS && has_had_time
        } else {
            self.has_marks || growth.intervals >= TIMED_GROWING_INTERVALS
        };
        if is_proved {
            Assessment::Fail
        } else {
            state.undecided()
        }
    }

    /// Tells whether the stacks of a site with these `survivors` may be needed for a finding.
    pub(super) fn is_suspect(&self, site: &SiteHistory<'_>) -> bool {
        // A leak has to have its stacks by the time that it is mature, so maturity is assumed.
        let aged = Self {
            mature: site.survivors.len().saturating_sub(1),
            ..*self
        };
        let recent = trend::recent(site.survivors.len());
        let is_rising = trend::may_be_rising(site.totals.values());
        is_rising && !self.objects_grow || aged.unowned_intervals(site.survivors, recent) >= 2
    }
}
