// SPDX-License-Identifier: GPL-2.0

//! Every query, of what exists and of what does not.

use super::trials::{Trials, VerbResult, SMALL};
use crate::{
    ib::{
        misuse::{self, PortQuery},
        types::{Expect::*, QpState, QpType},
        Ah, AhAttr, Port, Qp, QpSpec, Srq, Transport,
    },
    sys::compat::EOPNOTSUPP,
    util::text::Named,
};
use kernel::prelude::*;

/// Queries the port, its tables and each sort of object.
pub(super) fn legal(trials: &mut Trials<'_>) -> Result {
    let Trials { port, spec, .. } = *trials;
    let device = port.device();
    let is_iwarp = port.transport() == Transport::Iwarp;
    for &query in PortQuery::ALL {
        // A slot of a table may be empty, and iWARP has no P_Keys.
        let expect = if query == PortQuery::Port {
            Grant
        } else {
            Either
        };
        for index in 0..misuse::table_length(port, query)?.min(8) {
            trials.attempt(expect, format_args!("{query} of entry {index}"), || {
                Ok(misuse::query_port(device, port.number(), query, index))
            })?;
        }
    }
    for &qp_type in QpType::ALL {
        trials.attempt(
            Grant,
            format_args!("ib_query_qp of a new {qp_type} QP"),
            || {
                let spec = QpSpec { qp_type, ..spec };
                let queried = Qp::new(&spec)?.query();
                Ok(match queried {
                    Ok(attr) if attr.state != QpState::Reset && !is_iwarp => {
                        VerbResult::Wrong("wrong-state", "its state is not RESET")
                    }
                    Ok(attr)
                        if attr.queues.send_wr < SMALL.send_wr
                            || attr.queues.recv_wr < SMALL.recv_wr =>
                    {
                        VerbResult::Wrong("query-differs", "a queue is smaller than was granted")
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
                VerbResult::Wrong("query-differs", "it is smaller than was granted")
            }
            result => result.into(),
        })
    })?;
    trials.attempt(Either, "rdma_query_ah", || {
        let ah_attr = AhAttr::loopback(port).map_err(|_| EOPNOTSUPP)?;
        Ok(Ah::new(spec.pd, &ah_attr)?.query())
    })
}

/// Queries ports and entries that do not exist.
pub(super) fn illegal(trials: &mut Trials<'_>) -> Result {
    let port = trials.port;
    let device = port.device();
    let last_port = device.ports().map(Port::number).max().unwrap_or(0);
    let bad_port = last_port.saturating_add(1);
    for &query in PortQuery::ALL {
        trials.attempt(
            Refuse,
            format_args!("{query} of port {bad_port}, which does not exist"),
            || Ok(misuse::query_port(device, bad_port, query, 0)),
        )?;
        // A driver that has a single P_Key need not look at the index.
        let expect = if query == PortQuery::Gid {
            Refuse
        } else {
            Either
        };
        let index = misuse::table_length(port, query)?;
        if query != PortQuery::Port {
            trials.attempt(
                expect,
                format_args!("{query} of entry {index}, past the table"),
                || Ok(misuse::query_port(device, port.number(), query, index)),
            )?;
        }
    }
    Ok(())
}
