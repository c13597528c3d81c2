// SPDX-License-Identifier: GPL-2.0

//! Trials of wrong keys and addresses, and of MRs in each state.

use super::{each_qp_type, misuse::post_then_message, TrialScript, TrialVisitor};
use crate::{
    cmd::check::contract::{AccessFlags, BadKey, End, Opcode, PairSetup, Region, Step, WrSpec},
    ib::types::QpType,
    util::text::Named,
};
use kernel::prelude::*;

/// Each wrong key and address on each opcode, and each MR used in a state that does not allow it.
#[inline(never)]
pub(super) fn keys(visit: &mut TrialVisitor<'_>) -> Result {
    let rc = PairSetup::default();
    let uc = PairSetup {
        qp_type: QpType::Uc,
        ..rc
    };
    let remote = [
        Opcode::Write,
        Opcode::WriteImm,
        Opcode::Read,
        Opcode::CompareSwap,
    ];
    for &bad_key in BadKey::ALL.iter().filter(|bad_key| !bad_key.is_legal()) {
        let ops: &[Opcode] = match bad_key {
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
                post_then_message(s.register_both(), WrSpec::new(op, 64).with_bad_key(bad_key))
            })?;
        }
    }
    for setup in each_qp_type() {
        for bad_key in [BadKey::WrongLkey, BadKey::WrongQkey] {
            let request = WrSpec {
                unsignalled: true,
                ..WrSpec::new(Opcode::Send, 64).with_bad_key(bad_key)
            };
            visit(setup, &|s| post_then_message(s, request))?;
        }
        for (bad_key, srq) in [
            (BadKey::WrongLkey, false),
            (BadKey::WrongLkey, true),
            (BadKey::LocalPast, false),
        ] {
            visit(PairSetup { srq, ..setup }, &|s| {
                s.register_both();
                s.step(Step::Post(End::B, s.room_for(64).with_bad_key(bad_key)))
                    .spare_receives();
                s.post(WrSpec::new(Opcode::Send, 64));
            })?;
        }
    }
    visit(uc, &|s| {
        post_then_message(
            s.register_both(),
            WrSpec::new(Opcode::Write, 64).with_bad_key(BadKey::WrongRkey),
        )
    })?;
    for op in [Opcode::Write, Opcode::Read] {
        visit(rc, &|s| {
            post_then_message(
                s.register_both(),
                WrSpec::new(op, 0).with_bad_key(BadKey::WrongRkey),
            )
        })?;
    }
    for op in remote {
        visit(
            PairSetup {
                other_pd: true,
                ..rc
            },
            &|s| post_then_message(s.register_both(), WrSpec::new(op, 64)),
        )?;
        visit(
            PairSetup {
                no_remote_access: true,
                ..rc
            },
            &|s| post_then_message(s.register_both(), WrSpec::new(op, 64)),
        )?;
    }
    // Requests behind the one that fails are flushed, and a reset makes the QPs usable again.
    visit(rc, &|s| {
        let write = WrSpec::new(Opcode::Write, 64);
        s.register_both()
            .times(3, |s| s.receive(64))
            .step(Step::PostInList(
                End::A,
                write.with_bad_key(BadKey::WrongRkey),
            ));
    })?;
    for bad_key in [BadKey::WrongRkey, BadKey::WrongLkey] {
        visit(rc, &|s| {
            post_then_message(
                s.register_both(),
                WrSpec::new(Opcode::Read, 64).with_bad_key(bad_key),
            );
            s.reconnect().message().post(WrSpec::new(Opcode::Read, 64));
        })?;
    }
    mr_states(visit)
}

/// Each MR, brought to each state, and then used in each way.
fn mr_states(visit: &mut TrialVisitor<'_>) -> Result {
    type PrepareMr = fn(&mut TrialScript, Region);
    let mr_states: [PrepareMr; 7] = [
        |_, _| (),
        |s, region| _ = s.register(region, AccessFlags::All).invalidate(region),
        |s, region| {
            _ = s
                .register(region, AccessFlags::All)
                .step(Step::Deregister(region))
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
                .deliver(WrSpec::new(op, 64));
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
            visit(PairSetup::default(), &|s| {
                prepare(s.register(Region::Local, AccessFlags::All), Region::Remote);
                post_then_message(s, WrSpec::new(op, 64));
            })?;
        }
        // States 3 and 5 only restrict remote access, which makes no difference to the local MR.
        for op in [Opcode::Send, Opcode::Read, Opcode::Receive]
            .into_iter()
            .filter(|_| ![3, 5].contains(&index))
        {
            visit(PairSetup::default(), &|s| {
                prepare(s.register(Region::Remote, AccessFlags::All), Region::Local);
                let request = WrSpec {
                    via_mr: true,
                    ..WrSpec::new(op, 64)
                };
                match op {
                    Opcode::Receive => {
                        _ = s
                            .step(Step::Post(End::B, request))
                            .post(WrSpec::new(Opcode::Send, 64))
                    }
                    _ => post_then_message(s, request),
                }
            })?;
        }
    }
    Ok(())
}
