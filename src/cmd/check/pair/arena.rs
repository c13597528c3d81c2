// SPDX-License-Identifier: GPL-2.0

//! The memory of the trials, addressed by the offsets of [`layout`].
//!
//! The pages of the remote MR lie in reverse order, so a driver has to follow its page list.

use crate::{
    cmd::check::contract::layout,
    ib::{Buffer, Device, Span},
};
use core::ops::Range;
use kernel::prelude::*;

/// The size of an MR's pages. Every device has this one.
pub(super) const PAGE_BYTES: usize = 4096;

/// Memory that is mapped for a device.
pub(in crate::cmd::check) struct Arena<'a> {
    pub(super) buffer: Buffer<'a>,
}

/// Converts an offset of [`layout`] to one in the buffer.
fn buffer_offset(offset: usize) -> usize {
    const FIRST_REMOTE_PAGE: usize = layout::REMOTE.start / PAGE_BYTES;
    const LAST_PAGE: usize = layout::BYTES / PAGE_BYTES - 1;
    let page = offset / PAGE_BYTES;
    if !(FIRST_REMOTE_PAGE..=LAST_PAGE).contains(&page) {
        return offset;
    }
    (FIRST_REMOTE_PAGE + LAST_PAGE - page) * PAGE_BYTES + offset % PAGE_BYTES
}

/// Returns where `range` is in the buffer. Within the remote MR, it must not cross a page.
pub(super) fn span(range: Range<usize>) -> Span {
    Span {
        offset: buffer_offset(range.start),
        bytes: range.len() as u32,
    }
}

impl<'a> Arena<'a> {
    /// Allocates the memory in one chunk, so that no range takes more than one SGE.
    pub(in crate::cmd::check) fn new(device: &'a Device) -> Result<Self> {
        let buffer = Buffer::new(device, layout::BYTES, layout::BYTES as u32)?;
        Ok(Self { buffer })
    }

    /// Replaces the contents.
    pub(in crate::cmd::check) fn write(&self, source: &[u8]) -> Result {
        for (index, page) in source.chunks(PAGE_BYTES).enumerate() {
            self.buffer.write(buffer_offset(index * PAGE_BYTES), page)?;
        }
        Ok(())
    }

    /// Copies the contents to `target`.
    pub(in crate::cmd::check) fn read(&self, target: &mut [u8]) -> Result {
        for (index, page) in target.chunks_mut(PAGE_BYTES).enumerate() {
            self.buffer.read(buffer_offset(index * PAGE_BYTES), page)?;
        }
        Ok(())
    }
}
