// SPDX-License-Identifier: GPL-2.0

//! Any bytes that a peer sends.

use crate::cmd::traffic::model::{
    bw::Row,
    params::{TestParams, LARGEST, MAX_REPEATS, SIZES},
    wire::{Message, TestResult, LONGEST, MAX_PASSES, VERSION},
};

/// Takes `bytes` as a frame, and then as the type and body of one whose header and sum are right,
/// which a fuzzer would seldom guess.
pub fn check(bytes: &[u8]) {
    receive(bytes);
    let [code, body @ ..] = bytes else {
        return;
    };
    let length = (body.len() + 11) as u8;
    let mut frame = [b"RDMS", &[VERSION, *code, length][..], body].concat();
    let step = |sum: u32, &byte: &u8| (sum ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    frame.extend(frame.iter().fold(0x811c_9dc5, step).to_le_bytes());
    receive(&frame);
}

/// Requires that what is accepted survives the wire again, and is safe to compute with.
fn receive(bytes: &[u8]) {
    let message = match Message::decode(bytes) {
        Ok(message) => message,
        Err(flaw) => return assert!(!flaw.to_string().is_empty()),
    };
    let frame = message.encode();
    let (same, padding) = bytes.split_at(frame.bytes().len());
    assert!(same.len() <= LONGEST && padding.iter().all(|&byte| byte == 0));
    assert_eq!(Message::decode(frame.bytes()), Ok(message));

    match message {
        // Only a reason may be altered on its way in.
        Message::Refused(reason) | Message::Bye(TestResult { reason, .. }) => {
            return assert!(reason.to_string().bytes().all(|it| (32..127).contains(&it)));
        }
        Message::Hello(offer) | Message::Spare(offer) => {
            assert!(offer.passes <= MAX_PASSES);
            check_terms(offer.params);
        }
        Message::Timed(index, timing) => {
            assert!(usize::from(index) < SIZES);
            for size in [(1, 1), (LARGEST, MAX_REPEATS)] {
                let mut row = Row::new(size).unwrap();
                (0..2).for_each(|_| row.add([Some(timing); 2]));
                assert!(row.record().is_ok() && !row.average().1.to_string().is_empty());
            }
        }
        _ => (),
    }
    assert_eq!(frame.bytes(), same);
}

fn check_terms(params: TestParams) {
    assert!(params.to_string().starts_with(params.name()));
    assert!(params.attrs(1).cqe > 0 && params.connections() > 1);
    match params {
        TestParams::Pingpong(it) => {
            let cqs = [0, it.qps - 1].into_iter().flat_map(|qp| it.cqs_of(qp));
            assert!(cqs.max() < Some(it.all_cqs() as usize));
            assert!(it.stride() >= it.size as usize);
            assert!(u64::from(it.cqe()) * u64::from(it.all_cqs()) >= 2 * u64::from(it.qps));
            assert!(params.estimate() > 2 * u64::from(it.qps) * u64::from(it.size));
        }
        TestParams::Bw(it) => {
            assert!((1..=SIZES).contains(&it.sizes().count()));
            for (size, iters) in it.sizes() {
                assert!((1..=it.largest()).contains(&size) && (1..=it.iters).contains(&iters));
            }
            assert!(it.safe_cqe() >= it.tx_depth && params.estimate() > it.largest().into());
        }
    }
}
