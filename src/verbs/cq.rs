// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use super::{Device, Handle, OWNER};
use crate::sys::c;
use core::ptr::null_mut;
use kernel::prelude::*;

/// A completion queue that is never armed.
///
/// # Invariants
///
/// `raw` is a CQ of `device` that this value owns.
pub(crate) struct Cq<'a> {
    pub(super) raw: Handle<c::ib_cq>,
    device: &'a Device,
}

/// Some drivers call the handler without checking that there is one.
extern "C" fn ignore(_: *mut c::ib_cq, _: *mut c_void) {}

impl<'a> Cq<'a> {
    /// Creates a CQ of at least `entries`.
    pub(crate) fn new(device: &'a Device, entries: u32) -> Result<Self> {
        // The core warns about a size of zero.
        let attr = c::ib_cq_init_attr {
            cqe: entries.max(1),
            ..Default::default()
        };
        let owner = OWNER.as_char_ptr();
        // SAFETY: The device is valid, the name is static, and the handler needs no context.
        let raw = Handle::new(unsafe {
            c::__ib_create_cq(
                device.as_ptr(),
                Some(ignore),
                None,
                null_mut(),
                &attr,
                owner,
            )
        })?;
        // INVARIANT: Just created.
        Ok(Self { raw, device })
    }

    /// Returns how many entries were granted.
    pub(crate) fn entries(&self) -> u32 {
        // SAFETY: The CQ is valid by the invariant, and is never resized.
        unsafe { (*self.raw.0).cqe }.try_into().unwrap_or(0)
    }
}

impl Drop for Cq<'_> {
    fn drop(&mut self) {
        // SAFETY: By the invariant we own the CQ. The core refuses if a QP still uses it.
        let result = unsafe { c::ib_destroy_cq_user(self.raw.0, null_mut()) };
        self.device.destroyed(result);
    }
}
