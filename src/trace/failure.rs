// SPDX-License-Identifier: GPL-2.0

//! Hooks that can fail allocations, DMA mappings and firmware commands, on a stock kernel.

use super::{
    modules::{ModuleAddress, ModuleEvent, ModuleSubscriber, ModuleSubscription},
    Context, Function, Request,
};
use crate::{
    sys::c,
    util::{
        error::{error, DetailedError},
        text::errno,
    },
};
use core::ops::Deref;
use kernel::{
    error::from_err_ptr,
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// A request that is allowed to fail, and has not done anything yet.
#[derive(Clone, Copy)]
pub(crate) struct PendingRequest {
    /// What is asked for.
    pub(crate) request: Request,
    /// Who asks.
    pub(crate) context: Context,
    /// If that is a softirq, the task under it.
    pub(crate) interrupted: Option<Context>,
    /// Where the call returns to.
    pub(crate) caller: usize,
}

/// Decides which requests fail.
pub(crate) trait FailureHandler: Send + Sync + 'static {
    /// Is asked about requests from anywhere on the machine, apart from those with `__GFP_NOFAIL`.
    /// It must not sleep, allocate or take a lock.
    fn fails(&self, pending: PendingRequest) -> bool;
}

/// What the C hooks are given. `raw` comes first, so that a pointer to it is one to the whole.
#[repr(C)]
struct Sink<H> {
    raw: c::rdmastress_failure_sink,
    handler: H,
}

impl<H: FailureHandler> Sink<H> {
    /// # Safety
    ///
    /// `sink` must point to a live `Sink<H>`.
    unsafe extern "C" fn fails(
        sink: *const c::rdmastress_failure_sink,
        request: c::rdmastress_request,
        context: usize,
        interrupted: usize,
        caller: usize,
    ) -> bool {
        // SAFETY: Guaranteed by the caller.
        let sink = unsafe { &*sink.cast::<Self>() };
        sink.handler.fails(PendingRequest {
            request: match request {
                c::RDMASTRESS_REQUEST_DMA => Request::Dma,
                c::RDMASTRESS_REQUEST_COMMAND => Request::Command,
                _ => Request::Memory,
            },
            context: Context(context),
            interrupted: (interrupted != 0).then_some(Context(interrupted)),
            caller,
        })
    }
}

/// One hook.
///
/// # Invariants
///
/// `raw` was attached with `sink`, and has not been removed.
struct Hook<H> {
    raw: *mut c::rdmastress_entry_hook,
    sink: Arc<Sink<H>>,
}

// SAFETY: A hook may be removed from any thread, and the handler is `Send` and `Sync`.
unsafe impl<H: FailureHandler> Send for Hook<H> {}

impl<H: FailureHandler> Hook<H> {
    /// Hooks the function at `command`, or else the allocators.
    fn new(sink: &Arc<Sink<H>>, command: Option<usize>) -> Result<Self> {
        let raw = Arc::as_ptr(sink).cast();
        // SAFETY: The sink stays until `drop` has removed the hook. A command's function returns an
        // errno, as `FailureHooks::new` requires.
        let raw = unsafe {
            match command {
                Some(function) => c::rdmastress_hook_command(function, raw),
                None => c::rdmastress_hook_allocators(raw),
            }
        };
        // INVARIANT: Just attached.
        Ok(Self {
            raw: from_err_ptr(raw)?,
            sink: sink.clone(),
        })
    }
}

impl<H> Drop for Hook<H> {
    fn drop(&mut self) {
        // SAFETY: By the invariant. This waits for the handlers and the stubs that are running.
        unsafe { c::rdmastress_unhook_entries(self.raw) }
    }
}

/// The functions that send firmware commands. Each is hooked while its module is loaded.
struct Commands<H> {
    sink: Arc<Sink<H>>,
    hooks: KVec<(Function, Option<Hook<H>>)>,
    /// A function that could not be hooked.
    unhooked: Option<(Function, Error)>,
}

impl<H: FailureHandler> Commands<H> {
    fn hook(&mut self, is_wanted: impl Fn(Function) -> bool) {
        for (function, hook) in self.hooks.iter_mut() {
            if hook.is_none() && is_wanted(*function) {
                let address = function.address().map_err(|error| error.errno);
                match address.and_then(|address| Hook::new(&self.sink, Some(address))) {
                    Ok(new) => *hook = Some(new),
                    Err(error) => self.unhooked = Some((*function, error)),
                }
            }
        }
    }
}

impl<H: FailureHandler> ModuleSubscriber for Mutex<Commands<H>> {
    fn module_event(&self, event: ModuleEvent, module: ModuleAddress) {
        let mut commands = self.lock();
        let is_its = |function: Function| module.is_named(function.module());
        match event {
            ModuleEvent::Coming => commands.hook(is_its),
            ModuleEvent::Live => (),
            ModuleEvent::Going => {
                let hooks = commands.hooks.iter_mut();
                let its_hooks = hooks.filter(|(function, _)| is_its(*function));
                its_hooks.for_each(|(_, hook)| *hook = None);
            }
        }
    }
}

/// A handler that is asked about requests until it is dropped.
pub(crate) struct FailureHooks<H> {
    _subscription: ModuleSubscription<Mutex<Commands<H>>>,
    commands: Arc<Mutex<Commands<H>>>,
    allocators: Hook<H>,
}

impl<H: FailureHandler> FailureHooks<H> {
    /// Hooks the allocators, the DMA API and `commands`, each of which must return an errno.
    pub(crate) fn new(
        handler: H,
        commands: impl Iterator<Item = Function>,
    ) -> Result<Self, DetailedError> {
        let raw = c::rdmastress_failure_sink {
            fails: Some(Sink::<H>::fails),
        };
        let sink = Arc::new(Sink { raw, handler }, GFP_KERNEL)?;
        let allocators = Hook::new(&sink, None).map_err(|error| match error {
            EBUSY => error!(
                error,
                "ftrace is switched off, or another run or a live patch redirects an allocator"
            ),
            _ => error!(error, "hooking the allocators failed with {}", errno(error)),
        })?;

        let mut hooks = KVec::new();
        for function in commands {
            hooks.push((function, None), GFP_KERNEL)?;
        }
        let commands = Commands {
            sink,
            hooks,
            unhooked: None,
        };
        let commands = Arc::pin_init(new_mutex!(commands), GFP_KERNEL)?;
        // With this, a module that is unloaded has to wait for the lock, so none goes under a hook.
        let subscription = ModuleSubscription::new(commands.clone())?;
        let mut locked = commands.lock();
        let loaded = super::modules::loaded()?;
        locked.hook(|function| loaded.iter().any(|one| &*one.name == function.module()));
        drop(locked);
        Ok(Self {
            _subscription: subscription,
            commands,
            allocators,
        })
    }

    /// Returns a command's function that could not be hooked although its module was loaded.
    pub(crate) fn unhooked(&self) -> Option<(Function, Error)> {
        self.commands.lock().unhooked
    }
}

impl<H> Deref for FailureHooks<H> {
    type Target = H;

    fn deref(&self) -> &H {
        &self.allocators.sink.handler
    }
}
