// SPDX-License-Identifier: GPL-2.0

//! Chooses the GID, P_Key and DLID with which a port sends to itself.

use crate::util::text::named;
use core::net::{IpAddr, Ipv6Addr};

/// The bit of a P_Key that makes its port a full member of the partition.
const FULL_MEMBER: u16 = 0x8000;
/// The first multicast LID. The permissive LID, 0xffff, lies above it.
const MULTICAST_LIDS: u32 = 0xc000;
/// The same among Omni-Path's 32-bit LIDs.
const EXTENDED_MULTICAST_LIDS: u32 = 0xf000_0000;

named! {
    /// The protocol that a GID table entry sends with.
    GidType {
        /// InfiniBand.
        InfiniBand = "ib",
        /// RoCE directly over Ethernet.
        RoceV1 = "roce-v1",
        /// RoCE over UDP.
        RoceV2 = "roce-v2",
    }
}

/// An entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct GidEntry {
    /// Its index, which a GRH holds in 8 bits.
    pub(crate) index: u8,
    /// The GID.
    pub(crate) gid: Ipv6Addr,
    /// Its type.
    pub(crate) gid_type: GidType,
}

/// Returns the entry to send from: one for `ip` if that is given, and otherwise the first, which is
/// the port's default GID. RoCE v2 is preferred, as it is by rdma_cm.
pub(crate) fn choose_gid(table: &[GidEntry], ip: Option<IpAddr>) -> Option<GidEntry> {
    table
        .iter()
        .copied()
        .filter(|entry| ip.is_none_or(|ip| entry.gid.to_canonical() == ip.to_canonical()))
        .min_by_key(|entry| (entry.gid_type != GidType::RoceV2, entry.index))
}

/// An entry of a port's P_Key table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PkeyEntry {
    /// Its index.
    pub(crate) index: u16,
    /// The P_Key.
    pub(crate) pkey: u16,
}

impl PkeyEntry {
    /// Tells whether two QPs that both use it can talk. Two limited members cannot.
    pub(crate) fn is_full_member(self) -> bool {
        self.pkey & FULL_MEMBER != 0
    }
}

/// Returns the first full member of a partition, or failing that the first limited one.
pub(crate) fn choose_pkey(table: impl Iterator<Item = PkeyEntry>) -> Option<PkeyEntry> {
    table
        // An entry for partition 0 is unused, whatever its membership bit.
        .filter(|entry| entry.pkey & !FULL_MEMBER != 0)
        .min_by_key(|entry| (!entry.is_full_member(), entry.index))
}

/// Returns the DLID that addresses the port whose LID is `lid`.
///
/// Until a subnet manager assigns one, a port has LID 0 or 0xffff. A driver may refuse either in an
/// address vector. Such a port sends nothing, so any unicast LID will do.
pub(crate) fn loopback_dlid(lid: u32, has_extended_lids: bool) -> u32 {
    let multicast = if has_extended_lids {
        EXTENDED_MULTICAST_LIDS
    } else {
        MULTICAST_LIDS
    };
    if (1..multicast).contains(&lid) {
        lid
    } else {
        1
    }
}
