// SPDX-License-Identifier: GPL-2.0

//! `limits` with sizes: whether the device grants them, and if not, why.

use super::{
    accounted::{self, raised_keys, AccountedSearch},
    keys::{variant_keys, Limits, LimitsMode},
    process::delegate,
    sizing::{
        diagnosis::{diagnose, Diagnosis, Variant, Workaround},
        search::Limit,
        survey::{survey_field, SurveyRange, SurveyRow},
        Refusal, SearchDevice,
    },
    survey::record_rows,
};
use crate::{
    cmd::admission::{DeviceCaps, Policy},
    drivers::{arithmetic::SizeLimit, Driver},
    ib::types::{CreateRequest, Field, Object, ObjectAttrs, QpCap, Receives},
    ledger::analysis::shortage::Shortage,
    report::{record, Finding, Kind, Record, Run, Value},
    run::{refusal::report_holders, Job, Scenario, Worker},
    sys::compat::EOPNOTSUPP,
    util::text::{display, errno, joined, text, Named, Text},
};
use core::fmt;
use kernel::prelude::*;

/// The run that tries the user's own sizes.
pub(super) struct RequestRun {
    pub(super) limits: Limits,
    pub(super) policy: Policy,
}

impl fmt::Display for RequestRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.limits.fmt(f)
    }
}

impl Scenario for RequestRun {
    fn title(&self) -> Result<Text> {
        let request = self.limits.request;
        let largest = display(|f| match self.limits.mode {
            LimitsMode::Largest(field) => write!(f, " {field}=max"),
            _ => Ok(()),
        });
        let space = request.raised_fields().next().map_or("", |_| " ");
        text!(
            "limits obj={}{largest}{space}{}{}",
            request.object,
            raised_keys(request),
            variant_keys(&self.limits.request.attrs)
        )
    }

    fn run(&self, worker: &Worker<'_>) -> Result {
        check_resize(&self.limits, worker.job())?;
        accounted::run(worker, &self.limits, self.policy, &|search| {
            if !self.fits(worker.job(), search)? {
                return Ok(None);
            }
            delegate(
                worker.job(),
                &self.limits,
                search,
                SurveyRange::PastAdvertised,
            )?;
            let largest = self.with_largest(worker.job(), search)?;
            largest.as_deref().unwrap_or(self).answer(worker, search)
        })
    }
}

impl RequestRun {
    /// If a size is `max`, and the others are granted, finds it and returns the run for that value.
    #[inline(never)]
    fn with_largest(
        &self,
        job: &Job,
        search: &mut AccountedSearch<'_>,
    ) -> Result<Option<KBox<Self>>> {
        let base = &self.limits.request;
        let LimitsMode::Largest(field) = self.limits.mode else {
            return Ok(None);
        };
        if !search.grants(base, None)? {
            return Ok(None);
        }
        // This is no more than a request for a large number would try.
        let range = if self.limits.force {
            SurveyRange::Full
        } else {
            SurveyRange::PastAdvertised
        };
        let mut rows = KVVec::new();
        survey_field(search, base, field, range, &mut rows)?;
        self.record_largest(job, &rows).map(Some)
    }

    #[inline(never)]
    fn record_largest(&self, job: &Job, rows: &[SurveyRow]) -> Result<KBox<Self>> {
        record_rows(job, self.policy, rows, 0)?;
        let limit = &rows.first().ok_or(EINVAL)?.limit;
        record_arithmetic(job, limit, limit.largest().saturating_add(1))?;
        let limits = Limits {
            mode: LimitsMode::Request,
            request: limit.request,
            ..self.limits
        };
        Ok(KBox::new(Self { limits, ..*self }, GFP_KERNEL)?)
    }

    /// Tries the request, and returns the one that works, if one does.
    #[inline(never)]
    fn answer(
        &self,
        worker: &Worker<'_>,
        search: &mut AccountedSearch<'_>,
    ) -> Result<Option<CreateRequest>> {
        match &diagnose(search, self.limits.request) {
            Ok(diagnosis) => self.record(&search.caps, diagnosis, worker),
            Err(error) => Err(*error),
        }
    }

