// SPDX-License-Identifier: GPL-2.0

//! Judges one allocation site by the ages of the allocations that are still live.
//!
//! A leak leaves survivors from every stretch of the run. So one window of intervals that left none
//! clears the site, whatever came before it (warm-up, a pool filling) and whatever the last intervals
//! still hold (late frees, a cache that keeps the newest objects). Lateness can only delay that
//! proof; it cannot fake it.

use super::{
    fill::{CACHE_BYTES, LARGE_CACHE},
    Assessment, Levels, Stage, PROOF,
};

/// Intervals after the clean window that may still hold something.
const RECENT: usize = 2;
/// Allocations by which those intervals may raise the total above any that was seen before.
const STRAYS: i64 = 8;
/// The percentage of one half's survivors that the other half of a leak may have...
const ROUGHLY_EVEN: u64 = 300;
/// ...and the same when no total supports the accusation.
const EVEN: u64 = 115;
/// Allocations of ours that one object of another consumer can keep alive, by sharing them.
///
/// One mlx4 QP holds a chunk of ICM in each of six tables, and they come from the same sites.
const PINNED_PER_OBJECT: u64 = 8;

/// The most entries that a ring is taken to have.
const LARGEST_RING: u64 = 1 << 15;
/// A ring that gains this many entries in an interval soon turns over, and is made to.
const QUICK_RING: i64 = 1 << 9;

/// The history of one site.
pub(crate) struct Site<'a> {
    /// For each interval, how many of its allocations are live now.
    pub(crate) born: &'a [u64],
    /// How many allocations were live after each interval.
    pub(crate) totals: &'a Levels,
    /// The bytes that are live.
    pub(crate) bytes: u64,
    /// By how many the module's other allocations of this size have fallen since the run began.
    pub(crate) displaced: u64,
    /// The most entries that a cache at this site is taken to have.
    pub(crate) cache: u64,
}

/// Returns the entries that `allocations` of so many `bytes` count as, against the size of a cache.
pub(crate) fn cache_entries(allocations: u64, bytes: u64) -> u64 {
    if bytes > CACHE_BYTES {
        allocations.saturating_add(LARGE_CACHE)
    } else {
        allocations
    }
}

