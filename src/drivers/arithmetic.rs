// SPDX-License-Identifier: GPL-2.0

//! How a driver arrives at a size limit, as an explanation of what a search has found.
//!
//! Only the search decides a limit. A driver's arithmetic is shown if it comes to the same value.

use crate::{
    ib::types::{CreateRequest, Field},
    report::Record,
};
use kernel::prelude::*;

/// A size limit that a search has found.
pub(crate) struct SizeLimit<'a> {
    /// The largest request that is granted.
    pub(crate) request: &'a CreateRequest,
    /// The field that can be no larger.
    pub(crate) field: Field,
    /// The larger value that was refused.
    pub(crate) asked: u32,
    /// The errno for one more than is granted.
    pub(crate) error: Error,
}

/// Returns the figures behind a limit and a sentence `why`, if the driver's arithmetic explains it.
pub(crate) type Arithmetic = fn(&SizeLimit<'_>) -> Option<Result<Record>>;
