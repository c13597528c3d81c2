// SPDX-License-Identifier: GPL-2.0

//! ICM: host memory that the driver lends to the adapter, and the firmware commands that fail.
//!
//! Pages are shared between objects, so those of all consumers of the device are counted.

mod activity;
pub(super) mod commands;
mod findings;
mod hcr;
mod mlx4;
mod mlx5;
mod mthca;
mod tables;

use super::{
    account::Account,
    analysis::{
        drift::{Drift, Movement},
        gauge::Gauge,
        schedule::MAX_INTERVALS,
        shortage::Evidence,
        Assessment, RunState,
    },
    free_numbers, BoxedLedger, Ledger, PossibleCache, RunSummary, Setup,
};
use crate::{
    ib::{types::Object, Device, Port},
    report::{Fraction, Record, Run},
    sys::{self, layout::Layouts, SECOND},
    trace::{Call, Function, ReturnHandler, ReturnHooks},
    util::{error::DetailedError, page_map::ICM_PAGE},
};
use activity::{Activity, Totals};
use kernel::prelude::*;

/// The most pages that one object of another consumer is taken to hold: a chunk in each of eight
/// tables.
const PAGES_PER_OBJECT: u64 = 8 * 64;
/// A run waits for round-robin numbers to wrap if that is no further off than this.
const CHEAP_WRAP: u64 = 20 * SECOND;

/// What is known of one driver's ways with ICM.
trait Driver: Send + Sync {
    /// Records in `activity` what `call` did for our device. Returns `None` if that cannot be read.
    ///
    /// This runs in a probe.
    fn returned(&self, call: &Call<'_>, activity: &Activity) -> Option<()>;

    /// Says why the pages cannot be seen from here, if that is so.
    fn hidden(&self) -> Option<&'static str> {
        None
    }

    /// Reads one of [`Family::meters`], if this device has it. This may sleep.
    fn meter(&self, _counts: Counts, _device: &Device) -> Result<Option<i64>> {
        Ok(None)
    }

    /// Returns how many object numbers there are, if they are handed out round-robin.
    fn numbers(&self) -> Option<u64> {
        None
    }
}

/// What a meter counts.
#[derive(Clone, Copy, PartialEq)]
enum Counts {
    /// The pages, more finely than by what is lent.
    Pages,
    /// What occupies the pages.
    Entries,
    /// The object numbers that decide the addresses.
    Numbers,
}

/// A counter that a driver offers besides the pages.
struct Meter {
    /// Its name in the report.
    key: &'static str,
    /// What it counts, for a person.
    what: &'static str,
    counts: Counts,
    /// The most that one object of another consumer is taken to add.
    per_object: u64,
}

type Open = fn(&Device, &Layouts) -> Result<KBox<dyn Driver>, DetailedError>;

/// A row of the driver table.
struct Family {
    /// The module that registers the RDMA device.
    module: &'static str,
    /// Says why a device has no ICM to observe, if that is so.
    absent: fn(&Device) -> Option<&'static str>,
    open: Open,
    functions: &'static [Function],
    /// Like `open` and `functions`, for the firmware's refusals alone.
    open_commands: Open,
    command: &'static [Function],
    /// The opcodes and names of the commands with which the driver takes something back.
    releases: &'static [(u16, &'static str)],
    /// Whether the driver chooses ICM addresses, and not the firmware.
    has_addresses: bool,
    meters: &'static [Meter],
}

const FAMILIES: &[&Family] = &[&mthca::FAMILY, &mlx4::FAMILY, &mlx5::FAMILY];

const VIRTUAL_FUNCTION: &str = "the ICM of a virtual function is lent by its physical function";

fn family(device: &Device) -> Option<&'static Family> {
    FAMILIES
        .iter()
        .copied()
        .find(|it| device.is_run_by(it.module))
}

