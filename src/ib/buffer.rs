// SPDX-License-Identifier: GPL-2.0

//! Memory that a device can reach.

use super::{types::Quirk, Mr, Pd};
use crate::sys::{c, compat::EOPNOTSUPP};
use core::ptr::{copy_nonoverlapping, NonNull};
use kernel::{error::to_result, page::PAGE_SIZE, prelude::*};

/// The largest allocation. Compaction can usually provide a huge page.
const LARGEST_CHUNK: usize = 2 << 20;
/// The most chunks that one request can span.
pub(super) const MAX_SGES: usize = 4;
/// Where every MR starts. The default would tell a peer a kernel or bus address.
pub(super) const IOVA: u64 = 1 << 32;

/// A part of a [`Buffer`].
#[derive(Clone, Copy, Default)]
pub(crate) struct Span {
    /// Where it starts.
    pub(crate) offset: usize,
    /// How long it is.
    pub(crate) bytes: u32,
}

/// What a peer may do to a buffer.
#[derive(Clone, Copy)]
pub(crate) struct Access {
    /// RDMA READ from it.
    pub(crate) read: bool,
    /// RDMA WRITE to it. On iWARP this is also needed to READ into it.
    pub(crate) write: bool,
}

struct Chunk {
    memory: NonNull<u8>,
    address: u64,
}

/// Zeroed memory that is mapped for DMA.
///
/// A QP or an SRQ can use only the buffer that it borrows, so the buffer outlives its requests.
/// The device may write at any time, so the contents are only ever copied.
///
/// # Invariants
///
/// Each of `chunks` is `chunk` bytes that this value owns and has mapped for the device of `pd`.
/// `chunk` is a power of two. The MR of `region` maps all of them, from [`IOVA`].
pub(crate) struct Buffer<'a> {
    pd: &'a Pd<'a>,
    chunk: usize,
    chunks: KVVec<Chunk>,
    pub(super) region: Option<(Mr<'a>, Access)>,
}

// SAFETY: The memory belongs to no thread.
unsafe impl Send for Buffer<'_> {}
// SAFETY: No reference to the memory is ever made, and any bytes in it are valid.
unsafe impl Sync for Buffer<'_> {}

impl<'a> Buffer<'a> {
    /// Returns how many scatter-gather entries a message of `bytes` takes, if its offset is a
    /// multiple of the next power of two.
    pub(crate) fn sges(bytes: u32) -> u32 {
        bytes.div_ceil(LARGEST_CHUNK as u32).max(1)
    }

    /// Allocates at least `bytes`, for messages of up to `message` bytes.
    pub(crate) fn new(pd: &'a Pd<'a>, bytes: usize, message: u32) -> Result<Self> {
        let chunk = (message as usize)
            .clamp(PAGE_SIZE, LARGEST_CHUNK)
            .next_power_of_two();
        let (count, device) = (bytes.div_ceil(chunk).max(1), pd.device.as_ptr());
        let mut buffer = Self {
            pd,
            chunk,
            chunks: KVVec::with_capacity(count, GFP_KERNEL)?,
            region: None,
        };
        for _ in 0..count {
            // SAFETY: No preconditions but a context that may sleep.
            let memory = unsafe { c::rdmastress_alloc_zeroed(chunk) };
            let memory = NonNull::new(memory).ok_or(ENOMEM)?;
            let mut address = 0;
            // SAFETY: The device is valid, and the memory is contiguous and that long.
            if unsafe { c::rdmastress_dma_map(device, memory.as_ptr(), chunk, &mut address) } != 0 {
                // SAFETY: Just allocated with that size.
                unsafe { c::rdmastress_free_zeroed(memory.as_ptr(), chunk) };
                return Err(ENOMEM);
            }
            let memory = memory.cast();
            // INVARIANT: Just allocated and mapped. There is room, so this cannot fail.
            buffer.chunks.push(Chunk { memory, address }, GFP_KERNEL)?;
        }
        Ok(buffer)
    }

    /// Gives the buffer an MR, which a QP must register before anything else uses the buffer.
    ///
    /// Fails with `EOPNOTSUPP` if the device has no such MRs, and `EMSGSIZE` if none this large.
    pub(crate) fn exposed(mut self, access: Access) -> Result<Self> {
        let (device, bytes) = (self.pd.device, self.chunk * self.chunks.len());
        let attrs = device.attrs();
        device.ops().alloc_mr.ok_or(EOPNOTSUPP)?;
        let is_advertised = |page: usize| attrs.page_size_cap & page as u64 != 0;
        let takes_any_size = device.properties().quirks.has(Quirk::UnadvertisedPageSizes);
        let page = (PAGE_SIZE.ilog2()..=self.chunk.ilog2())
            .map(|shift| 1usize << shift)
            .filter(|&page| is_advertised(page) || takes_any_size)
            .find(|page| bytes / page <= attrs.max_fast_reg_page_list_len as usize)
            .ok_or(EMSGSIZE)?;
        if !is_advertised(page) {
            device.apply_quirk(Quirk::UnadvertisedPageSizes);
        }
        let mr = Mr::new(self.pd, (bytes / page) as u32)?;

        let count = self.chunks.len();
        let mut list = KVVec::from_elem(c::scatterlist::default(), count, GFP_KERNEL)?;
        for (index, (entry, chunk)) in list.iter_mut().zip(&self.chunks).enumerate() {
            let (memory, size) = (chunk.memory.as_ptr().cast(), self.chunk as u32);
            // SAFETY: The entry may be written, and the chunk is valid by the invariant.
            unsafe { c::rdmastress_sg_set(entry, memory, chunk.address, size, index + 1 == count) };
        }
        // SAFETY: The MR is new and ours, and the list describes mapped memory.
        let mapped = unsafe {
            let (list, offset) = (list.as_mut_ptr(), core::ptr::null_mut());
            let mapped = c::ib_map_mr_sg(mr.raw.0, list, count as c_int, offset, page as u32);
            (*mr.raw.0).iova = IOVA;
            mapped
        };
        to_result(mapped)?;
        if mapped as usize != count {
            return Err(EMSGSIZE);
        }
        // INVARIANT: All chunks were mapped.
        self.region = Some((mr, access));
        Ok(self)
    }

