// SPDX-License-Identifier: GPL-2.0

//! Explains a refused create. Drivers return the same few errnos whatever ran out.

use super::drift::DriftSpan;
use crate::{
    report::{record, Record},
    sys::compat::EOPNOTSUPP,
    util::text::{errno, named, Named, Text},
};
use kernel::prelude::*;

/// A device is far short of its advertised count at less than one part in this many. A healthy
/// mthca has doorbell records for only a quarter of its CQs and QPs.
const FAR_SHORT: u64 = 16;

named! {
    /// What a refused create ran out of.
    Shortage {
        /// Nothing that was observed explains it.
        Unknown = "unknown",
        /// The request is too large even for the first object.
        Size = "size-limit",
        /// The device has no objects of this sort, such as MRs of one type.
        Unsupported = "unsupported",
        /// As many objects exist as the device advertises.
        Count = "count-limit",
        /// The firmware refused a command.
        Firmware = "firmware",
        /// The driver has moved through all its ICM addresses.
        Addresses = "icm-address-space",
        /// An allocation of host memory failed.
        HostMemory = "host-memory",
        /// Memory could not be mapped for the device, as when bounce buffers run out.
        DmaMapping = "dma-mapping",
        /// A pool inside the driver has room only for a smaller object.
        Pool = "driver-pool",
        /// The process may pin no more memory.
        LockedMemory = "locked-memory",
        /// The adapter has no doorbell page to give, or the driver none with a free record.
        DoorbellPages = "doorbell-pages",
        /// The process's cgroup is at its `rdma.max`.
        Cgroup = "cgroup",
    }
}

impl Shortage {
    /// Tells whether it is the host that ran out, which it may log each time.
    pub(crate) fn is_of_host(self) -> bool {
        matches!(self, Self::HostMemory | Self::DmaMapping)
    }

    /// Says what ran out, for a person.
    pub(crate) fn explanation(self) -> &'static str {
        match self {
            Self::Unknown => "the ledgers that are on did not see what ran out",
            Self::Size => "a size limit, not a lack of memory",
            Self::Unsupported => "the driver or its firmware does not support it",
            Self::Count => "the device has as many as it advertises",
            Self::Firmware => "the firmware is out of resources, not the host",
            Self::Addresses => "ICM address space ran out, and not memory",
            Self::HostMemory => "host memory ran out",
            Self::DmaMapping => "memory could not be mapped for DMA",
            Self::Pool => "a pool inside the driver has room only for a smaller one",
            Self::LockedMemory => "the process is at its limit of locked memory (ulimit -l)",
            Self::DoorbellPages => "the device's doorbell pages are used up",
            Self::Cgroup => "the process's cgroup is at its limit in rdma.max",
        }
    }

    /// Returns a run's `refusal`, for a create that failed with `error`.
    pub(crate) fn describe(self, error: Error, why: &str) -> Result<Record> {
        record! {
            "errno": Text::of(errno(error)),
            "cause": self.name(),
            "ran_out": self.name(),
            "why": why,
        }
    }
}

/// Tells whether `free` is so little of `total` that creates will soon be refused.
pub(crate) fn is_nearly_used_up(free: u64, total: u64) -> bool {
    free <= total / 16
}

/// Tells whether `error` can mean that something ran out. Some drivers use it for a size too.
pub(crate) fn is_shortage_errno(error: Error) -> bool {
    [ENOMEM, EAGAIN, ENOSPC].contains(&error)
}

/// Tells whether `error` from an adapter's driver can mean that. bnxt_re, for one, returns `EIO`
/// for whatever its firmware refuses.
pub(crate) fn is_adapter_shortage_errno(error: Error) -> bool {
    ![EINVAL, EOPNOTSUPP].contains(&error)
}

/// What was observed around a refusal.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Evidence {
    /// Objects of this type that the run held.
    pub(crate) held: u64,
    /// Objects of this type that other consumers held.
    pub(crate) foreign: u64,
    /// The most that the device advertises.
    pub(crate) advertised: Option<u64>,
    /// Whether an object of the same sizes has been created.
    pub(crate) size_works: bool,
    /// Allocations of host memory that failed, if they were being watched.
    pub(crate) failed_allocations: Option<u64>,
    /// DMA mappings and allocations that failed, if they were being watched.
    pub(crate) failed_mappings: Option<u64>,
    /// Commands that the firmware refused, if that can be seen on this device.
    pub(crate) firmware_refusals: Option<u64>,
    /// Whether the errno could stand for a shortage of DMA mappings or of firmware resources.
    pub(crate) may_be_adapter_shortage: bool,
    /// Whether the create failed because the peer did not answer or could not be reached.
    pub(crate) unanswered: bool,
    /// The drift of ICM addresses that led up to a fall in capacity, if there was one.
    pub(crate) drift: Option<DriftSpan>,
    /// Whether the process was refused pinned memory because of its `RLIMIT_MEMLOCK`.
    pub(crate) over_locked_limit: bool,
    /// Whether the process's cgroup refused the charge for the object.
    pub(crate) over_cgroup_limit: bool,
    /// Whether a doorbell page or record was refused, as by mlx5's `ALLOC_UAR`.
    pub(crate) no_doorbell: bool,
    /// The doorbell pages that were unmapped at that moment, and that the driver did not use.
    pub(crate) unused_doorbell_pages: u16,
}

