// SPDX-License-Identifier: GPL-2.0

//! rdma_cm identifiers.

use super::{
    endpoint::Endpoint,
    events::{handler, CmEvents},
};
use crate::{
    ib::{
        types::{ConnParams, RetryPolicy},
        AhAttr, Handle, Port, Qp, QpSpec, Transport, OWNER,
    },
    sys::{
        c,
        compat::{EADDRNOTAVAIL, EOPNOTSUPP},
    },
};
use core::net::SocketAddr;
use kernel::{error::to_result, prelude::*, sync::Arc};

/// How long rdma_cm may take to resolve an address or a route.
const RESOLVE_MS: usize = 5000;
/// How long siw may block in TCP's handshake. With a dead peer that would last for minutes, and the
/// watchdog would blame the driver.
const TCP_CONNECT_MS: u32 = 8000;

/// An rdma_cm identifier, and its QP if it has one.
///
/// # Invariants
///
/// `raw` is an identifier that this value owns, with `events` as its context. Its QP, if it
/// has one, is `qp`.
pub(crate) struct CmId<'a> {
    pub(super) raw: Handle<c::rdma_cm_id>,
    pub(super) events: Arc<CmEvents>,
    /// This is boxed, since an identifier is returned through several frames while it connects.
    qp: Option<KBox<Qp<'a>>>,
    pub(super) port: Port<'a>,
}

impl<'a> CmId<'a> {
    /// Creates an identifier that is not bound.
    pub(super) fn new(endpoint: &Endpoint<'a>) -> Result<Self> {
        let events = CmEvents::new()?;
        // SAFETY: The namespace is valid, the name is static, and `events` outlives the identifier.
        let raw = Handle::new(unsafe {
            c::__rdma_create_kernel_id(
                endpoint.net.as_ptr(),
                Some(handler),
                Arc::as_ptr(&events).cast_mut().cast(),
                c::RDMA_PS_TCP,
                c::IB_QPT_RC,
                OWNER.as_char_ptr(),
            )
        })?;
        // SAFETY: The identifier was just created with that context.
        Ok(unsafe { Self::from_raw(raw, events, endpoint.port()) })
    }

    /// Takes ownership of an identifier.
    ///
    /// # Safety
    ///
    /// The caller must own `raw`, which must have `events` as its context and no QP.
    pub(super) unsafe fn from_raw(
        raw: Handle<c::rdma_cm_id>,
        events: Arc<CmEvents>,
        port: Port<'a>,
    ) -> Self {
        // INVARIANT: The caller guarantees it.
        Self {
            raw,
            events,
            qp: None,
            port,
        }
    }

    /// Creates an identifier and binds it to `tcp_port`, or to any if that is 0.
    pub(crate) fn bound(endpoint: &Endpoint<'a>, tcp_port: u16) -> Result<Self> {
        let id = Self::new(endpoint)?;
        // SAFETY: The identifier is valid by the invariant.
        let is_on_port = unsafe { endpoint.bind(id.raw.as_ptr(), tcp_port) }?;
        is_on_port.then_some(id).ok_or(EADDRNOTAVAIL)
    }

    /// Returns an identifier with a QP and a route from `endpoint` to `to`, ready to connect.
    #[inline(never)]
    pub(super) fn client(
        endpoint: &Endpoint<'a>,
        to: SocketAddr,
        conn_params: &ConnParams,
        spec: &QpSpec<'a>,
        check_stop: &dyn Fn() -> Result,
    ) -> Result<Self> {
        let mut id = Self::new(endpoint)?;
        // Resolving the route puts the type of service and the ACK timeout into the path.
        // SAFETY: The identifier is valid by the invariant.
        unsafe { c::rdma_set_service_type(id.raw.as_ptr(), conn_params.tos.into()) };
        id.set_timeouts(conn_params)?;

        id.resolve(endpoint, to, check_stop)?;
        id.create_qp(spec)?;
        Ok(id)
    }

    /// Resolves the address and then the route from `endpoint` to `to`.
    #[inline(never)]
    fn resolve(
        &self,
        endpoint: &Endpoint<'a>,
        to: SocketAddr,
        check_stop: &dyn Fn() -> Result,
    ) -> Result {
        let id = self.raw.as_ptr();
        let mut source = endpoint.socket_address(endpoint.ip(), 0);
        let mut destination = endpoint.socket_address(to.ip(), to.port());
        // SAFETY: The identifier is valid by the invariant, and rdma_cm copies the addresses.
        to_result(unsafe {
            c::rdma_resolve_addr(id, source.as_ptr(), destination.as_ptr(), RESOLVE_MS)
        })?;
        self.events
            .wait_for(c::RDMA_CM_EVENT_ADDR_RESOLVED, check_stop)?;
        // SAFETY: The identifier is valid by the invariant.
        to_result(unsafe { c::rdma_resolve_route(id, RESOLVE_MS) })?;
        self.events
            .wait_for(c::RDMA_CM_EVENT_ROUTE_RESOLVED, check_stop)
    }

