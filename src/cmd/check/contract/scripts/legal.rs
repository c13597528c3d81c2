// SPDX-License-Identifier: GPL-2.0

//! Trials that break no rule.

use super::{each_qp_type, TrialScript, TrialVisitor, DATA_OPCODES};
use crate::{
    cmd::check::contract::{
        AccessFlags, Arming, BadKey, End, FirstPsn, Opcode, PairSetup, Region, Step, WrSpec,
    },
    ib::types::{QpState, QpType},
    util::text::Named,
};
use kernel::prelude::*;

/// Each opcode with no bytes, one, a packet's worth and more, in one SGE, two and the most.
#[inline(never)]
pub(super) fn opcodes(visit: &mut TrialVisitor<'_>) -> Result {
    for setup in each_qp_type() {
        for op in DATA_OPCODES {
            visit(setup, &|s| {
                let mtu = s.profile.mtu;
                let max_bytes = s.max_bytes();
                s.register_both();
                for bytes in [0, 1, mtu - 1, mtu, (mtu + 1).min(max_bytes), max_bytes] {
                    s.deliver(WrSpec::new(op, bytes));
                }
                for (sges, bytes) in [(2, 67), (s.max_sges(op), 131), (s.max_sges(op), max_bytes)] {
                    s.deliver(WrSpec {
                        sges,
                        ..WrSpec::new(op, bytes)
                    });
                }
                s.deliver(WrSpec {
                    via_mr: true,
                    ..WrSpec::new(op, max_bytes)
                });
                s.deliver(WrSpec::new(op, 100).with_bad_key(BadKey::Head));
                s.deliver(WrSpec::new(op, 100).with_bad_key(BadKey::Tail));
            })?;
        }
        visit(setup, &|s| _ = receive_shapes(s.register_both()))?;
    }
    packets(visit)
}

/// Each path MTU, and a PSN that wraps around within a message of each opcode.
#[inline(never)]
fn packets(visit: &mut TrialVisitor<'_>) -> Result {
    for mtu in [256, 512, 1024, 2048, 4096] {
        // The MTU of a datagram is the port's.
        for setup in each_qp_type().filter(|setup| setup.qp_type != QpType::Ud) {
            visit(PairSetup { mtu, ..setup }, &|s| {
                let mtu = s.profile.mtu;
                s.register_both();
                for op in [Opcode::Send, Opcode::Write, Opcode::Read] {
                    for bytes in [mtu, mtu + 1, 2 * mtu, 2 * mtu + 3] {
                        s.deliver(WrSpec::new(op, bytes));
                    }
                }
            })?;
        }
    }
    for first_psn in [FirstPsn::Last, FirstPsn::NearHalf] {
        for op in [Opcode::Send, Opcode::Write, Opcode::Read, Opcode::FetchAdd] {
            visit(
                PairSetup {
                    first_psn,
                    ..PairSetup::default()
                },
                &|s| {
                    let request = WrSpec::new(op, 2 * s.profile.mtu + 1);
                    s.register_both().step(Step::Pipeline);
                    s.times(3, |s| s.deliver(request)).message();
                },
            )?;
        }
    }
    Ok(())
}

/// Receives of each shape, filled exactly, in part, and not at all.
fn receive_shapes(s: &mut TrialScript) -> &mut TrialScript {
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
            WrSpec {
                sges,
                ..s.room_for(room)
            },
        ));
        s.post(WrSpec::new(Opcode::Send, bytes));
    }
    s.step(Step::Post(
        End::B,
        WrSpec {
            via_mr: true,
            ..s.room_for(max_bytes)
        },
    ));
    s.post(WrSpec::new(Opcode::Send, max_bytes));
    if s.setup.qp_type != QpType::Ud {
        s.step(Step::Post(End::B, WrSpec::new(Opcode::Receive, 0)));
        s.post(WrSpec::new(Opcode::Send, 0));
    }
    s
}

