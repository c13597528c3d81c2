// SPDX-License-Identifier: GPL-2.0

//! How far a CQ is filled and whether it is armed, read from host memory alone.
//!
//! No lock is taken and no firmware command is sent, so this is safe in any context. The ring may
//! move or be freed meanwhile, which gives a wrong reading or none, and never a fault.

use crate::{
    sys::layout::{Address, PAGE_SIZE},
    util::{
        btf::{Member, Types},
        error::DetailedError,
        text::{named, text},
    },
};
use kernel::prelude::*;

/// The most scatterlist entries that are searched for one byte of a process's ring.
const MAX_SEGMENTS: u64 = 1024;
/// The flags in `scatterlist.page_link`.
const SG_CHAIN: u64 = 1;
const SG_FLAGS: u64 = 3;
/// The indices in a doorbell record of mlx4 or mlx5 have 24 bits.
const INDEX_MASK: u32 = 0xff_ffff;

named! {
    /// Which completion will raise an event.
    Armed {
        /// None.
        No = "no",
        /// The next that is solicited or has failed.
        Solicited = "solicited",
        /// The next.
        Yes = "yes",
    }
}

/// A CQ's ring at one moment. The indices wrap where the driver's own do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct CqState {
    /// Where the next completion will be written.
    pub(crate) producer: u32,
    /// Where the next will be polled.
    pub(crate) consumer: u32,
    /// The completions between the two.
    pub(crate) pending: u32,
    /// Absent if that cannot be told.
    pub(crate) armed: Option<Armed>,
}

/// The CQ to read.
#[derive(Clone, Copy)]
pub(crate) struct DriverCq {
    /// The driver's own structure.
    pub(crate) address: Address,
    /// Its `ib_cq.cqe`.
    pub(crate) size: u32,
    /// Whether a process polls it.
    pub(crate) is_user: bool,
    /// Whether it is known to have overrun.
    pub(crate) has_overrun: bool,
}

/// Reads the CQs of one driver.
pub(crate) trait CqDecoder: Send + Sync {
    /// Returns the state of `cq`, if it can be read.
    fn state(&self, cq: DriverCq) -> Option<CqState>;
}

