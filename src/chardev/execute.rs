// SPDX-License-Identifier: GPL-2.0

//! Carries out the lines of one write.

use super::{
    control::{Control, RunSlot, SlotGuard},
    shared_report::SharedReport,
    writer::{Execution, Writer, POLL_MS, STOP_TIMEOUT},
};
use crate::{
    cmd::{
        self, devices, help,
        table::{self, Command, Topic},
    },
    parse::Script,
    report::{Report, Run, Verdict},
    run::{log_finding, supervise, Job, JobResult, JobSpec, Position},
    sys::{
        self,
        compat::{ENODATA, EOPNOTSUPP, EUCLEAN},
        log, PollMode, SECOND,
    },
    util::{
        error::{error, DetailedError},
        text::display,
    },
};
use kernel::{prelude::*, sync::Arc};

/// The most errors in one report.
const MAX_ERRORS: usize = 1024;
/// One report takes this many runs for each device, which is enough for `check dev=all`.
const MAX_RUNS_PER_DEVICE: usize = 128;

/// How long `mark` waits for a track to appear, which a script may only just have started.
const TRACK_START_TIMEOUT: u64 = 2 * SECOND;
/// How long `stop` waits for a track, which may have late frees to wait for.
const TRACK_STOP_TIMEOUT: u64 = 90 * SECOND;

/// Ends the verdict in the kernel log, for a reader who has only seen an errno.
const SEE_REPORT: &str = "; for the report: cat /dev/rdmastress";

/// One thing that a write has asked for. A command on several devices is several runs.
enum Action {
    Run(KBox<JobSpec>),
    Devices,
    Help(Topic),
    Version,
    Mark { has_failed: bool },
    Stop,
}

/// Checks or carries out the commands of one write.
pub(super) struct ScriptRunner {
    control: Arc<Control>,
    report: Arc<SharedReport>,
    writer: Arc<Writer>,
    slot_guard: Option<SlotGuard>,
    /// The worst verdict of this write's runs.
    verdict: Option<Verdict>,
    /// The place of its latest run.
    position: Position,
    /// Whether other files are to read its report.
    is_published: bool,
}

impl ScriptRunner {
    fn new(control: &Arc<Control>, report: &Arc<SharedReport>, writer: &Arc<Writer>) -> Self {
        report.begin_write();
        Self {
            control: control.clone(),
            report: report.clone(),
            writer: writer.clone(),
            slot_guard: None,
            verdict: None,
            position: Position { number: 0, runs: 0 },
            is_published: false,
        }
    }

    /// Checks `script` and starts to run it, unless it has no commands. The results go to `report`.
    pub(super) fn start(
        control: &Arc<Control>,
        report: &Arc<SharedReport>,
        script: Result<Script, DetailedError>,
    ) -> Result<Option<Execution>> {
        let writer = Writer::current()?;
        // `checker` lives until `runner` exists, so the report never looks finished in between.
        let mut checker = Self::new(control, report, &writer);
        let started = script.and_then(|script| {
            let actions = checker.check(&script)?;
            if actions.is_empty() {
                return Ok(None);
            }
            let mut runner = Self::new(control, report, &writer);
            Ok(Some(Execution::start(writer, move || {
                runner.run_all(actions)
            })?))
        });
        started.map_err(|error| checker.record_error(error))
    }

    /// Carries out `actions`, and returns what the write is to return.
    fn run_all(&mut self, actions: KVVec<Action>) -> Result {
        let is_run = |action: &&Action| matches!(action, Action::Run(_));
        self.position.runs = actions.iter().filter(is_run).count();
        let result = actions
            .into_iter()
            .try_for_each(|action| self.perform(action));
        result.map_err(|error| self.record_error(error))?;
        let Some(verdict) = self.verdict else {
            return Ok(());
        };
        let pointer = if verdict == Verdict::Pass {
            ""
        } else {
            SEE_REPORT
        };
        log!(pr_info, "verdict: {verdict}{pointer}");
        match verdict {
            Verdict::Pass => Ok(()),
            Verdict::Fail => Err(EUCLEAN),
            Verdict::Skip => Err(EOPNOTSUPP),
            Verdict::Inconclusive | Verdict::Error => Err(ENODATA),
        }
    }

