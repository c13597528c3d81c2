// SPDX-License-Identifier: GPL-2.0

//! Hands a question on to the program, which asks it again as a process.
//!
//! The fact has the bounds of this run's search, so that the program's goes no further.
//! `tools/user/src/limits.rs` reads it.

use super::{
    accounted::AccountedSearch,
    keys::{Limits, LimitsMode},
    sizing::{survey::SurveyRange, SearchDevice},
};
use crate::{
    ib::types::{Field, ObjectAttrs, Receives},
    report::{record, Record},
    run::Job,
    util::text::{Named, Text},
};
use kernel::prelude::*;

/// Records the question of `limits`, and whose answer the run has.
#[inline(never)]
pub(super) fn delegate(
    job: &Job,
    limits: &Limits,
    search: &AccountedSearch<'_>,
    range: SurveyRange,
) -> Result {
    let (request, caps) = (&limits.request, &search.caps);
    let largest = match limits.mode {
        LimitsMode::Largest(field) => Some(field.name()),
        _ => None,
    };
    let fact = record! {
        "device": Text::of(job.port()?.device().name()),
        "object": request.object.name(),
        "qp_type": request.qp_type.name(),
        "has_receives": request.attrs.receives != Receives::None,
        "has_srq": request.attrs.receives == Receives::Srq,
        "sizes": sizes(&request.attrs),
        "is_survey": limits.mode == LimitsMode::Survey,
        "largest": largest,
        "may_pass_advertised": range != SurveyRange::Advertised,
        "advertised": sizes(&caps.sizes),
        "srq_wr": caps.srq.recv_wr,
        "srq_sge": caps.srq.recv_sge,
        "max_contiguous": caps.max_contiguous,
        "max_bytes": search.device.max_bytes(),
    };
    let mut run = job.run.lock();
    run.facts.set("process_question", fact)?;
    run.note("these are a kernel consumer's figures; the rdmastress program asks for a process too")
}

fn sizes(attrs: &ObjectAttrs) -> Result<Record> {
    let mut sizes = record! { "cqe": attrs.cqe }?;
    for &field in Field::ALL.iter().filter(|&&field| field != Field::Cqe) {
        sizes.set(field.name(), attrs.get(field))?;
    }
    Ok(sizes)
}
