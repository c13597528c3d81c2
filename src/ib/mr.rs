// SPDX-License-Identifier: GPL-2.0

//! Memory regions.

use super::{Handle, Pd};
use crate::sys::c;
use core::ptr::null_mut;
use kernel::prelude::*;

/// A fast-registration memory region.
///
/// # Invariants
///
/// `raw` is an MR of `pd` that this value owns.
pub(crate) struct Mr<'a> {
    pub(super) raw: Handle<c::ib_mr>,
    pd: &'a Pd<'a>,
}

impl<'a> Mr<'a> {
    /// Allocates an MR that can map `pages`.
    pub(crate) fn new(pd: &'a Pd<'a>, pages: u32) -> Result<Self> {
        Self::of_type(pd, c::IB_MR_TYPE_MEM_REG, pages)
    }

    pub(super) fn of_type(pd: &'a Pd<'a>, kind: c::ib_mr_type, pages: u32) -> Result<Self> {
        // SAFETY: The PD is valid.
        let raw = Handle::new(unsafe { c::ib_alloc_mr(pd.raw.0, kind, pages) })?;
        // INVARIANT: Just allocated.
        Ok(Self { raw, pd })
    }
}

impl Drop for Mr<'_> {
    fn drop(&mut self) {
        // SAFETY: By the invariant we own the MR.
        let result = unsafe { c::ib_dereg_mr_user(self.raw.0, null_mut()) };
        self.pd.device.destroyed(result);
    }
}
