// SPDX-License-Identifier: GPL-2.0

//! The layouts of the data path, alone and under the engine.

#![allow(clippy::arithmetic_side_effects, clippy::indexing_slicing)]

use super::format::ConnectX5;
use super::*;
use crate::engine::{Buffer, Cq, Format, Pages, QpConfig, QpEvent, Receives, Record, Ring};
use crate::engine::{SendQueue, Service};
use crate::qp::Transition;

const RECORDS: u64 = 0x1000;
const SENDS: u64 = 0x2000;
const CQES: u64 = 0x3000;
const MEMORY_SIZE: usize = 0x4000;
const QP: u64 = 0x48;
const CQ: u64 = 0x80;

fn ring(page: u64, log_slots: u64) -> Ring {
    Ring {
        buffer: Buffer {
            pages: Pages::List(vec![page]),
            log_page_size: 12,
        },
        offset: 0,
        log_slots,
        log_stride: 6,
    }
}

/// Eight slots.
fn send_queue() -> SendQueue {
    rings::send_queue(ring(SENDS, 3), RECORDS)
}

fn post(host: &Host, slots: u32) {
    host.write(RECORDS + 4, &slots.to_be_bytes()).unwrap();
}

/// An engine with one QP in RTS, which completes to `cqes`.
fn engine(host: &Host, service: Service, cqes: Ring, context: &[u8]) -> Engine {
    let mut engine = Engine::new(&ConnectX5, Link::InfiniBand);
    let cq = Cq::new(cqes, Record::Bus(RECORDS + 8), 0);
    engine.cqs.insert(CQ, cq);
    let config = QpConfig {
        service,
        special: None,
        sends: Some(send_queue()),
        receives: Receives::None,
        send_cq: CQ,
        receive_cq: CQ,
    };
    engine.create_qp(QP, config);
    for step in [
        Transition::ResetToInit,
        Transition::InitToRtr,
        Transition::RtrToRts,
    ] {
        engine.modify_qp(host, QP, step, 0, context).unwrap();
    }
    engine
}

#[test]
fn a_wqe_must_lie_within_what_is_posted() {
    let host = Host::with_memory(MEMORY_SIZE);
    // Five segments, which take two slots.
    host.write(SENDS + 7, &[5]).unwrap();
    let slots = |index, record| {
        let queue = SendQueue {
            index,
            ..send_queue()
        };
        post(&host, record);
        let wqe = ConnectX5.next_send(&host, &queue);
        wqe.map(|wqe| wqe.map(|wqe| wqe.slots)).ok()
    };
    assert_eq!(slots(0, 0), Some(None));
    assert_eq!(slots(0, 1), None, "half of the WQE is posted");
    assert_eq!(slots(0, 2), Some(Some(2)));
    assert_eq!(slots(0, 8), Some(Some(2)), "the ring is full");
    assert_eq!(slots(0, 9), None, "more is posted than the ring holds");
    assert_eq!(slots(8, 7), None, "the record is behind");
    assert_eq!(slots(0xfff8, 0), Some(Some(2)), "the record has wrapped");
}

#[test]
fn half_a_wqe_fails_its_qp() {
    let host = Host::with_memory(MEMORY_SIZE);
    let mut engine = engine(&host, Service::Rc, ring(CQES, 6), &[]);
    host.write(SENDS + 7, &[5]).unwrap();
    post(&host, 1);
    engine.ring(&host, QP, None);
    let event = QpEvent::Fatal;
    assert_eq!(engine.take_events(), [engine::Event::Qp { qp: QP, event }]);
}

#[test]
fn random_contexts_and_wqes_stop_nothing() {
    let mut state = 1u64;
    let mut random = move || {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        state >> 33
    };
    let opcodes = [0x00, 0x01, 0x08, 0x09, 0x0a, 0x0b, 0x10, 0x11, 0x12, 0x25];
    for service in [Service::Rc, Service::Uc, Service::Ud, Service::Umr].repeat(200) {
        let host = Host::with_memory(MEMORY_SIZE);
        let mut noise: Vec<u8> = (0..0x200).map(|_| random() as u8).collect();
        let mut engine = engine(&host, service, ring(CQES, 6), &noise);
        engine.keys.insert(mkey::region(1, &noise));
        engine.create_qp(QP + 1, qpc::config(&noise));
        _ = engine.modify_qp(&host, QP + 1, Transition::ToError, 0, &[]);
        _ = (rings::cq(&noise), rings::srq(&noise), eq::Eq::new(&noise));

        // Most opcodes and sizes are refused at once, so the first WQE has likely ones.
        noise[3] = opcodes[random() as usize % opcodes.len()];
        noise[7] %= 16;
        noise[12..15].copy_from_slice(&[0, 0, 1]);
        host.write(SENDS, &noise).unwrap();
        for record in [random() % 10, random()] {
            post(&host, record as u32);
            engine.ring(&host, QP, None);
        }
        for qp in [QP, QP + 1] {
            engine
                .modify_qp(&host, qp, Transition::ToReset, 0, &[])
                .unwrap();
        }
        assert!(!engine.has_timers());
    }
}

#[test]
fn a_query_tells_an_overflow_from_a_write_failure() {
    let outside = MEMORY_SIZE as u64;
    for (page, log_slots, status) in [(CQES, 1, 0), (CQES, 0, 0x9), (outside, 1, 0xa)] {
        let host = Host::with_memory(MEMORY_SIZE);
        let mut engine = engine(&host, Service::Rc, ring(page, log_slots), &[]);
        for slot in [SENDS, SENDS + 64] {
            // A signalled NOP.
            host.write(slot + 7, &[1, 0, 0, 0, 8]).unwrap();
        }
        post(&host, 2);
        engine.ring(&host, QP, None);
        let mut output = [0; rings::CQ_CONTEXT + rings::CQ_CONTEXT_SIZE];
        rings::describe_cq(&mut output, &engine.cqs[&CQ]);
        assert_eq!(output[rings::CQ_CONTEXT] >> 4, status);
    }
}

#[test]
fn events_wait_for_room_and_invert_their_owner_bit() {
    let host = Host::with_memory(MEMORY_SIZE);
    let mut input = [0; 0x118];
    Field::bytes(0x110, 8).set(&mut input, CQES);
    input[0x1c] = 7;
    assert!(eq::Eq::new(&input).is_err(), "128 entries need two pages");
    input[0x1c] = 6;
    let mut eq = eq::Eq::new(&input).unwrap();
    (1..=65).for_each(|pages| eq.push(&host, Event::page_request(pages)));
    let first = || [0x27, 0x3f].map(|byte| host.read(CQES + byte, 1).unwrap()[0]);
    assert_eq!(first(), [1, 0]);
    eq.ring(&host, &[0, 0, 0, 1], false);
    assert_eq!(first(), [65, 1]);
}
