// SPDX-License-Identifier: GPL-2.0

//! Tries requests on the real device, under the ledgers.
//!
//! The search is the first interval of an audit. Each later interval repeats one failure of each sort, so a
//! leak on an error path shows as growth, like any other.

use super::{
    claims,
    keys::{Limits, Question},
    sizing::{
        search::{Failure, Search},
        Answer, Bench, Denial,
    },
};
use crate::{
    cmd::admission::{claims::SAFE_BYTES, Admission, Policy},
    ib::{
        factory::{CheckStop, CreateError, Created, Parents, Visitor},
        types::{CreateRequest, Field, ObjectAttrs},
        Port, Resource,
    },
    ledger::{
        analysis::shortage::{is_adapter_lack, Evidence},
        Aim, Audit, Plan, Tally,
    },
    report::{record, Value},
    run::Worker,
    sys,
    util::text::{display, errno, joined, Named, Text},
};
use core::{cell::Cell, fmt};
use kernel::prelude::*;

/// The cost of an object is the mean of up to this many, since ICM comes in large pieces...
const SAMPLE: u64 = 1024;
/// ...or of as many as this memory holds.
const SAMPLE_BYTES: u64 = 128 << 20;

/// A device and its open ledgers.
pub(super) struct Rig<'a> {
    worker: &'a Worker<'a>,
    audit: &'a Audit<'a>,
    port: Port<'a>,
    policy: Policy,
}

/// Displays the fields of `request` that are not at their least, as keys.
pub(super) fn keys(request: CreateRequest) -> impl fmt::Display {
    let fields = Field::of(request.object).iter();
    let raised = fields.filter(move |&&field| request.get(field) > field.min_value());
    let key = move |&field| display(move |f| write!(f, "{field}={}", request.get(field)));
    joined(raised.map(key), " ")
}

impl Rig<'_> {
    /// Makes `request` with a PD and a CQ of its own, as a consumer would, and destroys it all.
    fn attempt(&self, request: &CreateRequest) -> Result<ObjectAttrs, CreateError> {
        self.attempt_with(request, &|| ())
    }

    /// Like [`Self::attempt`], and calls `meanwhile` while the object exists.
    #[inline(never)]
    fn attempt_with(
        &self,
        request: &CreateRequest,
        meanwhile: &dyn Fn(),
    ) -> Result<ObjectAttrs, CreateError> {
        let object = request.object;
        let parents = Parents::new(self.port, request)?;
        let granted = parents.factory(*request).with_one(meanwhile);
        granted.map_err(|errno| CreateError { object, errno })
    }

    /// Lets the ledgers measure what an object of `request` costs. Returns how many they saw.
    #[inline(never)]
    fn weigh(&self, request: &CreateRequest) -> Result<u64> {
        let admission = Admission::new(self.port, self.policy);
        let each = admission.claims.estimate(request);
        let fit = self.room().min(SAMPLE_BYTES).checked_div(each).unwrap_or(0);
        let share = admission.free(request) / 8;
        let count = SAMPLE.min(fit).min(share).max(1);

        let Ok(parents) = Parents::new(self.port, &request.with(Field::Cqe, 1)) else {
            return Ok(0);
        };
        let sample = CostSample { rig: self, count };
        parents.factory(*request).visit(sample)
    }

    /// Makes a failure again, and records a doubt if it does not fail.
    fn repeat(&self, failure: &Failure) -> Result {
        self.worker.check_stop()?;
        let request = failure.request;
        if self.audit.charge(|| self.attempt(&request)).is_ok() {
            let (object, keys, error) = (request.object, keys(request), errno(failure.error));
            self.worker
                .job()
                .run
                .lock()
                .mark_inconclusive(format_args!(
                    "obj={object} {keys} was refused with {error}, and later granted"
                ))?;
        }
        Ok(())
    }
}

/// Shows the ledgers up to `count` objects at once. Its output is how many there were.
struct CostSample<'a> {
    rig: &'a Rig<'a>,
    count: u64,
}

impl Visitor for CostSample<'_> {
    type Output = u64;

    #[inline(never)]
    fn visit<T: Send>(
        self,
        create: impl Fn(CheckStop<'_>) -> Result<Created<T>> + Sync,
    ) -> Result<u64> {
        let Rig { worker, audit, .. } = self.rig;
        let check_stop = || worker.check_stop();
        let mut objects = KVVec::with_capacity(self.count as usize, GFP_KERNEL)?;
        // A refusal only makes the sample smaller.
        let _: Result = audit.charge(|| {
            (0..self.count).try_for_each(|_| {
                check_stop()?;
                Ok(objects.push(create(&check_stop)?.object, GFP_KERNEL)?)
            })
        });
        let held = objects.len() as u64;
        let measured = audit.peak(held);
        // A QP with a pool of MRs can rightly take seconds to destroy.
        audit.charge(|| {
            for object in objects.drain_all() {
                drop(object);
                worker.beat();
            }
        });
        measured.map(|()| held)
    }
}

