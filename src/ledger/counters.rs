// SPDX-License-Identifier: GPL-2.0

//! The references and restrack ledgers: reference counts, and the RDMA core's counts of objects.
//!
//! Every consumer of the device moves these, so each is judged as a [`Gauge`].

mod takers;

use super::{
    account::Account,
    analysis::{gauge::Gauge, takers::has_begun_to_grow, Assessment, Merge, RunState},
    code::RdmaCode,
    gauge_report::GaugeReport,
    known_leaks::LeakSource,
    BoxedLedger, Ledger, PossibleCache, RunSummary, Setup,
};
use crate::{
    ib::{Device, Port, Reference, Resource},
    report::{Kind, Record, Run},
    sys,
    util::{
        error::DetailedError,
        text::{display, Named},
    },
};
use core::fmt;
use kernel::{prelude::*, sync::Arc};
use takers::Takers;

/// The most references that one object of another consumer is taken to hold.
const REFERENCES_PER_OBJECT: u64 = 4;

#[derive(Clone, Copy)]
enum Counter {
    Reference(Reference),
    Resource(Resource),
}

impl Counter {
    fn read(self, device: &Device, port: u32) -> Result<i64> {
        match self {
            Self::Reference(reference) => Port::new(device, port)
                .and_then(|port| port.references(reference))
                .ok_or(ENODEV),
            Self::Resource(resource) => Ok(device.count(resource).into()),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Reference(reference) => reference.name(),
            Self::Resource(resource) => resource.name(),
        }
    }

    fn what(self) -> impl fmt::Display {
        display(move |f| match self {
            Self::Reference(reference) => write!(f, "{reference} references"),
            Self::Resource(resource) => write!(f, "restrack entries of type {resource}"),
        })
    }

    fn consequence(self) -> &'static str {
        match self {
            Self::Reference(Reference::Netdev | Reference::InDevice | Reference::UpperNetdev) => {
                "the interface cannot be deleted until a reboot"
            }
            Self::Reference(Reference::NetNamespace) => {
                "the namespace cannot be freed until a reboot"
            }
            Self::Reference(Reference::Gid) => {
                "the GID entry is lost, and the core will warn when the device is removed"
            }
            Self::Reference(Reference::Module) => "the driver cannot be unloaded until a reboot",
            Self::Reference(Reference::Device) => "removing the device will hang until a reboot",
            Self::Reference(Reference::Kobject) => "the device's memory is lost until a reboot",
            Self::Resource(_) => {
                "the leaked objects may refer to this module, so it stays loaded until a reboot"
            }
        }
    }
}

/// One counter and its history.
struct TrackedCounter {
    counter: Counter,
    gauge: Gauge,
    /// Whether an earlier run has reported that it leaks.
    is_known_leak: bool,
    /// Who takes such references. Hooks slow the work down, so this waits for the counter to grow.
    takers: Option<Result<Takers, DetailedError>>,
}

impl TrackedCounter {
    /// Starts or stops counting the takers, after an interval.
    fn follow_takers(
        &mut self,
        code: &Arc<RdmaCode>,
        read: &dyn Fn() -> Result<i64>,
        state: &RunState,
    ) {
        let Counter::Reference(reference) = self.counter else {
            return;
        };
        // A run of our own ends soon after it passes, but a track can go on for days.
        if state.tracked.is_some() && self.judge(state) == Assessment::Pass {
            self.takers = None;
        } else if self.takers.is_none() && !self.is_known_leak && has_begun_to_grow(&self.gauge) {
            self.takers = Takers::attach(reference, code, read).transpose();
        }
    }

    /// Reads the counter, and with it the calls of its takers.
    fn read(&mut self, device: &Device, port: u32) -> Result<i64> {
        let value = self.counter.read(device, port)?;
        if let Some(Ok(takers)) = &mut self.takers {
            takers.read(value)?;
        }
        Ok(value)
    }

    fn judge(&self, state: &RunState) -> Assessment {
        let assessment = self.gauge.judge(state);
        if self.is_known_leak {
            state.for_known_leak(assessment, self.gauge.intervals())
        } else {
            assessment
        }
    }
}

/// Either of the two ledgers.
struct Counters {
    account: Account,
    port: u32,
    code: Arc<RdmaCode>,
    counters: KVec<TrackedCounter>,
}

pub(super) fn open_references(setup: &Setup<'_>) -> Result<BoxedLedger, DetailedError> {
    let counters = Reference::ALL.iter().copied().map(Counter::Reference);
    open(setup, Account::References, counters, REFERENCES_PER_OBJECT)
}

pub(super) fn open_restrack(setup: &Setup<'_>) -> Result<BoxedLedger, DetailedError> {
    // The growth of other consumers is taken from these very counts, so it cannot excuse them.
    let counters = Resource::ALL.iter().copied().map(Counter::Resource);
    open(setup, Account::Restrack, counters, 0)
}

