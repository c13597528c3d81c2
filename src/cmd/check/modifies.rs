// SPDX-License-Identifier: GPL-2.0

//! Every transition of a QP, and every way to get a modify wrong.

use super::{
    keys::Check,
    trials::{self, Trials, VerbResult},
};
use crate::{
    drivers::Symptom,
    ib::{
        misuse::{self, BadAhAttr},
        types::{ConnParams, Expect, QpState, QpType},
        AhAttr, BadQpAttr, ConnectAttrs, Cq, Qp, QpSpec, Srq, Transport,
    },
    run::Worker,
    sys::{
        compat::{EADDRNOTAVAIL, EOPNOTSUPP},
        PollMode, SECOND,
    },
    util::text::{text, Named},
};
use kernel::prelude::*;

/// How long a QP without sends may take to drain.
const DRAIN_TIMEOUT: u64 = 5 * SECOND;

/// The transitions that take attributes.
const FORWARD: [(QpState, QpState); 5] = [
    (QpState::Reset, QpState::Init),
    (QpState::Init, QpState::Rtr),
    (QpState::Rtr, QpState::Rts),
    (QpState::Rts, QpState::Rts),
    (QpState::Sqd, QpState::Sqd),
];

/// Runs `table` with the address vector from the port to itself. iWARP has none.
#[inline(never)]
pub(super) fn run(
    worker: &Worker<'_>,
    check: &Check,
    table: fn(&mut Trials<'_>, Option<&AhAttr>) -> Result,
) -> Result {
    let path = match AhAttr::loopback(worker.job().port()?) {
        Err(EOPNOTSUPP) => None,
        Err(EADDRNOTAVAIL) => return worker.job().run.lock().skip("the port has no GID"),
        path => Some(path?),
    };
    trials::run(worker, check, &|trials| table(trials, path.as_ref()))
}

/// Makes the new QP that each trial needs.
#[derive(Clone, Copy)]
struct QpFixture<'a> {
    worker: &'a Worker<'a>,
    spec: QpSpec<'a>,
    path: Option<&'a AhAttr>,
}

impl<'a> QpFixture<'a> {
    fn new(trials: &Trials<'a>, qp_type: QpType, path: Option<&'a AhAttr>) -> Self {
        Self {
            worker: trials.worker,
            spec: QpSpec {
                qp_type,
                ..trials.spec
            },
            path,
        }
    }

    /// Calls `work` with a new QP in `state`, and the attributes that connect it to itself.
    fn with_qp(
        &self,
        state: QpState,
        work: impl FnOnce(&Qp<'_>, ConnectAttrs<'a>) -> Result<VerbResult>,
    ) -> Result<VerbResult> {
        let qp = Qp::new(&self.spec)?;
        let attrs = ConnectAttrs::to(&qp, self.path);
        let advanced = qp.advance(state, &attrs);
        if state == QpState::Sqd {
            // Many adapters have no SQD for kernel consumers.
            advanced.map_err(|_| EOPNOTSUPP)?;
            // Until it has drained, a QP in SQD can go only to the error state.
            let has_drained = |_| Ok::<_, Error>(!qp.query().is_ok_and(|queried| queried.draining));
            self.worker
                .wait_until(DRAIN_TIMEOUT, PollMode::Backoff, has_drained)?;
        }
        advanced?;
        work(&qp, attrs)
    }
}

/// Modifies `qp`, and checks that its state then agrees with the result.
fn modify(qp: &Qp<'_>, from: QpState, to: QpState, attrs: &ConnectAttrs<'_>) -> Result<VerbResult> {
    let result = qp.modify(from, to, attrs);
    // An iWARP QP has states of its own, which it changes only in a connection.
    if attrs.path.is_none() {
        return Ok(result.into());
    }
    let state = qp.query()?.state;
    Ok(match result {
        Ok(()) if state != to => VerbResult::Wrong(
            "wrong-state",
            "it returned 0, and ib_query_qp gives another state",
        ),
        Err(error) if state != from => {
            let fault = "it failed, and changed the state";
            if error == EINVAL && to == QpState::Reset && state == to {
                VerbResult::KnownSymptom(Symptom::ResetReturnsError, fault)
            } else {
                VerbResult::Wrong("failure-had-effect", fault)
            }
        }
        _ => result.into(),
    })
}

/// Tries the transitions that must succeed, or with `is_legal` false all the others.
fn transitions(trials: &mut Trials<'_>, path: Option<&AhAttr>, is_legal: bool) -> Result {
    let is_iwarp = trials.port.transport() == Transport::Iwarp;
    // No verb leads to SQE, and only a connection takes an iWARP QP past INIT.
    let is_reachable =
        |state: &&QpState| **state != QpState::Sqe && (!is_iwarp || **state <= QpState::Init);
    for &qp_type in QpType::ALL {
        let fixture = QpFixture::new(trials, qp_type, path);
        let starts = QpState::ALL.iter().filter(is_reachable);
        for (&from, &to) in starts.flat_map(|from| QpState::ALL.iter().map(move |to| (from, to))) {
            let expect = match (from, to) {
                _ if !is_iwarp => from.expect(to),
                (QpState::Reset, QpState::Init | QpState::Error) => Expect::Grant,
                _ => Expect::Either,
            };
            if is_legal == (expect == Expect::Grant) {
                let what = text!("modifying a {qp_type} QP from {from} to {to}")?;
                trials.attempt(expect, what, || {
                    fixture.with_qp(from, |qp, attrs| modify(qp, from, to, &attrs))
                })?;
            }
        }
    }
    Ok(())
}

