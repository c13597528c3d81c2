// SPDX-License-Identifier: GPL-2.0

//! `check`: every case that is safe on a device, each as a run of its own.

mod connects;
mod creates;
mod exhaustion;
mod modifies;
mod play;
mod port;
mod queries;
mod traffic;
mod trials;

use super::{consent, cycle, limits, Target};
use crate::{
    command::{check::Check, cycle::Cycle, limits::Limits},
    contract::case::{Borrowed, Case, Leave},
    job::{Scenario, Worker},
    ledger::{Aim, Precedents},
    refusal::Refusal,
    shape::Object,
    text::{text, Text},
};
use core::{
    fmt,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};
use kernel::{prelude::*, sync::Arc};

/// How many cases may stall or time out. The rest would each take as long to tell the same.
const MOST_HALTS: u32 = 2;

/// What a case comes to on a device.
enum Body {
    Skipped(Text),
    /// It should run, and cannot.
    Hindered(Refusal),
    Cycle(Cycle),
    Limits(KBox<dyn Scenario>),
    Exhaustion(Object, KBox<dyn Scenario>),
    Trials,
}

/// One case on one device.
struct Run {
    check: Check,
    case: Case,
    body: Body,
    /// Its place among the cases, and their number.
    place: (usize, usize),
    /// How many of the cases have been cut short.
    halts: Arc<AtomicU32>,
    precedents: Precedents,
}

/// Calls `add` with the run for each case that `check` lists.
pub(super) fn plan(
    check: Check,
    target: &Target<'_>,
    add: &mut dyn FnMut(KBox<dyn Scenario>) -> Result,
) -> Result<(), Refusal> {
    let halts = Arc::new(AtomicU32::new(0), GFP_KERNEL)?;
    let precedents = Precedents::new()?;
    for (index, case) in check.cases().enumerate() {
        let run = Run {
            check: check.of(case),
            case,
            body: body(&check, case, target).unwrap_or_else(Body::Hindered),
            place: (index + 1, check.cases().count()),
            halts: halts.clone(),
            precedents: precedents.clone(),
        };
        add(KBox::new(run, GFP_KERNEL)?)?;
    }
    Ok(())
}

fn body(check: &Check, case: Case, target: &Target<'_>) -> Result<Body, Refusal> {
    let device = target.port.device();
    if let Some(reason) = check.withholds(case) {
        return Ok(Body::Skipped(text!(
            "{reason}; name it in only= to run it"
        )?));
    }
    if let Leave::Force(harm) | Leave::Request(harm) = case.leave() {
        if let Err(refusal) = consent::check(device, check.force, harm) {
            return Ok(Body::Skipped(Text::of(refusal)?));
        }
    }
    match case.borrows() {
        None => Ok(Body::Trials),
        Some(Borrowed::Survey) => borrow(Check::limits()?, target).map(Body::Limits),
        Some(Borrowed::Cycle(object, count)) => {
            let cycle = check.cycle(object)?;
            let count = Some(cycle::count(&cycle, target, false)?.min(count));
            Ok(Body::Cycle(Cycle { count, ..cycle }))
        }
        Some(Borrowed::Exhaustion(object)) => exhaustion::plan(check, object, target),
    }
}

/// Returns the one run that `limits` comes to.
fn borrow(limits: Limits, target: &Target<'_>) -> Result<KBox<dyn Scenario>, Refusal> {
    let mut run = None;
    limits::plan(limits, target, &mut |scenario| {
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

    fn precedents(&self) -> Precedents {
        self.precedents.clone()
    }

    fn run(&self, worker: &Worker<'_>) -> Result {
        let (job, (place, cases)) = (worker.job(), self.place);
        job.run.lock().is_brief = place > 1;
        if !matches!(self.body, Body::Skipped(_)) {
            if self.halts.load(Relaxed) >= MOST_HALTS {
                let reason = "not run, since two cases have stalled or been cut short";
                return job.run.lock().doubt(reason);
            }
            job.announce(format_args!("case {place} of {cases}"));
        }
        let result = self.work(worker);
        self.halts.fetch_add(job.is_halted().into(), Relaxed);
        result
    }
}

impl Run {
    fn work(&self, worker: &Worker<'_>) -> Result {
        let (job, check) = (worker.job(), &self.check);
        let is_skipped = matches!(self.body, Body::Skipped(_));
        if !is_skipped && !port::is_ready(job, check, self.case)? {
            return Ok(());
        }
        match (&self.body, self.case) {
            (Body::Skipped(reason), _) => job.run.lock().skip(reason),
            (Body::Hindered(reason), _) => job.run.lock().doubt(reason),
            (Body::Cycle(cycle), _) => cycle.rounds(worker, Aim::Cycle, 1),
            (Body::Limits(limits), _) => limits.run(worker),
            (Body::Exhaustion(object, count), _) => exhaustion::run(worker, *object, &**count),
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
            (_, Case::Wear) => creates::wear(worker, check),
            (_, Case::NoMemory) => creates::without_memory(worker, check),
            (_, Case::BadBinds) => connects::binds(worker, check),
            (_, Case::BadConnects) => connects::mishaps(worker, check),
            (_, case) => traffic::run(worker, check, case),
        }
    }
}
