// SPDX-License-Identifier: GPL-2.0

//! Trials that break no rule.

use super::{each_qp_type, Script, Visitor, DATA_OPCODES};
use crate::{
    cmd::check::contract::{
        AccessFlags, Arming, BadKey, End, Opcode, Region, Request, Setup, Step,
    },
    ib::types::{QpState, QpType},
    util::text::Named,
};
use kernel::prelude::*;

/// Each opcode with no bytes, one, a packet's worth and more, in one SGE, two and the most.
pub(super) fn opcodes(visit: &mut Visitor<'_>) -> Result {
    for setup in each_qp_type() {
        for op in DATA_OPCODES {
            visit(setup, &|s| {
                let mtu = s.profile.mtu;
                let max_bytes = s.max_bytes();
                s.register_both();
                for bytes in [0, 1, mtu - 1, mtu, (mtu + 1).min(max_bytes), max_bytes] {
                    s.deliver(Request::new(op, bytes));
                }
                for (sges, bytes) in [(2, 67), (s.max_sges(op), 131), (s.max_sges(op), max_bytes)] {
                    s.deliver(Request {
                        sges,
                        ..Request::new(op, bytes)
                    });
                }
                s.deliver(Request {
                    via_mr: true,
                    ..Request::new(op, max_bytes)
                });
                s.deliver(Request::new(op, 100).twisted(BadKey::Head));
                s.deliver(Request::new(op, 100).twisted(BadKey::Tail));
            })?;
        }
        visit(setup, &|s| _ = receive_shapes(s.register_both()))?;
    }
    Ok(())
}

/// Receives of each shape, filled exactly, in part, and not at all.
fn receive_shapes(s: &mut Script) -> &mut Script {
    let max_sges = s.max_sges(Opcode::Receive);
    let max_bytes = s.max_bytes();
    for (sges, room, bytes) in [
        (2, 64, 64),
        (max_sges, 200, 200),
        (max_sges, max_bytes, max_bytes),
        (max_sges, max_bytes, 77),
        (1, 64, 0),
    ] {
        s.step(Step::Post(
            End::B,
            Request {
                sges,
                ..s.room_for(room)
            },
        ));
        s.post(Request::new(Opcode::Send, bytes));
    }
    s.step(Step::Post(
        End::B,
        Request {
            via_mr: true,
            ..s.room_for(max_bytes)
        },
    ));
    s.post(Request::new(Opcode::Send, max_bytes));
    if s.setup.qp_type != QpType::Ud {
        s.step(Step::Post(End::B, Request::new(Opcode::Receive, 0)));
        s.post(Request::new(Opcode::Send, 0));
    }
    s
}

/// Each flag on each opcode, lists, and queues that are filled and wrap around.
pub(super) fn flags(visit: &mut Visitor<'_>) -> Result {
    for setup in each_qp_type() {
        for op in DATA_OPCODES {
            visit(setup, &|s| {
                let plain = Request::new(op, 48);
                let max_inline = s.profile.queues.inline;
                let inline = |bytes, sges| Request {
                    inline: true,
                    sges,
                    ..Request::new(op, bytes)
                };
                s.register_both().deliver(Request {
                    unsignalled: true,
                    ..plain
                });
                s.deliver(Request {
                    fence: true,
                    ..plain
                });
                s.deliver(Request {
                    solicited: true,
                    ..plain
                });
                s.deliver(inline(1, 1))
                    .deliver(inline(max_inline, 1))
                    .deliver(inline(max_inline, 3));
                s.deliver(Request {
                    unsignalled: true,
                    fence: true,
                    solicited: true,
                    ..inline(16, 2)
                });
                s.times(3, |s| s.receive(64));
                s.step(Step::Among(End::A, s.adapt(plain)));
            })?;
        }
        visit(
            Setup {
                signal_all: true,
                ..setup
            },
            &|s| {
                s.times(3, |s| {
                    s.deliver(Request {
                        unsignalled: true,
                        ..Request::new(Opcode::Send, 48)
                    })
                });
                s.step(Step::Among(End::B, s.room_for(200)))
                    .times(3, |s| s.post(Request::new(Opcode::Send, 64)));
            },
        )?;
        visit(setup, &|s| {
            s.times(2, |s| {
                s.step(Step::Rush).times(14, |s| s.receive(300));
                s.times(14, |s| s.post(Request::new(Opcode::Send, 300)))
                    .step(Step::Wait)
            });
        })?;
    }
    // Without a fence, a request may be executed before a READ, but completes after it.
    visit(Setup::default(), &|s| {
        let read = Request::new(Opcode::Read, s.max_bytes());
        s.register_both().step(Step::Rush);
        s.times(6, |s| s.post(read).message());
    })?;
    // A fence keeps a write from overtaking the READs before it.
    for op in [Opcode::Write, Opcode::FetchAdd] {
        visit(Setup::default(), &|s| {
            let read = Request::new(Opcode::Read, s.max_bytes());
            s.register_both()
                .step(Step::Rush)
                .times(6, |s| s.post(read));
            s.post(Request {
                fence: true,
                ..Request::new(op, s.max_bytes())
            })
            .post(read);
        })?;
    }
    Ok(())
}

