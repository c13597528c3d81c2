// SPDX-License-Identifier: GPL-2.0

//! Numbers the trials of a case, and tells the program how each has ended.

use crate::{
    protocol::{warning_count, Assignment, Counts, Event, Fault},
    report::Kind,
    util::text::Named,
};
use rdmastress_verbs::{take_failed_destroy, Errno};
use serde_json::Map;
use std::{
    fmt::Display,
    io::{self, Write},
    process,
};

/// Why a trial or a case has not passed.
pub enum Failure {
    /// It needs something that the device or the machine does not have.
    Unsupported(String),
    Inconclusive(String),
    Fault(Box<Fault>),
    /// It has failed as an earlier trial did.
    Duplicate,
}

pub type Outcome<T = ()> = Result<T, Failure>;

pub fn is_unsupported(errno: Errno) -> bool {
    matches!(
        errno,
        Errno::EOPNOTSUPP | Errno::ENOSYS | Errno::EPROTONOSUPPORT
    )
}

/// For a verb that only prepares a trial.
impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        if is_unsupported(errno) {
            return Self::unsupported();
        }
        Self::Inconclusive(format!("it could not be tried: {errno:?}"))
    }
}

impl Failure {
    pub fn unsupported() -> Self {
        Self::Unsupported("the device supports nothing that this case tests".into())
    }

    /// Returns the breach of `rule`. Baselines rely on the names of the rules.
    pub fn breach(kind: Kind, rule: &str, what: impl Display) -> Self {
        Self::Fault(Box::new(Fault {
            kind: kind.name().into(),
            summary: what.to_string(),
            facts: Map::from_iter([("rule".into(), rule.into())]),
            steps: None,
        }))
    }

    /// Adds a fact, if this is a fault.
    pub fn with(mut self, key: &str, value: impl Into<serde_json::Value>) -> Self {
        if let Self::Fault(fault) = &mut self {
            fault.facts.insert(key.into(), value.into());
        }
        self
    }

    /// Says what was being done.
    pub fn during(mut self, work: impl Display) -> Self {
        match &mut self {
            Self::Inconclusive(text) => *text = format!("{work}: {text}"),
            Self::Fault(fault) => fault.summary = format!("{work}: {}", fault.summary),
            Self::Unsupported(_) | Self::Duplicate => (),
        }
        self
    }

    fn of_call(verb: &str, errno: Errno) -> Self {
        let what = format!("{verb} failed with {errno:?}, and must succeed");
        let failure = Self::breach(Kind::Conformance, "valid-call-failed", what);
        failure
            .with("verb", verb)
            .with("errno", format!("{errno:?}"))
    }
}

/// Judges a verb that must succeed, if the device has it.
pub fn grant<T>(verb: &str, result: Result<T, impl Into<Errno>>) -> Outcome<T> {
    result.map_err(|error| match error.into() {
        // A lack of memory or of permission says nothing about the driver's conformance.
        errno @ (Errno::ENOMEM | Errno::EPERM | Errno::EMFILE) => errno.into(),
        errno if is_unsupported(errno) => errno.into(),
        errno => Failure::of_call(verb, errno),
    })
}

/// Judges a verb that must fail.
pub fn refuse<T>(result: Result<T, Errno>) -> Outcome {
    require(
        result.is_err(),
        "bad-call-succeeded",
        "it succeeded, and must fail",
    )
}

/// Judges a verb that may succeed or fail, but must neither leak nor warn.
pub fn either<T>(_result: Result<T, Errno>) -> Outcome {
    Ok(())
}

pub fn require(holds: bool, rule: &str, what: impl Display) -> Outcome {
    holds
        .then_some(())
        .ok_or_else(|| Failure::breach(Kind::Conformance, rule, what))
}

/// Skips a trial unless the device `has` what it needs.
pub fn need(has: bool) -> Outcome {
    has.then_some(()).ok_or_else(Failure::unsupported)
}

/// Writes `event`. If the program has gone, there is no reason to go on.
pub fn send(event: &Event) {
    let line = serde_json::to_string(event).unwrap_or_default() + "\n";
    if io::stdout().write_all(line.as_bytes()).is_err() {
        process::exit(1);
    }
}

