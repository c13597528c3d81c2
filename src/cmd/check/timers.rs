// SPDX-License-Identifier: GPL-2.0

//! The case `timers`: the ACK timeout, the RNR timer and their retry counts, against each other.
//!
//! A slow machine only delays an error, so one that comes too soon is the driver's fault.

use super::{
    connector::Qps,
    contract::{End, Opcode, Rule, Violation, WrSpec},
    keys::Check,
    loopback::{self, post, Loopback, TrialError, TrialResult},
    trials::SMALL,
};
use crate::{
    drivers::Symptom,
    ib::{
        types::{ack_timeout_nanos, rnr_timer_nanos, QpState, Quirk, Status},
        ConnectAttrs, Cq, QpSpec, Span, WorkRequest,
    },
    run::Worker,
    sys::{self, compat::EOPNOTSUPP, PollMode, MILLISECOND},
};
use core::fmt;
use kernel::prelude::*;

/// How often a trial that a late acknowledgement could fail has to fail.
const TRIES: usize = 3;

/// What the responder does about a SEND.
#[derive(Clone, Copy, PartialEq)]
enum Responder {
    /// It drops every packet.
    Absent,
    /// It has no receive.
    NotReady,
    /// It posts one after this many milliseconds.
    ReadyAfter(u64),
}

#[derive(Clone, Copy)]
struct Timers {
    responder: Responder,
    timeout: u8,
    retry: u8,
    rnr_timer: u8,
    rnr_retry: u8,
}

const fn timers(responder: Responder, ack: (u8, u8), rnr: (u8, u8)) -> Timers {
    Timers {
        responder,
        timeout: ack.0,
        retry: ack.1,
        rnr_timer: rnr.0,
        rnr_retry: rnr.1,
    }
}

/// The responder, the ACK timeout and its retry count, and the RNR timer and its retry count.
const TABLE: [Timers; 14] = [
    timers(Responder::Absent, (1, 0), (1, 7)),
    timers(Responder::Absent, (10, 6), (0, 0)),
    timers(Responder::Absent, (13, 0), (12, 7)),
    timers(Responder::Absent, (13, 2), (31, 1)),
    // A timeout of 0 never expires.
    timers(Responder::Absent, (0, 0), (1, 0)),
    timers(Responder::NotReady, (20, 7), (31, 0)),
    timers(Responder::NotReady, (20, 0), (23, 1)),
    timers(Responder::NotReady, (0, 0), (18, 3)),
    timers(Responder::NotReady, (20, 1), (1, 6)),
    // An RNR timer of 0 is the longest.
    timers(Responder::NotReady, (20, 7), (0, 6)),
    // An RNR NAK uses up no transport retry, and an `rnr_retry` of 7 has no limit.
    timers(Responder::ReadyAfter(80), (20, 0), (5, 7)),
    timers(Responder::ReadyAfter(10), (0, 0), (14, 7)),
    // The ACK timeout does not run during the wait that an RNR NAK asks for.
    timers(Responder::ReadyAfter(60), (12, 7), (23, 7)),
    timers(Responder::ReadyAfter(200), (12, 2), (24, 7)),
];

/// How long an error that is not due for seconds, or ever, is watched for.
const WATCH: u64 = 30 * MILLISECOND;

impl Timers {
    /// Returns the error that ends the SEND, and how long that takes, unless it takes too long.
    fn error(&self) -> Option<(Status, u64)> {
        match self.responder {
            Responder::Absent if self.timeout != 0 => Some((
                Status::RETRY_EXCEEDED,
                ack_timeout_nanos(self.timeout) * (u64::from(self.retry) + 1),
            )),
            Responder::NotReady if self.rnr_timer != 0 => Some((
                Status::RNR_RETRY_EXCEEDED,
                rnr_timer_nanos(self.rnr_timer) * u64::from(self.rnr_retry),
            )),
            _ => None,
        }
    }

    /// Tells whether an ACK timeout would expire during each wait for a receive.
    fn outwaits_timeout(&self) -> bool {
        let is_waiting = matches!(self.responder, Responder::ReadyAfter(_)) && self.timeout != 0;
        is_waiting && rnr_timer_nanos(self.rnr_timer) > ack_timeout_nanos(self.timeout)
    }
}

impl fmt::Display for Timers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            timeout,
            retry,
            rnr_timer,
            rnr_retry,
            ..
        } = *self;
        write!(
            f,
            "with timeout={timeout} retry_cnt={retry} min_rnr_timer={rnr_timer} \
             rnr_retry={rnr_retry}, and "
        )?;
        match self.responder {
            Responder::Absent => f.write_str("no responder"),
            Responder::NotReady => f.write_str("no receive"),
            Responder::ReadyAfter(millis) => write!(f, "a receive after {millis} ms"),
        }
    }
}

#[inline(never)]
pub(super) fn run(worker: &Worker<'_>, check: &Check) -> Result {
    loopback::run(worker, check, &|loopback, trials| {
        TABLE.iter().try_for_each(|timers| {
            loopback.trial(trials, timers, &|| {
                confirm(loopback, timers, check.trial.is_some())
            })
        })
    })
}