    /// Tells whether there is memory for the request, and records it if not.
    #[inline(never)]
    fn fits(&self, job: &Job, search: &AccountedSearch<'_>) -> Result<bool> {
        if search.caps.footprint(&self.limits.request) <= search.device.max_bytes() {
            return Ok(true);
        }
        let reason = "not tried: it could take nearly all the memory that is available";
        job.run.lock().mark_inconclusive(reason).map(|()| false)
    }

    /// Records `diagnosis`, and returns the request that works, if one does.
    #[inline(never)]
    fn record(
        &self,
        caps: &DeviceCaps,
        diagnosis: &Diagnosis,
        worker: &Worker<'_>,
    ) -> Result<Option<CreateRequest>> {
        let asked = self.limits.request;
        let refused = diagnosis.lacking_part().unwrap_or(asked.object);
        report_holders(worker, refused, diagnosis.cause())?;
        if let Diagnosis::TooLarge(_, workaround) = diagnosis {
            if let Some(cut) = workaround.cuts.first() {
                record_arithmetic(worker.job(), cut, asked.get(cut.field))?;
            }
        }
        let run = &mut *worker.job().run.lock();
        let works = match diagnosis {
            Diagnosis::Granted(granted) => Some((asked, *granted)),
            Diagnosis::TooLarge(_, workaround) => Some((workaround.works, workaround.granted)),
            Diagnosis::Exhausted(_) | Diagnosis::Unsupported(..) | Diagnosis::Unsteady(_) => None,
        };
        self.record_sizes(caps, works, run)?;
        if let Diagnosis::Granted(granted) = diagnosis {
            check_cq_size(caps, &asked, *granted, run)?;
        }
        self.record_refusal(caps, diagnosis, run)?;
        Ok(works.map(|(request, _)| request))
    }

    /// Records the sizes that were asked for, those that work, and those that these were granted.
    #[inline(never)]
    fn record_sizes(
        &self,
        caps: &DeviceCaps,
        works: Option<(CreateRequest, ObjectAttrs)>,
        run: &mut Run,
    ) -> Result {
        let asked = self.limits.request;
        let rows = asked.fields().map(|field| {
            record! {
                "field": field.name(),
                "advertised": caps.advertised(asked.object, field),
                "asked": asked.get(field),
                "works": works.map(|(request, _)| request.get(field)),
                "granted": works.map(|(_, granted)| granted.get(field)),
            }
        });
        run.facts.set("sizes", Value::list(rows))?;

        if asked.get(Field::RdmaCtxs) > 0 {
            let needed = caps.needed(&asked).queues.send_wr;
            let mrs = caps.pooled_mrs(&asked);
            let max_send_wr = caps.sizes.queues.send_wr;
            run.facts
                .set("with_rdma_ctxs", record! { "send_wr": needed, "mrs": mrs })?;
            if needed > max_send_wr {
                run.note(format_args!(
                    "with rdma_ctxs the QP needs {needed} send requests, and the core silently \
                     lowers that to the advertised {max_send_wr}"
                ))?;
            }
        }
        let Some((works, granted)) = works else {
            return Ok(());
        };
        run.facts.set("estimated_bytes", caps.estimate(&works))?;
        match asked.object {
            Object::Qp => record_safe_cq(caps, &works, granted, run),
            _ => Ok(()),
        }
    }

