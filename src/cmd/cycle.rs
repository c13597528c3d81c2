// SPDX-License-Identifier: GPL-2.0

//! `cycle`: creates objects, destroys them, and repeats.

pub(crate) mod keys;
mod rounds;

use super::{
    admission::{self, Admission, Cost, Count, Demand, Grant, Policy},
    support, Target,
};
use crate::{
    ib::{
        cm::Endpoint,
        factory::{Factory, Parents},
        types::{CreateRequest, Object, QpType},
        AhAttr, Port,
    },
    ledger::{self, analysis::numbers::largest_round, injection::keys::Inject, Plan, Workload},
    run::{Accounting, Job, Scenario, Worker},
    sys::compat::{EADDRNOTAVAIL, EOPNOTSUPP},
    util::{
        error::DetailedError,
        text::{text, Text},
    },
};
use core::fmt;
use kernel::prelude::*;
use keys::{Cycle, FinalState};
use rounds::Rounds;

/// The QPs of `obj=all`: one that stays in reset, then each type through all its states.
const ALL_QPS: [(QpType, FinalState); 4] = [
    (QpType::Rc, FinalState::Reset),
    (QpType::Rc, FinalState::Error),
    (QpType::Uc, FinalState::Error),
    (QpType::Ud, FinalState::Error),
];

/// The bytes of the stack and the histograms of a thread.
const THREAD_BYTES: u64 = 96 << 10;

/// The default count with injection, where a round is repeated for each failure.
const INJECTED_COUNT: u64 = 2;

/// Returns the default count. At least this many objects are cycled between two readings.
fn usual_count(object: Object) -> u64 {
    match object {
        // Each is two QPs, an exchange of messages and, on InfiniBand, a query to the subnet.
        Object::Conn => 128,
        _ => 4096,
    }
}

/// Calls `add` with the run for each sort of object that `cycle` asks for.
#[inline(never)]
pub(super) fn plan(
    cycle: Cycle,
    target: &Target<'_>,
    add: &mut dyn FnMut(KBox<dyn Scenario>) -> Result,
) -> Result<(), DetailedError> {
    Inject::allow(cycle.inject, cycle.force)?;
    let policy = Policy::new(cycle.force, target.budget);
    let admission = Admission::new(target.port, policy);
    for object in cycle.object.expand() {
        let chosen = [cycle.qp.unwrap_or_default()];
        let every_qp = cycle.object == Object::All && object == Object::Qp && cycle.qp.is_none();
        for &qp in if every_qp { &ALL_QPS[..] } else { &chosen } {
            let mut run = plan_one(&cycle, object, qp, target.port, &admission)?;
            // The run looks for other consumers afresh when it starts.
            run.policy = policy;
            add(run)?;
        }
    }
    Ok(())
}

/// Admits the part of `command` that cycles `object`.
#[inline(never)]
fn plan_one(
    command: &Cycle,
    object: Object,
    qp: (QpType, FinalState),
    port: Port<'_>,
    admission: &Admission,
) -> Result<KBox<CycleRun>, DetailedError> {
    let cycle = Cycle {
        object,
        qp: Some(qp),
        ..*command
    };
    // One count cannot suit every sort of object, so it is lowered where there is no room.
    let is_forced = |count| cycle.force && count <= admission.free(&cycle.request());
    match cycle.count {
        Some(count) if command.object == Object::All && !is_forced(count) => {
            CycleRun::with_count(cycle, Count::Between(cycle.threads, count), port, admission)
        }
        _ => CycleRun::new(cycle, u64::MAX, port, admission),
    }
}

/// A `cycle` of one sort of object.
pub(super) struct CycleRun {
    /// Its count is the most that a measurement could admit.
    cycle: Cycle,
    demand: Demand,
    policy: Policy,
}

impl CycleRun {
    /// Admits `cycle`. If it gives no count, the default is at most `max_default`.
    pub(super) fn new(
        cycle: Cycle,
        max_default: u64,
        port: Port<'_>,
        admission: &Admission,
    ) -> Result<KBox<Self>, DetailedError> {
        let share = largest_round(admission.free(&cycle.request()));
        let usual = cycle
            .inject
            .map_or(usual_count(cycle.object), |_| INJECTED_COUNT);
        let default = usual.min(max_default).min(share);
        let count = match cycle.count {
            Some(count) => Count::Exactly(count.max(cycle.threads)),
            None => Count::Between(cycle.threads, default),
        };
        Self::with_count(cycle, count, port, admission)
    }

    #[inline(never)]
    fn with_count(
        mut cycle: Cycle,
        count: Count,
        port: Port<'_>,
        admission: &Admission,
    ) -> Result<KBox<Self>, DetailedError> {
        let demand = cycle.demand(port, count);
        cycle.count = Some(admission.admit(&demand, Cost::Pending)?.count);
        let policy = admission.policy;
        Ok(KBox::new(
            Self {
                cycle,
                demand,
                policy,
            },
            GFP_KERNEL,
        )?)
    }

    /// Gives the report a command that repeats the run, with the `count` that was admitted.
    #[inline(never)]
    fn record_command(&self, job: &Job, count: u64) -> Result {
        let cycle = Cycle {
            count: Some(count),
            ..self.cycle
        };
        job.run.lock().command = text!("{cycle}{}", job.common)?;
        Ok(())
    }

