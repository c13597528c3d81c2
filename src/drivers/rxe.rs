// SPDX-License-Identifier: GPL-2.0

//! RoCE in software.

use super::{Driver, KnownFault, Quirk, Quirks, Symptom};

pub(super) const DRIVER: Driver = Driver {
    id: 14,
    is_software: true,
    // `rxe_queue_init` uses vmalloc.
    pages_queues: true,
    // The cause is that of `Symptom::StallAfterReset`.
    quirks: Quirks::NONE.with(Quirk::ResetBreaksSendQueue),
    known_faults: &[
        KnownFault {
            symptom: Symptom::FlushIsUnsolicited,
            cause: "flush_recv_wqe and flush_send_wqe post an error as unsolicited",
        },
        KnownFault {
            symptom: Symptom::StallAfterSqd,
            cause: "rxe_qp_from_attr does not schedule the send task for RTS",
        },
        KnownFault {
            symptom: Symptom::NoSqDrainedEvent,
            cause: "req_check_sq_drain_done takes an old request for one in progress",
        },
        KnownFault {
            symptom: Symptom::FenceStallsRetry,
            cause: "rxe_wqe_is_fenced waits for a later READ or atomic too",
        },
        KnownFault {
            symptom: Symptom::StallAfterReset,
            cause: "rxe_requester copies the queue's index before the queue is emptied",
        },
    ],
};
