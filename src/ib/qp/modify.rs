// SPDX-License-Identifier: GPL-2.0

//! Modifies and queries a QP.

use super::{qp_cap, Qp};
use crate::{
    ib::{
        ah::ib_mtu,
        types::{ConnParams, QpCap, QpState},
        AhAttr,
    },
    sys::c,
    util::text::{named, Named},
};
use kernel::{error::to_result, prelude::*};

/// The Q_Key of our datagram QPs.
pub(crate) const QKEY: u32 = 0x5eed;
/// The bits of a PSN.
const PSN_MASK: u32 = 0xff_ffff;

named! {
    /// A value that a modify gets wrong.
    BadQpAttr {
        /// Nothing.
        None = "",
        /// The port.
        Port = "port 0",
        /// The P_Key index.
        Pkey = "a P_Key index past the table",
        /// The access flags.
        Access = "unknown access flags",
        /// The path MTU.
        Mtu = "an MTU that does not exist",
        /// The depths for READs.
        Reads = "255 outstanding READs",
        /// The ACK timeout.
        Timeout = "a timeout of 32",
    }
}

/// The attributes with which `ib_modify_qp` connects a QP.
#[derive(Clone, Copy)]
pub(crate) struct ConnectAttrs<'a> {
    /// The address vector. iWARP has none.
    pub(crate) path: Option<&'a AhAttr>,
    /// The number of the peer's QP.
    pub(crate) dest_qpn: u32,
    /// The first PSN in each direction.
    pub(crate) psn: u32,
    /// The timeout, the retry counts and the READ depth.
    pub(crate) params: ConnParams,
    /// The code of the delay that its RNR NAKs ask for.
    pub(crate) rnr_timer: u8,
    /// The path MTU in bytes, if that is to be lower than the path's.
    pub(crate) mtu: Option<u16>,
    /// Whether the peer may use RDMA and atomics.
    pub(crate) remote_access: bool,
    /// Bits of the attribute mask to get wrong.
    pub(crate) flipped_mask_bits: u32,
    /// A value to get wrong.
    pub(crate) bad_attr: BadQpAttr,
}

impl<'a> ConnectAttrs<'a> {
    /// Describes a valid connection to `peer`, with the default parameters.
    pub(crate) fn to(peer: &Qp<'_>, path: Option<&'a AhAttr>) -> Self {
        Self {
            path,
            dest_qpn: peer.number(),
            psn: 0,
            params: ConnParams::DEFAULT,
            rnr_timer: ConnParams::MIN_RNR_TIMER,
            mtu: None,
            remote_access: true,
            flipped_mask_bits: 0,
            bad_attr: BadQpAttr::None,
        }
    }
}

/// The result of `ib_query_qp`.
pub(crate) struct QueriedAttrs {
    /// Its state.
    pub(crate) state: QpState,
    /// Whether it is in SQD and still has sends in progress.
    pub(crate) draining: bool,
    /// Its sizes.
    pub(crate) queues: QpCap,
}

