// SPDX-License-Identifier: GPL-2.0

//! Posts work requests, including ones that are wrong on purpose.
//!
//! A local DMA lkey covers all memory, and the device checks no address that comes with it: rxe and
//! siw just call `memcpy()`. So a caller never supplies a local address, and no request can reach
//! memory outside a [`Buffer`]:
//!
//! - With the local DMA lkey or inline data, an SGE is a checked range of the queue's buffer.
//! - With any other lkey, and with any rkey, the device checks the address against an MR of the
//!   QP's PD. Those map only buffers. The one exception is a PD from [`Pd::with_global_rkey`],
//!   whose user has agreed to trust the peer with all memory.
//! - The structure that a driver casts a request to follows from the QP's type and the opcode. The
//!   AH or MR in it outlives the request.
//! - If the core polls the CQ, it follows the `wr_id`, which is therefore replaced with a [`Slot`].

use super::Qp;
use crate::{
    ib::{
        cq::{Callbacks, Slot, REGISTRATION_TAG},
        types::{Opcode, Posted},
        Buffer, Cq, MappedMr, MrKeys, Pd, Span, Srq,
    },
    sys::c,
};
use core::{
    mem::offset_of,
    ops::Range,
    ptr::{from_mut, null, null_mut},
    slice,
};
use kernel::{error::to_result, prelude::*};

/// The most SGEs of a request that is posted alone. The longest message spans this many chunks.
const MAX_SINGLE_SGES: usize = 4;

/// What an MR is registered for, beside local reads.
#[derive(Clone, Copy, Default)]
pub(crate) struct Access {
    /// `IB_ACCESS_LOCAL_WRITE`.
    pub(crate) local_write: bool,
    /// `IB_ACCESS_REMOTE_READ`.
    pub(crate) remote_read: bool,
    /// `IB_ACCESS_REMOTE_WRITE`. On iWARP, the sink of a READ needs this too.
    pub(crate) remote_write: bool,
    /// `IB_ACCESS_REMOTE_ATOMIC`.
    pub(crate) remote_atomic: bool,
}

/// A send or receive request. Fields that its opcode has no use for are ignored.
#[derive(Clone, Copy, Default)]
pub(crate) struct WorkRequest<'a> {
    /// The `wr_id`. Bit 56 is reserved.
    pub(crate) id: u64,
    /// What it does.
    pub(crate) opcode: Opcode,
    /// The local memory, in the queue's buffer or in the MR of `local_mr`.
    pub(crate) spans: &'a [Span],
    /// The keys to use in place of the local DMA lkey.
    pub(crate) local_mr: Option<MrKeys<'a>>,
    /// Whether to corrupt the lkey.
    pub(crate) wrong_lkey: bool,
    /// Whether it lacks `IB_SEND_SIGNALED`.
    pub(crate) unsignalled: bool,
    /// `IB_SEND_FENCE`.
    pub(crate) fence: bool,
    /// `IB_SEND_SOLICITED`.
    pub(crate) solicited: bool,
    /// `IB_SEND_INLINE`.
    pub(crate) inline: bool,
    /// `IB_SEND_IP_CSUM`.
    pub(crate) checksum: bool,
    /// The immediate data, in host byte order.
    pub(crate) immediate: u32,
    /// The key to invalidate.
    pub(crate) invalidate_rkey: u32,
    /// The remote address of RDMA or an atomic.
    pub(crate) remote_addr: u64,
    /// The key for that address.
    pub(crate) rkey: u32,
    /// What an atomic compares with or adds.
    pub(crate) compare_add: u64,
    /// What an atomic swaps in.
    pub(crate) swap: u64,
    /// The QP that a datagram is for.
    pub(crate) remote_qpn: u32,
    /// The Q_Key of a datagram.
    pub(crate) remote_qkey: u32,
    /// The MR that `REG_MR` registers, and for what.
    pub(crate) registration: Option<(&'a MappedMr<'a>, Access)>,
}

impl<'a> WorkRequest<'a> {
    /// Returns a signalled request on `span` of the queue's buffer. An empty span takes no SGE.
    pub(crate) fn new(opcode: Opcode, id: u64, span: &'a Span) -> Self {
        let spans = if span.bytes == 0 {
            &[]
        } else {
            slice::from_ref(span)
        };
        Self {
            id,
            opcode,
            spans,
            ..Self::default()
        }
    }

