// SPDX-License-Identifier: GPL-2.0

//! The layouts of the data path: WQEs, CQEs and doorbells.

use super::{caps, mkey, port, qpc};
use crate::engine::{
    opcode, Arm, Attributes, Completion, Destination, Format, Gid, Global, Header, KeyChange,
    Limits, Memory, Route, SendQueue, Wqe, WQE_UNIT,
};
use crate::field::{build, fill, Field};
use crate::host::BadAddress;
use crate::mad::DEFAULT_PKEY;
use crate::qp::Layout;

// `struct mlx5_wqe_ctrl_seg`, whose first 8 bytes are also the send doorbell.
const WQE_OPCODE: Field = Field::bytes(0x03, 1);
pub const DOORBELL_QP: Field = Field::bytes(0x04, 3);
const WQE_SEGMENTS: Field = Field::word(0x04, 5, 0);
const OPCODE_UMR: u64 = 0x25;

// `struct mlx5_av`.
const AV_QKEY: Field = Field::bytes(0x00, 4);
const AV_QP: Field = Field::bytes(0x09, 3);
const AV_SERVICE_LEVEL: Field = Field::word(0x0c, 27, 24);
const AV_LID: Field = Field::bytes(0x0e, 2);
const AV_TRAFFIC_CLASS: Field = Field::bytes(0x1a, 1);
const AV_HOP_LIMIT: Field = Field::bytes(0x1b, 1);
const AV_IS_GLOBAL: Field = Field::word(0x1c, 30, 30);
const AV_SOURCE_INDEX: Field = Field::word(0x1c, 27, 20);
const AV_FLOW_LABEL: Field = Field::word(0x1c, 19, 0);
const AV_GID: usize = 0x20;

// `struct mlx5_cqe64` and `struct mlx5_err_cqe`.
const CQE_SIZE: usize = 64;
const CQE_SOURCE_LID: Field = Field::bytes(0x16, 2);
const CQE_HAS_GRH: Field = Field::word(0x18, 29, 28);
/// On RoCE it holds the kind of network header.
const CQE_SERVICE_LEVEL: Field = Field::word(0x18, 27, 24);
const CQE_SOURCE_QP: Field = Field::word(0x18, 23, 0);
const CQE_SRQ: Field = Field::bytes(0x20, 4);
/// On QP1 it holds the P_Key.
const CQE_IMMEDIATE: Field = Field::bytes(0x24, 4);
const CQE_LENGTH: Field = Field::bytes(0x2c, 4);
const CQE_SYNDROME: Field = Field::bytes(0x37, 1);
const CQE_SEND_OPCODE: Field = Field::bytes(0x38, 1);
const CQE_QP: Field = Field::bytes(0x39, 3);
const CQE_WQE_INDEX: Field = Field::bytes(0x3c, 2);
const CQE_KIND: Field = Field::word(0x3c, 7, 4);
const CQE_SOLICITED: Field = Field::word(0x3c, 1, 1);
const CQE_OWNER: Field = Field::word(0x3c, 0, 0);

const KIND_REQUEST: u64 = 0;
const KIND_WRITE_IMMEDIATE: u64 = 1;
const KIND_SEND: u64 = 2;
const KIND_SEND_IMMEDIATE: u64 = 3;
const KIND_SEND_INVALIDATE: u64 = 4;
const KIND_REQUEST_ERROR: u64 = 13;
const KIND_RESPONSE_ERROR: u64 = 14;
const HEADER_IPV6: u64 = 1;
const HEADER_IPV4: u64 = 2;

const ARM_SEQUENCE: Field = Field::word(0, 29, 28);
const ARM_SOLICITED_ONLY: Field = Field::word(0, 24, 24);
const ARM_CONSUMED: Field = Field::word(0, 23, 0);
const ARM_CQ: Field = Field::word(4, 23, 0);

/// The CQ that a doorbell arms, and how.
pub fn arm(doorbell: &[u8]) -> (u64, Arm) {
    let arm = Arm {
        sequence: ARM_SEQUENCE.get(doorbell),
        solicited_only: ARM_SOLICITED_ONLY.is_set(doorbell),
        consumed: ARM_CONSUMED.get(doorbell),
    };
    (ARM_CQ.get(doorbell), arm)
}

pub struct ConnectX5;

