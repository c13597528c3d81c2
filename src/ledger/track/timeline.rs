// SPDX-License-Identifier: GPL-2.0

//! What a track has held over its whole time, in a bounded number of points.

use crate::{
    ledger::interface::Levels,
    report::{record, Fraction, Value},
    sys::SECOND,
};
use kernel::prelude::*;

/// The most points. Beyond that, every other one is dropped.
const MAX_POINTS: usize = 128;

struct Point {
    nanos: u64,
    marks: u64,
    levels: Levels,
}

/// Points that are about evenly spaced, and the latest.
#[derive(Default)]
pub(super) struct Timeline {
    points: KVVec<Point>,
    /// The least time between two points, apart from the latest.
    spacing: u64,
}

impl Timeline {
    /// Adds the `levels` that were read `nanos` into the track, after so many `marks`.
    pub(super) fn add(&mut self, nanos: u64, marks: u64, levels: Levels) -> Result {
        if matches!(&*self.points, [.., before, last] if last.nanos - before.nanos < self.spacing) {
            self.points.pop();
        }
        if self.points.len() == MAX_POINTS {
            let mut keeps = [true, false].into_iter().cycle();
            self.points.retain(|_| keeps.next() == Some(true));
            self.spacing = nanos / (MAX_POINTS as u64 / 2);
        }
        Ok(self.points.push(
            Point {
                nanos,
                marks,
                levels,
            },
            GFP_KERNEL,
        )?)
    }

    /// Returns a table with a row for each point.
    pub(super) fn rows(&self) -> Result<Value> {
        Value::list(self.points.iter().map(|point| {
            record! {
                "seconds": Fraction(point.nanos, SECOND),
                "marks": point.marks,
                "bytes": point.levels.bytes,
                "dma_bytes": point.levels.dma_bytes,
                "pinned_bytes": point.levels.pinned_bytes,
                "objects": point.levels.objects,
            }
        }))
    }
}