impl Bench for Rig<'_> {
    fn create(&mut self, request: &CreateRequest) -> Result<Answer> {
        self.worker.check_stop()?;
        let (job, object, keys) = (self.worker.job(), request.object, keys(*request));
        job.set_progress(format_args!("trying obj={object} {keys}"));

        let before = self.audit.evidence()?;
        let CreateError {
            object,
            errno: error,
        } = match self.audit.charge(|| self.attempt(request)) {
            Ok(granted) => return Ok(Ok(granted)),
            Err(refusal) => refusal,
        };
        // A device that is going refuses everything.
        self.worker.check_stop()?;
        let (device, after) = (self.port.device(), self.audit.evidence()?);
        let since = |now: Option<u64>, then: Option<u64>| Some(now?.saturating_sub(then?));
        let evidence = Evidence {
            foreign: Resource::of(object).map_or(0, |it| device.count(it).into()),
            advertised: device.most(object),
            failed_allocations: since(after.failed_allocations, before.failed_allocations),
            failed_mappings: since(after.failed_mappings, before.failed_mappings),
            adapter_may_lack: !device.is_software() && is_adapter_lack(error),
            firmware_refusals: since(after.firmware_refusals, before.firmware_refusals),
            ..Evidence::default()
        };
        Ok(Err(Denial::Failed(error, evidence)))
    }

    fn grants_two(&mut self, request: &CreateRequest) -> Result<bool> {
        let is_granted = Cell::new(false);
        let second = || is_granted.set(self.attempt(request).is_ok());
        let first = self.audit.charge(|| self.attempt_with(request, &second));
        self.worker.check_stop()?;
        Ok(first.is_ok() && is_granted.get())
    }

    /// The supervisor cannot stop a create, so this leaves a margin whatever the budget.
    fn room(&self) -> u64 {
        let available = sys::available_memory();
        self.worker.job().budget.min(available - available / 4)
    }
}

/// Runs `work` under the ledgers, and then repeats its failures until they can tell.
///
/// `work` may return a request whose cost is to be measured.
pub(super) fn audited(
    worker: &Worker<'_>,
    limits: &Limits,
    policy: Policy,
    work: &dyn Fn(&mut Search<Rig<'_>>) -> Result<Option<CreateRequest>>,
) -> Result {
    let (job, port) = (worker.job(), worker.job().port()?);
    let claims = claims(port, limits);
    let plan = Plan {
        aim: Aim::Sizes,
        object: limits.request.object,
        count: u64::from(claims.pooled_mrs(&limits.request)) + 1,
        bytes: job.budget.min(match limits.question {
            Question::Survey => SAFE_BYTES,
            _ => claims.footprint(&limits.request).max(SAMPLE_BYTES),
        }),
        rounds: None,
        interval_objects: 1,
    };
    let audit = &Audit::open(worker, plan)?;
    let rig = Rig {
        worker,
        audit,
        port,
        policy,
    };
    let mut search = Search::new(rig, claims);

    let (mut searched, mut to_weigh) = (false, None);
    audit.repeat(&mut |rounds| {
        let start = sys::now();
        if !core::mem::replace(&mut searched, true) {
            to_weigh = work(&mut search)?.filter(|_| !job.common.accounts.is_empty());
            describe(&search)?;
        } else {
            if let Some(request) = to_weigh.take() {
                let sample = search.bench.weigh(&request)?;
                job.run.lock().facts.set("cost_sample", sample)?;
            }
            (0..rounds).try_for_each(|_| again(&search))?;
        }
        let creates = search.failures.len().max(1) as u64;
        Ok(Tally {
            rounds,
            objects: creates.saturating_mul(rounds),
            granted: creates,
            refusal: None,
            nanos: sys::now().saturating_sub(start),
        })
    })
}

/// Repeats each failure or, if there was none, a create that worked.
fn again(search: &Search<Rig<'_>>) -> Result {
    let rig = &search.bench;
    rig.worker.check_stop()?;
    if let Some(request) = search.first_created.filter(|_| search.failures.is_empty()) {
        let answer = rig.audit.charge(|| rig.attempt(&request));
        return answer.map(drop).map_err(Error::from);
    }
    search.failures.iter().try_for_each(|it| rig.repeat(it))
}

fn describe(search: &Search<Rig<'_>>) -> Result {
    let failures = search.failures.iter().map(|failure| {
        record! {
            "object": failure.request.object.name(),
            "errno": Text::of(errno(failure.error)),
            "sizes": Text::of(keys(failure.request)),
        }
    });
    let tries = record! { "all": search.tries, "refused": search.refused };
    let mut run = search.bench.worker.job().run.lock();
    run.facts.set("tries", tries)?;
    run.facts.set("repeated_refusals", Value::list(failures))
}
