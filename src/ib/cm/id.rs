// SPDX-License-Identifier: GPL-2.0

//! rdma_cm identifiers.

use super::{
    endpoint::Endpoint,
    events::{handler, CmEvents},
};
use crate::{
    ib::{
        types::{ConnParams, RetryPolicy},
        Buffer, Handle, Port, QpSpec, Transport, OWNER,
    },
    sys::{self, c, compat::EADDRNOTAVAIL, Pace, SECOND},
};
use core::{net::IpAddr, ptr::null_mut, sync::atomic::Ordering::SeqCst};
use kernel::{error::to_result, prelude::*, sync::Arc};

/// How long rdma_cm may take to resolve an address or a route.
const RESOLVE_MS: usize = 5000;
/// How long one step of connecting may take. The CM retries lost messages within this.
const STEP: u64 = 30 * SECOND;

/// Waits for one step of connecting. `check_stop` is called meanwhile, and ends the wait if it fails.
pub(in crate::ib) fn wait(
    inbox: &CmEvents,
    event: c::rdma_cm_event_type,
    check_stop: &dyn Fn() -> Result,
) -> Result {
    const POLL_MS: u32 = 100;

    let has_come = |_| inbox.wait(event, POLL_MS);
    let came = sys::wait_until(check_stop, STEP, Pace::BlockingMs(POLL_MS), has_come)?;
    came.then_some(()).ok_or(ETIMEDOUT)
}

/// An rdma_cm identifier, and its QP if it has one.
///
/// # Invariants
///
/// `raw` is an identifier that this value owns, with `inbox` as its context. If it has a QP, that
/// one's PD, CQs and SRQ live for `'a`, and its requests use no memory but `buffer`.
pub(crate) struct CmId<'a> {
    pub(in crate::ib) raw: Handle<c::rdma_cm_id>,
    pub(in crate::ib) inbox: Arc<CmEvents>,
    pub(in crate::ib) buffer: Option<&'a Buffer<'a>>,
    pub(in crate::ib) port: Port<'a>,
}

impl<'a> CmId<'a> {
    /// Creates an identifier that is not bound.
    pub(in crate::ib) fn new(endpoint: &Endpoint<'a>) -> Result<Self> {
        let inbox = CmEvents::new()?;
        // SAFETY: The namespace is valid, the name is static, and the inbox outlives the identifier.
        let raw = Handle::new(unsafe {
            c::__rdma_create_kernel_id(
                endpoint.net.as_ptr(),
                Some(handler),
                Arc::as_ptr(&inbox).cast_mut().cast(),
                c::RDMA_PS_TCP,
                c::IB_QPT_RC,
                OWNER.as_char_ptr(),
            )
        })?;
        let port = endpoint.port();
        // INVARIANT: Just created.
        Ok(Self {
            raw,
            inbox,
            buffer: None,
            port,
        })
    }

    /// Creates an identifier and binds it to `tcp_port`, or to any if that is 0.
    pub(crate) fn bound(endpoint: &Endpoint<'a>, tcp_port: u16) -> Result<Self> {
        let id = Self::new(endpoint)?;
        let mut address = endpoint.socket_address(endpoint.ip(), tcp_port);
        // SAFETY: The identifier is valid by the invariant, and so is the address.
        to_result(unsafe { c::rdma_bind_addr(id.raw.0, address.as_ptr()) })?;
        id.check_port()?;
        Ok(id)
    }

    /// Takes the identifier that a connection request left in `inbox`.
    pub(in crate::ib) fn requested(endpoint: &Endpoint<'a>, inbox: Arc<CmEvents>) -> Option<Self> {
        let raw = Handle::new(inbox.request.swap(null_mut(), SeqCst)).ok()?;
        let port = endpoint.port();
        // INVARIANT: `admit` kept the identifier and set its context, and only we have taken it.
        Some(Self {
            raw,
            inbox,
            buffer: None,
            port,
        })
    }

    /// Fails unless rdma_cm chose our port. Another device can share its address.
    fn check_port(&self) -> Result {
        // SAFETY: The identifier is valid by the invariant, and binding has finished.
        let bound = unsafe { ((*self.raw.0).device, (*self.raw.0).port_num) };
        match bound == (self.port.device().as_ptr(), self.port.number()) {
            true => Ok(()),
            false => Err(EADDRNOTAVAIL),
        }
    }

    /// Returns the TCP port that the identifier is bound to.
    pub(in crate::ib) fn tcp_port(&self) -> u16 {
        // SAFETY: The identifier is valid by the invariant, and its address is constant once it is
        // bound. The port is at the same offset for IPv4 and IPv6.
        u16::from_be(unsafe {
            let address = &raw const (*self.raw.0).route.addr.src_addr;
            (*address.cast::<c::sockaddr_in>()).sin_port
        })
    }

    /// Creates the QP, which rdma_cm then takes through its states.
    pub(in crate::ib) fn create_qp(&mut self, spec: &QpSpec<'a>) -> Result {
        self.check_port()?;
        let mut init = spec.init_attr();
        init.qp_context = (&raw const self.inbox.qp_events).cast_mut().cast();
        // SAFETY: The identifier is valid by the invariant, and the inbox outlives the QP.
        // INVARIANT: All that `spec` names lives for `'a`.
        let result = unsafe { c::rdma_create_qp(self.raw.0, spec.pd.raw.0, &mut init) };
        spec.classify(to_result(result))?;
        self.buffer = spec.buffer;
        Ok(())
    }

