// SPDX-License-Identifier: GPL-2.0

//! Broadcom NetXtreme. Its faults were read in the source, and not run.

use super::{
    internals::{
        numbers::{AllocatorLayout::Bitmap, HostAllocators, NumberSource},
        Hop,
    },
    Driver, Internals, KnownFault, Symptom,
};
use crate::ib::types::Object::Pd;

pub(super) const DRIVER: Driver = Driver {
    id: 6,
    known_faults: &[
        KnownFault {
            symptom: Symptom::SrqDepthOffByOne,
            cause: "bnxt_re_create_srq refuses the depth that bnxt_re_query_device advertises",
        },
        KnownFault {
            symptom: Symptom::CompletionsWrongAfterReset,
            cause: "bnxt_qplib_clean_qp rewinds the rings, but not swq_start and swq_last",
        },
    ],
    internals: Internals {
        module: "bnxt_re",
        device: &[Hop::Container("bnxt_re_dev.ibdev", "ib_device")],
        numbers: Some(NumberSource::Host(ALLOCATORS)),
        ..Internals::UNKNOWN
    },
    ..Driver::UNKNOWN
};

const ALLOCATORS: HostAllocators = HostAllocators {
    allocators: &[(
        Pd,
        &[],
        Bitmap {
            parent: "bnxt_re_dev.qplib_res.pd_tbl",
            table: "tbl",
            bits: "max",
            marks_free: true,
        },
    )],
    unnumbered: &[],
};
