// SPDX-License-Identifier: GPL-2.0

//! One side of one pass: connects, works, takes its leave, and destroys everything.
//!
//! Drivers are called from deep in here, on a stack of 16 KiB. The steps of a pass are therefore
//! kept from being inlined into each other, which would add up their frames.

use super::{
    bw,
    channel::ControlChannel,
    channel_resources::ChannelResources,
    held::pace,
    model::{
        params::TestParams,
        wire::{DecodeError, Message, Offer, TestResult},
        Role,
    },
    pingpong,
    request_filter::RequestFilter,
    stats::Stats,
    stop::Stop,
};
use crate::{
    ib::{
        cm::{self, CmId, ConnectReply, ConnectRequest, Endpoint},
        types::{ConnParams, RetryPolicy},
        Pd, Port, QpSpec,
    },
    report::{Finding, Kind, Verdict},
    run::Worker,
    sys::{self, compat::EOPNOTSUPP},
    util::text::errno,
};
use core::{fmt, net::SocketAddr};
use kernel::prelude::*;

/// The pause before a server that is busy is tried again.
const RETRY_MS: u32 = 100;
/// How often in a row a rejection without a reason is tried again. The CM gives one to a QP whose
/// number it remembers from the last pass, and siw can lose the reason.
const STALE_RETRIES: u32 = 3;

/// How a side gets its connections.
#[derive(Clone, Copy)]
pub(super) enum Way<'a> {
    /// By asking this address.
    Dial(SocketAddr),
    /// By being asked.
    Answer(&'a RequestFilter<'a>),
}

/// How a pass begins.
pub(super) enum Opening<'a> {
    /// With this [`Message::Hello`] or [`Message::Spare`] to the server.
    Call(Message),
    /// With this request from the client.
    Called(ConnectRequest<'a>),
}

/// What stays the same for one side from pass to pass.
#[derive(Clone, Copy)]
pub(super) struct Side<'a> {
    pub(super) endpoint: Endpoint<'a>,
    pub(super) way: Way<'a>,
    pub(super) conn_params: ConnParams,
    pub(super) offer: Offer,
    /// The most exchanges of a `pingpong` that are begun at once.
    pub(super) burst: u32,
    /// Whether the other side is on this host, and so known to be running.
    pub(super) local: bool,
    /// Whether the other side is on the same port, so that no network lies between them.
    pub(super) loopback: bool,
}

/// A pass that has its control connection.
pub(super) struct Pass<'a> {
    pub(super) side: &'a Side<'a>,
    pub(super) worker: &'a Worker<'a>,
    pub(super) port: Port<'a>,
    pub(super) pd: &'a Pd<'a>,
    pub(super) line: &'a ControlChannel<'a>,
    pub(super) role: Role,
    /// How its connections retransmit.
    retries: RetryPolicy,
    number: u64,
}

type Prepare<'a, 'b> = &'b mut dyn FnMut(&CmId<'a>) -> Result;

impl<'a> Side<'a> {
    /// Runs one pass. A server that rejects a [`Message::Spare`] gives [`Stop::Told`].
    pub(super) fn pass(
        &self,
        worker: &Worker<'_>,
        opening: Opening<'_>,
        stats: &mut Stats,
    ) -> Result<(), Stop> {
        let port = self.endpoint.port();
        let pd = Pd::new(port.device()).map_err(Stop::at("allocate a PD"))?;
        let kit = ChannelResources::new(port).map_err(Stop::at("set up the control connection"))?;
        let (role, id) = self.open(worker, opening, &kit.spec(port, &pd))?;
        let retries = id.retry_policy(&self.conn_params);
        let line = ControlChannel::new(id, &kit, worker, port)?;
        // The client posts its receives after the server has accepted, so the client sends first.
        match role {
            Role::Client => line.say(Message::Beat(0)),
            Role::Server if self.local => (),
            Role::Server => line.until("speak", || Ok(line.has_spoken().then_some(())))?,
        }
        let pass = Pass {
            side: self,
            worker,
            port,
            pd: &pd,
            line: &line,
            role,
            retries,
            number: stats.passes + 1,
        };
        let result = match self.offer.params {
            TestParams::Pingpong(params) => pingpong::run(&pass, params, stats),
            TestParams::Bw(params) => bw::run(&pass, params, stats),
        };
        stats.passes += u64::from(result.is_ok());
        worker.destroy(line);
        worker.destroy(kit);
        worker.destroy(pd);
        result
    }

