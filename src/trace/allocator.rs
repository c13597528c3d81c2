// SPDX-License-Identifier: GPL-2.0

//! The kernel's allocators.

use crate::util::text::named;

named! {
    /// Where an allocation comes from.
    Allocator {
        /// `kmalloc` and slab caches.
        Slab = "slab",
        /// The page allocator.
        Pages = "pages",
        /// `vmalloc`, and other mappings in its range.
        Vmalloc = "vmalloc",
        /// Per-CPU variables.
        PerCpu = "percpu",
        /// `dma_alloc_coherent` and its relatives.
        DmaBuffer = "dma-buffer",
        /// Streaming DMA mappings.
        DmaMapping = "dma-mapping",
    }
}
