// SPDX-License-Identifier: GPL-2.0

//! Chooses how the cases connect two QPs of a port, by what its transport allows.

use super::{
    contract::End,
    keys::Check,
    traffic::{find_path, listen},
};
pub(super) use crate::cmd::qp_pair::Qps;
use crate::{
    cmd::qp_pair::Route,
    ib::{cm::Listener, types::ConnParams, AhAttr, Qp, QpSpec, Transport},
    run::Job,
    sys::SECOND,
};
use kernel::prelude::*;

/// How long a completion or an event may take, at the least.
const MIN_TIMEOUT: u64 = 5 * SECOND;

impl<'a> Qps<'a> {
    pub(super) fn get(&self, end: End) -> Result<&Qp<'a>> {
        let [a, b] = self.ends()?;
        Ok(match end {
            End::A => a,
            End::B => b,
        })
    }
}

/// How the QPs of a case are connected: by modifying them, or else through rdma_cm.
pub(super) struct Connector<'a> {
    route: Route<'a>,
    /// How long a completion or an event may take. This outlasts the retries of a QP.
    pub(super) timeout: u64,
}

impl<'a> Connector<'a> {
    /// Records why not, if the port cannot send to itself.
    #[inline(never)]
    pub(super) fn new(job: &'a Job, check: &Check) -> Result<Option<KBox<Self>>> {
        let port = job.port()?;
        let mut timeout = MIN_TIMEOUT;
        // An iWARP QP can be connected only through rdma_cm.
        let route = if port.transport() == Transport::Iwarp {
            listen(job, check)?.map(Route::Cm)
        } else {
            let uses_kernel_timer = port.device().properties().uses_kernel_timer;
            let retry_policy = ConnParams::DEFAULT.retry_policy_without_cm(uses_kernel_timer);
            timeout = timeout.max(retry_policy.max_nanos() + SECOND);
            find_path(job, check)?.map(Route::Modify)
        };
        let connector = route.map(|route| KBox::new(Self { route, timeout }, GFP_KERNEL));
        Ok(connector.transpose()?)
    }

    /// Returns the path from the port to itself. iWARP has none.
    pub(super) fn path(&self) -> Option<&AhAttr> {
        match &self.route {
            Route::Modify(path) => Some(path),
            Route::Cm(_) => None,
        }
    }

    /// Returns the listener, if QPs are connected through rdma_cm.
    pub(super) fn listener(&self) -> Option<&Listener<'a>> {
        match &self.route {
            Route::Modify(_) => None,
            Route::Cm(listener) => Some(listener),
        }
    }

    /// Creates two QPs and connects them. `check_stop` is called while that is waited for.
    pub(super) fn connect(
        &self,
        specs: &[QpSpec<'a>; 2],
        check_stop: &dyn Fn() -> Result,
    ) -> Result<KBox<Qps<'a>>> {
        self.route.connect(specs, &|_| (), check_stop)
    }
}
