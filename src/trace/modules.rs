// SPDX-License-Identifier: GPL-2.0

//! Reads the kernel's list of modules, and follows their loading and unloading.
//!
//! The list and its lock are not exported. So it is read by copies that cannot fault, starting from
//! this module's own entry.

use super::{
    code_map::{Module, Symbol},
    stack,
};
use crate::{
    sys::{
        c,
        layout::{member, Address},
    },
    util::text::{lossy, Text},
};
use core::mem::offset_of;
use kernel::{
    bindings::{self, elf64_sym, list_head, mod_kallsyms, module, module_memory},
    error::to_result,
    prelude::*,
    sync::Arc,
    types::Opaque,
};

/// A list that seems longer than this has changed while it was read.
const MAX_LIST_LENGTH: usize = 4096;
/// How often a list that changes is read again.
const MAX_ATTEMPTS: usize = 4;
/// The most bytes of a name that are read.
const MAX_NAME: usize = 128;
/// `STT_FUNC`, in the low half of `st_info`.
const FUNCTION_SYMBOL: u64 = 2;

/// A copy of `struct module_use`, which is private. Each one that is read is checked by `source`.
#[repr(C)]
struct ModuleUse {
    source_list: list_head,
    target_list: list_head,
    source: *const module,
    target: *const module,
}

/// A `struct module`.
#[derive(Clone, Copy)]
pub(crate) struct ModuleAddress(Address);

impl ModuleAddress {
    /// Reads its name.
    pub(crate) fn name(self) -> Result<Text> {
        read_name(self.0.plus(offset_of!(module, name) as u64))
    }

    /// Tells whether it is called `name`. This needs no memory, and so cannot fail.
    pub(crate) fn is_named(self, name: &str) -> bool {
        let own = self.0.plus(offset_of!(module, name) as u64);
        own.c_string::<MAX_NAME>().split(|&byte| byte == 0).next() == Some(name.as_bytes())
    }

    /// Reads its name, the addresses of its code, and its dependencies.
    pub(crate) fn read(self) -> Result<Module> {
        let range = |memory_type: bindings::mod_mem_type| {
            let offset =
                offset_of!(module, mem) + memory_type as usize * size_of::<module_memory>();
            let memory = self.0.plus(offset as u64);
            let start = memory.number(member!(module_memory, base))? as usize;
            let size = memory.number(member!(module_memory, size))? as usize;
            Some(start..start.checked_add(size)?)
        };
        let mut uses = KVec::new();
        for link in read_list(self.0.plus(offset_of!(module, target_list) as u64))? {
            let entry = link.container(member!(ModuleUse, target_list));
            if entry.follow(member!(ModuleUse, source)) != Some(self.0) {
                return Err(EAGAIN);
            }
            let target = entry.follow(member!(ModuleUse, target)).ok_or(EAGAIN)?;
            uses.push(Self(target).name()?, GFP_KERNEL)?;
        }
        Ok(Module {
            name: self.name()?,
            code: [
                range(bindings::mod_mem_type_MOD_TEXT).ok_or(EAGAIN)?,
                range(bindings::mod_mem_type_MOD_INIT_TEXT).ok_or(EAGAIN)?,
            ],
            uses,
        })
    }

    /// Reads its functions.
    pub(crate) fn symbols(self) -> Result<KVVec<Symbol>> {
        let table = self.0.follow(member!(module, kallsyms)).ok_or(EFAULT)?;
        let entries = table.follow(member!(mod_kallsyms, symtab)).ok_or(EFAULT)?;
        let names = table.follow(member!(mod_kallsyms, strtab)).ok_or(EFAULT)?;
        let count = table.number(member!(mod_kallsyms, num_symtab));
        let mut symbols = KVVec::new();
        for index in 0..count.ok_or(EFAULT)? {
            let entry = entries.plus(index * size_of::<elf64_sym>() as u64);
            let field = |member| entry.number(member).ok_or(EFAULT);
            if field(member!(elf64_sym, st_info))? & 0xf == FUNCTION_SYMBOL {
                let start = field(member!(elf64_sym, st_value))? as usize;
                let size = field(member!(elf64_sym, st_size))? as usize;
                let symbol = Symbol {
                    name: read_name(names.plus(field(member!(elf64_sym, st_name))?))?,
                    code: start..start.saturating_add(size),
                };
                symbols.push(symbol, GFP_KERNEL)?;
            }
        }
        Ok(symbols)
    }
}

fn read_name(name: Address) -> Result<Text> {
    Text::of(lossy(&name.c_string::<MAX_NAME>()))
}

/// Returns the other links of the list that has the `list_head` at `head`.
fn read_list(head: Address) -> Result<KVVec<Address>> {
    let mut links = KVVec::new();
    let mut link = head;
    while links.len() < MAX_LIST_LENGTH {
        link = link.follow(member!(list_head, next)).ok_or(EAGAIN)?;
        if link == head {
            return Ok(links);
        }
        links.push(link, GFP_KERNEL)?;
    }
    Err(EAGAIN)
}

