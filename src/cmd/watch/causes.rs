// SPDX-License-Identifier: GPL-2.0

//! Explains the refusals that the hooks have caught, and decides which of them are findings.
//!
//! Libraries probe for features and limits, and caches make room when they are refused. So a refusal
//! is a finding only if something ran out, and its owner has not been granted that verb since.
//! If only the errno says that something ran out, the watch cannot tell.

use super::refusals::{Refusal, RefusalSlot, Refusals, MAX_SORTS, PINS};
use crate::{
    ib::{Device, Resource},
    ledger::{
        analysis::shortage::{is_shortage_errno, Evidence, Shortage},
        census::{Census, HeldType},
    },
    report::{record, Finding, Kind, Record, Run, Value},
    run::Worker,
    sys::{compat::EOPNOTSUPP, log, MILLISECOND, SECOND},
    trace::ReturnHooks,
    util::{
        error::DetailedError,
        text::{display, errno, joined, size, text, Named, Text},
    },
};
use core::{fmt::Display, sync::atomic::Ordering::Relaxed};
use kernel::{prelude::*, sync::Arc};

/// How long an owner that has recovered before gets to do so again.
const RETRY_TIME: u64 = SECOND;

/// What was learnt just after the first refusal of a sort.
struct Explanation {
    cause: Shortage,
    /// Whether something ran out.
    is_shortage: bool,
    summary: Text,
    /// The facts about the holders, if something ran out.
    holders: Record,
}

/// The refusals of one watch.
pub(super) struct RefusedVerbs {
    hooks: Option<ReturnHooks<Arc<Refusals>>>,
    refusals: Arc<Refusals>,
    /// For the first slots of each of [`Refusals::lists`].
    explained: [KVVec<Explanation>; 2],
    sees_pins: bool,
    /// Why a refusal could have been missed at some time.
    why_unreliable: Option<&'static str>,
}

impl RefusedVerbs {
    pub(super) fn new(hooks: ReturnHooks<Arc<Refusals>>) -> Self {
        Self {
            refusals: Arc::clone(&hooks),
            explained: Default::default(),
            sees_pins: PINS.iter().any(|&function| hooks.has(function)),
            why_unreliable: None,
            hooks: Some(hooks),
        }
    }

    /// Explains and logs the refusals that are new, and returns how many there have been in all.
    #[inline(never)]
    pub(super) fn poll(&mut self, device: &Device, worker: &Worker<'_>, title: &str) -> u64 {
        match &self.hooks {
            Some(hooks) if !hooks.is_armed() => {
                self.why_unreliable = Some("kprobes or ftrace were switched off");
            }
            Some(hooks) if hooks.missed() > 0 || hooks.lost() > 0 => {
                self.why_unreliable = Some("the probes missed some calls");
            }
            _ => (),
        }
        // One census serves all the refusals of a poll.
        let mut census = None;
        let mut total = 0u64;
        for (list, explained) in self.refusals.lists.iter().zip(&mut self.explained) {
            for (_, refusal) in list.iter().skip(explained.len()) {
                // One that there is no memory for is explained by a later poll.
                let Ok(explanation) = explain(refusal, device, worker, &mut census) else {
                    break;
                };
                log!(pr_info, "{title}: refused: {}", explanation.summary);
                if explained.push(explanation, GFP_KERNEL).is_err() {
                    break;
                }
            }
            let counts = list.iter().map(|(slot, _)| slot.count());
            total = counts.fold(total.saturating_add(list.unrecorded()), u64::saturating_add);
        }
        total
    }

    /// Removes the hooks, and keeps what they have caught.
    pub(super) fn unhook(&mut self) {
        self.hooks = None;
    }

