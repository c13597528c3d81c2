// SPDX-License-Identifier: GPL-2.0

//! The keys of `cycle`.

use crate::{
    cmd::conn_keys::{self, ACK_TIMEOUT, ADDR, RETRY, TCP_PORT, TOS},
    cmd::size_keys::{self, CQE, INLINE, PAGES, RECV_SGE, RECV_WR, SEND_SGE, SEND_WR, TYPE},
    ib::types::ConnParams,
    ib::types::{Object, ObjectAttrs, QpState, QpType},
    ledger::injection::keys::{Inject, CALL, INJECT, SITE},
    parse::{optional, Args, Key, ValueType},
    run::keys::FORCE,
    util::{
        error::{error, DetailedError},
        text::{joined, named, Named},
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

const OBJ: Key = Key::new("obj", ValueType::EachOf(Object::NAMES), "what to create")
    .default(0)
    .aliases(&["object"]);
const COUNT: Key = Key::number(
    "count",
    1,
    1 << 24,
    "objects in a round; by default 4096 (128 for conn, 2 with inject), or fewer if they would not fit",
);
const ROUNDS: Key = Key::number(
    "rounds",
    1,
    1_000_000_000,
    "rounds to run; by default until the verdict is settled",
);
const ORDER: Key = Key::choice::<Order>("order", "the order of destruction");
const THREADS: Key = Key::number("threads", 1, 1024, "threads that share the count").default(1);
const STATE: Key = Key::choice::<FinalState>("state", "how far to take each QP through its states");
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
    &INJECT,
    &SITE,
    &CALL,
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

/// Tells whether the key called `name` means something for `object`.
fn uses(object: Object, name: &str) -> bool {
    let restriction = ONLY_FOR
        .iter()
        .find(|(keys, _)| keys.iter().any(|key| key.name == name));
    object == Object::All || restriction.is_none_or(|(_, objects)| objects.contains(&object))
}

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
    /// The type and last state of a QP, unless both are left to the defaults.
    pub(crate) qp: Option<(QpType, FinalState)>,
    /// The sizes.
    pub(crate) attrs: ObjectAttrs,
    /// How to connect.
    pub(crate) conn_params: ConnParams,
    /// What to fail, if anything.
    pub(crate) inject: Option<Inject>,
    /// Whether the count may leave other consumers less than half of the device.
    pub(crate) force: bool,
}

impl Cycle {
    pub(crate) fn new(args: &Args) -> Result<Self, DetailedError> {
        let object = args.choice(&OBJ);
        let listed = args.choices(&OBJ, object);
        for (keys, objects) in ONLY_FOR {
            let is_used = |key: &Key| listed.clone().any(|object| uses(object, key.name));
            if let Some(key) = keys.iter().find(|key| args.has(key) && !is_used(key)) {
                return Err(error!(
                    EINVAL,
                    "{} means nothing for obj={}; it is for obj={}",
                    key.name,
                    joined(listed, ","),
                    joined(*objects, ", ")
                ));
            }
        }
        // With a list of objects, each key applies to those for which it means something.
        let args = &args.filtered(|name| uses(object, name))?;
        Ok(Self {
            object,
            count: args.given(&COUNT),
            rounds: args.given(&ROUNDS),
            order: args.choice(&ORDER),
            threads: args.number(&THREADS),
            qp: (args.has(&TYPE) || args.has(&STATE))
                .then(|| (args.choice(&TYPE), args.choice(&STATE))),
            attrs: size_keys::attrs(args),
            conn_params: conn_keys::params(args),
            inject: Inject::new(args),
            force: args.flag(&FORCE),
        })
    }
}

/// Writes the command so that parsing it gives the same work.
impl fmt::Display for Cycle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            attrs, conn_params, ..
        } = self;
        let queues = &attrs.queues;
        let is_used = |key: &Key| uses(self.object, key.name);
        write!(f, "cycle obj={}", self.object)?;
        optional(f, &COUNT, self.count)?;
        optional(f, &ROUNDS, self.rounds)?;
        write!(f, " order={} threads={}", self.order, self.threads)?;
        if let Some((qp_type, state)) = self.qp.filter(|_| is_used(&TYPE)) {
            write!(f, " type={qp_type} state={state}")?;
        }
        optional(f, &ADDR, conn_params.addr.filter(|_| is_used(&ADDR)))?;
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
        let mut numbers = numbers.into_iter().filter(|(key, _)| is_used(key));
        numbers.try_for_each(|(key, value)| optional(f, key, value))?;
        self.inject.map_or(Ok(()), |inject| inject.fmt(f))
    }
}
