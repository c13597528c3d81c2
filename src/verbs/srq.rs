// SPDX-License-Identifier: GPL-2.0

//! Shared receive queues.

use super::{Buffer, Handle, Pd};
use crate::{shape::Queues, sys::c};
use core::ptr::null_mut;
use kernel::prelude::*;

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
    pub(crate) fn with_grant(pd: &'a Pd<'a>, requests: u32, sges: u32) -> Result<(Self, Queues)> {
        // The core calls the driver's method without checking that there is one.
        pd.device.ops().create_srq.ok_or(EOPNOTSUPP)?;
        let mut init = c::ib_srq_init_attr {
            srq_type: c::IB_SRQT_BASIC,
            ..Default::default()
        };
        (init.attr.max_wr, init.attr.max_sge) = (requests, sges);
        // SAFETY: The PD is valid, and the attributes point to nothing.
        let raw = unsafe { c::ib_create_srq_user(pd.raw.0, &mut init, null_mut(), null_mut()) };
        let raw = Handle::new(raw)?;
        let granted = Queues {
            recv_wr: init.attr.max_wr,
            recv_sge: init.attr.max_sge,
            ..Queues::default()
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
}

impl Drop for Srq<'_> {
    fn drop(&mut self) {
        // SAFETY: By the invariant we own the SRQ.
        let result = unsafe { c::ib_destroy_srq_user(self.raw.0, null_mut()) };
        self.pd.device.destroyed(result);
    }
}
