// SPDX-License-Identifier: GPL-2.0

//! A device that sizes its queues as mlx5 does, with other figures and faults to choose.

use crate::{
    cmd::{
        admission::caps::DeviceCaps,
        limits::sizing::{search::Search, CreateResult, Refusal, SearchDevice},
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
    may_be_adapter_shortage: true,
    unanswered: false,
    drift: None,
    over_locked_limit: false,
    over_cgroup_limit: false,
    no_doorbell: false,
    unused_doorbell_pages: 0,
};

#[derive(Clone)]
pub(crate) struct Device {
    pub(crate) caps: DeviceCaps,
    /// The real limits of each field alone.
    pub(super) max: ObjectAttrs,
    /// The bytes in the largest send queue.
    pub(super) send_bytes: u64,
    /// Whether those are a pool that all QPs share.
    pub(super) is_pooled: bool,
    /// Whether inline data is accepted and then not granted, as on mlx4.
    pub(super) drops_inline: bool,
    pub(super) max_bytes: u64,
    /// Given the number of a create and its request, a refusal that has nothing to do with limits.
    pub(super) fault: fn(usize, &CreateRequest) -> Option<Refusal>,
    pub(super) tried: Vec<CreateRequest>,
}

pub(crate) fn request(object: Object, sizes: &[(Field, u32)]) -> CreateRequest {
    let smallest = CreateRequest {
        object,
        qp_type: QpType::Rc,
        attrs: ObjectAttrs::MIN,
    };
    let set = |request: CreateRequest, &(field, size)| request.with(field, size);
    sizes.iter().fold(smallest, set)
}

impl Device {
    pub(crate) fn mlx5() -> Self {
        let max = ObjectAttrs {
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
            ..ObjectAttrs::MIN
        };
        let mut sizes = max.with(Field::Inline, 0).with(Field::RdmaCtxs, 0);
        sizes.queues.send_wr = 4096;
        sizes.queues.recv_wr = 4096;
        Self {
            caps: DeviceCaps {
                sizes,
                srq: max.queues,
                requests_per_context: 1,
                max_contiguous: None,
            },
            max,
            send_bytes: 1 << 20,
            is_pooled: false,
            drops_inline: false,
            max_bytes: 1 << 30,
            fault: |_, _| None,
            tried: Vec::new(),
        }
    }

    /// Returns a device whose advertised sizes may be above or below its limits.
    pub(super) fn random(random: &mut Random) -> Self {
        let mut device = Self::mlx5();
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
            let advertised = random.pick(&[real, real, real + 1, other]);
            device.max = device.max.with(field, real as u32);
            device.caps.sizes = device.caps.sizes.with(field, advertised as u32);
        }
        device.max.queues.inline = random.between(0, 1000) as u32;
        device.caps.srq = device.caps.sizes.queues;
        device.caps.requests_per_context = random.pick(&[1, 3]);
        device.send_bytes = 1 << random.between(12, 28);
        device.drops_inline = random.one_in(4);
        device.max_bytes = 1 << random.between(20, 34);
        device
    }

    pub(super) fn search(&self) -> Search<Self> {
        Search::new(self.clone(), self.caps)
    }

    // An errno is larger here than in the kernel.
    #[allow(clippy::result_large_err)]
    fn answer(&self, request: &CreateRequest) -> CreateResult {
        let mut attrs = self.caps.needed(request);
        let queues = &mut attrs.queues;
        if queues.rdma_ctxs > 0 {
            queues.send_wr = queues.send_wr.min(self.caps.sizes.queues.send_wr);
        }
        let payload = (16 * queues.send_sge).max(queues.inline + 4);
        let slot = u64::from(132 + payload).next_multiple_of(64);
        let bytes = (u64::from(queues.send_wr) * slot).next_power_of_two();
        if self.drops_inline {
            queues.inline = 0;
        }
        let mut fields = Field::of(request.object).iter();
        if fields.any(|&field| attrs.get(field) > self.max.get(field)) {
            Err(Refusal::failed(EINVAL, QUIET))
        } else if bytes > self.send_bytes {
            Err(Refusal::failed(ENOMEM, QUIET))
        } else {
            Ok(attrs)
        }
    }

    /// Tells whether a consumer gets all that `request` asks for.
    pub(super) fn serves(&self, request: &CreateRequest) -> bool {
        let queues = request.attrs.queues;
        let send_wr = queues.send_wr + queues.rdma_ctxs * self.caps.requests_per_context;
        self.answer(request).is_ok_and(|granted| {
            granted.queues.send_wr >= send_wr && granted.queues.inline >= queues.inline
        })
    }
}

impl SearchDevice for Device {
    fn create(&mut self, request: &CreateRequest) -> Result<CreateResult> {
        assert!(
            self.caps.footprint(request) <= self.max_bytes,
            "{request:?}"
        );
        assert_eq!(self.caps.hazard(request), None);
        self.tried.push(*request);
        let fault = (self.fault)(self.tried.len(), request);
        Ok(fault.map_or(self.answer(request), Err))
    }

    fn grants_two(&mut self, request: &CreateRequest) -> Result<bool> {
        assert!(2 * self.caps.footprint(request) <= self.max_bytes);
        Ok(!self.is_pooled)
    }

    fn max_bytes(&self) -> u64 {
        self.max_bytes
    }
}
