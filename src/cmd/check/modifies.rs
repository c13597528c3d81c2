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
        types::{Expect, QpState, QpType},
        AhAttr, BadQpAttr, ConnectAttrs, Cq, Qp, QpSpec, Srq, Transport,
    },
    run::Worker,
    sys::{
        self,
        compat::{EADDRNOTAVAIL, EOPNOTSUPP},
    },
    util::text::{text, Named},
};
use kernel::prelude::*;

/// The transitions that take attributes.
const FORWARD: [(QpState, QpState); 5] = [
    (QpState::Reset, QpState::Init),
    (QpState::Init, QpState::Rtr),
    (QpState::Rtr, QpState::Rts),
    (QpState::Rts, QpState::Rts),
    (QpState::Sqd, QpState::Sqd),
];

/// Runs `table` with the path from the port to itself, of which iWARP has none.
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

/// Calls `work` with a new QP that has been taken to `state`.
fn with_qp(
    spec: &QpSpec<'_>,
    state: QpState,
    path: Option<&AhAttr>,
    work: impl FnOnce(&Qp<'_>, ConnectAttrs<'_>) -> Result<VerbResult>,
) -> Result<VerbResult> {
    let qp = &Qp::new(spec)?;
    let route = state.route().ok_or(EOPNOTSUPP)?;
    let wiring = ConnectAttrs::to(qp, path);
    match qp.walk(QpState::Reset, route, &wiring) {
        Err(_) if state == QpState::Sqd => Err(EOPNOTSUPP),
        walked => walked,
    }?;
    // Until it has drained, a QP in SQD can go only to the error state.
    for _ in
        (0..5000).take_while(|_| state == QpState::Sqd && qp.query().is_ok_and(|it| it.draining))
    {
        sys::nap(1000);
    }
    work(qp, wiring)
}

/// Modifies `qp`, and checks that it is then in the state that the result says.
fn step(qp: &Qp<'_>, from: QpState, to: QpState, wiring: &ConnectAttrs<'_>) -> Result<VerbResult> {
    let result = qp.modify(from, to, wiring);
    // An iWARP QP has states of its own, which it changes only in a connection.
    Ok(
        match (result, wiring.path.map(|_| qp.query()).transpose()?) {
            (Ok(()), Some(now)) if now.state != to => {
                VerbResult::Wrong("it returned 0, and ib_query_qp gives another state")
            }
            (Err(error), Some(now)) if now.state != from => {
                let fault = "it failed, and changed the state";
                if error == EINVAL && to == QpState::Reset && now.state == to {
                    VerbResult::KnownSymptom(Symptom::ResetReturnsError, fault)
                } else {
                    VerbResult::Wrong(fault)
                }
            }
            _ => result.into(),
        },
    )
}

fn transitions(trials: &mut Trials<'_>, path: Option<&AhAttr>, is_legal: bool) -> Result {
    let iwarp = trials.port.transport() == Transport::Iwarp;
    for &qp_type in QpType::ALL {
        let spec = QpSpec {
            qp_type,
            ..trials.spec
        };
        let starts = QpState::ALL
            .iter()
            .filter(|&&it| it != QpState::Sqe && (!iwarp || it <= QpState::Init));
        for (&from, &to) in starts.flat_map(|from| QpState::ALL.iter().map(move |to| (from, to))) {
            let expect = match (from.expect(to), to) {
                (_, QpState::Init | QpState::Error) if iwarp && from == QpState::Reset => {
                    Expect::Grant
                }
                _ if iwarp => Expect::Either,
                (expect, _) => expect,
            };
            if is_legal == (expect == Expect::Grant) {
                let what = text!("modifying a {qp_type} QP from {from} to {to}")?;
                trials.attempt(expect, what, || {
                    with_qp(&spec, from, path, |qp, wiring| step(qp, from, to, &wiring))
                })?;
            }
        }
    }
    Ok(())
}

