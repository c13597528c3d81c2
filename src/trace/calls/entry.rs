// SPDX-License-Identifier: GPL-2.0

//! Calls seen as they begin, through ftrace.
//!
//! A kprobe misses a call from an interrupt that comes during the handler of any other kprobe.
//! These hooks miss nothing, and ftrace cannot be switched off while they are attached.

use super::{Call, Function};
use crate::{
    sys::c,
    util::{
        btf::{Argument, Types},
        error::{error, DetailedError},
        text::{errno, lossy},
    },
};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::Arc,
};

/// How many arguments are delivered.
const ARGUMENTS: usize = 4;
/// The bytes of the ENDBR instruction, which may come between a function's start and its hook.
const ENDBR: usize = 4;

impl Function {
    /// Like [`Self::arguments`], for a hook at the entry. The function may return anything.
    pub(crate) fn entry_arguments<const N: usize>(
        self,
        types: &Types<'_>,
        names: [&str; N],
    ) -> Result<[Argument; N], DetailedError> {
        let symbol = self.0.to_str().unwrap_or_default();
        let function = symbol.rsplit(':').next().unwrap_or_default();
        types.parameters(function, names, ARGUMENTS)
    }

    fn address(self) -> Result<usize, DetailedError> {
        let mut address = 0;
        // SAFETY: The name is a C string.
        let found = unsafe { c::rdmastress_find_function(self.0.as_char_ptr(), &mut address) };
        to_result(found).map(|()| address).map_err(|error| {
            let name = lossy(self.0.to_bytes());
            error!(error, "finding {name} failed with {}", errno(error))
        })
    }
}

/// Receives calls from anywhere on the machine, before they have done anything.
pub(crate) trait EntryObserver: Send + Sync + 'static {
    /// Handles a call, whose result is 0. It must not sleep, allocate or take a lock.
    fn entered(&self, call: &Call<'_>);
}

#[repr(C)]
struct Sink<O> {
    raw: c::rdmastress_call_sink,
    functions: &'static [Function],
    addresses: KVec<usize>,
    observer: Arc<O>,
}

/// Hooks that deliver calls until they are dropped.
///
/// # Invariants
///
/// `hook` came from `rdmastress_hook_entries` with `_sink`, and has not been removed.
pub(crate) struct Entries<O> {
    hook: *mut c::rdmastress_entry_hook,
    _sink: Arc<Sink<O>>,
}

impl<O: EntryObserver> Entries<O> {
    /// Hooks `functions` for `observer`.
    pub(crate) fn new(
        functions: &'static [Function],
        observer: Arc<O>,
    ) -> Result<Self, DetailedError> {
        // An empty filter would hook every function of the kernel.
        let first = lossy(functions.first().ok_or(EINVAL)?.0.to_bytes());
        let (mut addresses, mut filter) = (KVec::new(), KVec::new());
        for function in functions {
            addresses.push(function.address()?, GFP_KERNEL)?;
        }
        filter.extend_from_slice(&addresses, GFP_KERNEL)?;
        let sink = Sink {
            raw: c::rdmastress_call_sink {
                deliver: Some(Self::deliver),
            },
            functions,
            addresses,
            observer,
        };
        let sink = Arc::new(sink, GFP_KERNEL)?;
        let (count, raw) = (filter.len() as c_uint, Arc::as_ptr(&sink).cast());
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
    /// `sink` must point to a live `Sink<O>`, and `call` to a call with room for all arguments.
    unsafe extern "C" fn deliver(
        sink: *const c::rdmastress_call_sink,
        call: *const c::rdmastress_call,
    ) {
        // SAFETY: Guaranteed by the caller.
        let (sink, raw, arguments) =
            unsafe { (&*sink.cast::<Sink<O>>(), &*call, &*(*call).arguments.cast()) };
        let mut hooked = sink.functions.iter().zip(&sink.addresses);
        if let Some((&function, _)) = hooked.find(|it| raw.function.abs_diff(*it.1) <= ENDBR) {
            sink.observer.entered(&Call {
                function,
                result: 0,
                site: raw.site,
                arguments,
            });
        }
    }
}

impl<O> Drop for Entries<O> {
    fn drop(&mut self) {
        // SAFETY: By the invariant. This waits for the handlers that are running.
        unsafe { c::rdmastress_unhook_entries(self.hook) }
    }
}
