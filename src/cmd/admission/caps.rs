// SPDX-License-Identifier: GPL-2.0

//! What a device's capabilities say about a request before it is tried.

use crate::{
    ib::types::{CreateRequest, Field, Object, ObjectAttrs, QpCap},
    util::bisect::bisect,
};
use core::fmt;

/// The most pages in an MR that the core makes for `rdma_ctxs`.
const CONTEXT_PAGES: u32 = 256;
/// rxe and mlx5 pass a list of any length to `kmalloc`, which warns above 4 MiB.
const SAFE_PAGES: u32 = 1 << 18;
/// Drivers work out the size of a queue in an `int`, some before they check its depth.
pub(crate) const SAFE_BYTES: u64 = 1 << 31;

/// How a request could make a healthy kernel warn or miscalculate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Hazard {
    /// An MR has more than [`SAFE_PAGES`].
    PageList,
    /// A size is above the advertised one, and its queue takes [`SAFE_BYTES`] or more.
    Overflow,
    /// A queue could need more than [`DeviceCaps::max_contiguous`].
    Contiguous,
}

impl fmt::Display for Hazard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::PageList => "an MR of so many pages makes some healthy drivers warn",
            Self::Overflow => "a queue of 2 GiB can overflow a driver's arithmetic",
            Self::Contiguous => {
                "the driver may allocate so deep a queue in one piece, and the kernel warns if \
                 that is more than its largest contiguous allocation"
            }
        })
    }
}

/// What a device says about itself, and what is known of its driver.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeviceCaps {
    /// Its largest sizes, with 0 for those that it does not give.
    pub(crate) sizes: ObjectAttrs,
    /// Those of an SRQ.
    pub(crate) srq: QpCap,
    /// The send requests that the core adds for each of `rdma_ctxs`. If over 1, it adds an MR too.
    pub(crate) requests_per_context: u32,
    /// The bytes in the largest contiguous allocation, unless the driver pages its queues.
    pub(crate) max_contiguous: Option<u64>,
}

impl DeviceCaps {
    /// Returns the largest value that the device advertises, if it advertises one.
    pub(crate) fn advertised(&self, object: Object, field: Field) -> Option<u32> {
        let queues = match object {
            Object::Srq => self.srq,
            _ => self.sizes.queues,
        };
        let sizes = ObjectAttrs {
            queues,
            ..self.sizes
        };
        Some(sizes.get(field)).filter(|&max| max > 0)
    }

    /// Returns the sizes of `request`, with the send requests that `rdma_ctxs` adds.
    pub(crate) fn needed(&self, request: &CreateRequest) -> ObjectAttrs {
        let queues = &request.attrs.queues;
        let added = queues.rdma_ctxs.saturating_mul(self.requests_per_context);
        let send_wr = queues.send_wr.saturating_add(added);
        request.attrs.with(Field::SendWr, send_wr)
    }

    /// Returns how many MRs the core makes for `request`.
    pub(crate) fn pooled_mrs(&self, request: &CreateRequest) -> u32 {
        if self.requests_per_context > 1 {
            request.get(Field::RdmaCtxs)
        } else {
            0
        }
    }

    /// Returns how many MRs come with each QP of `request`: the core's, and its own.
    pub(crate) fn mrs(&self, request: &CreateRequest) -> u64 {
        u64::from(self.pooled_mrs(request)) + u64::from(request.attrs.mrs)
    }

    /// Returns an upper estimate of the host memory that the object takes, in bytes.
    pub(crate) fn estimate(&self, request: &CreateRequest) -> u64 {
        let mr = ObjectAttrs::MIN.with(Field::Pages, self.sizes.pages.min(CONTEXT_PAGES));
        let pool = mr.estimate(Object::Mr) * u64::from(self.pooled_mrs(request));
        let object = self.needed(request).estimate(request.object);
        object.saturating_add(pool * request.object.qps())
    }

    /// Like [`Self::estimate`], with the CQ that a QP needs.
    pub(crate) fn footprint(&self, request: &CreateRequest) -> u64 {
        let cq = (request.object.qps() > 0).then(|| request.attrs.estimate(Object::Cq));
        self.estimate(request).saturating_add(cq.unwrap_or(0))
    }

    /// Returns the most entries that a CQ is advertised to have and can safely be asked for.
    pub(crate) fn safe_cqe(&self) -> u32 {
        let fits = |cqe| {
            let bytes = ObjectAttrs::MIN
                .with(Field::Cqe, cqe)
                .largest_queue(Object::Cq);
            self.max_contiguous.is_none_or(|max| bytes <= max)
        };
        bisect(0, self.sizes.cqe, fits)
    }

    /// Returns the hazard of `request`, if it has one.
    pub(crate) fn hazard(&self, request: &CreateRequest) -> Option<Hazard> {
        let is_above_advertised = |&field: &Field| {
            let max = self.advertised(request.object, field);
            max.is_some_and(|max| request.get(field) > max)
        };
        let is_huge = |object| request.attrs.estimate(object) >= SAFE_BYTES;
        let has_cq = Field::of(request.object).contains(&Field::Cqe);
        let largest_queue = self.needed(request).largest_queue(request.object);
        let safe_pages = SAFE_PAGES / request.attrs.mr_type.list_factor();
        let has_pages = request.fields().any(|field| field == Field::Pages);
        if has_pages && request.get(Field::Pages) > safe_pages {
            Some(Hazard::PageList)
        } else if Field::of(request.object).iter().any(is_above_advertised)
            && (is_huge(request.object) || has_cq && is_huge(Object::Cq))
        {
            Some(Hazard::Overflow)
        } else if self.max_contiguous.is_some_and(|max| largest_queue > max) {
            Some(Hazard::Contiguous)
        } else {
            None
        }
    }

    /// Returns how many requests the queues of `request` are asked to hold, if that is more than
    /// the `cqe` entries that its CQ was granted. A size at its minimum was not asked for.
    pub(crate) fn overrunning_depth(&self, request: &CreateRequest, cqe: u32) -> Option<u64> {
        let needed = self.needed(request);
        let asked = |field: Field| Some(needed.get(field)).filter(|&size| size > field.min_value());
        let depths = [Field::SendWr, Field::RecvWr].into_iter().filter_map(asked);
        let depth = depths.map(u64::from).sum();
        let has_cq = request.object == Object::Qp && asked(Field::Cqe).is_some();
        (has_cq && depth > u64::from(cqe)).then_some(depth)
    }
}
