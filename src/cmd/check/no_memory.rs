// SPDX-License-Identifier: GPL-2.0

//! The case `no-memory`: fails each allocation of each create in turn.

use super::{
    keys::Check,
    trials::{self, small, Trials},
};
use crate::{
    ib::{
        cm::Endpoint,
        factory::Factory,
        types::{CreateRequest, Expect::Grant, Field, Object, QpState, QpType},
        AhAttr, Qp, QpSpec, Srq,
    },
    run::Worker,
    sys::{self, compat::EOPNOTSUPP},
};
use kernel::prelude::*;

/// More allocations than any create makes.
const MAX_ALLOCATIONS: u32 = 512;

#[inline(never)]
pub(super) fn run(worker: &Worker<'_>, check: &Check) -> Result {
    let job = worker.job();
    if !sys::can_inject_faults() {
        return job.run.lock().skip("the kernel has no CONFIG_FAILSLAB");
    }
    if !fail_allocation(1, &|| Ok(KBox::new(0u8, GFP_KERNEL).map(drop)?)) {
        let reason = "write N to /sys/kernel/debug/failslab/ignore-gfp-wait first";
        return job.run.lock().skip(reason);
    }
    let port = job.port()?;
    let ah_attr = AhAttr::loopback(port).ok();
    let endpoint = job.endpoint(port, check.conn_params.addr, None)?;
    trials::run(worker, check, &|trials| {
        table(trials, ah_attr.as_ref(), endpoint.as_ref())
    })
}

/// Calls `work` with its `nth` allocation set to fail, and tells whether it made that many.
fn fail_allocation(nth: u32, work: &dyn Fn() -> Result) -> bool {
    let (_, was_reached) = sys::with_failed_allocation(nth, work);
    was_reached
}

fn table(
    trials: &mut Trials<'_>,
    ah_attr: Option<&AhAttr>,
    endpoint: Option<&Endpoint<'_>>,
) -> Result {
    let Trials {
        worker,
        parents,
        spec,
        ..
    } = *trials;
    let srq = Srq::new(spec.pd, 4, 1).ok();
    let create_in = |request, qp_state| {
        let factory = Factory {
            ah_attr,
            qp_state,
            endpoint,
            ..parents.factory(request)
        };
        factory.try_one().map(drop)
    };
    let create = |request| create_in(request, QpState::Reset);
    let rc_qp = small(Object::Qp);
    let ud_qp = CreateRequest {
        qp_type: QpType::Ud,
        ..rc_qp
    };
    let creates: [(&str, &dyn Fn() -> Result); 12] = [
        ("a PD", &|| create(small(Object::Pd))),
        ("a CQ", &|| create(small(Object::Cq))),
        ("an MR", &|| create(small(Object::Mr))),
        ("an SRQ", &|| create(small(Object::Srq))),
        ("an AH", &|| create(small(Object::Ah))),
        ("a CM ID", &|| create(small(Object::CmId))),
        ("an RC QP", &|| create(rc_qp)),
        ("a UD QP", &|| create(ud_qp)),
        ("a QP on an SRQ", &|| {
            let srq = Some(srq.as_ref().ok_or(EOPNOTSUPP)?);
            Qp::new(&QpSpec { srq, ..spec }).map(drop)
        }),
        ("a QP with rdma_ctxs", &|| {
            create(rc_qp.with(Field::RdmaCtxs, 2))
        }),
        ("a QP that is taken to RTS", &|| {
            create_in(rc_qp, QpState::Rts)
        }),
        ("an SRQ that is resized", &|| {
            Srq::new(spec.pd, 4, 1)?.modify(Some(64), None)
        }),
    ];
    for (what, create) in creates {
        trials.attempt(
            Grant,
            format_args!("creating {what}, after each of its allocations was failed"),
            || {
                create()?;
                for _ in (1..MAX_ALLOCATIONS).take_while(|&nth| fail_allocation(nth, create)) {
                    worker.check_stop()?;
                }
                Ok(create())
            },
        )?;
    }
    Ok(())
}
