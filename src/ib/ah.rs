// SPDX-License-Identifier: GPL-2.0

//! Address vectors and address handles.

use super::{
    types::{
        path::{choose_gid, choose_pkey, loopback_dlid, GidEntry, PathSummary, PortAddress},
        Object,
    },
    Handle, Pd, Port, Transport,
};
use crate::{
    sys::{
        c,
        compat::{EADDRNOTAVAIL, EOPNOTSUPP},
    },
    util::error::{error, DetailedError},
};
use core::{
    net::Ipv6Addr,
    ptr::{null, null_mut},
};
use kernel::{error::to_result, prelude::*};

fn mtu_bytes(mtu: c::ib_mtu) -> u16 {
    128 << mtu.clamp(c::IB_MTU_256, c::IB_MTU_4096)
}

/// Returns the code of an MTU of `bytes`, which is a power of two.
pub(super) fn ib_mtu(bytes: u16) -> c::ib_mtu {
    (bytes.max(256) >> 7).trailing_zeros()
}

impl Port<'_> {
    /// Returns the port's address, with the GID and the P_Key of these indices or else its defaults.
    ///
    /// A GID that is given implies a GRH. Fails with `EOPNOTSUPP` on iWARP and plain Ethernet, and
    /// with `EADDRNOTAVAIL` if an entry is missing. The message completes a sentence about the port.
    #[inline(never)]
    pub(crate) fn address(
        self,
        gid: Option<u8>,
        pkey: Option<u16>,
    ) -> Result<PortAddress, DetailedError> {
        if matches!(self.transport(), Transport::Iwarp | Transport::Ethernet) {
            return Err(error!(EOPNOTSUPP, "is neither InfiniBand nor RoCE"));
        }
        // SAFETY: The device and the port are valid.
        let is_grh_required =
            unsafe { c::rdmastress_is_grh_required(self.device().as_ptr(), self.number()) };
        let needs_grh = gid.is_some() || is_grh_required || self.transport() == Transport::Roce;
        let gid = match gid {
            Some(index) => Some(
                self.gid(index)
                    .ok_or_else(|| error!(EADDRNOTAVAIL, "has no GID of index {index}"))?,
            ),
            None => choose_gid(&self.gids()?, None),
        };
        if needs_grh && gid.is_none() {
            return Err(error!(EADDRNOTAVAIL, "has no usable GID"));
        }
        let pkey = match pkey {
            Some(index) => Some(
                self.pkey(index)
                    .ok_or_else(|| error!(EADDRNOTAVAIL, "has no P_Key of index {index}"))?,
            ),
            None => choose_pkey(self.pkeys()),
        };
        let attr = self.query()?;
        let (_, max_reads) = self.device().reads();
        Ok(PortAddress {
            lid: attr.lid,
            gid,
            needs_grh,
            pkey,
            mtu: mtu_bytes(attr.active_mtu),
            max_reads: max_reads.try_into().unwrap_or(u8::MAX),
        })
    }
}

/// The address vector from a port to itself or to another.
///
/// # Invariants
///
/// The type of `attr` is set, and its only pointer, to the source GID, is null.
#[derive(Clone, Copy)]
pub(crate) struct AhAttr {
    pub(super) attr: c::rdma_ah_attr,
    /// The source GID, the P_Key and the path MTU.
    pub(crate) summary: PathSummary,
}

// SAFETY: By the invariant, the attributes are plain data.
unsafe impl Sync for AhAttr {}

impl AhAttr {
    /// Returns the index of the P_Key.
    pub(crate) fn pkey_index(&self) -> u16 {
        self.summary.pkey.map_or(0, |entry| entry.index)
    }

    /// Returns the path MTU.
    pub(crate) fn mtu_bytes(&self) -> u32 {
        self.summary.mtu.into()
    }

    pub(super) fn mtu(&self) -> c::ib_mtu {
        ib_mtu(self.summary.mtu)
    }

    /// Returns the destination GID, if packets have a GRH.
    pub(crate) fn dgid(&self) -> Option<Ipv6Addr> {
        // SAFETY: Any bytes are a GID.
        let dgid = unsafe { self.attr.grh.dgid.raw };
        self.summary.gid.map(|_| dgid.into())
    }

    /// Returns the address vector from `port` to itself. Fails as [`Port::address`] does.
    #[inline(never)]
    pub(crate) fn loopback(port: Port<'_>) -> Result<Self> {
        let address = port.address(None, None).map_err(|error| error.errno)?;
        Self::between(port, &address, &address, 0)
    }

