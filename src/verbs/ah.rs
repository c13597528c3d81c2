// SPDX-License-Identifier: GPL-2.0

//! Address vectors and address handles.

use super::{Handle, Pd, Port, Transport};
use crate::sys::{
    c,
    compat::{EADDRNOTAVAIL, EOPNOTSUPP},
};
use core::{net::IpAddr, ptr::null_mut};
use kernel::{error::to_result, prelude::*};

/// The way from a port to itself.
#[derive(Clone, Copy)]
pub(crate) struct Path {
    pub(super) attr: c::rdma_ah_attr,
    pub(super) mtu: c::ib_mtu,
}

// SAFETY: The only pointer in the attributes, to the source GID, is null.
unsafe impl Sync for Path {}

impl Path {
    /// Finds the path.
    ///
    /// Fails with `EOPNOTSUPP` on iWARP, and with `EADDRNOTAVAIL` if the port has no usable GID.
    pub(crate) fn loopback(port: Port<'_>) -> Result<Self> {
        Self::through(port, None)
    }

    /// Like [`Self::loopback`]. On RoCE, the GID is that of `ip` if one is given.
    pub(crate) fn through(port: Port<'_>, ip: Option<IpAddr>) -> Result<Self> {
        let wanted = ip
            .filter(|_| port.transport() == Transport::Roce)
            .map(|ip| match ip {
                IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
                IpAddr::V6(ip) => ip.octets(),
            });
        if port.transport() == Transport::Iwarp {
            return Err(EOPNOTSUPP);
        }
        let (device, number) = (port.device().as_ptr(), port.number());
        let state = port.query()?;
        let mut attr = c::rdma_ah_attr {
            // SAFETY: The device and the port are valid.
            type_: unsafe { c::rdmastress_ah_find_type(device, number) },
            port_num: number,
            ..Default::default()
        };
        // A port that no subnet manager has seen has LID 0, which is reserved.
        // SAFETY: `attr` is valid, and its type is set.
        unsafe { c::rdmastress_ah_set_dlid(&mut attr, state.lid.max(1)) };

        // SAFETY: The device and the port are valid.
        let global = unsafe { c::rdmastress_is_grh_required(device, number) };
        if global || port.transport() == Transport::Roce {
            let mut indexes = (0..=u8::MAX).take(state.gid_tbl_len.max(0) as usize);
            let found = indexes.any(|index| {
                let is_routed = route_to_gid(port, index, &mut attr).is_ok();
                // SAFETY: A GID is plain bytes.
                let gid = unsafe { attr.grh.dgid.raw };
                is_routed && wanted.is_none_or(|it| it == gid)
            });
            found.then_some(()).ok_or(EADDRNOTAVAIL)?;
        }
        let mtu = state.active_mtu.max(c::IB_MTU_256);
        Ok(Self { attr, mtu })
    }
}

/// Makes the port's GID at `index` both the source and the destination of `attr`.
fn route_to_gid(port: Port<'_>, index: u8, attr: &mut c::rdma_ah_attr) -> Result {
    let device = port.device().as_ptr();
    // SAFETY: The device and the port are valid.
    let gid = unsafe { c::rdma_get_gid_attr(device, port.number(), index.into()) };
    let gid = Handle::new(gid.cast_mut())?.0;
    // SAFETY: We hold a reference to the entry, whose GID is constant.
    attr.grh.dgid = unsafe { (*gid).gid };
    (attr.grh.sgid_index, attr.grh.hop_limit) = (index, 1);
    attr.ah_flags = c::IB_AH_GRH as u8;

    // The core resolves the destination MAC only for user processes. rxe would not miss it.
    let result = match port.transport() {
        // SAFETY: We hold a reference to the entry, and `dmac` has room for a MAC address.
        Transport::Roce => to_result(unsafe {
            let mac = &raw mut attr.__bindgen_anon_1.roce.dmac;
            c::rdma_read_gid_l2_fields(gid, null_mut(), mac.cast())
        }),
        _ => Ok(()),
    };
    // SAFETY: This drops the reference taken above.
    unsafe { c::rdma_put_gid_attr(gid) };
    result
}

/// An address handle.
///
/// # Invariants
///
/// `raw` is an AH of `pd` that this value owns.
pub(crate) struct Ah<'a> {
    pub(super) raw: Handle<c::ib_ah>,
    pd: &'a Pd<'a>,
}

impl<'a> Ah<'a> {
    /// Creates an AH for `path`.
    pub(crate) fn new(pd: &'a Pd<'a>, path: &Path) -> Result<Self> {
        let mut attr = path.attr;
        // SAFETY: The PD is valid, and the attributes point to nothing.
        let raw = unsafe { c::rdma_create_ah(pd.raw.0, &mut attr, c::RDMA_CREATE_AH_SLEEPABLE) };
        let raw = Handle::new(raw)?;
        // INVARIANT: Just created.
        Ok(Self { raw, pd })
    }

    /// Makes the AH one for `path`.
    pub(crate) fn modify(&self, path: &Path) -> Result {
        let mut attr = path.attr;
        // SAFETY: The AH is valid by the invariant, and the attributes point to nothing.
        to_result(unsafe { c::rdma_modify_ah(self.raw.0, &mut attr) })
    }

    /// Asks the driver for the attributes.
    pub(crate) fn query(&self) -> Result {
        let mut attr = c::rdma_ah_attr::default();
        // SAFETY: The AH is valid by the invariant, and `attr` may be written.
        to_result(unsafe { c::rdma_query_ah(self.raw.0, &mut attr) })
    }
}

impl Drop for Ah<'_> {
    fn drop(&mut self) {
        let flags = c::RDMA_DESTROY_AH_SLEEPABLE;
        // SAFETY: By the invariant we own the AH.
        let result = unsafe { c::rdma_destroy_ah_user(self.raw.0, flags, null_mut()) };
        self.pd.device.destroyed(result);
    }
}
