// SPDX-License-Identifier: GPL-2.0

//! The ledger of object numbers.
//!
//! A driver that loses them loses no memory, and works until it has none left.

mod firmware;
mod host;

pub(crate) use host::{find_allocators, free_numbers};

use super::{
    analysis::{numbers::NumberHistory, Assessment, Merge, RunState},
    known_leaks::{KnownLeaks, LeakSource},
    BoxedLedger, Ledger, PossibleCache, ProvedLeak, RunSummary, Setup, Workload,
};
use crate::{
    drivers::{internals::numbers::NumberSource, Internals},
    ib::{types::Object, Device, Port},
    report::{record, Finding, Fraction, Kind, Record, Run},
    util::{
        error::DetailedError,
        text::{text, Text},
    },
};
use kernel::prelude::*;

/// The types of object that can have a number.
const NUMBERED: [Object; 6] = [
    Object::Pd,
    Object::Cq,
    Object::Qp,
    Object::Srq,
    Object::Mr,
    Object::Ah,
];

const UNKNOWN: &str = "the driver's allocator is not known, or is in its firmware";

/// Whether the numbers of one type of object can be counted.
#[derive(Clone, Copy)]
enum Coverage<'a> {
    Counted,
    /// Objects of the type have no numbers.
    Unnumbered,
    /// They cannot be counted, for this reason.
    Unknown(&'a str),
}

/// How many numbers there are for one type of object.
#[derive(Clone, Copy)]
struct Availability {
    free: u64,
    capacity: u64,
}

impl Availability {
    const UNLIMITED: Self = Self {
        free: u64::MAX,
        capacity: u64::MAX,
    };
}

/// A way to count the numbers that are taken.
trait NumberCounter: Send {
    fn coverage(&self, object: Object) -> Coverage<'_>;

    /// Returns how many numbers are free now, if the device has a limit.
    fn availability(&self, device: &Device, object: Object) -> Option<Availability>;

    /// Counts those that are taken, plus some constant. Returns `None` if they cannot be read.
    fn taken(&self, object: Object) -> Option<i64>;

    /// Returns how many of those belong to objects that are known to exist.
    fn in_use(&self, _device: &Device, _sort: Object) -> i64 {
        0
    }
}

/// The numbers of one type of object.
struct NumberPool {
    object: Object,
    history: NumberHistory,
    availability: Option<Availability>,
    /// Whether an earlier run of the command had proved a loss.
    was_proved: bool,
    is_unreadable: bool,
}

/// Returns the name of the numbers of `object` in a report.
fn key(object: Object) -> &'static str {
    match object {
        Object::Pd => "pd_numbers",
        Object::Cq => "cq_numbers",
        Object::Qp => "qp_numbers",
        Object::Srq => "srq_numbers",
        Object::Mr => "mr_numbers",
        _ => "ah_numbers",
    }
}

struct NumbersLedger {
    counter: KBox<dyn NumberCounter>,
    pools: KVec<NumberPool>,
    /// The types that the run creates and whose numbers cannot be checked, with the reasons.
    unchecked: KVec<(Object, Text)>,
    known_leaks: KnownLeaks,
    workload: Workload,
    run_object: Object,
    /// Whether the run chooses its own number of rounds.
    is_open_ended: bool,
    /// What was taken for `run_object` when this interval began.
    taken_before: Option<i64>,
    /// Whether that count has risen with the run's objects, once there has been a chance to see.
    follows_objects: Option<bool>,
    intervals: usize,
}

pub(super) fn absent(port: Port<'_>) -> Option<&'static str> {
    let is_known = Internals::of(port.device()).numbers.is_some();
    (!is_known).then_some("the allocators of this driver are not known")
}

/// Returns the bytes that the ledger takes for each object of a round.
pub(super) fn overhead(port: Port<'_>) -> u64 {
    match Internals::of(port.device()).numbers {
        Some(NumberSource::Firmware(_)) => firmware::BYTES_PER_OBJECT,
        _ => 0,
    }
}

/// Returns the types whose numbers a run of `run_object` has to check.
fn types_to_check(device: &Device, run_object: Object) -> impl Iterator<Item = Object> + '_ {
    NUMBERED
        .into_iter()
        .filter(move |&object| match run_object {
            Object::All => device.max_count(object).is_some(),
            Object::Conn => object == Object::Qp,
            _ => object == run_object,
        })
}