    /// Records the finding, if the request was refused.
    #[inline(never)]
    fn record_refusal(&self, caps: &DeviceCaps, diagnosis: &Diagnosis, run: &mut Run) -> Result {
        let noun = self.limits.request.object.noun();
        let cause = diagnosis.cause();
        let (refusal, advice) = match diagnosis {
            Diagnosis::Granted(_) => return Ok(()),
            Diagnosis::Exhausted(refusal) if refusal.error() == Some(EOPNOTSUPP) => {
                return run.skip(format_args!(
                    "the driver does not support this sort of {noun}"
                ))
            }
            Diagnosis::Unsupported(refusal, variant) => {
                return record_unsupported(caps, refusal, *variant, run)
            }
            Diagnosis::Exhausted(refusal) => {
                let advice = text!("even the smallest {noun} is refused, so no size would help");
                (refusal, advice?)
            }
            Diagnosis::Unsteady(refusal) => {
                let advice = text!("refusals come and go, so no field can be blamed");
                (refusal, advice?)
            }
            Diagnosis::TooLarge(refusal, workaround) => (refusal, advice(workaround)?),
        };
        let outcome = display(|f| match *refusal {
            Refusal::Failed { .. } => match diagnosis.lacking_part() {
                Some(part) => write!(f, "is refused with {refusal} for its {}", part.noun()),
                None => write!(f, "is refused with {refusal}"),
            },
            Refusal::Short {
                field,
                needed,
                granted,
            } => write!(
                f,
                "is created, but with {field}={granted} for the {needed} needed"
            ),
        });
        let summary = text!("the {noun} {outcome}: {}; {advice}", cause.explanation())?;
        let mut facts = record! {
            "errno": refusal.error().map(|error| Text::of(errno(error))),
            "cause": cause.name(),
        }?;
        if let Diagnosis::TooLarge(_, workaround) = diagnosis {
            self.describe_workaround(workaround, &mut facts)?;
        }
        // A brief shortage that no ledger saw would be no fault of the request or of the device.
        if cause == Shortage::Unknown && refusal.is_unexplained() {
            run.facts.set("refusal", facts)?;
            return run.mark_inconclusive(summary);
        }
        run.find(Finding::new(Kind::Limit, summary)?.with_facts(facts))
    }

    /// Adds `workaround` to the facts of a finding.
    #[inline(never)]
    fn describe_workaround(&self, workaround: &Workaround, facts: &mut Record) -> Result {
        let asked = self.limits.request;
        let blamed = workaround.cuts.first();
        let cuts = workaround.cuts.iter().map(|cut| {
            record! {
                "field": cut.field.name(),
                "asked": asked.get(cut.field),
                "largest": cut.largest(),
                "one_more": cut.bound.refusal().map(Text::of),
            }
        });
        let trade_offs = workaround.trade_offs.iter().map(|limit| {
            let request = limit.request;
            let is_lowered = |&&field: &&Field| {
                field != limit.field && request.get(field) != workaround.works.get(field)
            };
            let key = |&field| display(move |f| write!(f, "{field}={}", request.get(field)));
            record! {
                "with": Text::of(joined(Field::ALL.iter().filter(is_lowered).map(key), " ")),
                "field": limit.field.name(),
                "largest": limit.largest(),
            }
        });
        let works = Limits {
            mode: LimitsMode::Request,
            request: workaround.works,
            ..self.limits
        };
        facts.set("field", blamed.map(|cut| cut.field.name()))?;
        facts.set("largest", blamed.map(Limit::largest))?;
        facts.set("needs_all_cuts", workaround.needs_all)?;
        facts.set("cuts", Value::list(cuts))?;
        facts.set("trade_offs", Value::list(trade_offs))?;
        facts.set("works", Text::of(works))
    }
}

/// Records that the device refuses every object of `variant`.
fn record_unsupported(
    caps: &DeviceCaps,
    refusal: &Refusal,
    variant: Variant,
    run: &mut Run,
) -> Result {
    let (objects, key, is_advertised) = match variant {
        Variant::Mrs(mr_type) => (
            text!("MRs of type {mr_type}")?,
            "mr_type",
            Some(caps.sizes.pages > 0),
        ),
        Variant::Qps(Receives::Srq) => (text!("QPs on an SRQ")?, "srq", None),
        Variant::Qps(_) => (text!("QPs without a receive queue")?, "recv_wr", None),
    };
    if refusal.error() == Some(EOPNOTSUPP) {
        return run.skip(format_args!("the driver does not support {objects}"));
    }
    let claim = match is_advertised {
        Some(true) => "; the device advertises them",
        Some(false) => "; the device does not advertise them",
        None => "",
    };
    let summary = text!(
        "{objects} are refused with {refusal} at any size, while ordinary ones are granted{claim}"
    )?;
    run.find(Finding::new(Kind::Limit, summary)?.with_facts(record! {
        "errno": refusal.error().map(|error| Text::of(errno(error))),
        "cause": Shortage::Unsupported.name(),
        "field": key,
        "advertised": is_advertised,
    }?))
}

