// SPDX-License-Identifier: GPL-2.0

//! `limits` for a process: the module's search, on libibverbs.

use crate::{
    cmd::{
        admission::caps::DeviceCaps,
        limits::sizing::{
            diagnosis::{diagnose, Diagnosis},
            search::Search,
            survey::{survey, survey_field, SurveyRange, SurveyRow},
            CreateResult, Refusal, SearchDevice,
        },
    },
    ib::types::{CreateRequest, Field, Object, ObjectAttrs, QpCap, QpType, Receives},
    ledger::analysis::shortage::{Evidence, Shortage},
    port::find_device,
    protocol::{Answer, Event},
    trials::send,
    util::text::Named,
};
use kernel::prelude::{Error, KVVec, Result, EINVAL};
use rdmastress_verbs::{c, Context, Cq, Errno, Pd, Qp, QpSpec, Srq};
use serde::Deserialize;
use serde_json::{json, Value};
use std::{any::Any, collections::BTreeMap, fs};

const CAP_IPC_LOCK: u64 = 1 << 14;

/// The fact that `src/cmd/limits/process.rs` writes.
#[derive(Deserialize)]
struct Question {
    device: String,
    object: String,
    qp_type: String,
    has_receives: bool,
    has_srq: bool,
    sizes: BTreeMap<String, u32>,
    is_survey: bool,
    largest: Option<String>,
    may_pass_advertised: bool,
    advertised: BTreeMap<String, u32>,
    srq_wr: u32,
    srq_sge: u32,
    max_contiguous: Option<u64>,
    max_bytes: u64,
}

fn named<T: Named + Copy>(name: &str) -> Result<T> {
    let found = T::ALL.iter().find(|value| value.name() == name);
    found.copied().ok_or(EINVAL)
}

fn attrs(sizes: &BTreeMap<String, u32>) -> Result<ObjectAttrs> {
    (sizes.iter()).try_fold(ObjectAttrs::MIN, |attrs, (name, &size)| {
        Ok(attrs.with(named(name)?, size))
    })
}

/// Returns the first word after `key` in a file of `/proc/self`.
fn own(file: &str, key: &str) -> Option<String> {
    let text = fs::read_to_string(format!("/proc/self/{file}")).ok()?;
    let rest = text.lines().find_map(|line| line.strip_prefix(key))?;
    rest.split_whitespace().next().map(str::to_owned)
}

/// Returns the limit of locked memory and what is pinned, in bytes, if a limit applies.
fn locked_memory() -> Option<(u64, u64)> {
    let caps = u64::from_str_radix(&own("status", "CapEff:")?, 16).ok()?;
    let limit = own("limits", "Max locked memory")?.parse().ok()?;
    let pinned: u64 = own("status", "VmPin:")?.parse().ok()?;
    (caps & CAP_IPC_LOCK == 0).then_some((limit, pinned.saturating_mul(1024)))
}

struct Process {
    context: Context,
    caps: DeviceCaps,
    max_bytes: u64,
}

impl Process {
    /// Creates the object, with all that it needs. Returns what was granted, and the object.
    fn make(&self, request: &CreateRequest) -> Result<(ObjectAttrs, Box<dyn Any>), Errno> {
        let mut granted = request.attrs;
        let (asked, receives) = (granted.queues, granted.receives);
        let mut srq = None;
        let pd = Pd::new(&self.context)?;
        if request.object == Object::Srq || receives == Receives::Srq {
            let made = srq.insert(Srq::new(&pd, asked.recv_wr, asked.recv_sge)?);
            granted.queues.recv_wr = made.granted.max_wr;
            granted.queues.recv_sge = made.granted.max_sge;
        }
        if request.object == Object::Srq {
            return Ok((granted, Box::new(srq)));
        }
        let entries = granted.cqe.try_into().map_err(|_| Errno::EINVAL)?;
        let cq = Cq::new(&self.context, entries, None, 0)?;
        granted.cqe = cq.entries().try_into().unwrap_or(0);
        if request.object == Object::Cq {
            return Ok((granted, Box::new(cq)));
        }
        let has_own = receives == Receives::Own;
        let qp = Qp::new(QpSpec {
            pd: &pd,
            cq: &cq,
            srq: srq.as_ref(),
            qp_type: match request.qp_type {
                QpType::Rc => c::IBV_QPT_RC,
                QpType::Uc => c::IBV_QPT_UC,
                QpType::Ud => c::IBV_QPT_UD,
            },
            cap: c::ibv_qp_cap {
                max_send_wr: asked.send_wr,
                max_recv_wr: if has_own { asked.recv_wr } else { 0 },
                max_send_sge: asked.send_sge,
                max_recv_sge: if has_own { asked.recv_sge } else { 0 },
                max_inline_data: asked.inline,
            },
            signal_all: false,
            send_ops: 0,
        })?;
        granted.queues.send_wr = qp.granted.max_send_wr;
        granted.queues.send_sge = qp.granted.max_send_sge;
        granted.queues.inline = qp.granted.max_inline_data;
        if has_own {
            granted.queues.recv_wr = qp.granted.max_recv_wr;
            granted.queues.recv_sge = qp.granted.max_recv_sge;
        }
        Ok((granted, Box::new(qp)))
    }

