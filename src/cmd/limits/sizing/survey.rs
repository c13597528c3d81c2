// SPDX-License-Identifier: GPL-2.0

//! The largest value of each field of an object.

use super::{
    search::{Bound, Limit, Search},
    Bench, Denial,
};
use crate::{
    ib::types::{CreateRequest, Field, Object},
    ledger::analysis::shortage::Shortage,
};
use kernel::prelude::*;

/// How many times the advertised value is tried, on a driver that never refuses.
const REACH: u32 = 16;
/// What stands in for the advertised value where there is none, as for inline bytes.
const UNADVERTISED: u32 = 4096;
/// The first guess there.
const FIRST_GUESS: u32 = 1;

/// How far a survey goes past the advertised sizes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Reach {
    /// Not at all.
    Advertised,
    /// Until the device refuses, except that an MR gets only one page more. A driver may allocate
    /// the page list before it checks the length, and log the failure of so large an allocation.
    QpCap,
    /// Until the device refuses.
    All,
}

/// One limit of an object.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Row {
    /// What was found.
    pub(crate) limit: Limit,
    /// The one other field that was not at its least, if any.
    pub(crate) raised: Option<Field>,
    /// What the device advertises.
    pub(crate) advertised: Option<u32>,
}

impl Row {
    /// Returns the advertised value, if it is promised for this row and was not reached.
    pub(crate) fn unmet(&self) -> Option<u32> {
        let is_unmet = |&most: &u32| self.raised.is_none() && self.limit.largest() < most;
        self.advertised.filter(is_unmet)
    }

    /// Tells whether the device's own size limit is below what it advertises.
    pub(crate) fn is_false_claim(&self) -> bool {
        let is_size = |denial: Denial| denial.cause() == Shortage::Size;
        self.unmet().is_some() && matches!(self.limit.bound, Bound::Refused(it) if is_size(it))
    }
}

/// Returns the fields that take room from the depth `field`, each with its usual values.
pub(super) fn rivals(field: Field) -> &'static [(Field, &'static [u32])] {
    match field {
        Field::SendWr | Field::RdmaCtxs => &[(Field::SendSge, &[4, 16]), (Field::Inline, &[256])],
        Field::RecvWr => &[(Field::RecvSge, &[])],
        _ => &[],
    }
}

/// Adds the limits of the object of `request` to `rows`, unless not even the least is granted.
pub(crate) fn survey(
    search: &mut Search<impl Bench>,
    request: CreateRequest,
    reach: Reach,
    rows: &mut KVVec<Row>,
) -> Result<Option<Denial>> {
    let (least, object) = (request.smallest(), request.object);
    if let Err(denial) = search.ask(&least, None)? {
        return Ok(Some(denial));
    }
    // The CQ has its own row, and `rdma_ctxs` is the core's way to ask for send requests.
    let is_own = |field| field != Field::RdmaCtxs && (field != Field::Cqe || object == Object::Cq);
    let largest = |search: &mut Search<_>, base, field, guess, most: u32| -> Result<Limit> {
        let advertised = search.claims.advertised(object, field);
        let ceiling = advertised.filter(|_| reach == Reach::Advertised);
        let mut limit = search.largest(base, field, guess, most.min(ceiling.unwrap_or(most)))?;
        if ceiling == Some(limit.largest()) {
            limit.bound = Bound::Advertised;
        }
        Ok(limit)
    };
    let mut alone = KVVec::new();
    for &field in Field::of(object).iter().filter(|&&it| is_own(it)) {
        let advertised = search.claims.advertised(object, field);
        let most = match advertised {
            Some(most) if field == Field::Pages && reach == Reach::QpCap => most.saturating_add(1),
            _ => advertised.unwrap_or(UNADVERTISED).saturating_mul(REACH),
        };
        let row = Row {
            limit: largest(
                search,
                least,
                field,
                advertised.unwrap_or(FIRST_GUESS),
                most,
            )?,
            raised: None,
            advertised,
        };
        alone.push(row, GFP_KERNEL)?;
    }

    for row in &alone {
        rows.push(*row, GFP_KERNEL)?;
        for &(rival, usual) in rivals(row.limit.field) {
            let limit = alone.iter().find(|it| it.limit.field == rival);
            let top = limit.map_or(0, |it| it.limit.largest());
            let usual = usual.iter().copied().filter(|&it| it < top);
            let mut depth = row.limit.largest();
            for value in Iterator::chain(usual, [top]).filter(|&it| it > rival.min_value()) {
                let most = row.limit.largest().saturating_add(1);
                let limit = largest(
                    search,
                    least.with(rival, value),
                    row.limit.field,
                    depth,
                    most,
                )?;
                depth = limit.largest();
                let raised = Some(rival);
                rows.push(
                    Row {
                        limit,
                        raised,
                        ..*row
                    },
                    GFP_KERNEL,
                )?;
            }
        }
    }
    Ok(None)
}
