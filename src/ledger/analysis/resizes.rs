// SPDX-License-Identifier: GPL-2.0

//! Finds a buffer that is reallocated ever larger.
//!
//! Such a site keeps only its newest allocation, so ages and counts show nothing. Its buffer
//! usually doubles, so each resize takes as much work again as all before it.

use super::{Assessment, RunState};

/// The resizes after the warm-up that make a leak. A table that grows to fit the work needs fewer.
const LEAKING_RESIZES: usize = 4;
/// By then the buffer must have grown by this factor, and to this size.
const LEAKING_FACTOR: u64 = 8;
const LEAKING_BYTES: u64 = 256 << 10;

/// The live allocations of a site, after an interval.
#[derive(Clone, Copy, Default)]
pub(crate) struct Amount {
    /// How many there are.
    pub(crate) allocations: u64,
    /// Their bytes together.
    pub(crate) bytes: u64,
}

impl Amount {
    /// Adds to both.
    pub(crate) fn add(&mut self, allocations: u64, bytes: u64) {
        self.allocations = self.allocations.saturating_add(allocations);
        self.bytes = self.bytes.saturating_add(bytes);
    }
}

/// The latest stretch in which a site kept the same number of allocations, and never fewer bytes.
#[derive(Clone, Copy)]
pub(crate) struct Resizes {
    count: usize,
    /// The interval after which the stretch begins, and the bytes then.
    pub(crate) first: (usize, u64),
    /// The interval of the latest resize, and the bytes since.
    pub(crate) last: (usize, u64),
    intervals: usize,
}

impl Resizes {
    /// Finds the resizes in `amounts`, one for each interval, if there are any.
    pub(crate) fn of(amounts: &[Amount]) -> Option<Self> {
        let mut numbered = amounts.iter().enumerate().rev();
        let (index, latest) = numbered.next().filter(|(_, last)| last.allocations > 0)?;
        let mut resizes = Self {
            count: 0,
            first: (index, latest.bytes),
            last: (0, latest.bytes),
            intervals: amounts.len(),
        };
        for (index, earlier) in numbered {
            let (later_index, later_bytes) = resizes.first;
            if earlier.allocations != latest.allocations || earlier.bytes > later_bytes {
                break;
            }
            if earlier.bytes < later_bytes {
                resizes.count += 1;
                resizes.last.0 = resizes.last.0.max(later_index);
            }
            resizes.first = (index, earlier.bytes);
        }
        (resizes.count > 0).then_some(resizes)
    }

    /// Judges the buffer.
    pub(crate) fn judge(&self, state: &RunState) -> Assessment {
        let (_, first_bytes) = self.first;
        let (last_resize, bytes) = self.last;
        let has_outgrown_cache =
            bytes >= LEAKING_BYTES.max(first_bytes.saturating_mul(LEAKING_FACTOR));
        // In a track, it may belong to an object that an application makes ever larger.
        if state
            .tracked
            .is_some_and(|tracked| tracked.has_objects(last_resize))
        {
            return Assessment::Pass;
        }
        let is_needed = state.tracked.is_some_and(|tracked| tracked.objects_grow);
        if self.count >= LEAKING_RESIZES && has_outgrown_cache && !is_needed {
            Assessment::Fail
        } else if self.intervals > 2 * (last_resize + 1) || state.is_final && self.count == 1 {
            Assessment::Pass
        } else {
            state.undecided()
        }
    }
}
