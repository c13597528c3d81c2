// SPDX-License-Identifier: GPL-2.0

//! One side of one pass: connects, runs the test, exchanges results, and destroys everything.
//!
//! Drivers are called from deep in here, and need most of the 16 KiB stack. So the steps of a pass
//! are `#[inline(never)]`, which keeps their frames from adding up, and large values are boxed.

use super::{
    bw,
    channel::{ChannelResources, ControlChannel, Link, Mailboxes},
    error::PassError,
    model::{
        diagnosis::PathFailure,
        params::TestParams,
        wire::{Frame, Message, TestRequest, TestResult},
        Role,
    },
    pingpong, probe,
    request_filter::BoxedRequest,
    side::{accept, SideConfig},
    stats::Stats,
};
use crate::{
    ib::{types::RetryPolicy, Pd, Port},
    report::{Finding, Kind, Verdict},
    run::Worker,
};
use core::{cell::Cell, fmt};
use kernel::prelude::*;

/// How a pass gets its control channel.
pub(super) enum PassStart<'a> {
    /// The client sends [`Message::Start`].
    Connect,
    /// The client sends [`Message::ExtraPass`]. A server that needs no more passes replies with
    /// its result, which gives [`PassError::PeerResult`].
    ConnectExtra,
    /// The server accepts this request.
    Accept(BoxedRequest<'a>),
    /// Both sides are on this host, and share these.
    Local(&'a Mailboxes),
}

/// A pass that has its control channel.
pub(super) struct Pass<'a> {
    pub(super) side: &'a SideConfig<'a>,
    pub(super) worker: &'a Worker<'a>,
    pub(super) port: Port<'a>,
    pub(super) pd: &'a Pd<'a>,
    pub(super) channel: &'a ControlChannel<'a>,
    pub(super) role: Role,
    /// How its data QPs retransmit, once they are connected.
    pub(super) retry_policy: Cell<RetryPolicy>,
    /// How the path has failed, if this side has told the peer that it has.
    path_failure: Cell<Option<PathFailure>>,
    /// Its number in the run, from 1.
    pub(super) number: u64,
}

/// Runs one pass of `side`, and adds its figures to `stats`.
#[inline(never)]
pub(super) fn run(
    worker: &Worker<'_>,
    side: &SideConfig<'_>,
    start: PassStart<'_>,
    stats: &mut Stats,
) -> Result<(), PassError> {
    let pd = new_pd(side).map_err(PassError::failed_to("allocate a PD"))?;
    let resources = (!side.is_local).then(|| ChannelResources::new(side.port, &pd));
    let resources = resources
        .transpose()
        .map_err(PassError::failed_to("set up the control connection"))?;
    let channel = match open_channel(worker, side, start, resources.as_deref()) {
        Ok(channel) => channel,
        Err(error) => {
            if error.path_failure().is_some() {
                stats.diagnosis = probe::find_host(worker, side, &pd);
            }
            return Err(error);
        }
    };
    let pass = Pass::new(worker, side, &pd, &channel, stats.passes + 1);
    let result = pass.handshake().and_then(|()| match &side.test.params {
        TestParams::Pingpong(params) => pingpong::run(&pass, params, stats),
        TestParams::Bw(params) => bw::run(&pass, params, stats),
    });
    match result {
        Ok(()) => stats.passes += 1,
        Err(_) => stats.diagnosis = probe::narrow_down(&pass, stats.message_bytes),
    }
    worker.destroy(channel);
    worker.destroy(resources);
    worker.destroy(pd);
    result
}

fn new_pd<'a>(side: &SideConfig<'a>) -> Result<Pd<'a>> {
    let device = side.port.device();
    // Admission has refused this without `force=1`.
    if side.test.params.exposes_memory(side.role) && !device.has_fast_registration() {
        Pd::with_global_rkey(device)
    } else {
        Pd::new(device)
    }
}

/// Makes the control channel. One to another host is made from `resources`.
#[inline(never)]
fn open_channel<'a>(
    worker: &'a Worker<'a>,
    side: &SideConfig<'a>,
    start: PassStart<'a>,
    resources: Option<&'a ChannelResources<'a>>,
) -> Result<KBox<ControlChannel<'a>>, PassError> {
    if let PassStart::Local(mailboxes) = start {
        let link = Link::Local(mailboxes, side.role);
        return Ok(ControlChannel::new(link, side.port, worker)?);
    }
    let resources = resources.ok_or(EINVAL)?;
    let spec = resources.qp_spec();
    let post_receives = &mut ChannelResources::post_receives;
    let id = if let PassStart::Accept(request) = start {
        accept(request, &spec, post_receives).map_err(PassError::failed_to("accept the client"))?
    } else {
        let request = encode_start(&side.test, matches!(start, PassStart::ConnectExtra));
        let check_stop = || Ok(worker.check_stop()?);
        side.connect(worker, &spec, &request, post_receives, &check_stop)?
    };
    let link = Link::Connection(id, resources);
    Ok(ControlChannel::new(link, side.port, worker)?)
}

impl<'a> Pass<'a> {
    pub(super) fn new(
        worker: &'a Worker<'a>,
        side: &'a SideConfig<'a>,
        pd: &'a Pd<'a>,
        channel: &'a ControlChannel<'a>,
        number: u64,
    ) -> Self {
        let uses_kernel_timer = side.port.device().properties().uses_kernel_timer;
        Self {
            side,
            worker,
            port: side.port,
            pd,
            channel,
            role: side.role,
            retry_policy: Cell::new(side.conn_params.retry_policy_without_cm(uses_kernel_timer)),
            path_failure: Cell::new(None),
            number,
        }
    }

    /// The client posts its receives only after the server has accepted, so it must send first.
    #[inline(never)]
    fn handshake(&self) -> Result<(), PassError> {
        let channel = self.channel;
        match self.role {
            Role::Client => channel.send(&Message::Heartbeat(0)),
            Role::Server if self.side.is_local => (),
            Role::Server => {
                channel.wait_for("send a message", || channel.has_received().then_some(()))?
            }
        }
        Ok(())
    }

    /// Returns how the path has failed, for this side or else for the peer.
    #[inline(never)]
    pub(super) fn path_failure(&self) -> Option<PathFailure> {
        let peer_result = self.channel.peer_result.get();
        let for_peer = peer_result.and_then(|result| result.path_failure);
        self.path_failure.get().or(for_peer)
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
        self.retry_policy.get().stall_ticks(peer_has_failed)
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
        if !self.side.is_loopback && !self.retry_policy.get().is_bounded() {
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
        self.path_failure
            .set(result.as_ref().err().and_then(PassError::path_failure));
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
fn result_message(result: &Result<(), PassError>) -> Message {
    Message::Result(match result {
        Ok(()) => TestResult::new(Verdict::Pass, ""),
        Err(error) => error.to_result(),
    })
}
