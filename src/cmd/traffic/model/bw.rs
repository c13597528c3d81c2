// SPDX-License-Identifier: GPL-2.0

//! The state of one side of a `bw`, and its statistics.

use super::{
    params::{Bw, Op},
    peak::PeakRate,
    BadCompletion, CompletionFault, Role, RECEIVE_FLAG,
};
use crate::{
    ib::types::{Completion, Status},
    report::{latency::Latency, record, Fraction, Record},
};
use core::ops::Range;
use kernel::prelude::*;

/// A rate is in messages per 1,000 seconds, which is this many picoseconds.
const RATE_PERIOD_PICOS: u64 = 1_000_000_000_000_000;

/// Returns the rate of `messages` in `nanos`.
fn rate(messages: u64, nanos: u64) -> u64 {
    let picos = nanos.saturating_mul(1000).checked_div(messages);
    picos.map_or(0, |each| RATE_PERIOD_PICOS / each.max(1))
}

/// How fast one side sent the messages of one size.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Timing {
    /// From the first post to the last completion.
    pub(crate) nanos: u64,
    /// The best rate, in messages in 1,000 seconds.
    pub(crate) peak: u64,
}

/// The counts of a work queue, whose requests are numbered from 0 and complete in order.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct QueueCounts {
    /// Requests posted.
    pub(crate) posted: u64,
    /// Those that completed successfully.
    pub(crate) completed: u64,
    /// Completions that were errors or were otherwise wrong.
    pub(crate) failed: u64,
}

impl QueueCounts {
    /// Returns how many requests have had no completion.
    pub(crate) fn outstanding(&self) -> u64 {
        (self.posted - self.completed).saturating_sub(self.failed)
    }

    fn check(&self, completion: &Completion) -> Result<(), CompletionFault> {
        match completion.id & !RECEIVE_FLAG {
            _ if completion.status != Status::SUCCESS => Err(CompletionFault::Failed),
            number if number >= self.posted => Err(CompletionFault::Stray),
            number if number < self.completed => Err(CompletionFault::Duplicate),
            number if number > self.completed => {
                Err(CompletionFault::Skipped(number - self.completed))
            }
            _ => Ok(()),
        }
    }
}

/// The state of one pass.
pub(crate) struct BwState {
    params: Bw,
    /// The send queue.
    pub(crate) sends: QueueCounts,
    /// The receive queue.
    pub(crate) receives: QueueCounts,
    /// How many messages are to arrive in all.
    expected_messages: u64,
    /// The index of the size that is arriving.
    arriving_index: usize,
    /// The number of the first message after that size.
    arriving_end: u64,
    /// The numbers of the sends of the present size.
    size_sends: Range<u64>,
    /// When each outstanding send was posted.
    post_times: KVVec<u64>,
    /// When the first send of the present size was posted.
    first_post: u64,
    /// When the latest send completed.
    last_completion: u64,
    peak: PeakRate,
}

impl BwState {
    /// Creates the state for the start of a pass.
    pub(crate) fn new(params: Bw, role: Role) -> Result<Self> {
        let receiving = params.op == Op::Send && params.is_target(role);
        let all: u64 = params.sizes().map(|(_, iters)| u64::from(iters)).sum();
        Ok(Self {
            params,
            sends: QueueCounts::default(),
            receives: QueueCounts::default(),
            expected_messages: if receiving { all } else { 0 },
            arriving_index: 0,
            arriving_end: params.nth_size(0).map_or(0, |(_, iters)| iters.into()),
            size_sends: 0..0,
            post_times: KVVec::from_elem(0, params.tx_depth as usize, GFP_KERNEL)?,
            first_post: 0,
            last_completion: 0,
            peak: PeakRate::new()?,
        })
    }

    /// Starts on the next size, of which there are `messages` to send.
    pub(crate) fn begin(&mut self, messages: u32) {
        self.size_sends = self.sends.posted..self.sends.posted + u64::from(messages);
        self.peak.reset();
    }

    /// Returns the identifiers of the sends to post `now`, and counts them as posted.
    ///
    /// The peer has room for the first `credit` messages of the pass.
    pub(crate) fn next_sends(&mut self, credit: u64, now: u64) -> Range<u64> {
        let first = self.sends.posted;
        let depth = u64::from(self.params.tx_depth);
        let end = (self.sends.completed + depth)
            .min(self.size_sends.end)
            .min(credit)
            .max(first);
        for number in first..end {
            if let Some(time) = self.post_times.get_mut((number % depth) as usize) {
                *time = now;
            }
        }
        if first == self.size_sends.start {
            self.first_post = now;
        }
        self.sends.posted = end;
        first..end
    }

    /// Returns the identifiers of the receives that fill the queue, and counts them as posted.
    pub(crate) fn next_receives(&mut self) -> Range<u64> {
        let first = self.receives.posted;
        self.receives.posted = self.receives.completed + u64::from(self.params.receives());
        RECEIVE_FLAG + first..RECEIVE_FLAG + self.receives.posted
    }

