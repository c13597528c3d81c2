// SPDX-License-Identifier: GPL-2.0

//! Omni-Path adapters, whose verbs are in rdmavt.

use super::{
    internals::{
        numbers::{AllocatorLayout::Counter, HostAllocators, NumberSource},
        Hop,
    },
    Driver, Internals, Properties,
};
use crate::ib::types::Object::{Ah, Cq, Pd, Srq};

pub(super) const DRIVER: Driver = Driver {
    id: 15,
    properties: Properties {
        // `rvt_create_cq`, `rvt_create_qp` and `rvt_alloc_rq` use vmalloc.
        pages_queues: true,
        ..Properties::UNKNOWN
    },
    internals: Internals {
        module: "hfi1",
        device: &[Hop::Container("rvt_dev_info.ibdev", "ib_device")],
        numbers: Some(NumberSource::Host(ALLOCATORS)),
        ..Internals::UNKNOWN
    },
    ..Driver::UNKNOWN
};

const ALLOCATORS: HostAllocators = HostAllocators {
    allocators: &[
        (Pd, &[], Counter("rvt_dev_info.n_pds_allocated")),
        (Cq, &[], Counter("rvt_dev_info.n_cqs_allocated")),
        (Srq, &[], Counter("rvt_dev_info.n_srqs_allocated")),
        (Ah, &[], Counter("rvt_dev_info.n_ahs_allocated")),
    ],
    unnumbered: &[],
};
