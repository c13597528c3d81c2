// SPDX-License-Identifier: GPL-2.0

//! Trials that break a rule, or that make a request fail.
//!
//! Each goes on afterwards: a refusal must leave the queue usable, and an error must flush it.

use super::{each_qp_type, opcodes, TrialScript, TrialVisitor, DATA_OPCODES, TO_RTS};
use crate::{
    cmd::check::contract::{layout, Arming, End, Opcode, PairSetup, Region, Retries, Step, WrSpec},
    ib::types::{QpState, QpType},
};
use kernel::prelude::*;

/// Posts `request` with receives at both ends, and then sends a message.
pub(super) fn post_then_message(s: &mut TrialScript, request: WrSpec) {
    s.step(Step::Post(End::A, s.room_for(64)))
        .deliver(request)
        .message();
}

/// Every opcode on every QP type, with too few and too many SGEs, and queues that are overfilled.
#[inline(never)]
pub(super) fn requests(visit: &mut TrialVisitor<'_>) -> Result {
    for setup in each_qp_type() {
        for op in DATA_OPCODES {
            let shapes: [&dyn Fn(&TrialScript) -> WrSpec; 5] = [
                &|s| WrSpec {
                    sges: s.max_sges(op) + 1,
                    bytes: 200,
                    ..WrSpec::new(op, 0)
                },
                &|_| WrSpec {
                    sges: 0,
                    bytes: 0,
                    ..WrSpec::new(op, 0)
                },
                &|_| WrSpec {
                    sges: 3,
                    bytes: 2,
                    ..WrSpec::new(op, 0)
                },
                &|s| WrSpec {
                    inline: true,
                    ..WrSpec::new(op, s.profile.queues.inline + 1)
                },
                &|_| WrSpec {
                    checksum: true,
                    ..WrSpec::new(op, 64)
                },
            ];
            // The other QP types share this code with RC, for the few opcodes that they have.
            for shape in shapes
                .iter()
                .filter(|_| setup.qp_type == QpType::Rc || op == Opcode::Send)
            {
                visit(setup, &|s| {
                    let request = shape(s);
                    post_then_message(s.register_both(), request);
                })?;
            }
        }
        for op in opcodes() {
            visit(setup, &|s| {
                post_then_message(s.register_both(), WrSpec::new(op, 64))
            })?;
        }
        visit(setup, &|s| {
            post_then_message(
                s,
                WrSpec {
                    inline: true,
                    ..WrSpec::new(Opcode::Send, 0)
                },
            )
        })?;
        for op in [Opcode::Send, Opcode::Lso] {
            visit(setup, &|s| {
                let request = WrSpec {
                    sges: s.max_sges(op) + 1,
                    bytes: 200,
                    ..WrSpec::new(op, 0)
                };
                s.times(3, |s| s.receive(200))
                    .step(Step::PostInList(End::A, request))
                    .message();
            })?;
        }
        for srq in [false, true] {
            visit(PairSetup { srq, ..setup }, &|s| {
                let wide = WrSpec {
                    sges: s.max_sges(Opcode::Receive) + 1,
                    ..s.room_for(200)
                };
                s.step(Step::Post(End::B, wide))
                    .step(Step::PostInList(End::B, wide))
                    .times(4, TrialScript::message);
            })?;
            visit(PairSetup { srq, ..setup }, &|s| {
                s.times(34, |s| s.receive(64))
                    .times(2, |s| s.post(WrSpec::new(Opcode::Send, 64)).receive(64));
            })?;
        }
    }
    visit(PairSetup::default(), &|s| {
        let send = WrSpec::new(Opcode::Send, 64);
        // Sends that wait for receives fill the queue, but iWARP has no RNR retries.
        if s.profile.iwarp {
            let read = WrSpec::new(Opcode::Read, 4096);
            s.register_both().step(Step::Pipeline);
            s.times(40, |s| s.post(read)).step(Step::Wait);
        } else {
            s.times(34, |s| s.post(send)).times(15, |s| s.receive(64));
        }
        s.message();
    })
}

/// Two bytes in three SGEs, of which one is therefore empty.
#[inline(never)]
pub(super) fn empty_sges(visit: &mut TrialVisitor<'_>) -> Result {
    visit(PairSetup::default(), &|s| {
        post_then_message(
            s,
            WrSpec {
                sges: 3,
                ..WrSpec::new(Opcode::Send, 2)
            },
        )
    })
}

