// SPDX-License-Identifier: GPL-2.0

//! Records which functions of the RDMA stack are called, through ftrace.

use super::{
    code_map::{Role, Selection, Symbol},
    modules::{self, ModuleAddress, ModuleEvent, ModuleSubscriber, ModuleSubscription},
};
use crate::{
    report::{
        coverage::{Coverage, FunctionCoverage, ModuleCoverage},
        Run,
    },
    sys::{c, thread},
    util::text::{errno, Text},
};
use core::{
    ops::Range,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};
use kernel::{
    error::from_err_ptr,
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// The bytes of text for each flag. A hook takes at least as many, so no two functions share one.
const BYTES_PER_FLAG: usize = 4;
/// The parts of the core that serve processes. [`Role::Provider`] has only those for the kernel.
const USER_MODULES: &[&str] = &["ib_uverbs", "rdma_ucm"];

/// What the C hook is given. `raw` comes first, so that a pointer to it is one to the whole.
#[repr(C)]
struct Sink {
    raw: c::rdmastress_call_sink,
    text_start: usize,
    /// For each part of the text, whether a hook in it has fired.
    flags: KVVec<AtomicBool>,
}

impl Sink {
    fn index(&self, address: usize) -> usize {
        address.wrapping_sub(self.text_start) / BYTES_PER_FLAG
    }

    fn is_reached(&self, code: &Range<usize>) -> bool {
        let flags = self.flags.get(self.index(code.start)..self.index(code.end));
        flags.is_some_and(|flags| flags.iter().any(|flag| flag.load(Relaxed)))
    }

    /// # Safety
    ///
    /// `sink` must point to a live `Sink`, and `call` to a call.
    unsafe extern "C" fn deliver(
        sink: *const c::rdmastress_call_sink,
        call: *const c::rdmastress_call,
    ) {
        // SAFETY: Guaranteed by the caller.
        let (sink, hook) = unsafe { (&*sink.cast::<Self>(), (*call).function) };
        // Testing first keeps the cache line from moving between CPUs.
        let flag = sink.flags.get(sink.index(hook));
        if let Some(flag) = flag.filter(|flag| !flag.load(Relaxed)) {
            flag.store(true, Relaxed);
        }
    }
}

/// The hooks on all the functions of one module.
///
/// # Invariants
///
/// `hook` came from `rdmastress_hook_entries` with `sink`, and has not been removed.
struct HookedModule {
    hook: *mut c::rdmastress_entry_hook,
    sink: Arc<Sink>,
    name: Text,
    functions: KVVec<Symbol>,
}

// SAFETY: Hooks may be removed from any thread, and the sink is shared only through atomics.
unsafe impl Send for HookedModule {}

impl HookedModule {
    /// Hooks `module`, unless it has no function that can be hooked. Init text is left out.
    fn new(module: ModuleAddress) -> Result<Option<Self>> {
        let [text, _] = module.read()?.code;
        let mut functions = KVVec::new();
        let mut addresses = KVVec::new();
        for symbol in module.symbols()? {
            let start = symbol.code.start;
            // An alias has the address of another symbol.
            let is_new = text.contains(&start) && !addresses.contains(&start);
            // SAFETY: Any address may be looked up.
            if is_new && unsafe { c::rdmastress_can_hook(start) } {
                addresses.push(start, GFP_KERNEL)?;
                functions.push(symbol, GFP_KERNEL)?;
            }
        }
        // An empty filter would hook every function of the kernel.
        if addresses.is_empty() {
            return Ok(None);
        }

        let count = text.len().div_ceil(BYTES_PER_FLAG);
        let mut flags = KVVec::with_capacity(count, GFP_KERNEL)?;
        for _ in 0..count {
            flags.push(AtomicBool::new(false), GFP_KERNEL)?;
        }
        let sink = Sink {
            raw: c::rdmastress_call_sink {
                deliver: Some(Sink::deliver),
                wants: None,
                enter: None,
            },
            text_start: text.start,
            flags,
        };
        let sink = Arc::new(sink, GFP_KERNEL)?;
        let name = module.name()?;
        let raw = Arc::as_ptr(&sink).cast();
        let count = addresses.len() as c_uint;
        // SAFETY: There are `count` addresses. The sink stays until `drop` has removed the hook.
        let hook = unsafe { c::rdmastress_hook_entries(addresses.as_mut_ptr(), count, raw) };
        // INVARIANT: Just hooked.
        Ok(Some(Self {
            hook: from_err_ptr(hook)?,
            sink,
            name,
            functions,
        }))
    }

    fn read(&self) -> Result<ModuleCoverage> {
        let mut functions = KVVec::with_capacity(self.functions.len(), GFP_KERNEL)?;
        for symbol in &self.functions {
            let function = FunctionCoverage {
                name: Text::of(&symbol.name)?,
                is_reached: self.sink.is_reached(&symbol.code),
            };
            functions.push(function, GFP_KERNEL)?;
        }
        let name = Text::of(&self.name)?;
        Ok(ModuleCoverage { name, functions })
    }
}

impl Drop for HookedModule {
    fn drop(&mut self) {
        // SAFETY: By the invariant. This waits for the handlers that are running.
        unsafe { c::rdmastress_unhook_entries(self.hook) }
    }
}

/// The modules whose coverage is recorded.
pub(crate) enum Covered {
    /// The RDMA core and this driver.
    Driver(Text),
    /// The RDMA core, every module that uses it, and these.
    Stack(KVec<Text>),
}

struct State {
    selection: Selection,
    has_consumers: bool,
    hooked: KVVec<Option<HookedModule>>,
    /// What the modules that have been unloaded had reached.
    unloaded: Coverage,
    /// Why a module could not be hooked or read.
    error: Option<Error>,
}

impl State {
    /// Hooks the loaded modules that are to be covered, and are not yet.
    fn hook_new_modules(&mut self) -> Result {
        let loaded = modules::loaded()?;
        for (module, role) in self.selection.roles(&loaded)? {
            let is_covered = match role {
                Role::Provider => true,
                Role::Consumer => self.has_consumers || USER_MODULES.contains(&&*module.name),
                Role::Helper => false,
            };
            let mut hooked = self.hooked.iter().flatten();
            if is_covered && !hooked.any(|known| known.name == module.name) {
                let new = modules::find(&module.name)?.map(HookedModule::new);
                self.hooked.push(new.transpose()?.flatten(), GFP_KERNEL)?;
            }
        }
        Ok(())
    }

    fn unhook(&mut self, name: &str) -> Result {
        let is_it = |hooked: &mut HookedModule| &*hooked.name == name;
        let module = self.hooked.iter_mut().find_map(|slot| slot.take_if(is_it));
        self.hooked.retain(|slot| slot.is_some());
        module.map_or(Ok(()), |module| self.unloaded.add(module.read()?))
    }
}

impl Drop for State {
    fn drop(&mut self) {
        // Unhooking waits for a grace period. In parallel, the modules share one.
        thread::for_each_parallel(&mut self.hooked, &|slot| *slot = None, &|| ());
    }
}

impl ModuleSubscriber for Mutex<State> {
    fn module_event(&self, event: ModuleEvent, module: ModuleAddress) {
        let mut state = self.lock();
        let result = match event {
            ModuleEvent::Coming => state.hook_new_modules(),
            ModuleEvent::Live => Ok(()),
            ModuleEvent::Going => module.name().and_then(|name| state.unhook(&name)),
        };
        state.error = state.error.or(result.err());
    }
}

/// Records calls from anywhere on the machine until it is dropped. It follows reloads.
pub(crate) struct CoverageRecorder {
    _subscription: ModuleSubscription<Mutex<State>>,
    state: Arc<Mutex<State>>,
}

impl CoverageRecorder {
    /// Starts to record.
    #[inline(never)]
    pub(crate) fn new(covered: Covered) -> Result<Self> {
        let mut selection = Selection::default();
        let has_consumers = matches!(covered, Covered::Stack(_));
        match covered {
            Covered::Driver(driver) => selection.drivers.push(driver, GFP_KERNEL)?,
            Covered::Stack(others) => selection.others = others,
        }
        let state = State {
            selection,
            has_consumers,
            hooked: KVVec::new(),
            unloaded: Coverage::default(),
            error: None,
        };
        let state = Arc::pin_init(new_mutex!(state), GFP_KERNEL)?;
        // With this, a module that is unloaded has to wait for the lock, so none goes under a hook.
        let recorder = Self {
            _subscription: ModuleSubscription::new(state.clone())?,
            state,
        };
        let mut state = recorder.state.lock();
        state.error = state.hook_new_modules().err();
        drop(state);
        Ok(recorder)
    }

    /// Gives `run` what has been reached so far.
    #[inline(never)]
    pub(crate) fn report(&self, run: &mut Run) -> Result {
        let state = self.state.lock();
        run.coverage = state.unloaded.try_clone()?;
        for module in state.hooked.iter().flatten() {
            run.coverage.add(module.read()?)?;
        }
        if let Some(error) = state.error {
            let error = errno(error);
            run.mark_inconclusive(format_args!(
                "the coverage is incomplete, since hooking a module failed with {error}"
            ))?;
        }
        let drivers = state.selection.drivers.iter().map(|name| &**name);
        for name in Iterator::chain(["ib_core"].into_iter(), drivers) {
            if !state.hooked.iter().flatten().any(|one| &*one.name == name) {
                run.note(format_args!(
                    "{name} has no coverage, since it is built into the kernel or cannot be traced"
                ))?;
            }
        }
        Ok(())
    }
}
