// SPDX-License-Identifier: GPL-2.0

//! The books of one side of a `bw`, and its figures.

use super::{
    params::{Bw, Op},
    peak::Peak,
    Failure, Fault, Role, RECEIVE,
};
use crate::{
    ib::types::{Completion, Status},
    report::{latency::Latency, record, Fraction, Record},
};
use core::ops::Range;
use kernel::prelude::*;

/// Picoseconds in 1,000 seconds, which is the period of a rate.
const PERIOD: u64 = 1_000_000_000_000_000;

/// Returns the rate of `messages` in `nanos`.
fn rate(messages: u64, nanos: u64) -> u64 {
    let picos = nanos.saturating_mul(1000).checked_div(messages);
    picos.map_or(0, |each| PERIOD / each.max(1))
}

/// How fast one side sent the messages of one size.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Timing {
    /// From the first post to the last completion.
    pub(crate) nanos: u64,
    /// The best rate, in messages in 1,000 seconds.
    pub(crate) peak: u64,
}

/// A work queue, whose requests are numbered from 0 and complete in order.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Queue {
    /// Requests posted.
    pub(crate) posted: u64,
    /// Those that completed well.
    pub(crate) completed: u64,
    /// Completions of any other sort.
    pub(crate) failed: u64,
}

impl Queue {
    /// Returns how many requests have had no completion.
    pub(crate) fn outstanding(&self) -> u64 {
        (self.posted - self.completed).saturating_sub(self.failed)
    }

    fn check(&self, completion: &Completion) -> Result<(), Fault> {
        match completion.id & !RECEIVE {
            _ if completion.status != Status::SUCCESS => Err(Fault::Failed),
            number if number >= self.posted => Err(Fault::Stray),
            number if number < self.completed => Err(Fault::Duplicate),
            number if number > self.completed => Err(Fault::Skipped(number - self.completed)),
            _ => Ok(()),
        }
    }
}

/// The state of one pass.
pub(crate) struct Stream {
    params: Bw,
    /// The send queue.
    pub(crate) sends: Queue,
    /// The receive queue.
    pub(crate) receives: Queue,
    /// How many messages are to arrive in all.
    incoming: u64,
    /// The index of the size that is arriving, and the number of the first message after it.
    arriving: (usize, u64),
    /// The numbers of the sends of the present size.
    leaving: Range<u64>,
    /// When each outstanding send was posted.
    times: KVVec<u64>,
    began: u64,
    /// When the latest send completed.
    ended: u64,
    peak: Peak,
}

impl Stream {
    /// Opens the books.
    pub(crate) fn new(params: Bw, role: Role) -> Result<Self> {
        let receiving = params.op == Op::Send && params.is_target(role);
        let all: u64 = params.sizes().map(|(_, iters)| u64::from(iters)).sum();
        Ok(Self {
            params,
            sends: Queue::default(),
            receives: Queue::default(),
            incoming: if receiving { all } else { 0 },
            arriving: (0, params.nth_size(0).map_or(0, |(_, iters)| iters.into())),
            leaving: 0..0,
            times: KVVec::from_elem(0, params.tx_depth as usize, GFP_KERNEL)?,
            began: 0,
            ended: 0,
            peak: Peak::new()?,
        })
    }

    /// Starts on the next size, of which there are `messages` to send.
    pub(crate) fn begin(&mut self, messages: u32) {
        self.leaving = self.sends.posted..self.sends.posted + u64::from(messages);
        self.peak.reset();
    }

    /// Returns the identifiers of the sends to post `now`, and counts them as posted.
    ///
    /// The peer has room for the first `credit` messages of the pass.
    pub(crate) fn next_sends(&mut self, credit: u64, now: u64) -> Range<u64> {
        let (first, depth) = (self.sends.posted, u64::from(self.params.tx_depth));
        let end = (self.sends.completed + depth)
            .min(self.leaving.end)
            .min(credit)
            .max(first);
        for number in first..end {
            if let Some(time) = self.times.get_mut((number % depth) as usize) {
                *time = now;
            }
        }
        if first == self.leaving.start {
            self.began = now;
        }
        self.sends.posted = end;
        first..end
    }

    /// Returns the identifiers of the receives that fill the queue, and counts them as posted.
    pub(crate) fn next_receives(&mut self) -> Range<u64> {
        let first = self.receives.posted;
        self.receives.posted = self.receives.completed + u64::from(self.params.receives());
        RECEIVE + first..RECEIVE + self.receives.posted
    }

