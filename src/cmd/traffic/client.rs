// SPDX-License-Identifier: GPL-2.0

//! The run of a `pingpong` or a `bw`: a client, and for a local run its server too.

use super::{
    interval,
    keys::{Exchange, Peer},
    model::{
        wire::{Message, Offer},
        Role,
    },
    request_filter::RequestFilter,
    session_plan,
    side::{Opening, Side, Way},
    stats::Stats,
    stop::Stop,
};
use crate::{
    cmd::support::endpoint,
    ib::{cm::Endpoint, Adapter, Device, Port},
    report::{record, Finding, Kind, Verdict},
    run::{device_identity, Accounting, Job, Scenario, Worker},
    sys,
    util::text::{errno, text, Text},
};
use core::{
    fmt,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};
use kernel::{prelude::*, sync::Arc};

/// A run that has been checked.
pub(super) struct Client {
    pub(super) exchange: Exchange,
    /// The device and port of the server, if it is on this host.
    pub(super) other: Option<(Arc<Adapter>, u32)>,
}

/// A side, and how it has fared.
struct Party<'a> {
    side: Side<'a>,
    stats: Stats,
    stop: Option<Stop>,
}

impl<'a> Party<'a> {
    fn new(side: Side<'a>) -> Result<Self> {
        Ok(Self {
            side,
            stats: Stats::new(side.offer.params)?,
            stop: None,
        })
    }

    /// Runs a pass. `over` keeps a local server from waiting for a client that has given up.
    fn pass(&mut self, worker: &Worker<'_>, over: &AtomicBool) {
        let hello = Message::Hello(self.side.offer);
        let opening = match self.side.way {
            Way::Dial(..) => Opening::Call(hello),
            Way::Answer(request_filter) => loop {
                match request_filter.next(20) {
                    Some((request, message)) if message == hello => break Opening::Called(request),
                    Some((request, message)) => request_filter.put_off(request, &message),
                    None => (),
                }
                if worker.check_stop().is_err() || over.load(Relaxed) {
                    return;
                }
            },
        };
        self.stop = self.side.pass(worker, opening, &mut self.stats).err();
        over.store(true, Relaxed);
    }
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.exchange.fmt(f)
    }
}

impl Scenario for Client {
    fn title(&self) -> Result<Text> {
        Text::of(self.exchange.params.name())
    }

    fn run(&self, worker: &Worker<'_>) -> Result {
        let (job, exchange) = (worker.job(), &self.exchange);
        let port = job.port()?;
        let conn_params = super::for_throughput(exchange.conn_params);
        let remote = match exchange.peer {
            Peer::Remote(ip) => Some(ip),
            Peer::Local(..) => None,
        };
        let Some(here) = endpoint(job, port, conn_params.addr, remote)? else {
            return Ok(());
        };
        job.run.lock().facts.set("address", Text::of(here.ip()))?;
        let client = Side {
            endpoint: here,
            way: Way::Dial((remote.unwrap_or(here.ip()), conn_params.tcp_port).into()),
            conn_params,
            offer: Offer {
                token: sys::random(),
                seed: job.common.seed.unwrap_or(0),
                passes: exchange.passes.unwrap_or(0),
                params: exchange.params,
            },
            burst: exchange.burst.unwrap_or(u32::MAX),
            local: remote.is_none(),
            loopback: false,
        };
        let Some((adapter, number)) = &self.other else {
            job.run
                .lock()
                .facts
                .set("peer_address", remote.map(Text::of))?;
            return self.passes(worker, &mut [Party::new(client)?]);
        };

        if Arc::ptr_eq(adapter, port.device().adapter()) && *number == port.number() {
            let client = Side {
                loopback: true,
                ..client
            };
            return self.locally(worker, client, here);
        }
        let device = Device::open(adapter)?;
        let other = Port::new(&device, *number).ok_or(EINVAL)?;
        let _port_events = job.follow_port(other)?;
        if !Arc::ptr_eq(adapter, port.device().adapter()) {
            let name = device.name();
            job.run.lock().note(format_args!(
                "the DMA, ICM and references of {name} were not checked"
            ))?;
        }
        job.run
            .lock()
            .facts
            .set("peer_device", device_identity(other))?;
        let result = match endpoint(job, other, None, Some(here.ip()))? {
            Some(there) => self.locally(worker, client, there),
            None => Ok(()),
        };
        port.device()
            .applied_quirks()
            .add(device.applied_quirks().get());
        if let Some((count, error)) = device.failed_destroys() {
            let (name, error) = (device.name(), errno(error));
            let summary = text!("{count} destroys failed on {name}, the first with {error}")?;
            let facts = record! { "failed": count, "errno": text!("{error}") }?;
            job.run
                .lock()
                .find(Finding::new(Kind::Conformance, summary)?.with_facts(facts))?;
        }
        result
    }
}

