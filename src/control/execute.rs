// SPDX-License-Identifier: GPL-2.0

//! Carries out the lines of one write.

use super::{Control, Lane, Sheet, Turn};
use crate::{
    command::{self, Command, Script},
    job::{supervise, Job, Task},
    refusal::{refusal, Refusal},
    report::{Run, Value, Verdict},
    scenario::{self, devices},
    sys::{
        self,
        compat::{ENODATA, EOPNOTSUPP, EUCLEAN},
        log,
        thread::Thread,
        SECOND,
    },
    text::{display, Text},
};
use kernel::{prelude::*, sync::Arc};

/// The most results in one report.
const MOST_RESULTS: usize = 1024;
/// How long an interrupted write, or `stop`, waits for the run to end.
const GRACE: u64 = 15 * SECOND;

enum Step {
    Run(Task),
    Devices,
    Help,
    Stop,
}

/// One write in progress.
pub(super) struct Write<'a> {
    control: &'a Arc<Control>,
    sheet: &'a Arc<Sheet>,
    turn: Option<Arc<Turn>>,
    /// The gravest verdict of this write's runs.
    verdict: Option<Verdict>,
}

impl<'a> Write<'a> {
    /// Runs `script` and adds the results to `sheet`. Returns what the write is to return.
    pub(super) fn execute(
        control: &'a Arc<Control>,
        sheet: &'a Arc<Sheet>,
        script: Result<Script, Refusal>,
    ) -> Result {
        let mut write = Self {
            control,
            sheet,
            turn: None,
            verdict: None,
        };
        let Err(refusal) = script.and_then(|script| write.all(&script)) else {
            return write.conclude();
        };
        log!(pr_warn, "verdict: error: {refusal}");
        let errno = refusal.errno;
        let mut report = sheet.lock();
        if report.errors.len() < MOST_RESULTS {
            report.errors.push(refusal, GFP_KERNEL).map_err(|_| errno)?;
        }
        drop(report);
        write.publish();
        Err(errno)
    }

    fn conclude(&self) -> Result {
        let Some(verdict) = self.verdict else {
            return Ok(());
        };
        log!(pr_info, "verdict: {verdict}");
        match verdict {
            Verdict::Pass => Ok(()),
            Verdict::Fail => Err(EUCLEAN),
            Verdict::Skip => Err(EOPNOTSUPP),
            Verdict::Inconclusive | Verdict::Error => Err(ENODATA),
        }
    }

    fn publish(&self) {
        self.control.state.lock().latest = Some(self.sheet.clone());
    }

    fn all(&mut self, script: &Script) -> Result<(), Refusal> {
        if let Some(format) = command::requested_format(script) {
            self.sheet.lock().format = format;
        }
        for step in self.check(script)? {
            match step {
                Step::Run(task) => self.run(task)?,
                Step::Devices => self.answer(devices::list(&self.control.devices()?)?)?,
                Step::Help => self.answer(help()?)?,
                // Others should go on seeing the report of the run that was stopped.
                Step::Stop => {
                    let run = self.stop()?;
                    self.sheet.lock().runs.push(run, GFP_KERNEL)?;
                }
            }
        }
        Ok(())
    }

    /// Checks every line, against the devices too, before anything runs.
    fn check(&self, script: &Script) -> Result<KVVec<Step>, Refusal> {
        let (devices, mut steps) = (self.control.devices()?, KVVec::new());
        let room = MOST_RESULTS.saturating_sub(self.sheet.lock().runs.len());
        for (line, command) in command::parse(script)? {
            match command {
                Command::Devices => steps.push(Step::Devices, GFP_KERNEL)?,
                Command::Help => steps.push(Step::Help, GFP_KERNEL)?,
                Command::Stop => steps.push(Step::Stop, GFP_KERNEL)?,
                Command::Run(common, work) => {
                    for task in
                        scenario::plan(common, work, &devices).map_err(|it| it.on_line(line))?
                    {
                        if let Some(reason) = self.control.stranded_on(&task.adapter) {
                            return Err(Refusal::new(EBUSY, reason).on_line(line));
                        }
                        steps.push(Step::Run(task), GFP_KERNEL)?;
                    }
                }
            }
            if steps.len() > room {
                let full = refusal!(E2BIG, "one open file takes at most {MOST_RESULTS} runs");
                return Err(full.on_line(line));
            }
        }
        Ok(steps)
    }

    fn answer(&self, run: Run) -> Result {
        self.sheet.lock().runs.push(run, GFP_KERNEL)?;
        self.publish();
        Ok(())
    }

