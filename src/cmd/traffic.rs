// SPDX-License-Identifier: GPL-2.0

//! `pingpong`, `bw` and `serve`: traffic between two sides, on this host or on two.
//!
//! A run is a series of passes. Each makes its connections, does all the work and destroys them,
//! so the ledgers are read when nothing is in flight.

mod bw;
mod channel;
mod channel_resources;
mod client;
mod held;
pub(crate) mod keys;
pub(crate) mod model;
mod pingpong;
mod request_filter;
pub(super) mod serve;
mod side;
mod stats;
mod stop;

use super::{
    admission::{self, Admission, Cost, Count, Demand, Policy},
    select::{choose_port, KeyNames},
    Target, VisibleDevices,
};
use crate::{
    ib::{
        types::{ConnParams, CreateRequest, Field, Object, ObjectAttrs, CONNECTION_END_BYTES},
        Device, Port,
    },
    ledger::{self, Interval, Plan, Workload},
    run::{Job, Scenario, Worker},
    util::{
        error::{error, DetailedError},
        text::{text, Text},
    },
};
use client::Client;
use core::fmt;
use kernel::prelude::*;
use keys::{Exchange, Peer};
use model::params::TestParams;

const PEER_KEYS: KeyNames = KeyNames {
    device: "peer",
    port: "peer_port",
    otherwise: "or an IP address",
};

/// Bytes and messages that a `pingpong` has in flight on rxe or siw by default. More would overflow
/// the queues of the network stack.
const SOFT_BURST: (u32, u32) = (1 << 20, 256);
/// The default `ack_timeout` of a `pingpong` there, about 2 s. The CPU does the adapter's work, so
/// an ACK waits behind all the other QPs.
const SOFT_ACK_TIMEOUT: u8 = 19;
/// The same for a light load within one host, about 0.5 s. Its retries run out sooner, and so a
/// stall is reported sooner.
const SOFT_LIGHT_ACK_TIMEOUT: u8 = 17;

/// Returns the run for a `pingpong` or a `bw`.
#[inline(never)]
pub(super) fn plan(
    mut exchange: Exchange,
    target: &Target<'_>,
    visible: &VisibleDevices<'_>,
) -> Result<KBox<dyn Scenario>, DetailedError> {
    let port = target.port;
    let other = match exchange.peer {
        Peer::Remote(_) => None,
        Peer::Local(None, None) => Some(port),
        Peer::Local(None, number) => Some(choose_port(PEER_KEYS.port, number, port.device())?),
        Peer::Local(Some(name), number) => Some(visible.find_port(PEER_KEYS, name, number)?),
    };
    let sides = [Some(port), other];
    let sides = sides.iter().flatten().copied();
    let is_cpu_bound = sides
        .clone()
        .any(|side| side.device().properties().moves_data_on_cpu);

    match &mut exchange.params {
        TestParams::Bw(params) => params.capped &= is_cpu_bound,
        TestParams::Pingpong(params) => {
            if is_cpu_bound {
                let burst = (SOFT_BURST.0 / params.size.max(1)).clamp(1, SOFT_BURST.1);
                exchange.burst.get_or_insert(burst);
                let is_light = other.is_some() && params.qps <= burst / 4;
                let ack_timeout = if is_light {
                    SOFT_LIGHT_ACK_TIMEOUT
                } else {
                    SOFT_ACK_TIMEOUT
                };
                exchange.conn_params.ack_timeout.get_or_insert(ack_timeout);
            }
        }
    }

    let policy = Policy::new(exchange.force, target.budget);
    let sides = Sides::new(port, other, policy)?;
    sides.admit(&mut exchange, Cost::Pending)?;
    let other = other.map(|it| (it.device().adapter().clone(), it.number()));
    let client = Client { exchange, other };
    Ok(KBox::new(ExchangeRun { client, policy }, GFP_KERNEL)?)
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
        let (job, other) = (worker.job(), self.client.other.clone());
        let port = job.port()?;
        let peer = other.as_ref().map(|(adapter, _)| Device::open(adapter));
        let peer = peer.transpose()?;
        let peer_port = peer.as_ref().zip(other.as_ref());
        let peer_port = peer_port.and_then(|(device, (_, number))| Port::new(device, *number));
        let sides = Sides::new(port, peer_port, self.policy)?;

        let mut exchange = self.client.exchange;
        let demand = sides.admit(&mut exchange, Cost::Pending)?;
        let cost = admission::cost(worker, &sides.own, &demand)?;
        sides.admit(&mut exchange, cost)?;
        job.run.lock().command = text!("{exchange}{}", job.common)?;
        Ok(KBox::new(Client { exchange, other }, GFP_KERNEL)?)
    }
}

