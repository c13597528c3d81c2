// SPDX-License-Identifier: GPL-2.0

//! Two QPs of one port, A and B, and single requests between them.

use crate::{
    cmd::check::contract::{End, PairSetup, MAX_REQUESTS},
    connection::Connection,
    ib::types::{ConnParams, QpState, QpType, Status},
    port::Port,
    report::Kind,
    trials::{grant, need, Failure, Outcome},
};
use rdmastress_verbs::{c, Ah, Cq, Errno, Memory, Mr, Qp, QpSpec, RecvWr, SendWr, Span, Srq, Wc};
use std::{
    thread,
    time::{Duration, Instant},
};

/// The Q_Key of the datagram QPs.
pub const QKEY: u32 = 0x5eed;
/// How long a completion or an event may take. This outlasts the retries of a QP.
pub const TIMEOUT: Duration = Duration::from_secs(10);
/// The requests that each queue is asked to hold.
const DEPTH: u32 = 15;
/// The first PSN. It wraps around at the third packet.
const FIRST_PSN: u32 = 0xff_fffe;

/// Calls `poll` until it returns something, or `limit` has passed.
pub fn wait_for<T, E>(
    limit: Duration,
    mut poll: impl FnMut() -> Result<Option<T>, E>,
) -> Result<Option<T>, E> {
    // A pause of the process or the machine counts as no more than this.
    const MAX_STEP: Duration = Duration::from_millis(100);
    let mut waited = Duration::ZERO;
    loop {
        let start = Instant::now();
        let found = poll()?;
        if found.is_some() || waited >= limit {
            return Ok(found);
        }
        thread::sleep((waited / 8).clamp(Duration::from_micros(50), Duration::from_millis(10)));
        waited += start.elapsed().min(MAX_STEP);
    }
}

/// Returns the entry for `bytes` at `offset` in `memory`.
pub fn sge(memory: &Memory, offset: usize, bytes: usize, key: u32) -> c::ibv_sge {
    c::ibv_sge {
        addr: memory.address(offset),
        length: bytes as u32,
        lkey: key,
    }
}

/// A page or more, registered with the rights that it is made with.
pub struct Buffer {
    pub memory: Memory,
    pub mr: Mr,
}

impl Buffer {
    pub fn new(port: &Port, bytes: usize, access: c::ibv_access_flags) -> Outcome<Self> {
        let memory = Memory::new(bytes)?;
        let mr = Mr::new(&port.pd, Span::all(&memory), access)?;
        Ok(Self { memory, mr })
    }

    /// Returns a signalled request whose one SGE is the first `bytes` of this.
    pub fn request(&self, opcode: c::ibv_wr_opcode, bytes: usize) -> SendWr<'static> {
        SendWr {
            opcode,
            flags: c::IBV_SEND_SIGNALED,
            sges: vec![sge(&self.memory, 0, bytes, self.mr.lkey())],
            ..SendWr::default()
        }
    }

    /// Returns a receive for the first `bytes` of this.
    pub fn receive(&self, id: u64, bytes: usize) -> RecvWr {
        RecvWr {
            id,
            sges: vec![sge(&self.memory, 0, bytes, self.mr.lkey())],
        }
    }
}

/// One QP, with its CQ.
pub struct Side {
    pub qp: Qp,
    pub cq: Cq,
}

impl Side {
    /// Waits for the next completion.
    pub fn completion(&self) -> Outcome<Wc> {
        let wc = wait_for(TIMEOUT, || grant("ibv_poll_cq", self.cq.poll()))?;
        wc.ok_or_else(|| {
            Failure::breach(
                Kind::LostCompletion,
                "never-completed",
                "the post returned 0, and the request never completed",
            )
        })
    }

    /// Requires that the request for which a post has returned `posted` succeeds.
    pub fn succeeds(&self, posted: Result<(), impl Into<Errno>>) -> Outcome<Wc> {
        grant("the post", posted)?;
        let wc = self.completion()?;
        let status = Status(wc.status);
        match wc.status {
            c::IBV_WC_SUCCESS => Ok(wc),
            c::IBV_WC_RETRY_EXC_ERR => Err(Failure::Inconclusive(format!(
                "a route or a filter can be the cause of {status}"
            ))),
            _ => {
                let what = format!("it should have succeeded, and completed with {status}");
                Err(Failure::breach(Kind::Data, "valid-request-failed", what)
                    .with("status", status.name()))
            }
        }
    }

