// SPDX-License-Identifier: GPL-2.0

//! How many objects of each sort are in use, who holds them, and what those processes have pinned.

use crate::{
    drivers::Internals,
    ib::{types::Object, Device, Resource},
    ledger::{
        analysis::shortage::{is_nearly_used_up, Shortage},
        census::{Census, HeldType, Holder},
        free_numbers,
    },
    report::{record, Finding, Kind, Record, Run, Value},
    run::Worker,
    sys::{layout::Layouts, LockedMemory},
    util::{
        error::DetailedError,
        text::{display, size, text, Named, Text},
    },
};
use kernel::prelude::*;

/// The rows of the table of holders, and of that of pinned memory.
const LISTED: usize = 32;

/// The doorbell pages of an adapter, of which each context takes one.
#[derive(Clone, Copy)]
pub(super) struct UarPages {
    total: u64,
    free: u64,
}

/// Counts those of `device`, if it is the driver that hands them out.
#[inline(never)]
pub(super) fn uar_pages(
    device: &Device,
    layouts: &Layouts,
) -> Result<Option<UarPages>, DetailedError> {
    let internals = Internals::of(device);
    let queues = internals.queues.as_ref();
    let Some((hops, layout)) = queues.and_then(|queues| queues.doorbell_allocator) else {
        return Ok(None);
    };
    let allocator = layout.locate(hops, &internals.locate(device, layouts)?)?;
    let (total, taken) = allocator.capacity().zip(allocator.taken()).ok_or(EFAULT)?;
    let free = total.saturating_sub(taken.unsigned_abs());
    Ok(Some(UarPages { total, free }))
}

/// The objects of one sort.
struct Usage {
    name: &'static str,
    /// Names what runs out, in a sentence.
    noun: &'static str,
    held_type: HeldType,
    advertised: Option<u64>,
    /// Those that consumers hold, if they can be counted.
    in_use: Option<u64>,
    free: Option<u64>,
}

impl Usage {
    fn read(device: &Device, object: Object, census: Option<&Census>) -> Option<Self> {
        let held_type = HeldType::of(object)?;
        let advertised = device.max_count(object);
        // The driver's own allocator also shows the numbers that it has lost.
        let numbers = free_numbers(device, object);
        let counted = match Resource::of(object) {
            Some(resource) => Some(device.count(resource).into()),
            None => advertised
                .zip(numbers)
                .map(|(total, free)| total.saturating_sub(free)),
        };
        let unheld = advertised
            .zip(counted)
            .map(|(total, held)| total.saturating_sub(held));
        // The AHs of a census are a difference of two counts, which a busy consumer can upset.
        let estimate = || Some(census?.total(held_type));
        Some(Self {
            name: object.name(),
            noun: object.noun(),
            held_type,
            advertised,
            in_use: counted.or_else(estimate),
            free: unheld.map(|free| free.min(numbers.unwrap_or(free))),
        })
    }

    fn of_contexts(pages: UarPages, census: Option<&Census>) -> Self {
        Self {
            name: HeldType::Context.name(),
            noun: "UAR page",
            held_type: HeldType::Context,
            advertised: Some(pages.total),
            in_use: census.map(|census| census.total(HeldType::Context)),
            free: Some(pages.free),
        }
    }

    fn largest_holder<'a>(&self, census: Option<&'a Census>) -> Option<&'a Holder> {
        census?.largest(Some(self.held_type)).next()
    }

    fn describe(&self, census: Option<&Census>) -> Result<Record> {
        let holder = self.largest_holder(census);
        record! {
            "object": self.name,
            "advertised": self.advertised,
            "in_use": self.in_use,
            "free": self.free,
            "largest_holder": holder.map(|holder| Text::of(holder.owner.name())),
            "holds": holder.map(|holder| holder.count(Some(self.held_type))),
        }
    }

    /// Records a finding if few are left.
    fn judge(&self, census: Option<&Census>, run: &mut Run) -> Result {
        let counts = self.advertised.zip(self.free);
        let Some((total, free)) = counts.filter(|&(total, free)| is_nearly_used_up(free, total))
        else {
            return Ok(());
        };
        let in_use = self.in_use.unwrap_or(0);
        let (cause, lost) = match self.held_type {
            // The driver and its Ethernet half rightly take pages without a context.
            HeldType::Context => (Shortage::DoorbellPages, 0),
            _ => (
                Shortage::Count,
                total.saturating_sub(free).saturating_sub(in_use),
            ),
        };
        let holder = self.largest_holder(census).filter(|_| lost <= in_use);
        let blame = display(|f| match census {
            _ if lost > in_use => write!(
                f,
                "; consumers hold only {in_use}, so the driver has lost the rest"
            ),
            Some(census) => write!(f, "; {}", census.name_largest(Some(self.held_type))),
            None => Ok(()),
        });
        let noun = self.noun;
        let summary = text!("only {free} of the device's {total} {noun}s are free{blame}")?;
        let mut facts = holder.map_or(Ok(Record::default()), Holder::identify)?;
        facts.set("cause", cause.name())?;
        facts.set("object", self.name)?;
        facts.set("advertised", total)?;
        facts.set("in_use", in_use)?;
        facts.set("free", free)?;
        run.find(Finding::new(Kind::Capacity, summary)?.with_facts(facts))
    }
}

