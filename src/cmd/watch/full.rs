// SPDX-License-Identifier: GPL-2.0

//! Finds the CQs that have already overrun, or that are full and are not being polled.

use super::{findings, overruns::MAX_CQS, reader::CqReader, snapshot::Snapshot, view::WatchedCq};
use crate::{
    report::{Finding, Run},
    run::Worker,
    sys,
};
use kernel::prelude::*;

/// A busy CQ can be full for a moment, and on rxe its indices soon come round again. So a CQ has to
/// be the same in this many readings, which take a second.
const READINGS: u32 = 20;
const READING_MS: u32 = 50;

/// Those CQs of a device.
pub(in crate::cmd) struct FullCqs(Snapshot);

impl FullCqs {
    /// Looks at every CQ, or at the one that the driver knows by `number`. This takes a second
    /// longer if one is full.
    #[inline(never)]
    pub(in crate::cmd) fn find(
        reader: &CqReader,
        worker: &Worker<'_>,
        number: Option<u32>,
    ) -> Result<Self> {
        let has_overrun = |cq: &WatchedCq| cq.has_overrun == Some(true);
        let wanted = |cq: &WatchedCq| {
            (number.is_none() || cq.number == number) && (has_overrun(cq) || cq.is_full())
        };
        let mut found = Snapshot::take(reader, worker, &wanted)?;
        // A CQ that has room for all that its QPs can hold is meant to get full.
        found.cqs.retain(|cq| has_overrun(cq) || cq.can_overrun());
        let indices = |cq: &WatchedCq| cq.state.map(|state| (state.producer, state.consumer));
        for _ in 0..READINGS {
            if found.cqs.iter().all(has_overrun) {
                break;
            }
            sys::sleep(READING_MS);
            worker.beat();
            found.cqs.retain(|cq| {
                let state = reader.state(&cq.info, false);
                let is_unchanged = indices(&WatchedCq { state, ..*cq }) == indices(cq);
                has_overrun(cq) || is_unchanged && reader.restrack.is_tracked(&cq.info)
            });
        }
        Ok(Self(found))
    }

    /// Returns a finding for each of the first few, with the core's number for its CQ.
    pub(super) fn findings<'a>(
        &'a self,
        reader: &'a CqReader,
    ) -> impl Iterator<Item = (u32, Result<Finding>)> + 'a {
        let finding = |cq| findings::earlier(cq, &self.0, reader.layout());
        let cqs = self.0.cqs.iter().take(MAX_CQS);
        cqs.map(move |cq| (cq.info.id, finding(cq)))
    }

    /// Reports them, except for those whose core's number `is_reported` already.
    #[inline(never)]
    pub(in crate::cmd) fn report(
        &self,
        reader: &CqReader,
        is_reported: &dyn Fn(u32) -> bool,
        run: &mut Run,
    ) -> Result {
        for (_, finding) in self.findings(reader).filter(|&(id, _)| !is_reported(id)) {
            run.find(finding?)?;
        }
        run.count_unlisted(self.0.cqs.len().saturating_sub(MAX_CQS) as u64);
        if self.0.lacks_cqs {
            run.mark_inconclusive("there are too many CQs, or full ones, to look at them all")?;
        }
        reader.note_unreadable(self.0.has_user_cqs, run)
    }
}