    /// Returns the address vector from `port`, whose address is `own`, to `peer` on the same subnet
    /// or, with RoCE v2, wherever the routing tables lead.
    ///
    /// Fails with `EHOSTUNREACH` if the MAC address of the next hop cannot be found.
    #[inline(never)]
    pub(crate) fn between(
        port: Port<'_>,
        own: &PortAddress,
        peer: &PortAddress,
        traffic_class: u8,
    ) -> Result<Self> {
        let mut attr = c::rdma_ah_attr {
            // SAFETY: The device and the port are valid.
            type_: unsafe { c::rdmastress_ah_find_type(port.device().as_ptr(), port.number()) },
            port_num: port.number(),
            ..Default::default()
        };
        attr.grh.traffic_class = traffic_class;
        let dlid = loopback_dlid(peer.lid, attr.type_ == c::RDMA_AH_ATTR_TYPE_OPA);
        // SAFETY: `attr` is valid, and its type is set.
        unsafe { c::rdmastress_ah_set_dlid(&mut attr, dlid) };
        let summary = PathSummary {
            gid: None,
            pkey: own.pkey,
            mtu: own.mtu,
        };
        // INVARIANT: The type was set above, and the pointer never.
        let mut path = Self { attr, summary };
        path.set_ends(port, own, peer)?;
        Ok(path)
    }

    /// Takes the path that rdma_cm has given a QP of `port`.
    ///
    /// # Safety
    ///
    /// The type of `attr.ah_attr` must be set.
    pub(super) unsafe fn from_qp_attr(port: Port<'_>, attr: &c::ib_qp_attr) -> Result<Self> {
        let mut ah_attr = attr.ah_attr;
        ah_attr.grh.sgid_attr = null();
        let has_grh = ah_attr.ah_flags & c::IB_AH_GRH as u8 != 0;
        let gid = has_grh.then(|| port.gid(ah_attr.grh.sgid_index).ok_or(EADDRNOTAVAIL));
        let summary = PathSummary {
            gid: gid.transpose()?,
            pkey: port.pkey(attr.pkey_index),
            mtu: mtu_bytes(attr.path_mtu),
        };
        // INVARIANT: The caller guarantees the type, and the pointer was cleared.
        Ok(Self {
            attr: ah_attr,
            summary,
        })
    }

    /// Takes the GIDs and the P_Key from `own` and `peer`, and lowers the MTU to suit both. The
    /// DLID, the service level and the rate stay. Fails as [`Self::between`] does.
    #[inline(never)]
    pub(crate) fn set_ends(
        &mut self,
        port: Port<'_>,
        own: &PortAddress,
        peer: &PortAddress,
    ) -> Result {
        self.summary.pkey = own.pkey;
        self.summary.mtu = self.summary.mtu.min(own.mtu).min(peer.mtu);
        if !own.needs_grh && !peer.needs_grh {
            return Ok(());
        }
        let (source, destination) = own.gid.zip(peer.gid).ok_or(EADDRNOTAVAIL)?;
        if port.transport() == Transport::Roce {
            // Without a flow label, the driver gives each QP a UDP source port of its own.
            self.attr.grh.flow_label = 0;
            if self.summary.gid != Some(source) || self.dgid() != Some(destination.gid) {
                self.set_next_hop(port, &source, &destination)?;
            }
        }
        self.summary.gid = Some(source);
        self.attr.grh.dgid.raw = destination.gid.octets();
        self.attr.grh.sgid_index = source.index;
        self.attr.grh.hop_limit = self.attr.grh.hop_limit.max(1);
        self.attr.ah_flags |= c::IB_AH_GRH as u8;
        Ok(())
    }

    /// The core resolves the destination MAC only for user processes. Hardware needs it.
    fn set_next_hop(
        &mut self,
        port: Port<'_>,
        source: &GidEntry,
        destination: &GidEntry,
    ) -> Result {
        let (dmac, hop_limit) = if source.gid == destination.gid {
            let own = port.mac_of_gid(source.index);
            (own.map_err(|_| EADDRNOTAVAIL)?, 1)
        } else if let Some(mac) = destination.embedded_mac() {
            (mac, 1)
        } else {
            port.resolve_next_hop(source.index, destination.gid)?
        };
        self.attr.__bindgen_anon_1.roce = c::roce_ah_attr { dmac };
        self.attr.grh.hop_limit = hop_limit;
        Ok(())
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
