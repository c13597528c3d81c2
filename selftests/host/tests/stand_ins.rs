// SPDX-License-Identifier: GPL-2.0

//! Stand-ins for the kernel's memory, sysfs and a device, so that `drivers` builds on the host.

use crate::sys::layout::XArrayLayout;
use kernel::prelude::*;
use std::{cell::RefCell, fmt};

/// The address of the first byte of [`MEMORY`].
pub(crate) const MEMORY_START: u64 = 1 << 20;

thread_local! {
    /// All the memory that is mapped.
    pub(crate) static MEMORY: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

pub(crate) const XARRAY: XArrayLayout = XArrayLayout {
    head: 8,
    shift: 0,
    count: 2,
    array: 16,
    slots: 40,
    slot_count: 64,
};

pub(crate) fn copy_nofault(address: u64, to: &mut [u8]) -> bool {
    MEMORY.with_borrow(|memory| {
        let rest = address
            .checked_sub(MEMORY_START)
            .and_then(|offset| memory.get(offset as usize..));
        let from = rest.and_then(|rest| rest.get(..to.len()));
        from.map(|from| to.copy_from_slice(from)).is_some()
    })
}

pub(crate) const PAGE_SIZE: u64 = 4096;

/// Here a page stands for its own `struct page`.
pub(crate) fn page_address(first: u64, index: u64) -> Option<u64> {
    Some(first + index * PAGE_SIZE)
}

/// This machine has no BTF.
pub(crate) fn read_sysfs(_path: fmt::Arguments<'_>) -> Result<KVVec<u8>> {
    Err(ENOENT)
}

/// What identifies a device to `drivers`.
#[derive(Default)]
pub(crate) struct Device {
    pub(crate) driver_id: u32,
    pub(crate) module: &'static str,
    pub(crate) part: u32,
    pub(crate) is_pci_function: bool,
}

impl Device {
    pub(crate) fn driver_id(&self) -> u32 {
        self.driver_id
    }

    pub(crate) fn has_driver(&self, module: &str) -> bool {
        self.module == module
    }

    pub(crate) fn vendor_part_id(&self) -> u32 {
        self.part
    }

    pub(crate) fn is_pci_function(&self) -> bool {
        self.is_pci_function
    }

    pub(crate) fn as_ptr(&self) -> *const Self {
        self
    }

    pub(crate) fn read_mlx5_register<const N: usize>(&self, _id: u16) -> Result<[u8; N]> {
        Err(EOPNOTSUPP)
    }
}
