// SPDX-License-Identifier: GPL-2.0

//! The passive side of a connection: listening, accepting and rejecting.

use super::{
    endpoint::{Endpoint, SocketAddress},
    events::{private_data, CmEvents},
    id::CmId,
};
use crate::{
    ib::{types::ConnParams, Handle, QpSpec, Transport},
    sys::{
        self, c,
        compat::{ECONNABORTED, ECONNREFUSED},
    },
};
use core::net::{IpAddr, SocketAddr};
use kernel::{error::to_result, prelude::*, sync::Arc, time::msecs_to_jiffies};

/// The backlog of `rdma_listen`, which only iWARP uses: a request from each thread of a `cycle`.
const LISTEN_BACKLOG: c_int = 1024;
/// The most requests that wait for [`Listener::next`].
const MAX_QUEUED: usize = 16;

/// A random number at the start of a request's private data, by which a listener knows its own.
pub(super) type Token = [u8; 8];

/// A request that the handler has queued.
///
/// # Invariants
///
/// `id` is an identifier that this value owns, with `events` as its context and no QP.
struct QueuedRequest {
    id: Handle<c::rdma_cm_id>,
    events: Arc<CmEvents>,
    from: IpAddr,
    data: KVec<u8>,
    max_reads: u8,
}

/// The requests that a [`Listener`] has received, and which ones it takes.
#[derive(Default)]
pub(super) struct Backlog {
    queue: KVec<QueuedRequest>,
    /// The requests that [`Listener::request_from`] has sent, each with the events of its client.
    expected: KVec<(Token, Arc<CmEvents>)>,
    /// Whether other requests are queued too.
    is_open: bool,
    is_roce: bool,
    /// The private data with which a request that is not queued is rejected.
    busy_reply: KVec<u8>,
}

impl Backlog {
    /// Queues a request, or rejects it. Unless this fails, the backlog then owns `id`.
    ///
    /// If the request was an expected one, returns the events of its client.
    ///
    /// # Safety
    ///
    /// The arguments must be those of a handler call for `RDMA_CM_EVENT_CONNECT_REQUEST`.
    pub(super) unsafe fn add(
        &mut self,
        id: *mut c::rdma_cm_id,
        event: &c::rdma_cm_event,
    ) -> Result<Option<Arc<CmEvents>>> {
        // SAFETY: The caller guarantees that the handler is running.
        let sent = unsafe { private_data(event) };
        let mut tokens = self.expected.iter().map(|(token, _)| token);
        let index = tokens.position(|token| sent.starts_with(token));
        let own = index.and_then(|index| self.expected.remove(index).ok());
        if own.is_none() && (!self.is_open || self.queue.len() >= MAX_QUEUED) {
            // SAFETY: The caller guarantees that `id` came with a request.
            unsafe { reject(id, &self.busy_reply) };
            return Err(ECONNREFUSED);
        }

        let mut data = KVec::new();
        data.extend_from_slice(sent, GFP_KERNEL)?;
        let events = CmEvents::new()?;
        let context = Arc::as_ptr(&events).cast_mut().cast();
        // SAFETY: In a connected port space `conn` is the active member.
        let param = unsafe { &event.param.conn };
        // INVARIANT: The context is set below, before the lock on the backlog is released.
        let request = QueuedRequest {
            id: Handle::new(id)?,
            events,
            // SAFETY: The caller guarantees that `id` came with a request.
            from: unsafe { source_address(id, self.is_roce) }.ok_or(EINVAL)?,
            data,
            max_reads: param.responder_resources.min(param.initiator_depth),
        };
        self.queue.push(request, GFP_KERNEL)?;
        // SAFETY: rdma_cm holds the handler mutex of `id`, so nothing else reads the context.
        unsafe { (*id).context = context };
        Ok(own.map(|(_, client)| client))
    }
}

