// SPDX-License-Identifier: GPL-2.0

//! What the two sides of a run agree on, and the sizes that follow from it.

use super::Role;
use crate::{
    ib::types::{Object, ObjectAttrs, QpCap},
    util::text::named,
};
use core::fmt;

/// The most QPs on each side of a `pingpong`.
pub(crate) const MAX_QPS: u32 = 1 << 18;
/// The largest message of a `pingpong`.
pub(crate) const LARGEST_PING: u32 = 1 << 20;
/// The largest message of a `bw`.
pub(crate) const LARGEST: u32 = 8 << 20;
/// The number of sizes in a sweep, which are the powers of two from 2 to [`LARGEST`].
pub(crate) const SIZES: usize = LARGEST.ilog2() as usize;
/// The most rounds or iterations.
pub(crate) const MAX_REPEATS: u32 = 1_000_000_000;
/// The deepest queue of a `bw`.
pub(crate) const DEEPEST: u32 = 1 << 16;
/// The largest `cqe`.
pub(crate) const MAX_CQE: u32 = 1 << 22;
/// The entries that a CQ of a `pingpong` has for strays.
const SPARE_CQE: u32 = 2;
/// What each size moves when iterations are capped.
const VOLUME: u32 = 16 << 20;

named! {
    /// How completions are noticed.
    Mode {
        /// By polling without a pause.
        Poll = "poll",
        /// By arming the CQ and sleeping.
        Event = "event",
    }
}

named! {
    /// The operation whose bandwidth is measured.
    Op {
        /// SEND.
        Send = "send",
        /// RDMA WRITE.
        Write = "write",
        /// RDMA READ.
        Read = "read",
    }
}

/// The terms of a `pingpong`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Pingpong {
    /// QPs on each side.
    pub(crate) qps: u32,
    /// Exchanges on each QP.
    pub(crate) rounds: u32,
    /// Bytes in a message.
    pub(crate) size: u32,
    /// CQs that the QPs are dealt to in turn.
    pub(crate) cqs: u32,
    /// How completions are noticed.
    pub(crate) mode: Mode,
    /// Whether receives have as many CQs again.
    pub(crate) split: bool,
    /// Whether receives go to one SRQ.
    pub(crate) srq: bool,
}

impl Pingpong {
    /// Returns how many CQs a side has.
    pub(crate) fn all_cqs(&self) -> u32 {
        self.cqs << u32::from(self.split)
    }

    /// Returns the indices of the send CQ and the receive CQ of a QP.
    pub(crate) fn cqs_of(&self, qp: u32) -> [usize; 2] {
        let send = qp % self.cqs.max(1);
        [send, send + self.cqs * u32::from(self.split)].map(|it| it as usize)
    }

    /// Returns the size of a CQ that holds all that can be outstanding, and a stray or two.
    ///
    /// The peer chooses which QPs take the receives of an SRQ, so one CQ can get them all.
    pub(crate) fn cqe(&self) -> u32 {
        let sends = self.qps.div_ceil(self.cqs.max(1));
        let receives = if self.srq { self.qps } else { sends };
        receives + if self.split { 0 } else { sends } + SPARE_CQE
    }

    /// Returns the fewest `cqs` for which [`Self::cqe`] is within `room`, or 1 if none is.
    pub(crate) fn fewest_cqs(&self, room: u32) -> u32 {
        let room = room.saturating_sub(SPARE_CQE);
        let each = match (self.srq, self.split) {
            (true, true) => 0,
            (true, false) => room.saturating_sub(self.qps),
            (false, true) => room,
            (false, false) => room / 2,
        };
        match each {
            0 => 1,
            _ => self.qps.div_ceil(each),
        }
    }

    /// Returns the distance between two messages in memory. They share no cache line.
    pub(crate) fn stride(&self) -> usize {
        self.size.max(128).next_power_of_two() as usize
    }
}

/// The terms of a `bw`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Bw {
    /// The operation.
    pub(crate) op: Op,
    /// Bytes in a message, or none for a sweep.
    pub(crate) size: Option<u32>,
    /// Messages of each size.
    pub(crate) iters: u32,
    /// Whether large sizes get fewer than that.
    pub(crate) capped: bool,
    /// The most sends outstanding.
    pub(crate) tx_depth: u32,
    /// Receives that each side keeps posted, for [`Op::Send`].
    pub(crate) rx_depth: u32,
    /// Entries in the CQ of each side.
    pub(crate) cqe: u32,
    /// Whether the server sends too.
    pub(crate) bidir: bool,
}

impl Bw {
    /// Returns each size, with its number of messages.
    pub(crate) fn sizes(self) -> impl Iterator<Item = (u32, u32)> + Clone {
        (0..SIZES).map_while(move |index| self.nth_size(index))
    }

    /// Returns one of [`Self::sizes`].
    pub(crate) fn nth_size(&self, index: usize) -> Option<(u32, u32)> {
        let size = match self.size {
            Some(size) => (index == 0).then_some(size),
            None => (index < SIZES).then(|| 2 << index),
        }?;
        let most = if self.capped {
            (VOLUME / size.max(1)).max(4)
        } else {
            u32::MAX
        };
        Some((size, self.iters.min(most)))
    }

    /// Returns the largest size.
    pub(crate) fn largest(&self) -> u32 {
        self.size.unwrap_or(LARGEST)
    }

