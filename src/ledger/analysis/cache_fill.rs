// SPDX-License-Identifier: GPL-2.0

//! Tells a leak from a cache, by repeating the work until the cache would be full.
//!
//! While a cache fills, it grows exactly as a leak does. So steady growth is followed by a *cache
//! fill*: ever longer intervals, until the growth stops or has passed the size of any plausible
//! cache. All intervals so far then count as the warm-up, and the ledgers judge afresh. A cache
//! now passes, and a leak goes on growing.

use crate::sys::SECOND;

/// No leak is reported before it could have filled a cache of this many entries.
pub(crate) const SMALL_CACHE: u64 = 1 << 12;
/// Host memory also has to outgrow a cache of this many, where that takes little time.
pub(crate) const LARGE_CACHE: u64 = 1 << 16;
/// No cache is taken to hold more than this many bytes from one call site.
pub(crate) const MAX_CACHE_BYTES: u64 = 64 << 20;

/// The time that a run spends on filling even if that cannot prove a leak, or is not needed to.
const OPTIONAL_FILL_TIME: u64 = 30 * SECOND;
/// The most intervals that a run spends on filling. Each is up to twice as long as the one before.
const MAX_FILL_INTERVALS: u32 = 64;
/// The most fills in a run. A leak can hide under a cache, and then takes a second one.
const MAX_FILLS: u32 = 4;

/// What the possible caches that are being filled hold now.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CacheSizes {
    /// Their entries, unless none of them could be read.
    pub(crate) total: Option<u64>,
    /// The entries of the largest.
    pub(crate) largest: u64,
    /// The most entries that any of them could hold if it were a cache.
    pub(crate) max_entries: u64,
    /// How many times what has been kept would fit in the ledgers, the budget and the device.
    pub(crate) headroom: u64,
}

impl Default for CacheSizes {
    fn default() -> Self {
        Self {
            total: None,
            largest: 0,
            max_entries: SMALL_CACHE,
            headroom: u64::MAX,
        }
    }
}

impl CacheSizes {
    /// Adds one that holds `entries`, and could be a cache of up to `max_entries`.
    pub(crate) fn add(&mut self, entries: u64, max_entries: u64) {
        self.total = Some(self.total.unwrap_or(0).saturating_add(entries));
        self.largest = self.largest.max(entries);
        self.max_entries = self.max_entries.max(max_entries);
    }
}

/// How far a run has come.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct FillProgress {
    /// The rounds so far.
    pub(crate) rounds: u64,
    /// The time that they took, in nanoseconds.
    pub(crate) nanos: u64,
    /// How often they repeated each piece of the work.
    pub(crate) repetitions: u64,
    /// What they left behind.
    pub(crate) caches: CacheSizes,
}

impl FillProgress {
    /// Returns the entries of the largest cache that would be full by now.
    fn filled_entries(&self) -> u64 {
        self.repetitions.max(self.caches.largest)
    }
}

/// The latest interval of a fill.
#[derive(Debug)]
struct FillInterval {
    /// The progress when it began.
    before: FillProgress,
    rounds: u64,
}

/// The cache fills of one run.
#[derive(Debug, Default)]
pub(crate) struct CacheFill {
    fills: u32,
    /// The intervals of all the fills, and the time that they took.
    intervals: u32,
    nanos: u64,
    /// Set while a fill is under way.
    latest: Option<FillInterval>,
}

impl CacheFill {
    /// Tells whether a fill is under way.
    pub(crate) fn is_active(&self) -> bool {
        self.latest.is_some()
    }

    /// Tells whether any interval has been spent on filling.
    pub(crate) fn has_run(&self) -> bool {
        self.intervals > 0
    }

    /// Ends the fill, if there is one.
    pub(crate) fn stop(&mut self) {
        self.latest = None;
    }

    /// Starts a fill if that is worthwhile, and returns the rounds of its first interval.
    ///
    /// Those are at most `window_rounds`. Any leak that the run promises to find shows within that
    /// many, so the first interval cannot take such a leak for a cache that is full.
    pub(crate) fn start(
        &mut self,
        now: FillProgress,
        window_rounds: u64,
        time_left: u64,
    ) -> Option<u64> {
        // Judging afresh after the fill takes as long as the intervals outside fills have taken.
        let can_judge_again = time_left / 2 > now.nanos.saturating_sub(self.nanos);
        if self.fills >= MAX_FILLS || !can_judge_again {
            return None;
        }
        self.fills += 1;
        self.plan_interval(FillProgress::default(), now, window_rounds, time_left)
    }

    /// Returns the rounds of the fill's next interval, or ends the fill.
    pub(crate) fn advance(&mut self, now: FillProgress, time_left: u64) -> Option<u64> {
        let FillInterval { before, rounds } = self.latest.take()?;
        let elapsed = now.nanos.saturating_sub(before.nanos);
        self.nanos = self.nanos.saturating_add(elapsed);
        let is_full = now.caches.total.is_some() && now.caches.total <= before.caches.total;
        if is_full {
            return None;
        }
        // Doubling reaches a large size in few readings, and overshoots a small cache by little.
        self.plan_interval(before, now, rounds.saturating_mul(2), time_left)
    }

    /// Chooses an interval of at most `max_rounds`, given the pace from `before` to `now`.
    fn plan_interval(
        &mut self,
        before: FillProgress,
        now: FillProgress,
        max_rounds: u64,
        time_left: u64,
    ) -> Option<u64> {
        let filled = now.filled_entries();
        if filled > now.caches.max_entries || self.intervals >= MAX_FILL_INTERVALS {
            return None;
        }
        // Outgrowing a small cache is required for a finding. Going on from there is a precaution.
        let is_optional = filled > SMALL_CACHE;
        let goal = 1 + if is_optional {
            now.caches.max_entries
        } else {
            SMALL_CACHE
        };
        let gained = filled.saturating_sub(before.filled_entries());
        let extrapolate = |spent: u64| {
            (goal - filled)
                .saturating_mul(spent)
                .div_ceil(gained.max(1))
        };
        let time_needed = extrapolate(now.nanos.saturating_sub(before.nanos));
        let rounds_needed = extrapolate(now.rounds.saturating_sub(before.rounds));

        let is_worthwhile = if is_optional {
            // If this is a leak, the fill loses that much more, and so do the intervals after it.
            let fits = now.caches.headroom > goal.div_ceil(filled.max(1));
            fits && self.nanos.saturating_add(time_needed) <= OPTIONAL_FILL_TIME.min(time_left / 2)
        } else {
            // Even if the goal is out of reach, a short try lets a cache of a few entries pass.
            self.nanos < OPTIONAL_FILL_TIME.min(time_left / 4) || time_needed <= time_left / 2
        };
        if !is_worthwhile {
            return None;
        }
        let rounds = rounds_needed.clamp(1, max_rounds.max(1));
        self.intervals += 1;
        self.latest = Some(FillInterval {
            before: now,
            rounds,
        });
        Some(rounds)
    }
}
