// SPDX-License-Identifier: GPL-2.0

//! Omni-Path adapters, whose verbs are in rdmavt.

use super::{Driver, Properties};

pub(super) const DRIVER: Driver = Driver {
    id: 15,
    properties: Properties {
        // `rvt_create_cq`, `rvt_create_qp` and `rvt_alloc_rq` use vmalloc.
        pages_queues: true,
        ..Properties::UNKNOWN
    },
    ..Driver::UNKNOWN
};
