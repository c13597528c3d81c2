// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers for the parts of the core kernel that the `kernel` crate does not cover.

pub(crate) mod compat;
mod completion;
mod driver;
pub(crate) mod layout;
mod net;
mod netdev;
mod process;
pub(crate) mod signal;
pub(crate) mod suspend;
pub(crate) mod thread;
mod wait;

pub(crate) use completion::Completion;
pub(crate) use driver::read_sysfs;
pub(crate) use net::{LocalAddress, Net, Route};
pub(crate) use netdev::{NetdevEvent, NetdevSubscriber, NetdevSubscription};
pub(crate) use process::{LockedMemory, Processes};
pub(crate) use wait::{wait_until, PollMode};

use crate::util::text::lossy;
use core::fmt;
use kernel::{
    bindings,
    page::PAGE_SIZE,
    prelude::*,
    time::{ClockSource, Monotonic},
};

/// The RDMA headers and this module's C shims.
#[allow(
    clippy::all,
    clippy::cast_lossless,
    clippy::ptr_as_ptr,
    clippy::ref_as_ptr,
    clippy::undocumented_unsafe_blocks,
    dead_code,
    improper_ctypes,
    missing_docs,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    unreachable_pub,
    unsafe_op_in_unsafe_fn
)]
pub(crate) mod c {
    include!(env!("RDMASTRESS_BINDINGS"));
}

/// Nanoseconds in a millisecond.
pub(crate) const MILLISECOND: u64 = 1_000_000;
/// Nanoseconds in a second.
pub(crate) const SECOND: u64 = 1000 * MILLISECOND;

/// Returns the monotonic time in nanoseconds.
pub(crate) fn now() -> u64 {
    Monotonic::ktime_get().unsigned_abs()
}

/// Sleeps without adding to the load average.
pub(crate) fn sleep(millis: u32) {
    let jiffies = kernel::time::msecs_to_jiffies(millis);
    // SAFETY: No preconditions but a context that may sleep.
    unsafe { bindings::schedule_timeout_idle(jiffies as c_long) };
}

/// Like [`sleep`], for a process that holds no lock and may therefore be frozen meanwhile.
pub(crate) fn sleep_freezable(millis: u32) {
    // SAFETY: No preconditions but a context that may sleep.
    unsafe { c::rdmastress_sleep_freezable(millis) }
}

/// Sleeps on an hrtimer, which can be for less than a jiffy, without adding to the load average.
pub(crate) fn sleep_micros(micros: u32) {
    // SAFETY: No preconditions but a context that may sleep.
    unsafe { c::rdmastress_usleep_idle(micros) }
}

/// Waits for the RCU callbacks that are queued, and for those that they queue in turn.
pub(crate) fn flush_rcu() {
    compat::rcu_barrier();
    compat::rcu_barrier();
}

/// Returns how many bytes could be allocated without swapping.
pub(crate) fn available_memory() -> u64 {
    // SAFETY: No preconditions.
    let pages = unsafe { bindings::si_mem_available() };
    (pages.max(0) as u64).saturating_mul(PAGE_SIZE as u64)
}

/// Tells whether the caller has `CAP_SYS_ADMIN`.
pub(crate) fn is_admin() -> bool {
    // SAFETY: The capability is a valid one.
    unsafe { bindings::capable(bindings::CAP_SYS_ADMIN as c_int) }
}

/// Returns bits that a peer cannot guess.
pub(crate) fn random() -> u64 {
    // SAFETY: No preconditions.
    unsafe { bindings::get_random_u64() }
}

/// Tells whether the sysctl at `path` is other than 0, if the caller can read it.
///
/// This is for those whose variables the kernel does not export.
pub(crate) fn is_sysctl_set(path: &CStr) -> Option<bool> {
    let mut first = 0;
    // SAFETY: The path is a C string, and there is room for one byte.
    let read = unsafe { c::rdmastress_read_file(path.as_char_ptr(), &mut first, 1) };
    (read == 1).then_some(first != b'0')
}

/// Keeps this module loaded until the machine reboots.
pub(crate) fn pin_module() {
    // SAFETY: `__module_get()` needs a reference to be held already. Code that calls this runs for
    // an open file or in a `Thread`, and each of those holds one.
    unsafe { c::rdmastress_pin_module() }
}

/// Displays the release of the running kernel.
pub(crate) fn kernel_release() -> impl fmt::Display {
    // SAFETY: The release in the initial UTS namespace is a static C string that never changes.
    lossy(unsafe { CStr::from_char_ptr(c::rdmastress_kernel_release()) }.to_bytes())
}

/// Writes one line to the kernel log, escaping any control characters in it.
macro_rules! log {
    ($level:ident, $($arg:tt)+) => {
        kernel::$level!(
            "{}\n",
            core::format_args!("{}", $crate::util::text::one_line(core::format_args!($($arg)+)))
        )
    };
}
pub(crate) use log;
