// SPDX-License-Identifier: GPL-2.0

//! The requests of one race, which any thread may post or see complete.

use super::Totals;
use crate::{
    cmd::check::{
        contract::{End, Opcode, Rule, Violation, WrSpec},
        loopback::{TrialError, TrialResult},
    },
    drivers::Symptom,
    ib::{
        types::{Completion, Status},
        Cq, WcBatch, WorkRequest,
    },
    run::Worker,
    sys::PollMode,
    util::text::Named,
};
use core::sync::atomic::{
    AtomicU32, AtomicU8, AtomicUsize,
    Ordering::{Relaxed, SeqCst},
};
use kernel::prelude::*;

/// The most requests in a race, and so the most completions that a CQ can hold.
pub(super) const MAX_REQUESTS: usize = 160;
/// The upper bits of every `wr_id`, so that one which a driver zeroes or truncates is noticed.
const ID_MAGIC: u64 = 0x4ace << 32;

// The states of a request. It is 0 until it is posted.
const PENDING: u8 = 1;
const REFUSED: u8 = 2;
const COMPLETED: u8 = 3;

#[derive(Default)]
struct Request {
    state: AtomicU8,
    /// The number by which the caller knows its work queue.
    queue: AtomicU8,
    opcode: AtomicU8,
    bytes: AtomicU32,
}

impl Request {
    fn spec(&self) -> WrSpec {
        let opcode = Opcode::ALL.get(usize::from(self.opcode.load(SeqCst)));
        WrSpec::new(opcode.copied().unwrap_or_default(), self.bytes.load(SeqCst))
    }
}

pub(super) struct Requests<'a> {
    requests: KVec<Request>,
    used: AtomicUsize,
    totals: &'a Totals,
}

impl<'a> Requests<'a> {
    pub(super) fn new(totals: &'a Totals) -> Result<Self> {
        let mut requests = KVec::with_capacity(MAX_REQUESTS, GFP_KERNEL)?;
        for _ in 0..MAX_REQUESTS {
            requests.push(Request::default(), GFP_KERNEL)?;
        }
        Ok(Self {
            requests,
            used: AtomicUsize::new(0),
            totals,
        })
    }

    /// Returns how many requests have been posted.
    pub(super) fn posted(&self) -> usize {
        self.used.load(SeqCst)
    }

    /// Gives `request` its `wr_id`, and has `post` put it in `queue`, which must have room.
    ///
    /// Fails with `ENOSPC` if there have been [`MAX_REQUESTS`].
    pub(super) fn post(
        &self,
        queue: u8,
        mut request: WorkRequest<'_>,
        post: &dyn Fn(&WorkRequest<'_>) -> Result,
    ) -> TrialResult {
        let index = self.used.fetch_add(1, SeqCst);
        let entry = self.requests.get(index).ok_or(ENOSPC)?;
        entry.queue.store(queue, SeqCst);
        entry.opcode.store(request.opcode as u8, SeqCst);
        entry
            .bytes
            .store(request.spans.iter().map(|span| span.bytes).sum(), SeqCst);
        entry.state.store(PENDING, SeqCst);
        request.id = ID_MAGIC | index as u64;
        post(&request).map_err(|error| {
            let _ = entry
                .state
                .compare_exchange(PENDING, REFUSED, SeqCst, SeqCst);
            Violation::of(entry.spec(), Rule::Refused(error)).into()
        })
    }

    /// Returns the requests of `queue` that have not completed.
    fn pending_in(&self, queue: u8) -> impl Iterator<Item = &Request> {
        let posted = self.requests.iter().take(self.posted());
        posted.filter(move |request| {
            request.state.load(SeqCst) == PENDING && request.queue.load(SeqCst) == queue
        })
    }

    /// Returns how many requests of `queue` have not completed.
    pub(super) fn pending(&self, queue: u8) -> usize {
        self.pending_in(queue).count()
    }

    fn complete(&self, completion: &Completion) -> TrialResult {
        let status = completion.status;
        let index = usize::try_from(completion.id ^ ID_MAGIC).ok();
        let request = index.and_then(|index| self.requests.get(index));
        let request = request.ok_or(Rule::UnknownWrId(End::A, status))?;
        let rule = match request.state.swap(COMPLETED, SeqCst) {
            PENDING => {
                let totals = self.totals;
                let is_success = status == Status::SUCCESS;
                let total = if is_success {
                    &totals.succeeded
                } else {
                    &totals.failed
                };
                total.fetch_add(1, Relaxed);
                return Ok(());
            }
            REFUSED => Rule::CompletedAfterRefusal(status),
            COMPLETED => Rule::CompletedTwice(status),
            _ => Rule::UnknownWrId(End::A, status),
        };
        let error = TrialError::from(Violation::of(request.spec(), rule));
        Err(match rule {
            Rule::CompletedTwice(_) if request.spec().op.is_read() => {
                error.showing(Symptom::ReadFlushedTwice)
            }
            _ => error,
        })
    }

    /// Takes the completions that `cq` has.
    #[inline(never)]
    pub(super) fn poll(&self, cq: &Cq<'_>, batch: &mut WcBatch) -> TrialResult {
        // The first completion too many is a fault, so no limit is needed.
        let drained = cq.drain(batch, None, |mut completions| {
            completions.try_for_each(|completion| self.complete(&completion))
        });
        drained
            .map_err(|error| {
                let failed = TrialError::from(Rule::VerbFailed("ib_poll_cq", error));
                match error {
                    EINVAL => failed.showing(Symptom::PollFindsDestroyedQp),
                    _ => failed,
                }
            })?
            .map(drop)
    }

    /// Polls `cq` until all the requests of `queues` have completed.
    #[inline(never)]
    pub(super) fn wait(
        &self,
        worker: &Worker<'_>,
        timeout: u64,
        (cq, batch): (&Cq<'_>, &mut WcBatch),
        queues: &[u8],
    ) -> TrialResult {
        let missing = || {
            queues
                .iter()
                .find_map(|&queue| self.pending_in(queue).next())
        };
        worker.wait_until(timeout, PollMode::Backoff, |_| {
            self.poll(cq, batch).map(|()| missing().is_none())
        })?;
        missing().map_or(Ok(()), |lost| {
            Err(Violation::of(lost.spec(), Rule::Lost).into())
        })
    }
}