    /// Runs the rounds of a case of `check`, whose intervals are short.
    #[inline(never)]
    pub(super) fn run_briefly(&self, worker: &Worker<'_>) -> Result {
        match admission::start(worker, self.policy, &self.demand)? {
            Some(grant) => self.cycle.rounds(worker, &grant, Workload::Cycle, 1),
            None => Ok(()),
        }
    }
}

impl fmt::Display for CycleRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.cycle.fmt(f)
    }
}

impl Scenario for CycleRun {
    fn title(&self) -> Result<Text> {
        let Cycle { object, qp, .. } = self.cycle;
        match qp.filter(|&qp| object == Object::Qp && qp != ALL_QPS[0]) {
            Some((qp_type, state)) => text!("cycle obj=qp type={qp_type} state={state}"),
            None => text!("cycle obj={object}"),
        }
    }

    fn run(&self, worker: &Worker<'_>) -> Result {
        let Some(grant) = admission::start(worker, self.policy, &self.demand)? else {
            return Ok(());
        };
        self.record_command(worker.job(), grant.count)?;
        let interval_objects = usual_count(self.cycle.object);
        self.cycle
            .rounds(worker, &grant, Workload::Cycle, interval_objects)
    }
}

/// The addresses that the objects of a cycle need.
struct Addresses<'a> {
    ah_attr: Option<AhAttr>,
    endpoint: Option<Endpoint<'a>>,
}

impl Cycle {
    fn final_state(&self) -> FinalState {
        match self.qp {
            Some((_, state)) if self.object == Object::Qp => state,
            _ => FinalState::Reset,
        }
    }

    fn request(&self) -> CreateRequest {
        let qp_type = match self.qp {
            Some((qp_type, _)) if self.object == Object::Qp => qp_type,
            _ => QpType::Rc,
        };
        CreateRequest {
            object: self.object,
            qp_type,
            attrs: self.attrs,
        }
    }

    /// Returns what a round of `count` objects makes the kernel allocate.
    pub(super) fn demand(&self, port: Port<'_>, count: Count) -> Demand {
        Demand {
            bytes_per_object: ledger::overhead(port, self.object),
            bytes_per_run: self.threads.saturating_mul(THREAD_BYTES),
            ..Demand::new(self.request(), count)
        }
    }

    /// Returns the addresses that the objects need, or records why the port cannot have them.
    #[inline(never)]
    fn find_addresses<'a>(
        &self,
        job: &'a Job,
        port: Port<'a>,
    ) -> Result<Option<KBox<Addresses<'a>>>> {
        let skip = |reason: &str| job.run.lock().skip(reason).map(|()| None);
        let object = self.object;
        let needs_endpoint = matches!(object, Object::CmId | Object::Conn);
        let needs_transport = needs_endpoint || matches!(object, Object::Qp | Object::Ah);
        if needs_transport && !support::has_transport(job, port)? {
            return Ok(None);
        }

        let needs_ah_attr = object == Object::Ah || self.final_state() != FinalState::Reset;
        let ah_attr = match needs_ah_attr.then(|| AhAttr::loopback(port)).transpose() {
            Err(EOPNOTSUPP) if object == Object::Ah => return skip("iWARP has no AHs"),
            Err(EOPNOTSUPP) => return skip("an iWARP QP changes state only in a connection"),
            Err(EADDRNOTAVAIL) => return skip("the port has no GID"),
            result => result?,
        };

        let mut endpoint = None;
        if needs_endpoint {
            endpoint = job.endpoint(port, self.conn_params.addr, None)?;
            match (endpoint, self.conn_params.addr) {
                (None, None) => return skip("the port has no IP address"),
                (None, Some(ip)) => {
                    let reason = text!("addr={ip} is not an address of this port")?;
                    return job.run.lock().mark_inconclusive(reason).map(|()| None);
                }
                (Some(_), _) if object == Object::Conn && !port.is_active() => {
                    return skip("the port is not active")
                }
                (Some(found), _) => job.run.lock().facts.set("address", Text::of(found.ip()))?,
            }
        }
        Ok(Some(KBox::new(
            Addresses { ah_attr, endpoint },
            GFP_KERNEL,
        )?))
    }

    /// Runs the rounds that `grant` allows, with at least `interval_objects` between two readings.
    #[inline(never)]
    pub(super) fn rounds(
        &self,
        worker: &Worker<'_>,
        grant: &Grant,
        workload: Workload,
        interval_objects: u64,
    ) -> Result {
        let job = worker.job();
        let port = job.port()?;
        let Some(addresses) = self.find_addresses(job, port)? else {
            return Ok(());
        };
        let count = grant.count;
        // With injection, a round goes through the failures as one of `check` does its trials.
        let (workload, interval_objects) = match self.inject {
            Some(_) => (Workload::Trials, 1),
            None => (workload, interval_objects),
        };
        let plan = Plan {
            workload,
            object: self.object,
            count,
            bytes: grant.object_bytes.saturating_mul(count),
            rounds: self.rounds,
            interval_objects,
        };
        let accounting = Accounting::open(worker, plan)?;
        let request = self.request();
        let parents = Parents::new(port, &request)?;
        let factory = Factory {
            ah_attr: addresses.ah_attr.as_ref(),
            qp_state: self.final_state().into(),
            endpoint: addresses.endpoint.as_ref(),
            conn_params: Some(&self.conn_params),
            ..parents.factory(request)
        };
        factory.visit(&Rounds::new(self, grant, worker, &accounting))
    }
}
