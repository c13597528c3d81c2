// SPDX-License-Identifier: GPL-2.0

//! Turns the sites that leak into findings, one for each function that is responsible.
//!
//! A site can be a helper such as `kmemdup`, so its survivors are split by stack. The stacks are
//! then grouped by their innermost function in a module, since one missing free in a driver often
//! leaks several allocations.

use super::{
    sites::{AllocationSite, Sites},
    tracker::Tracker,
    Amount,
};
use crate::{
    ledger::{
        analysis::{cache_fill::LARGE_CACHE, resizes::Resizes, Assessment},
        interface::{ProvedLeak, RunSummary},
        known_leaks::LeakSource,
    },
    report::{record, Finding, Fraction, Kind, Run, Value},
    trace::{stack, Allocator},
    util::text::{display, joined, size, text, Named, Text},
};
use core::{fmt, ops::Range};
use kernel::prelude::*;

/// Rates are held for this many objects, so that those of different spans can be added.
const RATE_OBJECTS: u64 = 1 << 20;
/// The most findings of one ledger, and the most sites that it lists as inconclusive.
const MAX_LISTED: usize = 8;
/// The most stacks that one finding lists.
const MAX_PARTS: usize = 16;
/// The most sizes that one finding lists, and the most that its summary has room for.
const MAX_SIZES: usize = 16;
const MAX_SIZES_IN_SUMMARY: usize = 3;

const CONSEQUENCE: &str = "what was leaked stays lost until a reboot, unless the driver frees it \
                           when the device is removed";

/// The distinct sizes of some allocations, in ascending order. Of too many, the largest are kept.
#[derive(Default)]
struct Sizes(KVVec<u64>);

impl Sizes {
    fn add(&mut self, size: u64) -> Result {
        let Self(sizes) = self;
        if let Err(index) = sizes.binary_search(&size) {
            insert(sizes, index, size)?;
        }
        if sizes.len() > MAX_SIZES {
            sizes.rotate_left(1);
            sizes.truncate(MAX_SIZES);
        }
        Ok(())
    }

    fn iter(&self) -> impl ExactSizeIterator<Item = u64> + Clone + '_ {
        let Self(sizes) = self;
        sizes.iter().copied()
    }
}

/// What one call stack leaks.
struct Leak {
    source: LeakSource,
    allocator: Allocator,
    stack: KVVec<Text>,
    /// What it leaks for [`RATE_OBJECTS`] objects.
    rate: Amount,
    /// Its share of all that its site holds.
    bytes_lost: u64,
    sizes: Sizes,
    /// How many allocations its site holds.
    site_allocations: u64,
    /// Whether it is a buffer that is reallocated ever larger.
    is_resized: bool,
}

impl Leak {
    fn function(&self) -> &str {
        stack::function(stack::owner(&self.stack))
    }
}

/// The survivors of one site that have the same stack.
struct StackSurvivors {
    stack: Option<usize>,
    amount: Amount,
    sizes: Sizes,
    /// The interval of one of them, and whether there are any from another.
    interval: usize,
    recurs: bool,
}

fn insert<T>(list: &mut KVVec<T>, index: usize, item: T) -> Result {
    list.reserve(1, GFP_KERNEL)?;
    list.insert_within_capacity(index, item).map_err(|_| ENOMEM)
}

/// Returns `count * numerator / denominator`, without overflowing in between.
fn scale(count: u64, numerator: u64, denominator: u64) -> u64 {
    let denominator = denominator.max(1);
    let whole = (count / denominator).saturating_mul(numerator);
    // Where the rest times the numerator would overflow, its low bits do not matter.
    let rest = count % denominator;
    let shift = u64::BITS.saturating_sub(rest.leading_zeros() + numerator.leading_zeros());
    let shifted = |value: u64| value.checked_shr(shift).unwrap_or(0);
    whole.saturating_add(shifted(rest).saturating_mul(numerator) / shifted(denominator).max(1))
}

