// SPDX-License-Identifier: GPL-2.0

//! The quirks and known faults of drivers, most of which cannot run in the test machine.

use super::{ADAPTER, IWARP, ROCE};
use crate::{
    cmd::check::contract::{
        Arming, DeviceProfile, End::*, EventCounts, Model, Opcode, PairSetup, Posted, Region, Rule,
        Step, Violation, WrSpec,
    },
    drivers::{fragile_paths, Driver, Symptom, DRIVERS},
    ib::types::{Properties, QpState, Quirk, Quirks, Status},
    report::{Finding, Run, Value},
    util::text::Named,
};
use kernel::prelude::*;

// From `enum rdma_driver_id`.
const MLX5: u32 = 1;
const CXGB4: u32 = 4;
const MTHCA: u32 = 5;
const BNXT_RE: u32 = 6;
const IRDMA: u32 = 9;
const QEDR: u32 = 11;
const HNS: u32 = 12;
const RXE: u32 = 14;
const SIW: u32 = 18;
const ERDMA: u32 = 19;
const MANA: u32 = 20;

fn plain() -> PairSetup {
    PairSetup::default()
}

fn strict() -> PairSetup {
    PairSetup {
        strict: true,
        ..plain()
    }
}

fn model(id: u32, profile: DeviceProfile, setup: PairSetup) -> Model {
    let mut model = Model::new().unwrap();
    let driver = Driver::with_id(id).properties;
    model.begin(DeviceProfile { driver, ..profile }, setup);
    model
}

/// Returns the known fault that a finding for `violation` names on driver `id`.
fn known_fault(id: u32, violation: Violation, setup: PairSetup, steps: &[Step]) -> Option<String> {
    let mut finding = Finding::new(violation.kind(), violation).unwrap();
    let shows = |symptom| violation.shows(symptom, setup, steps.iter().copied());
    let named = Driver::with_id(id).name_known_fault(&mut finding, shows);
    assert_eq!(named, Ok(()));
    match finding.facts.fields().first() {
        Some(("known_fault", Value::Text(name))) => Some(name.to_string()),
        _ => None,
    }
}

/// Requires that driver `id` is known for `symptom`, and that rxe and mthca are not.
#[track_caller]
fn is_known(id: u32, symptom: Symptom, violation: Violation, steps: &[Step]) {
    let name = known_fault(id, violation, plain(), steps);
    assert_eq!(name.as_deref(), Some(symptom.name()));
    assert_eq!(known_fault(RXE, violation, plain(), steps), None);
    assert_eq!(known_fault(MTHCA, violation, plain(), steps), None);
}

fn refusal(mut model: Model, request: WrSpec) -> Option<Violation> {
    let refused = Posted::Refused(EINVAL, Some(0));
    model.on_post(A, &[request], refused).err()
}

fn register(model: &mut Model) {
    for &region in Region::ALL {
        let request = WrSpec {
            region,
            ..WrSpec::new(Opcode::Register, 0)
        };
        model.on_post(A, &[request], Posted::All).unwrap();
    }
}

#[test]
fn only_rxe_and_siw_are_disposable() {
    let disposable = (0..64).filter(|&id| Driver::with_id(id).properties.is_disposable);
    assert!(disposable.eq([RXE, SIW]));
}

#[test]
fn an_unknown_driver_gets_no_allowance() {
    for id in [0, 1000, u32::MAX] {
        let driver = Driver::with_id(id);
        let properties = driver.properties;
        assert_eq!(properties, Properties::UNKNOWN);
        assert!(!properties.is_disposable && !properties.validates_creates);
        assert!(!properties.uses_cpu_addresses && !properties.accepts_empty_sges);
        assert!(properties.has_firmware && !properties.pages_queues);
        assert!(properties.quirks == Quirks::NONE && driver.known_faults.is_empty());
    }
}

#[test]
fn every_quirk_and_symptom_belongs_to_a_driver() {
    for &quirk in Quirk::ALL {
        let is_used = match quirk {
            Quirk::FragileErrorPaths => fragile_paths().any(|path| path.warns_in.is_none()),
            _ => DRIVERS
                .iter()
                .any(|driver| driver.properties.quirks.has(quirk)),
        };
        assert!(is_used, "{quirk}");
    }
    let faults = || DRIVERS.iter().flat_map(|driver| driver.known_faults);
    for &symptom in Symptom::ALL {
        assert!(faults().any(|fault| fault.symptom == symptom), "{symptom}");
    }
}

