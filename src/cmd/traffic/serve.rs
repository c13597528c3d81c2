// SPDX-License-Identifier: GPL-2.0

//! `serve`: the server of other hosts' runs, one at a time, each in a session of its own.

use super::{
    check_side, demand, interval,
    keys::Serve,
    model::{
        params::TestParams,
        wire::{Message, Offer, TestResult},
        Role,
    },
    request_filter::{Ground, RequestFilter},
    session_plan,
    side::{Opening, Side, Way},
    stats::Stats,
    stop::{failed, Stop},
};
use crate::{
    cmd::{
        admission::{self, Admission, ForceReason, Policy},
        support, Target,
    },
    ib::{cm::ConnectRequest, types::Object},
    report::{record, Finding, Record, Run, Value, Verdict},
    run::{Accounting, Scenario, Worker},
    sys::{self, SECOND},
    util::{
        error::DetailedError,
        text::{text, Named, Text},
    },
};
use core::{fmt, net::IpAddr};
use kernel::prelude::*;

/// How long a client keeps its turn between two passes, if another is waiting.
const TURN: u64 = 30 * SECOND;
/// How long it keeps it otherwise. That covers its ledgers' longest wait for late frees by
/// default, which is a minute or, if passes are slow, [`SETTLE_PASSES`] of them.
const LONE_TURN: u64 = 70 * SECOND;
const SETTLE_PASSES: u64 = 20;
/// How long a client can ask for its result again.
const LINGER: u64 = SECOND;
/// The most clients that a report describes, and the most findings that it holds.
const MAX_LISTED: usize = 256;
/// The most rows in the tables of all its findings, and again in those of all its clients.
const MAX_ROWS: usize = 16384;

/// What is left of the room in the report, which must not grow with what clients do.
struct Room {
    clients: usize,
    client_rows: usize,
    finding_rows: usize,
}

struct Server {
    serve: Serve,
    policy: Policy,
}

/// Returns the run for a `serve`.
pub(in crate::cmd) fn plan(
    serve: Serve,
    target: &Target<'_>,
) -> Result<KBox<dyn Scenario>, DetailedError> {
    let policy = Policy::new(serve.force, target.budget);
    Ok(KBox::new(Server { serve, policy }, GFP_KERNEL)?)
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serve.fmt(f)
    }
}

impl Scenario for Server {
    fn title(&self) -> Result<Text> {
        Text::of("serve")
    }

    fn ends_at_timeout(&self) -> bool {
        true
    }

    fn run(&self, worker: &Worker<'_>) -> Result {
        let (
            job,
            Serve {
                addr,
                conn_params,
                allow,
                ..
            },
        ) = (worker.job(), self.serve);
        let Some(here) = support::endpoint(job, job.port()?, Some(addr), None)? else {
            return Ok(());
        };
        if !support::has_rc(job, here.port())? {
            return Ok(());
        }
        job.run.lock().facts.set("address", Text::of(addr))?;
        let conn_params = super::for_throughput(conn_params);
        let request_filter = match RequestFilter::new(here, conn_params, allow, None) {
            Ok(request_filter) => request_filter,
            Err(error) => {
                return Stop::at("listen")(error).report(Role::Client, &mut job.run.lock())
            }
        };

        let (mut served, mut clients) = (0, KVVec::new());
        let mut room = Room {
            clients: MAX_LISTED,
            client_rows: MAX_ROWS,
            finding_rows: MAX_ROWS,
        };
        let mut serve = || -> Result {
            while self.serve.clients != Some(served) {
                job.set_progress(format_args!(
                    "listening on {addr} port {}; served {served}",
                    conn_params.tcp_port
                ));
                let (request, offer) = self.await_client(worker, &request_filter)?;
                let side = Side {
                    endpoint: here,
                    way: Way::Answer(&request_filter),
                    conn_params,
                    offer,
                    burst: u32::MAX,
                    local: false,
                    loopback: false,
                };
                let client = ClientSession::new(worker, &request_filter, side, request)?
                    .attend(&mut room)?;
                served = served.saturating_add(1);
                if room.clients > 0 {
                    room.clients -= 1;
                    clients.push(client, GFP_KERNEL)?;
                }
            }
            Ok(())
        };
        let result = serve();
        let mut run = job.run.lock();
        run.facts.set("served", served)?;
        run.facts.set("refused", request_filter.refusals())?;
        run.facts.set("clients", Value::list(clients))?;
        if served == 0 {
            run.note("no client was served, so nothing was tested")?;
        }
        result
    }
}

