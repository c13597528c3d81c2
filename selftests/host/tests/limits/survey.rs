// SPDX-License-Identifier: GPL-2.0

//! The search for each maximum.

use super::device::{request, Device, QUIET};
use crate::{
    cmd::limits::sizing::{
        search::Bound,
        survey::{survey, SurveyRange, SurveyRow},
        Refusal,
    },
    ib::types::{Field, Object},
    ledger::analysis::shortage::{Evidence, Shortage},
    seeded::for_seeds,
};
use kernel::prelude::*;

/// Returns the rows, and how many creates they took.
fn rows(device: &Device, object: Object) -> (KVVec<SurveyRow>, u64) {
    let mut search = device.search();
    let mut rows = KVVec::new();
    let refusal = survey(
        &mut search,
        request(object, &[]),
        SurveyRange::Full,
        &mut rows,
    )
    .unwrap();
    assert!(refusal.is_none());
    (rows, search.tries)
}

#[test]
fn every_bound_is_true_and_takes_a_logarithmic_number_of_tries() {
    let mut seen = Vec::new();
    for_seeds(400, |random| {
        let device = Device::random(random);
        for object in [Object::Cq, Object::Qp, Object::Srq, Object::Mr] {
            let (rows, tries) = rows(&device, object);
            let bits = rows.iter().map(|row| {
                let max = row.limit.largest().max(row.advertised.unwrap_or(0));
                u64::from((max + 2).ilog2()) + 1
            });
            assert!(tries <= bits.map(|bits| 3 * bits + 4).sum(), "{tries}");
            for row in &rows {
                let limit = row.limit;
                let next = limit.request.with(limit.field, limit.largest() + 1);
                assert!(device.serves(&limit.request), "{row:?}");
                match limit.bound {
                    Bound::Refused(_) => assert!(!device.serves(&next), "{row:?}"),
                    Bound::Budget => assert!(device.caps.footprint(&next) > device.max_bytes),
                    Bound::Untried => assert!(
                        Some(limit.largest() / 16) >= row.advertised
                            || device.caps.hazard(&next).is_some()
                    ),
                    _ => panic!("{row:?}"),
                }
                let advertised = row
                    .advertised
                    .map(|max| limit.request.with(limit.field, max));
                let is_false = row.raised.is_none()
                    && advertised.is_some_and(|request| !device.serves(&request));
                let is_refused = matches!(limit.bound, Bound::Refused(_));
                assert_eq!(
                    row.is_falsely_advertised(),
                    is_false && is_refused,
                    "{row:?}"
                );
                seen.push((limit.bound.name(), row.is_falsely_advertised()));
            }
        }
    });
    for outcome in [
        ("refused", false),
        ("refused", true),
        ("budget", false),
        ("untried", false),
    ] {
        assert!(seen.contains(&outcome), "{outcome:?}");
    }
}

#[test]
fn a_true_maximum_costs_two_refusals() {
    let mut search = Device::mlx5().search();
    let mut rows = KVVec::new();
    survey(
        &mut search,
        request(Object::Cq, &[]),
        SurveyRange::Full,
        &mut rows,
    )
    .unwrap();
    assert_eq!((search.tries, search.refused), (4, 2));
    assert_eq!(search.failures.len(), 1);
}

#[test]
fn the_search_stops_short_of_what_makes_kmalloc_warn() {
    let mut device = Device::mlx5();
    device.max.pages = u32::MAX;
    device.caps.sizes.pages = u32::MAX;
    let row = rows(&device, Object::Mr).0[0];
    assert_eq!(row.limit.largest(), 1 << 18);
    assert!(matches!(row.limit.bound, Bound::Untried) && !row.is_falsely_advertised());
}

#[test]
fn a_resource_that_runs_out_or_flickers_is_no_false_maximum() {
    const NO_MEMORY: Evidence = Evidence {
        failed_allocations: Some(1),
        ..QUIET
    };
    let faults: [fn(usize, &_) -> _; 3] = [
        |number, _| (number > 1).then_some(Refusal::failed(ENOMEM, QUIET)),
        |number, _| (number == 2).then_some(Refusal::failed(ENOMEM, QUIET)),
        |_, request: &crate::ib::types::CreateRequest| {
            (request.get(Field::Cqe) > 1000).then_some(Refusal::failed(ENOMEM, NO_MEMORY))
        },
    ];
    for fault in faults {
        let device = Device {
            fault,
            ..Device::mlx5()
        };
        let row = rows(&device, Object::Cq).0[0];
        assert!(
            row.unmet_advertised().is_some() && !row.is_falsely_advertised(),
            "{row:?}"
        );
    }
}

#[test]
fn without_force_an_mr_gets_one_page_more_than_is_advertised() {
    let mut device = Device::mlx5();
    device.max.pages = u32::MAX;
    let mut search = device.search();
    let mut rows = KVVec::new();
    survey(
        &mut search,
        request(Object::Mr, &[]),
        SurveyRange::PastAdvertised,
        &mut rows,
    )
    .unwrap();
    let tried = search
        .device
        .tried
        .iter()
        .map(|request| request.get(Field::Pages));
    assert_eq!(tried.max(), Some(65537));
    assert!(matches!(rows[0].limit.bound, Bound::Untried));
}

#[test]
fn an_allocation_that_failed_is_not_tried_again() {
    const NO_MEMORY: Evidence = Evidence {
        failed_allocations: Some(1),
        ..QUIET
    };
    let device = Device {
        fault: |_, request| {
            (request.get(Field::Pages) > 65536).then_some(Refusal::failed(ENOMEM, NO_MEMORY))
        },
        ..Device::mlx5()
    };
    let mut search = device.search();
    let mut rows = KVVec::new();
    survey(
        &mut search,
        request(Object::Mr, &[]),
        SurveyRange::PastAdvertised,
        &mut rows,
    )
    .unwrap();
    assert_eq!((search.refused, search.failures.len()), (1, 0));
    assert_eq!(rows[0].limit.bound.cause(), Some(Shortage::HostMemory));
}

#[test]
fn on_a_shared_device_nothing_past_the_advertised_is_tried() {
    let mut device = Device::mlx5();
    device.caps.max_contiguous = Some(4 << 20);
    let mut search = device.search();
    let mut rows = KVVec::new();
    for object in [Object::Cq, Object::Qp, Object::Srq, Object::Mr] {
        let smallest = request(object, &[]);
        survey(&mut search, smallest, SurveyRange::Advertised, &mut rows).unwrap();
    }
    for tried in &search.device.tried {
        for &field in Field::of(tried.object) {
            let advertised = device.caps.advertised(tried.object, field);
            assert!(advertised.is_none_or(|max| tried.get(field) <= max));
        }
    }
    let ends = |row: &SurveyRow| (row.limit.largest(), row.limit.bound.name());
    assert_eq!(ends(&rows[0]), (32767, "contiguous"));
    assert_eq!(ends(&rows[1]), (4096, "advertised"));
    assert!(!rows.iter().any(SurveyRow::is_falsely_advertised));
}

#[test]
fn a_pool_is_told_from_a_size_limit() {
    let mut device = Device::mlx5();
    device.send_bytes = 1 << 18;
    assert!(rows(&device, Object::Qp).0[0].is_falsely_advertised());
    device.is_pooled = true;
    let row = rows(&device, Object::Qp).0[0];
    assert_eq!(row.limit.bound.cause(), Some(Shortage::Pool));
    assert!(!row.is_falsely_advertised());
}