/// Takes `qp` from RTS through RESET and back, three times.
fn reconnect(qp: &Qp<'_>, wiring: &ConnectAttrs<'_>) -> VerbResult {
    let round = [QpState::Rts, QpState::Reset, QpState::Init, QpState::Rtr];
    let states = round.into_iter().cycle();
    for (from, to) in states.clone().zip(states.skip(1)).take(3 * round.len()) {
        match (qp.modify(from, to, wiring), to) {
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

pub(super) fn legal(trials: &mut Trials<'_>, path: Option<&AhAttr>) -> Result {
    transitions(trials, path, true)?;
    // Whatever a transition allocates, it does so again after a reset.
    for &qp_type in QpType::ALL.iter().filter(|_| path.is_some()) {
        let spec = QpSpec {
            qp_type,
            ..trials.spec
        };
        trials.attempt(
            Expect::Grant,
            format_args!("resetting a {qp_type} QP and connecting it again"),
            || {
                with_qp(&spec, QpState::Rts, path, |qp, wiring| {
                    Ok(reconnect(qp, &wiring))
                })
            },
        )?;
    }
    Ok(())
}

pub(super) fn illegal(trials: &mut Trials<'_>, path: Option<&AhAttr>) -> Result {
    transitions(trials, path, false)
}

/// Each attribute left out or added, each value wrong, and the modifies of the other objects.
pub(super) fn attributes(trials: &mut Trials<'_>, path: Option<&AhAttr>) -> Result {
    let transitions = FORWARD
        .iter()
        .take(if path.is_some() { FORWARD.len() } else { 1 });
    for (&qp_type, &(from, to)) in QpType::ALL
        .iter()
        .flat_map(|it| transitions.clone().map(move |pair| (it, pair)))
    {
        let spec = QpSpec {
            qp_type,
            ..trials.spec
        };
        let what = text!("modifying a {qp_type} QP from {from} to {to}")?;
        // Without its first bit, a mask is for another transition.
        for (bit, name) in Qp::ATTRIBUTES.iter().enumerate().skip(1) {
            trials.attempt(
                Expect::Either,
                format_args!("{what} with the bit for {name} flipped"),
                || {
                    with_qp(&spec, from, path, |qp, wiring| {
                        let is_allowed = qp.allows(from, to, qp.mask(from, to) ^ 1 << bit);
                        Ok(
                            match step(
                                qp,
                                from,
                                to,
                                &ConnectAttrs {
                                    toggled: 1 << bit,
                                    ..wiring
                                },
                            )? {
                                VerbResult::Granted if !is_allowed && path.is_some() => {
                                    VerbResult::Wrong("it succeeded, and the mask is not allowed")
                                }
                                reply => reply,
                            },
                        )
                    })
                },
            )?;
        }
        for &spoil in BadQpAttr::ALL.iter().skip(1).filter(|_| from != to) {
            let is_wrong = path.is_some() && (to, spoil) == (QpState::Init, BadQpAttr::Port);
            let expect = if is_wrong {
                Expect::Refuse
            } else {
                Expect::Either
            };
            trials.attempt(expect, format_args!("{what} with {spoil}"), || {
                with_qp(&spec, from, path, |qp, wiring| {
                    step(qp, from, to, &ConnectAttrs { spoil, ..wiring })
                })
            })?;
        }
        for &detour in BadAhAttr::ALL
            .iter()
            .filter(|_| to == QpState::Rtr && qp_type != QpType::Ud)
        {
            let wrong = path.map(|it| it.with(detour));
            trials.attempt(
                Expect::Either,
                format_args!("{what} on a path with {detour}"),
                || {
                    with_qp(&spec, from, path, |qp, wiring| {
                        step(
                            qp,
                            from,
                            to,
                            &ConnectAttrs {
                                path: wrong.as_ref(),
                                ..wiring
                            },
                        )
                    })
                },
            )?;
        }
    }
    others(trials, path)
}

fn others(trials: &mut Trials<'_>, path: Option<&AhAttr>) -> Result {
    let (spec, device) = (trials.spec, trials.port.device());
    let past = device.largest_srq().recv_wr.saturating_add(1);
    for (requests, limit) in [
        (Some(0), None),
        (Some(past), None),
        (None, Some(past)),
        (Some(2), Some(8)),
        (None, None),
    ] {
        trials.attempt(
            Expect::Either,
            format_args!("ib_modify_srq to a size of {requests:?} and a limit of {limit:?}"),
            || {
                let srq = Srq::new(spec.pd, 4, 1)?;
                let result = srq.modify(requests, limit);
                Ok(match srq.query() {
                    Ok((..4, _)) if result.is_err() => {
                        VerbResult::Wrong("it failed, and the SRQ shrank")
                    }
                    _ => result.into(),
                })
            },
        )?;
    }
    for most in [0, u16::MAX] {
        trials.attempt(
            Expect::Either,
            format_args!("moderating a CQ by {most}"),
            || Ok(misuse::moderate(&Cq::new(device, 4)?, most, most)),
        )?;
    }
    let joins = [
        (
            QpType::Ud,
            true,
            true,
            Expect::Either,
            "attaching a QP to a multicast group and detaching it",
        ),
        (
            QpType::Ud,
            true,
            false,
            Expect::Refuse,
            "detaching a QP from a group that it is not in",
        ),
        (
            QpType::Ud,
            false,
            true,
            Expect::Refuse,
            "attaching a QP to a unicast GID",
        ),
        (
            QpType::Rc,
            true,
            true,
            Expect::Refuse,
            "attaching an RC QP to a multicast group",
        ),
    ];
    for (qp_type, is_group, is_attached, expect, what) in joins {
        let spec = QpSpec { qp_type, ..spec };
        trials.attempt(expect, what, || {
            with_qp(&spec, QpState::Init, path, |qp, _| {
                Ok(misuse::join(qp, is_group, is_attached).into())
            })
        })?;
    }
    Ok(())
}
