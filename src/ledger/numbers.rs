// SPDX-License-Identifier: GPL-2.0

//! Object numbers. A driver that loses them loses no memory, and works until it has none left.

mod firmware;
mod host;

pub(crate) use host::free_numbers;

use super::{
    analysis::{numbers::Numbers, Assessment, RunState},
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

/// The sorts of object that can have a number.
const NUMBERED: [Object; 6] = [
    Object::Pd,
    Object::Cq,
    Object::Qp,
    Object::Srq,
    Object::Mr,
    Object::Ah,
];

const UNKNOWN: &str = "the driver's allocator is not known, or is in its firmware";

/// What can be told of the numbers of one sort.
#[derive(Clone, Copy)]
enum Coverage<'a> {
    Counted,
    /// Objects of the sort have none.
    Unnumbered,
    /// Nothing, for this reason.
    Unknown(&'a str),
}

/// How many numbers there are of one sort.
#[derive(Clone, Copy)]
struct Supply {
    free: u64,
    capacity: u64,
}

/// A way to count the numbers that are taken.
trait NumberCounter: Send {
    fn coverage(&self, sort: Object) -> Coverage<'_>;

    /// Returns the supply as it is now, if the device has a limit.
    fn supply(&self, device: &Device, sort: Object) -> Option<Supply>;

    /// Counts those that are taken, from any origin. Returns `None` if the count has been lost.
    fn taken(&self, sort: Object) -> Option<i64>;

    /// Returns how many of those belong to objects that are known to exist.
    fn in_use(&self, _device: &Device, _sort: Object) -> i64 {
        0
    }
}

/// The numbers of one sort.
struct Pool {
    sort: Object,
    numbers: Numbers,
    supply: Option<Supply>,
    /// Whether an earlier run of the command had proved a loss.
    was_proved: bool,
    is_unreadable: bool,
}

/// Returns the name of the numbers of `sort` in a report.
fn key(sort: Object) -> &'static str {
    match sort {
        Object::Pd => "pd_numbers",
        Object::Cq => "cq_numbers",
        Object::Qp => "qp_numbers",
        Object::Srq => "srq_numbers",
        Object::Mr => "mr_numbers",
        _ => "ah_numbers",
    }
}

struct Pools {
    source: KBox<dyn NumberCounter>,
    pools: KVec<Pool>,
    /// The sorts that the run creates and whose numbers cannot be checked, with the reasons.
    unchecked: KVec<(Object, Text)>,
    known_leaks: KnownLeaks,
    workload: Workload,
    object: Object,
    is_open_ended: bool,
    /// What was taken for the run's sort when this interval began.
    began: Option<i64>,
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

/// Returns the sorts that a run of `object` is about.
fn sorts(device: &Device, object: Object) -> impl Iterator<Item = Object> + '_ {
    NUMBERED.into_iter().filter(move |&sort| match object {
        Object::All => device.most(sort).is_some(),
        Object::Conn => sort == Object::Qp,
        _ => sort == object,
    })
}

pub(super) fn open(setup: &Setup<'_>) -> Result<BoxedLedger, DetailedError> {
    let device = setup.port.device();
    let source = match &Internals::of(device).numbers {
        Some(NumberSource::Firmware(hooks)) => firmware::open(hooks, setup)?,
        _ => host::open(device)?,
    };
    let mut unchecked = KVec::new();
    for sort in sorts(device, setup.plan.object) {
        if let Coverage::Unknown(why) = source.coverage(sort) {
            unchecked.push((sort, Text::of(why)?), GFP_KERNEL)?;
        }
    }
    let mut pools = Pools {
        source,
        pools: KVec::new(),
        unchecked,
        known_leaks: setup.known_leaks.clone(),
        workload: setup.plan.workload,
        object: setup.plan.object,
        is_open_ended: setup.plan.rounds.is_none(),
        began: None,
        follows_objects: None,
        intervals: 0,
    };
    // The length of the first interval is chosen before it begins, and depends on what is free.
    pools.restart(device)?;
    Ok(KBox::new(pools, GFP_KERNEL)?)
}

