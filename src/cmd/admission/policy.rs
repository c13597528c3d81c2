// SPDX-License-Identifier: GPL-2.0

//! Decides what is safe to create. Nothing here touches a device.
//!
//! Every command that creates anything states its [`Demand`], and gets a [`Grant`] or an error
//! from [`Admission::admit`]. It asks when the command is written, so that most errors come
//! before anything runs, and again when its run starts, when the cost of an object can be measured.

use super::caps::DeviceCaps;
use crate::{
    ib::types::{CreateRequest, Object, CONNECTION_END_BYTES},
    util::{
        error::{error, DetailedError},
        name::DeviceName,
        text::{display, size, Named},
    },
};
use core::fmt;
use kernel::prelude::*;

/// The most objects that a round asks for.
const MAX_COUNT: u64 = 1 << 24;
/// The most objects in a sample.
const MAX_SAMPLE: u64 = 64;
/// The host memory that firmware may take for an object. Firmware asks for it through an
/// interrupt, outside the create, so a sample does not show it.
const FIRMWARE_BYTES: u64 = 4 << 10;

/// Why work that could do harm needs `force=1`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ForceReason {
    /// The device is neither rxe nor siw.
    Hardware,
    /// A driver's warning would stop the machine.
    PanicOnWarn,
    /// A driver's oops would stop the machine.
    PanicOnOops,
    /// It is not known whether either would.
    SysctlsUnreadable,
    /// The device has other consumers.
    Consumers,
    /// It has had some since the `check` was written.
    EarlierConsumers,
    /// The work is what a client asks of `serve`.
    RemoteClient,
}

/// What the user, the machine and the device allow.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Policy {
    /// Whether the command has `force=1`.
    pub(crate) force: bool,
    /// The memory budget, in bytes.
    pub(crate) budget: u64,
    /// Why work that could do harm needs `force=1`, unless nobody else can suffer from it.
    pub(crate) force_reason: Option<ForceReason>,
    /// Whether the run is a case of `check`, which goes on if this one is not admitted.
    pub(crate) is_case: bool,
}

impl Policy {
    /// Makes work that could do harm need `force=1`. An earlier reason is kept.
    pub(crate) fn require_force(&mut self, reason: ForceReason) {
        self.force_reason.get_or_insert(reason);
    }
}

/// How many objects of one sort a device has.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    /// How many it says can exist, if it says.
    pub(crate) advertised: Option<u64>,
    /// How many are in use, by the count of the RDMA core or of the driver's allocator.
    pub(crate) in_use: u64,
}

impl Usage {
    fn free(self) -> u64 {
        self.advertised
            .map_or(u64::MAX, |total| total.saturating_sub(self.in_use))
    }
}

/// How many objects a run wants at once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Count {
    /// This many, or the run is refused.
    Exactly(u64),
    /// As many in this range as fit the budget and half of what is free.
    Between(u64, u64),
    /// More than the device has, or as many as fit the budget.
    Max,
}

/// Everything that a run makes the kernel allocate.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Demand {
    /// The object of which it wants many.
    pub(crate) request: CreateRequest,
    /// How many.
    pub(crate) count: Count,
    /// The CQs, of the size in `request`, that they share.
    pub(crate) cqs: u64,
    /// Further bytes for each object, such as its entries in the ledgers.
    pub(crate) bytes_per_object: u64,
    /// Further bytes for the whole run, such as buffers and threads.
    pub(crate) bytes_per_run: u64,
}

impl Demand {
    /// Returns the demand for `count` of `request`, with one CQ if they need one.
    pub(crate) fn new(request: CreateRequest, count: Count) -> Self {
        Self {
            request,
            count,
            cqs: request.object.qps().min(1),
            bytes_per_object: 0,
            bytes_per_run: 0,
        }
    }

    /// Returns the bytes that do not depend on the count.
    fn shared_bytes(&self) -> u64 {
        let cqs = self.request.attrs.estimate(Object::Cq);
        cqs.saturating_mul(self.cqs)
            .saturating_add(self.bytes_per_run)
    }
}

/// What is known of the memory that one object takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Cost {
    /// Nothing yet. Only what no measurement could admit is refused.
    Pending,
    /// The estimate, since a sample is not needed or could not be made.
    Estimated,
    /// The mean bytes of a sample. That of a connection is one QP's.
    Measured(u64),
}

