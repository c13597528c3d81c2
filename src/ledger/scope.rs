// SPDX-License-Identifier: GPL-2.0

//! Tells what the run does from what the rest of the machine does.
//!
//! A context is *in scope* while one of our threads is calling verbs in it, and while it runs a
//! work item or a timer that was queued from a context in scope.
//!
//! What the driver or the RDMA core does in an interrupt or a kernel thread may be for the run too.
//! That is *shared*: it counts by the code on the stack. A track has no threads that call verbs,
//! and goes by the code alone, in every context. Its injection has a second scope, of the workload's
//! processes and what those queue.

use super::{
    analysis::{Assessment, RunState},
    code::RdmaCode,
    interface::PendingWork,
    BoxedLedger, Ledger, Plan, RunSummary,
};
use crate::{
    ib::Device,
    report::Run,
    sys::{thread, Processes, SECOND},
    trace::{
        self,
        code_map::{Place, Role},
        stack, Attached, Context, DeferredWork, Event, EventHandler, Hooks,
    },
    util::{error::DetailedError, hash_table::Table},
};
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use kernel::{prelude::*, sync::Arc};

/// Room for the most threads of a run, and for the kernel's workers that run what those queue.
const MAX_CONTEXTS: usize = 3 * 1024;
/// Room for the work items and timers of one object.
const QUEUED_PER_OBJECT: usize = 8;
/// How many objects of a workload there is such room for.
const WORKLOAD_OBJECTS: usize = 4096;

/// A value of [`Scope::contexts`].
struct ContextWords<W> {
    /// See [`Scope::unbacked_vmalloc_bytes`].
    unbacked_vmalloc_bytes: W,
    /// The [`DeferredWork::function`] that the context is running, or 0.
    function: W,
}

impl<W> ContextWords<W> {
    #[inline(always)]
    fn from_table([unbacked_vmalloc_bytes, function]: [W; 2]) -> Self {
        Self {
            unbacked_vmalloc_bytes,
            function,
        }
    }
}

/// A value of [`Scope::queued`].
struct QueuedWords<W> {
    /// See [`DeferredWork::function`].
    function: W,
    /// See [`DeferredWork::expiry`]. It is 0 too for a timer that is no longer armed.
    expiry: W,
}

impl<W> QueuedWords<W> {
    #[inline(always)]
    fn from_table([function, expiry]: [W; 2]) -> Self {
        Self { function, expiry }
    }
}

/// The contexts out of scope in which an allocation counts by its owner.
#[derive(Clone, Copy, PartialEq)]
enum Reach {
    Nowhere,
    KernelContexts,
    Everywhere,
}

/// The contexts that are working for the run.
pub(crate) struct Scope {
    /// The contexts in scope, by their ID.
    contexts: Table<2>,
    /// The work items and timers that will be in scope when they run, by their address.
    queued: Table<2>,
    /// The code of the RDMA stack.
    pub(super) code: Arc<RdmaCode>,
    reach: Reach,
    /// The processes that are in scope without having entered it.
    processes: Option<Arc<Processes>>,
    /// Whether something has been found to have an owner, since this was last cleared.
    pub(super) is_active: AtomicBool,
}

impl Scope {
    /// Creates an empty scope for a run of `plan` on `device`.
    pub(crate) fn for_plan(plan: &Plan, device: &Device) -> Result<Arc<Self>> {
        let code = RdmaCode::of_driver(device.driver()?)?;
        Self::new(plan.table_objects(), code, Reach::KernelContexts, None)
    }

    /// Creates an empty scope on `device`, which only the callers of [`Self::within`] enter.
    pub(super) fn for_callers(device: &Device) -> Result<Arc<Self>> {
        Self::new(
            0,
            RdmaCode::of_driver(device.driver()?)?,
            Reach::Nowhere,
            None,
        )
    }

    /// Creates the scope of a track of `code`.
    pub(super) fn for_track(code: Arc<RdmaCode>) -> Result<Arc<Self>> {
        Self::new(0, code, Reach::Everywhere, None)
    }

    /// Creates a scope over the same code, which has only `processes`.
    pub(super) fn narrowed_to(&self, processes: Arc<Processes>) -> Result<Arc<Self>> {
        Self::new(
            WORKLOAD_OBJECTS,
            self.code.clone(),
            Reach::Nowhere,
            Some(processes),
        )
    }

