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
pub(crate) const MAX_PINGPONG_SIZE: u32 = 1 << 20;
/// The largest message of a `bw`.
pub(crate) const MAX_BW_SIZE: u32 = 8 << 20;
/// The number of sizes in a sweep, which are the powers of two from 2 to [`MAX_BW_SIZE`].
pub(crate) const SWEEP_SIZES: usize = MAX_BW_SIZE.ilog2() as usize;
/// The most rounds or iterations.
pub(crate) const MAX_REPEATS: u32 = 1_000_000_000;
/// The deepest queue of a `bw`.
pub(crate) const MAX_DEPTH: u32 = 1 << 16;
/// The largest `cqe`.
pub(crate) const MAX_CQE: u32 = 1 << 22;
/// The entries that a CQ of a `pingpong` has to spare, so that a stray completion is reported as one
/// and not as an overrun.
const SPARE_CQE: u32 = 2;
/// The bytes that are sent at each size when iterations are capped.
const CAPPED_BYTES: u32 = 16 << 20;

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

/// The parameters of a `pingpong`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Pingpong {
    /// QPs on each side.
    pub(crate) qps: u32,
    /// Exchanges on each QP.
    pub(crate) rounds: u32,
    /// Bytes in a message.
    pub(crate) size: u32,
    /// CQs, which the QPs are assigned to round-robin.
    pub(crate) cqs: u32,
    /// How completions are noticed.
    pub(crate) mode: Mode,
    /// Whether receives have that many more CQs of their own.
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
        [send, send + self.cqs * u32::from(self.split)].map(|index| index as usize)
    }

    /// Returns the size of a CQ that holds all that can be outstanding, and [`SPARE_CQE`] more.
    ///
    /// The peer chooses which QPs take the receives of an SRQ, so one CQ can get them all.
    pub(crate) fn cqe(&self) -> u32 {
        let sends = self.qps.div_ceil(self.cqs.max(1));
        let receives = if self.srq { self.qps } else { sends };
        receives + if self.split { 0 } else { sends } + SPARE_CQE
    }

    /// Returns the fewest `cqs` for which [`Self::cqe`] is within `max_cqe`, or 1 if none is.
    pub(crate) fn fewest_cqs(&self, max_cqe: u32) -> u32 {
        let max_cqe = max_cqe.saturating_sub(SPARE_CQE);
        let qps_per_cq = match (self.srq, self.split) {
            (true, true) => 0,
            (true, false) => max_cqe.saturating_sub(self.qps),
            (false, true) => max_cqe,
            (false, false) => max_cqe / 2,
        };
        match qps_per_cq {
            0 => 1,
            _ => self.qps.div_ceil(qps_per_cq),
        }
    }

    /// Returns the distance between two messages in memory. They share no cache line.
    pub(crate) fn stride(&self) -> usize {
        self.size.max(128).next_power_of_two() as usize
    }
}

/// The parameters of a `bw`.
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
        (0..SWEEP_SIZES).map_while(move |index| self.nth_size(index))
    }

    /// Returns one of [`Self::sizes`].
    pub(crate) fn nth_size(&self, index: usize) -> Option<(u32, u32)> {
        let size = match self.size {
            Some(size) => (index == 0).then_some(size),
            None => (index < SWEEP_SIZES).then(|| 2 << index),
        }?;
        let max = if self.capped {
            (CAPPED_BYTES / size.max(1)).max(4)
        } else {
            u32::MAX
        };
        Some((size, self.iters.min(max)))
    }

    /// Returns the largest size.
    pub(crate) fn largest(&self) -> u32 {
        self.size.unwrap_or(MAX_BW_SIZE)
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

    /// Returns the smallest `cqe` that holds a flush of both queues.
    pub(crate) fn safe_cqe(&self) -> u32 {
        self.tx_depth + self.receives()
    }

    /// Returns the ticks that the largest message is given to travel, before a stall can begin.
    ///
    /// That allows for a link as slow as 1.25 MiB/s.
    pub(crate) fn transit_ticks(&self) -> u32 {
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
        let within =
            |pairs: &[(u32, u32)]| pairs.iter().all(|(value, max)| (1..=*max).contains(value));
        match self {
            Self::Pingpong(params) => within(&[
                (params.qps, MAX_QPS),
                (params.rounds, MAX_REPEATS),
                (params.size, MAX_PINGPONG_SIZE),
                (params.cqs, params.qps),
            ]),
            Self::Bw(params) => within(&[
                (params.largest(), MAX_BW_SIZE),
                (params.iters, MAX_REPEATS),
                (params.tx_depth, MAX_DEPTH),
                (params.rx_depth, MAX_DEPTH),
                (params.cqe, MAX_CQE),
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
            Self::Pingpong(params) => u64::from(params.qps) + 1,
            Self::Bw(_) => 2,
        }
    }

    /// Returns how many CQs a side has, with that of the control connection.
    pub(crate) fn cqs(&self) -> u64 {
        match self {
            Self::Pingpong(params) => u64::from(params.all_cqs()) + 1,
            Self::Bw(_) => 2,
        }
    }

    /// Returns the sizes of each QP and CQ, for messages of `sges` entries.
    pub(crate) fn attrs(&self, sges: u32) -> ObjectAttrs {
        let (cqe, send_wr, recv_wr) = match self {
            Self::Pingpong(params) => (params.cqe(), 1, u32::from(!params.srq)),
            Self::Bw(params) => (params.cqe, params.tx_depth, params.receives().max(1)),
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
            Self::Pingpong(params) => {
                // Each QP has two messages, and some state.
                let per_qp = 2 * params.stride() as u64 + 512;
                per_qp * u64::from(params.qps) + u64::from(params.size)
            }
            Self::Bw(params) => params.largest().next_power_of_two().into(),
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

/// Writes the command so that parsing it gives the same parameters.
impl fmt::Display for TestParams {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Pingpong(params) => {
                let Pingpong {
                    qps,
                    rounds,
                    size,
                    cqs,
                    mode,
                    ..
                } = params;
                write!(
                    f,
                    "pingpong qps={qps} rounds={rounds} size={size} cqs={cqs} mode={mode}"
                )?;
                write!(
                    f,
                    " split={} srq={}",
                    u8::from(params.split),
                    u8::from(params.srq)
                )
            }
            Self::Bw(params) => {
                match params.size {
                    Some(size) => write!(f, "bw op={} size={size}", params.op)?,
                    None => write!(f, "bw op={} size=all", params.op)?,
                }
                if !params.capped {
                    write!(f, " iters={}", params.iters)?;
                }
                write!(f, " tx_depth={}", params.tx_depth)?;
                if params.op == Op::Send {
                    write!(f, " rx_depth={}", params.rx_depth)?;
                }
                write!(f, " cqe={} bidir={}", params.cqe, u8::from(params.bidir))
            }
        }
    }
}
