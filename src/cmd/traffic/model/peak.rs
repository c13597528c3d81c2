// SPDX-License-Identifier: GPL-2.0

//! Peak bandwidth as perftest defines it: the best rate of any run of consecutive messages, from
//! the post of the first to the completion of the last.
//!
//! perftest keeps every timestamp and tries all pairs. Plotted as time over message number, the best
//! run starts on the upper convex hull of the posts. Keeping only that hull gives the same result in
//! amortised constant time for each message.

use kernel::prelude::*;

/// The most posts that are kept. The hull grows only for as long as the rate keeps rising, and then
/// its oldest posts, which begin the slowest runs, are dropped.
const CAPACITY: usize = 256;

/// How many messages had been posted or completed by a time.
#[derive(Clone, Copy, Default)]
struct Point {
    messages: u64,
    nanos: u64,
}

impl Point {
    /// Returns the messages and the time from `start` to this point.
    fn since(self, start: Self) -> Self {
        Self {
            messages: self.messages.saturating_sub(start.messages),
            nanos: self.nanos.saturating_sub(start.nanos),
        }
    }

    /// Compares the rates of two results of [`Self::since`].
    fn is_faster_than(self, other: Self) -> bool {
        // The product of two 64-bit numbers cannot wrap.
        let product = |left: u64, right: u64| u128::from(left).wrapping_mul(right.into());
        product(self.messages, other.nanos) > product(other.messages, self.nanos)
    }
}

/// Finds the fastest run among messages that complete in the order of their posts.
pub(crate) struct PeakRate {
    /// A ring that holds the hull, from `first` up to `end`.
    hull: KVVec<Point>,
    first: usize,
    end: usize,
    completed: u64,
    best: Option<Point>,
}

impl PeakRate {
    /// Allocates all the memory that it needs.
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            hull: KVVec::from_elem(Point::default(), CAPACITY, GFP_KERNEL)?,
            first: 0,
            end: 0,
            completed: 0,
            best: None,
        })
    }

    /// Forgets all messages.
    pub(crate) fn reset(&mut self) {
        self.first = 0;
        self.end = 0;
        self.completed = 0;
        self.best = None;
    }

    fn post(&self, position: usize) -> Point {
        let post = self.hull.get(position % CAPACITY);
        post.copied().unwrap_or_default()
    }

    /// Adds a post to the hull, and removes those that it hides.
    fn push(&mut self, post: Point) {
        while self.end - self.first >= 2 {
            let previous = self.post(self.end - 2);
            let last = self.post(self.end - 1);
            if post.since(last).is_faster_than(last.since(previous)) {
                break;
            }
            self.end -= 1;
        }
        if self.end - self.first == CAPACITY {
            self.first += 1;
        }
        if let Some(slot) = self.hull.get_mut(self.end % CAPACITY) {
            *slot = post;
        }
        self.end += 1;
    }

    /// Counts the next message, with the times of its post and its completion.
    pub(crate) fn add(&mut self, posted: u64, completed: u64) {
        self.push(Point {
            messages: self.completed,
            nanos: posted,
        });
        self.completed += 1;
        let completion = Point {
            messages: self.completed,
            nanos: completed,
        };
        // If a later post gives a faster run now, the earlier one cannot begin the best run of all.
        let mut run = completion.since(self.post(self.first));
        while self.end - self.first >= 2 {
            let shorter = completion.since(self.post(self.first + 1));
            if !shorter.is_faster_than(run) {
                break;
            }
            run = shorter;
            self.first += 1;
        }
        // A clock that is too coarse to time a run says nothing about its rate.
        if run.nanos > 0 && self.best.is_none_or(|best| run.is_faster_than(best)) {
            self.best = Some(run);
        }
    }

    /// Returns the messages and the nanoseconds of the fastest run so far.
    pub(crate) fn best(&self) -> Option<(u64, u64)> {
        self.best.map(|run| (run.messages, run.nanos))
    }
}