    /// Returns the refusals of one list that have been explained.
    fn list(&self, index: usize) -> impl Iterator<Item = Explained<'_>> + Clone {
        let slots = self.refusals.lists[index].iter();
        let all = slots.zip(&self.explained[index]);
        all.map(|((slot, refusal), explanation)| Explained {
            slot,
            refusal,
            explanation,
        })
    }

    /// Reports the refusals of a watch from `start` to `end`.
    #[inline(never)]
    pub(super) fn report(&self, start: u64, end: u64, run: &mut Run) -> Result {
        let mut rows = KVVec::new();
        let mut faults = KVVec::new();
        for index in [0, 1] {
            for refused in self.list(index) {
                rows.push(Value::Record(refused.describe(start)?), GFP_KERNEL)?;
                let Explanation {
                    is_shortage,
                    cause,
                    summary,
                    ..
                } = refused.explanation;
                let stands = refused.stands(end);
                if stands && *is_shortage {
                    faults.push(refused, GFP_KERNEL)?;
                } else if stands && *cause == Shortage::Unknown && refused.refusal.may_be_shortage()
                {
                    run.mark_inconclusive(summary)?;
                } else if *is_shortage {
                    run.note(
                        "a refusal is no finding if its owner was later granted the same verb, \
                         even if something had run out; see refusals",
                    )?;
                }
            }
        }
        // The ranks of one job share a finding.
        for (index, fault) in faults.iter().enumerate() {
            let is_alike = |other: &&Explained<'_>| fault.is_like(other);
            if !faults.iter().take(index).any(|other| is_alike(&other)) {
                run.find(fault.finding(faults.iter().filter(is_alike).count(), start)?)?;
            }
        }
        run.facts.set("refusals", Value::List(rows))?;
        self.report_gaps(run)
    }

    /// Says what may have been missed.
    #[inline(never)]
    fn report_gaps(&self, run: &mut Run) -> Result {
        let [shortages, others] = &self.refusals.lists;
        let is_unexplained =
            |index: usize| self.refusals.lists[index].iter().count() > self.explained[index].len();
        let why_unreliable = match self.why_unreliable {
            _ if shortages.unrecorded() > 0 => {
                Some("there were too many sorts of shortage to keep")
            }
            _ if is_unexplained(0) || is_unexplained(1) => Some("memory ran out"),
            why => why,
        };
        if let Some(why) = why_unreliable {
            run.mark_inconclusive(format_args!("a refused verb could have gone unseen: {why}"))?;
        }
        if let count @ 1.. = others.unrecorded() {
            run.note(format_args!(
                "{count} refusals after the first {MAX_SORTS} sorts are not listed; nothing was \
                 seen to run out in them"
            ))?;
        }
        if let Some(why) = self.refusals.driver_error() {
            run.note(format_args!(
                "the firmware's refusals and doorbell pages cannot be seen: {why}"
            ))?;
        }
        if !self.sees_pins {
            run.note("a lack of locked memory cannot be seen: the core pins in an unknown way")?;
        }
        Ok(())
    }
}

/// All refusals of one sort.
#[derive(Clone, Copy)]
struct Explained<'a> {
    slot: &'a RefusalSlot,
    refusal: &'a Refusal,
    explanation: &'a Explanation,
}

impl Explained<'_> {
    /// Tells whether the owner was still being refused at `end`.
    fn stands(&self, end: u64) -> bool {
        let since = self.slot.extra.refused_since.load(Relaxed);
        let may_be_retrying =
            self.slot.extra.has_recovered.load(Relaxed) && end.saturating_sub(since) < RETRY_TIME;
        since != 0 && !may_be_retrying
    }

    fn is_like(&self, other: &Self) -> bool {
        self.refusal.owner.has_name_of(&other.refusal.owner)
            && self.refusal.verb.name == other.refusal.verb.name
            && self.explanation.cause == other.explanation.cause
    }

    #[inline(never)]
    fn describe(&self, start: u64) -> Result<Record> {
        let refusal = self.refusal;
        record! {
            "owner": Text::of(refusal.owner.name()),
            "pid": refusal.owner.pid,
            "verb": refusal.verb.name,
            "errno": Text::of(errno(refusal.errno)),
            "cause": self.explanation.cause.name(),
            "count": self.slot.count(),
            "first_ms": refusal.time.saturating_sub(start) / MILLISECOND,
            "granted_later": self.slot.extra.refused_since.load(Relaxed) == 0,
            "asked": refusal.sizes.map(|_| Text::of(asked(refusal))),
            "firmware": refusal.command.map(|(opcode, answer)| text!("{opcode:#x}: {answer}")),
        }
    }

    /// Returns the finding for this and the like refusals of other processes, `owners` in all.
    #[inline(never)]
    fn finding(&self, owners: usize, start: u64) -> Result<Finding> {
        let mut facts = self.describe(start)?;
        let mut asked = Record::default();
        for (key, value) in sizes(self.refusal) {
            asked.set(key, value)?;
        }
        facts.set("sizes", asked)?;
        if let Some(over) = self.refusal.over_limit {
            facts.set("locked_limit", over.limit)?;
            facts.set("pinned_bytes", over.pinned)?;
            facts.set("needed_bytes", over.needed)?;
        }
        if let Some(pages) = self.refusal.unused_doorbell_pages {
            facts.set("unused_doorbell_pages", u32::from(pages))?;
        }
        facts.set("owners", owners)?;
        for (key, value) in self.explanation.holders.fields() {
            facts.set(key, value.try_clone())?;
        }
        let summary = display(|f| {
            f.write_str(&self.explanation.summary)?;
            match owners {
                ..=1 => Ok(()),
                _ => write!(f, "; {owners} processes of that name were refused alike"),
            }
        });
        Ok(Finding::new(Kind::Limit, summary)?.with_facts(facts))
    }
}

/// Returns the names and values of what `refusal` asked for.
fn sizes(refusal: &Refusal) -> impl Iterator<Item = (&'static str, u64)> + Clone + '_ {
    let values = refusal.sizes.as_ref().map_or(&[][..], |values| values);
    let sizes = refusal.verb.sizes.iter().zip(values);
    sizes.map(|(size, &value)| (size.key, value))
}

/// Displays them as keys.
fn asked(refusal: &Refusal) -> impl Display + '_ {
    let keys = sizes(refusal).map(|(key, value)| display(move |f| write!(f, "{key}={value}")));
    joined(keys, " ")
}

