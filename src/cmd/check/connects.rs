// SPDX-License-Identifier: GPL-2.0

//! Every way to make a bind or a connection fail.

use super::{
    keys::Check,
    trials::{self, VerbResult},
};
use crate::{
    cmd::support::endpoint,
    ib::{
        cm::{BadBind, BadConnect},
        types::Expect,
    },
    run::Worker,
    util::text::Named,
};
use kernel::prelude::*;

/// Runs the case `bad-binds`.
#[inline(never)]
pub(super) fn binds(worker: &Worker<'_>, check: &Check) -> Result {
    let job = worker.job();
    let Some(endpoint) = job.endpoint(job.port()?, check.conn_params.addr, None)? else {
        return job
            .run
            .lock()
            .skip("the port has no such IP address, or none");
    };
    trials::run(worker, check, &|trials| {
        let mut binds = BadBind::ALL.iter();
        binds.try_for_each(|bind| trials.attempt(Expect::Refuse, bind, || bind.attempt(&endpoint)))
    })
}

/// Runs the case `bad-connects`.
#[inline(never)]
pub(super) fn connections(worker: &Worker<'_>, check: &Check) -> Result {
    let job = worker.job();
    let Some(endpoint) = endpoint(job, job.port()?, check.conn_params.addr, None)? else {
        return Ok(());
    };
    trials::run(worker, check, &|trials| {
        let spec = trials.spec;
        let check_stop = || worker.check_stop();
        BadConnect::ALL.iter().try_for_each(|&bad_connect| {
            trials.attempt(bad_connect.expect(), bad_connect, || {
                let result =
                    bad_connect.attempt(&endpoint, &check.conn_params, &spec, &check_stop)?;
                Ok(match result {
                    Err(ETIMEDOUT) => VerbResult::Wrong(
                        "no-disconnect-event",
                        "the surviving end got no event from rdma_cm",
                    ),
                    result => result.into(),
                })
            })
        })
    })
}
