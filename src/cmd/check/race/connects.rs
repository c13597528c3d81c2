// SPDX-License-Identifier: GPL-2.0

//! Connections that are refused, cancelled or abandoned, on several threads at once.

use super::{pace, Race};
use crate::{
    cmd::check::{
        contract::Rule,
        loopback::{Loopback, TrialResult},
        trials::SMALL,
    },
    ib::{
        cm::{BadConnect, Listener},
        types::Expect,
        Cq, QpSpec,
    },
    sys::compat::EOPNOTSUPP,
    util::text::Named,
};
use kernel::prelude::*;

const THREADS: usize = 3;

/// The ways to end a connection that break no rule.
const ENDINGS: [BadConnect; 7] = [
    BadConnect::NoListener,
    BadConnect::Rejected,
    BadConnect::Dropped,
    BadConnect::DroppedWithQp,
    BadConnect::ClientCancels,
    BadConnect::ClientDestroyed,
    BadConnect::ServerDestroyed,
];

/// Each connection has a listener of its own, like `listener`.
#[inline(never)]
pub(super) fn run(
    race: &Race<'_>,
    loopback: &Loopback<'_>,
    listener: &Listener<'_>,
) -> TrialResult {
    let cq = Cq::new(loopback.port.device(), 16)?;
    let spec = QpSpec::new(loopback.port, &loopback.pd, &cq, SMALL);
    race.in_parallel(loopback.worker, THREADS, &|worker, thread| {
        race.repeat(worker, thread, &mut |random| {
            pace(worker)?;
            let ending = ENDINGS[random.below(ENDINGS.len())];
            let check_stop = || worker.check_stop();
            let result = match ending.attempt(
                listener.endpoint(),
                listener.conn_params(),
                &spec,
                &check_stop,
            ) {
                Err(EOPNOTSUPP) => return Ok(()),
                result => result?,
            };
            race.count_teardowns(2);
            match (result, ending.expect()) {
                (Err(ETIMEDOUT), _) => {
                    Err(Rule::MissingEvent("the survivor's event from rdma_cm").into())
                }
                (Err(error @ (ENOMEM | EINTR)), _) => Err(error.into()),
                (Err(error), Expect::Grant) => Err(Rule::VerbFailed(ending.name(), error).into()),
                (Ok(()), Expect::Refuse) => {
                    Err(Rule::SpuriousEvent("RDMA_CM_EVENT_ESTABLISHED").into())
                }
                _ => Ok(()),
            }
        })
    })
}
