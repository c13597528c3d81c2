// SPDX-License-Identifier: GPL-2.0

//! Protection domains.

use super::{types::Object, Buffer, Device, Handle, OWNER};
use crate::sys::c;
use core::ptr::null_mut;
use kernel::prelude::*;

/// `IB_PD_UNSAFE_GLOBAL_RKEY`.
const GLOBAL_RKEY: u32 = 1;

/// A protection domain.
///
/// # Invariants
///
/// `raw` is a PD of `device` that this value owns.
pub(crate) struct Pd<'a> {
    pub(super) raw: Handle<c::ib_pd>,
    pub(super) device: &'a Device,
}

impl<'a> Pd<'a> {
    /// Allocates a PD.
    pub(crate) fn new(device: &'a Device) -> Result<Self> {
        Self::with_flags(device, 0)
    }

    /// Allocates a PD with a key by which the peer of any of its QPs can read and write all the
    /// memory that the device can. Only `force=1` may lead here.
    pub(crate) fn with_global_rkey(device: &'a Device) -> Result<Self> {
        Self::with_flags(device, GLOBAL_RKEY)
    }

    fn with_flags(device: &'a Device, flags: u32) -> Result<Self> {
        // SAFETY: The device is valid and outlives the PD, and the name is static.
        let raw = unsafe { c::__ib_alloc_pd(device.as_ptr(), flags, OWNER.as_char_ptr()) };
        let raw = Handle::new(raw).map_err(|error| device.record_refusal(Object::Pd, error))?;
        // INVARIANT: Just allocated.
        Ok(Self { raw, device })
    }

    /// Returns the address of `buffer` under the global rkey, and that key, if the PD has one.
    ///
    /// Fails with `EMSGSIZE` unless the buffer is contiguous.
    pub(crate) fn global_address(&self, buffer: &Buffer<'_>) -> Result<Option<(u64, u32)>> {
        let raw = self.raw.as_ptr();
        // SAFETY: The PD is valid by the type invariant, and these fields never change.
        let (flags, rkey) = unsafe { ((*raw).flags, (*raw).unsafe_global_rkey) };
        if flags & GLOBAL_RKEY == 0 {
            return Ok(None);
        }
        let segment = buffer.segment(0, buffer.bytes())?;
        if segment.bytes < buffer.bytes() {
            return Err(EMSGSIZE);
        }
        Ok(Some((segment.dma_address, rkey)))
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
