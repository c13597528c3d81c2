// SPDX-License-Identifier: GPL-2.0

//! What is known about a request before it is tried.

use super::{Denial, Request};
use crate::shape::{Field, Object, Queues, Shape};

/// The most pages in an MR that the core makes for `rdma_ctxs`.
const CONTEXT_PAGES: u32 = 256;
/// rxe and mlx5 pass a list of any length to `kmalloc`, which warns above 4 MiB.
const SAFE_PAGES: u32 = 1 << 18;
/// Drivers work out the size of a queue in an `int`, some before they check its depth.
pub(crate) const SAFE_BYTES: u64 = 1 << 31;

/// What a device says about itself.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Claims {
    /// Its largest sizes, with 0 for those that it does not give.
    pub(crate) sizes: Shape,
    /// Those of an SRQ.
    pub(crate) srq: Queues,
    /// The send requests that the core adds for each of `rdma_ctxs`. Over 1, it adds an MR too.
    pub(crate) requests_per_context: u32,
}

impl Claims {
    /// Returns the largest value that the device advertises, if it advertises one.
    pub(crate) fn advertised(&self, object: Object, field: Field) -> Option<u32> {
        let queues = match object {
            Object::Srq => self.srq,
            _ => self.sizes.queues,
        };
        let sizes = Shape {
            queues,
            ..self.sizes
        };
        Some(sizes.get(field)).filter(|&most| most > 0)
    }

    /// Returns the sizes that a consumer who makes `request` relies on.
    pub(crate) fn needed(&self, request: &Request) -> Shape {
        let queues = &request.shape.queues;
        let added = queues.rdma_ctxs.saturating_mul(self.requests_per_context);
        let send_wr = queues.send_wr.saturating_add(added);
        request.shape.with(Field::SendWr, send_wr)
    }

    /// Returns how many MRs the core makes for `request`.
    pub(crate) fn pooled_mrs(&self, request: &Request) -> u32 {
        match self.requests_per_context > 1 {
            true => request.get(Field::RdmaCtxs),
            false => 0,
        }
    }

    /// Returns an upper estimate of the host memory that the object takes, in bytes.
    pub(crate) fn estimate(&self, request: &Request) -> u64 {
        let mr = Shape::LEAST.with(Field::Pages, self.sizes.pages.min(CONTEXT_PAGES));
        let pool = mr.estimate(Object::Mr) * u64::from(self.pooled_mrs(request));
        let object = self.needed(request).estimate(request.object);
        object.saturating_add(pool)
    }

    /// Like [`Self::estimate`], with the CQ that a QP needs.
    pub(crate) fn footprint(&self, request: &Request) -> u64 {
        let cq = (request.object == Object::Qp).then(|| request.shape.estimate(Object::Cq));
        self.estimate(request).saturating_add(cq.unwrap_or(0))
    }

    /// Says how `request` could upset a healthy kernel, if it could.
    pub(crate) fn hazard(&self, request: &Request) -> Option<&'static str> {
        let is_unpromised = |&field: &Field| {
            let most = self.advertised(request.object, field);
            most.is_some_and(|most| request.get(field) > most)
        };
        let is_huge = |object| request.shape.estimate(object) >= SAFE_BYTES;
        if request.get(Field::Pages) > SAFE_PAGES {
            Some("an MR of so many pages makes some healthy drivers warn")
        } else if Field::of(request.object).iter().any(is_unpromised)
            && (is_huge(request.object) || is_huge(Object::Cq))
        {
            Some("a queue of 2 GiB can overflow a driver's arithmetic")
        } else {
            None
        }
    }

    /// Returns the refusal that `granted` amounts to, if it is less than `request` needs.
    pub(super) fn shortfall(&self, request: &Request, granted: Shape) -> Option<Denial> {
        let needed = self.needed(request);
        Field::of(request.object).iter().find_map(|&field| {
            let (needed, granted) = (needed.get(field), granted.get(field));
            (granted < needed).then_some(Denial::Short {
                field,
                needed,
                granted,
            })
        })
    }
}
