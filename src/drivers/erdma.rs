// SPDX-License-Identifier: GPL-2.0

//! Alibaba Elastic RDMA. Its faults were read in the source, and not run.

use super::{Driver, KnownFault, Properties, Quirk, Quirks, Symptom};

pub(super) const DRIVER: Driver = Driver {
    id: 19,
    properties: Properties {
        // On RoCE. Over iWARP no driver has to take such a READ.
        quirks: Quirks::NONE.with(Quirk::ReadNeedsSge),
        ..Properties::UNKNOWN
    },
    known_faults: &[KnownFault {
        symptom: Symptom::EmptyReadRefused,
        cause: "erdma_push_one_sqe takes a READ only with exactly one SGE",
    }],
};
