// SPDX-License-Identifier: GPL-2.0

//! What a driver's devices do not advertise. `crate::drivers` has the values for each driver.

use super::Quirks;

/// The properties of a driver. Each has one meaning, so that any combination is valid.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Properties {
    /// Whether `rdma link delete` and `rdma link add` undo anything that a run does to the device.
    pub(crate) is_disposable: bool,
    /// Whether there is firmware, which has memory and limits that the host cannot see.
    pub(crate) has_firmware: bool,
    /// Whether the host's CPUs move the data, so that a run competes with the device for them.
    pub(crate) moves_data_on_cpu: bool,
    /// Whether the device reaches memory by CPU addresses, and so cannot be led into stray DMA by
    /// the CPU addresses of an inline request.
    pub(crate) uses_cpu_addresses: bool,
    /// Whether packets pass through the kernel's IP stack, which needs a route even to the port's
    /// own GID.
    pub(crate) uses_ip_stack: bool,
    /// Whether the ACK timeout is a kernel timer, and not one of the adapter.
    pub(crate) uses_kernel_timer: bool,
    /// Whether `rdma_connect()` blocks for as long as the TCP handshake takes.
    pub(crate) connect_blocks: bool,
    /// Whether connections need a pause between them, since each may load a subnet manager.
    pub(crate) needs_paced_connects: bool,
    /// Whether creates check the arguments that no kernel consumer gets wrong: sizes from 2 GiB up,
    /// the completion vector, flags for user processes, special QP types and missing CQs.
    pub(crate) validates_creates: bool,
    /// Whether an SGE of length 0 is empty. Some adapters take it for 2 GiB.
    pub(crate) accepts_empty_sges: bool,
    /// Whether `IB_WR_REG_MR` is safe on a UC QP. mlx5 would post half of a WQE.
    pub(crate) registers_on_uc: bool,
    /// Whether a QP can always move to SQD. Some adapters take that for an error.
    pub(crate) supports_sqd: bool,
    /// Whether all that grows with the depth of a CQ, QP or SRQ is allocated by the page.
    ///
    /// If not, a deep queue may need more than the largest contiguous allocation, and the page
    /// allocator warns. mthca and hns page their rings, but `kmalloc` the arrays of `wr_id`s. This
    /// says nothing of MRs, whose page lists even rxe and siw `kmalloc`.
    pub(crate) pages_queues: bool,
    /// How many allocations the memory ledger has to track for one object.
    pub(crate) allocations_per_object: u16,
    /// The departures from the verbs that runs allow for.
    pub(crate) quirks: Quirks,
}

impl Properties {
    /// What is safe to assume of any driver.
    pub(crate) const UNKNOWN: Self = Self {
        is_disposable: false,
        has_firmware: true,
        moves_data_on_cpu: false,
        uses_cpu_addresses: false,
        uses_ip_stack: false,
        uses_kernel_timer: false,
        connect_blocks: false,
        needs_paced_connects: true,
        validates_creates: false,
        accepts_empty_sges: false,
        registers_on_uc: false,
        supports_sqd: false,
        pages_queues: false,
        // An object can come with dozens of debugfs files.
        allocations_per_object: 192,
        quirks: Quirks::NONE,
    };
}

impl Default for Properties {
    fn default() -> Self {
        Self::UNKNOWN
    }
}
