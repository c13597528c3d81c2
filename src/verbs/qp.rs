// SPDX-License-Identifier: GPL-2.0

//! Queue pairs.

use super::{handlers, Buffer, Cq, Handle, Path, Pd, Port, Srq, OWNER};
use crate::{
    shape::{QpState, QpType, Queues},
    sys::c,
    text::Named,
};
use core::ptr::null_mut;
use kernel::{error::to_result, prelude::*};

/// What a QP is made from.
#[derive(Clone, Copy)]
pub(crate) struct QpSpec<'a> {
    /// Its port.
    pub(crate) port: Port<'a>,
    /// Its protection domain.
    pub(crate) pd: &'a Pd<'a>,
    /// The CQ of its send queue, and by default of its receive queue.
    pub(crate) cq: &'a Cq<'a>,
    /// Another CQ for its receive queue.
    pub(crate) recv_cq: Option<&'a Cq<'a>>,
    /// The SRQ that takes the place of its receive queue.
    pub(crate) srq: Option<&'a Srq<'a>>,
    /// The memory that its requests may use.
    pub(crate) buffer: Option<&'a Buffer<'a>>,
    /// Its service.
    pub(crate) service: QpType,
    /// Its sizes.
    pub(crate) queues: Queues,
}

impl<'a> QpSpec<'a> {
    /// Describes an RC QP with one CQ, no SRQ and no buffer.
    pub(crate) fn new(port: Port<'a>, pd: &'a Pd<'a>, cq: &'a Cq<'a>, queues: Queues) -> Self {
        Self {
            port,
            pd,
            cq,
            recv_cq: None,
            srq: None,
            buffer: None,
            service: QpType::Rc,
            queues,
        }
    }

    /// Returns fresh attributes. A create overwrites the sizes with what it granted.
    pub(super) fn init_attr(&self) -> c::ib_qp_init_attr {
        c::ib_qp_init_attr {
            event_handler: Some(handlers::happened),
            send_cq: self.cq.raw.0,
            recv_cq: self.recv_cq.unwrap_or(self.cq).raw.0,
            srq: self.srq.map_or(null_mut(), |srq| srq.raw.0),
            cap: c::ib_qp_cap {
                max_send_wr: self.queues.send_wr,
                max_recv_wr: self.queues.recv_wr,
                max_send_sge: self.queues.send_sge,
                max_recv_sge: self.queues.recv_sge,
                max_inline_data: self.queues.inline,
                max_rdma_ctxs: self.queues.rdma_ctxs,
            },
            sq_sig_type: c::IB_SIGNAL_REQ_WR,
            qp_type: match self.service {
                QpType::Rc => c::IB_QPT_RC,
                QpType::Uc => c::IB_QPT_UC,
                QpType::Ud => c::IB_QPT_UD,
            },
            port_num: self.port.number(),
            ..Default::default()
        }
    }
}

/// A queue pair.
///
/// # Invariants
///
/// `raw` is a QP made from `spec` that this value owns.
pub(crate) struct Qp<'a> {
    raw: Handle<c::ib_qp>,
    spec: &'a QpSpec<'a>,
}

impl<'a> Qp<'a> {
    /// Creates a QP in the reset state.
    pub(crate) fn new(spec: &'a QpSpec<'a>) -> Result<Self> {
        Self::with_grant(spec).map(|(qp, _)| qp)
    }

    /// Like [`Self::new`], and also returns the sizes that were granted.
    pub(crate) fn with_grant(spec: &'a QpSpec<'a>) -> Result<(Self, Queues)> {
        let mut init = spec.init_attr();
        // SAFETY: All that `spec` names outlives the QP, and the name is static.
        let raw = unsafe { c::ib_create_qp_kernel(spec.pd.raw.0, &mut init, OWNER.as_char_ptr()) };
        let raw = Handle::new(raw)?;
        let granted = Queues {
            send_wr: init.cap.max_send_wr,
            recv_wr: init.cap.max_recv_wr,
            send_sge: init.cap.max_send_sge,
            recv_sge: init.cap.max_recv_sge,
            inline: init.cap.max_inline_data,
            rdma_ctxs: init.cap.max_rdma_ctxs,
        };
        // INVARIANT: Just created.
        Ok((Self { raw, spec }, granted))
    }