/// Counts the entries of a ring of `entries` for which `is_filled` holds. They must come first.
pub(crate) fn count_filled(entries: u32, is_filled: impl Fn(u32) -> Option<bool>) -> Option<u32> {
    // Most CQs are empty.
    if !is_filled(0)? {
        return Some(0);
    }
    let (mut low, mut high) = (1, entries);
    while low < high {
        let middle = low + (high - low) / 2;
        if is_filled(middle)? {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    Some(low)
}

/// An array that has an element for each page of a kernel consumer's ring.
pub(crate) struct PageList {
    list: Member,
    element_size: u64,
    buffer: Member,
}

impl PageList {
    /// Finds the pointer at `path` to structures of type `element`.
    pub(crate) fn new(types: &Types<'_>, path: &str, element: &str) -> Result<Self, DetailedError> {
        Ok(Self {
            list: types.pointer(path, element)?,
            element_size: types.structure(element, element)?.size,
            buffer: types.any_pointer(&text!("{element}.buf")?)?,
        })
    }

    /// Finds the byte at `offset` in the ring of the driver's CQ at `cq`.
    pub(crate) fn locate(&self, cq: Address, offset: u64) -> Option<Address> {
        let index = offset / PAGE_SIZE;
        let element = cq.follow(self.list)?.plus(index * self.element_size);
        Some(element.follow(self.buffer)?.plus(offset % PAGE_SIZE))
    }
}

/// The pages of a process that an `ib_umem` has pinned.
pub(crate) struct Umem {
    address: Member,
    list: Member,
    /// A dma-buf, which need not be in host memory, has none of these.
    segments: Member,
    segment_size: u64,
    page_link: Member,
    length: Member,
}

impl Umem {
    pub(crate) fn new(types: &Types<'_>) -> Result<Self, DetailedError> {
        Ok(Self {
            address: types.number("ib_umem.address")?,
            list: types.pointer("ib_umem.sgt_append.sgt.sgl", "scatterlist")?,
            segments: types.number("ib_umem.sgt_append.sgt.orig_nents")?,
            segment_size: types.structure("scatterlist", "scatterlist")?.size,
            page_link: types.number("scatterlist.page_link")?,
            length: types.number("scatterlist.length")?,
        })
    }

    /// Finds the byte at `offset` in the `ib_umem` at `umem`.
    pub(crate) fn locate(&self, umem: Address, offset: u64) -> Option<Address> {
        // The segments are of whole pages.
        let mut rest = offset.checked_add(umem.number(self.address)? % PAGE_SIZE)?;
        let mut segment = umem.follow(self.list)?;
        for _ in 0..umem.number(self.segments)?.min(MAX_SEGMENTS) {
            let link = segment.number(self.page_link)?;
            if link & SG_CHAIN != 0 {
                segment = Address(link & !SG_FLAGS);
            }
            match rest.checked_sub(segment.number(self.length)?) {
                Some(beyond) => rest = beyond,
                None => return Address(segment.number(self.page_link)? & !SG_FLAGS).in_pages(rest),
            }
            segment = segment.plus(self.segment_size);
        }
        None
    }
}

/// Where mlx4 and mlx5 keep a CQ's doorbell record.
pub(crate) struct DoorbellLayout {
    kernel: Member,
    user_page: Member,
    page_umem: Member,
    dma: Member,
    events: Member,
}

/// What a consumer has last told an mlx4 or mlx5 adapter.
pub(crate) struct DoorbellRecord {
    /// Its index.
    pub(crate) consumer: u32,
    /// Its last request for an event.
    pub(crate) arm: u32,
    /// Whether no event has come since that request.
    pub(crate) is_current: bool,
}

impl DoorbellLayout {
    /// Finds the record of `driver`, which is `mlx4` or `mlx5`.
    pub(crate) fn new(types: &Types<'_>, driver: &str) -> Result<Self, DetailedError> {
        let page = text!("{driver}_ib_user_db_page")?;
        Ok(Self {
            kernel: types.any_pointer(&text!("{driver}_ib_cq.db.db")?)?,
            user_page: types.pointer(&text!("{driver}_ib_cq.db.u.user_page")?, &page)?,
            page_umem: types.pointer(&text!("{page}.umem")?, "ib_umem")?,
            dma: types.number(&text!("{driver}_ib_cq.db.dma")?)?,
            events: types.number(&text!("{driver}_ib_cq.mcq.arm_sn")?)?,
        })
    }

    /// Reads the record of `cq`.
    pub(crate) fn read(&self, cq: DriverCq, umem: &Umem) -> Option<DoorbellRecord> {
        let record = if cq.is_user {
            let page = cq.address.follow(self.user_page)?.follow(self.page_umem)?;
            umem.locate(page, cq.address.number(self.dma)? % PAGE_SIZE)?
        } else {
            cq.address.follow(self.kernel)?
        };
        let arm = u32::from_be_bytes(record.plus(4).bytes()?);
        Some(DoorbellRecord {
            consumer: u32::from_be_bytes(record.bytes()?) & INDEX_MASK,
            arm,
            // A request has two bits of the count of events. The driver counts those of a process's
            // CQ too.
            is_current: u64::from(arm >> 28 & 3) == cq.address.number(self.events)? & 3,
        })
    }
}

impl DoorbellRecord {
    /// Returns the state of a CQ that has this record.
    pub(crate) fn state(&self, pending: u32, armed: Option<Armed>) -> CqState {
        CqState {
            producer: self.consumer.wrapping_add(pending) & INDEX_MASK,
            consumer: self.consumer,
            pending,
            armed,
        }
    }
}
