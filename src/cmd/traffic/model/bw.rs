// SPDX-License-Identifier: GPL-2.0

//! The state of one side of a `bw`, and its statistics.

use super::{
    params::Bw, peak::PeakRate, ready_queue::ReadyQueue, BadCompletion, CompletionFault, Role,
    RECEIVE_FLAG,
};
use crate::{
    ib::types::{Completion, Status},
    report::{latency::Latency, record, Fraction, Record},
};
use core::ops::Range;
use kernel::prelude::*;

/// A rate is in messages per 1,000 seconds, which is this many picoseconds.
const RATE_PERIOD_PICOS: u64 = 1_000_000_000_000_000;

/// The bits of an identifier that number the requests of a queue. The index of its QP is above them.
const NUMBER_BITS: u32 = 42;

/// Returns the index of the QP that a request is for, and its number in its queue.
pub(crate) fn split_id(id: u64) -> (u32, u64) {
    let id = id & !RECEIVE_FLAG;
    ((id >> NUMBER_BITS) as u32, id % (1 << NUMBER_BITS))
}

/// Returns the identifiers of the requests `numbers` of a QP. `flag` tells receives from sends.
fn ids(flag: u64, qp: u32, numbers: Range<u64>) -> Range<u64> {
    let first = flag | u64::from(qp) << NUMBER_BITS;
    first + numbers.start..first + numbers.end
}

/// Returns the rate of `messages` in `nanos`.
fn rate(messages: u64, nanos: u64) -> u64 {
    let picos = nanos.saturating_mul(1000).checked_div(messages);
    picos.map_or(0, |each| RATE_PERIOD_PICOS / each.max(1))
}

