// SPDX-License-Identifier: GPL-2.0

//! RoCE in software.

use super::Driver;

pub(super) const DRIVER: Driver = Driver {
    id: 14,
    is_software: true,
    // `rxe_queue_init` uses vmalloc.
    pages_queues: true,
};
