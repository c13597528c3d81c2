// SPDX-License-Identifier: GPL-2.0

//! Drives both chips as their drivers do. The offsets are those of the drivers' structures.

#![allow(clippy::arithmetic_side_effects, clippy::indexing_slicing)]

use std::time::Duration;

use super::*;
use crate::field::build;

const MAILBOX: u64 = 0x1000;
const MTT: u64 = 0x2000;
const RECORDS: u64 = 0x3000;
const DATA: u64 = 0x4000;
// Each ring is one page, whose number is also that of its MTT entry and of its MPT entry.
const EQ_PAGE: u64 = 5;
const CQ_PAGE: u64 = 6;
const QP_PAGE: u64 = 7;
const DATA_KEY: u64 = 0x800;
const CQ: u64 = 0x80;
const QP: u64 = 0x48;
const EQ: u64 = 5;
const SEND: u64 = 0x0a;

/// Offset, length and value.
type Bytes = (usize, usize, u64);

fn bytes(length: usize, values: &[Bytes]) -> Vec<u8> {
    let field = |&(offset, length, value): &Bytes| (Field::bytes(offset, length), value);
    build(length, &values.iter().map(field).collect::<Vec<_>>())
}

/// An RC QP that is connected to itself, with four slots of 64 bytes in each ring.
struct Driver {
    model: Model,
    host: Host,
    is_arbel: bool,
}

impl Driver {
    fn new(chip: &'static dyn Chip) -> Self {
        let mut driver = Self {
            model: Model::new(chip, Link::InfiniBand),
            host: Host::with_memory(0x10000),
            is_arbel: chip.announces_sends(),
        };
        driver.run(0xffa, 1, &[(0x0f, 1, 4)]);
        driver.run(
            0x07,
            0,
            &[(0xfb, 1, 17), (0x100, 8, MTT), (0x138, 8, RECORDS)],
        );
        driver.run(0x0d, 8, &[(0, 4, 0xf00), (8, 4, 8), (0x18, 8, u64::MAX)]);
        for page in [EQ_PAGE, CQ_PAGE, QP_PAGE] {
            driver.store(MTT + page * 8, 8, &[(0, 8, (page << 12) | 1)]);
            driver.run(0x0d, page, &[(8, 4, page), (0x2c, 8, MTT + page * 8)]);
        }
        let (eq, cq, qp): (&[Bytes], &[Bytes], &[Bytes]) = if driver.is_arbel {
            (
                &[(0x0c, 1, 1), (0x17, 1, 128), (0x1c, 4, EQ_PAGE << 8)],
                &[(0x0c, 1, 3), (0x14, 4, EQ), (0x1c, 4, CQ_PAGE << 8)],
                &[
                    (0x20, 1, 1),
                    (0x26, 2, 1),
                    (0x28, 1, 8),
                    (0x6c, 4, QP_PAGE << 8),
                    (0x80, 4, 0x100),
                    (0x84, 4, 2),
                    (0xa4, 4, 1),
                ],
            )
        } else {
            (
                &[(0x0c, 1, 1), (0x1c, 4, EQ_PAGE * 8)],
                &[
                    (0x0c, 1, 3),
                    (0x17, 1, EQ),
                    (0x1c, 4, CQ_PAGE * 8),
                    (0x38, 8, RECORDS),
                ],
                &[
                    (0x1e, 2, 1),
                    (0x20, 1, 8),
                    (0xa0, 8, RECORDS + 8),
                    (0xcc, 4, QP_PAGE * 8),
                ],
            )
        };
        driver.run(0x13, EQ, eq);
        assert_eq!(driver.command(0x12, EQ, 1 << 4), 0);
        driver.run(0x16, CQ, cq);
        let common = [(9, 2, 0x1212), (0x14, 4, QP), (0x7c, 4, CQ), (0x9c, 4, CQ)];
        let context = common.iter().chain(qp);
        let mailbox: Vec<Bytes> = context
            .map(|&(at, length, value)| (at + 8, length, value))
            .collect();
        if !driver.is_arbel {
            let owners = [0, 64, 128, 192].map(|slot| (slot, 1, 0x80));
            driver.store(QP_PAGE << 12, 0x100, &owners);
        }
        for transition in [0x19, 0x1a, 0x1b] {
            driver.run(transition, QP, &mailbox);
        }
        driver
    }

