// SPDX-License-Identifier: GPL-2.0

//! What is known of each driver that its devices do not advertise. Nothing here touches a device.
//!
//! A driver that has no file gets [`Driver::UNKNOWN`], which assumes what is safe on any hardware.

mod hfi1;
mod mlx4;
mod mlx5;
mod rxe;
mod siw;

/// The properties of a driver.
#[derive(Debug)]
pub(crate) struct Driver {
    /// Its `enum rdma_driver_id`. That is part of the kernel's ABI, and unlike the name of a
    /// module it is still there when the driver is built in.
    id: u32,
    /// Whether the CPU does the device's work. It then has no firmware for a misuse to damage, and
    /// reaches memory by CPU addresses.
    pub(crate) is_software: bool,
    /// Whether all that grows with the depth of a CQ, QP or SRQ is allocated by the page.
    ///
    /// If not, a deep queue may need more than the largest contiguous allocation, and the page
    /// allocator warns. mthca and hns page their rings, but `kmalloc` the arrays of `wr_id`s. This
    /// says nothing of MRs, whose page lists even rxe and siw `kmalloc`.
    pub(crate) pages_queues: bool,
}

const DRIVERS: [&Driver; 5] = [
    &hfi1::DRIVER,
    &mlx4::DRIVER,
    &mlx5::DRIVER,
    &rxe::DRIVER,
    &siw::DRIVER,
];

impl Driver {
    /// A driver of which nothing is known.
    pub(crate) const UNKNOWN: Self = Self {
        id: 0,
        is_software: false,
        pages_queues: false,
    };

    /// Returns the driver with this `enum rdma_driver_id`.
    pub(crate) fn with_id(id: u32) -> &'static Self {
        let known = DRIVERS.into_iter().find(|driver| driver.id == id);
        known.unwrap_or(&Self::UNKNOWN)
    }
}
