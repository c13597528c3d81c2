// SPDX-License-Identifier: GPL-2.0

//! A stand-in for the items of the `kernel` crate that the pure modules use.

pub mod alloc;
pub mod error;
pub mod sync;

/// Fails the build unless a condition holds.
#[macro_export]
macro_rules! static_assert {
    ($condition:expr) => {
        const _: () = assert!($condition);
    };
}

/// What `use kernel::prelude::*` brings.
pub mod prelude {
    pub use crate::{
        alloc::{InPlaceInit, KBox, KVVec, KVec, GFP_KERNEL},
        error::{code::*, Error, Result},
        static_assert,
    };
    pub use core::ffi::{c_int, CStr};
}
