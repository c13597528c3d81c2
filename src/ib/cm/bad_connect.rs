// SPDX-License-Identifier: GPL-2.0

//! Connections that go wrong on purpose. Each is from a port to its own address.

use super::{CmId, Endpoint, Listener};
use crate::{
    ib::{
        types::{ConnParams, Expect},
        QpSpec, Transport,
    },
    sys::{c, compat::EOPNOTSUPP},
    util::text::named,
};
use kernel::prelude::*;

/// More private data than InfiniBand has room for.
static LONG_DATA: [u8; 255] = [0x5a; 255];

named! {
    /// What goes wrong with a connection.
    BadConnect {
        /// The listener is destroyed before the client connects.
        NoListener = "a connection to a port where nobody listens",
        /// The server rejects, with private data.
        Rejected = "a connection that is rejected",
        /// The server destroys its identifier without a reply.
        Dropped = "a connection whose request is destroyed",
        /// The server creates a QP, and then destroys its identifier without a reply.
        DroppedWithQp = "a connection whose request gets a QP and is destroyed",
        /// The request has too much private data for InfiniBand.
        LongRequest = "a request with 255 bytes of private data",
        /// The accept has too much private data for InfiniBand.
        LongAccept = "an accept with 255 bytes of private data",
        /// The client asks for more READs than most devices allow.
        ManyReadsInRequest = "a request for 255 outstanding READs",
        /// The server asks for more READs than most devices allow.
        ManyReadsInAccept = "an accept of 255 outstanding READs",
        /// The client is destroyed while its request waits for a reply.
        ClientCancels = "an accept after the client is destroyed",
        /// The client is destroyed once connected, without a disconnect.
        ClientDestroyed = "a connection whose client is destroyed",
        /// The server is destroyed once connected, without a disconnect.
        ServerDestroyed = "a connection whose server is destroyed",
        /// Nothing. This comes last, to show that the others have left the port usable.
        None = "a plain connection",
    }
}

impl BadConnect {
    /// Returns whether the connection must be made, must fail, or may do either.
    pub(crate) fn expect(self) -> Expect {
        match self {
            Self::NoListener | Self::Rejected | Self::Dropped | Self::DroppedWithQp => {
                Expect::Refuse
            }
            Self::ClientDestroyed | Self::ServerDestroyed | Self::None => Expect::Grant,
            _ => Expect::Either,
        }
    }

    /// Tries the connection.
    ///
    /// The outer result is that of the set-up. The inner one is what the surviving end saw, and is
    /// `ETIMEDOUT` if that end got no event.
    pub(crate) fn attempt<'a>(
        self,
        endpoint: &Endpoint<'a>,
        conn_params: &ConnParams,
        spec: &QpSpec<'a>,
        check_stop: &dyn Fn() -> Result,
    ) -> Result<Result> {
        // iWARP cannot cancel a request.
        if self == Self::ClientCancels && endpoint.port().transport() == Transport::Iwarp {
            return Err(EOPNOTSUPP);
        }
        let established = |id: &CmId<'_>| id.wait_established(check_stop);
        let listener = Listener::new(*endpoint, *conn_params)?;
        let client = listener.new_client(spec, check_stop)?;
        let mut param = client.conn_param(conn_params);
        match self {
            Self::NoListener => {
                drop(listener);
                let sent = client.send_request(param, &[]);
                return Ok(sent.and_then(|()| established(&client)));
            }
            Self::ManyReadsInRequest => ask_for_many_reads(&mut param),
            _ => (),
        }
        let mut data = LONG_DATA;
        let data_len = |is_long| if is_long { LONG_DATA.len() } else { 8 };
        let data = &mut data[..data_len(self == Self::LongRequest)];
        let request = match listener.request_from(&client, param, data, check_stop) {
            Ok(request) => request,
            Err(error) => return Ok(Err(error)),
        };
        if self == Self::Rejected {
            request.reject(b"no");
            return Ok(established(&client));
        }

        let mut server = request.id;
        if self != Self::Dropped {
            server.create_qp(spec)?;
        }
        let mut param = server.conn_param(&request.conn_params);
        if self == Self::ManyReadsInAccept {
            ask_for_many_reads(&mut param);
        }
        let data = &LONG_DATA[..data_len(self == Self::LongAccept)];
        let accept = |server: &CmId<'_>| server.send_accept(param, data);
        if self == Self::ClientCancels {
            drop(client);
            return Ok(accept(&server).and_then(|()| established(&server)));
        }
        if matches!(self, Self::Dropped | Self::DroppedWithQp) || accept(&server).is_err() {
            drop(server);
            return Ok(established(&client));
        }

        let connected = established(&client).and_then(|()| established(&server));
        let survivor = if self == Self::ServerDestroyed {
            drop(server);
            client
        } else {
            drop(client);
            server
        };
        // Any event that ends the connection will do.
        let ended = || (survivor.events).wait_for(c::RDMA_CM_EVENT_DISCONNECTED, check_stop);
        if connected.is_ok() && ended() == Err(ETIMEDOUT) {
            return Ok(Err(ETIMEDOUT));
        }
        Ok(connected)
    }
}

fn ask_for_many_reads(param: &mut c::rdma_conn_param) {
    param.responder_resources = u8::MAX;
    param.initiator_depth = u8::MAX;
}
