// SPDX-License-Identifier: GPL-2.0

//! iWARP in software.

use super::{Driver, KnownFault, Properties, Quirk, Quirks, Symptom};

pub(crate) const DRIVER: Driver = Driver {
    id: 18,
    properties: Properties {
        is_disposable: true,
        has_firmware: false,
        moves_data_on_cpu: true,
        uses_cpu_addresses: true,
        uses_ip_stack: true,
        uses_kernel_timer: true,
        connect_blocks: true,
        needs_paced_connects: false,
        validates_creates: true,
        accepts_empty_sges: true,
        registers_on_uc: true,
        supports_sqd: true,
        allocations_per_object: 48,
        // `siw_create_cq`, `siw_create_qp` and `siw_create_srq` use vmalloc.
        pages_queues: true,
        quirks: Quirks::NONE
            // `siw_tx_hdt` follows the MR of such an SGE, which has none.
            .with(Quirk::EmptySgeOopses)
            // `siw_map_mr_sg` keeps the scatterlist's own entries.
            .with(Quirk::UnadvertisedPageSizes),
    },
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
};
