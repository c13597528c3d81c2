// SPDX-License-Identifier: GPL-2.0

//! Why a request is refused, and what would be granted.

use super::{
    search::{Bound, Limit, Search},
    survey::competing_fields,
    Refusal, SearchDevice,
};
use crate::{
    ib::types::{CreateRequest, Field, MrType, Object, ObjectAttrs, Receives},
    ledger::analysis::shortage::Shortage,
    sys::compat::EOPNOTSUPP,
};
use kernel::prelude::*;

/// Whether a request is granted, and if not, why.
pub(crate) enum Diagnosis {
    /// It was granted, with these sizes.
    Granted(ObjectAttrs),
    /// It was refused, and so was the smallest object of its sort. This is that one's refusal.
    Exhausted(Refusal),
    /// The smallest of its variant is refused, and an ordinary object is granted.
    Unsupported(Refusal, Variant),
    /// It was refused, but the device's answers contradict each other.
    Unsteady(Refusal),
    /// It was refused, and a smaller one is granted.
    TooLarge(Refusal, Workaround),
}

/// What makes a request one for an unusual sort of object.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Variant {
    /// It is for an MR of this type, or for a QP with such MRs.
    Mrs(MrType),
    /// It is for a QP that receives in this way.
    Qps(Receives),
}

impl Diagnosis {
    /// Returns the cause of the refusal, which is [`Shortage::Size`] if nothing ran out.
    pub(crate) fn cause(&self) -> Shortage {
        match self {
            Self::Granted(_) => Shortage::Size,
            Self::Exhausted(refusal) if refusal.error() == Some(EOPNOTSUPP) => {
                Shortage::Unsupported
            }
            Self::Unsupported(..) => Shortage::Unsupported,
            Self::Exhausted(refusal) | Self::Unsteady(refusal) => refusal.shortage(),
            Self::TooLarge(refusal, _) => refusal.cause(),
        }
    }

    /// Returns the [`Refusal::part`] for which something ran out, if there is one.
    pub(crate) fn lacking_part(&self) -> Option<Object> {
        match self {
            Self::Granted(_) | Self::Unsupported(..) => None,
            Self::Exhausted(refusal) | Self::Unsteady(refusal) | Self::TooLarge(refusal, _) => {
                refusal.part().filter(|_| self.cause() != Shortage::Size)
            }
        }
    }
}

/// The lower sizes with which a refused request is granted.
pub(crate) struct Workaround {
    /// The fields to lower, the one most to blame first.
    pub(crate) cuts: KVVec<Limit>,
    /// Whether all the cuts are needed. If not, any one is enough, with the rest unchanged.
    pub(crate) needs_all: bool,
    /// The request after the first cut, or after all if they are needed.
    pub(crate) works: CreateRequest,
    /// What that was granted.
    pub(crate) granted: ObjectAttrs,
    /// The higher limits that the field of the first cut has with fewer SGEs or inline bytes.
    pub(crate) trade_offs: KVVec<Limit>,
}

impl Workaround {
    fn new(works: CreateRequest, granted: ObjectAttrs) -> Self {
        Self {
            cuts: KVVec::new(),
            needs_all: false,
            works,
            granted,
            trade_offs: KVVec::new(),
        }
    }
}

/// Tries `request`, and finds out why if it is refused.
pub(crate) fn diagnose(
    search: &mut Search<impl SearchDevice>,
    request: CreateRequest,
) -> Result<Diagnosis> {
    let mut result = classify(search, &request);
    if let Ok(diagnosis @ (Diagnosis::Exhausted(_) | Diagnosis::TooLarge(..))) = &mut result {
        blame_variant(search, &request, diagnosis)?;
    }
    // The result is completed in place, since each copy would be on the stack during the search.
    if let Ok(Diagnosis::TooLarge(refusal, workaround)) = &mut result {
        if !find_cuts(search, &request, workaround)? {
            return Ok(Diagnosis::Unsteady(*refusal));
        }
        // Only the search for the largest value can tell a pool from a size limit.
        let at_limit = workaround.cuts.first().and_then(|cut| cut.bound.refusal());
        let of_pool = at_limit.filter(|refusal| refusal.cause() == Shortage::Pool);
        *refusal = of_pool.unwrap_or(*refusal);
        find_trade_offs(search, &request, workaround)?;
    }
    result
}

/// Tries `request`. If it is too large, the workaround is the smallest request, with no cuts.
#[inline(never)]
fn classify(search: &mut Search<impl SearchDevice>, request: &CreateRequest) -> Result<Diagnosis> {
    let smallest = request.smallest();
    Ok(match search.try_create(request, None)? {
        Ok(granted) => Diagnosis::Granted(granted),
        Err(first) => match search.try_create(&smallest, None)? {
            Err(refusal) => Diagnosis::Exhausted(refusal),
            // The sizes are to blame only if the request is still refused now.
            Ok(granted) => match search.try_create(request, None)? {
                Ok(_) => Diagnosis::Unsteady(first),
                Err(refusal) => Diagnosis::TooLarge(refusal, Workaround::new(smallest, granted)),
            },
        },
    })
}