pub(super) fn absent(port: Port<'_>) -> Option<&'static str> {
    let device = port.device();
    match family(device) {
        Some(family) => (family.absent)(device),
        None if !device.properties().has_firmware => Some("a software device has no ICM"),
        None => Some("the ICM of this driver is not known; any shows in the dma ledger"),
    }
}

struct Probe {
    driver: KBox<dyn Driver>,
    activity: Activity,
}

impl Probe {
    fn read(&self, meter: &Meter, device: &Device) -> Result<i64> {
        self.driver.meter(meter.counts, device)?.ok_or(ENODEV)
    }
}

/// Returns how many calls `probe` has failed to account for, at the least.
fn missed_calls(probe: &ReturnHooks<Probe>, was_disarmed: bool) -> u64 {
    let unseen = probe.missed().max(was_disarmed.into());
    probe.activity.lost().saturating_add(unseen)
}

impl ReturnHandler for Probe {
    fn returned(&self, call: &Call<'_>) {
        if self.driver.returned(call, &self.activity).is_none() {
            self.activity.lose();
        }
    }
}

struct Icm {
    family: &'static Family,
    probe: ReturnHooks<Probe>,
    /// The totals before the first interval, and after each.
    readings: KVVec<Totals>,
    held: Gauge,
    /// The meters that the device has, each with its history.
    meters: KVec<(&'static Meter, Gauge)>,
    /// Whether the ledger of numbers counts those of QPs, and so is left to judge them.
    has_numbers_ledger: bool,
    drift: Drift,
    /// When the first interval began.
    started: u64,
    /// The totals and the pages in use when this interval began.
    began: (Totals, i64),
    /// The most pages that an interval's objects have taken.
    peak: u64,
    interval_objects: u64,
    await_wrap: bool,
    was_disarmed: bool,
    verbs_failed: bool,
}

pub(super) fn open(setup: &Setup<'_>) -> Result<BoxedLedger, DetailedError> {
    let device = setup.port.device();
    let family = family(device).ok_or(ENODEV)?;
    let probe = Probe {
        driver: (family.open)(device, &Layouts::load()?)?,
        activity: Activity::new(family, family.has_addresses, setup.scope.clone())?,
    };
    let icm = Icm {
        family,
        probe: ReturnHooks::new(family.functions, probe)?,
        readings: KVVec::new(),
        held: Gauge::new(0, PAGES_PER_OBJECT),
        meters: KVec::new(),
        has_numbers_ledger: setup.accounts.has(Account::Numbers)
            && free_numbers(device, Object::Qp).is_some(),
        drift: Drift::default(),
        started: 0,
        began: Default::default(),
        peak: 0,
        interval_objects: setup.plan.count.max(setup.plan.interval_objects),
        await_wrap: false,
        was_disarmed: false,
        verbs_failed: false,
    };
    Ok(KBox::new(icm, GFP_KERNEL)?)
}

impl Icm {
    fn totals(&self) -> Totals {
        self.probe.activity.totals()
    }

    fn lost(&self) -> u64 {
        missed_calls(&self.probe, self.was_disarmed)
    }

    /// Returns the meters that this ledger judges.
    fn judged(&self) -> impl Iterator<Item = &(&'static Meter, Gauge)> {
        let meters = self.meters.iter();
        meters.filter(|(meter, _)| meter.counts != Counts::Numbers || !self.has_numbers_ledger)
    }

    fn gauges(&mut self) -> impl Iterator<Item = &mut Gauge> {
        let meters = self.meters.iter_mut().map(|(_, gauge)| gauge);
        Iterator::chain(meters, [&mut self.held])
    }

    /// Returns the finest measure there is of the pages in use.
    fn in_use(&self, device: &Device) -> Result<Option<i64>> {
        match self
            .meters
            .iter()
            .find(|(meter, _)| meter.counts == Counts::Pages)
        {
            Some((meter, _)) => self.probe.read(meter, device).map(Some),
            None => Ok(self.seen(self.totals().held())),
        }
    }

    /// Returns a figure about pages, unless they are hidden.
    fn seen<T>(&self, figure: T) -> Option<T> {
        self.probe.driver.hidden().is_none().then_some(figure)
    }

    /// Returns a figure about addresses, if there are any.
    fn addressed<T>(&self, figure: T) -> Option<T> {
        self.family.has_addresses.then_some(figure)
    }

    /// Tells whether round-robin numbers will soon wrap, at the pace of the intervals so far.
    fn is_wrap_near(&self) -> bool {
        let intervals = self.probe.driver.numbers();
        let intervals = intervals.map_or(u64::MAX, |it| it.div_ceil(self.interval_objects.max(1)));
        let done = self.readings.len().max(1) as u64;
        let pace = sys::now().saturating_sub(self.started) / done;
        intervals < MAX_INTERVALS as u64 / 2
            && intervals.saturating_sub(done).saturating_mul(pace) <= CHEAP_WRAP
    }
}

impl Ledger<Device> for Icm {
    /// The PD and CQ that a scenario has made by now are not part of the rounds.
    fn begin_interval(&mut self, device: &Device, _: usize) -> Result {
        let totals = self.totals();
        if self.readings.is_empty() {
            self.readings.push(totals, GFP_KERNEL)?;
            self.started = sys::now();
            self.held.restart(totals.held());
            for meter in self.family.meters {
                if let Some(initial) = self.probe.driver.meter(meter.counts, device)? {
                    let gauge = Gauge::new(initial, meter.per_object);
                    self.meters.push((meter, gauge), GFP_KERNEL)?;
                }
            }
        }
        self.began = (totals, self.in_use(device)?.unwrap_or(0));
        Ok(())
    }

    /// Pages that come back late make the next interval look free, so the dearest interval counts.
    fn measure_cost(&mut self, device: &Device, objects: u64, cost: &mut Record) -> Result {
        let Some(now) = self.in_use(device)? else {
            return cost.set("icm_bytes", None::<u64>);
        };
        let pages = now.saturating_sub(self.began.1).max(0).unsigned_abs();
        if pages >= self.peak {
            self.peak = pages;
            cost.set(
                "icm_bytes",
                Fraction(pages.saturating_mul(ICM_PAGE), objects),
            )?;
        }
        Ok(())
    }

    fn add_evidence(&self, evidence: &mut Evidence) {
        let interval = self.totals().since(self.began.0);
        evidence.firmware_refusals = Some(interval.refusals);
        if interval.unfunded > 0 {
            let others = evidence.failed_allocations.unwrap_or(0);
            evidence.failed_allocations = Some(others.saturating_add(interval.unfunded));
        }
        evidence.drift = self.drift.streak().filter(|_| self.lost() == 0);
    }

    fn end_interval(&mut self, device: &Device, _: u64, _: &RunState) -> Result {
        self.was_disarmed |= !self.probe.is_armed();
        self.verbs_failed = device.failed_destroys().is_some();
        self.await_wrap = self.is_wrap_near();
        for (meter, gauge) in self.meters.iter_mut() {
            gauge.interval(self.probe.read(meter, device)?)?;
        }
        let totals = self.totals();
        let interval = totals.since(self.readings.last().copied().unwrap_or_default());
        self.readings.push(totals, GFP_KERNEL)?;
        self.held.interval(totals.held())?;
        self.drift.interval(Movement {
            addresses: interval.addresses.saturating_sub(interval.numbered),
            numbered: interval.numbered,
            pages: interval.held(),
        })
    }

    fn read_idle(&mut self, device: &Device) -> Result<bool> {
        let mut fell = false;
        for (meter, gauge) in self.meters.iter_mut() {
            fell |= gauge.idle(self.probe.read(meter, device)?);
        }
        // What comes back late belongs to the interval before.
        let totals = self.totals();
        if let [_, .., last] = &mut *self.readings {
            (last.mapped, last.unmapped) = (totals.mapped, totals.unmapped);
        }
        Ok(self.held.idle(totals.held()) | fell)
    }

    fn mark_settled(&mut self) {
        self.gauges().for_each(Gauge::settle);
    }

    fn must_stop(&self, budget: u64) -> bool {
        let pages = self.held.change().max(0).unsigned_abs();
        self.lost() > 0 || pages.saturating_mul(ICM_PAGE) > budget
    }

    fn assess(&self, state: &RunState) -> Assessment {
        if self.probe.activity.refused_releases().next().is_some() {
            return Assessment::Fail;
        }
        if self.lost() > 0 {
            return Assessment::Inconclusive;
        }
        let gauges = Iterator::chain(self.judged().map(|(_, gauge)| gauge), [&self.held]);
        let drift = self.drift.judge(state, self.await_wrap);
        gauges
            .map(|it| it.judge(state))
            .fold(drift, Assessment::max)
    }

    fn begin_cache_fill(&mut self, state: &RunState) {
        for gauge in self.gauges() {
            gauge.begin_cache_fill(gauge.judge(state));
        }
    }

    fn read_caches(&self, device: &Device, _: u64, caches: &mut KVVec<PossibleCache>) -> Result {
        PossibleCache::add_counter(caches, "icm_held", &self.held, self.totals().held())?;
        for (meter, gauge) in self.judged() {
            PossibleCache::add_counter(caches, meter.key, gauge, self.probe.read(meter, device)?)?;
        }
        Ok(())
    }

    fn extend_warm_up(&mut self) {
        if let [_, after_warm_up, .., latest] = &mut *self.readings {
            *after_warm_up = *latest;
        }
        self.readings.truncate(2);
        self.gauges().for_each(Gauge::extend_warm_up);
        self.drift.extend_warm_up();
    }

    /// ICM is mapped in pages and chunks, each of which serves many objects.
    fn rules_out_slow_leaks(&self, _: &RunState) -> bool {
        false
    }

    fn add_columns(&self, interval: usize, row: &mut Record) -> Result {
        let since = |index: usize| {
            let (now, then) = self
                .readings
                .get(interval + 1)
                .zip(self.readings.get(index))?;
            self.seen(now.since(*then))
        };
        let (own, all) = (since(interval), since(0));
        row.set("icm_mapped", own.map(|it| it.mapped))?;
        row.set("icm_unmapped", own.map(|it| it.unmapped))?;
        row.set("icm_held", all.map(|it| it.held()))?;
        if self.family.has_addresses {
            row.set("icm_fresh", own.map(|it| it.fresh))?;
            row.set("new_addresses", own.map(|it| it.addresses))?;
        }
        let mut meters = self.meters.iter();
        meters.try_for_each(|(meter, gauge)| row.set(meter.key, gauge.change_after(interval)))
    }

    fn report_totals(&self, summary: &RunSummary<'_>, run: &mut Run) -> Result {
        findings::summarise(self, summary, run)
    }

    fn report_findings(&self, summary: &RunSummary<'_>, run: &mut Run) -> Result {
        findings::conclude(self, summary, run)
    }
}
