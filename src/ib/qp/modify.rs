// SPDX-License-Identifier: GPL-2.0

//! Modifies and queries a QP.

use super::{qp_cap, Qp};
use crate::{
    cmd::check::contract::Retries,
    ib::{
        types::{QpCap, QpState, RetryPolicy},
        AhAttr, Port,
    },
    sys::c,
    util::text::{named, Named},
};
use kernel::{error::to_result, prelude::*};

/// The Q_Key of our datagram QPs.
pub(crate) const QKEY: u32 = 0x5eed;
/// The most READs and atomics that a QP has outstanding.
const READS: u32 = 4;

named! {
    /// A value that a modify gets wrong.
    BadQpAttr {
        /// None.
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

/// What a QP is connected to, and how.
#[derive(Clone, Copy)]
pub(crate) struct ConnectAttrs<'a> {
    /// The way to the peer. iWARP has none.
    pub(crate) path: Option<&'a AhAttr>,
    /// The number of the peer.
    pub(crate) peer: u32,
    /// The first packet number, each way.
    pub(crate) psn: u32,
    /// How long to keep trying.
    pub(crate) retries: Retries,
    /// Whether to allow no remote access.
    pub(crate) shut: bool,
    /// Bits of the attribute mask to get wrong.
    pub(crate) toggled: u32,
    /// A value to get wrong.
    pub(crate) spoil: BadQpAttr,
}

impl<'a> ConnectAttrs<'a> {
    /// Describes a plain connection to `peer`.
    pub(crate) fn to(peer: &Qp<'_>, path: Option<&'a AhAttr>) -> Self {
        Self {
            path,
            peer: peer.number(),
            psn: 0,
            retries: Retries::Many,
            shut: false,
            toggled: 0,
            spoil: BadQpAttr::None,
        }
    }
}

impl Retries {
    /// Returns the ACK timeout, the retry count and the RNR retry count.
    fn attributes(self) -> (u8, u8, u8) {
        match self {
            Self::Many => (16, 7, 7),
            Self::FewForReceives => (16, 7, 1),
            Self::FewForAnswers => (8, 1, 7),
        }
    }

    /// Returns how a QP on `port` that is given these retransmits.
    pub(crate) fn policy(self, port: Port<'_>) -> RetryPolicy {
        let (ack_timeout, retry_count, _) = self.attributes();
        RetryPolicy {
            ack_timeout,
            retry_count,
            uses_kernel_timer: port.device().properties().uses_kernel_timer,
        }
    }
}

/// What a driver says of a QP.
pub(crate) struct Queried {
    /// Its state.
    pub(crate) state: QpState,
    /// Whether it is in SQD and still has sends under way.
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

    /// Asks the driver for the attributes.
    pub(crate) fn query(&self) -> Result<Queried> {
        let (mut attr, mut init) = (c::ib_qp_attr::default(), c::ib_qp_init_attr::default());
        let mask = (c::IB_QP_STATE | c::IB_QP_CAP) as c_int;
        // SAFETY: The QP is valid by the invariant, and both structures may be written.
        to_result(unsafe { c::ib_query_qp(self.raw.as_ptr(), &mut attr, mask, &mut init) })?;
        Ok(Queried {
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
    /// forbids, they are those of the usual way to `to`.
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
        // SAFETY: The states and the type are within the table.
        unsafe { c::ib_modify_qp_is_ok(from as u32, to as u32, self.qp_type(), mask) }
    }

    /// Moves from one state to another.
    pub(crate) fn modify(&self, from: QpState, to: QpState, wiring: &ConnectAttrs<'_>) -> Result {
        let attrs = self.port.device().attrs();
        let atomic = if attrs.atomic_cap == c::IB_ATOMIC_NONE {
            0
        } else {
            c::IB_ACCESS_REMOTE_ATOMIC
        };
        let access = match self.qp_type() {
            _ if wiring.shut => 0,
            c::IB_QPT_RC => c::IB_ACCESS_REMOTE_WRITE | c::IB_ACCESS_REMOTE_READ | atomic,
            _ => c::IB_ACCESS_REMOTE_WRITE,
        };
        let (timeout, retry_cnt, rnr_retry) = wiring.retries.attributes();
        let pkey = wiring.path.and_then(|path| path.pkey);
        let pkey_index = pkey.map_or(0, |entry| entry.index);
        let (route, port_num) = (wiring.path.map(|it| it.attr), self.port.number());
        let (incoming, each_way) = self.port.device().reads();
        let mut attr = c::ib_qp_attr {
            qp_state: to as u32,
            cur_qp_state: from as u32,
            qp_access_flags: access as c_int,
            port_num,
            alt_port_num: port_num,
            pkey_index,
            alt_pkey_index: pkey_index,
            qkey: QKEY,
            ah_attr: route.unwrap_or_default(),
            alt_ah_attr: route.unwrap_or_default(),
            path_mtu: wiring.path.map_or(c::IB_MTU_256, |it| it.mtu),
            dest_qp_num: wiring.peer,
            rq_psn: wiring.psn & 0xff_ffff,
            sq_psn: wiring.psn & 0xff_ffff,
            max_dest_rd_atomic: READS.min(incoming) as u8,
            max_rd_atomic: READS.min(each_way) as u8,
            en_sqd_async_notify: 1,
            min_rnr_timer: 12,
            timeout,
            retry_cnt,
            rnr_retry,
            ..Default::default()
        };
        match wiring.spoil {
            BadQpAttr::None => (),
            // The core would read past its table of ports for one that is too high.
            BadQpAttr::Port => attr.port_num = 0,
            BadQpAttr::Pkey => attr.pkey_index = u16::MAX,
            BadQpAttr::Access => attr.qp_access_flags = 1 << 19,
            BadQpAttr::Mtu => attr.path_mtu = c::IB_MTU_4096 + 1,
            BadQpAttr::Reads => (attr.max_rd_atomic, attr.max_dest_rd_atomic) = (u8::MAX, u8::MAX),
            BadQpAttr::Timeout => attr.timeout = 32,
        }
        let mask = (self.mask(from, to) ^ wiring.toggled) as c_int;
        // SAFETY: The QP is valid by the invariant, and the attributes point to nothing.
        to_result(unsafe { c::ib_modify_qp(self.raw.as_ptr(), &mut attr, mask) })
    }

    /// Moves from a state through each of `route`.
    pub(crate) fn walk(
        &self,
        from: QpState,
        route: &[QpState],
        wiring: &ConnectAttrs<'_>,
    ) -> Result {
        let walked = route
            .iter()
            .try_fold(from, |from, &to| self.modify(from, to, wiring).map(|()| to));
        walked.map(drop)
    }

    /// Takes a new QP through each state up to `last`, connected to itself by `path`.
    pub(crate) fn advance(&self, last: QpState, path: &AhAttr) -> Result {
        let route = last.route().ok_or(EINVAL)?;
        self.walk(QpState::Reset, route, &ConnectAttrs::to(self, Some(path)))
    }
}
