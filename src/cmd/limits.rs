// SPDX-License-Identifier: GPL-2.0

//! `limits`: what a device really grants, and why it refuses.
//!
//! It has three kinds of run: [`survey`], [`request`] and [`count`]. The first two search with
//! [`sizing`], which is pure, on the device that [`accounted`] provides.

mod accounted;
mod count;
pub(crate) mod keys;
mod process;
mod request;
pub(crate) mod sizing;
mod survey;

use super::{
    admission::{Admission, Cost, Count, Demand, Policy},
    Target,
};
use crate::{run::Scenario, util::error::DetailedError};
use kernel::prelude::*;
use keys::{Limits, LimitsMode};
use request::RequestRun;

pub(super) use count::CountRun;
pub(super) use survey::SurveyRun;

/// Calls `add` with each run that `limits` asks for.
#[inline(never)]
pub(super) fn plan(
    limits: Limits,
    target: &Target<'_>,
    add: &mut dyn FnMut(KBox<dyn Scenario>) -> Result,
) -> Result<(), DetailedError> {
    let port = target.port;
    let policy = Policy::new(limits.force, target.budget);
    let admission = Admission::new(port, policy);
    match limits.mode {
        LimitsMode::Survey => {
            admit_search(&limits, &admission)?;
            add(KBox::new(SurveyRun { limits, policy }, GFP_KERNEL)?)?;
        }
        LimitsMode::Request | LimitsMode::Largest(_) => {
            admit_search(&limits, &admission)?;
            add(KBox::new(RequestRun { limits, policy }, GFP_KERNEL)?)?;
        }
        LimitsMode::Count(conn_params) => {
            for object in limits.request.object.expand() {
                let run = CountRun::new(&limits, object, conn_params, port, policy)?;
                admission.admit(&run.demand, Cost::Pending)?;
                add(run)?;
            }
        }
    }
    Ok(())
}

/// Admits the first object of a search. It holds one at a time, and keeps to the same bounds.
pub(super) fn admit_search(limits: &Limits, admission: &Admission) -> Result<(), DetailedError> {
    let demand = Demand::new(limits.request, Count::Exactly(1));
    admission.admit(&demand, Cost::Pending).map(drop)
}
