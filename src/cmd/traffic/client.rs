// SPDX-License-Identifier: GPL-2.0

//! The run of a `pingpong` or a `bw`: a client, and for a local run its server too.

use super::{
    error::PassError,
    for_throughput, interval,
    keys::{Exchange, Peer},
    model::{
        wire::{Message, TestRequest},
        Role,
    },
    pass::{self, PassStart},
    request_filter::RequestFilter,
    session_plan,
    side::{ConnectMode, SideConfig},
    stats::Stats,
};
use crate::{
    cmd::support::endpoint,
    ib::{cm::Endpoint, Adapter, Device, Port},
    report::{record, Finding, Kind, Verdict},
    run::{device_identity, Accounting, Job, Worker},
    sys,
    util::text::{errno, text, Text},
};
use core::{
    net::SocketAddr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};
use kernel::{prelude::*, sync::Arc};

/// How often a local server looks whether its client has given up.
const REQUEST_POLL_MS: u32 = 20;

/// A `pingpong` or a `bw` that has been admitted.
pub(super) struct Client {
    pub(super) exchange: Exchange,
    /// The device and the port number of the server, if it is on this host.
    pub(super) local_server: Option<(Arc<Adapter>, u32)>,
}

/// One side of the run, with its figures and the error of its last pass.
struct SideState<'a> {
    config: SideConfig<'a>,
    stats: Stats,
    error: Option<PassError>,
}

impl<'a> SideState<'a> {
    #[inline(never)]
    fn new(config: &SideConfig<'a>) -> Result<KBox<Self>> {
        let side = Self {
            config: *config,
            stats: Stats::new(config.test.params)?,
            error: None,
        };
        Ok(KBox::new(side, GFP_KERNEL)?)
    }

    /// Runs a pass. `has_ended` keeps a local server from waiting for a client that has given up.
    fn run_pass(&mut self, worker: &Worker<'_>, has_ended: &AtomicBool) {
        let start = match self.config.mode {
            ConnectMode::Active(_) => PassStart::Connect,
            ConnectMode::Passive(filter) => loop {
                let is_start = &mut |message: &Message| matches!(message, Message::Start(test) if *test == self.config.test);
                if let Some(request) = filter.next_if(REQUEST_POLL_MS, is_start) {
                    break PassStart::Accept(request);
                }
                if worker.check_stop().is_err() || has_ended.load(Relaxed) {
                    return;
                }
            },
        };
        self.error = pass::run(worker, &self.config, start, &mut self.stats).err();
        has_ended.store(true, Relaxed);
    }

    /// Offers a remote server more passes, until its ledgers have a verdict or the run times out.
    #[inline(never)]
    fn get_server_verdict(&mut self, worker: &Worker<'_>) -> Result<(), PassError> {
        loop {
            match pass::run(
                worker,
                &self.config,
                PassStart::ConnectExtra,
                &mut self.stats,
            ) {
                Err(PassError::PeerResult(result)) if result.verdict == Verdict::Pass => {
                    return Ok(())
                }
                result => result?,
            }
        }
    }
}

impl Client {
    /// Runs all passes, and reports.
    pub(super) fn run(&self, worker: &Worker<'_>) -> Result {
        let Some(client) = self.client_side(worker.job())? else {
            return Ok(());
        };
        match &self.local_server {
            None => self.run_passes(worker, &mut [client]),
            Some(_) if client.config.is_loopback => self.run_locally(worker, client, None),
            Some((adapter, number)) => self.run_on_two_ports(worker, client, adapter, *number),
        }
    }

