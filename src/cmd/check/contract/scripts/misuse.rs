// SPDX-License-Identifier: GPL-2.0

//! Trials that break a rule, or that make a request fail.
//!
//! Each goes on afterwards: a refusal must leave the queue usable, and an error must flush it.

use super::{opcodes, services, Script, Visitor, CARRIERS, UP};
use crate::{
    cmd::check::contract::{Arming, End, Opcode, Region, Request, Retries, Setup, Step},
    ib::types::{QpState, QpType},
};
use kernel::prelude::*;

/// Posts `request` with receives at both ends, and then sends a message.
pub(super) fn survive(s: &mut Script, request: Request) {
    s.step(Step::Post(End::A, s.room_for(64)))
        .deliver(request)
        .message();
}

/// Every opcode on every service, with too few and too many entries, and queues that are overfilled.
pub(super) fn requests(visit: &mut Visitor<'_>) -> Result {
    for setup in services() {
        for op in CARRIERS {
            let shapes: [&dyn Fn(&Script) -> Request; 5] = [
                &|s| Request {
                    sges: s.most_sges(op) + 1,
                    bytes: 200,
                    ..Request::new(op, 0)
                },
                &|_| Request {
                    sges: 0,
                    bytes: 0,
                    ..Request::new(op, 0)
                },
                &|_| Request {
                    sges: 3,
                    bytes: 2,
                    ..Request::new(op, 0)
                },
                &|s| Request {
                    inline: true,
                    ..Request::new(op, s.profile.queues.inline + 1)
                },
                &|_| Request {
                    checksum: true,
                    ..Request::new(op, 64)
                },
            ];
            // The other services share this code with RC, for the few opcodes that they have.
            for attrs in shapes
                .iter()
                .filter(|_| setup.qp_type == QpType::Rc || op == Opcode::Send)
            {
                visit(setup, &|s| {
                    let request = attrs(s);
                    survive(s.expose(), request);
                })?;
            }
        }
        for op in opcodes() {
            visit(setup, &|s| survive(s.expose(), Request::new(op, 64)))?;
        }
        visit(setup, &|s| {
            survive(
                s,
                Request {
                    inline: true,
                    ..Request::new(Opcode::Send, 0)
                },
            )
        })?;
        for op in [Opcode::Send, Opcode::Lso] {
            visit(setup, &|s| {
                let request = Request {
                    sges: s.most_sges(op) + 1,
                    bytes: 200,
                    ..Request::new(op, 0)
                };
                s.times(3, |s| s.receive(200))
                    .step(Step::Among(End::A, request))
                    .message();
            })?;
        }
        for srq in [false, true] {
            visit(Setup { srq, ..setup }, &|s| {
                let wide = Request {
                    sges: s.most_sges(Opcode::Receive) + 1,
                    ..s.room_for(200)
                };
                s.step(Step::Post(End::B, wide))
                    .step(Step::Among(End::B, wide))
                    .times(4, Script::message);
            })?;
            visit(Setup { srq, ..setup }, &|s| {
                s.times(34, |s| s.receive(64))
                    .times(2, |s| s.post(Request::new(Opcode::Send, 64)).receive(64));
            })?;
        }
    }
    visit(Setup::default(), &|s| {
        let send = Request::new(Opcode::Send, 64);
        match s.profile.iwarp {
            true => s
                .expose()
                .step(Step::Rush)
                .times(40, |s| s.post(Request::new(Opcode::Read, 4096)))
                .step(Step::Wait),
            false => s.times(34, |s| s.post(send)).times(15, |s| s.receive(64)),
        }
        .message();
    })
}

/// Two bytes in three entries.
pub(super) fn empty_entries(visit: &mut Visitor<'_>) -> Result {
    visit(Setup::default(), &|s| {
        survive(
            s,
            Request {
                sges: 3,
                ..Request::new(Opcode::Send, 2)
            },
        )
    })
}

/// A send and a receive in each state, and then the rest of the way to a working connection.
pub(super) fn states(visit: &mut Visitor<'_>) -> Result {
    for setup in services().map(|it| Setup {
        unconnected: true,
        ..it
    }) {
        for (before, after) in (0..=UP.len()).map(|count| UP.split_at(count)) {
            for request in [
                Request::new(Opcode::Send, 64),
                Request::new(Opcode::Receive, 128),
            ] {
                let end = if request.op == Opcode::Send {
                    End::A
                } else {
                    End::B
                };
                visit(setup, &|s| {
                    s.walk(End::A, if end == End::A { before } else { &UP });
                    s.walk(End::B, if end == End::B { before } else { &UP });
                    s.receive(64)
                        .step(Step::Post(end, request))
                        .walk(end, after)
                        .message();
                })?;
                visit(setup, &|s| {
                    s.walk(end, before)
                        .step(Step::Post(end, request))
                        .walk(end, &[QpState::Error]);
                    s.step(Step::Post(end, request));
                })?;
            }
        }
    }
    visit(Setup::default(), &|s| {
        s.expose().walk(End::A, &[QpState::Error]);
        opcodes()
            .filter(|op| !op.is_local())
            .for_each(|op| _ = s.post(Request::new(op, 64)));
    })
}

