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
/// The most QPs on each side of a `bw`, as in perftest.
pub(crate) const MAX_BW_QPS: u32 = 1 << 14;
/// The largest `inline`.
pub(crate) const MAX_INLINE: u32 = 4096;
/// The longest `duration`, in seconds.
pub(crate) const MAX_DURATION: u32 = 3600;
/// The largest buffer that is contiguous, as one must be that a global rkey exposes.
pub(crate) const CONTIGUOUS_BYTES: u64 = 2 << 20;
/// The SGEs of the largest message, in chunks of that size.
pub(crate) const USUAL_SGES: u32 = MAX_BW_SIZE / CONTIGUOUS_BYTES as u32;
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

/// Returns the distance in memory between two messages of `size`. They share no cache line.
fn stride(size: u32) -> u64 {
    size.max(128).next_power_of_two().into()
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

    /// Returns the distance between two messages in memory.
    pub(crate) fn stride(&self) -> usize {
        stride(self.size) as usize
    }
}

/// The parameters of a `bw`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Bw {
    /// The operation.
    pub(crate) op: Op,
    /// QPs on each side, which share one CQ.
    pub(crate) qps: u32,
    /// Bytes in a message, or in the largest of a sweep.
    pub(crate) size: u32,
    /// Whether the powers of two from 2 come before that size.
    pub(crate) sweep: bool,
    /// Messages of each size on each QP.
    pub(crate) iters: u32,
    /// The seconds to send for, in place of `iters`.
    pub(crate) duration: Option<u32>,
    /// Whether large sizes get fewer than that.
    pub(crate) capped: bool,
    /// The most messages outstanding on a QP.
    pub(crate) tx_depth: u32,
    /// Receives that each QP keeps posted, if it needs any.
    pub(crate) rx_depth: u32,
    /// Entries in the CQ of each side.
    pub(crate) cqe: u32,
    /// Whether the server sends too.
    pub(crate) bidir: bool,
    /// The largest message that is sent inline.
    pub(crate) inline: u32,
    /// Whether the contents of each message are checked.
    pub(crate) verify: bool,
}

impl Bw {
    /// Returns each size, with its number of messages.
    pub(crate) fn sizes(self) -> impl Iterator<Item = (u32, u32)> + Clone {
        (0..SWEEP_SIZES).map_while(move |index| self.nth_size(index))
    }

    /// Returns one of [`Self::sizes`].
    pub(crate) fn nth_size(&self, index: usize) -> Option<(u32, u32)> {
        let size = if self.sweep {
            let size = (index < SWEEP_SIZES).then(|| 2 << index);
            size.filter(|&size| size <= self.size)
        } else {
            (index == 0).then_some(self.size)
        }?;
        let max = if self.capped {
            let messages = (CAPPED_BYTES / size.max(1)).max(4);
            messages.div_ceil(self.qps.max(1))
        } else {
            u32::MAX
        };
        Some((size, self.iters.min(max)))
    }

    /// Tells whether `role` posts sends.
    pub(crate) fn sends(&self, role: Role) -> bool {
        self.bidir || role == Role::Client
    }

    /// Tells whether the other side of `role` posts sends.
    pub(crate) fn is_target(&self, role: Role) -> bool {
        self.bidir || role == Role::Server
    }

    /// Tells whether the other side of `role` reaches into its memory.
    pub(crate) fn exposes_memory(&self, role: Role) -> bool {
        self.op != Op::Send && self.is_target(role)
    }

    /// Tells whether an empty SEND follows each WRITE, which tells the target to check it.
    pub(crate) fn notifies(&self) -> bool {
        self.verify && self.op == Op::Write
    }

    /// Returns how many receives each QP keeps posted.
    pub(crate) fn receives(&self) -> u32 {
        self.rx_depth * u32::from(self.op == Op::Send || self.notifies())
    }

    /// Returns the most requests on a send queue.
    fn send_requests(&self) -> u32 {
        self.tx_depth << u32::from(self.notifies())
    }

    /// Returns the smallest `cqe` that holds a flush of all queues.
    pub(crate) fn safe_cqe(&self) -> u32 {
        (self.send_requests() + self.receives()) * self.qps
    }

    /// Halves both depths and fits the CQ to them. Tells whether they were above 1.
    pub(crate) fn halve_depths(&mut self) -> bool {
        let was_deep = self.tx_depth > 1 || self.receives() > 1;
        self.tx_depth = self.tx_depth.div_ceil(2);
        self.rx_depth = self.rx_depth.div_ceil(2);
        self.cqe = self.safe_cqe();
        was_deep
    }

    /// Returns how many messages of a QP have places of their own in the buffer, with `verify`.
    ///
    /// A SEND completes only into a posted receive, and a receive is posted again only once its
    /// message has been checked. So a sender is never further than this ahead of the checks.
    pub(crate) fn slots(&self) -> u64 {
        u64::from(self.tx_depth) + u64::from(self.receives())
    }

    /// Returns which of those places message `number` of a QP has.
    pub(crate) fn slot(&self, number: u64) -> u64 {
        number.checked_rem(self.slots()).unwrap_or(0)
    }

