// SPDX-License-Identifier: GPL-2.0

//! Memory that is mapped for DMA.

use super::Device;
use crate::sys::c;
use core::{
    ops::Deref,
    ptr::{copy_nonoverlapping, NonNull},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};
use kernel::{page::PAGE_SIZE, prelude::*};

/// The largest allocation. Compaction can usually provide a huge page.
const MAX_CHUNK_BYTES: usize = 2 << 20;

/// A range of bytes in a [`Buffer`] or an MR.
#[derive(Clone, Copy, Default)]
pub(crate) struct Span {
    /// Where it starts.
    pub(crate) offset: usize,
    /// How long it is.
    pub(crate) bytes: u32,
}

/// A physically contiguous part of a [`Buffer`].
#[derive(Clone, Copy)]
pub(super) struct Segment {
    pub(super) memory: *mut u8,
    pub(super) dma_address: u64,
    pub(super) bytes: usize,
}

struct Chunk {
    memory: NonNull<u8>,
    dma_address: u64,
}

/// Zeroed memory that is mapped for DMA.
///
/// The device may write to it at any time, so the contents are only ever copied.
///
/// # Invariants
///
/// - Each of `chunks` is `chunk_bytes` of memory that this value owns and has mapped for `device`.
/// - `chunk_bytes` is a power of two.
/// - Every QP, SRQ or MR through which the device can reach the memory holds a [`BufferRef`], and
///   `refs` counts those.
pub(crate) struct Buffer<'a> {
    pub(super) device: &'a Device,
    chunk_bytes: usize,
    chunks: KVVec<Chunk>,
    refs: AtomicUsize,
}

// SAFETY: Pages and their DMA mappings may be released by any thread.
unsafe impl Send for Buffer<'_> {}
// SAFETY: No Rust reference to the memory is ever made. Other threads can change it only as the
// device can, and any bytes are a valid result of a copy.
unsafe impl Sync for Buffer<'_> {}

impl<'a> Buffer<'a> {
    /// Returns the size of the largest chunk that can be mapped for `device`.
    pub(crate) fn max_chunk_bytes(device: &Device) -> u32 {
        let limit = device.max_mapping_bytes().unwrap_or(usize::MAX);
        let mut bytes = MAX_CHUNK_BYTES;
        while bytes > limit.max(PAGE_SIZE) {
            bytes /= 2;
        }
        bytes as u32
    }

    /// Allocates at least `bytes`, in chunks that suit messages of up to `message_bytes`.
    pub(crate) fn new(device: &'a Device, bytes: usize, message_bytes: u32) -> Result<Self> {
        let chunk_bytes = (message_bytes as usize)
            .clamp(PAGE_SIZE, MAX_CHUNK_BYTES)
            .next_power_of_two();
        let count = bytes.div_ceil(chunk_bytes).max(1);
        let mut buffer = Self {
            device,
            chunk_bytes,
            chunks: KVVec::with_capacity(count, GFP_KERNEL)?,
            refs: AtomicUsize::new(0),
        };
        for _ in 0..count {
            // SAFETY: This only allocates, and the caller may sleep.
            let memory = unsafe { c::rdmastress_alloc_zeroed(chunk_bytes) };
            let owned = NonNull::new(memory).ok_or(ENOMEM)?;
            let mut dma_address = 0;
            // SAFETY: The device is valid, and `memory` is `chunk_bytes` of contiguous pages.
            let failed = unsafe {
                c::rdmastress_dma_map(device.as_ptr(), memory, chunk_bytes, &mut dma_address)
            };
            if failed != 0 {
                // SAFETY: Just allocated with that size, and not mapped.
                unsafe { c::rdmastress_free_zeroed(memory, chunk_bytes) };
                return Err(ENOMEM);
            }
            let chunk = Chunk {
                memory: owned.cast(),
                dma_address,
            };
            // INVARIANT: Just allocated and mapped. The vector has room, so this cannot fail.
            buffer.chunks.push(chunk, GFP_KERNEL)?;
        }
        Ok(buffer)
    }

    /// Tells whether the device sees each chunk at a multiple of `bytes`.
    pub(crate) fn is_aligned_to(&self, bytes: usize) -> bool {
        let is_aligned = |chunk: &Chunk| chunk.dma_address.checked_rem(bytes as u64) == Some(0);
        self.chunks.iter().all(is_aligned)
    }

    /// Returns the size of each contiguous chunk.
    pub(super) fn chunk_bytes(&self) -> usize {
        self.chunk_bytes
    }

