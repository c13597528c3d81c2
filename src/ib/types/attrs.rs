// SPDX-License-Identifier: GPL-2.0

//! The sorts and sizes of verbs objects, and estimates of the memory that they take.

mod field;
mod request;

pub(crate) use field::Field;
pub(crate) use request::CreateRequest;

use crate::util::text::{named, Named};

/// An upper estimate of what rdma_cm and the transport keep for one end of a connection, in bytes.
pub(crate) const CONNECTION_END_BYTES: u64 = 16 << 10;

named! {
    /// A sort of object.
    Object {
        /// A completion queue.
        Cq = "cq",
        /// A queue pair.
        Qp = "qp",
        /// A protection domain.
        Pd = "pd",
        /// A fast-registration memory region.
        Mr = "mr",
        /// A shared receive queue.
        Srq = "srq",
        /// An address handle.
        Ah = "ah",
        /// An rdma_cm identifier, bound to the port.
        CmId = "cmid",
        /// Both ends of an rdma_cm connection.
        Conn = "conn",
        /// Each of the others in turn.
        All = "all",
    }
}

impl Object {
    /// Returns the name of one such object in messages.
    pub(crate) fn noun(self) -> &'static str {
        match self {
            Self::Cq => "CQ",
            Self::Qp => "QP",
            Self::Pd => "PD",
            Self::Mr => "MR",
            Self::Srq => "SRQ",
            Self::Ah => "AH",
            Self::CmId => "CM ID",
            Self::Conn => "connection",
            Self::All => "object",
        }
    }

    /// Returns each sort that `self` stands for: every one for [`Self::All`], or else itself.
    pub(crate) fn expand(self) -> impl Iterator<Item = Self> + Clone {
        let sorts = Self::ALL.iter().copied();
        sorts.filter(move |&sort| sort != Self::All && (self == Self::All || self == sort))
    }

    /// Tells whether such an object is created on a PD.
    pub(crate) fn needs_pd(self) -> bool {
        !matches!(self, Self::Cq | Self::Pd | Self::CmId)
    }

    /// Returns how many QPs one such object has.
    pub(crate) fn qps(self) -> u64 {
        match self {
            Self::Qp => 1,
            Self::Conn => 2,
            _ => 0,
        }
    }
}

named! {
    /// The type of a QP.
    QpType {
        /// Reliable connected.
        Rc = "rc",
        /// Unreliable connected.
        Uc = "uc",
        /// Unreliable datagram.
        Ud = "ud",
    }
}

named! {
    /// The type of a fast-registration MR.
    MrType {
        /// For pages without gaps between them.
        MemReg = "mem-reg",
        /// For any scatterlist.
        SgGaps = "sg-gaps",
        /// For data with its protection information, each of as many pages.
        Integrity = "integrity",
    }
}

impl MrType {
    /// Returns how many times larger its lists of pages are than those of an ordinary MR.
    pub(crate) fn list_factor(self) -> u32 {
        match self {
            Self::MemReg => 1,
            Self::SgGaps => 2,
            Self::Integrity => 4,
        }
    }
}

/// Where a QP takes its receive requests from.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Receives {
    /// A queue of its own.
    #[default]
    Own,
    /// Nowhere: it only sends.
    None,
    /// An SRQ, which has the sizes of the receive queue.
    Srq,
}

/// The sizes of a QP. An SRQ uses those of the receive queue.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct QpCap {
    /// Send requests.
    pub(crate) send_wr: u32,
    /// Receive requests.
    pub(crate) recv_wr: u32,
    /// Scatter-gather entries in a send request.
    pub(crate) send_sge: u32,
    /// Scatter-gather entries in a receive request.
    pub(crate) recv_sge: u32,
    /// Bytes of inline data in a send request.
    pub(crate) inline: u32,
    /// Transfers of the core's `rdma_rw` interface, for which it adds send requests and MRs.
    pub(crate) rdma_ctxs: u32,
}

/// Everything that decides the size of an object.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct ObjectAttrs {
    /// Entries in a CQ.
    pub(crate) cqe: u32,
    /// The sizes of a QP or an SRQ.
    pub(crate) queues: QpCap,
    /// Pages that an MR can map.
    pub(crate) pages: u32,
    /// The MRs, of `pages` each, that are created with each QP.
    pub(crate) mrs: u16,
    /// The type of an MR, or of those of a QP.
    pub(crate) mr_type: MrType,
    /// What a QP receives with.
    pub(crate) receives: Receives,
}

/// Returns the bytes of a ring of `slots` of `bytes`, in the drivers that take the most. They
/// add a spare slot, and round both the number and the size of slots up to a power of two.
fn ring_bytes(slots: u32, bytes: u64) -> u64 {
    let slots = (u64::from(slots) + 1).next_power_of_two();
    slots.saturating_mul(bytes.next_power_of_two())
}

impl ObjectAttrs {
    /// Returns upper estimates of the rings of the CQ, the send queue and the receive queue.
    fn rings(&self) -> [u64; 3] {
        const SGE: u64 = 16;
        let queues = &self.queues;
        let payload = (u64::from(queues.send_sge) * SGE).max(queues.inline.into());
        [
            // No driver whose entries take over 64 bytes allows more than a million.
            ring_bytes(self.cqe.min(1 << 20), 128).max(ring_bytes(self.cqe, 64)),
            ring_bytes(queues.send_wr, 224 + payload),
            ring_bytes(queues.recv_wr, 64 + u64::from(queues.recv_sge) * SGE),
        ]
    }

    /// Returns an upper estimate of the largest single allocation for a queue of `object` or of its
    /// CQ, in a driver that does not page its queues.
    pub(crate) fn largest_queue(&self, object: Object) -> u64 {
        // Some drivers size each slot for their largest request, however few SGEs were asked for.
        let [cq, send, recv] = self.rings();
        let send = send.saturating_mul(2);
        let recv = recv.saturating_mul(2);
        match object {
            Object::Cq => cq,
            Object::Qp | Object::Conn => cq.max(send).max(recv),
            Object::Srq => recv,
            _ => 0,
        }
    }

    /// Returns an upper estimate of the host memory that one `object` takes, in bytes.
    ///
    /// It bounds what is created before anything has been measured. What the core adds for
    /// `rdma_ctxs` is not included.
    pub(crate) fn estimate(&self, object: Object) -> u64 {
        // Each ring has a list of its pages.
        let [cq, send, recv] = self.rings().map(|ring| ring.saturating_add(ring / 64));
        // Hardware drivers keep tables beside a work queue. Their queues are never large.
        let with_tables = |ring: u64| ring.saturating_add(ring.min(4 << 20) / 2);
        let send = with_tables(send);
        let recv = with_tables(recv);
        // The constants are for the structures of the driver and of the core.
        // mlx4 takes a page for any list.
        let mr = (u64::from(self.pages) * 32 + (6 << 10)) * u64::from(self.mr_type.list_factor());
        let qp = send.saturating_add(recv).saturating_add(24 << 10);
        let qp = qp.saturating_add(mr * u64::from(self.mrs));
        match object {
            Object::Cq => cq + (12 << 10),
            Object::Qp | Object::All => qp,
            Object::Srq => recv.saturating_add(12 << 10),
            Object::Mr => mr,
            Object::Pd | Object::Ah => 2 << 10,
            Object::CmId => 4 << 10,
            Object::Conn => qp.saturating_add(CONNECTION_END_BYTES).saturating_mul(2),
        }
    }
}
