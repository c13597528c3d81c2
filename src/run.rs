// SPDX-License-Identifier: GPL-2.0

//! One run on one device: what its workers and its supervisor share.
//!
//! Lock order: `run`, then `books`. `workers`, `progress`, `refusal` and the lock in `outage` are
//! leaves.
//! Only `books` is held while a driver is called, so the supervisor never waits for that one.

pub(crate) mod keys;
mod outage;
mod supervisor;
mod watchdog;
mod worker;

pub(crate) use supervisor::{supervise, HungWorker, Outcome};
pub(crate) use worker::Worker;

use crate::{
    ib::{cm::Endpoint, Adapter, Device, Port},
    ledger::{Books, KnownLeaks},
    report::Run,
    sys::{log, Net},
    util::{
        error::DetailedError,
        text::{text, Text},
    },
};
use core::{
    fmt,
    net::IpAddr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};
use keys::Common;

/// The work of one run. It displays as its command, without the keys that every run takes.
pub(crate) trait Scenario: fmt::Display + Send + Sync {
    /// Returns a short name for the result line.
    fn title(&self) -> Result<Text>;

    /// Does the work, and records the results in the job's run.
    ///
    /// An error makes the run inconclusive.
    fn run(&self, worker: &Worker<'_>) -> Result;

    /// Tells whether the work is to go on until the timeout, which is then no reason for doubt.
    ///
    /// Such a scenario sees [`Worker::check_stop`] fail at the timeout. Any error but that `EINTR`
    /// still makes the run inconclusive.
    fn ends_at_timeout(&self) -> bool {
        false
    }

    /// Tells whether the work leaves the device and the machine's memory to others.
    ///
    /// One such run may go on beside any other, and through a shortage of memory.
    fn only_observes(&self) -> bool {
        false
    }

    /// Returns the leaks that need no second proof.
    fn known_leaks(&self) -> KnownLeaks {
        KnownLeaks::default()
    }
}

/// A run that has been checked and has not started.
pub(crate) struct Task {
    /// The device.
    pub(crate) adapter: Arc<Adapter>,
    /// The settings, with the device, port and seed filled in.
    pub(crate) common: Common,
    /// The memory budget, in bytes.
    pub(crate) budget: u64,
    /// The work.
    pub(crate) scenario: KBox<dyn Scenario>,
}

/// A run in progress. It holds off the removal of its device.
#[pin_data]
pub(crate) struct Job {
    /// The settings, with the device, port and seed filled in.
    pub(crate) common: Common,
    /// The memory budget, in bytes.
    pub(crate) budget: u64,
    /// The network namespace of whoever asked for the run.
    pub(crate) net: Arc<Net>,
    /// The results so far.
    #[pin]
    pub(crate) run: Mutex<Run>,
    /// The ledgers, while they are open.
    #[pin]
    pub(crate) books: Mutex<Option<Books>>,
    #[pin]
    workers: Mutex<KVec<watchdog::WorkerState>>,
    #[pin]
    progress: Mutex<Text>,
    /// Why the work was not admitted, if that was decided after the run began.
    #[pin]
    refusal: Mutex<Option<DetailedError>>,
    halted: AtomicBool,
    outage: Arc<outage::Outage>,
    title: Text,
    scenario: KBox<dyn Scenario>,
    device: Device,
}

impl Job {
    /// Creates the job for `task`, asked for in `net`. Fails with `ENODEV` if the device has gone.
    pub(crate) fn new(task: Task, net: Arc<Net>) -> Result<Arc<Self>> {
        let device = Device::open(&task.adapter)?;
        let title = text!("{} on {}", task.scenario.title()?, device.name())?;
        let run = Run::new(&title, format_args!("{}{}", &*task.scenario, task.common))?;
        let outage = outage::Outage::new()?;
        let job = pin_init!(Self {
            common: task.common,
            budget: task.budget,
            net,
            run <- new_mutex!(run),
            books <- new_mutex!(None),
            workers <- new_mutex!(KVec::new()),
            progress <- new_mutex!(Text::new()),
            refusal <- new_mutex!(None),
            halted: AtomicBool::new(false),
            outage,
            title,
            scenario: task.scenario,
            device,
        });
        Arc::pin_init(job, GFP_KERNEL)
    }

    /// Returns the port to work on.
    pub(crate) fn port(&self) -> Result<Port<'_>> {
        let number = self.common.port.ok_or(EINVAL)?;
        Port::new(&self.device, number).ok_or(EINVAL)
    }

    /// Finds an address of `port`, as [`Endpoint::find`] or [`Endpoint::toward`] does.
    ///
    /// If it, its interface or the route changes later, the driver is not blamed for what follows.
    pub(crate) fn endpoint<'a>(
        &'a self,
        port: Port<'a>,
        wanted: Option<IpAddr>,
        toward: Option<IpAddr>,
    ) -> Result<Option<Endpoint<'a>>> {
        let found = match toward {
            Some(peer) => Endpoint::toward(port, &self.net, wanted, peer),
            None => Endpoint::find(port, &self.net, wanted),
        }?;
        if let Some(endpoint) = found {
            self.follow_address(endpoint.address())?;
            self.follow_route(endpoint.address(), toward.unwrap_or(endpoint.ip()))?;
        }
        Ok(found)
    }

    /// Returns the leaks that need no second proof.
    pub(crate) fn known_leaks(&self) -> KnownLeaks {
        self.scenario.known_leaks()
    }

    /// Says what the run is doing, for other readers and the kernel log.
    pub(crate) fn set_progress(&self, progress: impl fmt::Display) {
        *self.progress.lock() = Text::of(progress).unwrap_or_default();
    }

    /// Like [`Self::set_progress`], and logs it at once.
    pub(crate) fn announce(&self, progress: impl fmt::Display) {
        log!(pr_info, "{}: {progress}", self.title);
        self.set_progress(progress);
    }

    /// Returns a stand-in for the run that says how far it is.
    pub(crate) fn progress(&self) -> Result<Run> {
        let mut run = Run::new(
            &self.title,
            format_args!("{}{}", &*self.scenario, self.common),
        )?;
        let progress = self.progress.lock();
        run.facts.set("progress", &**progress)?;
        run.mark_inconclusive(format_args!("still running: {}", *progress))?;
        Ok(run)
    }

    /// Makes the write that asked for the run fail with `refusal`.
    pub(crate) fn refuse(&self, refusal: DetailedError) {
        *self.refusal.lock() = Some(refusal);
    }

    /// Asks the workers to destroy what they hold and return.
    fn halt(&self) {
        self.halted.store(true, Relaxed);
    }

    /// Tells whether the run has been cut short.
    pub(crate) fn is_halted(&self) -> bool {
        self.halted.load(Relaxed)
    }
}