/// Reports the counts of `device`, and their holders if there is a `census`.
#[inline(never)]
pub(super) fn report(
    worker: &Worker<'_>,
    device: &Device,
    census: Option<&Census>,
    uars: Option<UarPages>,
) -> Result {
    let mut usages = KVec::new();
    if let Some(pages) = uars {
        usages.push(Usage::of_contexts(pages, census), GFP_KERNEL)?;
    }
    for object in Object::All
        .expand()
        .filter(|&object| object != Object::Conn)
    {
        worker.check_stop()?;
        if let Some(usage) = worker.outside_verbs(|| Usage::read(device, object, census)) {
            usages.push(usage, GFP_KERNEL)?;
        }
    }
    let run = &mut *worker.job().run.lock();
    let rows = usages.iter().map(|usage| usage.describe(census));
    run.facts.set("objects", Value::list(rows))?;
    usages
        .iter()
        .try_for_each(|usage| usage.judge(census, run))?;
    let Some(census) = census else {
        return Ok(());
    };

    let rows = census.largest(None).take(LISTED).map(Holder::describe);
    run.facts.set("holders", Value::list(rows))?;
    let count = census.holders().len();
    if count > LISTED {
        run.note(format_args!(
            "the {LISTED} largest of {count} holders are listed"
        ))?;
    }
    if census.is_partial {
        run.mark_inconclusive("there are too many objects or holders to look at them all")?;
    }
    report_pinned(census, run)
}

/// Lists the processes that have pinned most, and records a finding for each that is at its limit.
#[inline(never)]
fn report_pinned(census: &Census, run: &mut Run) -> Result {
    let mut processes = KVVec::new();
    let mut findings = 0;
    for holder in census.holders() {
        let Some(memory) = holder.owner.pid.and_then(LockedMemory::of) else {
            continue;
        };
        processes.push((holder, memory), GFP_KERNEL)?;
        let pinned = memory.pinned;
        let is_near = |&limit: &u64| is_nearly_used_up(limit.saturating_sub(pinned), limit);
        match memory.limit.filter(is_near).filter(|_| pinned > 0) {
            None => (),
            Some(_) if findings == LISTED => run.count_unlisted(1),
            Some(limit) => {
                findings += 1;
                run.find(pinned_finding(holder, pinned, limit)?)?;
            }
        }
    }

    let mut rows = KVVec::new();
    while rows.len() < LISTED {
        let pinned = processes.iter().map(|(_, memory)| memory.pinned);
        let largest = pinned.zip(0..).max();
        let Some((holder, memory)) = largest.and_then(|(_, index)| processes.remove(index).ok())
        else {
            break;
        };
        let mut row = holder.identify()?;
        row.set("pinned_bytes", memory.pinned)?;
        row.set("limit_bytes", memory.limit)?;
        rows.push(row, GFP_KERNEL)?;
    }
    run.facts.set("pinned", Value::list(rows))
}

fn pinned_finding(holder: &Holder, pinned: u64, limit: u64) -> Result<Finding> {
    let summary = text!(
        "{} has pinned {} of the {} that its limit of locked memory allows; raise ulimit -l",
        holder.owner,
        size(pinned),
        size(limit)
    )?;
    let mut facts = holder.identify()?;
    facts.set("cause", Shortage::LockedMemory.name())?;
    facts.set("pinned_bytes", pinned)?;
    facts.set("limit_bytes", limit)?;
    Ok(Finding::new(Kind::Capacity, summary)?.with_facts(facts))
}
