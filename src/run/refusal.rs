// SPDX-License-Identifier: GPL-2.0

//! Says why a create was refused, and who holds the device's objects, whatever the command.

use super::{Accounting, Job, Worker};
use crate::{
    ib::{
        factory::{CreateError, Factory, Parents},
        types::{CreateRequest, Object, ObjectAttrs},
        AhAttr, Device, Port, Resource,
    },
    ledger::{
        analysis::shortage::{is_adapter_shortage_errno, Evidence, FailureCounts, Shortage},
        census::{Census, HeldType},
        Plan, Workload,
    },
    util::text::{errno, text},
};
use kernel::prelude::*;

/// Adds to the report who holds what ran out when an `object` was refused for `cause`.
#[inline(never)]
pub(crate) fn report_holders(worker: &Worker<'_>, object: Object, cause: Shortage) -> Result {
    if matches!(cause, Shortage::Size | Shortage::Unsupported) {
        return Ok(());
    }
    // Objects of any type take the firmware's memory, and the driver's pools.
    let held_type = HeldType::of(object).filter(|_| cause == Shortage::Count);
    let job = worker.job();
    let device = job.device()?;
    let census = worker.outside_verbs(|| Census::take(device, &|| worker.beat()));
    let mut run = job.run.lock();
    let census = match census {
        Ok(census) => census,
        Err(why) => return run.note(format_args!("the holders of objects are unknown: {why}")),
    };
    census.list_largest(held_type, &mut run.facts)?;
    run.note(census.name_largest(held_type))
}

/// Returns what is known of `refused`, given what the ledgers saw `before` and `after` it.
#[inline(never)]
pub(crate) fn evidence_of(
    device: &Device,
    refused: CreateError,
    before: &FailureCounts,
    after: &Evidence,
) -> Evidence {
    let foreign = Resource::of(refused.object).map_or(0, |resource| device.count(resource));
    Evidence {
        foreign: foreign.into(),
        advertised: device.max_count(refused.object),
        may_be_adapter_shortage: device.properties().has_firmware
            && is_adapter_shortage_errno(refused.errno),
        ..after.since(before)
    }
}

/// Completes the report of a job whose work has returned, if a refused create cut that short.
#[inline(never)]
pub(super) fn explain(job: &Job) -> Result {
    let refused = job.device.as_ref().and_then(Device::take_refusal);
    let Some(refused) = refused.filter(|_| !job.is_stopping()) else {
        return Ok(());
    };
    let worker = &Worker::register(job)?;
    // The session explains a round that got too few objects.
    let of_round = (*job.session.lock())
        .as_ref()
        .and_then(|session| session.refusal());
    if let Some(evidence) = of_round {
        return report_holders(worker, refused.object, evidence.shortage());
    }
    // Many cases have creates refused on purpose, and do not give that errno as their reason.
    let name = text!("{}", errno(refused.errno))?;
    let is_reason = |reason: &str| reason.contains(&*name);
    if job.run.lock().reason().is_some_and(is_reason) {
        investigate(worker, refused)?;
    }
    Ok(())
}

/// Repeats `refused` under the ledgers, which may not have been looking the first time.
#[inline(never)]
fn investigate(worker: &Worker<'_>, refused: CreateError) -> Result {
    let port = worker.job().port()?;
    let accounting = match Accounting::resume(worker) {
        Some(accounting) => accounting,
        None => Accounting::open(worker, plan_for(refused.object))?,
    };
    let before = accounting.evidence()?;
    let again = accounting.charge(|| create_smallest(port, refused.object));
    let device = port.device();
    let refused = again.err().unwrap_or(refused);
    let mut evidence = match again {
        Err(_) => evidence_of(device, refused, &before.counts(), &accounting.evidence()?),
        // The run holds nothing by now, so only what the ledgers saw of it can tell.
        Ok(()) => evidence_of(device, refused, &FailureCounts::NONE, &before),
    };
    evidence.size_works = true;
    record(worker, refused, &evidence, again.is_ok())
}

fn plan_for(object: Object) -> Plan {
    Plan {
        workload: Workload::SizeSearch,
        object,
        count: 1,
        bytes: ObjectAttrs::MIN.estimate(object),
        rounds: None,
        interval_objects: 1,
    }
}

#[inline(never)]
fn create_smallest(port: Port<'_>, object: Object) -> Result<(), CreateError> {
    let request = CreateRequest::new(object, ObjectAttrs::MIN);
    let ah_attr = (object == Object::Ah).then(|| AhAttr::loopback(port));
    let parents = Parents::new(port, &request)?;
    let factory = Factory {
        ah_attr: ah_attr.as_ref().and_then(|attr| attr.as_ref().ok()),
        ..parents.factory(request)
    };
    let created = factory.try_one().map(drop);
    created.map_err(|errno| CreateError { object, errno })
}

#[inline(never)]
fn record(
    worker: &Worker<'_>,
    refused: CreateError,
    evidence: &Evidence,
    is_granted_now: bool,
) -> Result {
    let cause = evidence.shortage();
    let why = match cause {
        Shortage::Unknown if is_granted_now => {
            "one of the smallest sizes is granted, so the sizes or the count are too large; limits \
             tells which"
        }
        _ => evidence.explanation(),
    };
    let mut run = worker.job().run.lock();
    let noun = refused.object.noun();
    run.extend_reason(format_args!("; the {noun} was refused: {why}"))?;
    let mut facts = cause.describe(refused.errno, why)?;
    facts.set("object", text!("{}", refused.object))?;
    run.facts.set("refusal", facts)?;
    drop(run);
    report_holders(worker, refused.object, cause)
}
