// SPDX-License-Identifier: GPL-2.0

//! The list of other consumers' CQs and their QPs.

use super::{
    layout::QueueLayout,
    view::{Cq, Qp},
};
use crate::{
    ib::Registry,
    report::{record, Run, Value},
    run::Worker,
    sys::layout::Address,
    util::hash_table::Table,
};
use core::sync::atomic::Ordering::Relaxed;
use kernel::prelude::*;

const MAX_CQS: usize = 1024;
const MAX_QPS: usize = 4096;
/// The most objects of a sort that are looked at, since a busy consumer can keep ahead of a walk.
const FARTHEST: usize = 1 << 21;

/// The CQs at one moment.
#[derive(Default)]
pub(super) struct Snapshot {
    cqs: KVVec<Cq>,
    /// Each with the core's number for its CQ.
    qps: KVVec<(u32, Qp)>,
    is_cut: bool,
}

impl Snapshot {
    /// Lists the CQs that exist now.
    pub(super) fn take(
        registry: &Registry,
        layout: Option<&QueueLayout>,
        worker: &Worker<'_>,
    ) -> Result<Self> {
        let (mut snapshot, places) = (Self::default(), Table::<1>::new(4 * MAX_CQS)?);
        let mut cqs = registry.cqs(|_| true).inspect(|_| worker.beat());
        for state in cqs.by_ref().take(FARTHEST).flatten() {
            if state.owner.is_us() {
                continue;
            }
            if snapshot.cqs.len() == MAX_CQS {
                snapshot.is_cut = true;
                break;
            }
            // A CQ that was destroyed during the walk can have left its address to this one.
            places.remove(state.address.0);
            places.insert(state.address.0, [snapshot.cqs.len() as u64]);
            snapshot.cqs.push(Cq::new(state, layout), GFP_KERNEL)?;
        }
        snapshot.is_cut |= cqs.next().is_some();

        let place = |cq: Address| places.get(cq.0).map(|[it]| it.load(Relaxed) as usize);
        let mut qps = registry
            .qps(|cq| place(cq).is_some())
            .inspect(|_| worker.beat());
        for state in qps.by_ref().take(FARTHEST).flatten() {
            let [send, recv] = state.cqs;
            for address in [send, recv].into_iter().skip(usize::from(send == recv)) {
                let cq = place(address).and_then(|it| snapshot.cqs.get_mut(it));
                let Some(cq) = cq.filter(|it| registry.cq_id(address) == Some(it.state.id)) else {
                    continue;
                };
                let qp = Qp::new(state, address, layout);
                cq.add(&qp);
                match snapshot.qps.len() < MAX_QPS {
                    true => snapshot.qps.push((cq.state.id, qp), GFP_KERNEL)?,
                    false => snapshot.is_cut = true,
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

    /// Reports these CQs, and those of an `earlier` census that have gone since.
    pub(super) fn report(
        &self,
        earlier: &Self,
        layout: Option<&QueueLayout>,
        run: &mut Run,
    ) -> Result {
        let (mut cqs, mut qps) = (KVVec::new(), KVVec::new());
        let is_gone = |cq: &&Cq| !self.cqs.iter().any(|it| it.state.id == cq.state.id);
        let present = self.cqs.iter().map(|cq| (cq, self, false));
        let gone = earlier.cqs.iter().filter(is_gone);
        for (cq, snapshot, gone) in Iterator::chain(present, gone.map(|cq| (cq, earlier, true))) {
            let mut row = cq.describe(layout)?;
            row.set("gone", gone)?;
            cqs.push(Value::Record(row), GFP_KERNEL)?;
            for (id, qp) in snapshot.qps.iter().filter(|it| it.0 == cq.state.id) {
                let row = qp.describe(record! { "cq": cq.number, "cq_id": *id }?)?;
                qps.push(Value::Record(row), GFP_KERNEL)?;
            }
        }
        run.facts.set("cqs", Value::List(cqs))?;
        run.facts.set("qps", Value::List(qps))?;
        if self.is_cut || earlier.is_cut {
            run.note(format_args!(
                "at most the oldest {MAX_CQS} CQs and {MAX_QPS} of their QPs are listed; all were watched"
            ))?;
        }
        Ok(())
    }
}
