// SPDX-License-Identifier: GPL-2.0

//! The cases that send traffic: executes each script, and shrinks one that fails.

use super::{
    cases::Case,
    connector::Connector,
    contract::{
        scripts::{self, ScriptParams, ScriptWriter, TrialScript},
        shrink::shrink,
        DeviceProfile, PairSetup, Rule, Violation,
    },
    executor::Executor,
    keys::Check,
    pair::{Arena, Pair, PairFactory},
    port::cannot_send,
    trials::{self, Trials},
};
use crate::{
    cmd::{local_path, qp_pair::path_to_itself},
    drivers::Driver,
    ib::{
        cm::Listener,
        types::{CqKind, PollContext, QpType, Quirks},
        AhAttr, Cq, Pd, Port,
    },
    report::{Finding, Value},
    run::{InjectedStep, Job, Worker},
    sys::{
        compat::{EADDRNOTAVAIL, ENETUNREACH, EOPNOTSUPP},
        MILLISECOND,
    },
    util::text::{errno, text, Text},
};
use core::cell::RefCell;
use kernel::prelude::*;

/// The timeout while a script is shrunk, and once something is known to get lost.
const SHORT_TIMEOUT: u64 = 150 * MILLISECOND;
/// How often a script that fails is executed again to shrink it.
const SHRINK_TRIES: u32 = 48;
/// The most distinct violations that a case waits the full timeout for.
const MAX_TIMEOUTS: usize = 6;

/// Runs the trials of one case.
struct TrafficCase<'a> {
    pairs: PairFactory<'a>,
    executor: KBox<Executor>,
    script: TrialScript,
    /// The violations that have been reported.
    reported: KVVec<Violation>,
    /// How long a completion or an event may take. This outlasts the retries of a QP.
    timeout: u64,
}

/// Returns the path from the port to itself, or records why packets would not arrive by it.
#[inline(never)]
pub(super) fn find_path(job: &Job, check: &Check) -> Result<Option<KBox<AhAttr>>> {
    let port = job.port()?;
    let address = match local_path::choose(job, port, &check.conn_params, true) {
        Ok(end) => end.address,
        Err(problem) if problem.errno == EADDRNOTAVAIL => {
            return cannot_send(job, problem).map(|()| None)
        }
        Err(error) => return Err(error.errno),
    };
    path_to_itself(job, port, &address, 0).map(Some)
}

/// Runs the trials of `case`.
#[inline(never)]
pub(super) fn run(worker: &Worker<'_>, check: &Check, case: Case) -> Result {
    let job = worker.job();
    let port = job.port()?;
    let Some(connector) = Connector::new(job, check)? else {
        return Ok(());
    };
    if case == Case::CqPool {
        fill_pools(port)?;
    }
    let pds = [Pd::new(port.device())?, Pd::new(port.device())?];
    let arena = Arena::new(port.device())?;
    let traffic = TrafficCase::new(port, &pds, &arena, &connector)?;
    let params = ScriptParams {
        seed: job.common.seed.unwrap_or(0),
        sequences: check.sequences,
        vectors: port.device().vectors().try_into().unwrap_or(u16::MAX),
    };
    // The reports of these cases list the quirks even if there are none.
    Quirks::NONE.report(&mut job.run.lock())?;
    trials::run(worker, check, &|trials| {
        let mut traffic = traffic.try_borrow_mut().map_err(|_| EBUSY)?;
        scripts::each(case, params, &mut |setup, writer| {
            traffic.trial(trials, setup, writer)
        })
    })
}

/// Has the core create the CQs of its pools, which it keeps, before the ledgers are opened.
#[inline(never)]
fn fill_pools(port: Port<'_>) -> Result {
    let get = |context| Cq::of_kind(port.device(), CqKind::Pooled(context), 1, 0).map(drop);
    PollContext::POOLED.into_iter().try_for_each(get)
}

/// Starts to listen on the port, or records that it has no address.
#[inline(never)]
pub(super) fn listen<'a>(job: &'a Job, check: &Check) -> Result<Option<KBox<Listener<'a>>>> {
    let Some(endpoint) = job.endpoint(job.port()?, check.conn_params.addr, None)? else {
        return cannot_send(job, "has no IP address").map(|()| None);
    };
    let listener = Listener::new(endpoint, check.conn_params)?;
    Ok(Some(KBox::new(listener, GFP_KERNEL)?))
}

