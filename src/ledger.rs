// SPDX-License-Identifier: GPL-2.0

//! Accounts of what a device holds, kept while something works on it.
//!
//! Each *ledger* accounts for one resource. A [`Session`] reads all the ledgers between intervals
//! of the work, and decides how long the work has to go on. The ledgers leave the judgement of
//! their figures to [`analysis`].
//!
//! To add a ledger, name it in [`Account`], implement [`Ledger`] in a file of its own, and give it
//! a row in [`LEDGERS`]. One that follows allocations implements only
//! [`allocations::AllocationProbe`], as [`dma`] does. One that reads counters keeps a
//! [`analysis::gauge::Gauge`] for each, as [`counters`] does.

// The ledgers.
mod counters;
mod dma;
mod icm;
mod memory;
mod numbers;
mod warnings;

// What they share. All but `scope` are also built and tested on the host.
pub(crate) mod account;
mod allocations;
pub(crate) mod analysis;
mod gauge_report;
mod interface;
mod known_leaks;
mod leaking_trials;
mod plan;
mod scope;
mod session;

pub(crate) use known_leaks::KnownLeaks;
pub(crate) use leaking_trials::Trial;
pub(crate) use memory::MemoryMeter;
pub(crate) use numbers::free_numbers;
pub(crate) use plan::{Interval, Plan, Workload};
pub(crate) use scope::Scope;
pub(crate) use session::{Clock, SessionLimits};

use crate::{
    ib::{types::Object, Device, Port, Resource},
    report::{Record, Run},
    sys::thread,
    util::{
        error::DetailedError,
        text::{text, Named},
    },
};
use account::{Account, Accounts};
use interface::{Ledger, PossibleCache, ProvedLeak, RunSummary};
use kernel::{
    prelude::*,
    sync::{Arc, Mutex},
};
use session::{DeviceCounts, Ledgers};

/// A session on a real device.
pub(crate) type Session = session::Session<Device>;

/// An open ledger of a real device.
type BoxedLedger = KBox<dyn Ledger<Device>>;

