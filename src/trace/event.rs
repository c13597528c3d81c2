// SPDX-License-Identifier: GPL-2.0

//! The events that hooks deliver.

use super::{stack, Allocator};
use crate::sys::c;

/// A thread of execution: a task, or the softirqs or the hard interrupts of one CPU.
#[derive(Clone, Copy)]
pub(crate) struct Context(pub(super) usize);

impl Context {
    /// Returns the caller's context.
    pub(crate) fn current() -> Self {
        // SAFETY: No preconditions.
        Self(unsafe { c::rdmastress_context() })
    }

    /// Returns a number that no other context has, or 0 if nothing here is to be accounted.
    pub(crate) fn id(self) -> u64 {
        self.0 as u64
    }

    /// Tells whether this is a task.
    pub(crate) fn is_task(self) -> bool {
        // A task is known by its address, and the interrupts of a CPU by that CPU's number.
        self.0 > u32::MAX as usize
    }

    /// Tells whether this is an interrupt or a kernel thread, and so belongs to no process.
    pub(crate) fn is_kernel(self) -> bool {
        self.0 & c::RDMASTRESS_CONTEXT_KERNEL as usize != 0
    }
}

/// An attempt to allocate.
#[derive(Clone, Copy)]
pub(crate) struct Allocation {
    /// The allocator.
    pub(crate) allocator: Allocator,
    /// The address or page frame number, or 0 if the attempt failed.
    pub(crate) object: u64,
    /// The bytes given, with the guard page of a vmalloc area.
    pub(crate) size: u64,
    /// The return address of the caller, or 0 if the allocator does not tell.
    pub(crate) site: usize,
    gfp: u32,
}

impl Allocation {
    /// Tells whether the caller wanted the allocator to try hard, and so has no cheap fallback.
    pub(crate) fn tries_hard(&self) -> bool {
        let effort = c::RDMASTRESS_GFP_DIRECT_RECLAIM | c::RDMASTRESS_GFP_NORETRY;
        self.gfp & effort == c::RDMASTRESS_GFP_DIRECT_RECLAIM
    }

    /// Tells whether the memory need not be in the direct map, like that behind a vmalloc area.
    pub(crate) fn may_be_highmem(&self) -> bool {
        self.gfp & c::RDMASTRESS_GFP_HIGHMEM != 0
    }

    /// Tells whether the memory can be migrated, like a process's own and the page cache.
    pub(crate) fn is_movable(&self) -> bool {
        self.gfp & c::RDMASTRESS_GFP_MOVABLE != 0
    }

    /// Tells whether a block of pages is a compound page, which is only ever freed whole.
    pub(crate) fn is_compound(&self) -> bool {
        self.gfp & c::RDMASTRESS_GFP_COMP != 0
    }
}

/// Memory that a device can reach.
#[derive(Clone, Copy)]
pub(crate) struct DmaRange {
    /// The address of the `struct device`.
    pub(crate) device: u64,
    /// Where the device sees the first byte.
    pub(crate) address: u64,
    /// The bytes. When access is ended, this is 0 unless it was to a single streaming buffer.
    pub(crate) size: u64,
}

/// The argument of a call to `kfree` or `kmem_cache_free`.
///
/// # Invariants
///
/// The object has not been released yet. A handler cannot keep this value, which is not `Send`.
#[derive(Clone, Copy)]
pub(crate) struct SlabObject {
    pointer: *const kernel::ffi::c_void,
    /// The return address of the caller.
    pub(crate) site: usize,
}

impl SlabObject {
    /// Returns the address, which may be that of no object.
    pub(crate) fn address(&self) -> u64 {
        self.pointer as u64
    }

    /// Returns the bytes that were given, or 0 if there is no object.
    pub(crate) fn size(&self) -> u64 {
        // SAFETY: By the invariant, the pointer is one that `kfree` accepts.
        unsafe { kernel::bindings::ksize(self.pointer) as u64 }
    }
}

/// A work item or a timer that is being queued.
#[derive(Clone, Copy)]
pub(crate) struct DeferredWork {
    /// Its address.
    pub(crate) item: u64,
    /// The function that it will run, if that is a module's; or else 0.
    pub(crate) function: usize,
    /// When a timer is due, in jiffies; or 0 for a work item.
    pub(crate) expiry: usize,
}

/// How the kernel's reports of its own bugs begin. Not all of them pass a tracepoint or taint it.
const BUG_PREFIXES: [&[u8]; 5] = [
    b"BUG",
    b"WARNING: ",
    b"kernel BUG",
    b"watchdog: BUG",
    b"UBSAN: ",
];