    /// Records why the write was rejected or stopped, and returns its errno.
    #[inline(never)]
    fn record_error(&mut self, error: DetailedError) -> Error {
        // As in the report, a finding outranks the error.
        let verdict = self.verdict.unwrap_or_default().max(Verdict::Error);
        log!(pr_warn, "verdict: {verdict}: {error}{SEE_REPORT}");
        let errno = error.errno;
        let mut report = self.report.lock();
        if report.errors.len() < MAX_ERRORS && report.errors.push(error, GFP_KERNEL).is_err() {
            return errno;
        }
        drop(report);
        self.publish();
        errno
    }

    fn publish(&mut self) {
        self.control.publish(&self.report);
        self.is_published = true;
    }

    /// Each action has a function that is not inlined, so that the large `Run` values of one are
    /// not on the stack while another calls the RDMA core.
    fn perform(&mut self, action: Action) -> Result<(), DetailedError> {
        match action {
            Action::Run(spec) => self.run(spec)?,
            Action::Devices => self.list_devices()?,
            Action::Help(topic) => self.help(topic)?,
            Action::Version => self.version()?,
            Action::Mark { has_failed } => self.mark(has_failed)?,
            Action::Stop => self.stop()?,
        }
        Ok(())
    }

    #[inline(never)]
    fn list_devices(&mut self) -> Result {
        let net = &self.writer.net;
        let user_only = self.control.client.user_only_devices(net)?;
        self.add_run(devices::list(&self.control.devices(net)?, &user_only)?)
    }

    #[inline(never)]
    fn help(&mut self, topic: Topic) -> Result {
        self.add_run(help::run(topic)?)
    }

    #[inline(never)]
    fn version(&mut self) -> Result {
        self.add_run(help::version()?)
    }

    /// Checks every line, against the devices too, before anything runs.
    #[inline(never)]
    fn check(&self, script: &Script) -> Result<KVVec<Action>, DetailedError> {
        let commands = self.parse(script)?;
        let devices = self.control.devices(&self.writer.net)?;
        let user_only = self.control.client.user_only_devices(&self.writer.net)?;
        let max_runs = devices.len().saturating_mul(MAX_RUNS_PER_DEVICE);
        let max_runs = max_runs.max(Report::DETAILED_RUNS);
        let room = max_runs.saturating_sub(self.report.lock().runs.len());
        let visible = cmd::VisibleDevices {
            devices: &devices,
            user_only: &user_only,
            net: &self.writer.net,
            client: &self.control.client,
        };
        let mut actions = KVVec::new();
        // Commands are large, so they are borrowed, and not moved onto the stack.
        for (line, command) in &commands {
            let line = *line;
            self.add_actions(command, &visible, &mut actions)
                .map_err(|error| error.on_line(line))?;
            if actions.len() > room {
                let full = error!(E2BIG, "one open file takes at most {max_runs} runs");
                return Err(full.on_line(line));
            }
        }
        Ok(actions)
    }

    /// Returns the commands of `script`, and applies the format that it asks for even if it fails.
    #[inline(never)]
    fn parse(&self, script: &Script) -> Result<KVVec<(usize, Command)>, DetailedError> {
        if let Some(format) = table::requested_format(script) {
            self.report.lock().format = format;
        }
        table::parse(script)
    }

