// SPDX-License-Identifier: GPL-2.0

//! Runs a script as a trial, and shrinks one that fails.

use crate::{
    cmd::check::contract::{
        shrink::shrink, AccessFlags, BadKey, DeviceProfile, End, Model, Opcode, PairSetup, Region,
        Rule, Step, Violation, WrSpec,
    },
    drivers::Symptom,
    executor::{profile, Executor, Stop},
    pair::{Pair, TIMEOUT},
    port::Port,
    protocol::Event,
    regions::{Arena, Backing},
    report::Value,
    trials::{need, send, Failure, Outcome},
};
use rdmastress_verbs::Errno;
use std::time::Duration;

/// The timeout while a script is shrunk.
const SHORT_TIMEOUT: Duration = Duration::from_millis(150);
/// How often a script that fails is executed again to shrink it.
const SHRINK_TRIES: u32 = 24;
/// The most trials of a case that wait the full timeout in vain.
const MAX_TIMEOUTS: usize = 3;

/// Returns the steps of a script for a device.
pub type Writer<'a> = dyn Fn(&DeviceProfile) -> Vec<Step> + 'a;

pub fn register(region: Region, access: AccessFlags) -> Step {
    Step::Post(
        End::A,
        WrSpec {
            region,
            access,
            ..WrSpec::new(Opcode::Register, 0)
        },
    )
}

pub fn invalidate(region: Region) -> Step {
    Step::Post(
        End::A,
        WrSpec {
            region,
            ..WrSpec::new(Opcode::Invalidate, 0)
        },
    )
}

/// Returns a request whose SGEs go through the local MR.
pub fn request(op: Opcode, bytes: u32) -> WrSpec {
    WrSpec {
        via_mr: true,
        ..WrSpec::new(op, bytes)
    }
}

/// Sends a valid 64-byte message.
pub fn message() -> Step {
    Step::Deliver(WrSpec::new(Opcode::Send, 64))
}

/// Returns `steps` after the registration of both regions.
pub fn registered(steps: impl IntoIterator<Item = Step>) -> Vec<Step> {
    let regions = [Region::Remote, Region::Local].map(|region| register(region, AccessFlags::All));
    regions.into_iter().chain(steps).collect()
}

/// What came of one execution.
struct Execution {
    steps: Vec<Step>,
    executed: u64,
    violation: Option<Violation>,
    has_timed_out: bool,
}

impl Execution {
    fn taken(&self, chosen: u64) -> impl Iterator<Item = Step> + Clone + '_ {
        let numbered = self.steps.iter().zip(0..u64::BITS);
        numbered
            .filter(move |(_, index)| (chosen >> index) & 1 == 1)
            .map(|(&step, _)| step)
    }

    /// Tells whether it has come to a request that the script is about.
    fn has_tried(&self) -> bool {
        let is_work = |step: Step| {
            step.request()
                .is_some_and(|request| !request.op.is_local() && request.op != Opcode::Receive)
        };
        self.taken(self.executed).any(is_work)
    }
}

/// What the scripts of a case share.
pub struct Scripts<'a> {
    port: &'a Port,
    model: Model,
    pinned: Arena,
    on_demand: Option<Arena>,
    /// The violations that have been reported, and the known fault that each is.
    reported: Vec<(Violation, Option<Symptom>)>,
    timeouts: usize,
}

impl<'a> Scripts<'a> {
    pub fn new(port: &'a Port) -> Outcome<Self> {
        Ok(Self {
            port,
            model: Model::new().map_err(|_| Errno::ENOMEM)?,
            pinned: Arena::new(port, false)?,
            on_demand: None,
            reported: Vec::new(),
            timeouts: 0,
        })
    }

    fn execute(
        &mut self,
        setup: PairSetup,
        backing: Backing,
        writer: &Writer<'_>,
        chosen: u64,
        timeout: Duration,
    ) -> Outcome<Execution> {
        send(&Event::Progress);
        let arena = match (backing, &mut self.on_demand) {
            (Backing::OnDemand, Some(arena)) => &*arena,
            (Backing::OnDemand, none) => none.insert(Arena::new(self.port, true)?),
            _ => &self.pinned,
        };
        let pair = Pair::new(self.port, setup, 0)?;
        let steps = writer(&profile(&pair, backing));
        let mut executor = Executor::new(&mut self.model, &pair, arena, backing, timeout)?;
        let violation = match executor.execute(&steps, chosen) {
            Ok(()) => None,
            Err(Stop::Violation(violation)) => Some(violation),
            Err(Stop::Other(failure)) => return Err(failure),
        };
        Ok(Execution {
            executed: executor.executed,
            has_timed_out: executor.has_timed_out,
            steps,
            violation,
        })
    }

