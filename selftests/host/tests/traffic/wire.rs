// SPDX-License-Identifier: GPL-2.0

//! The messages between two hosts.

use crate::{
    cmd::traffic::model::{
        bw::Timing,
        diagnosis::{PathFailure, MAX_PROBE_BYTES},
        params::*,
        wire::*,
    },
    ib::types::path::{GidEntry, GidType, PkeyEntry, PortAddress, MTUS},
    report::{Kind, Verdict},
    seeded::for_seeds,
    util::{random::Random, text::Named},
};

fn any_params(random: &mut Random) -> TestParams {
    let mut upto = |most: u32| random.magnitude().clamp(1, most.into()) as u32;
    let qps = upto(MAX_QPS);
    let [rounds, size, cqs] = [MAX_REPEATS, MAX_BW_SIZE, qps].map(&mut upto);
    let [tx_depth, rx_depth, cqe] = [MAX_DEPTH, MAX_DEPTH, MAX_CQE].map(&mut upto);
    let [bw_qps, duration, inline] = [MAX_BW_QPS, MAX_DURATION, MAX_INLINE].map(upto);
    let flags = [random.one_in(2), random.one_in(2)];
    if random.one_in(2) {
        TestParams::Pingpong(Pingpong {
            qps,
            rounds,
            size: size.min(MAX_PINGPONG_SIZE),
            cqs,
            mode: random.pick(Mode::ALL),
            split: flags[0],
            srq: flags[1],
        })
    } else {
        let op = random.pick(Op::ALL);
        let sweep = random.one_in(2);
        TestParams::Bw(Bw {
            op,
            qps: bw_qps,
            size: if sweep {
                size.max(2).next_power_of_two()
            } else {
                size
            },
            sweep,
            duration: Some(duration).filter(|_| !sweep && random.one_in(2)),
            inline: if op == Op::Read { 0 } else { inline },
            verify: random.one_in(2),
            iters: rounds,
            capped: flags[0],
            tx_depth,
            rx_depth,
            cqe,
            bidir: flags[1],
        })
    }
}

fn any_path(random: &mut Random) -> PathEnd {
    let gid = GidEntry {
        index: random.bits() as u8,
        gid: ((0xfe80 << 112) | u128::from(random.bits())).into(),
        gid_type: random.pick(GidType::ALL),
    };
    let pkey = PkeyEntry {
        index: random.bits() as u16,
        pkey: random.bits() as u16,
    };
    let gid = random.pick(&[None, Some(gid)]);
    PathEnd {
        address: PortAddress {
            lid: random.bits() as u32,
            gid,
            needs_grh: gid.is_some() && random.one_in(2),
            pkey: random.pick(&[None, Some(pkey)]),
            mtu: random.pick(&MTUS),
            max_reads: random.bits() as u8,
        },
        psn_seed: random.bits(),
        retry: random.below(8) as u8,
        ack_timeout: random.below(32) as u8,
    }
}

fn any_message(random: &mut Random) -> Message {
    let test = TestRequest {
        token: random.bits(),
        seed: random.bits(),
        passes: random.between(0, MAX_PASSES.into()) as u16,
        uses_cm: random.one_in(2),
        params: any_params(random),
    };
    let reason = Reason::of("é\n\x1bx".repeat(random.below(60)));
    let verdict = random.pick(&[
        Verdict::Pass,
        Verdict::Skip,
        Verdict::Inconclusive,
        Verdict::Fail,
    ]);
    let qps = random.between(1, 2 * QpNumbers::CAPACITY as u64);
    let numbers = QpNumbers::of((0..qps).map(|_| random.between(2, 0xff_ffff) as u32));
    let timing = Timing {
        messages: random.magnitude(),
        nanos: random.magnitude(),
        peak: random.magnitude(),
    };
    let messages = [
        Message::Start(test),
        Message::ExtraPass(test),
        Message::Connect {
            token: random.bits(),
            index: random.bits() as u32,
        },
        Message::Busy,
        Message::Refused(reason),
        Message::Heartbeat(random.bits()),
        Message::Ready(RemoteBuffer {
            address: random.bits(),
            rkey: random.bits() as u32,
        }),
        Message::Credit(random.magnitude()),
        Message::Timing(random.below(SWEEP_SIZES) as u8, timing),
        Message::Result(TestResult {
            verdict,
            kind: random.pick(Kind::ALL),
            reason,
            path_failure: random.pick(&[
                None,
                Some(PathFailure::Lost),
                Some(PathFailure::Unresolved),
            ]),
        }),
        Message::Path(any_path(random)),
        Message::Qps(numbers),
        Message::Probe(random.between(1, MAX_PROBE_BYTES.into()) as u32),
    ];
    random.pick(&messages)
}