    fn header(&self) -> c::ib_send_wr {
        let flags = flag(!self.unsignalled, c::IB_SEND_SIGNALED)
            | flag(self.fence, c::IB_SEND_FENCE)
            | flag(self.solicited, c::IB_SEND_SOLICITED)
            | flag(self.inline, c::IB_SEND_INLINE)
            | flag(self.checksum, c::IB_SEND_IP_CSUM);
        let mut header = c::ib_send_wr {
            opcode: raw_opcode(self.opcode),
            send_flags: flags as c_int,
            ..Default::default()
        };
        header.__bindgen_anon_1.wr_id = self.id;
        match self.opcode {
            Opcode::SendInv | Opcode::ReadInv | Opcode::Invalidate => {
                header.ex.invalidate_rkey = self.invalidate_rkey
            }
            _ => header.ex.imm_data = self.immediate.to_be(),
        }
        header
    }
}

fn flag<T: Default>(is_set: bool, flag: T) -> T {
    if is_set {
        flag
    } else {
        T::default()
    }
}

fn raw_opcode(opcode: Opcode) -> c::ib_wr_opcode {
    match opcode {
        Opcode::Send | Opcode::Receive => c::IB_WR_SEND,
        Opcode::SendImm => c::IB_WR_SEND_WITH_IMM,
        Opcode::SendInv => c::IB_WR_SEND_WITH_INV,
        Opcode::Write => c::IB_WR_RDMA_WRITE,
        Opcode::WriteImm => c::IB_WR_RDMA_WRITE_WITH_IMM,
        Opcode::Read => c::IB_WR_RDMA_READ,
        Opcode::ReadInv => c::IB_WR_RDMA_READ_WITH_INV,
        Opcode::CompareSwap => c::IB_WR_ATOMIC_CMP_AND_SWP,
        Opcode::FetchAdd => c::IB_WR_ATOMIC_FETCH_AND_ADD,
        Opcode::Register => c::IB_WR_REG_MR,
        Opcode::Invalidate => c::IB_WR_LOCAL_INV,
        Opcode::MaskedCompareSwap => c::IB_WR_MASKED_ATOMIC_CMP_AND_SWP,
        Opcode::MaskedFetchAdd => c::IB_WR_MASKED_ATOMIC_FETCH_AND_ADD,
        Opcode::AtomicWrite => c::IB_WR_ATOMIC_WRITE,
        Opcode::Flush => c::IB_WR_FLUSH,
        Opcode::BindMw => c::IB_WR_BIND_MW,
        Opcode::Lso => c::IB_WR_LSO,
    }
}

/// Returns a key that differs from `key` in its index.
///
/// The result has a high index. Adapters reserve low ones for keys that cover all memory.
pub(crate) fn wrong_key(key: u32) -> u32 {
    const HIGH_BIT: u32 = 1 << 22;
    if key & HIGH_BIT == 0 {
        key | HIGH_BIT
    } else {
        key ^ (HIGH_BIT << 1)
    }
}

/// A request as the driver sees it. It is as large as any structure that a driver may cast it to.
#[derive(Clone, Copy)]
#[repr(C)]
union RawWr {
    header: c::ib_send_wr,
    rdma: c::ib_rdma_wr,
    atomic: c::ib_atomic_wr,
    reg: c::ib_reg_wr,
    ud: c::ib_ud_wr,
}

// SAFETY: Every member holds only integers and raw pointers.
unsafe impl Zeroable for RawWr {}

// A receive is built as the start of a send.
static_assert!(offset_of!(c::ib_recv_wr, next) == offset_of!(c::ib_send_wr, next));
static_assert!(offset_of!(c::ib_recv_wr, sg_list) == offset_of!(c::ib_send_wr, sg_list));
static_assert!(offset_of!(c::ib_recv_wr, num_sge) == offset_of!(c::ib_send_wr, num_sge));
static_assert!(
    offset_of!(c::ib_recv_wr, __bindgen_anon_1) == offset_of!(c::ib_send_wr, __bindgen_anon_1)
);

/// Room to build the requests that one call posts. It is too large for the stack.
pub(crate) struct WrChain {
    wrs: [RawWr; Self::MAX_WRS],
    sges: [c::ib_sge; Self::MAX_SGES],
}

