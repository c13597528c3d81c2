// SPDX-License-Identifier: GPL-2.0

//! `cycle`: creates objects, destroys them, and repeats.

mod burst;

use super::{consent, Target};
use crate::{
    command::cycle::Cycle,
    job::{Scenario, Worker},
    ledger::{self, Aim, Audit, Plan},
    refusal::{refusal, Refusal},
    shape::{Object, QpState, QpType},
    sys::compat::{EADDRNOTAVAIL, EOPNOTSUPP},
    text::{size, text, Named, Text},
    verbs::{Ah, CmId, Cq, Listener, Mr, Path, Pd, Qp, QpSpec, Srq},
};
use burst::Burst;
use core::fmt;
use kernel::prelude::*;

/// The QPs of `obj=all`: the plain one, then each service through all its states.
const ALL_QPS: [(QpType, QpState); 4] = [
    (QpType::Rc, QpState::Reset),
    (QpType::Rc, QpState::Error),
    (QpType::Uc, QpState::Error),
    (QpType::Ud, QpState::Error),
];

/// Returns the default count, which is also what makes a fair lap.
fn usual_count(object: Object) -> u64 {
    match object {
        // Each is two QPs, an exchange of messages and, on InfiniBand, a query to the subnet.
        Object::Conn => 128,
        _ => 4096,
    }
}

/// Calls `add` with the run for each sort of object that `cycle` asks for.
pub(super) fn plan(
    cycle: Cycle,
    target: &Target<'_>,
    add: &mut dyn FnMut(KBox<dyn Scenario>) -> Result,
) -> Result<(), Refusal> {
    let all = cycle.object == Object::All;
    let objects = Object::ALL.iter().filter(|&&it| it != Object::All);
    for &object in objects.filter(|&&it| all || it == cycle.object) {
        let chosen = [cycle.qp.unwrap_or_default()];
        let every_qp = all && object == Object::Qp && cycle.qp.is_none();
        for &qp in if every_qp { &ALL_QPS[..] } else { &chosen } {
            let mut cycle = Cycle {
                object,
                qp: Some(qp),
                ..cycle
            };
            cycle.count = Some(count(&cycle, target, all)?);
            add(KBox::new(cycle, GFP_KERNEL)?)?;
        }
    }
    Ok(())
}

/// Chooses or checks the count. With `lenient`, one that the device has no room for is lowered.
pub(super) fn count(cycle: &Cycle, target: &Target<'_>, lenient: bool) -> Result<u64, Refusal> {
    let (object, device) = (cycle.object, target.port.device());
    let (noun, overhead) = (object.noun(), ledger::overhead(target.port, object));
    let each = cycle.shape.estimate(object).saturating_add(overhead);
    let most = device.most(object).unwrap_or(u64::MAX);
    let fit = target.budget.checked_div(each).unwrap_or(0);
    // By default, leave other consumers half of the device.
    let count = match cycle.count {
        Some(count) if lenient && (count > most || !cycle.force) => count.min(most / 2),
        Some(count) => count,
        None => usual_count(object).min(most / 2).min(fit),
    };
    let count = count.max(cycle.threads);

    if count > fit {
        let (needed, budget) = (size(each.saturating_mul(count)), size(target.budget));
        return Err(refusal!(
            E2BIG,
            "{count} {noun}s of these sizes could take {needed}, over the memory budget of \
             {budget}; {fit} would fit, or raise mem="
        ));
    }
    if count > most {
        let name = device.name();
        return Err(refusal!(
            EINVAL,
            "count={count}: {name} has room for at most {most} {noun}s"
        ));
    }
    if count > most.div_ceil(2) {
        let harm = text!("count={count} is most of the {most} {noun}s that all consumers share")?;
        consent::check(device, cycle.force, harm)?;
    }
    Ok(count)
}

impl Scenario for Cycle {
    fn title(&self) -> Result<Text> {
        match self
            .qp
            .filter(|&qp| self.object == Object::Qp && qp != ALL_QPS[0])
        {
            Some((service, state)) => text!("cycle obj=qp type={service} state={state}"),
            None => text!("cycle obj={}", self.object),
        }
    }

    fn run(&self, worker: &Worker<'_>) -> Result {
        self.rounds(worker, Aim::Cycle, usual_count(self.object))
    }
}

impl Cycle {
    /// Runs the rounds under an audit, in laps of at least `lap_objects`.
    pub(super) fn rounds(&self, worker: &Worker<'_>, aim: Aim, lap_objects: u64) -> Result {
        let job = worker.job();
        let skip = |reason: &dyn fmt::Display| job.run.lock().skip(reason);
        let port = job.port()?;
        let (service, state) = self.qp.unwrap_or_default();

        let needs_path =
            self.object == Object::Ah || self.object == Object::Qp && state > QpState::Reset;
        let path = match needs_path.then(|| Path::loopback(port)).transpose() {
            Err(EOPNOTSUPP) if self.object == Object::Ah => return skip(&"iWARP has no AHs"),
            Err(EOPNOTSUPP) => return skip(&"an iWARP QP changes state only in a connection"),
            Err(EADDRNOTAVAIL) => return skip(&"the port has no GID"),
            path => path?,
        };
        let needs_address = matches!(self.object, Object::CmId | Object::Conn);
        let endpoint = needs_address.then(|| job.endpoint(port, self.link.addr, None));
        let endpoint = match (endpoint.transpose()?, self.link.addr) {
            (Some(None), Some(ip)) => {
                let mut run = job.run.lock();
                return run.doubt(format_args!("addr={ip} is not an address of this port"));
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

        let count = self.count.unwrap_or(1);
        let plan = Plan {
            aim,
            object: self.object,
            count,
            bytes: self.shape.estimate(self.object).saturating_mul(count),
            rounds: self.rounds,
            lap_objects,
        };
        let audit = Audit::open(worker, plan)?;
        let burst = Burst::new(self, worker, &audit);
        let (device, shape, queues) = (port.device(), &self.shape, self.shape.queues);
        match (self.object, &endpoint) {
            (Object::Cq, _) => return burst.repeat(&|_| Cq::new(device, shape.cqe)),
            (Object::Pd, _) => return burst.repeat(&|_| Pd::new(device)),
            (Object::CmId, Some(at)) => return burst.repeat(&|_| CmId::bound(at, 0)),
            _ => (),
        }

        let pd = &Pd::new(device)?;
        match (self.object, &path) {
            (Object::Mr, _) => return burst.repeat(&|_| Mr::new(pd, shape.pages)),
            (Object::Ah, Some(path)) => return burst.repeat(&|_| Ah::new(pd, path)),
            (Object::Srq, _) => {
                return burst.repeat(&|_| Srq::new(pd, queues.recv_wr, queues.recv_sge))
            }
            _ => (),
        }

        let cq = &Cq::new(device, shape.cqe)?;
        let mut spec = QpSpec {
            service,
            ..QpSpec::new(port, pd, cq, queues)
        };
        if let Some(endpoint) = endpoint {
            spec.service = QpType::Rc;
            let listener = Listener::new(endpoint, self.link)?;
            return burst.repeat(&|worker| listener.connect(&spec, &|| worker.go_on()));
        }
        burst.repeat(&|_| {
            let mut qp = Qp::new(&spec)?;
            path.iter()
                .try_for_each(|path| qp.advance(state.into(), path))?;
            Ok(qp)
        })
    }
}