    /// Returns where message `number` of a QP is sent from, and where it arrives.
    ///
    /// Without `verify`, all messages share one place, which stays all zeros.
    pub(crate) fn offsets(&self, qp: u32, number: u64) -> [u64; 2] {
        if !self.verify {
            return [0; 2];
        }
        let slot = u64::from(qp) * self.slots() + self.slot(number);
        [2 * slot, 2 * slot + 1].map(|place| place * stride(self.size))
    }

    /// Returns the size of the buffer of each side.
    pub(crate) fn buffer_bytes(&self) -> u64 {
        if self.verify {
            2 * u64::from(self.qps) * self.slots() * stride(self.size)
        } else {
            self.size.into()
        }
    }

    /// Returns the ticks that the largest message is given to travel, before a stall can begin.
    ///
    /// That allows for a link as slow as 1.25 MiB/s.
    pub(crate) fn transit_ticks(&self) -> u32 {
        self.size >> 17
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
            Self::Bw(params) => {
                let is_sweep_valid =
                    params.size > 1 && params.size.is_power_of_two() && params.duration.is_none();
                let max_inline = if params.op == Op::Read { 0 } else { MAX_INLINE };
                within(&[
                    (params.qps, MAX_BW_QPS),
                    (params.size, MAX_BW_SIZE),
                    (params.iters, MAX_REPEATS),
                    (params.duration.unwrap_or(1), MAX_DURATION),
                    (params.tx_depth, MAX_DEPTH),
                    (params.rx_depth, MAX_DEPTH),
                    (params.cqe, MAX_CQE),
                ]) && params.inline <= max_inline
                    && (is_sweep_valid || !params.sweep)
            }
        }
    }

    /// Returns the name of the command.
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Pingpong(_) => "pingpong",
            Self::Bw(_) => "bw",
        }
    }

    /// Returns how many QPs a side has for the data.
    pub(crate) fn qps(&self) -> u32 {
        match self {
            Self::Pingpong(params) => params.qps,
            Self::Bw(params) => params.qps,
        }
    }

    /// Returns how many CQs those have.
    pub(crate) fn cqs(&self) -> u32 {
        match self {
            Self::Pingpong(params) => params.all_cqs(),
            Self::Bw(_) => 1,
        }
    }

    /// Tells whether the other side of `role` reaches into its memory.
    pub(crate) fn exposes_memory(&self, role: Role) -> bool {
        matches!(self, Self::Bw(params) if params.exposes_memory(role))
    }

    /// Returns the sizes of each QP and CQ, for messages of `sges` entries.
    pub(crate) fn attrs(&self, sges: u32) -> ObjectAttrs {
        let (cqe, send_wr, recv_wr, inline) = match self {
            Self::Pingpong(params) => (params.cqe(), 1, u32::from(!params.srq), 0),
            Self::Bw(params) => {
                let receives = params.receives().max(1);
                (params.cqe, params.send_requests(), receives, params.inline)
            }
        };
        let queues = QpCap {
            send_wr,
            recv_wr,
            send_sge: sges,
            recv_sge: sges,
            inline,
            ..QpCap::default()
        };
        ObjectAttrs {
            cqe,
            queues,
            pages: 0,
            ..ObjectAttrs::MIN
        }
    }

    /// Returns the largest sizes that each QP and CQ can have on any device.
    pub(crate) fn largest_attrs(&self) -> ObjectAttrs {
        match self {
            Self::Pingpong(_) => self.attrs(1),
            Self::Bw(_) => self.attrs(USUAL_SGES),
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
            Self::Bw(params) => {
                // Each outstanding message has two timestamps, and a check takes a copy of one.
                let per_qp = 16 * u64::from(params.tx_depth) + 512;
                let copy = u64::from(params.size) * u64::from(params.verify);
                let bytes = params.buffer_bytes();
                let rounded = bytes.next_power_of_two().min(bytes + CONTIGUOUS_BYTES);
                rounded + copy + per_qp * u64::from(params.qps)
            }
        };
        messages + (1 << 20)
    }

    /// Returns an upper estimate of the memory that one side takes, in bytes.
    pub(crate) fn estimate(&self) -> u64 {
        let attrs = self.largest_attrs();
        let qps = attrs.estimate(Object::Conn) / 2 * u64::from(self.qps());
        qps + attrs.estimate(Object::Cq) * u64::from(self.cqs()) + self.buffer_bytes()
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
                if params.sweep {
                    write!(f, "bw op={} size=all", params.op)?;
                } else {
                    write!(f, "bw op={} size={}", params.op, params.size)?;
                }
                match params.duration {
                    Some(seconds) => write!(f, " duration={seconds}")?,
                    None if params.capped => (),
                    None => write!(f, " iters={}", params.iters)?,
                }
                write!(f, " tx_depth={}", params.tx_depth)?;
                if params.receives() > 0 {
                    write!(f, " rx_depth={}", params.rx_depth)?;
                }
                write!(f, " cqe={} bidir={}", params.cqe, u8::from(params.bidir))?;
                let (qps, inline, verify) = (params.qps, params.inline, u8::from(params.verify));
                write!(f, " qps={qps} inline={inline} verify={verify}")
            }
        }
    }
}
