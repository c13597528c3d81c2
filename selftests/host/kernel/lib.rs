// SPDX-License-Identifier: GPL-2.0

//! A stand-in for the items of the `kernel` crate that the pure modules use.

pub mod alloc;
pub mod error;

/// What `use kernel::prelude::*` brings.
pub mod prelude {
    pub use crate::{
        alloc::{KVVec, KVec, GFP_KERNEL},
        error::{code::*, Error, Result},
    };
}
