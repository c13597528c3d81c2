// SPDX-License-Identifier: GPL-2.0

//! The health of a port: its link, its interface, its QP 1 and its counters.

use super::{types::QpState, Port, Transport};
use crate::{
    sys::{self, c, compat::EOPNOTSUPP},
    util::text::Named,
};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
};

/// The names of the physical states, from 1 on.
const PHYSICAL_STATES: [&str; 7] = [
    "Sleep", "Polling", "Disabled", "Training", "LinkUp", "Recovery", "PhyTest",
];
/// The Mb/s of one lane, for each bit of `enum ib_port_speed`.
const LANE_MBPS: [u64; 9] = [
    2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000, 200_000,
];
/// The lanes, for each bit of `enum ib_port_width`.
const LANES: [u64; 5] = [1, 4, 8, 12, 2];

/// What a driver says of a link. What it leaves out, or gives in an unknown form, is absent.
#[derive(Clone, Copy)]
pub(crate) struct Link {
    /// Its physical state.
    pub(crate) physical_state: Option<&'static str>,
    /// Its rate, as sysfs works it out.
    pub(crate) mbps: Option<u64>,
    /// Its active MTU in bytes.
    pub(crate) mtu: Option<u32>,
    /// On InfiniBand, the port's LID.
    pub(crate) lid: Option<u32>,
    /// On InfiniBand, that of its subnet manager.
    pub(crate) sm_lid: Option<u32>,
}

/// A port's network interface.
pub(crate) struct NetdevInfo {
    /// Its name.
    pub(crate) name: [u8; 16],
    /// How often it has lost its carrier.
    pub(crate) carrier_downs: u32,
}

impl Port<'_> {
    /// Asks the driver about the link.
    #[inline(never)]
    pub(crate) fn link(self) -> Result<Link> {
        let attr = self.query()?;
        let by_bit = |table: &[u64], bit: u16| table.get(bit.trailing_zeros() as usize).copied();
        let lanes = by_bit(&LANES, attr.active_width.into());
        let lane = by_bit(&LANE_MBPS, attr.active_speed);
        let physical = usize::from(attr.phys_state).checked_sub(1);
        let is_infiniband = self.transport() == Transport::InfiniBand;
        Ok(Link {
            physical_state: physical.and_then(|index| PHYSICAL_STATES.get(index).copied()),
            mbps: lanes.zip(lane).map(|(lanes, lane)| lanes * lane),
            // Omni-Path continues the series up to 8 KiB.
            mtu: (1..=6)
                .contains(&attr.active_mtu)
                .then(|| 128 << attr.active_mtu),
            lid: is_infiniband.then_some(attr.lid),
            sm_lid: is_infiniband.then_some(attr.sm_lid),
        })
    }

    /// Returns the port's network interface, if it has one.
    pub(crate) fn netdev(self) -> Option<NetdevInfo> {
        self.with_netdev(|netdev| {
            let mut name = [0; 16];
            // SAFETY: The netdev is valid, and the name has `IFNAMSIZ` bytes.
            let carrier_downs = unsafe { c::rdmastress_netdev_info(netdev, name.as_mut_ptr()) };
            NetdevInfo {
                name,
                carrier_downs,
            }
        })
    }

    /// Asks the driver for the state of the MAD layer's QP 1, unless there is none to be had.
    #[inline(never)]
    pub(crate) fn qp1_state(self) -> Option<Result<QpState>> {
        // The core tells the special QPs of a device's ports apart in this way.
        let id = self.number().checked_mul(1 << 24)? | 1;
        // SAFETY: The device is valid, and the core takes any ID.
        let entry =
            unsafe { c::rdma_restrack_get_byid(self.device().as_ptr(), c::RDMA_RESTRACK_QP, id) };
        let entry = from_err_ptr(entry).ok()?;
        let mut attr = c::ib_qp_attr::default();
        let mut init = c::ib_qp_init_attr::default();
        // SAFETY: The entry is that of a QP, which the reference keeps until it is dropped here.
        // Both structures may be written. The core's netlink interface makes the same query.
        let result = unsafe {
            let qp = kernel::container_of!(entry, c::ib_qp, res);
            let result = c::ib_query_qp(qp, &mut attr, c::IB_QP_STATE as c_int, &mut init);
            c::rdma_restrack_put(entry);
            to_result(result)
        };
        let state = QpState::ALL.get(attr.qp_state as usize).copied();
        match result {
            Err(EOPNOTSUPP) => None,
            _ => result.map(|()| state).transpose(),
        }
    }

    /// Reads the counter `name` in the port's sysfs `directory`, if it has that.
    #[inline(never)]
    pub(crate) fn counter(self, directory: &str, name: &str) -> Option<u64> {
        // The sysfs that a worker reads is that of the initial network namespace.
        // SAFETY: The device is valid.
        if !unsafe { c::rdmastress_is_in_init_net(self.device().as_ptr()) } {
            return None;
        }
        let (device, port) = (self.device().name(), self.number());
        let text = sys::read_sysfs(format_args!(
            "class/infiniband/{device}/ports/{port}/{directory}/{name}"
        ));
        let text = text.ok()?;
        core::str::from_utf8(&text).ok()?.trim().parse().ok()
    }
}
