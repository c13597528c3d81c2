// SPDX-License-Identifier: GPL-2.0

//! Connects two QPs of one port, by `ib_modify_qp` or through rdma_cm.

use super::{local_path, support};
use crate::{
    ib::{
        cm::{Connection, Listener},
        types::{path::PortAddress, ConnParams, QpCap, QpState, RetryPolicy},
        AhAttr, ConnectAttrs, OwnedQp, Port, Qp, QpSpec, SharedQp,
    },
    run::Job,
};
use kernel::{prelude::*, sync::Arc};

/// How a port reaches itself.
pub(super) enum Route<'a> {
    Modify(KBox<AhAttr>),
    Cm(KBox<Listener<'a>>),
}

impl<'a> Route<'a> {
    /// Returns the route that `params` ask for, or records why the port has none.
    #[inline(never)]
    pub(super) fn find(job: &'a Job, port: Port<'a>, params: &ConnParams) -> Result<Option<Self>> {
        if local_path::uses_cm(port, params) {
            return Self::listen(job, port, params);
        }
        let end = local_path::find(job, port, params, true)?;
        end.map(|end| path_to_itself(job, port, &end.address, params.tos).map(Self::Modify))
            .transpose()
    }

    #[inline(never)]
    fn listen(job: &'a Job, port: Port<'a>, params: &ConnParams) -> Result<Option<Self>> {
        let Some(endpoint) = support::endpoint(job, port, params.addr, None)? else {
            return Ok(None);
        };
        let listener = Listener::new(endpoint, *params)?;
        Ok(Some(Self::Cm(KBox::new(listener, GFP_KERNEL)?)))
    }

    /// Creates two QPs and connects them. `check_stop` is called while that is waited for.
    ///
    /// `alter` may change the attributes of each, unless rdma_cm sets them.
    pub(super) fn connect(
        &self,
        specs: &[QpSpec<'a>; 2],
        alter: &dyn Fn(&mut ConnectAttrs<'_>),
        check_stop: &dyn Fn() -> Result,
    ) -> Result<KBox<Qps<'a>>> {
        match self {
            Self::Cm(listener) => Qps::connect(specs, listener, check_stop).map(|(qps, _)| qps),
            Self::Modify(path) => {
                let (qps, _) = Qps::create(specs)?;
                qps.advance(path, alter)?;
                Ok(qps)
            }
        }
    }
}

/// Returns the path from `address` to itself, and reports it.
#[inline(never)]
pub(super) fn path_to_itself(
    job: &Job,
    port: Port<'_>,
    address: &PortAddress,
    tos: u8,
) -> Result<KBox<AhAttr>> {
    let path = AhAttr::between(port, address, address, tos)?;
    path.summary.report(&mut job.run.lock().facts)?;
    Ok(KBox::new(path, GFP_KERNEL)?)
}

/// The two QPs, created directly or by rdma_cm.
pub(super) enum Qps<'a> {
    Plain { b: Qp<'a>, a: Qp<'a> },
    Cm(Connection<'a>),
}

impl<'a> Qps<'a> {
    /// Returns A and B, which for rdma_cm are the client and the server.
    pub(super) fn ends(&self) -> Result<[&Qp<'a>; 2]> {
        match self {
            Self::Plain { a, b } => Ok([a, b]),
            Self::Cm(ends) => Ok([ends.client.qp()?, ends.server.qp()?]),
        }
    }

    /// Returns how A retransmits, if it was connected on `port` with `params`.
    pub(super) fn retry_policy(&self, port: Port<'_>, params: &ConnParams) -> RetryPolicy {
        match self {
            Self::Plain { .. } => {
                params.retry_policy_without_cm(port.device().properties().uses_kernel_timer)
            }
            Self::Cm(ends) => ends.client.retry_policy(params),
        }
    }

    /// Flushes what has not completed at either end. A verb may fail if an overrun has done that.
    #[inline(never)]
    pub(super) fn flush(&self) {
        match self {
            Self::Plain { a, b } => {
                for qp in [a, b] {
                    let _ = qp.modify(QpState::Rts, QpState::Error, &ConnectAttrs::to(qp, None));
                }
            }
            Self::Cm(ends) => {
                let _ = ends.client.disconnect();
                let _ = ends.server.disconnect();
            }
        }
    }

    /// Creates the QPs in the reset state. Also returns the sizes of A.
    #[inline(never)]
    pub(super) fn create([spec_a, spec_b]: &[QpSpec<'a>; 2]) -> Result<(KBox<Self>, QpCap)> {
        let (a, granted) = Qp::with_grant(spec_a)?;
        let b = Qp::new(spec_b)?;
        Ok((KBox::new(Self::Plain { b, a }, GFP_KERNEL)?, granted))
    }

    /// The same, connected through `listener`.
    #[inline(never)]
    pub(super) fn connect(
        [spec_a, spec_b]: &[QpSpec<'a>; 2],
        listener: &Listener<'a>,
        check_stop: &dyn Fn() -> Result,
    ) -> Result<(KBox<Self>, QpCap)> {
        Self::adopt(listener.connect_pair(spec_a, spec_b, check_stop)?)
    }

    /// This is a function of its own, since a connect is the deepest call of a trial.
    #[inline(never)]
    fn adopt(connection: Connection<'a>) -> Result<(KBox<Self>, QpCap)> {
        let a = connection.client.qp()?;
        let mut granted = a.query()?.queues;
        // A query may claim room for inline data that the create did not grant.
        if !a.takes_inline() {
            granted.inline = 0;
        }
        Ok((KBox::new(Self::Cm(connection), GFP_KERNEL)?, granted))
    }

    /// Takes QPs from the reset state to RTS, connected to each other by `path`.
    ///
    /// `alter` may change the attributes of each.
    #[inline(never)]
    pub(super) fn advance(&self, path: &AhAttr, alter: &dyn Fn(&mut ConnectAttrs<'_>)) -> Result {
        let [a, b] = self.ends()?;
        for (qp, peer) in [(b, a), (a, b)] {
            let mut attrs = ConnectAttrs::to(peer, Some(path));
            alter(&mut attrs);
            qp.advance(QpState::Rts, &attrs)?;
        }
        Ok(())
    }

    /// Returns A and B, for several threads.
    #[inline(never)]
    pub(super) fn share(qps: KBox<Self>) -> Result<[Arc<SharedQp<'a>>; 2]> {
        let [a, b] = match KBox::into_inner(qps) {
            Self::Plain { a, b } => [
                OwnedQp::Plain(KBox::new(a, GFP_KERNEL)?),
                OwnedQp::Plain(KBox::new(b, GFP_KERNEL)?),
            ],
            Self::Cm(connection) => connection.into_ends().map(OwnedQp::Cm),
        };
        Ok([
            Arc::new(a.into(), GFP_KERNEL)?,
            Arc::new(b.into(), GFP_KERNEL)?,
        ])
    }
}