    /// Requires that it was refused, or completes with an error.
    pub fn fails(&self, posted: Result<(), impl Into<Errno>>) -> Outcome {
        if posted.is_err() || self.completion()?.status != c::IBV_WC_SUCCESS {
            return Ok(());
        }
        let what = "it should have failed, and completed with success";
        Err(Failure::breach(
            Kind::Conformance,
            "bad-request-succeeded",
            what,
        ))
    }
}

pub struct Pair<'a> {
    pub port: &'a Port,
    pub setup: PairSetup,
    /// What has connected the QPs, if `ibv_modify_qp` has not.
    pub connection: Option<Connection>,
    pub a: Side,
    pub b: Side,
    pub srq: Option<Srq>,
    pub ah: Option<Ah>,
    /// The opcodes that A has in the `ibv_wr_*` functions.
    send_ops: c::ibv_qp_create_send_ops_flags,
}

impl<'a> Pair<'a> {
    /// Returns two RC QPs that are connected.
    pub fn rc(port: &'a Port) -> Outcome<Self> {
        Self::new(port, PairSetup::default(), 0)
    }

    pub fn new(
        port: &'a Port,
        setup: PairSetup,
        send_ops: c::ibv_qp_create_send_ops_flags,
    ) -> Outcome<Self> {
        let is_iwarp = port.target.is_iwarp;
        need(!is_iwarp || setup.qp_type == QpType::Rc && !setup.no_remote_access)?;
        let attrs = &port.attrs.orig_attr;
        let sges = attrs.max_sge.clamp(1, 8) as u32;
        let pd_of_b = if setup.other_pd {
            &port.other_pd
        } else {
            &port.pd
        };
        need(!setup.srq || attrs.max_srq > 0)?;
        let srq = setup
            .srq
            .then(|| Srq::new(pd_of_b, DEPTH, sges.min(attrs.max_srq_sge as u32)));
        let srq = srq.transpose()?;

        let qp_type = match setup.qp_type {
            QpType::Rc => c::IBV_QPT_RC,
            QpType::Uc => c::IBV_QPT_UC,
            QpType::Ud => c::IBV_QPT_UD,
        };
        let create = |pd, srq, send_ops| -> Outcome<Side> {
            let cq = Cq::new(
                &port.context,
                2 * MAX_REQUESTS as i32,
                Some(&port.channel),
                0,
            )?;
            let with_inline = |max_inline_data| {
                let cap = c::ibv_qp_cap {
                    max_send_wr: DEPTH,
                    max_recv_wr: DEPTH,
                    max_send_sge: sges,
                    max_recv_sge: sges,
                    max_inline_data,
                };
                Qp::new(QpSpec {
                    pd,
                    cq: &cq,
                    srq,
                    qp_type,
                    cap,
                    signal_all: setup.signal_all,
                    send_ops,
                })
            };
            let qp = with_inline(64).or_else(|_| with_inline(0));
            // A provider has several ways to say that it lacks an opcode.
            need(qp.is_ok() || send_ops == 0)?;
            Ok(Side { qp: qp?, cq })
        };
        let a = create(&port.pd, None, send_ops)?;
        let b = create(pd_of_b, srq.as_ref(), 0)?;
        let ah = (setup.qp_type == QpType::Ud).then(|| Ah::new(&port.pd, port.require_path()?));
        let mut pair = Self {
            port,
            setup,
            connection: None,
            a,
            b,
            srq,
            ah: ah.transpose()?,
            send_ops,
        };
        if setup.unconnected {
            return Ok(pair);
        }
        if is_iwarp {
            pair.connection = Some(Connection::new(port, [&pair.a.qp, &pair.b.qp])?);
            return Ok(pair);
        }
        for end in [End::B, End::A] {
            let states = [QpState::Reset, QpState::Init, QpState::Rtr, QpState::Rts];
            for (&from, &to) in states.iter().zip(states.iter().skip(1)) {
                grant("ibv_modify_qp", pair.modify(end, from, to, 0))?;
            }
        }
        Ok(pair)
    }

