// SPDX-License-Identifier: GPL-2.0

//! Each rule of the model, kept and broken.

use super::{IWARP, ROCE};
use crate::{
    cmd::check::contract::{
        layout, Arming, BadKey,
        End::{self, *},
        EventCounts, Model, Opcode, Outcome, Posted, Profile, Request, Rule, Setup,
    },
    ib::types::{QpState, Status},
};
use kernel::prelude::*;

const FLUSHED: u32 = 5;
const REMOTE_ACCESS: u32 = 10;

struct Trial {
    model: Model,
    memory: Vec<u8>,
}

impl Trial {
    fn on(profile: Profile, setup: Setup) -> Self {
        let mut model = Model::new().unwrap();
        let memory = model
            .begin(
                profile,
                Setup {
                    misuse: true,
                    ..setup
                },
            )
            .to_vec();
        Self { model, memory }
    }

    fn new() -> Self {
        Self::on(ROCE, Setup::default())
    }

    /// Returns a trial in which send 1 has filled receive 0.
    fn sent(request: Request) -> Self {
        let mut trial = Self::new();
        trial.post(B, Request::new(Opcode::Receive, 64));
        trial.post(A, request);
        trial
    }

    fn post(&mut self, end: End, request: Request) {
        self.model.posted(end, &[request], Posted::All).unwrap();
    }

    fn take(&mut self, end: End, outcome: Outcome) -> Option<Rule> {
        self.model.completed(end, &outcome).err().map(|it| it.rule)
    }

    fn is_owed(&self) -> bool {
        self.model
            .lacks_completion()
            .is_some_and(|it| it.rule == Rule::Lost)
    }
}

fn send() -> Request {
    Request::new(Opcode::Send, 64)
}

fn done(id: usize, op: Opcode) -> Outcome {
    Outcome {
        id: Some(id),
        names_qp: true,
        op: Some(op),
        bytes: 64,
        ..Outcome::default()
    }
}

fn failed(id: usize, status: u32) -> Outcome {
    Outcome {
        status: Status(status),
        op: None,
        ..done(id, Opcode::Send)
    }
}

#[test]
fn a_request_completes_exactly_once() {
    let mut trial = Trial::sent(send());
    assert_eq!(trial.take(A, done(1, Opcode::Send)), None);
    assert!(trial.is_owed());
    assert_eq!(trial.take(B, done(0, Opcode::Receive)), None);
    assert!(!trial.is_owed());
    assert_eq!(
        trial.take(A, failed(1, FLUSHED)),
        Some(Rule::Twice(Status(FLUSHED)))
    );
    assert_eq!(
        trial.take(A, done(7, Opcode::Send)),
        Some(Rule::Stray(A, Status(0)))
    );
    assert_eq!(
        trial.take(A, done(0, Opcode::Receive)),
        Some(Rule::Stray(A, Status(0)))
    );
}

#[test]
fn a_completion_describes_its_request() {
    let right = Outcome {
        immediate: Some(layout::immediate(1)),
        ..done(0, Opcode::Receive)
    };
    let cases = [
        (right, None),
        (Outcome { bytes: 63, ..right }, Some("byte_len")),
        (
            Outcome {
                immediate: None,
                ..right
            },
            Some("immediate data"),
        ),
        (
            Outcome {
                invalidated: Some(true),
                ..right
            },
            Some("invalidated key"),
        ),
        (
            Outcome {
                op: Some(Opcode::WriteImm),
                ..right
            },
            Some("opcode"),
        ),
        (
            Outcome {
                names_qp: false,
                ..right
            },
            Some("qp"),
        ),
    ];
    for (outcome, field) in cases {
        let rule = Trial::sent(Request::new(Opcode::SendImm, 64)).take(B, outcome);
        assert_eq!(rule, field.map(Rule::Field));
    }
}

#[test]
fn a_status_fits_what_happened() {
    assert_eq!(
        Trial::sent(send()).take(A, failed(1, 4)),
        Some(Rule::Failed(Status(4)))
    );
    assert_eq!(
        Trial::sent(send()).take(A, failed(1, 999)),
        Some(Rule::Failed(Status(999)))
    );
    let unsignalled = Request {
        unsignalled: true,
        ..send()
    };
    assert_eq!(
        Trial::sent(unsignalled).take(A, done(1, Opcode::Send)),
        Some(Rule::Unasked)
    );

    // The MR was never registered.
    let write = Request::new(Opcode::Write, 64);
    assert_eq!(Trial::sent(write).take(A, failed(1, REMOTE_ACCESS)), None);
    assert_eq!(
        Trial::sent(write).take(A, done(1, Opcode::Write)),
        Some(Rule::Succeeded)
    );
    assert_eq!(
        Trial::sent(write).take(A, failed(1, 13)),
        Some(Rule::Misreported(Status(13)))
    );

    let mut iwarp = Trial::on(IWARP, Setup::default());
    iwarp.post(A, write);
    assert_eq!(iwarp.take(A, done(0, Opcode::Write)), None);
}