    /// Tells whether `role` posts sends.
    pub(crate) fn sends(&self, role: Role) -> bool {
        self.bidir || role == Role::Client
    }

    /// Tells whether the other side of `role` posts sends.
    pub(crate) fn is_target(&self, role: Role) -> bool {
        self.bidir || role == Role::Server
    }

    /// Returns how many receives each side keeps posted.
    pub(crate) fn receives(&self) -> u32 {
        self.rx_depth * u32::from(self.op == Op::Send)
    }

    /// Returns the least `cqe` that holds a flush of both queues.
    pub(crate) fn safe_cqe(&self) -> u32 {
        self.tx_depth + self.receives()
    }

    /// Returns the ticks that the largest message is given to travel, before a stall can begin.
    pub(crate) fn transit(&self) -> u32 {
        self.largest() >> 17
    }
}

/// The work of one pass.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TestParams {
    /// A `pingpong`.
    Pingpong(Pingpong),
    /// A `bw`.
    Bw(Bw),
}

impl TestParams {
    /// Tells whether every number is in its range. All other methods rely on that.
    pub(crate) fn is_valid(&self) -> bool {
        let within = |pairs: &[(u32, u32)]| pairs.iter().all(|(it, most)| (1..=*most).contains(it));
        match self {
            Self::Pingpong(it) => within(&[
                (it.qps, MAX_QPS),
                (it.rounds, MAX_REPEATS),
                (it.size, LARGEST_PING),
                (it.cqs, it.qps),
            ]),
            Self::Bw(it) => within(&[
                (it.largest(), LARGEST),
                (it.iters, MAX_REPEATS),
                (it.tx_depth, DEEPEST),
                (it.rx_depth, DEEPEST),
                (it.cqe, MAX_CQE),
            ]),
        }
    }

    /// Returns the name of the command.
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Pingpong(_) => "pingpong",
            Self::Bw(_) => "bw",
        }
    }

    /// Returns how many connections a pass makes, with the one that controls it.
    pub(crate) fn connections(&self) -> u64 {
        match self {
            Self::Pingpong(it) => u64::from(it.qps) + 1,
            Self::Bw(_) => 2,
        }
    }

    /// Returns how many CQs a side has, with that of the control connection.
    pub(crate) fn cqs(&self) -> u64 {
        match self {
            Self::Pingpong(it) => u64::from(it.all_cqs()) + 1,
            Self::Bw(_) => 2,
        }
    }

    /// Returns the sizes of each QP and CQ, for messages of `sges` entries.
    pub(crate) fn attrs(&self, sges: u32) -> ObjectAttrs {
        let (cqe, send_wr, recv_wr) = match self {
            Self::Pingpong(it) => (it.cqe(), 1, u32::from(!it.srq)),
            Self::Bw(it) => (it.cqe, it.tx_depth, it.receives().max(1)),
        };
        let queues = QpCap {
            send_wr,
            recv_wr,
            send_sge: sges,
            recv_sge: sges,
            ..QpCap::default()
        };
        ObjectAttrs {
            cqe,
            queues,
            pages: 0,
        }
    }

    /// Returns the largest sizes that each QP and CQ can have on any device.
    pub(crate) fn largest_attrs(&self) -> ObjectAttrs {
        match self {
            Self::Pingpong(_) => self.attrs(1),
            Self::Bw(_) => self.attrs(4),
        }
    }

    /// Returns the bytes that one side takes for its messages and its control connection.
    pub(crate) fn buffer_bytes(&self) -> u64 {
        let messages = match self {
            Self::Pingpong(it) => {
                let each = 2 * it.stride() as u64 + 512;
                each * u64::from(it.qps) + u64::from(it.size)
            }
            Self::Bw(it) => it.largest().next_power_of_two().into(),
        };
        messages + (1 << 20)
    }

    /// Returns an upper estimate of the memory that one side takes, in bytes.
    pub(crate) fn estimate(&self) -> u64 {
        let attrs = self.largest_attrs();
        let qps = attrs.estimate(Object::Conn) / 2 * (self.connections() - 1);
        qps + attrs.estimate(Object::Cq) * (self.cqs() - 1) + self.buffer_bytes()
    }
}

/// Writes the command so that parsing it gives the same terms.
impl fmt::Display for TestParams {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Pingpong(it) => {
                let Pingpong {
                    qps,
                    rounds,
                    size,
                    cqs,
                    mode,
                    ..
                } = it;
                write!(
                    f,
                    "pingpong qps={qps} rounds={rounds} size={size} cqs={cqs} mode={mode}"
                )?;
                write!(f, " split={} srq={}", u8::from(it.split), u8::from(it.srq))
            }
            Self::Bw(it) => {
                match it.size {
                    Some(size) => write!(f, "bw op={} size={size}", it.op)?,
                    None => write!(f, "bw op={} size=all", it.op)?,
                }
                if !it.capped {
                    write!(f, " iters={}", it.iters)?;
                }
                write!(f, " tx_depth={}", it.tx_depth)?;
                if it.op == Op::Send {
                    write!(f, " rx_depth={}", it.rx_depth)?;
                }
                write!(f, " cqe={} bidir={}", it.cqe, u8::from(it.bidir))
            }
        }
    }
}