    /// Counts a completion that was polled by `now`. Returns its latency, if it is of a send.
    pub(crate) fn complete(
        &mut self,
        completion: Completion,
        now: u64,
    ) -> Result<Option<u64>, Failure> {
        let result = match completion.is_receive() {
            true => self.received(&completion).map(|()| None),
            false => self.sends.check(&completion).map(|()| Some(self.sent(now))),
        };
        result.map_err(|fault| {
            let queue = match completion.is_receive() {
                true => &mut self.receives,
                false => &mut self.sends,
            };
            queue.failed += 1;
            Failure {
                fault,
                completion,
                posted: queue.posted,
                completed: queue.completed,
            }
        })
    }

    fn received(&mut self, completion: &Completion) -> Result<(), Fault> {
        self.receives.check(completion)?;
        if !self.is_expecting() {
            return Err(Fault::Extra);
        }
        let (index, end) = &mut self.arriving;
        if self.receives.completed == *end {
            *index += 1;
            *end += self
                .params
                .nth_size(*index)
                .map_or(0, |(_, iters)| u64::from(iters));
        }
        let size = self.params.nth_size(*index).map_or(0, |(size, _)| size);
        if completion.bytes != size {
            return Err(Fault::Length(size));
        }
        self.receives.completed += 1;
        Ok(())
    }

    fn sent(&mut self, now: u64) -> u64 {
        let number = self.sends.completed;
        let posted = self
            .times
            .get((number % u64::from(self.params.tx_depth)) as usize);
        let posted = posted.copied().unwrap_or(now);
        self.sends.completed += 1;
        self.peak.add(posted, now);
        self.ended = now;
        now.saturating_sub(posted)
    }

    /// Returns the timing of the present size, once all its sends have completed.
    pub(crate) fn timing(&self) -> Option<Timing> {
        (self.sends.completed == self.leaving.end).then(|| Timing {
            nanos: self.ended.saturating_sub(self.began),
            peak: self
                .peak
                .best()
                .map_or(0, |(messages, nanos)| rate(messages, nanos)),
        })
    }

    /// Tells whether messages are still to arrive.
    pub(crate) fn is_expecting(&self) -> bool {
        self.receives.completed < self.incoming
    }
}

/// Times how long neither side has got any further.
#[derive(Default)]
pub(crate) struct Headway {
    most: [u64; 2],
    idle: u32,
}

impl Headway {
    /// Counts a tick, at which the sides claim `counts`. Returns the ticks since one was a record.
    pub(crate) fn tick(&mut self, counts: [u64; 2]) -> u32 {
        self.idle = self.idle.saturating_add(1);
        for (most, count) in self.most.iter_mut().zip(counts) {
            if count > *most {
                (*most, self.idle) = (count, 0);
            }
        }
        self.idle
    }
}

/// The figures of one size, over all passes.
pub(crate) struct Row {
    size: u32,
    iters: u32,
    /// For each direction, the messages and their timing.
    flows: [(u64, Timing); 2],
    /// From post to completion, for this side's sends.
    pub(crate) latency: Latency,
}

impl Row {
    /// Creates the row for `iters` messages of `size` in each pass.
    pub(crate) fn new((size, iters): (u32, u32)) -> Result<Self> {
        Ok(Self {
            size,
            iters,
            flows: Default::default(),
            latency: Latency::new()?,
        })
    }

    /// Adds one pass of this side's sends, and of the peer's.
    pub(crate) fn add(&mut self, timings: [Option<Timing>; 2]) {
        for ((messages, sum), timing) in self.flows.iter_mut().zip(timings) {
            if let Some(timing) = timing {
                *messages += u64::from(self.iters);
                sum.nanos = sum.nanos.saturating_add(timing.nanos);
                sum.peak = sum.peak.max(timing.peak);
            }
        }
    }

    fn sum(&self, of: impl Fn(u64, Timing) -> u64) -> u64 {
        let rates = self
            .flows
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

    /// Returns the size, and the average bandwidth of both directions together in MiB/s.
    pub(crate) fn average(&self) -> (u32, Fraction) {
        let average = self.sum(|messages, it| rate(messages, it.nanos));
        (self.size, self.mib_per_second(average))
    }

    /// Returns the row for a report.
    pub(crate) fn record(&self) -> Result<Record> {
        let peak = self.sum(|messages, it| it.peak.max(rate(messages, it.nanos)));
        let micros = |percent| {
            self.latency
                .percentile(percent)
                .map(|it| Fraction(it, 1000))
        };
        record! {
            "bytes": self.size,
            "iterations": self.iters,
            "peak_mib_s": self.mib_per_second(peak),
            "average_mib_s": self.average().1,
            "mpps": Fraction(self.sum(|messages, it| rate(messages, it.nanos)), 1_000_000_000),
            "median_us": micros(50),
            "p99_us": micros(99),
            "max_us": micros(100),
        }
    }
}
