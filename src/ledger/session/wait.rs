// SPDX-License-Identifier: GPL-2.0

//! A session's waits for what a driver does late: its queued work, and its frees.

use super::{Clock, DeviceCounts, Session};
use crate::{
    ledger::interface::PendingWork,
    sys::{MILLISECOND, SECOND},
};
use kernel::prelude::*;

/// How often the ledgers are read while the run settles.
const SETTLE_POLL_MS: u32 = 200;
/// How often queued work is looked for while the run waits for it.
const WORK_POLL_MS: u32 = 20;
/// The quiet period of a settle lasts at least as long as this many intervals.
const QUIET_INTERVALS: u64 = 3;
/// A settle ends after the time of this many quiet periods, even if frees keep trickling in.
const MAX_QUIET_PERIODS: u64 = 6;

/// Calls its argument with a session, which it may have to lock first.
type SessionAccess<'a, D> = dyn FnMut(&mut dyn FnMut(&mut Session<D>) -> Result) -> Result + 'a;

/// How the waits for the work that a run has queued went.
#[derive(Default)]
pub(super) struct QueuedWorkWaits {
    /// How long they took together, in nanoseconds.
    pub(super) nanos: u64,
    /// Work that the latest wait had to give up on.
    pub(super) unfinished: Option<PendingWork>,
    /// Whether the latest wait left a timer that had armed itself again, and may do so for ever.
    pub(super) has_periodic_timer: bool,
}

impl<D: DeviceCounts> Session<D> {
    /// Waits, with the run idle, until every ledger passes or nothing has been freed for a while.
    ///
    /// `session` lends the session for a call. It is not held while RCU is flushed: if a driver
    /// stalls RCU, the supervisor must still be able to close the session and report the warning.
    pub(crate) fn settle(
        session: &mut SessionAccess<'_, D>,
        device: &D,
        clock: &dyn Clock,
    ) -> Result {
        let mut quiet_period = 0;
        session(&mut |session| {
            session.await_queued_work(clock)?;
            clock.announce_wait(format_args!("late frees after round {}", session.rounds()));
            // Another consumer that made a counter grow in every interval must have the time to do
            // so during the wait too, since that is how its growth is told from the run's.
            let intervals = QUIET_INTERVALS * session.longest_interval();
            quiet_period = session.limits.settle.max(intervals);
            Ok(())
        })?;

        let start = clock.now();
        let mut last_free = start;
        let mut is_settled = false;
        clock.poll(SETTLE_POLL_MS, &mut || {
            clock.flush_rcu();
            let mut passes = false;
            session(&mut |session| {
                if session.read_idle(device)? {
                    last_free = clock.now();
                }
                passes = session.passes();
                Ok(())
            })?;
            let now = clock.now();
            is_settled =
                now - last_free >= quiet_period || now - start >= quiet_period * MAX_QUIET_PERIODS;
            Ok(passes || is_settled)
        })?;
        session(&mut |session| session.end_settle(is_settled))
    }

    fn end_settle(&mut self, is_settled: bool) -> Result {
        // If the wait ended early because every ledger passed, frees may still be on their way.
        // Later readings must then not be compared with this one as if it were final.
        if is_settled {
            for ledger in self.ledgers.list.iter_mut() {
                ledger.mark_settled();
            }
            self.capacity.settle();
        }
        self.schedule.settle_done();
        self.confirmed = self.findings()?;
        Ok(())
    }

    /// Returns how long the longest interval took, in nanoseconds, apart from a cache fill.
    fn longest_interval(&self) -> u64 {
        // The intervals of a fill have been merged into the first.
        let intervals = self.intervals.iter().skip(self.cache_fill.has_run().into());
        intervals.map(|interval| interval.nanos).max().unwrap_or(0)
    }

    /// Waits for the timers and work items that the run has given to modules, since they may free
    /// what it left or leak something themselves.
    pub(super) fn await_queued_work(&mut self, clock: &dyn Clock) -> Result {
        let start = clock.now();
        // The other half of the time is for the intervals that may follow.
        let deadline = start.saturating_add(self.time_left(clock) / 2);
        let earlier_nanos = self.queued_work.nanos;
        let mut waits = QueuedWorkWaits {
            nanos: earlier_nanos,
            ..QueuedWorkWaits::default()
        };
        // Work can queue further work. Each function is waited for once, so that a periodic timer
        // does not keep the run waiting for ever.
        let mut awaited_functions = KVec::new();
        while let Some(last) = self.pending_work(u64::MAX)? {
            if awaited_functions.contains(&last.function) {
                waits.has_periodic_timer = true;
                break;
            }
            awaited_functions.push(last.function, GFP_KERNEL)?;

            let time_left = deadline.saturating_sub(clock.now());
            waits.unfinished = if last.due_in > time_left {
                Some(last)
            } else {
                let seconds = last.due_in.div_ceil(SECOND);
                clock.announce_wait(format_args!("queued work, which is due in {seconds} s"));
                // Once it is due, the work gets as long to finish as the longest settle.
                let max_runtime = self.limits.settle.saturating_mul(MAX_QUIET_PERIODS);
                let timeout = time_left.min(last.due_in.saturating_add(max_runtime));
                self.await_work_due_in(clock, last.due_in, timeout)?
            };
            waits.nanos = earlier_nanos.saturating_add(clock.now().saturating_sub(start));
            if waits.unfinished.is_some() {
                break;
            }
        }
        self.queued_work = waits;
        Ok(())
    }

    /// Waits briefly for the work that has started, so that a reading includes what it does.
    pub(super) fn await_running_work(&self, clock: &dyn Clock) -> Result {
        self.await_work_due_in(clock, 0, SECOND).map(drop)
    }

    /// Waits up to `timeout` for the work that is due within `horizon`, and returns any that is
    /// left. A timer that is armed again meanwhile is not waited for twice.
    fn await_work_due_in(
        &self,
        clock: &dyn Clock,
        horizon: u64,
        timeout: u64,
    ) -> Result<Option<PendingWork>> {
        // Expiries are known only to the jiffy.
        let horizon = horizon.saturating_add(u64::from(WORK_POLL_MS) * MILLISECOND);
        let start = clock.now();
        let mut pending = None;
        clock.poll(WORK_POLL_MS, &mut || {
            let elapsed = clock.now().saturating_sub(start);
            let was_pending = pending.is_some();
            pending = self.pending_work(horizon.saturating_sub(elapsed))?;
            // Nothing shows between a timer's expiry and the start of its work, so look twice.
            Ok(pending.is_none() && !was_pending || elapsed > timeout)
        })?;
        Ok(pending)
    }

    fn pending_work(&self, horizon: u64) -> Result<Option<PendingWork>> {
        self.ledgers()
            .find_map(|ledger| ledger.pending_work(horizon).transpose())
            .transpose()
    }
}
