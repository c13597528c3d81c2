// SPDX-License-Identifier: GPL-2.0

//! Connections whose two ends are made separately, on one host or on two.

use super::{
    endpoint::{Endpoint, SocketAddress},
    events::{private_data, CmEvents},
    id::{wait, CmId},
};
use crate::{
    ib::{types::ConnParams, Device, QpSpec, Transport},
    sys::{c, compat::ECONNREFUSED},
};
use core::{net::IpAddr, sync::atomic::Ordering::SeqCst};
use kernel::{error::to_result, prelude::*, sync::Arc, time::msecs_to_jiffies};

/// The most requests that wait to be looked at.
const LOBBY: usize = 16;
/// The most READs that a QP has outstanding.
const READS: u32 = 16;
/// A sender that finds no receive waits 0.64 ms, and not the default of 655 ms.
const RNR_TIMER: u8 = 12;
/// How long siw may block in TCP's handshake. With a dead peer that would last for minutes, and the
/// watchdog would blame the driver.
const TCP_CONNECT_MS: u32 = 8000;

/// A request that the handler has kept. Its identifier is in its inbox.
struct ConnectRequest {
    inbox: Arc<CmEvents>,
    from: IpAddr,
    data: KVec<u8>,
    reads: u8,
}

/// The requests that wait at a [`Door`].
pub(in crate::ib) struct Backlog {
    callers: KVec<ConnectRequest>,
    open: bool,
    is_roce: bool,
    /// What a request is rejected with when it cannot wait.
    busy: KVec<u8>,
}

/// # Safety
///
/// `id` must be a valid identifier that came with a request.
unsafe fn reject(id: *mut c::rdma_cm_id, data: &[u8]) {
    let (length, reason) = (
        data.len().try_into().unwrap_or(0),
        c::IB_CM_REJ_CONSUMER_DEFINED as u8,
    );
    // SAFETY: Guaranteed by the caller, and the data is copied at once. If this fails, destroying
    // the identifier rejects the request.
    unsafe { c::rdma_reject(id, data.as_ptr().cast(), length, reason) };
}

/// Returns the address that a request comes from.
///
/// Except on iWARP, rdma_cm's own address is only what the caller wrote in a header. On RoCE the
/// GID of the path is an IP address too, and is where the connection's packets will go.
///
/// # Safety
///
/// `id` must be a valid identifier that came with a request.
unsafe fn origin(id: *mut c::rdma_cm_id, is_roce: bool) -> Option<IpAddr> {
    // SAFETY: Guaranteed by the caller. A path is null or valid, any bytes are a GID, and the
    // address has room for either family.
    unsafe {
        let route = &raw const (*id).route;
        match is_roce {
            true => Some(IpAddr::from((*route).path_rec.as_ref()?.dgid.raw).to_canonical()),
            false => (*(&raw const (*route).addr.dst_addr).cast::<SocketAddress>()).ip(),
        }
    }
}

impl Backlog {
    /// Keeps a request, if it may wait.
    ///
    /// # Safety
    ///
    /// The arguments must be those of a handler call for `RDMA_CM_EVENT_CONNECT_REQUEST`.
    pub(in crate::ib) unsafe fn admit(
        &mut self,
        id: *mut c::rdma_cm_id,
        event: &c::rdma_cm_event,
    ) -> Option<()> {
        if !self.open || self.callers.len() >= LOBBY {
            // SAFETY: Guaranteed by the caller.
            unsafe { reject(id, &self.busy) };
            return None;
        }
        // SAFETY: Guaranteed by the caller.
        let (from, sent, param) = unsafe {
            (
                origin(id, self.is_roce)?,
                private_data(event),
                &event.param.conn,
            )
        };
        let (inbox, mut data) = (CmEvents::new().ok()?, KVec::new());
        data.extend_from_slice(sent, GFP_KERNEL).ok()?;
        let caller = ConnectRequest {
            inbox: inbox.clone(),
            from,
            data,
            reads: param.responder_resources.min(param.initiator_depth),
        };
        self.callers.push(caller, GFP_KERNEL).ok()?;
        // SAFETY: No other event of `id` is handled meanwhile. The door keeps the inbox until it
        // has taken the identifier, which it looks for under the lock that our caller holds.
        unsafe { (*id).context = Arc::as_ptr(&inbox).cast_mut().cast() };
        inbox.request.store(id, SeqCst);
        Some(())
    }
}

