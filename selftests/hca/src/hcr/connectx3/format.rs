// SPDX-License-Identifier: GPL-2.0

//! ConnectX-3's WQEs, CQEs and QP attributes.

use super::{ConnectX3, LOG_MESSAGE_SIZE};
use crate::engine::{
    low_bits, opcode, Attributes, Completion, Destination, Format, KeyChange, Limits, Memory,
    PageList, Route, SendQueue, Wqe, WQE_UNIT,
};
use crate::field::{build, tail, Field};
use crate::hcr::context::{self, CQE_SIZE, LOG_REQUESTER_READS, LOG_RESPONDER_READS, MTU};
use crate::hcr::context::{RECEIVE_PSN, REMOTE_QPN, RETRY_COUNT, SEND_PSN};
use crate::host::BadAddress;
use crate::qp::Layout;

const LIMITS: Limits = Limits {
    mtu: 2048,
    message: 1 << LOG_MESSAGE_SIZE,
    receive_header: 0,
};

// From `struct mlx4_qp_context`.
const PD: Field = Field::word(0x04, 23, 0);
const PATH: usize = 0x18;
const PATH_LIDS: Field = Field::bytes(0x1d, 3);
const ACK_TIMEOUT: Field = Field::word(0x20, 31, 27);
const PATH_ROUTING: Field = Field::bytes(0x21, 7);
const PATH_GID_PREFIX: Field = Field::bytes(0x28, 8);
const PATH_GID_GUID: Field = Field::bytes(0x30, 8);
const PATH_PORT_AND_LEVEL: Field = Field::bytes(0x38, 1);
const IS_ON_PORT_2: Field = Field::word(0x38, 30, 30);
const SERVICE_LEVEL: Field = Field::word(0x38, 29, 26);
const RNR_RETRY: Field = Field::word(0x70, 15, 13);
const PKEY_INDEX: Field = Field::bytes(0x1b, 1);

const RESPONDER: &[Field] = &[
    MTU,
    REMOTE_QPN,
    PATH_LIDS,
    PATH_ROUTING,
    PATH_GID_PREFIX,
    PATH_GID_GUID,
    PATH_PORT_AND_LEVEL,
    LOG_RESPONDER_READS,
    RECEIVE_PSN,
];
const REQUESTER: &[Field] = &[
    ACK_TIMEOUT,
    LOG_REQUESTER_READS,
    RETRY_COUNT,
    RNR_RETRY,
    SEND_PSN,
];
const QP: Layout = context::layout(0xf8, PKEY_INDEX, RESPONDER, REQUESTER);

// The control segment.
const WQE_OWNER: Field = Field::word(0, 31, 31);
const WQE_OPCODE: Field = Field::word(0, 4, 0);
const WQE_SIZE: Field = Field::word(4, 5, 0);
const WORD_SIZE: u64 = 4;

const FAST_REGISTER: u64 = 0x19;
const REGISTER_ACCESS: Field = Field::word(0x10, 31, 27);
const REGISTER_KEY: Field = Field::bytes(0x14, 4);
const REGISTER_PAGE_LIST: Field = Field::bytes(0x18, 8);
const REGISTER_START: Field = Field::bytes(0x20, 8);
const REGISTER_LENGTH: Field = Field::bytes(0x28, 8);
const REGISTER_LOG_PAGE_SIZE: Field = Field::word(0x34, 4, 0);
const LOCAL_INVALIDATE: u64 = 0x1b;
const INVALIDATE_KEY: Field = Field::bytes(0x18, 4);

const CQE_QP: Field = Field::word(0x00, 23, 0);
const CQE_IMMEDIATE: Field = Field::bytes(0x04, 4);
const CQE_HAS_GRH: Field = Field::word(0x08, 31, 31);
const CQE_SOURCE_QP: Field = Field::word(0x08, 23, 0);
const CQE_SERVICE_LEVEL: Field = Field::word(0x0c, 31, 28);
const CQE_SOURCE_LID: Field = Field::bytes(0x0e, 2);
const CQE_LENGTH: Field = Field::bytes(0x14, 4);
const CQE_WQE_INDEX: Field = Field::bytes(0x18, 2);
const CQE_SYNDROME: Field = Field::bytes(0x1b, 1);
const CQE_OWNER: Field = Field::word(0x1c, 7, 7);
const CQE_IS_SEND: Field = Field::word(0x1c, 6, 6);
const CQE_OPCODE: Field = Field::word(0x1c, 4, 0);

