// SPDX-License-Identifier: GPL-2.0

//! The CQ and the buffer of a control connection.

use crate::ib::{
    cm::CmId,
    types::{Opcode, QpCap},
    Buffer, Cq, Pd, Port, QpSpec, Span, WorkRequest,
};
use kernel::prelude::*;

/// Messages that can be on their way in each direction. iWARP cannot wait for a receive, so this
/// exceeds what a side sends unprompted: its timings, its beats and a few credits.
pub(super) const SLOTS: u64 = 64;
pub(super) const SLOT: usize = 256;

/// What the control QP is made from.
pub(super) struct ChannelResources<'a> {
    pub(super) cq: Cq<'a>,
    pub(super) buffer: Buffer<'a>,
}

pub(super) fn span(slot: u64, bytes: usize) -> Span {
    Span {
        offset: slot as usize * SLOT,
        bytes: bytes as u32,
    }
}

impl<'a> ChannelResources<'a> {
    pub(super) fn new(port: Port<'a>) -> Result<Self> {
        let buffer = Buffer::new(port.device(), 2 * SLOTS as usize * SLOT, SLOT as u32)?;
        Ok(Self {
            cq: Cq::new(port.device(), 2 * SLOTS as u32)?,
            buffer,
        })
    }

    pub(super) fn spec(&'a self, port: Port<'a>, pd: &'a Pd<'a>) -> QpSpec<'a> {
        let (send_wr, recv_wr) = (SLOTS as u32, SLOTS as u32);
        let queues = QpCap {
            send_wr,
            recv_wr,
            send_sge: 1,
            recv_sge: 1,
            ..QpCap::default()
        };
        QpSpec {
            buffer: Some(&self.buffer),
            ..QpSpec::new(port, pd, &self.cq, queues)
        }
    }

    /// Posts the receives, whose identifiers are their slots. Those of sends follow.
    pub(super) fn prepare(id: &CmId<'_>) -> Result {
        (0..SLOTS).try_for_each(|slot| post_receive(id, slot))
    }
}

/// Posts a receive into `slot`.
pub(super) fn post_receive(id: &CmId<'_>, slot: u64) -> Result {
    id.qp()?
        .post(&WorkRequest::new(Opcode::Receive, slot, &span(slot, SLOT)))
}
