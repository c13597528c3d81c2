// SPDX-License-Identifier: GPL-2.0

//! The scripts, their layout in memory, and shrinking them.

use super::{ADAPTER, IWARP, ROCE};
use crate::{
    cmd::check::{
        cases::{Case, Permission},
        contract::{
            layout,
            scripts::{self, ScriptParams, TrialScript},
            shrink::shrink,
            DeviceProfile, End, EventCounts, Model, Opcode, PairSetup, Posted, Step,
            TrialCompletion, WrSpec,
        },
    },
    drivers::DRIVERS,
    ib::types::{QpType, Status},
    seeded::for_seeds,
    util::{random::Random, text::Named},
};
use kernel::prelude::*;

fn each_script(
    case: Case,
    profile: DeviceProfile,
    seed: u64,
    mut visit: impl FnMut(PairSetup, &[Step]),
) {
    let mut script = TrialScript::new().unwrap();
    let visited = scripts::each(
        case,
        ScriptParams {
            seed,
            sequences: 8,
            vectors: 2,
        },
        &mut |setup, writer| {
            script.write(&profile, setup, writer)?;
            if !profile.iwarp || setup.qp_type == QpType::Rc {
                visit(setup, script.steps());
            }
            Ok(())
        },
    );
    assert_eq!(visited, Ok(()), "{case} has a script that is too long");
}

/// Takes `step` with each verb returning what `answer` gives, and returns what was posted.
fn take(model: &mut Model, step: Step, mut answer: impl FnMut() -> Result) -> Vec<(usize, WrSpec)> {
    let mut lists = Vec::new();
    match step {
        Step::Post(end, request) => lists.push((end, vec![request])),
        Step::PostInList(end, request) => lists.push((end, Model::list(request).to_vec())),
        Step::Deliver(request) => {
            lists.extend(
                model
                    .receive_for(&request)
                    .map(|receive| (End::B, vec![receive])),
            );
            lists.push((End::A, vec![request]));
        }
        Step::Modify(end, to) => drop(model.on_modify(end, to, answer())),
        Step::Drain(end) => drop(model.on_drain(end)),
        Step::Arm(end, arming) => model.on_arm(end, arming),
        Step::Rearm(end) => model.on_rearm(end, answer().is_ok()),
        Step::Deregister(region) => model.on_deregister(region),
        Step::SetSrqLimit(limit) => drop(model.on_srq_limit(limit, answer())),
        Step::ResizeSrq(size) => drop(model.on_srq_resize(size, answer())),
        Step::Pipeline | Step::Wait | Step::Destroy => model.set_pipelining(step == Step::Pipeline),
    }
    let mut posted = Vec::new();
    for (end, list) in lists {
        posted.extend((model.next_id()..).zip(list.iter().copied()));
        let answer = answer().map_or_else(
            |error| Posted::Refused(error, Some(list.len() / 2)),
            |()| Posted::All,
        );
        let _ = model.on_post(end, &list, answer);
    }
    if !model.is_pipelining() {
        model.on_quiescent();
    }
    posted
}

/// Returns all that `case` posts to a driver that accepts everything.
fn requests(case: Case, profile: DeviceProfile) -> Vec<(usize, WrSpec)> {
    let mut model = Model::new().unwrap();
    let mut all = Vec::new();
    each_script(case, profile, 1, |setup, steps| {
        model.begin(profile, setup);
        for step in steps {
            if model.can_predict(step) {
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
        for (_, request) in all {
            assert!(
                request.bad_key.is_legal()
                    && request.sges <= profile.queues.send_sge.min(request.bytes),
                "{request}"
            );
            assert!(
                !request.inline || request.bytes <= profile.queues.inline,
                "{request}"
            );
            assert!(
                profile.regions
                    || !(request.op.is_remote() || request.op.changes_mr() || request.via_mr),
                "{request}"
            );
            assert!(
                request.op <= Opcode::Invalidate || request.op == Opcode::Receive,
                "{request}"
            );
        }
    }
}

#[test]
fn every_opcode_is_posted() {
    let posted = requests(Case::BadRequests, ROCE);
    for &op in Opcode::ALL {
        assert!(posted.iter().any(|(_, request)| request.op == op), "{op}");
    }
}

#[test]
fn entries_lie_apart_and_in_the_memory() {
    for (id, request) in Case::ALL.iter().flat_map(|&case| requests(case, ROCE)) {
        let entries: Vec<_> = layout::entries(id, &request).collect();
        assert_eq!(
            entries.iter().map(|entry| entry.len()).sum::<usize>(),
            request.bytes as usize
        );
        assert!(entries.windows(2).all(|pair| pair[1].end < pair[0].start));
        assert!(entries.iter().all(|entry| entry.end < layout::REMOTE.start));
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

fn any_completion(random: &mut Random) -> TrialCompletion {
    let arbitrary = random.magnitude() as u32;
    TrialCompletion {
        id: Some(random.below(100)),
        status: Status(random.pick(&[0, 0, 5, 12, arbitrary])),
        names_qp: true,
        op: Some(random.pick(Opcode::ALL)),
        bytes: arbitrary,
        ..TrialCompletion::default()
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
                if random.one_in(5) || !model.can_predict(step) {
                    continue;
                }
                take(&mut model, *step, || {
                    (!random.one_in(8)).then_some(()).ok_or(EINVAL)
                });
                let _ = model.on_completion(random.pick(End::ALL), &any_completion(random));
                let _ = (
                    model.missing_event(&EventCounts::default()),
                    model.check_events(&EventCounts::default()),
                );
            }
            model.check_memory(&memory);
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
        assert!(
            asked <= 5 && short.is_ok_and(|steps| steps & needed == needed && steps & !all == 0)
        );
    });
}
