// SPDX-License-Identifier: GPL-2.0

//! The ledger of allocations in a session: findings, caches, rings, and a table that overflows.

use super::machine::{cycle, json, Finished, Machine, LIMITS};
use crate::{
    ledger::{
        allocations::{
            tracker::{Site, Tracker},
            AllocationLedger, AllocationProbe, Amount, Exclusions,
        },
        analysis::{schedule::NextStep, shortage::Evidence, Assessment},
        interface::{Ledger, Levels},
        plan::{Interval, Plan},
        session::{Session, SessionLimits},
    },
    report::{Kind, Record, Run, Verdict},
    trace::{
        unwind::{code_map, CALLER, CREATE_QP, FREE_BUFFER, KMEMDUP, MODIFY_QP, POST_BUFFER},
        Allocator,
    },
};
use kernel::prelude::*;
use serde_json::json;
use std::{cell::Cell, collections::VecDeque, sync::Arc};

const COUNT: u64 = 64;
const SIZE: u64 = 64;
/// Enough to prove a leak, and too few for the fill of a large cache.
const TABLE_ENTRIES: usize = 1 << 14;

struct SharedTracker(Arc<Tracker>);

impl AllocationProbe for SharedTracker {
    const KIND: Kind = Kind::Memory;
    const EXCLUSIONS: &'static Exclusions = &Exclusions::NONE;

    fn tracker(&self) -> &Tracker {
        &self.0
    }

    fn level(levels: &mut Levels) -> &mut Option<u64> {
        &mut levels.bytes
    }

    fn add_cost(_: Amount, _: u64, _: &mut Record) -> Result {
        Ok(())
    }

    fn add_failures(_: u64, _: &mut Evidence) {}

    fn add_columns(kept: Option<Amount>, row: &mut Record) -> Result {
        row.set("kept_bytes", kept.map(|kept| kept.bytes))
    }
}

/// A slab allocator that reports to a tracker, as the kernel's does through the memory probe.
pub(super) struct Slab {
    pub(super) machine: Machine,
    tracker: Arc<Tracker>,
    last_address: Cell<u64>,
}

impl Slab {
    pub(super) fn new() -> Self {
        Self::with_table(TABLE_ENTRIES)
    }

    pub(super) fn with_table(entries: usize) -> Self {
        Self {
            machine: Machine::idle(),
            tracker: Arc::new(Tracker::new(entries, &code_map()).unwrap()),
            last_address: Cell::new(0),
        }
    }

    /// Returns an address that the tracker has not seen, like that of an object older than the run.
    pub(super) fn new_address(&self) -> u64 {
        self.last_address.set(self.last_address.get() + SIZE);
        self.last_address.get()
    }

    pub(super) fn allocate(&self, site: usize, size: u64) -> u64 {
        self.allocate_at(Site::in_scope(site), size)
    }

    /// Allocates from a context that is not in scope.
    pub(super) fn allocate_shared(&self, site: usize, size: u64) -> u64 {
        let owner = self.tracker.code.stable(site);
        self.allocate_at(Site::shared(owner, owner), size)
    }

    fn allocate_at(&self, site: Site, size: u64) -> u64 {
        let address = self.new_address();
        self.tracker.allocated(address, Allocator::Slab, site, size);
        address
    }

    pub(super) fn kmemdup(&self, caller: usize, size: u64) -> u64 {
        CALLER.set(caller);
        let address = self.allocate(KMEMDUP, size);
        CALLER.set(0);
        address
    }

    pub(super) fn free(&self, address: u64) {
        if !self.tracker.freed(address) {
            self.tracker.untracked.freed(FREE_BUFFER, || SIZE);
        }
    }

    pub(super) fn ledger(&self) -> Box<dyn Ledger<Machine>> {
        let probe = SharedTracker(self.tracker.clone());
        Box::new(AllocationLedger::new(probe, &self.machine.known_leaks).unwrap())
    }

    pub(super) fn open(&self, plan: Plan, limits: SessionLimits) -> Session<Machine> {
        self.machine.open(plan, limits, [self.ledger()])
    }

    /// Runs a default `cycle`, in which each object does `cycle_object`.
    pub(super) fn cycle(&self, cycle_object: impl FnMut()) -> Finished {
        let mut session = self.open(cycle(COUNT, None), LIMITS);
        self.machine.finish(&mut session, work(cycle_object))
    }

    /// Returns a ring of `entries` buffers from before the run, and a function to replace one.
    fn ring(&self, entries: u64) -> impl FnMut() + '_ {
        let mut ring: VecDeque<_> = (0..entries).map(|_| self.new_address()).collect();
        move || {
            self.free(ring.pop_front().unwrap());
            ring.push_back(self.allocate(POST_BUFFER, SIZE));
        }
    }
}

