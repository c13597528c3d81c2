// SPDX-License-Identifier: GPL-2.0

//! Shared receive queues.

use super::{
    buffer::BufferRef,
    counters::{event_handler, HandlerContext},
    types::{Object, QpCap},
    Buffer, Cq, EventCounters, Handle, Pd,
};
use crate::sys::{c, compat::EOPNOTSUPP};
use core::ptr::null_mut;
use kernel::{error::to_result, prelude::*};

/// A shared receive queue.
///
/// # Invariants
///
/// - `raw` is an SRQ of `pd` that this value owns, and its handler is given `context`.
/// - `buffer` is mapped for the device of `pd`.
/// - Each QP on it has `cq` as its CQ, or a CQ that the core does not poll if there is none.
pub(crate) struct Srq<'a> {
    pub(super) raw: Handle<c::ib_srq>,
    pub(super) pd: &'a Pd<'a>,
    pub(super) buffer: Option<BufferRef<'a>>,
    /// The CQ for whose slots its receives are posted.
    pub(super) cq: Option<&'a Cq<'a>>,
    context: HandlerContext,
}

impl<'a> Srq<'a> {
    /// Creates an SRQ for `requests` of `sges` each.
    pub(crate) fn new(pd: &'a Pd<'a>, requests: u32, sges: u32) -> Result<Self> {
        Self::with_grant(pd, requests, sges).map(|(srq, _)| srq)
    }

    /// Like [`Self::new`], and also returns the sizes that were granted.
    pub(crate) fn with_grant(pd: &'a Pd<'a>, requests: u32, sges: u32) -> Result<(Self, QpCap)> {
        Self::create(pd, requests, sges, 0, None)
    }

    /// Like [`Self::with_grant`], for an SRQ that receives into `buffer` and counts its events.
    ///
    /// Fails with `EXDEV` if the buffer is of another device.
    pub(crate) fn with_buffer(
        pd: &'a Pd<'a>,
        requests: u32,
        sges: u32,
        buffer: &'a Buffer<'a>,
    ) -> Result<(Self, QpCap)> {
        Self::create(pd, requests, sges, 0, Some(buffer))
    }

    /// Like [`Self::with_buffer`], for QPs on `cq`, which the core may poll but must not share.
    pub(crate) fn for_cq(
        pd: &'a Pd<'a>,
        requests: u32,
        sges: u32,
        buffer: &'a Buffer<'a>,
        cq: &'a Cq<'a>,
    ) -> Result<(Self, QpCap)> {
        // To drain an SRQ, the core would poll for the other consumers of the CQ too.
        if cq.is_pooled() {
            return Err(EINVAL);
        }
        let (mut srq, granted) = Self::with_buffer(pd, requests, sges, buffer)?;
        // INVARIANT: It has no QP and no receive yet.
        srq.cq = cq.callbacks().map(|_| cq);
        Ok((srq, granted))
    }

    pub(super) fn create(
        pd: &'a Pd<'a>,
        requests: u32,
        sges: u32,
        limit: u32,
        buffer: Option<&'a Buffer<'a>>,
    ) -> Result<(Self, QpCap)> {
        // The core calls the driver's method without checking that there is one.
        pd.device.ops().create_srq.ok_or(EOPNOTSUPP)?;
        // cxgb4 has the method even on a card with no SRQs, and then gives `EINVAL`.
        pd.device.max_count(Object::Srq).ok_or(EOPNOTSUPP)?;
        let context = match buffer {
            Some(buffer) if !buffer.device.is(pd.device) => return Err(EXDEV),
            Some(_) => HandlerContext::counting(None)?,
            None => HandlerContext::default(),
        };
        let mut init = c::ib_srq_init_attr {
            srq_type: c::IB_SRQT_BASIC,
            event_handler: Some(event_handler),
            srq_context: context.as_ptr(),
            attr: c::ib_srq_attr {
                max_wr: requests,
                max_sge: sges,
                srq_limit: limit,
            },
            ..Default::default()
        };
        // SAFETY: The PD is valid by its type invariant. It and the context outlive the SRQ, and
        // the context is of the type that the handler expects.
        let raw = Handle::new(unsafe {
            c::ib_create_srq_user(pd.raw.as_ptr(), &mut init, null_mut(), null_mut())
        });
        let raw = raw.map_err(|error| pd.device.record_refusal(Object::Srq, error))?;
        // INVARIANT: Just created, and the buffer was checked above.
        let srq = Self {
            raw,
            pd,
            buffer: buffer.map(BufferRef::new),
            cq: None,
            context,
        };
        let granted = QpCap {
            recv_wr: init.attr.max_wr,
            recv_sge: init.attr.max_sge,
            ..QpCap::default()
        };
        Ok((srq, granted))
    }

    /// Returns the counts of its events, which stay 0 unless it has a buffer.
    pub(crate) fn events(&self) -> &EventCounters {
        self.context.counters()
    }

    /// Sets the size, the limit, both or neither.
    pub(crate) fn modify(&self, requests: Option<u32>, limit: Option<u32>) -> Result {
        let mut attr = c::ib_srq_attr {
            max_wr: requests.unwrap_or(0),
            max_sge: 0,
            srq_limit: limit.unwrap_or(0),
        };
        let mask = requests.map_or(0, |_| c::IB_SRQ_MAX_WR) | limit.map_or(0, |_| c::IB_SRQ_LIMIT);
        // SAFETY: The SRQ is valid by the type invariant. The core changes nothing itself, and the
        // driver's method is reentrant.
        to_result(unsafe { c::ib_modify_srq(self.raw.as_ptr(), &mut attr, mask) })
    }

    /// Asks the driver for the size and the limit.
    pub(crate) fn query(&self) -> Result<(u32, u32)> {
        let mut attr = c::ib_srq_attr::default();
        // SAFETY: The SRQ is valid by the type invariant, and `attr` may be written.
        to_result(unsafe { c::ib_query_srq(self.raw.as_ptr(), &mut attr) })?;
        Ok((attr.max_wr, attr.srq_limit))
    }
}

impl Drop for Srq<'_> {
    fn drop(&mut self) {
        // SAFETY: By the type invariant we own the SRQ. The core refuses if a QP still uses it.
        let result = unsafe { c::ib_destroy_srq_user(self.raw.as_ptr(), null_mut()) };
        self.pd.device.record_destroy(result);
        if result != 0 {
            self.context.leak();
        }
    }
}
