// SPDX-License-Identifier: GPL-2.0

//! One deliberate overrun, and the traffic that shows whether others survived it.

use super::{keys::Side, model::Overflow};
use crate::{
    ib::{
        cm::{Connection, Listener},
        types::{Opcode, QpCap, Status},
        Buffer, Cq, Pd, Port, QpSpec, Span, WcBatch, WorkRequest, WrChain,
    },
    run::Worker,
    sys::{self, Pace, SECOND},
    util::text::{errno, text, Text},
};
use kernel::prelude::*;

/// The time between two polls.
const NAP_MS: u32 = 10;
/// How long an event or a completion may take, beyond the time for retries.
const PATIENCE: u64 = 3 * SECOND;
/// Polls without an event after which no more are expected.
const QUIET: u32 = 10;

/// Where a message is sent from, and where it arrives.
const OUT: Span = Span {
    offset: 0,
    bytes: 8,
};
const IN: Span = Span {
    offset: 64,
    bytes: 8,
};
/// The bytes of buffer that those need.
pub(super) const BYTES: usize = 128;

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
pub(super) struct Rig<'a> {
    pub(super) worker: &'a Worker<'a>,
    pub(super) port: Port<'a>,
    pub(super) pd: &'a Pd<'a>,
    pub(super) buffer: &'a Buffer<'a>,
    pub(super) listener: &'a Listener<'a>,
}

/// Something that a trial showed. It is told at once, since a broken device may hang the next step.
pub(super) enum Sign {
    /// Why traffic does not work even before the overrun.
    Unfit(Text),
    /// What became of the CQ.
    Overflow(Overflow),
    /// Why a connection that had nothing to do with the CQ no longer works.
    Bystander(Text),
    /// Why a new connection does not work.
    Newcomer(Text),
}

