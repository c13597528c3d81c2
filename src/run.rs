// SPDX-License-Identifier: GPL-2.0

//! One run on one device: what its workers and its supervisor share.
//!
//! The supervisor ([`supervise`]) calls no verb, so it can report on a worker that hangs or dies
//! inside a driver. The first worker runs the [`Scenario`], and may start more.

// To avoid deadlocks, the module's locks, which are all mutexes, are taken in the order:
//
//  1. `OpenFile::state`, of one open file
//  2. `Control::state`, which all open files share
//  3. `SharedReport::report`
//  4. `Job::run`
//  5. `Job::session`
//  6. one of `Job::workers`, `Job::progress`, `Job::interim`, `Job::rejection`, `Job::scope`,
//     `Job::injection`, `NetworkMonitor::dependencies`,
//     or a lock that is private to a type in `ib`, `ledger` or `cmd`
//
// The netdevice notifier takes `NetworkMonitor::dependencies` under the RTNL lock, so nothing may
// wait for the RTNL lock while it holds `dependencies`.
//
// A worker can hang in a driver while it holds `Job::session`, so the supervisor only tries that
// lock. None of the others in 1 to 4 is held across a verb, or while a writer waits for its run.
//
// Tracepoint probes, function hooks and CQ handlers take none of these locks.

mod accounting;
mod extent;
mod injection;
pub(crate) mod keys;
mod marks;
mod network;
pub(crate) mod refusal;
mod supervisor;
mod watchdog;
mod worker;

pub(crate) use accounting::{Accounting, USUAL_INTERVALS};
pub(crate) use extent::Position;
pub(crate) use injection::{InjectedRounds, InjectedStep};
pub(crate) use marks::{MarkAnswer, Marks};
pub(crate) use supervisor::{supervise, HungWorker, JobResult};
pub(crate) use worker::Worker;

use crate::{
    ib::{cm::Endpoint, Adapter, Device, Port},
    ledger::{injection::FailedSites, KnownLeaks, Scope, Session},
    report::{record, Finding, Record, Run},
    sys::{log, now, Net},
    util::{
        error::DetailedError,
        text::{Named, Text},
    },
};
use core::{
    fmt,
    net::IpAddr,
    sync::atomic::{
        AtomicBool, AtomicU64,
        Ordering::{self, Relaxed},
    },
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

    /// Tells whether the work is to go on until the timeout, which then does not make the run
    /// inconclusive.
    ///
    /// Such a scenario sees [`Worker::check_stop`] fail at the timeout. Any error but that `EINTR`
    /// still makes the run inconclusive.
    fn ends_at_timeout(&self) -> bool {
        false
    }

    /// Tells whether the work only observes, creating no objects and using little memory.
    ///
    /// One such run may be active beside any other, and is not stopped when memory is low.
    fn only_observes(&self) -> bool {
        false
    }

    /// Tells whether the work only observes, and ends at once.
    ///
    /// Any number of such runs may be active. They show no progress, and `stop` does not end them.
    fn is_query(&self) -> bool {
        false
    }

    /// If `stop` and the timeout are the normal ends of the work, returns the nanoseconds that it
    /// may take to finish.
    ///
    /// Such a scenario sees [`Job::is_finishing`] at that point, and then gives its verdict as usual.
    fn time_to_finish(&self, _common: &Common) -> Option<u64> {
        None
    }

    /// Returns the way to mark the work's repetitions, if it takes marks.
    fn marks(&self) -> Option<&Marks> {
        None
    }

    /// Returns the leaks that earlier runs of the same command have already proved.
    fn known_leaks(&self) -> KnownLeaks {
        KnownLeaks::default()
    }

    /// Returns the sites at which earlier runs of the same command have injected failures.
    fn failed_sites(&self) -> FailedSites {
        FailedSites::default()
    }

    /// Tells whether it is known that no device has another consumer.
    fn is_alone(&self) -> bool {
        false
    }

    /// Tells whether an earlier run of the same command has done this work without injection.
    fn repeats_earlier_run(&self) -> bool {
        false
    }
}

