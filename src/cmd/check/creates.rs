// SPDX-License-Identifier: GPL-2.0

//! Creates with arguments that a driver should refuse.
//!
//! A device may grant more than it advertises, so most of these are allowed to succeed. Their
//! purpose is to show the ledgers the driver's error paths.

use super::trials::{small, Trials, VerbResult, SMALL};
use crate::{
    ib::{
        misuse::{self, BadAhAttr, BadQpInit, MrType},
        types::{Expect::*, Field, Object, ObjectAttrs, QpCap, QpType, Quirk},
        Ah, AhAttr, Device, Mr, QpSpec, Srq,
    },
    sys::compat::EOPNOTSUPP,
    util::text::{text, Named},
};
use kernel::prelude::*;

/// No device advertises an inline size, and none has one as large as this.
const MAX_INLINE: u32 = 1 << 16;
/// The longest page list that is asked for. A driver that has no limit would try to allocate a
/// longer one, and log its failure.
const MAX_PAGES: u32 = 1 << 17;

/// Returns sizes above `max`. The huge ones are left out where a driver may multiply them unchecked.
fn sizes_above(device: &Device, max: u32) -> impl Iterator<Item = u32> {
    let validates = device.properties().validates_creates;
    let huge = [1 << 31, u32::MAX].into_iter().filter(move |_| validates);
    Iterator::chain([max.saturating_add(1)].into_iter(), huge)
}

/// Like [`sizes_above`], and then 0.
fn bad_sizes(device: &Device, max: u32) -> impl Iterator<Item = u32> {
    Iterator::chain(sizes_above(device, max), [0])
}

/// Judges the `result` of a create, which may fail but must not grant less than was asked.
fn judge_grant<T>(result: Result<T>, is_enough: impl FnOnce(&T) -> bool) -> VerbResult {
    match result {
        Ok(granted) if !is_enough(&granted) => {
            VerbResult::Wrong("granted-less", "it succeeded, and granted less")
        }
        result => result.into(),
    }
}

