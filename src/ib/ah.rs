// SPDX-License-Identifier: GPL-2.0

//! Address vectors and address handles.

use super::{
    types::{
        path::{choose_gid, choose_pkey, loopback_dlid, GidEntry, PkeyEntry},
        Object,
    },
    Handle, Pd, Port, Transport,
};
use crate::sys::{
    c,
    compat::{EADDRNOTAVAIL, EOPNOTSUPP},
};
use core::{net::IpAddr, ptr::null_mut};
use kernel::{error::to_result, prelude::*};

/// The address vector from a port to itself.
///
/// # Invariants
///
/// The type of `attr` is set, and its only pointer, to the source GID, is null.
#[derive(Clone, Copy)]
pub(crate) struct AhAttr {
    pub(super) attr: c::rdma_ah_attr,
    pub(super) mtu: c::ib_mtu,
    /// The source and destination GID, if packets have a GRH.
    pub(crate) gid: Option<GidEntry>,
    /// The P_Key, unless the port is in no partition.
    pub(crate) pkey: Option<PkeyEntry>,
}

// SAFETY: By the invariant, the attributes are plain data.
unsafe impl Sync for AhAttr {}

impl AhAttr {
    /// Returns the path MTU.
    pub(crate) fn mtu_bytes(&self) -> u32 {
        128 << self.mtu.min(c::IB_MTU_4096)
    }

    /// Returns the address vector from `port` to itself.
    ///
    /// Fails with `EOPNOTSUPP` on iWARP and plain Ethernet, and with `EADDRNOTAVAIL` if the port
    /// has no usable GID.
    pub(crate) fn loopback(port: Port<'_>) -> Result<Self> {
        Self::through(port, None)
    }

    /// Like [`Self::loopback`]. On RoCE, the GID is that of `ip` if one is given.
    pub(crate) fn through(port: Port<'_>, ip: Option<IpAddr>) -> Result<Self> {
        if matches!(port.transport(), Transport::Iwarp | Transport::Ethernet) {
            return Err(EOPNOTSUPP);
        }
        let device = port.device().as_ptr();
        let number = port.number();
        let port_attr = port.query()?;
        let mut attr = c::rdma_ah_attr {
            // SAFETY: The device and the port are valid.
            type_: unsafe { c::rdmastress_ah_find_type(device, number) },
            port_num: number,
            ..Default::default()
        };
        let dlid = loopback_dlid(port_attr.lid, attr.type_ == c::RDMA_AH_ATTR_TYPE_OPA);
        // SAFETY: `attr` is valid, and its type is set.
        unsafe { c::rdmastress_ah_set_dlid(&mut attr, dlid) };

        let is_roce = port.transport() == Transport::Roce;
        // SAFETY: The device and the port are valid.
        let needs_grh = is_roce || unsafe { c::rdmastress_is_grh_required(device, number) };
        let gid = needs_grh
            .then(|| choose_gid(&port.gids()?, ip.filter(|_| is_roce)).ok_or(EADDRNOTAVAIL));
        let gid = gid.transpose()?;
        if let Some(entry) = gid {
            attr.grh.dgid.raw = entry.gid.octets();
            attr.grh.sgid_index = entry.index;
            attr.grh.hop_limit = 1;
            attr.ah_flags = c::IB_AH_GRH as u8;
            // The core resolves the destination MAC only for user processes. Hardware needs it.
            if is_roce {
                let dmac = port.mac_of_gid(entry.index).map_err(|_| EADDRNOTAVAIL)?;
                attr.__bindgen_anon_1.roce = c::roce_ah_attr { dmac };
            }
        }
        // INVARIANT: The type was set above, and the pointer never.
        Ok(Self {
            attr,
            mtu: port_attr.active_mtu.max(c::IB_MTU_256),
            gid,
            pkey: choose_pkey(port.pkeys()),
        })
    }
}

/// An address handle.
///
/// # Invariants
///
/// `raw` is an AH of `pd` that this value owns.
pub(crate) struct Ah<'a> {
    pub(super) raw: Handle<c::ib_ah>,
    pub(super) pd: &'a Pd<'a>,
}

impl<'a> Ah<'a> {
    /// Creates an AH for `path`.
    pub(crate) fn new(pd: &'a Pd<'a>, path: &AhAttr) -> Result<Self> {
        let mut attr = path.attr;
        // SAFETY: The PD is valid, and the attributes point to nothing.
        let raw =
            unsafe { c::rdma_create_ah(pd.raw.as_ptr(), &mut attr, c::RDMA_CREATE_AH_SLEEPABLE) };
        let raw = Handle::new(raw).map_err(|error| pd.device.record_refusal(Object::Ah, error))?;
        // INVARIANT: Just created.
        Ok(Self { raw, pd })
    }

    /// Gives the AH another address vector.
    pub(crate) fn modify(&mut self, path: &AhAttr) -> Result {
        let mut attr = path.attr;
        // SAFETY: The AH is valid by the invariant, and the attributes point to nothing. The core
        // replaces the AH's GID reference without a lock, which `&mut self` makes safe.
        to_result(unsafe { c::rdma_modify_ah(self.raw.as_ptr(), &mut attr) })
    }

    /// Asks the driver for the attributes.
    pub(crate) fn query(&self) -> Result {
        let mut attr = c::rdma_ah_attr::default();
        // SAFETY: The AH is valid by the invariant, and `attr` may be written.
        to_result(unsafe { c::rdma_query_ah(self.raw.as_ptr(), &mut attr) })
    }
}

impl Drop for Ah<'_> {
    fn drop(&mut self) {
        let flags = c::RDMA_DESTROY_AH_SLEEPABLE;
        // SAFETY: By the invariant we own the AH.
        let result = unsafe { c::rdma_destroy_ah_user(self.raw.as_ptr(), flags, null_mut()) };
        self.pd.device.record_destroy(result);
    }
}
