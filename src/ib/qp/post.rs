// SPDX-License-Identifier: GPL-2.0

//! Work requests, and the state of the QP that takes them.

use crate::{
    ib::{
        buffer::{IOVA, MAX_SGES},
        cm::CmId,
        Buffer, Events, QpView, Span, Srq,
    },
    sys::c,
};
use core::{ops::Range, ptr::null};
use kernel::{error::to_result, prelude::*};

/// The most requests that are posted with one doorbell.
const CHAIN: usize = 16;

/// What a send request does.
#[derive(Clone, Copy)]
pub(crate) enum Opcode {
    /// SEND.
    Send,
    /// RDMA WRITE to the start of the peer's buffer that has this key.
    Write(u32),
    /// RDMA READ from there.
    Read(u32),
}

/// Calls `post` with lists of receives into `span`, one receive for each of `ids`.
fn receives(
    buffer: Option<&Buffer<'_>>,
    span: Span,
    mut ids: Range<u64>,
    post: impl Fn(&c::ib_recv_wr, &mut *const c::ib_recv_wr) -> c_int,
) -> Result {
    let mut list = [c::ib_sge::default(); MAX_SGES];
    let num_sge = buffer.ok_or(EINVAL)?.gather(span, &mut list)?;
    let mut chain = [c::ib_recv_wr::default(); CHAIN];
    while !ids.is_empty() {
        let count = (ids.end - ids.start).min(CHAIN as u64) as usize;
        let mut next = core::ptr::null_mut();
        for (index, wr) in chain.iter_mut().enumerate().take(count).rev() {
            wr.__bindgen_anon_1.wr_id = ids.start + index as u64;
            (wr.next, wr.sg_list, wr.num_sge) = (next, list.as_mut_ptr(), num_sge);
            next = wr;
        }
        // SAFETY: `next` points to the first of the chain, which has at least one.
        to_result(post(unsafe { &*next }, &mut null()))?;
        ids.start += count as u64;
    }
    Ok(())
}

impl CmId<'_> {
    fn qp(&self) -> Result<*mut c::ib_qp> {
        // SAFETY: The identifier is valid by its invariant, and only we set its QP.
        Some(unsafe { (*self.raw.0).qp })
            .filter(|qp| !qp.is_null())
            .ok_or(EINVAL)
    }

    /// Returns the number of the QP, or 0 if there is none.
    pub(crate) fn qp_number(&self) -> u32 {
        // SAFETY: The QP is valid, and its number is constant.
        self.qp().map_or(0, |qp| unsafe { (*qp).qp_num })
    }

    /// Returns what the completions of the QP have as their `qp`. It is not for reports.
    pub(crate) fn qp_key(&self) -> u64 {
        self.qp().map_or(0, |qp| qp as u64)
    }

    /// Returns the asynchronous events of the QP.
    pub(crate) fn qp_events(&self) -> &Events {
        &self.events.qp_events
    }

    /// Returns the QP, for the verbs that do not end its life.
    pub(in crate::ib) fn view(&self) -> Result<QpView<'_>> {
        let qp = self.qp()?;
        // SAFETY: The QP lives as long as the identifier, and is on its port.
        Ok(unsafe { QpView::new(qp, self.port) })
    }

    /// Asks the driver for the state of the QP.
    pub(crate) fn qp_state(&self) -> Result<&'static str> {
        const STATES: [&str; 7] = ["reset", "init", "rtr", "rts", "sqd", "sqe", "error"];
        let state = self.view()?.query()?.state;
        STATES.get(state as usize).copied().ok_or(ERANGE)
    }

    /// Posts a signalled request on `span` of the QP's buffer for each of `ids`.
    ///
    /// After an error, some of them may have been posted.
    pub(crate) fn send(&self, verb: Opcode, span: Span, mut ids: Range<u64>) -> Result {
        let (qp, mut list) = (self.qp()?, [c::ib_sge::default(); MAX_SGES]);
        let mut model = c::ib_rdma_wr::default();
        model.wr.num_sge = self.buffer.ok_or(EINVAL)?.gather(span, &mut list)?;
        model.wr.sg_list = list.as_mut_ptr();
        model.wr.send_flags = c::IB_SEND_SIGNALED as c_int;
        model.remote_addr = IOVA;
        (model.wr.opcode, model.rkey) = match verb {
            Opcode::Send => (c::IB_WR_SEND, 0),
            Opcode::Write(rkey) => (c::IB_WR_RDMA_WRITE, rkey),
            Opcode::Read(rkey) => (c::IB_WR_RDMA_READ, rkey),
        };
        let mut chain = [model; CHAIN];
        while !ids.is_empty() {
            let count = (ids.end - ids.start).min(CHAIN as u64) as usize;
            let mut next = core::ptr::null_mut();
            for (index, request) in chain.iter_mut().enumerate().take(count).rev() {
                request.wr.__bindgen_anon_1.wr_id = ids.start + index as u64;
                request.wr.next = next;
                next = core::ptr::from_mut(request).cast();
            }
            // SAFETY: The QP is valid, the chain is copied at once, and it refers to the buffer
            // that the QP borrows.
            to_result(unsafe { c::rdmastress_post_send(qp, next, &mut null()) })?;
            ids.start += count as u64;
        }
        Ok(())
    }

    /// Posts a receive into `span` of the QP's buffer for each of `ids`.
    pub(crate) fn receive(&self, span: Span, ids: Range<u64>) -> Result {
        let qp = self.qp()?;
        // SAFETY: The QP is valid, the chain is copied at once, and it refers to the buffer that
        // the QP borrows.
        receives(self.buffer, span, ids, |wr, bad| unsafe {
            c::rdmastress_post_recv(qp, wr, bad)
        })
    }

    /// Posts a signalled request that registers the MR of the QP's buffer.
    pub(crate) fn register(&self, id: u64) -> Result {
        let buffer = self.buffer.ok_or(EINVAL)?;
        let (mr, access) = buffer.region.as_ref().ok_or(EINVAL)?;
        let flag = |on: bool, flag: c::ib_access_flags| if on { flag } else { 0 };
        let mut request = c::ib_reg_wr {
            mr: mr.raw.0,
            key: buffer.rkey().ok_or(EINVAL)?,
            access: (c::IB_ACCESS_LOCAL_WRITE
                | flag(access.read, c::IB_ACCESS_REMOTE_READ)
                | flag(access.write, c::IB_ACCESS_REMOTE_WRITE)) as c_int,
            ..Default::default()
        };
        request.wr.__bindgen_anon_1.wr_id = id;
        request.wr.opcode = c::IB_WR_REG_MR;
        request.wr.send_flags = c::IB_SEND_SIGNALED as c_int;
        let request = (&raw const request).cast();
        // SAFETY: The QP is valid, the request is copied at once, and the MR belongs to the buffer
        // that the QP borrows.
        to_result(unsafe { c::rdmastress_post_send(self.qp()?, request, &mut null()) })
    }
}

impl Srq<'_> {
    /// Posts a receive into `span` of the SRQ's buffer for each of `ids`.
    pub(crate) fn receive(&self, span: Span, ids: Range<u64>) -> Result {
        // SAFETY: The SRQ is valid, the chain is copied at once, and it refers to the buffer that
        // the SRQ borrows.
        receives(self.buffer, span, ids, |wr, bad| unsafe {
            c::rdmastress_post_srq_recv(self.raw.0, wr, bad)
        })
    }
}
