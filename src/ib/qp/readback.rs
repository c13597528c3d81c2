// SPDX-License-Identifier: GPL-2.0

//! Compares the attributes that a query gives with those that were set.

use super::{modify::ConnectAttrs, Qp};
use crate::{
    ib::{types::QpState, Transport},
    sys::c,
};
use kernel::{error::to_result, prelude::*};

impl Qp<'_> {
    /// For a QP that `attrs` have taken to RTS and that has sent nothing, returns the name of the
    /// first attribute that `ib_query_qp` gives wrongly.
    #[inline(never)]
    pub(crate) fn wrong_attribute(&self, attrs: &ConnectAttrs<'_>) -> Result<Option<&'static str>> {
        const REMOTE: c_int = (c::IB_ACCESS_REMOTE_READ | c::IB_ACCESS_REMOTE_WRITE) as c_int;
        let steps = [QpState::Init, QpState::Rtr, QpState::Rts];
        let mask = steps
            .iter()
            .fold(0, |mask, &to| mask | self.mask(QpState::Reset, to));
        let set = KBox::new(self.raw_attr(QpState::Rtr, QpState::Rts, attrs), GFP_KERNEL)?;
        let mut got = KBox::new(c::ib_qp_attr::default(), GFP_KERNEL)?;
        let mut init = c::ib_qp_init_attr::default();
        // SAFETY: The QP is valid by the invariant, and both structures may be written.
        to_result(unsafe {
            c::ib_query_qp(self.raw.as_ptr(), &mut *got, mask as c_int, &mut init)
        })?;

        let is_destination_same = if self.port.transport() == Transport::Roce {
            // SAFETY: Any bytes are a GID.
            unsafe { got.ah_attr.grh.dgid.raw == set.ah_attr.grh.dgid.raw }
        } else {
            // SAFETY: Both are valid, and a type that is not set reads as LID 0.
            unsafe {
                c::rdmastress_ah_get_dlid(&got.ah_attr) == c::rdmastress_ah_get_dlid(&set.ah_attr)
            }
        };
        // A device may round the timeout and the numbers of READs up.
        let attributes = [
            (
                c::IB_QP_ACCESS_FLAGS,
                (got.qp_access_flags ^ set.qp_access_flags) & REMOTE == 0,
            ),
            (c::IB_QP_PKEY_INDEX, got.pkey_index == set.pkey_index),
            (c::IB_QP_PORT, got.port_num == set.port_num),
            (c::IB_QP_QKEY, got.qkey == set.qkey),
            (c::IB_QP_AV, is_destination_same),
            (c::IB_QP_PATH_MTU, got.path_mtu == set.path_mtu),
            (c::IB_QP_TIMEOUT, (set.timeout..32).contains(&got.timeout)),
            (c::IB_QP_RETRY_CNT, got.retry_cnt == set.retry_cnt),
            (c::IB_QP_RNR_RETRY, got.rnr_retry == set.rnr_retry),
            (c::IB_QP_RQ_PSN, got.rq_psn == set.rq_psn),
            (
                c::IB_QP_MAX_QP_RD_ATOMIC,
                got.max_rd_atomic >= set.max_rd_atomic,
            ),
            (
                c::IB_QP_MIN_RNR_TIMER,
                got.min_rnr_timer == set.min_rnr_timer,
            ),
            (c::IB_QP_SQ_PSN, got.sq_psn == set.sq_psn),
            (
                c::IB_QP_MAX_DEST_RD_ATOMIC,
                got.max_dest_rd_atomic >= set.max_dest_rd_atomic,
            ),
            (c::IB_QP_DEST_QPN, got.dest_qp_num == set.dest_qp_num),
        ];
        let wrong = attributes
            .iter()
            .find(|(bit, is_right)| mask & bit != 0 && !is_right);
        Ok(wrong.and_then(|(bit, _)| Self::ATTRIBUTES.get(bit.trailing_zeros() as usize).copied()))
    }
}
