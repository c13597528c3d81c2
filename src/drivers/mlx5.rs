// SPDX-License-Identifier: GPL-2.0

//! Mellanox Connect-IB, and ConnectX-4 and later.

mod commands;
mod cq;
mod history;
mod icm;
mod numbers;
mod sizes;

use super::{
    internals::{
        boxed,
        queues::{CqArgument, OverrunTest, Queues},
        Hop,
    },
    Driver, Internals, Properties, Quirk, Quirks,
};
use crate::trace::Function;

pub(super) const DRIVER: Driver = Driver {
    id: 1,
    properties: Properties {
        // `mlx5_frag_buf_alloc_node` takes one page at a time.
        pages_queues: true,
        quirks: Quirks::NONE
            // `handle_qpt_rc` refuses them.
            .with(Quirk::NoKernelAtomics)
            // `set_rq_size` and `mlx5_alloc_priv_descs` pass 0 to `roundup_pow_of_two`.
            .with(Quirk::ZeroSizeIsUndefined),
        ..Properties::UNKNOWN
    },
    known_faults: &[],
    arithmetic: Some(sizes::explain),
    internals: Internals {
        module: "mlx5_ib",
        device: &[
            Hop::Container("mlx5_ib_dev.ib_dev", "ib_device"),
            Hop::Pointer("mlx5_ib_dev.mdev", "mlx5_core_dev"),
        ],
        core_module: Some("mlx5_core"),
        numbers: Some(numbers::NUMBERS),
        icm: Some(icm::ICM),
        queues: Some(QUEUES),
        fragile_paths: &[],
    },
};

const MLX5_EVENT_TYPE_CQ_ERROR: u64 = 4;

const QUEUES: Queues = Queues {
    cq: "mlx5_ib_cq.ibcq",
    cq_number: "mlx5_ib_cq.mcq.cqn",
    label: |number, f| write!(f, "CQN {number:#x}"),
    cq_decoder: |types| Ok(boxed(cq::Mlx5Cqs::new(types)?)?),
    user_cqs: None,
    qp: "mlx5_ib_qp.ibqp",
    depths: ["mlx5_ib_qp.sq.max_post", "mlx5_ib_qp.rq.max_post"],
    user_send_ring: Some("mlx5_ib_qp.sq.wqe_cnt"),
    gsi_depths: Some([
        "mlx5_ib_qp.gsi.cap.max_send_wr",
        "mlx5_ib_qp.gsi.cap.max_recv_wr",
    ]),
    overrun_function: Function(c"mlx5_ib:mlx5_ib_cq_event"),
    overrun_test: OverrunTest::Argument("type", MLX5_EVENT_TYPE_CQ_ERROR),
    overrun_cq: CqArgument::Pointer {
        name: "mcq",
        member: "mlx5_ib_cq.mcq",
        structure: "mlx5_core_cq",
    },
    reports_access_errors_alike: true,
    untracked_cqs: Some(
        "the CQs of enhanced IPoIB, of Ethernet and of DEVX are neither listed nor watched; for \
         the first two, look for mlx5e_cq_error_event in dmesg, which names the interface",
    ),
    doorbell: Some(Function(c"mlx5_ib:mlx5_cmd_uar_alloc")),
    doorbell_allocator: None,
    completions: None,
};
