// SPDX-License-Identifier: GPL-2.0

//! Work completions.

use super::Status;

/// A work completion, as the driver gave it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Completion {
    /// The identifier of its request.
    pub(crate) id: u64,
    /// How the request ended.
    pub(crate) status: Status,
    /// The vendor's code for an error.
    pub(crate) vendor: u32,
    /// The length of a message that was received.
    pub(crate) bytes: u32,
    /// Tells its QP from others. It is an address, so it is not for reports.
    pub(crate) qp: u64,
}
