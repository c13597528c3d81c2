// SPDX-License-Identifier: GPL-2.0

//! Notices that a run's port went down, so that the driver is not blamed for what followed.

use super::Job;
use crate::{
    report::{Kind, Run},
    verbs::{AsyncEvent, Subscriber, Subscription},
};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use kernel::prelude::*;

/// What a healthy driver shows when its port goes down.
const SYMPTOMS: [Kind; 5] = [
    Kind::Capacity,
    Kind::Conformance,
    Kind::Data,
    Kind::LostCompletion,
    Kind::Overrun,
];

/// Whether a port has gone down.
pub(super) struct Outage {
    port: Option<u32>,
    happened: AtomicBool,
}

impl Outage {
    pub(super) fn new(port: Option<u32>) -> Self {
        Self {
            port,
            happened: AtomicBool::new(false),
        }
    }
}

impl Subscriber for Outage {
    fn event(&self, event: AsyncEvent) {
        if event.is_port_error() && event.port == self.port {
            self.happened.store(true, Relaxed);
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

/// Has `run` allow for an outage, if there was one.
pub(super) fn allow_for(job: &Job, run: &mut Run) -> Result {
    const CAUSE: &str = "the port went down during the run";
    if !job.outage.happened.load(Relaxed) {
        return Ok(());
    }
    if !job.scenario.tests_the_link() {
        run.withdraw(&SYMPTOMS, CAUSE)?;
    }
    run.note(CAUSE)
}