    pub fn side(&self, end: End) -> &Side {
        match end {
            End::A => &self.a,
            End::B => &self.b,
        }
    }

    /// Moves a QP from one state to another. `epoch` counts the connections that it has had.
    pub fn modify(&self, end: End, from: QpState, to: QpState, epoch: u32) -> Result<(), Errno> {
        const BIND: u32 = c::IBV_QP_PKEY_INDEX | c::IBV_QP_PORT;
        const CONNECT: u32 =
            c::IBV_QP_AV | c::IBV_QP_PATH_MTU | c::IBV_QP_DEST_QPN | c::IBV_QP_RQ_PSN;
        const RESPOND: u32 = c::IBV_QP_MAX_DEST_RD_ATOMIC | c::IBV_QP_MIN_RNR_TIMER;
        const REQUEST: u32 = c::IBV_QP_TIMEOUT
            | c::IBV_QP_RETRY_CNT
            | c::IBV_QP_RNR_RETRY
            | c::IBV_QP_MAX_QP_RD_ATOMIC;

        let port = self.port;
        let qp_type = self.setup.qp_type;
        let mask = match (from, to, qp_type) {
            (_, QpState::Init, QpType::Ud) => BIND | c::IBV_QP_QKEY,
            (_, QpState::Init, _) => BIND | c::IBV_QP_ACCESS_FLAGS,
            (_, QpState::Rtr, QpType::Rc) => CONNECT | RESPOND,
            (_, QpState::Rtr, QpType::Uc) => CONNECT,
            (QpState::Rtr, QpState::Rts, QpType::Rc) => c::IBV_QP_SQ_PSN | REQUEST,
            (QpState::Rtr, QpState::Rts, _) => c::IBV_QP_SQ_PSN,
            (QpState::Rts, QpState::Sqd, _) => c::IBV_QP_EN_SQD_ASYNC_NOTIFY,
            _ => 0,
        };
        let mut access = c::IBV_ACCESS_REMOTE_WRITE;
        if qp_type == QpType::Rc {
            access |= c::IBV_ACCESS_REMOTE_READ
                | (c::IBV_ACCESS_REMOTE_ATOMIC * u32::from(port.has_atomics()));
        }
        if self.send_ops & c::IBV_QP_EX_WITH_FLUSH != 0 {
            access |= c::IBV_ACCESS_FLUSH_GLOBAL | c::IBV_ACCESS_FLUSH_PERSISTENT;
        }
        let peer = if end == End::A { &self.b } else { &self.a };
        // Packets of an earlier connection must not fit a later one.
        let psn = FIRST_PSN.wrapping_add(epoch << 16) & 0xff_ffff;
        let params = ConnParams::DEFAULT;
        let attr = c::ibv_qp_attr {
            qp_state: to as u32,
            qp_access_flags: access * u32::from(!self.setup.no_remote_access || end == End::A),
            port_num: port.target.port,
            pkey_index: port.target.pkey_index.unwrap_or(0),
            qkey: QKEY,
            ah_attr: port.path.unwrap_or_default(),
            path_mtu: port.port_attrs.active_mtu,
            dest_qp_num: peer.qp.number(),
            rq_psn: psn,
            sq_psn: psn,
            max_dest_rd_atomic: port.reads(),
            max_rd_atomic: port.reads(),
            en_sqd_async_notify: 1,
            min_rnr_timer: ConnParams::MIN_RNR_TIMER,
            timeout: params.ack_timeout_without_cm(),
            retry_cnt: params.retry,
            rnr_retry: params.rnr_retry,
            ..Default::default()
        };
        self.side(end).qp.modify(attr, c::IBV_QP_STATE | mask)
    }

    /// Sends a message from `buffer` to itself, and leaves its completion in the CQ of B.
    pub fn send(&self, buffer: &Buffer, id: u64) -> Outcome {
        grant(
            "ibv_post_recv",
            self.b.qp.post_recv(&[buffer.receive(id, 8)]),
        )?;
        let request = buffer.request(c::IBV_WR_SEND, 8);
        self.a.succeeds(self.a.qp.post_send(&[request])).map(drop)
    }
}
