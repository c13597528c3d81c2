// SPDX-License-Identifier: GPL-2.0

//! The sizes of an object, by name.

use super::{MrType, Object, ObjectAttrs, QpCap, Receives};
use crate::util::text::named;

named! {
    /// One size of an object, named like its key. Depths come before the sizes of a request.
    Field {
        /// Entries in a CQ.
        Cqe = "cqe",
        /// Send requests.
        SendWr = "send_wr",
        /// Receive requests.
        RecvWr = "recv_wr",
        /// Transfers of the core's `rdma_rw` interface.
        RdmaCtxs = "rdma_ctxs",
        /// Scatter-gather entries in a send request.
        SendSge = "send_sge",
        /// Scatter-gather entries in a receive request.
        RecvSge = "recv_sge",
        /// Bytes of inline data in a send request.
        Inline = "inline",
        /// Pages that an MR can map.
        Pages = "pages",
        /// MRs that are created with a QP.
        Mrs = "mrs",
    }
}

impl Field {
    /// Returns the fields of `object`. Those of a QP or a connection include the size of its CQ.
    pub(crate) fn of(object: Object) -> &'static [Self] {
        use Field::*;
        match object {
            Object::Cq => &[Cqe],
            Object::Qp | Object::Conn => &[Cqe, SendWr, RecvWr, RdmaCtxs, SendSge, RecvSge, Inline],
            Object::Srq => &[RecvWr, RecvSge],
            Object::Mr => &[Pages],
            _ => &[],
        }
    }

    /// Returns the smallest value that may be asked for.
    pub(crate) fn min_value(self) -> u32 {
        ObjectAttrs::MIN.get(self)
    }
}

impl ObjectAttrs {
    /// The smallest sizes that may be asked for.
    pub(crate) const MIN: Self = Self {
        cqe: 1,
        queues: QpCap {
            send_wr: 1,
            recv_wr: 1,
            send_sge: 1,
            recv_sge: 1,
            inline: 0,
            rdma_ctxs: 0,
        },
        pages: 1,
        mrs: 0,
        mr_type: MrType::MemReg,
        receives: Receives::Own,
    };

    /// Returns where `field` is kept, unless that is narrower, as for [`Field::Mrs`].
    fn field(&mut self, field: Field) -> Option<&mut u32> {
        Some(match field {
            Field::Cqe => &mut self.cqe,
            Field::SendWr => &mut self.queues.send_wr,
            Field::RecvWr => &mut self.queues.recv_wr,
            Field::RdmaCtxs => &mut self.queues.rdma_ctxs,
            Field::SendSge => &mut self.queues.send_sge,
            Field::RecvSge => &mut self.queues.recv_sge,
            Field::Inline => &mut self.queues.inline,
            Field::Pages => &mut self.pages,
            Field::Mrs => return None,
        })
    }

    /// Returns the value of `field`.
    pub(crate) fn get(mut self, field: Field) -> u32 {
        let mrs = self.mrs.into();
        self.field(field).map_or(mrs, |value| *value)
    }

    /// Returns the sizes with `field` set to `value`.
    pub(crate) fn with(mut self, field: Field, value: u32) -> Self {
        match self.field(field) {
            Some(old) => *old = value,
            None => self.mrs = value.try_into().unwrap_or(u16::MAX),
        }
        self
    }
}
