// SPDX-License-Identifier: GPL-2.0

//! iWARP in software.

use super::Driver;

pub(super) const DRIVER: Driver = Driver {
    id: 18,
    is_software: true,
    // `siw_create_cq`, `siw_create_qp` and `siw_create_srq` use vmalloc.
    pages_queues: true,
};
