// SPDX-License-Identifier: GPL-2.0

//! One deliberate overrun, and the traffic that shows whether other connections survived it.

use super::{keys::Side, model::OverrunCounts};
use crate::{
    cmd::qp_pair::{Qps, Route},
    ib::{
        types::{ConnParams, Opcode, QpCap, Status},
        Buffer, ConnectAttrs, Cq, Pd, Port, QpSpec, Span, WcBatch, WorkRequest, WrChain,
    },
    run::Worker,
    sys::{self, PollMode, SECOND},
    util::text::{errno, text, Text},
};
use core::ops::Range;
use kernel::prelude::*;

/// The time between two polls.
const POLL_MS: u32 = 10;
/// How long an event or a completion may take, beyond the time for retries.
const TIMEOUT: u64 = 3 * SECOND;
/// The polls without an event after which no more events are expected.
const QUIET_POLLS: u32 = 10;

/// The length of every message.
pub(super) const MESSAGE_BYTES: u32 = 8;
/// Where a message is sent from.
const SOURCE: Span = Span {
    offset: 0,
    bytes: MESSAGE_BYTES,
};
/// Where it is received, in a cache line of its own.
const SINK: Span = Span {
    offset: 64,
    bytes: MESSAGE_BYTES,
};
/// The size of a buffer that holds both.
pub(super) const BUFFER_BYTES: usize = 128;

/// Returns how many messages overfill a CQ of `entries`, even if it has room to spare.
pub(super) fn messages(entries: u32) -> u32 {
    entries.saturating_mul(2).saturating_add(8)
}

/// Returns the sizes of a QP for that many messages each way.
pub(super) fn queues(messages: u32) -> QpCap {
    QpCap {
        send_wr: messages,
        recv_wr: messages,
        send_sge: 1,
        recv_sge: 1,
        ..QpCap::default()
    }
}

/// What all connections of a run share.
pub(super) struct OverrunFixture<'a> {
    pub(super) worker: &'a Worker<'a>,
    pub(super) port: Port<'a>,
    pub(super) pd: &'a Pd<'a>,
    pub(super) buffer: &'a Buffer<'a>,
    pub(super) route: &'a Route<'a>,
    pub(super) conn_params: &'a ConnParams,
}

/// Something that a trial showed. It is recorded at once, as a broken device may hang the next step.
pub(super) enum Observation {
    /// Why traffic does not work even before the overrun.
    BrokenBefore(Text),
    /// What became of the CQ.
    Overrun(OverrunCounts),
    /// Why a connection that did not use the CQ no longer works.
    OtherConnectionBroken(Text),
    /// Why a new connection does not work.
    NewConnectionBroken(Text),
}

