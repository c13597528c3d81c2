// SPDX-License-Identifier: GPL-2.0

//! Judges how many objects the device granted in each interval.

use super::{shortage::Shortage, Assessment, RunState};
use kernel::prelude::*;

/// The fewest objects that a round of one interval got.
#[derive(Clone, Copy)]
struct Granted {
    objects: u64,
    /// Whether the run waited for late frees after the interval.
    settled: bool,
}

/// A loss of capacity that has lasted until now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct CapacityFall {
    /// What the device granted before.
    pub(crate) from: u64,
    /// The first interval that got less.
    pub(crate) interval: usize,
    /// What that interval got.
    pub(crate) to: u64,
    /// What the last interval got.
    pub(crate) now: u64,
}

/// The history of what a device granted.
pub(crate) struct Capacity {
    asked: Option<u64>,
    grants: KVVec<Granted>,
}

impl Capacity {
    /// Starts the history of a run that asks for `asked` objects in each round.
    pub(crate) fn new(asked: u64) -> Self {
        Self {
            asked: Some(asked),
            grants: KVVec::new(),
        }
    }

    /// Starts the history of a run that takes as many objects as it can get.
    pub(crate) fn open_ended() -> Self {
        Self {
            asked: None,
            grants: KVVec::new(),
        }
    }

    /// Returns how many objects a round should get.
    pub(crate) fn expected(&self) -> u64 {
        let best = self.grants.iter().map(|grant| grant.objects).max();
        self.asked.unwrap_or(best.unwrap_or(0).max(1))
    }

    /// Adds the fewest objects that a round of an interval got.
    pub(crate) fn interval(&mut self, objects: u64) -> Result {
        let grant = Granted {
            objects,
            settled: false,
        };
        Ok(self.grants.push(grant, GFP_KERNEL)?)
    }

    /// Makes one interval of all the intervals so far.
    pub(crate) fn extend_warm_up(&mut self) {
        let min = self.grants.iter().map(|grant| grant.objects).min();
        self.grants.truncate(1);
        if let Some((warm_up, min)) = self.grants.first_mut().zip(min) {
            warm_up.objects = min;
        }
    }

    /// Records that the run has settled since the last interval.
    pub(crate) fn settle(&mut self) {
        if let Some(last) = self.grants.last_mut() {
            last.settled = true;
        }
    }

    /// Returns the fewest objects that any round got, if that is less than was asked.
    ///
    /// A run that takes all it can get is short only while it gets less than it once did.
    pub(crate) fn shortfall(&self) -> Option<u64> {
        let mut grants = self.grants.iter().map(|grant| grant.objects);
        let min = match self.asked {
            Some(_) => grants.min(),
            None => grants.next_back(),
        };
        min.filter(|&min| min < self.expected())
    }

    /// Returns the fall, if capacity has only gone down since it was last at its best.
    pub(crate) fn fall(&self) -> Option<CapacityFall> {
        let from = self.grants.iter().map(|grant| grant.objects).max()?;
        let interval = self
            .grants
            .iter()
            .rposition(|grant| grant.objects == from)?
            + 1;
        let fallen = self.grants.get(interval..)?;
        let lasting = fallen.is_sorted_by(|old, new| new.objects <= old.objects);
        lasting.then_some(CapacityFall {
            from,
            interval,
            to: fallen.first()?.objects,
            now: fallen.last()?.objects,
        })
    }

    /// Judges the history, given what the last refusal ran out of.
    pub(crate) fn judge(&self, state: &RunState, shortage: Option<Shortage>) -> Assessment {
        if self.shortfall().is_none() {
            return Assessment::Pass;
        }
        // A fall is not the driver's fault if other consumers or a lack of memory explain it.
        let fall = self
            .fall()
            .filter(|fall| fall.from - fall.now > state.foreign_objects);
        let Some(fall) = fall.filter(|_| shortage != Some(Shortage::HostMemory)) else {
            return if self.grants.len() > state.window {
                Assessment::Inconclusive
            } else {
                state.undecided()
            };
        };
        // Drift of ICM addresses before the fall confirms it, and no wait would undo that.
        if shortage == Some(Shortage::Addresses) {
            return Assessment::Fail;
        }
        // What is released late comes back after a wait, so the fall must outlast one.
        let waited = self.grants.get(fall.interval..self.grants.len() - 1);
        if waited.is_some_and(|intervals| intervals.iter().any(|grant| grant.settled)) {
            Assessment::Fail
        } else if !state.is_settled && !state.is_final {
            Assessment::NeedSettle
        } else {
            state.undecided()
        }
    }
}
