// SPDX-License-Identifier: GPL-2.0

//! The server's side of one client's run.

use super::{ClientReports, MAX_LISTED, MAX_ROWS, REQUEST_POLL_MS};
use crate::{
    cmd::traffic::{
        default_burst,
        error::{failed_result, PassError},
        interval,
        model::{
            wire::{Frame, Message, TestRequest, TestResult},
            Role,
        },
        pass::{self, PassStart},
        request_filter::{reject, BoxedRequest, RequestFilter},
        session_plan,
        side::{ConnectMode, SideConfig},
        stats::Stats,
    },
    report::{record, Finding, Run, Verdict},
    run::{Accounting, Worker},
    sys::{self, PollMode, SECOND},
    util::text::{text, Named, Text},
};
use core::net::IpAddr;
use kernel::prelude::*;

/// How long the server waits for the client's next pass. This outlasts the longest default wait of
/// the client's ledgers for late frees, which is a minute or [`SETTLE_PASSES`] slow passes.
const IDLE_TIMEOUT: u64 = 70 * SECOND;
const SETTLE_PASSES: u64 = 20;
/// How long the server waits for it while another client is waiting too.
const CONTENDED_IDLE_TIMEOUT: u64 = 30 * SECOND;
/// How long a client can ask for its result again.
const RESULT_LINGER: u64 = SECOND;

/// The server's side of one client's run.
pub(super) struct ClientSession<'a> {
    worker: &'a Worker<'a>,
    filter: &'a RequestFilter<'a>,
    side: SideConfig<'a>,
    from: IpAddr,
    /// The request for the first pass, until that begins.
    first_request: Option<BoxedRequest<'a>>,
    stats: Stats,
    /// The duration of the longest pass so far, in nanoseconds.
    longest_pass: u64,
    /// The report on this client alone.
    run: Run,
}

/// A client's request for its next pass.
struct PassRequest<'a> {
    request: BoxedRequest<'a>,
    /// Whether the client has finished, and only offers this pass in case the server needs it.
    is_extra: bool,
}

impl<'a> ClientSession<'a> {
    #[inline(never)]
    pub(super) fn new(
        worker: &'a Worker<'a>,
        filter: &'a RequestFilter<'a>,
        test: &TestRequest,
        request: BoxedRequest<'a>,
    ) -> Result<KBox<Self>> {
        let port = filter.listener.endpoint().port();
        let is_cpu_bound = port.device().properties().moves_data_on_cpu;
        let session = Self {
            worker,
            filter,
            side: SideConfig {
                port,
                role: Role::Server,
                mode: ConnectMode::Passive(filter),
                conn_params: *filter.listener.conn_params(),
                test: *test,
                burst: default_burst(&test.params, is_cpu_bound).unwrap_or(u32::MAX),
                is_local: false,
                is_loopback: false,
                needs_accept_local: false,
            },
            from: request.from,
            first_request: Some(request),
            stats: Stats::new(test.params)?,
            longest_pass: 0,
            run: Run::default(),
        };
        let job = worker.job();
        job.log_progress(format_args!("{} asks for {}", session.from, test.params));
        Ok(KBox::new(session, GFP_KERNEL)?)
    }

    /// Serves the whole run. Adds its findings to the job's, and the rest to `reports`.
    pub(super) fn serve(&mut self, reports: &mut ClientReports) -> Result {
        let result = self.run_accounted_passes().and_then(|()| {
            self.run.finish();
            if let Some(reason) = self.run.reason() {
                self.mark_job_inconclusive(reason, reports)?;
            }
            self.run_remaining_passes()
        });
        let unproven = match result {
            Ok(()) => None,
            Err(error) => self.record_error(error, reports)?,
        };
        self.report(unproven, reports)
    }

