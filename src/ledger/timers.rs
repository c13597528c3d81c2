// SPDX-License-Identifier: GPL-2.0

//! For a track, follows the timers and delayed work of the RDMA stack, which may free things late.
//!
//! This is a ledger in all but name. It also tells whether the workload has done anything.

use super::{
    analysis::{tracked::TrackState, Assessment, Merge, RunState},
    interface::PendingWork,
    BoxedLedger, Ledger, RunSummary, Scope,
};
use crate::{
    report::Run,
    sys::SECOND,
    trace::{self, Attached, Context, DeferredWork, Event, EventHandler, Hooks},
    util::{error::DetailedError, hash_table::Table},
};
use core::sync::atomic::Ordering::Relaxed;
use kernel::{prelude::*, sync::Arc};

/// Room for the timers. Of more, those that fit stand for the rest.
const MAX_TIMERS: usize = 1 << 14;
/// A timer that is due later than this is taken for housekeeping, and not waited for...
const SHORT_TIMER: u64 = 60 * SECOND;
/// ...unless there are more than this many, as when each holds an object.
const MAX_LONG_TIMERS: usize = 16;

struct TimerProbe {
    scope: Arc<Scope>,
    /// The function and the expiry of each timer that is armed, by its address.
    armed: Table<2>,
}

impl EventHandler for TimerProbe {
    const HOOKS: Hooks = Hooks::Timers;

    #[inline(always)]
    fn handle(&self, _: Context, event: Event) {
        match event {
            Event::Queued(DeferredWork {
                item,
                function,
                expiry,
            }) => {
                if self.scope.code.followed(function).is_some() {
                    self.armed.remove(item);
                    self.armed
                        .insert_if_room(item, [function as u64, expiry as u64]);
                }
            }
            Event::Dequeued(item) => drop(self.armed.remove(item)),
            _ => (),
        }
    }
}

struct Timers {
    probe: Attached<TimerProbe>,
    intervals: usize,
    /// See [`TrackState::active`].
    active: usize,
}

pub(super) fn open<D>(scope: &Arc<Scope>) -> Result<BoxedLedger<D>, DetailedError> {
    let probe = Attached::new(TimerProbe {
        scope: scope.clone(),
        armed: Table::new(MAX_TIMERS)?,
    })?;
    let timers = Timers {
        probe,
        intervals: 0,
        active: 0,
    };
    Ok(KBox::new(timers, GFP_KERNEL)?)
}

impl<D> Ledger<D> for Timers {
    fn end_interval(&mut self, _: &D, _: u64, _: &RunState) -> Result {
        self.intervals += 1;
        if self.probe.scope.is_active.swap(false, Relaxed) {
            self.active = self.intervals;
        }
        Ok(())
    }

    fn pending_work(&self, horizon: u64) -> Result<Option<PendingWork>> {
        let mut last_short: Option<PendingWork> = None;
        let mut last_long = None;
        let mut long_timers = 0;
        self.probe.armed.scan(|_, [function, expiry]| {
            let due_in = trace::time_until(expiry as usize);
            let is_long = due_in > SHORT_TIMER;
            long_timers += usize::from(is_long);
            let last = if is_long {
                &mut last_long
            } else {
                &mut last_short
            };
            if due_in <= horizon && last.is_none_or(|last| due_in > last.due_in) {
                let function = function as usize;
                *last = Some(PendingWork { function, due_in });
            }
            Ok(())
        })?;
        Ok(last_long
            .filter(|_| long_timers > MAX_LONG_TIMERS)
            .or(last_short))
    }

    fn assess(&self, _: &RunState) -> Assessment {
        Assessment::Pass
    }

    fn merge_intervals(&mut self, merge: Merge) {
        self.intervals = merge.count(self.intervals);
        self.active = merge.count(self.active);
    }

    fn add_track_state(&self, state: &mut TrackState) {
        state.active = self.active;
    }

    fn report_findings(&self, _: &RunSummary<'_>, _: &mut Run) -> Result {
        Ok(())
    }
}