    fn store(&self, address: u64, length: usize, values: &[Bytes]) {
        self.host.write(address, &bytes(length, values)).unwrap();
    }

    fn load(&self, address: u64, length: usize) -> u64 {
        Field::bytes(0, length).get(&self.host.read(address, length).unwrap())
    }

    /// Returns the status.
    fn command(&mut self, opcode: u64, modifier: u64, input: u64) -> u64 {
        let fields = [
            (0, 8, input),
            (8, 4, modifier),
            (0x18, 4, (1 << 23) | opcode),
        ];
        for (index, word) in bytes(HCR_SIZE, &fields).chunks(4).enumerate() {
            self.model
                .write(&self.host, HCR + 4 * index, word.try_into().unwrap());
        }
        STATUS.get(&self.model.hcr)
    }

    fn run(&mut self, opcode: u64, modifier: u64, mailbox: &[Bytes]) {
        self.store(MAILBOX, 0x1000, mailbox);
        assert_eq!(self.command(opcode, modifier, MAILBOX), 0, "{opcode:#x}");
    }

    fn inject(&mut self, fault: Fault) {
        self.model.inject(&self.host, fault).unwrap();
    }

    /// Posts a receive and a signalled send of four inline bytes, both the first of their queues.
    fn send(&mut self, links_it: bool) {
        let ring = QP_PAGE << 12;
        let list = [(0, 4, 4), (4, 4, DATA_KEY), (8, 8, DATA), (20, 4, 0x100)];
        let data = [(11, 1, 8), (16, 4, 0x8000_0004), (20, 4, 0xfeed_f00d)];
        let control = [(3, 1, SEND), (7, 1, 2)];
        self.store(RECORDS + 8, 4, &[(0, 4, 1)]);
        if self.is_arbel {
            self.store(ring + 16, 32, &list);
            self.store(ring + 0x100, 32, &data);
            self.store(ring + 0x1c0, 8, if links_it { &control } else { &[] });
            self.store(RECORDS + 16, 4, &[(0, 4, 1)]);
            let doorbell = bytes(8, &[(0, 1, 1), (3, 1, SEND), (4, 3, QP), (7, 1, 2)]);
            self.model.doorbell(&self.host, 0x1010, &doorbell);
        } else {
            self.store(ring + 0x100, 32, &list);
            self.store(ring, 32, &[&control[..], &data].concat());
            self.model
                .doorbell(&self.host, 0x1014, &bytes(4, &[(0, 3, QP)]));
        }
    }

    fn cqe(&self, index: u64, offset: u64, length: usize) -> u64 {
        self.load((CQ_PAGE << 12) + index * 32 + offset, length)
    }
}

#[test]
fn connectx3_completes_a_send_and_its_receive() {
    let mut driver = Driver::new(&ConnectX3);
    driver.send(true);
    assert_eq!(driver.load(DATA, 4), 0xfeed_f00d);
    assert_eq!([driver.cqe(0, 0, 4), driver.cqe(0, 0x14, 4)], [QP, 4]);
    let last_bytes = [0, 1, 2].map(|index| driver.cqe(index, 0x1f, 1));
    assert_eq!(last_bytes, [0x01, 0x4a, 0x80]);
}

#[test]
fn arbel_names_each_wqe_by_its_offset() {
    let mut driver = Driver::new(&Arbel);
    driver.send(true);
    assert_eq!(driver.load(DATA, 4), 0xfeed_f00d);
    assert_eq!(driver.cqe(0, 0x18, 8), 0x0400_0000);
    assert_eq!(driver.cqe(1, 0x18, 8), 0x0100_0a80_0000);
}

#[test]
fn an_unlinked_send_is_lost_only_with_its_doorbell() {
    for (doorbells, is_linked, arrives) in [(1, false, true), (0, true, true), (0, false, false)] {
        let mut driver = Driver::new(&Arbel);
        driver.inject(Fault::Doorbells(doorbells));
        driver.send(is_linked);
        assert_eq!(
            driver.load(DATA, 4) != 0,
            arrives,
            "{doorbells} {is_linked}"
        );
    }
}