/// A listener whose owner decides on each request.
pub(crate) struct Door<'a> {
    id: CmId<'a>,
    endpoint: Endpoint<'a>,
}

impl<'a> Door<'a> {
    /// Starts to listen, shut. While it is shut or crowded, requests are rejected with `busy`.
    pub(crate) fn new(endpoint: Endpoint<'a>, tcp_port: u16, busy: &[u8]) -> Result<Self> {
        let id = CmId::bound(&endpoint, tcp_port)?;
        let mut lobby = Backlog {
            callers: KVec::new(),
            open: false,
            is_roce: endpoint.port().transport() == Transport::Roce,
            busy: KVec::new(),
        };
        lobby.busy.extend_from_slice(busy, GFP_KERNEL)?;
        id.inbox.mail.lock().lobby = Some(lobby);
        // SAFETY: The identifier is valid and bound.
        to_result(unsafe { c::rdma_listen(id.raw.0, 128) })?;
        Ok(Self { id, endpoint })
    }

    /// Returns where it listens.
    pub(crate) fn address(&self) -> (IpAddr, u16) {
        (self.endpoint.ip(), self.id.tcp_port())
    }

    /// Lets requests wait for [`Self::next`].
    pub(crate) fn open(&self) {
        self.id
            .inbox
            .mail
            .lock()
            .lobby
            .iter_mut()
            .for_each(|it| it.open = true);
    }

    /// Turns away the requests that are waiting, and those that come.
    pub(crate) fn shut(&self) {
        let mut busy = KVec::new();
        if let Some(lobby) = &mut self.id.inbox.mail.lock().lobby {
            lobby.open = false;
            // Without memory they are turned away with no reason.
            let _ = busy.extend_from_slice(&lobby.busy, GFP_KERNEL);
        }
        while let Some(request) = self.next(0) {
            request.reject(&busy);
        }
    }

    /// Waits up to `millis` for a request.
    pub(crate) fn next(&self, millis: u32) -> Option<Request<'a>> {
        let inbox = &self.id.inbox;
        let mut mail = inbox.mail.lock();
        if mail.lobby.as_ref()?.callers.is_empty() && millis > 0 {
            let _ = inbox
                .changed
                .wait_interruptible_timeout(&mut mail, msecs_to_jiffies(millis));
        }
        let ConnectRequest {
            inbox,
            from,
            data,
            reads,
        } = mail.lobby.as_mut()?.callers.remove(0).ok()?;
        drop(mail);
        let id = CmId::requested(&self.endpoint, inbox)?;
        Some(Request {
            id,
            from,
            data,
            reads,
        })
    }
}

impl Drop for Door<'_> {
    fn drop(&mut self) {
        self.shut();
    }
}

/// A request for a connection. Dropping it rejects it.
pub(crate) struct Request<'a> {
    id: CmId<'a>,
    /// The address that it comes from. On InfiniBand this is only its own claim.
    pub(crate) from: IpAddr,
    /// Its private data, which InfiniBand and RoCE pad with zeros.
    pub(crate) data: KVec<u8>,
    reads: u8,
}