/// A run that has been checked and has not started.
pub(crate) struct JobSpec {
    /// The device that the run holds, if it holds one.
    pub(crate) adapter: Option<Arc<Adapter>>,
    /// The settings, with the device, port and seed filled in.
    pub(crate) common: Common,
    /// The memory budget, in bytes.
    pub(crate) budget: u64,
    /// The work.
    pub(crate) scenario: KBox<dyn Scenario>,
}

/// A run in progress. The removal of its device waits until it is dropped.
#[pin_data]
pub(crate) struct Job {
    /// The settings, with the device, port and seed filled in.
    pub(crate) common: Common,
    /// The memory budget, in bytes.
    pub(crate) budget: u64,
    /// The network namespace of the process that asked for the run.
    pub(crate) net: Arc<Net>,
    /// How far along the run is.
    pub(crate) extent: extent::Extent,
    /// The results so far.
    #[pin]
    pub(crate) run: Mutex<Run>,
    /// The ledgers, while they are open.
    #[pin]
    pub(crate) session: Mutex<Option<KBox<Session>>>,
    /// The scope of the latest session.
    #[pin]
    scope: Mutex<Option<Arc<Scope>>>,
    /// The injection of failures, while that goes on.
    #[pin]
    injection: Mutex<Option<injection::JobInjection>>,
    #[pin]
    workers: Mutex<KVec<watchdog::WorkerState>>,
    /// What the run is doing now.
    #[pin]
    progress: Mutex<Text>,
    /// The results so far, if the scenario shows them while it runs.
    #[pin]
    interim: Mutex<Option<Run>>,
    /// Why the work was not admitted, if that was decided after the run began.
    #[pin]
    rejection: Mutex<Option<DetailedError>>,
    /// Whether the workers have been asked to stop.
    stopping: AtomicBool,
    /// Whether they have been asked to finish; see [`Scenario::time_to_finish`].
    finishing: AtomicBool,
    /// Whether that is for `stop` or a signal, and not for the timeout.
    was_stopped: AtomicBool,
    /// The time at which they are to give up the present trial, or 0. An injected failure sets it.
    deadline: Arc<AtomicU64>,
    network: Arc<network::NetworkMonitor>,
    title: Text,
    scenario: KBox<dyn Scenario>,
    device: Option<Device>,
}

impl Job {
    /// Creates the job for `spec`, asked for in `net`. Fails with `ENODEV` if the device has gone.
    #[inline(never)]
    pub(crate) fn new(spec: JobSpec, net: Arc<Net>, position: Position) -> Result<Arc<Self>> {
        let device = spec.adapter.as_ref().map(Device::open).transpose()?;
        let mut title = spec.scenario.title()?;
        if let Some(name) = device.as_ref().map(Device::name).or(spec.common.dev) {
            title.push(format_args!(" on {name}"))?;
        }
        let run = Run::new(&title, format_args!("{}{}", &*spec.scenario, spec.common))?;
        let network = network::NetworkMonitor::new()?;
        let deadline = Arc::new(AtomicU64::new(0), GFP_KERNEL)?;
        let job = pin_init!(Self {
            common: spec.common,
            budget: spec.budget,
            net,
            extent: extent::Extent::new(position),
            run <- new_mutex!(run),
            session <- new_mutex!(None),
            scope <- new_mutex!(None),
            injection <- new_mutex!(None),
            workers <- new_mutex!(KVec::new()),
            progress <- new_mutex!(Text::new()),
            interim <- new_mutex!(None),
            rejection <- new_mutex!(None),
            stopping: AtomicBool::new(false),
            deadline,
            finishing: AtomicBool::new(false),
            was_stopped: AtomicBool::new(false),
            network,
            title,
            scenario: spec.scenario,
            device,
        });
        Arc::pin_init(job, GFP_KERNEL)
    }

    /// Returns the title of the run.
    pub(crate) fn title(&self) -> &str {
        &self.title
    }

    fn device(&self) -> Result<&Device> {
        self.device.as_ref().ok_or(ENODEV)
    }

