// SPDX-License-Identifier: GPL-2.0

//! Queue pairs.

pub(super) mod modify;
pub(super) mod owned;
pub(super) mod post;
mod readback;
pub(super) mod rw;
pub(super) mod shared;
mod supported_types;

pub(super) use supported_types::SupportedQpTypes;

use super::{
    buffer::BufferRef,
    counters::{event_handler, HandlerContext},
    cq::Callbacks,
    types::{Object, QpCap, QpState, QpType},
    Ah, Buffer, Cq, Device, EventCounters, Handle, Pd, Port, Srq, Transport, OWNER,
};
use crate::sys::{c, compat::EOPNOTSUPP};
use core::{
    cell::Cell,
    marker::PhantomData,
    ptr::{from_ref, null_mut},
};
use kernel::prelude::*;

/// What a QP is made from. A create fails with `EXDEV` unless all of it is of one device.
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
    /// The memory that its requests may use. A QP that has any also counts its events.
    pub(crate) buffer: Option<&'a Buffer<'a>>,
    /// Where its datagrams go.
    pub(crate) ah: Option<&'a Ah<'a>>,
    /// Its type.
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
            ah: None,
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

    /// The core does not check this, and a driver would take another's objects for its own.
    fn is_of_one_device(&self) -> bool {
        let devices = [
            Some(self.pd.device),
            Some(self.cq.device),
            self.recv_cq.map(|cq| cq.device),
            self.srq.map(|srq| srq.pd.device),
            self.buffer.map(|buffer| buffer.device),
            self.ah.map(|ah| ah.pd.device),
        ];
        let mut devices = devices.into_iter().flatten();
        devices.all(|device| device.is(self.port.device()))
    }

    /// Tells whether each request will get a slot if, and only if, the core polls its CQ.
    fn has_matching_cqs(&self) -> bool {
        let polled = self.cq.callbacks().map(|_| from_ref(self.cq));
        let is_plain = |cq: &Cq<'_>| polled.is_none() && cq.callbacks().is_none();
        self.recv_cq.is_none_or(is_plain)
            && self.srq.is_none_or(|srq| srq.cq.map(from_ref) == polled)
    }

    fn init_attr(&self, context: &HandlerContext) -> c::ib_qp_init_attr {
        // A QP on an SRQ has no receive queue, and mlx4 refuses one that asks for it.
        let (max_recv_wr, max_recv_sge) = match self.srq {
            Some(_) => (0, 0),
            None => (self.queues.recv_wr, self.queues.recv_sge),
        };
        c::ib_qp_init_attr {
            event_handler: Some(event_handler),
            qp_context: context.as_ptr(),
            send_cq: self.cq.raw.as_ptr(),
            recv_cq: self.recv_cq.unwrap_or(self.cq).raw.as_ptr(),
            srq: self.srq.map_or(null_mut(), |srq| srq.raw.as_ptr()),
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

fn qp_cap(cap: &c::ib_qp_cap) -> QpCap {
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
/// It is not `Sync`, because `ib_modify_qp` replaces the QP's GID references without a lock.
///
/// # Invariants
///
/// - `raw` is a QP on `port` that this value owns, and its handler is given `context`.
/// - It was created with `pd`, `send_cq` and `srq`, and its receive CQ also lives for `'a`.
/// - All of those, `buffer` and `ah` are of the device of `port`.
/// - If the core polls either of its CQs, both are `send_cq`.
pub(crate) struct Qp<'a> {
    pub(super) raw: Handle<c::ib_qp>,
    port: Port<'a>,
    pd: &'a Pd<'a>,
    send_cq: &'a Cq<'a>,
    srq: Option<&'a Srq<'a>>,
    buffer: Option<BufferRef<'a>>,
    ah: Option<&'a Ah<'a>>,
    context: HandlerContext,
    has_inline: bool,
    signals_all: bool,
    _not_sync: PhantomData<Cell<()>>,
}

impl<'a> Qp<'a> {
    /// Creates a QP in the reset state. Fails with `EOPNOTSUPP` if the device lacks its type.
    pub(crate) fn new(spec: &QpSpec<'a>) -> Result<Self> {
        Self::with_grant(spec).map(|(qp, _)| qp)
    }

    /// Like [`Self::new`], and also returns the sizes that were granted.
    pub(crate) fn with_grant(spec: &QpSpec<'a>) -> Result<(Self, QpCap)> {
        // SAFETY: The attributes are left as they are.
        spec.classify(unsafe { Self::create_altered(spec, |_| ()) })
    }

    /// Like [`Self::with_grant`], but lets `alter` change the attributes, and keeps the errno.
    ///
    /// # Safety
    ///
    /// `alter` must store no pointer but null, and no value that the driver fails to check. If it
    /// changes anything, the QP must only be dropped.
    pub(super) unsafe fn create_altered(
        spec: &QpSpec<'a>,
        alter: impl FnOnce(&mut c::ib_qp_init_attr),
    ) -> Result<(Self, QpCap)> {
        // Such a port has no use for these types, and its driver may not expect them.
        if spec.port.transport() == Transport::Ethernet {
            return Err(EOPNOTSUPP);
        }
        let create = |init: &mut c::ib_qp_init_attr| {
            alter(init);
            // SAFETY: The PD is valid by its type invariant, the name is static, and `create_with`
            // keeps what the attributes point to for as long as the QP.
            Handle::new(unsafe {
                c::ib_create_qp_kernel(spec.pd.raw.as_ptr(), init, OWNER.as_char_ptr())
            })
        };
        // SAFETY: `create` returns a new QP of that PD, and the caller answers for `alter`.
        unsafe { Self::create_with(spec, create) }
    }

    /// Checks `spec`, and takes ownership of the QP that `create` makes from its attributes.
    ///
    /// # Safety
    ///
    /// `create` must return a QP of `spec.pd`, made from the attributes that it is given, which
    /// nothing else destroys. Whatever else uses that QP must stop before the result is dropped.
    pub(super) unsafe fn create_with(
        spec: &QpSpec<'a>,
        create: impl FnOnce(&mut c::ib_qp_init_attr) -> Result<Handle<c::ib_qp>>,
    ) -> Result<(Self, QpCap)> {
        if !spec.is_of_one_device() {
            return Err(EXDEV);
        }
        if !spec.has_matching_cqs() {
            return Err(EINVAL);
        }
        let context = match spec.buffer {
            Some(_) => HandlerContext::counting(None)?,
            None => HandlerContext::default(),
        };
        let mut init = spec.init_attr(&context);
        let raw = create(&mut init);
        let raw = raw.map_err(|error| spec.pd.device.record_refusal(Object::Qp, error))?;
        // The driver has overwritten the sizes with what it granted.
        let granted = qp_cap(&init.cap);
        // INVARIANT: The caller guarantees the QP, and the devices and CQs were checked above.
        let qp = Self {
            raw,
            port: spec.port,
            pd: spec.pd,
            send_cq: spec.cq,
            srq: spec.srq,
            buffer: spec.buffer.map(BufferRef::new),
            ah: spec.ah,
            context,
            has_inline: granted.inline > 0,
            signals_all: spec.signal_all,
            _not_sync: PhantomData,
        };
        Ok((qp, granted))
    }

    /// Returns the QP number.
    pub(crate) fn number(&self) -> u32 {
        // SAFETY: The QP is valid by the type invariant, and its number never changes.
        unsafe { (*self.raw.as_ptr()).qp_num }
    }

    pub(super) fn device(&self) -> &'a Device {
        self.pd.device
    }

    fn qp_type(&self) -> c::ib_qp_type {
        // SAFETY: The QP is valid by the type invariant, and its type never changes.
        unsafe { (*self.raw.as_ptr()).qp_type }
    }

    /// Returns what its completions have as their `qp`. It is not for reports.
    pub(crate) fn address(&self) -> u64 {
        self.raw.as_ptr() as u64
    }

    /// Tells whether it may be given inline data.
    ///
    /// The SGEs then hold CPU addresses, which an adapter that ignores the flag would use for DMA.
    pub(crate) fn takes_inline(&self) -> bool {
        self.has_inline || self.pd.device.properties().uses_cpu_addresses
    }

    /// Returns the counts of its events, which stay 0 unless it has a buffer.
    pub(crate) fn events(&self) -> &EventCounters {
        self.context.counters()
    }

    /// Moves it to the error state, and blocks until the core has handed over all its completions.
    ///
    /// Each queue needs room for one more request, or the core warns. Fails with `EINVAL` unless it
    /// is an RC QP that has left the reset state, on a CQ that the core polls.
    #[inline(never)]
    pub(crate) fn drain(&self) -> Result {
        let is_drainable = self.qp_type() == c::IB_QPT_RC && self.send_cq.callbacks().is_some();
        if !is_drainable || self.query().is_ok_and(|qp| qp.state == QpState::Reset) {
            return Err(EINVAL);
        }
        // SAFETY: The QP is valid by the type invariant, and the core polls its CQs. The core posts
        // a WRITE without an AH, which suits RC.
        unsafe { c::ib_drain_qp(self.raw.as_ptr()) };
        Ok(())
    }
}

impl Drop for Qp<'_> {
    fn drop(&mut self) {
        // A pooled CQ stays, so nothing of ours may be left in it. If this fails, the CQ says so.
        let cq = self.send_cq;
        if cq.is_pooled() && cq.callbacks().is_some_and(Callbacks::has_pending) {
            let _ = self.drain();
        }
        // SAFETY: By the type invariant we own the QP.
        let result = unsafe { c::ib_destroy_qp_user(self.raw.as_ptr(), null_mut()) };
        self.pd.device.record_destroy(result);
        if result != 0 {
            self.context.leak();
        }
    }
}
