// SPDX-License-Identifier: GPL-2.0

//! The client or the server of a run: its settings, and how it makes each connection.

use super::{
    error::PassError,
    model::{
        diagnosis::PathFailure,
        wire::{DecodeError, Frame, Message, TestRequest},
        Role,
    },
    request_filter::{BoxedRequest, RequestFilter},
};
use crate::{
    ib::{
        cm::{self, CmId, ConnectReply, Endpoint},
        types::ConnParams,
        Port, Qp, QpSpec, Transport,
    },
    run::Worker,
    sys::{
        self,
        compat::{EADDRNOTAVAIL, EHOSTUNREACH, EOPNOTSUPP},
    },
    util::text::{errno, Text},
};
use core::{fmt, net::SocketAddr};
use kernel::prelude::*;

/// The pause before a server that is busy is tried again.
const RETRY_MS: u32 = 100;
/// How often in a row a rejection without a reason is tried again. The CM gives one to a QP whose
/// number it remembers from the last pass, and siw can lose the reason.
const MAX_BARE_REJECTS: u32 = 3;

/// How a side gets the connections that rdma_cm makes.
#[derive(Clone, Copy)]
pub(super) enum ConnectMode<'a> {
    /// The client connects from this endpoint to that address.
    Active(Endpoint<'a>, SocketAddr),
    /// The server accepts from this listener.
    Passive(&'a RequestFilter<'a>),
    /// Both sides are on this host, and make no use of rdma_cm.
    Unused,
}

/// Posts the first receives of a new connection.
pub(super) type PostReceives<'a, 'b> = &'b mut dyn FnMut(&Qp<'a>) -> Result;

/// The settings of one side, which are the same for every pass.
#[derive(Clone, Copy)]
pub(super) struct SideConfig<'a> {
    pub(super) port: Port<'a>,
    pub(super) role: Role,
    pub(super) mode: ConnectMode<'a>,
    pub(super) conn_params: ConnParams,
    pub(super) test: TestRequest,
    /// The most exchanges of a `pingpong` that are begun at once, or messages of a `bw`.
    pub(super) burst: u32,
    /// Whether the other side is on this host, and so known to be running.
    pub(super) is_local: bool,
    /// Whether the other side is on the same port, so that no network lies between them.
    pub(super) is_loopback: bool,
    /// Whether a sysctl keeps the port's packets from the other side, which is on this host.
    pub(super) needs_accept_local: bool,
}

impl<'a> SideConfig<'a> {
    /// Connects to the server with the private data `request`, and tries again for as long as it is busy.
    #[inline(never)]
    pub(super) fn connect<'b>(
        &self,
        worker: &Worker<'_>,
        spec: &QpSpec<'b>,
        request: &Frame,
        post_receives: PostReceives<'b, '_>,
        check_stop: &dyn Fn() -> Result<(), PassError>,
    ) -> Result<CmId<'b>, PassError>
    where
        'a: 'b,
    {
        let ConnectMode::Active(ref endpoint, to) = self.mode else {
            return Err(EINVAL.into());
        };
        let cancel = || check_stop().map_err(|_| EINTR);
        let mut bare_rejects = 0;
        loop {
            match cm::connect(
                endpoint,
                to,
                &self.conn_params,
                spec,
                request.bytes(),
                &cancel,
            ) {
                Ok(ConnectReply::Accepted(id)) => {
                    let posted = id.qp().and_then(&mut *post_receives);
                    posted.map_err(|error| self.connect_error(to, error))?;
                    return Ok(id);
                }
                Ok(ConnectReply::Rejected(data)) => {
                    check_retry(worker, to, request, &data, &mut bare_rejects)?
                }
                Err(error) => {
                    // If the attempt was cancelled, this gives the reason.
                    check_stop()?;
                    return Err(self.connect_error(to, error));
                }
            }
            sys::sleep(RETRY_MS);
            check_stop()?;
        }
    }

    #[inline(never)]
    fn connect_error(&self, to: SocketAddr, error: Error) -> PassError {
        if error == EOPNOTSUPP {
            return PassError::failed_to("connect an RC QP")(error);
        }
        let failure = match error {
            ETIMEDOUT | EHOSTUNREACH => Some(PathFailure::Lost),
            EADDRNOTAVAIL => Some(PathFailure::Unresolved),
            _ => None,
        };
        // Within one host there is nothing to try on iWARP, which has no other way to connect.
        let can_probe = !self.is_local || self.port.transport() != Transport::Iwarp;
        let (ip, port, error) = (to.ip(), to.port(), errno(error));
        self.unreachable(
            format_args!("could not connect to {ip} port {port}: {error}"),
            failure.filter(|_| can_probe),
        )
    }

    /// Returns the error for a peer that cannot be reached, for `reason`.
    #[inline(never)]
    pub(super) fn unreachable(
        &self,
        reason: fmt::Arguments<'_>,
        failure: Option<PathFailure>,
    ) -> PassError {
        match failure {
            _ if self.needs_accept_local => PassError::inconclusive(format_args!(
                "{reason}; RoCE between two interfaces of one host needs the sysctl \
                 net.ipv4.conf.all.accept_local=1, and an rp_filter other than 1"
            )),
            Some(failure) => PassError::Unreachable(Text::of(reason).unwrap_or_default(), failure),
            None => PassError::inconclusive(reason),
        }
    }
}

/// Accepts `request` with a new QP.
#[inline(never)]
pub(super) fn accept<'a>(
    request: BoxedRequest<'a>,
    spec: &QpSpec<'a>,
    post_receives: PostReceives<'a, '_>,
) -> Result<CmId<'a>> {
    KBox::into_inner(request).accept(spec, &mut |id| post_receives(id.qp()?))
}

/// Fails unless `request`, which the server at `to` rejected with `data`, should be sent again.
#[inline(never)]
fn check_retry(
    worker: &Worker<'_>,
    to: SocketAddr,
    request: &Frame,
    data: &[u8],
    bare_rejects: &mut u32,
) -> Result<(), PassError> {
    let is_extra_pass = || matches!(Message::decode(request.bytes()), Ok(Message::ExtraPass(_)));
    match Message::decode(data) {
        Ok(Message::Busy) => {
            *bare_rejects = 0;
            worker
                .job()
                .set_progress("waiting for the server, which is busy");
            Ok(())
        }
        Err(DecodeError::BadMagic) if *bare_rejects < MAX_BARE_REJECTS => {
            *bare_rejects += 1;
            Ok(())
        }
        Err(DecodeError::BadMagic) => Err(PassError::inconclusive(format_args!(
            "{} rejected the connection; is serve running there, with tcp_port={}?",
            to.ip(),
            to.port()
        ))),
        Ok(Message::Result(result)) if is_extra_pass() => Err(PassError::peer_result(result)),
        Ok(Message::Refused(reason)) => Err(PassError::inconclusive(format_args!(
            "the server refused: {reason}"
        ))),
        other => Err(PassError::inconclusive(format_args!(
            "the server's answer was refused: {}",
            other.err().unwrap_or(DecodeError::Invalid)
        ))),
    }
}
