// SPDX-License-Identifier: GPL-2.0

//! Counts the slab objects that the RDMA stack allocates and frees outside a tracker's table.
//!
//! This is what proves a ring of buffers: the run keeps new ones, and the module's other objects of
//! that size fall by as many. Frees alone would prove nothing, since another context may have
//! allocated what is freed just before.

use crate::{
    ib::Device,
    trace::{stack, SlabObject},
    util::hash_table::Table,
};
use core::{
    ops::Range,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};
use kernel::prelude::*;

/// Room for pairs of a call site and a size.
const SITES: usize = 1024;

/// The counts for each call site and size.
pub(super) struct Untracked {
    /// The call sites that are counted. Those of other code cost only a look here.
    code: [Range<usize>; 2],
    is_started: AtomicBool,
    /// The site, the size, and its frees less its allocations in two's complement.
    sites: Table<3>,
}

impl Untracked {
    /// Prepares to count for the RDMA core and the driver of `device`.
    pub(super) fn new(device: &Device) -> Result<Self> {
        Ok(Self {
            code: device.code(),
            is_started: AtomicBool::new(false),
            sites: Table::new(SITES)?,
        })
    }

    /// Starts to count. What the run has set up by now, such as its CQ, is then not taken for growth.
    pub(super) fn start(&self) {
        self.is_started.store(true, Relaxed);
    }

    #[inline(always)]
    fn is_counted(&self, site: usize) -> bool {
        self.code.iter().any(|range| range.contains(&site)) && self.is_started.load(Relaxed)
    }

    /// Records an allocation from outside the run's scope.
    #[inline(always)]
    pub(super) fn allocated(&self, site: usize, size: u64) {
        if self.is_counted(site) {
            self.count(site, size, -1);
        }
    }

    /// Records the free of an object that the run did not allocate.
    #[inline(always)]
    pub(super) fn freed(&self, object: SlabObject) {
        if self.is_counted(object.site) {
            self.count(object.site, object.size(), 1);
        }
    }

    #[inline(never)]
    fn count(&self, site: usize, size: u64, frees: i64) {
        // Counts with gaps are of no use, and a full table is slow.
        if self.sites.lost() > 0 {
            return;
        }
        let key = site as u64 ^ size << 40;
        match self.sites.get(key) {
            Some([_, _, count]) => drop(count.fetch_add(frees as u64, Relaxed)),
            None => self.sites.insert(key, [site as u64, size, frees as u64]),
        }
    }

    /// Returns by how many the objects of `size` that `module` holds have fallen.
    pub(super) fn fall(&self, module: &str, size: u64) -> Result<u64> {
        if self.sites.lost() > 0 {
            return Ok(0);
        }
        let mut frees = 0i64;
        self.sites.scan(|_, [site, site_size, count]| {
            if site_size == size && stack::module(&stack::symbol(site as usize)?) == Some(module) {
                frees = frees.saturating_add(count as i64);
            }
            Ok(())
        })?;
        Ok(frees.max(0).unsigned_abs())
    }
}
