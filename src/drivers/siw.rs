// SPDX-License-Identifier: GPL-2.0

//! iWARP in software.

mod completions;
mod cq;

use super::{
    internals::{
        boxed,
        numbers::{
            AllocatorLayout::{Counter, XArray},
            HostAllocators, NumberSource,
        },
        queues::{CqArgument, OverrunTest, Queues, IB_EVENT_CQ_ERR},
        Hop,
    },
    Driver, Internals, KnownFault, Properties, Quirk, Quirks, Symptom,
};
use crate::{
    ib::types::Object::{Cq, Mr, Pd, Qp, Srq},
    trace::Function,
};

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
            symptom: Symptom::IovaIgnored,
            cause: "siw_reg_user_mr uses the address in the process",
        },
        KnownFault {
            symptom: Symptom::HugeMrWarns,
            cause: "siw_umem_get allocates its page list before the core has checked the range",
        },
        KnownFault {
            symptom: Symptom::EmptyReceiveRefused,
            cause: "siw's provider in rdma-core takes a receive only with at least one SGE",
        },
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
        KnownFault {
            symptom: Symptom::SgOffsetIgnored,
            cause: "siw_map_mr_sg builds its page list without sg_offset",
        },
    ],
    arithmetic: None,
    internals: Internals {
        module: "siw",
        device: &[Hop::Container("siw_device.base_dev", "ib_device")],
        numbers: Some(NumberSource::Host(ALLOCATORS)),
        queues: Some(QUEUES),
        ..Internals::UNKNOWN
    },
};

const ALLOCATORS: HostAllocators = HostAllocators {
    allocators: &[
        (Pd, &[], Counter("siw_device.num_pd.counter")),
        (Cq, &[], Counter("siw_device.num_cq.counter")),
        (Qp, &[], Counter("siw_device.num_qp.counter")),
        (Qp, &[], XArray("siw_device.qp_xa")),
        (Srq, &[], Counter("siw_device.num_srq.counter")),
        (Mr, &[], Counter("siw_device.num_mr.counter")),
        (Mr, &[], XArray("siw_device.mem_xa")),
    ],
    unnumbered: &[],
};

const QUEUES: Queues = Queues {
    cq: "siw_cq.base_cq",
    cq_number: "siw_cq.id",
    label: |number, f| write!(f, "CQ[{number}]"),
    cq_decoder: |types| Ok(boxed(cq::SiwCqs::new(types)?)?),
    user_cqs: None,
    qp: "siw_qp.base_qp",
    depths: ["siw_qp.attrs.sq_size", "siw_qp.attrs.rq_size"],
    user_send_ring: None,
    gsi_depths: None,
    overrun_function: Function(c"siw:siw_cq_event"),
    overrun_test: OverrunTest::Argument("etype", IB_EVENT_CQ_ERR),
    overrun_cq: CqArgument::Pointer {
        name: "cq",
        member: "siw_cq",
        structure: "siw_cq",
    },
    reports_access_errors_alike: false,
    untracked_cqs: None,
    doorbell: None,
    doorbell_allocator: None,
    completions: Some(completions::HOOKS),
};
