// SPDX-License-Identifier: GPL-2.0

//! The run of a `pingpong` or a `bw`: a client, and for a local run its server too.

use super::{
    channel::Mailboxes,
    error::PassError,
    for_throughput, interval,
    keys::{Exchange, Peer},
    model::{
        params::{TestParams, MAX_BW_SIZE},
        wire::TestRequest,
        Role,
    },
    pass::{self, PassStart},
    request_filter::RequestFilter,
    session_plan,
    side::{ConnectMode, SideConfig},
    stats::Stats,
};
use crate::{
    cmd::{local_path, support},
    ib::{cm::Endpoint, types::path::choose_gid, Adapter, Device, Port, Transport},
    report::{record, Finding, Kind, Verdict},
    run::{device_identity, Accounting, Job, Worker},
    sys,
    util::text::{errno, size, text, Text},
};
use core::net::{IpAddr, SocketAddr};
use kernel::{prelude::*, sync::Arc};

/// A `pingpong` or a `bw` that has been admitted.
pub(super) struct Client {
    pub(super) exchange: Exchange,
    /// The device and the port number of the server, if it is on this host.
    pub(super) local_server: Option<(Arc<Adapter>, u32)>,
}

/// One side of the run, with its figures and the error of its last pass.
struct SideState<'a> {
    config: SideConfig<'a>,
    /// The address that it sends from, unless it needs none.
    ip: Option<IpAddr>,
    stats: Stats,
    error: Option<PassError>,
}

impl<'a> SideState<'a> {
    #[inline(never)]
    fn new(config: &SideConfig<'a>) -> Result<KBox<Self>> {
        let side = Self {
            config: *config,
            ip: None,
            stats: Stats::new(config.test.params)?,
            error: None,
        };
        Ok(KBox::new(side, GFP_KERNEL)?)
    }

    /// Makes this the client of rdma_cm, or records why its port has no address to use.
    #[inline(never)]
    fn find_endpoint(&mut self, job: &'a Job, remote: Option<IpAddr>) -> Result<bool> {
        let config = &mut self.config;
        let port = config.port;
        let Some(endpoint) = support::endpoint(job, port, config.conn_params.addr, remote)? else {
            return Ok(false);
        };
        // A local server's address is filled in once it listens.
        let server = remote.unwrap_or(endpoint.ip());
        let server = SocketAddr::new(server, config.conn_params.tcp_port);
        config.mode = ConnectMode::Active(endpoint, server);
        self.ip = Some(endpoint.ip());
        // Probes need to know the GID that rdma_cm uses, and have no control connection to ask.
        if config.is_local && port.transport() == Transport::Roce {
            config.conn_params.gid = choose_gid(&port.gids()?, self.ip).map(|entry| entry.index);
        }
        Ok(true)
    }

    /// Chooses the GID for a run without rdma_cm, or records why the port cannot send.
    #[inline(never)]
    fn find_gid(&mut self, job: &Job) -> Result<bool> {
        let config = &mut self.config;
        let found = local_path::find(job, config.port, &config.conn_params, config.is_loopback)?;
        let Some(end) = found else {
            return Ok(false);
        };
        let gid = end.address.gid.filter(|_| end.address.needs_grh);
        config.conn_params.gid = gid.map(|entry| entry.index);
        self.ip = end.ip;
        Ok(true)
    }