/// How fast one side sent the messages of one size.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Timing {
    /// How many there were, over all QPs.
    pub(crate) messages: u64,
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
        match split_id(completion.id).1 {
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

/// How far one QP has got.
#[derive(Clone, Copy, Default)]
pub(crate) struct QpCounts {
    /// The send queue.
    pub(crate) sends: QueueCounts,
    /// The receive queue.
    pub(crate) receives: QueueCounts,
    /// The index of the size that is arriving.
    arriving_index: usize,
    /// The number of the first message after that size.
    arriving_end: u64,
}

/// The state of one pass.
pub(crate) struct BwState {
    params: Bw,
    qps: KVVec<QpCounts>,
    /// The sums over all send queues.
    pub(crate) sends: QueueCounts,
    /// The sums over all receive queues.
    pub(crate) receives: QueueCounts,
    may_send: ReadyQueue,
    may_receive: ReadyQueue,
    /// The most messages outstanding over all QPs.
    burst: u64,
    /// Each QP of the peer has room for this many messages from the start of the pass.
    credit: u64,
    /// How many messages are to arrive in all. With a duration, that is known only at its end.
    expected_messages: u64,
    /// The number at which each QP stops sending the present size.
    qp_end: u64,
    /// The sends of the present size, as counted over all QPs.
    size_sends: Range<u64>,
    /// When each outstanding send was posted, by its QP and its number.
    post_times: KVVec<u64>,
    /// The same times in the order of the posts. Like perftest, the peak pairs those with the
    /// completions in their order, whichever QP each is of.
    ordered_post_times: KVVec<u64>,
    /// When the first send of the present size was posted.
    first_post: u64,
    /// When the latest send completed.
    last_completion: u64,
    peak: PeakRate,
}

impl BwState {
    /// Creates the state for the start of a pass.
    pub(crate) fn new(params: Bw, role: Role, burst: u32) -> Result<Self> {
        let per_qp: u64 = params.sizes().map(|(_, iters)| u64::from(iters)).sum();
        let (expected_messages, arriving_end) = match (params.duration, params.nth_size(0)) {
            _ if params.receives() == 0 || !params.is_target(role) => (0, 0),
            (None, Some((_, iters))) => (per_qp * u64::from(params.qps), iters.into()),
            _ => (u64::MAX, u64::MAX),
        };
        let counts = QpCounts {
            arriving_end,
            ..QpCounts::default()
        };
        let outstanding = params.qps as usize * params.tx_depth as usize;
        Ok(Self {
            params,
            qps: KVVec::from_elem(counts, params.qps as usize, GFP_KERNEL)?,
            sends: QueueCounts::default(),
            receives: QueueCounts::default(),
            may_send: ReadyQueue::new(params.qps)?,
            may_receive: ReadyQueue::new(params.qps)?,
            burst: burst.into(),
            credit: u64::MAX,
            expected_messages,
            qp_end: 0,
            size_sends: 0..0,
            post_times: KVVec::from_elem(0, outstanding, GFP_KERNEL)?,
            ordered_post_times: KVVec::from_elem(0, outstanding, GFP_KERNEL)?,
            first_post: 0,
            last_completion: 0,
            peak: PeakRate::new()?,
        })
    }

    /// Starts on the next size, of which each QP has `messages` to send, unless there is a duration.
    pub(crate) fn begin(&mut self, messages: u32) {
        let first = self.sends.posted;
        if self.params.duration.is_some() {
            self.qp_end = 1 << NUMBER_BITS;
            self.size_sends = first..u64::MAX;
        } else {
            self.qp_end += u64::from(messages);
            self.size_sends = first..first + u64::from(messages) * u64::from(self.params.qps);
        }
        self.peak.reset();
        (0..self.params.qps).for_each(|qp| self.may_send.push(qp));
    }

    /// Lets each QP send the first `credit` messages of the pass. At first there is no limit.
    pub(crate) fn set_credit(&mut self, credit: u64) {
        if core::mem::replace(&mut self.credit, credit) < credit {
            (0..self.params.qps).for_each(|qp| self.may_send.push(qp));
        }
    }

    /// Returns the credit for the peer, if that is at least a quarter of the depth above `last`.
    pub(crate) fn next_credit(&self, last: u64) -> Option<u64> {
        let wanted = last + u64::from(self.params.receives().div_ceil(4));
        // The sum shows most cases without a look at each QP.
        if self.receives.posted < wanted.saturating_mul(self.params.qps.into()) {
            return None;
        }
        let credit = self.qps.iter().map(|qp| qp.receives.posted).min();
        credit.filter(|&credit| credit >= wanted)
    }

    fn is_time_up(&self, now: u64) -> bool {
        let has_begun = self.sends.posted > self.size_sends.start;
        let seconds = now.saturating_sub(self.first_post) / 1_000_000_000;
        let duration = self.params.duration;
        duration.is_some_and(|duration| has_begun && seconds >= duration.into())
    }

    /// Returns the identifiers of sends to post `now` on one QP, and counts them as posted.
    pub(crate) fn next_sends(&mut self, now: u64) -> Option<Range<u64>> {
        if self.is_time_up(now) {
            self.size_sends.end = self.sends.posted;
        }
        let outstanding = self.sends.posted - self.sends.completed;
        let room = self.burst.saturating_sub(outstanding);
        if room == 0 || self.sends.posted == self.size_sends.end {
            return None;
        }
        let depth = u64::from(self.params.tx_depth);
        let (qp, numbers) = loop {
            let qp = self.may_send.pop()?;
            let sends = &mut self.qps.get_mut(qp as usize)?.sends;
            let first = sends.posted;
            let end = (sends.completed + depth).min(first + room);
            let end = end.min(self.qp_end).min(self.credit);
            if first < end {
                sends.posted = end;
                break (qp, first..end);
            }
        };

        if self.sends.posted == self.size_sends.start {
            self.first_post = now;
        }
        for number in numbers.clone() {
            let [by_qp, in_order] = self.time_indices(qp, number, self.sends.posted);
            *self.post_times.get_mut(by_qp)? = now;
            *self.ordered_post_times.get_mut(in_order)? = now;
            self.sends.posted += 1;
        }
        Some(ids(0, qp, numbers))
    }

    /// Returns where the two times of a send are kept. It is the `ordinal`th over all QPs.
    fn time_indices(&self, qp: u32, number: u64, ordinal: u64) -> [usize; 2] {
        let depth = u64::from(self.params.tx_depth).max(1);
        let all = (depth * u64::from(self.params.qps)).max(1);
        let by_qp = u64::from(qp) * depth + number % depth;
        [by_qp, ordinal % all].map(|index| index as usize)
    }

    /// Returns the identifiers of the receives that fill the queue of `qp`, and counts them as posted.
    pub(crate) fn fill_receives(&mut self, qp: u32) -> Option<Range<u64>> {
        let receives = &mut self.qps.get_mut(qp as usize)?.receives;
        let first = receives.posted;
        receives.posted = receives.completed + u64::from(self.params.receives());
        self.receives.posted += receives.posted - first;
        Some(ids(RECEIVE_FLAG, qp, first..receives.posted))
    }

    /// Like [`Self::fill_receives`], for the next QP on which one has completed.
    pub(crate) fn next_receives(&mut self) -> Option<Range<u64>> {
        let qp = self.may_receive.pop()?;
        self.fill_receives(qp)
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
            self.count_send(&completion, now).map(Some)
        };
        result.map_err(|fault| self.count_failure(fault, completion))
    }

    #[cold]
    fn count_failure(&mut self, fault: CompletionFault, completion: Completion) -> BadCompletion {
        let counts = self.qps.get_mut(split_id(completion.id).0 as usize);
        let (sum, own) = if completion.is_receive() {
            (&mut self.receives, counts.map(|qp| &mut qp.receives))
        } else {
            (&mut self.sends, counts.map(|qp| &mut qp.sends))
        };
        sum.failed += 1;
        if let Some(own) = own {
            own.failed += 1;
        }
        self.failure(fault, completion)
    }

    /// Adds the present counts of its queue to the `fault` of a completion.
    pub(crate) fn failure(&self, fault: CompletionFault, completion: Completion) -> BadCompletion {
        let counts = self.qps.get(split_id(completion.id).0 as usize);
        let queue = if completion.is_receive() {
            counts.map_or(self.receives, |qp| qp.receives)
        } else {
            counts.map_or(self.sends, |qp| qp.sends)
        };
        BadCompletion {
            fault,
            completion,
            posted: queue.posted,
            completed: queue.completed,
        }
    }

    /// Returns the fault of a completion whose identifier names no QP.
    fn unknown_qp(completion: &Completion) -> CompletionFault {
        match completion.status {
            Status::SUCCESS => CompletionFault::Stray,
            _ => CompletionFault::Failed,
        }
    }

    fn count_receive(&mut self, completion: &Completion) -> Result<(), CompletionFault> {
        let is_expecting = self.is_expecting();
        let (index, _) = split_id(completion.id);
        let qp = self.qps.get_mut(index as usize);
        let qp = qp.ok_or_else(|| Self::unknown_qp(completion))?;
        qp.receives.check(completion)?;
        if !is_expecting {
            return Err(CompletionFault::Extra);
        }
        if qp.receives.completed == qp.arriving_end {
            let next = self.params.nth_size(qp.arriving_index + 1);
            let (_, iters) = next.ok_or(CompletionFault::Extra)?;
            qp.arriving_index += 1;
            qp.arriving_end += u64::from(iters);
        }
        let arriving = self.params.nth_size(qp.arriving_index);
        let arriving = arriving.filter(|_| !self.params.notifies());
        let size = arriving.map_or(0, |(size, _)| size);
        if completion.bytes != size {
            return Err(CompletionFault::Length(size));
        }
        qp.receives.completed += 1;
        self.receives.completed += 1;
        self.may_receive.push(index);
        Ok(())
    }

    /// Returns the size of the message that the latest receive of `qp` stands for.
    pub(crate) fn arrived_size(&self, qp: u32) -> Option<u32> {
        let index = self.qps.get(qp as usize)?.arriving_index;
        self.params.nth_size(index).map(|(size, _)| size)
    }

    /// Counts the oldest outstanding send of a QP as completed, and returns its latency.
    fn count_send(&mut self, completion: &Completion, now: u64) -> Result<u64, CompletionFault> {
        let (index, number) = split_id(completion.id);
        let qp = self.qps.get_mut(index as usize);
        let qp = qp.ok_or_else(|| Self::unknown_qp(completion))?;
        qp.sends.check(completion)?;
        qp.sends.completed += 1;
        self.may_send.push(index);

        let [by_qp, in_order] = self.time_indices(index, number, self.sends.completed);
        self.sends.completed += 1;
        let posted = self.ordered_post_times.get(in_order);
        self.peak.add(posted.copied().unwrap_or(now), now);
        self.last_completion = now;
        let posted = self.post_times.get(by_qp).copied().unwrap_or(now);
        Ok(now.saturating_sub(posted))
    }

    /// Returns the timing of the present size, once all its sends have completed.
    pub(crate) fn timing(&self) -> Option<Timing> {
        (self.sends.completed == self.size_sends.end).then(|| Timing {
            messages: self.size_sends.end - self.size_sends.start,
            nanos: self.last_completion.saturating_sub(self.first_post),
            peak: self
                .peak
                .best()
                .map_or(0, |(messages, nanos)| rate(messages, nanos)),
        })
    }

    /// Notes how many messages the peer has sent in its duration. Fails if more have arrived.
    pub(crate) fn expect(&mut self, messages: u64) -> Result<(), BadCompletion> {
        if self.expected_messages == u64::MAX {
            self.expected_messages = messages;
        }
        if self.receives.completed <= self.expected_messages {
            return Ok(());
        }
        // Which message was one too many cannot be told, so this names no QP.
        let completion = Completion {
            id: u64::MAX,
            ..Completion::default()
        };
        Err(self.failure(CompletionFault::Extra, completion))
    }

    /// Tells whether messages are still to arrive.
    pub(crate) fn is_expecting(&self) -> bool {
        self.receives.completed < self.expected_messages
    }

    /// Returns the first QP with a send outstanding, or else the one that has received the least.
    pub(crate) fn slowest_qp(&self) -> Option<(u32, QpCounts)> {
        let qps = (0..).zip(self.qps.iter().copied());
        qps.min_by_key(|(_, qp)| (qp.sends.outstanding() == 0, qp.receives.completed))
    }
}