/// The counters of an [`Evidence`], which is too large to keep on the stack during a create.
pub(crate) struct FailureCounts {
    allocations: Option<u64>,
    mappings: Option<u64>,
    commands: Option<u64>,
}

impl FailureCounts {
    /// Those of an interval that has just begun.
    pub(crate) const NONE: Self = Self {
        allocations: Some(0),
        mappings: Some(0),
        commands: Some(0),
    };
}

impl Evidence {
    /// Returns the failures that the ledgers have counted.
    pub(crate) fn counts(&self) -> FailureCounts {
        FailureCounts {
            allocations: self.failed_allocations,
            mappings: self.failed_mappings,
            commands: self.firmware_refusals,
        }
    }

    /// Returns what the ledgers have seen since they had counted `before`.
    pub(crate) fn since(&self, before: &FailureCounts) -> Self {
        let since = |now: Option<u64>, then: Option<u64>| Some(now?.saturating_sub(then?));
        Self {
            failed_allocations: since(self.failed_allocations, before.allocations),
            failed_mappings: since(self.failed_mappings, before.mappings),
            firmware_refusals: since(self.firmware_refusals, before.commands),
            no_doorbell: self.no_doorbell,
            unused_doorbell_pages: self.unused_doorbell_pages,
            ..Self::default()
        }
    }

    /// Tells whether the driver refused a doorbell although it had room for more pages of them.
    ///
    /// Another thread can empty a page just after a rightful refusal, so one proves nothing.
    pub(crate) fn has_lost_doorbell_pages(&self) -> bool {
        self.unused_doorbell_pages > 1
    }

    /// Names a possible cause that no ledger was watching, if there is one.
    pub(crate) fn unwatched(&self) -> Option<&'static str> {
        if self.failed_allocations.is_none() {
            Some("what ran out cannot be told without the memory ledger")
        } else if self.may_be_adapter_shortage && self.firmware_refusals.is_none() {
            Some("what ran out cannot be told, since the firmware's refusals were not visible")
        } else if self.may_be_adapter_shortage && self.failed_mappings.is_none() {
            Some("what ran out cannot be told without the DMA ledger")
        } else {
            None
        }
    }

    /// Tells whether the device is far short of its advertised count, and nothing explains that.
    ///
    /// `others` is all the objects of other consumers, since one type can use up another's pool.
    pub(crate) fn is_far_short(&self, others: u64) -> bool {
        let existing = self.held.saturating_add(others);
        let is_short = self
            .advertised
            .is_some_and(|total| existing < total / FAR_SHORT);
        is_short && self.held > 0 && !self.unanswered && self.shortage() == Shortage::Unknown
    }

    /// Names what ran out.
    pub(crate) fn shortage(&self) -> Shortage {
        // Drivers use a few objects themselves without telling the core.
        let existing = self.held.saturating_add(self.foreign);
        let is_full = |max: u64| existing >= max - max / 128;
        // A failure that was seen outranks a cause that is only inferred.
        if self.over_cgroup_limit {
            Shortage::Cgroup
        } else if self.over_locked_limit {
            Shortage::LockedMemory
        } else if self.failed_allocations > Some(0) {
            Shortage::HostMemory
        } else if self.failed_mappings > Some(0) {
            Shortage::DmaMapping
        } else if self.has_lost_doorbell_pages() {
            Shortage::Addresses
        } else if self.no_doorbell && self.drift.is_none() {
            Shortage::DoorbellPages
        } else if self.advertised.is_some_and(is_full) {
            // On mlx5 it is the firmware that enforces the count.
            Shortage::Count
        } else if self.firmware_refusals > Some(0) {
            Shortage::Firmware
        } else if self.drift.is_some() {
            Shortage::Addresses
        } else if !self.size_works && !self.unanswered && self.unwatched().is_none() {
            Shortage::Size
        } else {
            Shortage::Unknown
        }
    }

    /// Says what ran out, for a person.
    pub(crate) fn explanation(&self) -> &'static str {
        match self.shortage() {
            Shortage::Addresses if self.failed_allocations.is_none() => {
                "ICM address space seems to have run out; memory was not watched"
            }
            Shortage::Size => "not even one was granted, so the sizes are probably past a limit",
            Shortage::Unknown if self.unanswered => {
                "a request got no answer or no connection, and nothing was seen to run out"
            }
            Shortage::Unknown => self
                .unwatched()
                .unwrap_or("a resource inside the driver ran out; it was not host memory"),
            shortage => shortage.explanation(),
        }
    }
}
