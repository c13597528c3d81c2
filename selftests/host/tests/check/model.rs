// SPDX-License-Identifier: GPL-2.0

//! Each rule of the model, kept and broken.

use super::{IWARP, ROCE};
use crate::{
    cmd::check::contract::{
        layout, Arming, BadKey, DeviceProfile,
        End::{self, *},
        EventCounts, Model, Opcode, PairSetup, Posted, Rule, Step, TrialCompletion, WrSpec,
    },
    ib::types::{CqKind, PollContext, QpState, QpType, Status},
};
use kernel::prelude::*;

const FLUSHED: u32 = 5;
const REMOTE_ACCESS: u32 = 10;

struct Trial {
    model: Model,
    memory: Vec<u8>,
}

impl Trial {
    fn on(profile: DeviceProfile, setup: PairSetup) -> Self {
        let mut model = Model::new().unwrap();
        let memory = model
            .begin(
                profile,
                PairSetup {
                    misuse: true,
                    ..setup
                },
            )
            .to_vec();
        Self { model, memory }
    }

    fn new() -> Self {
        Self::on(ROCE, PairSetup::default())
    }

    /// Returns a trial in which send 1 has filled receive 0.
    fn sent(request: WrSpec) -> Self {
        let mut trial = Self::new();
        trial.post(B, WrSpec::new(Opcode::Receive, 64));
        trial.post(A, request);
        trial
    }

    fn post(&mut self, end: End, request: WrSpec) {
        self.model.on_post(end, &[request], Posted::All).unwrap();
    }

    fn complete(&mut self, end: End, completion: TrialCompletion) -> Option<Rule> {
        self.model
            .on_completion(end, &completion)
            .err()
            .map(|violation| violation.rule)
    }

    fn expects_completion(&self) -> bool {
        self.model
            .missing_completion()
            .is_some_and(|violation| violation.rule == Rule::Lost)
    }
}

fn send() -> WrSpec {
    WrSpec::new(Opcode::Send, 64)
}

fn succeeded(id: usize, op: Opcode) -> TrialCompletion {
    TrialCompletion {
        id: Some(id),
        names_qp: true,
        op: Some(op),
        bytes: 64,
        ..TrialCompletion::default()
    }
}

fn failed(id: usize, status: u32) -> TrialCompletion {
    TrialCompletion {
        status: Status(status),
        op: None,
        ..succeeded(id, Opcode::Send)
    }
}

#[test]
fn a_request_completes_exactly_once() {
    let mut trial = Trial::sent(send());
    assert_eq!(trial.complete(A, succeeded(1, Opcode::Send)), None);
    assert!(trial.expects_completion());
    assert_eq!(trial.complete(B, succeeded(0, Opcode::Receive)), None);
    assert!(!trial.expects_completion());
    assert_eq!(
        trial.complete(A, failed(1, FLUSHED)),
        Some(Rule::CompletedTwice(Status(FLUSHED)))
    );
    assert_eq!(
        trial.complete(A, succeeded(7, Opcode::Send)),
        Some(Rule::UnknownWrId(A, Status(0)))
    );
    assert_eq!(
        trial.complete(A, succeeded(0, Opcode::Receive)),
        Some(Rule::UnknownWrId(A, Status(0)))
    );
}

#[test]
fn on_iwarp_a_flush_may_abort_an_unsignalled_request() {
    const LOCAL_QP_OP: u32 = 2;
    let unsignalled = WrSpec {
        unsignalled: true,
        ..send()
    };
    let wrong = Some(Rule::WrongError(Status(LOCAL_QP_OP)));
    for (profile, expected) in [(IWARP, None), (ROCE, wrong)] {
        let mut trial = Trial::on(profile, PairSetup::default());
        trial.post(B, WrSpec::new(Opcode::Receive, 64));
        trial.post(A, unsignalled);
        assert_eq!(trial.complete(B, succeeded(0, Opcode::Receive)), None);
        trial.model.on_quiescent();
        trial.model.on_modify(A, QpState::Error, Ok(())).unwrap();
        assert_eq!(trial.complete(A, failed(1, LOCAL_QP_OP)), expected);
        // A request that is posted afterwards was never in flight.
        trial.post(A, send());
        assert_eq!(trial.complete(A, failed(2, LOCAL_QP_OP)), wrong);
    }
}

