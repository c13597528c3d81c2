// SPDX-License-Identifier: GPL-2.0

//! What can be made to fail.

use crate::util::text::named;

named! {
    /// Something that a driver asks for, and may not get.
    Request {
        /// Host memory, from any allocator.
        Memory = "allocation",
        /// A DMA mapping, or memory that comes with one.
        Dma = "DMA mapping",
        /// A command to an adapter's firmware.
        Command = "firmware command",
    }
}
