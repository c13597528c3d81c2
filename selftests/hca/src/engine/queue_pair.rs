// SPDX-License-Identifier: GPL-2.0

//! A QP as the data path sees it: its queues, its attributes and how far it has come.

use std::time::Duration;

use super::format::{Attributes, Format, SendQueue, Service};
use super::keys::access;
use super::memory::{Record, Ring};
use crate::command::Status;
use crate::qp::{Qp, State, Transition};

/// Which of the management QPs a QP is, whatever its own number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Special {
    pub port: u64,
    /// 0 or 1.
    pub qp: u64,
}

pub enum Receives {
    None,
    /// The record counts the posted WQEs.
    Own {
        ring: Ring,
        record: Record,
    },
    /// The number of an SRQ.
    Shared(u64),
}

/// What is fixed when a QP is created.
pub struct QpConfig {
    pub service: Service,
    pub special: Option<Special>,
    pub sends: Option<SendQueue>,
    pub receives: Receives,
    pub send_cq: u64,
    pub receive_cq: u64,
}

/// How often the WQE at the head of the send queue has been tried in vain.
#[derive(Default)]
pub struct Attempts {
    pub unanswered: u64,
    pub not_ready: u64,
}

pub struct QueuePair {
    pub config: QpConfig,
    machine: Qp,
    /// The PSNs here advance with each message.
    pub attributes: Attributes,
    /// The bits of [`access`] that the QP allows its peer.
    pub access: u64,
    pub qkey: u64,
    pub rnr_timer: u64,
    /// How many receives it has taken from its own queue.
    pub received: u64,
    /// Whether a message has arrived since RESET.
    pub is_established: bool,
    pub attempts: Attempts,
    /// Whether the send queue waits to retry.
    pub is_waiting: bool,
    /// In ERR, how long it last waited for more receives.
    pub flush_interval: Duration,
}

impl QueuePair {
    pub fn new(config: QpConfig) -> Self {
        Self {
            config,
            machine: Qp::default(),
            attributes: Attributes::default(),
            access: 0,
            qkey: 0,
            rnr_timer: 0,
            received: 0,
            is_established: false,
            attempts: Attempts::default(),
            is_waiting: false,
            flush_interval: Duration::ZERO,
        }
    }

    pub fn state(&self) -> State {
        self.machine.state()
    }

    pub fn context(&self, format: &dyn Format) -> Vec<u8> {
        self.machine.context(format.qp_layout())
    }

    pub fn can_receive(&self) -> bool {
        !matches!(self.state(), State::Reset | State::Init | State::Error)
    }

    /// Whether it is out of RESET and has a queue that completes to `cq`.
    pub fn uses_cq(&self, cq: u64) -> bool {
        let config = &self.config;
        let sends = config.sends.is_some() && config.send_cq == cq;
        let receives = !matches!(config.receives, Receives::None) && config.receive_cq == cq;
        self.state() != State::Reset && (sends || receives)
    }

    /// Enters SQE or ERR, in which nothing is retried.
    pub fn fail(&mut self, state: State) {
        self.machine.enter(state);
        self.is_waiting = false;
    }

    pub fn modify(
        &mut self,
        format: &dyn Format,
        transition: Transition,
        mask: u64,
        given: &[u8],
    ) -> Result<(), Status> {
        let layout = format.qp_layout();
        self.machine.modify(layout, transition, mask, given)?;
        let context = self.context(format);

        let old = std::mem::replace(&mut self.attributes, format.attributes(&context));
        if !matches!(transition, Transition::InitToRtr) {
            self.attributes.receive_psn = old.receive_psn;
        }
        if !matches!(transition, Transition::RtrToRts) {
            self.attributes.send_psn = old.send_psn;
        }
        if let Some(special) = self.config.special {
            self.attributes.port = special.port;
        }
        self.qkey = layout.qkey.get(&context);
        self.rnr_timer = layout.rnr_timer.get(&context);
        self.access = [
            (layout.remote_read, access::REMOTE_READ),
            (layout.remote_write, access::REMOTE_WRITE),
            (layout.remote_atomic, access::ATOMIC),
        ]
        .into_iter()
        .filter(|(field, _)| field.is_set(&context))
        .fold(0, |rights, (_, right)| rights | right);

        if self.state() == State::Reset {
            self.rewind();
        }
        Ok(())
    }

    fn rewind(&mut self) {
        if let Some(queue) = &mut self.config.sends {
            queue.index = 0;
            queue.announced = None;
        }
        self.received = 0;
        self.is_established = false;
        self.attempts = Attempts::default();
        self.is_waiting = false;
        self.flush_interval = Duration::ZERO;
    }
}
