// SPDX-License-Identifier: GPL-2.0

//! What a verbs object is asked to be, and roughly what it will cost.

mod field;

pub(crate) use field::Field;

use crate::text::named;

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
    /// Returns what prose calls one such object.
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
}

named! {
    /// The service of a QP.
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
    /// The states of a QP, in the order in which it goes through them.
    QpState {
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

/// The sizes of a QP. An SRQ uses those of the receive queue.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Queues {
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
pub(crate) struct Shape {
    /// Entries in a CQ.
    pub(crate) cqe: u32,
    /// The sizes of a QP or an SRQ.
    pub(crate) queues: Queues,
    /// Pages that an MR can map.
    pub(crate) pages: u32,
}

impl Shape {
    /// Returns an upper estimate of the host memory that one `object` takes, in bytes.
    ///
    /// The budget has to be checked before anything is created, so this cannot be measured. It
    /// follows the most generous drivers, which add a spare slot and round both the number and the
    /// size of slots up to a power of two. What the core adds for `rdma_ctxs` is not included.
    pub(crate) fn estimate(&self, object: Object) -> u64 {
        const SGE: u64 = 16;
        let ring = |slots: u32, bytes: u64| {
            let slots = (u64::from(slots) + 1).next_power_of_two();
            let ring = slots.saturating_mul(bytes.next_power_of_two());
            // Its list of pages.
            ring.saturating_add(ring / 64)
        };
        // Hardware drivers keep tables beside their work queues, which are never large.
        let work = |ring: u64| ring.saturating_add(ring.min(4 << 20) / 2);
        let queues = &self.queues;
        let payload = (u64::from(queues.send_sge) * SGE).max(queues.inline.into());
        let send = work(ring(queues.send_wr, 224 + payload));
        let recv = work(ring(queues.recv_wr, 64 + u64::from(queues.recv_sge) * SGE));
        let qp = send.saturating_add(recv).saturating_add(24 << 10);
        match object {
            // No driver whose entries take over 64 bytes allows more than a million.
            Object::Cq => ring(self.cqe.min(1 << 20), 128).max(ring(self.cqe, 64)) + (12 << 10),
            Object::Qp | Object::All => qp,
            Object::Srq => recv.saturating_add(12 << 10),
            // mlx4 takes a page for any list.
            Object::Mr => u64::from(self.pages) * 32 + (6 << 10),
            Object::Pd | Object::Ah => 2 << 10,
            Object::CmId => 4 << 10,
            Object::Conn => qp.saturating_add(16 << 10).saturating_mul(2),
        }
    }
}
