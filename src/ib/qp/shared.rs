// SPDX-License-Identifier: GPL-2.0

//! A connected QP that several threads use at once.

use super::{modify::ConnectAttrs, post::WorkRequest, Qp};
use crate::ib::{cm::CmId, types::QpState};
use kernel::prelude::*;

/// A QP, with its rdma_cm identifier if it has one.
///
/// It has only the verbs that a consumer may call without a lock of its own.
pub(crate) struct SharedQp<'a>(Owner<'a>);

enum Owner<'a> {
    Plain(Qp<'a>),
    Cm(CmId<'a>),
}

// SAFETY: A `Qp` is not `Sync` only because a modify can replace its GID references. The only
// modify that `&self` allows, here or through rdma_cm, sets nothing but the state.
unsafe impl Sync for SharedQp<'_> {}

impl<'a> From<Qp<'a>> for SharedQp<'a> {
    fn from(qp: Qp<'a>) -> Self {
        Self(Owner::Plain(qp))
    }
}

impl<'a> From<CmId<'a>> for SharedQp<'a> {
    fn from(id: CmId<'a>) -> Self {
        Self(Owner::Cm(id))
    }
}

impl<'a> SharedQp<'a> {
    fn qp(&self) -> Result<&Qp<'a>> {
        match &self.0 {
            Owner::Plain(qp) => Ok(qp),
            Owner::Cm(id) => id.qp(),
        }
    }

    fn enter(&self, state: QpState) -> Result {
        let qp = self.qp()?;
        qp.modify(QpState::Rts, state, &ConnectAttrs::to(qp, None))
    }

    /// Posts one request.
    pub(crate) fn post(&self, request: &WorkRequest<'_>) -> Result {
        self.qp()?.post(request)
    }

    /// Asks the driver for the state.
    pub(crate) fn state(&self) -> Result<QpState> {
        self.qp()?.query().map(|queried| queried.state)
    }

    /// Moves it to the error state.
    pub(crate) fn flush(&self) -> Result {
        self.enter(QpState::Error)
    }

    /// Calls `rdma_disconnect`. Fails with `ENOTSUPP` if rdma_cm did not connect it.
    pub(crate) fn disconnect(&self) -> Result {
        match &self.0 {
            Owner::Plain(_) => Err(ENOTSUPP),
            Owner::Cm(id) => id.disconnect(),
        }
    }

    /// Moves it to the reset state, unless rdma_cm has charge of its state.
    pub(crate) fn reset(&mut self) -> Result {
        match self.0 {
            Owner::Plain(_) => self.enter(QpState::Reset),
            Owner::Cm(_) => Ok(()),
        }
    }
}
