// SPDX-License-Identifier: GPL-2.0

//! Turns the sites that leak into findings, one for each function that is to blame.

use super::{Amount, Site, Sites};
use crate::{
    ledger::{
        analysis::Assessment,
        known_leaks::{LeakSource, PROVED},
        tracker::{Live, Tracker},
        RunSummary,
    },
    report::{record, Finding, Fraction, Kind, Run, Value},
    trace::{stack, Space},
    util::text::{display, size, Named, Text},
};
use kernel::prelude::*;

/// Rates are held for this many objects, so that those of different spans can be added.
const SCALE: u64 = 1 << 20;
/// The most findings or doubts of one ledger.
const MAX: usize = 8;

/// What one call stack leaks.
struct Leak {
    space: Space,
    stack: KVVec<Text>,
    /// For [`SCALE`] objects.
    rate: Amount,
    lost: u64,
}

/// The survivors of one stack.
struct Trace {
    stack: Option<usize>,
    amount: Amount,
    first_interval: usize,
    recurs: bool,
}

fn scaled(count: u64, by: u64, over: u64) -> u64 {
    let over = over.max(1);
    let whole = (count / over).saturating_mul(by);
    whole.saturating_add((count % over).saturating_mul(by) / over)
}

impl Sites {
    /// Records a finding of `kind` for each leak, and a doubt for each site that is not clear.
    pub(in crate::ledger) fn conclude(
        &self,
        tracker: &Tracker,
        kind: Kind,
        summary: &RunSummary<'_>,
        run: &mut Run,
    ) -> Result {
        if tracker.lost() > 0 {
            let lost = tracker.lost();
            run.mark_inconclusive(format_args!(
                "events were lost: the {kind} ledger had no room for {lost} allocations"
            ))?;
        }
        let mut leaks = KVVec::new();
        let mut doubts = 0..MAX;
        for site in &self.sites {
            match site.judge(&summary.stage) {
                Assessment::Pass if site.history().is_excused(&summary.stage) => {
                    let (count, caller) = (site.live(), &site.caller);
                    run.note(format_args!(
                        "{count} allocations by {caller} were kept, and taken for a ring: the \
                         module holds no more of that size than before"
                    ))?;
                }
                Assessment::Pass => (),
                Assessment::Fail => {
                    self.known_leaks.add(LeakSource::Site(site.address))?;
                    site.leaks(tracker, &|it| self.is_excluded(it), summary, &mut leaks)?
                }
                _ if doubts.next().is_some() => site.mark_inconclusive(summary, run)?,
                _ => (),
            }
        }

        for _ in 0..MAX {
            let Some(first) = leaks.first() else { break };
            let owner = Text::of(stack::function(stack::owner(&first.stack)))?;
            let (mut owned, mut rest) = (KVVec::new(), KVVec::new());
            for leak in leaks {
                match stack::function(stack::owner(&leak.stack)) == &*owner {
                    true => owned.push(leak, GFP_KERNEL)?,
                    false => rest.push(leak, GFP_KERNEL)?,
                }
            }
            run.find(finding(kind, &owner, &owned, summary)?)?;
            run.note(
                "what was leaked stays lost until a reboot, unless the driver frees it when the \
                 device is removed",
            )?;
            leaks = rest;
        }
        run.count_unlisted(leaks.len() as u64);
        match leaks.len() {
            0 => Ok(()),
            more => run.note(format_args!("{more} more leaking stacks are left out")),
        }
    }
}

impl Site {
    fn mark_inconclusive(&self, summary: &RunSummary<'_>, run: &mut Run) -> Result {
        let history = self.history();
        let why = if self.proved {
            PROVED
        } else {
            summary
                .why_unproved(|stage| history.judge(stage))
                .unwrap_or(summary.why_undecided(history.is_shared(&summary.stage)))
        };
        let (count, space, bytes) = (self.live(), self.space, size(self.bytes));
        // The other allocators' tracepoints name no caller.
        let caller = display(|f| match space {
            Space::Slab | Space::PerCpu => write!(f, " by {}", self.caller),
            _ => Ok(()),
        });
        run.mark_inconclusive(format_args!(
            "{count} {space} allocations ({bytes}){caller} were not freed, but {why}"
        ))
    }

