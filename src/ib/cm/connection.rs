// SPDX-License-Identifier: GPL-2.0

//! Connections from a port to itself.

use super::{
    endpoint::Endpoint,
    events::CmEvents,
    id::{wait, CmId},
};
use crate::{
    ib::{types::ConnParams, QpSpec},
    sys::{self, c, compat::ECONNABORTED},
};
use kernel::{error::to_result, prelude::*};

/// How long to wait for the other end to acknowledge a disconnect.
const DISCONNECT_MS: u32 = 1000;

/// Accepts the connections that [`Self::connect`] makes, and no others.
pub(crate) struct Listener<'a> {
    id: CmId<'a>,
    endpoint: Endpoint<'a>,
    conn_params: ConnParams,
}

impl<'a> Listener<'a> {
    /// Starts to listen.
    pub(crate) fn new(endpoint: Endpoint<'a>, conn_params: ConnParams) -> Result<Self> {
        let id = CmId::bound(&endpoint, conn_params.tcp_port)?;
        // SAFETY: The identifier is valid and bound.
        to_result(unsafe { c::rdma_listen(id.raw.0, 1024) })?;
        Ok(Self {
            id,
            endpoint,
            conn_params,
        })
    }

    /// Returns how it makes connections.
    pub(crate) fn conn_params(&self) -> &ConnParams {
        &self.conn_params
    }

    /// Makes a connection. `check_stop` is called while waiting, and ends the attempt if it fails.
    pub(crate) fn connect(
        &self,
        spec: &QpSpec<'a>,
        check_stop: &dyn Fn() -> Result,
    ) -> Result<Connection<'a>> {
        self.connect_unlike(spec, spec, check_stop)
    }

    /// Like [`Self::connect`], with a QP of its own sort at each end.
    pub(crate) fn connect_unlike(
        &self,
        client_spec: &QpSpec<'a>,
        server_spec: &QpSpec<'a>,
        check_stop: &dyn Fn() -> Result,
    ) -> Result<Connection<'a>> {
        let to = (self.endpoint.ip(), self.id.tcp_port());
        let mut client = CmId::resolve(&self.endpoint, to, &self.conn_params, check_stop)?;
        client.create_qp(client_spec)?;

        let (token, inbox) = (sys::random(), CmEvents::new()?);
        let mail = &self.id.inbox.mail;
        mail.lock()
            .expected
            .push((token, inbox.clone()), GFP_KERNEL)?;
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
                check_stop()
            })
        });
        // After this no request can arrive, so one that came at the last moment is not lost.
        mail.lock().expected.retain(|(it, _)| *it != token);
        let server = CmId::requested(&self.endpoint, inbox);
        let mut server = requested.and(server.ok_or(ECONNABORTED))?;

        server.set_ack_timeout(&self.conn_params)?;
        server.create_qp(server_spec)?;
        server.accept_with(self.param())?;
        wait(&client.inbox, c::RDMA_CM_EVENT_ESTABLISHED, check_stop)?;
        wait(&server.inbox, c::RDMA_CM_EVENT_ESTABLISHED, check_stop)?;
        Ok(Connection { client, server })
    }

    fn param(&self) -> c::rdma_conn_param {
        c::rdma_conn_param {
            responder_resources: 1,
            initiator_depth: 1,
            retry_count: self.conn_params.retry,
            rnr_retry_count: self.conn_params.retry,
            ..Default::default()
        }
    }
}

/// Both ends of an established connection.
pub(crate) struct Connection<'a> {
    /// The end that connected.
    pub(crate) client: CmId<'a>,
    /// The end that accepted.
    pub(crate) server: CmId<'a>,
}

impl Drop for Connection<'_> {
    /// Disconnects in the orderly way. If a step fails, destroying the ends does the rest.
    fn drop(&mut self) {
        let await_end = |id: &CmId<'_>| id.inbox.wait(c::RDMA_CM_EVENT_DISCONNECTED, DISCONNECT_MS);
        if self.client.disconnect().is_ok() && await_end(&self.server) == Ok(true) {
            let _ = self.server.disconnect();
            let _ = await_end(&self.client);
        }
    }
}
