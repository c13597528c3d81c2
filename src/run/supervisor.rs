// SPDX-License-Identifier: GPL-2.0

//! Sees a job through to its report, whatever its workers do. Calls no verb itself.

use super::{
    outage,
    watchdog::{Health, Watchdog, TICKS_PER_SECOND, TICK_MS},
    Job, Worker,
};
use crate::{
    cmd::devices::identity,
    ib::Adapter,
    report::{record, Finding, Kind, Run},
    sys::{self, log, suspend, thread::Thread},
    util::{
        error::{error, DetailedError},
        text::{errno, size, text, Named, Text},
    },
};
use kernel::{prelude::*, sync::Arc};

/// Ticks between two progress lines in the kernel log.
const PROGRESS: u32 = 5 * TICKS_PER_SECOND;
/// Ticks that the workers get to destroy what they hold, once the run is to end.
const CLEAN_UP: u32 = 120 * TICKS_PER_SECOND;

/// A worker that was given up on. It still holds its objects, and pins the module.
pub(crate) struct HungWorker {
    /// Its device.
    pub(crate) adapter: Arc<Adapter>,
    thread: Thread,
    dead: bool,
}

impl HungWorker {
    /// Tells whether the worker has returned after all.
    pub(crate) fn has_returned(&self) -> bool {
        self.thread.is_done()
    }

    /// Says what this means for the user.
    pub(crate) fn consequence(&self) -> &'static str {
        match self.dead {
            true => {
                "a worker died holding objects of this device; a reboot is needed before it can be \
                 tested or removed, or the module unloaded"
            }
            false => {
                "a worker still holds objects of this device; until it returns, the device cannot \
                 be tested or removed, nor the module unloaded; if it never does, a reboot is needed"
            }
        }
    }
}

/// How a job ended.
#[derive(Default)]
pub(crate) struct Outcome {
    /// Its results.
    pub(crate) run: Run,
    /// Why it was cut short from outside, if it was.
    pub(crate) cut: Option<DetailedError>,
    /// The worker that it left behind, if any.
    pub(crate) stranded: Option<HungWorker>,
}

/// Why a run is ended early.
#[derive(Clone, Copy, PartialEq)]
enum Halt {
    Stopped,
    Removed,
    TimedOut,
    LowMemory,
}

/// Runs `job` until it ends or `stopped` returns true.
pub(crate) fn supervise(job: &Arc<Job>, stopped: &dyn Fn() -> bool) -> Outcome {
    let mut outcome = Outcome::default();
    let suspends = suspend::sequence();
    let result = watch(job, stopped, &mut outcome);

    // A worker that hangs while it reads a ledger keeps the books, and their probes with them.
    let books = job.books.try_lock().and_then(|mut books| books.take());
    outcome.run = core::mem::take(&mut *job.run.lock());
    let run = &mut outcome.run;
    let closed = books.map_or(Ok(()), |books| books.close(run));
    let weighed = outage::allow_for(job, run);
    let was_suspended = suspend::sequence() != suspends;
    let suspended = allow_for_suspend(was_suspended, job, run);
    match result
        .and(suspended)
        .and(closed)
        .and(weighed)
        .and(failed_destroys(job, run))
    {
        Ok(()) => run.finish(),
        // The doubt counts even if there is no memory for its text.
        Err(error) => {
            drop(run.mark_inconclusive(format_args!("the run failed with {}", errno(error))))
        }
    }
    outcome
}

/// Doubts the findings of a run that a suspend came into. Devices lose their state in one, peers
/// time out, and frozen work items hold back frees.
fn allow_for_suspend(was_suspended: bool, job: &Job, run: &mut Run) -> Result {
    const CAUSE: &str = "the machine was suspended during the run";

    if !was_suspended {
        return Ok(());
    }
    if !job.scenario.only_observes() {
        for &kind in Kind::ALL
            .iter()
            .filter(|&&kind| kind != Kind::KernelWarning)
        {
            run.withdraw(&[kind], CAUSE)?;
        }
    }
    run.note(CAUSE)
}

fn start(job: &Arc<Job>) -> Result<Thread> {
    let mut run = job.run.lock();
    log!(pr_info, "{}", run.command);
    run.facts.set("device", identity(job.port()?))?;
    run.facts.set("memory_budget", job.budget)?;
    drop(run);

    let job = job.clone();
    Thread::spawn(c"rdmastress/work", move || {
        let result = Worker::enlist(&job)
            .and_then(|worker| outage::follow(&worker, || job.scenario.run(&worker)));
        // The supervisor knows better why a run that it halted did not finish.
        let excused =
            |error| job.is_halted() && (error == EINTR || !job.scenario.ends_at_timeout());
        if let Some(error) = result.err().filter(|&error| !excused(error)) {
            let (mut run, error) = (job.run.lock(), errno(error));
            let _ = run.mark_inconclusive(format_args!("the work could not be done: {error}"));
        }
    })
}

