// SPDX-License-Identifier: GPL-2.0

//! Runs a device out of one sort of object, where that takes only seconds.

use super::{keys::Check, Body};
use crate::{
    cmd::{
        admission::{self, Admission, Cost, Grant},
        limits::{keys::Question, CountRun},
    },
    ib::{
        factory::{Factory, Parents},
        types::{CreateRequest, Object},
        AhAttr, Port,
    },
    run::Worker,
    sys::{self, SECOND},
    util::{
        error::DetailedError,
        text::{text, Text},
    },
};
use kernel::prelude::*;

/// The longest that one round may be expected to take.
const LONGEST_ROUND: u64 = 5 * SECOND;
/// The pace is that of the fastest of this many creates.
const SAMPLES: usize = 32;

pub(super) fn plan(
    check: &Check,
    object: Object,
    port: Port<'_>,
    admission: &Admission,
) -> Result<Body, DetailedError> {
    let (mut limits, noun) = (Check::limits()?, object.noun());
    let Some(most) = port.device().most(object) else {
        return Ok(Body::Skipped(text!(
            "the device advertises no number of {noun}s"
        )?));
    };
    (limits.request.object, limits.question) = (object, Question::Count(check.conn_params));
    let count = CountRun::new(limits, check.conn_params, port, admission.policy);
    let grant = admission.admit(&count.demand, Cost::Pending)?;
    Ok(match over_budget(object, most, &grant)? {
        Some(reason) => Body::Skipped(reason),
        None => Body::Exhaustion(KBox::new(count, GFP_KERNEL)?),
    })
}

/// Returns the reason to skip the case, if `grant` would not use up the `most` that are advertised.
fn over_budget(object: Object, most: u64, grant: &Grant) -> Result<Option<Text>> {
    let (noun, fit) = (object.noun(), grant.count);
    let reason = || text!("{most} {noun}s are over the memory budget, which holds at most {fit}");
    (fit <= most).then(reason).transpose()
}

/// Returns how long it takes to create and destroy an object of `request`, unless that fails.
#[inline(never)]
fn pace(worker: &Worker<'_>, request: CreateRequest) -> Result<u64> {
    let port = worker.job().port()?;
    let ah_attr = AhAttr::loopback(port).ok();
    let parents = Parents::new(port, &request)?;
    let factory = Factory {
        ah_attr: ah_attr.as_ref(),
        ..parents.factory(request)
    };
    (0..SAMPLES).try_fold(u64::MAX, |fastest, _| {
        worker.check_stop()?;
        let start = sys::now();
        factory.try_one()?;
        Ok(fastest.min(sys::now().saturating_sub(start)))
    })
}

pub(super) fn run(worker: &Worker<'_>, count: &CountRun) -> Result {
    let (job, object) = (worker.job(), count.demand.request.object);
    let (noun, most) = (
        object.noun(),
        job.port()?.device().most(object).unwrap_or(0),
    );
    let Some(grant) = admission::start(worker, count.policy, &count.demand)? else {
        return Ok(());
    };
    if let Some(reason) = over_budget(object, most, &grant)? {
        return job.run.lock().skip(reason);
    }
    // The count itself says why there are none to be had.
    let round = pace(worker, count.demand.request)
        .unwrap_or(0)
        .saturating_mul(most);
    if round > LONGEST_ROUND {
        let seconds = round / SECOND;
        return job.run.lock().skip(format_args!("a round of {most} {noun}s would take over {seconds} s; limits obj={object} count=max does it"));
    }
    count.fill(worker, &grant)
}