/// Messages that are a byte too long for their receive, in their first packet or their last.
pub(super) fn oversize(visit: &mut Visitor<'_>) -> Result {
    for setup in services() {
        for srq in [false, true] {
            for (is_long, sges) in [(false, 1), (false, 3), (true, 1)] {
                visit(Setup { srq, ..setup }, &|s| {
                    let bytes = if is_long { s.longest() } else { 64 };
                    s.step(Step::Post(
                        End::B,
                        Request {
                            sges,
                            ..s.room_for(bytes - 1)
                        },
                    ))
                    .bystanders();
                    s.post(Request::new(Opcode::Send, bytes))
                        .reconnect()
                        .message();
                })?;
            }
        }
        visit(setup, &|s| {
            _ = s
                .step(Step::Post(End::B, Request::new(Opcode::Receive, 0)))
                .post(Request::new(Opcode::Send, 1))
        })?;
        visit(setup, &|s| {
            survive(s, Request::new(Opcode::Send, s.profile.mtu + 1))
        })?;
    }
    Ok(())
}

/// Messages that find no receive, or no responder, with each way for that to end.
pub(super) fn not_ready(visit: &mut Visitor<'_>) -> Result {
    let takers = [Opcode::Send, Opcode::SendImm, Opcode::WriteImm];
    for (op, srq) in takers.into_iter().flat_map(|op| [(op, false), (op, true)]) {
        let setup = Setup {
            srq,
            ..Setup::default()
        };
        for is_long in [false, true] {
            visit(setup, &|s| {
                let request = Request::new(op, if is_long { s.longest() } else { 64 });
                s.expose()
                    .post(request)
                    .post(Request::new(Opcode::Read, 2000))
                    .post(request);
                s.receive(request.bytes).receive(request.bytes).message();
            })?;
        }
        visit(
            Setup {
                retries: Retries::FewForReceives,
                ..setup
            },
            &|s| {
                s.expose();
                s.step(Step::Post(End::A, s.room_for(64)))
                    .post(Request::new(op, 64));
                s.reconnect().message();
            },
        )?;
    }
    let send = Request::new(Opcode::Send, 64);
    visit(Setup::default(), &|s| {
        _ = s
            .post(Request {
                inline: true,
                ..Request::new(Opcode::Send, 32)
            })
            .receive(32)
    })?;
    for last in [
        Step::Move(End::A, QpState::Error),
        Step::Move(End::A, QpState::Reset),
        Step::Abandon,
    ] {
        visit(Setup::default(), &|s| {
            _ = s
                .post(send)
                .post(Request {
                    unsignalled: true,
                    ..send
                })
                .step(last)
        })?;
    }
    for setup in services().skip(1) {
        visit(setup, &|s| _ = s.post(send))?;
    }

    let impatient = Setup {
        retries: Retries::FewForAnswers,
        ..Setup::default()
    };
    for state in [QpState::Error, QpState::Reset] {
        visit(impatient, &|s| {
            _ = s.bystanders().walk(End::B, &[state]).post(send)
        })?;
    }
    retransmission(visit, false)
}

/// The packets of each opcode are dropped, and sent again when the responder has come up.
fn retransmission(visit: &mut Visitor<'_>, fence: bool) -> Result {
    visit(Setup::default(), &|s| {
        s.expose()
            .walk(End::A, &[QpState::Reset])
            .walk(End::B, &[QpState::Reset, QpState::Init])
            .walk(End::A, &UP);
        for op in [
            Opcode::Send,
            Opcode::SendImm,
            Opcode::Write,
            Opcode::WriteImm,
            Opcode::FetchAdd,
            Opcode::Read,
        ] {
            s.deliver(Request {
                fence,
                ..Request::new(op, s.longest())
            });
        }
        s.walk(End::B, &[QpState::Rtr]);
    })
}

/// Sizes and limits that an SRQ cannot have, after which it must be as it was.
pub(super) fn resizes(visit: &mut Visitor<'_>) -> Result {
    let wrong = [
        Step::Resize(0),
        Step::Resize(2),
        Step::Resize(1 << 30),
        Step::Limit(1000),
        Step::Limit(1 << 30),
    ];
    for step in wrong {
        for limit in [0, 4] {
            visit(
                Setup {
                    srq: true,
                    ..Setup::default()
                },
                &|s| {
                    s.times(8, |s| s.receive(64))
                        .step(Step::Limit(limit))
                        .step(step);
                    s.step(Step::Limit(1))
                        .step(Step::Resize(20))
                        .times(9, Script::message);
                },
            )?;
        }
    }
    Ok(())
}

/// An error counts as solicited, SQD lets go of what it held and drains a queue that has gone
/// round, a reset empties a send queue, a fence survives a retry, and a READ needs no entry.
pub(super) fn strict(visit: &mut Visitor<'_>) -> Result {
    let arming = Arming {
        solicited: true,
        report_missed: false,
    };
    visit(Setup::default(), &|s| {
        _ = s
            .bystanders()
            .step(Step::Arm(End::B, arming))
            .walk(End::B, &[QpState::Error])
    })?;
    visit(Setup::default(), &|s| {
        s.expose().walk(End::A, &[QpState::Sqd]);
        s.post(Request::new(Opcode::Write, 64))
            .walk(End::A, &[QpState::Rts]);
    })?;
    visit(Setup::default(), &|s| {
        _ = s.times(20, Script::message).walk(End::A, &[QpState::Sqd])
    })?;
    visit(Setup::default(), &|s| {
        s.expose().walk(End::B, &[QpState::Error]);
        s.post(Request::new(Opcode::Write, 64)).reconnect();
        s.invalidate(Region::Local)
            .post(Request::new(Opcode::Read, 64));
    })?;
    retransmission(visit, true)?;
    visit(Setup::default(), &|s| {
        s.expose().post(Request::new(Opcode::Read, 0));
    })
}
