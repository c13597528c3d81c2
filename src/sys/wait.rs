// SPDX-License-Identifier: GPL-2.0

//! Waits for a condition, with a timeout that counts only time in which the machine ran.
//!
//! A timeout often becomes a finding, such as a lost completion. A suspend, a paused guest or a
//! starved CPU holds up the driver as much as the waiter, so it must not use up the timeout.

use super::{now, sleep, sleep_micros, MILLISECOND};
use kernel::prelude::*;

/// How long the sleeps of [`PollMode::Backoff`] take to become plain ones, which need no hrtimer.
const BACKOFF: u64 = 50 * MILLISECOND;
/// The longest sleep of [`PollMode::Backoff`].
const BACKOFF_MAX_MS: u32 = 2;
/// One poll and its sleep count for at most this many periods. The rest is taken to be a pause.
const MAX_PERIODS_PER_POLL: u64 = 5;
/// Nothing shorter is taken to be a pause. At `HZ=100` the shortest sleep can take two jiffies.
const MIN_PAUSE: u64 = 30 * MILLISECOND;

/// What a polling loop does between two polls.
#[derive(Clone, Copy)]
pub(crate) enum PollMode {
    /// Spins at first, and then sleeps. This takes the CPU from a device that works in software.
    Spin,
    /// Sleeps for microseconds at first, and for longer as the wait goes on.
    Backoff,
    /// Sleeps for this many milliseconds.
    SleepMs(u32),
    /// Nothing, since the poll itself blocks for up to this many milliseconds.
    BlockingMs(u32),
}

impl PollMode {
    /// Passes the time between two polls of a loop that has been idle for `idle_nanos`.
    #[inline]
    pub(crate) fn rest(self, idle_nanos: u64) {
        match self {
            Self::Spin | Self::Backoff if idle_nanos >= BACKOFF => sleep(BACKOFF_MAX_MS),
            Self::Spin => core::hint::spin_loop(),
            Self::Backoff => {
                // Sleeping for a quarter of the time so far bounds the latency that it adds.
                let micros = (idle_nanos / 4 / 1000) as u32;
                sleep_micros(micros.clamp(50, BACKOFF_MAX_MS * 1000));
            }
            Self::SleepMs(millis) => sleep(millis),
            Self::BlockingMs(_) => (),
        }
    }

    /// Returns the most nanoseconds that one poll and its sleep count for.
    fn max_nanos_per_poll(self) -> u64 {
        let period_ms = match self {
            Self::Spin | Self::Backoff => BACKOFF_MAX_MS,
            Self::SleepMs(millis) | Self::BlockingMs(millis) => millis.max(1),
        };
        (MAX_PERIODS_PER_POLL * u64::from(period_ms) * MILLISECOND).max(MIN_PAUSE)
    }
}

/// Polls `is_done` until it returns true or `timeout` nanoseconds pass, and tells whether it did.
///
/// `is_done` is given the nanoseconds waited so far, less pauses. It is always called once more
/// after the timeout, and a condition that already holds costs no reading of the clock.
///
/// `check_stop` is called between polls, and ends the wait if it fails. A worker passes its
/// `Worker::check_stop`, which also feeds the watchdog and sleeps through a suspend.
pub(crate) fn wait_until<E: From<Error>>(
    check_stop: &dyn Fn() -> Result,
    timeout: u64,
    mode: PollMode,
    mut is_done: impl FnMut(u64) -> Result<bool, E>,
) -> Result<bool, E> {
    let mut waited = 0u64;
    let mut last_poll = None;
    while !is_done(waited)? {
        if waited >= timeout {
            return Ok(false);
        }
        let start = last_poll.unwrap_or_else(now);
        check_stop()?;
        mode.rest(waited);
        let end = now();
        let elapsed = end.saturating_sub(start).min(mode.max_nanos_per_poll());
        waited = waited.saturating_add(elapsed);
        last_poll = Some(end);
    }
    Ok(true)
}