/// Counts the numbers of `sort` that are taken and that no object accounts for.
fn surplus(source: &dyn NumberCounter, device: &Device, sort: Object) -> Option<i64> {
    Some(
        source
            .taken(sort)?
            .saturating_sub(source.in_use(device, sort)),
    )
}

impl Pool {
    /// Takes a reading, unless one has failed.
    fn read(&mut self, source: &dyn NumberCounter, device: &Device) -> Option<i64> {
        let value = surplus(source, device, self.sort).filter(|_| !self.is_unreadable);
        self.is_unreadable = value.is_none();
        value
    }

    fn judge(&self, state: &RunState, intervals: usize) -> Assessment {
        if self.is_unreadable {
            Assessment::Inconclusive
        } else if self.was_proved {
            state.for_known_leak(self.numbers.judge(state), intervals)
        } else {
            self.numbers.judge(state)
        }
    }

    fn finding(&self, summary: &RunSummary<'_>) -> Result<Finding> {
        let (since, growth) = self.numbers.gauge().growth();
        let (objects, rounds) = summary.work(since + 1..summary.intervals.len());
        let per_object = Fraction(growth, objects);
        let per_round = Fraction(growth, rounds);
        let lost = self.numbers.lost();
        let finding = Finding::new(
            Kind::Numbers,
            format_args!(
                "{} numbers are never given back: {per_object} per {}, {per_round} per round, \
                 {lost} in this run",
                self.sort.noun(),
                summary.noun(),
            ),
        )?;
        Ok(finding.with_facts(record! {
            "counter": key(self.sort),
            "per_object": per_object,
            "per_round": per_round,
            "lost": lost,
            "free_before": self.supply.map(|supply| supply.free),
        }?))
    }

    /// Says why the numbers are neither cleared nor accused.
    fn mark_inconclusive(&self, summary: &RunSummary<'_>) -> Result<Text> {
        let (noun, lost) = (self.sort.noun(), self.numbers.lost());
        if self.is_unreadable {
            return text!("events were lost: the count of {noun} numbers could not be followed");
        }
        let others_could_explain = self.numbers.others_could_explain(&summary.state);
        let why = if self.numbers.is_scarce() && !others_could_explain {
            "more rounds could use up those of other consumers; a smaller count= would tell"
        } else {
            let unproved = summary.why_unproved(|state| self.numbers.judge(state));
            unproved.unwrap_or(summary.why_undecided(others_could_explain))
        };
        text!("{lost} {noun} numbers did not come back, but {why}")
    }
}

impl Pools {
    /// Starts a history for each sort that can be counted.
    fn restart(&mut self, device: &Device) -> Result {
        self.pools.clear();
        let source = &*self.source;
        for sort in NUMBERED {
            if !matches!(source.coverage(sort), Coverage::Counted) {
                continue;
            }
            let initial = surplus(source, device, sort);
            let supply = source.supply(device, sort);
            let (free, capacity) = supply.map_or((u64::MAX, u64::MAX), |supply| {
                (supply.free, supply.capacity)
            });
            let pool = Pool {
                sort,
                numbers: Numbers::new(initial.unwrap_or(0), free, capacity),
                supply,
                was_proved: self.known_leaks.has(LeakSource::Counter(key(sort))),
                is_unreadable: initial.is_none(),
            };
            self.pools.push(pool, GFP_KERNEL)?;
        }
        Ok(())
    }

    /// Tells whether the run has to leave numbers for others. One that fills the device has consent.
    fn must_spare(&self) -> bool {
        self.workload != Workload::Exhaustion
    }
}

impl Ledger<Device> for Pools {
    /// The PD and CQ that a scenario has made by now are not part of the rounds.
    fn begin_interval(&mut self, device: &Device, interval: usize) -> Result {
        self.began = self.source.taken(self.object);
        if interval == 0 {
            self.restart(device)?;
        }
        Ok(())
    }