/// Queues that hold requests when they are flushed, drained, reset or destroyed.
pub(super) fn flush(visit: &mut Visitor<'_>) -> Result {
    let send = Request::new(Opcode::Send, 64);
    for setup in each_qp_type() {
        // What `ib_drain_qp` does, but with a time limit.
        for end in [End::A, End::B] {
            visit(setup, &|s| {
                s.message()
                    .times(3, Script::spare_receives)
                    .modify_through(end, &[QpState::Error]);
                s.step(Step::Post(end, s.room_for(64))).post(send);
                s.step(Step::Among(end, s.room_for(64)))
                    .modify_through(end, &[QpState::Error]);
            })?;
        }
        visit(setup, &|s| {
            s.register_both()
                .modify_through(End::A, &[QpState::Error])
                .post(Request {
                    unsignalled: true,
                    ..send
                });
            DATA_OPCODES
                .iter()
                .for_each(|&op| _ = s.post(Request::new(op, 64)));
            s.invalidate(Region::Local);
        })?;
        visit(setup, &|s| {
            _ = s
                .modify_through(End::A, &[QpState::Error])
                .register(Region::Local, AccessFlags::All)
        })?;
        visit(setup, &|s| {
            s.message()
                .modify_through(End::A, &[QpState::Sqd, QpState::Rts])
                .message();
            s.modify_through(End::A, &[QpState::Sqd])
                .message()
                .message();
        })?;
        for states in [&[][..], &[QpState::Error]] {
            visit(setup, &|s| {
                s.times(3, |s| {
                    s.message()
                        .spare_receives()
                        .modify_through(End::A, states)
                        .modify_through(End::B, states)
                        .reconnect()
                });
                s.message();
            })?;
        }
        visit(setup, &|s| {
            _ = s.message().spare_receives().step(Step::Abandon)
        })?;
    }
    // These race with the device, so each is tried several times.
    for op in [Opcode::Send, Opcode::Write, Opcode::Read, Opcode::FetchAdd] {
        for last in [
            Step::Move(End::A, QpState::Error),
            Step::Move(End::B, QpState::Error),
            Step::Abandon,
        ] {
            for count in [2, 7, 12] {
                visit(Setup::default(), &|s| {
                    let request = Request::new(op, s.max_bytes());
                    s.register_both()
                        .step(Step::Rush)
                        .times(count, |s| s.deliver(request))
                        .step(last);
                })?;
            }
        }
    }
    Ok(())
}

/// Each order of armings, before each sort of completion, on each CQ.
pub(super) fn arming(visit: &mut Visitor<'_>) -> Result {
    let arm = |end, solicited, report_missed| {
        Step::Arm(
            end,
            Arming {
                solicited,
                report_missed,
            },
        )
    };
    let orders: [&[bool]; 7] = [
        &[],
        &[false],
        &[true],
        &[false, false],
        &[false, true],
        &[true, false],
        &[true, true],
    ];
    for end in [End::A, End::B] {
        for order in orders {
            for (report_missed, first) in [(false, false), (true, true)] {
                visit(Setup::default(), &|s| {
                    order
                        .iter()
                        .for_each(|&solicited| _ = s.step(arm(end, solicited, report_missed)));
                    for solicited in [first, !first, first] {
                        s.deliver(Request {
                            solicited,
                            ..Request::new(Opcode::Send, 64)
                        });
                    }
                })?;
            }
        }
        for setup in each_qp_type() {
            visit(setup, &|s| {
                s.step(arm(end, false, false))
                    .step(Step::Rush)
                    .message()
                    .step(Step::Rearm(end));
            })?;
            visit(setup, &|s| {
                s.times(3, |s| s.step(arm(end, false, true)).message());
                s.spare_receives()
                    .step(arm(end, false, false))
                    .modify_through(end, &[QpState::Error]);
                // This is how `ib_drain_qp` is woken.
                s.step(arm(end, false, false));
                s.step(Step::Post(end, s.room_for(64)));
                s.step(arm(End::A, false, false))
                    .modify_through(End::A, &[QpState::Error]);
                s.step(arm(End::A, false, false))
                    .post(Request::new(Opcode::Send, 64));
            })?;
        }
    }
    for setup in each_qp_type() {
        visit(setup, &|s| {
            s.register_both();
            for op in [
                Opcode::Send,
                Opcode::SendImm,
                Opcode::WriteImm,
                Opcode::SendInv,
            ] {
                s.step(arm(End::B, true, false));
                s.deliver(Request::new(op, s.max_bytes()));
                s.invalidate(Region::Remote)
                    .register(Region::Remote, AccessFlags::All);
                s.deliver(Request {
                    solicited: true,
                    ..Request::new(op, s.max_bytes())
                });
            }
        })?;
    }
    Ok(())
}

