// SPDX-License-Identifier: GPL-2.0

//! All that differs between Linux 7.2 and 7.3. Kbuild sets `linux_7_2` for the former.

use super::c;
use core::borrow::Borrow;
use kernel::{bindings, error::to_result, fs::File, prelude::*};

macro_rules! errnos {
    ($($name:ident)+) => {
        #[cfg(not(linux_7_2))]
        pub(crate) use kernel::error::code::{$($name),+};
        $(
            #[cfg(linux_7_2)]
            pub(crate) const $name: Error = errno(bindings::$name);
        )+
    };
}

// Callers match on these, so they have to be constants.
errnos! {
    EADDRNOTAVAIL ECANCELED ECONNABORTED ECONNREFUSED ECONNRESET EHOSTUNREACH EINPROGRESS
    ENETUNREACH ENOBUFS ENODATA EOPNOTSUPP EUCLEAN
}

/// Makes an errno for which 7.2 has no constant. Its `const` constructor is private.
#[cfg(linux_7_2)]
const fn errno(number: u32) -> Error {
    assert!(0 < number && number <= bindings::MAX_ERRNO);
    // SAFETY: On 7.2 the only field of `Error` is a `NonZeroI32`, whose invariant is that it is a
    // negative errno, as this value is. `Error` is not `repr(transparent)`, but `transmute` compiles
    // only if it has the size of that field, which therefore fills it.
    unsafe { core::mem::transmute::<c_int, Error>(-(number as c_int)) }
}

// The build fails unless `errno` makes the same value as the kernel's own constructor.
#[cfg(linux_7_2)]
const _: () = assert!(matches!(errno(bindings::EINVAL), EINVAL));

/// Returns a limit or a count of the RDMA core's. On 7.2 they are signed.
pub(crate) fn unsigned(number: impl TryInto<u32>) -> u32 {
    number.try_into().unwrap_or(0)
}

/// Returns the value of a module parameter, which 7.2 returns by reference. 7.2 has no `bool`
/// parameters.
pub(crate) fn is_set(parameter: impl Borrow<u8>) -> bool {
    *parameter.borrow() != 0
}

/// Waits for the RCU callbacks that are queued. 7.2 has no wrapper.
pub(super) fn rcu_barrier() {
    // SAFETY: No preconditions but a context that may sleep.
    unsafe { bindings::rcu_barrier() }
}

/// Keeps the module loaded while `file` is open, which a misc device does not do on 7.2.
///
/// Call this first thing in the device's `open`.
pub(crate) fn pin_module_for(file: &File) -> Result {
    // SAFETY: The file is valid. The shim changes it only if its operations have no owner, which
    // holds only inside `open`, where no other task can reach the file.
    to_result(unsafe { c::rdmastress_own_file(file.as_ptr().cast()) })
}
