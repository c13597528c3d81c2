// SPDX-License-Identifier: GPL-2.0

//! A device that sizes its queues as mlx5 does, with other figures and faults to choose.

use crate::{
    cmd::{
        admission::claims::Claims,
        limits::sizing::{search::Search, Answer, Bench, Denial},
    },
    ib::types::{CreateRequest, Field, Object, ObjectAttrs, QpCap, QpType},
    ledger::analysis::shortage::Evidence,
    util::random::Random,
};
use kernel::prelude::*;

/// What is seen around a create that the driver itself refuses.
pub(super) const QUIET: Evidence = Evidence {
    held: 0,
    foreign: 0,
    advertised: Some(1000),
    size_works: false,
    failed_allocations: Some(0),
    failed_mappings: Some(0),
    firmware_refusals: Some(0),
    adapter_may_lack: true,
    shares_a_pool: false,
    unanswered: false,
    drift: None,
};

#[derive(Clone)]
pub(crate) struct Device {
    pub(crate) claims: Claims,
    /// The real limits of each field alone.
    pub(super) most: ObjectAttrs,
    /// The bytes in the largest send queue.
    pub(super) send_bytes: u64,
    /// Whether those are a pool that all QPs share.
    pub(super) is_pooled: bool,
    /// Whether inline data is accepted and then not granted, as on mlx4.
    pub(super) drops_inline: bool,
    pub(super) room: u64,
    /// Given the number of a create and its request, a refusal that has nothing to do with limits.
    pub(super) fault: fn(usize, &CreateRequest) -> Option<Denial>,
    pub(super) tried: Vec<CreateRequest>,
}

pub(crate) fn request(object: Object, sizes: &[(Field, u32)]) -> CreateRequest {
    let least = CreateRequest {
        object,
        qp_type: QpType::Rc,
        attrs: ObjectAttrs::MIN,
    };
    sizes.iter().fold(least, |it, size| it.with(size.0, size.1))
}

impl Device {
    pub(crate) fn mlx5() -> Self {
        let most = ObjectAttrs {
            cqe: (1 << 22) - 1,
            queues: QpCap {
                send_wr: u32::MAX,
                recv_wr: 16384,
                send_sge: 30,
                recv_sge: 32,
                inline: 888,
                rdma_ctxs: u32::MAX,
            },
            pages: 65536,
        };
        let mut sizes = most.with(Field::Inline, 0).with(Field::RdmaCtxs, 0);
        (sizes.queues.send_wr, sizes.queues.recv_wr) = (4096, 4096);
        Self {
            claims: Claims {
                sizes,
                srq: most.queues,
                requests_per_context: 1,
                max_contiguous: None,
            },
            most,
            send_bytes: 1 << 20,
            is_pooled: false,
            drops_inline: false,
            room: 1 << 30,
            fault: |_, _| None,
            tried: Vec::new(),
        }
    }

    /// Returns a device whose claims may be above or below its limits.
    pub(super) fn random(random: &mut Random) -> Self {
        let mut it = Self::mlx5();
        for (field, bits) in [
            (Field::Cqe, 22),
            (Field::SendWr, 20),
            (Field::RecvWr, 20),
            (Field::SendSge, 6),
            (Field::RecvSge, 6),
            (Field::Pages, 16),
        ] {
            let bits = random.between(1, bits);
            let real = random.between(1, 1 << bits);
            let other = random.between(1, 2 * real);
            let claimed = random.pick(&[real, real, real + 1, other]);
            it.most = it.most.with(field, real as u32);
            it.claims.sizes = it.claims.sizes.with(field, claimed as u32);
        }
        it.most.queues.inline = random.between(0, 1000) as u32;
        it.claims.srq = it.claims.sizes.queues;
        it.claims.requests_per_context = random.pick(&[1, 3]);
        it.send_bytes = 1 << random.between(12, 28);
        it.drops_inline = random.one_in(4);
        it.room = 1 << random.between(20, 34);
        it
    }

    pub(super) fn search(&self) -> Search<Self> {
        Search::new(self.clone(), self.claims)
    }

    // An errno is larger here than in the kernel.
    #[allow(clippy::result_large_err)]
    fn answer(&self, request: &CreateRequest) -> Answer {
        let mut attrs = self.claims.needed(request);
        let queues = &mut attrs.queues;
        if queues.rdma_ctxs > 0 {
            queues.send_wr = queues.send_wr.min(self.claims.sizes.queues.send_wr);
        }
        let payload = (16 * queues.send_sge).max(queues.inline + 4);
        let slot = u64::from(132 + payload).next_multiple_of(64);
        let bytes = (u64::from(queues.send_wr) * slot).next_power_of_two();
        if self.drops_inline {
            queues.inline = 0;
        }
        let mut fields = Field::of(request.object).iter();
        match fields.any(|&field| attrs.get(field) > self.most.get(field)) {
            true => Err(Denial::Failed(EINVAL, QUIET)),
            false if bytes > self.send_bytes => Err(Denial::Failed(ENOMEM, QUIET)),
            false => Ok(attrs),
        }
    }

    /// Tells whether a consumer gets all that `request` asks for.
    pub(super) fn serves(&self, request: &CreateRequest) -> bool {
        let queues = request.attrs.queues;
        let send_wr = queues.send_wr + queues.rdma_ctxs * self.claims.requests_per_context;
        self.answer(request)
            .is_ok_and(|it| it.queues.send_wr >= send_wr && it.queues.inline >= queues.inline)
    }
}

impl Bench for Device {
    fn create(&mut self, request: &CreateRequest) -> Result<Answer> {
        assert!(self.claims.footprint(request) <= self.room, "{request:?}");
        assert_eq!(self.claims.hazard(request), None);
        self.tried.push(*request);
        let fault = (self.fault)(self.tried.len(), request);
        Ok(fault.map_or(self.answer(request), Err))
    }

    fn grants_two(&mut self, request: &CreateRequest) -> Result<bool> {
        assert!(2 * self.claims.footprint(request) <= self.room);
        Ok(!self.is_pooled)
    }

    fn room(&self) -> u64 {
        self.room
    }
}
