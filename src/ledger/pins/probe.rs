// SPDX-License-Identifier: GPL-2.0

//! Counts the user pages that followed code pins and unpins.
//!
//! A call can pin fewer pages than it was asked to, so pins go by their result. Unpins go by their
//! arguments, for which a cheaper hook will do.

use crate::{
    ledger::code::RdmaCode,
    trace::{
        Call, Context, EntryHandler, EntryHooks, Function, ReturnHandler, ReturnHooks, StackDepot,
    },
    util::{btf::Argument, error::DetailedError, hash_table::Table, text::Text},
};
use core::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed};
use kernel::{prelude::*, sync::Arc};

/// None of these calls another.
const PINS: &[Function] = &[
    Function(c"pin_user_pages_fast"),
    Function(c"pin_user_pages"),
    Function(c"pin_user_pages_remote"),
    Function(c"pin_user_pages_unlocked"),
];

const UNPIN_ONE: Function = Function(c"unpin_user_page");
const UNPIN_LIST: Function = Function(c"unpin_user_pages");
/// This may end by jumping to [`UNPIN_LIST`], which then seems to be called from the same site.
const UNPIN_DIRTY_LIST: Function = Function(c"unpin_user_pages_dirty_lock");
const UNPINS: [Function; 5] = [
    Function(c"unpin_user_page_range_dirty_lock"),
    UNPIN_ONE,
    UNPIN_LIST,
    UNPIN_DIRTY_LIST,
    Function(c"unpin_user_folio"),
];
/// The count of pages, in all of those but [`UNPIN_ONE`].
const NPAGES: Argument = Argument { index: 1, size: 8 };

/// The count is split into this many parts, so that threads seldom share a cache line.
const PART_BITS: u32 = 5;
const MAX_STACKS: usize = 64;
const MAX_DIRTY_LIST_SITES: usize = 256;

#[derive(Default)]
struct Part {
    pages: AtomicI64,
    _rest_of_cache_line: [u64; 7],
}

struct PinProbe {
    code: Arc<RdmaCode>,
    parts: KVec<Part>,
    /// The stable addresses from which [`UNPIN_DIRTY_LIST`] has been called.
    dirty_list_sites: Table<1>,
    takes_stacks: AtomicBool,
    stacks: StackDepot,
    /// The pages that each of those has pinned.
    stack_pages: KVec<AtomicU64>,
}

impl PinProbe {
    fn add(&self, pages: i64) {
        let hash = Context::current().id().wrapping_mul(0x9e37_79b9_7f4a_7c15);
        if let Some(part) = self.parts.get((hash >> (u64::BITS - PART_BITS)) as usize) {
            part.pages.fetch_add(pages, Relaxed);
        }
    }
}

impl ReturnHandler for Arc<PinProbe> {
    fn wants(&self, site: usize) -> bool {
        self.code.followed(site).is_some()
    }

    fn returned(&self, call: &Call<'_>) {
        if call.result <= 0 || !self.wants(call.site) {
            return;
        }
        self.add(call.result.into());
        if self.takes_stacks.load(Relaxed) {
            let stack = self.stacks.save(&self.code.stable_stack(call.site));
            if let Some(pages) = stack.and_then(|index| self.stack_pages.get(index)) {
                pages.fetch_add(call.result.unsigned_abs().into(), Relaxed);
            }
        }
    }
}

impl EntryHandler for PinProbe {
    fn entered(&self, call: &Call<'_>) {
        let Some(site) = self.code.followed(call.site) else {
            return;
        };
        let is_dirty_list_site = || self.dirty_list_sites.get(site as u64).is_some();
        if call.function == UNPIN_LIST && is_dirty_list_site() {
            return;
        }
        if call.function == UNPIN_DIRTY_LIST && !is_dirty_list_site() {
            self.dirty_list_sites.insert(site as u64, [0]);
        }
        if call.function == UNPIN_ONE {
            self.add(-1);
        } else if let Ok(pages) = i64::try_from(call.get(NPAGES)) {
            self.add(-pages);
        }
    }
}

/// The hooks, which count until this is dropped.
pub(super) struct PinHooks {
    pins: ReturnHooks<Arc<PinProbe>>,
    _unpins: EntryHooks<PinProbe>,
}

fn defaults<T: Default>(count: usize) -> Result<KVec<T>> {
    let mut list = KVec::with_capacity(count, GFP_KERNEL)?;
    for _ in 0..count {
        list.push(T::default(), GFP_KERNEL)?;
    }
    Ok(list)
}

impl PinHooks {
    /// Starts to count the calls from `code`.
    #[inline(never)]
    pub(super) fn attach(code: &Arc<RdmaCode>) -> Result<Self, DetailedError> {
        let probe = PinProbe {
            code: code.clone(),
            parts: defaults(1 << PART_BITS)?,
            dirty_list_sites: Table::new(MAX_DIRTY_LIST_SITES)?,
            takes_stacks: AtomicBool::new(false),
            stacks: StackDepot::new(MAX_STACKS)?,
            stack_pages: defaults(MAX_STACKS)?,
        };
        let probe = Arc::new(probe, GFP_KERNEL)?;
        Ok(Self {
            _unpins: EntryHooks::of_existing(UNPINS.into_iter(), probe.clone())?,
            pins: ReturnHooks::new(PINS, probe)?,
        })
    }

    /// Returns the pages that have been pinned, less those that have been unpinned.
    pub(super) fn pages(&self) -> i64 {
        let parts = self.pins.parts.iter().map(|part| part.pages.load(Relaxed));
        parts.fold(0, i64::wrapping_add)
    }

    /// Tells whether pins are seen now.
    pub(super) fn is_armed(&self) -> bool {
        self.pins.is_armed()
    }

    /// Tells whether a call may have been miscounted.
    pub(super) fn has_missed_calls(&self) -> bool {
        self.pins.missed() > 0 || self.pins.dirty_list_sites.lost() > 0
    }

    /// Starts or stops taking a stack at each pin, which is slow.
    pub(super) fn take_stacks(&self, is_on: bool) {
        self.pins.takes_stacks.store(is_on, Relaxed);
    }

    /// Returns the stack that has pinned most, and its share of all in percent, rounded down.
    pub(super) fn busiest_stack(&self) -> Result<(KVVec<Text>, u64)> {
        let probe = &*self.pins;
        let (mut busiest, mut most, mut total) = (None, 0, 0u64);
        for (index, pages) in probe.stack_pages.iter().enumerate() {
            let pages = pages.load(Relaxed);
            total = total.saturating_add(pages);
            if pages > most {
                (busiest, most) = (probe.stacks.get(index), pages);
            }
        }
        let stack = probe.code.map.symbols(&busiest.unwrap_or_default())?;
        let share = most.saturating_mul(100).checked_div(total);
        Ok((stack, share.unwrap_or(0)))
    }
}
