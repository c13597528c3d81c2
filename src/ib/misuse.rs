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
pub(crate) fn cq(device: &Device, cqe: u32, comp_vector: u32, flags: u32) -> Result<u32> {
    Cq::create(
        device,
        c::ib_cq_init_attr {
            cqe,
            comp_vector,
            flags,
        },
        Default::default(),
    )
    .map(|cq| cq.entries())
}

/// Returns how many completion vectors there are.
pub(crate) fn vectors(device: &Device) -> u32 {
    // SAFETY: The device is valid, and this is constant once it is registered.
    unsafe { (*device.as_ptr()).num_comp_vectors }.unsigned_abs()
}

/// Sets the event moderation of a CQ.
pub(crate) fn moderate(cq: &Cq<'_>, count: u16, micros: u16) -> Result {
    // SAFETY: The CQ is valid.
    to_result(unsafe { c::rdma_set_cq_moderation(cq.raw.as_ptr(), count, micros) })
}

named! {
    /// What is unusual about a QP, beside its sizes.
    BadQpInit {
        /// Nothing.
        None = "",
        /// The port has its one already.
        Gsi = "the type GSI",
        /// So it has of this, if it has any.
        Smi = "the type SMI",
        /// Few drivers have these.
        RawPacket = "the type RAW_PACKET",
        /// None has.
        RawIpv6 = "the type RAW_IPV6",
        /// An XRC requester.
        Xrc = "the type XRC_INI",
        /// Hardware drivers do not check for this.
        NoSendCq = "no send CQ",
        /// Nor for this.
        NoRecvCq = "no receive CQ",
        /// Neither all nor on request.
        Signalling = "an unknown sq_sig_type",
    }
}

/// Creates a QP with `flags` as its `create_flags`, and returns its sizes or the driver's refusal.
///
/// Fails with `EOPNOTSUPP` for a flag or an oddity that an adapter's driver does not expect.
pub(crate) fn qp(spec: &QpSpec<'_>, oddity: BadQpInit, flags: u32) -> Result<Result<QpCap>> {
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
        match oddity {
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
        oddity,
        BadQpInit::None | BadQpInit::RawPacket | BadQpInit::RawIpv6 | BadQpInit::Signalling
    );
    if !is_checked && !validates {
        return Err(EOPNOTSUPP);
    }
    // SAFETY: `alter` stores only null pointers, and only values that this driver checks.
    // The QP is dropped at once.
    let created = unsafe { Qp::create_altered(spec, alter) }.map(|(_, granted)| granted);
    // An odd QP may be of another type than `spec`, and so says nothing about that one.
    if oddity != BadQpInit::None {
        return Ok(created);
    }
    Ok(spec.classify(created))
}

/// Creates an SRQ with a limit, and returns its sizes.
pub(crate) fn srq(pd: &Pd<'_>, requests: u32, sges: u32, limit: u32) -> Result<QpCap> {
    Srq::create(pd, requests, sges, limit, None).map(|(_, granted)| granted)
}

named! {
    /// A type of MR. The core warns about the one for integrity.
    MrType {
        /// The usual.
        Pages = "MEM_REG",
        /// Some adapters have these.
        Gaps = "SG_GAPS",
        /// These are not for `ib_alloc_mr`.
        Device = "DM",
        /// Nor these.
        User = "USER",
        /// Nor these.
        Dma = "DMA",
    }
}

/// Allocates an MR.
pub(crate) fn mr(pd: &Pd<'_>, kind: MrType, pages: u32) -> Result {
    let kind = match kind {
        MrType::Pages => c::IB_MR_TYPE_MEM_REG,
        MrType::Gaps => c::IB_MR_TYPE_SG_GAPS,
        MrType::Device => c::IB_MR_TYPE_DM,
        MrType::User => c::IB_MR_TYPE_USER,
        MrType::Dma => c::IB_MR_TYPE_DMA,
    };
    Mr::of_type(pd, kind, pages).map(drop)
}

named! {
    /// What is wrong with an address vector.
    BadAhAttr {
        /// No port has this number.
        Port = "port 0",
        /// The last that a GRH can name, which is seldom in use.
        Gid = "source GID 255",
        /// RoCE needs one.
        NoGrh = "no GRH",
        /// A reserved LID.
        NoLid = "LID 0",
        /// A rate that does not exist.
        Rate = "a static rate of 255",
    }
}

impl AhAttr {
    /// Returns the path with something wrong.
    pub(crate) fn with(mut self, detour: BadAhAttr) -> Self {
        let attr = &mut self.attr;
        match detour {
            BadAhAttr::Port => attr.port_num = 0,
            BadAhAttr::Gid => (attr.grh.sgid_index, attr.ah_flags) = (u8::MAX, c::IB_AH_GRH as u8),
            BadAhAttr::NoGrh => attr.ah_flags = 0,
            // SAFETY: `attr` is valid, and its type is set.
            BadAhAttr::NoLid => unsafe { c::rdmastress_ah_set_dlid(attr, 0) },
            BadAhAttr::Rate => attr.static_rate = u8::MAX,
        }
        self
    }
}

named! {
    /// Something that a port is asked for.
    Question {
        /// Its attributes.
        Port = "ib_query_port",
        /// An entry of its GID table.
        Gid = "rdma_query_gid",
        /// An entry of its P_Key table.
        Pkey = "ib_query_pkey",
    }
}

/// Asks `question` of the port `number`, which need not exist, about the entry `index`.
pub(crate) fn ask(device: &Device, number: u32, question: Question, index: u16) -> Result {
    // mlx5 takes this index for the whole table, and writes all of it to the one P_Key.
    (index < u16::MAX).then_some(()).ok_or(EINVAL)?;
    let (mut attr, mut gid, mut pkey) = (c::ib_port_attr::default(), c::ib_gid::default(), 0);
    // SAFETY: The device is valid, the core checks the rest, and the answers may be written.
    to_result(unsafe {
        match question {
            Question::Port => c::ib_query_port(device.as_ptr(), number, &mut attr),
            Question::Gid => c::rdma_query_gid(device.as_ptr(), number, index.into(), &mut gid),
            Question::Pkey => c::ib_query_pkey(device.as_ptr(), number, index, &mut pkey),
        }
    })
}

/// Returns the length of the table that `question` is about.
pub(crate) fn entries(port: Port<'_>, question: Question) -> Result<u16> {
    let attr = port.query()?;
    Ok(match question {
        Question::Port => 1,
        Question::Gid => attr.gid_tbl_len.try_into().unwrap_or(u16::MAX),
        Question::Pkey => attr.pkey_tbl_len,
    })
}

/// Attaches a QP to a multicast group or, if `is_group` is false, to an address that is none.
/// It is detached again, and with `is_attached` false it is only detached.
pub(crate) fn join(qp: &Qp<'_>, is_group: bool, is_attached: bool) -> Result {
    const LID: u16 = 0xc123;
    // A transient group that no packet leaves the node for.
    let mut gid = c::ib_gid {
        raw: *b"\xff\x11\0\0\0\0rdmastress",
    };
    if !is_group {
        gid.raw = [0xfe; 16];
    }
    // SAFETY: The QP is valid, and the GID is copied at once.
    unsafe {
        if is_attached {
            to_result(c::ib_attach_mcast(qp.raw.as_ptr(), &mut gid, LID))?;
        }
        to_result(c::ib_detach_mcast(qp.raw.as_ptr(), &mut gid, LID))
    }
}
