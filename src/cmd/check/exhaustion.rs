// SPDX-License-Identifier: GPL-2.0

//! Runs a device out of one sort of object, where that takes only seconds.

use super::{keys::Check, CaseWork};
use crate::{
    cmd::{
        admission::{self, Admission, Cost, Grant},
        limits::CountRun,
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
const MAX_ROUND_NANOS: u64 = 5 * SECOND;
/// The time for one object is taken from the fastest of this many, which was disturbed least.
const SAMPLES: usize = 32;

/// Decides whether to run the device out of `object`.
#[inline(never)]
pub(super) fn admit(
    check: &Check,
    object: Object,
    port: Port<'_>,
    admission: &Admission,
) -> Result<CaseWork, DetailedError> {
    let Some(advertised) = port.device().max_count(object) else {
        let reason = text!("the device advertises no number of {}s", object.noun())?;
        return Ok(CaseWork::Skip(reason));
    };
    let limits = Check::limits()?;
    let count = CountRun::new(&limits, object, check.conn_params, port, admission.policy)?;
    let grant = admission.admit(&count.demand, Cost::Pending)?;
    Ok(match over_budget(object, advertised, &grant)? {
        Some(reason) => CaseWork::Skip(reason),
        None => CaseWork::Exhaustion(count),
    })
}

/// Returns the reason to skip the case, if `grant` would not use up what is `advertised`.
fn over_budget(object: Object, advertised: u64, grant: &Grant) -> Result<Option<Text>> {
    let noun = object.noun();
    let fit = grant.count;
    let reason =
        || text!("{advertised} {noun}s are over the memory budget, which holds at most {fit}");
    (fit <= advertised).then(reason).transpose()
}

/// Returns how long it takes to create and destroy an object of `request`, unless that fails.
#[inline(never)]
fn nanos_per_object(worker: &Worker<'_>, request: CreateRequest) -> Result<u64> {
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

/// Runs `count`, unless it would not reach the device's limit or would take too long.
#[inline(never)]
pub(super) fn run(worker: &Worker<'_>, count: &CountRun) -> Result {
    let job = worker.job();
    let request = count.demand.request;
    let object = request.object;
    let advertised = job.port()?.device().max_count(object).unwrap_or(0);
    let Some(grant) = admission::start(worker, count.policy, &count.demand)? else {
        return Ok(());
    };
    // The cost of an object has now been measured, so fewer may fit.
    if let Some(reason) = over_budget(object, advertised, &grant)? {
        return job.run.lock().skip(reason);
    }
    // If not even one can be created, the count itself explains why.
    let each = nanos_per_object(worker, request).unwrap_or(0);
    let round_nanos = each.saturating_mul(advertised);
    if round_nanos > MAX_ROUND_NANOS {
        return job.run.lock().skip(format_args!(
            "a round of {advertised} {}s would take over {} s; limits obj={object} count=max \
             does it",
            object.noun(),
            round_nanos / SECOND
        ));
    }
    count.run_granted(worker, &grant)
}