pub(super) fn cqs(trials: &mut Trials<'_>) -> Result {
    let device = trials.port.device();
    for cqe in sizes_above(device, device.largest().cqe) {
        trials.attempt(
            Either,
            format_args!("creating a CQ of {cqe} entries"),
            || {
                Ok(judge_grant(misuse::cq(device, cqe, 0, 0), |&granted| {
                    granted >= cqe
                }))
            },
        )?;
    }
    // A driver that does not validate the vector may use it as an index.
    let vector = if device.properties().validates_creates {
        device.vectors()
    } else {
        device.vectors().saturating_sub(1)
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

pub(super) fn zero_sizes(trials: &mut Trials<'_>) -> Result {
    let plain = trials.spec;
    let queues = QpCap {
        recv_sge: 0,
        ..SMALL
    };
    trials.attempt(Either, "creating a QP with recv_sge=0", || {
        misuse::qp(&QpSpec { queues, ..plain }, BadQpInit::None, 0)
    })?;
    trials.attempt(Either, "allocating an MR for 0 pages", || {
        Mr::new(plain.pd, 1)?;
        Ok(misuse::mr(plain.pd, MrType::Pages, 0))
    })?;
    let queues = QpCap {
        send_wr: 0,
        recv_wr: 0,
        ..SMALL
    };
    trials.attempt(Either, "creating a QP of no requests", || {
        misuse::qp(&QpSpec { queues, ..plain }, BadQpInit::None, 0)
    })
}

pub(super) fn qps(trials: &mut Trials<'_>) -> Result {
    let plain = trials.spec;
    let srq = Srq::new(plain.pd, SMALL.recv_wr, 1).ok();
    for &qp_type in QpType::ALL {
        qp_variants(trials, &QpSpec { qp_type, ..plain })?;
    }
    if let Some(srq) = &srq {
        // With a receive queue, mlx4 would refuse every try for that alone and look no further.
        let queues = QpCap {
            recv_wr: 0,
            recv_sge: 0,
            ..SMALL
        };
        let srq = Some(srq);
        qp_variants(
            trials,
            &QpSpec {
                srq,
                queues,
                ..plain
            },
        )?;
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

/// Tries `spec` with each bad size, each create flag and, if it is RC, each other bad attribute.
fn qp_variants(trials: &mut Trials<'_>, spec: &QpSpec<'_>) -> Result {
    use Field::{Inline, RecvSge, RecvWr, SendSge, SendWr};

    let device = trials.port.device();
    let on_srq = if spec.srq.is_some() { " on an SRQ" } else { "" };
    let what = text!("creating a {} QP{on_srq} with", spec.qp_type)?;
    let attrs_with = |queues| ObjectAttrs {
        queues,
        ..small(Object::Qp).attrs
    };
    for field in [SendWr, RecvWr, SendSge, RecvSge, Inline] {
        let max = match field {
            Inline => MAX_INLINE,
            _ => device.largest().get(field),
        };
        // A driver may grant less inline data, and a QP on an SRQ gets no receive queue.
        let may_be_less =
            field == Inline || spec.srq.is_some() && matches!(field, RecvWr | RecvSge);
        for size in bad_sizes(device, max) {
            // These are left to `zero_sizes`.
            let is_empty = field == RecvSge || field == SendWr && spec.srq.is_some();
            if size == 0 && is_empty && device.avoids(Quirk::ZeroSizeIsUndefined) {
                continue;
            }
            trials.attempt(Either, format_args!("{what} {field}={size}"), || {
                let queues = attrs_with(spec.queues).with(field, size).queues;
                let result = misuse::qp(&QpSpec { queues, ..*spec }, BadQpInit::None, 0)?;
                Ok(judge_grant(result, |&granted| {
                    may_be_less || attrs_with(granted).get(field) >= size
                }))
            })?;
        }
    }
    for flags in (0..14).map(|bit| 1u32 << bit) {
        trials.attempt(
            Either,
            format_args!("{what} create_flags={flags:#x}"),
            || misuse::qp(spec, BadQpInit::None, flags),
        )?;
    }
    if spec.qp_type == QpType::Rc {
        for &bad_init in BadQpInit::ALL
            .iter()
            .filter(|&&init| init != BadQpInit::None)
        {
            trials.attempt(Either, format_args!("{what} {bad_init}"), || {
                misuse::qp(spec, bad_init, 0)
            })?;
        }
    }
    Ok(())
}

pub(super) fn srqs(trials: &mut Trials<'_>) -> Result {
    let device = trials.port.device();
    let pd = trials.spec.pd;
    let max = device.largest_srq();
    let bad_depths = bad_sizes(device, max.recv_wr).map(|requests| (requests, 1, 0));
    let bad_sges = bad_sizes(device, max.recv_sge).map(|sges| (4, sges, 0));
    let bad_limits = sizes_above(device, max.recv_wr).map(|limit| (4, 1, limit));
    for (requests, sges, limit) in
        Iterator::chain(Iterator::chain(bad_depths, bad_sges), bad_limits)
    {
        trials.attempt(
            Either,
            format_args!(
                "creating an SRQ of {requests} requests of {sges} SGEs, with a limit of {limit}"
            ),
            || {
                device.max_count(Object::Srq).ok_or(EOPNOTSUPP)?;
                let result = misuse::srq(pd, requests, sges, limit);
                Ok(judge_grant(result, |granted| {
                    granted.recv_wr >= requests && granted.recv_sge >= sges
                }))
            },
        )?;
    }
    Ok(())
}

pub(super) fn mrs(trials: &mut Trials<'_>) -> Result {
    let pd = trials.spec.pd;
    let too_many = trials.port.device().largest().pages.checked_add(1);
    let too_many = too_many.filter(|&pages| pages <= MAX_PAGES);
    let none = (!trials.port.device().avoids(Quirk::ZeroSizeIsUndefined)).then_some(0);
    for &mr_type in MrType::ALL {
        for pages in [none, Some(4), too_many].into_iter().flatten() {
            trials.attempt(
                Either,
                format_args!("allocating an MR of type {mr_type} for {pages} pages"),
                || {
                    // On a device with no MRs at all, the trial counts as unsupported.
                    Mr::new(pd, 1)?;
                    Ok(misuse::mr(pd, mr_type, pages))
                },
            )?;
        }
    }
    Ok(())
}

pub(super) fn ahs(trials: &mut Trials<'_>, valid: Option<&AhAttr>) -> Result {
    let pd = trials.spec.pd;
    for &bad_attr in BadAhAttr::ALL {
        let expect = if bad_attr == BadAhAttr::Port {
            Refuse
        } else {
            Either
        };
        trials.attempt(
            expect,
            format_args!("creating an AH with {bad_attr}"),
            || Ok(Ah::new(pd, &valid.ok_or(EOPNOTSUPP)?.with(bad_attr))),
        )?;
        trials.attempt(
            expect,
            format_args!("modifying an AH to one with {bad_attr}"),
            || {
                let valid = valid.ok_or(EOPNOTSUPP)?;
                let mut ah = Ah::new(pd, valid)?;
                // This one may work, and must then drop its reference to the old GID.
                let _ = ah.modify(valid);
                Ok(ah.modify(&valid.with(bad_attr)))
            },
        )?;
    }
    Ok(())
}