impl<'a> TrafficCase<'a> {
    /// The result is boxed, since it would be on the stack during every verb.
    #[inline(never)]
    fn new(
        port: Port<'a>,
        pds: &'a [Pd<'a>; 2],
        arena: &'a Arena<'a>,
        connector: &'a Connector<'a>,
    ) -> Result<KBox<RefCell<Self>>> {
        let case = Self {
            pairs: PairFactory::new(port, pds, arena, connector)?,
            executor: Executor::new()?,
            script: TrialScript::new()?,
            reported: KVVec::new(),
            timeout: connector.timeout,
        };
        Ok(KBox::new(RefCell::new(case), GFP_KERNEL)?)
    }

    /// Executes the `chosen` steps of a script on a new pair of QPs, and returns those it took.
    fn execute(
        &mut self,
        trials: &Trials<'_>,
        setup: PairSetup,
        writer: &ScriptWriter<'_>,
        chosen: u64,
        timeout: u64,
    ) -> Result<u64> {
        let worker = trials.worker;
        let mut execution = Ok(0);
        self.executor.timeout = timeout;
        let mut body = |pair: &mut Pair<'_>| {
            // A script depends on what the QPs were granted, so it can be written only now.
            let written = self.script.write(&pair.profile(), setup, writer);
            let steps = self.script.steps();
            execution =
                written.and_then(|()| self.executor.execute(worker, pair, setup, steps, chosen));
            worker.begin_teardown();
        };
        let check_stop = || worker.check_stop();
        let created = trials
            .accounting
            .charge(|| self.pairs.with_pair(setup, &check_stop, &mut body));
        // This tells the watchdog that the destroys which `begin_teardown` announced are over.
        worker.destroy(());
        created.and(execution)
    }

    /// Returns the violation in the latest execution, whose result was `result`.
    fn violation(&self, result: Result<u64>) -> Option<&Violation> {
        self.executor.violation.as_ref().filter(|_| result.is_ok())
    }

    fn is_reported(&self, violation: &Violation) -> bool {
        self.reported.iter().any(|known| known.resembles(violation))
    }

    fn trial(
        &mut self,
        trials: &mut Trials<'_>,
        setup: PairSetup,
        writer: &ScriptWriter<'_>,
    ) -> Result {
        if !trials.next()? {
            return Ok(());
        }
        let chosen = trials.check.steps.unwrap_or(u64::MAX);
        // Once a driver is known to lose things, the full timeout for each would take minutes.
        let timeouts = self
            .reported
            .iter()
            .filter(|known| known.needs_timeout())
            .count();
        let is_recovery = matches!(trials.injected_step(), Some(InjectedStep::Recover(_)));
        let timeout = if timeouts > 0 && !is_recovery {
            SHORT_TIMEOUT
        } else {
            self.timeout
        };
        let mut result = self.execute(trials, setup, writer, chosen, timeout);

        // The short timeout proves nothing on a slow machine, so a new loss is confirmed.
        let violation = self.violation(result);
        let is_new_loss =
            violation.is_some_and(|found| found.needs_timeout() && !self.is_reported(found));
        if timeouts > 0 && is_new_loss && trials.injected_step().is_none() {
            if timeouts >= MAX_TIMEOUTS {
                trials.count(true);
                return trials.mark_inconclusive(
                    "another completion or event was late, and too many had been lost to wait for it",
                );
            }
            result = self.execute(trials, setup, writer, chosen, self.timeout);
        }

        let steps = match result {
            Ok(steps) => steps,
            Err(error) => {
                trials.count(error != EOPNOTSUPP);
                if error == EOPNOTSUPP {
                    return Ok(());
                }
                let error = errno(error);
                return trials
                    .mark_inconclusive(format_args!("{setup} could not be tried: {error}"));
            }
        };
        let violation = self.executor.violation;
        trials.count(match trials.check.steps {
            Some(_) => steps != 0,
            None => violation.is_some() || self.script.is_tried_by(steps),
        });
        match &violation {
            None => Ok(()),
            Some(violation) if trials.injected_step().is_some() => {
                self.note_fault(trials, violation)
            }
            Some(violation) if self.is_reported(violation) => trials.retire(),
            Some(violation) => self.report(trials, setup, writer, steps, violation),
        }
    }

    /// With injection, records a violation without judging it.
    #[inline(never)]
    fn note_fault(&mut self, trials: &mut Trials<'_>, violation: &Violation) -> Result {
        if trials.injected_step() == Some(InjectedStep::Survey) && !self.is_reported(violation) {
            self.reported.push(*violation, GFP_KERNEL)?;
        }
        trials.set_fault(violation)
    }

    /// Reports a new violation with the fewest steps that show it, unless the network explains it.
    ///
    /// This frame is under the verbs of each further execution, so all large values are in others.
    #[inline(never)]
    fn report(
        &mut self,
        trials: &mut Trials<'_>,
        setup: PairSetup,
        writer: &ScriptWriter<'_>,
        steps: u64,
        violation: &Violation,
    ) -> Result {
        let profile = self.remember(violation)?;
        self.rule_out_network(trials, violation)?;
        let steps = self.shrink(trials, setup, writer, steps, violation)?;
        // Looking at the network may have replaced the script with another.
        self.script.write(&profile, setup, writer)?;
        record_finding(trials, setup, &self.script, steps, violation)
    }

    /// Notes that `violation` is being reported, and returns the profile that its script was for.
    #[inline(never)]
    fn remember(&mut self, violation: &Violation) -> Result<KBox<DeviceProfile>> {
        self.reported.push(*violation, GFP_KERNEL)?;
        Ok(KBox::new(self.script.profile(), GFP_KERNEL)?)
    }

    /// Fails with `ENETUNREACH`, and marks the run inconclusive, if the network can explain
    /// `violation`. The trials that follow would only fail too.
    fn rule_out_network(&mut self, trials: &Trials<'_>, violation: &Violation) -> Result {
        let job = trials.worker.job();
        let may_be_packet_loss = matches!(violation.rule, Rule::Lost | Rule::Failed(_));
        blame_network_change(job, violation)?;
        if may_be_packet_loss && self.loses_plain_message(trials)? {
            return blame_packet_loss(job, violation);
        }
        Ok(())
    }

    /// Tells whether the packets of one plain message are lost, which need not be the driver's fault.
    #[inline(never)]
    fn loses_plain_message(&mut self, trials: &Trials<'_>) -> Result<bool> {
        let mut is_lost = false;
        let visit = &mut |setup, writer: &ScriptWriter<'_>| {
            self.execute(trials, setup, writer, u64::MAX, self.timeout)?;
            let violation = self.executor.violation.as_ref();
            is_lost = violation.is_some_and(Violation::suggests_packet_loss);
            Ok(())
        };
        match scripts::simplest(QpType::Rc, visit) {
            Err(EOPNOTSUPP) => scripts::simplest(QpType::Ud, visit),
            result => result,
        }?;
        Ok(is_lost)
    }

    /// Returns as few of `steps` as still show `violation`.
    #[inline(never)]
    fn shrink(
        &mut self,
        trials: &Trials<'_>,
        setup: PairSetup,
        writer: &ScriptWriter<'_>,
        steps: u64,
        violation: &Violation,
    ) -> Result<u64> {
        if !trials.has_room() || trials.check.steps.is_some() {
            return Ok(steps);
        }
        let full_timeout = self.timeout;
        let mut fails = |steps, timeout| {
            let result = self.execute(trials, setup, writer, steps, timeout);
            trials.worker.check_stop()?;
            let found = self.violation(result);
            Ok(found.is_some_and(|found| found.resembles(violation)))
        };
        let fewer = shrink(steps, SHRINK_TRIES, |steps| fails(steps, SHORT_TIMEOUT))?;
        // On a slow machine, the short timeout can make steps that work look as if they failed.
        if fewer != steps && violation.needs_timeout() && !fails(fewer, full_timeout)? {
            return Ok(steps);
        }
        Ok(fewer)
    }
}

