// SPDX-License-Identifier: GPL-2.0

//! Puts an overrun into words.

use super::{
    overruns::{Case, OverrunRecord, Overruns, FARTHEST},
    view::{self, Cq, Qp},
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

/// Returns the finding for `case` as it stands. The watch began at `start`.
pub(super) fn finding(
    overruns: &Overruns,
    (case, first): (&Case, &OverrunRecord),
    start: u64,
) -> Result<Finding> {
    let (layout, count) = (&*overruns.layout, case.count.load(Relaxed));
    let qps = case.qps.iter().map_while(|it| it.as_ref());
    let summary = display(|f| {
        match first.number {
            Some(number) => write!(f, "{} overran", layout.label(number))?,
            None => write!(f, "a CQ overran")?,
        }
        if count > 1 {
            write!(f, " {count} times")?;
        }
        match &first.cq {
            Some(cq) => write!(f, ": {}", account(cq, qps.clone())),
            None if first.is_cut => write!(
                f,
                "; its owner is unknown, as the search stopped after {FARTHEST} CQs"
            ),
            None => write!(
                f,
                "; its owner is unknown, as it was not found among the tracked CQs"
            ),
        }
    });

    let mut facts = match &first.cq {
        Some(cq) => cq.describe(Some(layout))?,
        None => view::numbered(first.number, Some(layout))?,
    };
    facts.set("count", count)?;
    facts.set("first_ms", first.time.saturating_sub(start) / MILLISECOND)?;
    if first.cq.is_some() {
        let rows = qps.clone().map(|qp| qp.describe(Record::default()));
        facts.set("qps", Value::list(rows))?;
    }
    let frames = first.birth.and_then(|it| overruns.create_stacks.stack(it));
    let symbols = frames.as_ref().map(stack::symbols).transpose()?;
    facts.set("creation_seen", symbols.is_some())?;
    let finding = Finding::new(Kind::Overrun, summary)?.with_facts(facts);
    Ok(finding.with_stack(symbols.unwrap_or_default()))
}

/// Displays whose `cq` is, and what could fill it.
fn account<'a>(cq: &'a Cq, qps: impl Iterator<Item = &'a Qp> + Clone + 'a) -> impl Display + 'a {
    display(move |f| {
        write!(f, "it belongs to {}", cq.state.owner)?;
        if let Some(role) = cq.role() {
            write!(f, " ({role})")?;
        }
        write!(f, ", has {} entries and serves ", cq.state.size)?;
        let named = qps.clone().take(NAMED_QPS).map(|qp| qp.phrase(cq));
        write!(f, "{}", joined(named, ", "))?;
        match (cq.qps as usize).checked_sub(NAMED_QPS) {
            _ if cq.qps == 0 && cq.is_partial => write!(f, "QPs that were not reached")?,
            _ if cq.qps == 0 => write!(f, "no tracked QP")?,
            Some(more @ 1..) => write!(f, " and {more} more")?,
            _ => (),
        }
        match cq.requests.filter(|&it| it > cq.state.size.into()) {
            _ if cq.is_partial => write!(
                f,
                "; the search stopped after {FARTHEST} QPs, with {} of its queues not found",
                cq.other_queues()
            ),
            Some(requests) => write!(f, ", which can have {requests} requests outstanding"),
            None => Ok(()),
        }
    })
}
