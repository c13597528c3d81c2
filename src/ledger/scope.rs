// SPDX-License-Identifier: GPL-2.0

//! Tells the run's own doings from those of the rest of the machine.
//!
//! A context is in scope while one of our threads is calling verbs in it, and while it runs a work
//! item or a timer that was queued from a context in scope.

use crate::{
    trace::{self, Context, Deferred, Event, Hooks, Listener},
    util::hash_table::Table,
};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use kernel::{prelude::*, sync::Arc};

/// Room for the most threads of a run, and as many workers.
const CONTEXTS: usize = 3 * 1024;

/// The contexts that are working for the run.
pub(super) struct Scope {
    /// Each with a word for the memory ledger, and the [`Deferred::function`] that it runs.
    contexts: Table<2>,
    /// Work items and timers that will be in scope when they run, each with its function and, for
    /// a timer that is armed, its expiry.
    queued: Table<2>,
}

/// Work that modules were given by the run and have not finished.
#[derive(Clone, Copy)]
pub(super) struct Pending {
    /// The function that is due last.
    pub(super) function: usize,
    /// The time until then, in nanoseconds. It is 0 for work that is running.
    pub(super) due_in: u64,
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
        self.contexts.insert(context, [0, 0]);
        let result = work();
        self.contexts.remove(context);
        result
    }

    /// Returns the word of `context`, if it is in scope.
    #[inline(always)]
    pub(super) fn word(&self, context: Context) -> Option<&AtomicU64> {
        self.contexts.get(context.id()).map(|[word, _]| word)
    }

    /// Tells whether `context` is in scope.
    pub(super) fn has(&self, context: Context) -> bool {
        self.word(context).is_some()
    }

    /// Returns the work that is running or is due within `horizon` nanoseconds, if there is any.
    ///
    /// A work item that is queued and has not started does not count, since its cancellation
    /// passes no tracepoint.
    pub(super) fn pending(&self, horizon: u64) -> Result<Option<Pending>> {
        let mut last: Option<Pending> = None;
        let mut add = |function: u64, due_in: u64| {
            if function != 0 && due_in <= horizon && last.is_none_or(|last| due_in > last.due_in) {
                let function = function as usize;
                last = Some(Pending { function, due_in });
            }
        };
        self.queued.scan(|_, [function, expiry]| {
            if function != 0 && expiry != 0 {
                add(function, trace::time_until(expiry as usize));
            }
            Ok(())
        })?;
        self.contexts.scan(|_, [_, function]| {
            add(function, 0);
            Ok(())
        })?;
        Ok(last)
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
            Event::Queued(Deferred {
                item,
                function,
                expiry,
            }) => {
                scope.queued.remove(item);
                if scope.has(context) {
                    scope.queued.insert(item, [function as u64, expiry as u64]);
                }
            }
            Event::Dequeued(item) if context.is_task() => drop(scope.queued.remove(item)),
            // In a softirq this may be the first step of expiring, so the timer stays in scope.
            Event::Dequeued(item) => {
                if let Some([_, expiry]) = scope.queued.get(item) {
                    expiry.store(0, Relaxed);
                }
            }
            Event::Started(item) => {
                let entry = scope.queued.get(item);
                if let Some(function) = entry.map(|[function, _]| function.load(Relaxed)) {
                    scope.queued.remove(item);
                    scope.contexts.insert(context.id(), [0, function]);
                }
            }
            Event::Ended => drop(scope.contexts.remove(context.id())),
            _ => (),
        }
    }
}
