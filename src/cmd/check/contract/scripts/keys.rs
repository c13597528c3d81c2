// SPDX-License-Identifier: GPL-2.0

//! Trials of wrong keys and addresses, and of MRs in each state.

use super::{each_qp_type, misuse::post_then_message, Script, Visitor};
use crate::{
    cmd::check::contract::{AccessFlags, BadKey, End, Opcode, Region, Request, Setup, Step},
    ib::types::QpType,
    util::text::Named,
};
use kernel::prelude::*;

/// Each wrong key and address on each opcode, and each MR used in a state that does not allow it.
pub(super) fn keys(visit: &mut Visitor<'_>) -> Result {
    let rc = Setup::default();
    let uc = Setup {
        qp_type: QpType::Uc,
        ..rc
    };
    let remote = [
        Opcode::Write,
        Opcode::WriteImm,
        Opcode::Read,
        Opcode::CompareSwap,
    ];
    for &twist in BadKey::ALL.iter().filter(|twist| !twist.is_legal()) {
        let ops: &[Opcode] = match twist {
            BadKey::WrongQkey => &[],
            BadKey::Misaligned => &[Opcode::CompareSwap, Opcode::FetchAdd],
            BadKey::WrongLkey | BadKey::LocalPast => {
                &[Opcode::Send, Opcode::Write, Opcode::Read, Opcode::FetchAdd]
            }
            BadKey::WrongRkey | BadKey::StaleRkey => &[
                Opcode::Write,
                Opcode::WriteImm,
                Opcode::Read,
                Opcode::CompareSwap,
                Opcode::SendInv,
                Opcode::Invalidate,
            ],
            _ => &remote,
        };
        for &op in ops {
            visit(rc, &|s| {
                post_then_message(s.register_both(), Request::new(op, 64).twisted(twist))
            })?;
        }
    }
    for setup in each_qp_type() {
        for twist in [BadKey::WrongLkey, BadKey::WrongQkey] {
            let request = Request {
                unsignalled: true,
                ..Request::new(Opcode::Send, 64).twisted(twist)
            };
            visit(setup, &|s| post_then_message(s, request))?;
        }
        for (twist, srq) in [
            (BadKey::WrongLkey, false),
            (BadKey::WrongLkey, true),
            (BadKey::LocalPast, false),
        ] {
            visit(Setup { srq, ..setup }, &|s| {
                s.register_both();
                s.step(Step::Post(End::B, s.room_for(64).twisted(twist)))
                    .spare_receives();
                s.post(Request::new(Opcode::Send, 64));
            })?;
        }
    }
    visit(uc, &|s| {
        post_then_message(
            s.register_both(),
            Request::new(Opcode::Write, 64).twisted(BadKey::WrongRkey),
        )
    })?;
    for op in [Opcode::Write, Opcode::Read] {
        visit(rc, &|s| {
            post_then_message(
                s.register_both(),
                Request::new(op, 0).twisted(BadKey::WrongRkey),
            )
        })?;
    }
    for op in remote {
        visit(
            Setup {
                stranger: true,
                ..rc
            },
            &|s| post_then_message(s.register_both(), Request::new(op, 64)),
        )?;
        visit(Setup { shut: true, ..rc }, &|s| {
            post_then_message(s.register_both(), Request::new(op, 64))
        })?;
    }
    // Requests behind the one that fails are flushed, and a reset makes the QPs usable again.
    visit(rc, &|s| {
        let write = Request::new(Opcode::Write, 64);
        s.register_both()
            .times(3, |s| s.receive(64))
            .step(Step::Among(End::A, write.twisted(BadKey::WrongRkey)));
    })?;
    for twist in [BadKey::WrongRkey, BadKey::WrongLkey] {
        visit(rc, &|s| {
            post_then_message(
                s.register_both(),
                Request::new(Opcode::Read, 64).twisted(twist),
            );
            s.reconnect().message().post(Request::new(Opcode::Read, 64));
        })?;
    }
    mr_states(visit)
}

/// Each MR, brought to each state, and then used in each way.
fn mr_states(visit: &mut Visitor<'_>) -> Result {
    type PrepareMr = fn(&mut Script, Region);
    let mr_states: [PrepareMr; 7] = [
        |_, _| (),
        |s, region| _ = s.register(region, AccessFlags::All).invalidate(region),
        |s, region| {
            _ = s
                .register(region, AccessFlags::All)
                .step(Step::Free(region))
        },
        |s, region| _ = s.register(region, AccessFlags::NoRead),
        |s, region| _ = s.register(region, AccessFlags::ReadOnly),
        |s, region| _ = s.register(region, AccessFlags::NoAtomic),
        |s, region| {
            let op = if region == Region::Remote {
                Opcode::SendInv
            } else {
                Opcode::ReadInv
            };
            s.register(region, AccessFlags::All)
                .deliver(Request::new(op, 64));
        },
    ];
    for (index, prepare) in mr_states.iter().enumerate() {
        for op in [
            Opcode::Write,
            Opcode::Read,
            Opcode::FetchAdd,
            Opcode::SendInv,
            Opcode::Invalidate,
            Opcode::Register,
        ] {
            visit(Setup::default(), &|s| {
                prepare(s.register(Region::Local, AccessFlags::All), Region::Remote);
                post_then_message(s, Request::new(op, 64));
            })?;
        }
        // States 3 and 5 only restrict remote access, which makes no difference to the local MR.
        for op in [Opcode::Send, Opcode::Read, Opcode::Receive]
            .into_iter()
            .filter(|_| ![3, 5].contains(&index))
        {
            visit(Setup::default(), &|s| {
                prepare(s.register(Region::Remote, AccessFlags::All), Region::Local);
                let request = Request {
                    via_mr: true,
                    ..Request::new(op, 64)
                };
                match op {
                    Opcode::Receive => {
                        _ = s
                            .step(Step::Post(End::B, request))
                            .post(Request::new(Opcode::Send, 64))
                    }
                    _ => post_then_message(s, request),
                }
            })?;
        }
    }
    Ok(())
}