/// Records a finding of `kind` for each leak. Any other site that has not passed is inconclusive.
pub(super) fn report(
    sites: &Sites,
    tracker: &Tracker,
    kind: Kind,
    summary: &RunSummary<'_>,
    run: &mut Run,
) -> Result {
    if let lost @ 1.. = tracker.lost() {
        run.mark_inconclusive(format_args!(
            "events were lost: the {kind} ledger had no room for {lost} allocations"
        ))?;
    }
    let mut leaks = KVVec::new();
    let mut inconclusive_sites = 0;
    // Objects that accumulate take memory at dozens of sites, which get one line together.
    let objects_grow = summary
        .state
        .tracked
        .is_some_and(|tracked| tracked.objects_grow);
    let mut bytes_of_objects = None;
    for site in sites.iter() {
        match site.judge(&summary.state) {
            Assessment::Pass if site.grows_when_idle => run.note(format_args!(
                "allocations{} grew while the run was idle too, and were taken for another \
                 consumer's; track would judge them",
                by_name(site)
            ))?,
            Assessment::Pass if site.history().passes_only_as_ring(&summary.state) => {
                run.note(format_args!(
                    "{} allocations{} were kept, and taken for a ring: the module holds no \
                     more of that size than before",
                    site.live(),
                    by_name(site)
                ))?;
            }
            Assessment::Pass => (),
            Assessment::Fail => {
                let before = leaks.len();
                add_leaks(site, sites, tracker, summary, &mut leaks)?;
                // The allocations may have been freed, or excluded, since they were counted.
                if leaks.len() == before {
                    report_inconclusive(site, summary, run)?;
                }
            }
            _ if summary.refer_to_known_leak(site.source(), run)? => (),
            _ if summary.has_nothing_to_show(site.live()) => (),
            _ if objects_grow => {
                let bytes = bytes_of_objects.get_or_insert(0u64);
                *bytes = bytes.saturating_add(site.history().bytes);
            }
            _ if inconclusive_sites < MAX_LISTED => {
                inconclusive_sites += 1;
                report_inconclusive(site, summary, run)?;
            }
            _ => (),
        }
    }
    if let Some(bytes) = bytes_of_objects {
        let why = summary.why_undecided(true);
        run.mark_inconclusive(format_args!(
            "{} in the {kind} ledger was not freed, but {why}",
            size(bytes)
        ))?;
    }
    report_leaks(leaks, kind, summary, run)
}

fn by_name(site: &AllocationSite) -> impl fmt::Display + '_ {
    display(|f| site.name().map_or(Ok(()), |name| write!(f, " by {name}")))
}

fn report_inconclusive(site: &AllocationSite, summary: &RunSummary<'_>, run: &mut Run) -> Result {
    let history = site.history();
    let by_caller = by_name(site);
    if site.resizes(&summary.state).is_some() {
        return run.mark_inconclusive(format_args!(
            "a buffer allocated{by_caller} has grown to {}, but {}",
            size(history.bytes),
            summary.why_undecided(false)
        ));
    }
    let undecided = summary.why_undecided(history.others_could_explain(&summary.state));
    let unproved = summary.why_unproved(|state| history.judge(state));
    let why = unproved.unwrap_or(undecided);
    run.mark_inconclusive(format_args!(
        "{} {} allocations ({}){by_caller} were not freed, but {why}",
        site.live(),
        site.allocator,
        size(history.bytes)
    ))
}

/// Returns the intervals over which the rate of a leak at `site` is measured.
fn measured_intervals(site: &AllocationSite, summary: &RunSummary<'_>) -> Range<usize> {
    let history = site.history();
    let mut intervals = history.survivors.len();
    if let Some(tracked) = summary.state.tracked {
        // The newest survivors may yet be freed, and the workload may have ended long ago.
        let mut mature = history.survivors.iter().take(tracked.mature);
        intervals = mature
            .rposition(|&count| count > 0)
            .map_or(0, |last| last + 1);
    }
    // Allocations without a stack cannot be shared out, so they are used only if there is none.
    let with_stacks = site.stacks_since.filter(|&interval| interval < intervals);
    let first = history
        .first_suspect_interval(&summary.state)
        .max(with_stacks.unwrap_or(0));
    // The last interval may hold a cache's newest entries on top of the leak.
    if intervals > first + 2 {
        first..intervals - 1
    } else {
        first..intervals
    }
}

