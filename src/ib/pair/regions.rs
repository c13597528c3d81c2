// SPDX-License-Identifier: GPL-2.0

//! The two MRs of a trial.

use super::arena::{Arena, PAGE};
use crate::{
    cmd::check::contract::{layout, Region},
    ib::{Mr, Pd},
    sys::c,
};
use core::{
    cell::{Cell, RefCell},
    ops::Range,
    ptr::null_mut,
};
use kernel::{error::to_result, prelude::*};

/// The most pages in an MR.
const PAGES: usize = layout::BYTES / PAGE;

#[derive(Default)]
struct Slot<'a> {
    mr: RefCell<Option<Mr<'a>>>,
    /// The key of its latest registration.
    key: Cell<u32>,
    /// The request that registers it, until that has completed. A driver may keep a pointer.
    pending: Cell<Option<usize>>,
}

/// Must outlive the QP that registers them.
pub(super) struct Regions<'a> {
    pd: &'a Pd<'a>,
    arena: &'a Arena<'a>,
    slots: [Slot<'a>; 2],
}

fn extent(region: Region) -> Range<usize> {
    match region {
        Region::Remote => layout::REMOTE,
        Region::Local => layout::LOCAL,
    }
}

/// Returns the address by which `region` knows its first byte.
pub(super) fn iova(region: Region) -> u64 {
    (1 + region as u64) << 32 | (extent(region).start % PAGE) as u64
}

/// Returns the key that is `steps` registrations after `key`.
pub(super) fn later(key: u32, steps: i8) -> u32 {
    key & !0xff | u32::from((key as u8).wrapping_add_signed(steps))
}

impl<'a> Regions<'a> {
    pub(super) fn new(pd: &'a Pd<'a>, arena: &'a Arena<'a>) -> Self {
        Self {
            pd,
            arena,
            slots: Default::default(),
        }
    }

    fn slot(&self, region: Region) -> &Slot<'a> {
        &self.slots[region as usize]
    }

    /// Allocates the MR if it has never been, and returns its latest key.
    pub(super) fn key(&self, region: Region) -> Result<u32> {
        let slot = self.slot(region);
        if slot.key.get() == 0 {
            self.allocate(region)?;
        }
        Ok(slot.key.get())
    }

    fn allocate(&self, region: Region) -> Result<*mut c::ib_mr> {
        let slot = self.slot(region);
        let mut mr = slot.mr.try_borrow_mut().map_err(|_| EBUSY)?;
        if let Some(mr) = &*mr {
            return Ok(mr.raw.0);
        }
        let raw = mr.insert(Mr::new(self.pd, PAGES as u32)?).raw.0;
        // SAFETY: The MR is valid, and nothing else uses it yet.
        slot.key.set(unsafe { (*raw).rkey });
        self.map(region, raw).map(|()| raw)
    }

    #[inline(never)]
    fn map(&self, region: Region, mr: *mut c::ib_mr) -> Result {
        let extent = extent(region);
        let pages = extent.start / PAGE..extent.end.div_ceil(PAGE);
        let (count, mut list) = (pages.len(), [c::scatterlist::default(); PAGES]);
        for (entry, page) in list.iter_mut().zip(pages) {
            let part = (page * PAGE).max(extent.start)..((page + 1) * PAGE).min(extent.end);
            let (memory, address) = self.arena.locate(&part)?;
            // SAFETY: The entry may be written, and the memory is valid and mapped.
            unsafe {
                c::rdmastress_sg_set(
                    entry,
                    memory.cast(),
                    address,
                    part.len() as u32,
                    part.end == extent.end,
                )
            };
        }
        // SAFETY: The MR is ours and not registered, and the list describes mapped memory.
        let mapped = unsafe {
            let mapped = c::ib_map_mr_sg(
                mr,
                list.as_mut_ptr(),
                count as c_int,
                null_mut(),
                PAGE as u32,
            );
            (*mr).iova = iova(region);
            mapped
        };
        to_result(mapped)?;
        (mapped as usize == count).then_some(()).ok_or(EMSGSIZE)
    }

    /// Returns the MR and a new key, for request `id` to register. `is_idle` maps it again first.
    pub(super) fn prepare(
        &self,
        region: Region,
        id: usize,
        is_idle: bool,
    ) -> Result<(*mut c::ib_mr, u32)> {
        let (slot, mr) = (self.slot(region), self.allocate(region)?);
        if slot.pending.replace(Some(id)).is_none() && is_idle {
            self.map(region, mr)?;
        }
        let key = later(slot.key.get(), 1);
        slot.key.set(key);
        // SAFETY: The MR is ours. This is what `ib_update_fast_reg_key` does.
        unsafe { ((*mr).lkey, (*mr).rkey) = (key, key) };
        Ok((mr, key))
    }

    /// Notes that request `id` has completed.
    pub(super) fn completed(&self, id: usize) {
        let slots = self.slots.iter().filter(|it| it.pending.get() == Some(id));
        slots.for_each(|slot| slot.pending.set(None));
    }

    pub(super) fn free(&self, region: Region) -> Result {
        let slot = self.slot(region);
        slot.pending.get().map_or(Ok(()), |_| Err(EBUSY))?;
        self.key(region)?;
        *slot.mr.try_borrow_mut().map_err(|_| EBUSY)? = None;
        Ok(())
    }
}