fn work(mut cycle_object: impl FnMut()) -> impl FnMut(&mut Session<Machine>, u64) -> Interval {
    move |_, rounds| {
        (0..rounds * COUNT).for_each(|_| cycle_object());
        Interval::granted(rounds, COUNT)
    }
}

fn summaries(run: &Run) -> Vec<&str> {
    let findings = run.findings().iter();
    findings.map(|finding| &*finding.summary).collect()
}

#[test]
fn a_healthy_driver_passes_in_four_intervals_and_the_report_says_what_that_rules_out() {
    let slab = Slab::new();
    let finished = slab.cycle(|| slab.free(slab.allocate(CREATE_QP, SIZE)));
    assert_eq!((finished.intervals, finished.settles), (4, 0));
    let run = json(finished.run);
    assert_eq!(run["verdict"], "pass");
    assert_eq!(run["finds_one_leak_in"], 3 * COUNT);
}

#[test]
fn a_leak_is_reported_with_its_function_and_rate_after_a_cache_fill() {
    let slab = Slab::new();
    let finished = slab.cycle(|| _ = slab.allocate(CREATE_QP, SIZE));
    assert!(finished.fill_intervals > 0);
    assert_eq!(
        summaries(&finished.run),
        ["memory leak in drv_create_qp: 64 bytes per QP"]
    );
    let run = json(finished.run);
    let finding = &run["findings"][0];
    assert_eq!(finding["stack"], json!(["drv_create_qp+0x10/0x80 [drv]"]));
    assert_eq!(finding["allocation_sizes"], json!([SIZE]));
    assert!(finding.get("trial").is_none());
    assert_eq!(finding["bytes_per_round"], COUNT * SIZE);
    assert_eq!(finding["bytes_lost"], slab.last_address.get());
}

#[test]
fn leaks_through_one_helper_are_told_apart_by_their_callers() {
    let slab = Slab::new();
    let finished = slab.cycle(|| {
        slab.kmemdup(CREATE_QP, 32);
        slab.kmemdup(MODIFY_QP, 128);
        slab.free(slab.kmemdup(POST_BUFFER, 256));
    });
    assert_eq!(
        summaries(&finished.run),
        [
            "memory leak in drv_modify_qp: 128 bytes per QP",
            "memory leak in drv_create_qp: 32 bytes per QP"
        ]
    );
}

#[test]
fn a_finding_gives_the_size_of_each_allocation_and_its_summary_a_few() {
    let leak = |sizes: &[u64]| {
        let slab = Slab::new();
        let mut sizes = sizes.iter().cycle();
        let finished = slab.cycle(|| _ = slab.allocate(CREATE_QP, *sizes.next().unwrap()));
        json(finished.run)["findings"][0].take()
    };
    let two = leak(&[96, 32]);
    assert_eq!(two["allocation_sizes"], json!([32, 96]));
    assert_eq!(
        two["summary"],
        "memory leak in drv_create_qp: 64 bytes per QP, in allocations of 32 and 96 bytes"
    );
    let sizes: Vec<_> = (1..=32).map(|step| 8 * step).collect();
    let many = leak(&sizes);
    assert_eq!(many["allocation_sizes"], json!(sizes[16..]));
    assert_eq!(
        many["summary"],
        "memory leak in drv_create_qp: 132 bytes per QP"
    );
}

#[test]
fn the_summary_of_a_rare_leak_gives_the_size_of_one_allocation() {
    let slab = Slab::new();
    let mut objects = 0;
    let finished = slab.cycle(|| {
        objects += 1;
        if objects % 16 == 0 {
            slab.allocate(CREATE_QP, SIZE);
        }
    });
    assert_eq!(
        summaries(&finished.run),
        ["memory leak in drv_create_qp: 4 bytes per QP, in allocations of 64 bytes"]
    );
}

#[test]
fn a_cache_passes_once_it_has_been_filled() {
    let slab = Slab::new();
    let mut cached = 0;
    let finished = slab.cycle(|| {
        let address = slab.allocate(CREATE_QP, SIZE);
        if cached < 2000 {
            cached += 1;
        } else {
            slab.free(address);
        }
    });
    assert!(finished.fill_intervals > 0);
    assert_eq!(finished.run.verdict(), Verdict::Pass);
}

#[test]
fn a_ring_that_was_full_before_the_run_passes_at_once_but_rules_out_no_slow_leak() {
    let slab = Slab::new();
    let finished = slab.cycle(slab.ring(8192));
    assert_eq!((finished.intervals, finished.settles), (4, 0));
    let run = json(finished.run);
    assert_eq!(run["verdict"], "pass");
    assert!(run["notes"][0].as_str().unwrap().contains("for a ring"));
    assert!(run.get("finds_one_leak_in").is_none());
}

