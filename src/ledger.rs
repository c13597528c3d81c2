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
mod owners;
mod pins;
mod timers;
mod tracked_device;
mod warnings;

// What they share. All but `census`, `code`, `injector`, `scope` and `track_setup` are also built
// and tested on the host.
pub(crate) mod account;
mod allocations;
pub(crate) mod analysis;
pub(crate) mod census;
mod code;
mod gauge_report;
pub(crate) mod injection;
mod injector;
mod interface;
mod known_leaks;
mod leaking_trials;
mod plan;
mod scope;
mod session;
mod track;
mod track_setup;

pub(crate) use injector::{Injector, InjectorSetup};
pub(crate) use known_leaks::KnownLeaks;
pub(crate) use leaking_trials::Trial;
pub(crate) use memory::MemoryMeter;
pub(crate) use numbers::{find_allocators, free_numbers};
pub(crate) use plan::{Interval, Plan, Workload};
pub(crate) use scope::Scope;
pub(crate) use session::{Clock, SessionLimits};
pub(crate) use track_setup::{open_track, open_tracked_device, FollowedModules, TrackSetup};
pub(crate) use tracked_device::TrackedDevice;

use crate::{
    ib::{types::Object, Client, Device, Port, Resource},
    report::{Record, Run},
    sys::thread,
    util::{
        error::DetailedError,
        text::{text, Named, Text},
    },
};
use account::{Account, Accounts};
use allocations::tracker::ENTRY_BYTES;
pub(crate) use interface::Ledger;
use interface::{PossibleCache, ProvedLeak, RunSummary};
use kernel::{
    prelude::*,
    sync::{Arc, Mutex},
};
use session::{DeviceCounts, Ledgers};

/// A session on a real device.
pub(crate) type Session = session::Session<Device>;

/// The session of a track on the real devices.
pub(crate) type TrackSession = track::TrackSession<Client>;

/// An open ledger of a real device, or of all.
type BoxedLedger<D = Device> = KBox<dyn Ledger<D>>;

/// How to open one ledger.
struct LedgerType {
    account: Account,
    /// Says why the ledger has nothing to observe on a port, if that is so.
    absent: fn(Port<'_>) -> Option<&'static str>,
    open: fn(&Setup<'_>) -> Result<BoxedLedger, DetailedError>,
}

impl LedgerType {
    /// Opens the ledger, if `setup` asks for it and the port has something for it to observe.
    fn try_open(&self, setup: &Setup<'_>) -> Result<OpenedLedger<BoxedLedger>> {
        if let Some(reason) = (self.absent)(setup.port) {
            return Ok(OpenedLedger {
                ledger: None,
                state: text!("off: {reason}")?,
                has_failed: false,
            });
        }
        let opened = setup.accounts.has(self.account).then(|| (self.open)(setup));
        OpenedLedger::of(self.account, opened)
    }
}

/// What came of opening a ledger.
struct OpenedLedger<L> {
    ledger: Option<L>,
    /// What a report says of it.
    state: Text,
    /// Whether its absence makes the run inconclusive.
    has_failed: bool,
}

impl<L> OpenedLedger<L> {
    /// Describes the ledger of `account`, given the result of opening it, if it was asked for.
    fn of(account: Account, opened: Option<Result<L, DetailedError>>) -> Result<Self> {
        Ok(Self {
            state: match &opened {
                None => text!("off: not in account=")?,
                Some(Ok(_)) => text!("on")?,
                Some(Err(error)) => text!("off: {error}")?,
            },
            // Most drivers' allocators cannot be read, so that alone is not inconclusive.
            has_failed: matches!(opened, Some(Err(_))) && account != Account::Numbers,
            ledger: opened.and_then(Result::ok),
        })
    }

    fn report_failure(&self, account: Account, run: &mut Run) -> Result {
        if self.has_failed {
            run.mark_inconclusive(format_args!("the {account} ledger is {}", self.state))?;
        }
        Ok(())
    }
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
        let opened = ledger_type.try_open(setup)?;
        opened.report_failure(account, &mut run.lock())?;
        is_complete &= opened.ledger.is_some() || (ledger_type.absent)(setup.port).is_some();
        if let Some(ledger) = opened.ledger {
            list.push(ledger, GFP_KERNEL)?;
            counts_numbers |= account == Account::Numbers;
        }
        states.set(account.name(), opened.state)?;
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
    detach(session.take_ledgers()).and(result)
}

/// Drops `ledgers`, which detaches their probes.
pub(crate) fn detach<D>(ledgers: KVec<BoxedLedger<D>>) -> Result {
    // Detaching a probe waits for a grace period. In parallel, the probes share one.
    let mut slots = KVec::new();
    for ledger in ledgers {
        slots.push(Some(ledger), GFP_KERNEL)?;
    }
    thread::for_each_parallel(&mut slots, &|slot| *slot = None, &|| ());
    Ok(())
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
