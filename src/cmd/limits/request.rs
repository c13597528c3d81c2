// SPDX-License-Identifier: GPL-2.0

//! `limits` with sizes: whether the device grants them, and if not, why.

use super::{
    keys::Limits,
    rig::{audited, keys},
    sizing::{
        diagnosis::{diagnose, Diagnosis, Remedy},
        search::Limit,
        Bench, Denial,
    },
    why,
};
use crate::{
    cmd::admission::{Claims, Policy},
    ib::types::{CreateRequest, Field, Object, ObjectAttrs},
    ledger::analysis::shortage::Shortage,
    report::{record, Finding, Kind, Record, Run, Value},
    run::{Scenario, Worker},
    sys::compat::EOPNOTSUPP,
    util::text::{display, errno, joined, text, Named, Text},
};
use core::fmt;
use kernel::prelude::*;

/// A trial of the user's own request.
pub(super) struct Trial(pub(super) Limits, pub(super) Policy);

impl fmt::Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Scenario for Trial {
    fn title(&self) -> Result<Text> {
        let request = self.0.request;
        let space = if request == request.smallest() {
            ""
        } else {
            " "
        };
        text!("limits obj={}{space}{}", request.object, keys(request))
    }

    fn run(&self, worker: &Worker<'_>) -> Result {
        let (job, request) = (worker.job(), self.0.request);
        audited(worker, &self.0, self.1, &|search| {
            let claims = search.claims;
            if claims.footprint(&request) > search.bench.room() {
                let mut run = job.run.lock();
                run.mark_inconclusive(
                    "not tried: it could take nearly all the memory that is available",
                )?;
                return Ok(None);
            }
            let diagnosis = diagnose(search, request)?;
            let works = match &diagnosis {
                Diagnosis::Granted(granted) => Some((request, *granted)),
                Diagnosis::TooLarge(_, remedy) => Some((remedy.works, remedy.granted)),
                Diagnosis::Exhausted(_) | Diagnosis::Unsteady(_) => None,
            };
            let mut run = job.run.lock();
            self.sizes(&claims, works, &mut run)?;
            if let Diagnosis::Granted(granted) = diagnosis {
                find_small_cq(&claims, &request, granted, &mut run)?;
            }
            self.explain(&diagnosis, &mut run)?;
            Ok(works.map(|(request, _)| request))
        })
    }
}

impl Trial {
    /// Records what was asked beside the request that works, and what that was granted.
    fn sizes(
        &self,
        claims: &Claims,
        works: Option<(CreateRequest, ObjectAttrs)>,
        run: &mut Run,
    ) -> Result {
        let asked = self.0.request;
        let rows = Field::of(asked.object).iter().map(|&field| {
            record! {
                "field": field.name(),
                "advertised": claims.advertised(asked.object, field),
                "asked": asked.get(field),
                "works": works.map(|(request, _)| request.get(field)),
                "granted": works.map(|(_, granted)| granted.get(field)),
            }
        });
        run.facts.set("sizes", Value::list(rows))?;

        if asked.get(Field::RdmaCtxs) > 0 {
            let (needed, mrs) = (
                claims.needed(&asked).queues.send_wr,
                claims.pooled_mrs(&asked),
            );
            let most = claims.sizes.queues.send_wr;
            run.facts
                .set("with_rdma_ctxs", record! { "send_wr": needed, "mrs": mrs })?;
            if needed > most {
                run.note(format_args!(
                    "with rdma_ctxs the QP needs {needed} send requests, and the core silently \
                     lowers that to the advertised {most}"
                ))?;
            }
        }
        let Some((works, granted)) = works else {
            return Ok(());
        };
        run.facts.set("estimated_bytes", claims.estimate(&works))?;
        match asked.object {
            Object::Qp => safe_cq(claims, &works, granted, run),
            _ => Ok(()),
        }
    }

