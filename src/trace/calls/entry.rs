// SPDX-License-Identifier: GPL-2.0

//! Calls seen as they begin, through ftrace.
//!
//! A kprobe misses a call from an interrupt that comes during the handler of any other kprobe.
//! These hooks miss nothing, and ftrace cannot be switched off while they are attached.

use super::{Call, Function};
use crate::{
    sys::c,
    util::{
        error::{error, DetailedError},
        text::{errno, lossy},
    },
};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::Arc,
};

/// The bytes of the ENDBR instruction, which may come between a function's start and its hook.
const ENDBR: usize = 4;

impl Function {
    pub(in crate::trace) fn address(self) -> Result<usize, DetailedError> {
        let Self(symbol) = self;
        let mut address = 0;
        // SAFETY: The name is a C string.
        let found = unsafe { c::rdmastress_find_function(symbol.as_char_ptr(), &mut address) };
        to_result(found).map(|()| address).map_err(|error| {
            let name = lossy(symbol.to_bytes());
            error!(error, "finding {name} failed with {}", errno(error))
        })
    }
}

/// Receives calls from anywhere on the machine, before they have done anything.
pub(crate) trait EntryHandler: Send + Sync + 'static {
    /// Handles a call, whose result is 0. It must not sleep, allocate or take a lock.
    fn entered(&self, call: &Call<'_>);
}

/// What the C hooks are given. `raw` comes first, so that a pointer to it is one to the whole.
#[repr(C)]
struct Sink<H> {
    raw: c::rdmastress_call_sink,
    /// Each function, with the address of its hook.
    functions: KVec<(Function, usize)>,
    handler: Arc<H>,
}

/// Hooks that deliver calls until they are dropped.
///
/// # Invariants
///
/// `hook` came from `rdmastress_hook_entries` with `_sink`, and has not been removed.
pub(crate) struct EntryHooks<H> {
    hook: *mut c::rdmastress_entry_hook,
    _sink: Arc<Sink<H>>,
}

// SAFETY: Hooks may be removed from any thread, and the handler is `Send` and `Sync`.
unsafe impl<H: EntryHandler> Send for EntryHooks<H> {}

impl<H: EntryHandler> EntryHooks<H> {
    /// Hooks `functions` for `handler`.
    pub(crate) fn new(functions: &[Function], handler: Arc<H>) -> Result<Self, DetailedError> {
        let mut found = KVec::new();
        for &function in functions {
            found.push((function, function.address()?), GFP_KERNEL)?;
        }
        Self::attach(found, handler)
    }

    /// Hooks those of `functions` that this kernel has.
    pub(crate) fn of_existing(
        functions: impl Iterator<Item = Function>,
        handler: Arc<H>,
    ) -> Result<Self, DetailedError> {
        let mut found = KVec::new();
        for function in functions {
            match function.address() {
                Err(error) if error.errno == ENOENT => (),
                address => found.push((function, address?), GFP_KERNEL)?,
            }
        }
        Self::attach(found, handler)
    }

    fn attach(functions: KVec<(Function, usize)>, handler: Arc<H>) -> Result<Self, DetailedError> {
        // An empty filter would hook every function of the kernel.
        let &(Function(first), _) = functions.first().ok_or(EINVAL)?;
        let first = lossy(first.to_bytes());
        let mut filter = KVec::new();
        for &(_, address) in &functions {
            filter.push(address, GFP_KERNEL)?;
        }
        let sink = Sink {
            raw: c::rdmastress_call_sink {
                deliver: Some(Self::deliver),
                wants: None,
                enter: None,
            },
            functions,
            handler,
        };
        let sink = Arc::new(sink, GFP_KERNEL)?;
        let count = filter.len() as c_uint;
        let raw = Arc::as_ptr(&sink).cast();
        // SAFETY: `filter` has `count` addresses. The sink stays until `drop` has removed the hook.
        let hook = unsafe { c::rdmastress_hook_entries(filter.as_mut_ptr(), count, raw) };
        let hook = from_err_ptr(hook).map_err(|error| match error {
            EBUSY => error!(error, "ftrace is switched off"),
            _ => error!(error, "hooking {first} failed with {}", errno(error)),
        })?;
        // INVARIANT: Just hooked.
        Ok(Self { hook, _sink: sink })
    }

    /// # Safety
    ///
    /// `sink` must point to a live `Sink<H>`, and `call` to a call with room for all arguments.
    unsafe extern "C" fn deliver(
        sink: *const c::rdmastress_call_sink,
        call: *const c::rdmastress_call,
    ) {
        // SAFETY: Guaranteed by the caller.
        let sink = unsafe { &*sink.cast::<Sink<H>>() };
        // SAFETY: Guaranteed by the caller.
        let raw = unsafe { &*call };
        // SAFETY: Guaranteed by the caller.
        let arguments = unsafe { &*raw.arguments.cast() };
        let mut hooked = sink.functions.iter();
        let called = hooked.find(|(_, address)| raw.function.abs_diff(*address) <= ENDBR);
        if let Some(&(function, _)) = called {
            sink.handler.entered(&Call {
                function,
                result: 0,
                register: 0,
                site: raw.site,
                arguments,
            });
        }
    }
}

impl<H> Drop for EntryHooks<H> {
    fn drop(&mut self) {
        // SAFETY: By the invariant. This waits for the handlers that are running.
        unsafe { c::rdmastress_unhook_entries(self.hook) }
    }
}
