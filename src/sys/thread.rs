// SPDX-License-Identifier: GPL-2.0

//! Kernel threads that may hang or die.
//!
//! A work item that oopses kills a kworker that others share, and one that hangs cannot be
//! abandoned, so verbs are called from dedicated threads. Each pins the module until it returns.

use super::{c, Completion};
use core::ptr::NonNull;
use kernel::{
    bindings,
    error::from_err_ptr,
    prelude::*,
    sync::{aref::ARef, Arc},
    task::Task,
};

/// What a new thread takes ownership of.
struct ThreadArgs<'a> {
    body: KBox<dyn FnMut() + Send + 'a>,
    done: Arc<Completion>,
}

/// The body of every thread.
///
/// # Safety
///
/// `data` must come from `KBox::<ThreadArgs>::into_raw`, and must not be used again.
#[no_mangle]
unsafe extern "C" fn rdmastress_thread_main(data: *mut c_void) {
    // SAFETY: Guaranteed by the caller.
    let args = unsafe { KBox::from_raw(data.cast::<ThreadArgs<'_>>()) };
    let ThreadArgs { mut body, done } = KBox::into_inner(args);
    body();
    // What `body` borrows may be freed as soon as `done` is signalled.
    drop(body);
    done.complete_all();
}

/// A handle to a thread. Dropping it leaves the thread running.
///
/// # Invariants
///
/// `task` is a kthread, which signals `done` after it has run and dropped its body.
pub(crate) struct Thread {
    task: ARef<Task>,
    done: Arc<Completion>,
}

impl Thread {
    /// Starts a thread.
    pub(crate) fn spawn(name: &CStr, body: impl FnOnce() + Send + 'static) -> Result<Self> {
        // SAFETY: `body` borrows nothing.
        unsafe { Self::spawn_borrowing(name, body) }
    }

    /// Starts a thread whose body may borrow.
    ///
    /// # Safety
    ///
    /// What `body` borrows must stay valid until [`Self::wait`] returns true.
    unsafe fn spawn_borrowing(name: &CStr, body: impl FnOnce() + Send) -> Result<Self> {
        let done = Completion::new()?;
        // A `FnOnce` cannot be called through a `KBox`, so it is wrapped in a `FnMut`.
        let mut body = Some(body);
        let body = KBox::new(move || body.take().map_or((), |body| body()), GFP_KERNEL)?;
        let args = ThreadArgs {
            body,
            done: done.clone(),
        };
        let args = KBox::into_raw(KBox::new(args, GFP_KERNEL)?);
        // SAFETY: `name` is a C string, and `args` is what `rdmastress_thread_main` expects.
        let task = unsafe { c::rdmastress_thread_start(args.cast(), name.as_char_ptr()) };
        let task = from_err_ptr(task).inspect_err(|_| {
            // SAFETY: No thread was started, so nothing else has taken ownership of `args`.
            drop(unsafe { KBox::from_raw(args) });
        })?;
        // SAFETY: On success the shim returns a task, never null, and passes on a reference to it.
        // `Task` is a transparent wrapper of `task_struct`.
        let task = unsafe { ARef::from_raw(NonNull::new_unchecked(task.cast())) };
        // INVARIANT: The thread runs `rdmastress_thread_main`.
        Ok(Self { task, done })
    }

    /// Waits up to `millis` for the body to return, and tells whether it has.
    pub(crate) fn wait(&self, millis: u32) -> bool {
        self.done.wait(millis)
    }

    /// Tells whether the body has returned.
    pub(crate) fn is_done(&self) -> bool {
        self.done.is_done()
    }
}

impl Drop for Thread {
    /// Waits for a thread that is done to release the module, so that `rmmod` may follow at once.
    fn drop(&mut self) {
        if self.is_done() {
            // SAFETY: The task is a kthread, by the type invariant. It may have exited, which
            // `kthread_stop()` allows while a reference to it is held.
            unsafe { bindings::kthread_stop(self.task.as_ptr()) };
        }
    }
}

/// Calls `body` on each of `items` at once, a thread for each, and calls `idle` while waiting.
///
/// If one of the threads dies this never returns, so nothing that it borrowed is ever freed. An
/// item whose thread cannot be started is done by the caller, after the others.
pub(crate) fn for_each_parallel<T: Send>(
    items: &mut [T],
    body: &(dyn Fn(&mut T) + Sync),
    idle: &dyn Fn(),
) {
    let mut threads = KVVec::new();
    if items.len() > 1 && threads.reserve(items.len(), GFP_KERNEL).is_ok() {
        for item in items.iter_mut() {
            // SAFETY: `body` and `item` outlive this function, which waits below for every thread
            // in `threads`. The push cannot fail, since there is room for all.
            match unsafe { Thread::spawn_borrowing(c"rdmastress/pool", move || body(item)) } {
                Ok(thread) => drop(threads.push_within_capacity(thread)),
                Err(_) => break,
            }
        }
    }
    for thread in &threads {
        while !thread.wait(100) {
            idle();
        }
    }
    items.iter_mut().skip(threads.len()).for_each(body);
}

/// Returns the calling task.
pub(crate) fn current() -> ARef<Task> {
    ARef::from(&**current!())
}

/// Lets other tasks run, and reports a quiescent state to Tasks RCU. The caller may sleep.
///
/// Being preempted is no quiescent state, so a thread that never slept would block
/// whoever detaches an ftrace, kprobe or BPF hook anywhere on the machine.
#[inline]
pub(crate) fn cond_resched() {
    // SAFETY: No preconditions but a context that may sleep.
    unsafe { c::rdmastress_cond_resched() }
}

/// Tells whether `task` has exited or is about to.
pub(crate) fn is_exiting(task: &Task) -> bool {
    // SAFETY: A `&Task` is a valid `task_struct`, of which the shim only reads the flags.
    unsafe { c::rdmastress_task_is_exiting(task.as_ptr().cast()) }
}

/// Tells whether `task` is waiting for something other than a CPU.
pub(crate) fn is_blocked(task: &Task) -> bool {
    // SAFETY: A `&Task` is a valid `task_struct`, of which the shim only reads the state.
    unsafe { !c::rdmastress_task_is_running(task.as_ptr().cast()) }
}

/// Tells whether the caller is a [`Thread`], and not an interrupt of one. This is safe in any context.
pub(crate) fn is_own() -> bool {
    // SAFETY: No preconditions.
    unsafe { c::rdmastress_in_own_thread() }
}
