// SPDX-License-Identifier: GPL-2.0

//! The memory of the trials, by the offsets of [`layout`].
//!
//! The pages of the remote MR lie in reverse order, so a driver has to follow its page list.

use crate::{
    cmd::check::contract::layout,
    ib::{Buffer, Pd},
};
use core::ops::Range;
use kernel::prelude::*;

/// The size of an MR's pages. Every device has this one.
pub(super) const PAGE: usize = 4096;

/// Memory that is mapped for a device.
pub(crate) struct Arena<'a>(Buffer<'a>);

fn place(offset: usize) -> usize {
    let first = layout::REMOTE.start / PAGE;
    match offset / PAGE {
        page if page < first => offset,
        page => (layout::BYTES / PAGE - 1 + first)
            .wrapping_sub(page)
            .wrapping_mul(PAGE)
            .wrapping_add(offset % PAGE),
    }
}

impl<'a> Arena<'a> {
    /// Allocates the memory in one piece.
    pub(crate) fn new(pd: &'a Pd<'a>) -> Result<Self> {
        Buffer::new(pd, layout::BYTES, layout::BYTES as u32).map(Self)
    }

    /// Replaces the contents.
    pub(crate) fn write(&self, bytes: &[u8]) -> Result {
        let mut pages = bytes.chunks(PAGE).enumerate();
        pages.try_for_each(|(index, page)| self.0.write(place(index * PAGE), page))
    }

    /// Copies the contents to `bytes`.
    pub(crate) fn read(&self, bytes: &mut [u8]) -> Result {
        let mut pages = bytes.chunks_mut(PAGE).enumerate();
        pages.try_for_each(|(index, page)| self.0.read(place(index * PAGE), page))
    }

    /// Returns the CPU address and the bus address of `range`, and fails if it is not ours.
    ///
    /// Within the remote MR, it must not cross a page.
    pub(super) fn locate(&self, range: &Range<usize>) -> Result<(*mut u8, u64)> {
        let mut found = Err(ERANGE);
        self.0.parts(
            place(range.start),
            range.len().max(1),
            |memory, address, _| {
                found = Ok((memory, address));
                Ok(())
            },
        )?;
        found
    }
}
