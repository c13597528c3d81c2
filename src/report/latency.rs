// SPDX-License-Identifier: GPL-2.0

//! Latency percentiles in constant memory.

use super::{record, Record};
use kernel::prelude::*;

/// Each power of two is cut into `2^PRECISION` buckets, so a percentile is within 1.6%.
const PRECISION: u32 = 5;
const BUCKETS: usize = ((u64::BITS - PRECISION + 1) << PRECISION) as usize;

/// A histogram of durations in nanoseconds.
pub(crate) struct Latency {
    buckets: KVVec<u64>,
    count: u64,
    min: u64,
    max: u64,
}

impl Latency {
    /// Creates an empty histogram.
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            buckets: KVVec::from_elem(0, BUCKETS, GFP_KERNEL)?,
            count: 0,
            min: u64::MAX,
            max: 0,
        })
    }

    /// Counts one duration.
    pub(crate) fn add(&mut self, nanos: u64) {
        let shift = (nanos | 1).ilog2().saturating_sub(PRECISION);
        let index = (u64::from(shift) << PRECISION) + (nanos >> shift);
        if let Some(bucket) = self.buckets.get_mut(index as usize) {
            *bucket += 1;
        }
        self.count += 1;
        self.min = self.min.min(nanos);
        self.max = self.max.max(nanos);
    }

    /// Counts all the durations of `other` too.
    pub(crate) fn merge(&mut self, other: &Self) {
        for (bucket, more) in self.buckets.iter_mut().zip(other.buckets.iter()) {
            *bucket += more;
        }
        self.count += other.count;
        self.min = self.min.min(other.min);
        self.max = self.max.max(other.max);
    }

    /// Returns the duration that `percent` of all did not exceed, if any were counted.
    pub(crate) fn percentile(&self, percent: u64) -> Option<u64> {
        let rank = self.count.saturating_mul(percent).div_ceil(100).max(1);
        let mut seen = 0;
        let index = self.buckets.iter().position(|count| {
            seen += count;
            seen >= rank
        })? as u64;
        let shift = (index >> PRECISION).saturating_sub(1);
        let middle = ((index - (shift << PRECISION)) << shift) + ((1 << shift) >> 1);
        Some(middle.max(self.min).min(self.max))
    }

    /// Returns the figures for a report.
    pub(crate) fn summary(&self) -> Result<Record> {
        let measured = |nanos: u64| (self.count > 0).then_some(nanos);
        record! {
            "min": measured(self.min),
            "median": self.percentile(50),
            "p99": self.percentile(99),
            "max": measured(self.max),
        }
    }
}
