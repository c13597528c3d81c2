// SPDX-License-Identifier: GPL-2.0

//! RoCE in software.

mod completions;
mod cq;

use super::{
    internals::{
        boxed,
        numbers::{
            AllocatorLayout::{Counter, XArray},
            HostAllocators, NumberSource,
        },
        queues::{CqArgument, OverrunTest, Queues},
        Hop,
    },
    Driver, FragilePath, Internals, KnownFault, Properties, Quirk, Quirks, Symptom,
};
use crate::{
    ib::types::Object::{Ah, Cq, Mr, Pd, Qp, Srq},
    trace::Function,
};
use kernel::prelude::*;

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
        // Each has one of the known faults as its cause.
        quirks: Quirks::NONE
            .with(Quirk::ResetBreaksSendQueue)
            .with(Quirk::RnrWaitTimesOut)
            .with(Quirk::LongMessageFailsUc)
            .with(Quirk::LastDetachLosesQp),
    },
    known_faults: &[
        KnownFault {
            symptom: Symptom::OnDemandDataMisplaced,
            cause:
                "__rxe_odp_mr_copy ignores the offset in a page, and does not advance its buffer",
        },
        KnownFault {
            symptom: Symptom::WindowBoundsIgnored,
            cause: "check_rkey compares a request with the MR's range, and not the window's",
        },
        KnownFault {
            symptom: Symptom::BindWrapsAround,
            cause: "rxe_check_bind_mw lets the end of the range overflow",
        },
        KnownFault {
            symptom: Symptom::InvalidateFlagMissing,
            cause:
                "do_complete gives a process the kernel's flag, which is IBV_WC_IP_CSUM_OK there",
        },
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
        KnownFault {
            symptom: Symptom::RnrWaitTimesOut,
            cause: "rxe_completer counts an ACK timeout while it waits for the RNR timer",
        },
        KnownFault {
            symptom: Symptom::UcLengthFailsQp,
            cause: "send_data_in takes a receive that is too short for a malformed one",
        },
        KnownFault {
            symptom: Symptom::AttachRacesDetach,
            cause: "rxe_attach_mcast can add a QP to a group that rxe_detach_mcg has removed",
        },
    ],
    arithmetic: None,
    internals: Internals {
        module: "rdma_rxe",
        device: &[Hop::Container("rxe_dev.ib_dev", "ib_device")],
        numbers: Some(NumberSource::Host(ALLOCATORS)),
        queues: Some(QUEUES),
        fragile_paths: FRAGILE_PATHS,
        ..Internals::UNKNOWN
    },
};

const FRAGILE_PATHS: &[FragilePath] = &[
    FragilePath {
        name: "qp1-stays-in-error",
        functions: &["rxe_requester"],
        only_with: Some("ib_create_send_mad"),
        warns_in: None,
        cause:
            "rxe_requester puts QP 1 in error when it has no packet, and the core recovers it only \
            from SQE",
    },
    FragilePath {
        name: "read-reply-resumes-late",
        functions: &["prepare_ack_packet"],
        only_with: None,
        warns_in: Some("rxe_completer"),
        cause: "read_reply takes a response for begun before it has the first packet",
    },
];

const ALLOCATORS: HostAllocators = HostAllocators {
    // A create needs both an index and room under the pool's limit.
    allocators: &[
        (Pd, &[], XArray("rxe_dev.pd_pool.xa")),
        (Pd, &[], Counter("rxe_dev.pd_pool.num_elem.counter")),
        (Cq, &[], XArray("rxe_dev.cq_pool.xa")),
        (Cq, &[], Counter("rxe_dev.cq_pool.num_elem.counter")),
        (Qp, &[], XArray("rxe_dev.qp_pool.xa")),
        (Qp, &[], Counter("rxe_dev.qp_pool.num_elem.counter")),
        (Srq, &[], XArray("rxe_dev.srq_pool.xa")),
        (Srq, &[], Counter("rxe_dev.srq_pool.num_elem.counter")),
        (Mr, &[], XArray("rxe_dev.mr_pool.xa")),
        (Mr, &[], Counter("rxe_dev.mr_pool.num_elem.counter")),
        (Ah, &[], XArray("rxe_dev.ah_pool.xa")),
        (Ah, &[], Counter("rxe_dev.ah_pool.num_elem.counter")),
    ],
    unnumbered: &[],
};

const QUEUES: Queues = Queues {
    cq: "rxe_cq.ibcq",
    cq_number: "rxe_cq.elem.index",
    label: |number, f| write!(f, "cq#{number}"),
    cq_decoder: |types| Ok(boxed(cq::RxeCqs::new(types)?)?),
    user_cqs: None,
    qp: "rxe_qp.ibqp",
    depths: ["rxe_qp.sq.max_wr", "rxe_qp.rq.max_wr"],
    user_send_ring: None,
    gsi_depths: None,
    overrun_function: Function(c"rdma_rxe:rxe_cq_post"),
    overrun_test: OverrunTest::Returns(EBUSY),
    overrun_cq: CqArgument::Pointer {
        name: "cq",
        member: "rxe_cq",
        structure: "rxe_cq",
    },
    reports_access_errors_alike: false,
    untracked_cqs: None,
    doorbell: None,
    doorbell_allocator: None,
    completions: Some(completions::HOOKS),
};