fn open(
    setup: &Setup<'_>,
    account: Account,
    counters: impl Iterator<Item = Counter>,
    per_foreign_object: u64,
) -> Result<BoxedLedger, DetailedError> {
    let mut ledger = Counters {
        account,
        port: setup.port.number(),
        code: setup.scope.code.clone(),
        counters: KVec::new(),
    };
    for counter in counters {
        // Not every port has every counter.
        if let Ok(initial) = counter.read(setup.port.device(), ledger.port) {
            let tracked = TrackedCounter {
                counter,
                gauge: Gauge::new(initial, per_foreign_object),
                is_known_leak: setup.known_leaks.has(LeakSource::Counter(counter.name())),
                takers: None,
            };
            ledger.counters.push(tracked, GFP_KERNEL)?;
        }
    }
    Ok(KBox::new(ledger, GFP_KERNEL)?)
}

impl Ledger<Device> for Counters {
    fn begin_interval(&mut self, device: &Device, index: usize) -> Result {
        // The PD and CQ that the work has set up since the ledger was opened are not growth.
        if index == 0 {
            for TrackedCounter { counter, gauge, .. } in self.counters.iter_mut() {
                gauge.restart(counter.read(device, self.port)?);
            }
        }
        Ok(())
    }

    fn end_interval(&mut self, device: &Device, _: u64, state: &RunState) -> Result {
        for tracked in self.counters.iter_mut() {
            let value = tracked.read(device, self.port)?;
            tracked.gauge.interval(value)?;
        }
        // This can be slow, so it comes after all the readings.
        for tracked in self.counters.iter_mut() {
            let counter = tracked.counter;
            tracked.follow_takers(&self.code, &|| counter.read(device, self.port), state);
        }
        Ok(())
    }

    fn read_idle(&mut self, device: &Device) -> Result<bool> {
        let mut has_fallen = false;
        for tracked in self.counters.iter_mut() {
            let value = tracked.read(device, self.port)?;
            has_fallen |= tracked.gauge.idle(value);
        }
        Ok(has_fallen)
    }

    fn mark_settled(&mut self) {
        for tracked in self.counters.iter_mut() {
            tracked.gauge.settle();
        }
    }

    fn assess(&self, state: &RunState) -> Assessment {
        let assessments = self.counters.iter().map(|tracked| tracked.judge(state));
        assessments.fold(Assessment::Pass, Assessment::max)
    }

    fn sees_leaked_objects(&self, state: &RunState) -> bool {
        self.account == Account::Restrack && self.assess(state) >= Assessment::NeedFill
    }

    fn begin_cache_fill(&mut self, state: &RunState) {
        for tracked in self.counters.iter_mut() {
            tracked.gauge.begin_cache_fill(tracked.judge(state));
        }
    }

    fn read_caches(&self, device: &Device, _: u64, caches: &mut KVVec<PossibleCache>) -> Result {
        for TrackedCounter { counter, gauge, .. } in &self.counters {
            let value = counter.read(device, self.port)?;
            PossibleCache::add_counter(caches, counter.name(), gauge, value)?;
        }
        Ok(())
    }

    fn merge_intervals(&mut self, merge: Merge) {
        for tracked in self.counters.iter_mut() {
            tracked.gauge.merge(merge);
        }
    }

    fn held(&self, source: LeakSource) -> Option<u64> {
        let mut counters = self.counters.iter();
        let tracked =
            counters.find(|tracked| source == LeakSource::Counter(tracked.counter.name()))?;
        Some(tracked.gauge.change().max(0).unsigned_abs())
    }

    fn rules_out_slow_leaks(&self, _: &RunState) -> bool {
        let mut gauges = self.counters.iter().map(|tracked| &tracked.gauge);
        gauges.all(Gauge::is_undisturbed)
    }

    fn add_columns(&self, index: usize, row: &mut Record) -> Result {
        let gauges = self.counters.iter().map(|tracked| &tracked.gauge);
        let change: Option<i64> = gauges.map(|gauge| gauge.change_after(index)).sum();
        row.set(self.account.name(), change)
    }

    fn report_findings(&self, summary: &RunSummary<'_>, run: &mut Run) -> Result {
        for tracked in &self.counters {
            let TrackedCounter { counter, gauge, .. } = tracked;
            let report = GaugeReport {
                kind: Kind::Reference,
                key: counter.name(),
                what: &counter.what(),
                consequence: counter.consequence(),
            };
            report.record_with(gauge, summary, run, &|| {
                let mut finding = report.finding(gauge, summary)?;
                match &tracked.takers {
                    Some(Ok(takers)) => takers.describe(&mut finding)?,
                    Some(Err(error)) => finding
                        .summary
                        .push(format_args!("; their takers were not counted: {error}"))?,
                    None => (),
                }
                Ok(finding)
            })?;
            // A leaked restrack entry points at the name of this module, as its owner.
            if self.account == Account::Restrack
                && tracked.judge(&summary.state) == Assessment::Fail
            {
                sys::pin_module();
            }
        }
        Ok(())
    }
}
