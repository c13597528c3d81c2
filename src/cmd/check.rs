// SPDX-License-Identifier: GPL-2.0

//! `check`: every case that is safe on a device, each as a run of its own.
//!
//! A case is either a short run of another command, or a table of trials that [`trials`] repeats
//! under the ledgers. To add one:
//!
//! 1. Add it to [`Case`], whose methods say what it needs.
//! 2. Write its trials: as a function like those in [`creates`] if each is one verb, or as scripts
//!    in [`contract`] if they send traffic.
//! 3. Give it an arm in [`run_trials`], and a row in `Documentation/check.rst`.

mod addresses;
mod boundaries;
mod cases;
mod connector;
mod connects;
pub(crate) mod contract;
mod creates;
mod executor;
mod exhaustion;
pub(crate) mod keys;
mod loopback;
mod modifies;
mod multicast;
mod pair;
mod port;
mod queries;
mod race;
mod rdma_rw;
mod timers;
mod traffic;
mod trials;
mod user;
mod wear;

use super::{
    admission::{self, Admission, Cost, Count, Demand, ForceReason, Policy},
    cycle::CycleRun,
    limits::{self, CountRun, SurveyRun},
    Target,
};
use crate::{
    ib::{
        types::{CreateRequest, Object, ObjectAttrs},
        Client, Device, Port,
    },
    ledger::{
        injection::{keys::Inject, FailedSites},
        KnownLeaks,
    },
    run::{Job, Scenario, Worker},
    trace::{CoverageRecorder, Covered},
    util::{
        error::DetailedError,
        text::{text, Text},
    },
};
use cases::{Case, OtherCommand, Permission};
use core::{
    fmt,
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};
use keys::Check;

/// How many cases may stall or time out. Each further one would take as long, and add nothing.
const MAX_ABORTED_CASES: u32 = 2;

/// What the cases of one `check` on one device share.
struct SharedState {
    /// How many cases there are.
    cases: usize,
    /// Whether the device has had another consumer since the command was written. One that
    /// connects again and again is there only part of the time.
    saw_consumers: AtomicBool,
    /// The same for any device of `client`, since the first case began.
    saw_consumers_anywhere: AtomicBool,
    client: Arc<Client>,
    /// How many cases have been cut short.
    aborted_cases: AtomicU32,
    known_leaks: KnownLeaks,
    failed_sites: FailedSites,
    /// Attached by the first case, since that takes a while.
    coverage: Arc<Mutex<Option<CoverageRecorder>>>,
}

impl SharedState {
    /// Brings [`Self::saw_consumers_anywhere`] up to date. The caller must hold no object.
    #[inline(never)]
    fn look_for_consumers(&self) {
        let is_used = |device: Device| admission::has_consumers(&device, None);
        let is_idle = self
            .client
            .adapters()
            .is_ok_and(|all| !all.iter().flat_map(Device::open).any(is_used));
        if !is_idle || self.saw_consumers.load(Relaxed) {
            self.saw_consumers_anywhere.store(true, Relaxed);
        }
    }
}

/// One case on one device.
struct CaseRun {
    /// The command that runs this case alone.
    check: Check,
    case: Case,
    /// Its place in the report, from 1.
    number: usize,
    /// Why it is not run, if it runs only on request and the user did not name it.
    skip_reason: Option<&'static str>,
    /// Whether an earlier run has the same case without injection.
    is_repeat: bool,
    policy: Policy,
    shared: Arc<SharedState>,
}

/// What a case does, as decided when its run starts.
enum CaseWork {
    Skip(Text),
    /// It should run, and cannot for this reason.
    Inconclusive(DetailedError),
    Cycle(KBox<CycleRun>),
    Survey(KBox<SurveyRun>),
    Exhaustion(KBox<CountRun>),
    Trials,
    /// It is left to the program, whose process may do harm or not.
    Process {
        may_misuse: bool,
    },
}