/// Adds a leak for each stack of `site` that leaks. `leaks` is kept largest first.
#[inline(never)]
fn add_leaks(
    site: &AllocationSite,
    sites: &Sites,
    tracker: &Tracker,
    summary: &RunSummary<'_>,
    leaks: &mut KVVec<Leak>,
) -> Result {
    let resizes = site.resizes(&summary.state);
    let intervals = match resizes {
        Some(_) => 0..usize::MAX,
        None => measured_intervals(site, summary),
    };
    let mut groups = KVVec::<StackSurvivors>::new();
    tracker.scan(|allocation| {
        let is_measured = site.has(&allocation) && intervals.contains(&allocation.interval);
        if !is_measured || sites.is_excluded(&allocation) {
            return Ok(());
        }
        if !groups.iter().any(|group| group.stack == allocation.stack) {
            let group = StackSurvivors {
                stack: allocation.stack,
                amount: Amount::default(),
                sizes: Sizes::default(),
                interval: allocation.interval,
                recurs: false,
            };
            groups.push(group, GFP_KERNEL)?;
        }
        if let Some(group) = groups
            .iter_mut()
            .find(|group| group.stack == allocation.stack)
        {
            group.amount.add(1, allocation.size);
            group.sizes.add(allocation.size)?;
            group.recurs |= group.interval != allocation.interval;
        }
        Ok(())
    })?;
    // A stack that kept something in one interval only is one-time set-up through the same helper.
    if groups.iter().any(|group| group.recurs) {
        groups.retain(|group| group.recurs);
    }

    let (objects, _) = summary.work(intervals);
    let rate_objects = RATE_OBJECTS * summary.unit();
    let group_bytes = groups.iter().map(|group| group.amount.bytes);
    let measured_bytes = group_bytes.fold(0, u64::saturating_add);
    for group in groups {
        let mut site_alone = [0; stack::DEPTH];
        // A size that stands in for the address names nothing.
        site_alone[0] = match site.site.owner {
            0 => site.site.address,
            owner => owner,
        };
        let frames = group.stack.and_then(|index| tracker.stack(index));
        let leak = Leak {
            source: site.source(),
            allocator: site.allocator,
            stack: tracker.code.symbols(&frames.unwrap_or(site_alone))?,
            rate: match resizes {
                Some(resizes) => resize_rate(resizes, summary),
                None => Amount {
                    allocations: scale(group.amount.allocations, rate_objects, objects),
                    bytes: scale(group.amount.bytes, rate_objects, objects),
                },
            },
            bytes_lost: scale(site.history().bytes, group.amount.bytes, measured_bytes),
            sizes: group.sizes,
            site_allocations: site.live(),
            is_resized: resizes.is_some(),
        };
        let index = leaks.partition_point(|other| other.rate.bytes >= leak.rate.bytes);
        insert(leaks, index, leak)?;
    }
    Ok(())
}

/// Returns by how much a buffer has grown for [`RATE_OBJECTS`] objects.
fn resize_rate(resizes: Resizes, summary: &RunSummary<'_>) -> Amount {
    let (first, first_bytes) = resizes.first;
    let (last, last_bytes) = resizes.last;
    let (objects, _) = summary.work(first + 1..last + 1);
    let gained = last_bytes.saturating_sub(first_bytes);
    Amount {
        allocations: 0,
        bytes: scale(gained, RATE_OBJECTS * summary.unit(), objects),
    }
}

