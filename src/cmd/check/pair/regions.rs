// SPDX-License-Identifier: GPL-2.0

//! The two MRs of a trial. Each is allocated when it is first needed.

use super::arena::{self, Arena, PAGE_BYTES};
use crate::{
    cmd::check::contract::{layout, Region},
    ib::{Cq, MappedMr, Mr, MrKeys, Pd},
};
use core::ops::Range;
use kernel::prelude::*;

/// The most pages in an MR.
const MAX_PAGES: u32 = (layout::BYTES / PAGE_BYTES) as u32;

pub(super) struct Regions<'a> {
    pd: &'a Pd<'a>,
    /// The send CQ of the QP that registers them.
    cq: &'a Cq<'a>,
    arena: &'a Arena<'a>,
    mrs: [Option<MappedMr<'a>>; 2],
    /// The latest keys of each. They are kept when the MR is freed, for requests that must fail.
    keys: [Option<MrKeys<'a>>; 2],
}

fn extent(region: Region) -> Range<usize> {
    match region {
        Region::Remote => layout::REMOTE,
        Region::Local => layout::LOCAL,
    }
}

/// Returns the address of the first byte of `region`.
pub(super) fn iova(region: Region) -> u64 {
    ((1 + region as u64) << 32) | (extent(region).start % PAGE_BYTES) as u64
}

impl<'a> Regions<'a> {
    #[inline(never)]
    pub(super) fn new(pd: &'a Pd<'a>, cq: &'a Cq<'a>, arena: &'a Arena<'a>) -> Result<KBox<Self>> {
        let regions = Self {
            pd,
            cq,
            arena,
            mrs: [None, None],
            keys: [None; 2],
        };
        Ok(KBox::new(regions, GFP_KERNEL)?)
    }

    /// Returns the MR, if it is allocated.
    pub(super) fn mr(&self, region: Region) -> Option<&MappedMr<'a>> {
        self.mrs[region as usize].as_ref()
    }

    #[inline(never)]
    fn allocate(&mut self, region: Region) -> Result<MrKeys<'a>> {
        let extent = extent(region);
        let pages = extent.start / PAGE_BYTES..extent.end.div_ceil(PAGE_BYTES);
        let spans = pages.map(|page| {
            let start = page * PAGE_BYTES;
            arena::span(start.max(extent.start)..(start + PAGE_BYTES).min(extent.end))
        });
        let mr = Mr::new(self.pd, MAX_PAGES)?;
        let buffer = &self.arena.buffer;
        let mr = MappedMr::new(mr, self.cq, buffer, spans, PAGE_BYTES as u32, iova(region))?;
        let keys = mr.keys();
        self.mrs[region as usize] = Some(mr);
        self.keys[region as usize] = Some(keys);
        Ok(keys)
    }

    /// Returns the latest keys, allocating the MR if it has never had any.
    pub(super) fn keys(&mut self, region: Region) -> Result<MrKeys<'a>> {
        self.keys[region as usize].map_or_else(|| self.allocate(region), Ok)
    }

    /// Tells whether `rkey` is the latest of `region`.
    pub(super) fn has_rkey(&self, region: Region, rkey: u32) -> bool {
        self.keys[region as usize].is_some_and(|keys| keys.rkey == rkey)
    }

    /// Gives the MR new keys for a registration. If it `is_invalid`, it is also mapped again.
    pub(super) fn prepare_registration(&mut self, region: Region, is_invalid: bool) -> Result {
        if self.mr(region).is_none() {
            self.allocate(region)?;
        }
        let mr = self.mrs[region as usize].as_mut().ok_or(EINVAL)?;
        if is_invalid {
            mr.remap()?;
        }
        mr.increment_keys();
        self.keys[region as usize] = Some(mr.keys());
        Ok(())
    }

    /// Deregisters the MR. Fails with `EBUSY` if a registration has not completed.
    pub(super) fn free(&mut self, region: Region) -> Result {
        // Later requests need keys that have been freed, even if none has used the MR yet.
        self.keys(region)?;
        if self.mr(region).is_some_and(MappedMr::is_busy) {
            return Err(EBUSY);
        }
        self.mrs[region as usize] = None;
        Ok(())
    }
}
