// SPDX-License-Identifier: GPL-2.0

//! Tells the run's own doings from those of the rest of the machine.
//!
//! A context is in scope while one of our threads is calling verbs in it, and while it runs a work
//! item or a timer that was queued from a context in scope.

use crate::{
    probe::{Context, Event, Hooks, Listener},
    table::Table,
};
use core::sync::atomic::AtomicU64;
use kernel::{prelude::*, sync::Arc};

/// Room for the most threads of a run, and as many workers.
const CONTEXTS: usize = 3 * 1024;

/// The contexts that are working for the run.
pub(super) struct Scope {
    /// Each with a word for the memory ledger.
    contexts: Table<1>,
    /// Work items and timers that will be in scope when they run.
    queued: Table<0>,
}

impl Scope {
    /// Creates an empty scope for a run that has `objects` at once.
    pub(super) fn new(objects: usize) -> Result<Arc<Self>> {
        let scope = Self {
            contexts: Table::new(CONTEXTS)?,
            queued: Table::new(objects.saturating_mul(8))?,
        };
        Ok(Arc::new(scope, GFP_KERNEL)?)
    }

    /// Calls `work` with the caller's context in scope.
    pub(super) fn within<T>(&self, work: impl FnOnce() -> T) -> T {
        let context = Context::current().id();
        self.contexts.insert(context, [0]);
        let result = work();
        self.contexts.remove(context);
        result
    }

    /// Returns the word of `context`, if it is in scope.
    #[inline(always)]
    pub(super) fn word(&self, context: Context) -> Option<&AtomicU64> {
        self.contexts.get(context.id()).map(|[word]| word)
    }

    /// Tells whether `context` is in scope.
    pub(super) fn has(&self, context: Context) -> bool {
        self.word(context).is_some()
    }

    /// Returns how many times work could not be followed.
    pub(super) fn lost(&self) -> u64 {
        self.contexts.lost() + self.queued.lost()
    }
}

/// Extends a scope to the work that is queued from it.
pub(super) struct Follower(pub(super) Arc<Scope>);

impl Listener for Follower {
    const HOOKS: Hooks = Hooks::Deferred;

    #[inline(always)]
    fn event(&self, context: Context, event: Event) {
        let scope = &self.0;
        match event {
            // Whoever queued it last owns it, which also covers an address that is reused.
            Event::Queued(item) => {
                scope.queued.remove(item);
                if scope.has(context) {
                    scope.queued.insert(item, []);
                }
            }
            // In a softirq this may be the first step of expiring.
            Event::Dequeued(item) if context.is_task() => drop(scope.queued.remove(item)),
            Event::Started(item) if scope.queued.remove(item) => {
                scope.contexts.insert(context.id(), [0]);
            }
            Event::Ended => drop(scope.contexts.remove(context.id())),
            _ => (),
        }
    }
}