#[test]
fn a_vanished_peer_exceeds_the_retries() {
    let mut driver = Driver::new(&ConnectX3);
    driver.inject(Fault::Vanish(0));
    driver.send(true);
    assert!(driver.model.has_timers());
    let later = Instant::now() + Duration::from_secs(1);
    driver.model.tick(&driver.host, later);
    assert_eq!(driver.load(DATA, 4), 0);
    assert_eq!([0, 1].map(|index| driver.cqe(index, 0x1b, 1)), [0x15, 0x05]);
}

#[test]
fn events_wait_for_room_in_their_ring() {
    for chip in [&Arbel as &dyn Chip, &ConnectX3] {
        let mut driver = Driver::new(chip);
        for cq in 1..=3 {
            driver
                .model
                .resources
                .eqs
                .post(&driver.host, Event::overrun(cq));
        }
        let first_entry = (EQ_PAGE << 12) + 4;
        assert_eq!(driver.load(first_entry, 4), 1);
        if driver.is_arbel {
            driver.model.write(&driver.host, 0x83028, [0, 0, 0, 1]);
        } else {
            driver
                .model
                .doorbell(&driver.host, 0x1808, &[0x80, 0, 0, 1]);
        }
        assert_eq!(driver.load(first_entry, 4), 3);
    }
}

#[test]
fn a_cq_can_be_moderated_and_not_resized() {
    let mut driver = Driver::new(&ConnectX3);
    assert_eq!(driver.command(0x102c, CQ, MAILBOX), 0);
    assert_eq!(driver.command(0x2c, CQ, MAILBOX), Status::BadOpcode as u64);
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
    for chip in [&Arbel as &dyn Chip, &ConnectX3].repeat(200) {
        let mut driver = Driver::new(chip);
        for _ in 0..8 {
            let byte = [(0, 1, random())];
            driver.store(MAILBOX + random() % 0xd8, 1, &byte);
        }
        for (opcode, number) in [(0x19, QP), (0x1a, QP), (0x1b, QP), (0x35, 1), (0x0d, 9)] {
            driver.command(opcode, number, MAILBOX);
        }
        driver.send(true);
        let noise: Vec<u8> = (0..0x200).map(|_| random() as u8).collect();
        driver.host.write(QP_PAGE << 12, &noise).unwrap();
        driver.store(RECORDS + 16, 4, &[(0, 4, random())]);
        driver
            .model
            .doorbell(&driver.host, 0x10, &bytes(8, &[(4, 3, QP)]));
        driver
            .model
            .doorbell(&driver.host, 0x14, &bytes(4, &[(0, 3, QP)]));
        assert_eq!(driver.command(0x21, QP, 0), 0);
        assert!(!driver.model.has_timers());
    }
}

#[test]
fn only_a_live_qp_is_counted_for_using_unmapped_icm() {
    for (is_reset, count) in [(true, 0), (false, 1)] {
        let mut driver = Driver::new(&Arbel);
        driver.send(true);
        if is_reset {
            // A QP in error is polled until then.
            assert_eq!(driver.command(0x1e, QP, 0), 0);
            assert_eq!(driver.command(0x21, QP, 0), 0);
        }
        driver.model.icm.unmap_all();
        let later = Instant::now() + Duration::from_secs(1);
        driver.model.tick(&driver.host, later);
        assert_eq!(driver.host.memory.counters()[0], ("dma_unmapped", 0));
        let doorbell = bytes(8, &[(4, 3, QP)]);
        driver.model.doorbell(&driver.host, 0x10, &doorbell);
        assert_eq!(driver.host.memory.counters()[0].1.min(1), count);
    }
}

#[test]
fn no_other_fault_ends_a_fatal_error() {
    for fault in [Fault::None, Fault::Vanish(5)] {
        let mut driver = Driver::new(&ConnectX3);
        driver.inject(Fault::Fatal);
        driver.inject(fault);
        driver.send(true);
        assert_eq!(driver.load(DATA, 4), 0);
    }
}
