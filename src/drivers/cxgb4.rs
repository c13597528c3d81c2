// SPDX-License-Identifier: GPL-2.0

//! Chelsio T4 to T6. Its faults were read in the source, and not run.

use super::{Driver, KnownFault, Symptom};

pub(super) const DRIVER: Driver = Driver {
    id: 4,
    known_faults: &[KnownFault {
        symptom: Symptom::WriteIgnoresFence,
        cause: "c4iw_post_send does not pass IB_SEND_FENCE on for a WRITE",
    }],
    ..Driver::UNKNOWN
};
