// SPDX-License-Identifier: GPL-2.0

//! AMD Pensando.

use super::{
    internals::{
        numbers::{AllocatorLayout::Ida, HostAllocators, NumberSource},
        Hop,
    },
    Driver, Internals,
};
use crate::ib::types::Object::{Ah, Cq, Mr, Pd, Qp};

pub(super) const DRIVER: Driver = Driver {
    id: 21,
    internals: Internals {
        module: "ionic_rdma",
        device: &[Hop::Container("ionic_ibdev.ibdev", "ib_device")],
        numbers: Some(NumberSource::Host(ALLOCATORS)),
        ..Internals::UNKNOWN
    },
    ..Driver::UNKNOWN
};

const ALLOCATORS: HostAllocators = HostAllocators {
    allocators: &[
        (Pd, &[], Ida("ionic_ibdev.inuse_pdid.inuse")),
        (Cq, &[], Ida("ionic_ibdev.inuse_cqid.inuse")),
        (Qp, &[], Ida("ionic_ibdev.inuse_qpid.inuse")),
        (Mr, &[], Ida("ionic_ibdev.inuse_mrid.inuse")),
        (Ah, &[], Ida("ionic_ibdev.inuse_ahid.inuse")),
    ],
    unnumbered: &[],
};
