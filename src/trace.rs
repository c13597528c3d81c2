// SPDX-License-Identifier: GPL-2.0

//! Safe access to what the rest of the kernel is doing: events, calls, stacks and drivers' data.

mod calls;
mod event;
pub(crate) mod mlx5;
pub(crate) mod stack;
mod stack_depot;
mod taint;

pub(crate) use calls::{Call, Entries, EntryObserver, Function, Hooked, Observer};
pub(crate) use event::{
    is_allocator_page, time_until, Allocation, Context, Deferred, Event, SlabObject, Space,
};
pub(crate) use stack_depot::Stacks;
pub(crate) use taint::Taint;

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
    /// Every DMA allocation and mapping, and its undoing.
    Dma = c::RDMASTRESS_HOOKS_DMA,
    /// The queueing and running of work items and timers.
    Deferred = c::RDMASTRESS_HOOKS_DEFERRED,
    /// Warnings, oopses, and messages that report a bug.
    Warnings = c::RDMASTRESS_HOOKS_WARNINGS,
}

/// Receives the events of a group of hooks.
pub(crate) trait Listener: Send + Sync + 'static {
    /// The hooks to attach.
    const HOOKS: Hooks;

    /// Handles an event from anywhere on the machine.
    ///
    /// This runs in the context of the event, on many CPUs at once, with any locks held and
    /// perhaps interrupting itself. It must not sleep, allocate or take a lock.
    fn event(&self, context: Context, event: Event);
}

#[repr(C)]
struct Sink<L> {
    raw: c::rdmastress_sink,
    listener: L,
}

/// A listener that receives events until it is dropped.
///
/// # Invariants
///
/// `attachment` came from `rdmastress_attach` with `sink`, and has not been detached.
pub(crate) struct Attached<L> {
    attachment: *mut c::rdmastress_attachment,
    sink: Arc<Sink<L>>,
}

// SAFETY: Hooks may be detached from any thread, and the listener is `Send` and `Sync`.
unsafe impl<L: Listener> Send for Attached<L> {}
// SAFETY: A shared reference gives access only to the listener, which is `Sync`.
unsafe impl<L: Listener> Sync for Attached<L> {}

impl<L: Listener> Attached<L> {
    /// Attaches `listener` to its hooks.
    pub(crate) fn new(listener: L) -> Result<Self, DetailedError> {
        macro_rules! for_kinds {
            ($($kind:literal)+) => { [$(Some(Self::deliver::<$kind>)),+] };
        }
        let raw = c::rdmastress_sink {
            deliver: for_kinds!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17),
        };
        let sink = Arc::new(Sink { raw, listener }, GFP_KERNEL)?;
        let mut missing = c"the kernel".as_char_ptr();
        // SAFETY: The sink stays where it is until `drop` has detached it.
        let attachment = unsafe {
            c::rdmastress_attach(L::HOOKS as u32, Arc::as_ptr(&sink).cast(), &mut missing)
        };
        let attachment = from_err_ptr(attachment).map_err(|error| {
            // SAFETY: `missing` is a static C string.
            let hook = lossy(unsafe { CStr::from_char_ptr(missing) }.to_bytes());
            error!(error, "hooking {hook} failed with {}", errno(error))
        })?;
        // INVARIANT: Just attached.
        Ok(Self { attachment, sink })
    }

    /// Each kind of event has its own copy of this, from which the other kinds' code falls away.
    ///
    /// # Safety
    ///
    /// `sink` must point to a live `Sink<L>`, and the rest must be an event of that kind.
    unsafe extern "C" fn deliver<const KIND: u32>(
        sink: *const c::rdmastress_sink,
        context: usize,
        object: usize,
        size: usize,
        site: usize,
        gfp: u32,
    ) {
        // SAFETY: Guaranteed by the caller.
        let sink = unsafe { &*sink.cast::<Sink<L>>() };
        let raw = event::Raw {
            context,
            object,
            size,
            site,
            gfp,
        };
        // SAFETY: Guaranteed by the caller.
        if let Some((context, event)) = unsafe { Event::decode(KIND, raw) } {
            sink.listener.event(context, event);
        }
    }
}

impl<L> Deref for Attached<L> {
    type Target = L;

    fn deref(&self) -> &L {
        &self.sink.listener
    }
}

impl<L> Drop for Attached<L> {
    fn drop(&mut self) {
        // SAFETY: By the invariant. This waits for the probes that are running.
        unsafe { c::rdmastress_detach(self.attachment) }
    }
}
