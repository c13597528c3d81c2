// SPDX-License-Identifier: GPL-2.0

//! Safe access to what the rest of the kernel is doing: events, calls, stacks and drivers' data.

mod allocator;
mod calls;
pub(crate) mod code_map;
mod coverage;
mod event;
mod failure;
mod function;
pub(crate) mod modules;
mod request;
pub(crate) mod stack;
mod stack_depot;
mod taint;
mod unwind;
mod walker;

pub(crate) use allocator::Allocator;
pub(crate) use calls::{EntryHandler, EntryHooks, ReturnHandler, ReturnHooks};
pub(crate) use coverage::{CoverageRecorder, Covered};
pub(crate) use event::{
    is_allocator_page, time_until, Allocation, Context, DeferredWork, DmaRange, Event,
};
pub(crate) use failure::{FailureHandler, FailureHooks, PendingRequest};
pub(crate) use function::{Call, Function};
pub(crate) use request::Request;
pub(crate) use stack_depot::StackDepot;
pub(crate) use taint::Taint;
pub(crate) use walker::StackWalker;

use crate::{
    sys::c,
    util::{
        error::{error, DetailedError},
        text::{errno, lossy},
    },
};
use core::ops::Deref;
use kernel::{error::from_err_ptr, prelude::*, sync::Arc};

/// A group of hooks that are attached together.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum Hooks {
    /// Every allocation and free of host memory.
    Memory = c::RDMASTRESS_HOOKS_MEMORY,
    /// What modules get from the bulk allocators. These hooks are slow, and slow to attach.
    Bulk = c::RDMASTRESS_HOOKS_BULK,
    /// Every DMA allocation and mapping, and its undoing.
    Dma = c::RDMASTRESS_HOOKS_DMA,
    /// The queueing and running of work items and timers.
    Deferred = c::RDMASTRESS_HOOKS_DEFERRED,
    /// Only the arming and disarming of timers.
    Timers = c::RDMASTRESS_HOOKS_TIMERS,
    /// Warnings, oopses, and messages that report a bug.
    Warnings = c::RDMASTRESS_HOOKS_WARNINGS,
}

/// Receives the events of a group of hooks.
pub(crate) trait EventHandler: Send + Sync + 'static {
    /// The hooks to attach.
    const HOOKS: Hooks;

    /// Handles an event from anywhere on the machine.
    ///
    /// This runs in the context of the event, on many CPUs at once, with any locks held and
    /// perhaps interrupting itself. It must not sleep, allocate or take a lock.
    fn handle(&self, context: Context, event: Event);
}

/// What the C hooks are given. `raw` comes first, so that a pointer to it is one to the whole.
#[repr(C)]
struct Sink<H> {
    raw: c::rdmastress_sink,
    handler: H,
}

/// A handler that receives events until it is dropped.
///
/// # Invariants
///
/// `attachment` came from `rdmastress_attach` with `sink`, and has not been detached.
pub(crate) struct Attached<H> {
    attachment: *mut c::rdmastress_attachment,
    sink: Arc<Sink<H>>,
}

// SAFETY: Hooks may be detached from any thread, and the handler is `Send` and `Sync`.
unsafe impl<H: EventHandler> Send for Attached<H> {}
// SAFETY: A shared reference gives access only to the handler, which is `Sync`.
unsafe impl<H: EventHandler> Sync for Attached<H> {}

impl<H: EventHandler> Attached<H> {
    /// Attaches `handler` to its hooks.
    pub(crate) fn new(handler: H) -> Result<Self, DetailedError> {
        macro_rules! for_kinds {
            ($($kind:literal)+) => { [$(Some(Self::deliver::<$kind>)),+] };
        }
        let raw = c::rdmastress_sink {
            deliver: for_kinds!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18),
        };
        let sink = Arc::new(Sink { raw, handler }, GFP_KERNEL)?;
        let mut missing = c"the kernel".as_char_ptr();
        // SAFETY: The sink stays where it is until `drop` has detached it.
        let attachment = unsafe {
            c::rdmastress_attach(H::HOOKS as u32, Arc::as_ptr(&sink).cast(), &mut missing)
        };
        let attachment = from_err_ptr(attachment).map_err(|error| {
            // SAFETY: `missing` is a static C string.
            let hook = lossy(unsafe { CStr::from_char_ptr(missing) }.to_bytes());
            error!(error, "hooking {hook} failed with {}", errno(error))
        })?;
        // INVARIANT: Just attached.
        Ok(Self { attachment, sink })
    }

    /// Each kind of event has its own copy of this, without the other kinds' code.
    ///
    /// # Safety
    ///
    /// `sink` must point to a live `Sink<H>`, and the rest must be an event of that kind.
    unsafe extern "C" fn deliver<const KIND: u32>(
        sink: *const c::rdmastress_sink,
        context: usize,
        object: usize,
        size: usize,
        site: usize,
        gfp: u32,
    ) {
        // SAFETY: Guaranteed by the caller.
        let sink = unsafe { &*sink.cast::<Sink<H>>() };
        let raw = event::RawEvent {
            context,
            object,
            size,
            site,
            gfp,
        };
        // SAFETY: Guaranteed by the caller.
        if let Some((context, event)) = unsafe { Event::decode(KIND, raw) } {
            sink.handler.handle(context, event);
        }
    }
}

impl<H> Deref for Attached<H> {
    type Target = H;

    fn deref(&self) -> &H {
        &self.sink.handler
    }
}

impl<H> Drop for Attached<H> {
    fn drop(&mut self) {
        // SAFETY: By the invariant. This waits for the probes that are running.
        unsafe { c::rdmastress_detach(self.attachment) }
    }
}