/// Replaces `diagnosis` if what `request` is refused for is its variant, and not its sizes.
#[inline(never)]
fn blame_variant(
    search: &mut Search<impl SearchDevice>,
    request: &CreateRequest,
    diagnosis: &mut Diagnosis,
) -> Result {
    let ObjectAttrs {
        mrs,
        mr_type,
        receives,
        ..
    } = request.attrs;
    let variants = [
        (receives != Receives::Own).then_some(Variant::Qps(receives)),
        (mrs > 0 || mr_type != MrType::MemReg).then_some(Variant::Mrs(mr_type)),
    ];
    for variant in variants.into_iter().flatten() {
        let mut unusual = request.smallest();
        if variant == Variant::Mrs(mr_type) {
            unusual.object = Object::Mr;
            unusual.attrs.receives = Receives::Own;
        }
        let Err(refusal) = search.try_create(&unusual, None)? else {
            continue;
        };
        unusual.attrs = ObjectAttrs::MIN;
        let is_lacking = refusal.error() == Some(EOPNOTSUPP);
        if is_lacking || refusal.cause() == Shortage::Size && search.grants(&unusual, None)? {
            *diagnosis = Diagnosis::Unsupported(refusal, variant);
            break;
        }
    }
    Ok(())
}

/// Fills in the cuts that make `request` work. Returns false if the device contradicts itself.
#[inline(never)]
fn find_cuts(
    search: &mut Search<impl SearchDevice>,
    request: &CreateRequest,
    workaround: &mut Workaround,
) -> Result<bool> {
    let cuts = &mut workaround.cuts;
    *cuts = single_cuts(search, request)?;
    workaround.needs_all = cuts.is_empty();
    if workaround.needs_all {
        *cuts = joint_cuts(search, request)?;
    }
    let Some(blamed) = cuts.first() else {
        return Ok(false);
    };
    workaround.works = blamed.request;
    let Ok(granted) = search.try_create(&blamed.request, None)? else {
        return Ok(false);
    };
    workaround.granted = granted;
    Ok(cuts.iter().all(|cut| {
        cut.largest() < request.get(cut.field) && !matches!(cut.bound, Bound::Unsteady(_))
    }))
}

/// Adds to `cuts` the limit of `field` in `base`, which is known to be below `asked`.
#[inline(never)]
fn add_cut(
    search: &mut Search<impl SearchDevice>,
    base: &CreateRequest,
    field: Field,
    asked: u32,
    cuts: &mut KVVec<Limit>,
) -> Result<u32> {
    let advertised = search.caps.advertised(base.object, field);
    let guess = advertised.unwrap_or(asked).min(asked.saturating_sub(1));
    let cut = search.largest(base, field, guess, asked)?;
    cuts.push(cut, GFP_KERNEL)?;
    Ok(cut.largest())
}

/// Finds each field that is enough to lower by itself.
fn single_cuts(
    search: &mut Search<impl SearchDevice>,
    request: &CreateRequest,
) -> Result<KVVec<Limit>> {
    let mut cuts = KVVec::new();
    for field in request.raised_fields() {
        let base = request.with(field, field.min_value());
        if search.grants(&base, None)? {
            add_cut(search, &base, field, request.get(field), &mut cuts)?;
        }
    }
    Ok(cuts)
}

/// Builds a request that works, by raising each field of the smallest one as far as it will go.
///
/// The depths come last, so it is they that are cut to make room for the SGEs.
fn joint_cuts(
    search: &mut Search<impl SearchDevice>,
    request: &CreateRequest,
) -> Result<KVVec<Limit>> {
    let mut cuts = KVVec::new();
    let mut works = request.smallest();
    for field in request.raised_fields().rev() {
        let mut value = request.get(field);
        if !search.grants(&works.with(field, value), Some(field))? {
            value = add_cut(search, &works, field, value, &mut cuts)?;
        }
        works = works.with(field, value);
    }
    cuts.reverse();
    // The search for each cut had the later fields at their minimum.
    for cut in cuts.iter_mut() {
        cut.request = works;
    }
    Ok(cuts)
}

/// Finds how far the field of the first cut can rise as each competing field is lowered.
#[inline(never)]
fn find_trade_offs(
    search: &mut Search<impl SearchDevice>,
    request: &CreateRequest,
    workaround: &mut Workaround,
) -> Result {
    let Workaround {
        cuts,
        works,
        trade_offs,
        ..
    } = workaround;
    let field = cuts.first().ok_or(EINVAL)?.field;
    let asked = request.get(field);
    // Lists the limit of `field` in `base` if that is a gain, and returns it.
    let mut raise = |base: CreateRequest| -> Result<u32> {
        let from = base.get(field);
        let limit = search.largest(&base, field, from, asked)?;
        if limit.largest() > from && !matches!(limit.bound, Bound::Unsteady(_)) {
            trade_offs.push(limit, GFP_KERNEL)?;
        }
        Ok(limit.largest())
    };

    let mut all_lowered = *works;
    let mut lowered_fields = 0;
    for &(competitor, _) in competing_fields(field) {
        let current = works.get(competitor);
        let min = competitor.min_value();
        if current <= min {
            continue;
        }
        let fractions = [current / 2, current / 4].into_iter();
        let mut reached = works.get(field);
        for value in Iterator::chain(fractions.filter(|&value| value > min), [min]) {
            reached = raise(works.with(competitor, value).with(field, reached))?;
        }
        let best = reached.max(all_lowered.get(field));
        all_lowered = all_lowered.with(competitor, min).with(field, best);
        lowered_fields += 1;
    }
    // SGEs and inline bytes often share space in a request, so that lowering one gains nothing.
    if lowered_fields > 1 {
        raise(all_lowered)?;
    }
    Ok(())
}