    /// Fails unless rdma_cm chose our port. Another device can share its address.
    fn check_port(&self) -> Result {
        // SAFETY: The identifier is valid by the invariant, and this is only called once binding
        // has finished, after which its device and port are constant.
        let (device, number) =
            unsafe { ((*self.raw.as_ptr()).device, (*self.raw.as_ptr()).port_num) };
        if device != self.port.device().as_ptr() || number != self.port.number() {
            return Err(EADDRNOTAVAIL);
        }
        Ok(())
    }

    /// Returns the TCP port that the identifier is bound to.
    pub(super) fn tcp_port(&self) -> u16 {
        // SAFETY: The identifier is valid by the invariant, and its address is constant once it is
        // bound. The port is at the same offset for IPv4 and IPv6.
        u16::from_be(unsafe {
            let address = &raw const (*self.raw.as_ptr()).route.addr.src_addr;
            (*address.cast::<c::sockaddr_in>()).sin_port
        })
    }

    /// Creates the QP, which rdma_cm then takes through its states.
    #[inline(never)]
    pub(super) fn create_qp(&mut self, spec: &QpSpec<'a>) -> Result {
        self.check_port()?;
        if self.qp.is_some() {
            return Err(EBUSY);
        }
        // Nothing may fail once the QP exists, since it cannot be destroyed before the identifier.
        let slot = KBox::new_uninit(GFP_KERNEL)?;
        let id = self.raw.as_ptr();
        let create = |init: &mut c::ib_qp_init_attr| {
            // SAFETY: The identifier and the PD are valid by their invariants, and `create_with`
            // keeps what the attributes point to for as long as the QP.
            to_result(unsafe { c::rdma_create_qp(id, spec.pd.raw.as_ptr(), init) })?;
            // SAFETY: The identifier is valid, and only that call sets its QP.
            Handle::new(unsafe { (*id).qp })
        };
        // SAFETY: `create` returns a new QP of that PD. rdma_cm uses it until the identifier is
        // destroyed, which `drop` does before the fields are dropped.
        let (qp, _) = spec.classify(unsafe { Qp::create_with(spec, create) })?;
        // INVARIANT: It is the QP of the identifier.
        self.qp = Some(slot.write(qp));
        Ok(())
    }

