// SPDX-License-Identifier: GPL-2.0

//! `check`: every case that is safe on a device, each as a run of its own.

mod cases;
mod connects;
pub(crate) mod contract;
mod creates;
mod executor;
mod exhaustion;
pub(crate) mod keys;
mod modifies;
mod no_memory;
mod pair;
mod port;
mod queries;
mod traffic;
mod trials;
mod wear;

use super::{
    admission::{self, Admission, Cost, Count, Demand, ForceReason, Policy},
    cycle::CycleRun,
    limits::{self, keys::Limits},
    Target,
};
use crate::{
    ib::{
        types::{CreateRequest, Object, ObjectAttrs},
        Port,
    },
    ledger::KnownLeaks,
    run::{Scenario, Worker},
    util::{
        error::DetailedError,
        text::{text, Text},
    },
};
use cases::{Borrowed, Case, Leave};
use core::{
    fmt,
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
};
use kernel::{prelude::*, sync::Arc};
use keys::Check;

/// How many cases may stall or time out. The rest would each take as long to tell the same.
const MAX_HALTS: u32 = 2;

/// What a case comes to on a device.
enum Body {
    Skipped(Text),
    /// It should run, and cannot.
    Hindered(DetailedError),
    Cycle(KBox<CycleRun>),
    Limits(KBox<dyn Scenario>),
    Exhaustion(KBox<limits::CountRun>),
    Trials,
}

/// One case on one device.
struct Run {
    check: Check,
    case: Case,
    /// Why it is not run, if it runs only on request. `check` cannot tell, since it names the case.
    withheld: Option<&'static str>,
    policy: Policy,
    /// Whether the device has had another consumer since the command was written. One that
    /// connects again and again is there only part of the time.
    saw_consumers: Arc<AtomicBool>,
    /// Its place among the cases, and their number.
    place: (usize, usize),
    /// How many of the cases have been cut short.
    halts: Arc<AtomicU32>,
    known_leaks: KnownLeaks,
}

/// Calls `add` with the run for each case that `check` lists.
pub(super) fn plan(
    check: Check,
    target: &Target<'_>,
    add: &mut dyn FnMut(KBox<dyn Scenario>) -> Result,
) -> Result<(), DetailedError> {
    let halts = Arc::new(AtomicU32::new(0), GFP_KERNEL)?;
    let known_leaks = KnownLeaks::new()?;
    let policy = Policy {
        is_case: true,
        ..Policy::new(check.force, target.budget)
    };
    let has_consumers = admission::has_consumers(target.port.device(), None);
    let saw_consumers = Arc::new(AtomicBool::new(has_consumers), GFP_KERNEL)?;
    for (index, case) in check.cases().enumerate() {
        let run = Run {
            check: check.of(case),
            case,
            withheld: check.withholds(case),
            policy,
            saw_consumers: saw_consumers.clone(),
            place: (index + 1, check.cases().count()),
            halts: halts.clone(),
            known_leaks: known_leaks.clone(),
        };
        add(KBox::new(run, GFP_KERNEL)?)?;
    }
    Ok(())
}

fn body(
    check: &Check,
    case: Case,
    port: Port<'_>,
    admission: &Admission,
) -> Result<Body, DetailedError> {
    if let Leave::Force(harm) | Leave::Request(harm) = case.leave() {
        if let Err(refusal) = admission.allow(harm) {
            return Ok(Body::Skipped(Text::of(refusal)?));
        }
    }
    match case.borrows() {
        None => {
            // A trial holds little more than one connection.
            let request = CreateRequest::new(Object::Conn, ObjectAttrs::MIN);
            admission.admit(&Demand::new(request, Count::Exactly(1)), Cost::Estimated)?;
            Ok(Body::Trials)
        }
        Some(Borrowed::Survey) => borrow(Check::limits()?, port, admission).map(Body::Limits),
        Some(Borrowed::Cycle(object, count)) => {
            let run = CycleRun::new(check.cycle(object)?, count, port, admission)?;
            Ok(Body::Cycle(KBox::new(run, GFP_KERNEL)?))
        }
        Some(Borrowed::Exhaustion(object)) => exhaustion::plan(check, object, port, admission),
    }
}

