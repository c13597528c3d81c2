// SPDX-License-Identifier: GPL-2.0

//! Opens the ledgers of a track.

use super::{
    account::{Account, Accounts},
    code::RdmaCode,
    dma, memory, owners, pins, timers,
    tracked_device::TrackedDevice,
    warnings::Warnings,
    BoxedLedger, KnownLeaks, OpenedLedger, Scope, ENTRY_BYTES, LEDGERS,
};
use crate::{
    ib::Client,
    report::{Record, Run, Value},
    trace::{code_map::Selection, modules::ModuleSubscription},
    util::{
        error::DetailedError,
        name::DeviceName,
        text::{Named, Text},
    },
};
use kernel::{prelude::*, sync::Arc};

/// The tables' share of the memory: the allocations get a half, and the others an eighth each.
const ALLOCATIONS_SHARE: u64 = 2;
const OTHERS_SHARE: u64 = 8;
/// The bytes that the table of ages takes for each object.
const OBJECT_BYTES: u64 = 32;

/// What a track is opened with.
pub(crate) struct TrackSetup<'a> {
    /// The devices.
    pub(crate) client: &'a Client,
    /// The device whose counters are read, and its port.
    pub(crate) device: Option<DeviceName>,
    pub(crate) port: u32,
    /// The ledgers that were asked for.
    pub(crate) accounts: Accounts,
    /// The memory for their tables, in bytes.
    pub(crate) memory: u64,
}

/// The modules that a track follows, which are kept up to date until this is dropped.
pub(crate) struct FollowedModules {
    code: Arc<RdmaCode>,
    scope: Arc<Scope>,
    named: KVec<Text>,
    _subscription: ModuleSubscription<RdmaCode>,
}

impl FollowedModules {
    /// Follows the RDMA stack, and the modules that are `named`.
    pub(crate) fn new(named: KVec<Text>) -> Result<Self> {
        let mut selection = Selection::default();
        for name in &named {
            selection.others.push(Text::of(name)?, GFP_KERNEL)?;
        }
        let code = RdmaCode::new(selection)?;
        // Subscribing comes first, so that no module is missed in between.
        let subscription = ModuleSubscription::new(code.clone())?;
        code.read_modules()?;
        Ok(Self {
            scope: Scope::for_track(code.clone())?,
            code,
            named,
            _subscription: subscription,
        })
    }

    /// Returns the scope of the track.
    pub(crate) fn scope(&self) -> &Arc<Scope> {
        &self.scope
    }

    /// Lists the modules in `run`, and says what could not be followed.
    pub(crate) fn report(&self, run: &mut Run) -> Result {
        let map = &self.code.map;
        run.facts
            .set("modules", Value::list(map.followed_modules()?))?;
        if map.has_overflowed() {
            run.mark_inconclusive("some modules could not be followed")?;
        }
        let drivers = map.drivers()?;
        let names = Iterator::chain(drivers.iter(), &self.named).map(|name| &**name);
        for name in Iterator::chain(["ib_core"].into_iter(), names) {
            if map.role_of(name).is_none() {
                run.mark_inconclusive(format_args!(
                    "{name} was not followed, since it is built into the kernel or was never loaded"
                ))?;
            }
        }
        Ok(())
    }
}

/// Opens the ledgers that read the device. They call the RDMA core, so they have a small frame apart.
#[inline(never)]
pub(crate) fn open_tracked_device(
    setup: &TrackSetup<'_>,
    modules: &FollowedModules,
) -> Result<KBox<TrackedDevice>> {
    let scope = &modules.scope;
    TrackedDevice::open(
        setup.device,
        setup.port,
        setup.accounts,
        scope,
        setup.client,
    )
}

/// Opens the other ledgers of a track over `modules`, and records in `run` which are on.
#[inline(never)]
pub(crate) fn open_track(
    setup: &TrackSetup<'_>,
    modules: &FollowedModules,
    device: KBox<TrackedDevice>,
    run: &mut Run,
) -> Result<KVec<BoxedLedger<Client>>> {
    let scope = &modules.scope;
    let accounts = setup.accounts;
    let mut list = KVec::new();
    if accounts.is_empty() {
        run.note("no ledger was on, so leaks were not checked")?;
    } else {
        // These two come first, since the others judge by what they read.
        let objects = (setup.memory / OTHERS_SHARE / OBJECT_BYTES) as usize;
        let owners = owners::open(&modules.code, objects, accounts.has(Account::Restrack));
        for (what, opened) in [("objects", owners), ("timers", timers::open(scope))] {
            match opened {
                Ok(ledger) => list.push(ledger, GFP_KERNEL)?,
                Err(error) => {
                    // Without them, whatever an application holds would look like a leak.
                    run.mark_inconclusive(format_args!("{what} cannot be followed: {error}"))?;
                    return Ok(KVec::new());
                }
            }
        }
    }

    let mut states = Record::default();
    for account in LEDGERS.iter().map(|ledger_type| ledger_type.account) {
        if let Some(state) = device.state(account) {
            states.set(account.name(), state)?;
            continue;
        }
        let opened = accounts.has(account).then(|| open(account, setup, scope));
        let opened = OpenedLedger::of(account, opened)?;
        opened.report_failure(account, run)?;
        states.set(account.name(), opened.state)?;
        if let Some(Some(ledger)) = opened.ledger {
            list.push(ledger, GFP_KERNEL)?;
        }
    }
    if accounts.has(Account::Memory) {
        match pins::open(&modules.code) {
            Ok(ledger) => list.push(ledger, GFP_KERNEL)?,
            Err(error) => {
                run.mark_inconclusive(format_args!("pinned pages cannot be followed: {error}"))?
            }
        }
    }
    list.push(device, GFP_KERNEL)?;
    run.facts.set("ledgers", states)?;
    Ok(list)
}

/// Opens the ledger of `account` that covers the whole machine, unless that is open already.
fn open(
    account: Account,
    setup: &TrackSetup<'_>,
    scope: &Arc<Scope>,
) -> Result<Option<BoxedLedger<Client>>, DetailedError> {
    let entries = |share: u64| (setup.memory / share / ENTRY_BYTES) as usize;
    let known_leaks = KnownLeaks::default();
    Ok(Some(match account {
        Account::Memory => memory::attach(scope, entries(ALLOCATIONS_SHARE), &known_leaks)?,
        Account::Dma => dma::attach(None, scope, entries(OTHERS_SHARE), &known_leaks)?,
        Account::Warnings => KBox::new(Warnings::attach(scope)?, GFP_KERNEL)?,
        _ => return Ok(None),
    }))
}