impl OverrunFixture<'_> {
    /// Waits until `is_done`, for at most `timeout` nanoseconds.
    fn wait(&self, timeout: u64, mut is_done: impl FnMut() -> Result<bool>) -> Result {
        let mode = PollMode::SleepMs(POLL_MS);
        self.worker
            .wait_until(timeout, mode, |_| is_done())
            .map(drop)
    }

    /// Returns how long a send on `connection` may take, with all its retries.
    fn send_timeout(&self, connection: &Qps<'_>) -> u64 {
        TIMEOUT.saturating_add(
            connection
                .retry_policy(self.port, self.conn_params)
                .max_nanos(),
        )
    }

    /// Connects two QPs for `messages` each way.
    #[inline(never)]
    fn connect<'b>(
        &'b self,
        client_cq: &'b Cq<'b>,
        server_cq: &'b Cq<'b>,
        messages: u32,
    ) -> Result<KBox<Qps<'b>>> {
        let spec = |cq| QpSpec {
            buffer: Some(self.buffer),
            ..QpSpec::new(self.port, self.pd, cq, queues(messages))
        };
        // Packets of an earlier connection between the same QP numbers must not fit this one.
        let psn = sys::random() as u32;
        let alter = |attrs: &mut ConnectAttrs<'_>| {
            attrs.psn = psn;
            attrs.params = *self.conn_params;
            attrs.remote_access = false;
        };
        let route: &Route<'b> = self.route;
        let check_stop = || self.worker.check_stop();
        route.connect(&[spec(client_cq), spec(server_cq)], &alter, &check_stop)
    }

    /// Sends one message, and returns what went wrong if it does not arrive intact.
    #[inline(never)]
    fn try_message(&self, connection: &Qps<'_>, cq: &Cq<'_>) -> Result<Option<Text>> {
        let sent = sys::random().to_ne_bytes();
        self.buffer.write(SOURCE.offset, &sent)?;
        let [client, server] = connection.ends()?;
        let posted = server
            .post(&WorkRequest::new(Opcode::Receive, 0, &SINK))
            .and_then(|()| client.post(&WorkRequest::new(Opcode::Send, 1, &SOURCE)));
        if let Err(error) = posted {
            return text!("posting failed with {}", errno(error)).map(Some);
        }

        let mut batch = WcBatch::new()?;
        let mut count = 0;
        let mut first_error = None;
        self.wait(self.send_timeout(connection), || {
            for completion in cq.poll(&mut batch)? {
                count += 1;
                if completion.status != Status::SUCCESS {
                    first_error.get_or_insert(completion.status);
                }
            }
            Ok(count >= 2 || first_error.is_some())
        })?;
        let mut received = [0; MESSAGE_BYTES as usize];
        self.buffer.read(SINK.offset, &mut received)?;
        let fault = match first_error {
            _ if cq.overruns() > 0 => text!("its own CQ got IB_EVENT_CQ_ERR"),
            Some(status) => text!("a request ended with {status}"),
            None if count != 2 => text!("a send and its receive gave {count} completions"),
            None if received != sent => text!("a message arrived changed"),
            None => return Ok(None),
        };
        fault.map(Some)
    }

    /// Makes a connection with a CQ of its own, and calls `work` with both.
    fn with_connection(&self, work: impl FnOnce(&Qps<'_>, &Cq<'_>) -> Result) -> Result {
        let cq = Cq::counted(self.port.device(), 16, None)?;
        let connection = self.connect(&cq, &cq, 2)?;
        let result = work(&connection, &cq);
        self.worker.destroy(connection);
        result
    }

    /// Overruns a CQ of `cqe` beside a working connection, and then tries that and a new one.
    pub(super) fn trial(
        &self,
        side: Side,
        cqe: u32,
        record: &mut dyn FnMut(Observation) -> Result,
    ) -> Result {
        self.with_connection(|other, cq| {
            if let Some(fault) = self.try_message(other, cq)? {
                return record(Observation::BrokenBefore(fault));
            }
            record(Observation::Overrun(self.overrun(side, cqe)?))?;
            if let Some(fault) = self.try_message(other, cq)? {
                record(Observation::OtherConnectionBroken(fault))?;
            }
            let tried = self.with_connection(|new, cq| match self.try_message(new, cq)? {
                Some(fault) => record(Observation::NewConnectionBroken(fault)),
                None => Ok(()),
            });
            tried.or_else(|error| {
                // A connect also fails when the run is stopped, which is no fault of the driver.
                self.worker.check_stop()?;
                let fault = text!("it failed with {}", errno(error))?;
                record(Observation::NewConnectionBroken(fault))
            })
        })
    }

    /// Overfills a CQ of `cqe`, and counts what it then holds.
    #[inline(never)]
    fn overrun(&self, side: Side, cqe: u32) -> Result<OverrunCounts> {
        let device = self.port.device();
        let small_cq = &Cq::counted(device, cqe, None)?;
        let count = messages(small_cq.entries());
        let large_cq = &Cq::new(device, count.saturating_mul(4))?;
        let client_cq = if side == Side::Recv {
            large_cq
        } else {
            small_cq
        };
        let server_cq = if side == Side::Send {
            large_cq
        } else {
            small_cq
        };
        let connection = self.connect(client_cq, server_cq, count)?;
        let owed_ids = post_messages(&connection, side, count.into())?;

        let has_overrun = || Ok(small_cq.overruns() > 0);
        self.wait(self.send_timeout(&connection), has_overrun)?;
        self.wait_for_last_event(small_cq)?;
        connection.flush();
        self.wait(TIMEOUT, has_overrun)?;
        self.wait_for_last_event(small_cq)?;

        let counts = count_completions(small_cq, owed_ids);
        self.worker.destroy(connection);
        counts
    }

    /// Waits until `cq` has stopped raising `IB_EVENT_CQ_ERR`.
    fn wait_for_last_event(&self, cq: &Cq<'_>) -> Result {
        let mut events = cq.overruns();
        let mut quiet_polls = 0;
        self.wait(TIMEOUT, || {
            let before = core::mem::replace(&mut events, cq.overruns());
            quiet_polls = if events == before { quiet_polls + 1 } else { 0 };
            Ok(quiet_polls > QUIET_POLLS)
        })
    }
}

/// Posts `count` receives and sends, and returns the identifiers of those that complete on `side`.
#[inline(never)]
fn post_messages(connection: &Qps<'_>, side: Side, count: u64) -> Result<Range<u64>> {
    let receive = WorkRequest::new(Opcode::Receive, 0, &SINK);
    let [client, server] = connection.ends()?;
    server.post_copies(&mut *WrChain::new()?, &receive, 0..count)?;

    // The overrun may make the QP refuse the rest. Each send that it took is due a completion.
    let is_refused = |&id: &u64| {
        client
            .post(&WorkRequest::new(Opcode::Send, id, &SOURCE))
            .is_err()
    };
    let sends_end = (count..2 * count).find(is_refused).unwrap_or(2 * count);
    Ok(match side {
        Side::Send => count..sends_end,
        Side::Recv => 0..count,
        Side::Shared | Side::All => 0..sends_end,
    })
}

/// Empties `cq`, which is due one completion for each of `owed_ids`.
#[inline(never)]
fn count_completions(cq: &Cq<'_>, owed_ids: Range<u64>) -> Result<OverrunCounts> {
    let mut counts = OverrunCounts {
        entries: cq.entries().into(),
        owed: owed_ids.end - owed_ids.start,
        ..OverrunCounts::default()
    };
    let mut seen = KVVec::from_elem(false, owed_ids.end as usize, GFP_KERNEL)?;
    // A CQ that has overrun may refuse to be polled, or return the same entries for ever.
    let limit = 2 * counts.owed as usize;
    let _ = cq.drain(&mut *WcBatch::new()?, Some(limit), |completions| {
        for id in completions.map(|completion| completion.id) {
            match seen.get_mut(id as usize) {
                Some(is_seen) if owed_ids.contains(&id) && !*is_seen => {
                    *is_seen = true;
                    counts.kept += 1;
                }
                _ => counts.spurious += 1,
            }
        }
        Ok::<_, Error>(())
    });
    counts.events = cq.overruns().into();
    Ok(counts)
}
