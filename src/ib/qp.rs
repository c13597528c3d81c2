// SPDX-License-Identifier: GPL-2.0

//! Queue pairs.

pub(crate) mod post;
mod types;
pub(crate) mod view;

pub(super) use types::QpTypes;

use super::{
    handlers,
    types::{QpCap, QpState, QpType},
    AhAttr, Buffer, ConnectAttrs, Cq, Events, Handle, Pd, Port, QpView, Srq, Transport, OWNER,
};
use crate::sys::{c, compat::EOPNOTSUPP};
use core::ptr::null_mut;
use kernel::prelude::*;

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
    pub(crate) qp_type: QpType,
    /// Its sizes. Those for receives are ignored if there is an SRQ.
    pub(crate) queues: QpCap,
    /// Whether it signals every send.
    pub(crate) signal_all: bool,
}

impl<'a> QpSpec<'a> {
    /// Describes an RC QP with one CQ, no SRQ and no buffer.
    pub(crate) fn new(port: Port<'a>, pd: &'a Pd<'a>, cq: &'a Cq<'a>, queues: QpCap) -> Self {
        Self {
            port,
            pd,
            cq,
            recv_cq: None,
            srq: None,
            buffer: None,
            qp_type: QpType::Rc,
            queues,
            signal_all: false,
        }
    }

    /// Like [`Self::new`], with sizes that every driver grants.
    pub(crate) fn smallest(port: Port<'a>, pd: &'a Pd<'a>, cq: &'a Cq<'a>) -> Self {
        let queues = QpCap {
            send_wr: 1,
            recv_wr: 1,
            send_sge: 1,
            recv_sge: 1,
            ..QpCap::default()
        };
        Self::new(port, pd, cq, queues)
    }

    /// Returns fresh attributes. A create overwrites the sizes with what it granted.
    pub(super) fn init_attr(&self) -> c::ib_qp_init_attr {
        // A QP on an SRQ has no receive queue, and mlx4 refuses one that asks for it.
        let (max_recv_wr, max_recv_sge) = match self.srq {
            Some(_) => (0, 0),
            None => (self.queues.recv_wr, self.queues.recv_sge),
        };
        c::ib_qp_init_attr {
            event_handler: Some(handlers::happened),
            send_cq: self.cq.raw.0,
            recv_cq: self.recv_cq.unwrap_or(self.cq).raw.0,
            srq: self.srq.map_or(null_mut(), |srq| srq.raw.0),
            cap: c::ib_qp_cap {
                max_send_wr: self.queues.send_wr,
                max_recv_wr,
                max_send_sge: self.queues.send_sge,
                max_recv_sge,
                max_inline_data: self.queues.inline,
                max_rdma_ctxs: self.queues.rdma_ctxs,
            },
            sq_sig_type: if self.signal_all {
                c::IB_SIGNAL_ALL_WR
            } else {
                c::IB_SIGNAL_REQ_WR
            },
            qp_type: match self.qp_type {
                QpType::Rc => c::IB_QPT_RC,
                QpType::Uc => c::IB_QPT_UC,
                QpType::Ud => c::IB_QPT_UD,
            },
            port_num: self.port.number(),
            ..Default::default()
        }
    }
}

/// Returns the sizes in `cap`.
pub(super) fn sizes(cap: &c::ib_qp_cap) -> QpCap {
    QpCap {
        send_wr: cap.max_send_wr,
        recv_wr: cap.max_recv_wr,
        send_sge: cap.max_send_sge,
        recv_sge: cap.max_recv_sge,
        inline: cap.max_inline_data,
        rdma_ctxs: cap.max_rdma_ctxs,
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
    pub(crate) fn with_grant(spec: &'a QpSpec<'a>) -> Result<(Self, QpCap)> {
        // SAFETY: The attributes are those of `spec`.
        unsafe { Self::create(spec, spec.init_attr()) }
    }

    /// Like [`Self::with_grant`], for a QP whose asynchronous events are counted.
    pub(super) fn counted(spec: &'a QpSpec<'a>, events: &'a Events) -> Result<(Self, QpCap)> {
        let mut init = spec.init_attr();
        init.qp_context = core::ptr::from_ref(events).cast_mut().cast();
        // SAFETY: The attributes are those of `spec`, and the context outlives the QP.
        unsafe { Self::create(spec, init) }
    }

    /// Fails with `EOPNOTSUPP` if the device has no QPs of this type.
    ///
    /// # Safety
    ///
    /// What `init` points to must live for `'a`.
    unsafe fn create(spec: &'a QpSpec<'a>, init: c::ib_qp_init_attr) -> Result<(Self, QpCap)> {
        // SAFETY: Guaranteed by the caller.
        spec.classify(unsafe { Self::create_raw(spec, init) })
    }

    /// Like [`Self::create`], but leaves the driver's errno as it is.
    ///
    /// # Safety
    ///
    /// What `init` points to must live for `'a`.
    pub(super) unsafe fn create_raw(
        spec: &'a QpSpec<'a>,
        mut init: c::ib_qp_init_attr,
    ) -> Result<(Self, QpCap)> {
        // Such a port has no use for these types, and its driver may not expect them.
        if spec.port.transport() == Transport::Ethernet {
            return Err(EOPNOTSUPP);
        }
        // SAFETY: Guaranteed by the caller. The PD outlives the QP, and the name is static.
        let raw = unsafe { c::ib_create_qp_kernel(spec.pd.raw.0, &mut init, OWNER.as_char_ptr()) };
        let (raw, granted) = (Handle::new(raw)?, sizes(&init.cap));
        // INVARIANT: Just created.
        Ok((Self { raw, spec }, granted))
    }

    /// Returns the QP, for the verbs that do not end its life.
    pub(crate) fn view(&self) -> QpView<'_> {
        // SAFETY: The QP is valid by the invariant, and is on that port.
        unsafe { QpView::new(self.raw.0, self.spec.port) }
    }

    /// Takes a new QP through each state up to `last`, connected to itself by `path`.
    pub(crate) fn advance(&mut self, last: QpState, path: &AhAttr) -> Result {
        let qp = self.view();
        qp.walk(
            QpState::Reset,
            last.route().ok_or(EINVAL)?,
            &ConnectAttrs::to(qp, Some(path)),
        )
    }
}

impl Drop for Qp<'_> {
    fn drop(&mut self) {
        // SAFETY: By the invariant we own the QP.
        let result = unsafe { c::ib_destroy_qp_user(self.raw.0, null_mut()) };
        self.spec.pd.device.destroyed(result);
    }
}