#[test]
fn a_completion_describes_its_request() {
    let right = TrialCompletion {
        immediate: Some(layout::immediate(1)),
        ..succeeded(0, Opcode::Receive)
    };
    let cases = [
        (right, None),
        (TrialCompletion { bytes: 63, ..right }, Some("byte_len")),
        (
            TrialCompletion {
                immediate: None,
                ..right
            },
            Some("immediate data"),
        ),
        (
            TrialCompletion {
                invalidated: Some(true),
                ..right
            },
            Some("invalidated key"),
        ),
        (
            TrialCompletion {
                op: Some(Opcode::WriteImm),
                ..right
            },
            Some("opcode"),
        ),
        (
            TrialCompletion {
                names_qp: false,
                ..right
            },
            Some("qp"),
        ),
    ];
    for (completion, field) in cases {
        let rule = Trial::sent(WrSpec::new(Opcode::SendImm, 64)).complete(B, completion);
        assert_eq!(rule, field.map(Rule::WrongField));
    }
}

#[test]
fn a_status_fits_what_happened() {
    assert_eq!(
        Trial::sent(send()).complete(A, failed(1, 4)),
        Some(Rule::Failed(Status(4)))
    );
    assert_eq!(
        Trial::sent(send()).complete(A, failed(1, 999)),
        Some(Rule::Failed(Status(999)))
    );
    let unsignalled = WrSpec {
        unsignalled: true,
        ..send()
    };
    assert_eq!(
        Trial::sent(unsignalled).complete(A, succeeded(1, Opcode::Send)),
        Some(Rule::UnsignalledSuccess)
    );

    // The MR was never registered.
    let write = WrSpec::new(Opcode::Write, 64);
    assert_eq!(
        Trial::sent(write).complete(A, failed(1, REMOTE_ACCESS)),
        None
    );
    assert_eq!(
        Trial::sent(write).complete(A, succeeded(1, Opcode::Write)),
        Some(Rule::Succeeded)
    );
    assert_eq!(
        Trial::sent(write).complete(A, failed(1, 13)),
        Some(Rule::WrongError(Status(13)))
    );

    let mut iwarp = Trial::on(IWARP, PairSetup::default());
    iwarp.post(A, write);
    assert_eq!(iwarp.complete(A, succeeded(0, Opcode::Write)), None);
}

#[test]
fn a_send_waits_for_its_receive() {
    let mut trial = Trial::new();
    trial.post(A, send());
    assert!(!trial.expects_completion());
    assert_eq!(
        trial.complete(A, succeeded(0, Opcode::Send)),
        Some(Rule::CompletedEarly(Status(0)))
    );
    trial.post(B, WrSpec::new(Opcode::Receive, 64));
    assert_eq!(trial.complete(A, succeeded(0, Opcode::Send)), None);
}

#[test]
fn a_queue_completes_in_order() {
    for (first, rule) in [
        (send(), Some(Rule::Overtaken)),
        (
            WrSpec {
                unsignalled: true,
                ..send()
            },
            None,
        ),
    ] {
        let mut trial = Trial::sent(first);
        trial.post(B, WrSpec::new(Opcode::Receive, 64));
        trial.post(A, send());
        assert_eq!(trial.complete(A, succeeded(3, Opcode::Send)), rule);
        if rule.is_none() {
            assert_eq!(
                trial.complete(A, failed(1, FLUSHED)),
                Some(Rule::OutOfOrder)
            );
        }
    }
}

#[test]
fn only_what_is_wrong_or_too_much_is_refused() {
    let refuse = |trial: &mut Trial, request, bad_wr| {
        let result = trial
            .model
            .on_post(A, &[request], Posted::Refused(ENOMEM, bad_wr));
        result.err().map(|violation| violation.rule)
    };
    assert_eq!(
        refuse(&mut Trial::new(), send(), Some(0)),
        Some(Rule::Refused(ENOMEM))
    );
    let mut trial = Trial::new();
    let wide = WrSpec { sges: 33, ..send() };
    assert_eq!(refuse(&mut trial, wide, None), Some(Rule::NoBadWr));
    assert_eq!(refuse(&mut trial, wide, Some(0)), None);
    assert_eq!(
        trial.complete(A, failed(0, FLUSHED)),
        Some(Rule::CompletedAfterRefusal(Status(FLUSHED)))
    );
    (0..15).for_each(|_| trial.post(A, send()));
    assert_eq!(refuse(&mut trial, send(), Some(0)), None);

    // An illegal request that is accepted must still complete.
    assert!(Trial::sent(wide).expects_completion());
}

