// SPDX-License-Identifier: GPL-2.0

//! Every way to make a bind or a connection fail.

use super::{
    keys::Check,
    trials::{self, Reply},
};
use crate::{
    cmd::traffic::client::endpoint,
    ib::{
        cm::{BadBind, Mishap},
        types::Latitude,
    },
    run::Worker,
    util::text::Named,
};
use kernel::prelude::*;

pub(super) fn binds(worker: &Worker<'_>, check: &Check) -> Result {
    let job = worker.job();
    let Some(endpoint) = job.endpoint(job.port()?, check.link.addr, None)? else {
        return job
            .run
            .lock()
            .skip("the port has no such IP address, or none");
    };
    trials::run(worker, check, &|trials| {
        let mut binds = BadBind::ALL.iter();
        binds.try_for_each(|bind| trials.attempt(Latitude::Refuse, bind, || bind.commit(&endpoint)))
    })
}

pub(super) fn mishaps(worker: &Worker<'_>, check: &Check) -> Result {
    let job = worker.job();
    let Some(endpoint) = endpoint(job, job.port()?, check.link.addr, None)? else {
        return Ok(());
    };
    trials::run(worker, check, &|trials| {
        let spec = trials.spec;
        Mishap::ALL.iter().try_for_each(|&mishap| {
            let latitude = match mishap {
                _ if mishap <= Mishap::Unaccepted => Latitude::Refuse,
                _ if mishap >= Mishap::CallerDies => Latitude::Grant,
                _ => Latitude::Either,
            };
            trials.attempt(latitude, mishap, || {
                Ok(
                    match mishap.commit(&endpoint, &check.link, &spec, &|| worker.go_on())? {
                        Err(ETIMEDOUT) => Reply::Wrong("the other end was never told"),
                        result => result.into(),
                    },
                )
            })
        })
    })
}
