// SPDX-License-Identifier: GPL-2.0

//! Runs a job and completes its report, even if a worker hangs or dies. Calls no verb itself.

use super::{
    device_identity, injection, network, refusal,
    watchdog::{Health, Watchdog, TICKS_PER_SECOND, TICK_MS},
    Job, Worker,
};
use crate::{
    ib::{types::Quirks, Adapter, Device},
    ledger,
    report::{record, Finding, Kind, Run},
    sys::{self, log, suspend, thread::Thread},
    util::{
        error::{error, DetailedError},
        text::{errno, size, text, Named, Text},
    },
};
use core::sync::atomic::Ordering::{self, Relaxed};
use kernel::{prelude::*, sync::Arc};

/// Ticks between two progress lines in the kernel log.
const PROGRESS_TICKS: u32 = 5 * TICKS_PER_SECOND;
/// Ticks that the workers get to destroy what they hold, once the run is to end.
const CLEAN_UP_TICKS: u32 = 120 * TICKS_PER_SECOND;

/// What a scenario gets on top of its [`super::Scenario::time_to_finish`], before it is stopped.
const FINISH_MARGIN: u64 = 60 * sys::SECOND;

/// A worker that was abandoned. It still holds its objects, and pins the module.
pub(crate) struct HungWorker {
    /// Its device, if its run held one.
    pub(crate) adapter: Option<Arc<Adapter>>,
    thread: Thread,
    is_dead: bool,
}

impl HungWorker {
    /// Tells whether the worker has returned after all.
    pub(crate) fn has_returned(&self) -> bool {
        self.thread.is_done()
    }

    /// Says what this means for the user.
    pub(crate) fn consequence(&self) -> &'static str {
        if self.is_dead {
            "a worker died holding objects of this device; a reboot is needed before it can be \
                 tested or removed, or the module unloaded"
        } else {
            "a worker still holds objects of this device; until it returns, the device cannot \
                 be tested or removed, nor the module unloaded; if it never does, a reboot is needed"
        }
    }
}

/// How a job ended.
#[derive(Default)]
pub(crate) struct JobResult {
    /// Its results.
    pub(crate) run: Run,
    /// The error that the write is to return, if the job was stopped or rejected.
    pub(crate) error: Option<DetailedError>,
    /// The worker that was abandoned, if any.
    pub(crate) hung_worker: Option<HungWorker>,
}

/// Why a run is ended early.
#[derive(Clone, Copy, PartialEq)]
enum StopReason {
    Stopped,
    Removed,
    TimedOut,
    LowMemory,
}

/// Runs `job` until it ends or `is_stopped` returns true.
pub(crate) fn supervise(job: &Arc<Job>, is_stopped: &dyn Fn() -> bool) -> JobResult {
    let mut job_result = JobResult::default();
    let suspend_sequence = suspend::sequence();
    let result = run_worker(job, is_stopped, &mut job_result);

    // A worker that hangs, or never starts, cannot tell the writers of marks itself.
    job.marks().inspect(|marks| marks.close());

    // A worker that hangs while it reads a ledger holds this lock, so its probes stay attached.
    let session = job.session.try_lock().and_then(|mut slot| slot.take());
    job_result.run = core::mem::take(&mut *job.run.lock());
    let run = &mut job_result.run;
    let closed = session.map_or(Ok(()), |session| ledger::close(session, run));
    let network_result = network::withdraw_symptoms(job, run);
    let was_suspended = suspend::sequence() != suspend_sequence;
    let suspend_result = withdraw_after_suspend(was_suspended, job, run);
    let destroys_result = report_failed_destroys(job, run);
    let injection_result = injection::close(job, run);
    // Each step adds what it can to the report, even if an earlier one failed.
    let results = [
        result,
        suspend_result,
        closed,
        network_result,
        destroys_result,
        injection_result,
        report_quirks(job, run),
    ];
    match results.into_iter().collect::<Result>() {
        Ok(()) => run.finish(),
        // The run becomes inconclusive even if there is no memory for the reason.
        Err(error) => {
            let _ = run.mark_inconclusive(format_args!("the run failed with {}", errno(error)));
        }
    }
    job_result
}