#[inline(never)]
pub(super) fn blame_network_change(job: &Job, violation: &Violation) -> Result {
    let Some(change) = job.network_change()? else {
        return Ok(());
    };
    let reason = text!("{change} during the run, which can explain: {violation}")?;
    job.run.lock().mark_inconclusive(reason)?;
    Err(ENETUNREACH)
}

#[inline(never)]
pub(super) fn blame_packet_loss(job: &Job, violation: &Violation) -> Result {
    job.run.lock().mark_inconclusive(format_args!(
        "the port cannot send even one plain message to itself, and a route or a filter can be \
         the cause: {violation}"
    ))?;
    Err(ENETUNREACH)
}

#[inline(never)]
fn record_finding(
    trials: &mut Trials<'_>,
    setup: PairSetup,
    script: &TrialScript,
    steps: u64,
    violation: &Violation,
) -> Result {
    let numbered = script.steps().iter().zip(0..u64::BITS);
    let executed = numbered
        .filter(|(_, index)| steps >> index & 1 == 1)
        .map(|(&step, _)| step);
    let listed = Value::list(executed.clone().map(Text::of));
    let mut facts = violation.facts()?;
    facts.set("setup", Text::of(setup))?;
    facts.set("steps", listed)?;
    let mut finding = Finding::new(violation.kind(), violation)?.with_facts(facts);
    let driver = Driver::with_id(trials.port.device().driver_id());
    driver.name_known_fault(&mut finding, |symptom| {
        violation.shows(symptom, setup, executed.clone())
    })?;
    trials.find(finding, Some(steps))
}