/// Names the cause of `refusal`. The objects are counted now, a moment after it.
#[inline(never)]
fn cause_of(refusal: &Refusal, device: &Device) -> Shortage {
    // rxe answers `EINVAL` at its count.
    let may_be_count = is_shortage_errno(refusal.errno) || refusal.errno == EINVAL;
    let object = refusal.verb.object.filter(|_| may_be_count);
    let counted =
        object.and_then(|object| Some((Resource::of(object)?, device.max_count(object)?)));
    let evidence = Evidence {
        foreign: counted.map_or(0, |(resource, _)| device.count(resource).into()),
        advertised: counted.map(|(_, advertised)| advertised),
        firmware_refusals: Some(refusal.command.is_some().into()),
        over_locked_limit: refusal.over_limit.is_some(),
        over_cgroup_limit: refusal.over_cgroup_limit,
        no_doorbell: refusal.no_doorbell,
        unused_doorbell_pages: refusal.unused_doorbell_pages.unwrap_or(0),
        ..Evidence::default()
    };
    match evidence.shortage() {
        seen @ (Shortage::LockedMemory
        | Shortage::Cgroup
        | Shortage::DoorbellPages
        | Shortage::Addresses) => seen,
        _ if refusal.errno == EOPNOTSUPP => Shortage::Unsupported,
        _ if refusal.oversize.is_some() => Shortage::Size,
        inferred => inferred,
    }
}

/// Displays why `refusal` was made.
fn why(refusal: &Refusal, cause: Shortage) -> impl Display + '_ {
    display(move |f| {
        match (cause, refusal.oversize) {
            (Shortage::Size, Some((key, max))) => write!(f, "{key} is above the advertised {max}")?,
            (Shortage::Unknown, _)
                if refusal.verb.object.is_some() && !refusal.verb.sizes.is_empty() =>
            {
                f.write_str(
                    "nothing was seen to run out; limits tells whether a size is at fault",
                )?;
            }
            (Shortage::Unknown, _) => f.write_str("nothing was seen to run out")?,
            (Shortage::Addresses, _) => write!(
                f,
                "{}; the driver has lost pages for doorbell records, which a reload brings back",
                cause.explanation()
            )?,
            (Shortage::Firmware, _) if !refusal.is_shortage() => {
                f.write_str("the firmware refused")?
            }
            _ => f.write_str(cause.explanation())?,
        }
        if let Some(over) = refusal.over_limit {
            write!(
                f,
                ": the limit is {}, it has pinned {}, and this needs {} more",
                size(over.limit),
                size(over.pinned),
                size(over.needed)
            )?;
        }
        match refusal.command {
            Some((opcode, answer)) => write!(f, " (command {opcode:#x} got {answer})"),
            None => Ok(()),
        }
    })
}

#[inline(never)]
fn explain(
    refusal: &Refusal,
    device: &Device,
    worker: &Worker<'_>,
    census: &mut Option<Result<Census, DetailedError>>,
) -> Result<Explanation> {
    let cause = cause_of(refusal, device);
    let mut summary = text!("{} got {} from ", refusal.owner, errno(refusal.errno))?;
    summary.push(refusal.verb.name)?;
    if sizes(refusal).next().is_some() {
        summary.push(format_args!(" with {}", asked(refusal)))?;
    }
    summary.push(format_args!(": {}", why(refusal, cause)))?;
    let mut explanation = Explanation {
        cause,
        is_shortage: refusal.is_shortage() || cause == Shortage::Count,
        summary,
        holders: Record::default(),
    };
    if explanation.is_shortage {
        match census.get_or_insert_with(|| Census::take(device, &|| worker.beat())) {
            Ok(census) => add_holders(refusal, census, &mut explanation)?,
            Err(why) => explanation
                .summary
                .push(format_args!("; the holders are unknown: {why}"))?,
        }
    }
    Ok(explanation)
}

#[inline(never)]
fn add_holders(refusal: &Refusal, census: &Census, explanation: &mut Explanation) -> Result {
    let held_type = match explanation.cause {
        // A context takes a page, and a queue of any type a record.
        Shortage::DoorbellPages if refusal.unused_doorbell_pages.is_none() => {
            Some(HeldType::Context)
        }
        Shortage::Count => refusal.verb.object.and_then(HeldType::of),
        // Objects of any type take the firmware's memory.
        _ => None,
    };
    census.list_largest(held_type, &mut explanation.holders)?;
    // A process's own limits have nothing to do with what the others hold.
    if matches!(explanation.cause, Shortage::LockedMemory | Shortage::Cgroup) {
        return Ok(());
    }
    if let Some(held_type) = held_type {
        let held = census.total(held_type);
        explanation.holders.set("held", held)?;
        let plural = held_type.plural();
        explanation
            .summary
            .push(format_args!("; {held} {plural} exist"))?;
    }
    let largest = census.name_largest(held_type);
    explanation.summary.push(format_args!("; {largest}"))
}
