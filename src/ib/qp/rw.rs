// SPDX-License-Identifier: GPL-2.0

//! READs and WRITEs through the core's `rdma_rw` interface, which maps the memory itself.

use super::Qp;
use crate::{
    ib::{
        cq::Slot,
        types::{Opcode, QpState},
        Device, MrKeys, Span,
    },
    sys::{self, c, compat::EOPNOTSUPP},
};
use core::ptr::{copy_nonoverlapping, null_mut, NonNull};
use kernel::{error::to_result, page::PAGE_SIZE, prelude::*};

/// Pages that are allocated one by one, and are not mapped for DMA.
///
/// # Invariants
///
/// Each of `pages` is a page that this value owns. `device` can reach them only while `is_mapped`.
pub(crate) struct Pages<'a> {
    device: &'a Device,
    pages: KVVec<NonNull<u8>>,
    is_mapped: bool,
}

impl<'a> Pages<'a> {
    /// Allocates `count` zeroed pages.
    pub(crate) fn new(device: &'a Device, count: usize) -> Result<Self> {
        let mut all = Self {
            device,
            pages: KVVec::with_capacity(count, GFP_KERNEL)?,
            is_mapped: false,
        };
        for _ in 0..count {
            // SAFETY: This only allocates, and the caller may sleep.
            let page = NonNull::new(unsafe { c::rdmastress_alloc_zeroed(PAGE_SIZE) });
            // INVARIANT: Just allocated. The vector has room, so the push cannot fail.
            all.pages.push(page.ok_or(ENOMEM)?.cast(), GFP_KERNEL)?;
        }
        Ok(all)
    }

    /// Replaces the first bytes with `source`.
    pub(crate) fn write(&mut self, source: &[u8]) {
        for (page, part) in self.pages.iter().zip(source.chunks(PAGE_SIZE)) {
            // SAFETY: We own the page, `part` is no longer, and no reference to a page exists.
            unsafe { copy_nonoverlapping(part.as_ptr(), page.as_ptr(), part.len()) };
        }
    }

    /// Copies the first bytes to `target`.
    pub(crate) fn read(&self, target: &mut [u8]) {
        for (page, part) in self.pages.iter().zip(target.chunks_mut(PAGE_SIZE)) {
            // SAFETY: We own the page, `part` is no longer, and no reference to a page exists.
            unsafe { copy_nonoverlapping(page.as_ptr(), part.as_mut_ptr(), part.len()) };
        }
    }

    /// Returns a scatterlist with an entry for each page that `span` touches.
    fn sg_list(&self, span: Span) -> Result<KVVec<c::scatterlist>> {
        let end = span.offset.checked_add(span.bytes as usize).ok_or(ERANGE)?;
        let touched = span.offset / PAGE_SIZE..end.div_ceil(PAGE_SIZE);
        let mut list = KVVec::from_elem(c::scatterlist::default(), touched.len(), GFP_KERNEL)?;
        for (entry, index) in list.iter_mut().zip(touched) {
            let page = self.pages.get(index).ok_or(ERANGE)?;
            let start = span.offset.max(index * PAGE_SIZE);
            let stop = end.min((index + 1) * PAGE_SIZE);
            let memory = page.as_ptr().wrapping_add(start % PAGE_SIZE).cast();
            // SAFETY: `entry` is zeroed and may be written, and a page is in the linear map.
            unsafe { c::rdmastress_sg_set(entry, memory, 0, (stop - start) as u32, stop == end) };
        }
        Ok(list)
    }

    /// Tells whether bounce buffers gave `list` addresses that no MR can hold, from `offset` on.
    ///
    /// They need not keep the offset within a page. The addresses stay in a list that is unmapped.
    #[inline(never)]
    fn bounced_with_gap(&self, list: &[c::scatterlist], offset: u32) -> bool {
        let mut listed = 0;
        let mut pairs = list.iter().zip(list.iter().skip(1));
        self.device.max_mapping_bytes().is_some()
            && pairs.any(|(entry, next)| {
                listed += u64::from(entry.length);
                let end = entry.dma_address.wrapping_add(entry.length.into());
                let start = next.dma_address;
                let is_used = listed > offset.into() && start != 0;
                is_used && end != start && (end | start) as usize % PAGE_SIZE != 0
            })
    }
}

impl Drop for Pages<'_> {
    fn drop(&mut self) {
        // A transfer that was forgotten, or that could not be stopped, may still write here.
        if self.is_mapped {
            return;
        }
        for page in &self.pages {
            // SAFETY: By the type invariant we own the page, and the device cannot reach it.
            unsafe { c::rdmastress_free_zeroed(page.as_ptr().cast(), PAGE_SIZE) };
        }
    }
}

/// What a [`Transfer`] moves.
pub(crate) struct TransferSpec<'a> {
    /// The `wr_id` of its completion.
    pub(crate) id: u64,
    /// [`Opcode::Read`] or [`Opcode::Write`].
    pub(crate) opcode: Opcode,
    /// What its scatterlist covers of the local pages.
    pub(crate) local: Span,
    /// How many bytes at the start of the scatterlist it leaves out.
    pub(crate) sg_offset: u32,
    /// The remote MR.
    pub(crate) remote: MrKeys<'a>,
    /// Where in that it starts.
    pub(crate) remote_offset: u64,
}

