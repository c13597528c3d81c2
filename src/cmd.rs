// SPDX-License-Identifier: GPL-2.0

//! What each command does. Checks a command against the devices, and turns it into tasks.

mod admission;
pub(crate) mod check;
mod conn_keys;
mod cycle;
pub(crate) mod devices;
mod limits;
mod overrun;
mod size_keys;
mod support;
pub(crate) mod table;
pub(crate) mod traffic;
mod watch;

use crate::{
    drivers::UserOnlyDevice,
    ib::{Device, Port},
    run::{keys::Common, Scenario, Task},
    sys,
    util::{
        error::{error, DetailedError},
        text::{joined, size},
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

/// Returns the tasks of one command, given the devices that its writer can see.
pub(crate) fn plan(
    common: Common,
    work: Work,
    devices: &[Device],
    user_only: &[UserOnlyDevice],
) -> Result<KVVec<Task>, DetailedError> {
    refuse_user_only(&common, devices, user_only)?;
    let budget = budget(&common)?;
    let mut tasks = KVVec::new();
    for device in choose_devices(&common, devices)? {
        let port = choose_port("port", common.port, device)?;
        let common = Common {
            dev: Some(device.name()),
            port: Some(port.number()),
            seed: common.seed.or(Some(sys::random() >> 32)),
            ..common
        };
        let target = Target { port, budget };
        let mut add = |scenario: KBox<dyn Scenario>| {
            let task = Task {
                adapter: device.adapter().clone(),
                common,
                budget,
                scenario,
            };
            Ok(tasks.push(task, GFP_KERNEL)?)
        };
        match work {
            Work::Check(it) => check::plan(it, &target, &mut add)?,
            Work::Cycle(cycle) => cycle::plan(cycle, &target, &mut add)?,
            Work::Overrun(it) => overrun::plan(it, &target, &mut add)?,
            Work::Limits(limits) => {
                let policy = admission::Policy::new(limits.force, budget);
                limits::plan(limits, port, policy, &mut add)?
            }
            Work::Watch => add(KBox::new(watch::Watch, GFP_KERNEL)?)?,
            Work::Exchange(it) => add(traffic::plan(it, &target, devices)?)?,
            Work::Serve(serve) => add(traffic::serve::plan(serve, &target)?)?,
        }
    }
    Ok(tasks)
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

/// Refuses a device that has no kernel verbs, if it is named or there is no other.
fn refuse_user_only(
    common: &Common,
    devices: &[Device],
    user_only: &[UserOnlyDevice],
) -> Result<(), DetailedError> {
    let named = user_only
        .iter()
        .find(|device| Some(device.name) == common.dev);
    let only_choice = user_only.first().filter(|_| devices.is_empty());
    let Some(UserOnlyDevice { name, driver }) = named.or(only_choice) else {
        return Ok(());
    };
    Err(error!(
        ENODEV,
        "{name} ({driver}) has no kernel verbs, so only user processes can use it"
    ))
}

fn choose_devices<'a>(
    common: &Common,
    devices: &'a [Device],
) -> Result<&'a [Device], DetailedError> {
    let names = joined(devices.iter().map(Device::name), ", ");
    let named = devices.iter().find(|it| Some(it.name()) == common.dev);
    match (named, common.dev, devices.len()) {
        (Some(device), ..) => Ok(core::slice::from_ref(device)),
        (_, _, 0) => Err(error!(
            ENODEV,
            "there is no RDMA device; load a driver, or try: rdma link add rxe0 type rxe netdev eth0"
        )),
        (_, Some(name), _) if name.is_all() => Ok(devices),
        (_, Some(name), _) => Err(error!(ENODEV, "dev={name}: no such device; choose from {names}, all")),
        (_, None, 1) => Ok(devices),
        (_, None, _) => Err(error!(EINVAL, "there are several devices; set dev= to one of {names}, all")),
    }
}

fn choose_port<'a>(
    key: &str,
    wanted: Option<u32>,
    device: &'a Device,
) -> Result<Port<'a>, DetailedError> {
    let port = match wanted {
        Some(number) => Port::new(device, number),
        None => (device.ports().find(|port| port.is_active())).or(device.ports().next()),
    };
    port.ok_or_else(|| {
        let (name, numbers) = (
            device.name(),
            joined(device.ports().map(Port::number), ", "),
        );
        let number = wanted.unwrap_or_default();
        error!(
            EINVAL,
            "{key}={number}: {name} has no such port; choose from {numbers}"
        )
    })
}