/// Rejects a request, with `data` as the private data.
///
/// # Safety
///
/// `id` must be a valid identifier that came with a request.
unsafe fn reject(id: *mut c::rdma_cm_id, data: &[u8]) {
    let length = data.len().try_into().unwrap_or(0);
    let reason = c::IB_CM_REJ_CONSUMER_DEFINED as u8;
    // If this fails, destroying the identifier rejects the request.
    // SAFETY: The caller guarantees `id`, and rdma_cm copies `length` bytes before it returns.
    unsafe { c::rdma_reject(id, data.as_ptr().cast(), length, reason) };
}

/// Returns the address that a request comes from.
///
/// Except on iWARP, rdma_cm's `dst_addr` is only what the client wrote in a header. On RoCE the
/// GID of the path is an IP address too, and is where the connection's packets will go.
///
/// # Safety
///
/// `id` must be a valid identifier that came with a request.
unsafe fn source_address(id: *mut c::rdma_cm_id, is_roce: bool) -> Option<IpAddr> {
    if is_roce {
        // SAFETY: The caller guarantees `id`. Its path is null or valid, and any bytes are a GID.
        let gid = unsafe { (*id).route.path_rec.as_ref()?.dgid.raw };
        return Some(IpAddr::from(gid).to_canonical());
    }
    // SAFETY: The caller guarantees `id`. A `sockaddr_storage` has room for either family.
    unsafe { &*(&raw const (*id).route.addr.dst_addr).cast::<SocketAddress>() }.ip()
}

/// A listening identifier.
///
/// It always takes the requests that it sends to itself, and others only while it is open.
pub(crate) struct Listener<'a> {
    id: CmId<'a>,
    endpoint: Endpoint<'a>,
    conn_params: ConnParams,
}

// SAFETY: Only a QP keeps a `CmId` from being `Sync`, and `id` is never given one.
unsafe impl Sync for Listener<'_> {}

impl<'a> Listener<'a> {
    /// Starts to listen. The listener is closed at first.
    pub(crate) fn new(endpoint: Endpoint<'a>, conn_params: ConnParams) -> Result<Self> {
        Self::with_busy_reply(endpoint, conn_params, &[])
    }

    /// Like [`Self::new`]. While the listener is closed or full, it rejects with `reply`.
    pub(crate) fn with_busy_reply(
        endpoint: Endpoint<'a>,
        conn_params: ConnParams,
        reply: &[u8],
    ) -> Result<Self> {
        let id = CmId::bound(&endpoint, conn_params.tcp_port)?;
        let mut backlog = Backlog {
            is_roce: endpoint.port().transport() == Transport::Roce,
            ..Backlog::default()
        };
        backlog.busy_reply.extend_from_slice(reply, GFP_KERNEL)?;
        id.events.state.lock().backlog = backlog;
        // SAFETY: The identifier is valid by its invariant.
        to_result(unsafe { c::rdma_listen(id.raw.as_ptr(), LISTEN_BACKLOG) })?;
        Ok(Self {
            id,
            endpoint,
            conn_params,
        })
    }

    /// Returns the parameters of its connections.
    pub(crate) fn conn_params(&self) -> &ConnParams {
        &self.conn_params
    }