/// Takes `qp` from RTS through RESET and back, three times.
fn reconnect(qp: &Qp<'_>, attrs: &ConnectAttrs<'_>) -> VerbResult {
    let round = [QpState::Rts, QpState::Reset, QpState::Init, QpState::Rtr];
    let states = round.into_iter().cycle();
    for (from, to) in states.clone().zip(states.skip(1)).take(3 * round.len()) {
        match (qp.modify(from, to, attrs), to) {
            (Ok(()), _) => (),
            (Err(EINVAL), QpState::Reset) => {
                let fault = "the move to RESET failed with EINVAL, and must succeed";
                return VerbResult::KnownSymptom(Symptom::ResetReturnsError, fault);
            }
            (Err(EINVAL), QpState::Init) => {
                let fault = "the move to INIT failed with EINVAL, and must succeed";
                return VerbResult::KnownSymptom(Symptom::InitRefusedAfterReset, fault);
            }
            (Err(error), _) => return VerbResult::Refused(error),
        }
    }
    VerbResult::Granted
}

/// Tries each transition that must succeed.
pub(super) fn legal(trials: &mut Trials<'_>, path: Option<&AhAttr>) -> Result {
    transitions(trials, path, true)?;
    if path.is_none() {
        return Ok(());
    }
    // Whatever a transition allocates, it allocates again after a reset, and can leak then.
    for &qp_type in QpType::ALL {
        let fixture = QpFixture::new(trials, qp_type, path);
        let what = text!("resetting a {qp_type} QP and connecting it again")?;
        trials.attempt(Expect::Grant, what, || {
            fixture.with_qp(QpState::Rts, |qp, attrs| Ok(reconnect(qp, &attrs)))
        })?;
    }
    read_back(trials, path)
}

/// Connects a QP with low, high and mixed values of each attribute, and queries them.
#[inline(never)]
fn read_back(trials: &mut Trials<'_>, path: Option<&AhAttr>) -> Result {
    // The PSN, the MTU, the READs, and then the ACK timeout and the RNR timer with their retries.
    const VALUES: [(u32, u16, u8, [u8; 4]); 3] = [
        (0, 256, 1, [1, 0, 1, 7]),
        (0xff_ffff, 4096, 128, [31, 7, 31, 0]),
        (0x12_3456, 512, 3, [18, 5, 0, 2]),
    ];
    for &qp_type in QpType::ALL {
        let spec = QpSpec {
            qp_type,
            ..trials.spec
        };
        for (psn, mtu, max_reads, [timeout, retry, rnr_timer, rnr_retry]) in VALUES {
            let what = text!("ib_query_qp of a {qp_type} QP in RTS")?;
            trials.attempt(Expect::Grant, what, || {
                let qp = Qp::new(&spec)?;
                let attrs = ConnectAttrs {
                    psn,
                    params: ConnParams {
                        retry,
                        rnr_retry,
                        ack_timeout: Some(timeout),
                        max_reads,
                        ..ConnParams::DEFAULT
                    },
                    rnr_timer,
                    mtu: Some(mtu),
                    remote_access: psn != 0,
                    ..ConnectAttrs::to(&qp, path)
                };
                qp.advance(QpState::Rts, &attrs)?;
                Ok(match qp.wrong_attribute(&attrs) {
                    Ok(Some(name)) => VerbResult::WrongAttribute(name),
                    result => result.into(),
                })
            })?;
        }
    }
    Ok(())
}

/// Tries each transition that must or may fail.
pub(super) fn illegal(trials: &mut Trials<'_>, path: Option<&AhAttr>) -> Result {
    transitions(trials, path, false)
}

/// Tries wrong attributes in each transition of a QP, and in the modifies of other objects.
pub(super) fn attributes(trials: &mut Trials<'_>, path: Option<&AhAttr>) -> Result {
    // Without an address vector, a QP gets only as far as INIT.
    let reachable = if path.is_some() { FORWARD.len() } else { 1 };
    for &qp_type in QpType::ALL {
        let fixture = QpFixture::new(trials, qp_type, path);
        for &(from, to) in FORWARD.iter().take(reachable) {
            let what = text!("modifying a {qp_type} QP from {from} to {to}")?;
            wrong_masks(trials, &fixture, from, to, &what)?;
            wrong_values(trials, &fixture, from, to, &what)?;
        }
    }
    other_objects(trials)?;
    multicast(trials, path)
}

