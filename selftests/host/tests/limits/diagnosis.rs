// SPDX-License-Identifier: GPL-2.0

//! The explanation of a refused request.

use super::device::{request, Device, QUIET};
use crate::{
    cmd::limits::sizing::{
        diagnosis::{diagnose, Diagnosis, Workaround},
        Refusal,
    },
    ib::types::{
        Field::{self, *},
        Object,
    },
    ledger::analysis::shortage::{is_adapter_shortage_errno, Evidence, Shortage},
    seeded::for_seeds,
};
use kernel::prelude::*;

const FIRMWARE: Evidence = Evidence {
    firmware_refusals: Some(1),
    ..QUIET
};

fn diagnosis(device: &Device, sizes: &[(Field, u32)]) -> Diagnosis {
    diagnose(&mut device.search(), request(Object::Qp, sizes)).unwrap()
}

#[track_caller]
fn workaround(device: &Device, sizes: &[(Field, u32)]) -> Workaround {
    match diagnosis(device, sizes) {
        Diagnosis::TooLarge(refusal, workaround) if refusal.cause() == Shortage::Size => workaround,
        _ => panic!("not a size limit"),
    }
}

fn cuts(workaround: &Workaround) -> Vec<(Field, u32)> {
    let cuts = workaround.cuts.iter();
    cuts.map(|cut| (cut.field, cut.largest())).collect()
}

#[test]
fn each_field_that_would_do_is_offered() {
    let mlx5 = &Device::mlx5();
    let deep = workaround(mlx5, &[(SendWr, 16384), (SendSge, 2)]);
    assert_eq!(cuts(&deep), [(SendWr, 5461)]);
    let wide = workaround(mlx5, &[(SendWr, 5000), (SendSge, 30)]);
    assert_eq!(cuts(&wide), [(SendWr, 1638), (SendSge, 3)]);
    assert!(!wide.needs_all);
}

#[test]
fn fields_that_are_all_too_large_are_cut_together() {
    let both = workaround(&Device::mlx5(), &[(SendWr, 16384), (SendSge, 40)]);
    assert_eq!(cuts(&both), [(SendWr, 1638), (SendSge, 30)]);
    assert!(both.needs_all);
}

#[test]
fn sges_and_inline_bytes_that_share_their_room_are_traded_together() {
    let sizes = [(SendWr, 16384), (SendSge, 16), (Inline, 256)];
    let trades = workaround(&Device::mlx5(), &sizes).trade_offs;
    assert_eq!(trades.len(), 1);
    assert_eq!(trades[0].request, request(Object::Qp, &[(SendWr, 5461)]));
}

#[test]
fn a_grant_of_less_is_a_refusal() {
    let mut device = Device::mlx5();
    device.caps.requests_per_context = 3;
    let clamped = workaround(&device, &[(SendWr, 1096), (RdmaCtxs, 2000)]);
    assert_eq!(cuts(&clamped), [(RdmaCtxs, 1000)]);
    device.drops_inline = true;
    assert_eq!(cuts(&workaround(&device, &[(Inline, 220)])), [(Inline, 0)]);
}

#[test]
fn no_field_is_blamed_when_nothing_is_granted() {
    const FULL: Evidence = Evidence {
        foreign: 1000,
        ..FIRMWARE
    };
    let mut device = Device::mlx5();
    let shortage = |device: &Device| match diagnosis(device, &[(SendWr, 100)]) {
        Diagnosis::Exhausted(refusal) => refusal.shortage(),
        _ => panic!("not exhausted"),
    };
    device.fault = |_, _| Some(Refusal::failed(ENOMEM, FIRMWARE));
    assert_eq!(shortage(&device), Shortage::Firmware);
    device.fault = |_, _| Some(Refusal::failed(ENOMEM, FULL));
    assert_eq!(shortage(&device), Shortage::Count);
    device.fault = |_, _| Some(Refusal::failed(ENOMEM, QUIET));
    assert_eq!(shortage(&device), Shortage::Unknown);
}

#[test]
fn no_field_is_blamed_when_refusals_come_and_go() {
    let mut device = Device::mlx5();
    let faults: [fn(usize, &_) -> _; 2] = [
        |number, _| (number == 1).then_some(Refusal::failed(ENOMEM, QUIET)),
        |number, _| (number % 2 == 1).then_some(Refusal::failed(ENOMEM, QUIET)),
    ];
    for fault in faults {
        device.fault = fault;
        let diagnosis = diagnosis(&device, &[(SendWr, 100)]);
        assert!(matches!(diagnosis, Diagnosis::Unsteady(_)));
    }
}

