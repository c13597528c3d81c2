// SPDX-License-Identifier: GPL-2.0

//! What each command does. Checks a command against the devices, and turns it into jobs.

mod admission;
pub(crate) mod check;
mod conn_keys;
mod cycle;
pub(crate) mod devices;
pub(crate) mod help;
mod limits;
mod overrun;
mod select;
mod size_keys;
mod support;
pub(crate) mod table;
pub(crate) mod traffic;
mod watch;

pub(crate) use select::VisibleDevices;

use crate::{
    ib::Port,
    run::{keys::Common, JobSpec, Scenario},
    sys,
    util::{
        error::{error, DetailedError},
        text::size,
    },
};
use kernel::prelude::*;
use table::Work;

/// Where a scenario is to run.
struct Target<'a> {
    port: Port<'a>,
    /// The memory budget, in bytes.
    budget: u64,
}

/// Returns the jobs of one command, given the devices that its writer can see.
pub(crate) fn plan(
    common: &Common,
    work: &Work,
    visible: &VisibleDevices<'_>,
) -> Result<KVVec<JobSpec>, DetailedError> {
    let budget = budget(common)?;
    let mut specs = KVVec::new();
    for port in visible.ports_for(common)? {
        let device = port.device();
        let common = Common {
            dev: Some(device.name()),
            port: Some(port.number()),
            seed: common.seed.or(Some(sys::random() >> 32)),
            ..*common
        };
        let target = Target { port, budget };
        let mut add = |scenario: KBox<dyn Scenario>| {
            let spec = JobSpec {
                adapter: device.adapter().clone(),
                common,
                budget,
                scenario,
            };
            Ok(specs.push(spec, GFP_KERNEL)?)
        };
        match *work {
            Work::Check(check) => check::plan(check, &target, &mut add)?,
            Work::Cycle(cycle) => cycle::plan(cycle, &target, &mut add)?,
            Work::Overrun(overrun) => overrun::plan(overrun, &target, &mut add)?,
            Work::Limits(limits) => {
                let policy = admission::Policy::new(limits.force, budget);
                limits::plan(limits, port, policy, &mut add)?
            }
            Work::Watch => add(KBox::new(watch::Watch, GFP_KERNEL)?)?,
            Work::Exchange(exchange) => add(traffic::plan(exchange, &target, visible)?)?,
            Work::Serve(serve) => add(traffic::serve::plan(serve, &target)?)?,
        }
    }
    Ok(specs)
}

fn budget(common: &Common) -> Result<u64, DetailedError> {
    let available = sys::available_memory();
    match common.mem {
        Some(mem) if mem > available => Err(error!(
            E2BIG,
            "mem={mem} is more than the {} that are available",
            size(available)
        )),
        mem => Ok(mem.unwrap_or(available / 3)),
    }
}
