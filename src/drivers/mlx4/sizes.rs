// SPDX-License-Identifier: GPL-2.0

//! The depths of a QP, as `set_kernel_sq_size` and `set_rq_size` check them.

use crate::{
    drivers::arithmetic::SizeLimit,
    ib::types::{Field, Object},
    report::{record, Record},
    util::text::text,
};
use kernel::prelude::*;

/// `MLX4_IB_SQ_MAX_SPARE`: 2 KiB of the smallest requests, and one more.
const SPARE_REQUESTS: u64 = 33;

pub(super) fn explain(limit: &SizeLimit<'_>) -> Option<Result<Record>> {
    let is_depth = matches!(limit.field, Field::SendWr | Field::RecvWr);
    let largest = limit.request.get(limit.field);
    let allowed = u64::from(largest) + SPARE_REQUESTS;
    let needed = u64::from(limit.asked) + SPARE_REQUESTS;
    let why = text!(
        "the device allows a queue of {allowed} requests of any size, and the driver keeps \
         {SPARE_REQUESTS} spare for the adapter to prefetch, which leaves {largest}"
    );
    let is_explained = is_depth && limit.error == EINVAL && allowed.is_power_of_two();
    (limit.request.object == Object::Qp && is_explained)
        .then(|| record! { "requests_needed": needed, "requests_allowed": allowed, "why": why })
}
