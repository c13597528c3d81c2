// SPDX-License-Identifier: GPL-2.0

//! `limits`: what a device really grants, and why it refuses.

mod count;
mod request;
mod rig;
mod survey;

use super::Target;
use crate::{
    command::limits::{Limits, Question},
    job::Scenario,
    refusal::{refusal, Refusal},
    sizing::Claims,
    text::size,
    verbs::Port,
    verdict::shortage::Shortage,
};
use kernel::prelude::*;

/// Calls `add` with each run that `limits` asks for.
pub(super) fn plan(
    limits: Limits,
    target: &Target<'_>,
    add: &mut dyn FnMut(KBox<dyn Scenario>) -> Result,
) -> Result<(), Refusal> {
    let (request, claims) = (&limits.request, claims(target.port));
    let footprint = claims.footprint(request);
    if footprint > target.budget {
        let (noun, needed, budget) = (request.object.noun(), size(footprint), size(target.budget));
        return Err(refusal!(
            E2BIG,
            "one {noun} of these sizes could take {needed}, over the memory budget of {budget}; \
             lower them, or raise mem="
        ));
    }
    if let Some(hazard) = claims.hazard(request).filter(|_| !limits.force) {
        return Err(refusal!(EPERM, "{hazard}; add force=1 to try it"));
    }
    match limits.question {
        Question::Survey => Ok(add(KBox::new(survey::Survey(limits), GFP_KERNEL)?)?),
        Question::Request => Ok(add(KBox::new(request::Trial(limits), GFP_KERNEL)?)?),
        Question::Count(link) => count::plan(limits, link, target, add),
    }
}

fn claims(port: Port<'_>) -> Claims {
    Claims {
        sizes: port.device().largest(),
        srq: port.device().largest_srq(),
        requests_per_context: port.requests_per_context(),
    }
}

/// Says what `cause` means, for a person.
fn why(cause: Shortage) -> &'static str {
    match cause {
        Shortage::Size => "a size limit, not a lack of memory",
        Shortage::Count => "the device has as many objects as it advertises",
        Shortage::Firmware => "the firmware is out of resources, not the host",
        Shortage::Addresses => "ICM address space ran out",
        Shortage::HostMemory => "host memory ran out",
        Shortage::Unknown => "the ledgers that are on did not see what ran out",
    }
}