#[test]
fn the_manual_has_every_quirk_and_known_fault() {
    let manual = concat!(
        include_str!("../../../../Documentation/check-results.rst"),
        include_str!("../../../../Documentation/injection.rst"),
        include_str!("../../../../Documentation/user.rst"),
    );
    let paths = fragile_paths().map(|path| &path.name);
    for name in Quirk::NAMES.iter().chain(Symptom::NAMES).chain(paths) {
        assert!(manual.contains(&format!("``{name}``")), "{name}");
    }
}

#[test]
fn only_rxe_is_excused_for_a_reset_with_sends_outstanding() {
    for (id, setup, is_excused) in [
        (RXE, plain(), true),
        (RXE, strict(), false),
        (MLX5, plain(), false),
    ] {
        let mut model = model(id, ROCE, setup);
        let reset = Step::Modify(A, QpState::Reset);
        assert_eq!(model.quirk_for(reset), None);

        let send = WrSpec::new(Opcode::Send, 64);
        model.on_post(A, &[send], Posted::All).unwrap();
        let quirk = is_excused.then_some(Quirk::ResetBreaksSendQueue);
        assert_eq!(model.quirk_for(reset), quirk);
        model.on_modify(A, QpState::Reset, Ok(())).unwrap();
        model.on_modify(B, QpState::Reset, Ok(())).unwrap();
        assert_eq!(
            model.can_predict(&Step::Modify(A, QpState::Init)),
            !is_excused
        );
    }
}

#[test]
fn erdma_may_refuse_a_read_of_no_sge_except_in_strict() {
    let empty = WrSpec::new(Opcode::Read, 0);
    let full = WrSpec::new(Opcode::Read, 64);
    let step = Step::Post(A, empty);
    let quirk = model(ERDMA, ROCE, plain()).quirk_for(step);
    assert_eq!(quirk, Some(Quirk::ReadNeedsSge));
    assert_eq!(refusal(model(ERDMA, ROCE, plain()), empty), None);
    assert!(refusal(model(ERDMA, ROCE, plain()), full).is_some());
    assert!(refusal(model(MLX5, ROCE, plain()), empty).is_some());

    let violation = refusal(model(ERDMA, ROCE, strict()), empty).unwrap();
    is_known(ERDMA, Symptom::EmptyReadRefused, violation, &[step]);
    assert_eq!(model(ERDMA, IWARP, plain()).quirk_for(step), None);
}

#[test]
fn leaving_out_empty_sges_on_siw_is_reported() {
    let request = WrSpec {
        sges: 3,
        ..WrSpec::new(Opcode::Send, 2)
    };
    let step = Step::Deliver(request);
    for (id, profile, setup, is_left_out) in [
        (SIW, IWARP, plain(), true),
        (SIW, IWARP, strict(), false),
        (RXE, ROCE, plain(), false),
    ] {
        let model = model(id, profile, setup);
        assert_eq!(
            model.quirk_for(step),
            is_left_out.then_some(Quirk::EmptySgeOopses)
        );
        assert_eq!(model.can_predict(&step), !is_left_out);
    }
}

#[test]
fn the_flush_of_a_refused_request_is_known_on_siw() {
    let misuse = PairSetup {
        misuse: true,
        ..plain()
    };
    let completes = |request, status| {
        let violation = Violation::of(request, Rule::CompletedAfterRefusal(status));
        known_fault(SIW, violation, misuse, &[])
    };
    let send = WrSpec::new(Opcode::SendImm, 64);
    let unsignalled = WrSpec {
        unsignalled: true,
        ..send
    };
    assert!(completes(send, Status::FLUSHED).is_some());
    assert_eq!(completes(send, Status::SUCCESS), None);
    assert_eq!(completes(unsignalled, Status::FLUSHED), None);
    let receive = WrSpec::new(Opcode::Receive, 64);
    assert_eq!(completes(receive, Status::FLUSHED), None);
}

#[test]
fn leaving_out_the_atomics_of_mlx5_is_reported() {
    let atomic = Step::Deliver(WrSpec::new(Opcode::FetchAdd, 8));
    assert_eq!(model(MTHCA, ADAPTER, plain()).quirk_for(atomic), None);
    let quirk = model(MLX5, ADAPTER, plain()).quirk_for(atomic).unwrap();

    let mut run = Run::default();
    Quirks::NONE.with(quirk).report(&mut run).unwrap();
    let [("quirks", Value::List(names))] = run.facts.fields() else {
        panic!("no list of quirks");
    };
    assert!(matches!(&names[..], [Value::Text(name)] if &**name == "no-kernel-atomics"));
}

