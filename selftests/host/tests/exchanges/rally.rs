// SPDX-License-Identifier: GPL-2.0

//! The books of `pingpong`, against a simulated pair of devices.

use crate::{
    cmd::traffic::model::{
        params::{Mode, Pingpong},
        payload::Payload,
        pingpong::{PingpongState, Step},
        Fault, Role, PATIENCE, TICKS,
    },
    ib::types::{Completion, Status},
    seeded::for_seeds,
    util::random::Random,
};
use std::collections::VecDeque;

fn key(qp: u32) -> u64 {
    0xffff_8880_0000_0000 + u64::from(qp) * 2048
}

struct Pair {
    params: Pingpong,
    books: [PingpongState; 2],
    /// The posted receives of each side, with their slots.
    receives: [VecDeque<(u32, u64)>; 2],
    /// Sends that are on their way: the side, the QP and the identifier.
    sends: VecDeque<(usize, u32, u64)>,
    /// The client's QPs whose sends are never carried out.
    deaf: Vec<u32>,
    log: Vec<(usize, Completion)>,
}

impl Pair {
    fn new(random: &mut Random, rounds: u32) -> Self {
        let (qps, srq) = (random.between(2, 200) as u32, random.one_in(2));
        let params = Pingpong {
            qps,
            rounds,
            size: 64,
            cqs: 1,
            mode: Mode::Poll,
            split: false,
            srq,
        };
        let burst = random.pick(&[16, u32::MAX]);
        let mut books =
            [Role::Client, Role::Server].map(|it| PingpongState::new(params, it, burst).unwrap());
        let receives = books.each_mut().map(|book| {
            (0..qps).for_each(|qp| book.enrol(key(qp)).unwrap());
            (0..qps)
                .map(|slot| (slot, book.next_receive(slot).unwrap()))
                .collect()
        });
        Self {
            params,
            books,
            receives,
            sends: VecDeque::new(),
            deaf: Vec::new(),
            log: Vec::new(),
        }
    }

    fn post(&mut self) {
        for (side, book) in self.books.iter_mut().enumerate() {
            while let Some(turn) = book.next_send() {
                if side == 1 || !self.deaf.contains(&turn.qp) {
                    self.sends.push_back((side, turn.qp, turn.id()));
                }
            }
        }
    }

    /// Lets a tick pass, in which `messages` are delivered.
    fn tick(&mut self, messages: usize) {
        for _ in 0..messages {
            self.post();
            let Some((side, qp, id)) = self.sends.pop_front() else {
                break;
            };
            let (other, srq) = (1 - side, self.params.srq);
            let sent = Completion {
                id,
                qp: key(qp),
                bytes: 64,
                ..Completion::default()
            };
            let place = self.receives[other].iter().position(|it| srq || it.0 == qp);
            let (slot, id) = self.receives[other]
                .remove(place.expect("no receive"))
                .unwrap();
            let received = Completion { id, ..sent };
            let turn = self.books[other].complete(received).unwrap().unwrap();
            assert_eq!((turn.qp, turn.slot), (qp, slot));
            self.receives[other].extend(self.books[other].next_receive(slot).map(|id| (slot, id)));
            assert_eq!(self.books[side].complete(sent), Ok(None));
            self.log.extend([(side, sent), (other, received)]);
        }
        self.books.iter_mut().for_each(PingpongState::tick);
    }
}

#[test]
fn a_slow_device_finishes_without_a_stall() {
    for_seeds(40, |random| {
        let mut pair = Pair::new(random, 6);
        // At one message a tick, a QP waits up to 40 s for its turn.
        let speed = random.pick(&[1, 3, 1000]);
        while !pair.books.iter().all(PingpongState::is_done) {
            pair.tick(speed);
            assert!(!pair.books.iter().any(|it| it.is_stalled(PATIENCE)));
        }
        assert_eq!(pair.log.len() as u32, pair.params.qps * 6 * 4);
    });
}

#[test]
fn exactly_the_stuck_qps_are_named_within_ten_seconds() {
    for_seeds(100, |random| {
        let rounds = random.pick(&[1, 4, 1_000_000]);
        let mut pair = Pair::new(random, rounds);
        let odds = random.pick(&[1, 2, 50]);
        pair.deaf = (0..pair.params.qps)
            .filter(|&qp| qp == 1 || random.one_in(odds))
            .collect();
        let mut ticks = 0;
        while !pair.books[0].is_stalled(PATIENCE) {
            pair.tick(200);
            ticks += 1;
            assert!(ticks < 10 * TICKS);
        }
        let named: Vec<_> = pair.books[0]
            .suspects()
            .map(|it| (it.qp, it.step))
            .collect();
        assert_eq!(
            named,
            pair.deaf
                .iter()
                .map(|&qp| (qp, Step::Send))
                .collect::<Vec<_>>()
        );
        assert!(pair.books[1].suspects().all(|it| it.step == Step::Receive));
        let (qps, done) = (
            pair.params.qps as usize,
            pair.books[0].progress().to_string(),
        );
        assert!(done.starts_with(&format!("{}/{qps} completions", qps - named.len())));
    });
}

#[test]
fn no_completion_counts_twice() {
    for_seeds(200, |random| {
        let mut pair = Pair::new(random, 3);
        pair.tick(1 + random.below(500));
        let (side, again) = random.pick(&pair.log);
        assert_eq!(
            pair.books[side].complete(again).unwrap_err().fault,
            Fault::Duplicate
        );
    });
}

#[test]
fn what_a_driver_makes_up_is_a_fault() {
    for_seeds(300, |random| {
        let book = &mut Pair::new(random, 3).books[0];
        let qp = random.pick(&[0, 1, key(0), key(1), u64::MAX]);
        let (id, status) = (
            random.magnitude(),
            Status(random.pick(&[0, 0, 5, 12, u32::MAX])),
        );
        let made_up = Completion {
            id,
            status,
            qp,
            bytes: 64,
            vendor: 7,
            ..Completion::default()
        };
        let failure = book.complete(made_up).unwrap_err();
        assert_eq!(failure.fault == Fault::Failed, status != Status::SUCCESS);
        assert!(failure.finding(Role::Client, None, "").is_ok() && book.completions() == 0);
    });
}

#[test]
fn a_payload_shows_any_change_and_any_mix_up() {
    for_seeds(300, |random| {
        let payload = Payload {
            seed: random.bits(),
            qp: 5,
            round: 9,
            sender: Role::Client,
        };
        let mut message = vec![0; 8 + random.below(300)];
        payload.write(&mut message);
        assert_eq!(payload.check(&message), Ok(()));
        let others = [
            Payload { qp: 6, ..payload },
            Payload {
                round: 8,
                ..payload
            },
            Payload {
                sender: Role::Server,
                ..payload
            },
        ];
        assert!(others.iter().all(|it| it.check(&message).is_err()));
        let at = random.below(message.len());
        message[at] ^= 1 << random.below(8);
        let damage = payload.check(&message).unwrap_err();
        assert_eq!((damage.offset, damage.bytes), (at, 1));
    });
}