    /// Adds what `command` asks for to `actions`.
    #[inline(never)]
    fn add_actions(
        &self,
        command: &Command,
        visible: &cmd::VisibleDevices<'_>,
        actions: &mut KVVec<Action>,
    ) -> Result<(), DetailedError> {
        let action = match command {
            Command::Devices => Action::Devices,
            Command::Help(topic) => Action::Help(*topic),
            Command::Version => Action::Version,
            &Command::Mark { has_failed } => Action::Mark { has_failed },
            Command::Stop => Action::Stop,
            Command::Run(common, work) => {
                let specs = cmd::plan(common, work, visible);
                return self.add_runs(specs.map_err(|error| self.or_busy(error))?, actions);
            }
        };
        Ok(actions.push(action, GFP_KERNEL)?)
    }

    #[inline(never)]
    fn add_runs(
        &self,
        specs: KVVec<JobSpec>,
        actions: &mut KVVec<Action>,
    ) -> Result<(), DetailedError> {
        for spec in specs {
            // A query goes on with the other devices, and says why it left that one out.
            let hung_worker = self.hung_worker_for(&spec);
            if let Some(reason) = hung_worker.filter(|_| !spec.scenario.is_query()) {
                return Err(DetailedError::new(EBUSY, reason));
            }
            actions.push(Action::Run(KBox::new(spec, GFP_KERNEL)?), GFP_KERNEL)?;
        }
        Ok(())
    }