impl Format for ConnectX5 {
    fn limits(&self) -> &'static Limits {
        &Limits {
            mtu: port::MTU,
            message: 1 << caps::LOG_MESSAGE_SIZE,
            receive_header: 0,
        }
    }

    fn qp_layout(&self) -> &'static Layout {
        &qpc::LAYOUT
    }

    fn attributes(&self, context: &[u8]) -> Attributes {
        qpc::attributes(context)
    }

    /// A WQE takes as many 64-byte slots as it needs, and may wrap at the end of the ring.
    fn next_send(&self, memory: &dyn Memory, queue: &SendQueue) -> Result<Option<Wqe>, BadAddress> {
        let posted = queue.posted(memory)?;
        if posted == 0 {
            return Ok(None);
        }
        let control = queue.ring.read(memory, queue.index, WQE_UNIT)?;
        let length = WQE_SEGMENTS.get(&control).saturating_mul(WQE_UNIT);
        let slots = length.div_ceil(queue.ring.stride());
        if slots > posted {
            return Err(BadAddress);
        }
        Ok(Some(Wqe {
            opcode: WQE_OPCODE.get(&control),
            bytes: queue.ring.read(memory, queue.index, length)?,
            slots,
        }))
    }

    fn destination(&self, segment: &[u8]) -> Destination {
        let global = AV_IS_GLOBAL.is_set(segment).then(|| Global {
            gid: Gid::at(segment, AV_GID),
            source_index: AV_SOURCE_INDEX.get(segment),
            hop_limit: AV_HOP_LIMIT.get(segment),
            traffic_class: AV_TRAFFIC_CLASS.get(segment),
            flow_label: AV_FLOW_LABEL.get(segment),
        });
        Destination {
            route: Route {
                lid: AV_LID.get(segment),
                service_level: AV_SERVICE_LEVEL.get(segment),
                global,
            },
            qp: AV_QP.get(segment),
            qkey: AV_QKEY.get(segment),
        }
    }

    fn key_change(&self, wqe: &Wqe) -> Option<KeyChange> {
        (wqe.opcode == OPCODE_UMR).then(|| mkey::change(wqe))
    }

    fn cqe(&self, completion: &Completion, lap: u64) -> Vec<u8> {
        let kind = match (completion.is_send, completion.error, completion.opcode) {
            (true, Some(_), _) => KIND_REQUEST_ERROR,
            (true, None, _) => KIND_REQUEST,
            (false, Some(_), _) => KIND_RESPONSE_ERROR,
            (false, None, opcode::WRITE_IMMEDIATE) => KIND_WRITE_IMMEDIATE,
            (false, None, opcode::SEND_IMMEDIATE) => KIND_SEND_IMMEDIATE,
            (false, None, opcode::SEND_INVALIDATE) => KIND_SEND_INVALIDATE,
            (false, None, _) => KIND_SEND,
        };
        let fields = [
            (CQE_LENGTH, completion.length),
            (CQE_SYNDROME, completion.syndrome()),
            (CQE_QP, completion.qp),
            (CQE_WQE_INDEX, completion.index),
            (CQE_KIND, kind),
            (CQE_OWNER, lap),
        ];
        let mut cqe = build(CQE_SIZE, &fields);
        if completion.is_send {
            CQE_SEND_OPCODE.set(&mut cqe, completion.opcode);
        } else {
            describe_message(&mut cqe, completion);
        }
        cqe
    }
}

fn describe_message(cqe: &mut [u8], completion: &Completion) {
    let level = match completion.header {
        Some(Header::Ipv4) => HEADER_IPV4,
        Some(Header::Ipv6) => HEADER_IPV6,
        _ => completion.service_level,
    };
    let immediate = match completion.is_special {
        true => DEFAULT_PKEY,
        false => completion.immediate,
    };
    let fields = [
        (CQE_SOURCE_LID, completion.source_lid),
        (CQE_HAS_GRH, completion.header.is_some().into()),
        (CQE_SERVICE_LEVEL, level),
        (CQE_SOURCE_QP, completion.source_qp),
        (CQE_SRQ, completion.srq.unwrap_or(0)),
        (CQE_IMMEDIATE, immediate),
        (CQE_SOLICITED, completion.solicited.into()),
    ];
    fill(cqe, &fields);
}