/// Makes the findings of a run inconclusive if the machine was suspended during it.
///
/// In a suspend, devices lose their state, peers time out, and frozen work items delay frees.
fn withdraw_after_suspend(was_suspended: bool, job: &Job, run: &mut Run) -> Result {
    const CAUSE: &str = "the machine was suspended during the run";

    if !was_suspended {
        return Ok(());
    }
    if !job.scenario.only_observes() {
        // A later case must prove such a leak for itself.
        job.known_leaks().forget(run);
        for &kind in Kind::ALL {
            // A suspend is no excuse for a kernel warning.
            if kind != Kind::KernelWarning {
                run.withdraw(&[kind], CAUSE)?;
            }
        }
    }
    run.note(CAUSE)
}

#[inline(never)]
fn spawn_worker(job: &Arc<Job>) -> Result<Thread> {
    let mut run = job.run.lock();
    log!(pr_info, "{}", run.command);
    if job.device.is_some() {
        run.facts.set("device", device_identity(job.port()?))?;
    }
    run.facts.set("memory_budget", job.budget)?;
    drop(run);

    let job = job.clone();
    Thread::spawn(c"rdmastress/work", move || {
        let result = Worker::register(&job)
            .and_then(|worker| network::monitor(&worker, || job.scenario.run(&worker)));
        if let Err(error) = result {
            record_work_error(&job, error);
        }
        // The verdict is settled by now, and stands without the explanation.
        let _ = refusal::explain(&job);
    })
}

#[inline(never)]
fn record_work_error(job: &Job, error: Error) {
    // If the supervisor stopped the run, it reports the reason itself.
    if job.is_stopping() && (error == EINTR || !job.scenario.ends_at_timeout()) {
        return;
    }
    let error = errno(error);
    let mut run = job.run.lock();
    let _ = run.mark_inconclusive(format_args!("the work could not be done: {error}"));
}