/// What a run may create.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grant {
    /// How many objects.
    pub(crate) count: u64,
    /// The bytes that are budgeted for each, without [`Demand::bytes_per_object`].
    pub(crate) object_bytes: u64,
    /// Whether the budget made the count less than was wanted.
    pub(crate) is_budgeted: bool,
    /// Whether the run may go on using up the device after a create is refused.
    pub(crate) may_exhaust: bool,
    /// Whether the count is allowed only for as long as the device has no other consumer.
    pub(crate) needs_idle_device: bool,
    /// The policy under which it was granted.
    pub(crate) policy: Policy,
}

impl Grant {
    /// Tells whether a run must end after a refused create.
    ///
    /// It goes on if the device once granted the whole count and nobody else has taken more since.
    /// The driver is then losing capacity by itself, and only further rounds can prove that.
    pub(crate) fn backs_off(&self, was_granted: bool, others_grew: bool) -> bool {
        let is_shared = others_grew || !self.may_exhaust && !was_granted;
        is_shared && !self.policy.force
    }
}

/// A device at one moment, and what may be done to it.
pub(crate) struct Admission {
    /// The command's policy, with the [`ForceReason`] that the device has at this moment.
    pub(crate) policy: Policy,
    /// The name of the device.
    pub(crate) device: DeviceName,
    /// Whether it has firmware, which takes memory for each object.
    pub(crate) has_firmware: bool,
    /// Its largest sizes.
    pub(crate) caps: DeviceCaps,
    /// Its counts of objects, in the order of [`Object::ALL`].
    pub(crate) usage: [Usage; Object::ALL.len()],
}

impl Admission {
    /// Fails with `EPERM` for the work that `harm` describes, unless it is forced or need not be.
    pub(crate) fn allow(&self, harm: impl fmt::Display) -> Result<(), DetailedError> {
        let Some(reason) = self.policy.force_reason.filter(|_| !self.policy.force) else {
            return Ok(());
        };
        let device = self.device;
        let why = display(|f| match reason {
            ForceReason::Hardware => write!(f, "{device} is hardware"),
            ForceReason::PanicOnWarn => f.write_str("panic_on_warn is set"),
            ForceReason::PanicOnOops => f.write_str("panic_on_oops is set"),
            ForceReason::SysctlsUnreadable => {
                f.write_str("panic_on_warn and panic_on_oops cannot be read from /proc")
            }
            ForceReason::Consumers => write!(f, "{device} has other consumers"),
            ForceReason::EarlierConsumers => {
                f.write_str("the device has had other consumers during this check")
            }
            ForceReason::RemoteClient => f.write_str("the server is asked by another host"),
        });
        Err(error!(EPERM, "{harm}, and {why}; add force=1 to allow it"))
    }

    /// Tells whether [`Self::allow`] would succeed.
    pub(crate) fn allows_harm(&self) -> bool {
        self.policy.force || self.policy.force_reason.is_none()
    }

    fn usage(&self, object: Object) -> Usage {
        let usage = self.usage.get(object as usize);
        usage.copied().unwrap_or_default()
    }

    /// Returns how many more of `request` the device has room for.
    pub(crate) fn free(&self, request: &CreateRequest) -> u64 {
        // A QP with `rdma_ctxs` or `mrs` can run the device out of MRs first.
        let free_mrs = self.usage(Object::Mr).free();
        let by_mrs = free_mrs.checked_div(self.mrs(request));
        let own = self.usage(request.object).free();
        own.min(by_mrs.unwrap_or(u64::MAX))
    }

    fn mrs(&self, request: &CreateRequest) -> u64 {
        self.caps.mrs(request) * request.object.qps()
    }

    /// Returns how many objects `demand` comes to, if memory is no obstacle.
    fn wanted(&self, demand: &Demand) -> u64 {
        match demand.count {
            Count::Exactly(count) => count,
            Count::Between(min, max) => max.min(self.free(&demand.request) / 2).max(min),
            // The real count can lie above the advertised one.
            Count::Max => match self.usage(demand.request.object).advertised {
                Some(total) => total.saturating_add(total / 8 + 1).min(MAX_COUNT),
                None => MAX_COUNT,
            },
        }
    }