    /// Returns the key by which a peer reaches the buffer, if it is exposed.
    pub(crate) fn rkey(&self) -> Option<u32> {
        let (mr, _) = self.region.as_ref()?;
        // SAFETY: The MR is valid, and its key is constant.
        Some(unsafe { (*mr.raw.0).rkey })
    }

    /// Calls `each` with the memory, the bus address and the length of each part of a range.
    pub(super) fn parts(
        &self,
        offset: usize,
        bytes: usize,
        mut each: impl FnMut(*mut u8, u64, usize) -> Result,
    ) -> Result {
        let (mut at, end) = (offset, offset.checked_add(bytes).ok_or(ERANGE)?);
        while at < end {
            let chunk = self
                .chunks
                .get(at >> self.chunk.trailing_zeros())
                .ok_or(ERANGE)?;
            let within = at & (self.chunk - 1);
            let length = (self.chunk - within).min(end - at);
            let memory = chunk.memory.as_ptr().wrapping_add(within);
            each(memory, chunk.address.wrapping_add(within as u64), length)?;
            at += length;
        }
        Ok(())
    }

    /// Copies `bytes` to `offset`, and hands them to the device.
    pub(crate) fn write(&self, offset: usize, mut bytes: &[u8]) -> Result {
        let device = self.pd.device.as_ptr();
        self.parts(offset, bytes.len(), |memory, address, length| {
            let (part, rest) = bytes.split_at_checked(length).ok_or(ERANGE)?;
            bytes = rest;
            // SAFETY: The part lies within a chunk, which is mapped and is never referenced.
            unsafe {
                c::rdmastress_dma_to_cpu(device, address, length);
                copy_nonoverlapping(part.as_ptr(), memory, length);
                c::rdmastress_dma_to_device(device, address, length);
            }
            Ok(())
        })
    }

    /// Fills `bytes` with what the device left at `offset`.
    ///
    /// Nothing is synced back: with bounce buffers, that would undo what has arrived meanwhile.
    pub(crate) fn read(&self, offset: usize, mut bytes: &mut [u8]) -> Result {
        let device = self.pd.device.as_ptr();
        self.parts(offset, bytes.len(), |memory, address, length| {
            let (part, rest) = core::mem::take(&mut bytes)
                .split_at_mut_checked(length)
                .ok_or(ERANGE)?;
            bytes = rest;
            // SAFETY: The part lies within a chunk, which is mapped and is never referenced.
            unsafe {
                c::rdmastress_dma_to_cpu(device, address, length);
                copy_nonoverlapping(memory, part.as_mut_ptr(), length);
            }
            Ok(())
        })
    }

    /// Describes `span` in `list`, and returns how many entries that takes.
    pub(super) fn gather(&self, span: Span, list: &mut [c::ib_sge; MAX_SGES]) -> Result<c_int> {
        let mut count = 0;
        // SAFETY: The PD is valid, and its key is constant.
        let lkey = unsafe { (*self.pd.raw.0).local_dma_lkey };
        self.parts(span.offset, span.bytes as usize, |_, addr, length| {
            let length = length as u32;
            *list.get_mut(count).ok_or(EMSGSIZE)? = c::ib_sge { addr, length, lkey };
            count += 1;
            Ok(())
        })?;
        if let (Some((mr, _)), 1..) = (&self.region, count) {
            list[0] = c::ib_sge {
                addr: IOVA + span.offset as u64,
                length: span.bytes,
                // SAFETY: The MR is valid, and its key is constant.
                lkey: unsafe { (*mr.raw.0).lkey },
            };
            count = 1;
        }
        Ok(count as c_int)
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        self.region = None;
        // An object that could not be destroyed may still write here.
        if self.pd.device.failed_destroys().is_some() {
            return;
        }
        for chunk in &self.chunks {
            // SAFETY: By the invariant we own the chunk and its mapping, and whatever could use
            // them borrowed the buffer.
            unsafe {
                c::rdmastress_dma_unmap(self.pd.device.as_ptr(), chunk.address, self.chunk);
                c::rdmastress_free_zeroed(chunk.memory.as_ptr().cast(), self.chunk);
            }
        }
    }
}
