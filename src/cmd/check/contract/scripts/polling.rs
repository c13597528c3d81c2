// SPDX-License-Identifier: GPL-2.0

//! Trials on the CQs that storage consumers use, and of `ib_drain_qp`. None breaks a rule.

use super::{each_qp_type, TrialScript, TrialVisitor, DATA_OPCODES};
use crate::{
    cmd::check::contract::{Arming, End, Opcode, PairSetup, Step, WrSpec},
    ib::types::{CqKind, PollContext, QpState},
    util::text::Named,
};
use kernel::prelude::*;

fn on(cq: CqKind) -> PairSetup {
    PairSetup {
        cq,
        ..PairSetup::default()
    }
}

/// Each opcode, and then more completions at once than the core takes in one poll.
fn traffic(s: &mut TrialScript) {
    s.register_both();
    for op in DATA_OPCODES {
        s.deliver(WrSpec::new(op, 200));
    }
    s.step(Step::Pipeline).times(12, TrialScript::message);
    s.times(12, |s| s.step(Step::Post(End::A, s.room_for(64))));
}

/// `ib_alloc_cq` in each polling context, and an event on each of the device's `vectors`.
#[inline(never)]
pub(super) fn contexts(vectors: u16, visit: &mut TrialVisitor<'_>) -> Result {
    for &context in PollContext::ALL {
        let cq = CqKind::Allocated(context);
        for setup in each_qp_type() {
            visit(PairSetup { cq, ..setup }, &traffic)?;
        }
        visit(
            PairSetup {
                srq: true,
                ..on(cq)
            },
            &|s| _ = s.times(3, TrialScript::message),
        )?;
    }
    for vector in 0..vectors {
        let setup = PairSetup {
            vector,
            ..PairSetup::default()
        };
        visit(setup, &|s| {
            s.times(2, |s| {
                s.step(Step::Arm(End::A, Arming::default()))
                    .step(Step::Arm(End::B, Arming::default()))
                    .message()
            });
        })?;
    }
    Ok(())
}

/// Two QPs that share a CQ of the pool, on the first vector and the last.
#[inline(never)]
pub(super) fn pool(vectors: u16, visit: &mut TrialVisitor<'_>) -> Result {
    for context in PollContext::POOLED {
        let setup = on(CqKind::Pooled(context));
        visit(setup, &traffic)?;
        let vector = vectors.saturating_sub(1);
        visit(PairSetup { vector, ..setup }, &|s| {
            s.times(3, TrialScript::spare_receives)
                .step(Step::Pipeline)
                .times(7, TrialScript::message)
                .step(Step::Drain(End::A))
                .step(Step::Drain(End::B));
        })?;
    }
    Ok(())
}

/// `ib_drain_qp` in each polling context, in each state, and with requests at each stage.
#[inline(never)]
pub(super) fn drain(visit: &mut TrialVisitor<'_>) -> Result {
    let send = WrSpec::new(Opcode::Send, 64);
    // With IB_POLL_DIRECT the core sleeps for 0.1 s on each queue, so one trial has to do.
    for &context in PollContext::ALL {
        visit(on(CqKind::Allocated(context)), &|s| {
            s.message().times(3, TrialScript::spare_receives);
            s.step(Step::Pipeline).times(3, |s| s.post(send));
            s.step(Step::Drain(End::A));
        })?;
    }

    let setup = on(CqKind::Allocated(PollContext::Workqueue));
    for end in [End::A, End::B] {
        let drain = Step::Drain(end);
        visit(setup, &|s| _ = s.step(drain).step(drain))?;
        visit(setup, &|s| {
            s.times(13, TrialScript::spare_receives)
                .modify_through(end, &[QpState::Error])
                .step(drain);
        })?;
    }
    // A consumer drains a QP whose connection has failed at any step.
    for states in [&[QpState::Init][..], &[QpState::Init, QpState::Rtr]] {
        let unconnected = true;
        visit(
            PairSetup {
                unconnected,
                ..setup
            },
            &|s| {
                s.modify_through(End::B, states)
                    .times(3, |s| s.receive(64))
                    .step(Step::Drain(End::B));
            },
        )?;
    }
    // These sends wait for a receive, or are not signalled.
    visit(setup, &|s| {
        _ = s.times(14, |s| s.post(send)).step(Step::Drain(End::A))
    })?;
    visit(setup, &|s| {
        let unsignalled = true;
        s.times(3, |s| {
            s.deliver(WrSpec {
                unsignalled,
                ..send
            })
        })
        .step(Step::Drain(End::A));
    })?;
    // The core waits 60 s for a last-WQE event that does not come, and the modify only 5.
    visit(PairSetup { srq: true, ..setup }, &|s| {
        s.message()
            .receive(64)
            .modify_through(End::B, &[QpState::Error])
            .step(Step::Drain(End::B));
    })?;

    // These race with the device.
    for op in [Opcode::Send, Opcode::Write, Opcode::Read] {
        for (context, first, second) in [
            (PollContext::Softirq, End::A, End::B),
            (PollContext::UnboundWorkqueue, End::B, End::A),
        ] {
            visit(on(CqKind::Allocated(context)), &|s| {
                let request = WrSpec::new(op, s.max_bytes());
                s.register_both()
                    .step(Step::Pipeline)
                    .times(7, |s| s.deliver(request))
                    .step(Step::Drain(first))
                    .step(Step::Drain(second));
            })?;
        }
    }
    Ok(())
}
