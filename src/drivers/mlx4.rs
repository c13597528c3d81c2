// SPDX-License-Identifier: GPL-2.0

//! Mellanox ConnectX to ConnectX-3.

use super::{Driver, Properties};

pub(super) const DRIVER: Driver = Driver {
    id: 2,
    properties: Properties {
        // `mlx4_buf_alloc` takes anything over two pages one page at a time.
        pages_queues: true,
        ..Properties::UNKNOWN
    },
    ..Driver::UNKNOWN
};
