// SPDX-License-Identifier: GPL-2.0

//! A total, read after each lap.

use kernel::prelude::*;

#[derive(Clone, Copy)]
struct Reading {
    value: i64,
    settled: bool,
}

/// The readings of one total, and which of them can be believed.
///
/// A reading taken right after a lap includes whatever is about to be freed late. Once the total
/// has been seen to fall while the run stood idle, only readings taken after settling count.
#[derive(Default)]
pub(crate) struct Levels {
    readings: KVVec<Reading>,
    late: bool,
}

impl Levels {
    /// Adds the reading at the end of a lap.
    pub(crate) fn push(&mut self, value: i64) -> Result {
        let settled = false;
        Ok(self.readings.push(Reading { value, settled }, GFP_KERNEL)?)
    }

    /// Adds a reading taken while idle. The lowest since the last lap stands.
    pub(crate) fn revise(&mut self, value: i64) {
        if let Some(last) = self.readings.last_mut().filter(|last| value < last.value) {
            last.value = value;
            self.late = true;
        }
    }

    /// Records that the run has settled since the last lap.
    pub(crate) fn settle(&mut self) {
        if let Some(last) = self.readings.last_mut() {
            last.settled = true;
        }
    }

    /// Returns the number of laps.
    pub(crate) fn laps(&self) -> usize {
        self.readings.len()
    }

    /// Returns the reading after `lap`.
    pub(crate) fn after(&self, lap: usize) -> Option<i64> {
        self.readings.get(lap).map(|reading| reading.value)
    }

    /// Returns the latest reading.
    pub(crate) fn now(&self) -> Option<i64> {
        self.readings.last().map(|reading| reading.value)
    }

    /// Tells whether the total has fallen while the run stood idle.
    pub(super) fn is_late(&self) -> bool {
        self.late
    }

    /// Returns the laps whose readings can be believed, with the readings.
    pub(super) fn trusted(&self) -> impl DoubleEndedIterator<Item = (usize, i64)> + Clone + '_ {
        let readings = self.readings.iter().enumerate();
        let trusted = readings.filter(|(_, reading)| reading.settled || !self.late);
        trusted.map(|(lap, reading)| (lap, reading.value))
    }

    /// Returns the readings taken after settling.
    pub(super) fn settled(&self) -> impl DoubleEndedIterator<Item = i64> + '_ {
        let settled = self.readings.iter().filter(|reading| reading.settled);
        settled.map(|reading| reading.value)
    }

    /// Returns how many laps ended higher than the one before.
    pub(super) fn rises(&self) -> usize {
        let pairs = self.readings.iter().zip(self.readings.iter().skip(1));
        pairs.filter(|(old, new)| new.value > old.value).count()
    }
}