    /// Runs a pass, with `mailboxes` if the other side is on this host.
    fn run_pass(&mut self, worker: &Worker<'_>, mailboxes: Option<&Mailboxes>) {
        let start = mailboxes.map_or(PassStart::Connect, PassStart::Local);
        self.error = pass::run(worker, &self.config, start, &mut self.stats).err();
        if let Some(mailboxes) = mailboxes {
            mailboxes.close(self.config.role);
        }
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
            Some(_) if client.config.is_loopback => {
                self.run_locally(worker, client, worker.job().port()?)
            }
            Some((adapter, number)) => self.run_on_two_ports(worker, client, adapter, *number),
        }
    }

    /// Returns the client's side, or records why its port cannot send.
    #[inline(never)]
    fn client_side<'a>(&self, job: &'a Job) -> Result<Option<KBox<SideState<'a>>>> {
        let remote = match self.exchange.peer {
            Peer::Remote(ip) => Some(ip),
            Peer::Local(..) => None,
        };
        let mut client = self.new_client(job)?;
        let can_send = if remote.is_some() || client.config.test.uses_cm {
            client.find_endpoint(job, remote)
        } else {
            client.find_gid(job)
        };
        if !can_send? {
            return Ok(None);
        }
        report_address(job, "address", client.ip)?;
        report_address(job, "peer_address", remote)?;
        Ok(Some(client))
    }

    #[inline(never)]
    fn new_client<'a>(&self, job: &'a Job) -> Result<KBox<SideState<'a>>> {
        let exchange = &self.exchange;
        let port = job.port()?;
        let conn_params = for_throughput(exchange.conn_params);
        let is_local = self.local_server.is_some();
        let is_loopback = self.local_server.as_ref().is_some_and(|(adapter, number)| {
            Arc::ptr_eq(adapter, port.device().adapter()) && *number == port.number()
        });
        let uses_cm = if is_local {
            local_path::uses_cm(port, &conn_params)
        } else {
            conn_params.rdma_cm || port.transport() == Transport::Iwarp
        };
        match exchange.params {
            TestParams::Bw(params) if params.sweep && params.size < MAX_BW_SIZE => {
                job.run.lock().note(format_args!(
                    "the sweep ends at {}, since more needs a larger contiguous buffer than can be mapped",
                    size(params.size.into())
                ))?
            }
            _ => (),
        }
        SideState::new(&SideConfig {
            port,
            role: Role::Client,
            mode: ConnectMode::Unused,
            conn_params,
            test: TestRequest {
                token: sys::random(),
                seed: job.common.seed.unwrap_or(0),
                passes: exchange.passes.unwrap_or(0),
                uses_cm,
                params: exchange.params,
            },
            burst: exchange.burst.unwrap_or(u32::MAX),
            is_local,
            is_loopback,
            needs_accept_local: false,
        })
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
        let result = self.run_locally(worker, client, port);
        report_server_device(job, &device)?;
        result
    }

    /// Runs `client` against a server of its own, on `port`.
    #[inline(never)]
    fn run_locally(
        &self,
        worker: &Worker<'_>,
        mut client: KBox<SideState<'_>>,
        port: Port<'_>,
    ) -> Result {
        let mut filter = None;
        if !prepare_server_port(worker.job(), &mut client, port, &mut filter)? {
            return Ok(());
        }
        let mut server = SideState::new(&client.config)?;
        let config = &mut server.config;
        config.port = port;
        config.role = Role::Server;
        config.mode = filter
            .as_deref()
            .map_or(ConnectMode::Unused, ConnectMode::Passive);
        // The indices are those of the client's tables. The server finds entries to match them.
        config.conn_params.gid = None;
        config.conn_params.pkey = None;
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
            interval(job, plan.count, rounds, &mut || {
                let mailboxes = (sides.len() > 1).then(Mailboxes::new).transpose()?;
                worker.for_each_parallel(sides, &|worker, side| {
                    accounting.charge(|| side.run_pass(worker, mailboxes.as_ref()))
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
        let diagnosis = sides
            .first_mut()
            .and_then(|side| side.stats.diagnosis.take());
        // Between hosts, the control connection has shown that the peer can be reached.
        let has_no_path = diagnosis
            .as_ref()
            .is_some_and(|found| found.is_unreachable())
            && sides.first().is_some_and(|client| {
                client.config.is_local
                    && !client.config.is_loopback
                    && client.stats.completions == 0
            });
        let errors = sides.iter_mut().filter_map(|side| side.error.take());
        for mut error in errors.filter(|error| error.priority() == highest) {
            if has_no_path {
                error = error.into_unreachable()?;
            }
            error.report_with(Role::Server, diagnosis.as_deref(), &mut run)?;
        }
        run.note("a pass did not finish, so the ledgers may have missed a leak")
    }
}

#[inline(never)]
fn report_address(job: &Job, name: &'static str, ip: Option<IpAddr>) -> Result {
    ip.map_or(Ok(()), |ip| job.run.lock().facts.set(name, Text::of(ip)))
}

/// Tells whether `port` can serve `client`, and if not records why. Sets `filter` to its listener,
/// if the run uses rdma_cm.
#[inline(never)]
fn prepare_server_port<'a>(
    job: &'a Job,
    client: &mut SideState<'_>,
    port: Port<'a>,
    filter: &mut Option<KBox<RequestFilter<'a>>>,
) -> Result<bool> {
    let config = &mut client.config;
    let Some(ip) = client.ip else {
        config.needs_accept_local = gid_needs_accept_local(job, config, port) == Ok(true);
        return support::is_active(job, port);
    };
    if config.is_loopback && !config.test.uses_cm {
        return report_address(job, "peer_address", client.ip).map(|()| true);
    }
    let wanted = client.ip.filter(|_| config.is_loopback);
    let Some(endpoint) = support::endpoint(job, port, wanted, Some(ip))? else {
        return Ok(false);
    };
    report_address(job, "peer_address", Some(endpoint.ip()))?;
    config.needs_accept_local = endpoint.needs_accept_local(ip) == Ok(true);
    if !config.test.uses_cm {
        return Ok(true);
    }
    *filter = listen(job, endpoint, config)?;
    if let (Some(filter), ConnectMode::Active(_, server)) = (&filter, &mut config.mode) {
        *server = filter.listener.address();
    }
    Ok(filter.is_some())
}

/// Tells whether a sysctl keeps packets from the GID that `client` was given from reaching `port`.
#[inline(never)]
fn gid_needs_accept_local(job: &Job, client: &SideConfig<'_>, port: Port<'_>) -> Result<bool> {
    let gids = client.port.gids()?;
    let entry = gids
        .iter()
        .find(|entry| Some(entry.index) == client.conn_params.gid);
    let ip = entry.map(|entry| entry.gid.to_canonical());
    let Some(ip) = ip.filter(|ip| ip.is_ipv4() && !client.is_loopback) else {
        return Ok(false);
    };
    let endpoint = job.endpoint(port, None, Some(ip))?;
    endpoint.map_or(Ok(false), |endpoint| endpoint.needs_accept_local(ip))
}

/// Starts the listener of a local run, which admits only `client`, or records why it cannot.
#[inline(never)]
fn listen<'a>(
    job: &Job,
    endpoint: Endpoint<'a>,
    client: &SideConfig<'_>,
) -> Result<Option<KBox<RequestFilter<'a>>>> {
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
