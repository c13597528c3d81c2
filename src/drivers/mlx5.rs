// SPDX-License-Identifier: GPL-2.0

//! Mellanox Connect-IB, and ConnectX-4 and later.

use super::{Driver, Properties, Quirk, Quirks};

pub(super) const DRIVER: Driver = Driver {
    id: 1,
    properties: Properties {
        // `mlx5_frag_buf_alloc_node` takes one page at a time.
        pages_queues: true,
        // `handle_qpt_rc` refuses them.
        quirks: Quirks::NONE.with(Quirk::NoKernelAtomics),
        ..Properties::UNKNOWN
    },
    ..Driver::UNKNOWN
};
