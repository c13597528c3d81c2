// SPDX-License-Identifier: GPL-2.0

//! The ICM ledger: the host memory that a driver lends to its adapter for object contexts, and the
//! firmware commands that are refused.
//!
//! Pages are shared between objects, so those of all consumers of the device are counted.

mod activity;
pub(super) mod commands;
mod findings;

use super::{
    account::Account,
    analysis::{
        drift::{AddressUsage, Drift},
        gauge::Gauge,
        schedule::MAX_INTERVALS,
        shortage::Evidence,
        Assessment, Merge, RunState,
    },
    free_numbers, BoxedLedger, Ledger, PossibleCache, RunSummary, Setup,
};
use crate::{
    drivers::{
        internals::{
            icm::{CounterUnit, IcmCounter, IcmDecoder, IcmHooks, PAGES_PER_OBJECT},
            CallHooks,
        },
        Internals,
    },
    ib::{types::Object, Device, Port},
    report::{Fraction, Record, Run},
    sys::{self, layout::Layouts, SECOND},
    trace::{Call, ReturnHandler, ReturnHooks},
    util::{error::DetailedError, page_map::ICM_PAGE},
};
use activity::{IcmActivity, Totals};
use kernel::prelude::*;

/// A run waits for round-robin numbers to wrap if that takes no longer than this.
const MAX_WRAP_WAIT: u64 = 20 * SECOND;

