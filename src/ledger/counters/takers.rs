// SPDX-License-Identifier: GPL-2.0

//! Counts the calls that take one kind of reference, so that a leak of it can be given a stack.

use crate::{
    ib::Reference,
    ledger::{
        analysis::takers::{
            cancel_local_pairs, choose_by_code, choose_by_puts, has_per_cpu_decrement,
        },
        code::RdmaCode,
    },
    report::{record, Finding, Value},
    sys::layout::Address,
    trace::{stack, Call, EntryHandler, EntryHooks, Function, StackDepot},
    util::{btf::Argument, error::DetailedError, text::Text},
};
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use kernel::{prelude::*, sync::Arc};

/// The most call sites that are counted.
const MAX_SITES: usize = 128;
/// The most that a finding lists.
const MAX_LISTED: usize = 8;
/// The longest function that is searched for a put.
const MAX_FUNCTION_BYTES: usize = 64 << 10;

/// This takes a reference only if its third argument is true.
const IP_DEV_FIND: Function = Function(c"__ip_dev_find");
const DEVREF: Argument = Argument { index: 2, size: 1 };

/// The functions that take one kind of reference, and the one that puts it, unless that is inline.
#[derive(Clone, Copy)]
struct Functions {
    takers: &'static [Function],
    put: Option<Function>,
}

impl Functions {
    fn of(reference: Reference) -> Option<Self> {
        const NETDEV: &[Function] = &[
            Function(c"ib_core:ib_device_get_netdev"),
            Function(c"dev_get_by_name"),
            Function(c"dev_get_by_index"),
            Function(c"netdev_get_by_name"),
            Function(c"netdev_get_by_index"),
            Function(c"dev_getfirstbyhwtype"),
            IP_DEV_FIND,
        ];
        const GID: &[Function] = &[
            Function(c"ib_core:rdma_get_gid_attr"),
            Function(c"ib_core:rdma_hold_gid_attr"),
            Function(c"ib_core:rdma_find_gid"),
            Function(c"ib_core:rdma_find_gid_by_port"),
            Function(c"ib_core:rdma_find_gid_by_filter"),
        ];
        const DEVICE: &[Function] = &[
            Function(c"ib_core:ib_device_get_by_index"),
            Function(c"ib_core:ib_device_get_by_netdev"),
        ];
        const MODULE: &[Function] = &[Function(c"try_module_get"), Function(c"__module_get")];
        const KOBJECT: &[Function] = &[Function(c"get_device")];

        let (takers, put) = match reference {
            Reference::Netdev => (NETDEV, None),
            // The first returns only the port's own interface.
            Reference::UpperNetdev => (NETDEV.get(1..)?, None),
            Reference::Gid => (GID, Some(c"ib_core:rdma_put_gid_attr")),
            Reference::Device => (DEVICE, Some(c"ib_core:ib_device_put")),
            Reference::Module => (MODULE, Some(c"module_put")),
            Reference::Kobject => (KOBJECT, Some(c"put_device")),
            // `in_dev_get()` and `get_net()` are inline.
            Reference::InDevice | Reference::NetNamespace => return None,
        };
        let put = put.map(Function);
        Some(Self { takers, put })
    }

    fn all(self) -> impl Iterator<Item = Function> {
        Iterator::chain(self.takers.iter().copied(), self.put)
    }
}

/// A call site in followed code.
#[derive(Default)]
struct Site {
    /// Its stable address, or 0 while the slot is free.
    stable: AtomicUsize,
    /// Where it was when it was first passed.
    address: AtomicUsize,
    /// What it calls, by its place among [`Functions::all`], counted from 1.
    callee: AtomicUsize,
    /// The stack of its first call, counted from 1.
    stack: AtomicUsize,
    calls: AtomicU64,
}

struct TakerProbe {
    functions: Functions,
    code: Arc<RdmaCode>,
    sites: KVVec<Site>,
    stacks: StackDepot,
    has_overflowed: AtomicBool,
}

impl TakerProbe {
    /// Returns the slot of the site at the `stable` address, and whether that is new.
    fn site(&self, stable: usize) -> Option<(&Site, bool)> {
        self.sites.iter().find_map(|site| {
            let held = match site.stable.load(Relaxed) {
                0 => site.stable.compare_exchange(0, stable, Relaxed, Relaxed),
                held => Err(held),
            };
            (held.is_ok() || held == Err(stable)).then_some((site, held.is_ok()))
        })
    }
}