    /// A member can keep its name and change its meaning, so check that it counts our objects.
    fn measure_cost(&mut self, _: &Device, objects: u64, _: &mut Record) -> Result {
        let is_counted = self.pools.iter().any(|pool| pool.sort == self.object);
        let readings = self.source.taken(self.object).zip(self.began);
        if let Some((now, before)) = readings.filter(|_| is_counted) {
            let rise = now.saturating_sub(before).max(0).unsigned_abs();
            *self.follows_objects.get_or_insert(false) |= rise >= objects.div_ceil(2);
        }
        Ok(())
    }

    fn max_interval_objects(&self) -> Option<u64> {
        let limits = self
            .pools
            .iter()
            .filter_map(|pool| pool.numbers.interval_limit(pool.sort == self.object));
        limits.min().filter(|_| self.workload == Workload::Cycle)
    }

    fn end_interval(&mut self, device: &Device, objects: u64, _: &RunState) -> Result {
        self.intervals += 1;
        for pool in self.pools.iter_mut() {
            if let Some(value) = pool.read(&*self.source, device) {
                pool.numbers.interval(value, objects)?;
            }
        }
        Ok(())
    }

    fn read_idle(&mut self, device: &Device) -> Result<bool> {
        let mut fell = false;
        for pool in self.pools.iter_mut() {
            if let Some(value) = pool.read(&*self.source, device) {
                fell |= pool.numbers.idle(value);
            }
        }
        Ok(fell)
    }

    fn mark_settled(&mut self) {
        self.pools.iter_mut().for_each(|pool| pool.numbers.settle());
    }

    fn must_stop(&self, _: u64) -> bool {
        self.pools.iter().any(|pool| {
            self.must_spare() && pool.numbers.is_scarce()
                || self.is_open_ended && pool.numbers.has_recurred()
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
            pool.numbers
                .begin_cache_fill(pool.judge(state, self.intervals));
        }
    }

    fn read_caches(&self, device: &Device, _: u64, caches: &mut KVVec<PossibleCache>) -> Result {
        for pool in &self.pools {
            if let Some(value) = surplus(&*self.source, device, pool.sort) {
                PossibleCache::add_counter(caches, key(pool.sort), pool.numbers.gauge(), value)?;
            }
        }
        Ok(())
    }

    fn extend_warm_up(&mut self) {
        self.intervals = self.intervals.min(1);
        for pool in self.pools.iter_mut() {
            pool.numbers.extend_warm_up();
        }
    }

    fn rules_out_slow_leaks(&self, _: &RunState) -> bool {
        let is_covered = self.unchecked.is_empty() && self.follows_objects != Some(false);
        is_covered
            && self
                .pools
                .iter()
                .all(|pool| pool.numbers.gauge().is_undisturbed())
    }

    fn add_columns(&self, interval: usize, row: &mut Record) -> Result {
        let changes = self
            .pools
            .iter()
            .map(|pool| pool.numbers.gauge().change_after(interval));
        let is_measured = !self.pools.is_empty();
        row.set(
            "numbers",
            changes.sum::<Option<i64>>().filter(|_| is_measured),
        )
    }

    fn report_totals(&self, _: &RunSummary<'_>, run: &mut Run) -> Result {
        for (sort, why) in &self.unchecked {
            run.note(format_args!(
                "{} numbers were not checked: {why}",
                sort.noun()
            ))?;
        }
        if self.follows_objects == Some(false) {
            run.note(format_args!(
                "{} numbers were not checked: the driver's allocator did not count the run's objects",
                self.object.noun()
            ))?;
        }
        Ok(())
    }

    fn report_findings(&self, summary: &RunSummary<'_>, run: &mut Run) -> Result {
        for pool in &self.pools {
            let source = LeakSource::Counter(key(pool.sort));
            match pool.judge(&summary.state, self.intervals) {
                Assessment::Pass => (),
                Assessment::Fail => summary.report_leak(
                    ProvedLeak {
                        name: &format_args!("leak of {} numbers", pool.sort.noun()),
                        sources: &[source],
                        finding: pool.finding(summary)?,
                        consequence: "reloading the driver should bring the lost numbers back",
                    },
                    run,
                )?,
                _ if !pool.is_unreadable && summary.refer_to_known_leak(source, run)? => (),
                _ => run.mark_inconclusive(pool.mark_inconclusive(summary)?)?,
            }
        }
        Ok(())
    }
}
