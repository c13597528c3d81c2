// SPDX-License-Identifier: GPL-2.0

//! The size of a kernel consumer's send queue, as `calc_sq_size` works it out.

use crate::{
    drivers::arithmetic::SizeLimit,
    ib::types::{CreateRequest, Field, Object, QpType},
    report::{record, Record},
    util::text::text,
};
use kernel::prelude::*;

/// `MLX5_SEND_WQE_BB`, the unit of a send queue.
const BLOCK_BYTES: u64 = 64;
const SGE_BYTES: u64 = 16;
const INLINE_HEADER_BYTES: u64 = 4;

/// Returns what `sq_overhead` does: the room for the largest headers that a request can have.
fn header_bytes(qp_type: QpType) -> u64 {
    match qp_type {
        QpType::Rc => 132,
        QpType::Uc => 128,
        QpType::Ud => 64,
    }
}

fn request_bytes(request: &CreateRequest) -> u64 {
    let sges = u64::from(request.get(Field::SendSge)) * SGE_BYTES;
    let inline = u64::from(request.get(Field::Inline)) + INLINE_HEADER_BYTES;
    (header_bytes(request.qp_type) + sges.max(inline)).div_ceil(BLOCK_BYTES) * BLOCK_BYTES
}

pub(super) fn explain(limit: &SizeLimit<'_>) -> Option<Result<Record>> {
    let request = limit.request;
    let is_plain_qp = request.object == Object::Qp && request.get(Field::RdmaCtxs) == 0;
    match (limit.field, limit.error) {
        (Field::SendWr, ENOMEM) if is_plain_qp => explain_depth(request, limit.asked),
        (Field::Inline, EINVAL) if is_plain_qp => explain_inline(request),
        _ => None,
    }
}

fn explain_depth(request: &CreateRequest, asked: u32) -> Option<Result<Record>> {
    let bytes = request_bytes(request);
    let blocks = |requests: u32| {
        let queue = u64::from(requests).checked_mul(bytes)?;
        Some(queue.checked_next_power_of_two()? / BLOCK_BYTES)
    };
    let largest = request.get(Field::SendWr);
    let (needed, allowed) = blocks(asked).zip(blocks(largest))?;
    let why = text!(
        "a send request takes {bytes} bytes, so {asked} need {needed} blocks of {BLOCK_BYTES} \
         bytes when rounded up to a power of two; the device allows {allowed}, which hold {largest}"
    );
    (allowed.checked_mul(BLOCK_BYTES)?.checked_div(bytes)? == u64::from(largest)).then(|| {
        record! {
            "request_bytes": bytes,
            "blocks_needed": needed,
            "blocks_allowed": allowed,
            "why": why,
        }
    })
}

fn explain_inline(request: &CreateRequest) -> Option<Result<Record>> {
    let bytes = request_bytes(request);
    let headers = header_bytes(request.qp_type) + INLINE_HEADER_BYTES;
    let largest = request.get(Field::Inline);
    let why = text!(
        "the device allows a send request of {bytes} bytes, and the driver keeps {headers} of them \
         for headers, which leaves {largest}"
    );
    (headers + u64::from(largest) == bytes).then(|| record! { "request_bytes": bytes, "why": why })
}
