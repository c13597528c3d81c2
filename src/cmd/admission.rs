// SPDX-License-Identifier: GPL-2.0

//! Gives [`crate::admission`] its facts: the kernel's settings, the state of a device, and the
//! measured cost of an object.

pub(crate) mod claims;
pub(crate) mod policy;

use crate::{
    ib::{
        cm::Endpoint,
        factory::{CheckStop, Created, Factory, Parents, Visitor},
        types::{CreateRequest, Field, Object},
        AhAttr, Device, Port, Resource, Transport,
    },
    ledger::{self, MemoryMeter},
    report::record,
    run::Worker,
    sys,
    util::{error::DetailedError, text::Named},
};
use kernel::prelude::*;
use policy::Supply;

pub(super) use claims::Claims;
pub(super) use policy::{Admission, Cost, Count, Demand, ForceReason, Grant, Policy};

/// The sysctls under which a driver's fault stops the machine.
const PANIC_SYSCTLS: [(&CStr, ForceReason); 2] = [
    (c"/proc/sys/kernel/panic_on_warn", ForceReason::PanicOnWarn),
    (c"/proc/sys/kernel/panic_on_oops", ForceReason::PanicOnOops),
];

impl Policy {
    /// Returns the policy for a command. The writer must call this: a worker may see no `/proc`.
    pub(super) fn new(force: bool, budget: u64) -> Self {
        let reason_in = |&(path, reason)| match sys::is_sysctl_set(path) {
            Some(is_set) => is_set.then_some(reason),
            None => Some(ForceReason::SysctlsUnreadable),
        };
        Self {
            force,
            budget,
            force_reason: PANIC_SYSCTLS.iter().find_map(reason_in),
            is_case: false,
        }
    }
}

/// Returns what is known of the sizes that the device takes.
pub(super) fn claims(port: Port<'_>) -> Claims {
    let device = port.device();
    Claims {
        sizes: device.largest(),
        srq: device.largest_srq(),
        requests_per_context: port.requests_per_context(),
        max_contiguous: device.max_contiguous(),
    }
}

/// Tells whether anyone uses `device` but its MAD layer, and a run that is cycling `own`.
///
/// A process has a context, and a kernel consumer has a PD or, while it only listens, a CM ID.
pub(super) fn has_consumers(device: &Device, own: Option<Object>) -> bool {
    // ib_mad_port_open() allocates a PD for each port, and iWARP and plain Ethernet have no MADs.
    let mad_ports = device
        .ports()
        .filter(|port| matches!(port.transport(), Transport::InfiniBand | Transport::Roce));
    let has_pds_beside = |own: usize| device.count(Resource::Pd) as usize > mad_ports.count() + own;
    let has_pds = match own {
        Some(Object::Pd) => false,
        _ => has_pds_beside(own.is_some_and(Object::needs_pd).into()),
    };
    let has_own_ids = matches!(own, Some(Object::CmId | Object::Conn));
    has_pds || device.contexts() > 0 || !has_own_ids && device.count(Resource::CmId) > 0
}

impl Admission {
    /// Reads the present state of the device. The caller must hold no object of it.
    pub(super) fn new(port: Port<'_>, policy: Policy) -> Self {
        Self::with_own(port, policy, None)
    }

    /// Like [`Self::new`], for a caller that may hold objects of the sort `own`.
    #[inline(never)]
    pub(super) fn with_own(port: Port<'_>, mut policy: Policy, own: Option<Object>) -> Self {
        let device = port.device();
        if !device.properties().is_disposable {
            policy.force_reason = Some(ForceReason::Hardware);
        } else if has_consumers(device, own) {
            policy.require_force(ForceReason::Consumers);
        }

        let mut supplies = [Supply::default(); Object::ALL.len()];
        for (supply, &object) in supplies.iter_mut().zip(Object::ALL) {
            let in_use = match object {
                Object::Conn => device.count(Resource::Qp).div_ceil(2),
                _ => Resource::of(object).map_or(0, |resource| device.count(resource)),
            };
            supply.advertised = device.most(object);
            // The driver's own allocator also shows the numbers that it has lost.
            let left = supply.advertised.zip(ledger::free_numbers(device, object));
            let taken = left.map_or(0, |(total, free)| total.saturating_sub(free));
            supply.in_use = taken.max(in_use.into());
        }
        Self {
            policy,
            device: device.name(),
            has_firmware: device.properties().has_firmware,
            claims: claims(port),
            supplies,
        }
    }
}