/// Something that happened in the kernel.
#[derive(Clone, Copy)]
pub(crate) enum Event {
    /// Memory was asked for.
    Allocated(Allocation),
    /// A slab object is about to be freed.
    Freeing(SlabObject),
    /// Other memory was freed, or an object was freed in bulk or handed to `kfree_rcu`.
    Freed(Allocator, u64),
    /// This many bytes of pages were freed, from this page frame number on.
    PagesFreed { pfn: u64, size: u64 },
    /// A module is calling a bulk allocator from this address.
    BulkCall(usize),
    /// A device was given access to memory.
    Mapped(Allocator, DmaRange),
    /// That access was ended.
    Unmapped(DmaRange),
    /// The `struct device` at this address could not be given access.
    MapFailed(u64),
    /// A work item or timer was queued.
    Queued(DeferredWork),
    /// The timer at this address was cancelled, or is about to expire.
    Dequeued(u64),
    /// The work item or timer at this address starts to run.
    Started(u64),
    /// A work item or timer has run.
    Ended,
    /// The kernel warned at this address.
    Warned(usize),
    /// The kernel oopsed at this address.
    Oopsed(usize),
    /// The kernel is logging a message that reports a bug.
    LoggedBug,
}

/// The arguments that a hook delivers.
pub(super) struct RawEvent {
    pub(super) context: usize,
    pub(super) object: usize,
    pub(super) size: usize,
    pub(super) site: usize,
    pub(super) gfp: u32,
}

impl Event {
    /// # Safety
    ///
    /// `raw` must be an event of that `kind`, and its hook must not have returned.
    #[inline(always)]
    pub(super) unsafe fn decode(kind: u32, raw: RawEvent) -> Option<(Context, Self)> {
        let object = raw.object as u64;
        let allocated = |allocator| {
            Self::Allocated(Allocation {
                allocator,
                object,
                size: raw.size as u64,
                site: raw.site,
                gfp: raw.gfp,
            })
        };
        // `DMA_MAPPING_ERROR` is all ones.
        let dma = || {
            (object != u64::MAX).then_some(DmaRange {
                device: raw.site as u64,
                address: object,
                size: raw.size as u64,
            })
        };
        let event = match kind {
            c::RDMASTRESS_SLAB_ALLOC => allocated(Allocator::Slab),
            // Only `kfree` and `kmem_cache_free` name their caller.
            // INVARIANT: Their tracepoints come before the object is released.
            c::RDMASTRESS_SLAB_FREE if raw.site != 0 => Self::Freeing(SlabObject {
                pointer: raw.object as *const _,
                site: raw.site,
            }),
            c::RDMASTRESS_SLAB_FREE => Self::Freed(Allocator::Slab, object),
            c::RDMASTRESS_PAGE_ALLOC => allocated(Allocator::Pages),
            c::RDMASTRESS_PAGE_FREE => Self::PagesFreed {
                pfn: object,
                size: raw.size as u64,
            },
            c::RDMASTRESS_BULK_CALL => Self::BulkCall(raw.site),
            c::RDMASTRESS_VMAP_ALLOC => allocated(Allocator::Vmalloc),
            c::RDMASTRESS_VMAP_FREE => Self::Freed(Allocator::Vmalloc, object),
            c::RDMASTRESS_PERCPU_ALLOC => allocated(Allocator::PerCpu),
            c::RDMASTRESS_PERCPU_FREE => Self::Freed(Allocator::PerCpu, object),
            c::RDMASTRESS_DMA_ALLOC | c::RDMASTRESS_DMA_MAP if dma().is_none() => {
                Self::MapFailed(raw.site as u64)
            }
            c::RDMASTRESS_DMA_ALLOC => Self::Mapped(Allocator::DmaBuffer, dma()?),
            c::RDMASTRESS_DMA_MAP => Self::Mapped(Allocator::DmaMapping, dma()?),
            c::RDMASTRESS_DMA_RELEASE => Self::Unmapped(dma()?),
            c::RDMASTRESS_DEFERRED_QUEUE => Self::Queued(DeferredWork {
                item: object,
                function: if stack::is_in_module(raw.site) {
                    raw.site
                } else {
                    0
                },
                expiry: raw.size,
            }),
            c::RDMASTRESS_DEFERRED_CANCEL => Self::Dequeued(object),
            c::RDMASTRESS_DEFERRED_START => Self::Started(object),
            c::RDMASTRESS_DEFERRED_END => Self::Ended,
            c::RDMASTRESS_WARNING => Self::Warned(raw.site),
            c::RDMASTRESS_OOPS => Self::Oopsed(raw.site),
            c::RDMASTRESS_MESSAGE => {
                // SAFETY: By the caller's guarantee, these are the text and the length of a message.
                let text =
                    unsafe { core::slice::from_raw_parts(raw.object as *const u8, raw.size) };
                let is_bug = BUG_PREFIXES.iter().any(|prefix| text.starts_with(prefix));
                is_bug.then_some(Self::LoggedBug)?
            }
            _ => return None,
        };
        Some((Context(raw.context), event))
    }
}

/// Returns the nanoseconds until a [`DeferredWork::expiry`], or 0 if that has passed.
pub(crate) fn time_until(expiry: usize) -> u64 {
    // SAFETY: No preconditions.
    unsafe { c::rdmastress_time_until(expiry) }
}

/// Tells whether a page has become a slab, a page table or a large `kmalloc` object.
pub(crate) fn is_allocator_page(pfn: u64) -> bool {
    // SAFETY: The shim checks that the number is that of a page.
    unsafe { c::rdmastress_pfn_has_type(pfn as usize) }
}
