// SPDX-License-Identifier: GPL-2.0

//! Catches overruns as the driver handles them, which may be in an interrupt.
//!
//! The CQ and its owner can be gone a moment later, so all that a finding says is copied then.
//! A search that would take too long there is left to the watch's thread.

use super::{
    create_stacks::CreateStacks,
    layout::OverrunCq,
    reader::CqReader,
    slots::{Slot, Slots},
    snapshot::Snapshot,
    view::{WatchedCq, WatchedQp},
};
use crate::{
    drivers::internals::queues::OverrunTest,
    ib::{CqInfo, ObjectEvent},
    run::Worker,
    sys::{self, layout::Address},
    trace::{Call, EntryHandler, EntryHooks, Function, ReturnHandler, ReturnHooks},
    util::{btf::Argument, error::DetailedError},
};
use kernel::{
    prelude::*,
    sync::{Arc, SetOnce},
};

/// The most CQs that get a finding each.
pub(super) const MAX_CQS: usize = 128;
/// The most QPs that a finding lists. All are counted.
pub(super) const MAX_QPS: usize = 16;
/// The most CQs or QPs that a search visits, which bounds the time spent in an interrupt.
pub(super) const MAX_VISITS: usize = 4096;

/// Every driver reports the overrun of a process's CQ to this, in its first argument.
const USER_CQ_EVENT: Function = Function(c"ib_uverbs:ib_uverbs_cq_event_handler");
const EVENT: Argument = Argument { index: 0, size: 8 };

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

/// The first QPs of a CQ. An array would make a slot too large for the stack.
type FirstQps = KVec<SetOnce<WatchedQp>>;

/// What the searches for a CQ and its QPs have found.
pub(super) struct Searches {
    first_qps: FirstQps,
    /// The CQ as the watch's thread found it, if the hook's search was cut short.
    later: SetOnce<Snapshot>,
}

impl Searches {
    /// Returns the later search and its CQ, unless that has lost QPs since the `first` overrun.
    fn later(&self, first: &OverrunRecord) -> Option<(&Snapshot, &WatchedCq)> {
        let snapshot = self.later.as_ref()?;
        let cq = snapshot.cqs.first()?;
        let is_intact = first
            .cq
            .as_ref()
            .is_none_or(|then| cq.info.users >= then.info.users);
        is_intact.then_some((snapshot, cq))
    }

    /// Returns the CQ of the `first` overrun, with the indices that it had then if they were read.
    pub(super) fn cq(&self, first: &OverrunRecord) -> Option<WatchedCq> {
        let Some((_, later)) = self.later(first) else {
            return first.cq;
        };
        Some(WatchedCq {
            state: first.cq.as_ref().map_or(later.state, |then| then.state),
            has_overrun: Some(true),
            ..*later
        })
    }

    /// Returns its first QPs.
    pub(super) fn qps<'a>(
        &'a self,
        first: &OverrunRecord,
    ) -> impl Iterator<Item = &'a WatchedQp> + Clone + 'a {
        let later = self.later(first);
        let at_once = self.first_qps.iter().map_while(|qp| qp.as_ref());
        let at_once = at_once.take(if later.is_some() { 0 } else { MAX_QPS });
        let later = later
            .into_iter()
            .flat_map(|(snapshot, cq)| snapshot.qps_of(cq));
        Iterator::chain(at_once, later).take(MAX_QPS)
    }
}

/// All overruns of one CQ.
pub(super) type OverrunSlot = Slot<OverrunRecord, Searches>;

pub(super) struct Overruns {
    pub(super) reader: Arc<CqReader>,
    pub(super) create_stacks: Arc<CreateStacks>,
    pub(super) slots: Slots<OverrunRecord, Searches>,
}

impl Overruns {
    #[inline(never)]
    pub(super) fn new(reader: Arc<CqReader>) -> Result<Arc<Self>> {
        let searches = || {
            let mut qps = KVec::with_capacity(MAX_QPS, GFP_KERNEL)?;
            for _ in 0..MAX_QPS {
                qps.push(SetOnce::new(), GFP_KERNEL)?;
            }
            Ok(Searches {
                first_qps: qps,
                later: SetOnce::new(),
            })
        };
        let overruns = Self {
            create_stacks: CreateStacks::new(reader.clone())?,
            reader,
            slots: Slots::new(MAX_CQS, searches)?,
        };
        Ok(Arc::new(overruns, GFP_KERNEL)?)
    }