impl Site<'_> {
    /// Returns the interval after the last clean window, if there was one.
    fn clean_until(&self, window: usize) -> Option<usize> {
        let measured = self.born.get(1..)?;
        let mut windows = measured.windows(window.max(1));
        let clean = windows.rposition(|intervals| intervals.iter().all(|&count| count == 0))?;
        Some(1 + clean + window)
    }

    /// Returns the first interval that is held against the site.
    pub(crate) fn suspect_since(&self, stage: &Stage) -> usize {
        let window = stage.window_after(self.born.len());
        window.and_then(|it| self.clean_until(it)).unwrap_or(1)
    }

    fn live(&self) -> i64 {
        self.born.iter().sum::<u64>() as i64
    }

    /// Returns the earlier interval, and its total, with which the present total is compared.
    ///
    /// That is the middle of the suspect intervals if it can be believed, to let a cache fill first.
    fn base(&self, stage: &Stage) -> Option<(usize, i64)> {
        let intervals = self.born.len();
        let window = stage.window_after(intervals)?;
        let middle = (self.suspect_since(stage) + intervals) / 2;
        let trusted = self.totals.trusted();
        let mut older = trusted.filter(|&(interval, _)| interval + window < intervals);
        let base = older.clone().rfind(|&(interval, _)| interval < middle);
        base.or(older.next())
    }

    /// Tells whether objects that other consumers gained could account for the growth.
    pub(crate) fn is_shared(&self, stage: &Stage) -> bool {
        let growth = match self.base(stage) {
            Some((_, total)) => (self.live() - total).max(0).unsigned_abs(),
            None => self.born.iter().skip(self.suspect_since(stage)).sum(),
        };
        (1..=stage.foreign.saturating_mul(PINNED_PER_OBJECT)).contains(&growth)
    }

    /// Tells whether the live allocations have only taken the place of older ones.
    ///
    /// A ring of buffers that was full before the run, such as the receive queue of the MAD layer,
    /// keeps all that the run allocates until it has turned over. A run of few connections would
    /// take hundreds of intervals for that, but the counts prove that the module holds no more than it
    /// did. Far more frees than survivors have some other cause, and excuse nothing.
    fn is_ring(&self) -> bool {
        let live = self.live().unsigned_abs();
        (1..=LARGEST_RING).contains(&live) && (live..=live + live / 8).contains(&self.displaced)
    }

    /// Tells whether the site passes only because it is a ring.
    pub(crate) fn is_excused(&self, stage: &Stage) -> bool {
        self.is_ring() && self.judge_ages(stage) != Assessment::Pass
    }

    /// Judges the site.
    pub(crate) fn judge(&self, stage: &Stage) -> Assessment {
        let assessment = self.judge_ages(stage);
        if assessment == Assessment::Pass || !self.is_ring() {
            return assessment;
        }
        // A pool that is being drained hides a leak in the same way, until it is empty.
        let intervals = self.born.len();
        let before = intervals
            .checked_sub(2)
            .and_then(|interval| self.totals.after(interval));
        let is_quick = self.live() - before.unwrap_or(0) >= QUICK_RING;
        if stage.last || stage.window_after(intervals).is_some() && !is_quick {
            Assessment::Pass
        } else {
            Assessment::NeedMore
        }
    }

    fn judge_ages(&self, stage: &Stage) -> Assessment {
        let intervals = self.born.len();
        let Some(window) = stage.window_after(intervals) else {
            return match (stage.last, stage.settled) {
                (true, _) if self.born.iter().all(|&count| count == 0) => Assessment::Pass,
                (true, false) => Assessment::NeedSettle,
                _ => stage.undecided(),
            };
        };
        let clean_until = self.clean_until(window);
        let since = clean_until.unwrap_or(1);
        let tail = self.born.get(since..).unwrap_or_default();
        let growing = occupied(tail);
        // A cache at the same site blurs the ages, and leaves only the totals to go by.
        let climbs = self.totals.climbs(stage);
        if clean_until.is_some() && growing <= RECENT && !self.surges() && !climbs {
            let before = self.born.get(1..since).unwrap_or_default();
            let clean = before.iter().rev().take_while(|&&count| count == 0).count();
            return match clean >= stage.probation(window, occupied(before)) {
                true => Assessment::Pass,
                false => Assessment::NeedMore,
            };
        }

        // A cache that replaces its entries slowly has survivors of every age too, but its total
        // is level.
        let base = self.base(stage);
        let level = base.is_some_and(|(_, total)| stage.is_level(total, self.live()));
        if !stage.settled {
            let telling = intervals > PROOF && (level || base.is_none());
            let due = telling || growing >= PROOF || tail.len() > 4 * PROOF;
            return match stage.last || due {
                true => Assessment::NeedSettle,
                false => Assessment::NeedMore,
            };
        }
        if level {
            return Assessment::Pass;
        }

        if !(climbs || self.is_plain_leak(stage, tail)) || self.is_shared(stage) {
            return stage.undecided();
        }
        stage.accuse(
            cache_entries(self.live().unsigned_abs(), self.bytes),
            self.cache,
        )
    }

    /// Tells whether the intervals of `tail` left survivors evenly, and added them to the total.
    fn is_plain_leak(&self, stage: &Stage, tail: &[u64]) -> bool {
        let (intervals, growing) = (self.born.len(), occupied(tail));
        // Survivors that only replaced others add nothing to the total. Where no earlier total
        // can be believed, it shows in their ages alone: the old ones are fewer.
        let added = match self.base(stage) {
            Some((interval, total)) => {
                let newer = self
                    .born
                    .get(interval + 1..intervals - 1)
                    .unwrap_or_default();
                self.live() - total >= newer.iter().sum::<u64>().max(1) as i64
            }
            None => stage.last && growing >= PROOF && is_steady(tail, EVEN),
        };
        let rises = match self.totals.is_late() {
            true => growing,
            false => growing.min(self.totals.rises()),
        };
        stage.proves(rises, intervals) && added && is_steady(tail, ROUGHLY_EVEN)
    }

    /// Tells whether the recent intervals hold more than ever before, as when a leak has just begun.
    fn surges(&self) -> bool {
        let earlier = 0..self.born.len().saturating_sub(RECENT).max(1);
        let peak = earlier
            .filter_map(|interval| self.totals.after(interval))
            .max();
        peak.is_some_and(|peak| self.live() > peak + STRAYS)
    }
}

/// Returns how many of `intervals` have survivors.
fn occupied(intervals: &[u64]) -> usize {
    intervals.iter().filter(|&&count| count > 0).count()
}

/// Tells whether survivors are spread evenly, unlike those of a cache that is filling or ageing.
///
/// Neither half of `tail` may have more than `percent` of what the other has.
fn is_steady(tail: &[u64], percent: u64) -> bool {
    // The last interval may hold a cache's newest entries on top of the leak.
    let Some((&last, body)) = tail.split_last() else {
        return false;
    };
    let (older, newer) = body.split_at(body.len() / 2);
    let rate =
        |intervals: &[u64], other: &[u64]| intervals.iter().sum::<u64>() * other.len() as u64;
    let (older, newer) = (rate(older, newer), rate(newer, older));
    let least = body.iter().copied().min().unwrap_or(0);
    100 * older.max(newer) <= percent * older.min(newer) && 2 * last >= least
}
