// SPDX-License-Identifier: GPL-2.0

//! Decides what a command may create: within the memory budget, and without harm to others.
//!
//! The rules are in [`policy`] and [`caps`], which are pure. This file gives them their inputs:
//! the kernel's settings, the state of a device, and the cost that [`sample`] measures.

pub(crate) mod caps;
pub(crate) mod policy;
mod sample;

use crate::{
    ib::{types::Object, Device, Port, Resource, Transport},
    ledger,
    run::Worker,
    sys,
    util::{error::DetailedError, text::Named},
};
use kernel::prelude::*;
use policy::Usage;

pub(super) use caps::DeviceCaps;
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

/// Returns the sizes that the device advertises, and what is known of its driver.
pub(super) fn caps(port: Port<'_>) -> DeviceCaps {
    let device = port.device();
    DeviceCaps {
        sizes: device.largest(),
        srq: device.largest_srq(),
        requests_per_context: port.requests_per_context(),
        max_contiguous: device.max_contiguous(),
    }
}

/// Tells whether anyone uses `device`, apart from its MAD layer and a run that holds `own`.
///
/// A process has a context, and a kernel consumer has a PD or, while it only listens, a CM ID.
pub(super) fn has_consumers(device: &Device, own: Option<Object>) -> bool {
    // ib_mad_port_open() allocates a PD for each port, and iWARP and plain Ethernet have no MADs.
    let mad_ports = device
        .ports()
        .filter(|port| matches!(port.transport(), Transport::InfiniBand | Transport::Roce));
    let known_pds = mad_ports.count() + usize::from(own.is_some_and(Object::needs_pd));
    // The core's counts do not say whose objects they are, so those of the run's sort are ignored.
    let has_pds = own != Some(Object::Pd) && device.count(Resource::Pd) as usize > known_pds;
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

        let mut usage = [Usage::default(); Object::ALL.len()];
        for (entry, &object) in usage.iter_mut().zip(Object::ALL) {
            let in_use = match object {
                Object::Conn => device.count(Resource::Qp).div_ceil(2),
                _ => Resource::of(object).map_or(0, |resource| device.count(resource)),
            };
            entry.advertised = device.max_count(object);
            // The driver's own allocator also shows the numbers that it has lost.
            let left = entry.advertised.zip(ledger::free_numbers(device, object));
            let taken = left.map_or(0, |(total, free)| total.saturating_sub(free));
            entry.in_use = taken.max(in_use.into());
        }
        Self {
            policy,
            device: device.name(),
            has_firmware: device.properties().has_firmware,
            caps: caps(port),
            usage,
        }
    }
}

/// Returns the cost of one of `demand`'s objects, which is measured if the decision needs that.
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
    let estimate = admission.caps.estimate(&demand.request);
    let bytes = sample::measure(worker, &demand.request, size, estimate)?;
    Ok(bytes.map_or(Cost::Estimated, Cost::Measured))
}

/// Admits `demand` at the start of its run, or records why not.
#[inline(never)]
pub(super) fn start(worker: &Worker<'_>, policy: Policy, demand: &Demand) -> Result<Option<Grant>> {
    let admission = Admission::new(worker.job().port()?, policy);
    match cost(worker, &admission, demand).and_then(|cost| admission.admit(demand, cost)) {
        Ok(grant) => Ok(Some(grant)),
        Err(error) => refuse(worker, policy, error).map(|()| None),
    }
}

/// Records that a run which has already begun is not admitted.
pub(super) fn refuse(worker: &Worker<'_>, policy: Policy, error: DetailedError) -> Result {
    let job = worker.job();
    match error.errno {
        // A `check` goes on with its other cases, and its write does not fail for this one.
        EPERM if policy.is_case => job.run.lock().skip(error),
        EPERM | E2BIG | EINVAL => {
            job.run.lock().mark_inconclusive(&error)?;
            if !policy.is_case {
                job.reject(error);
            }
            Ok(())
        }
        errno => Err(errno),
    }
}
