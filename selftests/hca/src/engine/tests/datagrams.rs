// SPDX-License-Identifier: GPL-2.0

//! UD, the management QPs, the subnet administrator and RoCE's headers.

use super::rig::{opcode::*, Syndrome::*, *};

const QP1_QKEY: u64 = 0x8001_0000;

#[test]
fn a_datagram_follows_the_place_of_its_grh() {
    let mut rig = Rig::pair(Service::Ud, &[]);
    let own = Gid::of_port(1);
    rig.put(DATA, &[0xee; 40]);
    for (gid, header, first) in [(Gid(0), None, 0xee), (own, Some(Header::Grh), 0x60)] {
        rig.receive(B, &[data(KEY, DATA, 30), data(KEY, DATA + 30, 12)]);
        rig.send(A, SEND, &[address(1, B, QKEY_VALUE, gid), inline(b"hi")]);
        let got = &rig.poll(B)[0];
        assert_eq!(
            (got.length, got.source_qp, got.source_lid, got.header),
            (42, A, 1, header)
        );
        assert_eq!(
            (rig.get(DATA, 1)[0], rig.get(DATA + 40, 2)),
            (first, b"hi".to_vec())
        );
    }
    assert_eq!(Gid::at(&rig.get(DATA, 40), 8), own);
}

#[test]
fn a_misaddressed_datagram_is_dropped_and_a_long_one_fails() {
    let mut rig = Rig::pair(Service::Ud, &[]);
    rig.receive(B, &[data(KEY, DATA, 4096)]);
    rig.send(A, SEND, &[address(2, B, QKEY_VALUE, Gid(0))]);
    rig.send(A, SEND, &[address(1, 5, QKEY_VALUE, Gid(0))]);
    rig.send(A, SEND, &[address(1, B, QKEY_VALUE + 1, Gid(0))]);
    rig.send(A, SEND, &[address(1, B, QKEY_VALUE, Gid(1))]);
    assert_eq!(rig.errors(B), []);
    for length in [MTU, MTU + 1] {
        rig.send(
            A,
            SEND,
            &[address(1, B, 1 << 31, Gid(0)), data(KEY, DATA, length)],
        );
    }
    assert_eq!(rig.errors(B), [None]);
    assert_eq!(
        rig.errors(A),
        [None, None, None, None, None, Some(LocalLength)]
    );
    assert!(rig.is_in(A, State::SendError));
}

/// `A` as QP1.
fn management(link: Link, service: Service) -> Rig {
    let mut rig = Rig::new(link);
    rig.create(A, service, |config| {
        config.special = Some(Special { port: 1, qp: 1 })
    });
    rig.connect(A, 0, &[]);
    rig.receive(A, &[data(KEY, DATA, 296)]);
    rig
}

#[test]
fn a_packet_built_by_the_driver_reaches_qp1_unless_the_link_is_down() {
    let lrh = [0, 2, 0, 1, 0, 0, 0, 1];
    let bth = [0x64, 0x10, 0xff, 0xff, 0, 0, 0, 1, 0, 0, 0, 0];
    let deth = [0x80, 1, 0, 0, 0, 0, 0, 1];
    let headers = [&lrh[..], &bth, &deth].concat();
    for (link, expected) in [(Link::InfiniBand, vec![(43, 1)]), (Link::Down, vec![])] {
        let mut rig = management(link, Service::Mlx);
        rig.post(
            A,
            SEND,
            0,
            0,
            &[inline(&headers), inline(b"mad\0"), inline(&[0; 4])],
        );
        let got: Vec<_> = rig
            .poll(A)
            .iter()
            .map(|got| (got.length, got.source_qp))
            .collect();
        assert_eq!(got, expected);
    }
}

#[test]
fn the_administrator_knows_the_paths_between_the_ports() {
    for (dgid, status, lids) in [(Gid::of_port(2), 0, [0, 2, 0, 1]), (Gid(5), 3, [0; 4])] {
        let mut rig = management(Link::InfiniBand, Service::Ud);
        let mut mad = [0; 256];
        (mad[1], mad[3], mad[17]) = (0x03, 0x01, 0x35);
        mad[64..80].copy_from_slice(&dgid.0.to_be_bytes());
        mad[80..96].copy_from_slice(&Gid::of_port(1).0.to_be_bytes());
        rig.post(
            A,
            SEND,
            0,
            0,
            &[address(SM_LID, 1, QP1_QKEY, Gid(0)), inline(&mad)],
        );
        assert_eq!(rig.poll(A)[0].source_lid, SM_LID);
        let answer = rig.get(DATA + 40, 256);
        assert_eq!(
            (answer[3], answer[4], &answer[96..100]),
            (0x81, status, &lids[..])
        );
    }
}

#[test]
fn roce_v2_gives_a_datagram_an_ipv4_header_with_its_checksum() {
    let mut rig = management(Link::Roce, Service::Ud);
    let gid = Gid(0xffff_c000_0201);
    rig.engine
        .fabric
        .roce_gids
        .insert(0, RoceGid { gid, is_v2: true });
    rig.post(A, SEND, 0, 0, &[address(0, 1, QP1_QKEY, Gid(gid.0 + 1))]);
    assert_eq!(rig.errors(A), []);
    rig.post(A, SEND, 0, 0, &[address(0, 1, QP1_QKEY, gid)]);
    assert_eq!(rig.poll(A)[0].header, Some(Header::Ipv4));
    let header = rig.get(DATA + 20, 20);
    assert_eq!(header[12..], [192, 0, 2, 1, 192, 0, 2, 1]);
    let halves = header
        .chunks(2)
        .map(|half| u32::from(half[0]) * 256 + u32::from(half[1]));
    assert_eq!(halves.sum::<u32>() % 0xffff, 0);
}
