// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

mod callbacks;

pub(super) use callbacks::{Callbacks, Slot};

use super::{
    counters::{completion_handler, event_handler, HandlerContext},
    types::{Arming, Completion, CqKind, Object, Opcode, PollContext, Status},
    Device, EventCounters, Handle, OWNER,
};
use crate::sys::{self, c, compat};
use core::{
    ptr::null_mut,
    slice,
    sync::atomic::{AtomicU32, Ordering::SeqCst},
};
use kernel::{
    error::to_result,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

/// The bit of `wr_id` by which a CQ knows the completion of a `REG_MR` request, even one that
/// failed and so has no opcode. Callers never see it.
pub(super) const REGISTRATION_TAG: u64 = 1 << 56;

/// Room for the result of one poll. It is too large for the stack.
pub(crate) struct WcBatch {
    wcs: [c::ib_wc; Self::CAPACITY],
}

// SAFETY: It holds only integers and raw pointers.
unsafe impl Zeroable for WcBatch {}

impl WcBatch {
    /// The most completions that one poll returns.
    pub(crate) const CAPACITY: usize = 16;

    /// Allocates one.
    pub(crate) fn new() -> Result<KBox<Self>> {
        KBox::init(pin_init::init_zeroed::<Self>(), GFP_KERNEL)
    }
}

/// The completions that one poll returned.
pub(crate) struct Completions<'b>(slice::Iter<'b, c::ib_wc>);

impl Iterator for Completions<'_> {
    type Item = Completion;

    fn next(&mut self) -> Option<Completion> {
        self.0.next().map(decode)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}

impl ExactSizeIterator for Completions<'_> {}

fn wr_id(wc: &c::ib_wc) -> u64 {
    // SAFETY: The batch began as zeros, and any eight bytes are a `u64`.
    unsafe { wc.__bindgen_anon_1.wr_id }
}

fn decode(wc: &c::ib_wc) -> Completion {
    // SAFETY: Both members are 32-bit integers.
    let extra = unsafe { wc.ex.invalidate_rkey };
    let has = |flag: c::ib_wc_flags| wc.wc_flags as u32 & flag != 0;
    Completion {
        id: wr_id(wc),
        status: Status(wc.status),
        vendor: wc.vendor_err,
        qp: wc.qp as u64,
        opcode: match wc.opcode {
            c::IB_WC_SEND => Some(Opcode::Send),
            c::IB_WC_RDMA_WRITE => Some(Opcode::Write),
            c::IB_WC_RDMA_READ => Some(Opcode::Read),
            c::IB_WC_COMP_SWAP => Some(Opcode::CompareSwap),
            c::IB_WC_FETCH_ADD => Some(Opcode::FetchAdd),
            c::IB_WC_REG_MR => Some(Opcode::Register),
            c::IB_WC_LOCAL_INV => Some(Opcode::Invalidate),
            c::IB_WC_RECV => Some(Opcode::Receive),
            c::IB_WC_RECV_RDMA_WITH_IMM => Some(Opcode::WriteImm),
            _ => None,
        },
        bytes: wc.byte_len,
        immediate: has(c::IB_WC_WITH_IMM).then_some(u32::from_be(extra)),
        invalidated_rkey: has(c::IB_WC_WITH_INVALIDATE).then_some(extra),
        src_qp: wc.src_qp,
    }
}

fn init_attr(entries: u32) -> c::ib_cq_init_attr {
    c::ib_cq_init_attr {
        // The core warns about a size of zero.
        cqe: entries.max(1),
        ..Default::default()
    }
}

/// A completion queue.
///
/// # Invariants
///
/// - `raw` is a CQ of `device`, from the verb that `kind` names. This value owns it, or has claimed
///   `claimed` entries of it from the pool.
/// - The handlers of a CQ that was created are given `context`. Any other has `callbacks`, and each
///   request of ours that completes on it has a [`Slot`] of those, or null, as its `wr_id`.
/// - `registrations` is not 0 while a QP that sends to this CQ has a `REG_MR` request queued.
pub(crate) struct Cq<'a> {
    pub(super) raw: Handle<c::ib_cq>,
    pub(super) device: &'a Device,
    context: HandlerContext,
    callbacks: Option<Arc<Callbacks>>,
    registrations: AtomicU32,
    claimed: u16,
    kind: CqKind,
}

impl<'a> Cq<'a> {
    /// Creates a CQ of at least `entries`, whose events are ignored.
    pub(crate) fn new(device: &'a Device, entries: u32) -> Result<Self> {
        Self::create(device, init_attr(entries), HandlerContext::default())
    }

    /// Creates a CQ whose events are counted, and signal `wakeup` if there is one.
    pub(crate) fn counted(
        device: &'a Device,
        entries: u32,
        wakeup: Option<&Arc<sys::Completion>>,
    ) -> Result<Self> {
        let context = HandlerContext::counting(wakeup.cloned())?;
        Self::create(device, init_attr(entries), context)
    }

