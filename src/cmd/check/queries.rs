// SPDX-License-Identifier: GPL-2.0

//! Every query, of what exists and of what does not.

use super::trials::{Reply, Trials, SMALL};
use crate::{
    ib::{
        misuse::{self, Question},
        types::{Expect::*, QpState, QpType},
        Ah, AhAttr, Qp, QpSpec, Srq, Transport,
    },
    sys::compat::EOPNOTSUPP,
    util::text::Named,
};
use kernel::prelude::*;

pub(super) fn legal(trials: &mut Trials<'_>) -> Result {
    let (port, spec) = (trials.port, trials.spec);
    let (device, iwarp) = (port.device(), port.transport() == Transport::Iwarp);
    for &question in Question::ALL {
        // A slot of a table may be empty, and iWARP has no P_Keys.
        let expect = if question == Question::Port {
            Grant
        } else {
            Either
        };
        for index in 0..misuse::entries(port, question)?.min(8) {
            trials.attempt(expect, format_args!("{question} of entry {index}"), || {
                Ok(misuse::ask(device, port.number(), question, index))
            })?;
        }
    }
    for &qp_type in QpType::ALL {
        trials.attempt(
            Grant,
            format_args!("ib_query_qp of a new {qp_type} QP"),
            || {
                let spec = QpSpec { qp_type, ..spec };
                let queried = Qp::new(&spec)?.view().query();
                Ok(match queried {
                    Ok(it) if it.state != QpState::Reset && !iwarp => {
                        Reply::Wrong("its state is not RESET")
                    }
                    Ok(it)
                        if it.queues.send_wr < SMALL.send_wr
                            || it.queues.recv_wr < SMALL.recv_wr =>
                    {
                        Reply::Wrong("a queue is smaller than was granted")
                    }
                    result => result.into(),
                })
            },
        )?;
    }
    trials.attempt(Grant, "ib_query_srq", || {
        let srq = Srq::new(spec.pd, SMALL.recv_wr, 1)?;
        Ok(match srq.query() {
            Ok((requests, _)) if requests < SMALL.recv_wr => {
                Reply::Wrong("it is smaller than was granted")
            }
            result => result.into(),
        })
    })?;
    trials.attempt(Either, "rdma_query_ah", || {
        let path = AhAttr::loopback(port).map_err(|_| EOPNOTSUPP)?;
        Ok(Ah::new(spec.pd, &path)?.query())
    })
}

pub(super) fn illegal(trials: &mut Trials<'_>) -> Result {
    let (port, device) = (trials.port, trials.port.device());
    let past = device
        .ports()
        .map(|it| it.number())
        .max()
        .unwrap_or(0)
        .saturating_add(1);
    for &question in Question::ALL {
        trials.attempt(
            Refuse,
            format_args!("{question} of port {past}, which does not exist"),
            || Ok(misuse::ask(device, past, question, 0)),
        )?;
        // A driver that has a single P_Key need not look at the index.
        let expect = if question == Question::Gid {
            Refuse
        } else {
            Either
        };
        let index = misuse::entries(port, question)?;
        if question != Question::Port {
            trials.attempt(
                expect,
                format_args!("{question} of entry {index}, past the table"),
                || Ok(misuse::ask(device, port.number(), question, index)),
            )?;
        }
    }
    Ok(())
}