impl EntryHandler for TakerProbe {
    fn entered(&self, call: &Call<'_>) {
        let Some(stable) = self.code.followed(call.site) else {
            return;
        };
        if call.function == IP_DEV_FIND && call.get(DEVREF) == 0 {
            return;
        }
        let Some((site, is_new)) = self.site(stable) else {
            return self.has_overflowed.store(true, Relaxed);
        };
        let position = self.functions.all().position(|one| one == call.function);
        let callee = position.map_or(0, |index| index + 1);
        if is_new {
            site.address.store(call.site, Relaxed);
            site.callee.store(callee, Relaxed);
            let stack = self.stacks.save(&self.code.stable_stack(call.site));
            site.stack
                .store(stack.map_or(0, |index| index + 1), Relaxed);
        }
        // One taker may end by jumping to another, which then seems to be called from here too.
        if site.callee.load(Relaxed) == callee {
            site.calls.fetch_add(1, Relaxed);
        }
    }
}

/// The takers of one counter, which are counted until this is dropped.
pub(super) struct Takers {
    probe: Arc<TakerProbe>,
    _hooks: EntryHooks<TakerProbe>,
    /// The counter and each site's calls, just after the hooks were attached and at the last reading.
    first: (i64, KVVec<u64>),
    latest: (i64, KVVec<u64>),
}

/// A site that was passed while the counter was followed.
struct CountedSite<'a> {
    site: &'a Site,
    symbol: Text,
    callee: Function,
    calls: u64,
}

