// SPDX-License-Identifier: GPL-2.0

//! Carries out the lines of one write.

use super::{
    writer::{Execution, Writer, GRACE, POLL_MS},
    Answer, Control, RunSlot, SharedReport, SlotGuard,
};
use crate::{
    cmd::{
        self, devices, help,
        table::{self, Command, Topic},
    },
    parse::Script,
    report::{Report, Run, Verdict},
    run::{supervise, Job, Outcome, Task},
    sys::{
        self,
        compat::{ENODATA, EOPNOTSUPP, EUCLEAN},
        log,
    },
    util::{
        error::{error, DetailedError},
        text::display,
    },
};
use core::sync::atomic::Ordering::{Relaxed, Release};
use kernel::{prelude::*, sync::Arc};

/// The most errors in one report.
const MAX_ERRORS: usize = 1024;
/// One report takes this many runs for each device, which is enough for `check dev=all`.
const MAX_RUNS_PER_DEVICE: usize = 128;

/// Ends the verdict in the kernel log, for a reader who has only seen an errno.
const SEE_REPORT: &str = "; for the report: cat /dev/rdmastress";

enum Step {
    Run(Task),
    Devices,
    Help(Topic),
    Version,
    Stop,
}

/// One write in progress.
pub(super) struct Write {
    control: Arc<Control>,
    sheet: Arc<SharedReport>,
    writer: Arc<Writer>,
    turn: Option<SlotGuard>,
    /// The gravest verdict of this write's runs.
    verdict: Option<Verdict>,
    /// Whether other files are to read its report.
    is_published: bool,
}

impl Write {
    fn new(control: &Arc<Control>, sheet: &Arc<SharedReport>, writer: &Arc<Writer>) -> Self {
        sheet.writes.fetch_add(1, Relaxed);
        Self {
            control: control.clone(),
            sheet: sheet.clone(),
            writer: writer.clone(),
            turn: None,
            verdict: None,
            is_published: false,
        }
    }

    /// Checks `script` and starts to run it, unless it has no commands. The results go to `sheet`.
    pub(super) fn start(
        control: &Arc<Control>,
        sheet: &Arc<SharedReport>,
        script: Result<Script, DetailedError>,
    ) -> Result<Option<Execution>> {
        let writer = Writer::current()?;
        let mut checking = Self::new(control, sheet, &writer);
        let started = script.and_then(|script| {
            let steps = checking.check(&script)?;
            if steps.is_empty() {
                return Ok(None);
            }
            let mut running = Self::new(control, sheet, &writer);
            Ok(Some(Execution::start(writer, move || running.all(steps))?))
        });
        started.map_err(|refusal| checking.refuse(refusal))
    }