/// Each flag on each opcode, lists, and queues that are filled and wrap around.
#[inline(never)]
pub(super) fn flags(visit: &mut TrialVisitor<'_>) -> Result {
    for setup in each_qp_type() {
        for op in DATA_OPCODES {
            visit(setup, &|s| {
                let plain = WrSpec::new(op, 48);
                let max_inline = s.profile.queues.inline;
                let inline = |bytes, sges| WrSpec {
                    inline: true,
                    sges,
                    ..WrSpec::new(op, bytes)
                };
                s.register_both().deliver(WrSpec {
                    unsignalled: true,
                    ..plain
                });
                s.deliver(WrSpec {
                    fence: true,
                    ..plain
                });
                s.deliver(WrSpec {
                    solicited: true,
                    ..plain
                });
                s.deliver(inline(1, 1))
                    .deliver(inline(max_inline, 1))
                    .deliver(inline(max_inline, 3));
                s.deliver(WrSpec {
                    unsignalled: true,
                    fence: true,
                    solicited: true,
                    ..inline(16, 2)
                });
                s.times(3, |s| s.receive(64));
                s.step(Step::PostInList(End::A, s.adapt(plain)));
            })?;
        }
        visit(
            PairSetup {
                signal_all: true,
                ..setup
            },
            &|s| {
                s.times(3, |s| {
                    s.deliver(WrSpec {
                        unsignalled: true,
                        ..WrSpec::new(Opcode::Send, 48)
                    })
                });
                s.step(Step::PostInList(End::B, s.room_for(200)))
                    .times(3, |s| s.post(WrSpec::new(Opcode::Send, 64)));
            },
        )?;
        visit(setup, &|s| {
            s.times(2, |s| {
                s.step(Step::Pipeline).times(14, |s| s.receive(300));
                s.times(14, |s| s.post(WrSpec::new(Opcode::Send, 300)))
                    .step(Step::Wait)
            });
        })?;
    }
    // Without a fence, a request may be executed before a READ, but completes after it.
    visit(PairSetup::default(), &|s| {
        let read = WrSpec::new(Opcode::Read, s.max_bytes());
        s.register_both().step(Step::Pipeline);
        s.times(6, |s| s.post(read).message());
    })?;
    // A fence keeps a write from overtaking the READs before it.
    for op in [Opcode::Write, Opcode::FetchAdd] {
        visit(PairSetup::default(), &|s| {
            let read = WrSpec::new(Opcode::Read, s.max_bytes());
            s.register_both()
                .step(Step::Pipeline)
                .times(6, |s| s.post(read));
            s.post(WrSpec {
                fence: true,
                ..WrSpec::new(op, s.max_bytes())
            })
            .post(read);
        })?;
    }
    Ok(())
}

/// Queues that hold requests when they are flushed, drained, reset or destroyed.
#[inline(never)]
pub(super) fn flush(visit: &mut TrialVisitor<'_>) -> Result {
    let send = WrSpec::new(Opcode::Send, 64);
    for setup in each_qp_type() {
        // What `ib_drain_qp` does, but with a time limit.
        for end in [End::A, End::B] {
            visit(setup, &|s| {
                s.message()
                    .times(3, TrialScript::spare_receives)
                    .modify_through(end, &[QpState::Error]);
                s.step(Step::Post(end, s.room_for(64))).post(send);
                s.step(Step::PostInList(end, s.room_for(64)))
                    .modify_through(end, &[QpState::Error]);
            })?;
        }
        visit(setup, &|s| {
            s.register_both()
                .modify_through(End::A, &[QpState::Error])
                .post(WrSpec {
                    unsignalled: true,
                    ..send
                });
            DATA_OPCODES
                .iter()
                .for_each(|&op| _ = s.post(WrSpec::new(op, 64)));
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
            _ = s.message().spare_receives().step(Step::Destroy)
        })?;
    }
    // These race with the device, so each is tried several times.
    for op in [Opcode::Send, Opcode::Write, Opcode::Read, Opcode::FetchAdd] {
        for last in [
            Step::Modify(End::A, QpState::Error),
            Step::Modify(End::B, QpState::Error),
            Step::Destroy,
        ] {
            for count in [2, 7, 12] {
                visit(PairSetup::default(), &|s| {
                    let request = WrSpec::new(op, s.max_bytes());
                    s.register_both()
                        .step(Step::Pipeline)
                        .times(count, |s| s.deliver(request))
                        .step(last);
                })?;
            }
        }
    }
    Ok(())
}

