// SPDX-License-Identifier: GPL-2.0

//! All that differs between Linux 7.2 and 7.3. Each item works on both.

use super::c;
use core::borrow::Borrow;
use kernel::{bindings, error::to_result, fs::File, prelude::*};

const fn errno(number: u32) -> Error {
    assert!(0 < number && number <= bindings::MAX_ERRNO);
    // SAFETY: An `Error` is nothing but a negative errno, as its size confirms, and this is one.
    unsafe { core::mem::transmute::<c_int, Error>(-(number as c_int)) }
}

macro_rules! errnos {
    ($($name:ident)+) => { $(pub(crate) const $name: Error = errno(bindings::$name);)+ };
}

// 7.2 has no constants for these, and no way to make one.
errnos! {
    EADDRNOTAVAIL ECANCELED ECONNABORTED ECONNREFUSED ECONNRESET EHOSTUNREACH ENETUNREACH ENOBUFS
    ENODATA EOPNOTSUPP EUCLEAN
}

/// Returns a limit or a count of the RDMA core's. On 7.2 they are signed.
pub(crate) fn unsigned(number: impl TryInto<u32>) -> u32 {
    number.try_into().unwrap_or(0)
}

/// Returns the value of a module parameter, which 7.2 only lends. It has no `bool` ones.
pub(crate) fn is_set(parameter: impl Borrow<u8>) -> bool {
    *parameter.borrow() != 0
}

/// Waits for the RCU callbacks that are queued. 7.2 has no wrapper.
pub(super) fn rcu_barrier() {
    // SAFETY: No preconditions but a context that may sleep.
    unsafe { bindings::rcu_barrier() }
}

/// Keeps the module loaded while `file` is open, which a misc device does not see to on 7.2.
///
/// Call this first thing in the device's `open`.
pub(crate) fn pin_module_for(file: &File) -> Result {
    // SAFETY: The file is valid. Nobody else has it yet, or else its operations have an owner.
    to_result(unsafe { c::rdmastress_own_file(file.as_ptr().cast()) })
}
