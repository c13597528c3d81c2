// SPDX-License-Identifier: GPL-2.0

//! What may be created.

use crate::{
    cmd::admission::policy::{Admission, Cost, Count, Demand, ForceReason, Grant, Policy, Usage},
    ib::types::{
        Field::{self, *},
        Object,
    },
    limits::device::{request, Device},
    seeded::for_seeds,
    util::{name::DeviceName, text::Named},
};
use kernel::prelude::*;

const MIB: u64 = 1 << 20;

/// Returns an adapter that has 32,764 of each object, all free.
fn hardware() -> Admission {
    let usage = Usage {
        advertised: Some(32764),
        in_use: 0,
    };
    Admission {
        policy: Policy {
            force: false,
            budget: 1024 * MIB,
            force_reason: Some(ForceReason::Hardware),
            is_case: false,
        },
        device: DeviceName::truncated(b"dev0"),
        has_firmware: true,
        caps: Device::mlx5().caps,
        usage: [usage; Object::ALL.len()],
    }
}

fn software() -> Admission {
    let mut admission = hardware();
    admission.has_firmware = false;
    admission.policy.force_reason = None;
    admission
}

fn demand(object: Object, sizes: &[(Field, u32)], count: Count) -> Demand {
    Demand::new(request(object, sizes), count)
}

#[track_caller]
fn granted(admission: &Admission, demand: &Demand, cost: Cost) -> Grant {
    let grant = admission.admit(demand, cost);
    grant.unwrap_or_else(|error| panic!("{error}"))
}

#[track_caller]
fn assert_refused(admission: &Admission, demand: &Demand, errno: Error, reason: &str) {
    let error = admission.admit(demand, Cost::Pending).unwrap_err();
    assert_eq!(error.errno, errno, "{error}");
    assert!(error.to_string().contains(reason), "{error}");
}

#[test]
fn only_an_idle_software_device_is_exempt() {
    let all = demand(Object::Ah, &[], Count::Max);
    assert!(granted(&software(), &all, Cost::Pending).needs_idle_device);

    let mut shared = software();
    let mut panicking = software();
    shared.policy.require_force(ForceReason::Consumers);
    panicking.policy.require_force(ForceReason::PanicOnWarn);
    for (mut admission, reason) in [
        (hardware(), "dev0 is hardware"),
        (shared, "dev0 has other consumers"),
        (panicking, "panic_on_warn is set"),
    ] {
        assert_refused(&admission, &all, EPERM, reason);
        admission.policy.force = true;
        assert!(!granted(&admission, &all, Cost::Pending).needs_idle_device);
    }
}

#[test]
fn a_share_is_half_of_what_is_free() {
    let mut admission = hardware();
    admission.usage[Object::Pd as usize].in_use = 30000;
    let pds = |count| demand(Object::Pd, &[], count);
    let default = granted(&admission, &pds(Count::Between(1, 4096)), Cost::Estimated);
    assert_eq!((default.count, default.is_budgeted), (1382, false));
    granted(&admission, &pds(Count::Exactly(1382)), Cost::Estimated);
    let reason = "half of the 2764 that are free";
    assert_refused(&admission, &pds(Count::Exactly(1383)), EPERM, reason);
    assert_refused(&admission, &pds(Count::Exactly(32765)), EINVAL, "32764");

    admission.usage[Object::Pd as usize].in_use = 32764;
    granted(&admission, &pds(Count::Exactly(1)), Cost::Estimated);
}

#[test]
fn shared_cqs_and_pooled_mrs_count_towards_the_share() {
    let mut admission = hardware();
    let mut many_cqs = demand(Object::Qp, &[], Count::Exactly(1));
    many_cqs.cqs = 20000;
    assert_refused(&admission, &many_cqs, EPERM, "20000 CQs");

    admission.caps.requests_per_context = 3;
    let pooled = |count| demand(Object::Qp, &[(RdmaCtxs, 100)], count);
    assert_refused(&admission, &pooled(Count::Exactly(200)), EPERM, "20000 MRs");
    let default = granted(&admission, &pooled(Count::Between(1, 4096)), Cost::Pending);
    assert_eq!(default.count, 163);
}