/// Returns the other modules that are loaded.
pub(crate) fn loaded() -> Result<KVVec<Module>> {
    read_each(ModuleAddress::read)
}

/// Returns the module called `name`, if that is loaded.
pub(crate) fn find(name: &str) -> Result<Option<ModuleAddress>> {
    let matches = read_each(|module| Ok(module.is_named(name).then_some(module)))?;
    Ok(matches.into_iter().flatten().next())
}

fn read_each<T>(read: impl Fn(ModuleAddress) -> Result<T>) -> Result<KVVec<T>> {
    let mut attempts = (0..MAX_ATTEMPTS).map(|_| try_read_each(&read));
    let result = attempts.find(|result| !matches!(result, Err(EAGAIN)));
    result.unwrap_or(Err(EAGAIN))
}

fn try_read_each<T>(read: impl Fn(ModuleAddress) -> Result<T>) -> Result<KVVec<T>> {
    // SAFETY: No preconditions.
    let own = Address(unsafe { c::rdmastress_this_module() } as u64);
    let mut modules = KVVec::new();
    for link in read_list(own.plus(offset_of!(module, list) as u64))? {
        // The head of the list is in the kernel's own data.
        if !stack::is_in_module(link.0 as usize) {
            continue;
        }
        let address = link.container(member!(module, list));
        let state = address.number(member!(module, state)).ok_or(EAGAIN)?;
        if ModuleEvent::of(state as u32).is_some_and(|event| event != ModuleEvent::Going) {
            modules.push(read(ModuleAddress(address))?, GFP_KERNEL)?;
        }
    }
    Ok(modules)
}

/// A step in the life of a module.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ModuleEvent {
    /// Its init function is about to run.
    Coming,
    /// That has returned, and the init text is about to be freed.
    Live,
    /// Its code has run for the last time.
    Going,
}

impl ModuleEvent {
    fn of(state: bindings::module_state) -> Option<Self> {
        match state {
            bindings::module_state_MODULE_STATE_COMING => Some(Self::Coming),
            bindings::module_state_MODULE_STATE_LIVE => Some(Self::Live),
            bindings::module_state_MODULE_STATE_GOING => Some(Self::Going),
            _ => None,
        }
    }
}

/// Is told of each module that is loaded or unloaded.
pub(crate) trait ModuleSubscriber: Send + Sync + 'static {
    /// Handles an event. This may sleep, and the module waits meanwhile.
    fn module_event(&self, event: ModuleEvent, module: ModuleAddress);
}

/// What the notifier chain is given. `raw` comes first, so that a pointer to it is one to the whole.
#[repr(C)]
struct Notifier<S> {
    raw: Opaque<c::rdmastress_module_notifier>,
    subscriber: Arc<S>,
}

/// A subscriber that gets events until this is dropped.
///
/// # Invariants
///
/// `notifier` is registered.
pub(crate) struct ModuleSubscription<S> {
    notifier: KBox<Notifier<S>>,
}

// SAFETY: A notifier may be unregistered from any thread, and the subscriber is `Send` and `Sync`.
unsafe impl<S: ModuleSubscriber> Send for ModuleSubscription<S> {}

impl<S: ModuleSubscriber> ModuleSubscription<S> {
    /// Subscribes.
    pub(crate) fn new(subscriber: Arc<S>) -> Result<Self> {
        let raw = Opaque::new(c::rdmastress_module_notifier {
            deliver: Some(Self::deliver),
            ..Default::default()
        });
        let notifier = KBox::new(Notifier { raw, subscriber }, GFP_KERNEL)?;
        // SAFETY: The notifier stays where it is until `drop` has unregistered it.
        to_result(unsafe { c::rdmastress_register_module_notifier(notifier.raw.get()) })?;
        // INVARIANT: Just registered.
        Ok(Self { notifier })
    }

    /// # Safety
    ///
    /// `raw` must point to a live `Notifier<S>`.
    unsafe extern "C" fn deliver(
        raw: *const c::rdmastress_module_notifier,
        state: c_uint,
        module: usize,
    ) {
        // SAFETY: Guaranteed by the caller.
        let notifier = unsafe { &*raw.cast::<Notifier<S>>() };
        if let Some(event) = ModuleEvent::of(state) {
            let module = ModuleAddress(Address(module as u64));
            notifier.subscriber.module_event(event, module);
        }
    }
}

impl<S> Drop for ModuleSubscription<S> {
    fn drop(&mut self) {
        // SAFETY: By the invariant. This waits for the calls that are under way.
        unsafe { c::rdmastress_unregister_module_notifier(self.notifier.raw.get()) }
    }
}
