// SPDX-License-Identifier: GPL-2.0

//! The requests and completions of a CQ that the core polls.
//!
//! On such a CQ the `wr_id` of a request is a pointer to an `ib_cqe`, whose function the core calls
//! with the completion. That function only appends to a log, from which [`super::Cq::poll`] reads.
//! It runs in a softirq or a work item, and in two contexts at once while an SRQ is drained.

use crate::sys::c;
use core::{
    cell::UnsafeCell,
    ptr::{from_ref, null_mut},
    sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Ordering::SeqCst},
};
use kernel::{prelude::*, sync::Arc};

/// What the `wr_id` of one request points to. None is used twice, so a completion that comes late
/// or twice still names its own request.
#[repr(C)]
pub(in crate::ib) struct Slot {
    cqe: c::ib_cqe,
    owner: AtomicPtr<Callbacks>,
    /// The caller's `wr_id`.
    id: AtomicU64,
    is_pending: AtomicBool,
}

impl Slot {
    /// Takes the slot for the request `id`, and returns what to post in place of that.
    pub(in crate::ib) fn begin(&self, id: u64) -> *mut c::ib_cqe {
        self.id.store(id, SeqCst);
        self.is_pending.store(true, SeqCst);
        from_ref(self).cast_mut().cast()
    }

    /// Notes that the request has completed, or was refused.
    pub(in crate::ib) fn end(&self) {
        self.is_pending.store(false, SeqCst);
    }

    /// Tells whether the request may still complete.
    pub(in crate::ib) fn is_pending(&self) -> bool {
        self.is_pending.load(SeqCst)
    }
}

/// One completion in the log.
///
/// # Invariants
///
/// `wc` is written once, before `is_ready` is set, and is read only afterwards.
struct Entry {
    wc: UnsafeCell<c::ib_wc>,
    is_ready: AtomicBool,
}

/// Room for all the requests that one CQ will serve.
pub(in crate::ib) struct Callbacks {
    slots: KVVec<Slot>,
    used_slots: AtomicUsize,
    log: KVVec<Entry>,
    /// How many completions have come. Those that the log has no room for are only counted.
    logged: AtomicUsize,
    taken: AtomicUsize,
}

// SAFETY: The pointers in a completion are never followed.
unsafe impl Send for Callbacks {}
// SAFETY: By the invariant of `Entry` no access to a completion races, and the rest is atomic.
unsafe impl Sync for Callbacks {}

impl Callbacks {
    pub(super) fn new(requests: u32) -> Result<Arc<Self>> {
        let mut slots = KVVec::with_capacity(requests as usize, GFP_KERNEL)?;
        let mut log = KVVec::with_capacity(requests as usize, GFP_KERNEL)?;
        for _ in 0..requests {
            let slot = Slot {
                cqe: c::ib_cqe { done: Some(done) },
                owner: AtomicPtr::new(null_mut()),
                id: AtomicU64::new(0),
                is_pending: AtomicBool::new(false),
            };
            slots.push(slot, GFP_KERNEL)?;
            let entry = Entry {
                wc: UnsafeCell::default(),
                is_ready: AtomicBool::new(false),
            };
            log.push(entry, GFP_KERNEL)?;
        }
        let callbacks = Self {
            slots,
            used_slots: AtomicUsize::new(0),
            log,
            logged: AtomicUsize::new(0),
            taken: AtomicUsize::new(0),
        };
        let callbacks = Arc::new(callbacks, GFP_KERNEL)?;
        for slot in &callbacks.slots {
            slot.owner.store(Arc::as_ptr(&callbacks).cast_mut(), SeqCst);
        }
        Ok(callbacks)
    }

    /// Returns `count` unused slots, or fails with `ENOSPC`.
    pub(in crate::ib) fn reserve(&self, count: usize) -> Result<&[Slot]> {
        let first = self.used_slots.fetch_add(count, SeqCst);
        let unused = self.slots.get(first..);
        unused.and_then(|slots| slots.get(..count)).ok_or(ENOSPC)
    }

    /// Tells whether any request may still complete.
    pub(in crate::ib) fn has_pending(&self) -> bool {
        self.slots.iter().any(Slot::is_pending)
    }

    /// Moves the oldest completions of the log to `wcs`, and returns how many those are.
    ///
    /// Fails with `EOVERFLOW` once there have been more completions than there can be requests.
    pub(super) fn take(&self, wcs: &mut [c::ib_wc]) -> Result<usize> {
        let mut count = 0;
        while let Some(wc) = wcs.get_mut(count) {
            let index = self.taken.load(SeqCst);
            let Some(entry) = self.log.get(index) else {
                let has_overflowed = count == 0 && self.logged.load(SeqCst) > index;
                return (!has_overflowed).then_some(count).ok_or(EOVERFLOW);
            };
            if !entry.is_ready.load(SeqCst) {
                break;
            }
            let claimed = self
                .taken
                .compare_exchange(index, index + 1, SeqCst, SeqCst);
            if claimed.is_ok() {
                // SAFETY: The entry is ready, so by its invariant nothing writes it.
                *wc = unsafe { *entry.wc.get() };
                count += 1;
            }
        }
        Ok(count)
    }
}

/// The function of every `ib_cqe`.
///
/// # Safety
///
/// `wc` must be valid, and its `wr_cqe` must come from [`Slot::begin`] on live [`Callbacks`].
unsafe extern "C" fn done(_: *mut c::ib_cq, wc: *mut c::ib_wc) {
    // SAFETY: The caller guarantees the completion and its slot, which starts with the `ib_cqe` and
    // points to the `Callbacks` that hold it.
    let (mut wc, slot, callbacks) = unsafe {
        let slot = &*(*wc).__bindgen_anon_1.wr_cqe.cast::<Slot>();
        (*wc, slot, &*slot.owner.load(SeqCst))
    };
    wc.__bindgen_anon_1.wr_id = slot.id.load(SeqCst);
    if let Some(entry) = callbacks.log.get(callbacks.logged.fetch_add(1, SeqCst)) {
        // SAFETY: No other call gets this index, and nothing reads an entry that is not ready.
        unsafe { entry.wc.get().write(wc) };
        // INVARIANT: Just written.
        entry.is_ready.store(true, SeqCst);
    }
    // This is the last access, since the memory may be freed once nothing is pending.
    slot.end();
}
