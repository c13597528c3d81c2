// SPDX-License-Identifier: GPL-2.0

//! Shared receive queues.

use super::{
    handlers,
    types::{Object, QpCap},
    Buffer, Events, Handle, Pd,
};
use crate::sys::{c, compat::EOPNOTSUPP};
use core::ptr::null_mut;
use kernel::{error::to_result, prelude::*};

/// A shared receive queue.
///
/// # Invariants
///
/// `raw` is an SRQ of `pd` that this value owns.
pub(crate) struct Srq<'a> {
    pub(super) raw: Handle<c::ib_srq>,
    pd: &'a Pd<'a>,
    pub(super) buffer: Option<&'a Buffer<'a>>,
}

impl<'a> Srq<'a> {
    /// Creates an SRQ for `requests` of `sges` each.
    pub(crate) fn new(pd: &'a Pd<'a>, requests: u32, sges: u32) -> Result<Self> {
        Self::with_grant(pd, requests, sges).map(|(srq, _)| srq)
    }

    /// Creates an SRQ that receives into `buffer`.
    pub(crate) fn over(
        pd: &'a Pd<'a>,
        requests: u32,
        sges: u32,
        buffer: &'a Buffer<'a>,
    ) -> Result<Self> {
        let mut srq = Self::new(pd, requests, sges)?;
        srq.buffer = Some(buffer);
        Ok(srq)
    }

    /// Like [`Self::new`], and also returns the sizes that were granted.
    pub(crate) fn with_grant(pd: &'a Pd<'a>, requests: u32, sges: u32) -> Result<(Self, QpCap)> {
        Self::create(pd, (requests, sges), 0, None)
    }

    /// Like [`Self::with_grant`], with a limit, and counters for its events.
    pub(super) fn create(
        pd: &'a Pd<'a>,
        (requests, sges): (u32, u32),
        limit: u32,
        events: Option<&'a Events>,
    ) -> Result<(Self, QpCap)> {
        // The core calls the driver's method without checking that there is one.
        pd.device.ops().create_srq.ok_or(EOPNOTSUPP)?;
        // cxgb4 has the method even on a card with no SRQs, and then gives `EINVAL`.
        pd.device.most(Object::Srq).ok_or(EOPNOTSUPP)?;
        let mut init = c::ib_srq_init_attr {
            srq_type: c::IB_SRQT_BASIC,
            event_handler: Some(handlers::happened),
            srq_context: events.map_or(null_mut(), |it| core::ptr::from_ref(it).cast_mut().cast()),
            ..Default::default()
        };
        (init.attr.max_wr, init.attr.max_sge, init.attr.srq_limit) = (requests, sges, limit);
        // SAFETY: The PD is valid, and the context outlives the SRQ.
        let raw = unsafe { c::ib_create_srq_user(pd.raw.0, &mut init, null_mut(), null_mut()) };
        let raw = Handle::new(raw)?;
        let granted = QpCap {
            recv_wr: init.attr.max_wr,
            recv_sge: init.attr.max_sge,
            ..QpCap::default()
        };
        // INVARIANT: Just created.
        Ok((
            Self {
                raw,
                pd,
                buffer: None,
            },
            granted,
        ))
    }

    /// Sets the size, the limit, both or neither.
    pub(crate) fn modify(&self, requests: Option<u32>, limit: Option<u32>) -> Result {
        let mut attr = c::ib_srq_attr {
            max_wr: requests.unwrap_or(0),
            max_sge: 0,
            srq_limit: limit.unwrap_or(0),
        };
        let mask = requests.map_or(0, |_| c::IB_SRQ_MAX_WR) | limit.map_or(0, |_| c::IB_SRQ_LIMIT);
        // SAFETY: The SRQ is valid by the invariant.
        to_result(unsafe { c::ib_modify_srq(self.raw.0, &mut attr, mask) })
    }

    /// Asks the driver for the size and the limit.
    pub(crate) fn query(&self) -> Result<(u32, u32)> {
        let mut attr = c::ib_srq_attr::default();
        // SAFETY: The SRQ is valid by the invariant, and `attr` may be written.
        to_result(unsafe { c::ib_query_srq(self.raw.0, &mut attr) })?;
        Ok((attr.max_wr, attr.srq_limit))
    }
}

impl Drop for Srq<'_> {
    fn drop(&mut self) {
        // SAFETY: By the invariant we own the SRQ.
        let result = unsafe { c::ib_destroy_srq_user(self.raw.0, null_mut()) };
        self.pd.device.destroyed(result);
    }
}
