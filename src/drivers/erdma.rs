// SPDX-License-Identifier: GPL-2.0

//! Alibaba Elastic RDMA. Its faults were read in the source, and not run.

use super::{
    internals::{
        numbers::{
            bitmap,
            AllocatorLayout::{self, XArray},
            HostAllocators, NumberSource,
        },
        Hop,
    },
    Driver, Internals, KnownFault, Properties, Quirk, Quirks, Symptom,
};
use crate::ib::types::Object::{Ah, Cq, Mr, Pd, Qp};

pub(super) const DRIVER: Driver = Driver {
    id: 19,
    properties: Properties {
        // On RoCE. Over iWARP no driver has to take such a READ.
        quirks: Quirks::NONE.with(Quirk::ReadNeedsSge),
        ..Properties::UNKNOWN
    },
    known_faults: &[KnownFault {
        symptom: Symptom::EmptyReadRefused,
        cause: "erdma_push_one_sqe takes a READ only with exactly one SGE",
    }],
    arithmetic: None,
    internals: Internals {
        module: "erdma",
        device: &[Hop::Container("erdma_dev.ibdev", "ib_device")],
        numbers: Some(NumberSource::Host(ALLOCATORS)),
        ..Internals::UNKNOWN
    },
};

/// Returns the way to an allocator, by its `ERDMA_RES_TYPE_*`.
const fn resource(index: u64) -> [Hop; 1] {
    [Hop::Element("erdma_dev.res_cb", "erdma_resource_cb", index)]
}

const BITMAP: AllocatorLayout = bitmap("erdma_resource_cb", "bitmap", "max_cap");

const ALLOCATORS: HostAllocators = HostAllocators {
    allocators: &[
        (Pd, &resource(0), BITMAP),
        (Mr, &resource(1), BITMAP),
        (Ah, &resource(2), BITMAP),
        (Cq, &[], XArray("erdma_dev.cq_xa")),
        (Qp, &[], XArray("erdma_dev.qp_xa")),
    ],
    unnumbered: &[],
};
