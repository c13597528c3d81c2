// SPDX-License-Identifier: GPL-2.0

//! `pingpong`, `bw` and `serve`: traffic between two sides, on this host or on two.
//!
//! A run is a series of passes. Each makes its connections, does all the work and destroys them,
//! so the ledgers are read when nothing is in flight.

mod bw;
mod channel;
mod client;
mod connect;
mod demand;
mod error;
pub(crate) mod keys;
pub(crate) mod model;
mod object_list;
mod pass;
mod path;
mod pingpong;
mod probe;
mod request_filter;
pub(super) mod serve;
mod side;
mod stats;

use super::{
    admission::{self, Cost, Policy},
    local_path,
    select::{choose_port, KeyNames},
    Target, VisibleDevices,
};
use crate::{
    ib::{
        types::{ConnParams, Object},
        Device, Port,
    },
    ledger::{Interval, Plan, Workload},
    run::{Job, Scenario, Worker},
    util::{
        error::DetailedError,
        text::{text, Text},
    },
};
use bw::layout::Layout;
use client::Client;
use core::fmt;
use demand::LocalDevices;
use kernel::prelude::*;
use keys::{Exchange, Peer};
use model::{
    params::{Bw, TestParams},
    Role,
};

const PEER_KEYS: KeyNames = KeyNames {
    device: "peer",
    port: "peer_port",
    otherwise: "or an IP address",
};

/// The bytes and the messages that many QPs have in flight by default, if the CPU moves the data.
/// More would overflow the queues of the network stack.
const SOFT_BURST_BYTES: u32 = 1 << 20;
const SOFT_BURST_MESSAGES: u32 = 256;
/// Its default `ack_timeout` then, about 2 s, since an ACK waits behind the work of all other QPs.
const SOFT_ACK_TIMEOUT: u8 = 19;
/// The same for a light load within one host, about 0.5 s, so that a stall is reported sooner.
const SOFT_LIGHT_ACK_TIMEOUT: u8 = 17;

/// Returns the run for a `pingpong` or a `bw`.
#[inline(never)]
pub(super) fn plan(
    mut exchange: Exchange,
    target: &Target<'_>,
    visible: &VisibleDevices<'_>,
) -> Result<KBox<dyn Scenario>, DetailedError> {
    let port = target.port;
    local_path::check_keys(port, &exchange.conn_params)?;
    let server_port = match exchange.peer {
        Peer::Remote(_) => None,
        Peer::Local(None, None) => Some(port),
        Peer::Local(None, number) => Some(choose_port(PEER_KEYS.port, number, port.device())?),
        Peer::Local(Some(name), number) => Some(visible.find_port(PEER_KEYS, name, number)?),
    };
    suit_ports(&mut exchange, port, server_port);

    let policy = Policy::new(exchange.force, target.budget);
    LocalDevices::new(port, server_port, policy)?.admit(&mut exchange, Cost::Pending)?;
    Ok(scenario(&exchange, server_port, policy)?)
}

#[inline(never)]
fn scenario(
    exchange: &Exchange,
    server_port: Option<Port<'_>>,
    policy: Policy,
) -> Result<KBox<dyn Scenario>> {
    let local_server = server_port.map(|port| (port.device().adapter().clone(), port.number()));
    let client = Client {
        exchange: *exchange,
        local_server,
    };
    Ok(KBox::new(ExchangeRun { client, policy }, GFP_KERNEL)?)
}

/// Fills in the defaults that depend on the ports.
#[inline(never)]
fn suit_ports(exchange: &mut Exchange, port: Port<'_>, server_port: Option<Port<'_>>) {
    let uses_cpu = |port: Port<'_>| port.device().properties().moves_data_on_cpu;
    let is_cpu_bound = uses_cpu(port) || server_port.is_some_and(uses_cpu);
    if let TestParams::Bw(params) = &mut exchange.params {
        params.capped &= is_cpu_bound;
        shorten_sweep(params, [Some(port), server_port]);
    }
    let Some(burst) = default_burst(&exchange.params, is_cpu_bound) else {
        return;
    };
    exchange.burst.get_or_insert(burst);
    let is_light = server_port.is_some()
        && matches!(exchange.params, TestParams::Pingpong(params) if params.qps <= burst / 4);
    let ack_timeout = if is_light {
        SOFT_LIGHT_ACK_TIMEOUT
    } else {
        SOFT_ACK_TIMEOUT
    };
    exchange.conn_params.ack_timeout.get_or_insert(ack_timeout);
}

