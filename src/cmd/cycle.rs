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
        factory::{Factory, Parents},
        types::{CreateRequest, Object, QpType},
        AhAttr, Port,
    },
    ledger::{self, analysis::numbers::largest_round, Plan, Workload},
    run::{Accounting, Scenario, Worker},
    sys::compat::{EADDRNOTAVAIL, EOPNOTSUPP},
    util::{
        error::DetailedError,
        text::{text, Named, Text},
    },
};
use core::fmt;
use kernel::prelude::*;
use keys::{Cycle, FinalState};
use rounds::Burst;

/// The QPs of `obj=all`: the plain one, then each service through all its states.
const ALL_QPS: [(QpType, FinalState); 4] = [
    (QpType::Rc, FinalState::Reset),
    (QpType::Rc, FinalState::Error),
    (QpType::Uc, FinalState::Error),
    (QpType::Ud, FinalState::Error),
];

/// The stack and the histograms of a thread.
const THREAD_BYTES: u64 = 96 << 10;

/// Returns the default count, which is also what makes a fair interval.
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
    let policy = Policy::new(cycle.force, target.budget);
    let admission = Admission::new(target.port, policy);
    let all = cycle.object == Object::All;
    let objects = Object::ALL.iter().filter(|&&it| it != Object::All);
    for &object in objects.filter(|&&it| all || it == cycle.object) {
        let chosen = [cycle.qp.unwrap_or_default()];
        let every_qp = all && object == Object::Qp && cycle.qp.is_none();
        for &qp in if every_qp { &ALL_QPS[..] } else { &chosen } {
            let cycle = Cycle {
                object,
                qp: Some(qp),
                ..cycle
            };
            // One count cannot suit every sort of object, so it is lowered where there is no room.
            let is_forced = |count| cycle.force && count <= admission.free(&cycle.request());
            let run = match cycle.count {
                Some(count) if all && !is_forced(count) => {
                    let count = Count::Between(cycle.threads, count);
                    CycleRun::with_count(cycle, count, target.port, &admission)
                }
                _ => CycleRun::new(cycle, u64::MAX, target.port, &admission),
            }?;
            // The run looks for other consumers afresh when it starts.
            let run = CycleRun { policy, ..run };
            add(KBox::new(run, GFP_KERNEL)?)?;
        }
    }
    Ok(())
}

/// A `cycle` of one sort of object.
pub(super) struct CycleRun {
    /// Its count is the most that a measurement could admit.
    cycle: Cycle,
    demand: Demand,
    policy: Policy,
}

impl CycleRun {
    /// Checks `cycle`, whose default count is to be at most `max_default`.
    pub(super) fn new(
        cycle: Cycle,
        max_default: u64,
        port: Port<'_>,
        admission: &Admission,
    ) -> Result<Self, DetailedError> {
        let share = largest_round(admission.free(&cycle.request()));
        let default = usual_count(cycle.object).min(max_default).min(share);
        let count = match cycle.count {
            Some(count) => Count::Exactly(count.max(cycle.threads)),
            None => Count::Between(cycle.threads, default),
        };
        Self::with_count(cycle, count, port, admission)
    }

    fn with_count(
        mut cycle: Cycle,
        count: Count,
        port: Port<'_>,
        admission: &Admission,
    ) -> Result<Self, DetailedError> {
        let demand = cycle.demand(port, count);
        cycle.count = Some(admission.admit(&demand, Cost::Pending)?.count);
        Ok(Self {
            cycle,
            demand,
            policy: admission.policy,
        })
    }

    /// Runs the rounds of a case of `check`, whose intervals are short.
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
        let (job, count) = (worker.job(), Some(grant.count));
        let cycle = Cycle {
            count,
            ..self.cycle
        };
        job.run.lock().command = text!("{cycle}{}", job.common)?;
        cycle.rounds(worker, &grant, Workload::Cycle, usual_count(cycle.object))
    }
}

impl Cycle {
    fn request(&self) -> CreateRequest {
        let qp_type = match self.object {
            Object::Qp => self.qp.unwrap_or_default().0,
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

    /// Runs rounds of what `grant` allows in a session, in intervals of at least `interval_objects`.
    pub(super) fn rounds(
        &self,
        worker: &Worker<'_>,
        grant: &Grant,
        workload: Workload,
        interval_objects: u64,
    ) -> Result {
        let job = worker.job();
        let skip = |reason: &dyn fmt::Display| job.run.lock().skip(reason);
        let port = job.port()?;
        let (_, state) = self.qp.unwrap_or_default();

        let needs_transport = matches!(
            self.object,
            Object::Qp | Object::Ah | Object::CmId | Object::Conn
        );
        if needs_transport && !support::has_transport(job, port)? {
            return Ok(());
        }
        let needs_path =
            self.object == Object::Ah || self.object == Object::Qp && state > FinalState::Reset;
        let path = match needs_path.then(|| AhAttr::loopback(port)).transpose() {
            Err(EOPNOTSUPP) if self.object == Object::Ah => return skip(&"iWARP has no AHs"),
            Err(EOPNOTSUPP) => return skip(&"an iWARP QP changes state only in a connection"),
            Err(EADDRNOTAVAIL) => return skip(&"the port has no GID"),
            path => path?,
        };
        let needs_address = matches!(self.object, Object::CmId | Object::Conn);
        let endpoint = needs_address.then(|| job.endpoint(port, self.conn_params.addr, None));
        let endpoint = match (endpoint.transpose()?, self.conn_params.addr) {
            (Some(None), Some(ip)) => {
                let mut run = job.run.lock();
                return run
                    .mark_inconclusive(format_args!("addr={ip} is not an address of this port"));
            }
            (Some(None), None) => return skip(&"the port has no IP address"),
            (Some(_), _) if self.object == Object::Conn && !port.is_active() => {
                return skip(&"the port is not active")
            }
            (endpoint, _) => endpoint.flatten(),
        };
        if let Some(endpoint) = endpoint {
            job.run
                .lock()
                .facts
                .set("address", Text::of(endpoint.ip()))?;
        }

        let count = grant.count;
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
            ah_attr: path.as_ref(),
            qp_state: state.into(),
            endpoint: endpoint.as_ref(),
            conn_params: Some(&self.conn_params),
            ..parents.factory(request)
        };
        factory.visit(&Burst::new(self, grant, worker, &accounting))
    }
}
