// SPDX-License-Identifier: GPL-2.0

//! Catches overruns as the driver handles them, which may be in an interrupt.
//!
//! The CQ and its owner can be gone a moment later, so all that a finding says is copied then.

use super::{
    create_stacks::CreateStacks,
    layout::{OverrunCq, QueueLayout},
    view::{WatchedCq, WatchedQp},
};
use crate::{
    drivers::internals::queues::OverrunTest,
    ib::{CqInfo, Restrack},
    sys,
    trace::{Call, EntryHandler, EntryHooks, ReturnHandler, ReturnHooks},
    util::error::DetailedError,
};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use kernel::{
    prelude::*,
    sync::{Arc, SetOnce},
};

/// The most CQs that get a finding each.
pub(super) const MAX_CQS: usize = 128;
/// The most QPs that a finding lists. All are counted.
const MAX_QPS: usize = 16;
/// The most CQs or QPs that a search visits, which bounds the time spent in an interrupt.
pub(super) const MAX_VISITS: usize = 1 << 16;

/// The first overrun of a CQ.
pub(super) struct OverrunRecord {
    pub(super) time: u64,
    pub(super) number: Option<u32>,
    /// Absent if the driver gave a number that no tracked CQ has.
    pub(super) cq: Option<WatchedCq>,
    /// Whether the search for that number stopped at [`MAX_VISITS`].
    pub(super) is_truncated: bool,
    /// The index of the stack that created the CQ.
    pub(super) create_stack: Option<usize>,
}

/// All overruns of one CQ.
#[derive(Default)]
pub(super) struct OverrunSlot {
    /// What tells the CQ from all others, or 0 while the slot is free.
    key: AtomicU64,
    pub(super) count: AtomicU64,
    /// Complete once `first` is set.
    pub(super) qps: KVec<SetOnce<WatchedQp>>,
    first: SetOnce<OverrunRecord>,
}

pub(super) struct Overruns {
    restrack: Arc<Restrack>,
    pub(super) layout: Arc<QueueLayout>,
    pub(super) create_stacks: Arc<CreateStacks>,
    slots: KVVec<OverrunSlot>,
    /// Overruns that came when all slots were taken.
    pub(super) unrecorded: AtomicU64,
}

impl Overruns {
    pub(super) fn new(restrack: Arc<Restrack>, layout: Arc<QueueLayout>) -> Result<Arc<Self>> {
        let mut slots = KVVec::with_capacity(MAX_CQS, GFP_KERNEL)?;
        for _ in 0..MAX_CQS {
            // An array of these would make the slot too large for the stack.
            let mut slot = OverrunSlot::default();
            slot.qps.reserve(MAX_QPS, GFP_KERNEL)?;
            for _ in 0..MAX_QPS {
                slot.qps.push(SetOnce::new(), GFP_KERNEL)?;
            }
            slots.push(slot, GFP_KERNEL)?;
        }
        let overruns = Self {
            create_stacks: CreateStacks::new(restrack.clone())?,
            restrack,
            layout,
            slots,
            unrecorded: AtomicU64::new(0),
        };
        Ok(Arc::new(overruns, GFP_KERNEL)?)
    }

    /// Returns the CQs in the order of their first overruns, up to one that is still being
    /// recorded.
    pub(super) fn slots(&self) -> impl Iterator<Item = (&OverrunSlot, &OverrunRecord)> {
        self.slots
            .iter()
            .map_while(|slot| Some((slot, slot.first.as_ref()?)))
    }

    /// Records `call` if it reports an overrun on this device.
    fn record(&self, call: &Call<'_>) -> Option<()> {
        let restrack = &self.restrack;
        let layout = &self.layout;
        let (info, number, is_truncated) = match layout.overrun_cq(call)? {
            OverrunCq::At(cq) => {
                // The hook sees the CQs of all the driver's devices.
                restrack.cq_id(cq)?;
                (restrack.cq(cq), layout.number(cq), false)
            }
            OverrunCq::Numbered(number) => {
                let mut cqs = restrack.cqs(move |cq| layout.number(cq) == Some(number));
                let info = cqs.by_ref().take(MAX_VISITS).flatten().next();
                (info, Some(number), info.is_none() && cqs.next().is_some())
            }
        };
        // Prefer the core's ID, since drivers soon reuse a number. The upper half of the key keeps
        // the two apart, and keeps it from being 0.
        let key = match info {
            Some(info) => 1 << 32 | u64::from(info.id),
            None => 2 << 32 | u64::from(number.unwrap_or_default()),
        };
        // Find the CQ's slot, or claim the first free one. Other CPUs may be doing the same.
        for slot in &self.slots {
            let claim = match slot.key.load(Relaxed) {
                0 => slot.key.compare_exchange(0, key, Relaxed, Relaxed),
                claim => Err(claim),
            };
            if claim.is_err_and(|claim| claim != key) {
                continue;
            }
            slot.count.fetch_add(1, Relaxed);
            // Only the CPU that has claimed the slot describes the CQ.
            if claim.is_ok() {
                slot.first.populate(OverrunRecord {
                    time: sys::now(),
                    number,
                    is_truncated,
                    create_stack: info.and_then(|info| self.create_stacks.of(info.address)),
                    cq: info.map(|info| self.find_qps(info, slot)),
                });
            }
            return Some(());
        }
        self.unrecorded.fetch_add(1, Relaxed);
        Some(())
    }

    /// Finds the QPs of a CQ, and keeps the first few in `slot`.
    fn find_qps(&self, info: CqInfo, slot: &OverrunSlot) -> WatchedCq {
        let mut cq = WatchedCq::new(info, Some(&self.layout));
        let mut entries = slot.qps.iter();
        let mut qps = self.restrack.qps(move |address| address == info.address);
        for qp in qps.by_ref().take(MAX_VISITS).flatten() {
            let qp = WatchedQp::new(qp, info.address, Some(&self.layout));
            cq.add(&qp);
            if let Some(entry) = entries.next() {
                entry.populate(qp);
            }
            // The use count of the CQ says when all its queues have been found.
            if cq.other_queues() == 0 {
                break;
            }
        }
        cq.is_partial = cq.other_queues() > 0 && qps.next().is_some();
        cq
    }
}

impl EntryHandler for Overruns {
    fn entered(&self, call: &Call<'_>) {
        self.record(call);
    }
}

impl ReturnHandler for Arc<Overruns> {
    fn returned(&self, call: &Call<'_>) {
        self.record(call);
    }
}

/// The hook on the driver.
pub(super) enum OverrunHook {
    Entry { _hook: EntryHooks<Overruns> },
    Return(ReturnHooks<Arc<Overruns>>),
}

impl OverrunHook {
    pub(super) fn new(overruns: &Arc<Overruns>) -> Result<Self, DetailedError> {
        let queues = overruns.layout.queues;
        let functions = core::slice::from_ref(&queues.overrun_function);
        Ok(match queues.overrun_test {
            OverrunTest::Returns(_) => Self::Return(ReturnHooks::new(functions, overruns.clone())?),
            OverrunTest::Argument(..) => Self::Entry {
                _hook: EntryHooks::new(functions, overruns.clone())?,
            },
        })
    }

    /// Says why an overrun could have gone unseen, if one could.
    pub(super) fn why_unreliable(&self) -> Option<&'static str> {
        match self {
            Self::Return(hook) if !hook.is_armed() => Some("kprobes or ftrace were switched off"),
            Self::Return(hook) if hook.missed() > 0 => Some("the probe missed some completions"),
            _ => None,
        }
    }
}
