// SPDX-License-Identifier: GPL-2.0

//! A thread that calls verbs, and the pulse by which it is watched.

use super::{
    watchdog::{WorkerState, TICK_MS},
    Job,
};
use crate::sys::{self, suspend, thread, Pace};
use core::sync::atomic::{
    AtomicBool, AtomicU64,
    Ordering::{Relaxed, Release},
};
use kernel::{
    prelude::*,
    sync::{aref::ARef, Arc},
    task::Task,
};

/// The signs of life of one thread, which alone writes them.
pub(super) struct Heartbeat {
    pub(super) task: ARef<Task>,
    pub(super) beats: AtomicU64,
    pub(super) destroying: AtomicBool,
    pub(super) aside: AtomicBool,
}

impl Heartbeat {
    #[inline]
    fn beat(&self) {
        let beats = self.beats.load(Relaxed);
        self.beats.store(beats.wrapping_add(1), Relaxed);
    }

    /// Changes a flag after a beat, so that earlier silence is not judged by its new value.
    #[inline]
    fn turn(&self, flag: &AtomicBool, on: bool) {
        self.beat();
        flag.store(on, Release);
    }
}

/// A thread's handle on its job.
///
/// A thread that does not call [`Self::beat`] or [`Self::check_stop`] for long is taken to have hung.
pub(crate) struct Worker<'a> {
    job: &'a Job,
    heartbeat: Arc<Heartbeat>,
}

impl<'a> Worker<'a> {
    /// Puts the calling thread under the watch of `job`, until the value is dropped.
    pub(super) fn enlist(job: &'a Job) -> Result<Self> {
        let heartbeat = Heartbeat {
            task: thread::current(),
            beats: AtomicU64::new(0),
            destroying: AtomicBool::new(false),
            aside: AtomicBool::new(false),
        };
        let heartbeat = Arc::new(heartbeat, GFP_KERNEL)?;
        let member = WorkerState::new(heartbeat.clone());
        job.workers.lock().push(member, GFP_KERNEL)?;
        Ok(Self { job, heartbeat })
    }

    /// Returns the job.
    pub(crate) fn job(&self) -> &'a Job {
        self.job
    }

    /// Shows that the thread is getting on.
    #[inline]
    pub(crate) fn beat(&self) {
        self.heartbeat.beat();
        thread::cond_resched();
    }

    /// Beats, and fails with `EINTR` if the run is to end. Pauses while the machine is suspended.
    #[inline]
    pub(crate) fn check_stop(&self) -> Result {
        self.beat();
        if suspend::is_in_progress() {
            self.pause();
        }
        match self.job.is_halted() {
            true => Err(EINTR),
            false => Ok(()),
        }
    }

    /// Calls [`sys::wait_until`] with [`Self::check_stop`].
    pub(crate) fn wait_until<E: From<Error>>(
        &self,
        timeout: u64,
        pace: Pace,
        is_done: impl FnMut(u64) -> Result<bool, E>,
    ) -> Result<bool, E> {
        sys::wait_until(&|| self.check_stop(), timeout, pace, is_done)
    }

    /// Waits for the machine to resume, unless the run is to end, as when its device is removed.
    #[cold]
    fn pause(&self) {
        while suspend::is_in_progress() && !self.job.is_halted() {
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
        self.flagged(&self.heartbeat.destroying, work)
    }

    /// Calls `work`, which calls no verb but may wait for the whole machine, as detaching a probe
    /// does. The driver is not blamed for the time that it takes.
    pub(crate) fn aside<T>(&self, work: impl FnOnce() -> T) -> T {
        self.flagged(&self.heartbeat.aside, work)
    }

    #[inline]
    fn flagged<T>(&self, flag: &AtomicBool, work: impl FnOnce() -> T) -> T {
        self.heartbeat.turn(flag, true);
        let result = work();
        self.heartbeat.turn(flag, false);
        thread::cond_resched();
        result
    }

    /// Notes that all that the thread has left to do is to destroy things.
    pub(crate) fn wind_down(&self) {
        self.heartbeat.turn(&self.heartbeat.destroying, true);
    }

    /// Calls `body` on each of `items` at once, with a worker for each.
    pub(crate) fn each<T: Send>(&self, items: &mut [T], body: &(dyn Fn(&Self, &mut T) + Sync)) {
        let body = |item: &mut T| {
            let is_new = *thread::current() != *self.heartbeat.task;
            let own = is_new.then(|| Self::enlist(self.job)).and_then(Result::ok);
            body(own.as_ref().unwrap_or(self), item);
        };
        thread::each(items, &body, &|| self.beat());
    }
}

impl Drop for Worker<'_> {
    fn drop(&mut self) {
        let mut workers = self.job.workers.lock();
        workers.retain(|member| !member.has(&self.heartbeat));
    }
}