impl Client {
    /// Runs `client` against a server of its own at `there`.
    #[inline(never)]
    fn locally(&self, worker: &Worker<'_>, client: Side<'_>, there: Endpoint<'_>) -> Result {
        let job = worker.job();
        job.run
            .lock()
            .facts
            .set("peer_address", Text::of(there.ip()))?;
        let request_filter =
            match RequestFilter::new(there, client.conn_params, None, Some(client.offer.token)) {
                Ok(request_filter) => request_filter,
                Err(error) => {
                    return Stop::at("listen")(error).report(Role::Server, &mut job.run.lock())
                }
            };
        request_filter.listener.open();
        let client = Side {
            way: Way::Dial(request_filter.listener.address()),
            ..client
        };
        let server = Side {
            endpoint: there,
            way: Way::Answer(&request_filter),
            ..client
        };
        self.passes(worker, &mut [Party::new(client)?, Party::new(server)?])
    }

    /// Runs the passes in a session, and reports. The client is the first of `parties`.
    fn passes(&self, worker: &Worker<'_>, parties: &mut [Party<'_>]) -> Result {
        let (job, Exchange { params, passes, .. }) = (worker.job(), &self.exchange);
        let accounting = Accounting::open(
            worker,
            session_plan(job, params, *passes, parties.len() as u64),
        )?;
        let result = accounting.repeat(&mut |rounds| {
            interval(job, params, rounds, &mut || {
                let over = AtomicBool::new(false);
                worker.each(parties, &|worker, party| {
                    accounting.charge(|| party.pass(worker, &over))
                });
                match parties.iter().any(|it| it.stop.is_some()) {
                    true => Err(EINTR),
                    false => worker.check_stop(),
                }
            })
        });
        if let ([client], Ok(())) = (&mut *parties, result) {
            client.stop = Self::hear_verdict(worker, client).err();
        }

        self.report(job, parties, result)
    }

    #[inline(never)]
    fn report(&self, job: &Job, parties: &mut [Party<'_>], result: Result) -> Result {
        let (mut run, stats) = (job.run.lock(), &parties.first().ok_or(EINVAL)?.stats);
        stats.report(&mut run.facts)?;
        let gravest = parties.iter().flat_map(|it| &it.stop).map(Stop::rank).max();
        let Some(gravest) = gravest else {
            result?;
            let shortfall = self.exchange.min_bw.map(|least| stats.shortfall(least));
            return shortfall
                .transpose()?
                .flatten()
                .map_or(Ok(()), |it| run.find(it));
        };
        // What one side of a local run saw often only follows from what the other did.
        let stops = parties.iter_mut().filter_map(|it| it.stop.take());
        for stop in stops.filter(|it| it.rank() == gravest) {
            stop.report(Role::Server, &mut run)?;
        }
        run.note("a pass did not finish, so the ledgers may have missed a leak")
    }

    /// Offers a remote server more passes, until its own ledgers can tell or the run times out.
    #[inline(never)]
    fn hear_verdict(worker: &Worker<'_>, client: &mut Party<'_>) -> Result<(), Stop> {
        loop {
            let opening = Opening::Call(Message::Spare(client.side.offer));
            match client.side.pass(worker, opening, &mut client.stats) {
                Err(Stop::Told(told)) if told.verdict == Verdict::Pass => return Ok(()),
                result => result?,
            }
        }
    }
}