/// How to open one ledger.
struct LedgerType {
    account: Account,
    /// Says why the ledger has nothing to observe on a port, if that is so.
    absent: fn(Port<'_>) -> Option<&'static str>,
    open: fn(&Setup<'_>) -> Result<BoxedLedger, DetailedError>,
}

/// Every ledger, in the order of the report.
const LEDGERS: &[LedgerType] = &[
    LedgerType {
        account: Account::Memory,
        absent: |_| None,
        open: memory::open,
    },
    LedgerType {
        account: Account::Dma,
        absent: dma::absent,
        open: dma::open,
    },
    LedgerType {
        account: Account::Icm,
        absent: icm::absent,
        open: icm::open,
    },
    LedgerType {
        account: Account::Numbers,
        absent: numbers::absent,
        open: numbers::open,
    },
    LedgerType {
        account: Account::References,
        absent: |_| None,
        open: counters::open_references,
    },
    LedgerType {
        account: Account::Restrack,
        absent: |_| None,
        open: counters::open_restrack,
    },
    LedgerType {
        account: Account::Warnings,
        absent: |_| None,
        open: warnings::open,
    },
];

/// What the ledgers are opened with.
pub(crate) struct Setup<'a> {
    /// The port that is worked on.
    pub(crate) port: Port<'a>,
    /// The work.
    pub(crate) plan: &'a Plan,
    /// The ledgers that were asked for.
    pub(crate) accounts: Accounts,
    /// The contexts whose allocations count as the run's.
    pub(crate) scope: &'a Arc<Scope>,
    /// The leaks that earlier runs have reported.
    pub(crate) known_leaks: &'a KnownLeaks,
}

/// Opens the ledgers and a session over them, and records in `run` which ledgers are on.
#[inline(never)]
pub(crate) fn open(
    setup: &Setup<'_>,
    limits: SessionLimits,
    clock: &dyn Clock,
    run: &Mutex<Run>,
) -> Result<KBox<Session>> {
    let ledgers = open_ledgers(setup, run)?;
    let session = Session::open(*setup.plan, limits, ledgers, clock);
    Ok(KBox::new(session, GFP_KERNEL)?)
}

/// Opening a ledger calls the driver and may hang, so `run` is not kept locked.
fn open_ledgers(setup: &Setup<'_>, run: &Mutex<Run>) -> Result<Ledgers<Device>> {
    let mut list = KVec::new();
    let mut states = Record::default();
    let mut is_complete = true;
    let mut counts_numbers = false;
    for ledger_type in LEDGERS {
        let account = ledger_type.account;
        if let Some(reason) = (ledger_type.absent)(setup.port) {
            states.set(account.name(), text!("off: {reason}"))?;
            continue;
        }
        let is_wanted = setup.accounts.has(account);
        let opened = is_wanted.then(|| (ledger_type.open)(setup));
        is_complete &= matches!(opened, Some(Ok(_)));
        let state = match opened {
            None => text!("off: not in account="),
            Some(Ok(ledger)) => {
                list.push(ledger, GFP_KERNEL)?;
                counts_numbers |= account == Account::Numbers;
                text!("on")
            }
            // Most drivers' allocators cannot be read, so that alone is not inconclusive.
            Some(Err(error)) if account == Account::Numbers => text!("off: {error}"),
            Some(Err(error)) => {
                run.lock()
                    .mark_inconclusive(format_args!("the {account} ledger is off: {error}"))?;
                text!("off: {error}")
            }
        };
        states.set(account.name(), state)?;
    }
    if let Some(ledger) = icm::commands::open_instead(setup, run)? {
        list.push(ledger, GFP_KERNEL)?;
    }

    if setup.accounts.has(Account::Numbers) && !counts_numbers {
        run.lock().note("object numbers were not checked")?;
    }
    if list.is_empty() {
        run.lock()
            .note("no ledger was on, so leaks were not checked")?;
    }
    run.lock().facts.set("ledgers", states)?;

    if !setup.accounts.is_empty() {
        match scope::follow_queued_work(setup.scope) {
            Ok(ledger) => list.push(ledger, GFP_KERNEL)?,
            Err(error) => run
                .lock()
                .mark_inconclusive(format_args!("queued work cannot be followed: {error}"))?,
        }
    }
    Ok(Ledgers {
        list,
        // Object numbers can leak even on a device whose allocators cannot be read.
        is_complete: is_complete && counts_numbers,
        known_leaks: setup.known_leaks.clone(),
    })
}

/// Closes `session`, which writes its results into `run`, and detaches the probes of its ledgers.
pub(crate) fn close(mut session: KBox<Session>, run: &mut Run) -> Result {
    let result = session.close(run);
    // Detaching a probe waits for a grace period. In parallel, the probes share one.
    let mut ledgers = KVec::new();
    for ledger in session.take_ledgers() {
        ledgers.push(Some(ledger), GFP_KERNEL)?;
    }
    thread::for_each_parallel(&mut ledgers, &|ledger| *ledger = None, &|| ());
    result
}

impl DeviceCounts for Device {
    fn all_objects(&self) -> u64 {
        self.objects()
    }

    fn objects_of(&self, object: Object) -> u64 {
        Resource::of(object).map_or(0, |resource| self.count(resource).into())
    }

    fn advertised(&self, object: Object) -> Option<u64> {
        self.max_count(object)
    }

    fn has_failed_destroys(&self) -> bool {
        self.failed_destroys().is_some()
    }

    fn has_firmware(&self) -> bool {
        self.properties().has_firmware
    }
}

/// Returns the most memory that the ledgers' own tables take for each `object` of a round.
pub(crate) fn overhead(port: Port<'_>, object: Object) -> u64 {
    /// One entry in the table of an allocation ledger.
    const ENTRY_BYTES: u64 = 32;
    /// The entries for one object's work items and timers in a [`Scope`].
    const QUEUED_WORK_BYTES: u64 = 256;

    let mappings = dma::absent(port).map_or(dma::MAPPINGS_PER_OBJECT, |_| 0);
    let entries = (memory::allocations_per_object(port) + mappings) as u64;
    (entries * ENTRY_BYTES + QUEUED_WORK_BYTES + numbers::overhead(port)) * Plan::parts(object)
}

/// Says for each ledger whether it can be used on `port`, without attaching anything.
pub(crate) fn usable(port: Port<'_>) -> Result<Record> {
    let mut record = Record::default();
    for ledger_type in LEDGERS {
        let state = match (ledger_type.absent)(port) {
            Some(reason) => text!("no: {reason}"),
            None => text!("yes"),
        };
        record.set(ledger_type.account.name(), state)?;
    }
    Ok(record)
}
