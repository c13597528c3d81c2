// SPDX-License-Identifier: GPL-2.0

//! A total, read after each interval.

use super::{Merge, RunState};
use kernel::prelude::*;

/// The fewest intervals over which settled readings must rise. A cache that is filling slows down
/// or stops over that many.
const MIN_RISING_INTERVALS: usize = 9;

/// The total after one interval.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    pub(super) interval: usize,
    pub(super) value: i64,
    /// Whether it was taken after settling, and so includes no late frees.
    is_settled: bool,
}

/// The stretch of a run between two readings.
#[derive(Clone, Copy)]
pub(super) struct Span {
    from: Reading,
    to: Reading,
}

impl Span {
    pub(super) fn growth(self) -> i64 {
        self.to.value.saturating_sub(self.from.value)
    }

    pub(super) fn intervals(self) -> usize {
        self.to.interval - self.from.interval
    }

    /// Tells whether the total grew at least half as fast in this span as in an `earlier` one.
    fn keeps_pace_with(self, earlier: Self) -> bool {
        let twice_this = self.growth().saturating_mul(2 * earlier.intervals() as i64);
        twice_this >= earlier.growth().saturating_mul(self.intervals() as i64)
    }
}

/// The readings of one total, and which of them are reliable.
///
/// A reading taken right after an interval includes whatever is about to be freed late. So once
/// the total has been seen to fall, only readings taken after settling are reliable.
#[derive(Default)]
pub(crate) struct Readings {
    values: KVVec<i64>,
    /// For each of those, [`Reading::is_settled`].
    settled: KVVec<bool>,
    has_fallen: bool,
    /// Whether the last reading taken while idle was lower than the one before.
    is_falling: bool,
}

impl Readings {
    /// Adds the reading at the end of an interval.
    pub(crate) fn push(&mut self, value: i64) -> Result {
        self.has_fallen |= self.latest().is_some_and(|before| value < before);
        self.is_falling = false;
        self.values.reserve(1, GFP_KERNEL)?;
        self.settled.push(false, GFP_KERNEL)?;
        Ok(self.values.push(value, GFP_KERNEL)?)
    }

    /// Adds a reading taken while idle.
    ///
    /// The lowest since the last interval is kept, since an idle run adds nothing to the total.
    pub(crate) fn revise(&mut self, value: i64) {
        if let Some(last) = self.values.last_mut() {
            self.is_falling = value < *last;
            self.has_fallen |= self.is_falling;
            *last = value.min(*last);
        }
    }

    /// Records that the run has settled since the last interval.
    pub(crate) fn settle(&mut self) {
        // A settle has a time limit, which can come while frees are still arriving.
        if let Some(last) = self.settled.last_mut() {
            *last = !self.is_falling;
        }
    }

    /// Joins intervals.
    pub(crate) fn merge(&mut self, merge: Merge) {
        merge.keep_last(&mut self.values);
        merge.keep_last(&mut self.settled);
    }

    /// Returns the number of intervals.
    pub(crate) fn intervals(&self) -> usize {
        self.values.len()
    }

    /// Returns the total after each interval.
    pub(crate) fn values(&self) -> &[i64] {
        &self.values
    }

    fn all(&self) -> impl DoubleEndedIterator<Item = Reading> + Clone + '_ {
        let pairs = self.values.iter().zip(self.settled.iter()).enumerate();
        pairs.map(|(interval, (&value, &is_settled))| Reading {
            interval,
            value,
            is_settled,
        })
    }

    /// Returns the total after `interval`.
    pub(crate) fn after(&self, interval: usize) -> Option<i64> {
        self.values.get(interval).copied()
    }

    /// Returns the latest total.
    pub(crate) fn latest(&self) -> Option<i64> {
        self.values.last().copied()
    }

    /// Tells whether the total has ever fallen, which shows that something is freed late.
    pub(super) fn has_fallen(&self) -> bool {
        self.has_fallen
    }

    /// Returns the readings that include no late frees, as far as is known.
    pub(super) fn reliable(&self) -> impl DoubleEndedIterator<Item = Reading> + Clone + '_ {
        let readings = self.all();
        readings.filter(|reading| reading.is_settled || !self.has_fallen)
    }

    /// Returns the spans from each settle to the next, latest first.
    pub(super) fn settled_spans(&self) -> impl Iterator<Item = Span> + Clone + '_ {
        let latest_first = self.all().rev();
        let ends = latest_first.filter(|reading| reading.is_settled);
        let starts = ends.clone().skip(1);
        starts.zip(ends).map(|(from, to)| Span { from, to })
    }

    /// Tells whether the total has grown from each settle to the next, without slowing down.
    ///
    /// This is the proof of a leak when late frees make all other readings unreliable.
    pub(super) fn rises_across_settles(&self, state: &RunState) -> bool {
        let spans_needed = if state.is_final { 2 } else { 3 };
        let rising = self.settled_spans().take_while(|span| span.growth() > 0);
        let mut spans = rising.take(3);
        if spans.clone().count() < spans_needed {
            return false;
        }
        spans.next().zip(spans.last()).is_some_and(|(new, old)| {
            new.to.interval - old.from.interval >= MIN_RISING_INTERVALS && new.keeps_pace_with(old)
        })
    }

    /// Tells whether the second half of the run kept pace with the first.
    pub(super) fn grows_evenly(&self) -> bool {
        let last = self.intervals().saturating_sub(1);
        let span = |from: usize, to: usize| {
            Some(Span {
                from: self.all().nth(from)?,
                to: self.all().nth(to)?,
            })
        };
        let halves = span(0, last / 2).zip(span(last / 2, last));
        halves.is_some_and(|(first, second)| second.keeps_pace_with(first))
    }

    /// Returns how many intervals ended higher than the one before.
    pub(super) fn rises(&self) -> usize {
        super::trend::rises(&self.values)
    }
}
