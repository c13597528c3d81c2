// SPDX-License-Identifier: GPL-2.0

//! Carries each `mark` from its writer to the worker of a track, and the answer back.

use crate::sys::Completion;
use core::sync::atomic::{
    AtomicBool, AtomicU64,
    Ordering::{Acquire, Relaxed, Release},
};
use kernel::{prelude::*, sync::Arc};

/// The marks of one track. They are numbered from 1, and answered in that order.
pub(crate) struct Marks {
    requested: AtomicU64,
    answered: AtomicU64,
    /// Whether the verdict was settled at the latest answer.
    is_settled: AtomicBool,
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
            is_settled: AtomicBool::new(false),
            is_last: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            has_request: Completion::new()?,
            has_answer: Completion::new()?,
        })
    }

    /// Asks for a mark, and returns its number.
    pub(crate) fn request(&self) -> u64 {
        let number = self.requested.fetch_add(1, Relaxed) + 1;
        self.has_request.complete();
        number
    }

    /// Waits up to `millis` for the answer to mark `number`: whether the verdict is settled.
    ///
    /// Fails with `ENOENT` if the track has ended without taking the mark.
    pub(crate) fn wait_for_answer(&self, number: u64, millis: u32) -> Result<Option<bool>> {
        if self.answered.load(Relaxed) < number {
            self.has_answer.wait(millis);
        }
        // This is read first, since the last answer comes before it is set.
        let is_closed = self.is_closed.load(Acquire);
        if self.answered.load(Acquire) >= number {
            Ok(Some(self.is_settled.load(Relaxed)))
        } else if is_closed {
            Err(ENOENT)
        } else {
            Ok(None)
        }
    }

    /// For the worker, waits up to `millis` for a mark that has no answer yet.
    pub(crate) fn wait(&self, millis: u32) -> bool {
        let has_request = || self.requested.load(Relaxed) > self.answered.load(Relaxed);
        has_request() || self.has_request.wait(millis) && has_request()
    }

    /// Answers the oldest mark.
    pub(crate) fn answer(&self, is_settled: bool) {
        self.is_settled.store(is_settled, Relaxed);
        self.answered.fetch_add(1, Release);
        self.has_answer.complete();
    }

    /// Has [`Self::close`] answer the oldest mark, so that its writer finds the track over.
    pub(crate) fn answer_when_closed(&self) {
        self.is_last.store(true, Relaxed);
    }

    /// Notes that the track takes no more marks.
    pub(crate) fn close(&self) {
        if self.is_last.swap(false, Relaxed) {
            self.answer(true);
        }
        self.is_closed.store(true, Release);
        self.has_answer.complete_all();
    }
}