    /// Returns the port and the IP address that it listens on.
    pub(crate) fn endpoint(&self) -> &Endpoint<'a> {
        &self.endpoint
    }

    /// Returns the address that it listens on.
    pub(crate) fn address(&self) -> SocketAddr {
        SocketAddr::new(self.endpoint.ip(), self.id.tcp_port())
    }

    /// Starts to queue requests from anyone for [`Self::next`].
    pub(crate) fn open(&self) {
        self.id.events.state.lock().backlog.is_open = true;
    }

    /// Rejects the requests that are queued, and those that come later.
    pub(crate) fn close(&self) {
        let mut reply = KVec::new();
        {
            let backlog = &mut self.id.events.state.lock().backlog;
            backlog.is_open = false;
            // Without memory only the reason for the rejections is lost.
            let _ = reply.extend_from_slice(&backlog.busy_reply, GFP_KERNEL);
        }
        while let Some(request) = self.next(0) {
            request.reject(&reply);
        }
    }

    /// Waits up to `millis` for a request.
    pub(crate) fn next(&self, millis: u32) -> Option<ConnectRequest<'a>> {
        let events = &self.id.events;
        let mut state = events.state.lock();
        if state.backlog.queue.is_empty() && millis > 0 {
            let jiffies = msecs_to_jiffies(millis);
            let _ = events
                .changed
                .wait_interruptible_timeout(&mut state, jiffies);
        }
        self.dequeue(&mut state.backlog, 0)
    }

    fn dequeue(&self, backlog: &mut Backlog, index: usize) -> Option<ConnectRequest<'a>> {
        let queued = backlog.queue.remove(index).ok()?;
        Some(ConnectRequest {
            // SAFETY: By its invariant, `queued` owned the identifier, whose context is `events`.
            id: unsafe { CmId::from_raw(queued.id, queued.events, self.endpoint.port()) },
            from: queued.from,
            data: queued.data,
            conn_params: ConnParams {
                max_reads: self.conn_params.max_reads.min(queued.max_reads),
                ..self.conn_params
            },
        })
    }

    /// Returns an identifier on the listener's own port, with a QP and a route to the listener.
    pub(super) fn new_client(
        &self,
        spec: &QpSpec<'a>,
        check_stop: &dyn Fn() -> Result,
    ) -> Result<CmId<'a>> {
        let to = self.address();
        CmId::client(&self.endpoint, to, &self.conn_params, spec, check_stop)
    }

    /// Has `client` request a connection, and returns that request once it has arrived.
    ///
    /// `data` is the private data, whose start is overwritten with a [`Token`].
    pub(super) fn request_from(
        &self,
        client: &CmId<'_>,
        param: c::rdma_conn_param,
        data: &mut [u8],
        check_stop: &dyn Fn() -> Result,
    ) -> Result<ConnectRequest<'a>> {
        let token: Token = sys::random().to_ne_bytes();
        *data.first_chunk_mut().ok_or(EINVAL)? = token;

        let state = &self.id.events.state;
        let entry = (token, client.events.clone());
        state.lock().backlog.expected.push(entry, GFP_KERNEL)?;
        let arrived = client.send_request(param, data).and_then(|()| {
            let events = &client.events;
            events.wait_for(c::RDMA_CM_EVENT_CONNECT_REQUEST, check_stop)
        });

        // A request can still arrive after the wait has failed. Under one lock, take it if it has
        // and stop expecting it, so that it is rejected in either case.
        let request = {
            let backlog = &mut state.lock().backlog;
            backlog.expected.retain(|(other, _)| *other != token);
            let mut queue = backlog.queue.iter();
            let index = queue.position(|queued| queued.data.starts_with(&token));
            index.and_then(|index| self.dequeue(backlog, index))
        };
        arrived.and(request.ok_or(ECONNABORTED))
    }
}

impl Drop for Listener<'_> {
    fn drop(&mut self) {
        self.close();
    }
}

/// A request for a connection. Dropping it rejects it.
pub(crate) struct ConnectRequest<'a> {
    /// The identifier that came with the request.
    pub(super) id: CmId<'a>,
    /// The client's address. On InfiniBand this is only what the client claims.
    pub(crate) from: IpAddr,
    /// The private data, which InfiniBand and RoCE pad with zeros.
    pub(crate) data: KVec<u8>,
    /// The listener's parameters, with no more READs than the client allows.
    pub(super) conn_params: ConnParams,
}

impl<'a> ConnectRequest<'a> {
    /// Rejects the request, with up to 148 bytes of private data.
    pub(crate) fn reject(self, data: &[u8]) {
        // SAFETY: The identifier is valid by its invariant, and came with a request.
        unsafe { reject(self.id.raw.as_ptr(), data) }
    }

    /// Creates a QP, lets `prepare` post receives, and accepts. The QP can send at once.
    pub(crate) fn accept(
        self,
        spec: &QpSpec<'a>,
        prepare: &mut dyn FnMut(&CmId<'a>) -> Result,
    ) -> Result<CmId<'a>> {
        let mut id = self.id;
        id.set_timeouts(&self.conn_params)?;
        id.create_qp(spec)?;
        prepare(&id)?;
        id.send_accept(id.conn_param(&self.conn_params), &[])?;
        Ok(id)
    }
}
