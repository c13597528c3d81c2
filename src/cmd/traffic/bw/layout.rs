// SPDX-License-Identifier: GPL-2.0

//! How a device reaches the buffer of a `bw`: by SGEs, through an MR, or by its global rkey.

use crate::{
    cmd::traffic::model::{
        params::{Bw, Op, USUAL_SGES},
        Role,
    },
    ib::{Access, Buffer, Port, Transport},
};
use kernel::page::PAGE_SIZE;

/// The buffer of one side.
pub(in crate::cmd::traffic) struct Layout<'a> {
    pub(in crate::cmd::traffic) port: Port<'a>,
    pub(in crate::cmd::traffic) role: Role,
    pub(in crate::cmd::traffic) params: &'a Bw,
}

impl Layout<'_> {
    /// Tells whether the device can reach the largest message.
    #[inline(never)]
    pub(in crate::cmd::traffic) fn fits(&self) -> bool {
        let device = self.port.device();
        if self.uses_global_rkey() {
            return self.params.buffer_bytes() <= Buffer::max_chunk_bytes(device).into();
        }
        if device.max_mapping_bytes().is_none() || self.fits_small_pages() {
            return true;
        }
        let queues = device.largest().queues;
        let max_sges = match self.params.op {
            Op::Read => device.max_read_sges().min(queues.send_sge),
            _ => queues.send_sge,
        };
        !self.is_remote() && self.chunks_per_message() <= max_sges.min(queues.recv_sge)
    }

    /// Returns what the side's MR is registered for, if it has one.
    #[inline(never)]
    pub(super) fn mr_access(&self) -> Option<Access> {
        let saves_sges = self.chunks_per_message() > USUAL_SGES && self.fits_small_pages();
        let has_mr = self.port.device().has_fast_registration() && (self.is_remote() || saves_sges);
        has_mr.then(|| self.access())
    }

    /// Returns how many SGEs the largest message takes.
    #[inline(never)]
    pub(super) fn sges(&self) -> u32 {
        self.mr_access().map_or(self.chunks_per_message(), |_| 1)
    }

    /// Returns how many bytes at a time should be contiguous.
    #[inline(never)]
    pub(super) fn chunk_bytes(&self) -> u32 {
        let device = self.port.device();
        let bytes = self.params.buffer_bytes();
        let needed = if self.uses_global_rkey() {
            bytes
        } else if self.mr_access().is_some() {
            // An MR that has few pages needs large ones.
            bytes.div_ceil(device.largest().pages.max(1).into())
        } else {
            0
        };
        let wanted = needed.max(self.params.size.into());
        wanted.min(Buffer::max_chunk_bytes(device).into()) as u32
    }

    fn access(&self) -> Access {
        let Self { port, role, params } = *self;
        let is_target = params.is_target(role);
        // On iWARP the response to a READ is a WRITE to the requester.
        let is_read_sink = port.transport() == Transport::Iwarp && params.sends(role);
        Access {
            local_write: true,
            remote_read: params.op == Op::Read && is_target,
            remote_write: params.op == Op::Write && is_target
                || params.op == Op::Read && is_read_sink,
            remote_atomic: false,
        }
    }

    /// Tells whether the peer needs a key to the buffer.
    fn is_remote(&self) -> bool {
        let access = self.access();
        access.remote_read || access.remote_write
    }

    fn uses_global_rkey(&self) -> bool {
        self.params.exposes_memory(self.role) && !self.port.device().has_fast_registration()
    }

    /// Tells whether an MR holds the buffer in the CPU's pages. A bounce buffer is aligned to no more.
    fn fits_small_pages(&self) -> bool {
        let device = self.port.device();
        let max_bytes = u64::from(device.largest().pages) * PAGE_SIZE as u64;
        let chunk_bytes = self
            .params
            .size
            .next_power_of_two()
            .min(Buffer::max_chunk_bytes(device));
        let chunks_bytes = self
            .params
            .buffer_bytes()
            .next_multiple_of(chunk_bytes.max(1).into());
        device.has_fast_registration() && chunks_bytes <= max_bytes
    }

    fn chunks_per_message(&self) -> u32 {
        let chunk_bytes = Buffer::max_chunk_bytes(self.port.device());
        self.params.size.div_ceil(chunk_bytes.max(1))
    }
}
