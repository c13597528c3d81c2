// SPDX-License-Identifier: GPL-2.0

//! The memory that a process has pinned, against its limit.

use super::c;
use kernel::page::PAGE_SIZE;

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