    /// Returns how many objects to create and measure before `demand` is admitted.
    ///
    /// The estimate is trusted with half of the budget. A round that stays within that needs no
    /// sample, and is spared the time that attaching the probes takes.
    pub(crate) fn sample_size(&self, demand: &Demand) -> Option<u64> {
        let half_budget = self.policy.budget.saturating_sub(demand.shared_bytes()) / 2;
        let estimate = self.caps.estimate(&demand.request);
        let unmeasured = half_budget / estimate.saturating_add(demand.bytes_per_object).max(1);
        let size = unmeasured.min(self.free(&demand.request) / 2);
        (self.wanted(demand) > unmeasured.max(1)).then(|| size.clamp(1, MAX_SAMPLE))
    }

    /// Returns the bytes to budget for one object.
    fn object_bytes(&self, request: &CreateRequest, cost: Cost) -> u64 {
        match cost {
            Cost::Pending => 0,
            Cost::Estimated => self.caps.estimate(request),
            Cost::Measured(bytes) => {
                // The margin is for what the allocators waste, and for the run's own handles.
                let firmware = if self.has_firmware { FIRMWARE_BYTES } else { 0 };
                let bytes = bytes.saturating_add(bytes / 8 + firmware);
                match request.object {
                    Object::Conn => bytes.saturating_add(CONNECTION_END_BYTES).saturating_mul(2),
                    _ => bytes,
                }
            }
        }
    }

    /// Tells whether `count` objects take over half of what is free, and fails if they may not.
    fn check_share(&self, demand: &Demand, count: u64) -> Result<bool, DetailedError> {
        if demand.count == Count::Max {
            self.allow(
                "count=max starves the other consumers of a device and drives it into its error \
                 paths",
            )?;
            return Ok(true);
        }
        let mrs = self.mrs(&demand.request).saturating_mul(count);
        let mut is_over_half = false;
        for (object, count) in [
            (demand.request.object, count),
            (Object::Cq, demand.cqs),
            (Object::Mr, mrs),
        ] {
            let noun = object.noun();
            let free = self.usage(object).free();
            // One object is always tried, since the refusal of a full device is worth explaining.
            if count > (free / 2).max(1) {
                is_over_half = true;
                self.allow(format_args!(
                    "{count} {noun}s could starve other consumers, being over half of the {free} \
                     that are free"
                ))?;
            }
        }
        Ok(is_over_half)
    }

    /// Returns what may be created for `demand`, if each object takes `cost`.
    pub(crate) fn admit(&self, demand: &Demand, cost: Cost) -> Result<Grant, DetailedError> {
        let request = &demand.request;
        let noun = request.object.noun();
        let budget = self.policy.budget;
        let shared = demand.shared_bytes();
        let object_bytes = self.object_bytes(request, cost);
        let each = object_bytes.saturating_add(demand.bytes_per_object);

        // The first object is created before anything is measured, so its estimate has to fit.
        let first = self.caps.estimate(request).max(each);
        let first = first.saturating_add(shared);
        let fit = if first > budget {
            0
        } else {
            (budget - shared).checked_div(each).unwrap_or(u64::MAX)
        };
        let wanted = self.wanted(demand);
        let count = match demand.count {
            Count::Exactly(count) => count,
            Count::Between(min, _) => wanted.min(fit).max(min),
            Count::Max => wanted.min(fit).max(1),
        };

        // Asking for `force=1` would mislead where the device cannot have so many at all.
        let advertised = self.usage(request.object).advertised;
        let exceeded = advertised.filter(|&total| count > total && demand.count != Count::Max);
        let is_over_half = exceeded.is_none() && self.check_share(demand, count)?;
        if count > fit {
            let needed = each.saturating_mul(count).saturating_add(shared);
            let needed = size(needed.max(first));
            let budget = size(budget);
            return Err(match fit {
                0 => error!(
                    E2BIG,
                    "these sizes could take {needed}, over the memory budget of {budget}; lower \
                     them, or raise mem="
                ),
                _ => error!(
                    E2BIG,
                    "{count} {noun}s of these sizes need at least {needed}, over the memory budget \
                     of {budget}; at most {fit} would fit, or raise mem="
                ),
            });
        }
        if let Some(total) = exceeded {
            let device = self.device;
            return Err(error!(
                EINVAL,
                "this needs {count} {noun}s, and {device} has room for at most {total}"
            ));
        }
        if let Some(hazard) = self.caps.hazard(request).filter(|_| !self.policy.force) {
            return Err(error!(EPERM, "{hazard}; add force=1 to try it"));
        }
        Ok(Grant {
            count,
            object_bytes,
            is_budgeted: count < wanted,
            may_exhaust: self.allows_harm(),
            needs_idle_device: is_over_half && !self.policy.force,
            policy: self.policy,
        })
    }
}