    /// Returns the client's side, or records why its port has no address to use.
    #[inline(never)]
    fn client_side<'a>(&self, job: &'a Job) -> Result<Option<KBox<SideState<'a>>>> {
        let exchange = &self.exchange;
        let port = job.port()?;
        let conn_params = for_throughput(exchange.conn_params);
        let remote = match exchange.peer {
            Peer::Remote(ip) => Some(ip),
            Peer::Local(..) => None,
        };
        let Some(endpoint) = endpoint(job, port, conn_params.addr, remote)? else {
            return Ok(None);
        };
        job.run
            .lock()
            .facts
            .set("address", Text::of(endpoint.ip()))?;
        if let Some(ip) = remote {
            job.run.lock().facts.set("peer_address", Text::of(ip))?;
        }
        // A local server's address is filled in once it listens.
        let server = SocketAddr::new(remote.unwrap_or(endpoint.ip()), conn_params.tcp_port);
        let is_loopback = self.local_server.as_ref().is_some_and(|(adapter, number)| {
            Arc::ptr_eq(adapter, port.device().adapter()) && *number == port.number()
        });
        let config = SideConfig {
            endpoint,
            mode: ConnectMode::Active(server),
            conn_params,
            test: TestRequest {
                token: sys::random(),
                seed: job.common.seed.unwrap_or(0),
                passes: exchange.passes.unwrap_or(0),
                params: exchange.params,
            },
            burst: exchange.burst.unwrap_or(u32::MAX),
            is_local: remote.is_none(),
            is_loopback,
        };
        SideState::new(&config).map(Some)
    }

    /// Runs `client` against a server on port `number` of `adapter`.
    #[inline(never)]
    fn run_on_two_ports(
        &self,
        worker: &Worker<'_>,
        client: KBox<SideState<'_>>,
        adapter: &Arc<Adapter>,
        number: u32,
    ) -> Result {
        let job = worker.job();
        let device = Device::open(adapter)?;
        let port = Port::new(&device, number).ok_or(EINVAL)?;
        let _port_events = job.monitor_port(port)?;
        describe_server_port(job, port)?;
        let result = match endpoint(job, port, None, Some(client.config.endpoint.ip()))? {
            Some(endpoint) => self.run_locally(worker, client, Some(&endpoint)),
            None => Ok(()),
        };
        report_server_device(job, &device)?;
        result
    }

    /// Runs `client` against a server of its own, which is at `endpoint` or else at its own address.
    #[inline(never)]
    fn run_locally(
        &self,
        worker: &Worker<'_>,
        mut client: KBox<SideState<'_>>,
        endpoint: Option<&Endpoint<'_>>,
    ) -> Result {
        let job = worker.job();
        let endpoint = *endpoint.unwrap_or(&client.config.endpoint);
        let Some(filter) = listen(job, endpoint, &client.config)? else {
            return Ok(());
        };
        client.config.mode = ConnectMode::Active(filter.listener.address());
        let mut server = SideState::new(&client.config)?;
        server.config.endpoint = endpoint;
        server.config.mode = ConnectMode::Passive(&filter);
        let sides = &mut [client, server];
        self.run_passes(worker, sides)
    }

    /// Runs the passes under the ledgers, and reports. The client is the first of `sides`.
    #[inline(never)]
    fn run_passes(&self, worker: &Worker<'_>, sides: &mut [KBox<SideState<'_>>]) -> Result {
        let job = worker.job();
        let params = &self.exchange.params;
        let plan = session_plan(job, params, self.exchange.passes, sides.len() as u64);
        let accounting = Accounting::open(worker, plan)?;
        let result = accounting.repeat(&mut |rounds| {
            interval(job, params, rounds, &mut || {
                let has_ended = AtomicBool::new(false);
                worker.for_each_parallel(sides, &|worker, side| {
                    accounting.charge(|| side.run_pass(worker, &has_ended))
                });
                if sides.iter().any(|side| side.error.is_some()) {
                    return Err(EINTR);
                }
                worker.check_stop()
            })
        });
        if let ([client], Ok(())) = (&mut *sides, result) {
            client.error = client.get_server_verdict(worker).err();
        }
        self.report(job, sides, result)
    }

    #[inline(never)]
    fn report(&self, job: &Job, sides: &mut [KBox<SideState<'_>>], result: Result) -> Result {
        let mut run = job.run.lock();
        let stats = &sides.first().ok_or(EINVAL)?.stats;
        stats.report(&mut run.facts)?;
        let errors = sides.iter().flat_map(|side| &side.error);
        let Some(highest) = errors.map(PassError::priority).max() else {
            result?;
            let shortfall = self
                .exchange
                .min_bw
                .map(|min_bw| stats.check_min_bw(min_bw));
            let shortfall = shortfall.transpose()?.flatten();
            return shortfall.map_or(Ok(()), |finding| run.find(finding));
        };
        // The error of one side of a local run is often only a consequence of the other's.
        let errors = sides.iter_mut().filter_map(|side| side.error.take());
        for error in errors.filter(|error| error.priority() == highest) {
            error.report(Role::Server, &mut run)?;
        }
        run.note("a pass did not finish, so the ledgers may have missed a leak")
    }
}

/// Starts the listener of a local run, which admits only `client`, or records why it cannot.
#[inline(never)]
fn listen<'a>(
    job: &Job,
    endpoint: Endpoint<'a>,
    client: &SideConfig<'_>,
) -> Result<Option<KBox<RequestFilter<'a>>>> {
    job.run
        .lock()
        .facts
        .set("peer_address", Text::of(endpoint.ip()))?;
    match RequestFilter::new(endpoint, client.conn_params, None, Some(client.test.token)) {
        Ok(filter) => {
            filter.listener.open();
            Ok(Some(filter))
        }
        Err(error) => {
            PassError::failed_to("listen")(error).report(Role::Server, &mut job.run.lock())?;
            Ok(None)
        }
    }
}

/// Reports which other port the local server is on.
#[inline(never)]
fn describe_server_port(job: &Job, port: Port<'_>) -> Result {
    let is_own_device = Arc::ptr_eq(port.device().adapter(), job.port()?.device().adapter());
    if !is_own_device {
        let name = port.device().name();
        job.run.lock().note(format_args!(
            "the DMA, ICM and references of {name} were not checked"
        ))?;
    }
    job.run
        .lock()
        .facts
        .set("peer_device", device_identity(port))
}

/// Reports what was recorded on the local server's `device`, which the job does not know of.
#[inline(never)]
fn report_server_device(job: &Job, device: &Device) -> Result {
    job.port()?
        .device()
        .applied_quirks()
        .add(device.applied_quirks().get());
    let Some((count, error)) = device.failed_destroys() else {
        return Ok(());
    };
    let error = errno(error);
    let name = device.name();
    let summary = text!("{count} destroys failed on {name}, the first with {error}")?;
    let facts = record! { "failed": count, "errno": text!("{error}") }?;
    let finding = Finding::new(Kind::Conformance, summary)?.with_facts(facts);
    job.run.lock().find(finding)
}
