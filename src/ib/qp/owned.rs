// SPDX-License-Identifier: GPL-2.0

//! A QP that was created directly, or by rdma_cm.

use super::Qp;
use crate::ib::cm::CmId;
use kernel::prelude::*;

/// A QP, with its rdma_cm identifier if it has one.
pub(crate) enum OwnedQp<'a> {
    /// It is connected by `ib_modify_qp`.
    Plain(KBox<Qp<'a>>),
    /// It is connected by rdma_cm.
    Cm(CmId<'a>),
}

impl<'a> OwnedQp<'a> {
    /// Returns the QP.
    pub(crate) fn qp(&self) -> Result<&Qp<'a>> {
        match self {
            Self::Plain(qp) => Ok(qp),
            Self::Cm(id) => id.qp(),
        }
    }

    /// Returns its number, or 0 if there is no QP.
    pub(crate) fn number(&self) -> u32 {
        self.qp().map_or(0, Qp::number)
    }
}
