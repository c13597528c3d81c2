// SPDX-License-Identifier: GPL-2.0

//! What `watch` needs to know of a driver.

use super::cq_state::CqDecoder;
use crate::{
    ib::types::Status,
    sys::layout::Address,
    trace::{Call, Function},
    util::{btf::Types, error::DetailedError},
};
use core::fmt;
use kernel::prelude::*;

/// `IB_EVENT_CQ_ERR`.
pub(crate) const IB_EVENT_CQ_ERR: u64 = 0;

/// Where a driver keeps the numbers and depths of its queues, and how it reports an overrun.
///
/// The strings are paths of members, in the module that registers the RDMA device.
pub(crate) struct Queues {
    /// The `ib_cq` in the driver's CQ.
    pub(crate) cq: &'static str,
    /// The number in the driver's CQ.
    pub(crate) cq_number: &'static str,
    /// Writes such a number as the driver logs it.
    pub(crate) label: fn(u32, &mut fmt::Formatter<'_>) -> fmt::Result,
    /// Creates the decoder for the indices of CQs.
    pub(crate) cq_decoder: fn(&Types<'_>) -> Result<KBox<dyn CqDecoder>, DetailedError>,
    /// A note on what that cannot read of a process's CQ, if there is anything.
    pub(crate) user_cqs: Option<&'static str>,
    /// The `ib_qp` in the driver's QP.
    pub(crate) qp: &'static str,
    /// The depths of the send and the receive queue.
    pub(crate) depths: [&'static str; 2],
    /// The size of the send ring, if the driver does not know the depth of a process's queue.
    pub(crate) user_send_ring: Option<&'static str>,
    /// The depths of QP 1, if they are kept elsewhere.
    pub(crate) gsi_depths: Option<[&'static str; 2]>,
    /// A function that is called for each overrun.
    pub(crate) overrun_function: Function,
    /// What tells an overrun from other calls of that function.
    pub(crate) overrun_test: OverrunTest,
    /// How that function is told the CQ.
    pub(crate) overrun_cq: CqArgument,
    /// Whether an access violation on a CQ makes the same call as an overrun.
    pub(crate) reports_access_errors_alike: bool,
    /// A note on the CQs that the driver creates without the RDMA core, if it creates any.
    pub(crate) untracked_cqs: Option<&'static str>,
    /// Allocates a doorbell page, for the driver's own device in its first argument.
    pub(crate) doorbell: Option<Function>,
    /// The allocator of those pages, and the way to it from the driver's own device.
    pub(crate) doorbell_allocator: Option<(&'static [super::Hop], super::numbers::AllocatorLayout)>,
    /// How to see the requests that fail, if the driver itself writes the completions.
    pub(crate) completions: Option<CompletionHooks>,
}

/// Functions that write a completion, to hook as they begin.
pub(crate) struct CompletionHooks {
    /// The functions.
    pub(crate) functions: &'static [Function],
    /// Creates the decoder for their calls.
    pub(crate) decoder: fn(&Types<'_>) -> Result<KBox<dyn CompletionDecoder>, DetailedError>,
}

/// Decodes the calls of [`CompletionHooks::functions`].
pub(crate) trait CompletionDecoder: Send + Sync {
    /// Returns the request that `call` completes, unless that has succeeded or was flushed.
    fn failed_request(&self, call: &Call<'_>) -> Option<FailedRequest>;
}

/// A request that completes with an error, on any device of the driver.
pub(crate) struct FailedRequest {
    /// The error.
    pub(crate) status: Status,
    /// Its `ib_cq`.
    pub(crate) cq: Address,
    /// The number of its QP.
    pub(crate) qp: u32,
}

/// What tells an overrun from other calls of a function.
pub(crate) enum OverrunTest {
    /// It returns this error.
    Returns(Error),
    /// The argument of this name has this value.
    Argument(&'static str, u64),
}

/// How a function is told a CQ.
pub(crate) enum CqArgument {
    /// An argument points into the driver's CQ.
    Pointer {
        /// The name of the argument.
        name: &'static str,
        /// The part of the driver's CQ that it points to.
        member: &'static str,
        /// The type of that part.
        structure: &'static str,
    },
    /// The arguments of these names are the driver's own device and the number of the CQ.
    DeviceAndNumber([&'static str; 2]),
}
