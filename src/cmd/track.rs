// SPDX-License-Identifier: GPL-2.0

//! `track`: keeps the ledgers over other consumers' work, and creates nothing itself.

pub(crate) mod keys;
mod sweep;

use super::VisibleDevices;
use crate::{
    ib::{Client, Device, Port},
    ledger::{
        self, analysis::Assessment, injection::keys::Inject, open_track, open_tracked_device,
        FollowedModules, SessionLimits, TrackSession, TrackSetup, TrackedDevice,
    },
    report::{Finding, Run},
    run::{
        device_identity, keys::Common, log_finding, JobSpec, MarkAnswer, Marks, Scenario, Worker,
    },
    sys::{self, log, Processes, SECOND},
    trace::{CoverageRecorder, Covered},
    util::{
        error::{error, DetailedError},
        text::{size, Text},
    },
};
use core::fmt;
use kernel::{prelude::*, sync::Arc};
use keys::{Track, Until};
use sweep::Sweeps;

/// The memory for the ledgers' tables, unless `mem=` is given or the machine has too little.
const DEFAULT_MEMORY: u64 = 64 << 20;
/// The least that is of any use.
const MIN_MEMORY: u64 = 1 << 20;
/// How long the track sleeps before it looks at the clock and for a stop.
const POLL_MS: u32 = 50;
/// With `until=verdict`, a track gives up once it has had this many marks and this much time.
const MAX_UNSETTLED_MARKS: u64 = 64;
const MAX_UNSETTLED_TIME: u64 = 600 * SECOND;

struct TrackScenario {
    settings: Track,
    client: Arc<Client>,
    marks: Marks,
    /// The processes that injection is limited to.
    processes: Option<Arc<Processes>>,
}

/// Returns the port whose counters a track reads, unless there is no device yet.
pub(super) fn select_port<'a>(
    common: &Common,
    visible: &VisibleDevices<'a>,
) -> Result<Option<Port<'a>>, DetailedError> {
    if visible.devices.is_empty() {
        return Ok(None);
    }
    match *visible.ports_for(common)? {
        [port] => Ok(Some(port)),
        _ => Err(DetailedError::new(
            EINVAL,
            "track reads the counters of one device, so dev= must name one; it follows the \
             memory and objects of all",
        )),
    }
}

/// Adds the job of a track to `specs`. It holds no device, since those may come and go.
#[inline(never)]
pub(super) fn plan(
    settings: &Track,
    common: &Common,
    port: Option<Port<'_>>,
    budget: u64,
    client: &Arc<Client>,
    specs: &mut KVVec<JobSpec>,
) -> Result<(), DetailedError> {
    Inject::allow(settings.inject, settings.force)?;
    if budget < MIN_MEMORY {
        let least = size(MIN_MEMORY);
        return Err(error!(
            E2BIG,
            "track needs at least {least}, but the budget is {}",
            size(budget)
        ));
    }
    let named_device = common.dev.filter(|name| !name.is_all());
    let scenario = TrackScenario {
        settings: *settings,
        client: client.clone(),
        marks: Marks::new()?,
        processes: find_processes(settings)?,
    };
    let spec = JobSpec {
        adapter: None,
        common: Common {
            dev: port.map(|port| port.device().name()).or(named_device),
            port: port.map(|port| port.number()).or(common.port),
            ..*common
        },
        budget,
        scenario: KBox::new(scenario, GFP_KERNEL)?,
    };
    Ok(specs.push(spec, GFP_KERNEL)?)
}

/// Returns the processes that injection is limited to, if it is. The writer must call this.
fn find_processes(settings: &Track) -> Result<Option<Arc<Processes>>, DetailedError> {
    match (settings.inject, settings.pid) {
        (None, Some(_)) => Err(error!(
            EINVAL,
            "pid= limits only injection, so it needs inject=1"
        )),
        (None, None) | (_, Some(Track::EVERY_CONSUMER)) => Ok(None),
        (Some(_), pid) => {
            let processes =
                Processes::of(pid).ok_or_else(|| error!(EINVAL, "pid= names no process"))?;
            Ok(Some(Arc::new(processes, GFP_KERNEL)?))
        }
    }
}

impl TrackScenario {
    fn named_modules(&self) -> Result<KVec<Text>> {
        let mut named = KVec::new();
        for name in self.settings.modules() {
            named.push(Text::of(name)?, GFP_KERNEL)?;
        }
        Ok(named)
    }

    #[inline(never)]
    fn follow_modules(&self) -> Result<FollowedModules> {
        FollowedModules::new(self.named_modules()?)
    }

    #[inline(never)]
    fn start_coverage(&self) -> Result<Option<CoverageRecorder>> {
        let start = || CoverageRecorder::new(Covered::Stack(self.named_modules()?));
        self.settings.coverage.then(start).transpose()
    }
}

impl fmt::Display for TrackScenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.settings.fmt(f)
    }
}