/// Each order of armings, before each sort of completion, on each CQ.
#[inline(never)]
pub(super) fn arming(visit: &mut TrialVisitor<'_>) -> Result {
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
                visit(PairSetup::default(), &|s| {
                    order
                        .iter()
                        .for_each(|&solicited| _ = s.step(arm(end, solicited, report_missed)));
                    for solicited in [first, !first, first] {
                        s.deliver(WrSpec {
                            solicited,
                            ..WrSpec::new(Opcode::Send, 64)
                        });
                    }
                })?;
            }
        }
        for setup in each_qp_type() {
            visit(setup, &|s| {
                s.step(arm(end, false, false))
                    .step(Step::Pipeline)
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
                    .post(WrSpec::new(Opcode::Send, 64));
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
                s.deliver(WrSpec::new(op, s.max_bytes()));
                s.invalidate(Region::Remote)
                    .register(Region::Remote, AccessFlags::All);
                s.deliver(WrSpec {
                    solicited: true,
                    ..WrSpec::new(op, s.max_bytes())
                });
            }
        })?;
    }
    Ok(())
}

/// Traffic on an SRQ, its limit at each distance, and resizing it while it holds receives.
#[inline(never)]
pub(super) fn srq(visit: &mut TrialVisitor<'_>) -> Result {
    let send = WrSpec::new(Opcode::Send, 64);
    for setup in each_qp_type().map(|setup| PairSetup { srq: true, ..setup }) {
        visit(setup, &|s| _ = receive_shapes(s.register_both()))?;
        visit(setup, &|s| {
            s.register_both();
            s.step(Step::PostInList(End::B, s.room_for(200)));
            [Opcode::SendImm, Opcode::WriteImm, Opcode::SendInv]
                .iter()
                .for_each(|&op| _ = s.post(WrSpec::new(op, 64)));
            s.times(20, TrialScript::message);
        })?;
    }
    let setup = PairSetup {
        srq: true,
        ..PairSetup::default()
    };
    for limit in [1, 3, 6] {
        visit(setup, &|s| {
            s.times(2, |s| {
                s.times(8, |s| s.receive(64))
                    .step(Step::SetSrqLimit(limit))
                    .times(8, |s| s.post(send))
            });
            s.times(2, TrialScript::message);
        })?;
    }
    visit(setup, &|s| {
        s.times(4, |s| s.receive(64))
            .step(Step::SetSrqLimit(2))
            .step(Step::SetSrqLimit(0))
            .times(4, |s| s.post(send));
    })?;
    for requests in [6, 16, 40] {
        visit(setup, &|s| {
            // The receives wrap around the end of the ring.
            s.times(12, TrialScript::message)
                .times(6, |s| s.receive(64))
                .step(Step::ResizeSrq(requests));
            s.times(requests.min(20) - 6, |s| s.receive(64))
                .times(6, |s| s.post(send))
                .message();
        })?;
    }
    Ok(())
}

/// MRs with each set of access flags, which are used, invalidated in each way and registered again.
#[inline(never)]
pub(super) fn regions(visit: &mut TrialVisitor<'_>) -> Result {
    let use_all = |s: &mut TrialScript| {
        DATA_OPCODES
            .iter()
            .for_each(|&op| _ = s.deliver(WrSpec::new(op, 200)))
    };
    for &access in AccessFlags::ALL {
        visit(PairSetup::default(), &|s| {
            use_all(
                s.register(Region::Local, AccessFlags::All)
                    .register(Region::Remote, access),
            );
            use_all(
                s.invalidate(Region::Remote)
                    .register(Region::Remote, AccessFlags::All),
            );
        })?;
    }
    let local = |op| WrSpec {
        via_mr: true,
        ..WrSpec::new(op, 200)
    };
    let invalidations = [
        (
            Region::Remote,
            Step::Post(End::A, WrSpec::new(Opcode::Invalidate, 0)),
        ),
        (
            Region::Remote,
            Step::Post(
                End::A,
                WrSpec {
                    unsignalled: true,
                    fence: true,
                    ..WrSpec::new(Opcode::Invalidate, 0)
                },
            ),
        ),
        (
            Region::Remote,
            Step::Post(End::A, WrSpec::new(Opcode::SendInv, 64)),
        ),
        (Region::Remote, Step::Deregister(Region::Remote)),
        (
            Region::Local,
            Step::Post(
                End::A,
                WrSpec {
                    region: Region::Local,
                    ..WrSpec::new(Opcode::Invalidate, 0)
                },
            ),
        ),
        (Region::Local, Step::Post(End::A, local(Opcode::ReadInv))),
        (Region::Local, Step::Deregister(Region::Local)),
    ];
    for (region, invalidation) in invalidations {
        visit(PairSetup::default(), &|s| {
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
