// SPDX-License-Identifier: GPL-2.0

//! One side of one pass: connects, runs the test, exchanges results, and destroys everything.
//!
//! Drivers are called from deep in here, and need most of the 16 KiB stack. So the steps of a pass
//! are `#[inline(never)]`, which keeps their frames from adding up, and large values are boxed.

use super::{
    bw,
    channel::{ChannelResources, ControlChannel},
    error::PassError,
    model::{
        params::TestParams,
        wire::{Frame, Message, TestRequest, TestResult},
        Role,
    },
    object_list::throttle,
    pingpong,
    request_filter::{BoxedRequest, RequestFilter},
    side::{accept, ConnectMode, PostReceives, SideConfig},
    stats::Stats,
};
use crate::{
    ib::{cm::CmId, types::RetryPolicy, Pd, Port, QpSpec},
    report::{Finding, Kind, Verdict},
    run::Worker,
};
use core::fmt;
use kernel::prelude::*;

/// The longest wait for a connection request between two polls of the control channel.
const REQUEST_POLL_MS: u32 = 20;

/// How a pass gets its control connection.
pub(super) enum PassStart<'a> {
    /// The client sends [`Message::Start`].
    Connect,
    /// The client sends [`Message::ExtraPass`]. A server that needs no more passes replies with
    /// its result, which gives [`PassError::PeerResult`].
    ConnectExtra,
    /// The server accepts this request.
    Accept(BoxedRequest<'a>),
}

/// A pass that has its control connection.
pub(super) struct Pass<'a> {
    pub(super) side: &'a SideConfig<'a>,
    pub(super) worker: &'a Worker<'a>,
    pub(super) port: Port<'a>,
    pub(super) pd: &'a Pd<'a>,
    pub(super) channel: &'a ControlChannel<'a>,
    pub(super) role: Role,
    /// How its connections retransmit.
    retry_policy: RetryPolicy,
    /// Its number in the run, from 1.
    number: u64,
}

/// Runs one pass of `side`, and adds its figures to `stats`.
#[inline(never)]
pub(super) fn run(
    worker: &Worker<'_>,
    side: &SideConfig<'_>,
    start: PassStart<'_>,
    stats: &mut Stats,
) -> Result<(), PassError> {
    let port = side.endpoint.port();
    let role = match side.mode {
        ConnectMode::Active(_) => Role::Client,
        ConnectMode::Passive(_) => Role::Server,
    };
    let pd = Pd::new(port.device()).map_err(PassError::failed_to("allocate a PD"))?;
    let resources = ChannelResources::new(port, &pd)
        .map_err(PassError::failed_to("set up the control connection"))?;
    let channel = open_channel(worker, side, start, &resources)?;
    let pass = Pass {
        side,
        worker,
        port,
        pd: &pd,
        channel: &channel,
        role,
        retry_policy: channel.retry_policy(&side.conn_params),
        number: stats.passes + 1,
    };
    pass.handshake()?;
    let result = match &side.test.params {
        TestParams::Pingpong(params) => pingpong::run(&pass, params, stats),
        TestParams::Bw(params) => bw::run(&pass, params, stats),
    };
    stats.passes += u64::from(result.is_ok());
    worker.destroy(channel);
    worker.destroy(resources);
    worker.destroy(pd);
    result
}

/// Makes the control connection.
#[inline(never)]
fn open_channel<'a>(
    worker: &'a Worker<'a>,
    side: &SideConfig<'a>,
    start: PassStart<'a>,
    resources: &'a ChannelResources<'a>,
) -> Result<KBox<ControlChannel<'a>>, PassError> {
    let spec = resources.qp_spec();
    let post_receives = &mut ChannelResources::post_receives;
    let id = if let PassStart::Accept(request) = start {
        accept(request, &spec, post_receives).map_err(PassError::failed_to("accept the client"))?
    } else {
        let request = encode_start(&side.test, matches!(start, PassStart::ConnectExtra));
        let check_stop = || Ok(worker.check_stop()?);
        side.connect(worker, &spec, &request, post_receives, &check_stop)?
    };
    Ok(ControlChannel::new(id, resources, worker)?)
}

impl<'a> Pass<'a> {
    /// The client posts its receives only after the server has accepted, so it must send first.
    #[inline(never)]
    fn handshake(&self) -> Result<(), PassError> {
        let channel = self.channel;
        match self.role {
            Role::Client => channel.send(&Message::Heartbeat(0)),
            // A local server need not wait, since its first message follows a data connection.
            Role::Server if self.side.is_local => (),
            Role::Server => {
                channel.wait_for("send a message", || channel.has_received().then_some(()))?
            }
        }
        Ok(())
    }