    fn new(
        objects: usize,
        code: Arc<RdmaCode>,
        reach: Reach,
        processes: Option<Arc<Processes>>,
    ) -> Result<Arc<Self>> {
        let is_track = reach == Reach::Everywhere;
        let scope = Self {
            contexts: Table::new(if is_track { 0 } else { MAX_CONTEXTS })?,
            queued: Table::new(objects.saturating_mul(QUEUED_PER_OBJECT))?,
            code,
            reach,
            processes,
            is_active: AtomicBool::new(false),
        };
        Ok(Arc::new(scope, GFP_KERNEL)?)
    }

    /// Tells whether the work of every consumer counts.
    pub(super) fn is_track(&self) -> bool {
        self.reach == Reach::Everywhere
    }

    /// Tells whether what `context` asks of the device is the run's doing.
    pub(super) fn includes(&self, context: Context) -> bool {
        self.is_track() || self.contains(context)
    }

    /// For the caller's `context`, which is not in scope, returns the stable address of the code on
    /// whose behalf it allocates, if that makes the allocation count. `site` is the allocator's
    /// caller, or 0.
    #[inline(always)]
    pub(super) fn owner(&self, context: Context, site: usize) -> Option<usize> {
        let is_reached = match self.reach {
            Reach::Nowhere => false,
            // In a run of our own, a process can only be another consumer.
            Reach::KernelContexts => context.is_kernel(),
            Reach::Everywhere => context.id() != 0,
        };
        if !is_reached {
            return None;
        }
        let caller = self.code.map.place(site);
        let owner = match caller.filter(|caller| caller.role != Role::Helper) {
            Some(caller) if self.is_track() => caller.address,
            None if self.is_track() => self.code.owner()?,
            caller => self.owner_for_run(caller)?,
        };
        // Testing first keeps the cache line from moving between CPUs.
        if !self.is_active.load(Relaxed) {
            self.is_active.store(true, Relaxed);
        }
        Some(owner)
    }

    /// Returns the owner of what a kernel context allocates, if that may work for the run. `caller`
    /// is the allocator's, if that is followed.
    fn owner_for_run(&self, caller: Option<Place>) -> Option<usize> {
        if caller.is_some_and(|caller| caller.role == Role::Consumer) {
            return None;
        }
        let (innermost, has_consumer) = self.code.owner_and_consumer().unzip();
        let owner = caller.map(|caller| caller.address).or(innermost)?;
        // What our threads do out of scope is the set-up of the run.
        (has_consumer != Some(true) && !thread::is_own()).then_some(owner)
    }

    /// Calls `work` with the caller's context in scope.
    pub(crate) fn within<T>(&self, work: impl FnOnce() -> T) -> T {
        let context = Context::current();
        self.enter(context, 0);
        let result = work();
        self.contexts.remove(context.id());
        result
    }

    /// Tells whether `context` is in scope.
    pub(super) fn contains(&self, context: Context) -> bool {
        self.contexts.get(context.id()).is_some()
    }

    /// Tells whether the caller, whose context is `context`, is in scope or one of its processes.
    #[inline(always)]
    pub(super) fn has_caller(&self, context: Context) -> bool {
        self.contains(context) || self.processes.as_deref().is_some_and(Processes::has_caller)
    }

    /// If `context` is in scope, returns how much of its latest vmalloc area has no pages yet.
    ///
    /// The memory ledger keeps that here, so that an allocation costs it one look-up.
    #[inline(always)]
    pub(super) fn unbacked_vmalloc_bytes(&self, context: Context) -> Option<&AtomicU64> {
        if self.is_track() {
            return None;
        }
        let words = self.contexts.get(context.id())?;
        Some(ContextWords::from_table(words.each_ref()).unbacked_vmalloc_bytes)
    }

    #[inline(always)]
    fn enter(&self, context: Context, function: u64) {
        let unbacked_vmalloc_bytes = 0;
        self.contexts
            .insert(context.id(), [unbacked_vmalloc_bytes, function]);
    }

    #[inline(always)]
    fn queued(&self, item: u64) -> Option<QueuedWords<&AtomicU64>> {
        Some(QueuedWords::from_table(self.queued.get(item)?.each_ref()))
    }
}

/// Extends a scope to the work that is queued from it.
pub(super) struct QueuedWork {
    scope: Arc<Scope>,
}

