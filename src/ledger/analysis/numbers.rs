// SPDX-License-Identifier: GPL-2.0

//! Judges the numbers of one type of object, which all consumers of the device draw from.
//!
//! A [`Gauge`] finds a slow loss. It needs about ten intervals, in which a driver that loses every
//! number would run out. So a large loss has a shorter proof: two intervals lose numbers, a wait
//! brings none back, a third interval loses more, and a second wait brings none back either. No
//! cache explains that, because a cache would have served the later intervals.

use super::{cache_fill::SMALL_CACHE, gauge::Gauge, Assessment, Merge, RunState};
use kernel::prelude::*;

/// The intervals that the shorter proof takes.
const PROOF_INTERVALS: u64 = 3;
/// An object of another consumer may take a number of another type too, such as a key for its
/// queue.
const NUMBERS_PER_OBJECT: u64 = 1;

/// Returns the most objects that a round may have for a loss to be proved on `free` numbers.
pub(crate) fn largest_round(free: u64) -> u64 {
    free / 2 / PROOF_INTERVALS
}

/// The state after an interval.
#[derive(Clone, Copy, Default)]
struct IntervalTotals {
    /// Objects cycled since the run began.
    objects: u64,
    /// Numbers lost since the run began.
    lost: u64,
    settled: bool,
}

impl IntervalTotals {
    /// Returns the numbers lost and the objects cycled since `earlier`.
    fn since(self, earlier: Self) -> (u64, u64) {
        let lost = self.lost.saturating_sub(earlier.lost);
        (lost, self.objects.saturating_sub(earlier.objects))
    }
}

/// The history of the numbers that are taken and that no object accounts for.
pub(crate) struct NumberHistory {
    gauge: Gauge,
    intervals: KVVec<IntervalTotals>,
    /// How many were free before the first interval.
    free: u64,
    /// The most that a driver is taken to hold back from reuse.
    max_held_back: u64,
    /// How many came back while the run was idle.
    returned: u64,
    /// The most objects that an interval may cycle, at the highest rate of loss so far.
    limit: Option<u64>,
}

impl NumberHistory {
    /// Starts from the reading before the first interval, when `free` of `capacity` numbers were
    /// free.
    pub(crate) fn new(initial: i64, free: u64, capacity: u64) -> Self {
        Self {
            gauge: Gauge::new(initial, NUMBERS_PER_OBJECT),
            intervals: KVVec::new(),
            free,
            max_held_back: SMALL_CACHE.min(capacity / 4),
            returned: 0,
            limit: None,
        }
    }

    /// Returns the readings, as those of any counter.
    pub(crate) fn gauge(&self) -> &Gauge {
        &self.gauge
    }

    /// Returns how many numbers have not come back.
    pub(crate) fn lost(&self) -> u64 {
        self.gauge.change().max(0).unsigned_abs()
    }

    /// Adds the reading at the end of an interval that cycled `objects`.
    pub(crate) fn interval(&mut self, value: i64, objects: u64) -> Result {
        self.gauge.interval(value)?;
        let before = self.intervals.last().map_or(0, |interval| interval.objects);
        let interval = IntervalTotals {
            objects: before.saturating_add(objects),
            lost: self.lost(),
            settled: false,
        };
        self.intervals.push(interval, GFP_KERNEL)?;
        // Numbers that come back late are as scarce in the next interval as if they were lost.
        let affordable = largest_round(self.free).saturating_mul(objects);
        if let Some(limit) = affordable.checked_div(self.latest_loss()) {
            self.limit = Some(limit.min(self.limit.unwrap_or(u64::MAX)));
        }
        Ok(())
    }

    /// Adds a reading taken while idle, and tells whether it is the lowest since the last interval.
    pub(crate) fn idle(&mut self, value: i64) -> bool {
        let fell = self.gauge.idle(value);
        let lost = self.lost();
        if let Some(interval) = self.intervals.last_mut() {
            self.returned = self
                .returned
                .saturating_add(interval.lost.saturating_sub(lost));
            interval.lost = lost;
        }
        fell
    }

    /// Records that the run has settled since the last interval.
    pub(crate) fn settle(&mut self) {
        self.gauge.settle();
        if let Some(interval) = self.intervals.last_mut() {
            interval.settled = true;
        }
    }

