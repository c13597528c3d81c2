// SPDX-License-Identifier: GPL-2.0

//! CQs, SRQs, flushes and doorbells.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::rig::{opcode::*, Syndrome::*, *};
use crate::host::BadAddress;

fn arm(rig: &mut Rig, cq: u64, sequence: u64, solicited_only: bool, consumed: u64) {
    let arm = Arm {
        sequence,
        solicited_only,
        consumed,
    };
    rig.engine.arm_cq(cq, arm);
}

fn events(rig: &mut Rig) -> usize {
    rig.engine.take_events().len()
}

#[test]
fn one_arming_gives_one_event() {
    let mut rig = Rig::pair(Service::Rc, &[]);
    arm(&mut rig, A, 0, false, 0);
    assert_eq!(events(&mut rig), 0);
    rig.send(A, NOP, &[]);
    rig.send(A, NOP, &[]);
    assert_eq!(
        rig.engine.take_events(),
        [Event::Completion { eq: 0, cq: A }]
    );
    arm(&mut rig, A, 0, false, 1);
    assert_eq!(
        events(&mut rig),
        0,
        "the driver had not seen the last event"
    );
    arm(&mut rig, A, 1, false, 1);
    assert_eq!(events(&mut rig), 1, "a completion was waiting");
    arm(&mut rig, A, 2, false, 2);
    assert_eq!(events(&mut rig), 0);
}

#[test]
fn arming_for_solicited_completions_ignores_the_rest() {
    let mut rig = Rig::pair(Service::Rc, &[]);
    (0..3).for_each(|_| rig.receive(B, &[]));
    rig.send(A, SEND, &[]);
    arm(&mut rig, B, 0, true, 0);
    rig.send(A, SEND, &[]);
    assert_eq!(events(&mut rig), 0);
    rig.post(A, SEND, SOLICITED, 0, &[]);
    assert_eq!(events(&mut rig), 1);
    arm(&mut rig, B, 1, true, 2);
    assert_eq!(events(&mut rig), 1);
    arm(&mut rig, B, 2, true, 3);
    assert_eq!(events(&mut rig), 0);
    rig.post(B, 0x3f, 0, 0, &[]);
    assert_eq!(events(&mut rig), 1, "an error counts as solicited");
}

#[test]
fn a_polled_cq_wraps_and_a_full_one_fails_its_qps() {
    let mut rig = Rig::pair(Service::Rc, &[]);
    rig.create(4, Service::Rc, |config| config.receive_cq = A);
    rig.connect(4, 4, &[]);
    for _ in 0..3 {
        (0..SLOTS).for_each(|_| rig.send(A, NOP, &[]));
        assert_eq!(rig.poll(A).len() as u64, SLOTS);
    }
    assert_eq!(events(&mut rig), 0);
    (0..SLOTS + 2).for_each(|_| rig.send(A, NOP, &[]));
    let fatal = |qp| Event::Qp {
        qp,
        event: QpEvent::Fatal,
    };
    let overrun = Event::Cq {
        cq: A,
        error: CqError::Overrun,
    };
    assert_eq!(rig.engine.take_events(), [overrun, fatal(A), fatal(4)]);
    assert_eq!(rig.errors(A), [None; SLOTS as usize]);
    assert!(rig.is_in(4, State::Error) && rig.is_in(B, State::ReadyToSend));
}

#[test]
fn a_qp_in_error_flushes_what_is_posted_later_until_it_is_reset() {
    let mut rig = Rig::pair(Service::Rc, &[(RNR_RETRIES, 7)]);
    rig.post(A, SEND, 0, 0, &[]);
    rig.receive(A, &[]);
    rig.modify(A, Transition::ToError);
    assert_eq!(rig.errors(A), [Some(Flushed); 2]);
    rig.post(A, SEND, 0, 0, &[]);
    rig.receive(A, &[]);
    rig.wait();
    let flushed: Vec<_> = rig
        .poll(A)
        .iter()
        .map(|entry| (entry.is_send, entry.index))
        .collect();
    assert_eq!(flushed, [(true, 1), (false, 1)]);
    rig.modify(A, Transition::ToReset);
    assert!(!rig.engine.has_timers());
}

#[test]
fn an_srq_follows_its_links_and_outlives_a_qp() {
    let mut rig = Rig::pair(Service::Rc, &[]);
    rig.create(B, Service::Rc, |config| {
        config.receives = Receives::Shared(SRQ)
    });
    rig.connect(B, A, &[]);
    (0..4).for_each(|_| rig.receive(SRQ, &[]));
    rig.engine.srqs.get_mut(&SRQ).unwrap().limit = 3;
    for expected in [vec![], vec![Event::SrqLimit { srq: SRQ }], vec![]] {
        rig.send(A, SEND, &[]);
        assert_eq!(rig.engine.take_events(), expected);
    }
    rig.modify(B, Transition::ToError);
    let event = QpEvent::LastWqe;
    assert_eq!(rig.engine.take_events(), [Event::Qp { qp: B, event }]);
    let entries: Vec<_> = rig.poll(B).iter().map(|entry| entry.index).collect();
    assert_eq!(entries, [0, 3, 6]);
}

