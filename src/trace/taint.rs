// SPDX-License-Identifier: GPL-2.0

//! The kernel's taint flags.

use crate::util::text::named;
use kernel::bindings;

named! {
    /// A taint that says that something went wrong. The others say what an administrator did.
    Taint {
        /// A warning.
        Warn = "TAINT_WARN",
        /// An oops.
        Die = "TAINT_DIE",
        /// A page with bad flags, or a corrupt slab.
        BadPage = "TAINT_BAD_PAGE",
        /// A CPU that did not schedule.
        SoftLockup = "TAINT_SOFTLOCKUP",
        /// A hardware error.
        MachineCheck = "TAINT_MACHINE_CHECK",
        /// A bug in the platform's firmware.
        Firmware = "TAINT_FIRMWARE_WORKAROUND",
    }
}

impl Taint {
    /// Tells whether the kernel has this taint.
    pub(crate) fn is_set(self) -> bool {
        let flag = match self {
            Self::Warn => bindings::TAINT_WARN,
            Self::Die => bindings::TAINT_DIE,
            Self::BadPage => bindings::TAINT_BAD_PAGE,
            Self::SoftLockup => bindings::TAINT_SOFTLOCKUP,
            Self::MachineCheck => bindings::TAINT_MACHINE_CHECK,
            Self::Firmware => bindings::TAINT_FIRMWARE_WORKAROUND,
        };
        // SAFETY: The flag is a valid one.
        unsafe { bindings::test_taint(flag) != 0 }
    }
}