#[test]
fn a_message_survives_the_wire_and_its_padding() {
    for_seeds(3000, |random| {
        let message = any_message(random);
        let mut bytes = message.encode().bytes().to_vec();
        // What a request can carry on InfiniBand.
        let request = matches!(
            message,
            Message::Start(_) | Message::ExtraPass(_) | Message::Connect { .. } | Message::Probe(_)
        );
        assert!(bytes.len() <= if request { 56 } else { MAX_FRAME_BYTES });
        bytes.resize(bytes.len() + random.below(100), 0);
        assert_eq!(Message::decode(&bytes), Ok(message));
    });
}

#[test]
fn a_cut_changed_or_lengthened_frame_is_refused() {
    for_seeds(1000, |random| {
        let bytes = any_message(random).encode().bytes().to_vec();
        assert!((0..bytes.len()).all(|end| Message::decode(&bytes[..end]).is_err()));
        let mut changed = bytes.clone();
        changed[random.below(bytes.len())] ^= random.between(1, 255) as u8;
        assert!(Message::decode(&changed).is_err());
        assert_eq!(
            Message::decode(&[&bytes[..], &[0, 1]].concat()),
            Err(DecodeError::Oversized)
        );
        changed = bytes;
        changed[4] = VERSION + 1;
        assert_eq!(
            Message::decode(&changed),
            Err(DecodeError::Version(VERSION + 1))
        );
    });
}

#[test]
fn a_forged_frame_gives_only_what_is_safe_to_use() {
    for_seeds(20_000, |random| {
        let mut bytes = any_message(random).encode().bytes().to_vec();
        bytes.truncate(bytes.len() - 4);
        for _ in 0..random.between(1, 4) {
            let at = 5 + random.below(bytes.len() - 5);
            let any = random.bits() as u8;
            bytes[at] = random.pick(&[0, 1, 255, any]);
        }
        bytes.drain(..5);
        bytes.remove(1);
        crate::fuzzed::wire::check(&bytes);
    });
}

#[test]
fn a_peer_cannot_name_a_group_or_a_management_qp() {
    for_seeds(20, |random| {
        for gid in [
            "ff02::1",
            "::",
            "::ffff:224.0.0.1",
            "::ffff:255.255.255.255",
        ] {
            let mut end = any_path(random);
            end.address.gid = Some(GidEntry {
                index: 0,
                gid: gid.parse().unwrap(),
                gid_type: GidType::RoceV2,
            });
            let frame = Message::Path(end).encode();
            assert_eq!(Message::decode(frame.bytes()), Err(DecodeError::Invalid));
        }
    });
    for numbers in [&[][..], &[0], &[17, 1]] {
        let frame = Message::Qps(QpNumbers::of(numbers.iter().copied())).encode();
        assert_eq!(Message::decode(frame.bytes()), Err(DecodeError::Invalid));
    }
}

#[test]
fn a_refusal_has_the_layout_of_version_1() {
    let frame = Message::Refused(Reason::of("no")).encode_as(1);
    assert_eq!(frame.bytes()[..9], *b"RDMS\x01\x05\x0dno");
    let error = Message::decode(frame.bytes()).unwrap_err().to_string();
    assert!(error.contains("version 1 and version 2") && error.contains("same release"));
    assert_eq!(Reason::of(&error).to_string(), error);
}
