// SPDX-License-Identifier: GPL-2.0

//! Every way to make a create fail.
//!
//! A device may grant more than it advertises, so most of these may go either way. What matters is
//! what the ledgers see on the error paths.

use super::{
    keys::Check,
    trials::{self, small, Reply, Trials, SMALL},
};
use crate::{
    ib::{
        factory::Factory,
        misuse::{self, BadAhAttr, BadQpInit, MrType},
        types::{CreateRequest, Expect::*, Field, Object, ObjectAttrs, QpCap, QpState, QpType},
        Ah, AhAttr, Device, Mr, Qp, QpSpec, Srq,
    },
    run::Worker,
    sys::{self, compat::EOPNOTSUPP},
    util::text::{text, Named},
};
use kernel::prelude::*;

/// Returns sizes past `most`. An adapter's driver may multiply the largest without a check.
fn past(device: &Device, most: u32) -> impl Iterator<Item = u32> {
    let validates = device.properties().validates_creates;
    let huge = [1 << 31, u32::MAX].into_iter().filter(move |_| validates);
    Iterator::chain([most.saturating_add(1)].into_iter(), huge)
}

/// Judges a create that was asked for `asked`, and says that it gave `granted`.
fn covers(asked: u32, granted: Result<u32>) -> Result<Reply> {
    Ok(match granted {
        Ok(granted) if granted < asked => Reply::Wrong("it succeeded, and granted less"),
        result => result.into(),
    })
}

pub(super) fn cqs(trials: &mut Trials<'_>) -> Result {
    let device = trials.port.device();
    for cqe in past(device, device.largest().cqe) {
        trials.attempt(
            Either,
            format_args!("creating a CQ of {cqe} entries"),
            || covers(cqe, misuse::cq(device, cqe, 0, 0)),
        )?;
    }
    // An adapter's driver may use the vector as an index.
    let vector = if device.properties().validates_creates {
        misuse::vectors(device)
    } else {
        misuse::vectors(device).saturating_sub(1)
    };
    trials.attempt(
        Either,
        format_args!("creating a CQ on vector {vector}"),
        || Ok(misuse::cq(device, 4, vector, 0)),
    )?;
    for flags in [1, 2, 4, 1 << 31] {
        trials.attempt(
            Either,
            format_args!("creating a CQ with flags {flags:#x}"),
            || Ok(misuse::cq(device, 4, 0, flags)),
        )?;
    }
    Ok(())
}

pub(super) fn empty_cq(trials: &mut Trials<'_>) -> Result {
    let device = trials.port.device();
    trials.attempt(Refuse, "creating a CQ of no entries", || {
        Ok(misuse::cq(device, 0, 0, 0))
    })
}

pub(super) fn qps(trials: &mut Trials<'_>) -> Result {
    let (device, plain) = (trials.port.device(), trials.spec);
    let srq = Srq::new(plain.pd, SMALL.recv_wr, 1).ok();
    let variants = QpType::ALL.iter().map(|&qp_type| (qp_type, None));
    for (qp_type, srq) in Iterator::chain(variants, srq.as_ref().map(|it| (QpType::Rc, Some(it)))) {
        let mut small = ObjectAttrs {
            queues: SMALL,
            ..ObjectAttrs::default()
        };
        // Otherwise mlx4 would refuse every try for its receive queue, and look no further.
        if srq.is_some() {
            small = small.with(Field::RecvWr, 0).with(Field::RecvSge, 0);
        }
        let spec = QpSpec {
            qp_type,
            srq,
            queues: small.queues,
            ..plain
        };
        let what = text!(
            "creating a {qp_type} QP{} with",
            srq.map_or("", |_| " on an SRQ")
        )?;
        for field in [
            Field::SendWr,
            Field::RecvWr,
            Field::SendSge,
            Field::RecvSge,
            Field::Inline,
        ] {
            let most = if field == Field::Inline {
                1 << 16
            } else {
                device.largest().get(field)
            };
            let is_ignored = field == Field::Inline
                || srq.is_some() && matches!(field, Field::RecvWr | Field::RecvSge);
            for size in Iterator::chain(past(device, most), [0]) {
                trials.attempt(Either, format_args!("{what} {field}={size}"), || {
                    let queues = small.with(field, size).queues;
                    let granted = misuse::qp(&QpSpec { queues, ..spec }, BadQpInit::None, 0)?;
                    covers(
                        if is_ignored { 0 } else { size },
                        granted.map(|queues| ObjectAttrs { queues, ..small }.get(field)),
                    )
                })?;
            }
        }
        for flags in (0..14).map(|bit| 1u32 << bit) {
            trials.attempt(
                Either,
                format_args!("{what} create_flags={flags:#x}"),
                || misuse::qp(&spec, BadQpInit::None, flags),
            )?;
        }
        for &oddity in BadQpInit::ALL
            .iter()
            .skip(1)
            .filter(|_| qp_type == QpType::Rc)
        {
            trials.attempt(Either, format_args!("{what} {oddity}"), || {
                misuse::qp(&spec, oddity, 0)
            })?;
        }
    }
    // The core allocates MRs for these on some devices, and has to undo that.
    let queues = QpCap {
        rdma_ctxs: 2,
        ..SMALL
    };
    trials.attempt(Grant, "creating a QP with rdma_ctxs=2", || {
        misuse::qp(&QpSpec { queues, ..plain }, BadQpInit::None, 0)
    })
}

