// SPDX-License-Identifier: GPL-2.0

//! Trials with traffic that are not scripts, because they need memory, timers or threads that the
//! model does not have. Each connects two QPs of the port, and judges its completions itself.

use super::{
    connector::{Connector, Qps},
    contract::{End, Opcode, Rule, Violation, WrSpec},
    keys::Check,
    traffic::{blame_network_change, blame_packet_loss},
    trials::{self, Trials, SMALL},
};
use crate::{
    drivers::{Driver, Symptom},
    ib::{
        types::{Completion, QpType, Status},
        Access, Buffer, Cq, MappedMr, Pd, Port, Qp, QpSpec, Span, WcBatch, WorkRequest,
    },
    report::Finding,
    run::{InjectedStep, Worker},
    sys::{compat::EOPNOTSUPP, PollMode},
    util::text::errno,
};
use core::{cell::RefCell, fmt};
use kernel::{alloc::AllocError, prelude::*};

/// After this many faults that each took the whole timeout, the remaining trials are left out.
const MAX_TIMEOUTS: usize = 2;

/// A rule that the driver broke.
pub(super) struct Fault {
    pub(super) violation: Violation,
    /// What some drivers are known for, if it looks like that.
    pub(super) symptom: Option<Symptom>,
}

/// Why a trial ends early.
pub(super) enum TrialError {
    /// This is boxed, since every frame under a verb has room for it.
    Fault(KBox<Fault>),
    /// The trial could not go on, which says nothing about the driver.
    Failed(Error),
}

impl TrialError {
    /// Notes that a fault looks like `symptom`.
    pub(super) fn showing(mut self, symptom: Symptom) -> Self {
        if let Self::Fault(fault) = &mut self {
            fault.symptom = Some(symptom);
        }
        self
    }
}

impl From<AllocError> for TrialError {
    fn from(_: AllocError) -> Self {
        Self::Failed(ENOMEM)
    }
}

impl From<Error> for TrialError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<Violation> for TrialError {
    fn from(violation: Violation) -> Self {
        let symptom = None;
        KBox::new(Fault { violation, symptom }, GFP_KERNEL)
            .map_or(Self::Failed(ENOMEM), Self::Fault)
    }
}

impl From<Rule> for TrialError {
    fn from(rule: Rule) -> Self {
        Violation::from(rule).into()
    }
}

pub(super) type TrialResult<T = ()> = Result<T, TrialError>;

/// What the trials of one case share.
pub(super) struct Loopback<'a> {
    pub(super) worker: &'a Worker<'a>,
    pub(super) port: Port<'a>,
    pub(super) connector: &'a Connector<'a>,
    pub(super) pd: Pd<'a>,
    batch: RefCell<KBox<WcBatch>>,
    /// The violations that the trials have met.
    seen: RefCell<KVVec<Violation>>,
}

/// Calls `table` until the ledgers have a verdict, unless the port cannot send to itself.
#[inline(never)]
pub(super) fn run(
    worker: &Worker<'_>,
    check: &Check,
    table: &dyn Fn(&Loopback<'_>, &mut Trials<'_>) -> Result,
) -> Result {
    let Some(connector) = Connector::new(worker.job(), check)? else {
        return Ok(());
    };
    let loopback = Loopback::new(worker, &connector)?;
    trials::run(worker, check, &|trials| table(&loopback, trials))
}

/// Posts a valid request.
pub(super) fn post(qp: &Qp<'_>, request: &WorkRequest<'_>) -> TrialResult {
    qp.post(request)
        .map_err(|error| Violation::of(spec_of(request), Rule::Refused(error)).into())
}

/// Describes `request` for a finding.
pub(super) fn spec_of(request: &WorkRequest<'_>) -> WrSpec {
    let bytes = request.spans.iter().map(|span| span.bytes).sum();
    WrSpec {
        via_mr: request.local_mr.is_some(),
        inline: request.inline,
        ..WrSpec::new(request.opcode, bytes)
    }
}

/// Says how `actual` differs from `expected`, in which the message starts at `start`.
pub(super) fn compare(expected: &[u8], actual: &[u8], start: usize) -> Option<Rule> {
    if expected == actual {
        return None;
    }
    let pairs = expected.iter().zip(actual).enumerate();
    let mut wrong = pairs.filter(|(_, (expected, actual))| expected != actual);
    let (first, _) = wrong.next()?;
    Some(Rule::WrongData(
        first as isize - start as isize,
        1 + wrong.count(),
    ))
}

