// SPDX-License-Identifier: GPL-2.0

//! Carries each `mark` from its writer to the worker of a track, and the answer back.

use crate::sys::Completion;
use core::sync::atomic::{
    AtomicBool, AtomicU64,
    Ordering::{Acquire, Relaxed, Release},
};
use kernel::{prelude::*, sync::Arc};

/// What the writer of a mark is told.
#[derive(Clone, Copy)]
pub(crate) struct MarkAnswer {
    /// Whether the verdict is settled.
    pub(crate) is_settled: bool,
    /// Whether a failure was injected into the repetition.
    pub(crate) was_injected: bool,
}

/// The marks of one track. They are numbered from 1, and answered in that order.
pub(crate) struct Marks {
    requested: AtomicU64,
    answered: AtomicU64,
    /// Whether the workload has failed, as the latest request says.
    has_failed: AtomicBool,
    /// The latest [`MarkAnswer`].
    is_settled: AtomicBool,
    was_injected: AtomicBool,
    /// Whether the mark that is being handled has ended the track.
    is_last: AtomicBool,
    is_closed: AtomicBool,
    has_request: Arc<Completion>,
    has_answer: Arc<Completion>,
}

impl Marks {
    /// Creates the state for a track that has had no mark.
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            requested: AtomicU64::new(0),
            answered: AtomicU64::new(0),
            has_failed: AtomicBool::new(false),
            is_settled: AtomicBool::new(false),
            was_injected: AtomicBool::new(false),
            is_last: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            has_request: Completion::new()?,
            has_answer: Completion::new()?,
        })
    }

    /// Asks for a mark after a repetition that `has_failed` or not, and returns its number.
    pub(crate) fn request(&self, has_failed: bool) -> u64 {
        self.has_failed.store(has_failed, Relaxed);
        let number = self.requested.fetch_add(1, Release) + 1;
        self.has_request.complete();
        number
    }

    /// Waits up to `millis` for the answer to mark `number`.
    ///
    /// Fails with `ENOENT` if the track has ended without taking the mark.
    pub(crate) fn wait_for_answer(&self, number: u64, millis: u32) -> Result<Option<MarkAnswer>> {
        if self.answered.load(Relaxed) < number {
            self.has_answer.wait(millis);
        }
        // This is read first, since the last answer comes before it is set.
        let is_closed = self.is_closed.load(Acquire);
        if self.answered.load(Acquire) >= number {
            Ok(Some(MarkAnswer {
                is_settled: self.is_settled.load(Relaxed),
                was_injected: self.was_injected.load(Relaxed),
            }))
        } else if is_closed {
            Err(ENOENT)
        } else {
            Ok(None)
        }
    }

    /// For the worker, waits up to `millis` for a mark that has no answer yet.
    pub(crate) fn wait(&self, millis: u32) -> bool {
        let has_request = || self.requested.load(Acquire) > self.answered.load(Relaxed);
        has_request() || self.has_request.wait(millis) && has_request()
    }

    /// Tells whether the latest mark says that its repetition has failed.
    pub(crate) fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }

    /// Answers the oldest mark. If it `is_last`, that waits for [`Self::close`], so that its writer
    /// finds the track over.
    pub(crate) fn answer(&self, answer: MarkAnswer, is_last: bool) {
        self.is_settled.store(answer.is_settled, Relaxed);
        self.was_injected.store(answer.was_injected, Relaxed);
        if is_last {
            self.is_last.store(true, Relaxed);
        } else {
            self.send_answer();
        }
    }

    fn send_answer(&self) {
        self.answered.fetch_add(1, Release);
        self.has_answer.complete();
    }

    /// Notes that the track takes no more marks.
    pub(crate) fn close(&self) {
        if self.is_last.swap(false, Relaxed) {
            self.send_answer();
        }
        self.is_closed.store(true, Release);
        self.has_answer.complete_all();
    }
}