#[test]
fn a_send_waits_for_its_receive() {
    let mut trial = Trial::new();
    trial.post(A, send());
    assert!(!trial.is_owed());
    assert_eq!(
        trial.take(A, done(0, Opcode::Send)),
        Some(Rule::Early(Status(0)))
    );
    trial.post(B, Request::new(Opcode::Receive, 64));
    assert_eq!(trial.take(A, done(0, Opcode::Send)), None);
}

#[test]
fn a_queue_completes_in_order() {
    for (first, rule) in [
        (send(), Some(Rule::Overtaken)),
        (
            Request {
                unsignalled: true,
                ..send()
            },
            None,
        ),
    ] {
        let mut trial = Trial::sent(first);
        trial.post(B, Request::new(Opcode::Receive, 64));
        trial.post(A, send());
        assert_eq!(trial.take(A, done(3, Opcode::Send)), rule);
        if rule.is_none() {
            assert_eq!(trial.take(A, failed(1, FLUSHED)), Some(Rule::Disordered));
        }
    }
}

#[test]
fn only_what_is_wrong_or_too_much_is_refused() {
    let refuse = |trial: &mut Trial, request, place| {
        let result = trial
            .model
            .posted(A, &[request], Posted::Refused(ENOMEM, place));
        result.err().map(|it| it.rule)
    };
    assert_eq!(
        refuse(&mut Trial::new(), send(), Some(0)),
        Some(Rule::Refused(ENOMEM))
    );
    let (mut trial, wide) = (Trial::new(), Request { sges: 33, ..send() });
    assert_eq!(refuse(&mut trial, wide, None), Some(Rule::NoBadWr));
    assert_eq!(refuse(&mut trial, wide, Some(0)), None);
    assert_eq!(
        trial.take(A, failed(0, FLUSHED)),
        Some(Rule::Revived(Status(FLUSHED)))
    );
    (0..15).for_each(|_| trial.post(A, send()));
    assert_eq!(refuse(&mut trial, send(), Some(0)), None);

    // What is taken all the same is owed a completion.
    assert!(Trial::sent(wide).is_owed());
}

#[test]
fn the_error_state_flushes() {
    let mut trial = Trial::new();
    trial.post(B, Request::new(Opcode::Receive, 64));
    assert!(!trial.is_owed());
    let stuck = trial
        .model
        .moved(B, QpState::Error, Err(EINVAL))
        .unwrap_err();
    assert_eq!(
        stuck.rule,
        Rule::Stuck(QpState::Rts, QpState::Error, EINVAL)
    );
    trial.model.moved(B, QpState::Error, Ok(())).unwrap();
    assert!(trial.is_owed());
    assert_eq!(trial.take(B, failed(0, FLUSHED)), None);
    trial.post(B, Request::new(Opcode::Receive, 64));
    assert!(trial.is_owed());
}

#[test]
fn memory_holds_the_payload_and_nothing_else() {
    let request = Request { sges: 3, ..send() };
    let mut trial = Trial::sent(request);
    assert!(trial.model.inspect(&trial.memory).is_some());
    let payload: Vec<u8> = layout::entries(1, &request)
        .flat_map(|it| trial.memory[it].to_vec())
        .collect();
    let room = layout::entries(0, &Request::new(Opcode::Receive, 64))
        .next()
        .unwrap();
    trial.memory[room.clone()].copy_from_slice(&payload);
    assert_eq!(trial.model.inspect(&trial.memory), None);
    trial.memory[room.end] ^= 1;
    assert_eq!(
        trial.model.inspect(&trial.memory).unwrap().rule,
        Rule::Memory(room.end, 1)
    );
}

#[test]
fn a_wrong_key_excuses_no_write() {
    let write = Request::new(Opcode::Write, 64).twisted(BadKey::WrongRkey);
    let mut trial = Trial::sent(write);
    trial.memory[layout::target(1, &write).start] ^= 1;
    assert!(trial.model.inspect(&trial.memory).is_some());
}