/// An `rdma_rw_ctx`. Dropping one that has not completed drains its QP.
///
/// # Invariants
///
/// `context` was initialised for `qp`, `sg_list` and `direction`, and the list describes `pages`.
pub(crate) struct Transfer<'t, 'a> {
    qp: &'t Qp<'t>,
    pages: &'t mut Pages<'a>,
    /// The requests point into this, so it must not move.
    context: KBox<c::rdma_rw_ctx>,
    sg_list: KVVec<c::scatterlist>,
    direction: c::dma_data_direction,
    slot: &'t Slot,
    id: u64,
    /// How many requests it takes.
    requests: u32,
    is_posted: bool,
    is_refused: bool,
}

impl<'t, 'a> Transfer<'t, 'a> {
    /// Maps the pages and builds the requests. The inner error is that of `rdma_rw_ctx_init`.
    ///
    /// `qp` must be an RC QP on a CQ that the core polls, and must signal only what asks for that:
    /// the core warns if one of the earlier requests completes with success.
    ///
    /// Fails with `EOPNOTSUPP` if the core needs an MR, and bounce buffers leave a gap in the list.
    pub(crate) fn new(
        qp: &'t Qp<'t>,
        pages: &'t mut Pages<'a>,
        spec: &TransferSpec<'_>,
    ) -> Result<Result<Self>> {
        let direction = match spec.opcode {
            Opcode::Read => c::DMA_FROM_DEVICE,
            Opcode::Write => c::DMA_TO_DEVICE,
            _ => return Err(EINVAL),
        };
        // The core would walk off the end of the list, or divide by the number of SGEs.
        // SAFETY: The QP is valid by its type invariant, and these fields never change.
        let has_sges = unsafe { (*qp.raw.as_ptr()).max_read_sge > 0 };
        let is_valid = spec.sg_offset < spec.local.bytes
            && has_sges
            && qp.qp_type() == c::IB_QPT_RC
            && !qp.signals_all
            && pages.device.is(qp.pd.device)
            && !pages.is_mapped;
        let callbacks = qp.send_cq.callbacks().filter(|_| is_valid).ok_or(EINVAL)?;
        let slot = callbacks.reserve(1)?.first().ok_or(ENOSPC)?;
        let mut sg_list = pages.sg_list(spec.local)?;
        let mut context = KBox::new(c::rdma_rw_ctx::default(), GFP_KERNEL)?;
        // SAFETY: The QP is valid by its type invariant, the list has that many entries of pages
        // that are not mapped, and the offset lies within them. The responder checks the address.
        let requests = unsafe {
            c::rdma_rw_ctx_init(
                &mut *context,
                qp.raw.as_ptr(),
                qp.port.number(),
                sg_list.as_mut_ptr(),
                sg_list.len() as u32,
                spec.sg_offset,
                spec.remote.iova.wrapping_add(spec.remote_offset),
                spec.remote.rkey,
                direction,
            )
        };
        if let Err(error) = to_result(requests) {
            if error == EINVAL && pages.bounced_with_gap(&sg_list, spec.sg_offset) {
                return Err(EOPNOTSUPP);
            }
            return Ok(Err(error));
        }
        pages.is_mapped = true;
        // INVARIANT: Just initialised.
        Ok(Ok(Self {
            qp,
            pages,
            context,
            sg_list,
            direction,
            slot,
            id: spec.id,
            requests: requests.unsigned_abs(),
            is_posted: false,
            is_refused: false,
        }))
    }

    /// Tells whether the core has taken MRs from the QP's pool.
    pub(crate) fn uses_mrs(&self) -> bool {
        // SAFETY: The QP is valid by its type invariant, and is not shared with another thread.
        unsafe { (*self.qp.raw.as_ptr()).mrs_used > 0 }
    }

    /// Posts the requests. The inner error is that of `rdma_rw_ctx_post`.
    ///
    /// Fails with `ENOSPC` unless the send queue could hold them and a drain.
    pub(crate) fn post(&mut self) -> Result<Result> {
        if self.is_posted || self.requests >= self.qp.query()?.queues.send_wr {
            return Err(ENOSPC);
        }
        self.is_posted = true;
        let cqe = self.slot.begin(self.id);
        let (qp, port) = (self.qp.raw.as_ptr(), self.qp.port.number());
        // SAFETY: By the type invariant the context is for this QP, whose CQ keeps the slot. `drop`
        // keeps the pages until the requests have ended.
        let result = unsafe { c::rdma_rw_ctx_post(&mut *self.context, qp, port, cqe, null_mut()) };
        self.is_refused = result != 0;
        Ok(to_result(result))
    }

    /// Makes sure that no request is left in the send queue, and tells whether that worked.
    fn stop(&self) -> bool {
        // The completion is logged just before its slot ends.
        if self.slot.is_pending() {
            sys::sleep(1);
        }
        if !self.slot.is_pending() {
            return true;
        }
        let is_drained = self.qp.drain().is_ok();
        // The last request of a chain that was refused never completes, but the first ones may.
        if is_drained && self.is_refused {
            self.slot.end();
        }
        // A reset discards the requests.
        let is_reset = || self.qp.query().is_ok_and(|qp| qp.state == QpState::Reset);
        !self.slot.is_pending() || is_reset()
    }
}

impl Drop for Transfer<'_, '_> {
    fn drop(&mut self) {
        if !self.stop() {
            return self.pages.device.record_destroy(EBUSY.to_errno());
        }
        // SAFETY: By the type invariant these are the arguments that the context was initialised
        // with, and none of its requests is queued.
        unsafe {
            c::rdma_rw_ctx_destroy(
                &mut *self.context,
                self.qp.raw.as_ptr(),
                self.qp.port.number(),
                self.sg_list.as_mut_ptr(),
                self.sg_list.len() as u32,
                self.direction,
            )
        };
        self.pages.is_mapped = false;
    }
}
