// SPDX-License-Identifier: GPL-2.0

//! Intel Ethernet with RDMA. Its faults were read in the source, and not run.

use super::{
    internals::{
        numbers::{bitmap, HostAllocators, NumberSource},
        Hop,
    },
    Driver, Internals, KnownFault, Symptom,
};
use crate::ib::types::Object::{Ah, Cq, Mr, Pd, Qp, Srq};

pub(super) const DRIVER: Driver = Driver {
    id: 9,
    known_faults: &[
        KnownFault {
            symptom: Symptom::InitRefusedAfterReset,
            cause: "irdma_modify_qp_roce moves the adapter's QP to ERR in place of RESET",
        },
        KnownFault {
            symptom: Symptom::ReportMissedArmsForAll,
            cause: "irdma_req_notify_cq compares all the flags with IB_CQ_SOLICITED",
        },
        KnownFault {
            symptom: Symptom::NoLastWqeEvent,
            cause: "irdma_ib_qp_event has no such event to raise",
        },
    ],
    internals: Internals {
        module: "irdma",
        device: &[
            Hop::Container("irdma_device.ibdev", "ib_device"),
            Hop::Pointer("irdma_device.rf", "irdma_pci_f"),
        ],
        numbers: Some(NumberSource::Host(ALLOCATORS)),
        ..Internals::UNKNOWN
    },
    ..Driver::UNKNOWN
};

const ALLOCATORS: HostAllocators = HostAllocators {
    allocators: &[
        (Pd, &[], bitmap("irdma_pci_f", "allocated_pds", "max_pd")),
        (Cq, &[], bitmap("irdma_pci_f", "allocated_cqs", "max_cq")),
        (Qp, &[], bitmap("irdma_pci_f", "allocated_qps", "max_qp")),
        (Srq, &[], bitmap("irdma_pci_f", "allocated_srqs", "max_srq")),
        (Mr, &[], bitmap("irdma_pci_f", "allocated_mrs", "max_mr")),
        (Ah, &[], bitmap("irdma_pci_f", "allocated_ahs", "max_ah")),
    ],
    unnumbered: &[],
};
