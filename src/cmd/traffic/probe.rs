// SPDX-License-Identifier: GPL-2.0

//! Probes a path that has failed, to find out why.
//!
//! While the control channel works, each probe is a `bw` of one message each way, on a new
//! connection. Otherwise the client asks whether the peer's host answers rdma_cm, or at least TCP.

use super::{
    bw,
    error::PassError,
    model::{
        diagnosis::{Conclusion, Diagnosis, FailedPath, Probe, ProbeResult, MAX_PROBES},
        params::{Bw, Op, TestParams},
        wire::{Frame, Message},
        Role,
    },
    pass::Pass,
    path,
    side::{ConnectMode, SideConfig},
    stats::Stats,
};
use crate::{
    ib::{
        cm::{self, Endpoint},
        types::path::GidEntry,
        Cq, Pd, QpSpec, Transport,
    },
    run::Worker,
    sys::{
        self,
        compat::{EADDRNOTAVAIL, EHOSTUNREACH, ENETUNREACH},
        MILLISECOND,
    },
};
use core::net::{IpAddr, SocketAddr};
use kernel::prelude::*;

/// A probe is lost after four tries of about a quarter of a second each.
const ACK_TIMEOUT: u8 = 16;
const RETRY: u8 = 3;
/// How long a host is given to answer rdma_cm, and then TCP.
const ANSWER_MS: u32 = 3000;
/// The most addresses of the port from which rdma_cm is tried, besides the run's own.
const MAX_OTHER_ADDRESSES: usize = 4;

/// Takes this side's part in the probes, if the path of a pass has failed for messages of `bytes`.
///
/// Only the client learns the result.
#[inline(never)]
pub(super) fn narrow_down(pass: &Pass<'_>, bytes: u32) -> Option<KBox<Diagnosis>> {
    let channel = pass.channel;
    if pass.path_failure().is_none() && !channel.is_cut_off() {
        return None;
    }
    // A peer that has sent its result sends nothing more about the test.
    let has_result = || channel.peer_verdict().is_some();
    let _ = channel.wait_while_open(&|| has_result() || !channel.is_peer_alive());
    match pass.role {
        Role::Server => {
            let _ = answer_probes(pass);
            None
        }
        Role::Client if has_result() => finish(pass.worker, send_probes(pass, bytes)),
        Role::Client if pass.side.is_local => None,
        Role::Client => find_host(pass.worker, pass.side, pass.pd),
    }
}

/// Boxes the result of the probes. There is none if the run was stopped meanwhile.
fn finish(worker: &Worker<'_>, diagnosis: Result<Diagnosis>) -> Option<KBox<Diagnosis>> {
    worker.check_stop().ok()?;
    KBox::new(diagnosis.unwrap_or(Conclusion::Untried.into()), GFP_KERNEL).ok()
}

#[inline(never)]
fn answer_probes(pass: &Pass<'_>) -> Result {
    let channel = pass.channel;
    for _ in 0..MAX_PROBES {
        channel.wait_while_open(&|| channel.peer_probe.get().is_some())?;
        let probe = Probe::of(channel.peer_probe.take().ok_or(EINVAL)?);
        channel.forget_test();
        exchange(pass, probe)?;
    }
    Ok(())
}

#[inline(never)]
fn send_probes(pass: &Pass<'_>, bytes: u32) -> Result<Diagnosis> {
    let channel = pass.channel;
    pass.announce("narrowing down the path");
    let table = pass.port.gids()?;
    let side = pass.side;
    let path = FailedPath {
        bytes,
        gid: own_gid(pass).map_err(|_| EIO)?,
        table: &table,
        may_be_filtered: pass.port.transport() == Transport::Roce
            && side.is_local
            && !side.is_loopback,
    };
    Diagnosis::of(&path, &mut |probe| {
        // The server has begun to wait for a probe only once it has sent its last result.
        channel.wait_while_open(&|| channel.peer_verdict().is_some())?;
        channel.forget_test();
        channel.peer_path.set(None);
        ask_for(pass, probe.bytes);
        exchange(pass, probe)
    })
}

/// Returns the GID that the run has sent from, if its packets had a GRH.
#[inline(never)]
fn own_gid(pass: &Pass<'_>) -> Result<Option<GidEntry>, PassError> {
    let control = path::control_path(pass)?;
    let address = path::client_address(pass, control.as_deref())?;
    Ok(address.gid.filter(|_| address.needs_grh))
}

#[inline(never)]
fn ask_for(pass: &Pass<'_>, bytes: u32) {
    pass.channel.send(&Message::Probe(bytes));
}

/// The settings and the figures of one side of a probe.
struct ProbeSide<'a> {
    config: SideConfig<'a>,
    params: Bw,
    stats: Stats,
}