// SAFETY: It holds only integers and raw pointers.
unsafe impl Zeroable for WrChain {}

impl WrChain {
    /// The most requests in a chain.
    pub(crate) const MAX_WRS: usize = 16;
    /// The most SGEs in all requests of a chain.
    pub(crate) const MAX_SGES: usize = 192;

    /// Allocates one.
    pub(crate) fn new() -> Result<KBox<Self>> {
        KBox::init(pin_init::init_zeroed::<Self>(), GFP_KERNEL)
    }
}

#[derive(Clone, Copy)]
enum WorkQueue<'q> {
    Send(&'q Qp<'q>),
    Receive(&'q Qp<'q>),
    Shared(&'q Srq<'q>),
}

impl<'q> WorkQueue<'q> {
    fn memory(self) -> (&'q Pd<'q>, Option<&'q Buffer<'q>>) {
        match self {
            Self::Send(qp) | Self::Receive(qp) => (qp.pd, qp.buffer.as_deref()),
            Self::Shared(srq) => (srq.pd, srq.buffer.as_deref()),
        }
    }

    /// Returns the slots of the CQ that its requests complete on, if the core polls that.
    fn callbacks(self) -> Option<&'q Callbacks> {
        match self {
            Self::Send(qp) | Self::Receive(qp) => qp.send_cq.callbacks(),
            Self::Shared(srq) => srq.cq?.callbacks(),
        }
    }

    /// Writes the SGEs of `request` to `sges`, and returns how many there are.
    fn build_sges(self, request: &WorkRequest<'_>, sges: &mut [c::ib_sge]) -> Result<usize> {
        let (pd, buffer) = self.memory();
        let properties = pd.device.properties();
        let dma_lkey = pd.local_dma_lkey();
        let mut lkey = request.local_mr.map_or(dma_lkey, |mr| mr.lkey);
        if request.wrong_lkey {
            lkey = wrong_key(lkey);
        }
        // An MR's address must never come with a key that covers all memory. A key that is corrupt
        // or from another device could be such a one.
        let is_unchecked = |mr: MrKeys<'_>| lkey == dma_lkey || !mr.device.is(pd.device);
        // The SGEs of inline data hold CPU addresses, which an adapter that ignores the flag would
        // use for DMA.
        let is_inline_unsafe = request.inline
            && !properties.uses_cpu_addresses
            && (request.opcode.scatters() || !matches!(self, Self::Send(qp) if qp.has_inline));
        if request.local_mr.is_some_and(is_unchecked) || is_inline_unsafe {
            return Err(EINVAL);
        }

        let mut count = 0;
        let mut push = |addr, length| -> Result {
            *sges.get_mut(count).ok_or(EMSGSIZE)? = c::ib_sge { addr, length, lkey };
            count += 1;
            Ok(())
        };
        for span in request.spans {
            // Some adapters take a length of 0 for 2 GiB.
            if span.bytes == 0 && !properties.accepts_empty_sges {
                return Err(EINVAL);
            }
            if let Some(mr) = request.local_mr.filter(|_| !request.inline) {
                push(mr.iova.wrapping_add(span.offset as u64), span.bytes)?;
                continue;
            }
            let buffer = buffer.ok_or(EINVAL)?;
            if span.bytes == 0 {
                push(buffer.segment(span.offset, 0)?.dma_address, 0)?;
            }
            buffer.for_each_segment(span.offset, span.bytes as usize, |segment| {
                if request.inline {
                    push(segment.memory as u64, segment.bytes as u32)
                } else {
                    push(segment.dma_address, segment.bytes as u32)
                }
            })?;
        }
        Ok(count)
    }

    /// Builds `request` in `raw`, with its SGEs at the start of `sges`. Returns the rest of `sges`.
    fn build<'s>(
        self,
        request: &WorkRequest<'_>,
        raw: &mut RawWr,
        sges: &'s mut [c::ib_sge],
    ) -> Result<&'s mut [c::ib_sge]> {
        let is_receive = request.opcode == Opcode::Receive;
        if request.id & REGISTRATION_TAG != 0 || is_receive == matches!(self, Self::Send(_)) {
            return Err(EINVAL);
        }
        // Only its completion shows that a request has left a pooled CQ.
        if request.unsignalled && matches!(self, Self::Send(qp) if qp.send_cq.is_pooled()) {
            return Err(EINVAL);
        }
        let count = self.build_sges(request, sges)?;
        let (used, rest) = sges.split_at_mut_checked(count).ok_or(EMSGSIZE)?;
        let mut wr = request.header();
        wr.sg_list = used.as_mut_ptr();
        wr.num_sge = count as c_int;

        *raw = Zeroable::zeroed();
        match self {
            Self::Receive(_) | Self::Shared(_) => raw.header = wr,
            // A UD QP follows the AH pointer whatever the opcode is.
            Self::Send(qp) if qp.qp_type() == c::IB_QPT_UD => {
                let ah = qp.ah.filter(|_| request.opcode != Opcode::Register);
                raw.ud = c::ib_ud_wr {
                    wr,
                    ah: ah.ok_or(EINVAL)?.raw.as_ptr(),
                    remote_qpn: request.remote_qpn,
                    remote_qkey: request.remote_qkey,
                    ..Default::default()
                };
            }
            Self::Send(qp) if request.opcode == Opcode::Register => {
                let (mr, access) = request.registration.ok_or(EINVAL)?;
                // The MR can be freed only once its CQ has shown this request to be complete.
                if request.unsignalled || !core::ptr::eq(mr.cq, qp.send_cq) {
                    return Err(EINVAL);
                }
                wr.__bindgen_anon_1.wr_id = request.id | REGISTRATION_TAG;
                let access = flag(access.local_write, c::IB_ACCESS_LOCAL_WRITE)
                    | flag(access.remote_read, c::IB_ACCESS_REMOTE_READ)
                    | flag(access.remote_write, c::IB_ACCESS_REMOTE_WRITE)
                    | flag(access.remote_atomic, c::IB_ACCESS_REMOTE_ATOMIC);
                raw.reg = c::ib_reg_wr {
                    wr,
                    mr: mr.as_ptr(),
                    key: mr.keys().rkey,
                    access: access as c_int,
                };
            }
            Self::Send(_) if request.opcode.is_atomic() => {
                raw.atomic = c::ib_atomic_wr {
                    wr,
                    remote_addr: request.remote_addr,
                    rkey: request.rkey,
                    compare_add: request.compare_add,
                    swap: request.swap,
                    ..Default::default()
                };
            }
            Self::Send(_) => {
                raw.rdma = c::ib_rdma_wr {
                    wr,
                    remote_addr: request.remote_addr,
                    rkey: request.rkey,
                };
            }
        }
        Ok(rest)
    }

    /// Links `wrs` and gives them to the driver. They are refused with `ENOSPC` if they need slots
    /// and the CQ has none left.
    ///
    /// # Safety
    ///
    /// `wrs` must not be empty. Each must have been made by [`Self::build`] for this queue, and its
    /// SGEs must be unchanged. The send CQ must have been told of each registration.
    unsafe fn submit(self, wrs: &mut [RawWr]) -> Posted {
        let slots = self
            .callbacks()
            .map(|callbacks| callbacks.reserve(wrs.len()));
        let Ok(slots) = slots.unwrap_or(Ok(&[])) else {
            return Posted::Refused(ENOSPC, Some(0));
        };
        for (wr, slot) in wrs.iter_mut().zip(slots) {
            // SAFETY: `build` has written the header, with a number as its `wr_id`.
            let id = unsafe { wr.header.__bindgen_anon_1.wr_id };
            wr.header.__bindgen_anon_1.wr_cqe = slot.begin(id);
        }
        let mut first = null_mut();
        for wr in wrs.iter_mut().rev() {
            wr.header.next = first;
            first = from_mut(wr).cast();
        }
        let mut bad_wr = null::<RawWr>();
        let bad = from_mut(&mut bad_wr);
        // SAFETY: The queue is valid by its type invariant, and the driver copies the chain before
        // it returns. The caller guarantees what the module's documentation says of each request.
        let result = unsafe {
            match self {
                Self::Send(qp) => c::rdmastress_post_send(qp.raw.as_ptr(), first, bad.cast()),
                Self::Receive(qp) => {
                    c::rdmastress_post_recv(qp.raw.as_ptr(), first.cast(), bad.cast())
                }
                Self::Shared(srq) => {
                    c::rdmastress_post_srq_recv(srq.raw.as_ptr(), first.cast(), bad.cast())
                }
            }
        };
        match to_result(result) {
            Ok(()) => Posted::All,
            Err(error) => {
                let bad_index = wrs.iter().position(|wr| core::ptr::eq(wr, bad_wr));
                let refused = slots.iter().skip(bad_index.unwrap_or(slots.len()));
                refused.for_each(Slot::end);
                Posted::Refused(error, bad_index)
            }
        }
    }

    /// Builds `requests` in `wrs` and `sges`, and posts them as one chain.
    fn post_chain(
        self,
        requests: &[WorkRequest<'_>],
        wrs: &mut [RawWr],
        mut sges: &mut [c::ib_sge],
    ) -> Result<Posted> {
        let wrs = wrs.get_mut(..requests.len()).ok_or(E2BIG)?;
        if wrs.is_empty() {
            return Ok(Posted::All);
        }
        for (request, raw) in requests.iter().zip(&mut *wrs) {
            sges = self.build(request, raw, sges)?;
        }
        let cqs_of_registrations = |from: usize| {
            let registrations = requests.iter().skip(from);
            registrations
                .filter(|request| request.opcode == Opcode::Register)
                .filter_map(|request| request.registration.map(|(mr, _)| mr.cq))
        };
        cqs_of_registrations(0).for_each(Cq::add_registration);
        // SAFETY: There are some, all were just built, and the CQ has been told.
        let posted = unsafe { self.submit(wrs) };
        // If the driver does not say where it stopped, any request may have been queued.
        if let Posted::Refused(_, Some(bad_index)) = posted {
            cqs_of_registrations(bad_index).for_each(|cq| _ = cq.remove_registration());
        }
        Ok(posted)
    }

    fn post(self, request: &WorkRequest<'_>) -> Result {
        let mut wrs = [Zeroable::zeroed()];
        let mut sges = [c::ib_sge::default(); MAX_SINGLE_SGES];
        self.post_chain(slice::from_ref(request), &mut wrs, &mut sges)?
            .result()
    }
}