    /// Returns the size of the whole buffer.
    pub(super) fn bytes(&self) -> usize {
        self.chunk_bytes * self.chunks.len()
    }

    /// Returns the longest segment that starts at `offset` and has at most `max_bytes`.
    pub(super) fn segment(&self, offset: usize, max_bytes: usize) -> Result<Segment> {
        let index = offset >> self.chunk_bytes.trailing_zeros();
        let chunk = self.chunks.get(index).ok_or(ERANGE)?;
        let start = offset & (self.chunk_bytes - 1);
        Ok(Segment {
            memory: chunk.memory.as_ptr().wrapping_add(start),
            dma_address: chunk.dma_address.wrapping_add(start as u64),
            bytes: max_bytes.min(self.chunk_bytes - start),
        })
    }

    /// Calls `each` with the segments of a range, in order. Fails with `ERANGE` at the buffer's end.
    pub(super) fn for_each_segment(
        &self,
        offset: usize,
        bytes: usize,
        mut each: impl FnMut(Segment) -> Result,
    ) -> Result {
        let mut done = 0;
        while done < bytes {
            // The sum cannot overflow, since the previous segment ended there.
            let segment = self.segment(offset + done, bytes - done)?;
            each(segment)?;
            done += segment.bytes;
        }
        Ok(())
    }

    /// Copies `source` to `offset`, and syncs it for the device.
    pub(crate) fn write(&self, offset: usize, mut source: &[u8]) -> Result {
        let device = self.device.as_ptr();
        self.for_each_segment(offset, source.len(), |segment| {
            let (part, rest) = source.split_at_checked(segment.bytes).ok_or(ERANGE)?;
            source = rest;
            // SAFETY: A segment lies within a chunk, which by the type invariant is ours and
            // mapped. `part` is as long, and cannot overlap it, since no reference to a chunk exists.
            unsafe {
                c::rdmastress_dma_to_cpu(device, segment.dma_address, segment.bytes);
                copy_nonoverlapping(part.as_ptr(), segment.memory, segment.bytes);
                c::rdmastress_dma_to_device(device, segment.dma_address, segment.bytes);
            }
            Ok(())
        })
    }

    /// Fills `target` with what the device left at `offset`.
    ///
    /// Nothing is synced back: with bounce buffers, that would undo what has arrived meanwhile.
    pub(crate) fn read(&self, offset: usize, mut target: &mut [u8]) -> Result {
        let device = self.device.as_ptr();
        self.for_each_segment(offset, target.len(), |segment| {
            let (part, rest) = core::mem::take(&mut target)
                .split_at_mut_checked(segment.bytes)
                .ok_or(ERANGE)?;
            target = rest;
            // SAFETY: A segment lies within a chunk, which by the type invariant is ours and
            // mapped. `part` is as long, and cannot overlap it, since no reference to a chunk exists.
            unsafe {
                c::rdmastress_dma_to_cpu(device, segment.dma_address, segment.bytes);
                copy_nonoverlapping(segment.memory, part.as_mut_ptr(), segment.bytes);
            }
            Ok(())
        })
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        // An object that was forgotten, or that could not be destroyed, may still write here.
        if *self.refs.get_mut() > 0 || self.device.failed_destroys().is_some() {
            return;
        }
        for chunk in &self.chunks {
            // SAFETY: By the type invariant we own the chunk and its mapping, and every object
            // through which the device could reach them has been destroyed.
            unsafe {
                c::rdmastress_dma_unmap(self.device.as_ptr(), chunk.dma_address, self.chunk_bytes);
                c::rdmastress_free_zeroed(chunk.memory.as_ptr().cast(), self.chunk_bytes);
            }
        }
    }
}

/// A counted borrow of a [`Buffer`]. A plain borrow would end if its holder were forgotten, and the
/// memory would then be freed under the device.
pub(super) struct BufferRef<'a>(&'a Buffer<'a>);

impl<'a> BufferRef<'a> {
    pub(super) fn new(buffer: &'a Buffer<'a>) -> Self {
        buffer.refs.fetch_add(1, Relaxed);
        Self(buffer)
    }
}

impl<'a> Deref for BufferRef<'a> {
    type Target = Buffer<'a>;

    fn deref(&self) -> &Buffer<'a> {
        self.0
    }
}

impl Drop for BufferRef<'_> {
    fn drop(&mut self) {
        self.0.refs.fetch_sub(1, Relaxed);
    }
}
