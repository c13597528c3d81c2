// SPDX-License-Identifier: GPL-2.0

//! HiSilicon Hip08 and later. Its faults were read in the source, and not run.

use super::{Driver, KnownFault, Symptom};

pub(super) const DRIVER: Driver = Driver {
    id: 12,
    known_faults: &[KnownFault {
        symptom: Symptom::LocalInvRefused,
        cause: "set_rc_opcode has no case for IB_WR_LOCAL_INV",
    }],
    ..Driver::UNKNOWN
};