#[test]
fn an_arming_gives_one_event() {
    let heard = |count| EventCounts {
        completions: [0, count],
        ..EventCounts::default()
    };
    let cases: [(&[bool], bool, u64); 5] = [
        (&[], true, 0),
        (&[false], false, 1),
        (&[true], false, 0),
        (&[true], true, 1),
        (&[false, true], false, 1),
    ];
    for (armings, solicited, events) in cases {
        let mut trial = Trial::new();
        for &solicited in armings {
            trial.model.armed(
                B,
                Arming {
                    solicited,
                    report_missed: false,
                },
            );
        }
        for _ in 0..2 {
            trial.post(B, Request::new(Opcode::Receive, 64));
            trial.post(
                A,
                Request {
                    solicited,
                    ..send()
                },
            );
        }
        for count in 0..3 {
            assert_eq!(
                trial.model.lacks_event(&heard(count)).is_some(),
                count < events
            );
            assert_eq!(trial.model.heard(&heard(count)).is_err(), count > events);
        }
    }
}

#[test]
fn a_queued_completion_is_reported_or_raises_an_event() {
    for (reported, events, rule) in [
        (true, 1, None),
        (false, 2, None),
        (false, 1, Some(Rule::Missed)),
    ] {
        let mut trial = Trial::new();
        trial.model.armed(B, Arming::default());
        trial.post(B, Request::new(Opcode::Receive, 64));
        trial.post(A, send());
        trial.model.rearmed(B, reported);
        let heard = EventCounts {
            completions: [0, events],
            ..EventCounts::default()
        };
        assert_eq!(trial.model.lacks_event(&heard).map(|it| it.rule), rule);
        assert_eq!(trial.model.heard(&heard), Ok(()));
    }
}

#[test]
fn an_srq_tells_when_it_falls_below_its_limit() {
    let mut trial = Trial::on(
        ROCE,
        Setup {
            srq: true,
            ..Setup::default()
        },
    );
    (0..4).for_each(|_| trial.post(B, Request::new(Opcode::Receive, 64)));
    trial.model.limited(2, Ok(())).unwrap();
    let (none, one) = (
        EventCounts::default(),
        EventCounts {
            limit: 1,
            ..EventCounts::default()
        },
    );
    for (may, must) in [(false, false), (true, false), (true, true)] {
        trial.post(A, send());
        assert_eq!(trial.model.heard(&one).is_ok(), may);
        assert_eq!(trial.model.lacks_event(&none).is_some(), must);
    }
    trial.model.moved(B, QpState::Error, Ok(())).unwrap();
    let rule = trial.model.lacks_event(&one).unwrap().rule;
    assert_eq!(rule, Rule::Unheard("IB_EVENT_QP_LAST_WQE_REACHED"));
}

#[test]
fn a_flush_raises_an_event() {
    let heard = |count| EventCounts {
        completions: [0, count],
        ..EventCounts::default()
    };
    let mut trial = Trial::new();
    trial.post(B, Request::new(Opcode::Receive, 64));
    trial.model.armed(B, Arming::default());
    trial.model.moved(B, QpState::Error, Ok(())).unwrap();
    assert!(trial.model.lacks_event(&heard(0)).is_some());
    assert_eq!(trial.model.lacks_event(&heard(1)), None);

    trial.model.settled();
    trial.model.armed(B, Arming::default());
    trial.post(B, Request::new(Opcode::Receive, 64));
    assert!(trial.model.lacks_event(&heard(1)).is_some());
    assert_eq!(trial.model.lacks_event(&heard(2)), None);
}

#[test]
fn an_srq_takes_the_changes_that_it_offers() {
    let mut model = Model::new().unwrap();
    for resizes in [false, true] {
        model.begin(Profile { resizes, ..ROCE }, Setup::default());
        assert_eq!(model.resized(20, Err(EINVAL)).is_err(), resizes);
    }
    assert!(model.limited(2, Err(EINVAL)).is_err());
    assert!(model.limited(2, Err(EOPNOTSUPP)).is_ok());
}

#[test]
fn a_failure_is_waited_for() {
    let mut trial = Trial::new();
    trial.model.rush(true);
    trial.post(
        A,
        Request::new(Opcode::Write, 64).twisted(BadKey::WrongRkey),
    );
    assert!(!trial.model.is_rushing());
}