#[test]
fn a_doorbell_speaks_only_of_the_next_wqe() {
    let mut rig = Rig::pair(Service::Rc, &[]);
    for index in [0, 0] {
        rig.write_wqe(A, 0x3f, SIGNALLED, 0, &[]);
        let announced = Announced {
            index,
            opcode: NOP,
            size: 1,
        };
        rig.engine.ring(&rig.ram, A, Some(announced));
    }
    assert_eq!(rig.errors(A), [None, Some(LocalQpOperation)]);
}

#[test]
fn a_queue_outside_memory_fails_its_qp() {
    let mut rig = Rig::new(Link::InfiniBand);
    rig.create(A, Service::Rc, |config| {
        config.sends.as_mut().unwrap().record = Some(Record::Bus(u64::MAX));
    });
    rig.connect(A, A, &[]);
    let event = QpEvent::Fatal;
    assert_eq!(rig.engine.take_events(), [Event::Qp { qp: A, event }]);
}

#[test]
fn a_read_continues_at_the_start_of_its_ring() {
    let rig = Rig::new(Link::InfiniBand);
    rig.put(DATA, b"..abcdefgh..");
    let ring = Ring {
        buffer: Buffer {
            pages: Pages::List(vec![DATA]),
            log_page_size: 12,
        },
        offset: 2,
        log_slots: 2,
        log_stride: 1,
    };
    assert_eq!(ring.read(&rig.ram, 7, 5).unwrap(), b"ghabc");
    assert!(ring.read(&rig.ram, 0, 9).is_err());
}

#[test]
fn no_wqe_stops_the_engine() {
    let mut seed = 1u64;
    let mut random = || {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
        seed >> 33
    };
    for service in [Service::Rc, Service::Uc, Service::Ud, Service::Mlx] {
        for _ in 0..60 {
            let mut rig = Rig::pair(service, &[]);
            let words = [0, 8, KEY, DATA, 0x8000_0008, 0x7fff_ffff, 0xffff_ffff];
            let word = |_| (words[random() as usize % words.len()] as u32).to_be_bytes();
            let body: Vec<u8> = (0..20).flat_map(word).collect();
            let length = random() as usize % 6 * 16;
            rig.send(A, 8 + random() % 11, &[body[..length].to_vec()]);
            assert_eq!(rig.poll(A).len(), 1);
        }
    }
}

/// A guest that posts one more WQE whenever the record at `DATA` is read, up to 1,000.
struct Feeder<'a> {
    ram: &'a Ram,
    posted: Cell<u64>,
}

impl Memory for Feeder<'_> {
    fn read(&self, address: u64, length: usize) -> Result<Vec<u8>, BadAddress> {
        if address != DATA {
            return self.ram.read(address, length);
        }
        self.posted.set((self.posted.get() + 1).min(1000));
        Ok((self.posted.get() as u32).to_be_bytes().to_vec())
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), BadAddress> {
        self.ram.write(address, bytes)
    }

    fn publish(&self, address: u64, entry: &[u8]) -> Result<(), BadAddress> {
        self.ram.publish(address, entry)
    }
}

#[test]
fn a_queue_that_is_fed_for_ever_takes_turns() {
    for feeds_sends in [true, false] {
        let mut rig = Rig::new(Link::InfiniBand);
        rig.create(A, Service::Rc, |config| {
            match (&mut config.sends, &mut config.receives) {
                (Some(queue), _) if feeds_sends => queue.record = Some(Record::Bus(DATA)),
                (_, Receives::Own { record, .. }) => *record = Record::Bus(DATA),
                _ => unreachable!(),
            }
        });
        rig.connect(A, A, &[]);
        // Nothing polls the CQ, so it would overrun.
        rig.engine.cqs.clear();
        let Rig { engine, ram } = &mut rig;
        let posted = Cell::new(0);
        let feeder = Feeder { ram, posted };
        if feeds_sends {
            engine.ring(&feeder, A, None);
        } else {
            engine.fail(A, None);
            engine.run(&feeder);
        }
        assert_eq!(feeder.posted.get(), SLOTS + 1);
        engine.tick(&feeder, Instant::now() + Duration::from_secs(1));
        assert_eq!(feeder.posted.get(), 2 * (SLOTS + 1));
    }
}

#[test]
fn a_full_ring_of_sends_needs_no_timer() {
    let mut rig = Rig::pair(Service::Rc, &[]);
    (0..SLOTS).for_each(|_| rig.write_wqe(A, NOP, SIGNALLED, 0, &[]));
    rig.engine.ring(&rig.ram, A, None);
    assert_eq!(rig.errors(A), [None; SLOTS as usize]);
    assert!(!rig.engine.has_timers());
}