/// The figures of one size, over all passes.
pub(crate) struct SizeStats {
    /// The bytes in a message.
    pub(crate) size: u32,
    qps: u32,
    /// The messages of one QP in one direction, in the latest pass.
    iterations: u64,
    /// For each direction, the messages and their timing.
    directions: [Timing; 2],
    /// From post to completion, for this side's sends.
    pub(crate) latency: Latency,
}

impl SizeStats {
    /// Creates the row for messages of `size` on `qps` QPs.
    pub(crate) fn new(size: u32, qps: u32) -> Result<Self> {
        Ok(Self {
            size,
            qps,
            iterations: 0,
            directions: Default::default(),
            latency: Latency::new()?,
        })
    }

    /// Adds one pass of this side's sends, and of the peer's.
    pub(crate) fn add(&mut self, timings: [Option<Timing>; 2]) {
        for (sum, timing) in self.directions.iter_mut().zip(timings) {
            if let Some(timing) = timing {
                sum.messages = sum.messages.saturating_add(timing.messages);
                sum.nanos = sum.nanos.saturating_add(timing.nanos);
                sum.peak = sum.peak.max(timing.peak);
            }
        }
        if let Some(timing) = timings[0].or(timings[1]) {
            self.iterations = timing.messages / u64::from(self.qps.max(1));
        }
    }