impl Server {
    /// Waits for a request for a new run that this side is willing to take on.
    #[inline(never)]
    fn await_client<'a>(
        &self,
        worker: &Worker<'_>,
        request_filter: &RequestFilter<'a>,
    ) -> Result<(ConnectRequest<'a>, Offer)> {
        request_filter.listener.open();
        loop {
            worker.check_stop()?;
            match request_filter.next(100) {
                Some((request, Message::Hello(offer))) => match self.vet(worker, &offer.params) {
                    Ok(()) => return Ok((request, offer)),
                    Err(refusal) => request_filter.refuse(request, Ground::Excessive, refusal),
                },
                Some((request, _)) => {
                    request_filter.refuse(request, Ground::Malformed, "no such run is in progress")
                }
                None => (),
            }
        }
    }

    /// Admits what a client asks for.
    #[inline(never)]
    fn vet(&self, worker: &Worker<'_>, params: &TestParams) -> Result<(), DetailedError> {
        let port = worker.job().port()?;
        // The listener and the requests that wait for it are CM IDs of this run.
        let mut admission = Admission::with_own(port, self.policy, Some(Object::CmId));
        check_side(params, port, &admission)?;

        admission.policy.require_force(ForceReason::RemoteClient);
        let demand = demand(params, port, 1);
        let cost = admission::cost(worker, &admission, &demand)?;
        admission.admit(&demand, cost).map(drop)
    }
}

/// The run of one client.
struct ClientSession<'a> {
    worker: &'a Worker<'a>,
    request_filter: &'a RequestFilter<'a>,
    side: Side<'a>,
    from: IpAddr,
    /// The request for the first pass, until that begins.
    first: Option<ConnectRequest<'a>>,
    stats: Stats,
    longest_pass: u64,
}

impl<'a> ClientSession<'a> {
    fn new(
        worker: &'a Worker<'a>,
        request_filter: &'a RequestFilter<'a>,
        side: Side<'a>,
        first: ConnectRequest<'a>,
    ) -> Result<Self> {
        let stats = Stats::new(side.offer.params)?;
        Ok(Self {
            worker,
            request_filter,
            side,
            from: first.from,
            first: Some(first),
            stats,
            longest_pass: 0,
        })
    }

    /// Waits for the client's next request, and tells whether it needs that pass itself.
    #[inline(never)]
    fn next_request(&mut self) -> Result<(ConnectRequest<'a>, bool), Stop> {
        if let Some(request) = self.first.take() {
            return Ok((request, true));
        }
        let (start, offer) = (sys::now(), self.side.offer);
        let mut turn = LONE_TURN.max(self.longest_pass.saturating_mul(SETTLE_PASSES));
        self.request_filter.listener.open();
        loop {
            self.worker.check_stop()?;
            match self.request_filter.next(100) {
                Some((request, Message::Hello(it))) if it == offer => return Ok((request, true)),
                Some((request, Message::Spare(it))) if it == offer => return Ok((request, false)),
                Some((request, message)) => {
                    self.request_filter.put_off(request, &message);
                    if matches!(message, Message::Hello(_)) {
                        turn = TURN;
                    }
                }
                None => (),
            }
            if sys::now().saturating_sub(start) > turn {
                return Err(Stop::mark_inconclusive(format_args!(
                    "the client did not come back within {} s",
                    turn / SECOND
                )));
            }
        }
    }

    fn pass(&mut self, request: ConnectRequest<'_>) -> Result<(), Stop> {
        let start = sys::now();
        let result = self
            .side
            .pass(self.worker, Opening::Called(request), &mut self.stats);
        self.longest_pass = self.longest_pass.max(sys::now().saturating_sub(start));
        self.request_filter.listener.close();
        result
    }

    /// Runs passes until the ledgers can tell, and has them report to `run`.
    #[inline(never)]
    fn run_passes(&mut self, run: &mut Run) -> Result<(), Stop> {
        let (job, Offer { params, passes, .. }) = (self.worker.job(), self.side.offer);
        let plan = session_plan(job, &params, (passes > 0).then_some(passes), 1);
        let (accounting, mut stop) = (Accounting::open(self.worker, plan)?, None);
        let result = accounting.repeat(&mut |rounds| {
            interval(job, &params, rounds, &mut || {
                let request = self.next_request();
                let passed =
                    request.and_then(|(request, _)| accounting.charge(|| self.pass(request)));
                stop = passed.err();
                stop.as_ref().map_or(Ok(()), |_| Err(EINTR))
            })
        });
        self.request_filter.listener.close();
        accounting.close(run)?;
        stop.map_or(result.map_err(Stop::from), Err)
    }