/// Records a finding for each function among `leaks`, starting with the largest leak's.
#[inline(never)]
fn report_leaks(
    mut leaks: KVVec<Leak>,
    kind: Kind,
    summary: &RunSummary<'_>,
    run: &mut Run,
) -> Result {
    for _ in 0..MAX_LISTED {
        let Some(largest) = leaks.first() else {
            return Ok(());
        };
        let function = Text::of(largest.function())?;
        let mut parts = KVVec::new();
        let mut sources = KVVec::new();
        for leak in leaks.iter().filter(|leak| leak.function() == &*function) {
            parts.push(leak, GFP_KERNEL)?;
            sources.push(leak.source, GFP_KERNEL)?;
        }
        let resource = if kind == Kind::Dma { "DMA" } else { "memory" };
        let name = text!("{resource} leak in {function}")?;
        let leak = ProvedLeak {
            name: &name,
            sources: &sources,
            finding: finding(kind, &name, largest, &parts, summary)?,
            consequence: CONSEQUENCE,
        };
        summary.report_leak(leak, run)?;
        // A track cannot hurry its workload, and so cannot always wait for a cache to fill.
        let is_few = largest.site_allocations <= LARGE_CACHE && !largest.is_resized;
        if summary.state.tracked.is_some() && is_few {
            run.note(format_args!(
                "{function} has kept {} allocations; a larger cache that is still filling would \
                 look the same, and a longer track would tell",
                largest.site_allocations
            ))?;
        }
        drop(parts);
        leaks.retain(|leak| leak.function() != &*function);
    }
    run.count_unlisted(leaks.len() as u64);
    match leaks.len() {
        0 => Ok(()),
        more => run.note(format_args!("{more} more leaking stacks are left out")),
    }
}

/// Describes the `parts` that one function leaks, of which `largest` gives the stack.
fn finding(
    kind: Kind,
    name: &str,
    largest: &Leak,
    parts: &[&Leak],
    summary: &RunSummary<'_>,
) -> Result<Finding> {
    let mut rate = Amount::default();
    let mut bytes_lost = 0u64;
    let mut sizes = Sizes::default();
    for part in parts {
        rate.add(part.rate.allocations, part.rate.bytes);
        bytes_lost = bytes_lost.saturating_add(part.bytes_lost);
        part.sizes.iter().try_for_each(|size| sizes.add(size))?;
    }
    // The warm-up is left out, since a cache fill may have repeated only a part of the work.
    let (objects, rounds) = summary.work(1..summary.intervals.len());
    let per_object = |rate: u64| Fraction(rate, RATE_OBJECTS);
    let per_round =
        |rate: u64| Fraction(scale(rate, objects, rounds), RATE_OBJECTS * summary.unit());

    let mut facts = record! {
        "function": largest.function(),
        "allocation_sizes": Value::list(sizes.iter()),
        "bytes_per_object": per_object(rate.bytes),
        "allocations_per_object": per_object(rate.allocations),
        "bytes_per_round": per_round(rate.bytes),
        "allocations_per_round": per_round(rate.allocations),
        "bytes_lost": bytes_lost,
    }?;
    if summary.is_timed() {
        facts.set("bytes_per_hour", per_object(rate.bytes))?;
    }
    if parts.len() > 1 {
        let records = parts.iter().take(MAX_PARTS).map(|part| {
            record! {
                "allocator": part.allocator.name(),
                "allocation_sizes": Value::list(part.sizes.iter()),
                "bytes_per_object": per_object(part.rate.bytes),
                "allocations_per_object": per_object(part.rate.allocations),
                "stack": Value::list(part.stack.iter().map(|frame| &**frame)),
            }
        });
        facts.set("parts", Value::list(records))?;
    }
    facts.set("allocator", largest.allocator.name())?;

    let mut stack = KVVec::new();
    for frame in &largest.stack {
        stack.push(Text::of(frame)?, GFP_KERNEL)?;
    }
    // With one allocation of one size for each object, the rate already says what the size is.
    let is_obvious = sizes.iter().len() == 1 && rate.allocations == RATE_OBJECTS;
    let in_sizes = display(|f| {
        if largest.is_resized {
            return f.write_str(", in a buffer that is reallocated ever larger");
        }
        if is_obvious || sizes.iter().len() > MAX_SIZES_IN_SUMMARY {
            return Ok(());
        }
        write!(
            f,
            ", in allocations of {} bytes",
            joined(sizes.iter(), " and ")
        )
    });
    let bytes = per_object(rate.bytes);
    let noun = summary.noun();
    let finding = Finding::new(
        kind,
        format_args!("{name}: {bytes} bytes per {noun}{in_sizes}"),
    )?;
    Ok(finding.with_facts(facts).with_stack(stack))
}
