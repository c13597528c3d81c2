// SPDX-License-Identifier: GPL-2.0

//! Joins multicast groups through rdma_cm, and attaches QPs to them.

use super::Endpoint;
use crate::{
    ib::{AhAttr, Handle, Qp, OWNER},
    sys::{c, compat::EADDRNOTAVAIL},
};
use core::{mem::ManuallyDrop, net::Ipv4Addr, ptr::null};
use kernel::{
    error::to_result,
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// The bits of `join_state` for a member that receives, and for one that only sends.
const FULL_MEMBER: u8 = 1 << 0;
const SEND_ONLY_FULL_MEMBER: u8 = 1 << 3;

/// A group that has been joined.
///
/// # Invariants
///
/// The type of `attr` is set, and its only pointer, to the source GID, is null.
#[derive(Clone, Copy)]
pub(crate) struct Group {
    attr: c::rdma_ah_attr,
}

// SAFETY: By the invariant, the attributes are plain data.
unsafe impl Send for Group {}
// SAFETY: The same.
unsafe impl Sync for Group {}

impl Group {
    /// The QP number to which a datagram for a group is sent.
    pub(crate) const QPN: u32 = 0xff_ffff;

    /// Returns `unicast` with the group as its destination.
    ///
    /// Its hop limit is 0, with which the IP stack sends nothing beyond the host.
    pub(crate) fn path(&self, unicast: &AhAttr) -> AhAttr {
        let mut path = *unicast;
        // INVARIANT: `Group` has the invariant of `AhAttr`.
        path.attr = self.attr;
        path.attr.grh.hop_limit = 0;
        path
    }

    /// Attaches a UD QP, until the result is dropped.
    pub(crate) fn attach<'q>(&self, qp: &'q Qp<'q>) -> Result<Attachment<'q>> {
        let mut gid = self.attr.grh.dgid;
        // SAFETY: By the invariant the type of the attributes is set.
        let lid = unsafe { c::rdmastress_ah_get_dlid(&self.attr) } as u16;
        // SAFETY: The QP is valid by its type invariant, and the core checks its type and the GID.
        to_result(unsafe { c::ib_attach_mcast(qp.raw.as_ptr(), &mut gid, lid) })?;
        // INVARIANT: Just attached.
        Ok(Attachment { qp, gid, lid })
    }
}

/// A QP's place in a group.
///
/// # Invariants
///
/// `qp` was attached to `gid` and `lid` for this value.
pub(crate) struct Attachment<'q> {
    qp: &'q Qp<'q>,
    gid: c::ib_gid,
    lid: u16,
}

impl Attachment<'_> {
    fn detach_raw(&mut self) -> c_int {
        // SAFETY: The QP is valid by its type invariant, and the GID is copied.
        unsafe { c::ib_detach_mcast(self.qp.raw.as_ptr(), &mut self.gid, self.lid) }
    }

    /// Detaches the QP. If that fails, destroying the QP will too.
    pub(crate) fn detach(self) -> Result {
        to_result(ManuallyDrop::new(self).detach_raw())
    }
}

impl Drop for Attachment<'_> {
    fn drop(&mut self) {
        let result = self.detach_raw();
        self.qp.device().record_destroy(result);
    }
}

/// The answer to the latest join. The lock nests inside rdma_cm's handler mutex.
type Answer = Mutex<Option<Result<Group>>>;

/// An rdma_cm identifier for datagrams. Dropping it leaves its groups.
///
/// # Invariants
///
/// `raw` is an identifier that this value owns, with `answer` as its context.
pub(crate) struct Member<'a> {
    raw: Handle<c::rdma_cm_id>,
    answer: Arc<Answer>,
    endpoint: &'a Endpoint<'a>,
}