    fn refusal(&self, request: &CreateRequest, errno: Errno) -> Refusal {
        // `ib_umem_get` gives EPERM at a limit of 0.
        let over_locked_limit = locked_memory().is_some_and(|(limit, pinned)| {
            let may_exceed = pinned.saturating_add(self.caps.footprint(request)) > limit;
            errno == Errno::ENOMEM && may_exceed || errno == Errno::EPERM && limit == 0
        });
        let evidence = Evidence {
            over_locked_limit,
            may_be_adapter_shortage: ![Errno::EINVAL, Errno::EOPNOTSUPP].contains(&errno),
            ..Evidence::default()
        };
        let mut refusal = Refusal::failed(Error::from_errno(-(errno as i32)), evidence);
        if let (Refusal::Failed { cause, .. }, true) = (&mut refusal, over_locked_limit) {
            *cause = Shortage::LockedMemory;
        }
        refusal
    }
}

impl SearchDevice for Process {
    fn create(&mut self, request: &CreateRequest) -> Result<CreateResult> {
        send(&Event::Progress);
        let granted = self.make(request).map(|(granted, _)| granted);
        Ok(granted.map_err(|errno| self.refusal(request, errno)))
    }

    fn grants_two(&mut self, request: &CreateRequest) -> Result<bool> {
        let first = self.make(request);
        Ok(first.is_ok() && self.make(request).is_ok())
    }

    fn max_bytes(&self) -> u64 {
        self.max_bytes
    }
}

/// Answers `question`, which is JSON, on standard output.
pub fn answer(question: &str) {
    let event = match serde_json::from_str(question) {
        Ok(question) => ask(&question).unwrap_or_else(|error| doubt(format!("{error:?}"))),
        Err(_) => Event::Skipped("the program and the module are of different versions".into()),
    };
    send(&event);
}

fn doubt(reason: String) -> Event {
    Event::Inconclusive {
        trial: None,
        reason,
    }
}

