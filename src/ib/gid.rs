// SPDX-License-Identifier: GPL-2.0

//! A port's GID entries, and the references on them, which the core counts in a private structure.

use super::{
    types::path::{GidEntry, GidType},
    Handle, Port, Transport,
};
use crate::sys::{c, layout::Address};
use core::ptr::null_mut;
use kernel::{error::to_result, prelude::*};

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
    fn gid_table_length(self) -> i32 {
        // SAFETY: The device and the port are valid.
        unsafe { c::rdmastress_gid_table_length(self.device().as_ptr(), self.number()) }
    }

    /// Returns the entries of the GID table that are in use and that a GRH can name.
    pub(super) fn gids(self) -> Result<KVec<GidEntry>> {
        let mut table = KVec::new();
        for index in (0..=u8::MAX).take(self.gid_table_length().max(0) as usize) {
            let Some(entry) = Gid::get(self, index.into()) else {
                continue;
            };
            // SAFETY: We hold a reference to the entry, whose GID and type are constant. A GID is
            // plain bytes.
            let (gid, gid_type) = unsafe { ((*entry.0).gid.raw, (*entry.0).gid_type) };
            let gid_type = match gid_type {
                c::IB_GID_TYPE_ROCE_UDP_ENCAP => GidType::RoceV2,
                _ if self.transport() == Transport::Roce => GidType::RoceV1,
                _ => GidType::InfiniBand,
            };
            let gid = gid.into();
            table.push(
                GidEntry {
                    index,
                    gid,
                    gid_type,
                },
                GFP_KERNEL,
            )?;
        }
        Ok(table)
    }

    /// Returns the MAC address of the interface that a RoCE GID belongs to.
    pub(super) fn mac_of_gid(self, index: u8) -> Result<[u8; 6]> {
        let (entry, mut mac) = (Gid::get(self, index.into()).ok_or(ENODEV)?, [0; 6]);
        // SAFETY: We hold a reference to the entry, and `mac` has room for a MAC address.
        to_result(unsafe { c::rdma_read_gid_l2_fields(entry.0, null_mut(), mac.as_mut_ptr()) })?;
        Ok(mac)
    }

    /// Returns how many references consumers have on the GIDs, unless that cannot be read.
    pub(super) fn gid_references(self) -> Option<i64> {
        let mut gids = (0..self.gid_table_length())
            .filter_map(|index| Gid::get(self, index))
            .peekable();
        gids.peek().is_none_or(Gid::is_count).then_some(())?;
        gids.map(|gid| Some(gid.count()? - OWN)).sum()
    }
}
