// SPDX-License-Identifier: GPL-2.0

//! Fast-registration memory regions.

use super::{
    buffer::BufferRef,
    types::{MrType, Object, Quirk},
    Buffer, Cq, Device, Handle, Pd, Span,
};
use crate::sys::{c, compat::EOPNOTSUPP};
use core::{mem::ManuallyDrop, ptr::null_mut};
use kernel::{error::to_result, page::PAGE_SIZE, prelude::*};

/// An MR that maps no memory.
///
/// # Invariants
///
/// `raw` is an MR of `pd` that this value owns.
pub(crate) struct Mr<'a> {
    raw: Handle<c::ib_mr>,
    pd: &'a Pd<'a>,
}

impl<'a> Mr<'a> {
    /// Allocates an MR that can map `pages`.
    pub(crate) fn new(pd: &'a Pd<'a>, pages: u32) -> Result<Self> {
        Self::of_type(pd, c::IB_MR_TYPE_MEM_REG, pages)
    }

    /// Like [`Self::new`], for any type of MR.
    pub(crate) fn with_type(pd: &'a Pd<'a>, mr_type: MrType, pages: u32) -> Result<Self> {
        match mr_type {
            MrType::MemReg => Self::new(pd, pages),
            MrType::SgGaps => Self::of_type(pd, c::IB_MR_TYPE_SG_GAPS, pages),
            MrType::Integrity => {
                // SAFETY: The PD is valid by its type invariant, and outlives the MR.
                let raw = unsafe { c::ib_alloc_mr_integrity(pd.raw.as_ptr(), pages, pages) };
                let refused = |error| pd.device.record_refusal(Object::Mr, error);
                let raw = Handle::new(raw).map_err(refused)?;
                // INVARIANT: Just allocated.
                Ok(Self { raw, pd })
            }
        }
    }

    pub(super) fn of_type(pd: &'a Pd<'a>, mr_type: c::ib_mr_type, pages: u32) -> Result<Self> {
        // SAFETY: The PD is valid by its type invariant, and outlives the MR.
        let raw = Handle::new(unsafe { c::ib_alloc_mr(pd.raw.as_ptr(), mr_type, pages) });
        let raw = raw.map_err(|error| pd.device.record_refusal(Object::Mr, error))?;
        // INVARIANT: Just allocated.
        Ok(Self { raw, pd })
    }
}

impl Drop for Mr<'_> {
    fn drop(&mut self) {
        // SAFETY: By the type invariant we own the MR.
        let result = unsafe { c::ib_dereg_mr_user(self.raw.as_ptr(), null_mut()) };
        self.pd.device.record_destroy(result);
    }
}

/// The keys and the first address that a [`MappedMr`] had at some time.
///
/// They can still be used once the MR has been invalidated or freed, since the device checks them.
#[derive(Clone, Copy)]
pub(crate) struct MrKeys<'a> {
    pub(super) device: &'a Device,
    pub(super) lkey: u32,
    pub(super) iova: u64,
    /// The key for a peer.
    pub(crate) rkey: u32,
}

/// An MR that maps parts of a [`Buffer`]. A `REG_MR` request makes it valid.
///
/// # Invariants
///
/// - `sg_list` describes memory of `buffer` only, and its last entry is marked as such.
/// - `iova` and the first entry have the same offset within a page of `page_bytes`.
/// - `buffer` and `cq` are of the MR's device.
/// - Only a QP whose send CQ is `cq` registers the MR.
pub(crate) struct MappedMr<'a> {
    mr: ManuallyDrop<Mr<'a>>,
    pub(super) cq: &'a Cq<'a>,
    _buffer: BufferRef<'a>,
    sg_list: KVec<c::scatterlist>,
    page_bytes: u32,
    iova: u64,
}

impl<'a> MappedMr<'a> {
    /// The first address of an MR from [`Self::whole`]. The default would tell a peer a kernel or
    /// DMA address.
    pub(crate) const IOVA: u64 = 1 << 32;

    /// Maps `spans` of `buffer`, one after the other, to the addresses from `iova`.
    ///
    /// The requests that register the MR must complete on `cq`. Fails with `EMSGSIZE` if the MR is
    /// too small, or the spans do not meet at the boundaries of pages of `page_bytes`.
    pub(crate) fn new(
        mr: Mr<'a>,
        cq: &'a Cq<'a>,
        buffer: &'a Buffer<'a>,
        spans: impl IntoIterator<Item = Span>,
        page_bytes: u32,
        iova: u64,
    ) -> Result<Self> {
        let mut segments = KVec::new();
        for span in spans {
            buffer.for_each_segment(span.offset, span.bytes as usize, |segment| {
                Ok(segments.push(segment, GFP_KERNEL)?)
            })?;
        }
        let first = segments.first().ok_or(EINVAL)?;
        let is_valid = mr.pd.device.is(cq.device)
            && mr.pd.device.is(buffer.device)
            && page_bytes.is_power_of_two()
            && (first.dma_address ^ iova) & u64::from(page_bytes - 1) == 0;
        if !is_valid {
            return Err(EINVAL);
        }

        let mut sg_list = KVec::from_elem(c::scatterlist::default(), segments.len(), GFP_KERNEL)?;
        for (index, (entry, segment)) in sg_list.iter_mut().zip(&segments).enumerate() {
            let memory = segment.memory.cast();
            let bytes = segment.bytes as u32;
            let is_last = index + 1 == segments.len();
            // SAFETY: `entry` is zeroed and may be written, and a segment is in the linear map.
            unsafe { c::rdmastress_sg_set(entry, memory, segment.dma_address, bytes, is_last) };
        }
        // INVARIANT: Checked and built above. Posting checks the QP's CQ.
        let mut mapped = Self {
            mr: ManuallyDrop::new(mr),
            cq,
            _buffer: BufferRef::new(buffer),
            sg_list,
            page_bytes,
            iova,
        };
        mapped.map()?;
        Ok(mapped)
    }

