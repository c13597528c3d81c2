// SPDX-License-Identifier: GPL-2.0

//! Trials of wrong keys and addresses, and of MRs in each state of their life.

use super::{misuse::survive, services, Script, Visitor};
use crate::{
    cmd::check::contract::{AccessFlags, BadKey, End, Opcode, Region, Request, Setup, Step},
    ib::types::QpType,
    util::text::Named,
};
use kernel::prelude::*;

/// Each wrong key and address on each opcode, and each MR used when it is not fit for that.
pub(super) fn keys(visit: &mut Visitor<'_>) -> Result {
    let (rc, uc) = (
        Setup::default(),
        Setup {
            qp_type: QpType::Uc,
            ..Setup::default()
        },
    );
    let remote = [
        Opcode::Write,
        Opcode::WriteImm,
        Opcode::Read,
        Opcode::CompareSwap,
    ];
    for &twist in BadKey::ALL.iter().filter(|it| !it.is_legal()) {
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
                survive(s.expose(), Request::new(op, 64).twisted(twist))
            })?;
        }
    }
    for setup in services() {
        for twist in [BadKey::WrongLkey, BadKey::WrongQkey] {
            let request = Request {
                unsignalled: true,
                ..Request::new(Opcode::Send, 64).twisted(twist)
            };
            visit(setup, &|s| survive(s, request))?;
        }
        for (twist, srq) in [
            (BadKey::WrongLkey, false),
            (BadKey::WrongLkey, true),
            (BadKey::LocalPast, false),
        ] {
            visit(Setup { srq, ..setup }, &|s| {
                s.expose();
                s.step(Step::Post(End::B, s.room_for(64).twisted(twist)))
                    .bystanders();
                s.post(Request::new(Opcode::Send, 64));
            })?;
        }
    }
    visit(uc, &|s| {
        survive(
            s.expose(),
            Request::new(Opcode::Write, 64).twisted(BadKey::WrongRkey),
        )
    })?;
    for op in [Opcode::Write, Opcode::Read] {
        visit(rc, &|s| {
            survive(s.expose(), Request::new(op, 0).twisted(BadKey::WrongRkey))
        })?;
    }
    for op in remote {
        visit(
            Setup {
                stranger: true,
                ..rc
            },
            &|s| survive(s.expose(), Request::new(op, 64)),
        )?;
        visit(Setup { shut: true, ..rc }, &|s| {
            survive(s.expose(), Request::new(op, 64))
        })?;
    }
    // Requests behind the one that fails are flushed, and a reset makes the QPs whole again.
    visit(rc, &|s| {
        let write = Request::new(Opcode::Write, 64);
        s.expose()
            .times(3, |s| s.receive(64))
            .step(Step::Among(End::A, write.twisted(BadKey::WrongRkey)));
    })?;
    for twist in [BadKey::WrongRkey, BadKey::WrongLkey] {
        visit(rc, &|s| {
            survive(s.expose(), Request::new(Opcode::Read, 64).twisted(twist));
            s.reconnect().message().post(Request::new(Opcode::Read, 64));
        })?;
    }
    lives(visit)
}

/// Each MR, brought to each state of its life, and then used in each way.
fn lives(visit: &mut Visitor<'_>) -> Result {
    type MrState = fn(&mut Script, Region);
    let lives: [MrState; 7] = [
        |_, _| (),
        |s, it| _ = s.register(it, AccessFlags::All).invalidate(it),
        |s, it| _ = s.register(it, AccessFlags::All).step(Step::Free(it)),
        |s, it| _ = s.register(it, AccessFlags::NoRead),
        |s, it| _ = s.register(it, AccessFlags::ReadOnly),
        |s, it| _ = s.register(it, AccessFlags::NoAtomic),
        |s, it| {
            let op = if it == Region::Remote {
                Opcode::SendInv
            } else {
                Opcode::ReadInv
            };
            s.register(it, AccessFlags::All)
                .deliver(Request::new(op, 64));
        },
    ];
    for (index, life) in lives.iter().enumerate() {
        for op in [
            Opcode::Write,
            Opcode::Read,
            Opcode::FetchAdd,
            Opcode::SendInv,
            Opcode::Invalidate,
            Opcode::Register,
        ] {
            visit(Setup::default(), &|s| {
                life(s.register(Region::Local, AccessFlags::All), Region::Remote);
                survive(s, Request::new(op, 64));
            })?;
        }
        // The remote rights of the local MR make no difference.
        for op in [Opcode::Send, Opcode::Read, Opcode::Receive]
            .into_iter()
            .filter(|_| ![3, 5].contains(&index))
        {
            visit(Setup::default(), &|s| {
                life(s.register(Region::Remote, AccessFlags::All), Region::Local);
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
                    _ => survive(s, request),
                }
            })?;
        }
    }
    Ok(())
}
