// SPDX-License-Identifier: GPL-2.0

//! Connects two QPs of a port to each other, in the way that its transport allows.

use super::{
    contract::End,
    keys::Check,
    traffic::{find_path, listen},
};
use crate::{
    ib::{
        cm::{Connection, Listener},
        types::{ConnParams, QpCap, QpState},
        AhAttr, ConnectAttrs, Qp, QpSpec, SharedQp, Transport,
    },
    run::Job,
    sys::SECOND,
};
use kernel::{prelude::*, sync::Arc};

/// How long a completion or an event may take, at the least.
const MIN_TIMEOUT: u64 = 5 * SECOND;

/// The two QPs, created directly or by rdma_cm.
pub(super) enum Qps<'a> {
    Plain { b: Qp<'a>, a: Qp<'a> },
    Cm(Connection<'a>),
}

impl<'a> Qps<'a> {
    pub(super) fn get(&self, end: End) -> Result<&Qp<'a>> {
        match (self, end) {
            (Self::Plain { a, .. }, End::A) => Ok(a),
            (Self::Plain { b, .. }, End::B) => Ok(b),
            (Self::Cm(connection), End::A) => connection.client.qp(),
            (Self::Cm(connection), End::B) => connection.server.qp(),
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
        for (end, peer) in [(End::B, End::A), (End::A, End::B)] {
            let mut attrs = ConnectAttrs::to(self.get(peer)?, Some(path));
            alter(&mut attrs);
            self.get(end)?.advance(QpState::Rts, &attrs)?;
        }
        Ok(())
    }

    /// Returns A and B, for several threads.
    #[inline(never)]
    pub(super) fn share(qps: KBox<Self>) -> Result<[Arc<SharedQp<'a>>; 2]> {
        let [a, b] = match KBox::into_inner(qps) {
            Self::Plain { a, b } => [a, b].map(SharedQp::from),
            Self::Cm(connection) => connection.into_ends().map(SharedQp::from),
        };
        Ok([Arc::new(a, GFP_KERNEL)?, Arc::new(b, GFP_KERNEL)?])
    }
}

/// How the QPs of a case are connected: by modifying them, or else through rdma_cm.
pub(super) struct Connector<'a> {
    path: Option<KBox<AhAttr>>,
    listener: Option<KBox<Listener<'a>>>,
    /// How long a completion or an event may take. This outlasts the retries of a QP.
    pub(super) timeout: u64,
}

impl<'a> Connector<'a> {
    /// Records why not, if the port cannot send to itself.
    #[inline(never)]
    pub(super) fn new(job: &'a Job, check: &Check) -> Result<Option<KBox<Self>>> {
        let port = job.port()?;
        let mut connector = Self {
            path: None,
            listener: None,
            timeout: MIN_TIMEOUT,
        };
        // An iWARP QP can be connected only through rdma_cm.
        if port.transport() == Transport::Iwarp {
            connector.listener = listen(job, check)?;
        } else {
            connector.path = find_path(job, check)?;
            let uses_kernel_timer = port.device().properties().uses_kernel_timer;
            let retry_policy = ConnParams::DEFAULT.retry_policy_without_cm(uses_kernel_timer);
            connector.timeout = MIN_TIMEOUT.max(retry_policy.max_nanos() + SECOND);
        }
        if connector.listener.is_none() && connector.path.is_none() {
            return Ok(None);
        }
        Ok(Some(KBox::new(connector, GFP_KERNEL)?))
    }

    /// Returns the path from the port to itself. iWARP has none.
    pub(super) fn path(&self) -> Option<&AhAttr> {
        self.path.as_deref()
    }

    /// Returns the listener, if QPs are connected through rdma_cm.
    pub(super) fn listener(&self) -> Option<&Listener<'a>> {
        self.listener.as_deref()
    }

    /// Creates two QPs and connects them. `check_stop` is called while that is waited for.
    pub(super) fn connect(
        &self,
        specs: &[QpSpec<'a>; 2],
        check_stop: &dyn Fn() -> Result,
    ) -> Result<KBox<Qps<'a>>> {
        if let Some(listener) = self.listener() {
            return Qps::connect(specs, listener, check_stop).map(|(qps, _)| qps);
        }
        let (qps, _) = Qps::create(specs)?;
        qps.advance(self.path().ok_or(EINVAL)?, &|_| ())?;
        Ok(qps)
    }
}