#[test]
fn a_write_that_passes_its_fence_is_known_on_cxgb4() {
    let read = Step::Post(A, WrSpec::new(Opcode::Read, 64));
    let write = |fence| {
        let request = WrSpec::new(Opcode::Write, 64);
        Step::Post(A, WrSpec { fence, ..request })
    };
    let violation = Rule::WrongMemory(0, 64).into();
    is_known(
        CXGB4,
        Symptom::WriteIgnoresFence,
        violation,
        &[read, write(true)],
    );
    assert_eq!(
        known_fault(CXGB4, violation, plain(), &[read, write(false)]),
        None
    );
    assert_eq!(known_fault(CXGB4, violation, plain(), &[write(true)]), None);
}

#[test]
fn the_faults_around_a_reset_are_known() {
    let reset = [Step::Modify(A, QpState::Reset)];
    let refused = |model: &mut Model, to| model.on_modify(A, to, Err(EINVAL)).unwrap_err();

    let mut model = model(QEDR, ADAPTER, plain());
    let violation = refused(&mut model, QpState::Reset);
    is_known(QEDR, Symptom::ResetReturnsError, violation, &reset);
    let violation = refused(&mut model, QpState::Error);
    assert_eq!(known_fault(QEDR, violation, plain(), &reset), None);

    model.on_modify(A, QpState::Reset, Ok(())).unwrap();
    let violation = refused(&mut model, QpState::Init);
    is_known(IRDMA, Symptom::InitRefusedAfterReset, violation, &reset);
    assert_eq!(known_fault(IRDMA, violation, plain(), &[]), None);

    let send = WrSpec::new(Opcode::Send, 64);
    for rule in [Rule::Lost, Rule::CompletedTwice(Status::SUCCESS)] {
        let violation = Violation::of(send, rule);
        is_known(
            BNXT_RE,
            Symptom::CompletionsWrongAfterReset,
            violation,
            &reset,
        );
        assert_eq!(known_fault(BNXT_RE, violation, plain(), &[]), None);
    }
}

#[test]
fn a_missing_last_wqe_event_is_known_on_irdma_and_qedr() {
    let mut model = model(
        IRDMA,
        ADAPTER,
        PairSetup {
            srq: true,
            ..plain()
        },
    );
    model.on_modify(B, QpState::Error, Ok(())).unwrap();
    let violation = model.missing_event(&EventCounts::default()).unwrap();
    is_known(IRDMA, Symptom::NoLastWqeEvent, violation, &[]);
    is_known(QEDR, Symptom::NoLastWqeEvent, violation, &[]);
}

#[test]
fn arming_for_all_in_place_of_solicited_is_known_on_irdma_and_mana() {
    let counts = EventCounts {
        completions: [0, 1],
        ..EventCounts::default()
    };
    let violation = model(IRDMA, ADAPTER, plain())
        .check_events(&counts)
        .unwrap_err();
    let arm = |solicited, report_missed| {
        let arming = Arming {
            solicited,
            report_missed,
        };
        [Step::Arm(B, arming)]
    };
    is_known(
        IRDMA,
        Symptom::ReportMissedArmsForAll,
        violation,
        &arm(true, true),
    );
    assert_eq!(
        known_fault(IRDMA, violation, plain(), &arm(true, false)),
        None
    );
    is_known(
        MANA,
        Symptom::SolicitedArmsForAll,
        violation,
        &arm(true, false),
    );
    assert_eq!(
        known_fault(MANA, violation, plain(), &arm(false, false)),
        None
    );
}

#[test]
fn the_requests_that_hns_and_mana_refuse_are_known() {
    let send = |sges| WrSpec {
        sges,
        ..WrSpec::new(Opcode::Send, 64)
    };
    let violation = |id, request| {
        let mut model = model(id, ROCE, plain());
        register(&mut model);
        refusal(model, request).unwrap()
    };
    for (id, symptom, request) in [
        (
            HNS,
            Symptom::LocalInvRefused,
            WrSpec::new(Opcode::Invalidate, 0),
        ),
        (
            MANA,
            Symptom::SendWithImmRefused,
            WrSpec::new(Opcode::SendImm, 64),
        ),
        (MANA, Symptom::WideSendRefused, send(3)),
    ] {
        is_known(id, symptom, violation(id, request), &[]);
        assert_eq!(known_fault(id, violation(id, send(2)), plain(), &[]), None);
    }
}
