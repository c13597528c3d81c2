// SPDX-License-Identifier: GPL-2.0

//! Judges one allocation site by the ages of the allocations that are still live.
//!
//! A leak leaves survivors from every stretch of the run. So one window of laps that left none
//! clears the site, whatever came before it (warm-up, a pool filling) and whatever the last laps
//! still hold (late frees, a cache that keeps the newest objects). Lateness can only delay that
//! proof; it cannot fake it.

use super::{Levels, Stage, Standing, PROOF};

/// Laps after the clean window that may still hold something.
const RECENT: usize = 2;
/// Allocations of ours that one object of another consumer can keep alive, by sharing them.
const PINNED_PER_OBJECT: u64 = 4;

/// The history of one site.
pub(crate) struct Site<'a> {
    /// For each lap, how many of its allocations are live now.
    pub(crate) born: &'a [u64],
    /// How many allocations were live after each lap.
    pub(crate) totals: &'a Levels,
}

impl Site<'_> {
    /// Returns the lap after the last clean window, if there was one.
    fn clean_until(&self, window: usize) -> Option<usize> {
        let measured = self.born.get(1..)?;
        let mut windows = measured.windows(window.max(1));
        let clean = windows.rposition(|laps| laps.iter().all(|&count| count == 0))?;
        Some(1 + clean + window)
    }

    /// Returns the first lap that is held against the site.
    pub(crate) fn suspect_since(&self, stage: &Stage) -> usize {
        let window = stage.window_after(self.born.len());
        window.and_then(|it| self.clean_until(it)).unwrap_or(1)
    }

    /// Tells whether objects that other consumers gained could account for the survivors.
    pub(crate) fn is_shared(&self, stage: &Stage) -> bool {
        let suspects = self.born.iter().skip(self.suspect_since(stage));
        let pinned = stage.foreign.saturating_mul(PINNED_PER_OBJECT);
        (1..=pinned).contains(&suspects.sum())
    }

    /// Judges the site.
    pub(crate) fn judge(&self, stage: &Stage) -> Standing {
        let laps = self.born.len();
        let Some(window) = stage.window_after(laps) else {
            return match (stage.last, stage.settled) {
                (true, _) if self.born.iter().all(|&count| count == 0) => Standing::Clear,
                (true, false) => Standing::Ripe,
                _ => stage.undecided(),
            };
        };
        let clean_until = self.clean_until(window);
        let since = clean_until.unwrap_or(1);
        let tail = self.born.get(since..).unwrap_or_default();
        let growing = tail.iter().filter(|&&count| count > 0).count();
        if clean_until.is_some() && growing <= RECENT {
            return Standing::Clear;
        }

        // A cache that replaces its entries slowly has survivors of every age too, but its total
        // is level. Compare with the middle of the tail, to let it fill first.
        let middle = (since + tail.len() / 2).min(laps - window);
        let base = self.totals.trusted().rfind(|&(lap, _)| lap < middle);
        let live: u64 = self.born.iter().sum();
        let growth = base.map(|(_, total)| live.saturating_sub(total.unsigned_abs()));
        if !stage.settled {
            let level = growth == Some(0) && laps > PROOF;
            return match stage.last || growing >= PROOF || level || tail.len() > 4 * PROOF {
                true => Standing::Ripe,
                false => Standing::Open,
            };
        }
        if growth == Some(0) {
            return Standing::Clear;
        }

        let added = base.zip(growth).is_none_or(|((lap, _), growth)| {
            let newer = self.born.get(lap + 1..laps - 1).unwrap_or_default();
            2 * growth >= newer.iter().sum()
        });
        match stage.proves(growing, laps) && added && is_steady(tail) && !self.is_shared(stage) {
            true => Standing::Faulty,
            false => stage.undecided(),
        }
    }
}

/// Tells whether survivors are spread evenly, unlike those of a cache that is filling or ageing.
fn is_steady(tail: &[u64]) -> bool {
    // The last lap may hold a cache's newest entries on top of the leak.
    let Some((&last, body)) = tail.split_last() else {
        return false;
    };
    let (older, newer) = body.split_at(body.len() / 2);
    let rate = |laps: &[u64], other: &[u64]| laps.iter().sum::<u64>() * other.len() as u64;
    let (older, newer) = (rate(older, newer), rate(newer, older));
    let least = body.iter().copied().min().unwrap_or(0);
    3 * older >= newer && 3 * newer >= older && 2 * last >= least
}