impl fmt::Display for ExchangeRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.client.fmt(f)
    }
}

impl Scenario for ExchangeRun {
    fn title(&self) -> Result<Text> {
        self.client.title()
    }

    fn run(&self, worker: &Worker<'_>) -> Result {
        match self.admitted(worker) {
            Ok(client) => client.run(worker),
            Err(refusal) => admission::refuse(worker, self.policy, refusal),
        }
    }
}

/// The devices of this host that a run uses.
struct Sides<'a> {
    port: Port<'a>,
    own: KBox<Admission>,
    /// How many of the two sides are on the run's own device.
    own_sides: u64,
    /// The other device, if the server is on one.
    peer: Option<(Port<'a>, KBox<Admission>)>,
}

impl<'a> Sides<'a> {
    #[inline(never)]
    fn new(port: Port<'a>, other: Option<Port<'a>>, policy: Policy) -> Result<Self> {
        let admission = |port| KBox::new(Admission::new(port, policy), GFP_KERNEL);
        let is_own = |other: &Port<'_>| other.device().as_ptr() == port.device().as_ptr();
        let peer = match other.filter(|other| !is_own(other)) {
            Some(other) => Some((other, admission(other)?)),
            None => None,
        };
        Ok(Self {
            port,
            own: admission(port)?,
            own_sides: 1 + u64::from(other.as_ref().is_some_and(is_own)),
            peer,
        })
    }

    /// Fills in the default numbers of QPs and CQs, admits `exchange`, and returns its demand.
    ///
    /// `cost` is that of a QP of the run's own device.
    fn admit(&self, exchange: &mut Exchange, cost: Cost) -> Result<Demand, DetailedError> {
        loop {
            if let (true, TestParams::Pingpong(params)) = (exchange.open_cqs, &mut exchange.params)
            {
                let room = self.admissions().map(|side| side.claims.safe_cqe()).min();
                params.cqs = params.fewest_cqs(room.unwrap_or(0));
            }
            let result = self.check(&exchange.params, cost);
            let qps = demand(&exchange.params, self.port, self.own_sides).request;
            let free = self.admissions().map(|side| side.free(&qps)).min();
            let share = free.unwrap_or(0) / 2 / self.own_sides.max(1);
            // Whatever is allowed, the default leaves other consumers half of each device.
            let is_too_many = exchange.params.connections() > share || result.is_err();
            match &mut exchange.params {
                TestParams::Pingpong(params)
                    if exchange.open_qps && is_too_many && params.qps > 1 =>
                {
                    params.qps -= params.qps.div_ceil(16);
                    params.cqs = params.cqs.min(params.qps);
                }
                _ => return result,
            }
        }
    }

    fn admissions(&self) -> impl Iterator<Item = &Admission> {
        let peer = self.peer.iter().map(|(_, admission)| &**admission);
        Iterator::chain([&*self.own].into_iter(), peer)
    }