    /// Returns the QP number.
    pub(crate) fn number(&self) -> u32 {
        // SAFETY: The QP is valid by the invariant, and its number is constant.
        unsafe { (*self.raw.0).qp_num }
    }

    /// Takes a new QP through each state up to `last`, connected to itself by `path`.
    pub(crate) fn advance(&mut self, last: QpState, path: &Path) -> Result {
        let mut states = QpState::ALL.iter().skip(1).take_while(|&&it| it <= last);
        states.try_for_each(|&state| self.enter(state, path))
    }

    /// Moves to `state` with just the attributes that the specification requires.
    fn enter(&mut self, state: QpState, path: &Path) -> Result {
        use QpType::{Rc, Uc, Ud};
        const BIND: u32 = c::IB_QP_PKEY_INDEX | c::IB_QP_PORT;
        const CONNECT: u32 = c::IB_QP_AV | c::IB_QP_PATH_MTU | c::IB_QP_DEST_QPN | c::IB_QP_RQ_PSN;
        const RESPOND: u32 = c::IB_QP_MAX_DEST_RD_ATOMIC | c::IB_QP_MIN_RNR_TIMER;
        const REQUEST: u32 =
            c::IB_QP_TIMEOUT | c::IB_QP_RETRY_CNT | c::IB_QP_RNR_RETRY | c::IB_QP_MAX_QP_RD_ATOMIC;

        let (qp_state, required) = match (state, self.spec.service) {
            (QpState::Reset, _) => (c::IB_QPS_RESET, 0),
            (QpState::Init, Rc | Uc) => (c::IB_QPS_INIT, BIND | c::IB_QP_ACCESS_FLAGS),
            (QpState::Init, Ud) => (c::IB_QPS_INIT, BIND | c::IB_QP_QKEY),
            (QpState::Rtr, Rc) => (c::IB_QPS_RTR, CONNECT | RESPOND),
            (QpState::Rtr, Uc) => (c::IB_QPS_RTR, CONNECT),
            (QpState::Rtr, Ud) => (c::IB_QPS_RTR, 0),
            (QpState::Rts, Rc) => (c::IB_QPS_RTS, c::IB_QP_SQ_PSN | REQUEST),
            (QpState::Rts, Uc | Ud) => (c::IB_QPS_RTS, c::IB_QP_SQ_PSN),
            (QpState::Error, _) => (c::IB_QPS_ERR, 0),
        };
        let attrs = self.spec.pd.device.attrs();
        let mut attr = c::ib_qp_attr {
            qp_state,
            port_num: self.spec.port.number(),
            qkey: 1,
            ah_attr: path.attr,
            path_mtu: path.mtu,
            dest_qp_num: self.number(),
            max_dest_rd_atomic: u8::from(attrs.max_qp_rd_atom > 0),
            max_rd_atomic: u8::from(attrs.max_qp_init_rd_atom > 0),
            min_rnr_timer: 12,
            timeout: 14,
            retry_cnt: 6,
            rnr_retry: 6,
            ..Default::default()
        };
        let mask = (c::IB_QP_STATE | required) as c_int;
        // SAFETY: The QP is valid by the invariant, and the attributes point to nothing.
        to_result(unsafe { c::ib_modify_qp(self.raw.0, &mut attr, mask) })
    }
}

impl Drop for Qp<'_> {
    fn drop(&mut self) {
        // SAFETY: By the invariant we own the QP.
        let result = unsafe { c::ib_destroy_qp_user(self.raw.0, null_mut()) };
        self.spec.pd.device.destroyed(result);
    }
}