    /// Counts a completion that was polled by `now`. Returns its latency, if it is of a send.
    pub(crate) fn complete(
        &mut self,
        completion: Completion,
        now: u64,
    ) -> Result<Option<u64>, BadCompletion> {
        let result = if completion.is_receive() {
            self.count_receive(&completion).map(|()| None)
        } else {
            self.sends
                .check(&completion)
                .map(|()| Some(self.count_send(now)))
        };
        result.map_err(|fault| {
            let queue = if completion.is_receive() {
                &mut self.receives
            } else {
                &mut self.sends
            };
            queue.failed += 1;
            BadCompletion {
                fault,
                completion,
                posted: queue.posted,
                completed: queue.completed,
            }
        })
    }

    fn count_receive(&mut self, completion: &Completion) -> Result<(), CompletionFault> {
        self.receives.check(completion)?;
        if !self.is_expecting() {
            return Err(CompletionFault::Extra);
        }
        if self.receives.completed == self.arriving_end {
            self.arriving_index += 1;
            let next = self.params.nth_size(self.arriving_index);
            self.arriving_end += next.map_or(0, |(_, iters)| u64::from(iters));
        }
        let arriving = self.params.nth_size(self.arriving_index);
        let size = arriving.map_or(0, |(size, _)| size);
        if completion.bytes != size {
            return Err(CompletionFault::Length(size));
        }
        self.receives.completed += 1;
        Ok(())
    }

    /// Counts the oldest outstanding send as completed, and returns its latency.
    fn count_send(&mut self, now: u64) -> u64 {
        let number = self.sends.completed;
        let posted = self
            .post_times
            .get((number % u64::from(self.params.tx_depth)) as usize);
        let posted = posted.copied().unwrap_or(now);
        self.sends.completed += 1;
        self.peak.add(posted, now);
        self.last_completion = now;
        now.saturating_sub(posted)
    }

    /// Returns the timing of the present size, once all its sends have completed.
    pub(crate) fn timing(&self) -> Option<Timing> {
        (self.sends.completed == self.size_sends.end).then(|| Timing {
            nanos: self.last_completion.saturating_sub(self.first_post),
            peak: self
                .peak
                .best()
                .map_or(0, |(messages, nanos)| rate(messages, nanos)),
        })
    }

    /// Tells whether messages are still to arrive.
    pub(crate) fn is_expecting(&self) -> bool {
        self.receives.completed < self.expected_messages
    }
}

/// The figures of one size, over all passes.
pub(crate) struct SizeStats {
    /// The bytes in a message.
    pub(crate) size: u32,
    iters: u32,
    /// For each direction, the messages and their timing.
    directions: [(u64, Timing); 2],
    /// From post to completion, for this side's sends.
    pub(crate) latency: Latency,
}

impl SizeStats {
    /// Creates the row for `iters` messages of `size` in each pass.
    pub(crate) fn new((size, iters): (u32, u32)) -> Result<Self> {
        Ok(Self {
            size,
            iters,
            directions: Default::default(),
            latency: Latency::new()?,
        })
    }

    /// Adds one pass of this side's sends, and of the peer's.
    pub(crate) fn add(&mut self, timings: [Option<Timing>; 2]) {
        for ((messages, sum), timing) in self.directions.iter_mut().zip(timings) {
            if let Some(timing) = timing {
                *messages += u64::from(self.iters);
                sum.nanos = sum.nanos.saturating_add(timing.nanos);
                sum.peak = sum.peak.max(timing.peak);
            }
        }
    }

    /// Adds up a figure of both directions.
    fn sum(&self, of: impl Fn(u64, Timing) -> u64) -> u64 {
        let rates = self
            .directions
            .iter()
            .map(|&(messages, timing)| of(messages, timing));
        rates.fold(0, u64::saturating_add)
    }

    fn mib_per_second(&self, rate: u64) -> Fraction {
        Fraction(rate.saturating_mul(self.size.into()), 1000 << 20)
    }

    /// Tells whether a pass has been added.
    pub(crate) fn is_measured(&self) -> bool {
        self.sum(|messages, _| messages) > 0
    }

    /// Returns the average message rate of both directions together.
    fn average_rate(&self) -> u64 {
        self.sum(|messages, timing| rate(messages, timing.nanos))
    }

    /// Returns the average bandwidth of both directions together, in MiB/s.
    pub(crate) fn average(&self) -> Fraction {
        self.mib_per_second(self.average_rate())
    }

    /// Returns the row for a report.
    pub(crate) fn record(&self) -> Result<Record> {
        // The peak is not taken from a run that was too short to time, so it can be the lower one.
        let peak = self.sum(|messages, timing| timing.peak.max(rate(messages, timing.nanos)));
        let micros = |percent| {
            self.latency
                .percentile(percent)
                .map(|nanos| Fraction(nanos, 1000))
        };
        record! {
            "bytes": self.size,
            "iterations": self.iters,
            "peak_mib_s": self.mib_per_second(peak),
            "average_mib_s": self.average(),
            "mpps": Fraction(self.average_rate(), 1_000_000_000),
            "median_us": micros(50),
            "p99_us": micros(99),
            "max_us": micros(100),
        }
    }
}
