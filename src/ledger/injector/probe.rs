// SPDX-License-Identifier: GPL-2.0

//! Counts requests by their stacks, and fails the one that is armed. This runs inside allocators.

use crate::{
    ledger::Scope,
    sys::{self, thread},
    trace::{stack::Frames, FailureHandler, PendingRequest, Request, StackDepot},
    util::text::Named,
};
use core::sync::atomic::{
    AtomicBool, AtomicU32, AtomicU64, AtomicUsize,
    Ordering::{Acquire, Relaxed, Release},
};
use kernel::{prelude::*, sync::Arc};

/// The most sites in a run. A driver's start-up has over a thousand.
const MAX_SITES: usize = 4096;

/// An entry of an open hash table.
#[derive(Default)]
struct Slot {
    /// Not 0 once the slot is taken.
    key: AtomicU64,
    /// The calls since they were last taken.
    calls: AtomicU32,
    request: AtomicU32,
    /// An index into [`Probe::stacks`].
    stack: AtomicUsize,
}

/// A site, as the probe knows it.
pub(super) struct RawSite {
    pub(super) key: u64,
    pub(super) request: Request,
    pub(super) frames: Frames,
}

pub(super) struct Probe {
    pub(super) scope: Arc<Scope>,
    /// The contexts that may be failed: `scope`, or a part of a track's.
    work: Arc<Scope>,
    /// Whether a softirq counts as the run's if the task under it does.
    has_softirqs: bool,
    slots: KVVec<Slot>,
    /// For each site in the order in which they were seen, its slot plus 1; or 0 until it is ready.
    order: KVVec<AtomicUsize>,
    sites: AtomicUsize,
    stacks: StackDepot,
    pub(super) has_overflowed: AtomicBool,
    pub(super) is_surveying: AtomicBool,
    /// The key of the site to fail, or 0.
    armed: AtomicU64,
    /// The calls from there that are still to come, with the one that fails.
    countdown: AtomicU32,
    /// That call sets the deadline so many nanoseconds ahead.
    patience: AtomicU64,
    deadline: Arc<AtomicU64>,
}

fn filled<T: Default>() -> Result<KVVec<T>> {
    let mut items = KVVec::with_capacity(MAX_SITES, GFP_KERNEL)?;
    for _ in 0..MAX_SITES {
        items.push(T::default(), GFP_KERNEL)?;
    }
    Ok(items)
}

impl Probe {
    pub(super) fn new(
        scope: &Arc<Scope>,
        work: Arc<Scope>,
        has_softirqs: bool,
        deadline: Arc<AtomicU64>,
    ) -> Result<Self> {
        Ok(Self {
            scope: scope.clone(),
            work,
            has_softirqs,
            slots: filled()?,
            order: filled()?,
            sites: AtomicUsize::new(0),
            stacks: StackDepot::new(MAX_SITES)?,
            has_overflowed: AtomicBool::new(false),
            is_surveying: AtomicBool::new(false),
            armed: AtomicU64::new(0),
            countdown: AtomicU32::new(0),
            patience: AtomicU64::new(0),
            deadline,
        })
    }

    /// Tells whether the context of `pending` works for the run.
    fn is_in_scope(&self, pending: &PendingRequest) -> bool {
        let scope = &self.work;
        if scope.is_track() {
            // The track's own threads call the RDMA core for their readings.
            return pending.context.id() != 0 && !thread::is_own();
        }
        let task = pending.interrupted.filter(|_| self.has_softirqs);
        scope.has_caller(pending.context) || task.is_some_and(|task| scope.contains(task))
    }

    /// Counts a call from the site with this `key`.
    #[inline(never)]
    fn count(&self, key: u64, pending: &PendingRequest) {
        let first = (key >> 32) as usize % MAX_SITES;
        for index in Iterator::chain(first..MAX_SITES, 0..first) {
            let Some(slot) = self.slots.get(index) else {
                break;
            };
            match slot.key.compare_exchange(0, key, Relaxed, Relaxed) {
                Ok(_) => self.add_site(index, slot, pending),
                Err(other) if other != key => continue,
                Err(_) => (),
            }
            slot.calls.fetch_add(1, Relaxed);
            return;
        }
        self.has_overflowed.store(true, Relaxed);
    }

    #[cold]
    fn add_site(&self, index: usize, slot: &Slot, pending: &PendingRequest) {
        let frames = self.scope.code.stable_stack(pending.caller);
        // There is room for a stack and a place in the order for each slot.
        slot.stack
            .store(self.stacks.save(&frames).unwrap_or(0), Relaxed);
        slot.request.store(pending.request as u32, Relaxed);
        if let Some(place) = self.order.get(self.sites.fetch_add(1, Relaxed)) {
            place.store(index + 1, Release);
        }
    }

    fn slot(&self, site: usize) -> Option<&Slot> {
        let index = self.order.get(site)?.load(Acquire).checked_sub(1)?;
        self.slots.get(index)
    }

    /// Returns the site that was seen after so many others, if there is one yet.
    pub(super) fn site(&self, site: usize) -> Option<RawSite> {
        let slot = self.slot(site)?;
        Some(RawSite {
            key: slot.key.load(Relaxed),
            request: *Request::ALL.get(slot.request.load(Relaxed) as usize)?,
            frames: self.stacks.get(slot.stack.load(Relaxed))?,
        })
    }

    /// Returns the calls from `site` since this was last asked.
    pub(super) fn take_calls(&self, site: usize) -> u32 {
        self.slot(site)
            .map_or(0, |slot| slot.calls.swap(0, Relaxed))
    }

    /// Has `call` of `site` fail, counted from 1 and from now.
    pub(super) fn arm(&self, site: usize, call: u32, patience: u64) -> Result {
        let key = self.slot(site).ok_or(EINVAL)?.key.load(Relaxed);
        self.patience.store(patience, Relaxed);
        self.deadline.store(0, Relaxed);
        self.countdown.store(call, Relaxed);
        self.armed.store(key, Release);
        Ok(())
    }

    /// Undoes [`Self::arm`], and tells whether that call has come.
    pub(super) fn disarm(&self) -> bool {
        self.armed.store(0, Relaxed);
        let has_come = self.countdown.swap(0, Relaxed) == 0;
        self.deadline.store(0, Relaxed);
        has_come
    }
}

impl FailureHandler for Probe {
    fn fails(&self, pending: PendingRequest) -> bool {
        let armed = self.armed.load(Acquire);
        let is_surveying = self.is_surveying.load(Relaxed);
        let is_waiting = armed != 0 && self.countdown.load(Relaxed) != 0;
        if !(is_surveying || is_waiting) || !self.is_in_scope(&pending) {
            return false;
        }
        let code = &self.scope.code;
        // A softirq or a work item of the run may serve other consumers too.
        let allows_consumers = self.scope.is_track();
        let Some(key) = code.stack_key(pending.caller, pending.request as u64, allows_consumers)
        else {
            return false;
        };
        if is_surveying {
            self.count(key, &pending);
        }
        let count_down = |left: u32| left.checked_sub(1);
        if key != armed || self.countdown.fetch_update(Relaxed, Relaxed, count_down) != Ok(1) {
            return false;
        }
        let deadline = sys::now().saturating_add(self.patience.load(Relaxed));
        self.deadline.store(deadline, Relaxed);
        true
    }
}
