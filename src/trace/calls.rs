// SPDX-License-Identifier: GPL-2.0

//! Calls to a driver's functions, seen as they return.

pub(crate) mod entry;

pub(crate) use entry::{EntryHandler, EntryHooks};

use super::function::{Call, Function, MAX_ARGUMENTS};
use crate::{
    sys::c,
    util::{
        error::{error, DetailedError},
        text::{errno, lossy},
    },
};
use core::{
    ops::Deref,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};
use kernel::{error::from_err_ptr, prelude::*, sync::Arc};

static_assert!(MAX_ARGUMENTS == c::RDMASTRESS_CALL_ARGUMENTS as usize);

/// Calls that can be under way at once: those of the most threads of a run, and as many others.
const MAX_ACTIVE: c_int = 2048;
/// An empty function of ours, which is hooked and called to see whether hooks fire.
const CANARY: Function = Function(c"rdmastress:rdmastress_canary");

/// Receives calls from anywhere on the machine.
pub(crate) trait ReturnHandler: Send + Sync + 'static {
    /// Whether [`Self::entered`] is called.
    const SEES_ENTRY: bool = false;

    /// Handles the start of a call whose return will be handled, under the same rules.
    fn entered(&self, _call: &Call<'_>) {}

    /// Handles a call, in the caller's context. It must not sleep, allocate or take a lock.
    fn returned(&self, call: &Call<'_>);

    /// Tells whether a call from `site` is of interest, as it begins. Others may be left out.
    fn wants(&self, _site: usize) -> bool {
        true
    }
}

/// What the C hooks are given. `raw` comes first, so that a pointer to it is one to the whole.
#[repr(C)]
struct Sink<H> {
    raw: c::rdmastress_call_sink,
    functions: KVec<Function>,
    canary_calls: AtomicU64,
    handler: H,
}

/// A handler that receives calls until it is dropped.
///
/// # Invariants
///
/// Each of `hooks` came from `rdmastress_hook_return` with `sink`, and has not been removed.
pub(crate) struct ReturnHooks<H> {
    hooks: KVec<*mut c::rdmastress_return_hook>,
    /// The functions that this kernel does not have.
    missing: KVec<Function>,
    sink: Arc<Sink<H>>,
}

// SAFETY: Hooks may be removed from any thread, and the handler is `Send` and `Sync`.
unsafe impl<H: ReturnHandler> Send for ReturnHooks<H> {}

impl<H: ReturnHandler> ReturnHooks<H> {
    /// Hooks `functions` for `handler`.
    pub(crate) fn new(functions: &[Function], handler: H) -> Result<Self, DetailedError> {
        let mut targets = KVec::new();
        for &function in functions {
            targets.push((function, None), GFP_KERNEL)?;
        }
        Self::attach(&targets, false, handler)
    }

    /// Hooks those of `targets` that this kernel has. One with an address is not looked up, and can
    /// have any name.
    pub(crate) fn of_existing(
        targets: &[(Function, Option<usize>)],
        handler: H,
    ) -> Result<Self, DetailedError> {
        Self::attach(targets, true, handler)
    }

    #[inline(never)]
    fn attach(
        targets: &[(Function, Option<usize>)],
        may_be_missing: bool,
        handler: H,
    ) -> Result<Self, DetailedError> {
        let mut functions = KVec::new();
        for &(function, _) in targets {
            functions.push(function, GFP_KERNEL)?;
        }
        let sink = Sink {
            raw: c::rdmastress_call_sink {
                deliver: Some(Self::deliver::<false>),
                wants: Some(Self::wants),
                enter: H::SEES_ENTRY.then_some(Self::deliver::<true>),
            },
            functions,
            canary_calls: AtomicU64::new(0),
            handler,
        };
        let mut hooked = Self {
            hooks: KVec::with_capacity(targets.len() + 1, GFP_KERNEL)?,
            missing: KVec::new(),
            sink: Arc::new(sink, GFP_KERNEL)?,
        };
        let targets = Iterator::chain(targets.iter(), [&(CANARY, None)]);
        for (index, &(function, address)) in targets.enumerate() {
            let Function(name) = function;
            let sink = Arc::as_ptr(&hooked.sink).cast();
            let address = address.unwrap_or(0);
            // SAFETY: The name is static, kprobes check the address, and the sink stays until `drop`
            // has removed the hook.
            let hook = unsafe {
                c::rdmastress_hook_return(name.as_char_ptr(), address, index, MAX_ACTIVE, sink)
            };
            match from_err_ptr(hook) {
                // INVARIANT: Just hooked. This cannot fail, since the room is reserved.
                Ok(hook) => hooked.hooks.push(hook, GFP_KERNEL)?,
                Err(ENOENT) if may_be_missing => hooked.missing.push(function, GFP_KERNEL)?,
                Err(error) => {
                    let name = lossy(name.to_bytes());
                    return Err(error!(error, "hooking {name} failed with {}", errno(error)));
                }
            }
        }
        if !hooked.is_armed() {
            return Err(error!(EPERM, "kprobes or ftrace are switched off"));
        }
        Ok(hooked)
    }

    /// Tells whether one of the functions has been hooked.
    pub(crate) fn has(&self, function: Function) -> bool {
        !self.missing.contains(&function)
    }

    /// Tells whether hooks fire. They can be switched off for the whole machine, without an error.
    pub(crate) fn is_armed(&self) -> bool {
        let before = self.sink.canary_calls.load(Relaxed);
        // SAFETY: No preconditions.
        unsafe { c::rdmastress_canary() };
        self.sink.canary_calls.load(Relaxed) != before
    }

    /// Returns how many calls were not seen.
    pub(crate) fn missed(&self) -> u64 {
        // SAFETY: The hook is valid by the invariant.
        let missed = |&hook: &*mut _| unsafe { c::rdmastress_return_hook_missed(hook) } as u64;
        self.hooks.iter().map(missed).fold(0, u64::saturating_add)
    }

    /// # Safety
    ///
    /// `sink` must point to a live `Sink<H>`.
    unsafe extern "C" fn wants(
        sink: *const c::rdmastress_call_sink,
        function: usize,
        site: usize,
    ) -> bool {
        // SAFETY: Guaranteed by the caller.
        let sink = unsafe { &*sink.cast::<Sink<H>>() };
        let is_canary = function == sink.functions.len();
        is_canary || sink.handler.wants(site)
    }

    /// # Safety
    ///
    /// `sink` must point to a live `Sink<H>`, and `call` to a call with all its arguments.
    unsafe extern "C" fn deliver<const IS_ENTRY: bool>(
        sink: *const c::rdmastress_call_sink,
        call: *const c::rdmastress_call,
    ) {
        // SAFETY: Guaranteed by the caller.
        let sink = unsafe { &*sink.cast::<Sink<H>>() };
        // SAFETY: Guaranteed by the caller.
        let raw = unsafe { &*call };
        // SAFETY: Guaranteed by the caller.
        let arguments = unsafe { &*raw.arguments.cast() };
        // The canary is hooked last, with an index past those of `functions`.
        let Some(&function) = sink.functions.get(raw.function) else {
            sink.canary_calls.fetch_add(1, Relaxed);
            return;
        };
        let call = Call {
            function,
            result: raw.result as c_int,
            site: raw.site,
            register: raw.result,
            arguments,
        };
        if IS_ENTRY {
            sink.handler.entered(&call);
        } else {
            sink.handler.returned(&call);
        }
    }
}

impl<H> Deref for ReturnHooks<H> {
    type Target = H;

    fn deref(&self) -> &H {
        &self.sink.handler
    }
}

impl<H> Drop for ReturnHooks<H> {
    fn drop(&mut self) {
        for &hook in &self.hooks {
            // SAFETY: By the invariant. This waits for the handlers that are running.
            unsafe { c::rdmastress_unhook_return(hook) }
        }
    }
}
