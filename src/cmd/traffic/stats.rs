// SPDX-License-Identifier: GPL-2.0

//! What one side has measured, over all its passes.

use super::model::{bw::SizeStats, diagnosis::Diagnosis, params::TestParams};
use crate::{
    ib::types::path::PathSummary,
    report::{latency::Latency, record, Finding, Fraction, Kind, Record, Value},
    sys::MILLISECOND,
};
use kernel::prelude::*;

/// The statistics of one side. All its memory is allocated before the first pass.
pub(super) struct Stats {
    params: TestParams,
    /// Passes that succeeded.
    pub(super) passes: u64,
    /// Requests of the data connections that completed successfully.
    pub(super) completions: u64,
    /// Calls of the completion handler.
    pub(super) events: u64,
    /// Time spent connecting, in nanoseconds.
    pub(super) connect_nanos: u64,
    /// Time spent exchanging messages.
    pub(super) work_nanos: u64,
    /// For a `pingpong`, from the client's send to the reply.
    pub(super) round_trips: Latency,
    /// For a `bw`, each size.
    pub(super) sizes: KVVec<SizeStats>,
    /// The size of the messages that were sent last.
    pub(super) message_bytes: u32,
    /// The path of the latest pass, unless rdma_cm chose it.
    pub(super) path: Option<PathSummary>,
    /// Why the path has failed, if it has.
    pub(super) diagnosis: Option<KBox<Diagnosis>>,
}

impl Stats {
    pub(super) fn new(params: TestParams) -> Result<Self> {
        let mut sizes = KVVec::new();
        let message_bytes = match params {
            TestParams::Pingpong(pingpong) => pingpong.size,
            TestParams::Bw(bw) => {
                for (size, _) in bw.sizes() {
                    sizes.push(SizeStats::new(size, bw.qps)?, GFP_KERNEL)?;
                }
                bw.size
            }
        };
        Ok(Self {
            params,
            passes: 0,
            completions: 0,
            events: 0,
            connect_nanos: 0,
            work_nanos: 0,
            round_trips: Latency::new()?,
            sizes,
            message_bytes,
            path: None,
            diagnosis: None,
        })
    }

    fn measured(&self) -> impl Iterator<Item = &SizeStats> {
        self.sizes.iter().filter(|size| size.is_measured())
    }

    /// Adds the figures to `facts`.
    #[inline(never)]
    pub(super) fn report(&self, facts: &mut Record) -> Result {
        if let Some(path) = &self.path {
            path.report(facts)?;
        }
        if let Some(diagnosis) = &self.diagnosis {
            facts.set("diagnosis", diagnosis.record())?;
        }
        let traffic = record! {
            "passes": self.passes,
            "completions": self.completions,
            "events": self.events,
            "connect_ms": Fraction(self.connect_nanos, MILLISECOND),
            "work_ms": Fraction(self.work_nanos, MILLISECOND),
        };
        facts.set("traffic", traffic)?;
        match self.params {
            TestParams::Bw(_) => facts.set(
                "bandwidth",
                Value::list(self.measured().map(SizeStats::record)),
            ),
            _ if self.round_trips.percentile(50).is_none() => Ok(()),
            _ => facts.set(
                "latency_ns",
                record! { "round_trip": self.round_trips.summary() },
            ),
        }
    }

    /// Returns a finding if no size averaged `min_bw` MiB/s.
    pub(super) fn check_min_bw(&self, min_bw: u32) -> Result<Option<Finding>> {
        let averages = self.measured().map(|stats| (stats.size, stats.average()));
        // The averages all have the same denominator.
        let best = averages.max_by_key(|&(_, Fraction(numerator, _))| numerator);
        let is_too_low = |Fraction(numerator, denominator)| numerator / denominator < min_bw.into();
        let Some((size, best)) = best.filter(|&(_, average)| is_too_low(average)) else {
            return Ok(None);
        };
        let finding = Finding::new(
            Kind::Limit,
            format_args!("the bandwidth is {best} MiB/s at {size} bytes, below min_bw={min_bw}"),
        )?;
        let facts = record! { "bytes": size, "average_mib_s": best, "min_bw": min_bw }?;
        Ok(Some(finding.with_facts(facts)))
    }
}