    /// Adds a leak for each stack of this site that leaks. `leaks` is kept largest first.
    fn leaks(
        &self,
        tracker: &Tracker,
        is_excluded: &dyn Fn(&Live) -> bool,
        summary: &RunSummary<'_>,
        leaks: &mut KVVec<Leak>,
    ) -> Result {
        let (intervals, since) = (
            self.born.len(),
            self.history().suspect_since(&summary.stage),
        );
        let traced = self.traced_since.filter(|&interval| interval < intervals);
        let first = traced.unwrap_or(since).max(since);
        // The last interval may hold a cache's newest entries on top of the leak.
        let span = first..if intervals > first + 2 {
            intervals - 1
        } else {
            intervals
        };

        let mut traces = KVVec::<Trace>::new();
        tracker.scan(|live| {
            let here = (live.site, live.space) == (self.address, self.space);
            if !here || !span.contains(&live.interval) || is_excluded(&live) {
                return Ok(());
            }
            if !traces.iter().any(|trace| trace.stack == live.stack) {
                let trace = Trace {
                    stack: live.stack,
                    amount: Amount::default(),
                    first_interval: live.interval,
                    recurs: false,
                };
                traces.push(trace, GFP_KERNEL)?;
            }
            for trace in traces.iter_mut().filter(|it| it.stack == live.stack) {
                trace.amount.add(1, live.size);
                trace.recurs |= trace.first_interval != live.interval;
            }
            Ok(())
        })?;
        if traces.iter().any(|trace| trace.recurs) {
            traces.retain(|trace| trace.recurs);
        }

        let (objects, _) = summary.work(span);
        let sizes = traces.iter().map(|trace| trace.amount.bytes);
        let bytes = sizes.fold(0, u64::saturating_add);
        for trace in &traces {
            let mut frames = [0; stack::DEPTH];
            frames[0] = self.address;
            let frames = trace
                .stack
                .and_then(|it| tracker.stack(it))
                .unwrap_or(frames);
            let leak = Leak {
                space: self.space,
                stack: stack::symbols(&frames)?,
                rate: Amount {
                    allocations: scaled(trace.amount.allocations, SCALE, objects),
                    bytes: scaled(trace.amount.bytes, SCALE, objects),
                },
                lost: scaled(self.bytes, trace.amount.bytes, bytes),
            };
            let place = leaks.partition_point(|it| it.rate.bytes >= leak.rate.bytes);
            leaks.reserve(1, GFP_KERNEL)?;
            leaks
                .insert_within_capacity(place, leak)
                .map_err(|_| ENOMEM)?;
        }
        Ok(())
    }
}

fn finding(kind: Kind, owner: &str, leaks: &[Leak], summary: &RunSummary<'_>) -> Result<Finding> {
    let (mut rate, mut lost) = (Amount::default(), 0u64);
    for leak in leaks {
        rate.add(leak.rate.allocations, leak.rate.bytes);
        lost = lost.saturating_add(leak.lost);
    }
    // The warm-up may have repeated only a part of the work.
    let (objects, rounds) = summary.work(1..summary.intervals.len());
    let per_round = |rate: u64| Fraction(scaled(rate, objects, rounds), SCALE);
    let (bytes, allocations) = (
        Fraction(rate.bytes, SCALE),
        Fraction(rate.allocations, SCALE),
    );
    let (round_bytes, round_allocations) = (per_round(rate.bytes), per_round(rate.allocations));

    let mut facts = record! {
        "function": owner,
        "bytes_per_object": bytes,
        "allocations_per_object": allocations,
        "bytes_per_round": round_bytes,
        "allocations_per_round": round_allocations,
        "bytes_lost": lost,
    }?;
    let frames = |leak: &Leak| Value::list(leak.stack.iter().map(|frame| &**frame));
    if leaks.len() > 1 {
        let parts = leaks.iter().take(2 * MAX).map(|leak| {
            record! {
                "allocator": leak.space.name(),
                "bytes_per_object": Fraction(leak.rate.bytes, SCALE),
                "allocations_per_object": Fraction(leak.rate.allocations, SCALE),
                "stack": frames(leak),
            }
        });
        facts.set("parts", Value::list(parts))?;
    }

    let mut stack = KVVec::new();
    if let Some(largest) = leaks.first() {
        facts.set("allocator", largest.space.name())?;
        for frame in &largest.stack {
            stack.push(Text::of(frame)?, GFP_KERNEL)?;
        }
    }
    let noun = summary.noun();
    let finding = Finding::new(
        kind,
        format_args!(
            "what {owner} allocates is never freed: {bytes} bytes per {noun}; {round_bytes} bytes \
             in {round_allocations} allocations per round"
        ),
    )?;
    Ok(finding.with_facts(facts).with_stack(stack))
}