pub(super) fn open(setup: &Setup<'_>) -> Result<BoxedLedger, DetailedError> {
    let device = setup.port.device();
    let counter = match &Internals::of(device).numbers {
        Some(NumberSource::Firmware(hooks)) => firmware::open(hooks, setup)?,
        _ => host::open(device)?,
    };
    let mut unchecked = KVec::new();
    for object in types_to_check(device, setup.plan.object) {
        if let Coverage::Unknown(why) = counter.coverage(object) {
            unchecked.push((object, Text::of(why)?), GFP_KERNEL)?;
        }
    }
    let mut ledger = NumbersLedger {
        counter,
        pools: KVec::new(),
        unchecked,
        known_leaks: setup.known_leaks.clone(),
        workload: setup.plan.workload,
        run_object: setup.plan.object,
        is_open_ended: setup.plan.rounds.is_none(),
        taken_before: None,
        follows_objects: None,
        intervals: 0,
    };
    // The length of the first interval is chosen before it begins, and depends on what is free.
    ledger.restart(device)?;
    Ok(KBox::new(ledger, GFP_KERNEL)?)
}

/// Counts the numbers of this type that are taken and that no existing object accounts for.
fn unaccounted(counter: &dyn NumberCounter, device: &Device, object: Object) -> Option<i64> {
    let taken = counter.taken(object)?;
    Some(taken.saturating_sub(counter.in_use(device, object)))
}

impl NumberPool {
    /// Takes a reading, unless an earlier one has failed and left a gap in the history.
    fn read(&mut self, counter: &dyn NumberCounter, device: &Device) -> Option<i64> {
        let value = unaccounted(counter, device, self.object).filter(|_| !self.is_unreadable);
        self.is_unreadable = value.is_none();
        value
    }

    fn judge(&self, state: &RunState, intervals: usize) -> Assessment {
        if self.is_unreadable {
            Assessment::Inconclusive
        } else if self.was_proved {
            state.for_known_leak(self.history.judge(state), intervals)
        } else {
            self.history.judge(state)
        }
    }

    fn finding(&self, summary: &RunSummary<'_>) -> Result<Finding> {
        let (since, growth) = self.history.gauge().growth();
        let (objects, rounds) = summary.work(since + 1..summary.intervals.len());
        let per_object = summary.rate(growth, objects);
        let per_round = Fraction(growth, rounds);
        let lost = self.history.lost();
        let finding = Finding::new(
            Kind::Numbers,
            format_args!(
                "{} numbers are never given back: {per_object} per {}{}, {lost} in this run",
                self.object.noun(),
                summary.noun(),
                summary.and_per_round(per_round),
            ),
        )?;
        Ok(finding.with_facts(record! {
            "counter": key(self.object),
            "per_object": per_object,
            "per_round": per_round,
            "lost": lost,
            "free_before": self.availability.map(|availability| availability.free),
        }?))
    }

    /// Says why a loss is neither proved nor ruled out.
    fn why_inconclusive(&self, summary: &RunSummary<'_>) -> Result<Text> {
        let noun = self.object.noun();
        let lost = self.history.lost();
        if self.is_unreadable {
            return text!("events were lost: the count of {noun} numbers could not be followed");
        }
        let others_could_explain = self.history.others_could_explain(&summary.state);
        let why = if self.history.is_scarce() && !others_could_explain {
            "more rounds could use up those of other consumers; a smaller count= would tell"
        } else {
            let unproved = summary.why_unproved(|state| self.history.judge(state));
            unproved.unwrap_or(summary.why_undecided(others_could_explain))
        };
        text!("{lost} {noun} numbers did not come back, but {why}")
    }
}

impl NumbersLedger {
    /// Starts a history for each type that can be counted.
    fn restart(&mut self, device: &Device) -> Result {
        self.pools.clear();
        let counter = &*self.counter;
        for object in NUMBERED {
            if !matches!(counter.coverage(object), Coverage::Counted) {
                continue;
            }
            let initial = unaccounted(counter, device, object);
            let availability = counter.availability(device, object);
            let Availability { free, capacity } = availability.unwrap_or(Availability::UNLIMITED);
            let pool = NumberPool {
                object,
                history: NumberHistory::new(initial.unwrap_or(0), free, capacity),
                availability,
                was_proved: self.known_leaks.has(LeakSource::Counter(key(object))),
                is_unreadable: initial.is_none(),
            };
            self.pools.push(pool, GFP_KERNEL)?;
        }
        Ok(())
    }

    /// Tells whether the run has to leave numbers for other consumers. One that exhausts the device
    /// on purpose has been admitted for that.
    fn must_leave_free(&self) -> bool {
        self.workload != Workload::Exhaustion
    }
}

impl Ledger<Device> for NumbersLedger {
    /// The PD and CQ that a scenario has made by now are not part of the rounds.
    fn begin_interval(&mut self, device: &Device, interval: usize) -> Result {
        self.taken_before = self.counter.taken(self.run_object);
        if interval == 0 {
            self.restart(device)?;
        }
        Ok(())
    }