/// A send and a receive in each state, and then the rest of the way to a working connection.
#[inline(never)]
pub(super) fn states(visit: &mut TrialVisitor<'_>) -> Result {
    for setup in each_qp_type().map(|setup| PairSetup {
        unconnected: true,
        ..setup
    }) {
        for (before, after) in (0..=TO_RTS.len()).map(|count| TO_RTS.split_at(count)) {
            for request in [
                WrSpec::new(Opcode::Send, 64),
                WrSpec::new(Opcode::Receive, 128),
            ] {
                let end = if request.op == Opcode::Send {
                    End::A
                } else {
                    End::B
                };
                visit(setup, &|s| {
                    s.modify_through(End::A, if end == End::A { before } else { &TO_RTS });
                    s.modify_through(End::B, if end == End::B { before } else { &TO_RTS });
                    s.receive(64)
                        .step(Step::Post(end, request))
                        .modify_through(end, after)
                        .message();
                })?;
                visit(setup, &|s| {
                    s.modify_through(end, before)
                        .step(Step::Post(end, request))
                        .modify_through(end, &[QpState::Error]);
                    s.step(Step::Post(end, request));
                })?;
            }
        }
    }
    visit(PairSetup::default(), &|s| {
        s.register_both().modify_through(End::A, &[QpState::Error]);
        opcodes()
            .filter(|op| !op.is_local())
            .for_each(|op| _ = s.post(WrSpec::new(op, 64)));
    })
}

/// Messages that are a byte too long for their receive, in their first packet or their last.
#[inline(never)]
pub(super) fn oversize(visit: &mut TrialVisitor<'_>) -> Result {
    for setup in each_qp_type() {
        for srq in [false, true] {
            for (is_long, sges) in [(false, 1), (false, 3), (true, 1)] {
                visit(PairSetup { srq, ..setup }, &|s| {
                    let bytes = if is_long { s.max_bytes() } else { 64 };
                    s.step(Step::Post(
                        End::B,
                        WrSpec {
                            sges,
                            ..s.room_for(bytes - 1)
                        },
                    ))
                    .spare_receives();
                    s.post(WrSpec::new(Opcode::Send, bytes))
                        .reconnect()
                        .message();
                })?;
            }
        }
        visit(setup, &|s| {
            _ = s
                .step(Step::Post(End::B, WrSpec::new(Opcode::Receive, 0)))
                .post(WrSpec::new(Opcode::Send, 1))
        })?;
        visit(setup, &|s| {
            post_then_message(s, WrSpec::new(Opcode::Send, s.profile.mtu + 1))
        })?;
    }
    // The receive of a datagram has room for part of its header, all of that, or just its payload.
    for (room, bytes) in [(layout::GRH - 1, 0), (layout::GRH, 1), (64, 64)] {
        let qp_type = QpType::Ud;
        visit(
            PairSetup {
                qp_type,
                ..PairSetup::default()
            },
            &|s| {
                s.step(Step::Post(End::B, WrSpec::new(Opcode::Receive, room)))
                    .post(WrSpec::new(Opcode::Send, bytes));
            },
        )?;
    }
    Ok(())
}

/// Messages that find no receive, or no responder, with each way for that to end.
#[inline(never)]
pub(super) fn not_ready(visit: &mut TrialVisitor<'_>) -> Result {
    let receive_consumers = [Opcode::Send, Opcode::SendImm, Opcode::WriteImm];
    for (op, srq) in receive_consumers
        .into_iter()
        .flat_map(|op| [(op, false), (op, true)])
    {
        let setup = PairSetup {
            srq,
            ..PairSetup::default()
        };
        for is_long in [false, true] {
            visit(setup, &|s| {
                let request = WrSpec::new(op, if is_long { s.max_bytes() } else { 64 });
                s.register_both()
                    .post(request)
                    .post(WrSpec::new(Opcode::Read, 2000))
                    .post(request);
                s.receive(request.bytes).receive(request.bytes).message();
            })?;
        }
        visit(
            PairSetup {
                retries: Retries::OneRnrRetry,
                ..setup
            },
            &|s| {
                s.register_both();
                s.step(Step::Post(End::A, s.room_for(64)))
                    .post(WrSpec::new(op, 64));
                s.reconnect().message();
            },
        )?;
    }
    let send = WrSpec::new(Opcode::Send, 64);
    visit(PairSetup::default(), &|s| {
        _ = s
            .post(WrSpec {
                inline: true,
                ..WrSpec::new(Opcode::Send, 32)
            })
            .receive(32)
    })?;
    for last in [
        Step::Modify(End::A, QpState::Error),
        Step::Modify(End::A, QpState::Reset),
        Step::Destroy,
    ] {
        visit(PairSetup::default(), &|s| {
            _ = s
                .post(send)
                .post(WrSpec {
                    unsignalled: true,
                    ..send
                })
                .step(last)
        })?;
    }
    for setup in each_qp_type().skip(1) {
        visit(setup, &|s| _ = s.post(send))?;
    }

    let one_retry = PairSetup {
        retries: Retries::OneRetry,
        ..PairSetup::default()
    };
    for state in [QpState::Error, QpState::Reset] {
        visit(one_retry, &|s| {
            _ = s
                .spare_receives()
                .modify_through(End::B, &[state])
                .post(send)
        })?;
    }
    retransmission(visit, false)
}