fn calls_of(sites: &[CountedSite<'_>]) -> Result<KVVec<u64>> {
    let mut calls = KVVec::new();
    for site in sites {
        calls.push(site.calls, GFP_KERNEL)?;
    }
    Ok(calls)
}

impl Takers {
    /// Starts to count the takers of `reference`, if it has any. `read` reads its counter.
    #[inline(never)]
    pub(super) fn attach(
        reference: Reference,
        code: &Arc<RdmaCode>,
        read: &dyn Fn() -> Result<i64>,
    ) -> Result<Option<Self>, DetailedError> {
        let Some(functions) = Functions::of(reference) else {
            return Ok(None);
        };
        let mut sites = KVVec::with_capacity(MAX_SITES, GFP_KERNEL)?;
        for _ in 0..MAX_SITES {
            sites.push(Site::default(), GFP_KERNEL)?;
        }
        let probe = TakerProbe {
            functions,
            code: code.clone(),
            sites,
            stacks: StackDepot::new(MAX_SITES)?,
            has_overflowed: AtomicBool::new(false),
        };
        let probe = Arc::new(probe, GFP_KERNEL)?;
        let mut takers = Self {
            _hooks: EntryHooks::of_existing(functions.all(), probe.clone())?,
            probe,
            first: Default::default(),
            latest: Default::default(),
        };
        takers.read(read()?)?;
        takers.first = core::mem::take(&mut takers.latest);
        Ok(Some(takers))
    }

    /// Notes the calls so far, and that the counter is at `value`.
    pub(super) fn read(&mut self, value: i64) -> Result {
        let mut calls = KVVec::with_capacity(MAX_SITES, GFP_KERNEL)?;
        for site in &self.probe.sites {
            calls.push(site.calls.load(Relaxed), GFP_KERNEL)?;
        }
        self.latest = (value, calls);
        Ok(())
    }

    /// Returns the sites that have put references, or else those that have taken some. The busiest
    /// comes first.
    fn counted_sites(&self, are_puts: bool) -> Result<KVVec<CountedSite<'_>>> {
        let functions = self.probe.functions;
        let mut sites = KVVec::<CountedSite<'_>>::with_capacity(MAX_SITES, GFP_KERNEL)?;
        for (index, site) in self.probe.sites.iter().enumerate() {
            let [first, latest] =
                [&self.first, &self.latest].map(|(_, calls)| calls.get(index).copied());
            let calls = latest.unwrap_or(0).saturating_sub(first.unwrap_or(0));
            let is_wanted =
                |&callee: &Function| calls > 0 && (Some(callee) == functions.put) == are_puts;
            let callee = site.callee.load(Relaxed).wrapping_sub(1);
            if let Some(callee) = functions.all().nth(callee).filter(is_wanted) {
                let counted = CountedSite {
                    site,
                    symbol: self.probe.code.map.symbol(site.stable.load(Relaxed))?,
                    callee,
                    calls,
                };
                let rank = sites.partition_point(|other| other.calls >= calls);
                sites
                    .insert_within_capacity(rank, counted)
                    .map_err(|_| ENOMEM)?;
            }
        }
        Ok(sites)
    }

    /// Adds to the `finding` of a leak who has taken references, and the stack of one that fits.
    #[inline(never)]
    pub(super) fn describe(&self, finding: &mut Finding) -> Result {
        let lost = self.latest.0.saturating_sub(self.first.0).max(0);
        let lost = lost.unsigned_abs();
        let candidates = self.counted_sites(false)?;
        if candidates.is_empty() {
            return Ok(());
        }
        let rows = candidates.iter().take(MAX_LISTED).map(|candidate| {
            record! {
                "site": &*candidate.symbol,
                "taker": candidate.callee.name(),
                "calls": candidate.calls,
            }
        });
        finding.facts.set("lost_while_counted", lost)?;
        finding.facts.set("candidates", Value::list(rows))?;

        let chosen = self.choose(&candidates, lost)?;
        let Some(chosen) = chosen.and_then(|index| candidates.get(index)) else {
            return Ok(());
        };
        let function = stack::function(&chosen.symbol);
        finding.facts.set("function", function)?;
        if let Some(frames) = self.frames_of(chosen.site) {
            finding.stack = self.probe.code.map.symbols(&frames)?;
        }
        finding.summary.push(format_args!(
            "; probably those that {function} takes with {}()",
            chosen.callee.name()
        ))
    }

    /// Returns the index of the one of `candidates` that clearly fits what was `lost`, if any does.
    #[inline(never)]
    fn choose(&self, candidates: &[CountedSite<'_>], lost: u64) -> Result<Option<usize>> {
        if self.probe.has_overflowed.load(Relaxed) {
            return Ok(None);
        }
        let mut takes = calls_of(candidates)?;
        if self.probe.functions.put.is_none() {
            let may_put = |index: usize| {
                let code = candidates.get(index).and_then(|one| self.code_of(one.site));
                !cfg!(all(CONFIG_X86_64, CONFIG_PCPU_DEV_REFCNT))
                    || code.is_none_or(|code| has_per_cpu_decrement(&code))
            };
            return Ok(choose_by_code(&takes, &may_put, lost));
        }
        let put_sites = self.counted_sites(true)?;
        let mut puts = calls_of(&put_sites)?;
        let in_one_function = |take: usize, put: usize| {
            let pair = candidates.get(take).zip(put_sites.get(put));
            pair.is_some_and(|(take, put)| {
                // A put that ends a function is a jump, and so seems to come from its caller.
                let caller = self.frames_of(take.site).map(|[_, caller, ..]| caller);
                stack::function(&take.symbol) == stack::function(&put.symbol)
                    || caller == Some(put.site.stable.load(Relaxed))
            })
        };
        cancel_local_pairs(&mut takes, &mut puts, &in_one_function, lost);
        Ok(choose_by_puts(&takes, &puts, lost))
    }

    fn frames_of(&self, site: &Site) -> Option<stack::Frames> {
        let index = site.stack.load(Relaxed).checked_sub(1)?;
        self.probe.stacks.get(index)
    }

    /// Returns the code of the function around `site`, unless its module has moved.
    fn code_of(&self, site: &Site) -> Option<KVVec<u8>> {
        let address = site.address.load(Relaxed);
        if self.probe.code.followed(address)? != site.stable.load(Relaxed) {
            return None;
        }
        let symbol = stack::symbol(address).ok()?;
        let (_, place) = symbol.split(' ').next()?.split_once("+0x")?;
        let (offset, size) = place.split_once("/0x")?;
        let [offset, size] = [offset, size].map(|hex| usize::from_str_radix(hex, 16).ok());
        let size = size.filter(|&size| size <= MAX_FUNCTION_BYTES)?;
        let mut code = KVVec::from_elem(0, size, GFP_KERNEL).ok()?;
        Address(address.checked_sub(offset?)? as u64).copy(&mut code)?;
        Some(code)
    }
}