pub(super) fn absent(port: Port<'_>) -> Option<&'static str> {
    let device = port.device();
    match &Internals::of(device).icm {
        Some(hooks) => (hooks.absent)(device),
        None if !device.properties().has_firmware => Some("a software device has no ICM"),
        None => Some("the ICM of this driver is not known; any shows in the dma ledger"),
    }
}

/// Decodes the hooked calls of a driver, and records them.
struct IcmProbe {
    decoder: KBox<dyn IcmDecoder>,
    activity: IcmActivity,
}

impl IcmProbe {
    /// Attaches `hooks` for the device of `setup`, and records what they see in `activity`.
    #[inline(never)]
    fn attach(
        hooks: &CallHooks<dyn IcmDecoder>,
        activity: IcmActivity,
        setup: &Setup<'_>,
    ) -> Result<ReturnHooks<Self>, DetailedError> {
        let device = setup.port.device();
        let decoder = (hooks.decoder)(&Internals::of(device).locate(device, &Layouts::load()?)?)?;
        ReturnHooks::new(hooks.functions, Self { decoder, activity })
    }

    fn read(&self, counter: &IcmCounter, device: &Device) -> Result<i64> {
        self.decoder.read(counter.unit, device)?.ok_or(ENODEV)
    }
}

/// Returns a lower bound on the calls that `probe` has not recorded.
fn missed_calls(probe: &ReturnHooks<IcmProbe>, was_disarmed: bool) -> u64 {
    // Nothing counts the calls while hooks are switched off, so assume one.
    let unseen = probe.missed().max(was_disarmed.into());
    probe.activity.missed_calls().saturating_add(unseen)
}

impl ReturnHandler for IcmProbe {
    fn returned(&self, call: &Call<'_>) {
        let event = self.decoder.decode(call);
        let recorded = event.and_then(|event| self.activity.record(event, call.site));
        if recorded.is_none() {
            self.activity.record_miss();
        }
    }
}

struct IcmLedger {
    hooks: &'static IcmHooks,
    probe: ReturnHooks<IcmProbe>,
    /// The totals before the first interval.
    initial: Totals,
    /// The totals after each interval.
    readings: KVVec<Totals>,
    /// The history of the pages that the adapter holds.
    held: Gauge,
    /// The counters that the device has, each with its history.
    counters: KVec<(&'static IcmCounter, Gauge)>,
    /// Whether the numbers ledger counts QP numbers, and so is left to judge them.
    has_numbers_ledger: bool,
    drift: Drift,
    /// When the first interval began.
    started: u64,
    /// The totals when this interval began.
    totals_before: Totals,
    /// The pages in use when this interval began.
    pages_before: i64,
    /// The most pages that an interval's objects have taken.
    peak_pages: u64,
    interval_objects: u64,
    /// Whether the run should go on until round-robin QP numbers have wrapped.
    await_wrap: bool,
    was_disarmed: bool,
    has_failed_destroys: bool,
}

pub(super) fn open(setup: &Setup<'_>) -> Result<BoxedLedger, DetailedError> {
    let device = setup.port.device();
    let hooks = Internals::of(device).icm.as_ref().ok_or(ENODEV)?;
    let activity = IcmActivity::new(hooks, hooks.has_addresses, setup.scope.clone())?;
    let icm = IcmLedger {
        hooks,
        probe: IcmProbe::attach(&hooks.pages, activity, setup)?,
        initial: Totals::default(),
        readings: KVVec::new(),
        held: Gauge::new(0, PAGES_PER_OBJECT),
        counters: KVec::new(),
        has_numbers_ledger: setup.accounts.has(Account::Numbers)
            && free_numbers(device, Object::Qp).is_some(),
        drift: Drift::default(),
        started: 0,
        totals_before: Totals::default(),
        pages_before: 0,
        peak_pages: 0,
        interval_objects: setup.plan.count.max(setup.plan.interval_objects),
        await_wrap: false,
        was_disarmed: false,
        has_failed_destroys: false,
    };
    Ok(KBox::new(icm, GFP_KERNEL)?)
}

impl IcmLedger {
    fn totals(&self) -> Totals {
        self.probe.activity.totals()
    }

    fn missed_calls(&self) -> u64 {
        missed_calls(&self.probe, self.was_disarmed)
    }

    /// Returns the counters that this ledger judges.
    fn judged_counters(&self) -> impl Iterator<Item = &(&'static IcmCounter, Gauge)> {
        let counters = self.counters.iter();
        counters
            .filter(|(counter, _)| counter.unit != CounterUnit::Numbers || !self.has_numbers_ledger)
    }

    fn gauges(&mut self) -> impl Iterator<Item = &mut Gauge> {
        let counters = self.counters.iter_mut().map(|(_, gauge)| gauge);
        Iterator::chain(counters, [&mut self.held])
    }

    /// Returns the pages in use: the firmware's own count if it has one, or else those that are
    /// lent.
    fn pages_in_use(&self, device: &Device) -> Result<Option<i64>> {
        match self
            .counters
            .iter()
            .find(|(counter, _)| counter.unit == CounterUnit::Pages)
        {
            Some((counter, _)) => self.probe.read(counter, device).map(Some),
            None => Ok(self.if_visible(self.totals().held())),
        }
    }

    /// Returns a figure about pages, unless they are hidden.
    fn if_visible<T>(&self, figure: T) -> Option<T> {
        self.probe.decoder.why_hidden().is_none().then_some(figure)
    }

    /// Returns a figure about addresses, if there are any.
    fn if_addressed<T>(&self, figure: T) -> Option<T> {
        self.hooks.has_addresses.then_some(figure)
    }

    /// Tells whether round-robin numbers will soon wrap, at the pace of the intervals so far.
    fn is_wrap_near(&self) -> bool {
        let Some(numbers) = self.probe.decoder.round_robin_numbers() else {
            return false;
        };
        let intervals = numbers.div_ceil(self.interval_objects.max(1));
        let done = self.readings.len() as u64 + 1;
        let mode = sys::now().saturating_sub(self.started) / done;
        // Half of the intervals are left for judging what follows the wrap.
        intervals < MAX_INTERVALS as u64 / 2
            && intervals.saturating_sub(done).saturating_mul(mode) <= MAX_WRAP_WAIT
    }
}

impl Ledger<Device> for IcmLedger {
    /// The PD and CQ that a scenario has made by now are not part of the rounds.
    fn begin_interval(&mut self, device: &Device, _: usize) -> Result {
        let totals = self.totals();
        if self.readings.is_empty() {
            self.initial = totals;
            self.started = sys::now();
            self.held.restart(totals.held());
            for counter in self.hooks.counters {
                if let Some(initial) = self.probe.decoder.read(counter.unit, device)? {
                    let gauge = Gauge::new(initial, counter.per_object);
                    self.counters.push((counter, gauge), GFP_KERNEL)?;
                }
            }
        }
        self.totals_before = totals;
        self.pages_before = self.pages_in_use(device)?.unwrap_or(0);
        Ok(())
    }

    /// Pages that come back late make the next interval look free, so the costliest one counts.
    fn measure_cost(&mut self, device: &Device, objects: u64, cost: &mut Record) -> Result {
        let Some(now) = self.pages_in_use(device)? else {
            return cost.set("icm_bytes", None::<u64>);
        };
        let pages = now.saturating_sub(self.pages_before).max(0).unsigned_abs();
        if pages >= self.peak_pages {
            self.peak_pages = pages;
            cost.set(
                "icm_bytes",
                Fraction(pages.saturating_mul(ICM_PAGE), objects),
            )?;
        }
        Ok(())
    }

    fn add_evidence(&self, evidence: &mut Evidence) {
        let interval = self.totals().since(self.totals_before);
        evidence.firmware_refusals = Some(interval.refusals);
        // The driver allocates these pages in its own work item, where the memory ledger does not
        // look.
        if interval.failed_page_requests > 0 {
            let others = evidence.failed_allocations.unwrap_or(0);
            evidence.failed_allocations =
                Some(others.saturating_add(interval.failed_page_requests));
        }
        let unused_pages = self.probe.activity.take_doorbell_refusal();
        evidence.no_doorbell = unused_pages.is_some();
        evidence.unused_doorbell_pages = unused_pages.unwrap_or(0);
        evidence.drift = self
            .drift
            .latest_span()
            .filter(|_| self.missed_calls() == 0);
    }

    fn end_interval(&mut self, device: &Device, _: u64, _: &RunState) -> Result {
        self.was_disarmed |= !self.probe.is_armed();
        self.has_failed_destroys = device.failed_destroys().is_some();
        self.await_wrap = self.is_wrap_near();
        for (counter, gauge) in self.counters.iter_mut() {
            gauge.interval(self.probe.read(counter, device)?)?;
        }
        let totals = self.totals();
        let interval = totals.since(self.readings.last().copied().unwrap_or(self.initial));
        self.readings.push(totals, GFP_KERNEL)?;
        self.held.interval(totals.held())?;
        self.drift.interval(AddressUsage {
            addresses: interval.addresses.saturating_sub(interval.numbered),
            numbered: interval.numbered,
            pages: interval.held(),
        })
    }

    fn read_idle(&mut self, device: &Device) -> Result<bool> {
        let mut fell = false;
        for (counter, gauge) in self.counters.iter_mut() {
            fell |= gauge.idle(self.probe.read(counter, device)?);
        }
        // What comes back late belongs to the interval before.
        let totals = self.totals();
        if let Some(last) = self.readings.last_mut() {
            last.mapped = totals.mapped;
            last.unmapped = totals.unmapped;
        }
        Ok(self.held.idle(totals.held()) | fell)
    }

    fn mark_settled(&mut self) {
        self.gauges().for_each(Gauge::settle);
    }

    fn must_stop(&self, budget: u64) -> bool {
        let pages = self.held.change().max(0).unsigned_abs();
        self.missed_calls() > 0 || pages.saturating_mul(ICM_PAGE) > budget
    }

    fn assess(&self, state: &RunState) -> Assessment {
        // A refusal that was seen stands, whatever else was missed.
        let has_refusals = self.probe.activity.refused_releases().next().is_some();
        if has_refusals && state.tracked.is_none() {
            return Assessment::Fail;
        }
        if self.missed_calls() > 0 {
            return Assessment::Inconclusive;
        }
        let gauges = Iterator::chain(self.judged_counters().map(|(_, gauge)| gauge), [&self.held]);
        // Drift means something only if each interval ends with the same objects.
        let drift = match state.tracked {
            Some(_) => Assessment::Pass,
            None => self.drift.judge(state, self.await_wrap),
        };
        gauges
            .map(|gauge| gauge.judge(state))
            .fold(drift, Assessment::max)
    }

    fn begin_cache_fill(&mut self, state: &RunState) {
        for gauge in self.gauges() {
            gauge.begin_cache_fill(gauge.judge(state));
        }
    }

    fn read_caches(&self, device: &Device, _: u64, caches: &mut KVVec<PossibleCache>) -> Result {
        PossibleCache::add_counter(caches, "icm_held", &self.held, self.totals().held())?;
        for (counter, gauge) in self.judged_counters() {
            PossibleCache::add_counter(
                caches,
                counter.key,
                gauge,
                self.probe.read(counter, device)?,
            )?;
        }
        Ok(())
    }

    fn merge_intervals(&mut self, merge: Merge) {
        merge.keep_last(&mut self.readings);
        self.gauges().for_each(|gauge| gauge.merge(merge));
        self.drift.extend_warm_up();
    }

    /// ICM is mapped in pages and chunks, each of which serves many objects.
    fn rules_out_slow_leaks(&self, _: &RunState) -> bool {
        false
    }

    fn add_columns(&self, interval: usize, row: &mut Record) -> Result {
        let since = |then: Totals| self.if_visible(self.readings.get(interval)?.since(then));
        let previous = interval
            .checked_sub(1)
            .and_then(|index| self.readings.get(index));
        let in_interval = since(previous.copied().unwrap_or(self.initial));
        let in_run = since(self.initial);
        row.set("icm_mapped", in_interval.map(|totals| totals.mapped))?;
        row.set("icm_unmapped", in_interval.map(|totals| totals.unmapped))?;
        row.set("icm_held", in_run.map(|totals| totals.held()))?;
        if self.hooks.has_addresses {
            row.set("icm_fresh", in_interval.map(|totals| totals.fresh))?;
            row.set("new_addresses", in_interval.map(|totals| totals.addresses))?;
        }
        let mut counters = self.counters.iter();
        counters.try_for_each(|(counter, gauge)| row.set(counter.key, gauge.change_after(interval)))
    }

    fn report_totals(&self, summary: &RunSummary<'_>, run: &mut Run) -> Result {
        findings::report_totals(self, summary, run)
    }

    fn report_findings(&self, summary: &RunSummary<'_>, run: &mut Run) -> Result {
        findings::report_findings(self, summary, run)
    }
}