    /// Remembers whether the cache fill that is about to start is for these numbers.
    pub(crate) fn begin_cache_fill(&mut self, assessment: Assessment) {
        self.gauge.begin_cache_fill(assessment);
    }

    /// Joins intervals.
    pub(crate) fn merge(&mut self, merge: Merge) {
        self.gauge.merge(merge);
        merge.keep_last(&mut self.intervals);
    }

    /// Returns the numbers lost in the latest interval.
    fn latest_loss(&self) -> u64 {
        let mut intervals = self.intervals.iter().rev().copied();
        let last = intervals.next().unwrap_or_default();
        let (lost, _) = last.since(intervals.next().unwrap_or_default());
        lost
    }

    /// Returns the most objects that the next interval should cycle, so as to leave room for the
    /// proof.
    ///
    /// `takes_one` says whether each object is known to take one of these numbers.
    pub(crate) fn interval_limit(&self, takes_one: bool) -> Option<u64> {
        if self.intervals.is_empty() {
            return takes_one.then_some(largest_round(self.free));
        }
        self.limit
    }

    /// Tells whether `intervals` more like the latest would take the loss past half of what was
    /// free.
    fn would_exhaust(&self, intervals: u64) -> bool {
        // The margin is for the run's own PD and CQ, made after the size of a round was chosen.
        let allowed = self.free / 2 + self.free / 64;
        let more = self.latest_loss().saturating_mul(intervals);
        more > 0 && self.lost().saturating_add(more) > allowed
    }

    /// Tells whether another interval could leave other consumers less than half of what was free.
    pub(crate) fn is_scarce(&self) -> bool {
        self.would_exhaust(1)
    }

    /// Tells whether every interval, and more than one, has lost numbers, and hardly any came back
    /// late.
    fn is_steady(&self) -> bool {
        let grew = self.intervals.is_sorted_by(|old, new| new.lost > old.lost);
        let began = matches!(&*self.intervals, [first, _, ..] if first.lost > 0);
        began && grew && self.returned <= self.lost() / 16
    }

    /// Tells whether a large loss has gone on after a wait, so that more intervals would only add
    /// to it.
    pub(crate) fn has_recurred(&self) -> bool {
        let [first, middle @ .., last] = &*self.intervals else {
            return false;
        };
        let Some(waited) = middle.iter().find(|interval| interval.settled) else {
            return false;
        };
        // A driver that holds back a bounded amount loses fewer per object as it nears the bound.
        // So require at least half of the rate from before the wait.
        let (lost_before, objects_before) = waited.since(*first);
        let (lost_after, objects_after) = last.since(*waited);
        let keeps_pace = lost_after.saturating_mul(objects_before).saturating_mul(2)
            >= lost_before.saturating_mul(objects_after);
        self.is_steady() && keeps_pace && self.lost() > self.max_held_back
    }

    /// Tells whether other consumers could account for the loss.
    pub(crate) fn others_could_explain(&self, state: &RunState) -> bool {
        self.gauge.others_could_explain(state)
    }

    /// Judges the numbers.
    pub(crate) fn judge(&self, state: &RunState) -> Assessment {
        let assessment = self.gauge.judge(state);
        if assessment == Assessment::Pass || state.tracked.is_some() {
            return assessment;
        }
        // The gauge alone would need more intervals than a large loss leaves numbers for, so ask
        // for the two waits of the shorter proof.
        let has_waited = self.intervals.iter().any(|interval| interval.settled);
        let is_urgent = self.lost() > self.max_held_back || self.would_exhaust(2);
        let needs_wait = self.has_recurred() || self.is_steady() && is_urgent && !has_waited;
        let is_settled = self
            .intervals
            .last()
            .is_some_and(|interval| interval.settled);
        // Other consumers could hold the numbers, and pending work could still free them.
        let is_explained = self.others_could_explain(state) || state.has_pending_work;
        if needs_wait && !state.is_settled {
            Assessment::NeedSettle
        } else if self.has_recurred() && is_settled && !is_explained {
            Assessment::Fail
        } else {
            assessment
        }
    }
}
