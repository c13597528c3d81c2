// SPDX-License-Identifier: GPL-2.0

//! `status`: the health of each port, and who holds what.
//!
//! It creates no object and attaches no probe. It asks the driver only what `ibstat`, `rdma` and
//! sysfs do, but a driver may hang there, so each device has a supervised run.

mod firmware;
mod objects;
mod ports;

use super::{
    add_job,
    watch::{full::FullCqs, reader::CqReader},
    Target, VisibleDevices,
};
use crate::{
    ib::Device,
    ledger::{census::Census, find_allocators},
    run::{keys::Common, JobSpec, Scenario, Worker},
    sys::layout::Layouts,
    util::{error::DetailedError, text::Text},
};
use core::fmt;
use kernel::{
    prelude::*,
    sync::{Arc, SetOnce},
};

/// The run on one device.
struct Status {
    /// The kernel's BTF, which the runs of one command read only once.
    layouts: Arc<SetOnce<Layouts>>,
}

/// Adds a job to `specs` for the device that `common` names, or else for every device.
#[inline(never)]
pub(super) fn plan(
    common: &Common,
    visible: &VisibleDevices<'_>,
    specs: &mut KVVec<JobSpec>,
) -> Result<(), DetailedError> {
    let layouts = Arc::new(SetOnce::new(), GFP_KERNEL)?;
    let ports = match common.dev {
        None if !visible.devices.is_empty() => visible.all_ports(common)?,
        _ => visible.ports_for(common)?,
    };
    for port in ports {
        let layouts = layouts.clone();
        let status = KBox::new(Status { layouts }, GFP_KERNEL)?;
        add_job(&Target { port, budget: 0 }, common, 0, status, specs)?;
    }
    Ok(())
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("status")
    }
}

impl Scenario for Status {
    fn title(&self) -> Result<Text> {
        Text::of(self)
    }

    fn only_observes(&self) -> bool {
        true
    }

    fn is_query(&self) -> bool {
        true
    }

    fn run(&self, worker: &Worker<'_>) -> Result {
        let job = worker.job();
        job.set_progress("querying the ports");
        ports::report(worker, job.port()?)?;
        job.set_progress("counting objects");
        let device = job.port()?.device();
        match worker.outside_verbs(|| self.load_layouts()) {
            Ok(layouts) => report_consumers(worker, device, layouts),
            Err(why) => report_counts_alone(worker, device, &why),
        }
    }
}

impl Status {
    #[inline(never)]
    fn load_layouts(&self) -> Result<&Layouts, DetailedError> {
        if SetOnce::as_ref(&self.layouts).is_none() {
            self.layouts.populate(Layouts::load()?);
        }
        Ok(SetOnce::as_ref(&self.layouts).ok_or(EBUSY)?)
    }
}

/// Reports all that takes the private structures of the core or the driver.
#[inline(never)]
fn report_consumers(worker: &Worker<'_>, device: &Device, layouts: &Layouts) -> Result {
    let census = match worker.outside_verbs(|| Census::take(device, &|| worker.beat())) {
        Ok(census) => census,
        Err(why) => return report_counts_alone(worker, device, &why),
    };
    worker.outside_verbs(|| find_allocators(device, layouts));
    let uars = worker.outside_verbs(|| objects::uar_pages(device, layouts));
    if let Err(why) = &uars {
        (worker.job().run.lock()).note(format_args!("UAR pages cannot be seen: {why}"))?;
    }
    objects::report(worker, device, Some(&census), uars.ok().flatten())?;
    worker.check_stop()?;
    worker.job().set_progress("reading CQs");
    report_cqs(worker, device, layouts)?;
    worker.job().set_progress("reading the firmware's figures");
    firmware::report(worker, device, layouts, &census)
}

/// Records a finding for each CQ that has overrun, or that is full and is not being polled.
#[inline(never)]
fn report_cqs(worker: &Worker<'_>, device: &Device, layouts: &Layouts) -> Result {
    let run = &worker.job().run;
    let reader = match worker.outside_verbs(|| CqReader::open(device, layouts)) {
        Ok(reader) => reader,
        Err(why) => {
            let mut run = run.lock();
            return run.mark_inconclusive(format_args!("CQs cannot be seen: {why}"));
        }
    };
    let full = FullCqs::find(&reader, worker, None)?;
    let run = &mut *run.lock();
    if let Some(why) = reader.why_no_layout() {
        run.note(format_args!("how full CQs are cannot be seen: {why}"))?;
    }
    full.report(&reader, &|_| false, run)
}

#[inline(never)]
fn report_counts_alone(worker: &Worker<'_>, device: &Device, why: &DetailedError) -> Result {
    objects::report(worker, device, None, None)?;
    let mut run = worker.job().run.lock();
    run.mark_inconclusive(format_args!("holders and their CQs cannot be seen: {why}"))
}