/// Records how the driver arrives at `limit`, where `asked` was wanted, if that is known.
#[inline(never)]
fn record_arithmetic(job: &Job, limit: &Limit, asked: u32) -> Result {
    let is_size = |refusal: &Refusal| refusal.cause() == Shortage::Size;
    let refusal = limit.bound.refusal().filter(is_size);
    let explain = Driver::of(job.port()?.device()).arithmetic;
    let facts = refusal.and_then(|refusal| {
        explain?(&SizeLimit {
            request: &limit.request,
            field: limit.field,
            asked,
            error: refusal.error()?,
        })
    });
    facts.map_or(Ok(()), |facts| {
        job.run.lock().facts.set("arithmetic", facts)
    })
}

/// Records whether a CQ can be resized, which is a finding if it has to be and cannot.
///
/// Only a process can call that verb, so the answer is whether the driver has the method.
#[inline(never)]
pub(super) fn check_resize(limits: &Limits, job: &Job) -> Result {
    let device = job.port()?.device();
    let mut run = job.run.lock();
    if limits.resize || matches!(limits.request.object, Object::Cq | Object::All) {
        run.facts.set("cq_resize", device.resizes_cqs())?;
    }
    if !limits.resize || device.resizes_cqs() {
        return Ok(());
    }
    let summary = text!(
        "the driver {} cannot resize a CQ, so ibv_resize_cq fails with EOPNOTSUPP; create each CQ \
         at its final size",
        device.driver()?
    )?;
    run.find(Finding::new(Kind::Limit, summary)?.with_facts(record! {
        "errno": Text::of(errno(EOPNOTSUPP)),
        "cause": Shortage::Unsupported.name(),
        "field": "resize",
    }?))
}

/// Says what to lower.
fn advice(workaround: &Workaround) -> Result<Text> {
    let cuts = workaround.cuts.iter();
    let cuts = cuts.map(|cut| display(move |f| write!(f, "{}={}", cut.field, cut.largest())));
    if workaround.needs_all {
        let cuts = joined(cuts, " and ");
        text!("no one field is enough; it works with {cuts}")
    } else {
        let cuts = joined(cuts, ", or ");
        text!("the most that works with the rest unchanged is {cuts}")
    }
}

/// Records a finding if the depths in `request` can overrun the CQ in it.
fn check_cq_size(
    caps: &DeviceCaps,
    request: &CreateRequest,
    granted: ObjectAttrs,
    run: &mut Run,
) -> Result {
    let Some(depth) = caps.overrunning_depth(request, granted.cqe) else {
        return Ok(());
    };
    let asked = request.get(Field::Cqe);
    let cqe = granted.cqe;
    let summary = text!(
        "the CQ can overrun: cqe={asked} gets {cqe} entries, and a flush of the queues completes \
         {depth} requests; raise cqe to at least {depth}"
    )?;
    run.find(Finding::new(Kind::Limit, summary)?.with_facts(record! {
        "field": Field::Cqe.name(), "asked": asked, "granted": cqe, "needed": depth,
    }?))
}

/// Records the sizes of CQ that have room for a flush, in which every posted request completes.
fn record_safe_cq(
    caps: &DeviceCaps,
    works: &CreateRequest,
    granted: ObjectAttrs,
    run: &mut Run,
) -> Result {
    let QpCap {
        send_wr, recv_wr, ..
    } = granted.queues;
    let shared = u64::from(send_wr) + u64::from(recv_wr);
    let sizes = record! { "shared": shared, "send_only": send_wr, "recv_only": recv_wr };
    run.facts.set("cqe_that_cannot_overrun", sizes)?;
    let cqe = granted.cqe;
    let max_cqe = caps.sizes.cqe;
    if shared > max_cqe.into() {
        run.note(format_args!(
            "the largest CQ advertised has {max_cqe} entries, too few for both queues of this QP"
        ))
    } else if works.attrs.cqe > Field::Cqe.min_value() && shared > cqe.into() {
        run.note(format_args!(
            "a CQ of {cqe} entries can overrun, if both queues share it; as granted they can \
             hold {shared}"
        ))
    } else {
        Ok(())
    }
}