    /// Tells whether the CQ with the core's number `id` has been recorded.
    pub(super) fn has(&self, id: u32) -> bool {
        let mut cqs = self
            .slots
            .iter()
            .filter_map(|(slot, first)| slot.extra.cq(first));
        cqs.any(|cq| cq.info.id == id)
    }

    /// Repeats each search that stopped at [`MAX_VISITS`], and returns how many CQs have overrun.
    #[inline(never)]
    pub(super) fn finish_searches(&self, worker: &Worker<'_>) -> usize {
        let mut count = 0;
        for (slot, first) in self.slots.iter() {
            count += 1;
            let is_partial = first
                .cq
                .as_ref()
                .map_or(first.is_truncated, |cq| cq.is_partial);
            if !is_partial || slot.extra.later.as_ref().is_some() {
                continue;
            }
            let is_same = |cq: &WatchedCq| match &first.cq {
                Some(then) => cq.info.id == then.info.id,
                // The number may have gone to a new CQ.
                None => cq.number == first.number && cq.has_overrun != Some(false),
            };
            // Without memory for it, the finding says that the search stopped.
            let later = Snapshot::take(&self.reader, worker, &is_same);
            slot.extra.later.populate(later.unwrap_or_default());
        }
        count
    }

    /// Returns the slot of the CQ that has `number` now, if another search would add nothing.
    #[inline(never)]
    fn slot_of(&self, number: u32) -> Option<&OverrunSlot> {
        let is_current = |slot: &OverrunSlot, first| match slot.extra.cq(first) {
            Some(cq) => self.reader.restrack.is_tracked(&cq.info),
            None => first.is_truncated,
        };
        let mut slots = self.slots.iter();
        let found =
            slots.find(|&(slot, first)| first.number == Some(number) && is_current(slot, first));
        found.map(|(slot, _)| slot)
    }

    /// Records `call` if it reports an overrun on this device.
    fn record(&self, call: &Call<'_>) -> Option<()> {
        let restrack = &self.reader.restrack;
        let layout = self.reader.layout();
        let number_of = |cq| layout?.number(cq);
        let overrun = match layout {
            Some(layout) => layout.overrun_cq(call)?,
            None => OverrunCq::At(ObjectEvent::read(Address(call.get(EVENT)))?.object),
        };
        let (info, number, is_truncated) = match overrun {
            OverrunCq::At(cq) => {
                // The hook sees the CQs of all the driver's devices.
                restrack.cq_id(cq)?;
                (restrack.cq(cq), number_of(cq), false)
            }
            OverrunCq::Numbered(number) => {
                if let Some(slot) = self.slot_of(number) {
                    slot.add();
                    return Some(());
                }
                let mut cqs = restrack.cqs(move |cq| number_of(cq) == Some(number));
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
        self.slots.record(key, |searches| OverrunRecord {
            time: sys::now(),
            number,
            is_truncated,
            create_stack: info.and_then(|info| self.create_stacks.of(info.address)),
            cq: info.map(|info| self.find_qps(info, &searches.first_qps)),
        });
        Some(())
    }

    /// Finds the QPs of a CQ, and keeps the first few.
    fn find_qps(&self, info: CqInfo, first_qps: &FirstQps) -> WatchedCq {
        let mut cq = self.reader.cq(info, true);
        let mut entries = first_qps.iter();
        let mut qps = self
            .reader
            .restrack
            .qps(move |address| address == info.address);
        for qp in qps.by_ref().take(MAX_VISITS).flatten() {
            let qp = WatchedQp::new(qp, info.address, self.reader.layout());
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

/// The hook on the driver, or on the core if the driver is not known.
pub(super) enum OverrunHook {
    Entry { _hook: EntryHooks<Overruns> },
    Return(ReturnHooks<Arc<Overruns>>),
}

impl OverrunHook {
    pub(super) fn new(overruns: &Arc<Overruns>) -> Result<Self, DetailedError> {
        let Some(queues) = overruns.reader.layout().map(|layout| layout.queues) else {
            let _hook = EntryHooks::new(&[USER_CQ_EVENT], overruns.clone())?;
            return Ok(Self::Entry { _hook });
        };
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
