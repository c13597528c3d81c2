// SPDX-License-Identifier: GPL-2.0

//! The ledgers of a track that read one device, which may be removed and come back.
//!
//! The device is held only during a reading, so that the track never delays its removal for long.

use super::{
    account::{Account, Accounts},
    analysis::{Assessment, Merge, RunState},
    known_leaks::LeakSource,
    BoxedLedger, KnownLeaks, Ledger, LedgerType, Plan, RunSummary, Scope, Setup, LEDGERS,
};
use crate::{
    ib::{Adapter, Client, Device, Port},
    report::Run,
    util::{
        name::DeviceName,
        text::{text, Text},
    },
};
use kernel::{prelude::*, sync::Arc};

/// The ledgers that read a device. A track has its own form of the others.
const DEVICE_ACCOUNTS: [Account; 3] = [Account::Icm, Account::Numbers, Account::References];

/// One of the ledgers.
struct Entry {
    ledger_type: &'static LedgerType,
    ledger: Option<BoxedLedger>,
    /// How many intervals that has readings for.
    intervals: usize,
    /// What the report says of it.
    state: Text,
    /// Whether it should be on, and could not be opened or read.
    has_failed: bool,
}

/// The ledgers of the device that has a certain name.
pub(crate) struct TrackedDevice {
    /// The name, unless there has been no device yet. The first to appear is then taken.
    name: Option<DeviceName>,
    port: u32,
    accounts: Accounts,
    scope: Arc<Scope>,
    adapter: Option<Arc<Adapter>>,
    entries: KVec<Entry>,
    intervals: usize,
    /// How often the device has come back, and at how many readings it was missing.
    returns: u64,
    absences: u64,
}

impl TrackedDevice {
    /// Opens the ledgers for `port` of the device called `name`, if that exists now.
    pub(super) fn open(
        name: Option<DeviceName>,
        port: u32,
        accounts: Accounts,
        scope: &Arc<Scope>,
        client: &Client,
    ) -> Result<KBox<Self>> {
        let mut entries = KVec::new();
        for ledger_type in LEDGERS {
            if DEVICE_ACCOUNTS.contains(&ledger_type.account) {
                let entry = Entry {
                    ledger_type,
                    ledger: None,
                    intervals: 0,
                    state: text!("off: there is no device yet")?,
                    has_failed: false,
                };
                entries.push(entry, GFP_KERNEL)?;
            }
        }
        let tracked = Self {
            name,
            port,
            accounts,
            scope: scope.clone(),
            adapter: None,
            entries,
            intervals: 0,
            returns: 0,
            absences: 0,
        };
        let mut tracked = KBox::new(tracked, GFP_KERNEL)?;
        tracked.find_device(client)?;
        Ok(tracked)
    }

    /// Returns what a report says of the ledger of `account`, if that is one of these.
    pub(super) fn state(&self, account: Account) -> Option<&str> {
        let mut entries = self.entries.iter();
        let entry = entries.find(|entry| entry.ledger_type.account == account)?;
        Some(&entry.state)
    }

    /// Returns the device, if it exists. If it is a new one, opens the ledgers for it.
    fn find_device(&mut self, client: &Client) -> Result<Option<Device>> {
        // The device is the same even if it has been renamed.
        if let Some(device) = self.adapter.iter().flat_map(Device::open).next() {
            self.name = Some(device.name());
            return Ok(Some(device));
        }
        // References are mostly to things that outlast the device, such as its netdev. The other
        // ledgers read the driver's own structures, which have gone.
        for entry in self.entries.iter_mut() {
            if entry.ledger_type.account != Account::References {
                entry.ledger = None;
            }
        }
        let adapters = client.adapters()?;
        let mut devices = adapters.iter().flat_map(Device::open);
        let Some(device) =
            devices.find(|device| self.name.is_none_or(|name| name == device.name()))
        else {
            return Ok(None);
        };
        self.name = Some(device.name());
        self.returns += u64::from(self.adapter.replace(device.adapter().clone()).is_some());
        let port = Port::new(&device, self.port).or(device.ports().next());
        let setup = Setup {
            port: port.ok_or(ENODEV)?,
            plan: &Plan::TRACKED,
            accounts: self.accounts,
            scope: &self.scope,
            known_leaks: &KnownLeaks::default(),
        };
        for entry in self
            .entries
            .iter_mut()
            .filter(|entry| entry.ledger.is_none())
        {
            entry.open(&setup)?;
        }
        Ok(Some(device))
    }