    /// A driver's structure member can keep its name and change its meaning, so check that the
    /// count rises with the run's objects.
    fn measure_cost(&mut self, _: &Device, objects: u64, _: &mut Record) -> Result {
        let is_counted = self.pools.iter().any(|pool| pool.object == self.run_object);
        let readings = self.counter.taken(self.run_object).zip(self.taken_before);
        if let Some((now, before)) = readings.filter(|_| is_counted) {
            let rise = now.saturating_sub(before).max(0).unsigned_abs();
            // Half is enough, since other consumers may free numbers meanwhile.
            *self.follows_objects.get_or_insert(false) |= rise >= objects.div_ceil(2);
        }
        Ok(())
    }

    fn max_interval_objects(&self) -> Option<u64> {
        let limits = self
            .pools
            .iter()
            .filter_map(|pool| pool.history.interval_limit(pool.object == self.run_object));
        limits.min().filter(|_| self.workload == Workload::Cycle)
    }

    fn end_interval(&mut self, device: &Device, objects: u64, _: &RunState) -> Result {
        self.intervals += 1;
        for pool in self.pools.iter_mut() {
            if let Some(value) = pool.read(&*self.counter, device) {
                pool.history.interval(value, objects)?;
            }
        }
        Ok(())
    }

    fn read_idle(&mut self, device: &Device) -> Result<bool> {
        let mut fell = false;
        for pool in self.pools.iter_mut() {
            if let Some(value) = pool.read(&*self.counter, device) {
                fell |= pool.history.idle(value);
            }
        }
        Ok(fell)
    }

    fn mark_settled(&mut self) {
        self.pools.iter_mut().for_each(|pool| pool.history.settle());
    }

    fn must_stop(&self, _: u64) -> bool {
        self.pools.iter().any(|pool| {
            let would_starve_others = self.must_leave_free() && pool.history.is_scarce();
            // Once a large loss has recurred, more intervals would only add to it.
            would_starve_others || self.is_open_ended && pool.history.has_recurred()
        })
    }

    fn assess(&self, state: &RunState) -> Assessment {
        let assessments = self
            .pools
            .iter()
            .map(|pool| pool.judge(state, self.intervals));
        assessments.fold(Assessment::Pass, Assessment::max)
    }

    fn begin_cache_fill(&mut self, state: &RunState) {
        for pool in self.pools.iter_mut() {
            pool.history
                .begin_cache_fill(pool.judge(state, self.intervals));
        }
    }

    fn read_caches(&self, device: &Device, _: u64, caches: &mut KVVec<PossibleCache>) -> Result {
        for pool in &self.pools {
            if let Some(value) = unaccounted(&*self.counter, device, pool.object) {
                PossibleCache::add_counter(caches, key(pool.object), pool.history.gauge(), value)?;
            }
        }
        Ok(())
    }

    fn merge_intervals(&mut self, merge: Merge) {
        self.intervals = merge.count(self.intervals);
        for pool in self.pools.iter_mut() {
            pool.history.merge(merge);
        }
    }

    fn rules_out_slow_leaks(&self, _: &RunState) -> bool {
        let is_covered = self.unchecked.is_empty() && self.follows_objects != Some(false);
        is_covered
            && self
                .pools
                .iter()
                .all(|pool| pool.history.gauge().is_undisturbed())
    }

    fn add_columns(&self, interval: usize, row: &mut Record) -> Result {
        let changes = self
            .pools
            .iter()
            .map(|pool| pool.history.gauge().change_after(interval));
        let is_measured = !self.pools.is_empty();
        row.set(
            "numbers",
            changes.sum::<Option<i64>>().filter(|_| is_measured),
        )
    }

    fn report_totals(&self, _: &RunSummary<'_>, run: &mut Run) -> Result {
        for (object, why) in &self.unchecked {
            run.note(format_args!(
                "{} numbers were not checked: {why}",
                object.noun()
            ))?;
        }
        if self.follows_objects == Some(false) {
            run.note(format_args!(
                "{} numbers were not checked: the driver's allocator did not count the run's \
                 objects",
                self.run_object.noun()
            ))?;
        }
        Ok(())
    }

    fn report_findings(&self, summary: &RunSummary<'_>, run: &mut Run) -> Result {
        for pool in &self.pools {
            let counter = LeakSource::Counter(key(pool.object));
            let (_, gained) = pool.history.gauge().growth();
            match pool.judge(&summary.state, self.intervals) {
                Assessment::Pass => (),
                Assessment::Fail => summary.report_leak(
                    ProvedLeak {
                        name: &format_args!("leak of {} numbers", pool.object.noun()),
                        sources: &[counter],
                        finding: pool.finding(summary)?,
                        consequence: "reloading the driver should bring the lost numbers back",
                    },
                    run,
                )?,
                _ if !pool.is_unreadable && summary.refer_to_known_leak(counter, run)? => (),
                _ if !pool.is_unreadable && summary.has_nothing_to_show(gained) => (),
                _ => run.mark_inconclusive(pool.why_inconclusive(summary)?)?,
            }
        }
        Ok(())
    }
}