    /// Gets a CQ of any kind on a completion vector, which the pool takes only as a hint.
    ///
    /// One that is created counts its events. Any other serves only `entries` requests in all.
    pub(crate) fn of_kind(
        device: &'a Device,
        kind: CqKind,
        entries: u16,
        vector: u16,
    ) -> Result<Self> {
        let size = u32::from(entries);
        // Adapters index a table by the vector, and the pool would grow for ever to fit the size.
        if u32::from(vector) >= device.vectors() || !(1..=device.largest().cqe).contains(&size) {
            return Err(EINVAL);
        }
        let context = match kind {
            CqKind::Created => {
                let mut attr = init_attr(size);
                attr.comp_vector = vector.into();
                return Self::create(device, attr, HandlerContext::counting(None)?);
            }
            CqKind::Pooled(PollContext::Direct) => return Err(EINVAL),
            CqKind::Allocated(context) | CqKind::Pooled(context) => match context {
                PollContext::Direct => c::IB_POLL_DIRECT,
                PollContext::Softirq => c::IB_POLL_SOFTIRQ,
                PollContext::Workqueue => c::IB_POLL_WORKQUEUE,
                PollContext::UnboundWorkqueue => c::IB_POLL_UNBOUND_WORKQUEUE,
            },
        };
        let callbacks = Callbacks::new(size)?;
        let (raw, name) = (device.as_ptr(), OWNER.as_char_ptr());
        // SAFETY: The device is valid and outlives the CQ, the name is static, and the other
        // arguments were checked above.
        let raw = Handle::new(unsafe {
            if kind.is_pooled() {
                c::ib_cq_pool_get(raw, size, vector.into(), context)
            } else {
                c::__ib_alloc_cq(
                    raw,
                    null_mut(),
                    entries.into(),
                    vector.into(),
                    context,
                    name,
                )
            }
        })?;
        // INVARIANT: Just obtained. Posting gives each request its slot.
        Ok(Self {
            raw,
            device,
            context: HandlerContext::default(),
            callbacks: Some(callbacks),
            registrations: AtomicU32::new(0),
            claimed: entries,
            kind,
        })
    }

    pub(super) fn create(
        device: &'a Device,
        attr: c::ib_cq_init_attr,
        context: HandlerContext,
    ) -> Result<Self> {
        // SAFETY: The device is valid and the name is static. The device and the context outlive
        // the CQ, and the context is of the type that the handlers expect.
        let raw = Handle::new(unsafe {
            c::__ib_create_cq(
                device.as_ptr(),
                Some(completion_handler),
                Some(event_handler),
                context.as_ptr(),
                &attr,
                OWNER.as_char_ptr(),
            )
        });
        let raw = raw.map_err(|error| device.record_refusal(Object::Cq, error))?;
        // INVARIANT: Just created.
        Ok(Self {
            raw,
            device,
            context,
            callbacks: None,
            registrations: AtomicU32::new(0),
            claimed: 0,
            kind: CqKind::Created,
        })
    }

    /// Returns the slots for its requests, if the core polls it.
    pub(super) fn callbacks(&self) -> Option<&Callbacks> {
        self.callbacks.as_deref()
    }

    pub(super) fn is_pooled(&self) -> bool {
        self.kind.is_pooled()
    }

    /// Returns how many entries were granted.
    pub(crate) fn entries(&self) -> u32 {
        // SAFETY: The CQ is valid by the type invariant, and is never resized.
        compat::unsigned(unsafe { (*self.raw.as_ptr()).cqe })
    }

    /// Returns the counts of its events, which stay 0 unless it was made by [`Self::counted`].
    pub(crate) fn events(&self) -> &EventCounters {
        self.context.counters()
    }

    /// Returns how many overruns have been counted.
    pub(crate) fn overruns(&self) -> u32 {
        self.events().overruns()
    }