fn watch(job: &Arc<Job>, stopped: &dyn Fn() -> bool, outcome: &mut Outcome) -> Result {
    let mut last_tick = sys::now();
    let mut deadline = last_tick + job.common.timeout * sys::SECOND;
    // Leave the machine an eighth of what it had, or less if the user's budget asks for that.
    let available = sys::available_memory();
    let reserve = (available / 8).min(available.saturating_sub(job.budget) / 2);
    let observes = job.scenario.only_observes();

    let mut watchdog = Watchdog::new(job.port()?.transport());
    let thread = start(job)?;
    let (mut halt, mut health) = (None, Health::Well);
    let (mut ticks, mut halted_ticks) = (0u32, 0u32);
    while health < Health::Stuck && halted_ticks < CLEAN_UP && !thread.wait(TICK_MS) {
        // The workers pause for a suspend, so it counts neither for the timeout nor as a stall.
        let is_suspended = suspend::is_in_progress();
        let now = sys::now();
        if is_suspended {
            deadline += now - last_tick;
        }
        last_tick = now;

        halt = halt.or(match () {
            () if job.device.adapter().is_leaving() => Some(Halt::Removed),
            () if stopped() => Some(Halt::Stopped),
            () if now > deadline => Some(Halt::TimedOut),
            () if !observes && sys::available_memory() < reserve => Some(Halt::LowMemory),
            () => None,
        });
        if is_suspended && halt.is_none() {
            continue;
        }
        // For lack of memory, one look can be skipped.
        let _ = outage::poll(job);
        health = watchdog.tick(job, halt.is_some());
        if halt.is_some() || health > Health::Well {
            job.halt();
            halted_ticks += 1;
        }
        ticks = ticks.wrapping_add(1);
        // An observer may run for days, and logs what it sees itself.
        if ticks % PROGRESS == 0 && !observes {
            log!(pr_info, "{}: {}", job.title, *job.progress.lock());
        }
    }
    // Verbs fail once a device starts to go, which can end the work before the next tick.
    halt = halt.or(job.device.adapter().is_leaving().then_some(Halt::Removed));

    outcome.stranded = (!thread.is_done()).then(|| HungWorker {
        adapter: job.device.adapter().clone(),
        dead: health == Health::Dead,
        thread,
    });
    outcome.cut = match halt {
        Some(Halt::Stopped) => Some(error!(EINTR, "the run was stopped or interrupted")),
        Some(Halt::Removed) => Some(error!(ENODEV, "the device was removed during the run")),
        _ => job.refusal.lock().take(),
    };

    let mut run = job.run.lock();
    if let Some(finding) = watchdog.finding()? {
        run.find(finding)?;
    } else if health > Health::Well {
        run.mark_inconclusive(watchdog.mark_inconclusive()?)?;
    }
    let natural = job.scenario.ends_at_timeout() && outcome.stranded.is_none();
    if let Some(halt) = halt.filter(|&halt| !(natural && halt == Halt::TimedOut)) {
        run.mark_inconclusive(explain(halt, job, reserve)?)?;
    }
    let stranded = outcome.stranded.as_ref();
    stranded.map_or(Ok(()), |stranded| run.note(stranded.consequence()))
}

fn explain(halt: Halt, job: &Job, reserve: u64) -> Result<Text> {
    let (progress, timeout) = (job.progress.lock(), job.common.timeout);
    let progress = &*progress;
    match halt {
        Halt::Stopped => text!("stopped ({progress})"),
        Halt::Removed => text!("the device was removed ({progress})"),
        Halt::TimedOut => text!("no verdict within timeout={timeout} ({progress})"),
        Halt::LowMemory => {
            let reserve = size(reserve);
            text!("stopped because the machine had under {reserve} available ({progress})")
        }
    }
}

fn failed_destroys(job: &Job, run: &mut Run) -> Result {
    let Some((count, error)) = job.device.failed_destroys() else {
        return Ok(());
    };
    let error = errno(error);
    let finding = Finding::new(
        Kind::Conformance,
        format_args!("{count} destroys failed, the first with {error}; their objects are lost"),
    )?;
    run.find(finding.with_facts(record! { "failed": count, "errno": text!("{error}") }?))?;
    run.note("the lost objects refer to this module, so it stays loaded until a reboot")
}
