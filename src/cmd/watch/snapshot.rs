// SPDX-License-Identifier: GPL-2.0

//! The list of other consumers' CQs and their QPs.

use super::{
    layout::QueueLayout,
    reader::CqReader,
    view::{WatchedCq, WatchedQp},
};
use crate::{
    report::{record, Run, Value},
    run::Worker,
    sys::layout::Address,
    util::hash_table::Table,
};
use core::sync::atomic::Ordering::Relaxed;
use kernel::prelude::*;

const MAX_CQS: usize = 1024;
const MAX_QPS: usize = 4096;
/// The most CQs or QPs that a walk visits, since a busy consumer can keep ahead of a walk.
const MAX_VISITS: usize = 1 << 21;

/// The CQs at one moment.
#[derive(Default)]
pub(super) struct Snapshot {
    pub(super) cqs: KVVec<WatchedCq>,
    /// Each with the core's number for its CQ.
    qps: KVVec<(u32, WatchedQp)>,
    /// Whether a CQ that is wanted may be missing.
    pub(super) lacks_cqs: bool,
    lacks_qps: bool,
    /// Whether a process had a CQ, listed or not.
    pub(super) has_user_cqs: bool,
}

impl Snapshot {
    /// Lists the CQs that exist now and are `wanted`, which is asked before their QPs are counted.
    #[inline(never)]
    pub(super) fn take(
        reader: &CqReader,
        worker: &Worker<'_>,
        wanted: &dyn Fn(&WatchedCq) -> bool,
    ) -> Result<Self> {
        let restrack = &reader.restrack;
        let mut snapshot = Self::default();
        // From the address of a CQ to its index in the snapshot.
        let indices = Table::<1>::new(4 * MAX_CQS)?;
        let mut cqs = restrack.cqs(|_| true).inspect(|_| worker.beat());
        for info in cqs.by_ref().take(MAX_VISITS).flatten() {
            if info.owner.is_us() {
                continue;
            }
            snapshot.has_user_cqs |= info.owner.pid.is_some();
            let cq = reader.cq(info, false);
            // What was read of a CQ that has been destroyed meanwhile means nothing.
            if !wanted(&cq) || !restrack.is_tracked(&info) {
                continue;
            }
            if snapshot.cqs.len() == MAX_CQS {
                snapshot.lacks_cqs = true;
                break;
            }
            // A CQ that was destroyed during the walk can have left its address to this one.
            indices.remove(info.address.0);
            indices.insert(info.address.0, [snapshot.cqs.len() as u64]);
            snapshot.cqs.push(cq, GFP_KERNEL)?;
        }
        snapshot.lacks_cqs |= cqs.next().is_some();
        if snapshot.cqs.is_empty() {
            return Ok(snapshot);
        }

        let index_of = |cq: Address| {
            indices
                .get(cq.0)
                .map(|[index]| index.load(Relaxed) as usize)
        };
        let mut qps = restrack
            .qps(|cq| index_of(cq).is_some())
            .inspect(|_| worker.beat());
        for info in qps.by_ref().take(MAX_VISITS).flatten() {
            let [send, recv] = info.cqs;
            // A QP gets one row for each distinct CQ.
            for address in [send, recv].into_iter().skip(usize::from(send == recv)) {
                let cq = index_of(address).and_then(|index| snapshot.cqs.get_mut(index));
                // The address may belong to a newer CQ by now.
                let Some(cq) = cq.filter(|cq| restrack.cq_id(address) == Some(cq.info.id)) else {
                    continue;
                };
                let qp = WatchedQp::new(info, address, reader.layout());
                cq.add(&qp);
                if snapshot.qps.len() < MAX_QPS {
                    snapshot.qps.push((cq.info.id, qp), GFP_KERNEL)?;
                } else {
                    snapshot.lacks_qps = true;
                }
            }
        }
        if qps.next().is_some() {
            for cq in snapshot.cqs.iter_mut() {
                cq.is_partial = cq.other_queues() > 0;
            }
        }
        Ok(snapshot)
    }

    /// Returns the QPs of `cq` that are listed.
    pub(super) fn qps_of(&self, cq: &WatchedCq) -> impl Iterator<Item = &WatchedQp> + Clone {
        let cq_id = cq.info.id;
        let qps = self.qps.iter();
        qps.filter_map(move |(id, qp)| (*id == cq_id).then_some(qp))
    }

    /// Reports these CQs, and those of an `earlier` snapshot that have been destroyed since.
    #[inline(never)]
    pub(super) fn report(
        &self,
        earlier: &Self,
        layout: Option<&QueueLayout>,
        run: &mut Run,
    ) -> Result {
        let mut cqs = KVVec::new();
        let mut qps = KVVec::new();
        let is_gone =
            |cq: &&WatchedCq| !self.cqs.iter().any(|present| present.info.id == cq.info.id);
        let present = self.cqs.iter().map(|cq| (cq, self, false));
        let gone = earlier.cqs.iter().filter(is_gone);
        for (cq, snapshot, gone) in Iterator::chain(present, gone.map(|cq| (cq, earlier, true))) {
            let mut row = cq.describe(layout)?;
            row.set("gone", gone)?;
            cqs.push(Value::Record(row), GFP_KERNEL)?;
            for qp in snapshot.qps_of(cq) {
                let row = qp.describe(record! { "cq": cq.number, "cq_id": cq.info.id }?)?;
                qps.push(Value::Record(row), GFP_KERNEL)?;
            }
        }
        run.facts.set("cqs", Value::List(cqs))?;
        run.facts.set("qps", Value::List(qps))?;
        if [self, earlier]
            .iter()
            .any(|list| list.lacks_cqs || list.lacks_qps)
        {
            run.note(format_args!(
                "at most the oldest {MAX_CQS} CQs and {MAX_QPS} of their QPs are listed; all \
                 were watched"
            ))?;
        }
        Ok(())
    }
}
