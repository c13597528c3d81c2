// SPDX-License-Identifier: GPL-2.0

//! Tries requests on the real device, under the ledgers.
//!
//! The search is the first interval of a session. Each later interval repeats one failed create
//! from each error path, so a leak on such a path shows as growth, like any other.

use super::{
    keys::{Limits, LimitsMode},
    sizing::{
        search::{FailedCreate, Search},
        CreateResult, Refusal, SearchDevice,
    },
};
use crate::{
    cmd::admission::{self, caps::SAFE_BYTES, Admission, Policy},
    ib::{
        factory::{CheckStop, CreateError, Created, Parents, Visitor},
        types::{CreateRequest, Field, Object, ObjectAttrs, Receives},
        Port,
    },
    ledger::{analysis::shortage::FailureCounts, Interval, Plan, Workload},
    report::{record, Value},
    run::{refusal, Accounting, Worker},
    sys,
    util::text::{display, errno, joined, Named, Text},
};
use core::fmt;
use kernel::prelude::*;

/// The most objects whose mean cost is measured. It takes many, since ICM comes in large pieces.
const MAX_SAMPLE: u64 = 1024;
/// The most memory that they may take.
const SAMPLE_BYTES: u64 = 128 << 20;

/// A device and its open ledgers.
pub(super) struct AccountedDevice<'a> {
    worker: &'a Worker<'a>,
    accounting: &'a Accounting<'a>,
    port: Port<'a>,
    policy: Policy,
}

/// Displays the fields of `request` that are above their minimum, as `key=value`.
pub(super) fn raised_keys(request: CreateRequest) -> impl fmt::Display {
    let key = move |field| display(move |f| write!(f, "{field}={}", request.get(field)));
    joined(request.raised_fields().map(key), " ")
}

impl AccountedDevice<'_> {
    /// Creates the object with a PD and a CQ of its own, as a consumer would, and destroys them.
    #[inline(never)]
    fn attempt(&self, request: &CreateRequest) -> Result<ObjectAttrs, CreateError> {
        let object = request.object;
        let parents = Parents::new(self.port, request)?;
        let granted = parents.factory(*request).try_one();
        granted.map_err(|errno| CreateError { object, errno })
    }

    /// Records how many objects the cost of `request` was measured on.
    #[inline(never)]
    fn record_cost(&self, request: &CreateRequest) -> Result {
        let sample = self.measure_cost(request)?;
        self.worker
            .job()
            .run
            .lock()
            .facts
            .set("cost_sample", sample)
    }

    /// Lets the ledgers measure what an object of `request` costs. Returns how many they saw.
    #[inline(never)]
    fn measure_cost(&self, request: &CreateRequest) -> Result<u64> {
        let admission = Admission::new(self.port, self.policy);
        let each = admission.caps.estimate(request);
        let fit = self
            .max_bytes()
            .min(SAMPLE_BYTES)
            .checked_div(each)
            .unwrap_or(0);
        // The sample must leave nearly all of the device to its other consumers.
        let share = admission.free(request) / 8;
        let count = (MAX_SAMPLE / (u64::from(request.attrs.mrs) + 1))
            .min(fit)
            .min(share)
            .max(1);

        let Ok(parents) = Parents::new(self.port, &request.with(Field::Cqe, 1)) else {
            return Ok(0);
        };
        let sample = CostSample {
            device: self,
            count,
        };
        parents.factory(*request).visit(sample)
    }

    /// Repeats a failed create. If it is granted this time, the run is inconclusive.
    fn repeat(&self, failure: &FailedCreate) -> Result {
        self.worker.check_stop()?;
        if self
            .accounting
            .charge(|| self.attempt(&failure.request))
            .is_err()
        {
            return Ok(());
        }
        let mut run = self.worker.job().run.lock();
        run.mark_inconclusive(format_args!(
            "obj={} {} was refused with {}, and later granted",
            failure.request.object,
            raised_keys(failure.request),
            errno(failure.error)
        ))
    }

    /// Announces a create, and returns what the ledgers have seen before it.
    #[inline(never)]
    fn begin_create(&self, request: &CreateRequest) -> Result<FailureCounts> {
        self.worker.check_stop()?;
        self.worker.job().set_progress(format_args!(
            "trying obj={} {}",
            request.object,
            raised_keys(*request)
        ));
        // An earlier refusal must not be taken for this one's.
        self.port.device().take_refusal();
        Ok(self.accounting.evidence()?.counts())
    }

    /// Returns the refusal `error`, with what the ledgers have seen since they gave `before`.
    #[inline(never)]
    fn refusal(
        &self,
        request: &CreateRequest,
        error: CreateError,
        before: &FailureCounts,
    ) -> Result<Refusal> {
        let device = self.port.device();
        // The device's record tells a QP from its SRQ and its MRs.
        let refused = device.take_refusal().unwrap_or(error);
        let after = self.accounting.evidence()?;
        let mut evidence = refusal::evidence_of(device, refused, before, &after);
        if refused.object == request.object {
            return Ok(Refusal::failed(error.errno, evidence));
        }
        if refused.object == Object::Mr {
            // Those that were granted are gone by now.
            evidence.held = request.attrs.mrs.into();
        }
        Ok(Refusal::failed(error.errno, evidence).of_part(refused.object))
    }
}