#[test]
fn the_cause_follows_the_evidence() {
    let no_memory = Evidence {
        failed_allocations: Some(1),
        ..QUIET
    };
    let (mut unmapped, mut no_dma, mut no_firmware) = (QUIET, QUIET, QUIET);
    unmapped.failed_mappings = Some(1);
    no_dma.failed_mappings = None;
    no_firmware.firmware_refusals = None;
    let software = Evidence {
        failed_allocations: Some(0),
        ..Evidence::default()
    };
    for (error, evidence, cause) in [
        (ENOMEM, unmapped, Shortage::DmaMapping),
        (ENOMEM, no_dma, Shortage::Unknown),
        (ENOMEM, no_firmware, Shortage::Unknown),
        (EIO, no_firmware, Shortage::Unknown),
        (EINVAL, no_firmware, Shortage::Size),
        (ENOMEM, software, Shortage::Size),
        (ENOMEM, QUIET, Shortage::Size),
        (ENOMEM, no_memory, Shortage::HostMemory),
        (ENOMEM, FIRMWARE, Shortage::Firmware),
        (EINVAL, FIRMWARE, Shortage::Size),
        (ENOMEM, Evidence::default(), Shortage::Unknown),
        (EINVAL, Evidence::default(), Shortage::Size),
    ] {
        let evidence = Evidence {
            may_be_adapter_shortage: evidence.may_be_adapter_shortage
                && is_adapter_shortage_errno(error),
            ..evidence
        };
        assert_eq!(Refusal::failed(error, evidence).cause(), cause);
    }
}

#[test]
fn a_count_is_far_short_only_if_nothing_explains_it() {
    let cqs = |held| Evidence {
        held,
        advertised: Some(65280),
        size_works: true,
        ..QUIET
    };
    assert!(cqs(506).is_far_short(8));
    assert!(!cqs(506).is_far_short(15000));
    assert!(!cqs(16000).is_far_short(8));
    let firmware = Evidence {
        firmware_refusals: Some(1),
        ..cqs(506)
    };
    assert!(!firmware.is_far_short(8));
}

#[test]
fn only_sizes_that_were_asked_for_can_overrun_a_cq() {
    let caps = Device::mlx5().caps;
    let depth = |sizes: &[_]| caps.overrunning_depth(&request(Object::Qp, sizes), 511);
    assert_eq!(
        depth(&[(SendWr, 300), (RecvWr, 300), (Cqe, 300)]),
        Some(600)
    );
    assert_eq!(
        depth(&[(SendWr, 300), (RdmaCtxs, 300), (Cqe, 300)]),
        Some(600)
    );
    assert_eq!(depth(&[(SendWr, 511), (Cqe, 511)]), None);
    assert_eq!(depth(&[(SendWr, 300), (RecvWr, 300)]), None);
}

#[test]
fn every_workaround_works_and_none_could_be_larger() {
    let mut sorts = [0; 3];
    for_seeds(3000, |random| {
        let device = Device::random(random);
        let mut asked = request(Object::Qp, &[]);
        for &field in Field::of(Object::Qp) {
            let near = u64::from(device.max.get(field).min(20_000));
            if random.one_in(2) {
                asked = asked.with(field, random.between(1, near + near / 2 + 1) as u32);
            }
        }
        if device.caps.footprint(&asked) > device.max_bytes {
            return;
        }
        let workaround = match diagnose(&mut device.search(), asked).unwrap() {
            Diagnosis::Granted(_) => {
                sorts[2] += 1;
                return assert!(device.serves(&asked));
            }
            Diagnosis::TooLarge(_, workaround) => workaround,
            _ => panic!("{asked:?} is not explained"),
        };
        sorts[usize::from(workaround.needs_all)] += 1;
        assert!(!device.serves(&asked) && device.serves(&workaround.works));
        for limit in workaround.cuts.iter().chain(&workaround.trade_offs) {
            let (field, largest) = (limit.field, limit.largest());
            assert!(device.serves(&limit.request));
            let next = limit.request.with(field, largest + 1);
            assert!(largest == asked.get(field) || !device.serves(&next));
        }
        for cut in workaround.cuts.iter().filter(|_| !workaround.needs_all) {
            assert_eq!(cut.request, asked.with(cut.field, cut.largest()));
        }
    });
    assert!(sorts.iter().all(|&count| count > 100), "{sorts:?}");
}

#[test]
fn the_limits_of_a_process_outrank_what_follows_from_them() {
    let named = |evidence: Evidence| evidence.shortage().to_string();
    let locked = Evidence {
        over_locked_limit: true,
        ..QUIET
    };
    assert_eq!(named(locked), "locked-memory");
    let cgroup = Evidence {
        over_cgroup_limit: true,
        foreign: 1000,
        ..QUIET
    };
    assert_eq!(named(cgroup), "cgroup");
    let doorbells = Evidence {
        no_doorbell: true,
        ..FIRMWARE
    };
    assert_eq!(named(doorbells), "doorbell-pages");
}

#[test]
fn doorbell_pages_are_lost_only_if_several_are_unused() {
    let with_unused = |unused_doorbell_pages| Evidence {
        no_doorbell: true,
        unused_doorbell_pages,
        ..QUIET
    };
    assert_eq!(with_unused(0).shortage(), Shortage::DoorbellPages);
    assert_eq!(with_unused(1).shortage(), Shortage::DoorbellPages);
    assert_eq!(with_unused(2).shortage(), Shortage::Addresses);
}
