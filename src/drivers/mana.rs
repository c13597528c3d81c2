// SPDX-License-Identifier: GPL-2.0

//! Microsoft Azure Network Adapter. Its faults were read in the source, and not run.
//!
//! The kernel gets only UD QPs from it. That needs no entry here, since the wrappers find it out.

use super::{Driver, KnownFault, Symptom};

pub(super) const DRIVER: Driver = Driver {
    id: 20,
    known_faults: &[
        KnownFault {
            symptom: Symptom::SendWithImmRefused,
            cause: "mana_ib_post_send_ud takes only IB_WR_SEND",
        },
        KnownFault {
            symptom: Symptom::WideSendRefused,
            cause: "mana_ib_post_send_ud takes at most MAX_WR_SGL_NUM SGEs",
        },
        KnownFault {
            symptom: Symptom::SolicitedArmsForAll,
            cause: "mana_ib_arm_cq ignores its flags",
        },
    ],
    ..Driver::UNKNOWN
};
