// SPDX-License-Identifier: GPL-2.0

//! A port's GID entries, and the references on them, which the core counts in a private structure.

use super::{
    types::path::{GidEntry, GidType},
    Port, Transport,
};
use crate::sys::{
    c,
    compat::{EADDRNOTAVAIL, EHOSTUNREACH},
    layout::Address,
};
use core::{net::Ipv6Addr, ptr::null_mut};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
};

/// The references that are no consumer's: the table's, and ours while we read the count.
const OWN_REFERENCES: i64 = 2;
/// How often the location of the count is tested. Another consumer can change it during a test.
const LAYOUT_TRIES: usize = 8;
/// How long a neighbour may take to answer. That allows for the three requests of ARP.
const RESOLVE_MS: u32 = 3000;

/// A reference to an entry of a GID table.
///
/// # Invariants
///
/// `raw` is valid, and this value owns a reference to it.
struct GidRef {
    raw: *const c::ib_gid_attr,
}

impl GidRef {
    fn get(port: Port<'_>, index: i32) -> Option<Self> {
        // SAFETY: The device and the port are valid, and the core checks the index.
        let raw = unsafe { c::rdma_get_gid_attr(port.device().as_ptr(), port.number(), index) };
        // INVARIANT: Unless it returned an error, the core has given us a reference.
        from_err_ptr(raw.cast_mut()).ok().map(|raw| Self { raw })
    }

    /// Reads the word where the core's private structure is assumed to keep the reference count.
    fn count(&self) -> Option<i64> {
        // SAFETY: This only computes an address.
        let address = Address(unsafe { c::rdmastress_gid_refs_address(self.raw) } as u64);
        address.bytes().map(|word| u32::from_ne_bytes(word).into())
    }

    /// Tells whether [`Self::count`] really is the count, by taking a reference and dropping it.
    fn has_known_layout(&self) -> bool {
        (0..LAYOUT_TRIES).any(|_| {
            let before = self.count();
            // SAFETY: The entry is valid by the invariant.
            unsafe { c::rdma_hold_gid_attr(self.raw) };
            // INVARIANT: The reference was just taken.
            let extra = Self { raw: self.raw };
            let during = extra.count();
            drop(extra);
            before.is_some_and(|before| during == Some(before + 1)) && self.count() == before
        })
    }
}

impl Drop for GidRef {
    fn drop(&mut self) {
        // SAFETY: By the invariant, we own a reference.
        unsafe { c::rdma_put_gid_attr(self.raw) }
    }
}

impl Port<'_> {
    fn gid_table_length(self) -> i32 {
        // SAFETY: The device and the port are valid.
        unsafe { c::rdmastress_gid_table_length(self.device().as_ptr(), self.number()) }
    }

    /// Returns an entry of the GID table, if it is in use.
    pub(super) fn gid(self, index: u8) -> Option<GidEntry> {
        let entry = GidRef::get(self, index.into())?;
        // SAFETY: The entry is valid by its invariant, and its GID and type are constant. A GID is
        // plain bytes.
        let (gid, gid_type) = unsafe { ((*entry.raw).gid.raw, (*entry.raw).gid_type) };
        Some(GidEntry {
            index,
            gid: gid.into(),
            gid_type: match gid_type {
                c::IB_GID_TYPE_ROCE_UDP_ENCAP => GidType::RoceV2,
                _ if self.transport() == Transport::Roce => GidType::RoceV1,
                _ => GidType::InfiniBand,
            },
        })
    }

    /// Returns the entries of the GID table that are in use and that a GRH can name.
    pub(crate) fn gids(self) -> Result<KVec<GidEntry>> {
        let mut table = KVec::new();
        let indices = (0..=u8::MAX).take(self.gid_table_length().max(0) as usize);
        for entry in indices.filter_map(|index| self.gid(index)) {
            table.push(entry, GFP_KERNEL)?;
        }
        Ok(table)
    }

    /// Returns the MAC address of the next hop from a RoCE GID to `to`, and the route's hop limit.
    ///
    /// Fails with `EHOSTUNREACH` if there is no route, or the neighbour does not answer.
    pub(super) fn resolve_next_hop(self, index: u8, to: Ipv6Addr) -> Result<([u8; 6], u8)> {
        let entry = GidRef::get(self, index.into()).ok_or(EADDRNOTAVAIL)?;
        let to = c::ib_gid { raw: to.octets() };
        let mut mac = [0; 6];
        // SAFETY: The entry is valid by its invariant, and `mac` has room for a MAC address.
        let hop_limit =
            unsafe { c::rdmastress_resolve_next_hop(entry.raw, &to, RESOLVE_MS, mac.as_mut_ptr()) };
        match to_result(hop_limit) {
            Ok(()) => Ok((mac, hop_limit.try_into().unwrap_or(u8::MAX))),
            Err(ENOMEM) => Err(ENOMEM),
            Err(_) => Err(EHOSTUNREACH),
        }
    }

    /// Returns the MAC address of the interface that a RoCE GID belongs to.
    pub(super) fn mac_of_gid(self, index: u8) -> Result<[u8; 6]> {
        let entry = GidRef::get(self, index.into()).ok_or(ENODEV)?;
        let mut mac = [0; 6];
        // SAFETY: The entry is valid by its invariant, and `mac` has room for a MAC address.
        to_result(unsafe { c::rdma_read_gid_l2_fields(entry.raw, null_mut(), mac.as_mut_ptr()) })?;
        Ok(mac)
    }

    /// Returns how many references consumers have on the GIDs, unless that cannot be read.
    pub(super) fn gid_references(self) -> Option<i64> {
        let mut gids = (0..self.gid_table_length())
            .filter_map(|index| GidRef::get(self, index))
            .peekable();
        if !gids.peek().is_none_or(GidRef::has_known_layout) {
            return None;
        }
        gids.map(|gid| Some(gid.count()? - OWN_REFERENCES)).sum()
    }
}
