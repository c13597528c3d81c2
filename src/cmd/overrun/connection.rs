// SPDX-License-Identifier: GPL-2.0

//! Connects two QPs of one port, by `ib_modify_qp` or through rdma_cm.

use crate::{
    cmd::{local_path, support},
    ib::{
        cm::{self, Listener},
        types::{ConnParams, QpState, RetryPolicy},
        AhAttr, ConnectAttrs, Port, Qp, QpSpec,
    },
    run::Job,
    sys,
};
use kernel::prelude::*;

/// Makes the connections of a run.
pub(super) enum Connector<'a> {
    Modify(AhAttr, ConnParams),
    Cm(Listener<'a>),
}

/// Both ends of a connection.
pub(super) enum Connection<'a> {
    Modify([Qp<'a>; 2], RetryPolicy),
    Cm(cm::Connection<'a>, ConnParams),
}

impl<'a> Connector<'a> {
    /// Returns the connector for `port`, or records why the port cannot connect to itself.
    pub(super) fn new(
        job: &'a Job,
        port: Port<'a>,
        conn_params: &ConnParams,
    ) -> Result<Option<KBox<Self>>> {
        if local_path::uses_cm(port, conn_params) {
            Self::listen(job, port, conn_params)
        } else {
            Self::find_path(job, port, conn_params)
        }
    }

    #[inline(never)]
    fn listen(job: &'a Job, port: Port<'a>, params: &ConnParams) -> Result<Option<KBox<Self>>> {
        let Some(endpoint) = support::endpoint(job, port, params.addr, None)? else {
            return Ok(None);
        };
        let listener = Listener::new(endpoint, *params)?;
        Ok(Some(KBox::new(Self::Cm(listener), GFP_KERNEL)?))
    }

    #[inline(never)]
    fn find_path(job: &Job, port: Port<'_>, params: &ConnParams) -> Result<Option<KBox<Self>>> {
        let Some(end) = local_path::find(job, port, params, true)? else {
            return Ok(None);
        };
        let path = AhAttr::between(port, &end.address, &end.address, params.tos)?;
        path.summary.report(&mut job.run.lock().facts)?;
        Ok(Some(KBox::new(Self::Modify(path, *params), GFP_KERNEL)?))
    }

    /// Connects two new QPs. The result is boxed, since three can exist at once.
    pub(super) fn connect(
        &self,
        specs: &[QpSpec<'a>; 2],
        check_stop: &dyn Fn() -> Result,
    ) -> Result<KBox<Connection<'a>>> {
        match self {
            Self::Modify(path, conn_params) => connect_by_modify(specs, path, conn_params),
            Self::Cm(listener) => connect_by_cm(specs, listener, check_stop),
        }
    }
}

#[inline(never)]
fn connect_by_modify<'a>(
    [client_spec, server_spec]: &[QpSpec<'a>; 2],
    path: &AhAttr,
    conn_params: &ConnParams,
) -> Result<KBox<Connection<'a>>> {
    let client = Qp::new(client_spec)?;
    let server = Qp::new(server_spec)?;
    // Packets of an earlier connection between the same QP numbers must not fit this one.
    let psn = sys::random() as u32;
    for (qp, peer) in [(&server, &client), (&client, &server)] {
        let attrs = ConnectAttrs {
            psn,
            params: *conn_params,
            remote_access: false,
            ..ConnectAttrs::to(peer, Some(path))
        };
        qp.advance(QpState::Rts, &attrs)?;
    }
    let uses_kernel_timer = client_spec.port.device().properties().uses_kernel_timer;
    let retry_policy = conn_params.retry_policy_without_cm(uses_kernel_timer);
    let connection = Connection::Modify([client, server], retry_policy);
    Ok(KBox::new(connection, GFP_KERNEL)?)
}

#[inline(never)]
fn connect_by_cm<'a>(
    [client_spec, server_spec]: &[QpSpec<'a>; 2],
    listener: &Listener<'a>,
    check_stop: &dyn Fn() -> Result,
) -> Result<KBox<Connection<'a>>> {
    let slot = KBox::new_uninit(GFP_KERNEL)?;
    let ends = listener.connect_pair(client_spec, server_spec, check_stop)?;
    Ok(slot.write(Connection::Cm(ends, *listener.conn_params())))
}

impl<'a> Connection<'a> {
    /// Returns the QPs of the client and of the server.
    pub(super) fn qps(&self) -> Result<[&Qp<'a>; 2]> {
        match self {
            Self::Modify(qps, _) => Ok(qps.each_ref()),
            Self::Cm(ends, _) => Ok([ends.client.qp()?, ends.server.qp()?]),
        }
    }

    /// Returns how the client retransmits.
    pub(super) fn retry_policy(&self) -> RetryPolicy {
        match self {
            Self::Modify(_, retry_policy) => *retry_policy,
            Self::Cm(ends, conn_params) => ends.client.retry_policy(conn_params),
        }
    }

    /// Flushes what has not completed at either end. A verb may fail if an overrun has done that.
    #[inline(never)]
    pub(super) fn flush(&self) {
        match self {
            Self::Modify(qps, _) => {
                for qp in qps {
                    let _ = qp.modify(QpState::Rts, QpState::Error, &ConnectAttrs::to(qp, None));
                }
            }
            Self::Cm(ends, _) => {
                let _ = ends.client.disconnect();
                let _ = ends.server.disconnect();
            }
        }
    }
}