/// Calls `add` with the run for each case that `check` lists.
#[inline(never)]
pub(super) fn plan(
    check: Check,
    target: &Target<'_>,
    client: &Arc<Client>,
    add: &mut dyn FnMut(KBox<dyn Scenario>) -> Result,
) -> Result<(), DetailedError> {
    Inject::allow(check.inject, check.force)?;
    super::local_path::check_keys(target.port, &check.conn_params)?;
    let policy = Policy {
        is_case: true,
        ..Policy::new(check.force, target.budget)
    };
    let shared = SharedState {
        cases: check.runs().count(),
        saw_consumers: AtomicBool::new(admission::has_consumers(target.port.device(), None)),
        saw_consumers_anywhere: AtomicBool::new(false),
        client: client.clone(),
        aborted_cases: AtomicU32::new(0),
        known_leaks: KnownLeaks::new()?,
        failed_sites: FailedSites::new()?,
        coverage: Arc::pin_init(new_mutex!(None), GFP_KERNEL)?,
    };
    let shared = Arc::new(shared, GFP_KERNEL)?;
    for (number, (case, inject)) in (1..).zip(check.runs()) {
        let run = CaseRun {
            check: check.of(case, inject),
            case,
            number,
            skip_reason: check.skip_reason(case),
            is_repeat: inject != check.inject && check.lists(case),
            policy,
            shared: shared.clone(),
        };
        add(KBox::new(run, GFP_KERNEL)?)?;
    }
    Ok(())
}

/// Runs the trials of `case`.
#[inline(never)]
fn run_trials(worker: &Worker<'_>, check: &Check, case: Case) -> Result {
    use Case::*;
    match case {
        Queries => trials::run(worker, check, &queries::legal),
        BadQueries => trials::run(worker, check, &queries::illegal),

        BadCq => trials::run(worker, check, &creates::cqs),
        ZeroCq => trials::run(worker, check, &creates::empty_cq),
        ZeroSizes => trials::run(worker, check, &creates::zero_sizes),
        BadQp => trials::run(worker, check, &creates::qps),
        BadMr => trials::run(worker, check, &creates::mrs),
        BadSrq => trials::run(worker, check, &creates::srqs),
        BadAh => modifies::run(worker, check, creates::ahs),
        Wear => wear::run(worker, check),

        Transitions => modifies::run(worker, check, modifies::legal),
        BadTransitions => modifies::run(worker, check, modifies::illegal),
        BadModifies => modifies::run(worker, check, modifies::attributes),

        BadBinds => connects::binds(worker, check),
        BadConnects => connects::connections(worker, check),
        Addresses => addresses::run(worker, check),

        RdmaRw => rdma_rw::run(worker, check),
        Boundaries => boundaries::run(worker, check),
        Timers => timers::run(worker, check),
        Multicast => multicast::run(worker, check),
        RaceDestroy | RaceTimers | RaceDisconnect | RaceMulticast => race::run(worker, check, case),

        Polling | Drain | CqPool | Opcodes | Flags | Flush | Arming | Srq | Regions
        | BadRequests | BadStates | BadKeys | Oversize | NotReady | Random | BadResizes
        | Strict | ZeroSge => traffic::run(worker, check, case),

        // This stands for other cases; see `Check::runs`.
        Case::Inject => Err(EINVAL),
        // A process runs these.
        UserObjects | UserTraffic | UserRegions | UserCm | UserMisuse | UserKeys | UserReplies
        | UserKill => Err(EINVAL),

        // These have no trials; see `Case::other_command`.
        CyclePd | CycleCq | CycleQp | CycleMr | CycleSrq | CycleAh | CycleCmId | CycleConn
        | Limits | ExhaustPd | ExhaustCq | ExhaustQp | ExhaustMr | ExhaustSrq | ExhaustAh => {
            Err(EINVAL)
        }
    }
}

impl fmt::Display for CaseRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.check.fmt(f)
    }
}

impl Scenario for CaseRun {
    fn title(&self) -> Result<Text> {
        match self.check.inject {
            Some(_) => text!("check inject {}", self.case),
            None => text!("check {}", self.case),
        }
    }

    fn failed_sites(&self) -> FailedSites {
        self.shared.failed_sites.clone()
    }

    fn is_alone(&self) -> bool {
        !self.shared.saw_consumers_anywhere.load(Relaxed)
    }

    fn repeats_earlier_run(&self) -> bool {
        self.is_repeat
    }

    fn known_leaks(&self) -> KnownLeaks {
        self.shared.known_leaks.clone()
    }

    fn run(&self, worker: &Worker<'_>) -> Result {
        let job = worker.job();
        job.run.lock().is_brief = self.number > 1;
        self.start_coverage(worker)?;
        let work = self
            .admit(job.port()?)
            .unwrap_or_else(CaseWork::Inconclusive);
        let result = self.perform(worker, &work);
        self.shared
            .aborted_cases
            .fetch_add(job.is_stopping().into(), Relaxed);
        result.and(self.report_coverage(job))
    }
}

