// SPDX-License-Identifier: GPL-2.0

//! The active side of a connection, to any listener or to one on the same port.

use super::{listener::Token, CmId, Endpoint, Listener};
use crate::{
    ib::{types::ConnParams, QpSpec, Transport},
    sys::{c, compat::ECONNREFUSED},
};
use core::{mem::ManuallyDrop, net::SocketAddr, ptr};
use kernel::prelude::*;

/// How long to wait for the other end to acknowledge a disconnect.
const DISCONNECT_MS: u32 = 1000;
/// The same if the disconnect may have been lost on purpose.
const LOSSY_DISCONNECT_MS: u32 = 100;

/// A listener's reply to [`connect`].
pub(crate) enum ConnectReply<'a> {
    /// The connection is established.
    Accepted(CmId<'a>),
    /// The request was rejected, with this private data.
    Rejected(KVec<u8>),
}

/// Connects a new QP to the listener at `to`, with up to 56 bytes of private data.
///
/// Post receives only once this has returned, since a rejection would flush them into the CQ. The
/// server must therefore not send first. An error from `check_stop` ends the attempt.
pub(crate) fn connect<'a>(
    endpoint: &Endpoint<'a>,
    to: SocketAddr,
    conn_params: &ConnParams,
    spec: &QpSpec<'a>,
    data: &[u8],
    check_stop: &dyn Fn() -> Result,
) -> Result<ConnectReply<'a>> {
    let id = CmId::client(endpoint, to, conn_params, spec, check_stop)?;
    // iWARP cannot cancel a request. A destroy would block until the driver gave up on it, and be
    // reported as a stall.
    let can_cancel = endpoint.port().transport() != Transport::Iwarp;
    let check_stop = || check_stop().or_else(|error| if can_cancel { Err(error) } else { Ok(()) });
    let established = id
        .send_request(id.conn_param(conn_params), data)
        .and_then(|()| id.wait_established(&check_stop));
    match established {
        Ok(()) => Ok(ConnectReply::Accepted(id)),
        Err(ECONNREFUSED) => {
            let data = core::mem::take(&mut id.events.state.lock().reject_data);
            Ok(ConnectReply::Rejected(data))
        }
        Err(error) => Err(error),
    }
}

/// Both ends of an established connection from a port to itself.
pub(crate) struct Connection<'a> {
    /// The end that connected.
    pub(crate) client: CmId<'a>,
    /// The end that accepted.
    pub(crate) server: CmId<'a>,
}

impl<'a> Listener<'a> {
    /// Connects two new QPs of the listener's port. An error from `check_stop` ends the attempt.
    ///
    /// Many threads can call this at once, on a listener that is closed.
    pub(crate) fn connect_pair(
        &self,
        client_spec: &QpSpec<'a>,
        server_spec: &QpSpec<'a>,
        check_stop: &dyn Fn() -> Result,
    ) -> Result<Connection<'a>> {
        let client = self.new_client(client_spec, check_stop)?;
        let param = client.conn_param(self.conn_params());
        let request = self.request_from(&client, param, &mut Token::default(), check_stop)?;
        let server = request.accept(server_spec, &mut |_| Ok(()))?;
        client.wait_established(check_stop)?;
        server.wait_established(check_stop)?;
        Ok(Connection { client, server })
    }
}

impl<'a> Connection<'a> {
    /// Returns the client and the server, which are then destroyed without a disconnect.
    pub(crate) fn into_ends(self) -> [CmId<'a>; 2] {
        let connection = ManuallyDrop::new(self);
        // SAFETY: Each field is read once, and `connection` is neither used nor dropped afterwards.
        unsafe { [ptr::read(&connection.client), ptr::read(&connection.server)] }
    }
}

impl Drop for Connection<'_> {
    /// Disconnects each end in turn. If a step fails, destroying the ends does the rest.
    fn drop(&mut self) {
        let millis = if self.client.port.device().loses_packets() {
            LOSSY_DISCONNECT_MS
        } else {
            DISCONNECT_MS
        };
        let wait = |id: &CmId<'_>| id.events.poll(c::RDMA_CM_EVENT_DISCONNECTED, millis);
        if self.client.disconnect().is_ok() && wait(&self.server) == Ok(true) {
            let _ = self.server.disconnect();
            let _ = wait(&self.client);
        }
    }
}