/// Traffic on an SRQ, its limit at each distance, and resizing it while it holds receives.
pub(super) fn srq(visit: &mut Visitor<'_>) -> Result {
    let send = Request::new(Opcode::Send, 64);
    for setup in each_qp_type().map(|setup| Setup { srq: true, ..setup }) {
        visit(setup, &|s| _ = receive_shapes(s.register_both()))?;
        visit(setup, &|s| {
            s.register_both();
            s.step(Step::Among(End::B, s.room_for(200)));
            [Opcode::SendImm, Opcode::WriteImm, Opcode::SendInv]
                .iter()
                .for_each(|&op| _ = s.post(Request::new(op, 64)));
            s.times(20, Script::message);
        })?;
    }
    let setup = Setup {
        srq: true,
        ..Setup::default()
    };
    for limit in [1, 3, 6] {
        visit(setup, &|s| {
            s.times(2, |s| {
                s.times(8, |s| s.receive(64))
                    .step(Step::Limit(limit))
                    .times(8, |s| s.post(send))
            });
            s.times(2, Script::message);
        })?;
    }
    visit(setup, &|s| {
        s.times(4, |s| s.receive(64))
            .step(Step::Limit(2))
            .step(Step::Limit(0))
            .times(4, |s| s.post(send));
    })?;
    for requests in [6, 16, 40] {
        visit(setup, &|s| {
            // The receives wrap around the end of the ring.
            s.times(12, Script::message)
                .times(6, |s| s.receive(64))
                .step(Step::Resize(requests));
            s.times(requests.min(20) - 6, |s| s.receive(64))
                .times(6, |s| s.post(send))
                .message();
        })?;
    }
    Ok(())
}

/// MRs that are registered with each set of access flags, used, invalidated in each way, and registered again.
pub(super) fn regions(visit: &mut Visitor<'_>) -> Result {
    let use_all = |s: &mut Script| {
        DATA_OPCODES
            .iter()
            .for_each(|&op| _ = s.deliver(Request::new(op, 200)))
    };
    for &rights in AccessFlags::ALL {
        visit(Setup::default(), &|s| {
            use_all(
                s.register(Region::Local, AccessFlags::All)
                    .register(Region::Remote, rights),
            );
            use_all(
                s.invalidate(Region::Remote)
                    .register(Region::Remote, AccessFlags::All),
            );
        })?;
    }
    let local = |op| Request {
        via_mr: true,
        ..Request::new(op, 200)
    };
    let invalidations = [
        (
            Region::Remote,
            Step::Post(End::A, Request::new(Opcode::Invalidate, 0)),
        ),
        (
            Region::Remote,
            Step::Post(
                End::A,
                Request {
                    unsignalled: true,
                    fence: true,
                    ..Request::new(Opcode::Invalidate, 0)
                },
            ),
        ),
        (
            Region::Remote,
            Step::Post(End::A, Request::new(Opcode::SendInv, 64)),
        ),
        (Region::Remote, Step::Free(Region::Remote)),
        (
            Region::Local,
            Step::Post(
                End::A,
                Request {
                    region: Region::Local,
                    ..Request::new(Opcode::Invalidate, 0)
                },
            ),
        ),
        (Region::Local, Step::Post(End::A, local(Opcode::ReadInv))),
        (Region::Local, Step::Free(Region::Local)),
    ];
    for (region, invalidation) in invalidations {
        visit(Setup::default(), &|s| {
            s.register_both().times(3, |s| {
                s.post(local(Opcode::Write))
                    .post(local(Opcode::Read))
                    .receive(64);
                s.step(invalidation).register(region, AccessFlags::All)
            });
            s.post(local(Opcode::Write));
        })?;
    }
    Ok(())
}