    /// Returns an identifier with a route from `endpoint` to `to`.
    pub(in crate::ib) fn resolve(
        endpoint: &Endpoint<'a>,
        to: (IpAddr, u16),
        conn_params: &ConnParams,
        check_stop: &dyn Fn() -> Result,
    ) -> Result<Self> {
        let id = Self::new(endpoint)?;
        // SAFETY: The identifier is valid.
        unsafe { c::rdma_set_service_type(id.raw.0, conn_params.tos.into()) };
        id.set_ack_timeout(conn_params)?;

        let mut from = endpoint.socket_address(endpoint.ip(), 0);
        let mut to = endpoint.socket_address(to.0, to.1);
        // SAFETY: The identifier is valid, and the addresses are copied at once.
        to_result(unsafe {
            c::rdma_resolve_addr(id.raw.0, from.as_ptr(), to.as_ptr(), RESOLVE_MS)
        })?;
        wait(&id.inbox, c::RDMA_CM_EVENT_ADDR_RESOLVED, check_stop)?;
        // SAFETY: The identifier is valid.
        to_result(unsafe { c::rdma_resolve_route(id.raw.0, RESOLVE_MS) })?;
        wait(&id.inbox, c::RDMA_CM_EVENT_ROUTE_RESOLVED, check_stop)?;
        Ok(id)
    }

    pub(in crate::ib) fn set_ack_timeout(&self, conn_params: &ConnParams) -> Result {
        conn_params.ack_timeout.map_or(Ok(()), |timeout| {
            // SAFETY: The identifier is valid.
            to_result(unsafe { c::rdma_set_ack_timeout(self.raw.0, timeout) })
        })
    }

    /// Returns how the connected QP retransmits, which the peer may have chosen.
    ///
    /// If the driver does not say, the QP is taken to be as `conn_params` asked.
    pub(crate) fn retry_policy(&self, conn_params: &ConnParams) -> RetryPolicy {
        let (ack_timeout, retry_count) = if self.port.transport() == Transport::Iwarp {
            (0, 0)
        } else {
            let asked = (conn_params.ack_timeout.unwrap_or(0), conn_params.retry);
            self.query_retries().unwrap_or(asked)
        };
        RetryPolicy {
            ack_timeout,
            retry_count,
            is_software: self.port.device().is_software(),
        }
    }

    /// Asks the driver for the QP's ACK timeout and retry count.
    #[inline(never)]
    fn query_retries(&self) -> Result<(u8, u8)> {
        let (mut attr, mut init) = (c::ib_qp_attr::default(), c::ib_qp_init_attr::default());
        // SAFETY: The identifier is valid by the invariant, and only we set its QP.
        let qp = Handle::new(unsafe { (*self.raw.0).qp })?;
        let mask = (c::IB_QP_TIMEOUT | c::IB_QP_RETRY_CNT) as c_int;
        // SAFETY: The QP is valid, and both structures may be written.
        to_result(unsafe { c::ib_query_qp(qp.0, &mut attr, mask, &mut init) })?;
        Ok((attr.timeout, attr.retry_cnt))
    }

    /// Accepts the request that brought this identifier, which must have a QP.
    pub(in crate::ib) fn accept_with(&self, mut param: c::rdma_conn_param) -> Result {
        // SAFETY: The identifier is valid, rdma_cm checks its state, and this is not its handler.
        to_result(unsafe {
            c::rdma_lock_handler(self.raw.0);
            let result = c::rdma_accept(self.raw.0, &mut param);
            c::rdma_unlock_handler(self.raw.0);
            result
        })
    }

    /// Tells whether the peer has ended the connection, or it has failed.
    pub(crate) fn is_disconnected(&self) -> bool {
        self.inbox.wait(c::RDMA_CM_EVENT_DISCONNECTED, 0) != Ok(false)
    }

    /// Ends the connection, which flushes the QP.
    pub(crate) fn disconnect(&self) -> Result {
        // SAFETY: The identifier is valid, and rdma_cm checks its state.
        to_result(unsafe { c::rdma_disconnect(self.raw.0) })
    }
}

impl Drop for CmId<'_> {
    fn drop(&mut self) {
        // `rdma_destroy_qp` would hide a failure. Without its lock the identifier must go first, so
        // that rdma_cm is done with the QP.
        // SAFETY: By the invariant we own the identifier. Destroying it waits for its handler, and
        // leaves the QP.
        let qp = unsafe {
            let qp = (*self.raw.0).qp;
            c::rdma_destroy_id(self.raw.0);
            qp
        };
        if qp.is_null() {
            return;
        }
        // SAFETY: By the invariant we own the QP, and nothing else refers to it any more.
        let result = unsafe { c::ib_destroy_qp_user(qp, null_mut()) };
        self.port.device().destroyed(result);
        if result != 0 {
            // The QP lives on, and counts its events in the inbox.
            core::mem::forget(self.inbox.clone());
        }
    }
}