/// Returns the cost to admit `demand` by, which is measured on a sample if the decision needs that.
#[inline(never)]
pub(super) fn cost(
    worker: &Worker<'_>,
    admission: &Admission,
    demand: &Demand,
) -> Result<Cost, DetailedError> {
    // A sample must be as safe as the run.
    admission.admit(demand, Cost::Pending)?;
    let Some(size) = admission.sample_size(demand) else {
        return Ok(Cost::Estimated);
    };
    let (job, request) = (worker.job(), &demand.request);
    let (port, estimate) = (job.port()?, admission.claims.estimate(request));
    job.set_progress(format_args!("measuring a {}", request.object.noun()));
    let meter = match worker.aside(|| MemoryMeter::open(port, size, estimate.saturating_mul(size)))
    {
        Ok(meter) => meter,
        Err(refusal) => {
            let mut run = job.run.lock();
            run.note(format_args!("the budget goes by an estimate: {refusal}"))?;
            return Ok(Cost::Estimated);
        }
    };
    let mut sample = Sample {
        worker,
        meter,
        size,
    };
    // Why an object cannot be made is for the run itself to explain.
    let bytes = sample.measure(port, *request).ok();
    let recorded = sample.meter.record_warnings(&mut job.run.lock());
    worker.aside(|| drop(sample));
    recorded.and(worker.check_stop())?;

    let facts = record! { "objects": size, "bytes_per_object": bytes };
    job.run.lock().facts.set("budget_sample", facts)?;
    Ok(bytes.map_or(Cost::Estimated, Cost::Measured))
}

/// Admits `demand` at the start of its run, or records why not.
#[inline(never)]
pub(super) fn start(worker: &Worker<'_>, policy: Policy, demand: &Demand) -> Result<Option<Grant>> {
    let admission = Admission::new(worker.job().port()?, policy);
    match cost(worker, &admission, demand).and_then(|cost| admission.admit(demand, cost)) {
        Ok(grant) => Ok(Some(grant)),
        Err(refusal) => refuse(worker, policy, refusal).map(|()| None),
    }
}

/// Records a refusal that has come after the run began.
pub(super) fn refuse(worker: &Worker<'_>, policy: Policy, refusal: DetailedError) -> Result {
    let job = worker.job();
    match refusal.errno {
        EPERM if policy.is_case => job.run.lock().skip(refusal),
        EPERM | E2BIG | EINVAL => {
            job.run.lock().mark_inconclusive(&refusal)?;
            if !policy.is_case {
                job.refuse(refusal);
            }
            Ok(())
        }
        error => Err(error),
    }
}

/// A few objects that are created only to be measured.
struct Sample<'a> {
    worker: &'a Worker<'a>,
    meter: MemoryMeter,
    size: u64,
}

impl Sample<'_> {
    /// Returns the mean bytes of an object of `request`, or of one QP of a connection.
    #[inline(never)]
    fn measure(&mut self, port: Port<'_>, mut request: CreateRequest) -> Result<u64> {
        if request.object == Object::Conn {
            request.object = Object::Qp;
        }
        let ah_attr = (request.object == Object::Ah).then(|| AhAttr::loopback(port));
        let ah_attr = ah_attr.transpose()?;
        let endpoint = match request.object {
            Object::CmId => Endpoint::find(port, &self.worker.job().net, None)?,
            _ => None,
        };
        // The CQ that QPs share is budgeted by itself, so a small one will do here.
        let parents = Parents::new(port, &request.with(Field::Cqe, 1))?;
        let factory = Factory {
            ah_attr: ah_attr.as_ref(),
            endpoint: endpoint.as_ref(),
            ..parents.factory(request)
        };
        factory.visit(self)
    }
}

impl Visitor for &mut Sample<'_> {
    type Output = u64;

    #[inline(never)]
    fn visit<T: Send>(
        self,
        create: impl Fn(CheckStop<'_>) -> Result<Created<T>> + Sync,
    ) -> Result<u64> {
        let check_stop = || self.worker.check_stop();
        let mut objects = KVVec::with_capacity(self.size as usize, GFP_KERNEL)?;
        let created = (0..self.size).try_for_each(|_| {
            check_stop()?;
            let created = self.meter.charge(|| create(&check_stop))?;
            Ok(objects.push(created.object, GFP_KERNEL)?)
        });
        let bytes = created.and_then(|()| self.worker.aside(|| self.meter.bytes()));
        // A QP with a pool of MRs can rightly take seconds to destroy.
        for object in objects.drain_all() {
            self.meter.charge(|| drop(object));
            self.worker.beat();
        }
        Ok(bytes?.div_ceil(self.size.max(1)))
    }
}
