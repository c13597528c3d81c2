// SPDX-License-Identifier: GPL-2.0

//! Catches overruns as the driver handles them, which may be in an interrupt.
//!
//! The CQ and its owner can be gone a moment later, so all that a finding says is copied then.

use super::{
    create_stacks::CreateStacks,
    layout::{OverrunCq, QueueLayout},
    view::{Cq, Qp},
};
use crate::{
    drivers::internals::queues::OverrunTest,
    ib::{CqInfo, Registry},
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
/// The most objects of a sort that are looked at, which bounds the time spent in an interrupt.
pub(super) const FARTHEST: usize = 1 << 16;

/// The first overrun of a CQ.
pub(super) struct OverrunRecord {
    pub(super) time: u64,
    pub(super) number: Option<u32>,
    /// Absent if the driver gave a number that no tracked CQ has.
    pub(super) cq: Option<Cq>,
    /// Whether the search for that number ended at [`FARTHEST`].
    pub(super) is_cut: bool,
    /// The index of the stack that made the CQ.
    pub(super) birth: Option<usize>,
}

/// All overruns of one CQ.
#[derive(Default)]
pub(super) struct Case {
    /// What tells the CQ from all others, or 0 while the case is free.
    key: AtomicU64,
    pub(super) count: AtomicU64,
    /// Complete once `first` is set.
    pub(super) qps: [SetOnce<Qp>; MAX_QPS],
    first: SetOnce<OverrunRecord>,
}

pub(super) struct Overruns {
    registry: Arc<Registry>,
    pub(super) layout: Arc<QueueLayout>,
    pub(super) create_stacks: Arc<CreateStacks>,
    cases: KVVec<Case>,
    /// Overruns that came when all cases were taken.
    pub(super) unfiled: AtomicU64,
}

impl Overruns {
    pub(super) fn new(registry: Arc<Registry>, layout: Arc<QueueLayout>) -> Result<Arc<Self>> {
        let mut cases = KVVec::with_capacity(MAX_CQS, GFP_KERNEL)?;
        for _ in 0..MAX_CQS {
            cases.push(Case::default(), GFP_KERNEL)?;
        }
        let overruns = Self {
            create_stacks: CreateStacks::new(registry.clone())?,
            registry,
            layout,
            cases,
            unfiled: AtomicU64::new(0),
        };
        Ok(Arc::new(overruns, GFP_KERNEL)?)
    }

    /// Returns the cases in the order in which they began, up to one that is still being written.
    pub(super) fn cases(&self) -> impl Iterator<Item = (&Case, &OverrunRecord)> {
        (self.cases.iter()).map_while(|case| Some((case, case.first.as_ref()?)))
    }

    fn called(&self, call: &Call<'_>) -> Option<()> {
        let (registry, layout) = (&self.registry, &self.layout);
        let (state, number, is_cut) = match layout.overrun_cq(call)? {
            OverrunCq::At(cq) => {
                registry.cq_id(cq)?;
                (registry.cq(cq), layout.number(cq), false)
            }
            OverrunCq::Numbered(number) => {
                let mut cqs = registry.cqs(move |cq| layout.number(cq) == Some(number));
                let state = cqs.by_ref().take(FARTHEST).flatten().next();
                (state, Some(number), state.is_none() && cqs.next().is_some())
            }
        };
        // Drivers soon use a number again, and the core does not.
        let key = match state {
            Some(state) => 1 << 32 | u64::from(state.id),
            None => 2 << 32 | u64::from(number.unwrap_or_default()),
        };
        for case in &self.cases {
            let held = match case.key.load(Relaxed) {
                0 => case.key.compare_exchange(0, key, Relaxed, Relaxed),
                held => Err(held),
            };
            if held.is_err_and(|held| held != key) {
                continue;
            }
            case.count.fetch_add(1, Relaxed);
            if held.is_ok() {
                case.first.populate(OverrunRecord {
                    time: sys::now(),
                    number,
                    is_cut,
                    birth: state.and_then(|it| self.create_stacks.of(it.address)),
                    cq: state.map(|it| self.survey(it, case)),
                });
            }
            return Some(());
        }
        self.unfiled.fetch_add(1, Relaxed);
        Some(())
    }

    /// Finds the QPs of a CQ, and keeps the first few in `case`.
    fn survey(&self, state: CqInfo, case: &Case) -> Cq {
        let (mut cq, mut places) = (Cq::new(state, Some(&self.layout)), case.qps.iter());
        let mut qps = self.registry.qps(move |it| it == state.address);
        for qp in qps.by_ref().take(FARTHEST).flatten() {
            let qp = Qp::new(qp, state.address, Some(&self.layout));
            cq.add(&qp);
            if let Some(place) = places.next() {
                place.populate(qp);
            }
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
        self.called(call);
    }
}

impl ReturnHandler for Arc<Overruns> {
    fn returned(&self, call: &Call<'_>) {
        self.called(call);
    }
}

/// The hook on the driver.
pub(super) enum Hook {
    Entry { _hook: EntryHooks<Overruns> },
    Return(ReturnHooks<Arc<Overruns>>),
}

impl Hook {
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
    pub(super) fn lapse(&self) -> Option<&'static str> {
        match self {
            Self::Return(hook) if !hook.is_armed() => Some("kprobes or ftrace were switched off"),
            Self::Return(hook) if hook.missed() > 0 => Some("the probe missed some completions"),
            _ => None,
        }
    }
}