    /// Waits for the client's next request.
    #[inline(never)]
    fn next_request(&mut self) -> Result<PassRequest<'a>, PassError> {
        let mut is_extra = false;
        let mut request = self.first_request.take();
        let mut timeout = IDLE_TIMEOUT.max(self.longest_pass.saturating_mul(SETTLE_PASSES));
        if request.is_none() {
            self.worker.check_stop()?;
            self.filter.listener.open();
            let mode = PollMode::BlockingMs(REQUEST_POLL_MS);
            // The timeout can shrink during the wait, so the poll applies it.
            self.worker.wait_until(u64::MAX, mode, |waited| {
                request = self
                    .filter
                    .next_if(REQUEST_POLL_MS, &mut |message| match message {
                        Message::Start(test) | Message::ExtraPass(test)
                            if *test == self.side.test =>
                        {
                            is_extra = matches!(message, Message::ExtraPass(_));
                            true
                        }
                        Message::Start(_) => {
                            timeout = CONTENDED_IDLE_TIMEOUT;
                            false
                        }
                        _ => false,
                    });
                Ok::<_, Error>(request.is_some() || waited > timeout)
            })?;
        }
        let request = request.ok_or_else(|| {
            let seconds = timeout / SECOND;
            PassError::inconclusive(format_args!(
                "the client did not come back within {seconds} s"
            ))
        })?;
        Ok(PassRequest { request, is_extra })
    }

    fn run_pass(&mut self, request: BoxedRequest<'_>) -> Result<(), PassError> {
        let start = sys::now();
        let result = pass::run(
            self.worker,
            &self.side,
            PassStart::Accept(request),
            &mut self.stats,
        );
        self.longest_pass = self.longest_pass.max(sys::now().saturating_sub(start));
        self.filter.listener.close();
        result
    }

    /// Runs passes until the ledgers have a verdict, and records that.
    #[inline(never)]
    fn run_accounted_passes(&mut self) -> Result<(), PassError> {
        let job = self.worker.job();
        let params = self.side.test.params;
        let passes = Some(self.side.test.passes).filter(|&passes| passes > 0);
        let plan = session_plan(job, &params, passes, 1);
        let accounting = Accounting::open(self.worker, plan)?;
        let mut error = None;
        let result = accounting.repeat(&mut |rounds| {
            interval(job, plan.count, rounds, &mut || {
                let next = self.next_request();
                let passed =
                    next.and_then(|next| accounting.charge(|| self.run_pass(next.request)));
                error = passed.err();
                error.as_ref().map_or(Ok(()), |_| Err(EINTR))
            })
        });
        self.filter.listener.close();
        accounting.close(&mut self.run)?;
        error.map_or(result.map_err(PassError::from), Err)
    }

    /// Runs the passes that the client's ledgers still need, and then sends it the result.
    #[inline(never)]
    fn run_remaining_passes(&mut self) -> Result<(), PassError> {
        loop {
            let next = self.next_request()?;
            if next.is_extra {
                self.send_result(next.request);
                return Ok(());
            }
            self.run_pass(next.request)?;
        }
    }

    /// Rejects `request` with the result, and likewise any repeat of it. The data of a rejection
    /// can be lost, as when siw sees the connection close before it has read the reply.
    #[inline(never)]
    fn send_result(&self, request: BoxedRequest<'_>) {
        let reply = self.encode_result();
        reject(request, &reply);

        let is_repeat = &mut |message: &Message| matches!(message, Message::ExtraPass(test) if *test == self.side.test);
        let mode = PollMode::BlockingMs(REQUEST_POLL_MS);
        // A stop only cuts this short, since the client's run is complete.
        let _: Result<bool> = self.worker.wait_until(RESULT_LINGER, mode, |_| {
            if let Some(request) = self.filter.next_if(REQUEST_POLL_MS, is_repeat) {
                reject(request, &reply);
            }
            Ok(false)
        });
    }

    #[inline(never)]
    fn encode_result(&self) -> Frame {
        let result = match self.run.findings().first() {
            Some(finding) => failed_result(finding),
            None => TestResult::new(self.run.verdict(), self.run.reason().unwrap_or_default()),
        };
        Message::Result(result).encode()
    }

    /// Makes the verdict of `serve` itself inconclusive, because of this client's run.
    #[inline(never)]
    fn mark_job_inconclusive(&self, reason: &str, reports: &ClientReports) -> Result {
        let mut run = self.worker.job().run.lock();
        if reports.is_full() {
            return run
                .mark_inconclusive("the run of a client that is not listed was inconclusive");
        }
        run.mark_inconclusive(format_args!("with {}: {reason}", self.from))
    }

    /// Records the error that ended the run. Returns its finding, if the client could have caused it.
    ///
    /// A client that only goes away leaves the verdict of `serve` alone. A fault that either side
    /// could have caused makes it inconclusive: a client must not be able to make a server fail.
    #[inline(never)]
    fn record_error(
        &mut self,
        error: PassError,
        reports: &ClientReports,
    ) -> Result<Option<KBox<Finding>>> {
        let mut unproven = Run::default();
        match error {
            PassError::Stopped => self
                .run
                .mark_inconclusive("serve ended before the client did")?,
            PassError::Retransmitting(reason) => {
                self.mark_job_inconclusive(&reason, reports)?;
                self.run.mark_inconclusive(reason)?
            }
            PassError::Secondary(_) | PassError::Unproven(_) => {
                error.report(Role::Client, &mut unproven)?
            }
            _ => error.report(Role::Client, &mut self.run)?,
        }
        for finding in unproven.findings() {
            let reason = text!("the client or this device is at fault: {}", finding.summary)?;
            self.mark_job_inconclusive(&reason, reports)?;
            self.run.mark_inconclusive(&finding.summary)?;
        }
        let first = unproven.into_findings().into_iter().next();
        Ok(first
            .map(|finding| KBox::new(finding, GFP_KERNEL))
            .transpose()?)
    }

    /// Moves the findings to the job's report, and adds this client's row to `reports`.
    #[inline(never)]
    fn report(&mut self, unproven: Option<KBox<Finding>>, reports: &mut ClientReports) -> Result {
        let job = self.worker.job();
        let from = self.from;
        let mut run = core::mem::take(&mut self.run);
        let verdict = run.verdict();
        job.log_progress(format_args!(
            "{from}: {verdict} {}",
            run.reason().unwrap_or_default()
        ));

        let mut is_truncated = false;
        if !reports.is_full() {
            let mut client = record! {
                "address": Text::of(from),
                "command": Text::of(self.side.test.params),
                "verdict": verdict.name(),
                "reason": run.reason(),
            }?;
            self.stats.report(&mut client)?;
            client.set("audit", core::mem::take(&mut run.facts))?;
            if let Some(finding) = unproven {
                client.set("unproven", KBox::into_inner(finding).facts)?;
            }
            is_truncated = client.truncate_rows(&mut reports.client_rows_left)?;
            reports.clients.push(client, GFP_KERNEL)?;
        }

        let mut job_run = job.run.lock();
        if !matches!(verdict, Verdict::Pass | Verdict::Fail) {
            job_run.note("not every client's run came to a verdict; see clients")?;
        }
        for mut finding in run.into_findings() {
            finding.facts.set("client", Text::of(from))?;
            if job_run.findings().len() >= MAX_LISTED {
                job_run.note("later findings are left out")?;
                continue;
            }
            is_truncated |= finding
                .facts
                .truncate_rows(&mut reports.finding_rows_left)?;
            job_run.find(finding)?;
        }
        if is_truncated {
            job_run.note(format_args!(
                "tables are cut short once they have {MAX_ROWS} rows in all"
            ))?;
        }
        Ok(())
    }
}