impl Scenario for TrackScenario {
    fn title(&self) -> Result<Text> {
        Text::of("track")
    }

    fn only_observes(&self) -> bool {
        true
    }

    fn marks(&self) -> Option<&Marks> {
        Some(&self.marks)
    }

    fn time_to_finish(&self, common: &Common) -> Option<u64> {
        Some(TrackSession::max_settle_time(common.settle * SECOND))
    }

    fn run(&self, worker: &Worker<'_>) -> Result {
        worker.job().set_progress("attaching");
        // A track calls no verb, so no delay is a driver's fault.
        let result = worker.outside_verbs(|| {
            let coverage = self.start_coverage()?;
            let mut tracker = Tracker::open(self, worker)?;
            let result = tracker.follow();
            // An error is returned only after the findings are in the report, so as not to lose them.
            let reported = tracker.report().map(|run| *worker.job().run.lock() = run);
            let covered = coverage.map_or(Ok(()), |one| one.report(&mut worker.job().run.lock()));
            let detached = ledger::detach(tracker.session.take_ledgers());
            result.and(reported).and(covered).and(detached)
        });
        self.marks.close();
        result
    }
}

/// A track that is under way.
struct Tracker<'a> {
    scenario: &'a TrackScenario,
    worker: &'a Worker<'a>,
    modules: FollowedModules,
    session: TrackSession,
    /// The injection of failures, if that was asked for.
    sweeps: Option<KBox<Sweeps>>,
    /// When the ledgers last began afresh, and the marks by then.
    started: u64,
    earlier_marks: u64,
    /// The memory that was available then, in bytes.
    available: u64,
    /// The marks after which the track may next wait for late frees.
    next_settle: u64,
}

impl<'a> Tracker<'a> {
    #[inline(never)]
    fn open(scenario: &'a TrackScenario, worker: &'a Worker<'a>) -> Result<KBox<Self>> {
        let job = worker.job();
        let common = &job.common;
        let modules = scenario.follow_modules()?;
        let setup = TrackSetup {
            client: &scenario.client,
            device: common.dev,
            port: common.port.unwrap_or(1),
            accounts: common.accounts,
            memory: common.mem.unwrap_or(job.budget.min(DEFAULT_MEMORY)),
        };
        let device = open_tracked_device(&setup, &modules)?;
        Self::attach(scenario, worker, &setup, modules, device)
    }

    /// Opens the ledgers besides those of the device, and the session over all.
    #[inline(never)]
    fn attach(
        scenario: &'a TrackScenario,
        worker: &'a Worker<'a>,
        setup: &TrackSetup<'_>,
        modules: FollowedModules,
        tracked_device: KBox<TrackedDevice>,
    ) -> Result<KBox<Self>> {
        let job = worker.job();
        let common = &job.common;
        let client = setup.client;
        // Opening a ledger calls the driver and may hang, so the job's run is not kept locked.
        let mut run = job.run.lock().try_clone()?;
        for device in client.adapters()?.iter().flat_map(Device::open) {
            let port = Port::new(&device, setup.port);
            if let Some(port) = port.filter(|_| common.dev == Some(device.name())) {
                run.facts.set("device", device_identity(port))?;
            }
        }
        let ledgers = open_track(setup, &modules, tracked_device, &mut run)?;
        *job.run.lock() = run;
        let limits = SessionLimits {
            budget: job.budget,
            timeout: common.timeout * SECOND,
            settle: common.settle * SECOND,
        };
        let tracker = Self {
            scenario,
            worker,
            modules,
            session: TrackSession::open(limits, ledgers, client, worker)?,
            sweeps: None,
            started: sys::now(),
            earlier_marks: 0,
            available: sys::available_memory(),
            next_settle: 0,
        };
        Ok(KBox::new(tracker, GFP_KERNEL)?)
    }

    /// Takes readings until the track is to end, and then the last ones.
    fn follow(&mut self) -> Result {
        let TrackScenario {
            settings,
            client,
            marks,
            ..
        } = self.scenario;
        let worker = self.worker;
        let period = settings.interval * SECOND;
        let mut next_tick = self.started + period;
        if !self.attach_injector()? {
            return Ok(());
        }
        self.publish()?;
        log!(pr_info, "{}: tracking", worker.job().title());
        let mut is_settled = false;
        while !is_settled && !worker.job().is_finishing() && !self.session.is_full() {
            worker.check_stop()?;
            if marks.wait(POLL_MS) {
                let answer = self.answer_mark()?;
                is_settled = answer.is_settled && settings.until == Until::Verdict;
                // Whoever has marked may end the track as soon as it has the answer.
                self.report_stop()?;
                marks.answer(answer, is_settled);
            } else if settings.until == Until::Stop && sys::now() >= next_tick {
                // After a pause of the machine, the ticks that were missed are not made up for.
                next_tick = (next_tick + period).max(sys::now() + period / 2);
                if self.session.tick(client, worker)? {
                    self.publish()?;
                }
            }
        }
        if !is_settled {
            self.report_stop()?;
        }
        if self.session.is_full() {
            worker.job().run.lock().mark_inconclusive(
                "the track ended early, since its tables were full; mem= gives them more room",
            )?;
        }
        if let Some(sweeps) = &mut self.sweeps {
            sweeps.end(&mut worker.job().run.lock())?;
        }
        self.session.end(client, worker)?;
        self.session.settle(client, worker)
    }

