// SPDX-License-Identifier: GPL-2.0

//! Network namespaces and their addresses.

use super::c;
use core::net::IpAddr;
use kernel::prelude::*;

/// An address of a local interface.
#[derive(Clone, Copy)]
pub(crate) struct LocalAddress {
    /// The address.
    pub(crate) ip: IpAddr,
    /// The index of the interface, which is the scope of a link-local address.
    pub(crate) interface: u32,
}

/// A network namespace.
///
/// # Invariants
///
/// The pointer is valid, and owns a reference.
pub(crate) struct Net(*mut c::net);

// SAFETY: The reference may be dropped on any thread.
unsafe impl Send for Net {}
// SAFETY: A namespace does its own locking.
unsafe impl Sync for Net {}

impl Net {
    /// Returns the namespace of the calling task.
    pub(crate) fn current() -> Self {
        // SAFETY: No preconditions but task context.
        // INVARIANT: The shim takes a reference.
        Self(unsafe { c::rdmastress_get_current_net() })
    }

    /// Returns the C structure, which is valid for as long as `self`.
    pub(crate) fn as_ptr(&self) -> *mut c::net {
        self.0
    }

    /// Returns the addresses of all interfaces.
    pub(crate) fn addresses(&self) -> Result<KVec<LocalAddress>> {
        type Found = Result<KVec<LocalAddress>>;

        /// # Safety
        ///
        /// `found` must be an exclusive pointer to a `Found`, and `bytes` valid for `length`.
        unsafe extern "C" fn add(
            found: *mut c_void,
            index: c_int,
            bytes: *const u8,
            length: usize,
        ) {
            // SAFETY: Guaranteed by the caller.
            let found = unsafe { &mut *found.cast::<Found>() };
            // SAFETY: Guaranteed by the caller.
            let bytes = unsafe { core::slice::from_raw_parts(bytes, length) };
            let ipv4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            let ip = ipv4.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from));
            if let (Ok(list), Ok(ip)) = (&mut *found, ip) {
                let interface = index.unsigned_abs();
                if list
                    .push(LocalAddress { ip, interface }, GFP_ATOMIC)
                    .is_err()
                {
                    *found = Err(ENOMEM);
                }
            }
        }

        let mut found: Found = Ok(KVec::new());
        // SAFETY: The namespace is valid by the invariant, and `add` gets what it expects.
        unsafe { c::rdmastress_for_each_address(self.0, Some(add), (&raw mut found).cast()) };
        found
    }
}

impl Drop for Net {
    fn drop(&mut self) {
        // SAFETY: By the invariant, we own a reference.
        unsafe { c::rdmastress_put_net(self.0) }
    }
}
