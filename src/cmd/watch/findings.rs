// SPDX-License-Identifier: GPL-2.0

//! The findings for a CQ that has overrun or is full.

use super::{
    layout::QueueLayout,
    overruns::{OverrunRecord, OverrunSlot, Overruns, MAX_QPS, MAX_VISITS},
    snapshot::Snapshot,
    view::{self, WatchedCq, WatchedQp},
};
use crate::{
    drivers::internals::cq_state::Armed,
    report::{Finding, Kind, Record, Value},
    sys::MILLISECOND,
    trace::stack,
    util::text::{display, joined, lossy},
};
use core::fmt::Display;
use kernel::prelude::*;

/// The most QPs that a summary names.
const NAMED_QPS: usize = 3;

/// Returns the finding for `slot` so far. The watch began at `start`.
#[inline(never)]
pub(super) fn finding(
    overruns: &Overruns,
    (slot, first): (&OverrunSlot, &OverrunRecord),
    start: u64,
) -> Result<Finding> {
    let layout = overruns.reader.layout();
    let count = slot.count();
    let cq = slot.extra.cq(first);
    let qps = slot.extra.qps(first);
    let summary = display(|f| {
        write!(f, "{} overran", name(first.number, layout))?;
        if count > 1 {
            write!(f, " {count} times")?;
        }
        match &cq {
            Some(cq) => write!(f, ": it {}", owner_and_qps(cq, &mut qps.clone())),
            None if first.is_truncated => write!(
                f,
                "; its owner is unknown, as the search stopped after {MAX_VISITS} CQs"
            ),
            None => write!(
                f,
                "; its owner is unknown, as it was not found among the tracked CQs"
            ),
        }
    });

    let mut facts = match &cq {
        Some(cq) => cq.describe(layout)?,
        None => view::number_facts(first.number, layout)?,
    };
    facts.set("count", count)?;
    facts.set("first_ms", first.time.saturating_sub(start) / MILLISECOND)?;
    if cq.is_some() {
        let rows = qps.clone().map(|qp| qp.describe(Record::default()));
        facts.set("qps", Value::list(rows))?;
    }
    let frames = first
        .create_stack
        .and_then(|index| overruns.create_stacks.stack(index));
    let symbols = frames.as_ref().map(stack::symbols).transpose()?;
    facts.set("creation_seen", symbols.is_some())?;
    let finding = Finding::new(Kind::Overrun, summary)?.with_facts(facts);
    Ok(finding.with_stack(symbols.unwrap_or_default()))
}

/// Returns the finding for a CQ of `snapshot` that had overrun, or was full, before anyone watched.
#[inline(never)]
pub(super) fn earlier(
    cq: &WatchedCq,
    snapshot: &Snapshot,
    layout: Option<&QueueLayout>,
) -> Result<Finding> {
    let mut qps = snapshot.qps_of(cq).take(MAX_QPS);
    let what = match cq.has_overrun {
        Some(true) => "has overrun",
        _ => "is full and is not being polled",
    };
    let mut facts = cq.describe(layout)?;
    let rows = qps.clone().map(|qp| qp.describe(Record::default()));
    facts.set("qps", Value::list(rows))?;
    facts.set("creation_seen", false)?;
    let name = name(cq.number, layout);
    let owner = owner_and_qps(cq, &mut qps);
    let finding = Finding::new(Kind::Overrun, format_args!("{name} {what}: it {owner}"))?;
    Ok(finding.with_facts(facts))
}

/// Displays a CQ as the driver logs it, if that is known.
pub(super) fn name(number: Option<u32>, layout: Option<&QueueLayout>) -> impl Display + '_ {
    display(move |f| match layout.zip(number) {
        Some((layout, number)) => layout.label(number).fmt(f),
        None => f.write_str("a CQ"),
    })
}

/// Displays whose `cq` is, what could fill it, and how far it is filled.
pub(super) fn owner_and_qps<'a>(
    cq: &'a WatchedCq,
    qps: &mut dyn Iterator<Item = &'a WatchedQp>,
) -> impl Display + 'a {
    let first: [_; NAMED_QPS] = core::array::from_fn(|_| qps.next());
    display(move |f| {
        write!(f, "belongs to {}", cq.info.owner)?;
        if let Some(role) = cq.role() {
            write!(f, " ({role})")?;
        }
        if let Some(interface) = &cq.interface {
            write!(f, " (interface {})", lossy(interface))?;
        }
        write!(f, ", has {} entries and serves ", cq.info.size)?;
        let named = first.iter().flatten().map(|qp| qp.display_for(cq));
        write!(f, "{}", joined(named.clone(), ", "))?;
        match (named.count() as u32, cq.qps) {
            (_, 0) if cq.is_partial => write!(f, "QPs that were not reached")?,
            (_, 0) => write!(f, "no tracked QP")?,
            (0, all) => write!(f, "{all} QPs")?,
            (named, all) if all > named => write!(f, " and {} more", all - named)?,
            _ => (),
        }
        match cq
            .requests
            .filter(|&requests| requests > cq.info.size.into())
        {
            _ if cq.is_partial => write!(
                f,
                "; the search for QPs stopped early, with {} of its queues not found",
                cq.other_queues()
            )?,
            Some(requests) => write!(f, ", which can have {requests} requests outstanding")?,
            None => (),
        }
        let Some(state) = cq.state else {
            return Ok(());
        };
        write!(
            f,
            "; producer index {}, consumer index {}, {} unpolled",
            state.producer, state.consumer, state.pending
        )?;
        f.write_str(match state.armed {
            Some(Armed::Yes) => ", armed",
            Some(Armed::Solicited) => ", armed for solicited completions",
            Some(Armed::No) => ", not armed",
            None => "",
        })
    })
}
