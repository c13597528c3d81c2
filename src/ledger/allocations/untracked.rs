// SPDX-License-Identifier: GPL-2.0

//! Counts the slab objects and mappings that the RDMA stack makes and undoes outside a tracker's table.
//!
//! This is what proves a ring of buffers: the run keeps new ones, and the module's other objects of
//! that size fall by as many. Frees alone would prove nothing, since another context may have
//! allocated what is freed just before.

use crate::{
    trace::{
        code_map::{CodeMap, Role},
        stack,
    },
    util::{hash_table::Table, text::Text},
};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use kernel::{prelude::*, sync::Arc};

/// Room for pairs of a call site and a size.
const MAX_COUNTS: usize = 1024;
/// Puts the size above the bits in which the stable addresses of call sites differ.
const SIZE_SHIFT: u32 = 40;

/// The counts for each call site and size.
pub(crate) struct Untracked {
    /// The code whose call sites are counted. Those of other code cost only a look here.
    code: Arc<CodeMap>,
    is_started: AtomicBool,
    /// The site, the size, and its frees less its allocations in two's complement.
    counts: Table<3>,
}

/// The counts at one moment.
#[derive(Default)]
pub(super) struct NetFrees(KVVec<SiteCount>);

struct SiteCount {
    symbol: Text,
    size: u64,
    net_frees: i64,
}

impl Untracked {
    /// Prepares to count for the call sites in `code`.
    pub(super) fn new(code: Arc<CodeMap>) -> Result<Self> {
        Ok(Self {
            code,
            is_started: AtomicBool::new(false),
            counts: Table::new(MAX_COUNTS)?,
        })
    }

    /// Starts to count. What the run has set up by now, such as its CQ, is then not taken for growth.
    pub(super) fn start(&self) {
        self.is_started.store(true, Relaxed);
    }

    /// Records an allocation from outside the run's scope.
    #[inline(always)]
    pub(crate) fn allocated(&self, site: usize, size: u64) {
        if let Some(site) = self.counted(site) {
            self.count(site, size, -1);
        }
    }

    /// Records the free of an object that the run did not allocate.
    ///
    /// Nearly every free on the machine comes here, so `size` is called only if it is needed.
    #[inline(always)]
    pub(crate) fn freed(&self, site: usize, size: impl FnOnce() -> u64) {
        if let Some(site) = self.counted(site) {
            self.count(site, size(), 1);
        }
    }

    /// Like [`Self::freed`], on behalf of the followed code at the stable address `owner`.
    pub(crate) fn freed_by(&self, owner: usize, size: u64) {
        if self.is_started.load(Relaxed) {
            self.count(owner, size, 1);
        }
    }

    /// Returns the stable address of `site`, if it is counted.
    #[inline(always)]
    fn counted(&self, site: usize) -> Option<usize> {
        let place = self.code.place(site)?;
        (place.role != Role::Helper && self.is_started.load(Relaxed)).then_some(place.address)
    }

    #[inline(never)]
    fn count(&self, site: usize, size: u64, frees: i64) {
        // Counts with gaps are of no use, and a full table is slow.
        if self.counts.lost() > 0 {
            return;
        }
        let key = site as u64 ^ size << SIZE_SHIFT;
        match self.counts.get(key) {
            Some([_, _, count]) => drop(count.fetch_add(frees as u64, Relaxed)),
            None => self.counts.insert(key, [site as u64, size, frees as u64]),
        }
    }

    /// Returns the counts. If any were lost there are none, so that nothing is taken for a ring.
    pub(super) fn net_frees(&self) -> Result<NetFrees> {
        let mut counts = KVVec::new();
        if self.counts.lost() == 0 {
            self.counts.scan(|_, [site, size, net_frees]| {
                let count = SiteCount {
                    symbol: self.code.symbol(site as usize)?,
                    size,
                    net_frees: net_frees as i64,
                };
                Ok(counts.push(count, GFP_KERNEL)?)
            })?;
        }
        Ok(NetFrees(counts))
    }
}

impl NetFrees {
    /// Returns by how many the objects of `size` that `module` holds have fallen.
    pub(super) fn of(&self, module: &str, size: u64) -> u64 {
        let Self(counts) = self;
        let matching = counts
            .iter()
            .filter(|count| count.size == size && stack::module(&count.symbol) == Some(module));
        let net_frees = matching.fold(0i64, |sum, count| sum.saturating_add(count.net_frees));
        net_frees.max(0).unsigned_abs()
    }
}
