// SPDX-License-Identifier: GPL-2.0

//! When a lack of progress is a stall.

use crate::ib::types::RetryPolicy;

/// Stalls are timed in ticks. A side counts at most one each time that it polls, so a machine that
/// is paused or slow as a whole does not look like a stall.
pub(crate) const TICKS_PER_SECOND: u32 = 10;
/// The fewest ticks without progress that make a stall.
pub(crate) const MIN_STALL_TICKS: u32 = 65;
/// Once there is a stall, a QP that has waited this many ticks is reported too.
pub(crate) const SUSPECT_TICKS: u32 = 20;

impl RetryPolicy {
    /// Returns the ticks without progress that make a stall.
    ///
    /// A side whose peer has failed is about to lose its connections, so it decides as soon as its
    /// retries can have run out. Otherwise it adds a margin. So when a receiver gives up, the sender,
    /// which knows more, still has time to report.
    pub(crate) fn stall_ticks(self, peer_has_failed: bool) -> u32 {
        let nanos_per_tick = 1_000_000_000 / u64::from(TICKS_PER_SECOND);
        let retry_ticks = self.max_nanos().div_ceil(nanos_per_tick);
        let retry_ticks = u32::try_from(retry_ticks).unwrap_or(u32::MAX);
        if peer_has_failed {
            return retry_ticks.max(SUSPECT_TICKS);
        }
        let margin = SUSPECT_TICKS.max(retry_ticks / 4);
        MIN_STALL_TICKS.max(retry_ticks.saturating_add(margin))
    }
}

/// Counts the ticks since either side completed a request.
#[derive(Default)]
pub(crate) struct IdleTimer {
    /// The highest count of each side. A peer cannot fake progress by letting its count vary.
    max_counts: [u64; 2],
    idle_ticks: u32,
}

impl IdleTimer {
    /// Counts a tick, at which the sides have `counts` completions, and returns the idle ticks.
    pub(crate) fn tick(&mut self, counts: [u64; 2]) -> u32 {
        self.idle_ticks = self.idle_ticks.saturating_add(1);
        for (max, count) in self.max_counts.iter_mut().zip(counts) {
            if count > *max {
                *max = count;
                self.idle_ticks = 0;
            }
        }
        self.idle_ticks
    }
}