    /// Carries out `steps`, and returns what the write is to return.
    fn all(&mut self, steps: KVVec<Step>) -> Result {
        let result = steps.into_iter().try_for_each(|step| self.step(step));
        result.map_err(|refusal| self.refuse(refusal))?;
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

    /// Records why the write was refused or cut short, and returns its errno.
    fn refuse(&mut self, refusal: DetailedError) -> Error {
        // As in the report, a finding outranks the error.
        let verdict = self.verdict.unwrap_or_default().max(Verdict::Error);
        log!(pr_warn, "verdict: {verdict}: {refusal}{SEE_REPORT}");
        let errno = refusal.errno;
        let mut report = self.sheet.report.lock();
        if report.errors.len() < MAX_ERRORS && report.errors.push(refusal, GFP_KERNEL).is_err() {
            return errno;
        }
        drop(report);
        self.publish();
        errno
    }

    fn publish(&mut self) {
        self.control.state.lock().latest = Some(self.sheet.clone());
        self.is_published = true;
    }

    fn step(&mut self, step: Step) -> Result<(), DetailedError> {
        match step {
            Step::Run(task) => self.run(task)?,
            Step::Devices => {
                let net = &self.writer.net;
                let user_only = self.control.client.user_only_devices(net)?;
                let run = devices::list(&self.control.devices(net)?, &user_only)?;
                self.answer(run)?;
            }
            Step::Help(topic) => self.answer(help::run(topic)?)?,
            Step::Version => self.answer(help::version()?)?,
            // Others should go on seeing the report of the run that was stopped.
            Step::Stop => {
                let run = self.stop()?;
                self.sheet.report.lock().add(run)?;
            }
        }
        Ok(())
    }

    /// Checks every line, against the devices too, before anything runs.
    fn check(&self, script: &Script) -> Result<KVVec<Step>, DetailedError> {
        if let Some(format) = table::requested_format(script) {
            self.sheet.report.lock().format = format;
        }
        let devices = self.control.devices(&self.writer.net)?;
        let user_only = self.control.client.user_only_devices(&self.writer.net)?;
        let max_runs = devices.len().saturating_mul(MAX_RUNS_PER_DEVICE);
        let max_runs = max_runs.max(Report::DETAILED_RUNS);
        let room = max_runs.saturating_sub(self.sheet.report.lock().runs.len());
        let visible = cmd::VisibleDevices {
            devices: &devices,
            user_only: &user_only,
            net: &self.writer.net,
        };
        let mut steps = KVVec::new();
        for (line, command) in table::parse(script)? {
            match command {
                Command::Devices => steps.push(Step::Devices, GFP_KERNEL)?,
                Command::Help(topic) => steps.push(Step::Help(topic), GFP_KERNEL)?,
                Command::Version => steps.push(Step::Version, GFP_KERNEL)?,
                Command::Stop => steps.push(Step::Stop, GFP_KERNEL)?,
                Command::Run(common, work) => {
                    let tasks = cmd::plan(common, work, &visible);
                    for task in tasks.map_err(|refusal| self.or_busy(refusal).on_line(line))? {
                        if let Some(reason) = self.control.stranded_on(&task.adapter) {
                            return Err(DetailedError::new(EBUSY, reason).on_line(line));
                        }
                        steps.push(Step::Run(task), GFP_KERNEL)?;
                    }
                }
            }
            if steps.len() > room {
                let full = error!(E2BIG, "one open file takes at most {max_runs} runs");
                return Err(full.on_line(line));
            }
        }
        Ok(steps)
    }

    /// An active run's objects make a device look shared, and `force=1` would not help with that.
    fn or_busy(&self, refusal: DetailedError) -> DetailedError {
        if refusal.errno == EPERM && self.control.state.lock().work.is_some() {
            return RunSlot::Work.busy();
        }
        refusal
    }

    fn answer(&mut self, run: Run) -> Result {
        self.sheet.report.lock().add(run)?;
        self.publish();
        Ok(())
    }

    fn stop(&self) -> Result<Run> {
        let mut run = Run::new("stop", "stop")?;
        // One at a time, so that ending a run does not end the watch over it.
        let own = self.turn.as_ref().map(|turn| turn.slot);
        let mut lanes = [RunSlot::Work, RunSlot::Watch].into_iter();
        let slot = lanes.find(|&slot| Some(slot) != own && self.control.stop(slot));
        let deadline = sys::now() + GRACE;
        let ending = || slot.is_some_and(|slot| self.control.is_stopping(slot));
        while ending() && sys::now() < deadline && !self.writer.is_interrupted() {
            sys::sleep(POLL_MS);
        }
        run.note(match (slot, ending()) {
            (None, _) => "no run was active",
            (Some(RunSlot::Work), false) => "the run has ended",
            (Some(RunSlot::Work), true) => {
                "the run was told to stop, and is still destroying its objects"
            }
            (Some(RunSlot::Watch), false) => "the watch has ended",
            (Some(RunSlot::Watch), true) => "the watch was told to stop, and has not ended yet",
        })?;
        if slot == Some(RunSlot::Work) && own.is_none() && self.control.state.lock().watch.is_some()
        {
            run.note("the watch goes on; write stop again to end it")?;
        }
        run.finish();
        Ok(run)
    }

    fn run(&mut self, task: Task) -> Result<(), DetailedError> {
        let slot = match task.scenario.only_observes() {
            true => RunSlot::Watch,
            false => RunSlot::Work,
        };
        let was_stopped = self.is_stopped();
        if self.turn.as_ref().is_none_or(|turn| turn.slot != slot) {
            self.turn = Some(SlotGuard::take(&self.control, slot, &self.sheet)?);
        }
        if was_stopped || self.is_stopped() {
            return Err(error!(EINTR, "the run was stopped or interrupted"));
        }
        let stranded = self.control.stranded_on(&task.adapter);
        let job = Job::new(task, self.writer.net.clone()).map_err(|error| match error {
            ENODEV => error!(ENODEV, "the device was removed before its run"),
            error => error.into(),
        })?;
        if let Some(reason) = stranded {
            let mut run = core::mem::take(&mut *job.run.lock());
            run.mark_inconclusive(format_args!("not run: {reason}"))?;
            self.verdict = self.verdict.max(Some(run.verdict()));
            return Ok(self.answer(run)?);
        }

        // The results have to be handed in, even if memory runs out meanwhile.
        self.sheet.report.lock().runs.reserve(1, GFP_KERNEL)?;
        {
            let mut state = self.control.state.lock();
            state.stranded.reserve(1, GFP_KERNEL)?;
            state.set_running(slot, Some(job.clone()));
        }
        let outcome = supervise(&job, &|| self.is_stopped());
        self.hand_in(slot, outcome)
    }

    fn is_stopped(&self) -> bool {
        self.turn.as_ref().is_some_and(SlotGuard::is_stopped) || self.writer.is_interrupted()
    }

    fn hand_in(&mut self, slot: RunSlot, outcome: Outcome) -> Result<(), DetailedError> {
        log_result(&outcome.run);
        self.verdict = self.verdict.max(Some(outcome.run.verdict()));
        {
            let mut state = self.control.state.lock();
            state.set_running(slot, None);
            if let Some(stranded) = outcome.stranded {
                log!(pr_err, "{}", stranded.consequence());
                state.stranded.push(stranded, GFP_KERNEL)?;
            }
        }
        self.answer(outcome.run)?;
        outcome.cut.map_or(Ok(()), Err)
    }
}

impl Drop for Write {
    fn drop(&mut self) {
        self.turn = None;
        self.sheet.writes.fetch_sub(1, Release);
        // Without this, the progress of another's run would hide the report from its writer.
        let mut state = self.control.state.lock();
        let work = state.work.as_ref();
        if self.is_published && work.is_some_and(|work| !Arc::ptr_eq(&work.sheet, &self.sheet)) {
            state.answer = Some(Answer {
                sheet: self.sheet.clone(),
                has_verdict: self.verdict.is_some(),
            });
        }
    }
}

fn log_result(run: &Run) {
    for finding in run.findings() {
        let (kind, summary) = (finding.kind, &finding.summary);
        log!(pr_err, "{}: {kind}: {summary}", run.title);
        for frame in &finding.stack {
            log!(pr_err, "  {frame}");
        }
    }
    let reason = display(|f| {
        run.reason()
            .map_or(Ok(()), |reason| write!(f, ": {reason}"))
    });
    log!(pr_info, "{}: {}{reason}", run.title, run.verdict());
}
