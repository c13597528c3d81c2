// SPDX-License-Identifier: GPL-2.0

//! RoCE in software.

use super::{Driver, KnownFault, Properties, Quirk, Quirks, Symptom};

pub(crate) const DRIVER: Driver = Driver {
    id: 14,
    properties: Properties {
        is_disposable: true,
        has_firmware: false,
        moves_data_on_cpu: true,
        uses_cpu_addresses: true,
        uses_ip_stack: true,
        uses_kernel_timer: true,
        connect_blocks: false,
        needs_paced_connects: false,
        validates_creates: true,
        accepts_empty_sges: true,
        registers_on_uc: true,
        supports_sqd: true,
        allocations_per_object: 48,
        // `rxe_queue_init` uses vmalloc.
        pages_queues: true,
        // The cause is that of `Symptom::StallAfterReset`.
        quirks: Quirks::NONE.with(Quirk::ResetBreaksSendQueue),
    },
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