#[test]
fn the_error_state_flushes() {
    let mut trial = Trial::new();
    trial.post(B, WrSpec::new(Opcode::Receive, 64));
    assert!(!trial.expects_completion());
    let violation = trial
        .model
        .on_modify(B, QpState::Error, Err(EINVAL))
        .unwrap_err();
    assert_eq!(
        violation.rule,
        Rule::ModifyFailed(QpState::Rts, QpState::Error, EINVAL)
    );
    trial.model.on_modify(B, QpState::Error, Ok(())).unwrap();
    assert!(trial.expects_completion());
    assert_eq!(trial.complete(B, failed(0, FLUSHED)), None);
    trial.post(B, WrSpec::new(Opcode::Receive, 64));
    assert!(trial.expects_completion());
}

#[test]
fn memory_holds_the_payload_and_nothing_else() {
    let request = WrSpec { sges: 3, ..send() };
    let mut trial = Trial::sent(request);
    assert!(trial.model.check_memory(&trial.memory).is_some());
    let payload: Vec<u8> = layout::entries(1, &request)
        .flat_map(|range| trial.memory[range].to_vec())
        .collect();
    let buffer = layout::entries(0, &WrSpec::new(Opcode::Receive, 64))
        .next()
        .unwrap();
    trial.memory[buffer.clone()].copy_from_slice(&payload);
    assert_eq!(trial.model.check_memory(&trial.memory), None);
    trial.memory[buffer.end] ^= 1;
    assert_eq!(
        trial.model.check_memory(&trial.memory).unwrap().rule,
        Rule::WrongMemory(buffer.end, 1)
    );
}

#[test]
fn a_wrong_key_excuses_no_write() {
    let write = WrSpec::new(Opcode::Write, 64).with_bad_key(BadKey::WrongRkey);
    let mut trial = Trial::sent(write);
    trial.memory[layout::target(1, &write).start] ^= 1;
    assert!(trial.model.check_memory(&trial.memory).is_some());
}

#[test]
fn an_arming_gives_one_event() {
    let counts = |count| EventCounts {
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
            trial.model.on_arm(
                B,
                Arming {
                    solicited,
                    report_missed: false,
                },
            );
        }
        for _ in 0..2 {
            trial.post(B, WrSpec::new(Opcode::Receive, 64));
            trial.post(
                A,
                WrSpec {
                    solicited,
                    ..send()
                },
            );
        }
        for count in 0..3 {
            assert_eq!(
                trial.model.missing_event(&counts(count)).is_some(),
                count < events
            );
            assert_eq!(
                trial.model.check_events(&counts(count)).is_err(),
                count > events
            );
        }
    }
}

#[test]
fn a_queued_completion_is_reported_or_raises_an_event() {
    for (reported, events, rule) in [
        (true, 1, None),
        (false, 2, None),
        (false, 1, Some(Rule::MissedEventUnreported)),
    ] {
        let mut trial = Trial::new();
        trial.model.on_arm(B, Arming::default());
        trial.post(B, WrSpec::new(Opcode::Receive, 64));
        trial.post(A, send());
        trial.model.on_rearm(B, reported);
        let counts = EventCounts {
            completions: [0, events],
            ..EventCounts::default()
        };
        assert_eq!(
            trial
                .model
                .missing_event(&counts)
                .map(|violation| violation.rule),
            rule
        );
        assert_eq!(trial.model.check_events(&counts), Ok(()));
    }
}

#[test]
fn an_srq_raises_an_event_below_its_limit() {
    let mut trial = Trial::on(
        ROCE,
        PairSetup {
            srq: true,
            ..PairSetup::default()
        },
    );
    (0..4).for_each(|_| trial.post(B, WrSpec::new(Opcode::Receive, 64)));
    trial.model.on_srq_limit(2, Ok(())).unwrap();
    let none = EventCounts::default();
    let one = EventCounts { limit: 1, ..none };
    for (may, must) in [(false, false), (true, false), (true, true)] {
        trial.post(A, send());
        assert_eq!(trial.model.check_events(&one).is_ok(), may);
        assert_eq!(trial.model.missing_event(&none).is_some(), must);
    }
    trial.model.on_modify(B, QpState::Error, Ok(())).unwrap();
    let rule = trial.model.missing_event(&one).unwrap().rule;
    assert_eq!(rule, Rule::MissingEvent("IB_EVENT_QP_LAST_WQE_REACHED"));
}

