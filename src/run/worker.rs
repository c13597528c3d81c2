// SPDX-License-Identifier: GPL-2.0

//! A thread that calls verbs, and the heartbeat that the watchdog reads.

use super::{
    watchdog::{WorkerState, TICK_MS},
    Job,
};
use crate::sys::{self, suspend, thread, PollMode};
use core::sync::atomic::{
    AtomicBool, AtomicU64,
    Ordering::{Relaxed, Release},
};
use kernel::{
    prelude::*,
    sync::{aref::ARef, Arc},
    task::Task,
};

/// What one thread shows the watchdog. Only that thread writes it.
pub(super) struct Heartbeat {
    pub(super) task: ARef<Task>,
    /// Goes up whenever the thread makes progress.
    pub(super) beats: AtomicU64,
    /// Whether it is destroying objects, for which the time limit is shorter.
    pub(super) destroying: AtomicBool,
    /// Whether it is in [`Worker::outside_verbs`], where a delay is not the driver's fault.
    pub(super) outside_verbs: AtomicBool,
}

impl Heartbeat {
    #[inline]
    fn beat(&self) {
        // With one writer, this needs no locked instruction.
        let beats = self.beats.load(Relaxed);
        self.beats.store(beats.wrapping_add(1), Relaxed);
    }

    /// Changes a flag after a beat, so that the time before it is not judged by the new value.
    #[inline]
    fn set_flag(&self, flag: &AtomicBool, value: bool) {
        self.beat();
        flag.store(value, Release);
    }
}

/// A thread's handle on its job.
///
/// A thread that does not call [`Self::beat`] or [`Self::check_stop`] for long counts as hung.
pub(crate) struct Worker<'a> {
    job: &'a Job,
    heartbeat: Arc<Heartbeat>,
}

impl<'a> Worker<'a> {
    /// Registers the calling thread with the watchdog of `job`, until the value is dropped.
    pub(super) fn register(job: &'a Job) -> Result<Self> {
        let heartbeat = Heartbeat {
            task: thread::current(),
            beats: AtomicU64::new(0),
            destroying: AtomicBool::new(false),
            outside_verbs: AtomicBool::new(false),
        };
        let heartbeat = Arc::new(heartbeat, GFP_KERNEL)?;
        let state = WorkerState::new(heartbeat.clone());
        job.workers.lock().push(state, GFP_KERNEL)?;
        Ok(Self { job, heartbeat })
    }

    /// Returns the job.
    pub(crate) fn job(&self) -> &'a Job {
        self.job
    }

    /// Tells the watchdog that the thread is making progress, and lets other tasks run.
    #[inline]
    pub(crate) fn beat(&self) {
        self.heartbeat.beat();
        thread::cond_resched();
    }

    /// Beats, and fails with `EINTR` if the run or its trial is to end. Pauses while the machine is
    /// suspended.
    #[inline]
    pub(crate) fn check_stop(&self) -> Result {
        self.beat();
        if suspend::is_in_progress() {
            self.wait_for_resume();
        }
        if self.job.is_stopping() || self.job.is_past_deadline() {
            return Err(EINTR);
        }
        Ok(())
    }

    /// Calls [`sys::wait_until`] with [`Self::check_stop`].
    pub(crate) fn wait_until<E: From<Error>>(
        &self,
        timeout: u64,
        mode: PollMode,
        is_done: impl FnMut(u64) -> Result<bool, E>,
    ) -> Result<bool, E> {
        sys::wait_until(&|| self.check_stop(), timeout, mode, is_done)
    }

    /// Waits for the machine to resume, unless the run is to end, as when its device is removed.
    #[cold]
    fn wait_for_resume(&self) {
        while suspend::is_in_progress() && !self.job.is_stopping() {
            sys::sleep(TICK_MS);
            self.beat();
        }
    }

    /// Destroys `object`. Nothing that a destroy waits for should take seconds.
    #[inline]
    pub(crate) fn destroy<T>(&self, object: T) {
        self.destroying(|| drop(object));
    }

    /// Calls `work`, which destroys something.
    #[inline]
    pub(crate) fn destroying<T>(&self, work: impl FnOnce() -> T) -> T {
        self.with_flag(&self.heartbeat.destroying, work)
    }

    /// Calls `work`, which calls no verb but may wait for the whole machine, as detaching a probe
    /// does. The driver is not blamed for the time that it takes.
    pub(crate) fn outside_verbs<T>(&self, work: impl FnOnce() -> T) -> T {
        self.with_flag(&self.heartbeat.outside_verbs, work)
    }

    #[inline]
    fn with_flag<T>(&self, flag: &AtomicBool, work: impl FnOnce() -> T) -> T {
        self.heartbeat.set_flag(flag, true);
        let result = work();
        self.heartbeat.set_flag(flag, false);
        thread::cond_resched();
        result
    }

    /// Notes that all that the thread has left to do is to destroy things.
    pub(crate) fn begin_teardown(&self) {
        self.heartbeat.set_flag(&self.heartbeat.destroying, true);
    }

    /// Calls `body` on each of `items` at once, with a worker for each.
    pub(crate) fn for_each_parallel<T: Send>(
        &self,
        items: &mut [T],
        body: &(dyn Fn(&Self, &mut T) + Sync),
    ) {
        let body = |item: &mut T| {
            let is_new_thread = *thread::current() != *self.heartbeat.task;
            let registered = is_new_thread.then(|| Self::register(self.job));
            // Without memory to register, the thread shares the caller's heartbeat.
            let worker = registered.and_then(Result::ok);
            body(worker.as_ref().unwrap_or(self), item);
        };
        thread::for_each_parallel(items, &body, &|| self.beat());
    }
}

impl Drop for Worker<'_> {
    fn drop(&mut self) {
        let mut workers = self.job.workers.lock();
        workers.retain(|state| !state.is_for(&self.heartbeat));
    }
}
