// SPDX-License-Identifier: GPL-2.0

//! Verbs with arguments that a driver should refuse. What is granted all the same is destroyed.

use super::{types::QpCap, AhAttr, Cq, Device, Mr, Pd, Port, Qp, QpSpec, Srq};
use crate::{
    sys::{c, compat::EOPNOTSUPP},
    util::text::named,
};
use core::ptr::null_mut;
use kernel::{error::to_result, prelude::*};

/// Creates a CQ, and returns its size. A size of 0 makes the core warn.
///
/// Fails with `EOPNOTSUPP` for a vector past the last, if the driver would use it as an index.
pub(crate) fn cq(device: &Device, cqe: u32, comp_vector: u32, flags: u32) -> Result<u32> {
    if comp_vector >= device.vectors() && !device.properties().validates_creates {
        return Err(EOPNOTSUPP);
    }
    let attr = c::ib_cq_init_attr {
        cqe,
        comp_vector,
        flags,
    };
    Cq::create(device, attr, Default::default()).map(|cq| cq.entries())
}

/// Sets the event moderation of a CQ.
pub(crate) fn set_moderation(cq: &Cq<'_>, count: u16, micros: u16) -> Result {
    // SAFETY: The CQ is valid by its type invariant, and the core checks that there is a method.
    to_result(unsafe { c::rdma_set_cq_moderation(cq.raw.as_ptr(), count, micros) })
}

named! {
    /// What is wrong with the attributes of a new QP, apart from its sizes.
    BadQpInit {
        /// Nothing.
        None = "",
        /// A second GSI QP on the port.
        Gsi = "the type GSI",
        /// A second SMI QP, or one on a port that has no subnet.
        Smi = "the type SMI",
        /// A type that few drivers have.
        RawPacket = "the type RAW_PACKET",
        /// A type that no driver has.
        RawIpv6 = "the type RAW_IPV6",
        /// An XRC requester.
        Xrc = "the type XRC_INI",
        /// A null send CQ, which hardware drivers do not check for.
        NoSendCq = "no send CQ",
        /// A null receive CQ, which they do not check for either.
        NoRecvCq = "no receive CQ",
        /// Neither `IB_SIGNAL_ALL_WR` nor `IB_SIGNAL_REQ_WR`.
        Signalling = "an unknown sq_sig_type",
    }
}

/// Creates a QP with `flags` as its `create_flags`, and returns its sizes or the driver's refusal.
///
/// Fails with `EOPNOTSUPP` for a flag or an attribute that the driver does not check.
pub(crate) fn qp(spec: &QpSpec<'_>, bad_init: BadQpInit, flags: u32) -> Result<Result<QpCap>> {
    // The other flags are for user processes. mlx5 takes one of them from the kernel too, and then
    // frees a QP that it has not destroyed.
    const FOR_KERNEL: c::ib_qp_create_flags = c::IB_QP_CREATE_IPOIB_UD_LSO
        | c::IB_QP_CREATE_BLOCK_MULTICAST_LOOPBACK
        | c::IB_QP_CREATE_NETIF_QP
        | c::IB_QP_CREATE_INTEGRITY_EN
        | c::IB_QP_CREATE_NETDEV_USE;
    let validates = spec.port.device().properties().validates_creates;
    if flags & !FOR_KERNEL as u32 != 0 && !validates {
        return Err(EOPNOTSUPP);
    }
    let alter = |init: &mut c::ib_qp_init_attr| {
        init.create_flags = flags;
        // Sizes for receives beside an SRQ are one of the misuses.
        init.cap.max_recv_wr = spec.queues.recv_wr;
        init.cap.max_recv_sge = spec.queues.recv_sge;
        match bad_init {
            BadQpInit::None => (),
            BadQpInit::RawPacket => init.qp_type = c::IB_QPT_RAW_PACKET,
            BadQpInit::RawIpv6 => init.qp_type = c::IB_QPT_RAW_IPV6,
            BadQpInit::Signalling => init.sq_sig_type = 2,
            BadQpInit::Xrc => init.qp_type = c::IB_QPT_XRC_INI,
            BadQpInit::Gsi => init.qp_type = c::IB_QPT_GSI,
            BadQpInit::Smi => init.qp_type = c::IB_QPT_SMI,
            BadQpInit::NoSendCq => init.send_cq = null_mut(),
            BadQpInit::NoRecvCq => init.recv_cq = null_mut(),
        }
    };
    let is_checked = matches!(
        bad_init,
        BadQpInit::None | BadQpInit::RawPacket | BadQpInit::RawIpv6 | BadQpInit::Signalling
    );
    if !is_checked && !validates {
        return Err(EOPNOTSUPP);
    }
    // SAFETY: `alter` stores only null pointers, and only values that this driver checks.
    // The QP is dropped at once.
    let created = unsafe { Qp::create_altered(spec, alter) }.map(|(_, granted)| granted);
    // Such a QP may be of another type than `spec`, so it shows nothing about support for that.
    if bad_init != BadQpInit::None {
        return Ok(created);
    }
    Ok(spec.classify(created))
}

