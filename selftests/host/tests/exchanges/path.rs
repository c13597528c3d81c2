// SPDX-License-Identifier: GPL-2.0

//! The GID, P_Key and DLID of a port's path to itself, on ports that the test machine lacks.

use crate::ib::types::path::{
    choose_gid, choose_pkey, loopback_dlid, match_gid, GidEntry,
    GidType::{self, InfiniBand, RoceV1, RoceV2},
    PkeyEntry,
};

/// The order in which the core fills the table of a card with both versions of RoCE.
const BOTH_VERSIONS: [(&str, GidType); 6] = [
    ("fe80::1", RoceV1),
    ("fe80::1", RoceV2),
    ("::ffff:192.0.2.1", RoceV1),
    ("::ffff:192.0.2.1", RoceV2),
    ("2001:db8::1", RoceV1),
    ("2001:db8::1", RoceV2),
];

fn gid_index(table: &[(&str, GidType)], ip: Option<&str>) -> Option<u8> {
    let entries = table
        .iter()
        .zip(0..)
        .map(|(&(gid, gid_type), index)| GidEntry {
            index,
            gid: gid.parse().unwrap(),
            gid_type,
        });
    choose_gid(
        &entries.collect::<Vec<_>>(),
        ip.map(|ip| ip.parse().unwrap()),
    )
    .map(|entry| entry.index)
}

#[test]
fn roce_v2_is_preferred() {
    assert_eq!(gid_index(&BOTH_VERSIONS, Some("192.0.2.1")), Some(3));
    assert_eq!(gid_index(&BOTH_VERSIONS, Some("2001:db8::1")), Some(5));
    assert_eq!(gid_index(&BOTH_VERSIONS[..3], Some("192.0.2.1")), Some(2));
    assert_eq!(gid_index(&BOTH_VERSIONS, Some("192.0.2.2")), None);
}

#[test]
fn without_an_address_the_default_gid_is_used() {
    assert_eq!(gid_index(&BOTH_VERSIONS, None), Some(1));
    assert_eq!(gid_index(&BOTH_VERSIONS[..1], None), Some(0));
    assert_eq!(
        gid_index(&[("fe80::1", InfiniBand), ("fe80::2", InfiniBand)], None),
        Some(0)
    );
    assert_eq!(gid_index(&[], None), None);
}

/// Returns the index that is chosen, and whether it is a full member.
fn pkey(table: &[u16]) -> Option<(u16, bool)> {
    let entries = table
        .iter()
        .zip(0..)
        .map(|(&pkey, index)| PkeyEntry { index, pkey });
    choose_pkey(entries).map(|entry| (entry.index, entry.is_full_member()))
}

#[test]
fn a_full_member_is_preferred() {
    assert_eq!(pkey(&[0xffff, 0x8001]), Some((0, true)));
    assert_eq!(
        pkey(&[0x7fff, 0, 0x8000, 0x0002, 0x8003, 0xffff]),
        Some((4, true))
    );
    assert_eq!(pkey(&[0x8000, 0x7fff, 0x0001]), Some((1, false)));
    assert_eq!(pkey(&[0, 0x8000]), None);
}

#[test]
fn the_dlid_is_always_unicast() {
    for lid in [1, 7, 0xbfff] {
        assert_eq!(loopback_dlid(lid, false), lid);
    }
    for lid in [0, 0xc000, 0xffff] {
        assert_eq!(loopback_dlid(lid, false), 1);
    }
    assert_eq!(loopback_dlid(0x1_2345, true), 0x1_2345);
    assert_eq!(loopback_dlid(u32::MAX, true), 1);
}

fn entry(index: u8, gid: &str, gid_type: GidType) -> GidEntry {
    GidEntry {
        index,
        gid: gid.parse().unwrap(),
        gid_type,
    }
}

#[test]
fn a_peer_is_answered_from_the_closest_gid_of_its_kind() {
    let mut table: Vec<_> = (0..)
        .zip(BOTH_VERSIONS)
        .map(|(index, (gid, gid_type))| entry(index, gid, gid_type))
        .collect();
    table.push(entry(6, "::ffff:198.51.100.1", RoceV2));
    table.push(entry(7, "fe80::1", RoceV2));
    let answer = |table: &[GidEntry], index, gid, gid_type| {
        match_gid(table, &entry(index, gid, gid_type)).map(|entry| entry.index)
    };
    assert_eq!(answer(&table, 6, "::ffff:192.0.2.2", RoceV2), Some(3));
    assert_eq!(answer(&table, 3, "::ffff:198.51.100.2", RoceV2), Some(6));
    assert_eq!(answer(&table, 3, "::ffff:198.51.100.2", RoceV1), Some(2));
    assert_eq!(answer(&table, 0, "fd00::2", RoceV2), Some(5));
    assert_eq!(answer(&table, 9, "fe80::2", RoceV2), Some(1));
    assert_eq!(answer(&table, 7, "fe80::1", RoceV2), Some(7));
    assert_eq!(answer(&table[..4], 0, "2001:db8::2", RoceV2), None);
    assert_eq!(answer(&table, 0, "fe80::2", InfiniBand), None);

    let guids = [
        entry(0, "fe80::1", InfiniBand),
        entry(1, "fe80::f0", InfiniBand),
    ];
    assert_eq!(answer(&guids, 0, "fe80::f1", InfiniBand), Some(0));
    assert_eq!(answer(&guids, 1, "fe80::f0", InfiniBand), Some(1));
    assert_eq!(answer(&guids, 0, "fec0::1", InfiniBand), Some(0));
}

#[test]
fn only_a_link_local_gid_of_roce_v1_holds_its_mac() {
    let mac = |gid, gid_type| entry(0, gid, gid_type).embedded_mac();
    let link_local = "fe80::202:c9ff:fe12:3456";
    assert_eq!(
        mac(link_local, RoceV1),
        Some([0, 2, 0xc9, 0x12, 0x34, 0x56])
    );
    assert_eq!(mac(link_local, RoceV2), None);
    assert_eq!(mac("::ffff:192.0.2.1", RoceV1), None);
}

#[test]
fn two_pkeys_need_one_partition_and_a_full_member() {
    let talk = |own, peer| {
        let [own, peer] = [own, peer].map(|pkey| PkeyEntry { index: 0, pkey });
        own.can_reach(peer)
    };
    assert!(talk(0xffff, 0xffff) && talk(0x7fff, 0xffff) && talk(0x8001, 0x0001));
    assert!(!talk(0x7fff, 0x7fff) && !talk(0xffff, 0x8001));
}