    /// Takes up to [`WcBatch::CAPACITY`] completions. Fewer means that the CQ was emptied.
    ///
    /// If the core polls the CQ, these are the completions that it has handed over.
    pub(crate) fn poll<'b>(&self, batch: &'b mut WcBatch) -> Result<Completions<'b>> {
        let (raw, capacity) = (self.raw.as_ptr(), WcBatch::CAPACITY as c_int);
        let count = if let Some(callbacks) = self.callbacks() {
            if self.kind == CqKind::Allocated(PollContext::Direct) {
                // SAFETY: By the type invariant the CQ is valid, and each `wr_id` is a live slot.
                unsafe { c::ib_process_cq_direct(raw, capacity) };
            }
            callbacks.take(&mut batch.wcs)?
        } else {
            // SAFETY: The CQ is valid by the type invariant, and the batch has room for that many.
            let count = unsafe { c::rdmastress_poll_cq(raw, capacity, batch.wcs.as_mut_ptr()) };
            to_result(count).map(|()| count as usize)?
        };
        let wcs = batch.wcs.get_mut(..count).ok_or(EOVERFLOW)?;
        if self.awaits_registration() {
            for wc in &mut *wcs {
                if wr_id(wc) & REGISTRATION_TAG != 0 && self.remove_registration() {
                    wc.__bindgen_anon_1.wr_id = wr_id(wc) & !REGISTRATION_TAG;
                }
            }
        }
        Ok(Completions(wcs.iter()))
    }

    /// Polls until the CQ is empty, gives each batch to `each`, and returns the number taken.
    ///
    /// It stops once it has taken more than `limit`, since a CQ that has overrun may never become
    /// empty. Some drivers return a short batch from a CQ that is not empty, so only a poll of
    /// nothing ends it. A caller that will poll again anyway gives no limit, and saves that poll.
    ///
    /// The outer error is that of `ib_poll_cq`, and the inner one that of `each`.
    pub(crate) fn drain<E>(
        &self,
        batch: &mut WcBatch,
        limit: Option<usize>,
        mut each: impl FnMut(Completions<'_>) -> Result<(), E>,
    ) -> Result<Result<usize, E>> {
        let mut total = 0usize;
        loop {
            let completions = self.poll(batch)?;
            let count = completions.len();
            if count > 0 {
                if let Err(error) = each(completions) {
                    return Ok(Err(error));
                }
            }
            total = total.saturating_add(count);
            let is_done = match limit {
                Some(limit) => count == 0 || total > limit,
                None => count < WcBatch::CAPACITY,
            };
            if is_done {
                return Ok(Ok(total));
            }
        }
    }

    /// Asks for an event at the next completion, and tells whether one may have been missed since
    /// the last poll. If so, the caller must poll again.
    pub(crate) fn arm(&self) -> Result<bool> {
        self.arm_for(Arming {
            solicited: false,
            report_missed: true,
        })
    }

    /// Like [`Self::arm`], in any mode. Fails with `EINVAL` if the core polls the CQ.
    pub(crate) fn arm_for(&self, arming: Arming) -> Result<bool> {
        if self.kind != CqKind::Created {
            return Err(EINVAL);
        }
        let mut flags = if arming.solicited {
            c::IB_CQ_SOLICITED
        } else {
            c::IB_CQ_NEXT_COMP
        };
        if arming.report_missed {
            flags |= c::IB_CQ_REPORT_MISSED_EVENTS;
        }
        // SAFETY: The CQ is valid by the type invariant, and has a completion handler.
        let missed = unsafe { c::rdmastress_arm_cq(self.raw.as_ptr(), flags) };
        to_result(missed).map(|()| missed > 0)
    }

    /// Counts a `REG_MR` request that is about to be posted.
    pub(super) fn add_registration(&self) {
        self.registrations.fetch_add(1, SeqCst);
    }

    /// Counts one as completed or refused, and tells whether there was any.
    pub(super) fn remove_registration(&self) -> bool {
        let decrement = |count: u32| count.checked_sub(1);
        let updated = self.registrations.fetch_update(SeqCst, SeqCst, decrement);
        updated.is_ok()
    }

    /// Tells whether a `REG_MR` request has been posted whose completion has not been polled.
    pub(super) fn awaits_registration(&self) -> bool {
        self.registrations.load(SeqCst) > 0
    }

    /// Tells whether a request of ours may still be executed and complete here.
    pub(super) fn is_in_use(&self) -> bool {
        // The QPs of a pooled CQ may be anybody's.
        if self.is_pooled() {
            return self.callbacks().is_some_and(Callbacks::has_pending);
        }
        // SAFETY: The CQ is valid by the type invariant, and `usecnt` is only accessed atomically.
        let users = unsafe { Atomic::from_ptr(&raw mut (*self.raw.as_ptr()).usecnt.counter) };
        users.load(Relaxed) > 0
    }
}

impl Drop for Cq<'_> {
    fn drop(&mut self) {
        let raw = self.raw.as_ptr();
        let result = match self.kind {
            // SAFETY: By the type invariant we own the CQ. The core refuses if a QP still uses it.
            CqKind::Created => unsafe { c::ib_destroy_cq_user(raw, null_mut()) },
            _ if self.is_in_use() => EBUSY.to_errno(),
            CqKind::Allocated(_) => {
                // SAFETY: By the type invariant we own the CQ, and no QP uses it. This waits for
                // the core to stop polling, so the slots can be freed afterwards.
                unsafe { c::ib_free_cq(raw) };
                0
            }
            CqKind::Pooled(_) => {
                // SAFETY: By the type invariant we have claimed that many entries.
                unsafe { c::ib_cq_pool_put(raw, self.claimed.into()) };
                0
            }
        };
        self.device.record_destroy(result);
        if result != 0 {
            self.context.leak();
            core::mem::forget(self.callbacks.take());
        }
    }
}