    /// Makes the control connection.
    #[inline(never)]
    fn open<'b>(
        &self,
        worker: &Worker<'_>,
        opening: Opening<'b>,
        spec: &QpSpec<'b>,
    ) -> Result<(Role, CmId<'b>), Stop>
    where
        'a: 'b,
    {
        Ok(match opening {
            Opening::Call(hello) => {
                let check_stop = || Ok(worker.check_stop()?);
                (
                    Role::Client,
                    self.dial(
                        worker,
                        spec,
                        hello,
                        &mut ChannelResources::prepare,
                        &check_stop,
                    )?,
                )
            }
            Opening::Called(request) => {
                let accepted = request.accept(spec, &mut ChannelResources::prepare);
                (
                    Role::Server,
                    accepted.map_err(Stop::at("accept the client"))?,
                )
            }
        })
    }

    #[inline(never)]
    fn explain_connect_failure(&self, to: SocketAddr, error: Error) -> Stop {
        if error == EOPNOTSUPP {
            return Stop::at("connect an RC QP")(error);
        }
        let ip = to.ip();
        let advice = if self.endpoint.needs_accept_local(ip) == Ok(true) {
            "; RoCE between two interfaces of one host needs the sysctl \
             net.ipv4.conf.all.accept_local=1, and an rp_filter other than 1"
        } else {
            ""
        };
        let error = errno(error);
        Stop::mark_inconclusive(format_args!(
            "could not connect to {ip} port {}: {error}{advice}",
            to.port()
        ))
    }

    fn dial<'b>(
        &self,
        worker: &Worker<'_>,
        spec: &QpSpec<'b>,
        message: Message,
        prepare: Prepare<'b, '_>,
        check_stop: &dyn Fn() -> Result<(), Stop>,
    ) -> Result<CmId<'b>, Stop>
    where
        'a: 'b,
    {
        let Way::Dial(to) = self.way else {
            return Err(EINVAL.into());
        };
        let ip = to.ip();
        let tcp_port = to.port();
        let frame = message.encode();
        let mut unexplained = 0;
        let waiting = || check_stop().map_err(|_| EINTR);
        loop {
            let reply = cm::connect(
                &self.endpoint,
                to,
                &self.conn_params,
                spec,
                frame.bytes(),
                &waiting,
            );
            let answer = match reply {
                Ok(ConnectReply::Accepted(id)) => {
                    prepare(&id).map_err(|error| self.explain_connect_failure(to, error))?;
                    return Ok(id);
                }
                Ok(ConnectReply::Rejected(answer)) => answer,
                Err(error) => {
                    check_stop()?;
                    return Err(self.explain_connect_failure(to, error));
                }
            };
            match Message::decode(&answer) {
                Ok(Message::Wait) => {
                    unexplained = 0;
                    worker.job().set_progress("waiting for the server, which is busy")
                }
                Ok(Message::Bye(farewell)) if matches!(message, Message::Spare(_)) => return Err(Stop::told(farewell)),
                Ok(Message::Refused(reason)) => return Err(Stop::mark_inconclusive(format_args!("the server refused: {reason}"))),
                Err(DecodeError::Foreign) if unexplained < STALE_RETRIES => unexplained += 1,
                Err(DecodeError::Foreign) => {
                    return Err(Stop::mark_inconclusive(format_args!("{ip} rejected the connection; is serve running there, with tcp_port={tcp_port}?")))
                }
                other => {
                    let flaw = other.err().unwrap_or(DecodeError::Invalid);
                    return Err(Stop::mark_inconclusive(format_args!("the server's answer was refused: {flaw}")));
                }
            }
            sys::sleep(RETRY_MS);
            check_stop()?;
        }
    }
}