    fn ledgers(&self) -> impl Iterator<Item = &BoxedLedger> {
        self.entries
            .iter()
            .filter_map(|entry| entry.ledger.as_ref())
    }
}

impl Entry {
    fn open(&mut self, setup: &Setup<'_>) -> Result {
        let opened = self.ledger_type.try_open(setup)?;
        self.state = opened.state;
        self.has_failed = opened.has_failed;
        self.ledger = opened.ledger;
        self.intervals = 0;
        self.read(|ledger| ledger.begin_interval(setup.port.device(), 0));
        Ok(())
    }

    /// Calls `read` with the ledger, if that is open.
    ///
    /// A device that is being removed can fail a reading. The ledger is then opened afresh for the
    /// next device, and counts as failed until then.
    fn read(&mut self, read: impl FnOnce(&mut BoxedLedger) -> Result) {
        if self
            .ledger
            .as_mut()
            .is_some_and(|ledger| read(ledger).is_err())
        {
            self.ledger = None;
            self.has_failed = true;
            self.state = text!("off: the device could not be read").unwrap_or_default();
        }
    }
}

impl Ledger<Client> for TrackedDevice {
    fn end_interval(&mut self, client: &Client, objects: u64, state: &RunState) -> Result {
        self.intervals += 1;
        let Some(device) = self.find_device(client)? else {
            self.absences += 1;
            return Ok(());
        };
        for entry in self.entries.iter_mut() {
            // This reading also stands for those that a ledger has missed.
            for index in entry.intervals..self.intervals {
                entry.read(|ledger| {
                    ledger.end_interval(&device, objects, state)?;
                    ledger.begin_interval(&device, index + 1)
                });
            }
            entry.intervals = self.intervals;
        }
        Ok(())
    }

    fn read_idle(&mut self, _: &Client) -> Result<bool> {
        if let Some(device) = self.adapter.iter().flat_map(Device::open).next() {
            for entry in self.entries.iter_mut() {
                entry.read(|ledger| ledger.read_idle(&device).map(drop));
            }
        }
        Ok(false)
    }

    fn assess(&self, state: &RunState) -> Assessment {
        let assessments = self.entries.iter().map(|entry| match &entry.ledger {
            _ if entry.has_failed => Assessment::Inconclusive,
            // The device has hardly ever been there, which the report notes.
            Some(ledger) if entry.intervals >= self.intervals / 2 => ledger.assess(state),
            _ => Assessment::Pass,
        });
        assessments.fold(Assessment::Pass, Assessment::max)
    }

    fn merge_intervals(&mut self, merge: Merge) {
        self.intervals = merge.count(self.intervals);
        for entry in self.entries.iter_mut() {
            entry.intervals = merge.count(entry.intervals);
            entry
                .ledger
                .iter_mut()
                .for_each(|ledger| ledger.merge_intervals(merge));
        }
    }

    fn held(&self, source: LeakSource) -> Option<u64> {
        self.ledgers().find_map(|ledger| ledger.held(source))
    }

    fn report_totals(&self, summary: &RunSummary<'_>, run: &mut Run) -> Result {
        if self.returns > 0 {
            run.facts.set("device_returns", self.returns)?;
            run.note("the device was removed and came back; its ICM and numbers were counted afresh each time")?;
        }
        if self.absences > 0 {
            run.note(format_args!(
                "the device was missing at {} readings, at which its references, ICM and numbers \
                 were not read",
                self.absences
            ))?;
        }
        self.ledgers()
            .try_for_each(|ledger| ledger.report_totals(summary, run))
    }

    fn report_findings(&self, summary: &RunSummary<'_>, run: &mut Run) -> Result {
        for entry in &self.entries {
            if entry.has_failed {
                let account = entry.ledger_type.account;
                run.mark_inconclusive(format_args!("the {account} ledger is {}", entry.state))?;
            }
            if let Some(ledger) = entry
                .ledger
                .as_ref()
                .filter(|_| entry.intervals >= self.intervals / 2)
            {
                ledger.report_findings(summary, run)?;
            }
        }
        Ok(())
    }
}
