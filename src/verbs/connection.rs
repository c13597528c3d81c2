// SPDX-License-Identifier: GPL-2.0

//! Connections from a port to itself.

use super::{cm::Inbox, CmId, Endpoint, QpSpec};
use crate::{
    command::cycle::Link,
    sys::{self, c, SECOND},
};
use kernel::{error::to_result, prelude::*};

/// How long rdma_cm may take to resolve an address or a route.
const RESOLVE_MS: usize = 5000;
/// How long one step of connecting may take. The CM retries lost messages within this.
const STEP: u64 = 30 * SECOND;
/// How long to wait for the other end to acknowledge a disconnect.
const DISCONNECT_MS: u32 = 1000;

/// Accepts the connections that [`Self::connect`] makes, and no others.
pub(crate) struct Listener<'a> {
    id: CmId<'a>,
    endpoint: Endpoint<'a>,
    link: Link,
}

impl<'a> Listener<'a> {
    /// Starts to listen.
    pub(crate) fn new(endpoint: Endpoint<'a>, link: Link) -> Result<Self> {
        let id = CmId::bound(&endpoint, link.tcp_port)?;
        // SAFETY: The identifier is valid and bound.
        to_result(unsafe { c::rdma_listen(id.raw.0, 1024) })?;
        Ok(Self { id, endpoint, link })
    }

    /// Makes a connection. `go_on` is called while waiting, and ends the attempt if it fails.
    pub(crate) fn connect(
        &self,
        spec: &QpSpec<'a>,
        go_on: &dyn Fn() -> Result,
    ) -> Result<Connection<'a>> {
        let mut client = self.resolve(go_on)?;
        client.create_qp(spec)?;

        let (token, inbox) = (sys::random(), Inbox::new()?);
        let expected = &self.id.inbox.expected;
        expected.lock().push((token, inbox.clone()), GFP_KERNEL)?;
        let mut param = c::rdma_conn_param {
            private_data: (&raw const token).cast(),
            private_data_len: size_of_val(&token) as u8,
            ..self.param()
        };
        // SAFETY: The identifier has a route and a QP, and the private data is copied at once.
        let requested = to_result(unsafe { c::rdma_connect(client.raw.0, &mut param) });
        let requested = requested.and_then(|()| {
            wait(&inbox, c::RDMA_CM_EVENT_CONNECT_REQUEST, &|| {
                client.inbox.wait(c::RDMA_CM_EVENT_ESTABLISHED, 0)?;
                go_on()
            })
        });
        // After this no request can arrive, so one that came at the last moment is not lost.
        expected.lock().retain(|(it, _)| *it != token);
        let server = CmId::requested(&self.endpoint, inbox);
        let mut server = requested.and(server.ok_or(ECONNABORTED))?;

        self.set_ack_timeout(&server)?;
        server.create_qp(spec)?;
        // SAFETY: The identifier came with a request, and has a QP.
        to_result(unsafe { c::rdma_accept(server.raw.0, &mut self.param()) })?;
        wait(&client.inbox, c::RDMA_CM_EVENT_ESTABLISHED, go_on)?;
        wait(&server.inbox, c::RDMA_CM_EVENT_ESTABLISHED, go_on)?;
        Ok(Connection { client, server })
    }

    /// Returns an identifier with a route to this listener.
    fn resolve(&self, go_on: &dyn Fn() -> Result) -> Result<CmId<'a>> {
        let id = CmId::new(&self.endpoint)?;
        // SAFETY: The identifier is valid.
        unsafe { c::rdma_set_service_type(id.raw.0, self.link.tos.into()) };
        self.set_ack_timeout(&id)?;

        let mut from = self.endpoint.socket_address(0);
        let mut to = self.endpoint.socket_address(self.id.tcp_port());
        // SAFETY: The identifier is valid, and the addresses are copied at once.
        to_result(unsafe {
            c::rdma_resolve_addr(id.raw.0, from.as_ptr(), to.as_ptr(), RESOLVE_MS)
        })?;
        wait(&id.inbox, c::RDMA_CM_EVENT_ADDR_RESOLVED, go_on)?;
        // SAFETY: The identifier is valid.
        to_result(unsafe { c::rdma_resolve_route(id.raw.0, RESOLVE_MS) })?;
        wait(&id.inbox, c::RDMA_CM_EVENT_ROUTE_RESOLVED, go_on)?;
        Ok(id)
    }

    fn set_ack_timeout(&self, id: &CmId<'_>) -> Result {
        self.link.ack_timeout.map_or(Ok(()), |timeout| {
            // SAFETY: The identifier is valid.
            to_result(unsafe { c::rdma_set_ack_timeout(id.raw.0, timeout) })
        })
    }

    fn param(&self) -> c::rdma_conn_param {
        c::rdma_conn_param {
            responder_resources: 1,
            initiator_depth: 1,
            retry_count: self.link.retry,
            rnr_retry_count: self.link.retry,
            ..Default::default()
        }
    }
}

fn wait(inbox: &Inbox, event: c::rdma_cm_event_type, go_on: &dyn Fn() -> Result) -> Result {
    let deadline = sys::now() + STEP;
    while !inbox.wait(event, 100)? {
        go_on()?;
        if sys::now() > deadline {
            return Err(ETIMEDOUT);
        }
    }
    Ok(())
}

/// Both ends of an established connection.
pub(crate) struct Connection<'a> {
    client: CmId<'a>,
    server: CmId<'a>,
}

impl Drop for Connection<'_> {
    /// Disconnects in the orderly way. If a step fails, destroying the ends does the rest.
    fn drop(&mut self) {
        // SAFETY: The identifier is valid, and rdma_cm checks its state.
        let disconnect = |id: &CmId<'_>| unsafe { c::rdma_disconnect(id.raw.0) };
        let await_end = |id: &CmId<'_>| id.inbox.wait(c::RDMA_CM_EVENT_DISCONNECTED, DISCONNECT_MS);
        if disconnect(&self.client) == 0 && await_end(&self.server) == Ok(true) {
            disconnect(&self.server);
            let _ = await_end(&self.client);
        }
    }
}