impl<'a> Loopback<'a> {
    #[inline(never)]
    pub(super) fn new(worker: &'a Worker<'a>, connector: &'a Connector<'a>) -> Result<KBox<Self>> {
        let port = worker.job().port()?;
        let loopback = Self {
            worker,
            port,
            connector,
            pd: Pd::new(port.device())?,
            batch: RefCell::new(WcBatch::new()?),
            seen: RefCell::default(),
        };
        Ok(KBox::new(loopback, GFP_KERNEL)?)
    }

    /// Connects a QP like `spec` on each of `cqs`.
    #[inline(never)]
    pub(super) fn connect<'b>(
        &'b self,
        spec: &QpSpec<'b>,
        cqs: &'b [Cq<'b>; 2],
    ) -> Result<KBox<Qps<'b>>> {
        let specs = KBox::new(cqs.each_ref().map(|cq| QpSpec { cq, ..*spec }), GFP_KERNEL)?;
        self.connector.connect(&specs, &|| self.worker.check_stop())
    }

    /// Returns the completion that `cq` has now. Only `request`, whose `wr_id` is `id`, may have one.
    pub(super) fn poll(
        &self,
        cq: &Cq<'_>,
        id: u64,
        request: &WrSpec,
    ) -> TrialResult<Option<Completion>> {
        let mut batch = self.batch.try_borrow_mut().map_err(|_| EBUSY)?;
        let completions = cq.poll(&mut batch);
        let mut found = None;
        for completion in completions.map_err(|error| Rule::VerbFailed("ib_poll_cq", error))? {
            let status = completion.status;
            if completion.id != id {
                let is_receive = request.op == Opcode::Receive;
                let end = if is_receive { End::B } else { End::A };
                return Err(Rule::UnknownWrId(end, status).into());
            }
            if found.replace(completion).is_some() {
                return Err(Violation::of(*request, Rule::CompletedTwice(status)).into());
            }
        }
        Ok(found)
    }

    /// Like [`Self::poll`], and waits for the completion.
    #[inline(never)]
    pub(super) fn wait(&self, cq: &Cq<'_>, id: u64, request: &WrSpec) -> TrialResult<Completion> {
        let mut found = None;
        let timeout = self.connector.timeout;
        self.worker.wait_until(timeout, PollMode::Backoff, |_| {
            found = self.poll(cq, id, request)?;
            Ok::<_, TrialError>(found.is_some())
        })?;
        found.ok_or_else(|| Violation::of(*request, Rule::Lost).into())
    }

    /// Like [`Self::wait`], and requires success.
    pub(super) fn succeed(
        &self,
        cq: &Cq<'_>,
        id: u64,
        request: &WrSpec,
    ) -> TrialResult<Completion> {
        let completion = self.wait(cq, id, request)?;
        match completion.status {
            Status::SUCCESS => Ok(completion),
            status => Err(Violation::of(*request, Rule::Failed(status)).into()),
        }
    }

    /// Posts `request` to `qp`, whose CQ is `cq`, and requires that it succeeds.
    pub(super) fn execute(
        &self,
        qp: &Qp<'_>,
        cq: &Cq<'_>,
        request: &WorkRequest<'_>,
    ) -> TrialResult {
        post(qp, request)?;
        self.succeed(cq, request.id, &spec_of(request)).map(drop)
    }

    /// Makes `mr` valid for reads and writes. `cq` is its CQ, and that of `qp`.
    #[inline(never)]
    pub(super) fn register(&self, qp: &Qp<'_>, cq: &Cq<'_>, mr: &MappedMr<'_>) -> TrialResult {
        let access = Access {
            local_write: true,
            remote_read: true,
            remote_write: true,
            remote_atomic: false,
        };
        let request = WorkRequest {
            opcode: Opcode::Register,
            registration: Some((mr, access)),
            ..WorkRequest::default()
        };
        self.execute(qp, cq, &request)
    }

    /// Calls `differs` until it finds nothing wrong. Only an RC completion on InfiniBand or RoCE
    /// says that the responder has the data of a WRITE.
    pub(super) fn wait_for_data(
        &self,
        request: &WrSpec,
        differs: &mut dyn FnMut() -> Result<Option<Rule>>,
        qp_type: QpType,
    ) -> TrialResult {
        let is_acknowledged = qp_type == QpType::Rc && self.connector.path().is_some();
        let may_be_late = request.op == Opcode::Write && !is_acknowledged;
        let timeout = self.connector.timeout * u64::from(may_be_late);
        let mut wrong = None;
        self.worker.wait_until(timeout, PollMode::Backoff, |_| {
            wrong = differs()?;
            Ok::<_, Error>(wrong.is_none())
        })?;
        wrong.map_or(Ok(()), |rule| Err(Violation::of(*request, rule).into()))
    }

    /// Runs the next trial, if it is selected. `what` is displayed after `work` has failed.
    pub(super) fn trial(
        &self,
        trials: &mut Trials<'_>,
        what: &dyn fmt::Display,
        work: &dyn Fn() -> TrialResult,
    ) -> Result {
        if !trials.next()? || self.has_waited_enough(trials)? {
            return Ok(());
        }
        let result = trials.accounting.charge(work);
        // This tells the watchdog that the destroys which `work` announced are over.
        self.worker.destroy(());
        trials.count(!matches!(result, Err(TrialError::Failed(EOPNOTSUPP))));
        match result {
            Ok(()) | Err(TrialError::Failed(EOPNOTSUPP)) => Ok(()),
            Err(TrialError::Failed(error)) => mark_untried(trials, what, error),
            Err(TrialError::Fault(fault)) if trials.injected_step().is_some() => {
                self.note_fault(trials, &fault.violation)
            }
            Err(TrialError::Fault(fault)) => {
                self.rule_out_network(&fault.violation)?;
                self.report(trials, what, &fault)
            }
        }
    }

    /// Tells whether the remaining trials are left out. A recovery never is: it would pass.
    #[inline(never)]
    fn has_waited_enough(&self, trials: &Trials<'_>) -> Result<bool> {
        let seen = self.seen.try_borrow().map_err(|_| EBUSY)?;
        let timeouts = seen.iter().filter(|seen| seen.needs_timeout()).count();
        Ok(timeouts >= MAX_TIMEOUTS
            && matches!(trials.injected_step(), None | Some(InjectedStep::Survey)))
    }

    /// With injection, records a violation without judging it.
    #[inline(never)]
    fn note_fault(&self, trials: &mut Trials<'_>, violation: &Violation) -> Result {
        if trials.injected_step() == Some(InjectedStep::Survey) {
            let mut seen = self.seen.try_borrow_mut().map_err(|_| EBUSY)?;
            seen.push(*violation, GFP_KERNEL)?;
        }
        trials.set_fault(violation)
    }

    /// Fails with `ENETUNREACH`, and marks the run inconclusive, if the network can explain
    /// `violation`.
    fn rule_out_network(&self, violation: &Violation) -> Result {
        // The driver is not blamed for what it does while its device is removed.
        self.worker.check_stop()?;
        blame_network_change(self.worker.job(), violation)?;
        if !matches!(violation.rule, Rule::Lost | Rule::Failed(_)) {
            return Ok(());
        }
        match self.send_plain_message() {
            Err(TrialError::Fault(plain)) if plain.violation.suggests_packet_loss() => {
                blame_packet_loss(self.worker.job(), violation)
            }
            _ => Ok(()),
        }
    }

    #[inline(never)]
    fn send_plain_message(&self) -> TrialResult {
        let cqs = &*self.cqs()?;
        let buffer = KBox::new(Buffer::new(self.port.device(), 1, 1)?, GFP_KERNEL)?;
        let spec = QpSpec {
            buffer: Some(&buffer),
            ..QpSpec::new(self.port, &self.pd, &cqs[0], SMALL)
        };
        let qps = self.connect(&spec, cqs)?;
        let span = Span {
            offset: 0,
            bytes: 1,
        };
        post(
            qps.get(End::B)?,
            &WorkRequest::new(Opcode::Receive, 0, &span),
        )?;
        let send = WorkRequest::new(Opcode::Send, 0, &span);
        self.execute(qps.get(End::A)?, &cqs[0], &send)
    }

    /// Creates a small CQ for each end.
    #[inline(never)]
    pub(super) fn cqs(&self) -> Result<KBox<[Cq<'a>; 2]>> {
        let create = || Cq::new(self.port.device(), 16);
        Ok(KBox::new([create()?, create()?], GFP_KERNEL)?)
    }

    #[inline(never)]
    fn report(&self, trials: &mut Trials<'_>, what: &dyn fmt::Display, fault: &Fault) -> Result {
        let violation = &fault.violation;
        let mut seen = self.seen.try_borrow_mut().map_err(|_| EBUSY)?;
        let is_new = !seen.iter().any(|seen| seen.resembles(violation));
        seen.push(*violation, GFP_KERNEL)?;
        if !is_new {
            return trials.retire();
        }
        let finding = Finding::new(violation.kind(), format_args!("{what}: {violation}"))?;
        let mut finding = finding.with_facts(violation.facts()?);
        let driver = Driver::of(self.port.device());
        driver.name_known_fault(&mut finding, |symptom| fault.symptom == Some(symptom))?;
        trials.find(finding, None)
    }
}

#[inline(never)]
fn mark_untried(trials: &mut Trials<'_>, what: &dyn fmt::Display, error: Error) -> Result {
    trials.mark_inconclusive(format_args!("{what} could not be tried: {}", errno(error)))
}
