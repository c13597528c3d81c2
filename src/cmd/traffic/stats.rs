// SPDX-License-Identifier: GPL-2.0

//! What one side has measured, over all its passes.

use super::model::{bw::Row, params::TestParams};
use crate::{
    report::{latency::Latency, record, Finding, Fraction, Kind, Record, Value},
    sys::MILLISECOND,
};
use kernel::prelude::*;

/// The figures of one side. All its memory is allocated before the first pass.
pub(super) struct Stats {
    params: TestParams,
    /// Passes that succeeded.
    pub(super) passes: u64,
    /// Requests of the data connections that completed well.
    pub(super) completions: u64,
    /// Calls of the completion handler.
    pub(super) events: u64,
    /// Time spent connecting, in nanoseconds.
    pub(super) connecting: u64,
    /// Time spent exchanging messages.
    pub(super) working: u64,
    /// For a `pingpong`, from the client's send to the reply.
    pub(super) round_trips: Latency,
    /// For a `bw`, each size.
    pub(super) rows: KVVec<Row>,
}

impl Stats {
    pub(super) fn new(params: TestParams) -> Result<Self> {
        let mut rows = KVVec::new();
        if let TestParams::Bw(bw) = params {
            for size in bw.sizes() {
                rows.push(Row::new(size)?, GFP_KERNEL)?;
            }
        }
        Ok(Self {
            params,
            passes: 0,
            completions: 0,
            events: 0,
            connecting: 0,
            working: 0,
            round_trips: Latency::new()?,
            rows,
        })
    }

    fn measured(&self) -> impl Iterator<Item = &Row> {
        self.rows.iter().filter(|row| row.is_measured())
    }

    /// Adds the figures to `facts`.
    pub(super) fn report(&self, facts: &mut Record) -> Result {
        let traffic = record! {
            "passes": self.passes,
            "completions": self.completions,
            "events": self.events,
            "connect_ms": Fraction(self.connecting, MILLISECOND),
            "work_ms": Fraction(self.working, MILLISECOND),
        };
        facts.set("traffic", traffic)?;
        match self.params {
            TestParams::Bw(_) => {
                facts.set("bandwidth", Value::list(self.measured().map(Row::record)))
            }
            _ if self.round_trips.percentile(50).is_none() => Ok(()),
            _ => facts.set(
                "latency_ns",
                record! { "round_trip": self.round_trips.summary() },
            ),
        }
    }

    /// Returns a finding if no size averaged `least` MiB/s.
    pub(super) fn shortfall(&self, least: u32) -> Result<Option<Finding>> {
        let best = self.measured().map(Row::average).max_by_key(|(_, it)| it.0);
        let Some((size, best)) = best.filter(|(_, it)| it.0 / it.1 < least.into()) else {
            return Ok(None);
        };
        let finding = Finding::new(
            Kind::Limit,
            format_args!("the bandwidth is {best} MiB/s at {size} bytes, below min_bw={least}"),
        )?;
        let facts = record! { "bytes": size, "average_mib_s": best, "min_bw": least }?;
        Ok(Some(finding.with_facts(facts)))
    }
}
