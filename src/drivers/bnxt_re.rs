// SPDX-License-Identifier: GPL-2.0

//! Broadcom NetXtreme. Its faults were read in the source, and not run.

use super::{Driver, KnownFault, Symptom};

pub(super) const DRIVER: Driver = Driver {
    id: 6,
    known_faults: &[
        KnownFault {
            symptom: Symptom::SrqDepthOffByOne,
            cause: "bnxt_re_create_srq refuses the depth that bnxt_re_query_device advertises",
        },
        KnownFault {
            symptom: Symptom::CompletionsWrongAfterReset,
            cause: "bnxt_qplib_clean_qp rewinds the rings, but not swq_start and swq_last",
        },
    ],
    ..Driver::UNKNOWN
};