#[test]
fn a_flush_raises_an_event() {
    let counts = |count| EventCounts {
        completions: [0, count],
        ..EventCounts::default()
    };
    let mut trial = Trial::new();
    trial.post(B, WrSpec::new(Opcode::Receive, 64));
    trial.model.on_arm(B, Arming::default());
    trial.model.on_modify(B, QpState::Error, Ok(())).unwrap();
    assert!(trial.model.missing_event(&counts(0)).is_some());
    assert_eq!(trial.model.missing_event(&counts(1)), None);

    trial.model.on_quiescent();
    trial.model.on_arm(B, Arming::default());
    trial.post(B, WrSpec::new(Opcode::Receive, 64));
    assert!(trial.model.missing_event(&counts(1)).is_some());
    assert_eq!(trial.model.missing_event(&counts(2)), None);
}

#[test]
fn an_srq_accepts_the_modifies_that_it_advertises() {
    let mut model = Model::new().unwrap();
    for resizes in [false, true] {
        model.begin(DeviceProfile { resizes, ..ROCE }, PairSetup::default());
        assert_eq!(model.on_srq_resize(20, Err(EINVAL)).is_err(), resizes);
    }
    assert!(model.on_srq_limit(2, Err(EINVAL)).is_err());
    assert!(model.on_srq_limit(2, Err(EOPNOTSUPP)).is_ok());
}

#[test]
fn a_failure_is_waited_for() {
    let mut trial = Trial::new();
    trial.model.set_pipelining(true);
    trial.post(
        A,
        WrSpec::new(Opcode::Write, 64).with_bad_key(BadKey::WrongRkey),
    );
    assert!(!trial.model.is_pipelining());
}

#[test]
fn a_drain_leaves_no_completion_to_come() {
    assert!(!Trial::new().model.can_predict(&Step::Drain(B)));
    let setup = PairSetup {
        cq: CqKind::Allocated(PollContext::Workqueue),
        ..PairSetup::default()
    };
    let mut trial = Trial::on(ROCE, setup);
    trial.post(B, WrSpec::new(Opcode::Receive, 64));
    assert!(trial.model.can_predict(&Step::Drain(B)));
    trial.model.on_drain(B).unwrap();
    assert_eq!(trial.model.check_drained(A), Ok(()));
    let late = trial.model.check_drained(B).unwrap_err();
    assert_eq!(late.rule, Rule::NotDrained);
    assert_eq!(trial.complete(B, failed(0, FLUSHED)), None);
    assert_eq!(trial.model.check_drained(B), Ok(()));

    // The core warns if a queue has no room for its own request.
    let mut full = Trial::on(ROCE, setup);
    (0..ROCE.queues.recv_wr).for_each(|_| full.post(B, WrSpec::new(Opcode::Receive, 64)));
    assert!(!full.model.can_predict(&Step::Drain(B)));
}

#[test]
fn an_error_leaves_each_qp_in_its_state() {
    use QpState::{Error, Rts, Sqe};
    let after = |profile, qp_type, room, request| {
        let setup = PairSetup {
            qp_type,
            ..PairSetup::default()
        };
        let mut trial = Trial::on(profile, setup);
        trial.post(B, WrSpec::new(Opcode::Receive, room));
        trial.post(A, request);
        trial
    };
    let allowed = |trial: &Trial| {
        [A, B].map(|end| {
            let is_allowed = |&state: &QpState| trial.model.wrong_state(end, state).is_none();
            [Rts, Sqe, Error]
                .into_iter()
                .filter(is_allowed)
                .collect::<Vec<_>>()
        })
    };
    let bad_lkey = send().with_bad_key(BadKey::WrongLkey);
    let any = vec![Rts, Sqe, Error];
    for (profile, qp_type, room, request, expected) in [
        (ROCE, QpType::Rc, 63, send(), [vec![Error], vec![Error]]),
        (ROCE, QpType::Rc, 64, bad_lkey, [vec![Error], vec![Rts]]),
        (
            ROCE,
            QpType::Uc,
            64,
            bad_lkey,
            [vec![Sqe, Error], vec![Rts]],
        ),
        (ROCE, QpType::Ud, 64, send(), [vec![Rts], vec![Rts]]),
        (IWARP, QpType::Rc, 63, send(), [any.clone(), any.clone()]),
    ] {
        assert_eq!(allowed(&after(profile, qp_type, room, request)), expected);
    }

    // Only a length error excuses a responder that a long datagram has failed.
    for (status, expected) in [(1, any), (2, vec![Rts])] {
        let mut trial = after(ROCE, QpType::Ud, 64, send());
        assert_eq!(trial.complete(B, failed(0, status)), None);
        assert_eq!(allowed(&trial)[1], expected);
    }
}
