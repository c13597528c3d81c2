// SPDX-License-Identifier: GPL-2.0

//! A total, read after each interval.

use super::Stage;
use kernel::prelude::*;

/// The fewest intervals over which settled readings must climb, which a filling cache does not keep up.
const CLIMB: usize = 9;

/// An interval, and the total after it.
type Point = (usize, i64);

#[derive(Clone, Copy)]
struct Reading {
    value: i64,
    settled: bool,
}

/// The readings of one total, and which of them can be believed.
///
/// A reading taken right after an interval includes whatever is about to be freed late. Once the total
/// has been seen to fall, only readings taken after settling count.
#[derive(Default)]
pub(crate) struct Levels {
    readings: KVVec<Reading>,
    late: bool,
    /// Whether the last reading taken while idle was lower than the one before.
    falling: bool,
}

impl Levels {
    /// Adds the reading at the end of an interval.
    pub(crate) fn push(&mut self, value: i64) -> Result {
        self.late |= self.now().is_some_and(|before| value < before);
        self.falling = false;
        let settled = false;
        Ok(self.readings.push(Reading { value, settled }, GFP_KERNEL)?)
    }

    /// Adds a reading taken while idle. The lowest since the last interval stands.
    pub(crate) fn revise(&mut self, value: i64) {
        if let Some(last) = self.readings.last_mut() {
            self.falling = value < last.value;
            self.late |= self.falling;
            last.value = last.value.min(value);
        }
    }

    /// Records that the run has settled since the last interval, unless it cut a fall short.
    pub(crate) fn settle(&mut self) {
        if let Some(last) = self.readings.last_mut() {
            last.settled = !self.falling;
        }
    }

    /// Makes one interval of all the intervals so far.
    pub(crate) fn merge(&mut self) {
        self.readings.reverse();
        self.readings.truncate(1);
    }

    /// Returns the number of intervals.
    pub(crate) fn intervals(&self) -> usize {
        self.readings.len()
    }

    /// Returns the reading after `interval`.
    pub(crate) fn after(&self, interval: usize) -> Option<i64> {
        self.readings.get(interval).map(|reading| reading.value)
    }

    /// Returns the latest reading.
    pub(crate) fn now(&self) -> Option<i64> {
        self.readings.last().map(|reading| reading.value)
    }

    /// Tells whether the total has ever fallen.
    pub(super) fn is_late(&self) -> bool {
        self.late
    }

    /// Returns the intervals whose readings can be believed, with the readings.
    pub(super) fn trusted(&self) -> impl DoubleEndedIterator<Item = Point> + Clone + '_ {
        let readings = self.readings.iter().enumerate();
        let trusted = readings.filter(|(_, reading)| reading.settled || !self.late);
        trusted.map(|(interval, reading)| (interval, reading.value))
    }

    /// Returns the stretches from each reading taken after settling to the next, latest first.
    pub(super) fn stretches(&self) -> impl Iterator<Item = [Point; 2]> + Clone + '_ {
        let readings = self.readings.iter().enumerate().rev();
        let settled = readings.filter(|(_, reading)| reading.settled);
        let points = settled.map(|(interval, reading)| (interval, reading.value));
        points.clone().skip(1).zip(points).map(Into::into)
    }

    /// Tells whether the total has grown from each settling to the next, without slowing down.
    pub(super) fn climbs(&self, stage: &Stage) -> bool {
        let rising = self.stretches().take_while(|[from, to]| to.1 > from.1);
        let mut stretches = rising.take(3);
        let enough = stretches.clone().count() >= if stage.last { 2 } else { 3 };
        let ends = stretches.next().zip(stretches.last());
        let lasts = |(new, old): ([Point; 2], [Point; 2])| {
            new[1].0 - old[0].0 >= CLIMB && keeps_pace(old, new)
        };
        enough && ends.is_some_and(lasts)
    }

    /// Tells whether the second half of the run kept pace with the first.
    pub(super) fn is_even(&self) -> bool {
        let last = self.intervals().saturating_sub(1);
        match [0, last / 2, last].map(|interval| Some((interval, self.after(interval)?))) {
            [Some(first), Some(middle), Some(last)] => keeps_pace([first, middle], [middle, last]),
            _ => false,
        }
    }

    /// Returns how many intervals ended higher than the one before.
    pub(super) fn rises(&self) -> usize {
        let pairs = self.readings.iter().zip(self.readings.iter().skip(1));
        pairs.filter(|(old, new)| new.value > old.value).count()
    }
}

/// Tells whether a total grew at least half as fast in the `new` stretch as in the `old`.
fn keeps_pace(old: [Point; 2], new: [Point; 2]) -> bool {
    let growth = |[from, to]: [Point; 2]| to.1.saturating_sub(from.1);
    let intervals = |[from, to]: [Point; 2]| (to.0 - from.0) as i64;
    growth(new).saturating_mul(2 * intervals(old)) >= growth(old).saturating_mul(intervals(new))
}
