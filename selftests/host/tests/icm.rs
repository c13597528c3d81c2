// SPDX-License-Identifier: GPL-2.0

//! The page map and the judge of drift, on the log of 2005 and on made-up histories.

use crate::{
    ledger::analysis::{
        capacity::Capacity,
        drift::{AddressUsage, Drift, DriftSpan},
        gauge::Gauge,
        shortage::{Evidence, Shortage},
        Assessment, RunState,
    },
    seeded::for_seeds,
    util::page_map::{Mapping, PageMap, ICM_PAGE},
};
use std::{collections::HashSet, thread};

const GOING_ON: RunState = RunState {
    window: 3,
    is_settled: false,
    is_final: false,
    foreign_objects: 0,
    repetitions: 1 << 14,
    can_fill: false,
    has_pending_work: false,
    tracked: None,
};
const LAST: RunState = RunState {
    is_final: true,
    ..GOING_ON
};

/// Returns the pages mapped, the pages unmapped and the new addresses of each round of the log.
fn rounds_of_2005() -> [[u64; 3]; 6] {
    let map = PageMap::new(64).unwrap();
    let mut rounds = [[0; 3]; 6];
    let lines = include_str!("../data/mthca-2005-icm.tsv").lines();
    for line in lines.filter(|line| !line.starts_with('#')).skip(1) {
        let [round, op, address, pages] = line.split('\t').collect::<Vec<_>>()[..] else {
            panic!("{line}");
        };
        let [mapped, unmapped, new] = &mut rounds[round.parse::<usize>().unwrap() - 1];
        let address = u64::from_str_radix(&address[2..], 16).unwrap();
        if op == "map" {
            let mapping = map.map(address, pages.parse().unwrap()).unwrap();
            *mapped += mapping.pages;
            *new += u64::from(mapping.is_new_address);
        } else {
            *unmapped += map.unmap(address, pages.parse().unwrap()).unwrap();
        }
    }
    rounds
}

fn usage([mapped, unmapped, addresses]: [u64; 3]) -> AddressUsage {
    AddressUsage {
        addresses,
        numbered: 0,
        pages: mapped as i64 - unmapped as i64,
    }
}

fn drift(addresses: &[u64]) -> Drift {
    let mut drift = Drift::default();
    for &count in addresses {
        drift.interval(usage([0, 0, count])).unwrap();
    }
    drift
}

#[test]
fn the_log_of_2005_adds_up() {
    let steady = [201, 201, 9];
    let expected = [
        [208, 201, 19],
        steady,
        steady,
        steady,
        steady,
        [200, 200, 8],
    ];
    assert_eq!(rounds_of_2005(), expected);
}

#[test]
fn the_log_of_2005_clears_round_1_and_is_suspect_by_round_3() {
    let mut drift = Drift::default();
    let mut held = Gauge::new(0, 0);
    let mut pages = 0;
    for (round, figures) in (1..).zip(rounds_of_2005()) {
        pages += usage(figures).pages;
        held.interval(pages).unwrap();
        drift.interval(usage(figures)).unwrap();

        assert_eq!(drift.latest_span().is_some(), round >= 3, "round {round}");
        assert_eq!(drift.judge(&GOING_ON, false), Assessment::NeedMore);
        assert_eq!(drift.judge(&LAST, false) == Assessment::Pass, round == 1);
        // The seven pages of round 1 are never held against the driver.
        assert_ne!(held.judge(&LAST), Assessment::Fail);
        assert!(round == 1 || held.judge(&LAST) == Assessment::Pass);
    }
    let span = DriftSpan {
        start: 1,
        end: 6,
        addresses: 44,
        pages: 0,
    };
    assert_eq!(drift.latest_span(), Some(span));
}

#[test]
fn drift_makes_the_first_fall_a_finding() {
    let mut capacity = Capacity::new(4096);
    for granted in [4096, 4096, 4096, 4096, 4096, 4090] {
        capacity.interval(granted).unwrap();
    }
    let plain = Evidence {
        held: 4090,
        size_works: true,
        failed_allocations: Some(0),
        firmware_refusals: Some(0),
        ..Evidence::default()
    };
    let drifted = Evidence {
        drift: drift(&[19, 9, 9, 9, 9]).latest_span(),
        ..plain
    };
    let starved = Evidence {
        failed_allocations: Some(1),
        ..drifted
    };
    let judge = |state, evidence: Evidence| capacity.judge(state, Some(evidence.shortage()));
    let crowded = RunState {
        foreign_objects: 6,
        ..GOING_ON
    };
    assert_eq!(drifted.shortage(), Shortage::Addresses);
    assert_eq!(judge(&GOING_ON, drifted), Assessment::Fail);
    assert_eq!(judge(&GOING_ON, plain), Assessment::NeedSettle);
    assert_ne!(judge(&GOING_ON, starved), Assessment::Fail);
    assert_ne!(judge(&crowded, drifted), Assessment::Fail);
}

