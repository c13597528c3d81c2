// SPDX-License-Identifier: GPL-2.0

//! Decides what needs `force=1`.

use crate::{
    refusal::{refusal, Refusal},
    sys,
    verbs::Device,
};
use core::fmt;
use kernel::prelude::*;

const PANICS: [(&str, &CStr); 2] = [
    ("panic_on_warn", c"/proc/sys/kernel/panic_on_warn"),
    ("panic_on_oops", c"/proc/sys/kernel/panic_on_oops"),
];

/// Refuses what `harm` describes, unless it is forced, or a fault in `device` would be survived.
pub(super) fn check(device: &Device, force: bool, harm: impl fmt::Display) -> Result<(), Refusal> {
    let refuse = |why: fmt::Arguments<'_>| {
        Err(refusal!(
            EPERM,
            "{harm}, and {why}; add force=1 to allow it"
        ))
    };
    if force {
        return Ok(());
    }
    if !device.is_software() {
        return refuse(format_args!("{} is hardware", device.name()));
    }
    for (name, path) in PANICS {
        match sys::is_sysctl_set(path) {
            Some(false) => (),
            Some(true) => return refuse(format_args!("{name} is set")),
            None => return refuse(format_args!("{name} cannot be read from /proc")),
        }
    }
    Ok(())
}
