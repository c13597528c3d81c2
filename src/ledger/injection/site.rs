// SPDX-License-Identifier: GPL-2.0

//! A stack from which a request is made, and whether it may be failed.

use crate::{
    report::{record, Record, Value},
    trace::{code_map::CORE_MODULES, stack, Request},
    util::text::{text, Named, Text},
};
use core::fmt;
use kernel::prelude::*;

/// A function with one of these words in its name gives something back. A driver can only leak it
/// if that fails, or free memory that its adapter still writes to.
const TEARDOWN_WORDS: &[&str] = &[
    "cleanup",
    "close",
    "dealloc",
    "del",
    "delete",
    "dereg",
    "destroy",
    "detach",
    "disable",
    "drain",
    "exit",
    "free",
    "leave",
    "put",
    "release",
    "remove",
    "teardown",
    "uninit",
    "unload",
    "unmap",
    "unregister",
];

/// A request under a kernel function with one of these in its name is the kernel's own. It is
/// part of a larger one that is failed as a whole, or it serves the whole machine.
const KERNEL_INTERNALS: &[&str] = &[
    "__alloc_skb",
    "dma_alloc",
    "dma_map",
    "dma_pool_alloc",
    "handle_mm_fault",
    "kasan",
    "kmemleak",
    "kvfree_call_rcu",
    "memcg",
    "pcpu_",
    "pcs_",
    "printk",
    "request_module",
    "sheaf",
    "slab",
    "stack_depot",
    "vm_area",
    "vmalloc_area",
    "vmalloc_node",
    "vmap",
];

/// Whose a request is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Origin {
    /// The work under test. Only these are failed.
    Work,
    /// The same, while it gives something back.
    Teardown,
    /// This module, the kernel's own bookkeeping, or a module that is not followed.
    Other,
}

/// One call stack, with what it asks for.
pub(crate) struct Site {
    /// Tells it from any other, for as long as the modules stay the same.
    pub(super) key: u64,
    /// What `site=` calls it. This goes by the names of the functions, and so outlasts a rebuild.
    pub(crate) id: u32,
    pub(crate) origin: Origin,
    pub(super) request: Request,
    /// From the caller of the request outwards, up to this module.
    stack: KVVec<Text>,
}

impl Site {
    /// Classifies the site whose stack has these `symbols`.
    ///
    /// `is_followed` tells whether a module is of the RDMA stack, and `is_ours` whether this
    /// module may be the one that calls that.
    pub(crate) fn new(
        key: u64,
        request: Request,
        mut symbols: KVVec<Text>,
        is_followed: &dyn Fn(&str) -> bool,
        is_ours: bool,
    ) -> Self {
        let is_own = |symbol: &Text| stack::module(symbol) == Some("rdmastress");
        let own = symbols.iter().position(is_own);
        symbols.truncate(own.unwrap_or(usize::MAX));
        let mut site = Self {
            key,
            id: 0,
            origin: Origin::Other,
            request,
            stack: symbols,
        };
        site.id = site.hash_names();
        let owner = stack::module(stack::owner(&site.stack));
        if owner.is_some_and(is_followed) && (is_ours || own.is_none()) && !site.is_internal() {
            site.origin = if site.is_teardown() {
                Origin::Teardown
            } else {
                Origin::Work
            };
        }
        site
    }

    fn module_frames(&self) -> impl Iterator<Item = &Text> {
        let frames = self.stack.iter();
        frames.filter(|symbol| stack::module(symbol).is_some())
    }

    /// FNV-1a over the request, its caller and the functions of the modules. It is never 0.
    fn hash_names(&self) -> u32 {
        let mix = |hash: u32, byte: u8| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        let mut hash = mix(0x811c_9dc5, self.request as u8);
        for symbol in Iterator::chain(self.stack.first().into_iter(), self.module_frames()) {
            hash = mix(stack::function(symbol).bytes().fold(hash, mix), 0);
        }
        hash.max(1)
    }

    fn is_internal(&self) -> bool {
        let frames = self.stack.iter();
        let mut inner = frames.take_while(|symbol| stack::module(symbol).is_none());
        inner.any(|symbol| KERNEL_INTERNALS.iter().any(|part| symbol.contains(part)))
    }

    fn is_teardown(&self) -> bool {
        self.module_frames().any(|symbol| {
            let mut words = stack::function(symbol).split('_');
            words.any(|word| TEARDOWN_WORDS.contains(&word))
        })
    }

    /// Tells whether a module makes the request itself, and not through a function of the kernel's.
    pub(super) fn is_direct(&self) -> bool {
        let caller = self.stack.first();
        caller.is_some_and(|symbol| stack::module(symbol).is_some())
    }

    /// Tells whether a driver gets here without the RDMA core, as it does to move data.
    ///
    /// One such stack serves every opcode, size and type of QP.
    pub(super) fn is_data_path(&self) -> bool {
        let mut modules = self.stack.iter().filter_map(|symbol| stack::module(symbol));
        !modules.any(|module| CORE_MODULES.contains(&module))
    }

    /// Tells whether `function` is on the stack.
    pub(super) fn is_under(&self, function: &str) -> bool {
        let mut frames = self.stack.iter();
        frames.any(|symbol| stack::function(symbol) == function)
    }

    /// Returns the innermost function in a module.
    pub(super) fn function(&self) -> &str {
        stack::function(stack::owner(&self.stack))
    }

    /// Returns the outermost function in a module, unless that is the only one.
    pub(super) fn outermost(&self) -> Option<&str> {
        let outermost = self.module_frames().skip(1).last();
        outermost.map(|symbol| stack::function(symbol))
    }

    /// Returns what a finding says of the site.
    pub(super) fn facts(&self) -> Result<Record> {
        record! {
            "site": text!("{:#010x}", self.id),
            "request": self.request.name(),
            "function": self.function(),
            "stack": Value::list(self.stack.iter().map(Text::of)),
        }
    }
}

/// Displays as `allocation in rxe_queue_init, under ib_create_srq_user`.
impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {}", self.request, self.function())?;
        match self.outermost() {
            Some(outermost) => write!(f, ", under {outermost}"),
            None => Ok(()),
        }
    }
}
