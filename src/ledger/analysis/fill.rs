// SPDX-License-Identifier: GPL-2.0

//! Tells a leak from a cache, by repeating the work until the cache would be full.
//!
//! While a cache fills, it grows exactly as a leak does. So steady growth is followed by a *fill*:
//! ever longer intervals, until the suspect stops growing or has outgrown any plausible cache. All intervals
//! so far then count as the warm-up, and the suspect is judged afresh.

/// Nothing is accused before it could have filled a cache of this many entries.
pub(crate) const SMALL_CACHE: u64 = 1 << 12;
/// Host memory also has to outgrow a cache of this many, where that takes little time.
pub(crate) const LARGE_CACHE: u64 = 1 << 16;
/// No cache is taken to hold more than this many bytes from one call site.
pub(crate) const CACHE_BYTES: u64 = 64 << 20;

/// The time that a run spends on filling even if that cannot prove a leak, or is not needed to.
const SHORT_TIME: u64 = 30_000_000_000;
/// The most intervals that a run spends on filling. Each is up to twice as long as the one before.
const MAX_INTERVALS: u32 = 64;
/// The most fills in a run. A leak can hide under a cache, and then takes a second one.
const MAX_FILLS: u32 = 4;

/// What the suspects of a fill hold now.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Suspects {
    /// Their entries, unless none of them can be read apart from an interval.
    pub(crate) total: Option<u64>,
    /// The entries of the largest.
    pub(crate) largest: u64,
    /// The largest cache that any of them could be.
    pub(crate) cache: u64,
    /// How many times what has been kept would fit in the ledgers, the memory budget and the device.
    pub(crate) headroom: u64,
}

impl Default for Suspects {
    fn default() -> Self {
        Self {
            total: None,
            largest: 0,
            cache: SMALL_CACHE,
            headroom: u64::MAX,
        }
    }
}

impl Suspects {
    /// Adds one that holds `entries`, and could be a cache of up to `cache`.
    pub(crate) fn add(&mut self, entries: u64, cache: u64) {
        self.total = Some(self.total.unwrap_or(0).saturating_add(entries));
        self.largest = self.largest.max(entries);
        self.cache = self.cache.max(cache);
    }
}

/// How far a run has come.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Progress {
    /// The rounds so far.
    pub(crate) rounds: u64,
    /// The time that they took, in nanoseconds.
    pub(crate) nanos: u64,
    /// How often they repeated each piece of the work.
    pub(crate) repetitions: u64,
    /// What they left behind.
    pub(crate) suspects: Suspects,
}

impl Progress {
    /// Returns the entries of the largest cache that would be full by now.
    fn filled(&self) -> u64 {
        self.repetitions.max(self.suspects.largest)
    }
}

/// The fills of one run.
#[derive(Debug, Default)]
pub(crate) struct Fill {
    fills: u32,
    intervals: u32,
    nanos: u64,
    /// During a fill: the progress before the latest interval, and that interval's rounds.
    latest: Option<(Progress, u64)>,
}

impl Fill {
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
    /// A leak that the run promises to find shows within `window_rounds`.
    pub(crate) fn start(
        &mut self,
        now: Progress,
        window_rounds: u64,
        time_left: u64,
    ) -> Option<u64> {
        // Judging the suspects afresh takes as long as it took to suspect them.
        let can_judge = time_left / 2 > now.nanos.saturating_sub(self.nanos);
        if self.fills >= MAX_FILLS || !can_judge {
            return None;
        }
        self.fills += 1;
        self.plan(Progress::default(), now, window_rounds, time_left)
    }

    /// Returns the rounds of the fill's next interval, or ends the fill.
    pub(crate) fn advance(&mut self, now: Progress, time_left: u64) -> Option<u64> {
        let (before, rounds) = self.latest.take()?;
        let elapsed = now.nanos.saturating_sub(before.nanos);
        self.nanos = self.nanos.saturating_add(elapsed);
        let is_full = now.suspects.total.is_some() && now.suspects.total <= before.suspects.total;
        if is_full {
            return None;
        }
        self.plan(before, now, rounds.saturating_mul(2), time_left)
    }

    /// Chooses an interval of at most `max_rounds`, given the pace from `before` to `now`.
    fn plan(
        &mut self,
        before: Progress,
        now: Progress,
        max_rounds: u64,
        time_left: u64,
    ) -> Option<u64> {
        let filled = now.filled();
        if filled > now.suspects.cache || self.intervals >= MAX_INTERVALS {
            return None;
        }
        let is_provable = filled > SMALL_CACHE;
        let goal = 1 + if is_provable {
            now.suspects.cache
        } else {
            SMALL_CACHE
        };
        let gained = filled.saturating_sub(before.filled()).max(1);
        let to_goal = |spent: u64| (goal - filled).saturating_mul(spent).div_ceil(gained);
        let time_needed = to_goal(now.nanos.saturating_sub(before.nanos));

        let is_worthwhile = if is_provable {
            // If this is a leak, the fill loses that much more, and so do the intervals after it.
            let fits = now.suspects.headroom > goal.div_ceil(filled);
            fits && self.nanos.saturating_add(time_needed) <= SHORT_TIME.min(time_left / 2)
        } else {
            // A small cache is full long before the goal, so a short try can still clear it.
            self.nanos < SHORT_TIME.min(time_left / 4) || time_needed <= time_left / 2
        };
        if !is_worthwhile {
            return None;
        }
        let rounds = to_goal(now.rounds.saturating_sub(before.rounds)).clamp(1, max_rounds.max(1));
        self.intervals += 1;
        self.latest = Some((now, rounds));
        Some(rounds)
    }
}
