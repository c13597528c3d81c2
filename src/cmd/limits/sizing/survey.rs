// SPDX-License-Identifier: GPL-2.0

//! The largest value of each field of an object.

use super::{
    search::{Bound, Limit, Search},
    Refusal, SearchDevice,
};
use crate::{
    ib::types::{CreateRequest, Field, Object},
    ledger::analysis::shortage::Shortage,
};
use kernel::prelude::*;

/// On a driver that never refuses, the search ends at this multiple of the advertised value.
const MAX_MULTIPLE: u32 = 16;
/// What is taken for the advertised value where there is none, as for inline bytes.
const UNADVERTISED: u32 = 4096;
/// The first value to try in that case.
const FIRST_GUESS: u32 = 1;

/// How far a survey goes past the advertised sizes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SurveyRange {
    /// Not at all.
    Advertised,
    /// Until the device refuses, except that an MR gets only one page more. A driver may allocate
    /// the page list before it checks the length, and log the failure of so large an allocation.
    PastAdvertised,
    /// Until the device refuses.
    Full,
}

/// One limit of an object.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SurveyRow {
    /// What was found.
    pub(crate) limit: Limit,
    /// The first other field that was above its minimum, if any.
    pub(crate) raised: Option<Field>,
    /// What the device advertises.
    pub(crate) advertised: Option<u32>,
}

impl SurveyRow {
    /// Returns the advertised value, if it applies to this row and was not reached.
    ///
    /// A device need not grant the maxima of two fields at once.
    pub(crate) fn unmet_advertised(&self) -> Option<u32> {
        let is_unmet = |&max: &u32| self.raised.is_none() && self.limit.largest() < max;
        self.advertised.filter(is_unmet)
    }

    /// Tells whether the device's own size limit is below what it advertises.
    pub(crate) fn is_falsely_advertised(&self) -> bool {
        let is_size_limit = matches!(
            self.limit.bound,
            Bound::Refused(refusal) if refusal.cause() == Shortage::Size
        );
        is_size_limit && self.unmet_advertised().is_some()
    }
}

/// Returns the fields that lower the limit of the depth `field`, each with its usual values.
pub(super) fn competing_fields(field: Field) -> &'static [(Field, &'static [u32])] {
    match field {
        Field::SendWr | Field::RdmaCtxs => &[(Field::SendSge, &[4, 16]), (Field::Inline, &[256])],
        Field::RecvWr => &[(Field::RecvSge, &[])],
        _ => &[],
    }
}

/// Adds the limits of the object of `request` to `rows`.
///
/// Returns the refusal instead, if not even the smallest such object is granted.
#[inline(never)]
pub(crate) fn survey(
    search: &mut Search<impl SearchDevice>,
    request: CreateRequest,
    range: SurveyRange,
    rows: &mut KVVec<SurveyRow>,
) -> Result<Option<Refusal>> {
    let smallest = request.smallest();
    if let Err(refusal) = search.try_create(&smallest, None)? {
        return Ok(Some(refusal));
    }
    let mut survey = Survey {
        search,
        smallest,
        range,
    };

    // The CQ of a QP is surveyed as a CQ, and `rdma_ctxs` only asks for more send requests.
    let is_surveyed = |field| match field {
        Field::Cqe => request.object == Object::Cq,
        _ => field != Field::RdmaCtxs,
    };
    let mut single_rows = KVVec::new();
    for &field in Field::of(request.object) {
        if is_surveyed(field) {
            survey.add_single(field, &mut single_rows)?;
        }
    }
    for row in &single_rows {
        push_row(rows, &row.limit, None, row.advertised)?;
        survey.add_combined(row, &single_rows, rows)?;
    }
    Ok(None)
}

/// Adds the limit of `field` to `rows`, with the other sizes as in `base`, which must be granted.
#[inline(never)]
pub(crate) fn survey_field(
    search: &mut Search<impl SearchDevice>,
    base: &CreateRequest,
    field: Field,
    range: SurveyRange,
    rows: &mut KVVec<SurveyRow>,
) -> Result {
    let mut survey = Survey {
        search,
        smallest: *base,
        range,
    };
    survey.add_single(field, rows)?;
    if let Some(row) = rows.last_mut() {
        row.raised = base.raised_fields().next();
    }
    Ok(())
}

/// The survey of one sort of object.
struct Survey<'a, D> {
    search: &'a mut Search<D>,
    smallest: CreateRequest,
    range: SurveyRange,
}

impl<D: SearchDevice> Survey<'_, D> {
    /// Adds the limit of `field` with every other field at its minimum.
    #[inline(never)]
    fn add_single(&mut self, field: Field, rows: &mut KVVec<SurveyRow>) -> Result {
        let advertised = self.search.caps.advertised(self.smallest.object, field);
        let is_capped = field == Field::Pages && self.range == SurveyRange::PastAdvertised;
        let max = match advertised {
            Some(pages) if is_capped => pages.saturating_add(1),
            _ => advertised
                .unwrap_or(UNADVERTISED)
                .saturating_mul(MAX_MULTIPLE),
        };
        let guess = advertised.unwrap_or(FIRST_GUESS);
        self.add(field, None, guess, max, rows).map(drop)
    }

    /// Adds the limits of the depth in `single` as each field that competes with it is raised.
    fn add_combined(
        &mut self,
        single: &SurveyRow,
        single_rows: &[SurveyRow],
        rows: &mut KVVec<SurveyRow>,
    ) -> Result {
        let field = single.limit.field;
        let max = single.limit.largest().saturating_add(1);
        for &(competitor, usual_values) in competing_fields(field) {
            let own_row = single_rows.iter().find(|row| row.limit.field == competitor);
            let top = own_row.map_or(0, |row| row.limit.largest());
            let usual_values = usual_values.iter().copied().filter(|&value| value < top);
            let values = Iterator::chain(usual_values, [top]);

            // The depth only falls as the competitor rises, so each result is the next guess.
            let mut depth = single.limit.largest();
            for value in values.filter(|&value| value > competitor.min_value()) {
                depth = self.add(field, Some((competitor, value)), depth, max, rows)?;
            }
        }
        Ok(())
    }

    /// Finds the limit of `field`, with one other field `raised` or none. Adds it and returns it.
    #[inline(never)]
    fn add(
        &mut self,
        field: Field,
        raised: Option<(Field, u32)>,
        guess: u32,
        max: u32,
        rows: &mut KVVec<SurveyRow>,
    ) -> Result<u32> {
        let base = raised.map_or(self.smallest, |(other, value)| {
            self.smallest.with(other, value)
        });
        let advertised = self.search.caps.advertised(base.object, field);
        let ceiling = advertised.filter(|_| self.range == SurveyRange::Advertised);
        let max = max.min(ceiling.unwrap_or(max));

        let mut limit = self.search.largest(&base, field, guess, max)?;
        if ceiling == Some(limit.largest()) {
            limit.bound = Bound::Advertised;
        }
        push_row(rows, &limit, raised.map(|(other, _)| other), advertised)?;
        Ok(limit.largest())
    }
}

#[inline(never)]
fn push_row(
    rows: &mut KVVec<SurveyRow>,
    limit: &Limit,
    raised: Option<Field>,
    advertised: Option<u32>,
) -> Result {
    let row = SurveyRow {
        limit: *limit,
        raised,
        advertised,
    };
    Ok(rows.push(row, GFP_KERNEL)?)
}
