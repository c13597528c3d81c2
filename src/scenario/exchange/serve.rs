// SPDX-License-Identifier: GPL-2.0

//! `serve`: the server of other hosts' runs, one at a time, each under an audit of its own.

use super::{
    audit_plan, check_budget, check_limits,
    client::endpoint,
    consent, lap,
    porter::{Ground, Porter},
    score::Score,
    side::{Opening, Side, Way},
    stop::{failed, Stop},
    Target,
};
use crate::{
    command::exchange::Serve,
    job::{Scenario, Worker},
    ledger::Audit,
    refusal::{refusal, Refusal},
    report::{record, Record, Run, Value, Verdict},
    shape::Object,
    sys::{self, SECOND},
    text::{Named, Text},
    traffic::{
        terms::Terms,
        wire::{Farewell, Message, Offer},
        Role,
    },
    verbs::{Port, Request},
};
use core::{fmt, net::IpAddr};
use kernel::prelude::*;

/// How long a client keeps its turn between two passes, if another is waiting.
const TURN: u64 = 30 * SECOND;
/// The most clients that a report describes, and the most findings that it holds.
const MOST_LISTED: usize = 256;

struct Server {
    serve: Serve,
    /// Whether a client may ask for a CQ that can overrun.
    may_overrun: bool,
}

/// Returns the run for a `serve`.
pub(in crate::scenario) fn plan(
    serve: Serve,
    target: &Target<'_>,
) -> Result<KBox<dyn Scenario>, Refusal> {
    let may_overrun = consent::check(target.port.device(), serve.force, "").is_ok();
    Ok(KBox::new(Server { serve, may_overrun }, GFP_KERNEL)?)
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
                addr, link, allow, ..
            },
        ) = (worker.job(), self.serve);
        let Some(here) = endpoint(job, job.port()?, Some(addr), None)? else {
            return Ok(());
        };
        job.run.lock().facts.set("address", Text::of(addr))?;
        let porter = match Porter::new(here, link.tcp_port, allow, None) {
            Ok(porter) => porter,
            Err(error) => {
                return Stop::at("listen")(error).report(Role::Client, &mut job.run.lock())
            }
        };

        let (mut served, mut clients) = (0, KVVec::new());
        let mut serve = || -> Result {
            while self.serve.clients != Some(served) {
                job.set_progress(format_args!(
                    "listening on {addr} port {}; served {served}",
                    link.tcp_port
                ));
                let (request, offer) = self.await_client(worker, &porter)?;
                let side = Side {
                    endpoint: here,
                    way: Way::Answer(&porter),
                    link,
                    offer,
                    burst: u32::MAX,
                    local: false,
                };
                let client = Visit::new(worker, &porter, side, request)?.attend()?;
                served = served.saturating_add(1);
                if clients.len() < MOST_LISTED {
                    clients.push(client, GFP_KERNEL)?;
                }
            }
            Ok(())
        };
        let result = serve();
        let mut run = job.run.lock();
        run.facts.set("served", served)?;
        run.facts.set("refused", porter.refusals())?;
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
        porter: &Porter<'a>,
    ) -> Result<(Request<'a>, Offer)> {
        let job = worker.job();
        porter.door.open();
        loop {
            worker.go_on()?;
            match porter.next(100) {
                Some((request, Message::Hello(offer))) => {
                    match self.vet(&offer.terms, job.port()?, job.budget) {
                        Ok(()) => return Ok((request, offer)),
                        Err(refusal) => porter.refuse(request, Ground::Excessive, refusal),
                    }
                }
                Some((request, _)) => {
                    porter.refuse(request, Ground::Malformed, "no such run is in progress")
                }
                None => (),
            }
        }
    }

    fn vet(&self, terms: &Terms, port: Port<'_>, budget: u64) -> Result<(), Refusal> {
        check_limits(terms, port)?;
        check_budget(terms, [port].into_iter(), budget)?;
        let half = port.device().most(Object::Qp).map_or(u64::MAX, |it| it / 2);
        match terms {
            _ if terms.connections() > half && !self.serve.force => Err(refusal!(
                EPERM,
                "over {half} QPs could starve other consumers; serve needs force=1 for that"
            )),
            Terms::Bw(bw) if bw.cqe < bw.safe_cqe() && !self.may_overrun => {
                let (cqe, safe) = (bw.cqe, bw.safe_cqe());
                Err(refusal!(
                    EPERM,
                    "cqe={cqe} can overrun where cqe={safe} cannot; serve needs force=1 for that"
                ))
            }
            _ => Ok(()),
        }
    }
}

/// The run of one client.
struct Visit<'a> {
    worker: &'a Worker<'a>,
    porter: &'a Porter<'a>,
    side: Side<'a>,
    from: IpAddr,
    /// The request for the first pass, until that begins.
    first: Option<Request<'a>>,
    score: Score,
}

