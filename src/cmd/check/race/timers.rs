// SPDX-License-Identifier: GPL-2.0

//! Teardown against the timers of QPs that retransmit as often as they can.

use super::{requests::Requests, Race};
use crate::{
    cmd::check::{
        contract::{Opcode, Rule},
        loopback::{Loopback, TrialResult},
        trials::SMALL,
    },
    ib::{
        types::QpState, AhAttr, ConnectAttrs, Cq, Pd, Port, Qp, QpSpec, Span, WcBatch, WorkRequest,
    },
    run::Worker,
    sys::{self, compat::EOPNOTSUPP, SECOND},
    util::random::Random,
};
use kernel::{prelude::*, time::msecs_to_jiffies};

const THREADS: usize = 2;
/// The QPs that a thread starts together, and then ends one by one.
const BATCH: u8 = 4;
/// How much of a wait is spent spinning, in nanoseconds, since a sleep ends too late.
const SPIN: u64 = 200_000;

/// What the threads share.
struct TimerRace<'a> {
    race: &'a Race<'a>,
    port: Port<'a>,
    pd: &'a Pd<'a>,
    path: &'a AhAttr,
    timeout: u64,
}

#[inline(never)]
pub(super) fn run(race: &Race<'_>, loopback: &Loopback<'_>) -> TrialResult {
    let timers = TimerRace {
        race,
        port: loopback.port,
        pd: &loopback.pd,
        // On iWARP, TCP has the timers.
        path: loopback.connector.path().ok_or(EOPNOTSUPP)?,
        timeout: loopback.connector.timeout,
    };
    race.in_parallel(loopback.worker, THREADS, &|worker, thread| {
        let cq = Cq::new(timers.port.device(), 4 * u32::from(BATCH))?;
        // It stays in the reset state, and so drops every packet.
        let absent = Qp::new(&QpSpec::new(timers.port, timers.pd, &cq, SMALL))?;
        let mut batch = WcBatch::new()?;
        race.repeat(worker, thread, &mut |random| {
            timers.batch(worker, (&cq, &mut batch), &absent, random)
        })
    })
}

impl TimerRace<'_> {
    #[inline(never)]
    fn batch(
        &self,
        worker: &Worker<'_>,
        (cq, batch): (&Cq<'_>, &mut WcBatch),
        absent: &Qp<'_>,
        random: &mut Random,
    ) -> TrialResult {
        const EMPTY: Span = Span {
            offset: 0,
            bytes: 0,
        };
        let requests = Requests::new(self.race.totals)?;
        let mut qps = KVec::with_capacity(BATCH.into(), GFP_KERNEL)?;
        for queue in 0..BATCH {
            let qp = self.connect(cq, absent, random)?;
            let send = WorkRequest::new(Opcode::Send, 0, &EMPTY);
            requests.post(queue, send, &|request| qp.post(request))?;
            qps.push(qp, GFP_KERNEL)?;
        }
        for (qp, queue) in qps.into_iter().zip(0..BATCH) {
            let states = [QpState::Error, QpState::Reset];
            let state = states.get(random.below(3 * states.len()));
            self.wait_for_expiry(random);
            if let Some(&state) = state {
                let result = qp.modify(QpState::Rts, state, &ConnectAttrs::to(&qp, None));
                result.map_err(|error| Rule::ModifyFailed(QpState::Rts, state, error))?;
            }
            if state == Some(&QpState::Error) {
                requests.wait(worker, self.timeout, (cq, batch), &[queue])?;
            }
            worker.destroy(qp);
        }
        self.race.count_teardowns(BATCH.into());
        requests.poll(cq, batch)
    }

    /// Returns a QP whose sends either time out, or get an RNR NAK from the QP itself.
    #[inline(never)]
    fn connect<'b>(
        &'b self,
        cq: &'b Cq<'b>,
        absent: &Qp<'_>,
        random: &mut Random,
    ) -> Result<Qp<'b>> {
        let qp = Qp::new(&QpSpec::new(self.port, self.pd, cq, SMALL))?;
        let peer = if random.below(2) == 0 { absent } else { &qp };
        let mut attrs = ConnectAttrs::to(peer, Some(self.path));
        // From 8 us to 4 ms, and from 80 us to 1.3 ms.
        attrs.params.ack_timeout = Some(1 + random.below(10) as u8);
        attrs.rnr_timer = 6 + random.below(9) as u8;
        qp.advance(QpState::Rts, &attrs)?;
        Ok(qp)
    }

    /// Waits until a timer is about to expire, by a margin of microseconds up to a millisecond.
    fn wait_for_expiry(&self, random: &mut Random) {
        let scale = 8_000usize << random.below(8);
        let margin = random.below(scale) as u64;
        let now = sys::now();
        // Kernel timers expire at ticks, which come at multiples of their period. The interrupt
        // takes time too, so the end of the wait may be a little after one.
        let end = if self.port.device().properties().uses_kernel_timer {
            let tick = SECOND / (msecs_to_jiffies(1000) as u64).max(1);
            let next = (now + margin).checked_next_multiple_of(tick);
            next.map_or(now, |next| next - margin) + scale as u64 / 4
        } else {
            now + margin
        };
        if let micros @ 1.. = end.saturating_sub(now + SPIN) / 1000 {
            sys::sleep_micros(micros as u32);
        }
        while sys::now() < end {
            core::hint::spin_loop();
        }
    }
}