    /// Returns the QP. Fails with `EINVAL` if there is none.
    pub(crate) fn qp(&self) -> Result<&Qp<'a>> {
        self.qp.as_deref().ok_or(EINVAL)
    }

    /// Sets the ACK timeout and the RNR timer that rdma_cm will give the QP.
    pub(super) fn set_timeouts(&self, conn_params: &ConnParams) -> Result {
        if let Some(timeout) = conn_params.ack_timeout {
            // SAFETY: The identifier is valid by the invariant.
            to_result(unsafe { c::rdma_set_ack_timeout(self.raw.as_ptr(), timeout) })?;
        }
        // SAFETY: The identifier is valid by the invariant.
        to_result(unsafe {
            c::rdma_set_min_rnr_timer(self.raw.as_ptr(), ConnParams::MIN_RNR_TIMER)
        })
    }

    /// Returns the rest of `conn_params` as `rdma_connect` and `rdma_accept` take it.
    pub(super) fn conn_param(&self, conn_params: &ConnParams) -> c::rdma_conn_param {
        let (_, device_reads) = self.port.device().reads();
        let reads = device_reads.min(conn_params.max_reads.into()) as u8;
        c::rdma_conn_param {
            responder_resources: reads,
            initiator_depth: reads,
            retry_count: conn_params.retry,
            rnr_retry_count: conn_params.rnr_retry,
            ..Default::default()
        }
    }

    /// Requests a connection, with `data` as the private data.
    pub(super) fn send_request(&self, mut param: c::rdma_conn_param, data: &[u8]) -> Result {
        set_private_data(&mut param, data)?;
        // SAFETY: The identifier is valid by the invariant, and rdma_cm checks its state. `param`
        // points only to `data`, which is copied before the call returns.
        let result = to_result(unsafe {
            if self.port.device().properties().connect_blocks {
                c::rdmastress_connect_within(self.raw.as_ptr(), &mut param, TCP_CONNECT_MS)
            } else {
                c::rdma_connect(self.raw.as_ptr(), &mut param)
            }
        });
        // The time limit interrupts the handshake with a signal.
        result.map_err(|error| {
            if error == ERESTARTSYS {
                ETIMEDOUT
            } else {
                error
            }
        })
    }

    /// Accepts the request that created this identifier, with `data` as the private data.
    pub(super) fn send_accept(&self, mut param: c::rdma_conn_param, data: &[u8]) -> Result {
        set_private_data(&mut param, data)?;
        // SAFETY: The identifier is valid by the invariant, and rdma_cm checks its state. `param`
        // points only to `data`, which is copied before the call returns. `rdma_accept` needs the
        // handler mutex, and this is never called from the handler.
        to_result(unsafe {
            c::rdma_lock_handler(self.raw.as_ptr());
            let result = c::rdma_accept(self.raw.as_ptr(), &mut param);
            c::rdma_unlock_handler(self.raw.as_ptr());
            result
        })
    }

    /// Waits until the connection is established. An error from `check_stop` ends the wait.
    pub(super) fn wait_established(&self, check_stop: &dyn Fn() -> Result) -> Result {
        self.events
            .wait_for(c::RDMA_CM_EVENT_ESTABLISHED, check_stop)
    }

    /// Returns how the connected QP retransmits, which the peer may have chosen.
    ///
    /// If the driver does not say, the QP is taken to be as `conn_params` asked.
    pub(crate) fn retry_policy(&self, conn_params: &ConnParams) -> RetryPolicy {
        let (ack_timeout, retry_count) = if self.port.transport() == Transport::Iwarp {
            // TCP retransmits, with no limit that the QP knows of.
            (0, 0)
        } else {
            let asked = (conn_params.ack_timeout.unwrap_or(0), conn_params.retry);
            self.qp().and_then(Qp::query_retries).unwrap_or(asked)
        };
        RetryPolicy {
            ack_timeout,
            retry_count,
            uses_kernel_timer: self.port.device().properties().uses_kernel_timer,
        }
    }

    /// Returns the path of the connection, which on InfiniBand the subnet manager has chosen.
    #[inline(never)]
    pub(crate) fn path(&self) -> Result<KBox<AhAttr>> {
        if self.port.transport() == Transport::Iwarp {
            return Err(EOPNOTSUPP);
        }
        // The core follows the identifier's device, which one that has a QP is sure to have.
        self.qp()?;
        let mut attr = c::ib_qp_attr::default();
        // The first transition takes the P_Key, and the second the address vector and the MTU.
        for state in [c::IB_QPS_INIT, c::IB_QPS_RTR] {
            let mut mask = 0;
            attr.qp_state = state;
            // SAFETY: The identifier is valid by the invariant, and has a device. The CM checks its
            // state, and both results may be written.
            to_result(unsafe { c::rdma_init_qp_attr(self.raw.as_ptr(), &mut attr, &mut mask) })?;
        }
        // SAFETY: The CM has filled in the whole address vector.
        let path = unsafe { AhAttr::from_qp_attr(self.port, &attr) }?;
        Ok(KBox::new(path, GFP_KERNEL)?)
    }

    /// Tells whether the peer has ended the connection, or it has failed.
    pub(crate) fn is_disconnected(&self) -> bool {
        self.events.poll(c::RDMA_CM_EVENT_DISCONNECTED, 0) != Ok(false)
    }

    /// Ends the connection, which flushes the QP.
    pub(crate) fn disconnect(&self) -> Result {
        // SAFETY: The identifier is valid by the invariant, and rdma_cm checks its state.
        to_result(unsafe { c::rdma_disconnect(self.raw.as_ptr()) })
    }
}

fn set_private_data(param: &mut c::rdma_conn_param, data: &[u8]) -> Result {
    // An empty slice has a dangling pointer. Other consumers pass null.
    if !data.is_empty() {
        param.private_data = data.as_ptr().cast();
    }
    param.private_data_len = data.len().try_into()?;
    Ok(())
}

impl Drop for CmId<'_> {
    fn drop(&mut self) {
        // `rdma_destroy_qp` would hide a failure, so `qp` destroys itself afterwards. Without the
        // lock that `rdma_destroy_qp` takes, the identifier must go first, so that rdma_cm has
        // finished with the QP.
        // SAFETY: By the invariant we own the identifier. Destroying it waits for its handler, and
        // leaves the QP.
        unsafe { c::rdma_destroy_id(self.raw.as_ptr()) };
    }
}
