// SPDX-License-Identifier: GPL-2.0

//! The work that a session accounts for: what is planned, and what each interval did.

use crate::ib::types::Object;
use kernel::prelude::*;

/// A large queue has an allocation for each page, so this much of it counts as one more object.
const BYTES_PER_OBJECT: u64 = 128 << 10;
/// The tables have room for at least this many objects, for what a driver sets up only once.
const MIN_TABLE_OBJECTS: u64 = 4096;

/// What the rounds of a session ask of the device.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Workload {
    /// Objects that it should grant.
    Cycle,
    /// A pass of traffic, on connections that it should grant.
    Traffic,
    /// As many objects as it will grant.
    Exhaustion,
    /// Objects of any type, one at a time, most of which it should refuse for their sizes.
    SizeSearch,
    /// The trials of a case of `check`.
    Trials,
    /// Whatever other consumers ask. A round is a repetition of their work, or a span of time.
    Tracked,
}

/// The work that a session is opened for.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    /// What the rounds ask for.
    pub(crate) workload: Workload,
    /// What is created.
    pub(crate) object: Object,
    /// How many objects a round asks for.
    pub(crate) count: u64,
    /// The most memory that they take together, in bytes.
    pub(crate) bytes: u64,
    /// How many rounds to run, if not until the ledgers have a verdict.
    pub(crate) rounds: Option<u64>,
    /// How many objects an interval should cycle. Short rounds are grouped to reach that.
    pub(crate) interval_objects: u64,
}

impl Plan {
    /// The plan of a track, which creates nothing.
    pub(crate) const TRACKED: Self = Self {
        workload: Workload::Tracked,
        object: Object::All,
        count: 1,
        bytes: 0,
        rounds: None,
        interval_objects: 1,
    };

    /// Returns how many kernel objects one `object` consists of.
    pub(super) fn parts(object: Object) -> u64 {
        match object {
            // A QP and a CM ID at each end.
            Object::Conn => 4,
            _ => 1,
        }
    }

    /// Returns how many objects the ledgers' tables need room for.
    pub(super) fn table_objects(&self) -> usize {
        let by_count = self.count.saturating_mul(Self::parts(self.object));
        let by_size = self.bytes / BYTES_PER_OBJECT;
        by_count.max(by_size).max(MIN_TABLE_OBJECTS) as usize
    }

    /// Returns how often `interval` ran each code path of the work.
    ///
    /// That is how many entries it offered to any cache on one of those paths.
    pub(super) fn repetitions(&self, interval: &Interval) -> u64 {
        match self.workload {
            Workload::Cycle | Workload::Exhaustion => interval.objects,
            Workload::Traffic | Workload::SizeSearch | Workload::Tracked => interval.rounds,
            // Later rounds of an interval run only the trials that leave something behind.
            Workload::Trials => 1,
        }
    }

    /// Returns what a report calls one unit of the work.
    pub(super) fn noun(&self) -> &'static str {
        match self.workload {
            Workload::SizeSearch => "create",
            Workload::Trials => "trial",
            Workload::Tracked => "repetition",
            _ => self.object.noun(),
        }
    }
}

/// The work between two readings of the ledgers.
#[derive(Clone, Copy, Default)]
pub(crate) struct Interval {
    /// Rounds run.
    pub(crate) rounds: u64,
    /// Objects created and destroyed.
    pub(crate) objects: u64,
    /// The fewest objects that a round got.
    pub(crate) granted: u64,
    /// The error of the last create that failed.
    pub(crate) refusal: Option<Error>,
    /// How long it took, in nanoseconds. The session measures this.
    pub(crate) nanos: u64,
}

impl Interval {
    /// Describes `rounds` that each got all of their `count` objects.
    pub(crate) fn granted(rounds: u64, count: u64) -> Self {
        Self {
            rounds,
            objects: rounds.saturating_mul(count),
            granted: count,
            ..Self::default()
        }
    }

    /// Extends this interval by a `later` one.
    pub(super) fn append(&mut self, later: &Self) {
        self.rounds += later.rounds;
        self.objects += later.objects;
        self.granted = self.granted.min(later.granted);
        self.refusal = later.refusal.or(self.refusal);
        self.nanos += later.nanos;
    }
}
