// SPDX-License-Identifier: GPL-2.0

//! Reference counts and the core's counts of objects, which every consumer of the device moves.

use super::{
    analysis::{fill::Suspects, gauge::Gauge, Assessment, Stage},
    growth::Subject,
    known_leaks::{KnownLeaks, LeakSource, PROVED},
    Ledger, RunSummary, Setup,
};
use crate::{
    ib::{Port, Reference, Resource},
    report::{Kind, Record, Run},
    sys,
    util::{
        error::DetailedError,
        text::{display, Named},
    },
};
use core::fmt;
use kernel::prelude::*;

/// The most references that one object of another consumer is taken to hold.
const REFERENCES_PER_OBJECT: u64 = 4;

#[derive(Clone, Copy)]
enum Counter {
    Reference(Reference),
    Resource(Resource),
}

impl Counter {
    fn read(self, port: Port<'_>) -> Option<i64> {
        match self {
            Self::Reference(reference) => port.references(reference),
            Self::Resource(resource) => Some(port.device().count(resource).into()),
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

struct Counters {
    column: &'static str,
    gauges: KVec<(Counter, Gauge)>,
    known_leaks: KnownLeaks,
    /// The counters that had been proved to leak when the run began.
    proved: KVec<&'static str>,
    intervals: usize,
}

pub(super) fn open_references(setup: &Setup<'_>) -> Result<KBox<dyn Ledger>, DetailedError> {
    let counters = Reference::ALL.iter().copied().map(Counter::Reference);
    open(setup, "references", counters, REFERENCES_PER_OBJECT)
}

pub(super) fn open_restrack(setup: &Setup<'_>) -> Result<KBox<dyn Ledger>, DetailedError> {
    // The growth of other consumers is taken from these very counts, so it cannot excuse them.
    let counters = Resource::ALL.iter().copied().map(Counter::Resource);
    open(setup, "restrack", counters, 0)
}

fn open(
    setup: &Setup<'_>,
    column: &'static str,
    counters: impl Iterator<Item = Counter>,
    per_object: u64,
) -> Result<KBox<dyn Ledger>, DetailedError> {
    let mut counts = Counters {
        column,
        gauges: KVec::new(),
        known_leaks: setup.known_leaks.clone(),
        proved: KVec::new(),
        intervals: 0,
    };
    for counter in counters {
        if let Some(initial) = counter.read(setup.port) {
            let gauge = Gauge::new(initial, per_object);
            counts.gauges.push((counter, gauge), GFP_KERNEL)?;
        }
        if setup.known_leaks.has(LeakSource::Counter(counter.name())) {
            counts.proved.push(counter.name(), GFP_KERNEL)?;
        }
    }
    Ok(KBox::new(counts, GFP_KERNEL)?)
}

impl Counters {
    fn judge(&self, counter: Counter, gauge: &Gauge, stage: &Stage) -> Assessment {
        match self.proved.contains(&counter.name()) {
            true => stage.given_proof(gauge.judge(stage), self.intervals),
            false => gauge.judge(stage),
        }
    }
}

impl Ledger for Counters {
    /// The PD and CQ that a scenario has made by now are not part of the rounds.
    fn begin(&mut self, port: Port<'_>, interval: usize) -> Result {
        for (counter, gauge) in self.gauges.iter_mut().filter(|_| interval == 0) {
            gauge.restart(counter.read(port).ok_or(ENODEV)?);
        }
        Ok(())
    }

    fn interval(&mut self, port: Port<'_>, _: &Stage) -> Result {
        self.intervals += 1;
        let mut gauges = self.gauges.iter_mut();
        gauges.try_for_each(|(counter, gauge)| gauge.interval(counter.read(port).ok_or(ENODEV)?))
    }

    fn idle(&mut self, port: Port<'_>) -> Result<bool> {
        let mut fell = false;
        for (counter, gauge) in self.gauges.iter_mut() {
            fell |= gauge.idle(counter.read(port).ok_or(ENODEV)?);
        }
        Ok(fell)
    }

    fn settle(&mut self) {
        self.gauges.iter_mut().for_each(|(_, gauge)| gauge.settle());
    }

    fn assessment(&self, stage: &Stage) -> Assessment {
        let standings = self
            .gauges
            .iter()
            .map(|(counter, gauge)| self.judge(*counter, gauge, stage));
        standings.fold(Assessment::Pass, Assessment::max)
    }

    fn mark_suspects(&mut self, stage: &Stage) {
        for (counter, gauge) in self.gauges.iter_mut() {
            if !self.proved.contains(&counter.name()) {
                gauge.mark(gauge.judge(stage));
            }
        }
    }

    fn read_suspects(&self, port: Port<'_>, _: u64, suspects: &mut Suspects) -> Result {
        for (counter, gauge) in &self.gauges {
            gauge.add_to(suspects, counter.read(port).ok_or(ENODEV)?);
        }
        Ok(())
    }

    fn extend_warm_up(&mut self) {
        self.intervals = self.intervals.min(1);
        for (_, gauge) in self.gauges.iter_mut() {
            gauge.extend_warm_up();
        }
    }

    fn is_exact(&self, _: &Stage) -> bool {
        self.gauges.iter().all(|(_, gauge)| gauge.is_exact())
    }

    fn row(&self, interval: usize, row: &mut Record) -> Result {
        let changes = self.gauges.iter().map(|(_, it)| it.change_after(interval));
        row.set(self.column, changes.sum::<Option<i64>>())
    }

    fn conclude(&self, summary: &RunSummary<'_>, run: &mut Run) -> Result {
        for (counter, gauge) in &self.gauges {
            let assessment = self.judge(*counter, gauge, &summary.stage);
            if assessment != Assessment::Pass && self.proved.contains(&counter.name()) {
                let (what, rise) = (counter.what(), gauge.change());
                run.mark_inconclusive(format_args!("{what} rose by {rise}, but {PROVED}"))?;
                continue;
            }
            let subject = Subject {
                kind: Kind::Reference,
                key: counter.name(),
                what: &counter.what(),
                consequence: counter.consequence(),
            };
            subject.conclude(gauge, summary, run)?;
            if assessment == Assessment::Fail {
                self.known_leaks.add(LeakSource::Counter(counter.name()))?;
                // Leaked entries may name us as their owner.
                if matches!(counter, Counter::Resource(_)) {
                    sys::pin_module();
                }
            }
        }
        Ok(())
    }
}
