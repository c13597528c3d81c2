// SPDX-License-Identifier: GPL-2.0

//! Explains a refused create. Drivers return the same few errnos whatever ran out.

use super::drift::Streak;
use crate::text::named;

named! {
    /// What a refused create ran out of.
    Shortage {
        /// Nothing that was observed explains it.
        Unknown = "unknown",
        /// The request is too large even for the first object.
        Size = "size-limit",
        /// As many objects exist as the device advertises.
        Count = "count-limit",
        /// The firmware refused a command.
        Firmware = "firmware",
        /// The driver has moved through all its ICM addresses.
        Addresses = "icm-address-space",
        /// An allocation of host memory failed.
        HostMemory = "host-memory",
    }
}

/// What was observed around a refusal.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Evidence {
    /// Objects of this sort that the run held.
    pub(crate) held: u64,
    /// Objects of this sort that other consumers held.
    pub(crate) foreign: u64,
    /// The most that the device advertises.
    pub(crate) advertised: Option<u64>,
    /// Whether an object of the same sizes has been created.
    pub(crate) size_works: bool,
    /// Allocations of host memory that failed, if they were being watched.
    pub(crate) failed_allocations: Option<u64>,
    /// Commands that the firmware refused, if that can be seen on this device.
    pub(crate) firmware_refusals: Option<u64>,
    /// Whether the create failed for want of an answer, or of a way to the other end.
    pub(crate) unanswered: bool,
    /// The drift of ICM addresses that led up to a fall in capacity, if there was one.
    pub(crate) drift: Option<Streak>,
}

impl Evidence {
    /// Names what ran out.
    pub(crate) fn shortage(&self) -> Shortage {
        // Drivers use a few objects themselves without telling the core.
        let existing = self.held.saturating_add(self.foreign);
        let full = |most: u64| existing >= most - most / 128;
        if self.failed_allocations > Some(0) {
            Shortage::HostMemory
        } else if self.advertised.is_some_and(full) {
            // On mlx5 it is the firmware that enforces the count.
            Shortage::Count
        } else if self.firmware_refusals > Some(0) {
            Shortage::Firmware
        } else if self.drift.is_some() {
            Shortage::Addresses
        } else if !self.size_works && !self.unanswered && self.failed_allocations.is_some() {
            Shortage::Size
        } else {
            Shortage::Unknown
        }
    }

    /// Says what ran out, for a person.
    pub(crate) fn explanation(&self) -> &'static str {
        match self.shortage() {
            Shortage::HostMemory => "host memory ran out",
            Shortage::Firmware => "the firmware refused, so its resources ran out and not memory",
            Shortage::Count => "the device has as many as it advertises",
            Shortage::Addresses if self.failed_allocations.is_some() => {
                "ICM address space ran out, and not memory"
            }
            Shortage::Addresses => {
                "ICM address space seems to have run out; memory was not watched"
            }
            Shortage::Size => "not even one was granted, so the sizes are probably past a limit",
            Shortage::Unknown if self.unanswered => {
                "a request got no answer or no connection, and nothing was seen to run out"
            }
            Shortage::Unknown if self.failed_allocations.is_some() => {
                "a resource inside the driver ran out; it was not host memory"
            }
            Shortage::Unknown => "what ran out cannot be told without the memory ledger",
        }
    }
}