#[test]
fn sizes_that_make_the_kernel_warn_need_force_on_any_device() {
    let one = |object, field, size| demand(object, &[(field, size)], Count::Exactly(1));
    let mut admission = software();
    let long_list = one(Object::Mr, Pages, 262145);
    assert_refused(&admission, &long_list, EPERM, "warn");
    granted(&admission, &one(Object::Mr, Pages, 262144), Cost::Pending);
    // The sizes of other sorts of object are not used.
    granted(&admission, &one(Object::Pd, Pages, 262145), Cost::Pending);

    let deep = [
        one(Object::Cq, Cqe, 32768),
        one(Object::Conn, Cqe, 32768),
        one(Object::Qp, SendWr, 8192),
        one(Object::Srq, RecvWr, 16384),
    ];
    for demand in &deep {
        admission.caps.max_contiguous = None;
        granted(&admission, demand, Cost::Pending);
        admission.caps.max_contiguous = Some(4 * MIB);
        assert_refused(&admission, demand, EPERM, "in one piece");
    }
    assert_eq!(admission.caps.safe_cqe(), 32767);
    admission.policy.force = true;
    for demand in deep.iter().chain([&long_list]) {
        granted(&admission, demand, Cost::Pending);
    }
}

#[test]
fn the_cq_of_a_qp_is_budgeted() {
    let mut admission = hardware();
    admission.policy.budget = 2 * MIB;
    for object in [Object::Qp, Object::Conn] {
        let with_cq = |cqe| demand(object, &[(Cqe, cqe)], Count::Exactly(1));
        assert_refused(&admission, &with_cq(4194303), E2BIG, "budget");
        granted(&admission, &with_cq(4095), Cost::Estimated);
    }
}

#[test]
fn the_measured_cost_decides_the_count() {
    let mut siw = software();
    siw.usage[Object::Qp as usize].advertised = Some(102400);
    siw.policy.budget = 2580 * MIB;
    let mut all = demand(Object::Qp, &[], Count::Max);
    all.bytes_per_object = 1622;
    assert_eq!(siw.sample_size(&all), Some(64));
    assert!(granted(&siw, &all, Cost::Estimated).count < 102400);
    let grant = granted(&siw, &all, Cost::Measured(10466));
    assert!(grant.count > 102400 && !grant.is_budgeted);
    let grant = granted(&siw, &all, Cost::Measured(MIB));
    assert!(grant.count < 2580 && grant.is_budgeted);

    let few = demand(Object::Cq, &[(Cqe, 16)], Count::Between(1, 4096));
    assert_eq!(siw.sample_size(&few), None);
}

#[test]
fn a_run_goes_on_after_a_refusal_only_where_it_starves_nobody() {
    let some = demand(Object::Pd, &[], Count::Exactly(100));
    let mut forced = hardware();
    forced.policy.force = true;
    for (admission, at_first, later, if_others_grew) in [
        (hardware(), true, false, true),
        (software(), false, false, true),
        (forced, false, false, false),
    ] {
        let grant = granted(&admission, &some, Cost::Estimated);
        assert_eq!(grant.backs_off(false, false), at_first);
        assert_eq!(grant.backs_off(true, false), later);
        assert_eq!(grant.backs_off(true, true), if_others_grew);
    }
}

#[test]
fn no_grant_and_no_sample_exceeds_the_budget_or_the_share() {
    let mut grants = 0;
    for_seeds(5000, |random| {
        let mut admission = hardware();
        admission.policy.budget = 1 << random.between(16, 36);
        let object = random.pick(&[
            Object::Cq,
            Object::Qp,
            Object::Srq,
            Object::Mr,
            Object::Conn,
        ]);
        let in_use = random.between(0, 32760);
        admission.usage[object as usize].in_use = in_use;
        let size = (random.pick(Field::ALL), 1 << random.between(0, 24));
        let count = 1 << random.between(0, 24);
        let count = random.pick(&[Count::Exactly(count), Count::Between(1, count)]);
        let mut demand = demand(object, &[size], count);
        demand.bytes_per_object = random.between(0, 8000);
        let bytes = 1 << random.between(4, 24);

        let Ok(grant) = admission.admit(&demand, Cost::Measured(bytes)) else {
            return;
        };
        grants += 1;
        let caps = admission.caps;
        let budget = admission.policy.budget;
        let estimate = caps.estimate(&demand.request);
        let cq = caps.footprint(&demand.request) - estimate;
        assert!(grant.count * (bytes + demand.bytes_per_object) + cq <= budget);
        assert!(grant.count <= (32764 - in_use).div_ceil(2));
        // What is refused when it is written could not have been admitted later.
        assert!(granted(&admission, &demand, Cost::Pending).count >= grant.count);
        let unmeasured = admission.sample_size(&demand).unwrap_or(grant.count);
        assert!(unmeasured * estimate + cq <= budget);
    });
    assert!(grants > 1000, "{grants}");
}