/// Creates an SRQ with a limit, and returns its sizes.
pub(crate) fn srq(pd: &Pd<'_>, requests: u32, sges: u32, limit: u32) -> Result<QpCap> {
    Srq::create(pd, requests, sges, limit, None).map(|(_, granted)| granted)
}

named! {
    /// A type of MR. `IB_MR_TYPE_INTEGRITY` is left out, since the core warns about it.
    MrType {
        /// The usual type.
        Pages = "MEM_REG",
        /// A type that only some adapters have.
        Gaps = "SG_GAPS",
        /// Device memory, which `ib_alloc_mr` is not for.
        Device = "DM",
        /// User memory, which it is not for either.
        User = "USER",
        /// All memory, which it is not for either.
        Dma = "DMA",
    }
}

/// Allocates an MR.
pub(crate) fn mr(pd: &Pd<'_>, mr_type: MrType, pages: u32) -> Result {
    let mr_type = match mr_type {
        MrType::Pages => c::IB_MR_TYPE_MEM_REG,
        MrType::Gaps => c::IB_MR_TYPE_SG_GAPS,
        MrType::Device => c::IB_MR_TYPE_DM,
        MrType::User => c::IB_MR_TYPE_USER,
        MrType::Dma => c::IB_MR_TYPE_DMA,
    };
    Mr::of_type(pd, mr_type, pages).map(drop)
}

named! {
    /// What is wrong with an address vector.
    BadAhAttr {
        /// No port has this number.
        Port = "port 0",
        /// The highest index that a GRH can name, which is seldom in use.
        Gid = "source GID 255",
        /// No GRH, which RoCE needs.
        NoGrh = "no GRH",
        /// A reserved LID.
        NoLid = "LID 0",
        /// A rate that does not exist.
        Rate = "a static rate of 255",
    }
}

impl AhAttr {
    /// Returns these attributes with one of them wrong.
    pub(crate) fn with(mut self, bad_attr: BadAhAttr) -> Self {
        let attr = &mut self.attr;
        match bad_attr {
            BadAhAttr::Port => attr.port_num = 0,
            BadAhAttr::Gid => {
                attr.grh.sgid_index = u8::MAX;
                attr.ah_flags = c::IB_AH_GRH as u8;
            }
            BadAhAttr::NoGrh => attr.ah_flags = 0,
            // SAFETY: `attr` is valid, and its type is set.
            BadAhAttr::NoLid => unsafe { c::rdmastress_ah_set_dlid(attr, 0) },
            BadAhAttr::Rate => attr.static_rate = u8::MAX,
        }
        self
    }
}

named! {
    /// A query of a port.
    PortQuery {
        /// Its attributes.
        Port = "ib_query_port",
        /// An entry of its GID table.
        Gid = "rdma_query_gid",
        /// An entry of its P_Key table.
        Pkey = "ib_query_pkey",
    }
}

/// Queries entry `index` of the port `number`. Neither needs to exist.
pub(crate) fn query_port(device: &Device, number: u32, query: PortQuery, index: u16) -> Result {
    // mlx5 takes this index for the whole table, and writes all of it to the one P_Key.
    if index == u16::MAX {
        return Err(EINVAL);
    }
    let device = device.as_ptr();
    // SAFETY: The device is valid, and each result may be written. The core checks the port and the
    // GID index, and the driver or its firmware checks the P_Key index.
    to_result(unsafe {
        match query {
            PortQuery::Port => c::ib_query_port(device, number, &mut Default::default()),
            PortQuery::Gid => {
                c::rdma_query_gid(device, number, index.into(), &mut Default::default())
            }
            PortQuery::Pkey => c::ib_query_pkey(device, number, index, &mut 0),
        }
    })
}

/// Returns the length of the table that `query` reads.
pub(crate) fn table_length(port: Port<'_>, query: PortQuery) -> Result<u16> {
    let attr = port.query()?;
    Ok(match query {
        PortQuery::Port => 1,
        PortQuery::Gid => attr.gid_tbl_len.try_into().unwrap_or(u16::MAX),
        PortQuery::Pkey => attr.pkey_tbl_len,
    })
}

/// Attaches a QP to a GID if `attach` is set, and then detaches it. `is_group` picks a multicast GID.
pub(crate) fn detach_multicast(qp: &Qp<'_>, is_group: bool, attach: bool) -> Result {
    const LID: u16 = 0xc123;
    // A transient group that no packet leaves the node for.
    let mut gid = c::ib_gid {
        raw: *b"\xff\x11\0\0\0\0rdmastress",
    };
    if !is_group {
        gid.raw = [0xfe; 16];
    }
    // SAFETY: The QP is valid by its type invariant, the core checks its type and the GID, and the
    // GID is copied before each call returns.
    unsafe {
        if attach {
            to_result(c::ib_attach_mcast(qp.raw.as_ptr(), &mut gid, LID))?;
        }
        to_result(c::ib_detach_mcast(qp.raw.as_ptr(), &mut gid, LID))
    }
}
