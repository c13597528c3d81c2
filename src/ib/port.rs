// SPDX-License-Identifier: GPL-2.0

//! A port of a device.

use super::{types::path::PkeyEntry, Device};
use crate::{
    sys::{c, Net},
    util::text::named,
};
use core::net::IpAddr;
use kernel::{error::to_result, prelude::*};

named! {
    /// The protocol of a port.
    Transport {
        /// InfiniBand or Omni-Path.
        InfiniBand = "infiniband",
        /// RDMA over Converged Ethernet.
        Roce = "roce",
        /// RDMA over TCP.
        Iwarp = "iwarp",
        /// None: the port has only raw packet QPs, as on mlx5 with RoCE off.
        Ethernet = "ethernet",
    }
}

/// How a network interface is related to a port.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Link {
    /// It is the port's own, or an IPoIB interface on it.
    Own,
    /// It is a VLAN on the port's own.
    Vlan,
    /// It is stacked on the port's own in another way, as a bond is, or the reverse.
    Stacked,
    /// It has nothing to do with the port.
    Unrelated,
}

/// A port.
///
/// # Invariants
///
/// `number` is that of a port of `device`.
#[derive(Clone, Copy)]
pub(crate) struct Port<'a> {
    device: &'a Device,
    number: u32,
}

impl<'a> Port<'a> {
    /// Returns the port of that number, if there is one.
    pub(crate) fn new(device: &'a Device, number: u32) -> Option<Self> {
        // SAFETY: The device is valid.
        let valid = unsafe { c::rdmastress_is_port_valid(device.as_ptr(), number) };
        // INVARIANT: Just checked.
        valid.then_some(Self { device, number })
    }

    /// Returns the device.
    pub(crate) fn device(self) -> &'a Device {
        self.device
    }

    /// Returns the number.
    pub(crate) fn number(self) -> u32 {
        self.number
    }

    /// Returns the protocol.
    pub(crate) fn transport(self) -> Transport {
        let device = self.device.as_ptr();
        let number = self.number;
        // SAFETY: The device is valid, and by the invariant so is the port.
        let (iwarp, roce, link_layer) = unsafe {
            (
                c::rdmastress_protocol_iwarp(device, number),
                c::rdmastress_protocol_roce(device, number),
                c::rdma_port_get_link_layer(device, number),
            )
        };
        if iwarp {
            Transport::Iwarp
        } else if roce {
            Transport::Roce
        } else if link_layer == c::IB_LINK_LAYER_ETHERNET {
            Transport::Ethernet
        } else {
            Transport::InfiniBand
        }
    }

    /// Returns the logical state. This asks the core's cache, so it cannot hang.
    fn state(self) -> c::ib_port_state {
        let mut state = c::IB_PORT_NOP;
        // SAFETY: The device is valid, and `state` may be written.
        unsafe { c::ib_get_cached_port_state(self.device.as_ptr(), self.number, &mut state) };
        state
    }

    /// Tells whether the port is active. This cannot hang.
    pub(crate) fn is_active(self) -> bool {
        self.state() == c::IB_PORT_ACTIVE
    }

    /// Returns the logical state, as `rdma link` shows it.
    pub(crate) fn state_name(self) -> &'static str {
        match self.state() {
            c::IB_PORT_DOWN => "DOWN",
            c::IB_PORT_INIT => "INIT",
            c::IB_PORT_ARMED => "ARMED",
            c::IB_PORT_ACTIVE => "ACTIVE",
            c::IB_PORT_ACTIVE_DEFER => "ACTIVE_DEFER",
            _ => "NOP",
        }
    }

    /// Returns the P_Key table, from the core's cache.
    pub(crate) fn pkeys(self) -> impl Iterator<Item = PkeyEntry> + 'a {
        (0..=u16::MAX).map_while(move |index| {
            let device = self.device.as_ptr();
            let mut pkey = 0;
            // SAFETY: The device is valid, `pkey` may be written, and the core checks the index.
            let result =
                unsafe { c::ib_get_cached_pkey(device, self.number, index.into(), &mut pkey) };
            (result == 0).then_some(PkeyEntry { index, pkey })
        })
    }

    /// Returns an entry of the P_Key table, if it is in use.
    pub(super) fn pkey(self, index: u16) -> Option<PkeyEntry> {
        let entry = self.pkeys().nth(index.into());
        entry.filter(|entry| entry.is_valid())
    }

    /// Calls `read` with the port's network interface, which is valid until that returns.
    pub(super) fn with_netdev<T>(self, read: impl FnOnce(*mut c::net_device) -> T) -> Option<T> {
        // SAFETY: The device is valid, and by the invariant so is the port.
        let netdev = unsafe { c::ib_device_get_netdev(self.device.as_ptr(), self.number) };
        if netdev.is_null() {
            return None;
        }
        let result = read(netdev);
        // SAFETY: `ib_device_get_netdev` gave us this reference.
        unsafe { c::rdmastress_dev_put(netdev) };
        Some(result)
    }

    /// Tells whether `name` is the port's network interface in `net`, or an IPoIB interface on it.
    pub(crate) fn has_interface(self, net: &Net, name: &CStr) -> bool {
        let device = self.device.as_ptr();
        // SAFETY: The device and the namespace are valid, and by the invariant so is the port.
        unsafe {
            c::rdmastress_port_has_netdev(device, self.number, net.as_ptr(), name.as_char_ptr())
        }
    }

    /// Returns the index of the port's network interface, if it has one in `net`.
    pub(crate) fn interface(self, net: &Net) -> Option<u32> {
        let index = self.with_netdev(|netdev| {
            // SAFETY: The netdev and the namespace are valid.
            unsafe { c::rdmastress_ifindex_in(netdev, net.as_ptr()) }
        });
        index.filter(|&index| index > 0).map(i32::unsigned_abs)
    }

    /// Returns how the interface of that index in `net` is related to the port.
    pub(crate) fn link_to(self, net: &Net, interface: u32) -> Link {
        let device = self.device.as_ptr();
        // SAFETY: The device and the namespace are valid, and by the invariant so is the port. Any
        // index may be looked up.
        let link = unsafe {
            c::rdmastress_port_link(device, self.number, net.as_ptr(), interface as c_int)
        };
        if link.is_own {
            Link::Own
        } else if link.is_vlan {
            Link::Vlan
        } else if link.is_stacked {
            Link::Stacked
        } else {
            Link::Unrelated
        }
    }

    /// Tells whether the GID table has an entry for `ip`.
    pub(crate) fn has_gid(self, ip: IpAddr) -> Result<bool> {
        Ok(self
            .gids()?
            .iter()
            .any(|entry| entry.gid.to_canonical() == ip))
    }

    /// Returns how many send requests the core adds to a QP for each of its `rdma_ctxs`.
    pub(crate) fn requests_per_context(self) -> u32 {
        // SAFETY: The device is valid, and by the invariant so is the port.
        unsafe { c::rdma_rw_max_send_wr(self.device.as_ptr(), self.number, 1, 0) }
    }

    /// Asks the driver for the attributes.
    pub(super) fn query(self) -> Result<c::ib_port_attr> {
        let mut attr = c::ib_port_attr::default();
        // SAFETY: The device is valid, and `attr` may be written.
        to_result(unsafe { c::ib_query_port(self.device.as_ptr(), self.number, &mut attr) })?;
        Ok(attr)
    }
}