/// Shows the ledgers up to `count` objects at once. Its output is how many there were.
struct CostSample<'a> {
    device: &'a AccountedDevice<'a>,
    count: u64,
}

impl Visitor for CostSample<'_> {
    type Output = u64;

    #[inline(never)]
    fn visit<T: Send>(
        self,
        create: impl Fn(CheckStop<'_>) -> Result<Created<T>> + Sync,
    ) -> Result<u64> {
        let AccountedDevice {
            worker, accounting, ..
        } = self.device;
        let check_stop = || worker.check_stop();
        let mut objects = KVVec::with_capacity(self.count as usize, GFP_KERNEL)?;
        // A refusal only makes the sample smaller.
        let _: Result = accounting.charge(|| {
            (0..self.count).try_for_each(|_| {
                check_stop()?;
                Ok(objects.push(create(&check_stop)?.object, GFP_KERNEL)?)
            })
        });
        let held = objects.len() as u64;
        let measured = accounting.measure_cost(held);
        // A QP with a pool of MRs can rightly take seconds to destroy.
        accounting.charge(|| {
            for object in objects.drain_all() {
                drop(object);
                worker.beat();
            }
        });
        measured.map(|()| held)
    }
}

impl SearchDevice for AccountedDevice<'_> {
    #[inline(never)]
    fn create(&mut self, request: &CreateRequest) -> Result<CreateResult> {
        let before = self.begin_create(request)?;
        match self.accounting.charge(|| self.attempt(request)) {
            Ok(granted) => Ok(Ok(granted)),
            Err(error) => {
                // A device that is being removed refuses everything.
                self.worker.check_stop()?;
                self.refusal(request, error, &before).map(Err)
            }
        }
    }

    fn grants_two(&mut self, request: &CreateRequest) -> Result<bool> {
        let result = self.accounting.charge(|| {
            let parents = Parents::new(self.port, request)?;
            // The pool may be one that the CQ of a QP comes from, so that is doubled too.
            let _second_parents = Parents::new(self.port, request)?;
            parents.factory(*request).try_two()
        });
        self.worker.check_stop()?;
        Ok(result.is_ok())
    }

    /// The supervisor cannot stop a create, so a quarter of memory is left whatever the budget.
    fn max_bytes(&self) -> u64 {
        let available = sys::available_memory();
        self.worker.job().budget.min(available - available / 4)
    }
}

/// A search on the real device.
pub(super) type AccountedSearch<'a> = Search<AccountedDevice<'a>>;