impl<'a> ProbeSide<'a> {
    #[inline(never)]
    fn new(side: &SideConfig<'a>, probe: Probe) -> Result<KBox<Self>> {
        let params = Bw {
            op: Op::Send,
            qps: 1,
            size: probe.bytes,
            sweep: false,
            iters: 1,
            duration: None,
            capped: false,
            tx_depth: 1,
            rx_depth: 1,
            cqe: 2,
            bidir: true,
            inline: 0,
            verify: false,
        };
        let mut config = *side;
        config.test.params = TestParams::Bw(params);
        config.test.uses_cm = false;
        let conn_params = &mut config.conn_params;
        conn_params.gid = probe.gid.or(conn_params.gid);
        conn_params.mtu = probe.mtu.or(conn_params.mtu);
        conn_params.ack_timeout = Some(ACK_TIMEOUT);
        conn_params.retry = RETRY;
        let side = Self {
            config,
            params,
            stats: Stats::new(config.test.params)?,
        };
        Ok(KBox::new(side, GFP_KERNEL)?)
    }
}

/// Runs this side of `probe`.
#[inline(never)]
fn exchange(failed: &Pass<'_>, probe: Probe) -> Result<ProbeResult> {
    let ProbeSide {
        config,
        params,
        stats,
    } = &mut *ProbeSide::new(failed.side, probe)?;
    let (worker, channel) = (failed.worker, failed.channel);
    let pass = Pass::new(worker, config, failed.pd, channel, failed.number);
    let has_arrived = bw::run(&pass, params, stats).is_ok();
    worker.check_stop()?;
    Ok(match (stats.path, pass.path_failure()) {
        (Some(path), _) if has_arrived => ProbeResult::Arrived(path.mtu),
        (_, Some(failure)) => ProbeResult::Failed(failure),
        _ => ProbeResult::Untried,
    })
}

/// Finds out what the host of a server answers, when no control connection to it works.
#[inline(never)]
pub(super) fn find_host(
    worker: &Worker<'_>,
    side: &SideConfig<'_>,
    pd: &Pd<'_>,
) -> Option<KBox<Diagnosis>> {
    let ConnectMode::Active(endpoint, to) = &side.mode else {
        return None;
    };
    worker.job().set_progress("narrowing down the path");
    let host = Host {
        worker,
        side,
        pd,
        to: *to,
    };
    finish(worker, host.probe(endpoint).map(Diagnosis::from))
}

/// The host of a server that does not answer.
struct Host<'a> {
    worker: &'a Worker<'a>,
    side: &'a SideConfig<'a>,
    pd: &'a Pd<'a>,
    to: SocketAddr,
}

impl Host<'_> {
    fn probe(&self, own: &Endpoint<'_>) -> Result<Conclusion> {
        let transport = self.side.port.transport();
        // On iWARP a request cannot be cancelled, and the TCP handshake says as much.
        if transport != Transport::Iwarp {
            if self.answers_cm(own)? {
                return Ok(Conclusion::Answers);
            }
            if let Some(ip) = self.find_working_address(own)? {
                return Ok(Conclusion::OtherAddress(ip));
            }
        }
        let handshake = || own.is_answered_over_tcp(self.to, ANSWER_MS);
        Ok(match (self.worker.outside_verbs(handshake)?, transport) {
            (false, _) => Conclusion::Silent,
            (true, Transport::Roce) => Conclusion::OnlyTcp,
            (true, _) => Conclusion::NothingArrives,
        })
    }

    /// Returns another address of the port, from which the host answers rdma_cm.
    #[inline(never)]
    fn find_working_address(&self, own: &Endpoint<'_>) -> Result<Option<IpAddr>> {
        let net = &self.worker.job().net;
        let mut tries = 0;
        for address in &net.addresses()? {
            let ip = address.ip;
            if ip == own.ip() || ip.is_ipv4() != own.ip().is_ipv4() || tries == MAX_OTHER_ADDRESSES
            {
                continue;
            }
            if let Some(endpoint) = Endpoint::find(self.side.port, net, Some(ip))? {
                tries += 1;
                if self.answers_cm(&endpoint)? {
                    return Ok(Some(ip));
                }
            }
        }
        Ok(None)
    }

    /// Tells whether a request from `endpoint` gets any reply, which is as a rule a rejection.
    #[inline(never)]
    fn answers_cm(&self, endpoint: &Endpoint<'_>) -> Result<bool> {
        let port = self.side.port;
        let cq = Cq::new(port.device(), 2)?;
        let spec = QpSpec::smallest(port, self.pd, &cq);
        let deadline = sys::now() + u64::from(ANSWER_MS) * MILLISECOND;
        let check_stop = || {
            self.worker.check_stop()?;
            (sys::now() < deadline).then_some(()).ok_or(ETIMEDOUT)
        };
        let request = encode_request();
        let conn_params = &self.side.conn_params;
        let reply = cm::connect(
            endpoint,
            self.to,
            conn_params,
            &spec,
            request.bytes(),
            &check_stop,
        );
        match reply {
            Ok(_) => Ok(true),
            Err(ETIMEDOUT | EHOSTUNREACH | ENETUNREACH | EADDRNOTAVAIL) => Ok(false),
            Err(error) => Err(error),
        }
    }
}

#[inline(never)]
fn encode_request() -> Frame {
    Message::Probe(1).encode()
}
