// SPDX-License-Identifier: GPL-2.0

//! The keys of `cycle`.

use crate::{
    cmd::conn_keys::{self, ACK_TIMEOUT, ADDR, RETRY, TCP_PORT, TOS},
    cmd::size_keys::{self, CQE, INLINE, PAGES, RECV_SGE, RECV_WR, SEND_SGE, SEND_WR, TYPE},
    ib::types::ConnParams,
    ib::types::{Object, ObjectAttrs, QpState, QpType},
    parse::{choice, number, Args, Key, Takes},
    run::keys::{optional, FORCE},
    util::{
        error::{error, DetailedError},
        text::{joined, named},
    },
};
use core::fmt;
use kernel::prelude::*;

named! {
    /// The order in which the objects of a round are destroyed.
    Order {
        /// Oldest first.
        Fifo = "fifo",
        /// Newest first.
        Lifo = "lifo",
        /// Shuffled by the seed.
        Random = "random",
    }
}

named! {
    /// The state to which each QP is taken, through those before it.
    FinalState {
        /// As created.
        Reset = "reset",
        /// Bound to a port.
        Init = "init",
        /// Ready to receive.
        Rtr = "rtr",
        /// Ready to send.
        Rts = "rts",
        /// Flushing.
        Error = "error",
    }
}

impl From<FinalState> for QpState {
    fn from(state: FinalState) -> Self {
        match state {
            FinalState::Reset => Self::Reset,
            FinalState::Init => Self::Init,
            FinalState::Rtr => Self::Rtr,
            FinalState::Rts => Self::Rts,
            FinalState::Error => Self::Error,
        }
    }
}

const OBJ: Key = choice::<Object>("obj", "what to create");
const COUNT: Key = Key {
    name: "count",
    takes: Takes::Number(1, 1 << 24),
    default: None,
    help: "objects in a round; by default 4096 (128 for conn), or fewer if they would not fit",
};
const ROUNDS: Key = Key {
    name: "rounds",
    takes: Takes::Number(1, 1_000_000_000),
    default: None,
    help: "rounds to run; by default until the verdict is settled",
};
const ORDER: Key = choice::<Order>("order", "the order of destruction");
const THREADS: Key = number("threads", 1, 1024, 1, "threads that share the count");
const STATE: Key = choice::<FinalState>("state", "how far to take each QP through its states");
pub(crate) const KEYS: &[&Key] = &[
    &OBJ,
    &COUNT,
    &ROUNDS,
    &ORDER,
    &THREADS,
    &TYPE,
    &STATE,
    &CQE,
    &SEND_WR,
    &RECV_WR,
    &SEND_SGE,
    &RECV_SGE,
    &INLINE,
    &PAGES,
    &ADDR,
    &TCP_PORT,
    &TOS,
    &RETRY,
    &ACK_TIMEOUT,
    &FORCE,
];

/// The keys that mean something only for some objects.
const ONLY_FOR: &[(&[&Key], &[Object])] = &[
    (&[&TYPE, &STATE], &[Object::Qp]),
    (&[&CQE], &[Object::Cq, Object::Qp, Object::Conn]),
    (&[&SEND_WR, &SEND_SGE, &INLINE], &[Object::Qp, Object::Conn]),
    (
        &[&RECV_WR, &RECV_SGE],
        &[Object::Qp, Object::Srq, Object::Conn],
    ),
    (&[&PAGES], &[Object::Mr]),
    (&[&ADDR], &[Object::CmId, Object::Conn]),
    (&[&TCP_PORT, &TOS, &RETRY, &ACK_TIMEOUT], &[Object::Conn]),
];

/// The settings of a `cycle`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Cycle {
    /// What to create.
    pub(crate) object: Object,
    /// Objects in a round, over all threads.
    pub(crate) count: Option<u64>,
    /// Rounds to run, if not until the verdict is settled.
    pub(crate) rounds: Option<u64>,
    /// The order of destruction.
    pub(crate) order: Order,
    /// Threads that share the count.
    pub(crate) threads: u64,
    /// The service and last state of a QP, unless both are left to the defaults.
    pub(crate) qp: Option<(QpType, FinalState)>,
    /// The sizes.
    pub(crate) attrs: ObjectAttrs,
    /// How to connect.
    pub(crate) conn_params: ConnParams,
    /// Whether the count may leave other consumers less than half of the device.
    pub(crate) force: bool,
}

impl Cycle {
    pub(crate) fn new(args: &Args<'_>) -> Result<Self, DetailedError> {
        let object = args.choice(&OBJ);
        for (keys, objects) in ONLY_FOR {
            let stray = keys.iter().find(|key| args.has(key));
            if let Some(key) = stray.filter(|_| object != Object::All && !objects.contains(&object))
            {
                let (name, objects) = (key.name, joined(*objects, ", "));
                return Err(error!(
                    EINVAL,
                    "{name} means nothing for obj={object}; it is for obj={objects}"
                ));
            }
        }
        Ok(Self {
            object,
            count: args.given(&COUNT),
            rounds: args.given(&ROUNDS),
            order: args.choice(&ORDER),
            threads: args.number(&THREADS),
            qp: (args.has(&TYPE) || args.has(&STATE))
                .then(|| (args.choice(&TYPE), args.choice(&STATE))),
            attrs: size_keys::attrs(|key| args.small(key)),
            conn_params: conn_keys::params(args),
            force: args.number(&FORCE) == 1,
        })
    }

    fn uses(&self, key: &Key) -> bool {
        ONLY_FOR.iter().all(|(keys, objects)| {
            self.object == Object::All
                || objects.contains(&self.object)
                || keys.iter().all(|it| it.name != key.name)
        })
    }
}

/// Writes the command so that parsing it gives the same work.
impl fmt::Display for Cycle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (attrs, queues, conn_params) = (&self.attrs, &self.attrs.queues, &self.conn_params);
        write!(f, "cycle obj={}", self.object)?;
        optional(f, &COUNT, self.count)?;
        optional(f, &ROUNDS, self.rounds)?;
        write!(f, " order={} threads={}", self.order, self.threads)?;
        if let Some((qp_type, state)) = self.qp.filter(|_| self.uses(&TYPE)) {
            write!(f, " type={qp_type} state={state}")?;
        }
        optional(f, &ADDR, conn_params.addr.filter(|_| self.uses(&ADDR)))?;
        let numbers = [
            (&CQE, Some(attrs.cqe)),
            (&SEND_WR, Some(queues.send_wr)),
            (&RECV_WR, Some(queues.recv_wr)),
            (&SEND_SGE, Some(queues.send_sge)),
            (&RECV_SGE, Some(queues.recv_sge)),
            (&INLINE, Some(queues.inline)),
            (&PAGES, Some(attrs.pages)),
            (&TCP_PORT, Some(conn_params.tcp_port.into())),
            (&TOS, Some(conn_params.tos.into())),
            (&RETRY, Some(conn_params.retry.into())),
            (&ACK_TIMEOUT, conn_params.ack_timeout.map(u32::from)),
            (&FORCE, Some(self.force.into())),
        ];
        let mut numbers = numbers.into_iter().filter(|(key, _)| self.uses(key));
        numbers.try_for_each(|(key, value)| optional(f, key, value))
    }
}