    fn is_device_removed(&self) -> bool {
        self.device()
            .is_ok_and(|device| device.adapter().is_removed())
    }

    /// Returns the way to mark the run's repetitions, if it takes marks.
    pub(crate) fn marks(&self) -> Option<&Marks> {
        self.scenario.marks()
    }

    /// Returns the port to work on.
    pub(crate) fn port(&self) -> Result<Port<'_>> {
        let number = self.common.port.ok_or(EINVAL)?;
        Port::new(self.device()?, number).ok_or(EINVAL)
    }

    /// Finds an address of `port`, as [`Endpoint::find`] or [`Endpoint::toward`] does.
    ///
    /// If the address, its interface or the route changes later, the driver is not blamed for what follows.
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
            self.monitor_address(endpoint.address())?;
            self.monitor_route(endpoint.address(), toward.unwrap_or(endpoint.ip()))?;
        }
        Ok(found)
    }

    /// Returns the leaks that earlier runs of the same command have already proved.
    pub(crate) fn known_leaks(&self) -> KnownLeaks {
        self.scenario.known_leaks()
    }

    /// Says what the run is doing, for other readers and the kernel log.
    pub(crate) fn set_progress(&self, progress: impl fmt::Display) {
        *self.progress.lock() = Text::of(progress).unwrap_or_default();
    }

    /// Like [`Self::set_progress`], and logs it at once.
    pub(crate) fn log_progress(&self, progress: impl fmt::Display) {
        log!(pr_info, "{}: {progress}", self.title);
        self.set_progress(progress);
    }

    /// Shows readers `run` as the results so far.
    pub(crate) fn set_interim_results(&self, run: Run) {
        *self.interim.lock() = Some(run);
    }

    /// Returns a placeholder for the run's results, which says how far it is.
    pub(crate) fn progress(&self) -> Result<Run> {
        let mut run = match &*self.interim.lock() {
            Some(interim) => interim.try_clone()?,
            None => Run::new(
                &self.title,
                format_args!("{}{}", &*self.scenario, self.common),
            )?,
        };
        let progress = self.progress.lock();
        run.facts.set("progress", &**progress)?;
        self.extent.report(&mut run.facts)?;
        run.mark_unfinished(format_args!("still running: {}", *progress))?;
        Ok(run)
    }

    /// Makes the write that asked for the run fail with `error`.
    pub(crate) fn reject(&self, error: DetailedError) {
        *self.rejection.lock() = Some(error);
    }

    /// Asks the workers to destroy what they hold and return.
    fn request_stop(&self) {
        self.stopping.store(true, Relaxed);
    }

    /// Tells whether the workers have been asked to stop.
    pub(crate) fn is_stopping(&self) -> bool {
        self.stopping.load(Relaxed)
    }

    #[inline]
    fn is_past_deadline(&self) -> bool {
        let deadline = self.deadline.load(Relaxed);
        deadline != 0 && now() > deadline
    }

    /// Tells whether they have been asked to finish; see [`Scenario::time_to_finish`].
    pub(crate) fn is_finishing(&self) -> bool {
        self.finishing.load(Ordering::Acquire)
    }

    /// Tells whether it is finishing for `stop` or a signal.
    pub(crate) fn was_stopped(&self) -> bool {
        self.was_stopped.load(Relaxed)
    }
}

/// Logs a `finding` of the run with this `title`.
pub(crate) fn log_finding(title: &str, finding: &Finding) {
    log!(pr_err, "{title}: {}: {}", finding.kind, finding.summary);
    for frame in &finding.stack {
        log!(pr_err, "  {frame}");
    }
}

/// Returns what a report says about the device that it ran on.
pub(crate) fn device_identity(port: Port<'_>) -> Result<Record> {
    let device = port.device();
    record! {
        "name": Text::of(device.name()),
        "port": port.number(),
        "driver": device.driver(),
        "firmware": device.firmware(),
        "transport": port.transport().name(),
        "active": port.is_active(),
    }
}
