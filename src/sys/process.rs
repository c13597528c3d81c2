// SPDX-License-Identifier: GPL-2.0

//! Processes: which of them a caller is among, and the memory that one has pinned.

use super::c;
use core::ptr::null_mut;
use kernel::page::PAGE_SIZE;

/// A process and its descendants, now and later.
///
/// # Invariants
///
/// `raw` was filled by `rdmastress_get_processes`, and holds its references.
pub(crate) struct Processes {
    raw: c::rdmastress_processes,
}

// SAFETY: Any thread may put a reference to a `struct pid`.
unsafe impl Send for Processes {}
// SAFETY: The pointers never change, and are only compared.
unsafe impl Sync for Processes {}

impl Processes {
    /// Starts from the process that the caller knows as `pid`, if there is one.
    ///
    /// With no `pid` it starts from the caller, and includes the caller's process group.
    pub(crate) fn of(pid: Option<u32>) -> Option<Self> {
        let pid = pid.unwrap_or(0).try_into().ok()?;
        let mut raw = c::rdmastress_processes {
            root: null_mut(),
            group: null_mut(),
        };
        // SAFETY: `raw` may be written, and the shim takes any number for a PID.
        if !unsafe { c::rdmastress_get_processes(&mut raw, pid) } {
            return None;
        }
        // INVARIANT: Just filled.
        Some(Self { raw })
    }

    /// Tells whether the caller is one of them, and not an interrupt. This is safe in any context.
    pub(crate) fn has_caller(&self) -> bool {
        // SAFETY: By the invariant.
        unsafe { c::rdmastress_in_processes(&self.raw) }
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        // SAFETY: By the invariant, and the references are not used again.
        unsafe { c::rdmastress_put_processes(&self.raw) }
    }
}

/// What a process has pinned, for any device, and what it may pin.
#[derive(Clone, Copy)]
pub(crate) struct LockedMemory {
    /// The bytes that are pinned, as `VmPin` shows them.
    pub(crate) pinned: u64,
    /// Its `RLIMIT_MEMLOCK` in bytes, unless that is unlimited or it has `CAP_IPC_LOCK`.
    pub(crate) limit: Option<u64>,
}

impl LockedMemory {
    /// Reads those of the process that the initial PID namespace knows as `pid`, if it is alive.
    ///
    /// This does not sleep, but takes a lock that may not be taken in an interrupt.
    pub(crate) fn of(pid: u32) -> Option<Self> {
        let mut pages = 0;
        let mut limit = 0;
        // SAFETY: Both results may be written, and the shim takes any number for a PID.
        let is_alive = unsafe { c::rdmastress_locked_memory(pid as i32, &mut pages, &mut limit) };
        is_alive.then(|| Self {
            pinned: pages.saturating_mul(PAGE_SIZE as u64),
            limit: (limit != u64::MAX).then_some(limit),
        })
    }
}
