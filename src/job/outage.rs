// SPDX-License-Identifier: GPL-2.0

//! Notices that a run's port went down or lost its address, so that the driver is not blamed for
//! what followed.

use super::Job;
use crate::{
    report::{Kind, Run},
    verbs::{AsyncEvent, Subscriber, Subscription},
};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use kernel::prelude::*;

/// What a healthy driver shows during an outage.
const SYMPTOMS: [Kind; 5] = [
    Kind::Capacity,
    Kind::Conformance,
    Kind::Data,
    Kind::LostCompletion,
    Kind::Overrun,
];

/// What has happened to a port.
pub(super) struct Outage {
    port: Option<u32>,
    went_down: AtomicBool,
    lost_address: AtomicBool,
}

impl Outage {
    pub(super) fn new(port: Option<u32>) -> Self {
        Self {
            port,
            went_down: AtomicBool::new(false),
            lost_address: AtomicBool::new(false),
        }
    }
}

impl Subscriber for Outage {
    fn event(&self, event: AsyncEvent) {
        if event.is_port_error() && event.port == self.port {
            self.went_down.store(true, Relaxed);
        }
    }
}

/// Calls `work`, and meanwhile follows the port of `job` if that is up.
pub(super) fn follow(job: &Job, work: impl FnOnce() -> Result) -> Result {
    let port = job.port()?;
    if job.scenario.only_observes() || !port.is_active() {
        return work();
    }
    let _subscription = Subscription::new(port.device(), job.outage.clone())?;
    work()
}

/// Looks whether `job` still has its addresses. iWARP has no event for the loss of one.
pub(super) fn check_addresses(job: &Job) -> Result {
    let needed = job.addresses.lock();
    if !needed.is_empty() {
        let present = job.net.addresses()?;
        let is_gone = |ip| present.iter().all(|it| it.ip != ip);
        let lost = needed.iter().copied().any(is_gone);
        job.outage.lost_address.fetch_or(lost, Relaxed);
    }
    Ok(())
}

/// Has `run` allow for an outage, if there was one.
pub(super) fn allow_for(job: &Job, run: &mut Run) -> Result {
    let checked = check_addresses(job);
    let cause = match &*job.outage {
        it if it.went_down.load(Relaxed) => "the port went down during the run",
        it if it.lost_address.load(Relaxed) => "the port lost its IP address during the run",
        _ => return checked,
    };
    if !job.scenario.tests_the_link() {
        run.withdraw(&SYMPTOMS, cause)?;
    }
    run.note(cause)
}
