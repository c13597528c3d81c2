// SPDX-License-Identifier: GPL-2.0

//! The state of `pingpong`, against a simulated pair of devices.

use crate::{
    cmd::traffic::model::{
        params::{Mode, Pingpong},
        payload::Payload,
        pingpong::{PingpongState, StuckStep},
        CompletionFault, Role, MIN_STALL_TICKS, TICKS_PER_SECOND,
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
    states: [PingpongState; 2],
    /// The posted receives of each side, with their slots.
    receives: [VecDeque<(u32, u64)>; 2],
    /// Sends that are on their way: the side, the QP and the identifier.
    sends: VecDeque<(usize, u32, u64)>,
    /// The client's QPs whose sends are never carried out.
    dropping: Vec<u32>,
    log: Vec<(usize, Completion)>,
}

impl Pair {
    fn new(random: &mut Random, rounds: u32) -> Self {
        let qps = random.between(2, 200) as u32;
        let srq = random.one_in(2);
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
        let mut states = [Role::Client, Role::Server]
            .map(|role| PingpongState::new(params, role, burst).unwrap());
        let receives = states.each_mut().map(|state| {
            (0..qps).for_each(|qp| state.add_qp(key(qp)).unwrap());
            (0..qps)
                .map(|slot| (slot, state.next_receive(slot).unwrap()))
                .collect()
        });
        Self {
            params,
            states,
            receives,
            sends: VecDeque::new(),
            dropping: Vec::new(),
            log: Vec::new(),
        }
    }

    fn post(&mut self) {
        for (side, state) in self.states.iter_mut().enumerate() {
            while let Some(transfer) = state.next_send() {
                if side == 1 || !self.dropping.contains(&transfer.qp) {
                    self.sends.push_back((side, transfer.qp, transfer.id()));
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
            let other = 1 - side;
            let srq = self.params.srq;
            let sent = Completion {
                id,
                qp: key(qp),
                bytes: 64,
                ..Completion::default()
            };
            let place = self.receives[other]
                .iter()
                .position(|&(slot, _)| srq || slot == qp);
            let (slot, id) = self.receives[other]
                .remove(place.expect("no receive"))
                .unwrap();
            let received = Completion { id, ..sent };
            let transfer = self.states[other].complete(received).unwrap().unwrap();
            assert_eq!((transfer.qp, transfer.slot), (qp, slot));
            self.receives[other].extend(self.states[other].next_receive(slot).map(|id| (slot, id)));
            assert_eq!(self.states[side].complete(sent), Ok(None));
            self.log.extend([(side, sent), (other, received)]);
        }
        self.states.iter_mut().for_each(PingpongState::tick);
    }
}

#[test]
fn a_slow_device_finishes_without_a_stall() {
    for_seeds(40, |random| {
        let mut pair = Pair::new(random, 6);
        // At one message a tick, a QP waits up to 40 s for its turn.
        let speed = random.pick(&[1, 3, 1000]);
        while !pair.states.iter().all(PingpongState::is_done) {
            pair.tick(speed);
            assert!(!pair
                .states
                .iter()
                .any(|state| state.is_stalled(MIN_STALL_TICKS)));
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
        pair.dropping = (0..pair.params.qps)
            .filter(|&qp| qp == 1 || random.one_in(odds))
            .collect();
        let mut ticks = 0;
        while !pair.states[0].is_stalled(MIN_STALL_TICKS) {
            pair.tick(200);
            ticks += 1;
            assert!(ticks < 10 * TICKS_PER_SECOND);
        }
        let named: Vec<_> = pair.states[0]
            .suspects()
            .map(|stuck| (stuck.qp, stuck.step))
            .collect();
        assert_eq!(
            named,
            pair.dropping
                .iter()
                .map(|&qp| (qp, StuckStep::Send))
                .collect::<Vec<_>>()
        );
        assert!(pair.states[1]
            .suspects()
            .all(|stuck| stuck.step == StuckStep::Receive));
        let qps = pair.params.qps as usize;
        let done = pair.states[0].progress().to_string();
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
            pair.states[side].complete(again).unwrap_err().fault,
            CompletionFault::Duplicate
        );
    });
}

#[test]
fn what_a_driver_makes_up_is_a_fault() {
    for_seeds(300, |random| {
        let state = &mut Pair::new(random, 3).states[0];
        let qp = random.pick(&[0, 1, key(0), key(1), u64::MAX]);
        let id = random.magnitude();
        let status = Status(random.pick(&[0, 0, 5, 12, u32::MAX]));
        let made_up = Completion {
            id,
            status,
            qp,
            bytes: 64,
            vendor: 7,
            ..Completion::default()
        };
        let failure = state.complete(made_up).unwrap_err();
        assert_eq!(
            failure.fault == CompletionFault::Failed,
            status != Status::SUCCESS
        );
        assert!(failure.finding(Role::Client, None, "").is_ok() && state.completions() == 0);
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
        assert!(others.iter().all(|other| other.check(&message).is_err()));
        let at = random.below(message.len());
        message[at] ^= 1 << random.below(8);
        let corruption = payload.check(&message).unwrap_err();
        assert_eq!((corruption.offset, corruption.bytes), (at, 1));
    });
}
