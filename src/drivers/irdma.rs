// SPDX-License-Identifier: GPL-2.0

//! Intel Ethernet with RDMA. Its faults were read in the source, and not run.

use super::{Driver, KnownFault, Symptom};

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
    ..Driver::UNKNOWN
};
