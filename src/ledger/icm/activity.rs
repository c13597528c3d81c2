// SPDX-License-Identifier: GPL-2.0

//! What the probes have seen a driver do, in terms that all drivers share.

use crate::{
    drivers::internals::icm::{CommandError, IcmEvent, IcmHooks},
    ledger::scope::Scope,
    trace::{
        stack::{self, Frames},
        Context, StackDepot,
    },
    util::page_map::PageMap,
};
use core::sync::atomic::{AtomicI32, AtomicU32, AtomicU64, Ordering::Relaxed};
use kernel::{prelude::*, sync::Arc};

/// Room for 16 GiB of ICM address space.
const MAX_BLOCKS: usize = 1 << 16;

/// Counts since the ledger was opened.
#[derive(Clone, Copy, Default)]
pub(super) struct Totals<T = u64> {
    /// Pages lent to the adapter.
    pub(super) mapped: T,
    /// Pages taken back.
    pub(super) unmapped: T,
    /// Pages at addresses that had never been mapped.
    pub(super) fresh: T,
    /// Maps at an address where no earlier map began.
    pub(super) addresses: T,
    /// Those of them that follow from round-robin object numbers.
    pub(super) numbered: T,
    /// Commands of the run that the firmware refused.
    pub(super) refusals: T,
    /// Requests for pages that the host had no memory for.
    pub(super) failed_page_requests: T,
}

impl<T> Totals<T> {
    fn combine<U>(&self, other: &Totals<U>, with: impl Fn(&T, &U) -> u64) -> Totals {
        Totals {
            mapped: with(&self.mapped, &other.mapped),
            unmapped: with(&self.unmapped, &other.unmapped),
            fresh: with(&self.fresh, &other.fresh),
            addresses: with(&self.addresses, &other.addresses),
            numbered: with(&self.numbered, &other.numbered),
            refusals: with(&self.refusals, &other.refusals),
            failed_page_requests: with(&self.failed_page_requests, &other.failed_page_requests),
        }
    }
}

impl Totals {
    pub(super) fn held(&self) -> i64 {
        self.mapped.wrapping_sub(self.unmapped) as i64
    }

    pub(super) fn since(&self, earlier: Self) -> Self {
        self.combine(&earlier, |now, then| now.saturating_sub(*then))
    }
}

/// The refusals of one command that releases an object or its ICM.
pub(super) struct ReleaseRefusals {
    pub(super) name: &'static str,
    opcode: u16,
    count: AtomicU64,
    /// The latest: a status, or a negative errno.
    answer: AtomicI32,
    stack: StackDepot,
}

impl ReleaseRefusals {
    pub(super) fn count(&self) -> u64 {
        self.count.load(Relaxed)
    }

    pub(super) fn answer(&self) -> CommandError {
        let answer = self.answer.load(Relaxed);
        u8::try_from(answer).map_or(CommandError::Errno(answer), CommandError::Status)
    }

    /// Returns the stack of the first refusal.
    pub(super) fn stack(&self) -> Option<Frames> {
        self.stack.get(0)
    }
}

/// The record of one device. It can be updated in any context, and takes no lock.
pub(super) struct IcmActivity {
    scope: Arc<Scope>,
    pages: PageMap,
    totals: Totals<AtomicU64>,
    releases: KVec<ReleaseRefusals>,
    /// The latest [`IcmEvent::NoDoorbell`] of the run, as one more than its pages, or 0.
    no_doorbell: AtomicU32,
    missed_calls: AtomicU64,
}

