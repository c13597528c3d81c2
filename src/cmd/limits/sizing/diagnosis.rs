// SPDX-License-Identifier: GPL-2.0

//! Why a request is refused, and what would be granted.

use super::{
    search::{Bound, Limit, Search},
    survey::rivals,
    Bench, Denial,
};
use crate::{
    ib::types::{CreateRequest, Field, ObjectAttrs},
    ledger::analysis::shortage::Shortage,
};
use kernel::prelude::*;

/// What came of a request.
pub(crate) enum Diagnosis {
    /// It was granted, with these sizes.
    Granted(ObjectAttrs),
    /// It was refused, and so was the least of its sort. This is the refusal of that one.
    Exhausted(Denial),
    /// It was refused, but the device's answers contradict each other.
    Unsteady(Denial),
    /// It was refused, and a smaller one is granted.
    TooLarge(Denial, Remedy),
}

/// How to get a request granted.
pub(crate) struct Remedy {
    /// The fields to lower, the one most to blame first.
    pub(crate) cuts: KVVec<Limit>,
    /// Whether all the cuts are needed. If not, any one is enough, with the rest unchanged.
    pub(crate) needs_all: bool,
    /// The request after the first cut, or after all if they are needed.
    pub(crate) works: CreateRequest,
    /// What that was granted.
    pub(crate) granted: ObjectAttrs,
    /// How much less the first cut takes with fewer SGEs or inline bytes.
    pub(crate) trade_offs: KVVec<Limit>,
}

/// Tries `request`, and finds out why if it is refused.
pub(crate) fn diagnose(
    search: &mut Search<impl Bench>,
    request: CreateRequest,
) -> Result<Diagnosis> {
    let first = match search.ask(&request, None)? {
        Ok(granted) => return Ok(Diagnosis::Granted(granted)),
        Err(denial) => denial,
    };
    if let Err(denial) = search.ask(&request.smallest(), None)? {
        return Ok(Diagnosis::Exhausted(denial));
    }
    let Err(denial) = search.ask(&request, None)? else {
        return Ok(Diagnosis::Unsteady(first));
    };

    let mut cuts = single_cuts(search, request)?;
    let (needs_all, works) = match cuts.first() {
        Some(cut) => (false, cut.request),
        None => (true, joint_cuts(search, request, &mut cuts)?),
    };
    let is_steady = |cut: &Limit| {
        cut.largest() < request.get(cut.field) && !matches!(cut.bound, Bound::Unsteady(_))
    };
    let blamed = cuts.first().filter(|_| cuts.iter().all(is_steady));
    let (Some(blamed), Ok(granted)) = (blamed, search.ask(&works, None)?) else {
        return Ok(Diagnosis::Unsteady(denial));
    };
    // Only the search for the largest value can tell a pool from a size limit.
    let at_limit = blamed.bound.denial();
    let pooled = at_limit.filter(|denial| denial.cause() == Shortage::Pool);
    let denial = pooled.unwrap_or(denial);
    let trade_offs = trade_offs(search, works, blamed.field, request.get(blamed.field))?;
    let remedy = Remedy {
        cuts,
        needs_all,
        works,
        granted,
        trade_offs,
    };
    Ok(Diagnosis::TooLarge(denial, remedy))
}

/// Returns the fields of `request` that could be lowered.
fn raised(request: CreateRequest) -> impl DoubleEndedIterator<Item = Field> {
    let fields = Field::of(request.object).iter().copied();
    fields.filter(move |&field| request.get(field) > field.min_value())
}

/// Raises `field` of `base` towards `asked`, which is known to be refused.
fn cut(
    search: &mut Search<impl Bench>,
    base: CreateRequest,
    field: Field,
    asked: u32,
) -> Result<Limit> {
    let advertised = search.claims.advertised(base.object, field);
    let guess = advertised.unwrap_or(asked).min(asked.saturating_sub(1));
    search.largest(base, field, guess, asked)
}

/// Finds each field that is enough to lower by itself.
fn single_cuts(search: &mut Search<impl Bench>, request: CreateRequest) -> Result<KVVec<Limit>> {
    let mut cuts = KVVec::new();
    for field in raised(request) {
        let base = request.with(field, field.min_value());
        if search.ask(&base, None)?.is_ok() {
            cuts.push(cut(search, base, field, request.get(field))?, GFP_KERNEL)?;
        }
    }
    Ok(cuts)
}

/// Builds a request that works from the least one. The depths come last, and get what is left.
fn joint_cuts(
    search: &mut Search<impl Bench>,
    request: CreateRequest,
    cuts: &mut KVVec<Limit>,
) -> Result<CreateRequest> {
    let mut works = request.smallest();
    for field in raised(request).rev() {
        let whole = works.with(field, request.get(field));
        if search.ask(&whole, Some(field))?.is_ok() {
            works = whole;
        } else {
            let cut = cut(search, works, field, request.get(field))?;
            works = cut.request;
            cuts.push(cut, GFP_KERNEL)?;
        }
    }
    cuts.reverse();
    // A field that fitted later was at its least during the search.
    for cut in cuts.iter_mut() {
        cut.request = works;
    }
    Ok(works)
}

/// Finds how far `field` of `works` can rise towards `asked` as its rivals are halved.
fn trade_offs(
    search: &mut Search<impl Bench>,
    works: CreateRequest,
    field: Field,
    asked: u32,
) -> Result<KVVec<Limit>> {
    let rivals = || rivals(field).iter().map(|&(rival, _)| rival);
    let mut trades = KVVec::<Limit>::new();
    // Returns the value that `base` reaches.
    let mut offer = |base: CreateRequest| -> Result<u32> {
        let from = base.get(field);
        let limit = search.largest(base, field, from, asked)?;
        if limit.largest() > from && !matches!(limit.bound, Bound::Unsteady(_)) {
            trades.push(limit, GFP_KERNEL)?;
        }
        Ok(limit.largest())
    };

    let (mut best, mut lowered) = (works.get(field), 0);
    for rival in rivals().filter(|&it| works.get(it) > it.min_value()) {
        let (from, mut reached) = (works.get(rival), works.get(field));
        let halves = [from / 2, from / 4].into_iter();
        let halves = halves.filter(|&it| it > rival.min_value());
        for value in Iterator::chain(halves, [rival.min_value()]) {
            reached = offer(works.with(rival, value).with(field, reached))?;
        }
        (best, lowered) = (best.max(reached), lowered + 1);
    }
    // SGEs and inline bytes often share their room, so that neither helps alone.
    if lowered > 1 {
        let least = rivals().fold(works, |it, rival| it.with(rival, rival.min_value()));
        offer(least.with(field, best))?;
    }
    Ok(trades)
}
