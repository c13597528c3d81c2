// SPDX-License-Identifier: GPL-2.0

//! HiSilicon Hip08 and later. Its faults were read in the source, and not run.

use super::{
    internals::{
        numbers::{AllocatorLayout::Ida, HostAllocators, NumberSource},
        Hop,
    },
    Driver, Internals, KnownFault, Symptom,
};
use crate::ib::types::Object::{Ah, Mr, Pd, Srq};

pub(super) const DRIVER: Driver = Driver {
    id: 12,
    known_faults: &[KnownFault {
        symptom: Symptom::LocalInvRefused,
        cause: "set_rc_opcode has no case for IB_WR_LOCAL_INV",
    }],
    internals: Internals {
        module: "hns_roce_hw_v2",
        device: &[Hop::Container("hns_roce_dev.ib_dev", "ib_device")],
        numbers: Some(NumberSource::Host(ALLOCATORS)),
        ..Internals::UNKNOWN
    },
    ..Driver::UNKNOWN
};

const ALLOCATORS: HostAllocators = HostAllocators {
    allocators: &[
        (Pd, &[], Ida("hns_roce_dev.pd_ida.ida")),
        (Mr, &[], Ida("hns_roce_dev.mr_table.mtpt_ida.ida")),
        (Srq, &[], Ida("hns_roce_dev.srq_table.srq_ida.ida")),
    ],
    unnumbered: &[Ah],
};
