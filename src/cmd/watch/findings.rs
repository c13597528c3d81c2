// SPDX-License-Identifier: GPL-2.0

//! The finding for a CQ that has overrun.

use super::{
    overruns::{OverrunRecord, OverrunSlot, Overruns, MAX_VISITS},
    view::{self, WatchedCq, WatchedQp},
};
use crate::{
    report::{Finding, Kind, Record, Value},
    sys::MILLISECOND,
    trace::stack,
    util::text::{display, joined},
};
use core::{fmt::Display, sync::atomic::Ordering::Relaxed};
use kernel::prelude::*;

/// The most QPs that a summary names.
const NAMED_QPS: usize = 3;

/// Returns the finding for `slot` so far. The watch began at `start`.
pub(super) fn finding(
    overruns: &Overruns,
    (slot, first): (&OverrunSlot, &OverrunRecord),
    start: u64,
) -> Result<Finding> {
    let layout = &*overruns.layout;
    let count = slot.count.load(Relaxed);
    let qps = slot.qps.iter().map_while(|qp| qp.as_ref());
    let summary = display(|f| {
        match first.number {
            Some(number) => write!(f, "{} overran", layout.label(number))?,
            None => write!(f, "a CQ overran")?,
        }
        if count > 1 {
            write!(f, " {count} times")?;
        }
        match &first.cq {
            Some(cq) => write!(f, ": {}", owner_and_qps(cq, qps.clone())),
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

    let mut facts = match &first.cq {
        Some(cq) => cq.describe(Some(layout))?,
        None => view::number_facts(first.number, Some(layout))?,
    };
    facts.set("count", count)?;
    facts.set("first_ms", first.time.saturating_sub(start) / MILLISECOND)?;
    if first.cq.is_some() {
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

/// Displays whose `cq` is, and what could fill it.
fn owner_and_qps<'a>(
    cq: &'a WatchedCq,
    qps: impl Iterator<Item = &'a WatchedQp> + Clone + 'a,
) -> impl Display + 'a {
    display(move |f| {
        write!(f, "it belongs to {}", cq.info.owner)?;
        if let Some(role) = cq.role() {
            write!(f, " ({role})")?;
        }
        write!(f, ", has {} entries and serves ", cq.info.size)?;
        let named = qps.clone().take(NAMED_QPS).map(|qp| qp.display_for(cq));
        write!(f, "{}", joined(named, ", "))?;
        match (cq.qps as usize).checked_sub(NAMED_QPS) {
            _ if cq.qps == 0 && cq.is_partial => write!(f, "QPs that were not reached")?,
            _ if cq.qps == 0 => write!(f, "no tracked QP")?,
            Some(more @ 1..) => write!(f, " and {more} more")?,
            _ => (),
        }
        match cq
            .requests
            .filter(|&requests| requests > cq.info.size.into())
        {
            _ if cq.is_partial => write!(
                f,
                "; the search stopped after {MAX_VISITS} QPs, with {} of its queues not found",
                cq.other_queues()
            ),
            Some(requests) => write!(f, ", which can have {requests} requests outstanding"),
            None => Ok(()),
        }
    })
}