/// Leaves each attribute out of the mask of a transition, or adds it.
#[inline(never)]
fn wrong_masks(
    trials: &mut Trials<'_>,
    fixture: &QpFixture<'_>,
    from: QpState,
    to: QpState,
    what: &str,
) -> Result {
    // Without `IB_QP_STATE`, the first bit, a mask would be for another transition.
    for (bit, name) in Qp::ATTRIBUTES.iter().enumerate().skip(1) {
        let flipped_mask_bits = 1 << bit;
        let work = |qp: &Qp<'_>, attrs| {
            let is_allowed = qp.allows(from, to, qp.mask(from, to) ^ flipped_mask_bits);
            // The core's table does not apply to iWARP.
            let must_fail = !is_allowed && fixture.path.is_some();
            let attrs = ConnectAttrs {
                flipped_mask_bits,
                ..attrs
            };
            Ok(match modify(qp, from, to, &attrs)? {
                VerbResult::Granted if must_fail => VerbResult::Wrong(
                    "bad-mask-accepted",
                    "it succeeded, and the mask is not allowed",
                ),
                result => result,
            })
        };
        trials.attempt(
            Expect::Either,
            format_args!("{what} with the bit for {name} flipped"),
            || fixture.with_qp(from, work),
        )?;
    }
    Ok(())
}

/// Makes a transition with each value wrong, and with each fault in the address vector.
#[inline(never)]
fn wrong_values(
    trials: &mut Trials<'_>,
    fixture: &QpFixture<'_>,
    from: QpState,
    to: QpState,
    what: &str,
) -> Result {
    // The masks of the other transitions name none of these values.
    if from == to {
        return Ok(());
    }
    for &bad_attr in BadQpAttr::ALL
        .iter()
        .filter(|&&bad_attr| bad_attr != BadQpAttr::None)
    {
        let must_fail =
            fixture.path.is_some() && to == QpState::Init && bad_attr == BadQpAttr::Port;
        let expect = if must_fail {
            Expect::Refuse
        } else {
            Expect::Either
        };
        let work = |qp: &Qp<'_>, attrs| modify(qp, from, to, &ConnectAttrs { bad_attr, ..attrs });
        trials.attempt(expect, format_args!("{what} with {bad_attr}"), || {
            fixture.with_qp(from, work)
        })?;
    }
    // Only a connected QP has an address vector, which it gets on the way to RTR.
    if to != QpState::Rtr || fixture.spec.qp_type == QpType::Ud {
        return Ok(());
    }
    for &bad_attr in BadAhAttr::ALL {
        let path = fixture.path.map(|path| path.with(bad_attr));
        let path = path.as_ref();
        let work = |qp: &Qp<'_>, attrs| modify(qp, from, to, &ConnectAttrs { path, ..attrs });
        trials.attempt(
            Expect::Either,
            format_args!("{what} on a path with {bad_attr}"),
            || fixture.with_qp(from, work),
        )?;
    }
    Ok(())
}

/// Modifies an SRQ and a CQ with values that are out of range.
#[inline(never)]
fn other_objects(trials: &mut Trials<'_>) -> Result {
    let pd = trials.spec.pd;
    let device = trials.port.device();
    let too_many = device.largest_srq().recv_wr.saturating_add(1);
    for (requests, limit) in [
        (Some(0), None),
        (Some(too_many), None),
        (None, Some(too_many)),
        (Some(2), Some(8)),
        (None, None),
    ] {
        trials.attempt(
            Expect::Either,
            format_args!("ib_modify_srq to a size of {requests:?} and a limit of {limit:?}"),
            || {
                let srq = Srq::new(pd, 4, 1)?;
                let result = srq.modify(requests, limit);
                Ok(match srq.query() {
                    Ok((..4, _)) if result.is_err() => {
                        VerbResult::Wrong("failure-had-effect", "it failed, and the SRQ shrank")
                    }
                    _ => result.into(),
                })
            },
        )?;
    }
    for value in [0, u16::MAX] {
        trials.attempt(
            Expect::Either,
            format_args!("moderating a CQ by {value}"),
            || Ok(misuse::set_moderation(&Cq::new(device, 4)?, value, value)),
        )?;
    }
    Ok(())
}

/// Attaches QPs to multicast groups, and detaches them.
#[inline(never)]
fn multicast(trials: &mut Trials<'_>, path: Option<&AhAttr>) -> Result {
    let mut attempt = |expect, what, qp_type, is_group, is_attached| {
        let fixture = QpFixture::new(trials, qp_type, path);
        let work = |qp: &Qp<'_>, _| Ok(misuse::detach_multicast(qp, is_group, is_attached).into());
        trials.attempt(expect, what, || fixture.with_qp(QpState::Init, work))
    };
    let what = "attaching a QP to a multicast group and detaching it";
    attempt(Expect::Either, what, QpType::Ud, true, true)?;
    let what = "detaching a QP from a group that it is not in";
    attempt(Expect::Refuse, what, QpType::Ud, true, false)?;
    let what = "attaching a QP to a unicast GID";
    attempt(Expect::Refuse, what, QpType::Ud, false, true)?;
    let what = "attaching an RC QP to a multicast group";
    attempt(Expect::Refuse, what, QpType::Rc, true, true)
}