/// Returns the `burst` of a side that was given none, if it needs a limit.
fn default_burst(params: &TestParams, is_cpu_bound: bool) -> Option<u32> {
    let soft_burst = |size: u32| (SOFT_BURST_BYTES / size.max(1)).clamp(1, SOFT_BURST_MESSAGES);
    match params {
        _ if !is_cpu_bound => None,
        TestParams::Bw(params) if params.qps == 1 => None,
        TestParams::Bw(params) => Some(soft_burst(params.size).max(params.tx_depth)),
        TestParams::Pingpong(params) => Some(soft_burst(params.size)),
    }
}

/// Ends a sweep at the largest size that each local port can reach.
fn shorten_sweep(params: &mut Bw, [client, server]: [Option<Port<'_>>; 2]) {
    for (role, port) in [(Role::Client, client), (Role::Server, server)] {
        let Some(port) = port else { continue };
        while params.sweep && params.size > 2 && !(Layout { port, role, params }).fits() {
            params.size /= 2;
        }
    }
}

/// A `pingpong` or a `bw`, with the most QPs that a measurement could admit.
struct ExchangeRun {
    client: Client,
    policy: Policy,
}

impl ExchangeRun {
    /// Returns the client with as many QPs as are admitted now.
    #[inline(never)]
    fn admitted(&self, worker: &Worker<'_>) -> Result<KBox<Client>, DetailedError> {
        let job = worker.job();
        let local_server = self.client.local_server.clone();
        let server_device;
        let server_port = match &local_server {
            Some((adapter, number)) => {
                server_device = Device::open(adapter)?;
                Port::new(&server_device, *number)
            }
            None => None,
        };
        let devices = LocalDevices::new(job.port()?, server_port, self.policy)?;

        // The estimate says what to sample, and the sample can then lower the default of `qps`.
        let mut exchange = self.client.exchange;
        let demand = devices.admit(&mut exchange, Cost::Pending)?;
        let cost = admission::cost(worker, &devices.own, &demand)?;
        devices.admit(&mut exchange, cost)?;
        job.run.lock().command = text!("{exchange}{}", job.common)?;
        Ok(KBox::new(
            Client {
                exchange,
                local_server,
            },
            GFP_KERNEL,
        )?)
    }
}

impl fmt::Display for ExchangeRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.client.exchange.fmt(f)
    }
}

impl Scenario for ExchangeRun {
    fn title(&self) -> Result<Text> {
        Text::of(self.client.exchange.params.name())
    }

    fn run(&self, worker: &Worker<'_>) -> Result {
        match self.admitted(worker) {
            Ok(client) => client.run(worker),
            Err(error) => admission::refuse(worker, self.policy, error),
        }
    }
}

/// Returns `conn_params` with enough outstanding READs to keep a link busy.
fn for_throughput(conn_params: ConnParams) -> ConnParams {
    ConnParams {
        max_reads: ConnParams::THROUGHPUT_READS,
        ..conn_params
    }
}

/// Returns the plan of the session for `passes` on `params`, with `sides` on this host.
fn session_plan(job: &Job, params: &TestParams, passes: Option<u16>, sides: u64) -> Plan {
    let without_ledgers = job.common.accounts.is_empty().then_some(1);
    Plan {
        workload: Workload::Traffic,
        object: Object::Conn,
        // Between hosts, one more connection controls the pass.
        count: u64::from(params.qps()) + u64::from(sides == 1),
        bytes: params.estimate() * sides,
        rounds: passes.map(u64::from).or(without_ledgers),
        interval_objects: 1,
    }
}

/// Calls `pass`, which makes `connections`, for each of `rounds`, as one interval of a session.
fn interval(
    job: &Job,
    connections: u64,
    rounds: u64,
    pass: &mut dyn FnMut() -> Result,
) -> Result<Interval> {
    (0..rounds).try_for_each(|_| pass())?;
    // The last line of progress was allocated within the pass. Free it before the ledgers are read.
    job.set_progress("between passes");
    Ok(Interval::granted(rounds, connections))
}