fn confirm(loopback: &Loopback<'_>, timers: &Timers, is_requested: bool) -> TrialResult {
    if !timers.outwaits_timeout() {
        return attempt(loopback, timers);
    }
    let device = loopback.port.device();
    // The driver that has this quirk takes a count of 7 for no limit.
    if timers.retry < 7 && !is_requested && device.avoids(Quirk::RnrWaitTimesOut) {
        return Err(EOPNOTSUPP.into());
    }
    let mut result = Ok(());
    for _ in 0..TRIES {
        result = attempt(loopback, timers);
        match &mut result {
            Err(TrialError::Fault(fault)) if fault.violation.suggests_packet_loss() => {
                fault.symptom = Some(Symptom::RnrWaitTimesOut)
            }
            _ => break,
        }
    }
    result
}

#[inline(never)]
fn connect<'a>(
    loopback: &'a Loopback<'a>,
    cqs: &'a [Cq<'a>; 2],
    timers: &Timers,
) -> Result<KBox<Qps<'a>>> {
    // On iWARP, TCP has the timers.
    let path = loopback.connector.path().ok_or(EOPNOTSUPP)?;
    let specs = cqs
        .each_ref()
        .map(|cq| QpSpec::new(loopback.port, &loopback.pd, cq, SMALL));
    let (qps, _) = Qps::create(&specs)?;
    qps.advance(path, &|attrs| {
        attrs.params.ack_timeout = Some(timers.timeout);
        attrs.params.retry = timers.retry;
        attrs.params.rnr_retry = timers.rnr_retry;
        attrs.rnr_timer = timers.rnr_timer;
    })?;
    if timers.responder == Responder::Absent {
        let b = qps.get(End::B)?;
        b.modify(QpState::Rts, QpState::Error, &ConnectAttrs::to(b, None))?;
    }
    Ok(qps)
}

#[inline(never)]
fn attempt(loopback: &Loopback<'_>, timers: &Timers) -> TrialResult {
    const EMPTY: Span = Span {
        offset: 0,
        bytes: 0,
    };
    let cqs = &*loopback.cqs()?;
    let [cq_a, cq_b] = cqs;
    let qps = connect(loopback, cqs, timers)?;
    let send = WrSpec::new(Opcode::Send, 0);
    let broke = |rule| Err(Violation::of(send, rule).into());

    let start = sys::now();
    post(qps.get(End::A)?, &WorkRequest::new(Opcode::Send, 1, &EMPTY))?;
    if let Some((error, nanos)) = timers.error() {
        return match loopback.wait(cq_a, 1, &send)?.status {
            Status::SUCCESS => broke(Rule::Succeeded),
            status if status != error => broke(Rule::WrongError(status)),
            // A kernel timer rounds down to a jiffy.
            _ if sys::now().saturating_sub(start) < nanos / 2 => broke(Rule::CompletedEarly(error)),
            _ => check_states(loopback, &qps, timers.responder),
        };
    }

    let watch = match timers.responder {
        Responder::ReadyAfter(millis) => millis * MILLISECOND,
        _ => WATCH,
    };
    let mut early = None;
    loopback
        .worker
        .wait_until(watch, PollMode::SleepMs(2), |_| {
            early = loopback.poll(cq_a, 1, &send)?;
            Ok::<_, TrialError>(early.is_some())
        })?;
    match (early, timers.responder) {
        (Some(early), Responder::ReadyAfter(_)) if early.status != Status::SUCCESS => {
            broke(Rule::Failed(early.status))
        }
        // A pause of the machine can outlast even the longest RNR timer.
        (Some(_), Responder::NotReady) if sys::now().saturating_sub(start) > rnr_timer_nanos(0) => {
            Ok(())
        }
        (Some(early), _) => broke(Rule::CompletedEarly(early.status)),
        (None, Responder::ReadyAfter(_)) => {
            post(
                qps.get(End::B)?,
                &WorkRequest::new(Opcode::Receive, 2, &EMPTY),
            )?;
            loopback.succeed(cq_a, 1, &send)?;
            loopback
                .succeed(cq_b, 2, &WrSpec::new(Opcode::Receive, 0))
                .map(drop)
        }
        (None, _) => Ok(()),
    }
}

/// Requires the states that follow once A has used up its retries.
#[inline(never)]
fn check_states(loopback: &Loopback<'_>, qps: &Qps<'_>, responder: Responder) -> TrialResult {
    require_state(loopback, qps, End::A, QpState::Error)?;
    if responder == Responder::NotReady {
        require_state(loopback, qps, End::B, QpState::Rts)?;
    }
    Ok(())
}

/// A driver may change the state a while after the completion.
fn require_state(
    loopback: &Loopback<'_>,
    qps: &Qps<'_>,
    end: End,
    expected: QpState,
) -> TrialResult {
    let qp = qps.get(end)?;
    let mut state = expected;
    let timeout = loopback.connector.timeout;
    loopback
        .worker
        .wait_until(timeout, PollMode::Backoff, |_| {
            state = match qp.query() {
                Ok(queried) => queried.state,
                Err(EOPNOTSUPP) => expected,
                Err(error) => return Err(Rule::VerbFailed("ib_query_qp", error).into()),
            };
            Ok::<_, TrialError>(state == expected)
        })?;
    if state != expected {
        return Err(Rule::WrongState(end, state, expected).into());
    }
    Ok(())
}