#[test]
fn a_ring_does_not_excuse_a_leak_of_the_same_size() {
    let slab = Slab::new();
    let mut replace_buffer = slab.ring(1024);
    let finished = slab.cycle(|| {
        replace_buffer();
        slab.allocate(CREATE_QP, SIZE);
    });
    assert_eq!(
        summaries(&finished.run),
        ["memory leak in drv_create_qp: 64 bytes per QP"]
    );
}

#[test]
fn frees_of_what_another_context_has_just_allocated_do_not_make_a_ring() {
    let slab = Slab::new();
    let finished = slab.cycle(|| {
        slab.tracker.untracked.allocated(POST_BUFFER, SIZE);
        slab.free(slab.new_address());
        slab.allocate(CREATE_QP, SIZE);
    });
    assert_eq!(finished.run.verdict(), Verdict::Fail);
}

#[test]
fn a_buffer_that_keeps_doubling_is_a_leak_and_one_that_stops_is_not() {
    let grow_up_to = |limit: u64| {
        let slab = Slab::new();
        let (mut needed, mut buffer) = (0u64, None);
        let mut session = slab.open(cycle(4096, None), LIMITS);
        let finished = slab.machine.finish(&mut session, |_, rounds| {
            for _ in 0..rounds * 4096 {
                needed = limit.min(needed + SIZE);
                let size = needed.next_power_of_two();
                if buffer.is_none_or(|(_, old_size)| old_size < size) {
                    let old = buffer.replace((slab.allocate(CREATE_QP, size), size));
                    old.inspect(|&(address, _)| slab.free(address));
                }
            }
            Interval::granted(rounds, 4096)
        });
        finished.run
    };
    assert_eq!(
        summaries(&grow_up_to(u64::MAX)),
        ["memory leak in drv_create_qp: 120 bytes per QP, in a buffer that is reallocated ever larger"]
    );
    assert_eq!(grow_up_to(1 << 20).verdict(), Verdict::Pass);
}

#[test]
fn a_table_that_overflows_ends_the_run_as_inconclusive() {
    let slab = Slab::with_table(16);
    let mut session = slab.open(cycle(COUNT, None), LIMITS);
    let finished = slab.machine.finish(&mut session, |_, rounds| {
        let objects: Vec<_> = (0..COUNT).map(|_| slab.allocate(CREATE_QP, SIZE)).collect();
        objects.into_iter().for_each(|address| slab.free(address));
        Interval::granted(rounds, COUNT)
    });
    assert_eq!(finished.intervals, 1);
    assert_eq!(finished.run.verdict(), Verdict::Inconclusive);
    let reason = finished.run.reason().unwrap();
    assert!(reason.starts_with("events were lost"), "{reason}");
}

#[test]
fn a_leak_ends_even_a_fixed_run_before_the_table_overflows() {
    let slab = Slab::new();
    let mut session = slab.open(cycle(COUNT, Some(1000)), LIMITS);
    let leak = work(|| _ = slab.allocate(CREATE_QP, SIZE));
    let finished = slab.machine.finish(&mut session, leak);
    assert!(session.rounds() < 1000 && slab.tracker.lost() == 0);
    assert_eq!(finished.run.verdict(), Verdict::Fail);
}

#[test]
fn a_leak_loses_at_most_one_interval_more_than_the_budget() {
    let slab = Slab::new();
    let budget = 2 * COUNT * SIZE;
    let mut session = slab.open(cycle(COUNT, None), SessionLimits { budget, ..LIMITS });
    let leak = work(|| _ = slab.allocate(CREATE_QP, SIZE));
    let finished = slab.machine.finish(&mut session, leak);
    assert_eq!(finished.intervals, 3);
    assert_eq!(finished.run.verdict(), Verdict::Inconclusive);
}

#[test]
fn a_run_that_is_cut_short_keeps_the_leak_that_it_found_at_its_last_settle() {
    let slab = Slab::new();
    let mut session = slab.open(cycle(COUNT, Some(128)), LIMITS);
    let mut leak = work(|| _ = slab.allocate(CREATE_QP, SIZE));
    while session.assessment() != Assessment::Fail {
        assert_ne!(slab.machine.step(&mut session, &mut leak), NextStep::Done);
    }
    let step = slab.machine.step(&mut session, &mut leak);
    assert!(matches!(step, NextStep::Work(_)), "{step:?}");
    let mut run = Run::default();
    session.close(&mut run).unwrap();
    assert_eq!(run.verdict(), Verdict::Fail);
}
