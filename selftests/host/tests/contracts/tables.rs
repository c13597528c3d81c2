// SPDX-License-Identifier: GPL-2.0

//! The scripts, their layout in memory, and shrinking them.

use super::{ADAPTER, IWARP, ROCE};
use crate::{
    cmd::check::{
        cases::{Case, Permission},
        contract::{
            layout,
            scripts::{self, Dice, Script},
            shrink::shrink,
            End, EventCounts, Model, Opcode, Outcome, Posted, Profile, Request, Setup, Step,
        },
    },
    drivers::DRIVERS,
    ib::types::{QpType, Status},
    seeded::for_seeds,
    util::{random::Random, text::Named},
};
use kernel::prelude::*;

fn each_script(case: Case, profile: Profile, seed: u64, mut visit: impl FnMut(Setup, &[Step])) {
    let mut script = Script::new().unwrap();
    let visited = scripts::each(case, Dice { seed, sequences: 8 }, &mut |setup, writer| {
        script.write(profile, setup, writer)?;
        if !profile.iwarp || setup.qp_type == QpType::Rc {
            visit(setup, script.steps());
        }
        Ok(())
    });
    assert_eq!(visited, Ok(()), "{case} has a script that is too long");
}

/// Takes `step` with the answers of `answer`, and returns what was posted.
fn take(
    model: &mut Model,
    step: Step,
    mut answer: impl FnMut() -> Result,
) -> Vec<(usize, Request)> {
    let mut lists = Vec::new();
    match step {
        Step::Post(end, request) => lists.push((end, vec![request])),
        Step::Among(end, request) => lists.push((end, Model::list(request).to_vec())),
        Step::Deliver(request) => {
            lists.extend(model.receive_for(&request).map(|it| (End::B, vec![it])));
            lists.push((End::A, vec![request]));
        }
        Step::Move(end, to) => drop(model.moved(end, to, answer())),
        Step::Arm(end, arming) => model.armed(end, arming),
        Step::Rearm(end) => model.rearmed(end, answer().is_ok()),
        Step::Free(region) => model.freed(region),
        Step::Limit(limit) => drop(model.limited(limit, answer())),
        Step::Resize(size) => drop(model.resized(size, answer())),
        Step::Rush | Step::Wait | Step::Abandon => model.rush(step == Step::Rush),
    }
    let mut posted = Vec::new();
    for (end, list) in lists {
        posted.extend((model.next_id()..).zip(list.iter().copied()));
        let answer = answer().map_or_else(
            |it| Posted::Refused(it, Some(list.len() / 2)),
            |()| Posted::All,
        );
        let _ = model.posted(end, &list, answer);
    }
    if !model.is_rushing() {
        model.settled();
    }
    posted
}

/// Returns all that `case` posts to a driver that takes everything.
fn requests(case: Case, profile: Profile) -> Vec<(usize, Request)> {
    let (mut model, mut all) = (Model::new().unwrap(), Vec::new());
    each_script(case, profile, 1, |setup, steps| {
        model.begin(profile, setup);
        for step in steps {
            if model.admits(step) {
                all.extend(take(&mut model, *step, || Ok(())));
            }
        }
    });
    all
}

#[test]
fn a_case_that_needs_no_force_asks_only_for_what_the_device_has() {
    for profile in [ROCE, IWARP, ADAPTER] {
        let safe = Case::ALL
            .iter()
            .filter(|case| case.permission() == Permission::None);
        let all: Vec<_> = safe.flat_map(|&case| requests(case, profile)).collect();
        assert!(all.len() > 500);
        for (_, it) in all {
            assert!(
                it.twist.is_legal() && it.sges <= profile.queues.send_sge.min(it.bytes),
                "{it}"
            );
            assert!(!it.inline || it.bytes <= profile.queues.inline, "{it}");
            assert!(
                profile.regions || !(it.op.is_remote() || it.op.changes_mr() || it.via_mr),
                "{it}"
            );
            assert!(
                it.op <= Opcode::Invalidate || it.op == Opcode::Receive,
                "{it}"
            );
        }
    }
}

#[test]
fn every_opcode_is_posted() {
    let posted = requests(Case::BadRequests, ROCE);
    for &op in Opcode::ALL {
        assert!(posted.iter().any(|(_, it)| it.op == op), "{op}");
    }
}

#[test]
fn entries_lie_apart_and_in_the_memory() {
    for (id, request) in Case::ALL.iter().flat_map(|&case| requests(case, ROCE)) {
        let entries: Vec<_> = layout::entries(id, &request).collect();
        assert_eq!(
            entries.iter().map(|it| it.len()).sum::<usize>(),
            request.bytes as usize
        );
        assert!(entries.windows(2).all(|pair| pair[1].end < pair[0].start));
        assert!(entries.iter().all(|it| it.end < layout::REMOTE.start));
        if request.op.is_write() || request.op.is_read() {
            let target = layout::target(id, &request);
            assert!(target.end <= layout::BYTES, "{request}");
            assert!(
                target.end <= layout::WORD.start || target.start >= layout::WORD.end,
                "{request}"
            );
        }
    }
}

fn any_outcome(random: &mut Random) -> Outcome {
    let wild = random.magnitude() as u32;
    Outcome {
        id: Some(random.below(100)),
        status: Status(random.pick(&[0, 0, 5, 12, wild])),
        names_qp: true,
        op: Some(random.pick(Opcode::ALL)),
        bytes: wild,
        ..Outcome::default()
    }
}

/// A panic would be a kernel BUG.
#[test]
fn no_driver_can_make_the_model_panic() {
    let mut model = Model::new().unwrap();
    let quirks: Vec<_> = DRIVERS
        .iter()
        .map(|driver| driver.properties.quirks)
        .collect();
    for_seeds(60, |random| {
        let mut profile = random.pick(&[ROCE, IWARP, ADAPTER]);
        profile.driver.quirks = random.pick(&quirks);
        let queues = &mut profile.queues;
        for size in [
            &mut queues.send_wr,
            &mut queues.recv_wr,
            &mut queues.send_sge,
            &mut queues.recv_sge,
            &mut queues.inline,
            &mut profile.read_sge,
        ] {
            if random.one_in(4) {
                *size = random.pick(&[0, 1, 64, u32::MAX]);
            }
        }
        let case = random.pick(&[
            Case::Random,
            Case::Random,
            Case::Flags,
            Case::Opcodes,
            Case::BadRequests,
            Case::Arming,
        ]);
        each_script(case, profile, random.bits(), |setup, steps| {
            let memory = model.begin(profile, setup).to_vec();
            for step in steps {
                if random.one_in(5) || !model.admits(step) {
                    continue;
                }
                take(&mut model, *step, || {
                    (!random.one_in(8)).then_some(()).ok_or(EINVAL)
                });
                let _ = model.completed(random.pick(End::ALL), &any_outcome(random));
                let _ = (
                    model.lacks_event(&EventCounts::default()),
                    model.heard(&EventCounts::default()),
                );
            }
            model.inspect(&memory);
        });
    });
}

#[test]
fn shrinking_keeps_just_what_is_needed() {
    for_seeds(200, |random| {
        let needed = (0..random.below(5)).fold(0, |set, _| set | (1 << random.below(64)));
        let all = random.bits() | needed;
        assert_eq!(
            shrink(all, u32::MAX, |steps| Ok(steps & needed == needed)),
            Ok(needed)
        );

        let mut asked = 0;
        let short = shrink(all, 5, |steps| {
            asked += 1;
            Ok(steps & needed == needed)
        });
        assert!(asked <= 5 && short.is_ok_and(|it| it & needed == needed && it & !all == 0));
    });
}