impl Qp<'_> {
    fn queue_for(&self, request: &WorkRequest<'_>) -> WorkQueue<'_> {
        match (request.opcode, self.srq) {
            (Opcode::Receive, Some(srq)) => WorkQueue::Shared(srq),
            (Opcode::Receive, None) => WorkQueue::Receive(self),
            _ => WorkQueue::Send(self),
        }
    }

    /// Posts one request. A receive goes to the QP's SRQ, if it has one.
    pub(crate) fn post(&self, request: &WorkRequest<'_>) -> Result {
        self.queue_for(request).post(request)
    }

    /// Posts sends or receives as one chain, and returns what the driver made of it.
    ///
    /// Fails, having posted nothing, if a request could reach memory outside a buffer.
    pub(crate) fn post_chain(
        &self,
        chain: &mut WrChain,
        requests: &[WorkRequest<'_>],
    ) -> Result<Posted> {
        let queue = self.queue_for(requests.first().ok_or(EINVAL)?);
        queue.post_chain(requests, &mut chain.wrs, &mut chain.sges)
    }

    /// Posts a copy of `request` for each of `ids`, in chains that are as long as possible.
    ///
    /// The request is checked and built only once. After an error, some may have been posted.
    pub(crate) fn post_copies(
        &self,
        chain: &mut WrChain,
        request: &WorkRequest<'_>,
        mut ids: Range<u64>,
    ) -> Result {
        if request.opcode == Opcode::Register {
            return Err(EINVAL);
        }
        let queue = self.queue_for(request);
        let mut original = Zeroable::zeroed();
        queue.build(request, &mut original, &mut chain.sges)?;
        while !ids.is_empty() {
            let mut count = 0;
            for (wr, id) in chain.wrs.iter_mut().zip(&mut ids) {
                if id & REGISTRATION_TAG != 0 {
                    return Err(EINVAL);
                }
                *wr = original;
                wr.header.__bindgen_anon_1.wr_id = id;
                count += 1;
            }
            // SAFETY: `ids` was not empty, so there are some. They were just built, share SGEs that
            // have not changed, and are not registrations.
            unsafe { queue.submit(&mut chain.wrs[..count]) }.result()?;
        }
        Ok(())
    }
}