/// Returns the one run that `limits` comes to.
fn borrow(
    limits: Limits,
    port: Port<'_>,
    admission: &Admission,
) -> Result<KBox<dyn Scenario>, DetailedError> {
    let mut run = None;
    limits::plan(limits, port, admission.policy, &mut |scenario| {
        run = Some(scenario);
        Ok(())
    })?;
    Ok(run.ok_or(EINVAL)?)
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.check.fmt(f)
    }
}

impl Scenario for Run {
    fn title(&self) -> Result<Text> {
        text!("check {}", self.case)
    }

    fn known_leaks(&self) -> KnownLeaks {
        self.known_leaks.clone()
    }

    fn run(&self, worker: &Worker<'_>) -> Result {
        let (job, (place, cases)) = (worker.job(), self.place);
        job.run.lock().is_brief = place > 1;
        if let Some(reason) = self.withheld {
            let mut run = job.run.lock();
            return run.skip(format_args!("{reason}; name it in only= to run it"));
        }
        let body = self.admit(job.port()?);
        if !matches!(body, Body::Skipped(_)) {
            if self.halts.load(Relaxed) >= MAX_HALTS {
                let reason = "not run, since two cases have stalled or been cut short";
                return job.run.lock().mark_inconclusive(reason);
            }
            job.announce(format_args!("case {place} of {cases}"));
        }
        let result = self.work(worker, &body);
        self.halts.fetch_add(job.is_halted().into(), Relaxed);
        result
    }
}

impl Run {
    /// Decides what the case comes to, by the state that the device is in now.
    #[inline(never)]
    fn admit(&self, port: Port<'_>) -> Body {
        let mut policy = self.policy;
        let has_consumers = admission::has_consumers(port.device(), None);
        if self.saw_consumers.fetch_or(has_consumers, Relaxed) {
            policy.require_force(ForceReason::EarlierConsumers);
        }
        let admission = Admission::new(port, policy);
        body(&self.check, self.case, port, &admission).unwrap_or_else(Body::Hindered)
    }

    fn work(&self, worker: &Worker<'_>, body: &Body) -> Result {
        let (job, check) = (worker.job(), &self.check);
        let is_skipped = matches!(body, Body::Skipped(_));
        if !is_skipped && !port::is_ready(job, check, self.case)? {
            return Ok(());
        }
        match (body, self.case) {
            (Body::Skipped(reason), _) => job.run.lock().skip(reason),
            (Body::Hindered(reason), _) => job.run.lock().mark_inconclusive(reason),
            (Body::Cycle(cycle), _) => cycle.run_briefly(worker),
            (Body::Limits(limits), _) => limits.run(worker),
            (Body::Exhaustion(count), _) => exhaustion::run(worker, count),
            (_, Case::Queries) => trials::run(worker, check, &queries::legal),
            (_, Case::BadQueries) => trials::run(worker, check, &queries::illegal),
            (_, Case::Transitions) => modifies::run(worker, check, modifies::legal),
            (_, Case::BadTransitions) => modifies::run(worker, check, modifies::illegal),
            (_, Case::BadModifies) => modifies::run(worker, check, modifies::attributes),
            (_, Case::BadCq) => trials::run(worker, check, &creates::cqs),
            (_, Case::ZeroCq) => trials::run(worker, check, &creates::empty_cq),
            (_, Case::BadQp) => trials::run(worker, check, &creates::qps),
            (_, Case::BadMr) => trials::run(worker, check, &creates::mrs),
            (_, Case::BadSrq) => trials::run(worker, check, &creates::srqs),
            (_, Case::BadAh) => modifies::run(worker, check, creates::ahs),
            (_, Case::Wear) => wear::run(worker, check),
            (_, Case::NoMemory) => no_memory::run(worker, check),
            (_, Case::BadBinds) => connects::binds(worker, check),
            (_, Case::BadConnects) => connects::connections(worker, check),
            (_, case) => traffic::run(worker, check, case),
        }
    }
}