impl<'a> Member<'a> {
    /// Creates an identifier that is bound to `endpoint`.
    #[inline(never)]
    pub(crate) fn new(endpoint: &'a Endpoint<'a>) -> Result<Self> {
        let answer: Arc<Answer> = Arc::pin_init(new_mutex!(None), GFP_KERNEL)?;
        // SAFETY: The namespace is valid, the name is static, and `answer` outlives the identifier.
        let raw = Handle::new(unsafe {
            c::__rdma_create_kernel_id(
                endpoint.net.as_ptr(),
                Some(handler),
                Arc::as_ptr(&answer).cast_mut().cast(),
                c::RDMA_PS_UDP,
                c::IB_QPT_UD,
                OWNER.as_char_ptr(),
            )
        })?;
        // INVARIANT: Just created with that context.
        let member = Self {
            raw,
            answer,
            endpoint,
        };
        // SAFETY: The identifier is valid by the invariant.
        let is_on_port = unsafe { endpoint.bind(member.raw.as_ptr(), 0) }?;
        is_on_port.then_some(member).ok_or(EADDRNOTAVAIL)
    }

    /// Returns the index of the P_Key that the groups of this address have.
    #[inline(never)]
    pub(crate) fn pkey_index(&self) -> Result<u16> {
        let mut attr = c::ib_qp_attr {
            qp_state: c::IB_QPS_INIT,
            ..Default::default()
        };
        // SAFETY: The identifier is valid and has a device, and both results may be written.
        to_result(unsafe { c::rdma_init_qp_attr(self.raw.as_ptr(), &mut attr, &mut 0) })?;
        Ok(attr.pkey_index)
    }

    /// Starts to join `group`, which it must not be in. [`Self::answer`] has the result later.
    pub(crate) fn join(&mut self, group: Ipv4Addr, is_send_only: bool) -> Result {
        let mut address = self.endpoint.socket_address(group.into(), 0);
        let state = if is_send_only {
            SEND_ONLY_FULL_MEMBER
        } else {
            FULL_MEMBER
        };
        *self.answer.lock() = None;
        let id = self.raw.as_ptr();
        // SAFETY: The identifier is valid by the invariant and has no QP. rdma_cm copies the address.
        to_result(unsafe {
            c::rdma_join_multicast(id, address.as_ptr(), state, core::ptr::null_mut())
        })
    }

    /// Returns the result of the latest join, once its event has come.
    pub(crate) fn answer(&self) -> Option<Result<Group>> {
        *self.answer.lock()
    }

    /// Leaves `group`, or cancels the join.
    pub(crate) fn leave(&mut self, group: Ipv4Addr) {
        let mut address = self.endpoint.socket_address(group.into(), 0);
        // SAFETY: The identifier is valid by the invariant, and this is not its handler.
        unsafe { c::rdma_leave_multicast(self.raw.as_ptr(), address.as_ptr()) }
    }
}

impl Drop for Member<'_> {
    fn drop(&mut self) {
        // SAFETY: By the invariant we own the identifier. Destroying it waits for its handler.
        unsafe { c::rdma_destroy_id(self.raw.as_ptr()) };
    }
}

/// The event handler of a [`Member`].
///
/// # Safety
///
/// Only rdma_cm may call this, for an identifier whose context is a live [`Answer`].
unsafe extern "C" fn handler(id: *mut c::rdma_cm_id, event: *mut c::rdma_cm_event) -> c_int {
    // SAFETY: The caller guarantees the context, and rdma_cm passes a valid event.
    let (answer, event) = unsafe { (&*(*id).context.cast::<Answer>(), &*event) };
    let result = match event.event {
        c::RDMA_CM_EVENT_MULTICAST_JOIN => {
            // SAFETY: For this event `ud` is the active member.
            let mut attr = unsafe { event.param.ud.ah_attr };
            attr.grh.sgid_attr = null();
            // INVARIANT: rdma_cm has set the type, and the pointer was just cleared.
            Ok(Group { attr })
        }
        c::RDMA_CM_EVENT_MULTICAST_ERROR => to_result(event.status.min(0)).and(Err(EIO)),
        _ => return 0,
    };
    *answer.lock() = Some(result);
    0
}