    /// Runs the passes that the client still needs, and tells it the result.
    #[inline(never)]
    fn see_off(&mut self, run: &Run) -> Result<(), Stop> {
        loop {
            let (request, needed) = self.next_request()?;
            if !needed {
                let plain = || TestResult::new(run.verdict(), run.reason().unwrap_or_default());
                let farewell = run.findings().first().map_or_else(plain, failed);
                self.bid(farewell, request);
                return Ok(());
            }
            self.pass(request)?;
        }
    }

    /// Rejects `request` with the result, and likewise its repeats: the data of a rejection can be
    /// lost, as when siw sees the connection close before it has read the reply.
    #[inline(never)]
    fn bid(&self, farewell: TestResult, request: ConnectRequest<'_>) {
        let (bye, start) = (Message::Bye(farewell).encode(), sys::now());
        request.reject(bye.bytes());
        while sys::now().saturating_sub(start) < LINGER && self.worker.check_stop().is_ok() {
            match self.request_filter.next(100) {
                Some((request, Message::Spare(it))) if it == self.side.offer => {
                    request.reject(bye.bytes())
                }
                Some((request, message)) => self.request_filter.put_off(request, &message),
                None => (),
            }
        }
    }

    /// Serves the run. Adds its findings to the job's, and returns the rest of its report.
    ///
    /// What a client leaves undone is only in that report. What it could have caused is a doubt.
    #[inline(never)]
    fn attend(&mut self, room: &mut Room) -> Result<Record> {
        let (job, from, params) = (self.worker.job(), self.from, self.side.offer.params);
        job.announce(format_args!("{from} asks for {params}"));
        let mark_inconclusive = |reason: &str| match room.clients {
            0 => job
                .run
                .lock()
                .mark_inconclusive("there is doubt about a client that is not listed"),
            _ => job
                .run
                .lock()
                .mark_inconclusive(format_args!("with {from}: {reason}")),
        };
        let mut run = Run::default();
        let result = self.run_passes(&mut run).and_then(|()| {
            run.finish();
            run.reason().map_or(Ok(()), mark_inconclusive)?;
            self.see_off(&run)
        });
        let mut unproven = Run::default();
        match result {
            Ok(()) => (),
            Err(Stop::Halted) => run.mark_inconclusive("serve ended before the client did")?,
            Err(Stop::Retrying(reason)) => {
                mark_inconclusive(&reason)?;
                run.mark_inconclusive(reason)?
            }
            Err(stop @ (Stop::Starved(_) | Stop::Disputed(_))) => {
                stop.report(Role::Client, &mut unproven)?
            }
            Err(stop) => stop.report(Role::Client, &mut run)?,
        }
        for finding in unproven.findings() {
            mark_inconclusive(&text!(
                "the client or this device is at fault: {}",
                finding.summary
            )?)?;
            run.mark_inconclusive(&finding.summary)?;
        }
        let unproven = unproven.into_findings().into_iter().next();
        self.hand_in(run, unproven, room)
    }

    /// `unproven` is what this side saw go wrong, if the client could have brought that about.
    #[inline(never)]
    fn hand_in(&self, mut run: Run, unproven: Option<Finding>, room: &mut Room) -> Result<Record> {
        let (job, from, params) = (self.worker.job(), self.from, self.side.offer.params);
        let verdict = run.verdict();
        job.announce(format_args!(
            "{from}: {verdict} {}",
            run.reason().unwrap_or_default()
        ));
        let mut client = record! {
            "address": Text::of(from),
            "command": Text::of(params),
            "verdict": verdict.name(),
            "reason": run.reason(),
        }?;
        self.stats.report(&mut client)?;
        client.set("audit", core::mem::take(&mut run.facts))?;
        if let Some(finding) = unproven {
            client.set("unproven", finding.facts)?;
        }
        let mut is_cut = room.clients > 0 && client.ration(&mut room.client_rows)?;

        let mut all = job.run.lock();
        if !matches!(verdict, Verdict::Pass | Verdict::Fail) {
            all.note("not every client's run came to a verdict; see clients")?;
        }
        for mut finding in run.into_findings() {
            finding.facts.set("client", Text::of(from))?;
            match all.findings().len() {
                MAX_LISTED.. => all.note("later findings are left out")?,
                _ => {
                    is_cut |= finding.facts.ration(&mut room.finding_rows)?;
                    all.find(finding)?
                }
            }
        }
        if is_cut {
            all.note(format_args!(
                "tables are cut short once they have {MAX_ROWS} rows in all"
            ))?;
        }
        Ok(client)
    }
}