impl CaseRun {
    #[inline(never)]
    fn start_coverage(&self, worker: &Worker<'_>) -> Result {
        if self.check.coverage && self.shared.coverage.lock().is_none() {
            let covered = Covered::Driver(worker.job().port()?.device().driver()?);
            let recorder = worker.outside_verbs(|| CoverageRecorder::new(covered))?;
            *self.shared.coverage.lock() = Some(recorder);
        }
        Ok(())
    }

    /// Each case reports all that has been reached so far, since any may be the last to run.
    #[inline(never)]
    fn report_coverage(&self, job: &Job) -> Result {
        let mut run = job.run.lock();
        let recorder = self.shared.coverage.lock();
        (*recorder)
            .as_ref()
            .map_or(Ok(()), |recorder| recorder.report(&mut run))
    }

    /// Decides what the case does, by the state that the device is in now.
    #[inline(never)]
    fn admit(&self, port: Port<'_>) -> Result<CaseWork, DetailedError> {
        if let Some(reason) = self.skip_reason {
            return Ok(CaseWork::Skip(text!(
                "{reason}; name it in only= to run it"
            )?));
        }
        if self.case == Case::Inject {
            return Ok(CaseWork::Skip(Text::of(Inject::NEEDS_FORCE)?));
        }
        if self.check.inject.is_some() && !self.case.takes_injection() {
            return Ok(CaseWork::Skip(Text::of("this case takes no injection")?));
        }
        let mut policy = self.policy;
        let has_consumers = admission::has_consumers(port.device(), None);
        if self.shared.saw_consumers.fetch_or(has_consumers, Relaxed) {
            policy.require_force(ForceReason::EarlierConsumers);
        }
        self.shared.look_for_consumers();
        let admission = Admission::new(port, policy);
        if let Permission::Force(harm) | Permission::OnRequest(harm) = self.case.permission() {
            if let Err(error) = admission.allow(harm) {
                return Ok(CaseWork::Skip(Text::of(error)?));
            }
        }

        match self.case.other_command() {
            None => {
                // A trial holds little more than one connection.
                let request = CreateRequest::new(Object::Conn, ObjectAttrs::MIN);
                admission.admit(&Demand::new(request, Count::Exactly(1)), Cost::Estimated)?;
                if self.case.needs_process() {
                    let may_misuse = admission.allow("").is_ok();
                    return Ok(CaseWork::Process { may_misuse });
                }
                Ok(CaseWork::Trials)
            }
            Some(OtherCommand::Cycle(object, count)) => {
                let run = CycleRun::new(self.check.cycle(object)?, count, port, &admission)?;
                Ok(CaseWork::Cycle(run))
            }
            Some(OtherCommand::Survey) => {
                let limits = Check::limits()?;
                limits::admit_search(&limits, &admission)?;
                let policy = admission.policy;
                Ok(CaseWork::Survey(KBox::new(
                    SurveyRun { limits, policy },
                    GFP_KERNEL,
                )?))
            }
            Some(OtherCommand::Exhaustion(object)) => {
                exhaustion::admit(&self.check, object, port, &admission)
            }
        }
    }

    fn perform(&self, worker: &Worker<'_>, work: &CaseWork) -> Result {
        if !self.begin(worker.job(), work)? {
            return Ok(());
        }
        match work {
            CaseWork::Skip(_) | CaseWork::Inconclusive(_) => Ok(()),
            CaseWork::Cycle(cycle) => cycle.run_briefly(worker),
            CaseWork::Survey(survey) => survey.run(worker),
            CaseWork::Exhaustion(count) => exhaustion::run(worker, count),
            CaseWork::Trials => run_trials(worker, &self.check, self.case),
            CaseWork::Process { may_misuse } => {
                user::delegate(worker.job(), &self.check, self.case, *may_misuse)
            }
        }
    }

    /// Announces the case, and tells whether it can go ahead. If not, it records why.
    #[inline(never)]
    fn begin(&self, job: &Job, work: &CaseWork) -> Result<bool> {
        if let CaseWork::Skip(reason) = work {
            return job.run.lock().skip(reason).map(|()| false);
        }
        if self.shared.aborted_cases.load(Relaxed) >= MAX_ABORTED_CASES {
            let reason = "not run, since two cases have stalled or been cut short";
            return job.run.lock().mark_inconclusive(reason).map(|()| false);
        }
        job.log_progress(format_args!(
            "case {} of {}",
            self.number, self.shared.cases
        ));
        if !port::is_ready(job, &self.check, self.case)? {
            return Ok(false);
        }
        if let CaseWork::Inconclusive(reason) = work {
            return job.run.lock().mark_inconclusive(reason).map(|()| false);
        }
        Ok(true)
    }
}
