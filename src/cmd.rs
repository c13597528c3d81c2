// SPDX-License-Identifier: GPL-2.0

//! The commands. This file turns a parsed command into jobs, each a [`Scenario`] on one device.
//!
//! To add a command:
//!
//! 1. Write its keys and its settings in `NAME/keys.rs`, which the host tests build too.
//! 2. Give it a row in [`table::COMMANDS`], and a variant of [`Work`].
//! 3. Write its `Scenario` in `NAME.rs`, with a `plan` that asks [`admission`] what it may create.
//! 4. Call that from [`plan_on`].

// The commands. `traffic` is `pingpong`, `bw` and `serve`.
pub(crate) mod check;
mod cycle;
pub(crate) mod devices;
pub(crate) mod help;
mod limits;
mod overrun;
mod status;
mod track;
pub(crate) mod traffic;
mod watch;

// What they share.
mod admission;
mod conn_keys;
mod local_path;
mod qp_pair;
mod select;
mod size_keys;
mod support;
pub(crate) mod table;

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
    if let Work::Track(track) = work {
        let port = track::select_port(common, visible)?;
        track::plan(track, common, port, budget, visible.client, &mut specs)?;
        return Ok(specs);
    }
    if matches!(work, Work::Status) {
        status::plan(common, visible, &mut specs)?;
        return Ok(specs);
    }
    for port in visible.ports_for(common)? {
        plan_on(&Target { port, budget }, common, work, visible, &mut specs)?;
    }
    Ok(specs)
}

/// Adds the jobs for one port to `specs`.
///
/// Choosing a port and admitting work both call the RDMA core, so each step has a frame of its own.
#[inline(never)]
fn plan_on(
    target: &Target<'_>,
    common: &Common,
    work: &Work,
    visible: &VisibleDevices<'_>,
    specs: &mut KVVec<JobSpec>,
) -> Result<(), DetailedError> {
    let seed = common.seed.unwrap_or(sys::random() >> 32);
    let mut add = |scenario: KBox<dyn Scenario>| add_job(target, common, seed, scenario, specs);
    match *work {
        Work::Check(check) => check::plan(check, target, visible.client, &mut add)?,
        Work::Cycle(cycle) => cycle::plan(cycle, target, &mut add)?,
        Work::Overrun(overrun) => overrun::plan(overrun, target, &mut add)?,
        Work::Limits(limits) => limits::plan(limits, target, &mut add)?,
        Work::Watch(watch) => add(KBox::new(watch, GFP_KERNEL)?)?,
        // These plan for all devices at once.
        Work::Status | Work::Track(_) => (),
        Work::Exchange(exchange) => add(traffic::plan(exchange, target, visible)?)?,
        Work::Serve(serve) => add(traffic::serve::plan(serve, target)?)?,
    }
    Ok(())
}

#[inline(never)]
fn add_job(
    target: &Target<'_>,
    common: &Common,
    seed: u64,
    scenario: KBox<dyn Scenario>,
    specs: &mut KVVec<JobSpec>,
) -> Result {
    let device = target.port.device();
    let spec = JobSpec {
        adapter: Some(device.adapter().clone()),
        common: Common {
            dev: Some(device.name()),
            port: Some(target.port.number()),
            seed: Some(seed),
            ..*common
        },
        budget: target.budget,
        scenario,
    };
    Ok(specs.push(spec, GFP_KERNEL)?)
}

/// Returns the memory budget, in bytes.
#[inline(never)]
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
