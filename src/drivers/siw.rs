// SPDX-License-Identifier: GPL-2.0

//! iWARP in software.

use super::{Driver, KnownFault, Symptom};

pub(super) const DRIVER: Driver = Driver {
    id: 18,
    is_software: true,
    // `siw_create_cq`, `siw_create_qp` and `siw_create_srq` use vmalloc.
    pages_queues: true,
    known_faults: &[
        KnownFault {
            symptom: Symptom::RefusalBlocksQueue,
            cause: "siw_post_send marks the slot before it checks the request",
        },
        KnownFault {
            symptom: Symptom::ReadFlushedTwice,
            cause: "siw_sq_flush flushes a READ again after the ORQ",
        },
        KnownFault {
            symptom: Symptom::FencedReadFails,
            cause: "siw_activate_tx_from_sq refuses it after siw_post_send has queued it",
        },
        KnownFault {
            symptom: Symptom::ReadOvertaken,
            cause: "siw_qp_sq_process completes a request without waiting for the ORQ",
        },
        KnownFault {
            symptom: Symptom::SolicitedCancelsAll,
            cause: "siw_req_notify_cq overwrites the flags",
        },
        KnownFault {
            symptom: Symptom::SolicitedAtSender,
            cause: "siw_sqe_complete looks at the solicited flag, and siw_rqe_complete does not",
        },
    ],
    ..Driver::UNKNOWN
};
