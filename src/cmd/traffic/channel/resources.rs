// SPDX-License-Identifier: GPL-2.0

//! The CQ and the buffer of a control connection.
//!
//! The buffer has [`SLOTS`] slots for receives, and then as many for sends.

use crate::ib::{
    types::{Opcode, QpCap},
    Buffer, Cq, Pd, Port, Qp, QpSpec, Span, WorkRequest,
};
use kernel::prelude::*;

/// Messages that can be in flight in each direction. iWARP has no RNR retry, so this exceeds all
/// that a side sends without a reply: its timings, its heartbeats, and a few credits or
/// lists of QPs.
pub(super) const SLOTS: u64 = 64;
const SLOT_BYTES: usize = 256;

/// What the control QP is made from.
pub(in crate::cmd::traffic) struct ChannelResources<'a> {
    port: Port<'a>,
    pd: &'a Pd<'a>,
    pub(super) cq: Cq<'a>,
    pub(super) buffer: Buffer<'a>,
}

/// Returns the first `bytes` of a slot.
pub(super) fn slot_span(slot: u64, bytes: usize) -> Span {
    Span {
        offset: slot as usize * SLOT_BYTES,
        bytes: bytes as u32,
    }
}

impl<'a> ChannelResources<'a> {
    #[inline(never)]
    pub(in crate::cmd::traffic) fn new(port: Port<'a>, pd: &'a Pd<'a>) -> Result<KBox<Self>> {
        let device = port.device();
        let buffer = Buffer::new(device, 2 * SLOTS as usize * SLOT_BYTES, SLOT_BYTES as u32)?;
        let cq = Cq::new(device, 2 * SLOTS as u32)?;
        Ok(KBox::new(
            Self {
                port,
                pd,
                cq,
                buffer,
            },
            GFP_KERNEL,
        )?)
    }

    pub(in crate::cmd::traffic) fn qp_spec(&'a self) -> QpSpec<'a> {
        let queues = QpCap {
            send_wr: SLOTS as u32,
            recv_wr: SLOTS as u32,
            send_sge: 1,
            recv_sge: 1,
            ..QpCap::default()
        };
        QpSpec {
            buffer: Some(&self.buffer),
            ..QpSpec::new(self.port, self.pd, &self.cq, queues)
        }
    }

    /// Fills the receive queue of a new control connection.
    pub(in crate::cmd::traffic) fn post_receives(qp: &Qp<'_>) -> Result {
        (0..SLOTS).try_for_each(|slot| post_receive(qp, slot))
    }
}

/// Posts a receive into `slot`, which is also its identifier.
#[inline(never)]
pub(super) fn post_receive(qp: &Qp<'_>, slot: u64) -> Result {
    let span = slot_span(slot, SLOT_BYTES);
    qp.post(&WorkRequest::new(Opcode::Receive, slot, &span))
}
