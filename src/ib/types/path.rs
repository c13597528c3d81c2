// SPDX-License-Identifier: GPL-2.0

//! Chooses the GID, P_Key and DLID with which a port sends to itself or to another.

use crate::{
    report::{record, Record},
    util::text::{named, text, Named, Text},
};
use core::net::{IpAddr, Ipv6Addr};
use kernel::prelude::*;

/// The path MTUs that exist, in bytes.
pub(crate) const MTUS: [u16; 5] = [256, 512, 1024, 2048, 4096];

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

impl GidEntry {
    /// Tells whether packets can pass between the two, as far as their types and scopes say.
    pub(crate) fn can_reach(&self, other: &Self) -> bool {
        let scope = |gid: Ipv6Addr| (gid.to_ipv4_mapped().is_some(), gid.is_unicast_link_local());
        self.gid_type == other.gid_type
            && (self.gid_type == GidType::InfiniBand || scope(self.gid) == scope(other.gid))
    }

    /// Returns the MAC address inside a link-local GID of RoCE v1, which has no neighbour discovery.
    pub(crate) fn embedded_mac(&self) -> Option<[u8; 6]> {
        let [.., first, second, third, _, _, fourth, fifth, sixth] = self.gid.octets();
        (self.gid_type == GidType::RoceV1 && self.gid.is_unicast_link_local()).then_some([
            first ^ 2,
            second,
            third,
            fourth,
            fifth,
            sixth,
        ])
    }

    /// Returns it for a report.
    pub(crate) fn record(&self) -> Result<Record> {
        record! {
            "index": u32::from(self.index),
            "value": Text::of(self.gid),
            "type": self.gid_type.name(),
        }
    }
}

/// Returns the entry with which to answer `peer`: of those that can, the closest by prefix.
///
/// A port has its default GID again for each VLAN, so among equals the peer's index is preferred.
pub(crate) fn match_gid(table: &[GidEntry], peer: &GidEntry) -> Option<GidEntry> {
    let rank = |entry: &GidEntry| {
        let shared_bits = (entry.gid.to_bits() ^ peer.gid.to_bits()).leading_zeros();
        // Past the subnet prefix, an InfiniBand GID is a GUID, which says nothing of distance.
        let is_other_guid = peer.gid_type == GidType::InfiniBand && entry.gid != peer.gid;
        let shared_bits = shared_bits.min(if is_other_guid { 64 } else { 128 });
        (128 - shared_bits, entry.index != peer.index, entry.index)
    };
    let candidates = table.iter().filter(|entry| entry.can_reach(peer));
    candidates.copied().min_by_key(rank)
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

    /// Tells whether it is an entry that is in use. One for partition 0 is not, even as a full member.
    pub(crate) fn is_valid(self) -> bool {
        self.pkey & !FULL_MEMBER != 0
    }

    /// Tells whether a QP that uses it can talk to one that uses `other`.
    pub(crate) fn can_reach(self, other: Self) -> bool {
        (self.pkey ^ other.pkey) & !FULL_MEMBER == 0
            && (self.is_full_member() || other.is_full_member())
    }

    fn record(self) -> Result<Record> {
        record! { "index": u32::from(self.index), "value": text!("{:#06x}", self.pkey) }
    }
}

/// Returns the first full member of a partition, or failing that the first limited one.
pub(crate) fn choose_pkey(table: impl Iterator<Item = PkeyEntry>) -> Option<PkeyEntry> {
    table
        .filter(|entry| entry.is_valid())
        .min_by_key(|entry| (!entry.is_full_member(), entry.index))
}

/// What a QP needs to know of the port at each end of its connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PortAddress {
    /// The LID, which RoCE has no use for.
    pub(crate) lid: u32,
    /// The GID, if the port has one.
    pub(crate) gid: Option<GidEntry>,
    /// Whether its packets must have a GRH. If either end's must, both have one.
    pub(crate) needs_grh: bool,
    /// The P_Key, unless the port is in no partition.
    pub(crate) pkey: Option<PkeyEntry>,
    /// The largest path MTU, which is one of [`MTUS`].
    pub(crate) mtu: u16,
    /// The most READs that a QP can have outstanding in each direction.
    pub(crate) max_reads: u8,
}

/// The part of a path that a report shows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PathSummary {
    /// The source GID, if packets have a GRH.
    pub(crate) gid: Option<GidEntry>,
    /// The P_Key, unless the port is in no partition.
    pub(crate) pkey: Option<PkeyEntry>,
    /// The path MTU, in bytes.
    pub(crate) mtu: u16,
}

impl PathSummary {
    /// Adds it to `facts`.
    pub(crate) fn report(&self, facts: &mut Record) -> Result {
        facts.set("gid", self.gid.as_ref().map(GidEntry::record))?;
        facts.set("pkey", self.pkey.map(PkeyEntry::record))?;
        facts.set("mtu", u32::from(self.mtu))
    }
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