    fn check(&self, params: &TestParams, cost: Cost) -> Result<Demand, DetailedError> {
        let mut own = demand(params, self.port, self.own_sides);
        check_side(params, self.port, &self.own)?;
        if let Some((port, admission)) = &self.peer {
            check_side(params, *port, admission)?;
            admission.admit(&demand(params, *port, 1), Cost::Pending)?;
            // The sides share one budget, and only the run's own device is sampled.
            own.bytes_per_run += params.estimate();
        }
        self.own.admit(&own, cost).map(|_| own)
    }
}

/// Returns what `sides` sides on `port` make the kernel allocate.
fn demand(params: &TestParams, port: Port<'_>, sides: u64) -> Demand {
    let request = CreateRequest::new(Object::Qp, params.largest_attrs());
    let srq_bytes = srq(params).map_or(0, |srq| srq.attrs.estimate(Object::Srq));
    // The QP and the CQ of the control connection are small, and are counted with the buffers.
    Demand {
        request,
        count: Count::Exactly((params.connections() - 1) * sides),
        cqs: (params.cqs() - 1) * sides,
        bytes_per_object: CONNECTION_END_BYTES
            + ledger::overhead(port, Object::Conn) / sides.max(1),
        bytes_per_run: (params.buffer_bytes() + srq_bytes) * sides,
    }
}

/// Returns the SRQ of a side, if it has one.
fn srq(params: &TestParams) -> Option<CreateRequest> {
    match params {
        TestParams::Pingpong(pingpong) if pingpong.srq => Some(CreateRequest::new(
            Object::Srq,
            ObjectAttrs::MIN.with(Field::RecvWr, pingpong.qps),
        )),
        _ => None,
    }
}

/// Checks what [`demand`] leaves out: the advertised sizes, the SRQ, and a CQ that can overrun.
fn check_side(
    params: &TestParams,
    port: Port<'_>,
    admission: &Admission,
) -> Result<(), DetailedError> {
    check_limits(params, port)?;
    if let Some(srq) = srq(params) {
        admission.admit(&Demand::new(srq, Count::Exactly(1)), Cost::Estimated)?;
    }
    match params {
        TestParams::Bw(bw) if bw.cqe < bw.safe_cqe() => {
            let (cqe, safe) = (bw.cqe, bw.safe_cqe());
            admission.allow(format_args!(
                "cqe={cqe} can overrun where cqe={safe} cannot"
            ))
        }
        _ => Ok(()),
    }
}

/// Refuses sizes above those that the device advertises.
fn check_limits(params: &TestParams, port: Port<'_>) -> Result<(), DetailedError> {
    let (device, attrs) = (port.device(), params.attrs(1));
    let (largest, name) = (device.largest(), device.name());
    let srq = srq(params).map_or(0, |srq| srq.get(Field::RecvWr));
    let (asked, max) = (attrs.queues, largest.queues);
    let limits = [
        ("entries in a CQ", attrs.cqe, largest.cqe),
        ("sends on a QP", asked.send_wr, max.send_wr),
        ("receives on a QP", asked.recv_wr, max.recv_wr),
        ("receives on an SRQ", srq, device.largest_srq().recv_wr),
    ];
    // What a device has none of is skipped when it is tried.
    match limits
        .iter()
        .find(|(_, asked, most)| asked > most && *most > 0)
    {
        Some((what, asked, most)) => Err(error!(
            EINVAL,
            "this needs {asked} {what}, and {name} allows {most}"
        )),
        None => Ok(()),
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
        count: params.connections(),
        bytes: params.estimate() * sides,
        rounds: passes.map(u64::from).or(without_ledgers),
        interval_objects: 1,
    }
}

/// Calls `pass` for each of `rounds`, as one interval of a session.
fn interval(
    job: &Job,
    params: &TestParams,
    rounds: u64,
    pass: &mut dyn FnMut() -> Result,
) -> Result<Interval> {
    (0..rounds).try_for_each(|_| pass())?;
    // The last line of progress was charged to the pass.
    job.set_progress("between passes");
    Ok(Interval::granted(rounds, params.connections()))
}