impl IcmActivity {
    /// Creates an empty record, which can take maps and unmaps if it `has_addresses`.
    pub(super) fn new(hooks: &IcmHooks, has_addresses: bool, scope: Arc<Scope>) -> Result<Self> {
        let mut releases = KVec::new();
        for &(opcode, name) in hooks.releases {
            let release = ReleaseRefusals {
                name,
                opcode,
                count: AtomicU64::new(0),
                answer: AtomicI32::new(0),
                stack: StackDepot::new(1)?,
            };
            releases.push(release, GFP_KERNEL)?;
        }
        Ok(Self {
            scope,
            pages: PageMap::new(if has_addresses { MAX_BLOCKS } else { 0 })?,
            totals: Totals::default(),
            releases,
            no_doorbell: AtomicU32::new(0),
            missed_calls: AtomicU64::new(0),
        })
    }

    /// Records `event`, of a call that returns to `site`. Returns `None` if there is no room.
    pub(super) fn record(&self, event: IcmEvent, site: usize) -> Option<()> {
        let totals = &self.totals;
        let add = |total: &AtomicU64, count: u64| {
            total.fetch_add(count, Relaxed);
        };
        match event {
            IcmEvent::Unrelated => (),
            IcmEvent::Mapped {
                address,
                pages,
                is_by_number,
            } => {
                let mapping = self.pages.map(address, pages)?;
                add(&totals.mapped, mapping.pages);
                add(&totals.fresh, mapping.fresh);
                if mapping.is_new_address {
                    add(&totals.numbered, is_by_number.into());
                    add(&totals.addresses, 1);
                }
            }
            IcmEvent::Unmapped { address, pages } => {
                add(&totals.unmapped, self.pages.unmap(address, pages)?);
            }
            IcmEvent::Given(pages) => add(&totals.mapped, pages),
            IcmEvent::Reclaimed(pages) => add(&totals.unmapped, pages),
            IcmEvent::OutOfMemory => add(&totals.failed_page_requests, 1),
            IcmEvent::NoDoorbell(pages) if self.scope.includes(Context::current()) => {
                self.no_doorbell.store(u32::from(pages) + 1, Relaxed);
            }
            IcmEvent::NoDoorbell(_) => (),
            IcmEvent::Refused(opcode, answer) => self.record_refusal(opcode, answer, site),
        }
        Some(())
    }

    /// Records that the firmware refused a command, unless another consumer issued that.
    fn record_refusal(&self, opcode: u16, answer: CommandError, site: usize) {
        if !self.scope.includes(Context::current()) {
            return;
        }
        // A refused create is no fault, but it explains why the device granted no more.
        let Some(release) = self
            .releases
            .iter()
            .find(|release| release.opcode == opcode)
        else {
            self.totals.refusals.fetch_add(1, Relaxed);
            return;
        };
        let answer = match answer {
            CommandError::Status(status) => status.into(),
            CommandError::Errno(errno) => errno,
        };
        release.answer.store(answer, Relaxed);
        if release.stack().is_none() {
            release.stack.save(&stack::capture(site));
        }
        release.count.fetch_add(1, Relaxed);
    }

    /// Returns the pages of the latest [`IcmEvent::NoDoorbell`] since the last call, if any.
    pub(super) fn take_doorbell_refusal(&self) -> Option<u16> {
        let pages = self.no_doorbell.swap(0, Relaxed).checked_sub(1)?;
        pages.try_into().ok()
    }

    /// Records that a call could not be accounted for.
    pub(super) fn record_miss(&self) {
        self.missed_calls.fetch_add(1, Relaxed);
    }

    /// Returns the counts. The refusals are those of commands that release nothing.
    pub(super) fn totals(&self) -> Totals {
        self.totals
            .combine(&self.totals, |total, _| total.load(Relaxed))
    }

    /// Returns how many commands of any kind were refused.
    pub(super) fn refused_commands(&self) -> u64 {
        let releases = self.releases.iter().map(ReleaseRefusals::count);
        releases.fold(self.totals().refusals, u64::saturating_add)
    }

    pub(super) fn refused_releases(&self) -> impl Iterator<Item = &ReleaseRefusals> {
        self.releases.iter().filter(|release| release.count() > 0)
    }

    pub(super) fn missed_calls(&self) -> u64 {
        self.missed_calls.load(Relaxed)
    }
}