fn ask(question: &Question) -> Result<Event> {
    let mut request = CreateRequest::new(named(&question.object)?, attrs(&question.sizes)?);
    request.qp_type = named(&question.qp_type)?;
    request.attrs.receives = match (question.has_srq, question.has_receives) {
        (true, _) => Receives::Srq,
        (_, true) => Receives::Own,
        _ => Receives::None,
    };
    let largest = question.largest.as_deref().map(named).transpose()?;
    let has = |field| request.get(field) > 0 || largest == Some(field);
    if request.object == Object::Mr || has(Field::Mrs) {
        return Ok(Event::Skipped(
            "only the kernel has fast-registration MRs".into(),
        ));
    } else if has(Field::RdmaCtxs) {
        return Ok(Event::Skipped("only the kernel has rdma_ctxs".into()));
    }
    let context = match find_device(&question.device).map(|device| device.open()) {
        Ok(Ok(context)) => context,
        Ok(Err(errno)) => return Ok(doubt(format!("the device cannot be opened: {errno:?}"))),
        Err(reason) => return Ok(Event::Skipped(reason)),
    };
    let caps = DeviceCaps {
        sizes: attrs(&question.advertised)?,
        srq: QpCap {
            recv_wr: question.srq_wr,
            recv_sge: question.srq_sge,
            ..QpCap::default()
        },
        requests_per_context: 1,
        max_contiguous: question.max_contiguous,
    };
    let max_bytes = question.max_bytes;
    let mut search = Search::new(
        Process {
            context,
            caps,
            max_bytes,
        },
        caps,
    );
    let range = match question.may_pass_advertised {
        true => SurveyRange::PastAdvertised,
        false => SurveyRange::Advertised,
    };

    let mut answer = Answer::default();
    let mut rows = KVVec::new();
    if question.is_survey {
        let is_shared = |object: &Object| matches!(object, Object::Cq | Object::Qp | Object::Srq);
        for object in request.object.expand().filter(is_shared) {
            let request = CreateRequest { object, ..request };
            if let Some(refusal) = survey(&mut search, request, range, &mut rows)? {
                describe(object, &Diagnosis::Exhausted(refusal), &mut answer);
            }
        }
    } else {
        if let Some(field) = largest {
            if search.grants(&request, None)? {
                survey_field(&mut search, &request, field, range, &mut rows)?;
            }
        }
        let request = rows.first().map_or(request, |row| row.limit.request);
        let diagnosis = diagnose(&mut search, request)?;
        describe(request.object, &diagnosis, &mut answer);
        answer.works = match diagnosis {
            Diagnosis::Granted(_) => Some(request),
            Diagnosis::TooLarge(_, workaround) => Some(workaround.works),
            _ => None,
        }
        .map(|works| {
            works
                .fields()
                .map(|field| (field.name().into(), works.get(field)))
                .collect()
        });
    }
    answer.limits = rows.iter().map(cells).collect();
    answer.locked_memory = locked_memory();
    Ok(Event::Answered(answer))
}

fn cells(row: &SurveyRow) -> Value {
    let limit = &row.limit;
    let others = limit
        .request
        .raised_fields()
        .filter(|&field| field != limit.field);
    let with: Vec<_> = others
        .map(|field| format!("{field}={}", limit.request.get(field)))
        .collect();
    json!({
        "object": limit.request.object.name(),
        "field": limit.field.name(),
        "with": with.join(" "),
        "largest": limit.largest(),
        "bound": limit.bound.name(),
        "one_more": limit.bound.refusal().map(|refusal| refusal.to_string()),
        "cause": limit.bound.cause().map(Named::name),
    })
}

/// Adds the refusal in `diagnosis` to `answer`, if it has one.
fn describe(object: Object, diagnosis: &Diagnosis, answer: &mut Answer) {
    let mut cause = diagnosis.cause();
    let (refusal, advice, cut) = match diagnosis {
        Diagnosis::Granted(_) => return,
        Diagnosis::Exhausted(refusal) | Diagnosis::Unsupported(refusal, _) => {
            (refusal, "even the smallest is refused".into(), None)
        }
        Diagnosis::Unsteady(refusal) => {
            cause = Shortage::Unknown;
            (refusal, "refusals come and go".into(), None)
        }
        Diagnosis::TooLarge(refusal, workaround) => {
            let cuts = workaround.cuts.iter();
            let cuts: Vec<_> = cuts
                .map(|cut| format!("{}={}", cut.field, cut.largest()))
                .collect();
            let cuts = cuts.join(if workaround.needs_all {
                " and "
            } else {
                ", or "
            });
            (
                refusal,
                format!("it works with {cuts}"),
                workaround.cuts.first(),
            )
        }
    };
    let why = match cause {
        Shortage::Unknown => "the cause cannot be seen from a process, but watch may name it",
        cause => cause.explanation(),
    };
    answer.refusals.push(json!({
        "summary": format!("a process is refused the {} with {refusal}: {why}; {advice}", object.noun()),
        "object": object.name(),
        "errno": refusal.error().map(|_| refusal.to_string()),
        "cause": cause.name(),
        "field": cut.map(|cut| cut.field.name()),
        "largest": cut.map(|cut| cut.largest()),
    }));
}