    fn hung_worker_for(&self, spec: &JobSpec) -> Option<&'static str> {
        self.control.hung_worker_on(spec.adapter.as_ref()?)
    }

    /// Replaces a demand for `force=1` with `EBUSY`, if another run is active.
    ///
    /// That run's objects make a device look shared, and `force=1` would not help with that.
    fn or_busy(&self, error: DetailedError) -> DetailedError {
        if error.errno == EPERM && self.control.is_taken(RunSlot::Work) {
            return RunSlot::Work.busy_error();
        }
        error
    }

    #[inline(never)]
    fn add_run(&mut self, run: Run) -> Result {
        self.report.lock().add(run)?;
        self.publish();
        Ok(())
    }

    /// Has the track take a reading, and waits for that.
    #[inline(never)]
    fn mark(&self, has_failed: bool) -> Result<(), DetailedError> {
        let no_track = || {
            error!(
                ENOENT,
                "no track is active; write track first, from another process"
            )
        };
        let check_stop = || (!self.writer.is_interrupted()).then_some(()).ok_or(EINTR);
        let mut job = None;
        let has_job = |_| {
            job = self.control.job(RunSlot::Track);
            Ok::<_, Error>(job.is_some())
        };
        sys::wait_until(
            &check_stop,
            TRACK_START_TIMEOUT,
            PollMode::SleepMs(POLL_MS),
            has_job,
        )?;
        let marks = job.as_deref().and_then(Job::marks).ok_or_else(no_track)?;
        let number = marks.request(has_failed);
        let answer = loop {
            check_stop()?;
            if let Some(answer) = marks
                .wait_for_answer(number, POLL_MS)
                .map_err(|_| no_track())?
            {
                break answer;
            }
        };
        let mut run = Run::new("mark", "mark")?;
        run.facts.set("marks", number)?;
        run.facts.set("settled", answer.is_settled)?;
        run.facts.set("injected", answer.was_injected)?;
        run.finish();
        // Not published, so that others go on seeing the track.
        Ok(self.report.lock().add(run)?)
    }

    #[inline(never)]
    fn stop(&self) -> Result {
        let mut run = Run::new("stop", "stop")?;
        // One at a time, so that ending a run does not end the watch or the track over it.
        let own_slot = self.slot_guard.as_ref().map(|guard| guard.slot);
        let mut others = RunSlot::ALL
            .into_iter()
            .filter(|&slot| Some(slot) != own_slot);
        let slot = others.find(|&slot| self.control.stop(slot));
        let is_stopping = || slot.is_some_and(|slot| self.control.is_stopping(slot));
        let is_done = |_| Ok::<_, Error>(!is_stopping() || self.writer.is_interrupted());
        let timeout = match slot {
            Some(RunSlot::Track) => TRACK_STOP_TIMEOUT,
            _ => STOP_TIMEOUT,
        };
        sys::wait_until(&|| Ok(()), timeout, PollMode::SleepMs(POLL_MS), is_done)?;
        match (slot, is_stopping()) {
            (None, _) => run.note("no run was active"),
            (Some(slot), false) => run.note(format_args!("the {} has ended", slot.noun())),
            (Some(RunSlot::Work), true) => {
                run.note("the run was told to stop, and is still destroying its objects")
            }
            (Some(slot), true) => run.note(format_args!(
                "the {} was told to stop, and has not ended yet",
                slot.noun()
            )),
        }?;
        if let Some(next) = others.find(|&slot| self.control.is_taken(slot)) {
            let noun = next.noun();
            run.note(format_args!(
                "the {noun} goes on; write stop again to end it"
            ))?;
        }
        run.finish();
        // Not published, so that others go on seeing the report of the run that was stopped.
        self.report.lock().add(run)
    }

    #[inline(never)]
    fn run(&mut self, spec: KBox<JobSpec>) -> Result<(), DetailedError> {
        let slot = RunSlot::of(&*spec.scenario);
        // A stop applies to the whole write, even if it now moves to another slot.
        let was_stopped = self.is_stopped();
        let held = self.slot_guard.as_ref().map(|guard| guard.slot);
        if let Some(slot) = slot.filter(|&slot| held != Some(slot)) {
            self.slot_guard = Some(SlotGuard::take(&self.control, slot, &self.report)?);
        }
        if was_stopped || self.is_stopped() {
            return Err(error!(EINTR, "the run was stopped or interrupted"));
        }
        let hung_worker = self.hung_worker_for(&spec);
        self.position.number += 1;
        let net = self.writer.net.clone();
        let job = match Job::new(KBox::into_inner(spec), net, self.position) {
            Err(ENODEV) => return Err(error!(ENODEV, "the device was removed before its run")),
            job => job?,
        };
        if let Some(reason) = hung_worker {
            return Ok(self.report_not_run(&job, reason)?);
        }

        // The results have to be reported, even if memory runs out meanwhile.
        self.report.lock().runs.reserve(1, GFP_KERNEL)?;
        self.control.begin_job(slot, &job)?;
        let result = supervise(&job, &|| self.is_stopped());
        self.finish_job(slot, result)
    }

    #[inline(never)]
    fn report_not_run(&mut self, job: &Job, reason: &str) -> Result {
        let mut run = core::mem::take(&mut *job.run.lock());
        run.mark_inconclusive(format_args!("not run: {reason}"))?;
        self.verdict = self.verdict.max(Some(run.verdict()));
        self.add_run(run)
    }

    fn is_stopped(&self) -> bool {
        self.slot_guard.as_ref().is_some_and(SlotGuard::is_stopping) || self.writer.is_interrupted()
    }

    #[inline(never)]
    fn finish_job(
        &mut self,
        slot: Option<RunSlot>,
        result: JobResult,
    ) -> Result<(), DetailedError> {
        log_result(&result.run);
        self.verdict = self.verdict.max(Some(result.run.verdict()));
        if let Some(worker) = &result.hung_worker {
            log!(pr_err, "{}", worker.consequence());
        }
        self.control.end_job(slot, result.hung_worker)?;
        self.add_run(result.run)?;
        result.error.map_or(Ok(()), Err)
    }
}

impl Drop for ScriptRunner {
    fn drop(&mut self) {
        self.slot_guard = None;
        self.report.end_write();
        if self.is_published {
            self.control
                .mark_unread(&self.report, self.verdict.is_some());
        }
    }
}

fn log_result(run: &Run) {
    for finding in run.findings() {
        log_finding(&run.title, finding);
    }
    let reason = display(|f| {
        run.reason()
            .map_or(Ok(()), |reason| write!(f, ": {reason}"))
    });
    log!(pr_info, "{}: {}{reason}", run.title, run.verdict());
}