    fn stop(&self) -> Result<Run> {
        let mut run = Run::new("stop", "stop")?;
        // One at a time, so that ending a run does not end the watch over it.
        let own = self.turn.as_ref().map(|turn| turn.lane);
        let mut lanes = [Lane::Work, Lane::Watch].into_iter();
        let lane = lanes.find(|&lane| Some(lane) != own && self.control.stop(lane));
        let deadline = sys::now() + GRACE;
        let ending = || lane.is_some_and(|lane| self.control.is_stopping(lane));
        while ending() && sys::now() < deadline && !sys::is_interrupted() {
            sys::sleep(20);
        }
        run.note(match (lane, ending()) {
            (None, _) => "no run was active",
            (Some(Lane::Work), false) => "the run has ended",
            (Some(Lane::Work), true) => {
                "the run was told to stop, and is still destroying its objects"
            }
            (Some(Lane::Watch), false) => "the watch has ended",
            (Some(Lane::Watch), true) => "the watch was told to stop, and has not ended yet",
        })?;
        if lane == Some(Lane::Work) && own.is_none() && self.control.state.lock().watch.is_some() {
            run.note("the watch goes on; write stop again to end it")?;
        }
        run.finish();
        Ok(run)
    }

    fn run(&mut self, task: Task) -> Result<(), Refusal> {
        let lane = match task.scenario.only_observes() {
            true => Lane::Watch,
            false => Lane::Work,
        };
        let turn = match self.turn.as_ref().filter(|turn| turn.lane == lane) {
            Some(turn) => turn.clone(),
            None => Turn::take(self.control, lane, self.sheet)?,
        };
        let was_stopped = (self.turn.replace(turn.clone())).is_some_and(|last| last.is_stopped());
        let stopped = || refusal!(EINTR, "the run was stopped or interrupted");
        if was_stopped || turn.is_stopped() || sys::is_interrupted() {
            return Err(stopped());
        }
        let stranded = self.control.stranded_on(&task.adapter);
        let job = Job::new(task).map_err(|error| match error {
            ENODEV => refusal!(ENODEV, "the device was removed before its run"),
            error => error.into(),
        })?;
        if let Some(reason) = stranded {
            let mut run = core::mem::take(&mut *job.run.lock());
            run.doubt(format_args!("not run: {reason}"))?;
            self.verdict = self.verdict.max(Some(run.verdict()));
            return Ok(self.answer(run)?);
        }

        // The supervisor must be able to hand in its results, even if memory has run out.
        self.sheet.lock().runs.reserve(1, GFP_KERNEL)?;
        let ended = Arc::pin_init(kernel::new_mutex!(None), GFP_KERNEL)?;
        {
            let mut state = self.control.state.lock();
            state.stranded.reserve(1, GFP_KERNEL)?;
            state.set_running(lane, Some(job.clone()));
        }
        let supervisor = Thread::spawn(c"rdmastress", {
            let (sheet, ended) = (self.sheet.clone(), ended.clone());
            move || *ended.lock() = Some(oversee(&turn, &job, &sheet))
        })?;

        let mut deadline = u64::MAX;
        while !supervisor.wait(100) && sys::now() < deadline {
            if deadline == u64::MAX && sys::is_interrupted() {
                self.control.stop(lane);
                deadline = sys::now() + GRACE;
            }
        }
        let ended = ended.lock().take();
        self.verdict = self.verdict.max(Some(ended.ok_or_else(stopped)??));
        Ok(())
    }
}

/// The body of the supervisor thread. It outlives a writer that gives up waiting.
fn oversee(turn: &Turn, job: &Arc<Job>, sheet: &Arc<Sheet>) -> Result<Verdict, Refusal> {
    let outcome = supervise(job, &|| turn.is_stopped());
    let (run, verdict) = (&outcome.run, outcome.run.verdict());
    for finding in run.findings() {
        log!(
            pr_err,
            "{}: {}: {}",
            run.title,
            finding.kind,
            finding.summary
        );
        finding
            .stack
            .iter()
            .for_each(|frame| log!(pr_err, "  {frame}"));
    }
    let reason = display(|f| run.reason().map_or(Ok(()), |it| write!(f, ": {it}")));
    log!(pr_info, "{}: {verdict}{reason}", run.title);
    drop(reason);

    let mut state = turn.control.state.lock();
    state.set_running(turn.lane, None);
    state.latest = Some(sheet.clone());
    if let Some(stranded) = outcome.stranded {
        log!(pr_err, "{}", stranded.consequence());
        state.stranded.push(stranded, GFP_KERNEL)?;
    }
    sheet.lock().runs.push(outcome.run, GFP_KERNEL)?;
    outcome.cut.map_or(Ok(verdict), Err)
}

fn help() -> Result<Run> {
    let mut run = Run::new("help", "help")?;
    let help = Text::of(command::help())?;
    run.facts.set("help", Value::list(help.lines()))?;
    run.finish();
    Ok(run)
}