    /// Adds up a figure of both directions.
    fn sum(&self, of: impl Fn(&Timing) -> u64) -> u64 {
        self.directions.iter().map(of).fold(0, u64::saturating_add)
    }

    fn mib_per_second(&self, rate: u64) -> Fraction {
        Fraction(rate.saturating_mul(self.size.into()), 1000 << 20)
    }

    /// Tells whether a pass has been added.
    pub(crate) fn is_measured(&self) -> bool {
        self.sum(|timing| timing.messages) > 0
    }

    /// Returns the average message rate of both directions together.
    fn average_rate(&self) -> u64 {
        self.sum(|timing| rate(timing.messages, timing.nanos))
    }

    /// Returns the average bandwidth of both directions together, in MiB/s.
    pub(crate) fn average(&self) -> Fraction {
        self.mib_per_second(self.average_rate())
    }

    /// Returns the row for a report.
    pub(crate) fn record(&self) -> Result<Record> {
        // The peak is not taken from a run that was too short to time, so it can be the lower one.
        let peak = self.sum(|timing| timing.peak.max(rate(timing.messages, timing.nanos)));
        let bits = self.average_rate().saturating_mul(8 * u64::from(self.size));
        let micros = |percent| {
            self.latency
                .percentile(percent)
                .map(|nanos| Fraction(nanos, 1000))
        };
        record! {
            "bytes": self.size,
            "iterations": self.iterations,
            "peak_mib_s": self.mib_per_second(peak),
            "average_mib_s": self.average(),
            "average_gbit_s": Fraction(bits, 1000 * 1_000_000_000),
            "mpps": Fraction(self.average_rate(), 1_000_000_000),
            "median_us": micros(50),
            "p99_us": micros(99),
            "max_us": micros(100),
        }
    }
}
