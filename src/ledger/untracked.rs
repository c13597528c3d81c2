// SPDX-License-Identifier: GPL-2.0

//! Counts the slab objects that modules allocate and free outside a tracker's table.
//!
//! This is what proves a ring of buffers: the run keeps new ones, and the module's other objects of
//! that size fall by as many. Frees alone would prove nothing, since another context may have
//! allocated what is freed just before.

use crate::{
    probe::{stack, SlabObject},
    table::Table,
};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use kernel::prelude::*;

/// Room for pairs of a call site and a size.
const SITES: usize = 1024;
/// Room for sizes.
const SIZES: usize = 64;

/// The counts for each call site and size.
pub(super) struct Untracked {
    /// The sizes that the run has freed without allocating them. No others are counted.
    sizes: Table<0>,
    has_sizes: AtomicBool,
    /// The site, the size, and its frees less its allocations in two's complement.
    sites: Table<3>,
}

impl Untracked {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            sizes: Table::new(SIZES)?,
            has_sizes: AtomicBool::new(false),
            sites: Table::new(SITES)?,
        })
    }

    /// Records an allocation from outside the run's scope.
    #[inline(always)]
    pub(super) fn allocated(&self, site: usize, size: u64) {
        if self.has_sizes.load(Relaxed) && stack::is_in_module(site) {
            self.count(site, size, -1);
        }
    }

    /// Records the free of an object that the run did not allocate.
    #[inline(always)]
    pub(super) fn freed(&self, object: SlabObject, is_in_scope: bool) {
        if !(is_in_scope || self.has_sizes.load(Relaxed)) || !stack::is_in_module(object.site) {
            return;
        }
        let size = object.size();
        if is_in_scope && self.sizes.get(size).is_none() {
            self.sizes.insert(size, []);
            self.has_sizes.store(true, Relaxed);
        }
        self.count(object.site, size, 1);
    }

    #[inline(never)]
    fn count(&self, site: usize, size: u64, frees: i64) {
        // Counts with gaps are of no use, and a full table is slow.
        if self.sizes.get(size).is_none() || self.sites.lost() > 0 {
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
        if self.sizes.get(size).is_none() || self.sites.lost() > 0 {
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