impl<'a> Pass<'a> {
    /// Makes the data connection of `index`. `prepare` posts its first receives.
    #[inline(never)]
    pub(super) fn connect<'b>(
        &self,
        index: u32,
        spec: &QpSpec<'b>,
        prepare: Prepare<'b, '_>,
    ) -> Result<CmId<'b>, Stop>
    where
        'a: 'b,
    {
        let join = Message::Join(self.side.offer.token, index);
        let Way::Answer(request_filter) = self.side.way else {
            pace(self.port);
            return self.side.dial(self.worker, spec, join, prepare, &|| {
                self.line.check_stop().map(drop)
            });
        };
        let request = self.line.until("connect", || {
            Ok(match request_filter.next(20) {
                Some((request, message)) if message == join => Some(request),
                Some((request, message)) => {
                    request_filter.put_off(request, &message);
                    None
                }
                None => None,
            })
        })?;
        let accepted = request.accept(spec, prepare);
        accepted.map_err(Stop::at(format_args!("accept connection {}", index + 1)))
    }

    /// Notes that all connections are made, so that others need not wait at the door.
    pub(super) fn connected(&self) {
        if let (Way::Answer(request_filter), false) = (self.side.way, self.side.local) {
            request_filter.listener.close();
        }
    }

    /// Logs how far the pass is. In a local run the client speaks for both.
    pub(super) fn announce(&self, progress: impl fmt::Display) {
        if self.role == Role::Client || !self.side.local {
            self.worker
                .job()
                .announce(format_args!("pass {}: {progress}", self.number));
        }
    }

    /// Returns the ticks without progress that make a stall.
    pub(super) fn stall_ticks(&self) -> u32 {
        let farewell = self.line.farewell.get();
        // A peer that has failed waits a little for this side to look at its own QPs.
        self.retries
            .stall_ticks(farewell.is_some_and(|told| told.verdict == Verdict::Fail))
    }

    /// Returns the stop for a stall in which a message or its ACK may only have failed to arrive.
    ///
    /// `has_stuck_send` tells whether this side waits for a send of its own.
    pub(super) fn stalled(&self, stall: Finding, has_stuck_send: bool) -> Stop {
        if !self.side.loopback && !self.retries.is_bounded() {
            Stop::retrying(&stall)
        } else if has_stuck_send {
            // A peer that posts no receives holds up a send for ever.
            Stop::found(stall, None).disputed_if(true)
        } else {
            Stop::starved(stall)
        }
    }

    /// Tells whether a stall can be blamed on a device. If the peer is down, the transport or the
    /// line will say so in time.
    pub(super) fn may_blame(&self) -> bool {
        self.side.local || self.line.is_alive()
    }

    /// Takes leave of the peer, before anything is destroyed. Returns the result of the pass.
    #[inline(never)]
    pub(super) fn part(&self, result: Result<(), Stop>) -> Result<(), Stop> {
        let farewell = result.as_ref().err().map(Stop::farewell);
        let parted = self
            .line
            .part(farewell.unwrap_or(TestResult::new(Verdict::Pass, "")));
        let told = self.line.farewell.get();
        match (result, told.map(|it| it.verdict)) {
            (Ok(()), _) => parted,
            // Only a peer that was at work to the end shows that something was lost on the way.
            (Err(Stop::Starved(finding)), Some(Verdict::Inconclusive | Verdict::Skip))
                if !self.side.local =>
            {
                match parted {
                    // The server may have given up only because we did, which explains nothing.
                    Err(Stop::Told(told))
                        if told.verdict == Verdict::Inconclusive && self.role == Role::Client =>
                    {
                        Err(Stop::mark_inconclusive(format_args!(
                            "the server reports: {}; before that, {}",
                            told.reason, finding.summary
                        )))
                    }
                    other => other,
                }
            }
            // A send that failed at the server explains why the client waited.
            (Err(Stop::Starved(_)), Some(Verdict::Fail))
                if self.role == Role::Client
                    && told.is_some_and(|told| told.kind == Kind::Data) =>
            {
                parted
            }
            (Err(Stop::Starved(finding)), None) if !self.side.local => {
                self.line.check(0)?;
                Err(Stop::mark_inconclusive(format_args!(
                    "the peer stopped answering: {}",
                    finding.summary
                )))
            }
            (Err(Stop::Retrying(_) | Stop::Doubt(_)), Some(Verdict::Fail | Verdict::Skip)) => {
                parted
            }
            (result, _) => result,
        }
    }
}