/// Starts to follow the work that is queued from `scope`.
///
/// This is a ledger in all but name: it reports the work that it lost or that did not finish.
pub(super) fn follow_queued_work(scope: &Arc<Scope>) -> Result<BoxedLedger, DetailedError> {
    Ok(KBox::new(QueuedWork::attach(scope.clone())?, GFP_KERNEL)?)
}

impl EventHandler for QueuedWork {
    const HOOKS: Hooks = Hooks::Deferred;

    #[inline(always)]
    fn handle(&self, context: Context, event: Event) {
        let scope = &self.scope;
        match event {
            // Whoever queued it last owns it, which also covers an address that is reused.
            Event::Queued(DeferredWork {
                item,
                function,
                expiry,
            }) => {
                scope.queued.remove(item);
                if scope.has_caller(context) {
                    scope.queued.insert(item, [function as u64, expiry as u64]);
                }
            }
            Event::Dequeued(item) if context.is_task() => drop(scope.queued.remove(item)),
            // In a softirq this may be the first step of expiring, so the timer stays in scope.
            Event::Dequeued(item) => {
                if let Some(queued) = scope.queued(item) {
                    queued.expiry.store(0, Relaxed);
                }
            }
            Event::Started(item) => {
                if let Some(queued) = scope.queued(item) {
                    let function = queued.function.load(Relaxed);
                    scope.queued.remove(item);
                    scope.enter(context, function);
                }
            }
            Event::Ended => drop(scope.contexts.remove(context.id())),
            _ => (),
        }
    }
}

impl Ledger<Device> for Attached<QueuedWork> {
    /// A work item that is queued and has not started does not count, since its cancellation
    /// passes no tracepoint. Nor does the work of built-in code, such as TCP's timers.
    fn pending_work(&self, horizon: u64) -> Result<Option<PendingWork>> {
        let mut last: Option<PendingWork> = None;
        let mut consider = |function: u64, due_in: u64| {
            if due_in <= horizon && last.is_none_or(|last| due_in > last.due_in) {
                let function = function as usize;
                last = Some(PendingWork { function, due_in });
            }
        };
        self.scope.queued.scan(|_, words| {
            let QueuedWords { function, expiry } = QueuedWords::from_table(words);
            if function != 0 && expiry != 0 {
                consider(function, trace::time_until(expiry as usize));
            }
            Ok(())
        })?;
        self.scope.contexts.scan(|_, words| {
            if let function @ 1.. = ContextWords::from_table(words).function {
                consider(function, 0);
            }
            Ok(())
        })?;
        Ok(last)
    }

    /// The session itself weighs unfinished work, in [`RunState::has_pending_work`].
    fn assess(&self, _: &RunState) -> Assessment {
        Assessment::Pass
    }

    fn rules_out_slow_leaks(&self, _: &RunState) -> bool {
        self.lost() == 0
    }

    fn report_findings(&self, summary: &RunSummary<'_>, run: &mut Run) -> Result {
        self.report_losses(run)?;
        let Some(work) = summary.unfinished_work else {
            return Ok(());
        };
        let symbol = stack::symbol(work.function)?;
        let function = stack::function(&symbol);
        match work.due_in.div_ceil(SECOND) {
            0 => run.mark_inconclusive(format_args!(
                "{function}, which the run queued, did not finish"
            )),
            seconds => run.mark_inconclusive(format_args!(
                "{function}, which the run queued, is due only in {seconds} s; the run waits for \
                 that with a timeout= of over twice as long"
            )),
        }
    }
}

impl QueuedWork {
    /// Follows the work that is queued from `scope`, until the result is dropped.
    pub(super) fn attach(scope: Arc<Scope>) -> Result<Attached<Self>, DetailedError> {
        Attached::new(Self { scope })
    }

    /// Marks `run` inconclusive if some work was not followed.
    pub(super) fn report_losses(&self, run: &mut Run) -> Result {
        match self.lost() {
            0 => Ok(()),
            lost => run.mark_inconclusive(format_args!(
                "events were lost: {lost} work items were not followed"
            )),
        }
    }

    /// Returns how many times a table had no room, so that work was not followed.
    fn lost(&self) -> u64 {
        self.scope.contexts.lost() + self.scope.queued.lost()
    }
}
