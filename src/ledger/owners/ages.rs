// SPDX-License-Identifier: GPL-2.0

//! The interval in which each object was created.
//!
//! An object is dated by the first census that sees it. Its address and its number can both be
//! used again at once, so a hook on the core's `rdma_restrack_add` tells a new object from an old.

use crate::{
    ledger::analysis::{tracked::interval_bits, trend, Merge, Readings},
    sys::layout::{Address, Layouts},
    trace::{Call, EntryHandler, EntryHooks, Function},
    util::{btf::Argument, error::DetailedError, hash_table::Table},
};
use core::sync::atomic::Ordering::Relaxed;
use kernel::{prelude::*, sync::Arc};

const RESTRACK_ADD: Function = Function(c"ib_core:rdma_restrack_add");
/// The date of an object that is older than the track.
const BEFORE_TRACK: u64 = u64::MAX;

struct DatedObjects {
    /// By the address of its restrack entry, the last census that saw an object, and its interval.
    table: Table<2>,
    entry_argument: Argument,
}

impl EntryHandler for DatedObjects {
    fn entered(&self, call: &Call<'_>) {
        self.table.remove(call.get(self.entry_argument));
    }
}

/// The ages of the objects of all devices.
pub(super) struct ObjectAges {
    objects: Arc<DatedObjects>,
    _hooks: EntryHooks<DatedObjects>,
    censuses: u64,
    /// The date for the objects that this census is the first to see.
    date: u64,
    /// For each interval, how many of its objects the latest census saw.
    survivors: KVVec<u64>,
    /// After each interval, how many objects there were that are younger than the track.
    totals: Readings,
}

impl ObjectAges {
    /// Starts to date objects, with room for `capacity`.
    pub(super) fn new(layouts: &Layouts, capacity: usize) -> Result<Self, DetailedError> {
        let [entry_argument] = RESTRACK_ADD.entry_arguments(&layouts.of("ib_core")?, ["res"])?;
        let table = Table::new(capacity)?;
        let objects = Arc::new(
            DatedObjects {
                table,
                entry_argument,
            },
            GFP_KERNEL,
        )?;
        Ok(Self {
            _hooks: EntryHooks::new(&[RESTRACK_ADD], objects.clone())?,
            objects,
            censuses: 0,
            date: BEFORE_TRACK,
            survivors: KVVec::new(),
            totals: Readings::default(),
        })
    }

    /// Begins a census during the interval numbered `interval`.
    pub(super) fn begin_census(&mut self, interval: usize) -> Result {
        self.date = if self.censuses == 0 {
            BEFORE_TRACK
        } else {
            interval as u64
        };
        self.censuses += 1;
        self.survivors.clear();
        Ok(self.survivors.resize(interval + 1, 0, GFP_KERNEL)?)
    }

    /// Records that the object with the restrack `entry` exists.
    pub(super) fn record(&mut self, entry: Address) {
        let table = &self.objects.table;
        let date = match table.get(entry.0) {
            Some([census, date]) => {
                census.store(self.censuses, Relaxed);
                date.load(Relaxed)
            }
            // A full table is slow.
            None if self.has_overflowed() => self.date,
            None => {
                table.insert(entry.0, [self.censuses, self.date]);
                self.date
            }
        };
        if let Some(count) = self.survivors.get_mut(date as usize) {
            *count += 1;
        }
    }

    /// Forgets the objects that the census did not see.
    pub(super) fn end_census(&mut self) -> Result {
        let table = &self.objects.table;
        table.scan(|entry, [census, _]| {
            if census != self.censuses {
                table.remove(entry);
            }
            Ok(())
        })
    }

    /// Takes the latest census as the reading at the end of an interval.
    pub(super) fn end_interval(&mut self) -> Result {
        self.totals.push(self.survivors.iter().sum::<u64>() as i64)
    }

    /// Joins intervals.
    pub(super) fn merge(&mut self, merge: Merge) {
        merge.fold(&mut self.survivors, |sum, later| *sum += later);
        self.totals.merge(merge);
        self.objects.table.change_last_words(|date| match date {
            BEFORE_TRACK => date,
            _ => merge.index(date as usize) as u64,
        });
    }

    /// Returns a bit for each interval that has left objects.
    pub(super) fn intervals_with_objects(&self) -> u64 {
        interval_bits(&self.survivors)
    }

    /// Tells whether the objects that are younger than the track have been getting more.
    pub(super) fn are_growing(&self) -> bool {
        trend::may_be_rising(self.totals.values())
    }

    /// Tells whether an object found no room.
    pub(super) fn has_overflowed(&self) -> bool {
        self.objects.table.lost() > 0
    }
}