    /// Executes a script, and judges it.
    pub fn run(&mut self, setup: PairSetup, backing: Backing, writer: &Writer<'_>) -> Outcome {
        let chosen = self.port.target.steps;
        let timeout = if self.timeouts < MAX_TIMEOUTS {
            TIMEOUT
        } else {
            SHORT_TIMEOUT
        };
        let execution =
            self.execute(setup, backing, writer, chosen.unwrap_or(u64::MAX), timeout)?;
        let Some(violation) = execution.violation else {
            return need(chosen.is_some() || execution.has_tried());
        };
        self.timeouts += usize::from(execution.has_timed_out);
        let shows = |symptom, steps| {
            shows(&violation, symptom, backing)
                || violation.shows(symptom, setup, execution.taken(steps))
        };
        let mut symptoms = self
            .port
            .driver()
            .known_faults
            .iter()
            .map(|fault| fault.symptom);
        let known = symptoms.find(|&symptom| shows(symptom, execution.executed));
        // A known fault must not hide another that looks like it.
        let is_alike = |(other, symptom): &(Violation, _)| {
            *symptom == known && (known.is_some() || other.resembles(&violation))
        };
        if self.reported.iter().any(is_alike) {
            return Err(Failure::Duplicate);
        }
        if execution.has_timed_out && timeout < TIMEOUT {
            let reason = "something was late, and too much had been lost to wait for it";
            return Err(Failure::Inconclusive(reason.into()));
        }
        self.rule_out_network(&violation)?;
        self.reported.push((violation, known));

        let mut steps = execution.executed;
        if chosen.is_none() {
            steps = self.shrink(setup, backing, writer, steps, &violation);
        }
        let mut failure = Failure::breach(violation.kind(), "", violation);
        let facts = violation.facts().map_err(|_| Errno::ENOMEM)?;
        for (key, value) in facts.fields() {
            if let Value::Text(text) = value {
                failure = failure.with(key, text.to_string());
            }
        }
        if let Failure::Fault(fault) = &mut failure {
            fault.steps = Some(steps);
        }
        let listed: Vec<_> = execution.taken(steps).map(describe).collect();
        let failure = failure
            .with("setup", format!("{setup}, with {backing}"))
            .with("steps", listed);
        Err(self
            .port
            .name_known_fault(failure, |symptom| shows(symptom, steps)))
    }

    /// Fails if the packets of one plain message are lost too, which need not be the driver's fault.
    fn rule_out_network(&mut self, violation: &Violation) -> Outcome {
        if !violation.suggests_packet_loss() {
            return Ok(());
        }
        let plain = self.execute(
            PairSetup::default(),
            Backing::Pinned,
            &|_| vec![message()],
            u64::MAX,
            TIMEOUT,
        )?;
        if !plain
            .violation
            .is_some_and(|violation| violation.suggests_packet_loss())
        {
            return Ok(());
        }
        self.timeouts = MAX_TIMEOUTS;
        Err(Failure::Inconclusive(format!(
            "the port cannot send even one plain message to itself, and a route or a filter can be the cause: {violation}"
        )))
    }

    /// Returns as few of `steps` as still show `violation`.
    fn shrink(
        &mut self,
        setup: PairSetup,
        backing: Backing,
        writer: &Writer<'_>,
        steps: u64,
        violation: &Violation,
    ) -> u64 {
        let mut fails = |steps, timeout| {
            let found = self
                .execute(setup, backing, writer, steps, timeout)
                .ok()
                .and_then(|execution| execution.violation);
            found.is_some_and(|found| found.resembles(violation))
        };
        let fewer =
            shrink(steps, SHRINK_TRIES, |steps| Ok(fails(steps, SHORT_TIMEOUT))).unwrap_or(steps);
        // On a slow machine, the short timeout can make steps that work look as if they failed.
        if fewer != steps && violation.needs_timeout() && !fails(fewer, TIMEOUT) {
            return steps;
        }
        fewer
    }
}

/// Describes a step in the terms of a process, which registers with a verb.
fn describe(step: Step) -> String {
    match step.request() {
        Some(WrSpec {
            op: Opcode::Register,
            region,
            access,
            ..
        }) => format!("make the {region} region valid for {access}"),
        Some(WrSpec {
            op: Opcode::Invalidate,
            region,
            ..
        }) => format!("make the {region} region invalid"),
        _ => step.to_string(),
    }
}

/// Tells whether `violation` is a symptom that depends on what the regions are made of.
fn shows(violation: &Violation, symptom: Symptom, backing: Backing) -> bool {
    let bad_key = violation.request.map(|request| request.bad_key);
    match symptom {
        Symptom::OnDemandDataMisplaced => {
            backing == Backing::OnDemand && matches!(violation.rule, Rule::WrongMemory(..))
        }
        Symptom::WindowBoundsIgnored => {
            backing.window_type().is_some()
                && violation.rule == Rule::Succeeded
                && matches!(bad_key, Some(BadKey::Before | BadKey::Past | BadKey::Wrap))
        }
        Symptom::InvalidateFlagMissing => violation.rule == Rule::WrongField("invalidated key"),
        Symptom::EmptyReceiveRefused => {
            let is_empty = |request: WrSpec| request.op == Opcode::Receive && request.sges == 0;
            matches!(violation.rule, Rule::Refused(_)) && violation.request.is_some_and(is_empty)
        }
        Symptom::IovaIgnored => {
            backing == Backing::AtIova
                && matches!(
                    violation.rule,
                    Rule::Failed(_) | Rule::Refused(_) | Rule::NoBadWr
                )
        }
        _ => false,
    }
}
