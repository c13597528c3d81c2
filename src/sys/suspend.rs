// SPDX-License-Identifier: GPL-2.0

//! Tracks whether the machine is suspending or hibernating.
//!
//! The module's threads stay out of the freezer, and pause by themselves. `mlx4_suspend()` and
//! `mlx5_suspend()` remove the device, which waits until a run has destroyed its objects, so a
//! frozen worker would hang the suspend. A freezable worker that is stuck in a driver would
//! make the suspend fail.

use super::c;
use kernel::{error::to_result, prelude::*};

/// The PM notifier that keeps [`is_in_progress`] and [`sequence`] up to date.
///
/// # Invariants
///
/// The notifier is registered.
pub(crate) struct Notifier(());

impl Notifier {
    /// Registers the notifier. Fails with `EEXIST` if there is one already.
    pub(crate) fn register() -> Result<Self> {
        // SAFETY: No preconditions but a context that may sleep.
        to_result(unsafe { c::rdmastress_register_pm_notifier() })?;
        // INVARIANT: Just registered.
        Ok(Self(()))
    }
}

impl Drop for Notifier {
    fn drop(&mut self) {
        // SAFETY: Registered, by the invariant.
        unsafe { c::rdmastress_unregister_pm_notifier() }
    }
}

/// Tells whether the machine has begun to suspend, and has not finished resuming.
#[inline]
pub(crate) fn is_in_progress() -> bool {
    // SAFETY: No preconditions.
    unsafe { c::rdmastress_is_suspending() }
}

/// Returns a number that changes whenever a suspend begins or ends.
pub(crate) fn sequence() -> u32 {
    // SAFETY: No preconditions.
    unsafe { c::rdmastress_suspend_sequence() }
}
