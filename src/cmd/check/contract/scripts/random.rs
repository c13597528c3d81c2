// SPDX-License-Identifier: GPL-2.0

//! Random sequences. Most steps are legal, since an error soon ends a connection.

use super::{ScriptParams, TrialScript, TrialVisitor, DATA_OPCODES};
use crate::{
    cmd::check::contract::{
        shrink::MAX_STEPS, AccessFlags, Arming, BadKey, End, Opcode, PairSetup, Region, Step,
        WrSpec,
    },
    ib::types::{QpState, QpType},
    util::{random::Random, text::Named},
};
use kernel::prelude::*;

/// The most steps that one choice adds.
const MAX_STEPS_PER_CHOICE: usize = 10;

fn pick<T: Copy + Default>(random: &mut Random, choices: &[T]) -> T {
    choices
        .get(random.below(choices.len()))
        .copied()
        .unwrap_or_default()
}

fn one_in(random: &mut Random, odds: usize) -> bool {
    random.below(odds) == 0
}

fn request(random: &mut Random, s: &TrialScript, op: Opcode) -> WrSpec {
    let mtu = s.profile.mtu;
    let max_bytes = s.max_bytes();
    let any = random.below(max_bytes as usize) as u32;
    // An iWARP driver may refuse a READ that is empty or fenced, and other cases try those.
    let is_plain_read = s.profile.iwarp && op.is_read();
    let plain = WrSpec::new(
        op,
        pick(
            random,
            &[is_plain_read.into(), 1, 33, 64, mtu, any, any, max_bytes],
        ),
    );
    let sges = pick(random, &[1, 1, 2, s.max_sges(op)]).min(s.max_sges(op));
    WrSpec {
        sges: sges.min(plain.bytes),
        bad_key: if op.is_remote() && one_in(random, 3) {
            BadKey::Head
        } else {
            BadKey::None
        },
        via_mr: s.setup.qp_type != QpType::Ud && one_in(random, 4),
        unsignalled: one_in(random, 4),
        fence: one_in(random, 3) && !is_plain_read,
        solicited: one_in(random, 4),
        inline: !op.scatters()
            && (1..=s.profile.queues.inline).contains(&plain.bytes)
            && one_in(random, 2),
        ..plain
    }
}

fn add_random_steps(random: &mut Random, s: &mut TrialScript) {
    let ops: &[Opcode] = match s.setup.qp_type {
        _ if s.profile.iwarp => &[Opcode::Send, Opcode::Write, Opcode::Read],
        QpType::Rc => &DATA_OPCODES,
        QpType::Uc => &[
            Opcode::Send,
            Opcode::SendImm,
            Opcode::Write,
            Opcode::WriteImm,
        ],
        QpType::Ud => &[Opcode::Send, Opcode::SendImm],
    };
    let op = pick(random, ops);
    let end = pick(random, End::ALL);
    let region = pick(random, Region::ALL);
    let request = request(random, s, op);
    let arming = Arming {
        solicited: one_in(random, 2),
        report_missed: one_in(random, 2),
    };
    let reliable = s.setup.qp_type == QpType::Rc;
    // The ranges are percentages. An arm whose guard fails leaves its share to a later one.
    match random.below(100) {
        0..48 => s.deliver(request),
        48..52 if reliable && !s.profile.iwarp => {
            s.step(Step::Wait).post(request).receive(request.bytes)
        }
        48..56 => s.step(Step::Post(
            end,
            WrSpec {
                sges: request.sges.max(1),
                ..s.room_for(s.max_bytes())
            },
        )),
        56..64 => s.step(Step::Arm(end, arming)),
        64..66 => s.step(Step::Rearm(end)),
        66..72 => s.step(Step::Pipeline),
        72..80 => s.step(Step::Wait),
        80..84 if reliable => s
            .step(Step::Wait)
            .invalidate(region)
            .register(region, AccessFlags::All),
        84..86 if reliable => s
            .step(Step::Wait)
            .step(Step::Deregister(region))
            .register(region, AccessFlags::All),
        86..88 if reliable => s
            .step(Step::Wait)
            .deliver(WrSpec::new(Opcode::SendInv, 64))
            .register(Region::Remote, AccessFlags::All),
        80..90 => s.step(Step::SetSrqLimit(random.below(4) as u32)),
        90..92 => s.step(Step::ResizeSrq(8 + random.below(24) as u32)),
        // The message leaves no unsignalled request in the send queue.
        92..96 => s.step(Step::Wait).message().reconnect(),
        96..97 => s.modify_through(end, &[QpState::Error]),
        97..99 => s.deliver(WrSpec::new(op, 64).with_bad_key(pick(random, BadKey::ALL))),
        _ => s.deliver(WrSpec::new(pick(random, Opcode::ALL), 64)),
    };
}

#[inline(never)]
pub(super) fn sequences(params: ScriptParams, visit: &mut TrialVisitor<'_>) -> Result {
    let mut random = Random::new(params.seed);
    (0..params.sequences).try_for_each(|_| {
        let setup = PairSetup {
            qp_type: pick(
                &mut random,
                &[
                    QpType::Rc,
                    QpType::Rc,
                    QpType::Rc,
                    QpType::Rc,
                    QpType::Uc,
                    QpType::Ud,
                ],
            ),
            srq: one_in(&mut random, 4),
            signal_all: one_in(&mut random, 8),
            ..PairSetup::default()
        };
        let seed = random.bits();
        visit(setup, &|s| {
            let mut random = Random::new(seed);
            s.register_both();
            while s.steps.len() + MAX_STEPS_PER_CHOICE <= MAX_STEPS {
                add_random_steps(&mut random, s);
            }
        })
    })
}
