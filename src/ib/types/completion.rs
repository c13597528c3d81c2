// SPDX-License-Identifier: GPL-2.0

//! Work completions, and the requests for their events.

use super::{Opcode, Status};
use crate::util::text::named;

/// A work completion, as the driver gave it.
///
/// After an error, only `id`, `status`, `vendor` and `qp` have a meaning.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Completion {
    /// The `wr_id` of its request.
    pub(crate) id: u64,
    /// How the request ended.
    pub(crate) status: Status,
    /// The vendor's code for an error.
    pub(crate) vendor: u32,
    /// The address of its QP, to tell that from others. It is not for reports.
    pub(crate) qp: u64,
    /// The plainest request that its opcode stands for. For a receive that an RDMA WRITE consumed,
    /// that is [`Opcode::WriteImm`].
    pub(crate) opcode: Option<Opcode>,
    /// The length of a message that was received.
    pub(crate) bytes: u32,
    /// The immediate data, in host byte order, if its flags say that it has any.
    pub(crate) immediate: Option<u32>,
    /// The key that the message invalidated, if its flags say that there is one.
    pub(crate) invalidated_rkey: Option<u32>,
    /// The number of the QP that sent a datagram.
    pub(crate) src_qp: u32,
}

/// What a CQ is armed for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Arming {
    /// `IB_CQ_SOLICITED`, and not `IB_CQ_NEXT_COMP`.
    pub(crate) solicited: bool,
    /// `IB_CQ_REPORT_MISSED_EVENTS`.
    pub(crate) report_missed: bool,
}

named! {
    /// Where the core polls a CQ for its consumer.
    PollContext {
        /// In the consumer's thread, when that asks.
        Direct = "IB_POLL_DIRECT",
        /// In a softirq.
        Softirq = "IB_POLL_SOFTIRQ",
        /// In a work item on the CPU of the interrupt.
        Workqueue = "IB_POLL_WORKQUEUE",
        /// In a work item on any CPU.
        UnboundWorkqueue = "IB_POLL_UNBOUND_WORKQUEUE",
    }
}

impl PollContext {
    /// Those for which a device has a pool of CQs.
    pub(crate) const POOLED: [Self; 3] = [Self::Softirq, Self::Workqueue, Self::UnboundWorkqueue];
}

/// How a consumer gets a CQ.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum CqKind {
    /// From `ib_create_cq`. The consumer arms and polls it.
    #[default]
    Created,
    /// From `ib_alloc_cq`. The core arms and polls it.
    Allocated(PollContext),
    /// The same from `ib_cq_pool_get`. Other consumers share it, and the core keeps it until the
    /// device is removed.
    Pooled(PollContext),
}

impl CqKind {
    /// Tells whether it is shared with other consumers.
    pub(crate) fn is_pooled(self) -> bool {
        matches!(self, Self::Pooled(_))
    }
}