/// The state of a case.
pub struct Trials<'a> {
    pub assignment: &'a Assignment,
    counts: Counts,
    warnings: Option<u64>,
    /// The known faults that have been reported.
    known_faults: Vec<serde_json::Value>,
}

impl<'a> Trials<'a> {
    pub fn new(assignment: &'a Assignment) -> Self {
        Self {
            assignment,
            counts: Counts::default(),
            warnings: warning_count(),
            known_faults: Vec::new(),
        }
    }

    /// Tells whether a trial that is yet to come can be wanted.
    pub fn wants_more(&self) -> bool {
        let wanted = self.assignment.target.trial;
        wanted.is_none_or(|wanted| wanted > self.counts.last)
    }

    /// Counts as one some trials that the device cannot run, and that have no numbers.
    pub fn leave_out(&mut self) {
        self.counts.unsupported += u32::from(self.assignment.target.trial.is_none());
    }

    /// Runs the next trial, if it is wanted.
    pub fn run(&mut self, title: impl Display, work: impl FnOnce() -> Outcome) {
        self.run_if(true, title, work);
    }

    /// The same for one that differs little from a trial which the ledgers see repeated. To save
    /// time, it is repeated only on request.
    pub fn run_once(&mut self, title: impl Display, work: impl FnOnce() -> Outcome) {
        self.run_if(false, title, work);
    }

    pub fn run_if(
        &mut self,
        is_repeated: bool,
        title: impl Display,
        work: impl FnOnce() -> Outcome,
    ) {
        self.counts.last += 1;
        let trial = self.counts.last;
        let Assignment {
            target,
            is_repeat,
            retired,
            ..
        } = self.assignment;
        let is_wanted = match target.trial {
            Some(wanted) => wanted == trial,
            None => is_repeated || !is_repeat || target.force,
        };
        if !is_wanted || retired.contains(&trial) {
            return;
        }
        let title = title.to_string();
        send(&Event::Begin {
            trial,
            title: title.clone(),
        });
        let outcome = work();
        let outcome = self.after_work(outcome);
        self.counts.run += 1;
        match outcome.map_err(|failure| failure.during(&title)) {
            Ok(()) => (),
            Err(Failure::Unsupported(_)) => {
                self.counts.run -= 1;
                self.counts.unsupported += 1;
                send(&Event::Unsupported { trial, title });
            }
            Err(Failure::Inconclusive(reason)) => {
                send(&Event::Inconclusive {
                    trial: Some(trial),
                    reason,
                });
            }
            Err(Failure::Duplicate) => send(&Event::Failed { trial, fault: None }),
            Err(Failure::Fault(fault)) => {
                let known = fault.facts.get("known_fault").cloned();
                let is_new = known
                    .as_ref()
                    .is_none_or(|known| !self.known_faults.contains(known));
                self.known_faults.extend(known);
                send(&Event::Failed {
                    trial,
                    fault: is_new.then_some(*fault),
                });
            }
        }
    }

    /// Adds what shows only once the objects of some work have gone.
    fn after_work(&mut self, outcome: Outcome) -> Outcome {
        // More work on a kernel whose memory may be corrupt would only hide the cause.
        if warning_count() != self.warnings {
            send(&Event::Warned);
            process::exit(0);
        }
        let failed = take_failed_destroy();
        self.counts.must_end |= failed.is_some();
        outcome?;
        failed.map_or(Ok(()), |(verb, errno)| Err(Failure::of_call(verb, errno)))
    }

    /// Ends the case. `outcome` is that of the work around its trials.
    pub fn finish(mut self, outcome: Outcome) {
        // This number stands for no trial.
        let trial = 0;
        match self.after_work(outcome) {
            Ok(()) | Err(Failure::Duplicate) => (),
            Err(Failure::Unsupported(reason)) => send(&Event::Skipped(reason)),
            Err(Failure::Inconclusive(reason)) => send(&Event::Inconclusive {
                trial: None,
                reason,
            }),
            Err(Failure::Fault(_)) if self.assignment.retired.contains(&trial) => (),
            Err(Failure::Fault(fault)) => send(&Event::Failed {
                trial,
                fault: Some(*fault),
            }),
        }
        send(&Event::Done(self.counts));
    }
}