impl<'a> Visit<'a> {
    fn new(
        worker: &'a Worker<'a>,
        porter: &'a Porter<'a>,
        side: Side<'a>,
        first: Request<'a>,
    ) -> Result<Self> {
        let score = Score::new(side.offer.terms)?;
        Ok(Self {
            worker,
            porter,
            side,
            from: first.from,
            first: Some(first),
            score,
        })
    }

    /// Waits for the client's next request, and tells whether it needs that pass itself.
    #[inline(never)]
    fn next_request(&mut self) -> Result<(Request<'a>, bool), Stop> {
        if let Some(request) = self.first.take() {
            return Ok((request, true));
        }
        let (start, offer) = (sys::now(), self.side.offer);
        self.porter.door.open();
        loop {
            self.worker.go_on()?;
            match self.porter.next(100) {
                Some((request, Message::Hello(it))) if it == offer => return Ok((request, true)),
                Some((request, Message::Spare(it))) if it == offer => return Ok((request, false)),
                Some((request, message)) => {
                    self.porter.put_off(request, &message);
                    if matches!(message, Message::Hello(_)) && sys::now() - start > TURN {
                        return Err(Stop::doubt(
                            "the client did not come back, and another was waiting",
                        ));
                    }
                }
                None => (),
            }
        }
    }

    fn pass(&mut self, request: Request<'_>) -> Result<(), Stop> {
        let result = self
            .side
            .pass(self.worker, Opening::Called(request), &mut self.score);
        self.porter.door.shut();
        result
    }

    /// Runs passes until the ledgers can tell, and has them report to `run`.
    #[inline(never)]
    fn audit(&mut self, run: &mut Run) -> Result<(), Stop> {
        let (job, Offer { terms, passes, .. }) = (self.worker.job(), self.side.offer);
        let plan = audit_plan(job, &terms, (passes > 0).then_some(passes), 1);
        let (audit, mut stop) = (Audit::open(self.worker, plan)?, None);
        let result = audit.repeat(&mut |rounds| {
            lap(job, &terms, rounds, &mut || {
                let request = self.next_request();
                let passed = request.and_then(|(request, _)| audit.charge(|| self.pass(request)));
                stop = passed.err();
                stop.as_ref().map_or(Ok(()), |_| Err(EINTR))
            })
        });
        self.porter.door.shut();
        audit.close(run)?;
        stop.map_or(Ok(result?), Err)
    }

    /// Runs the passes that the client still needs, and tells it the result.
    #[inline(never)]
    fn see_off(&mut self, run: &Run) -> Result<(), Stop> {
        loop {
            let (request, needed) = self.next_request()?;
            if !needed {
                let plain = || Farewell::new(run.verdict(), run.reason().unwrap_or_default());
                let farewell = run.findings().first().map_or_else(plain, failed);
                request.reject(Message::Bye(farewell).encode().bytes());
                return Ok(());
            }
            self.pass(request)?;
        }
    }

    /// Serves the run. Adds its findings to the job's, and returns the rest of its report.
    ///
    /// What a client does wrong or leaves undone is in that report, and not in the server's verdict.
    #[inline(never)]
    fn attend(&mut self) -> Result<Record> {
        let (job, from, terms) = (self.worker.job(), self.from, self.side.offer.terms);
        job.announce(format_args!("{from} asks for {terms}"));
        let mut run = Run::default();
        let result = self.audit(&mut run).and_then(|()| {
            run.finish();
            if let Some(doubt) = run.reason() {
                job.run.lock().doubt(format_args!("with {from}: {doubt}"))?;
            }
            self.see_off(&run)
        });
        match result {
            Ok(()) => (),
            Err(Stop::Halted) => run.doubt("serve ended before the client did")?,
            Err(stop) => stop.report(Role::Client, &mut run)?,
        }

        self.hand_in(run)
    }

    #[inline(never)]
    fn hand_in(&self, mut run: Run) -> Result<Record> {
        let (job, from, terms) = (self.worker.job(), self.from, self.side.offer.terms);
        let verdict = run.verdict();
        job.announce(format_args!(
            "{from}: {verdict} {}",
            run.reason().unwrap_or_default()
        ));
        let mut client = record! {
            "address": Text::of(from),
            "command": Text::of(terms),
            "verdict": verdict.name(),
            "reason": run.reason(),
        }?;
        self.score.report(&mut client)?;
        client.set("audit", core::mem::take(&mut run.facts))?;

        let mut all = job.run.lock();
        if !matches!(verdict, Verdict::Pass | Verdict::Fail) {
            all.note("not every client's run came to a verdict; see clients")?;
        }
        for mut finding in run.into_findings() {
            finding.facts.set("client", Text::of(from))?;
            match all.findings().len() {
                MOST_LISTED.. => all.note("later findings are left out")?,
                _ => all.find(finding)?,
            }
        }
        Ok(client)
    }
}
