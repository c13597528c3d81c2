// SPDX-License-Identifier: GPL-2.0

//! The signals of a process that is waiting for a run.

use super::{c, thread};
use kernel::{
    bindings::{
        SIGALRM, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGSTOP, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2,
    },
    error::to_result,
    prelude::*,
    sync::aref::ARef,
    task::Task,
    types::Opaque,
};

/// The signals that end a run. Not all do: a shell gets `SIGCHLD` whenever a background job ends.
const INTERRUPTS: [u32; 8] = [
    SIGHUP, SIGINT, SIGQUIT, SIGKILL, SIGUSR1, SIGUSR2, SIGALRM, SIGTERM,
];

fn has_any(mask: c_ulong, signals: &[u32]) -> bool {
    signals.iter().any(|signal| mask >> (signal - 1) & 1 == 1)
}

fn pending(task: &Task) -> c_ulong {
    // SAFETY: A `&Task` is a valid `task_struct`. Its `signal_struct` is freed only with it.
    unsafe { c::rdmastress_pending_signals(task.as_ptr().cast()) }
}

/// Tells whether `task` has been sent a signal that ends a run, or has been killed by any.
pub(crate) fn is_interrupted(task: &Task) -> bool {
    has_any(pending(task), &INTERRUPTS)
}

/// Tells whether job control or the cgroup freezer waits for the caller to leave the kernel.
pub(crate) fn must_stop() -> bool {
    // SAFETY: No preconditions but task context.
    let must_trap = unsafe { c::rdmastress_must_trap() };
    must_trap || has_any(pending(current!()), &[SIGSTOP, SIGTSTP])
}

/// The signals that the calling process is sent while it exits.
///
/// `prepare_signal()` drops them all, even `SIGKILL`. Only a tracepoint still sees them.
///
/// # Invariants
///
/// `raw` is attached, and `_task` holds a reference to the task that it points to.
pub(crate) struct DroppedSignals {
    raw: KBox<Opaque<c::rdmastress_signal_probe>>,
    _task: ARef<Task>,
}

impl DroppedSignals {
    /// Begins to record them.
    pub(crate) fn record() -> Result<Self> {
        let raw = KBox::new(Opaque::zeroed(), GFP_KERNEL)?;
        // SAFETY: The structure is zeroed, and stays where it is until `drop` has detached it.
        to_result(unsafe { c::rdmastress_attach_signal_probe(raw.get()) })?;
        // INVARIANT: Just attached, for the current task.
        Ok(Self {
            raw,
            _task: thread::current(),
        })
    }

    /// Tells whether one of them is a signal that ends a run.
    pub(crate) fn has_interrupt(&self) -> bool {
        // SAFETY: The structure is valid, by the invariant.
        let signals = unsafe { c::rdmastress_probed_signals(self.raw.get()) };
        has_any(signals, &INTERRUPTS)
    }
}

impl Drop for DroppedSignals {
    fn drop(&mut self) {
        // SAFETY: Attached, by the invariant.
        unsafe { c::rdmastress_detach_signal_probe(self.raw.get()) }
    }
}