impl Qp<'_> {
    /// The attributes that a mask can name, by their bits.
    pub(crate) const ATTRIBUTES: [&'static str; 21] = [
        "STATE",
        "CUR_STATE",
        "EN_SQD_ASYNC_NOTIFY",
        "ACCESS_FLAGS",
        "PKEY_INDEX",
        "PORT",
        "QKEY",
        "AV",
        "PATH_MTU",
        "TIMEOUT",
        "RETRY_CNT",
        "RNR_RETRY",
        "RQ_PSN",
        "MAX_QP_RD_ATOMIC",
        "ALT_PATH",
        "MIN_RNR_TIMER",
        "SQ_PSN",
        "MAX_DEST_RD_ATOMIC",
        "PATH_MIG_STATE",
        "CAP",
        "DEST_QPN",
    ];

    #[inline(always)]
    fn query_raw(&self, mask: u32) -> Result<(c::ib_qp_attr, c::ib_qp_init_attr)> {
        let mut attr = c::ib_qp_attr::default();
        let mut init = c::ib_qp_init_attr::default();
        // SAFETY: The QP is valid by the invariant, and both structures may be written.
        to_result(unsafe {
            c::ib_query_qp(self.raw.as_ptr(), &mut attr, mask as c_int, &mut init)
        })?;
        Ok((attr, init))
    }

    /// Asks the driver for the ACK timeout and the retry count.
    #[inline(never)]
    pub(in crate::ib) fn query_retries(&self) -> Result<(u8, u8)> {
        let (attr, _) = self.query_raw(c::IB_QP_TIMEOUT | c::IB_QP_RETRY_CNT)?;
        Ok((attr.timeout, attr.retry_cnt))
    }

    /// Asks the driver for the state and the sizes.
    pub(crate) fn query(&self) -> Result<QueriedAttrs> {
        let (attr, init) = self.query_raw(c::IB_QP_STATE | c::IB_QP_CAP)?;
        Ok(QueriedAttrs {
            state: *QpState::ALL.get(attr.qp_state as usize).ok_or(ERANGE)?,
            draining: attr.sq_draining != 0,
            // cxgb4 leaves `attr.cap` empty.
            queues: qp_cap(&init.cap),
        })
    }

    /// Asks the driver for the state, and returns its name for a report.
    pub(crate) fn state_name(&self) -> Result<&'static str> {
        const NAMES: [&str; 7] = ["reset", "init", "rtr", "rts", "sqd", "sqe", "error"];
        NAMES
            .get(self.query()?.state as usize)
            .copied()
            .ok_or(ERANGE)
    }

    /// Returns the attributes that the specification requires of a transition. For one that it
    /// forbids, they are those of the usual transition to `to`.
    pub(crate) fn mask(&self, from: QpState, to: QpState) -> u32 {
        use c::{IB_QPT_RC as RC, IB_QPT_UD as UD};
        const BIND: u32 = c::IB_QP_PKEY_INDEX | c::IB_QP_PORT;
        const CONNECT: u32 = c::IB_QP_AV | c::IB_QP_PATH_MTU | c::IB_QP_DEST_QPN | c::IB_QP_RQ_PSN;
        const RESPOND: u32 = c::IB_QP_MAX_DEST_RD_ATOMIC | c::IB_QP_MIN_RNR_TIMER;
        const REQUEST: u32 =
            c::IB_QP_TIMEOUT | c::IB_QP_RETRY_CNT | c::IB_QP_RNR_RETRY | c::IB_QP_MAX_QP_RD_ATOMIC;

        let required = match (from, to, self.qp_type()) {
            (_, QpState::Init, UD) => BIND | c::IB_QP_QKEY,
            (_, QpState::Init, _) => BIND | c::IB_QP_ACCESS_FLAGS,
            (_, QpState::Rtr, UD)
            | (QpState::Rts | QpState::Sqd | QpState::Sqe, QpState::Rts, _) => 0,
            (_, QpState::Rtr, RC) => CONNECT | RESPOND,
            (_, QpState::Rtr, _) => CONNECT,
            (_, QpState::Rts, RC) => c::IB_QP_SQ_PSN | REQUEST,
            (_, QpState::Rts, _) => c::IB_QP_SQ_PSN,
            (QpState::Rts, QpState::Sqd, _) => c::IB_QP_EN_SQD_ASYNC_NOTIFY,
            _ => 0,
        };
        c::IB_QP_STATE | required
    }

    /// Tells whether the core's table allows a transition with the attributes of `mask`.
    pub(crate) fn allows(&self, from: QpState, to: QpState, mask: u32) -> bool {
        // SAFETY: `QpState` has only states of the table, and a QP's type is one that it has too.
        unsafe { c::ib_modify_qp_is_ok(from as u32, to as u32, self.qp_type(), mask) }
    }

    /// Returns `attrs` as `ib_modify_qp` takes them.
    #[inline(always)]
    pub(super) fn raw_attr(
        &self,
        from: QpState,
        to: QpState,
        attrs: &ConnectAttrs<'_>,
    ) -> c::ib_qp_attr {
        let atomic = if self.port.device().attrs().atomic_cap == c::IB_ATOMIC_NONE {
            0
        } else {
            c::IB_ACCESS_REMOTE_ATOMIC
        };
        let access = match self.qp_type() {
            _ if !attrs.remote_access => 0,
            c::IB_QPT_RC => c::IB_ACCESS_REMOTE_WRITE | c::IB_ACCESS_REMOTE_READ | atomic,
            _ => c::IB_ACCESS_REMOTE_WRITE,
        };
        let params = &attrs.params;
        let pkey = attrs.path.and_then(|path| path.summary.pkey);
        let pkey_index = pkey.map_or(0, |entry| entry.index);
        let ah_attr = attrs.path.map(|path| path.attr).unwrap_or_default();
        let port_num = self.port.number();
        let (responder_reads, initiator_reads) = self.port.device().reads();
        let max_reads = u32::from(params.max_reads);
        let mut attr = c::ib_qp_attr {
            qp_state: to as u32,
            cur_qp_state: from as u32,
            qp_access_flags: access as c_int,
            port_num,
            alt_port_num: port_num,
            pkey_index,
            alt_pkey_index: pkey_index,
            qkey: QKEY,
            ah_attr,
            alt_ah_attr: ah_attr,
            path_mtu: attrs.path.map_or(c::IB_MTU_256, AhAttr::mtu),
            dest_qp_num: attrs.dest_qpn,
            rq_psn: attrs.psn & PSN_MASK,
            sq_psn: attrs.psn & PSN_MASK,
            max_dest_rd_atomic: max_reads.min(responder_reads) as u8,
            max_rd_atomic: max_reads.min(initiator_reads) as u8,
            en_sqd_async_notify: 1,
            min_rnr_timer: attrs.rnr_timer,
            timeout: params.ack_timeout_without_cm(),
            retry_cnt: params.retry,
            rnr_retry: params.rnr_retry,
            ..Default::default()
        };
        if let Some(mtu) = attrs.mtu {
            attr.path_mtu = attr.path_mtu.min(ib_mtu(mtu));
        }
        match attrs.bad_attr {
            BadQpAttr::None => (),
            // The core would read past its table of ports for one that is too high.
            BadQpAttr::Port => attr.port_num = 0,
            BadQpAttr::Pkey => attr.pkey_index = u16::MAX,
            BadQpAttr::Access => attr.qp_access_flags = 1 << 19,
            BadQpAttr::Mtu => attr.path_mtu = c::IB_MTU_4096 + 1,
            BadQpAttr::Reads => {
                attr.max_rd_atomic = u8::MAX;
                attr.max_dest_rd_atomic = u8::MAX;
            }
            BadQpAttr::Timeout => attr.timeout = 32,
        }
        attr
    }

    /// Moves from one state to another.
    pub(crate) fn modify(&self, from: QpState, to: QpState, attrs: &ConnectAttrs<'_>) -> Result {
        let mut attr = self.raw_attr(from, to, attrs);
        let mask = (self.mask(from, to) ^ attrs.flipped_mask_bits) as c_int;
        // SAFETY: The QP is valid by the invariant, and the attributes point to nothing. The core
        // replaces the QP's GID references without a lock. No other thread of ours has the QP,
        // which is not `Sync`, and rdma_cm sets those only during a connect or an accept,
        // while nothing can borrow the QP.
        to_result(unsafe { c::ib_modify_qp(self.raw.as_ptr(), &mut attr, mask) })
    }

    /// Takes a QP from RESET through each state up to `last`. This is how a QP is connected
    /// without rdma_cm.
    pub(crate) fn advance(&self, last: QpState, attrs: &ConnectAttrs<'_>) -> Result {
        let mut from = QpState::Reset;
        for &to in last.route().ok_or(EINVAL)? {
            self.modify(from, to, attrs)?;
            from = to;
        }
        Ok(())
    }
}
