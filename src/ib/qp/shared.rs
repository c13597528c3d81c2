// SPDX-License-Identifier: GPL-2.0

//! A connected QP that several threads use at once.

use super::{modify::ConnectAttrs, owned::OwnedQp, post::WorkRequest};
use crate::ib::types::QpState;
use kernel::prelude::*;

/// A QP, with its rdma_cm identifier if it has one.
///
/// It has only the verbs that a consumer may call without a lock of its own.
pub(crate) struct SharedQp<'a>(OwnedQp<'a>);

// SAFETY: A `Qp` is not `Sync` only because a modify can replace its GID references. The only
// modify that `&self` allows, here or through rdma_cm, sets nothing but the state.
unsafe impl Sync for SharedQp<'_> {}

impl<'a> From<OwnedQp<'a>> for SharedQp<'a> {
    fn from(qp: OwnedQp<'a>) -> Self {
        Self(qp)
    }
}

impl SharedQp<'_> {
    fn enter(&self, state: QpState) -> Result {
        let qp = self.0.qp()?;
        qp.modify(QpState::Rts, state, &ConnectAttrs::to(qp, None))
    }

    /// Posts one request.
    pub(crate) fn post(&self, request: &WorkRequest<'_>) -> Result {
        self.0.qp()?.post(request)
    }

    /// Asks the driver for the state.
    pub(crate) fn state(&self) -> Result<QpState> {
        self.0.qp()?.query().map(|queried| queried.state)
    }

    /// Moves it to the error state.
    pub(crate) fn flush(&self) -> Result {
        self.enter(QpState::Error)
    }

    /// Calls `rdma_disconnect`. Fails with `ENOTSUPP` if rdma_cm did not connect it.
    pub(crate) fn disconnect(&self) -> Result {
        match &self.0 {
            OwnedQp::Plain(_) => Err(ENOTSUPP),
            OwnedQp::Cm(id) => id.disconnect(),
        }
    }

    /// Moves it to the reset state, unless rdma_cm has charge of its state.
    pub(crate) fn reset(&mut self) -> Result {
        match self.0 {
            OwnedQp::Plain(_) => self.enter(QpState::Reset),
            OwnedQp::Cm(_) => Ok(()),
        }
    }
}
