// SPDX-License-Identifier: GPL-2.0

//! The send queue: runs each WQE in order, and retries, completes or flushes it.

use std::time::Duration;

use super::format::{opcode, Completion, QpEvent, Service, Syndrome, Wqe};
use super::memory::Memory;
use super::queue_pair::Attempts;
use super::{turn, Engine};
use crate::qp::State;

const RNR_RETRY_FOR_EVER: u64 = 7;
const ACK_TIMEOUT_UNIT_NS: u64 = 4096;
/// What each value of an RNR timer stands for, in units of 10 us.
const RNR_DELAYS: [u64; 32] = [
    65536, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536,
    2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768, 49152,
];

/// Why one attempt at a WQE did not succeed.
pub enum Failure {
    Error(Syndrome),
    /// The responder has no receive, and gives its RNR timer.
    NotReady(u64),
    Unanswered,
}

impl From<Syndrome> for Failure {
    fn from(syndrome: Syndrome) -> Self {
        Self::Error(syndrome)
    }
}

impl Engine {
    /// Runs at most a turn's WQEs, and leaves the rest to the timer.
    pub(super) fn run_sends(&mut self, memory: &dyn Memory, number: u64) {
        let qp = self.qps.get(&number);
        let Some(queue) = qp.and_then(|qp| qp.config.sends.as_ref()) else {
            return;
        };
        if (0..turn(&queue.ring)).all(|_| self.run_send(memory, number).is_some()) {
            self.timers.start(number, Duration::ZERO);
        }
    }

    /// Finishes the WQE at the head of the queue, if there is one and it need not wait.
    fn run_send(&mut self, memory: &dyn Memory, number: u64) -> Option<()> {
        let qp = self.qps.get(&number).filter(|qp| !qp.is_waiting)?;
        let state = qp.state();
        if !matches!(state, State::ReadyToSend | State::SendError | State::Error) {
            return None;
        }
        let Ok(wqe) = self.format.next_send(memory, qp.config.sends.as_ref()?) else {
            self.fail(number, Some(QpEvent::Fatal));
            return None;
        };
        let wqe = wqe?;
        let attempt = match state {
            State::ReadyToSend => self.execute(memory, number, &wqe),
            _ => Err(Syndrome::Flushed.into()),
        };
        let outcome = match attempt {
            Ok(length) => Ok(length),
            Err(failure) => Err(self.give_up(number, failure)?),
        };
        self.finish(memory, number, &wqe, outcome)
    }

    /// Returns the length of the message.
    fn execute(&mut self, memory: &dyn Memory, number: u64, wqe: &Wqe) -> Result<u64, Failure> {
        let qp = self.qps.get(&number).ok_or(Syndrome::Flushed)?;
        let service = qp.config.service;
        if wqe.opcode == opcode::NOP || service == Service::Ethernet {
            return Ok(0);
        }
        if let Some(change) = self.format.key_change(wqe) {
            let any_pd = service == Service::Umr;
            self.keys.change(memory, qp.attributes.pd, any_pd, change)?;
            return Ok(0);
        }
        match service {
            Service::Rc | Service::Uc => self.send_connected(memory, number, wqe),
            Service::Ud | Service::Mlx => Ok(self.send_datagram(memory, number, wqe)?),
            _ => Err(Syndrome::LocalQpOperation.into()),
        }
    }

    /// The syndrome with which the WQE ends, or `None` if it now waits to be tried again.
    fn give_up(&mut self, number: u64, failure: Failure) -> Option<Syndrome> {
        let qp = self.qps.get_mut(&number)?;
        let limits = &qp.attributes;
        let attempts = &mut qp.attempts;
        let delay = match failure {
            Failure::Error(syndrome) => return Some(syndrome),
            Failure::NotReady(timer) => {
                let for_ever = limits.rnr_retries == RNR_RETRY_FOR_EVER;
                if !for_ever && attempts.not_ready >= limits.rnr_retries {
                    return Some(Syndrome::RnrRetriesExceeded);
                }
                attempts.not_ready = attempts.not_ready.saturating_add(1);
                attempts.unanswered = 0;
                let delay = RNR_DELAYS.get(timer as usize);
                delay.map(|delay| Duration::from_micros(delay.saturating_mul(10)))
            }
            // The last attempt has its timeout too, which has now passed.
            Failure::Unanswered if attempts.unanswered > limits.retries => {
                return Some(Syndrome::RetriesExceeded);
            }
            Failure::Unanswered => {
                attempts.unanswered = attempts.unanswered.saturating_add(1);
                let exponent = limits.ack_timeout.min(31);
                (exponent != 0).then(|| Duration::from_nanos(ACK_TIMEOUT_UNIT_NS << exponent))
            }
        };
        qp.is_waiting = true;
        // A wait for ever must not end with the timer of an earlier turn.
        self.timers.cancel(number);
        self.timers.start(number, delay?);
        None
    }

    fn finish(
        &mut self,
        memory: &dyn Memory,
        number: u64,
        wqe: &Wqe,
        outcome: Result<u64, Syndrome>,
    ) -> Option<()> {
        let qp = self.qps.get_mut(&number)?;
        let queue = qp.config.sends.as_mut()?;
        let completion = Completion {
            qp: number,
            is_send: true,
            opcode: wqe.opcode,
            error: outcome.err(),
            index: queue.index,
            offset: queue.ring.offset_of(queue.index),
            length: outcome.unwrap_or(0),
            ..Completion::default()
        };
        let is_signalled = outcome.is_err() || queue.signals_all || wqe.is_signalled();
        queue.index = queue.index.wrapping_add(wqe.slots.max(1));
        queue.announced = None;
        qp.attempts = Attempts::default();

        let cq = qp.config.send_cq;
        if outcome.is_err() && qp.state() == State::ReadyToSend {
            match qp.config.service {
                Service::Uc | Service::Ud | Service::Mlx => qp.fail(State::SendError),
                _ => self.fail(number, None),
            }
        }
        if is_signalled {
            self.complete(memory, cq, &completion);
        }
        Some(())
    }
}