/// Runs `work` under the ledgers, and then repeats its failed creates until they reach a verdict.
///
/// `work` may return a request whose cost is to be measured.
#[inline(never)]
pub(super) fn run(
    worker: &Worker<'_>,
    limits: &Limits,
    policy: Policy,
    work: &dyn Fn(&mut AccountedSearch<'_>) -> Result<Option<CreateRequest>>,
) -> Result {
    let job = worker.job();
    let accounting = &open_session(worker, limits)?;
    let mut search = new_search(worker, accounting, limits, policy)?;

    let mut has_searched = false;
    let mut to_measure = None;
    accounting.repeat(&mut |rounds| {
        if !core::mem::replace(&mut has_searched, true) {
            to_measure = work(&mut search)?.filter(|_| !job.common.accounts.is_empty());
            record_tries(&search)?;
        } else {
            if let Some(request) = to_measure.take() {
                search.device.record_cost(&request)?;
            }
            (0..rounds).try_for_each(|_| repeat_failures(&search))?;
        }
        let creates = search.failures.len().max(1) as u64;
        Ok(Interval::granted(rounds, creates))
    })?;
    // The search has explained its own refusals.
    job.port()?.device().take_refusal();
    Ok(())
}

#[inline(never)]
fn open_session<'a>(worker: &'a Worker<'a>, limits: &Limits) -> Result<Accounting<'a>> {
    let job = worker.job();
    let caps = admission::caps(job.port()?);
    let plan = Plan {
        workload: Workload::SizeSearch,
        object: limits.request.object,
        count: caps.mrs(&limits.request) + 1,
        bytes: job.budget.min(match limits.mode {
            LimitsMode::Survey | LimitsMode::Largest(_) => SAFE_BYTES,
            _ => caps.footprint(&limits.request).max(SAMPLE_BYTES),
        }),
        rounds: None,
        interval_objects: 1,
    };
    Accounting::open(worker, plan)
}

#[inline(never)]
fn new_search<'a>(
    worker: &'a Worker<'a>,
    accounting: &'a Accounting<'a>,
    limits: &Limits,
    policy: Policy,
) -> Result<KBox<AccountedSearch<'a>>> {
    let port = worker.job().port()?;
    let mut caps = admission::caps(port);
    let attrs = &limits.request.attrs;
    caps.sizes.pages = port.device().max_pages(attrs.mr_type);
    if attrs.receives == Receives::Srq {
        caps.sizes.queues.recv_wr = caps.srq.recv_wr;
        caps.sizes.queues.recv_sge = caps.srq.recv_sge;
    }
    if limits.force {
        // The search may then try queues of any depth.
        caps.max_contiguous = None;
    }
    let device = AccountedDevice {
        worker,
        accounting,
        port,
        policy,
    };
    Ok(KBox::new(Search::new(device, caps), GFP_KERNEL)?)
}

/// Repeats each failed create or, if there was none, one that worked.
#[inline(never)]
fn repeat_failures(search: &AccountedSearch<'_>) -> Result {
    let device = &search.device;
    device.worker.check_stop()?;
    if let Some(request) = search.first_created.filter(|_| search.failures.is_empty()) {
        device.accounting.charge(|| device.attempt(&request))?;
    }
    let mut failures = search.failures.iter();
    failures.try_for_each(|failure| device.repeat(failure))
}

#[inline(never)]
fn record_tries(search: &AccountedSearch<'_>) -> Result {
    let failures = search.failures.iter().map(|failure| {
        record! {
            "object": failure.request.object.name(),
            "errno": Text::of(errno(failure.error)),
            "sizes": Text::of(raised_keys(failure.request)),
        }
    });
    let tries = record! { "all": search.tries, "refused": search.refused };
    let mut run = search.device.worker.job().run.lock();
    run.facts.set("tries", tries)?;
    run.facts.set("repeated_refusals", Value::list(failures))
}
