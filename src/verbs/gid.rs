// SPDX-License-Identifier: GPL-2.0

//! The references on a port's GID entries, which the core counts in a private structure.

use super::{Handle, Port};
use crate::{probe::Address, sys::c};

/// The references that the table and we ourselves have.
const OWN: i64 = 2;

/// A reference to an entry.
///
/// # Invariants
///
/// The pointer is valid, and owns a reference.
struct Gid(*const c::ib_gid_attr);

impl Gid {
    fn get(port: Port<'_>, index: i32) -> Option<Self> {
        // SAFETY: The device and the port are valid, and the core checks the index.
        let gid = unsafe { c::rdma_get_gid_attr(port.device().as_ptr(), port.number(), index) };
        // INVARIANT: Just taken.
        Handle::new(gid.cast_mut()).ok().map(|gid| Self(gid.0))
    }

    /// Reads what should be the count.
    fn count(&self) -> Option<i64> {
        // SAFETY: This only computes an address.
        let address = Address(unsafe { c::rdmastress_gid_refs_address(self.0) } as u64);
        address.bytes().map(|it| u32::from_ne_bytes(it).into())
    }

    /// Tells whether that follows a reference of ours. Another consumer can spoil a try.
    fn is_count(&self) -> bool {
        (0..8).any(|_| {
            let before = self.count();
            // SAFETY: The entry is valid by the invariant.
            unsafe { c::rdma_hold_gid_attr(self.0) };
            // INVARIANT: Just taken.
            let held = Self(self.0).count();
            before.is_some_and(|it| held == Some(it + 1)) && self.count() == before
        })
    }
}

impl Drop for Gid {
    fn drop(&mut self) {
        // SAFETY: By the invariant, we own a reference.
        unsafe { c::rdma_put_gid_attr(self.0) }
    }
}

impl Port<'_> {
    /// Returns how many references consumers have on the GIDs, unless that cannot be read.
    pub(super) fn gid_references(self) -> Option<i64> {
        // SAFETY: The device and the port are valid.
        let length =
            unsafe { c::rdmastress_gid_table_length(self.device().as_ptr(), self.number()) };
        let mut gids = (0..length)
            .filter_map(|index| Gid::get(self, index))
            .peekable();
        gids.peek().is_none_or(Gid::is_count).then_some(())?;
        gids.map(|gid| Some(gid.count()? - OWN)).sum()
    }
}
