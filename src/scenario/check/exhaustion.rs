// SPDX-License-Identifier: GPL-2.0

//! Runs a device out of one sort of object, where that takes only seconds.

use super::{borrow, trials::SMALL, Body};
use crate::{
    command::{check::Check, limits::Question},
    job::{Scenario, Worker},
    ledger,
    refusal::Refusal,
    scenario::Target,
    shape::Object,
    sys::{self, SECOND},
    text::{size, text},
    verbs::{Ah, Cq, Mr, Path, Pd, Qp, QpSpec, Srq},
};
use kernel::prelude::*;

/// The longest that one round may be expected to take.
const LONGEST_ROUND: u64 = 5 * SECOND;
/// The pace is that of the fastest of this many creates.
const SAMPLES: usize = 32;

pub(super) fn plan(check: &Check, object: Object, target: &Target<'_>) -> Result<Body, Refusal> {
    let (mut limits, noun) = (Check::limits()?, object.noun());
    let Some(most) = target.port.device().most(object) else {
        return Ok(Body::Skipped(text!(
            "the device advertises no number of {noun}s"
        )?));
    };
    let each = limits.request.shape.estimate(object) + ledger::overhead(target.port, object);
    let needed = most.saturating_mul(each);
    if needed > target.budget {
        return Ok(Body::Skipped(text!(
            "{most} {noun}s could take {}, which is over the memory budget",
            size(needed)
        )?));
    }
    (limits.request.object, limits.question, limits.force) =
        (object, Question::Count(check.link), true);
    Ok(Body::Exhaustion(object, borrow(limits, target)?))
}

/// Returns how long it takes to create and destroy an `object`, unless that fails.
fn pace(worker: &Worker<'_>, object: Object) -> Result<u64> {
    let port = worker.job().port()?;
    let (device, path) = (port.device(), Path::loopback(port));
    let (pd, cq) = (Pd::new(device)?, Cq::new(device, 1)?);
    let spec = QpSpec::new(port, &pd, &cq, SMALL);
    (0..SAMPLES).try_fold(u64::MAX, |fastest, _| {
        worker.go_on()?;
        let start = sys::now();
        match object {
            Object::Pd => Pd::new(device).map(drop),
            Object::Cq => Cq::new(device, 1).map(drop),
            Object::Mr => Mr::new(&pd, 1).map(drop),
            Object::Srq => Srq::new(&pd, 1, 1).map(drop),
            Object::Ah => Ah::new(&pd, &path?).map(drop),
            _ => Qp::new(&spec).map(drop),
        }?;
        Ok(fastest.min(sys::now().saturating_sub(start)))
    })
}

pub(super) fn run(worker: &Worker<'_>, object: Object, count: &dyn Scenario) -> Result {
    let (job, noun) = (worker.job(), object.noun());
    let most = job.port()?.device().most(object).unwrap_or(0);
    // The count itself says why there are none to be had.
    let round = pace(worker, object).unwrap_or(0).saturating_mul(most);
    if round > LONGEST_ROUND {
        let seconds = round / SECOND;
        return job.run.lock().skip(format_args!("a round of {most} {noun}s would take over {seconds} s; limits obj={object} count=max does it"));
    }
    count.run(worker)
}