    /// Maps all of `buffer` to the addresses from [`Self::IOVA`], in the smallest pages that fit.
    ///
    /// Fails with `EOPNOTSUPP` if the device has no such MRs, and `EMSGSIZE` if none this large.
    pub(crate) fn whole(pd: &'a Pd<'a>, cq: &'a Cq<'a>, buffer: &'a Buffer<'a>) -> Result<Self> {
        pd.device.ops().alloc_mr.ok_or(EOPNOTSUPP)?;
        let attrs = pd.device.attrs();
        let bytes = u32::try_from(buffer.bytes()).map_err(|_| EMSGSIZE)?;
        let is_advertised = |size: u32| attrs.page_size_cap & u64::from(size) != 0;
        let quirks = pd.device.properties().quirks;
        // Both are powers of two. `ilog2` has a panic that objtool does not know of.
        let page_bytes = (PAGE_SIZE.trailing_zeros()..=buffer.chunk_bytes().trailing_zeros())
            .map(|shift| 1u32 << shift)
            .filter(|&size| is_advertised(size) || quirks.has(Quirk::UnadvertisedPageSizes))
            .find(|size| bytes / size <= attrs.max_fast_reg_page_list_len)
            .ok_or(EMSGSIZE)?;
        if !is_advertised(page_bytes) {
            pd.device.apply_quirk(Quirk::UnadvertisedPageSizes);
        }
        let mr = Mr::new(pd, bytes / page_bytes)?;
        let all = Span { offset: 0, bytes };
        Self::new(mr, cq, buffer, [all], page_bytes, Self::IOVA)
    }

    pub(super) fn as_ptr(&self) -> *mut c::ib_mr {
        self.mr.raw.as_ptr()
    }

    fn map(&mut self) -> Result {
        let raw = self.as_ptr();
        let count = self.sg_list.len() as c_int;
        let list = self.sg_list.as_mut_ptr();
        // SAFETY: We own the MR, and by the type invariant the list has `count` entries of mapped
        // memory that outlives it. The core leaves `iova` for the consumer to change.
        let mapped = unsafe {
            let mapped = c::ib_map_mr_sg(raw, list, count, null_mut(), self.page_bytes);
            (*raw).iova = self.iova;
            mapped
        };
        to_result(mapped)?;
        if mapped != count {
            return Err(EMSGSIZE);
        }
        Ok(())
    }

    /// Maps the same memory again, as a consumer does before each registration.
    ///
    /// Does nothing while the driver may still read the page list for an earlier registration.
    pub(crate) fn remap(&mut self) -> Result {
        if self.is_busy() {
            return Ok(());
        }
        self.map()
    }

    /// Gives the MR new keys for its next registration.
    pub(crate) fn increment_keys(&mut self) {
        let raw = self.as_ptr();
        // SAFETY: We own the MR, and the low byte of its keys is the consumer's to choose. This is
        // what `ib_update_fast_reg_key` does.
        unsafe {
            let key = (*raw).rkey & !0xff | (*raw).rkey.wrapping_add(1) & 0xff;
            (*raw).lkey = key;
            (*raw).rkey = key;
        }
    }

    /// Returns the present keys.
    pub(crate) fn keys(&self) -> MrKeys<'a> {
        MrKeys {
            device: self.cq.device,
            // SAFETY: We own the MR, and only `increment_keys` changes this, through `&mut self`.
            lkey: unsafe { (*self.as_ptr()).lkey },
            // SAFETY: The same.
            rkey: unsafe { (*self.as_ptr()).rkey },
            iova: self.iova,
        }
    }

    /// Tells whether a `REG_MR` request may still be queued. In rxe and siw it points to the MR.
    pub(crate) fn is_busy(&self) -> bool {
        self.cq.awaits_registration()
    }
}

impl Drop for MappedMr<'_> {
    fn drop(&mut self) {
        if self.is_busy() && self.cq.is_in_use() {
            // The MR is left allocated, and recording that keeps its buffer too.
            self.cq.device.record_destroy(EBUSY.to_errno());
            return;
        }
        // SAFETY: This is the last use of the field.
        unsafe { ManuallyDrop::drop(&mut self.mr) }
    }
}
