// SPDX-License-Identifier: GPL-2.0

//! The names of the ledgers, and sets of them.

use crate::util::text::named;

named! {
    /// A ledger that `account=` can name.
    Account {
        /// Slab, vmalloc, page and per-CPU allocations.
        Memory = "memory",
        /// DMA allocations and mappings.
        Dma = "dma",
        /// Memory lent to the adapter, and commands that its firmware refuses.
        Icm = "icm",
        /// References on the device, its netdev and its driver.
        References = "references",
        /// The RDMA core's counts of objects.
        Restrack = "restrack",
        /// Kernel warnings and oopses.
        Warnings = "warnings",
        /// The numbers that the driver or its firmware gives to objects.
        Numbers = "numbers",
    }
}

/// A set of ledgers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Accounts(pub(crate) u64);

impl Accounts {
    /// Tells whether `account` is in the set.
    pub(crate) fn has(self, account: Account) -> bool {
        self.0 >> account as u32 & 1 == 1
    }

    /// Tells whether the set is `none`.
    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }
}
