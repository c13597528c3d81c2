// SPDX-License-Identifier: GPL-2.0

//! Protection domains.

use super::{types::Object, Device, Handle, OWNER};
use crate::sys::c;
use core::ptr::null_mut;
use kernel::prelude::*;

/// A protection domain.
///
/// # Invariants
///
/// `raw` is a PD of `device` that this value owns. It has no global rkey.
pub(crate) struct Pd<'a> {
    pub(super) raw: Handle<c::ib_pd>,
    pub(super) device: &'a Device,
}

impl<'a> Pd<'a> {
    /// Allocates a PD.
    pub(crate) fn new(device: &'a Device) -> Result<Self> {
        // SAFETY: The device is valid and outlives the PD, and the name is static.
        let raw = unsafe { c::__ib_alloc_pd(device.as_ptr(), 0, OWNER.as_char_ptr()) };
        let raw = Handle::new(raw).map_err(|error| device.record_refusal(Object::Pd, error))?;
        // INVARIANT: Just allocated, without `IB_PD_UNSAFE_GLOBAL_RKEY`.
        Ok(Self { raw, device })
    }

    pub(super) fn local_dma_lkey(&self) -> u32 {
        // SAFETY: The PD is valid by the type invariant, and this field never changes.
        unsafe { (*self.raw.as_ptr()).local_dma_lkey }
    }
}

impl Drop for Pd<'_> {
    fn drop(&mut self) {
        // The core would free a PD under an object that a driver failed to destroy.
        // SAFETY: The PD is valid by the type invariant.
        let result = match unsafe { c::rdmastress_pd_users(self.raw.as_ptr()) } {
            // SAFETY: By the type invariant we own the PD, and no object uses it.
            0 => unsafe { c::ib_dealloc_pd_user(self.raw.as_ptr(), null_mut()) },
            _ => EBUSY.to_errno(),
        };
        self.device.record_destroy(result);
    }
}