    /// Makes the data connection of `index`.
    pub(super) fn connect<'b>(
        &self,
        index: u32,
        spec: &QpSpec<'b>,
        post_receives: PostReceives<'b, '_>,
    ) -> Result<CmId<'b>, PassError>
    where
        'a: 'b,
    {
        match self.side.mode {
            ConnectMode::Active(_) => self.connect_active(index, spec, post_receives),
            ConnectMode::Passive(filter) => {
                let request = self.wait_for_request(filter, index)?;
                accept(request, spec, post_receives).map_err(|error| accept_error(index, error))
            }
        }
    }

    #[inline(never)]
    fn connect_active<'b>(
        &self,
        index: u32,
        spec: &QpSpec<'b>,
        post_receives: PostReceives<'b, '_>,
    ) -> Result<CmId<'b>, PassError>
    where
        'a: 'b,
    {
        throttle(self.port);
        let request = encode_connect(self.side.test.token, index);
        let check_stop = || self.channel.poll_and_check().map(drop);
        self.side
            .connect(self.worker, spec, &request, post_receives, &check_stop)
    }

    #[inline(never)]
    fn wait_for_request(
        &self,
        filter: &RequestFilter<'a>,
        wanted: u32,
    ) -> Result<BoxedRequest<'a>, PassError> {
        let is_wanted = &mut |message: &Message| match *message {
            Message::Connect { token, index } => token == self.side.test.token && index == wanted,
            _ => false,
        };
        self.channel
            .wait_for("connect", || filter.next_if(REQUEST_POLL_MS, is_wanted))
    }

    /// Called once all connections are made. Nobody reads the listener for the rest of the pass, so
    /// it is closed, and other clients learn at once that the server is busy.
    pub(super) fn close_listener(&self) {
        match self.side.mode {
            ConnectMode::Passive(filter) if !self.side.is_local => filter.listener.close(),
            _ => (),
        }
    }

    /// Logs the progress of the pass. In a local run only the client does.
    #[inline(never)]
    pub(super) fn announce(&self, progress: impl fmt::Display) {
        if self.role == Role::Client || !self.side.is_local {
            let job = self.worker.job();
            job.log_progress(format_args!("pass {}: {progress}", self.number));
        }
    }

    /// Returns the ticks without progress that make a stall.
    pub(super) fn stall_ticks(&self) -> u32 {
        let peer_has_failed = self.channel.peer_verdict() == Some(Verdict::Fail);
        self.retry_policy.stall_ticks(peer_has_failed)
    }

    /// Tells whether a stall can be blamed on a device. If the peer is down, the transport or the
    /// control channel will report that in time.
    pub(super) fn can_blame_device(&self) -> bool {
        self.side.is_local || self.channel.is_peer_alive()
    }

    /// Returns the error for a stall in which a message or its ACK may only have failed to arrive.
    ///
    /// `has_stuck_send` tells whether this side waits for a send of its own.
    pub(super) fn classify_stall(&self, stall: Finding, has_stuck_send: bool) -> PassError {
        if !self.side.is_loopback && !self.retry_policy.is_bounded() {
            PassError::retransmitting(&stall)
        } else if has_stuck_send {
            // A peer that posts no receives holds up a send for ever.
            PassError::fault(stall, None).unproven_if(true)
        } else {
            PassError::secondary(stall)
        }
    }

    /// Like [`Self::finish`], for an error in the set-up.
    #[inline(never)]
    pub(super) fn abort(&self, error: impl Into<PassError>) -> PassError {
        let result = self.finish(Err(error.into()));
        result.err().unwrap_or(PassError::Stopped)
    }

    /// Exchanges results with the peer, and returns the result of the pass.
    ///
    /// Call this before destroying anything, since the peer would see that as a failure.
    #[inline(never)]
    pub(super) fn finish(&self, result: Result<(), PassError>) -> Result<(), PassError> {
        self.channel.send(&result_message(&result));
        let exchanged = self.channel.wait_for_result(result.is_ok());
        match result {
            Ok(()) => exchanged,
            Err(error) => self.choose_error(error, exchanged),
        }
    }

    /// Chooses between this side's `error` and the result of the exchange with the peer.
    #[inline(never)]
    fn choose_error(
        &self,
        error: PassError,
        exchanged: Result<(), PassError>,
    ) -> Result<(), PassError> {
        let peer_result = self.channel.peer_result.get();
        let is_client = self.role == Role::Client;
        let is_remote = !self.side.is_local;
        match (error, peer_result.map(|result| result.verdict)) {
            // A timeout shows a loss only if the peer kept working to the end, and this one did not.
            (PassError::Secondary(finding), Some(Verdict::Inconclusive | Verdict::Skip))
                if is_remote =>
            {
                match exchanged {
                    // The server may have given up only because we did, so keep our side of it.
                    Err(PassError::PeerResult(result))
                        if result.verdict == Verdict::Inconclusive && is_client =>
                    {
                        Err(PassError::inconclusive(format_args!(
                            "the server reports: {}; before that, {}",
                            result.reason, finding.summary
                        )))
                    }
                    other => other,
                }
            }
            // A send that failed at the server explains why the client waited.
            (PassError::Secondary(_), Some(Verdict::Fail))
                if is_client && peer_result.is_some_and(|result| result.kind == Kind::Data) =>
            {
                exchanged
            }
            (PassError::Secondary(finding), None) if is_remote => {
                self.channel.check_peer(0)?;
                Err(PassError::inconclusive(format_args!(
                    "the peer stopped answering: {}",
                    finding.summary
                )))
            }
            // The peer knows the cause, and this side does not.
            (
                PassError::Retransmitting(_) | PassError::Inconclusive(_),
                Some(Verdict::Fail | Verdict::Skip),
            ) => exchanged,
            (error, _) => Err(error),
        }
    }
}

#[inline(never)]
fn accept_error(index: u32, error: Error) -> PassError {
    PassError::failed_to(format_args!("accept connection {}", index + 1))(error)
}

// A `Message` is large. These keep it out of the stack frames from which rdma_cm is called.

#[inline(never)]
fn encode_start(test: &TestRequest, is_extra: bool) -> Frame {
    if is_extra {
        Message::ExtraPass(*test).encode()
    } else {
        Message::Start(*test).encode()
    }
}

#[inline(never)]
fn encode_connect(token: u64, index: u32) -> Frame {
    Message::Connect { token, index }.encode()
}

#[inline(never)]
fn result_message(result: &Result<(), PassError>) -> Message {
    Message::Result(match result {
        Ok(()) => TestResult::new(Verdict::Pass, ""),
        Err(error) => error.to_result(),
    })
}