impl Rig<'_> {
    /// Waits up to `timeout` nanoseconds until `done`, and tells whether it is.
    fn wait(&self, timeout: u64, mut done: impl FnMut() -> Result<bool>) -> Result<bool> {
        self.worker
            .wait_until(timeout, Pace::SleepMs(NAP_MS), |_| done())
    }

    /// Returns the nanoseconds to wait for what a send on `pair` leads to.
    fn patience(&self, pair: &Connection<'_>) -> u64 {
        let retry_policy = pair.client.retry_policy(self.listener.conn_params());
        PATIENCE.saturating_add(retry_policy.max_nanos())
    }

    fn spec<'b>(&'b self, cq: &'b Cq<'b>, messages: u32) -> QpSpec<'b> {
        QpSpec {
            buffer: Some(self.buffer),
            ..QpSpec::new(self.port, self.pd, cq, queues(messages))
        }
    }

    fn connect<'b>(&'b self, client: &QpSpec<'b>, server: &QpSpec<'b>) -> Result<Connection<'b>> {
        let listener: &Listener<'b> = self.listener;
        listener.connect_pair(client, server, &|| self.worker.check_stop())
    }

    /// Sends one message, and says what went wrong if it does not arrive whole.
    fn fault_of(&self, pair: &Connection<'_>, cq: &Cq<'_>) -> Result<Option<Text>> {
        let (sent, mut got) = (sys::random().to_ne_bytes(), [0; 8]);
        self.buffer.write(OUT.offset, &sent)?;
        let posted = pair
            .server
            .qp()?
            .post(&WorkRequest::new(Opcode::Receive, 0, &IN));
        if let Err(error) = posted.and_then(|()| {
            pair.client
                .qp()?
                .post(&WorkRequest::new(Opcode::Send, 1, &OUT))
        }) {
            return text!("posting failed with {}", errno(error)).map(Some);
        }
        let (mut batch, mut count, mut failure) = (WcBatch::new()?, 0, None);
        self.wait(self.patience(pair), || {
            for completion in cq.poll(&mut batch)? {
                count += 1;
                failure = failure.or(Some(completion.status).filter(|&it| it != Status::SUCCESS));
            }
            Ok(count >= 2 || failure.is_some())
        })?;
        self.buffer.read(IN.offset, &mut got)?;
        let fault = match failure {
            _ if cq.overruns() > 0 => text!("its own CQ got IB_EVENT_CQ_ERR"),
            Some(status) => text!("a request ended with {status}"),
            None if count != 2 => text!("a send and its receive gave {count} completions"),
            None if got != sent => text!("a message arrived changed"),
            None => return Ok(None),
        };
        fault.map(Some)
    }

    /// Makes a connection with a CQ of its own, and calls `work` with both.
    fn with_connection(&self, work: impl FnOnce(&Connection<'_>, &Cq<'_>) -> Result) -> Result {
        let cq = Cq::counted(self.port.device(), 16, None)?;
        let spec = self.spec(&cq, 2);
        let pair = self.connect(&spec, &spec)?;
        let result = work(&pair, &cq);
        self.worker.destroy(pair);
        result
    }

    /// Overruns a CQ of `cqe` beside a working connection, and then tries that and a new one.
    pub(super) fn trial(
        &self,
        side: Side,
        cqe: u32,
        tell: &mut dyn FnMut(Sign) -> Result,
    ) -> Result {
        self.with_connection(|bystander, cq| {
            if let Some(fault) = self.fault_of(bystander, cq)? {
                return tell(Sign::Unfit(fault));
            }
            tell(Sign::Overflow(self.overfill(side, cqe)?))?;
            if let Some(fault) = self.fault_of(bystander, cq)? {
                tell(Sign::Bystander(fault))?;
            }
            let tried = self.with_connection(|newcomer, cq| {
                let fault = self.fault_of(newcomer, cq)?;
                fault.map_or(Ok(()), |fault| tell(Sign::Newcomer(fault)))
            });
            tried.or_else(|error| {
                self.worker.check_stop()?;
                tell(Sign::Newcomer(text!("it failed with {}", errno(error))?))
            })
        })
    }

    fn overfill(&self, side: Side, cqe: u32) -> Result<Overflow> {
        let device = self.port.device();
        let victim = Cq::counted(device, cqe, None)?;
        let count = messages(victim.entries());
        let roomy = Cq::new(device, count.saturating_mul(4))?;
        let sender = self.spec(if side == Side::Recv { &roomy } else { &victim }, count);
        let receiver = self.spec(if side == Side::Send { &roomy } else { &victim }, count);
        let pair = self.connect(&sender, &receiver)?;

        // Receives have the low identifiers and sends the high ones. Whatever the overrun does to
        // the QP, a request that was accepted is owed a completion.
        let count = u64::from(count);
        let receive = WorkRequest::new(Opcode::Receive, 0, &IN);
        pair.server
            .qp()?
            .post_copies(&mut *WrChain::new()?, &receive, 0..count)?;
        let mut sends = count..2 * count;
        let qp = pair.client.qp()?;
        let refused = sends.find(|&id| qp.post(&WorkRequest::new(Opcode::Send, id, &OUT)).is_err());
        let owed = match (side, refused.unwrap_or(2 * count)) {
            (Side::Send, end) => count..end,
            (Side::Recv, _) => 0..count,
            (_, end) => 0..end,
        };

        let has_overrun = || Ok(victim.overruns() > 0);
        self.wait(self.patience(&pair), has_overrun)?;
        self.until_quiet(&victim)?;
        // This flushes what has not completed. It fails if the overrun ended the connection.
        let _ = (pair.client.disconnect(), pair.server.disconnect());
        self.wait(PATIENCE, has_overrun)?;
        self.until_quiet(&victim)?;

        let mut overflow = Overflow {
            entries: victim.entries().into(),
            owed: owed.end - owed.start,
            ..Overflow::default()
        };
        let mut seen = KVVec::from_elem(false, owed.end as usize, GFP_KERNEL)?;
        let mut batch = WcBatch::new()?;
        // A CQ that has overrun may refuse to be polled, or never come to an end.
        let limit = 2 * overflow.owed as usize;
        let _ = victim.drain(&mut batch, limit, |polled| {
            for id in polled.map(|completion| completion.id) {
                let slot = seen.get_mut(id as usize).filter(|_| owed.contains(&id));
                match slot.map(|seen| core::mem::replace(seen, true)) {
                    Some(false) => overflow.kept += 1,
                    _ => overflow.spurious += 1,
                }
            }
            Ok::<_, Error>(())
        });
        overflow.events = victim.overruns().into();
        self.worker.destroy(pair);
        Ok(overflow)
    }

    fn until_quiet(&self, cq: &Cq<'_>) -> Result {
        let (mut events, mut quiet) = (cq.overruns(), 0);
        self.wait(PATIENCE, || {
            let before = core::mem::replace(&mut events, cq.overruns());
            quiet = if events == before { quiet + 1 } else { 0 };
            Ok(quiet > QUIET)
        })?;
        Ok(())
    }
}