    /// Records the finding, if the request was refused.
    fn explain(&self, diagnosis: &Diagnosis, run: &mut Run) -> Result {
        let noun = self.0.request.object.noun();
        let (denial, cause, advice) = match diagnosis {
            Diagnosis::Granted(_) => return Ok(()),
            Diagnosis::Exhausted(denial) if denial.error() == Some(EOPNOTSUPP) => {
                return run.skip(format_args!(
                    "the driver does not support this sort of {noun}"
                ))
            }
            Diagnosis::Exhausted(denial) => {
                let advice = text!("even the least {noun} is refused, so no size would help");
                (denial, denial.shortage(), advice?)
            }
            Diagnosis::Unsteady(denial) => {
                let advice = text!("refusals come and go, so no field can be blamed");
                (denial, denial.shortage(), advice?)
            }
            Diagnosis::TooLarge(denial, remedy) => (denial, denial.cause(), advice(remedy)?),
        };
        let what = display(|f| match *denial {
            Denial::Failed(..) => write!(f, "is refused with {denial}"),
            Denial::Short {
                field,
                needed,
                granted,
            } => write!(
                f,
                "is created, but with {field}={granted} for the {needed} needed"
            ),
        });
        let summary = text!("the {noun} {what}: {}; {advice}", why(cause))?;
        let mut facts = record! {
            "errno": denial.error().map(|error| Text::of(errno(error))),
            "cause": cause.name(),
        }?;
        if let Diagnosis::TooLarge(_, remedy) = diagnosis {
            self.remedy(remedy, &mut facts)?;
        }
        // It may have been a passing shortage, and nothing to do with the request or the device.
        if cause == Shortage::Unknown && denial.is_unexplained() {
            run.facts.set("refusal", facts)?;
            return run.mark_inconclusive(summary);
        }
        run.find(Finding::new(Kind::Limit, summary)?.with_facts(facts))
    }

    fn remedy(&self, remedy: &Remedy, facts: &mut Record) -> Result {
        let (asked, blamed) = (self.0.request, remedy.cuts.first());
        let cuts = remedy.cuts.iter().map(|cut| {
            record! {
                "field": cut.field.name(),
                "asked": asked.get(cut.field),
                "largest": cut.largest(),
                "one_more": cut.bound.denial().map(Text::of),
            }
        });
        let trade = |trade: &Limit| {
            let (request, field) = (trade.request, trade.field);
            let changed = Field::ALL.iter().filter(|&&it| it != field);
            let changed = changed.filter(|&&it| request.get(it) != remedy.works.get(it));
            let with = changed.map(|&it| display(move |f| write!(f, "{it}={}", request.get(it))));
            record! {
                "with": Text::of(joined(with, " ")),
                "field": field.name(),
                "largest": trade.largest(),
            }
        };
        let works = Limits {
            request: remedy.works,
            ..self.0
        };
        facts.set("field", blamed.map(|cut| cut.field.name()))?;
        facts.set("largest", blamed.map(Limit::largest))?;
        facts.set("needs_all_cuts", remedy.needs_all)?;
        facts.set("cuts", Value::list(cuts))?;
        facts.set(
            "trade_offs",
            Value::list(remedy.trade_offs.iter().map(trade)),
        )?;
        facts.set("works", Text::of(works))
    }
}

/// Says what to lower.
fn advice(remedy: &Remedy) -> Result<Text> {
    let cuts = remedy.cuts.iter();
    let cuts = cuts.map(|cut| display(move |f| write!(f, "{}={}", cut.field, cut.largest())));
    match remedy.needs_all {
        true => text!(
            "no one field is enough; it works with {}",
            joined(cuts, " and ")
        ),
        false => text!(
            "the most that works with the rest unchanged is {}",
            joined(cuts, ", or ")
        ),
    }
}

/// Records a finding if the depths in `request` can overrun the CQ in it.
fn find_small_cq(
    claims: &Claims,
    request: &CreateRequest,
    granted: ObjectAttrs,
    run: &mut Run,
) -> Result {
    let Some(depth) = claims.overrunning_depth(request, granted.cqe) else {
        return Ok(());
    };
    let (asked, cqe) = (request.get(Field::Cqe), granted.cqe);
    let summary = text!(
        "the CQ can overrun: cqe={asked} gets {cqe} entries, and a flush of the queues completes \
         {depth} requests; raise cqe to at least {depth}"
    )?;
    run.find(Finding::new(Kind::Limit, summary)?.with_facts(record! {
        "field": Field::Cqe.name(), "asked": asked, "granted": cqe, "needed": depth,
    }?))
}

/// Records the CQs that have room for a flush, in which every posted request completes.
fn safe_cq(claims: &Claims, works: &CreateRequest, granted: ObjectAttrs, run: &mut Run) -> Result {
    let (send, recv) = (granted.queues.send_wr, granted.queues.recv_wr);
    let shared = u64::from(send) + u64::from(recv);
    let sizes = record! { "shared": shared, "send_only": send, "recv_only": recv };
    run.facts.set("cqe_that_cannot_overrun", sizes)?;
    let (cqe, most) = (granted.cqe, claims.sizes.cqe);
    if shared > most.into() {
        run.note(format_args!(
            "the largest CQ advertised has {most} entries, too few for both queues of this QP"
        ))
    } else if works.attrs.cqe > Field::Cqe.min_value() && shared > cqe.into() {
        run.note(format_args!(
            "a CQ of {cqe} entries can overrun, if both queues share it; as granted they can hold {shared}"
        ))
    } else {
        Ok(())
    }
}