/// The packets of each opcode are dropped, and sent again when the responder has come up.
fn retransmission(visit: &mut TrialVisitor<'_>, fence: bool) -> Result {
    visit(PairSetup::default(), &|s| {
        s.register_both()
            .modify_through(End::A, &[QpState::Reset])
            .modify_through(End::B, &[QpState::Reset, QpState::Init])
            .modify_through(End::A, &TO_RTS);
        for op in [
            Opcode::Send,
            Opcode::SendImm,
            Opcode::Write,
            Opcode::WriteImm,
            Opcode::FetchAdd,
            Opcode::Read,
        ] {
            s.deliver(WrSpec {
                fence,
                ..WrSpec::new(op, s.max_bytes())
            });
        }
        s.modify_through(End::B, &[QpState::Rtr]);
    })
}

/// Sizes and limits that an SRQ cannot have, after which it must be as it was.
#[inline(never)]
pub(super) fn resizes(visit: &mut TrialVisitor<'_>) -> Result {
    let wrong = [
        Step::ResizeSrq(0),
        Step::ResizeSrq(2),
        Step::ResizeSrq(1 << 30),
        Step::SetSrqLimit(1000),
        Step::SetSrqLimit(1 << 30),
    ];
    for step in wrong {
        for limit in [0, 4] {
            visit(
                PairSetup {
                    srq: true,
                    ..PairSetup::default()
                },
                &|s| {
                    s.times(8, |s| s.receive(64))
                        .step(Step::SetSrqLimit(limit))
                        .step(step);
                    s.step(Step::SetSrqLimit(1))
                        .step(Step::ResizeSrq(20))
                        .times(9, TrialScript::message);
                },
            )?;
        }
    }
    Ok(())
}

/// Rules on which Linux's consumers do not rely: an error counts as solicited, leaving SQD resumes
/// the sends that it held, SQD drains a queue that has wrapped around, a reset empties a send
/// queue, a fence survives a retry, a READ needs no SGE, and a UC QP survives a message that is
/// too long.
#[inline(never)]
pub(super) fn strict(visit: &mut TrialVisitor<'_>) -> Result {
    let arming = Arming {
        solicited: true,
        report_missed: false,
    };
    visit(PairSetup::default(), &|s| {
        _ = s
            .spare_receives()
            .step(Step::Arm(End::B, arming))
            .modify_through(End::B, &[QpState::Error])
    })?;
    visit(PairSetup::default(), &|s| {
        s.register_both().modify_through(End::A, &[QpState::Sqd]);
        s.post(WrSpec::new(Opcode::Write, 64))
            .modify_through(End::A, &[QpState::Rts]);
    })?;
    visit(PairSetup::default(), &|s| {
        _ = s
            .times(20, TrialScript::message)
            .modify_through(End::A, &[QpState::Sqd])
    })?;
    visit(PairSetup::default(), &|s| {
        s.register_both().modify_through(End::B, &[QpState::Error]);
        s.post(WrSpec::new(Opcode::Write, 64)).reconnect();
        s.invalidate(Region::Local)
            .post(WrSpec::new(Opcode::Read, 64));
    })?;
    retransmission(visit, true)?;
    visit(PairSetup::default(), &|s| {
        s.register_both().post(WrSpec::new(Opcode::Read, 0));
    })?;
    let qp_type = QpType::Uc;
    visit(
        PairSetup {
            qp_type,
            ..PairSetup::default()
        },
        &|s| {
            s.receive(63).post(WrSpec::new(Opcode::Send, 64));
        },
    )
}