    /// Records it if a track that should go on to its verdict has been stopped.
    #[inline(never)]
    fn report_stop(&self) -> Result {
        let job = self.worker.job();
        if self.scenario.settings.until == Until::Verdict && job.was_stopped() {
            job.run.lock().facts.set("stopped", true)?;
        }
        Ok(())
    }

    /// Prepares the injection, if there is to be one. Records why, if the track cannot go on.
    #[inline(never)]
    fn attach_injector(&mut self) -> Result<bool> {
        let inject = self.scenario.settings.inject;
        let processes = self.scenario.processes.clone();
        match inject.map(|settings| Sweeps::new(settings, processes, &self.modules)) {
            None => (),
            Some(Ok(sweeps)) => self.sweeps = Some(KBox::new(sweeps, GFP_KERNEL)?),
            Some(Err(error)) => {
                let mut run = self.worker.job().run.lock();
                run.mark_inconclusive(format_args!("failures cannot be injected: {error}"))?;
                return Ok(false);
            }
        }
        Ok(true)
    }

    #[inline(never)]
    fn answer_mark(&mut self) -> Result<MarkAnswer> {
        let Some(mut sweeps) = self.sweeps.take() else {
            return Ok(MarkAnswer {
                is_settled: self.mark()?,
                was_injected: false,
            });
        };
        let answer = sweeps.mark(self, self.scenario.marks.has_failed());
        self.sweeps = Some(sweeps);
        answer
    }

    /// Takes all the repetitions so far as warm-up.
    fn restart(&mut self) -> Result {
        self.started = sys::now();
        self.earlier_marks = self.session.marks();
        self.next_settle = 0;
        self.session.restart(&self.scenario.client, self.worker)
    }

    /// Ends a repetition, and tells whether the verdict is settled.
    #[inline(never)]
    fn mark(&mut self) -> Result<bool> {
        let TrackScenario {
            settings, client, ..
        } = self.scenario;
        let was_read = self.session.mark(client, self.worker)?;
        let marks = self.session.marks() - self.earlier_marks;
        let is_repeating = settings.until == Until::Verdict;
        // A workload that repeats only for a verdict should wait for it, and not leak meanwhile.
        let needs_settle = self.session.assessment() == Assessment::NeedSettle;
        if is_repeating && needs_settle && marks >= self.next_settle {
            self.next_settle = marks * 2;
            self.session.settle(client, self.worker)?;
        }
        if was_read || needs_settle {
            self.publish()?;
        } else {
            self.show_progress();
        }

        let has_enough_marks = marks >= settings.rounds.unwrap_or(0);
        let has_given_up =
            marks >= MAX_UNSETTLED_MARKS && sys::now() - self.started >= MAX_UNSETTLED_TIME;
        let lost_memory = self.available.saturating_sub(sys::available_memory());
        if is_repeating && lost_memory > self.available / 2 {
            self.worker
                .job()
                .run
                .lock()
                .mark_inconclusive(format_args!(
                    "the repetitions were ended, since the machine had lost {} of available memory",
                    size(lost_memory)
                ))?;
            return Ok(true);
        }
        Ok(match self.session.assessment() {
            Assessment::Fail => true,
            Assessment::Pass | Assessment::Inconclusive => {
                has_enough_marks && self.session.could_pass()
            }
            _ => has_enough_marks && has_given_up,
        })
    }

    /// Returns the results so far, and logs the leaks that are new.
    #[inline(never)]
    fn report(&mut self) -> Result<Run> {
        let job = self.worker.job();
        let mut run = job.run.lock().try_clone()?;
        self.modules.report(&mut run)?;
        let announce = |finding: &Finding| log_finding(job.title(), finding);
        self.session.report(&mut run, &announce)?;
        if let Some(sweeps) = &self.sweeps {
            sweeps.report(&mut run)?;
        }
        Ok(run)
    }

    /// Shows readers the results so far.
    #[inline(never)]
    fn publish(&mut self) -> Result {
        self.worker.job().set_interim_results(self.report()?);
        self.show_progress();
        Ok(())
    }

    fn show_progress(&self) {
        let job = self.worker.job();
        match self.session.marks() {
            0 => job.set_progress("tracking"),
            marks => job.set_progress(format_args!("tracking; marks: {marks}")),
        }
    }
}
