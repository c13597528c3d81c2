// SPDX-License-Identifier: GPL-2.0

//! The messages between two hosts.

use crate::{
    cmd::traffic::model::{
        bw::{SizeStats, Timing},
        params::*,
        wire::*,
    },
    report::{Kind, Verdict},
    seeded::for_seeds,
    util::{random::Random, text::Named},
};

fn any_params(random: &mut Random) -> TestParams {
    let mut upto = |most: u32| random.magnitude().clamp(1, most.into()) as u32;
    let qps = upto(MAX_QPS);
    let [rounds, size, cqs] = [MAX_REPEATS, MAX_BW_SIZE, qps].map(&mut upto);
    let [tx_depth, rx_depth, cqe] = [MAX_DEPTH, MAX_DEPTH, MAX_CQE].map(upto);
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
        TestParams::Bw(Bw {
            op: random.pick(Op::ALL),
            size: random.pick(&[None, Some(size)]),
            iters: rounds,
            capped: flags[0],
            tx_depth,
            rx_depth,
            cqe,
            bidir: flags[1],
        })
    }
}

fn any_message(random: &mut Random) -> Message {
    let test = TestRequest {
        token: random.bits(),
        seed: random.bits(),
        passes: random.between(0, MAX_PASSES.into()) as u16,
        params: any_params(random),
    };
    let reason = Reason::of("é\n\x1bx".repeat(random.below(60)));
    let verdict = random.pick(&[
        Verdict::Pass,
        Verdict::Skip,
        Verdict::Inconclusive,
        Verdict::Fail,
    ]);
    let timing = Timing {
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
        Message::Ready(random.bits() as u32),
        Message::Credit(random.magnitude()),
        Message::Timing(random.below(SWEEP_SIZES) as u8, timing),
        Message::Result(TestResult {
            verdict,
            kind: random.pick(Kind::ALL),
            reason,
        }),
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
            Message::Start(_) | Message::ExtraPass(_) | Message::Connect { .. }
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
        let step = |sum: u32, &byte: &u8| (sum ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        bytes.extend(bytes.iter().fold(0x811c_9dc5, step).to_le_bytes());
        match Message::decode(&bytes) {
            Ok(Message::Start(TestRequest { params, .. })) => {
                assert!(params.is_valid() && params.estimate() > 0 && params.attrs(1).cqe > 0);
            }
            Ok(Message::Refused(reason) | Message::Result(TestResult { reason, .. })) => {
                assert!(reason
                    .to_string()
                    .bytes()
                    .all(|byte| (32..127).contains(&byte)));
            }
            Ok(Message::Timing(index, timing)) => {
                let mut row = SizeStats::new((MAX_BW_SIZE, MAX_REPEATS)).unwrap();
                (0..2).for_each(|_| row.add([Some(timing); 2]));
                assert!(usize::from(index) < SWEEP_SIZES && row.record().is_ok());
                assert!(!row.average().to_string().is_empty());
            }
            _ => (),
        }
    });
}