impl<'a> Request<'a> {
    /// Returns its identifier, which has given no answer.
    pub(in crate::ib) fn into_id(self) -> CmId<'a> {
        self.id
    }

    /// Rejects the request, and tells the peer `data`, of up to 148 bytes.
    pub(crate) fn reject(self, data: &[u8]) {
        // SAFETY: The identifier is valid, and came with a request.
        unsafe { reject(self.id.raw.0, data) }
    }

    /// Creates a QP, lets `prepare` post receives, and accepts. The QP can send at once.
    pub(crate) fn accept(
        self,
        spec: &QpSpec<'a>,
        conn_params: &ConnParams,
        prepare: &mut dyn FnMut(&CmId<'a>) -> Result,
    ) -> Result<CmId<'a>> {
        let mut id = self.id;
        id.set_ack_timeout(conn_params)?;
        let param = id.equip(spec, conn_params, self.reads)?;
        prepare(&id)?;
        id.accept_with(param)?;
        Ok(id)
    }
}

/// How an attempt to connect ended, if the peer answered.
pub(crate) enum Dialled<'a> {
    /// It accepted.
    Accepted(CmId<'a>),
    /// It rejected, with this private data.
    Rejected(KVec<u8>),
}

fn reads(device: &Device) -> u8 {
    READS.min(device.reads().1) as u8
}

impl<'a> CmId<'a> {
    /// Creates the QP, and returns the parameters of its connection.
    fn equip(
        &mut self,
        spec: &QpSpec<'a>,
        conn_params: &ConnParams,
        most_reads: u8,
    ) -> Result<c::rdma_conn_param> {
        // SAFETY: The identifier is valid, and of an RC QP.
        to_result(unsafe { c::rdma_set_min_rnr_timer(self.raw.0, RNR_TIMER) })?;
        self.create_qp(spec)?;
        let reads = reads(spec.port.device()).min(most_reads);
        Ok(c::rdma_conn_param {
            responder_resources: reads,
            initiator_depth: reads,
            retry_count: conn_params.retry,
            // A receiver that lags is waited for. The caller's own time limit bounds that.
            rnr_retry_count: 7,
            ..Default::default()
        })
    }

    /// Connects to a [`Door`] at `to`, and tells it `data`, of up to 56 bytes.
    ///
    /// `prepare` may post receives, once the peer has accepted: a rejection would flush them into a
    /// CQ that the caller goes on using. So the peer must not send until it has heard from us.
    /// `check_stop` is called while waiting, and can end the wait.
    pub(crate) fn dial(
        endpoint: &Endpoint<'a>,
        to: (IpAddr, u16),
        conn_params: &ConnParams,
        spec: &QpSpec<'a>,
        data: &[u8],
        prepare: &mut dyn FnMut(&Self) -> Result,
        check_stop: &dyn Fn() -> Result,
    ) -> Result<Dialled<'a>> {
        let mut id = Self::resolve(endpoint, to, conn_params, check_stop)?;
        let mut param = id.equip(spec, conn_params, u8::MAX)?;
        param.private_data = data.as_ptr().cast();
        param.private_data_len = data.len().try_into()?;
        let port = endpoint.port();
        let iwarp = port.transport() == Transport::Iwarp;
        // SAFETY: The identifier has a route and a QP, and the private data is copied at once.
        let requested = to_result(unsafe {
            match iwarp && port.device().is_software() {
                true => c::rdmastress_connect_within(id.raw.0, &mut param, TCP_CONNECT_MS),
                false => c::rdma_connect(id.raw.0, &mut param),
            }
        });
        match requested {
            Err(ERESTARTSYS) => return Err(ETIMEDOUT),
            Err(ECONNREFUSED) => return Ok(Dialled::Rejected(KVec::new())),
            other => other?,
        }
        // iWARP cannot call off a request. A destroy would block until the driver gives up on it,
        // and be taken for a stall.
        let check_stop = || check_stop().or_else(|error| if iwarp { Ok(()) } else { Err(error) });
        match wait(&id.inbox, c::RDMA_CM_EVENT_ESTABLISHED, &check_stop) {
            Ok(()) => prepare(&id).map(|()| Dialled::Accepted(id)),
            Err(ECONNREFUSED) => {
                let data = core::mem::take(&mut id.inbox.mail.lock().rejection);
                Ok(Dialled::Rejected(data))
            }
            Err(error) => Err(error),
        }
    }
}