/// Starts the first worker, and checks on the job at every tick until it ends or is abandoned.
#[inline(never)]
fn run_worker(job: &Arc<Job>, is_stopped: &dyn Fn() -> bool, job_result: &mut JobResult) -> Result {
    let mut last_tick = sys::now();
    let mut deadline = last_tick + job.common.timeout * sys::SECOND;
    // Leave the machine an eighth of what it had, or less if the user's budget asks for that.
    let available = sys::available_memory();
    let reserve = (available / 8).min(available.saturating_sub(job.budget) / 2);
    let only_observes = job.scenario.only_observes();

    let mut watchdog = Watchdog::new(job.port().ok().map(|port| port.transport()));
    let thread = spawn_worker(job)?;
    let mut stop_reason = None;
    let mut health = Health::Healthy;
    let mut ticks = 0u32;
    let mut stopping_ticks = 0u32;
    while health < Health::Hung && stopping_ticks < CLEAN_UP_TICKS && !thread.wait(TICK_MS) {
        // The workers pause for a suspend, so it counts neither for the timeout nor as a stall.
        let is_suspended = suspend::is_in_progress();
        let now = sys::now();
        if is_suspended {
            deadline += now - last_tick;
        }
        last_tick = now;

        let time_to_finish = job.scenario.time_to_finish(&job.common);
        if let Some(time) = time_to_finish.filter(|_| !job.is_finishing()) {
            let was_stopped = is_stopped();
            if was_stopped || now > deadline {
                job.was_stopped.store(was_stopped, Relaxed);
                job.finishing.store(true, Ordering::Release);
                deadline = now.saturating_add(time).saturating_add(FINISH_MARGIN);
            }
        }

        let new_reason = if job.is_device_removed() {
            Some(StopReason::Removed)
        } else if time_to_finish.is_none() && is_stopped() {
            Some(StopReason::Stopped)
        } else if now > deadline {
            Some(StopReason::TimedOut)
        } else if !only_observes && sys::available_memory() < reserve {
            Some(StopReason::LowMemory)
        } else {
            None
        };
        stop_reason = stop_reason.or(new_reason);
        if is_suspended && stop_reason.is_none() {
            continue;
        }
        // A poll that fails for lack of memory is repeated at the next tick.
        let _ = network::poll(job);
        health = watchdog.tick(job, stop_reason.is_some());
        if stop_reason.is_some() || health > Health::Healthy {
            job.request_stop();
            stopping_ticks += 1;
        }
        ticks = ticks.wrapping_add(1);
        // An observer may run for days, and logs what it sees itself.
        if ticks % PROGRESS_TICKS == 0 && !only_observes {
            let (title, extent) = (&job.title, &job.extent);
            log!(pr_info, "{title}: {}{extent}", *job.progress.lock());
        }
    }
    // Verbs fail once a device starts to go, which can end the work before the next tick.
    if job.is_device_removed() {
        stop_reason = stop_reason.or(Some(StopReason::Removed));
    }

    job_result.hung_worker = (!thread.is_done()).then(|| HungWorker {
        adapter: job.device.as_ref().map(|device| device.adapter().clone()),
        is_dead: health == Health::Dead,
        thread,
    });
    job_result.error = match stop_reason {
        Some(StopReason::Stopped) => Some(error!(EINTR, "the run was stopped or interrupted")),
        Some(StopReason::Removed) => Some(error!(ENODEV, "the device was removed during the run")),
        _ => job.rejection.lock().take(),
    };

    report_stop(
        job,
        &watchdog,
        stop_reason,
        reserve,
        job_result.hung_worker.as_ref(),
    )
}

/// Adds to the job's run what the watchdog saw, and why the job was stopped.
#[inline(never)]
fn report_stop(
    job: &Job,
    watchdog: &Watchdog,
    stop_reason: Option<StopReason>,
    reserve: u64,
    hung_worker: Option<&HungWorker>,
) -> Result {
    let mut run = job.run.lock();
    if let Some(finding) = watchdog.finding()? {
        run.find(finding)?;
    } else if watchdog.health() > Health::Healthy {
        run.mark_inconclusive(watchdog.inconclusive_reason()?)?;
    }
    let timeout_is_normal = job.scenario.ends_at_timeout() && hung_worker.is_none();
    match stop_reason {
        None => (),
        Some(StopReason::TimedOut) if timeout_is_normal => (),
        Some(reason) => run.mark_inconclusive(describe_stop(reason, job, reserve)?)?,
    }
    if let Some(worker) = hung_worker {
        run.note(worker.consequence())?;
    }
    Ok(())
}

fn describe_stop(stop_reason: StopReason, job: &Job, reserve: u64) -> Result<Text> {
    let timeout = job.common.timeout;
    let progress = job.progress.lock();
    let progress = &*progress;
    match stop_reason {
        StopReason::Stopped => text!("stopped ({progress})"),
        StopReason::Removed => text!("the device was removed ({progress})"),
        StopReason::TimedOut => text!("no verdict within timeout={timeout} ({progress})"),
        StopReason::LowMemory => {
            let reserve = size(reserve);
            text!("stopped because the machine had under {reserve} available ({progress})")
        }
    }
}

fn report_quirks(job: &Job, run: &mut Run) -> Result {
    match job.device().map(|device| device.applied_quirks().get()) {
        Ok(Quirks::NONE) | Err(_) => Ok(()),
        Ok(quirks) => quirks.report(run),
    }
}

#[inline(never)]
fn report_failed_destroys(job: &Job, run: &mut Run) -> Result {
    let Some((count, error)) = job.device.as_ref().and_then(Device::failed_destroys) else {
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
