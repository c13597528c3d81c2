// SPDX-License-Identifier: GPL-2.0

//! Any bytes that a peer sends.

use crate::cmd::traffic::model::{
    bw::SizeStats,
    diagnosis::MAX_PROBE_BYTES,
    params::{TestParams, MAX_BW_QPS, MAX_BW_SIZE, SWEEP_SIZES},
    wire::{Message, TestResult, MAX_FRAME_BYTES, MAX_PASSES, VERSION},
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
        Err(error) => return assert!(!error.to_string().is_empty()),
    };
    let frame = message.encode();
    let (same, padding) = bytes.split_at(frame.bytes().len());
    assert!(same.len() <= MAX_FRAME_BYTES && padding.iter().all(|&byte| byte == 0));
    assert_eq!(Message::decode(frame.bytes()), Ok(message));

    match message {
        // Only a reason may be altered on its way in.
        Message::Refused(reason) | Message::Result(TestResult { reason, .. }) => {
            return assert!(reason
                .to_string()
                .bytes()
                .all(|byte| (32..127).contains(&byte)));
        }
        Message::Start(request) | Message::ExtraPass(request) => {
            assert!(request.passes <= MAX_PASSES);
            check_params(request.params);
        }
        Message::Timing(index, timing) => {
            assert!(usize::from(index) < SWEEP_SIZES);
            for (size, qps) in [(1, 1), (MAX_BW_SIZE, MAX_BW_QPS)] {
                let mut row = SizeStats::new(size, qps).unwrap();
                (0..2).for_each(|_| row.add([Some(timing); 2]));
                assert!(row.record().is_ok() && !row.average().to_string().is_empty());
            }
        }
        Message::Path(end) => {
            let address = end.address;
            assert!(end.retry <= 7 && end.ack_timeout <= 31);
            assert!(address.mtu.is_power_of_two() && (256..=4096).contains(&address.mtu));
            assert!(address.gid.is_some() || !address.needs_grh);
            assert!(address
                .gid
                .is_none_or(|entry| !entry.gid.to_canonical().is_multicast()));
        }
        Message::Qps(list) => {
            assert!(list.iter().len() > 0);
            assert!(list.iter().all(|number| (2..1 << 24).contains(&number)));
        }
        Message::Probe(bytes) => assert!((1..=MAX_PROBE_BYTES).contains(&bytes)),
        _ => (),
    }
    assert_eq!(frame.bytes(), same);
}

fn check_params(params: TestParams) {
    assert!(params.to_string().starts_with(params.name()));
    assert!(params.attrs(1).cqe > 0 && params.is_valid() && params.qps() > 0);
    match params {
        TestParams::Pingpong(test) => {
            let cqs = [0, test.qps - 1].into_iter().flat_map(|qp| test.cqs_of(qp));
            assert!(cqs.max() < Some(test.all_cqs() as usize));
            assert!(test.stride() >= test.size as usize);
            assert!(u64::from(test.cqe()) * u64::from(test.all_cqs()) >= 2 * u64::from(test.qps));
            assert!(params.estimate() > 2 * u64::from(test.qps) * u64::from(test.size));
        }
        TestParams::Bw(test) => {
            assert!((1..=SWEEP_SIZES).contains(&test.sizes().count()));
            for (size, iters) in test.sizes() {
                assert!((1..=test.size).contains(&size) && (1..=test.iters).contains(&iters));
            }
            assert!(test.safe_cqe() >= test.tx_depth * test.qps);
            assert!(params.estimate() > test.buffer_bytes());
            for number in [0, test.slots() - 1, test.slots(), u64::MAX] {
                let [source, sink] = test.offsets(test.qps - 1, number);
                assert!(source.max(sink) + u64::from(test.size) <= test.buffer_bytes());
            }
        }
    }
}
