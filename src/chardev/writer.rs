// SPDX-License-Identifier: GPL-2.0

//! The process that wrote some commands, and its wait for the thread that carries them out.
//!
//! A process can be stopped, traced or frozen only on its way out of the kernel. So for any signal
//! that does not end the run, the write returns, is restarted by the kernel, and waits again.

use crate::sys::{
    self, signal,
    thread::{self, Thread},
    Net, PollMode, SECOND,
};
use core::sync::atomic::{AtomicBool, AtomicI32, Ordering::Relaxed};
use kernel::{
    error::to_result,
    prelude::*,
    sync::{aref::ARef, Arc},
    task::Task,
};

/// How long an interrupted write, or `stop`, waits for the run to end.
pub(super) const STOP_TIMEOUT: u64 = 15 * SECOND;
/// The time between two polls, in a wait that has no wake-up.
pub(super) const POLL_MS: u32 = 20;

/// What a write's thread knows of the process that made it.
pub(super) struct Writer {
    /// Its network namespace.
    pub(super) net: Arc<Net>,
    task: ARef<Task>,
    interrupted: AtomicBool,
    /// What the write is to return. The end of the thread orders the accesses.
    errno: AtomicI32,
}

impl Writer {
    /// Describes the calling process.
    pub(super) fn current() -> Result<Arc<Self>> {
        let writer = Self {
            net: Arc::new(Net::current(), GFP_KERNEL)?,
            task: thread::current(),
            interrupted: AtomicBool::new(false),
            errno: AtomicI32::new(0),
        };
        Ok(Arc::new(writer, GFP_KERNEL)?)
    }

    /// Tells whether the process has been sent a signal that ends the run.
    ///
    /// Any thread may ask, since the process may be stopped and unable to look for itself.
    pub(super) fn is_interrupted(&self) -> bool {
        // The signal is no longer pending once it has been handled.
        if signal::is_interrupted(&self.task) {
            self.interrupted.store(true, Relaxed);
        }
        self.interrupted.load(Relaxed)
    }
}

/// A write that is being carried out. Dropping this leaves it running.
pub(super) struct Execution {
    writer: Arc<Writer>,
    thread: Thread,
}

impl Execution {
    /// Starts a thread that does `work` for `writer`.
    pub(super) fn start(
        writer: Arc<Writer>,
        work: impl FnOnce() -> Result + Send + 'static,
    ) -> Result<Self> {
        let shared = writer.clone();
        let thread = Thread::spawn(c"rdmastress", move || {
            let errno = work().map_or_else(Error::to_errno, |()| 0);
            shared.errno.store(errno, Relaxed);
        })?;
        Ok(Self { writer, thread })
    }

    /// Tells whether the calling task is the writer.
    pub(super) fn is_of_caller(&self) -> bool {
        *self.writer.task == *thread::current()
    }

    /// Waits for the result. Returns `None` if the caller has to handle a signal first.
    pub(super) fn wait(&self) -> Option<Result> {
        while !self.thread.wait(1000) {
            if self.writer.is_interrupted() {
                return Some(self.wait_for_clean_up());
            }
            if current!().signal_pending() {
                return None;
            }
        }
        Some(self.result())
    }

    /// Waits in a close, which cannot be restarted. If the caller is to be stopped or frozen, the
    /// run goes on without it.
    pub(super) fn wait_in_close(&self) {
        let mut dropped = None;
        if thread::is_exiting(&self.writer.task) {
            // An exiting process drops all signals. Unless they are recorded, nothing could end
            // the wait.
            let Ok(record) = signal::DroppedSignals::record() else {
                return;
            };
            dropped = Some(record);
        }
        while !self.thread.is_done() && !signal::must_stop() {
            if dropped
                .as_ref()
                .is_some_and(signal::DroppedSignals::has_interrupt)
            {
                self.writer.interrupted.store(true, Relaxed);
            }
            if self.writer.is_interrupted() {
                let _ = self.wait_for_clean_up();
                return;
            }
            sys::sleep_freezable(POLL_MS);
        }
    }

    /// Gives an interrupted run time to destroy its objects, so that the next one can start.
    fn wait_for_clean_up(&self) -> Result {
        let is_done = |_| {
            // `PollMode::SleepMs` would keep the process from being frozen.
            if !self.thread.is_done() {
                sys::sleep_freezable(POLL_MS);
            }
            Ok::<_, Error>(self.thread.is_done())
        };
        if !sys::wait_until(
            &|| Ok(()),
            STOP_TIMEOUT,
            PollMode::BlockingMs(POLL_MS),
            is_done,
        )? {
            return Err(EINTR);
        }
        self.result()
    }

    fn result(&self) -> Result {
        to_result(self.writer.errno.load(Relaxed))
    }
}