#[test]
fn only_a_drift_that_is_under_way_leads_to_a_fall() {
    let span = drift(&[19, 0, 9, 9, 0, 0, 0, 0]).latest_span().unwrap();
    let intervals: Vec<_> = (0..10)
        .filter(|&interval| span.leads_to(interval))
        .collect();
    assert_eq!(intervals, [3, 4, 5, 6]);
}

#[test]
fn drift_is_cleared_by_its_end() {
    use Assessment::{Inconclusive, NeedMore, Pass};
    for (addresses, going_on, last) in [
        (&[19, 0][..], NeedMore, Pass),
        (&[19, 0, 0, 0], Pass, Pass),
        (&[19, 2, 0], NeedMore, Pass),
        (&[19, 0, 0, 2], NeedMore, Inconclusive),
        (&[19, 9, 9, 0], NeedMore, Inconclusive),
        (&[19, 9, 9, 0, 0, 0], Pass, Pass),
        (&[19, 1, 0, 0, 1, 0, 0], NeedMore, Inconclusive),
    ] {
        let drift = drift(addresses);
        let judged = (drift.judge(&GOING_ON, false), drift.judge(&LAST, false));
        assert_eq!(judged, (going_on, last), "{addresses:?}");
    }
}

#[test]
fn round_robin_numbers_excuse_only_their_own_addresses() {
    let numbered = |addresses, numbered| AddressUsage {
        addresses,
        numbered,
        pages: 0,
    };
    let mut healthy = Drift::default();
    let mut faulty = Drift::default();
    for _ in 0..8 {
        healthy.interval(numbered(0, 16)).unwrap();
        faulty.interval(numbered(1, 16)).unwrap();
    }
    assert_eq!(healthy.latest_span(), None);
    assert_eq!(healthy.judge(&GOING_ON, false), Assessment::Pass);
    assert_eq!(healthy.judge(&GOING_ON, true), Assessment::NeedMore);
    assert_eq!(healthy.judge(&LAST, true), Assessment::Pass);
    assert_eq!(faulty.judge(&GOING_ON, false), Assessment::NeedMore);
    assert_eq!(faulty.judge(&LAST, false), Assessment::Inconclusive);

    (0..3).for_each(|_| healthy.interval(numbered(0, 0)).unwrap());
    assert_eq!(healthy.judge(&GOING_ON, true), Assessment::Pass);
}

#[test]
fn the_page_map_agrees_with_sets() {
    for_seeds(300, |random| {
        let map = PageMap::new(32).unwrap();
        let [mut held, mut gone, mut seen, mut starts] = [(); 4].map(|()| HashSet::new());
        for _ in 0..60 {
            let first = random.pick(&[0, 1 << 28, (1 << 52) - 400]) + random.between(0, 200);
            let address = first * ICM_PAGE;
            let count = random.between(0, 150);
            let pages = first..first + count;
            let add = |set: &mut HashSet<_>| pages.clone().filter(|&page| set.insert(page)).count();
            if random.one_in(2) {
                gone.retain(|page| !pages.contains(page));
                let expected = Mapping {
                    pages: add(&mut held) as u64,
                    fresh: add(&mut seen) as u64,
                    is_new_address: count > 0 && starts.insert(first),
                };
                assert_eq!(map.map(address, count), Some(expected));
            } else {
                held.retain(|page| !pages.contains(page));
                assert_eq!(map.unmap(address, count), Some(add(&mut gone) as u64));
            }
        }
    });
}

#[test]
fn a_full_page_map_says_so() {
    let map = PageMap::new(2).unwrap();
    assert!(map.map(0, 128).is_some());
    assert_eq!(map.map(128 * ICM_PAGE, 1), None);
    assert_eq!(map.unmap(0, u64::MAX), None);
    assert_eq!(map.map(u64::MAX, u64::MAX), None);
    assert_eq!(PageMap::new(0).unwrap().map(0, 1), None);
}

#[test]
fn racing_maps_count_each_page_once() {
    let map = PageMap::new(4096).unwrap();
    let fresh = || (0..100_000).map(|page| map.map(page * ICM_PAGE, 1).unwrap().fresh);
    let counts = thread::scope(|scope| {
        let threads = [(); 4].map(|()| scope.spawn(|| fresh().sum::<u64>()));
        threads.map(|thread| thread.join().unwrap())
    });
    assert_eq!(counts.iter().sum::<u64>(), 100_000);
}
