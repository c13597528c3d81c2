// SPDX-License-Identifier: GPL-2.0

//! Chelsio T4 to T6. Its faults were read in the source, and not run.

use super::{
    internals::{
        numbers::{id_table, HostAllocators, NumberSource},
        Hop,
    },
    Driver, Internals, KnownFault, Symptom,
};
use crate::ib::types::Object::{Mr, Pd, Srq};

pub(super) const DRIVER: Driver = Driver {
    id: 4,
    known_faults: &[KnownFault {
        symptom: Symptom::WriteIgnoresFence,
        cause: "c4iw_post_send does not pass IB_SEND_FENCE on for a WRITE",
    }],
    internals: Internals {
        module: "iw_cxgb4",
        device: &[Hop::Container("c4iw_dev.ibdev", "ib_device")],
        numbers: Some(NumberSource::Host(ALLOCATORS)),
        ..Internals::UNKNOWN
    },
    ..Driver::UNKNOWN
};

const ALLOCATORS: HostAllocators = HostAllocators {
    // The IDs of CQs and QPs go back to a list of their context, and not to the bitmap.
    allocators: &[
        (Pd, &[], id_table("c4iw_dev.rdev.resource.pdid_table")),
        (Srq, &[], id_table("c4iw_dev.rdev.resource.srq_table")),
        (Mr, &[], id_table("c4iw_dev.rdev.resource.tpt_table")),
    ],
    unnumbered: &[],
};