const RECEIVED_WRITE_IMMEDIATE: u64 = 0;
const RECEIVED_SEND: u64 = 1;
const RECEIVED_SEND_IMMEDIATE: u64 = 2;
const RECEIVED_SEND_INVALIDATE: u64 = 3;
const ERROR: u64 = 0x1e;

fn registration(wqe: &[u8]) -> KeyChange {
    let key = REGISTER_KEY.get(wqe);
    let start = REGISTER_START.get(wqe);
    let length = REGISTER_LENGTH.get(wqe);
    let log_page_size = REGISTER_LOG_PAGE_SIZE.get(wqe);
    let end = length.saturating_add(start & low_bits(log_page_size));
    KeyChange {
        key,
        expects_free: Some(true),
        variant: Some(key),
        start: Some(start),
        length: Some(length),
        log_page_size: Some(log_page_size),
        access_mask: u64::MAX,
        access: REGISTER_ACCESS.get(wqe),
        is_free: Some(false),
        pages: Some(PageList::Bus {
            address: REGISTER_PAGE_LIST.get(wqe),
            count: end.div_ceil(1 << log_page_size),
        }),
        ..KeyChange::default()
    }
}

impl Format for ConnectX3 {
    fn limits(&self) -> &'static Limits {
        &LIMITS
    }

    fn qp_layout(&self) -> &'static Layout {
        &QP
    }

    fn attributes(&self, context: &[u8]) -> Attributes {
        Attributes {
            pd: PD.get(context),
            port: if IS_ON_PORT_2.is_set(context) { 2 } else { 1 },
            route: Route {
                service_level: SERVICE_LEVEL.get(context),
                ..context::route(tail(context, PATH))
            },
            ack_timeout: ACK_TIMEOUT.get(context),
            rnr_retries: RNR_RETRY.get(context),
            ..context::attributes(context)
        }
    }

    /// The driver may be writing this WQE, so the rest is read only after its owner bit.
    fn next_send(&self, memory: &dyn Memory, queue: &SendQueue) -> Result<Option<Wqe>, BadAddress> {
        let read = |length| queue.ring.read(memory, queue.index, length);
        if WQE_OWNER.get(&read(WORD_SIZE)?) != queue.ring.lap(queue.index) {
            return Ok(None);
        }
        let control = read(WQE_UNIT)?;
        Ok(Some(Wqe {
            opcode: WQE_OPCODE.get(&control),
            bytes: read(WQE_SIZE.get(&control).saturating_mul(WQE_UNIT))?,
            slots: 1,
        }))
    }

    fn destination(&self, segment: &[u8]) -> Destination {
        context::destination(segment)
    }

    fn key_change(&self, wqe: &Wqe) -> Option<KeyChange> {
        match wqe.opcode {
            FAST_REGISTER => Some(registration(&wqe.bytes)),
            LOCAL_INVALIDATE => Some(KeyChange {
                key: INVALIDATE_KEY.get(&wqe.bytes),
                checks_variant: true,
                is_free: Some(true),
                ..KeyChange::default()
            }),
            _ => None,
        }
    }

    fn cqe(&self, completion: &Completion, lap: u64) -> Vec<u8> {
        let opcode = match (completion.error, completion.is_send, completion.opcode) {
            (Some(_), ..) => ERROR,
            (None, true, opcode) => opcode,
            (None, false, opcode::WRITE_IMMEDIATE) => RECEIVED_WRITE_IMMEDIATE,
            (None, false, opcode::SEND_IMMEDIATE) => RECEIVED_SEND_IMMEDIATE,
            (None, false, opcode::SEND_INVALIDATE) => RECEIVED_SEND_INVALIDATE,
            (None, false, _) => RECEIVED_SEND,
        };
        let fields = [
            (CQE_QP, completion.qp),
            (CQE_IMMEDIATE, completion.immediate),
            (CQE_HAS_GRH, completion.header.is_some().into()),
            (CQE_SOURCE_QP, completion.source_qp),
            (CQE_SERVICE_LEVEL, completion.service_level),
            (CQE_SOURCE_LID, completion.source_lid),
            (CQE_LENGTH, completion.length),
            (CQE_WQE_INDEX, completion.index),
            (CQE_SYNDROME, completion.syndrome()),
            (CQE_OWNER, lap),
            (CQE_IS_SEND, completion.is_send.into()),
            (CQE_OPCODE, opcode),
        ];
        build(CQE_SIZE, &fields)
    }
}
