// SPDX-License-Identifier: GPL-2.0

//! Marvell FastLinQ. Its faults were read in the source, and not run.

use super::{Driver, KnownFault, Symptom};

pub(super) const DRIVER: Driver = Driver {
    id: 11,
    known_faults: &[
        KnownFault {
            symptom: Symptom::ResetReturnsError,
            cause: "qedr_update_qp_state allows RESET only from ERR, after the adapter has moved",
        },
        KnownFault {
            symptom: Symptom::NoLastWqeEvent,
            cause: "qedr_affiliated_event has no such event to raise",
        },
    ],
    ..Driver::UNKNOWN
};