pub(super) fn srqs(trials: &mut Trials<'_>) -> Result {
    let (device, pd) = (trials.port.device(), trials.spec.pd);
    let most = device.largest_srq();
    let depths = Iterator::chain(past(device, most.recv_wr), [0]).map(|it| (it, 1, 0));
    let widths = Iterator::chain(past(device, most.recv_sge), [0]).map(|it| (4, it, 0));
    let limits = past(device, most.recv_wr).map(|it| (4, 1, it));
    for (requests, sges, limit) in Iterator::chain(Iterator::chain(depths, widths), limits) {
        trials.attempt(
            Either,
            format_args!(
                "creating an SRQ of {requests} requests of {sges} SGEs, with a limit of {limit}"
            ),
            || {
                device.most(Object::Srq).ok_or(EOPNOTSUPP)?;
                let granted = misuse::srq(pd, requests, sges, limit);
                covers(
                    1,
                    granted.map(|it| u32::from(it.recv_wr >= requests && it.recv_sge >= sges)),
                )
            },
        )?;
    }
    Ok(())
}

pub(super) fn mrs(trials: &mut Trials<'_>) -> Result {
    let (device, pd) = (trials.port.device(), trials.spec.pd);
    // A driver that has no limit would only be short of memory, and say so in the log.
    let past = device
        .largest()
        .pages
        .checked_add(1)
        .filter(|&it| it <= 1 << 17);
    for &kind in MrType::ALL {
        for pages in [Some(0), Some(4), past].into_iter().flatten() {
            trials.attempt(
                Either,
                format_args!("allocating an MR of type {kind} for {pages} pages"),
                || {
                    Mr::new(pd, 1)?;
                    Ok(misuse::mr(pd, kind, pages))
                },
            )?;
        }
    }
    Ok(())
}

pub(super) fn ahs(trials: &mut Trials<'_>, path: Option<&AhAttr>) -> Result {
    let pd = trials.spec.pd;
    for &detour in BadAhAttr::ALL {
        let expect = if detour == BadAhAttr::Port {
            Refuse
        } else {
            Either
        };
        let paths = || path.map(|it| (it, it.with(detour))).ok_or(EOPNOTSUPP);
        trials.attempt(expect, format_args!("creating an AH with {detour}"), || {
            Ok(Ah::new(pd, &paths()?.1))
        })?;
        trials.attempt(
            expect,
            format_args!("modifying an AH to one with {detour}"),
            || {
                let (right, wrong) = paths()?;
                let ah = Ah::new(pd, right)?;
                // This one may work, and must then drop its reference to the old GID.
                let _ = ah.modify(right);
                Ok(ah.modify(&wrong))
            },
        )?;
    }
    Ok(())
}

/// Has more creates refused than the device has objects. A count that each left raised runs out.
pub(super) fn wear(worker: &Worker<'_>, check: &Check) -> Result {
    /// More would take minutes.
    const MAX_OBJECTS: u64 = 1 << 17;
    let is_worn = core::cell::Cell::new(false);
    trials::run(worker, check, &|trials| {
        let device = trials.port.device();
        let parents = trials.parents;
        let create = |request| parents.factory(request).try_one().map(drop);
        let max_qp_sge = device.largest().queues.recv_sge;
        let max_srq_sge = device.largest_srq().recv_sge;
        let too_large = [
            (
                Object::Cq,
                Field::Cqe,
                device.largest().cqe.saturating_add(1),
            ),
            (Object::Qp, Field::RecvSge, max_qp_sge.saturating_mul(2)),
            (Object::Srq, Field::RecvSge, max_srq_sge.saturating_mul(2)),
        ];
        // Once is enough, and the other cases have shown the ledgers these paths.
        let is_first = !is_worn.replace(true);
        for (object, field, size) in too_large {
            let valid = small(object);
            let count = device.most(object).filter(|&it| it <= MAX_OBJECTS);
            trials.attempt(
                Grant,
                format_args!(
                    "creating a {} after {} were refused",
                    object.noun(),
                    count.unwrap_or(0)
                ),
                || {
                    let count = count.ok_or(EOPNOTSUPP)?;
                    create(valid)?;
                    for _ in (0..count).take_while(|_| is_first) {
                        worker.check_stop()?;
                        create(valid.with(field, size)).err().ok_or(EOPNOTSUPP)?;
                    }
                    Ok(create(valid).map_or(
                        Reply::Wrong("it failed, so refusals use the objects up"),
                        |()| Reply::Granted,
                    ))
                },
            )?;
        }
        Ok(())
    })
}

/// Fails each allocation of each create in turn.
pub(super) fn without_memory(worker: &Worker<'_>, check: &Check) -> Result {
    /// More allocations than any create makes.
    const MAX: u32 = 512;
    let (job, port) = (worker.job(), worker.job().port()?);
    if !sys::can_inject_faults() {
        return job.run.lock().skip("the kernel has no CONFIG_FAILSLAB");
    }
    if !sys::failing(1, || KBox::new(0u8, GFP_KERNEL).map(drop)).1 {
        return job
            .run
            .lock()
            .skip("write N to /sys/kernel/debug/failslab/ignore-gfp-wait first");
    }
    let (path, endpoint) = (
        AhAttr::loopback(port).ok(),
        job.endpoint(port, check.conn_params.addr, None)?,
    );
    trials::run(worker, check, &|trials| {
        let parents = trials.parents;
        let spec = trials.spec;
        let srq = Srq::new(spec.pd, 4, 1).ok();
        let create_in = |request, qp_state| {
            let factory = Factory {
                ah_attr: path.as_ref(),
                qp_state,
                endpoint: endpoint.as_ref(),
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
        creates.iter().try_for_each(|(what, create)| {
            trials.attempt(
                Grant,
                format_args!("creating {what}, after each of its allocations was failed"),
                || {
                    create()?;
                    for _ in (1..MAX).take_while(|&nth| sys::failing(nth, create).1) {
                        worker.check_stop()?;
                    }
                    Ok(create())
                },
            )
        })
    })
}
