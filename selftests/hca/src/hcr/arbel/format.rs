// SPDX-License-Identifier: GPL-2.0

//! Arbel's WQEs, CQEs and QP attributes.

use super::Arbel;
use crate::engine::{
    opcode, Attributes, Completion, Destination, Format, KeyChange, Limits, Memory, SendQueue, Wqe,
    WQE_UNIT,
};
use crate::field::{build, fill, tail, Field};
use crate::hcr::context::{self, CQE_SIZE, LOG_REQUESTER_READS, LOG_RESPONDER_READS, MTU};
use crate::hcr::context::{RECEIVE_PSN, REMOTE_QPN, RETRY_COUNT, SEND_PSN};
use crate::host::BadAddress;
use crate::qp::Layout;

const LIMITS: Limits = Limits {
    mtu: 2048,
    message: 1 << 31,
    receive_header: 16,
};

// From `struct mthca_qp_context`.
const PATH: usize = 0x20;
const PORT: Field = Field::word(0x20, 25, 24);
const RNR_RETRY: Field = Field::word(0x24, 31, 29);
const PATH_LIDS: Field = Field::bytes(0x25, 3);
const ACK_TIMEOUT: Field = Field::word(0x28, 31, 27);
const PATH_ROUTING: Field = Field::bytes(0x29, 7);
const PATH_GID_PREFIX: Field = Field::bytes(0x30, 8);
const PATH_GID_GUID: Field = Field::bytes(0x38, 8);
const PD: Field = Field::word(0x64, 23, 0);
const PKEY_INDEX: Field = Field::word(0x20, 6, 0);

const RESPONDER: &[Field] = &[
    MTU,
    REMOTE_QPN,
    PATH_LIDS,
    PATH_ROUTING,
    PATH_GID_PREFIX,
    PATH_GID_GUID,
    LOG_RESPONDER_READS,
    RECEIVE_PSN,
];
const REQUESTER: &[Field] = &[
    RNR_RETRY,
    ACK_TIMEOUT,
    LOG_REQUESTER_READS,
    RETRY_COUNT,
    SEND_PSN,
];
const QP: Layout = context::layout(0x100, PKEY_INDEX, RESPONDER, REQUESTER);

// The first 8 bytes of a WQE describe the next one.
const LINK_SIZE: u64 = 8;
const NEXT_OFFSET: Field = Field::word(0, 31, 6);
const NEXT_OFFSET_SHIFT: u32 = 6;
const NEXT_OPCODE: Field = Field::word(0, 4, 0);
const NEXT_SIZE: Field = Field::word(4, 5, 0);

const CQE_QP: Field = Field::bytes(0x00, 4);
const CQE_SOURCE_QP: Field = Field::word(0x08, 23, 0);
const CQE_SERVICE_LEVEL: Field = Field::word(0x0c, 31, 28);
const CQE_HAS_GRH: Field = Field::word(0x0c, 23, 23);
const CQE_SOURCE_LID: Field = Field::bytes(0x0e, 2);
const CQE_IMMEDIATE: Field = Field::bytes(0x10, 4);
const CQE_SYNDROME: Field = Field::bytes(0x10, 1);
const CQE_LENGTH: Field = Field::bytes(0x14, 4);
const CQE_WQE_OFFSET: Field = Field::bytes(0x18, 4);
const CQE_OPCODE: Field = Field::bytes(0x1c, 1);
const CQE_IS_SEND: Field = Field::word(0x1c, 23, 23);

// A receive has the opcode of its last packet.
const SEND_ONLY: u64 = 0x04;
const SEND_ONLY_IMMEDIATE: u64 = 0x05;
const WRITE_ONLY_IMMEDIATE: u64 = 0x0b;
const RECEIVE_ERROR: u64 = 0xfe;
const SEND_ERROR: u64 = 0xff;

impl Format for Arbel {
    fn limits(&self) -> &'static Limits {
        &LIMITS
    }

    fn qp_layout(&self) -> &'static Layout {
        &QP
    }

    fn attributes(&self, context: &[u8]) -> Attributes {
        Attributes {
            pd: PD.get(context),
            port: PORT.get(context),
            route: context::route(tail(context, PATH)),
            ack_timeout: ACK_TIMEOUT.get(context),
            rnr_retries: RNR_RETRY.get(context),
            ..context::attributes(context)
        }
    }

    /// A WQE does not hold its own opcode and size. The doorbell or the WQE before it does.
    fn next_send(&self, memory: &dyn Memory, queue: &SendQueue) -> Result<Option<Wqe>, BadAddress> {
        if queue.posted(memory)? == 0 {
            return Ok(None);
        }
        let (opcode, size) = match queue.announced {
            Some(announced) => (announced.opcode, announced.size),
            None => {
                let previous = queue.index.wrapping_sub(1);
                let link = queue.ring.read(memory, previous, LINK_SIZE)?;
                (NEXT_OPCODE.get(&link), NEXT_SIZE.get(&link))
            }
        };
        // A size of 0 ends the chain, whatever the record says.
        if size == 0 {
            return Ok(None);
        }
        let length = size.saturating_mul(WQE_UNIT);
        Ok(Some(Wqe {
            opcode,
            bytes: queue.ring.read(memory, queue.index, length)?,
            slots: 1,
        }))
    }

    fn destination(&self, segment: &[u8]) -> Destination {
        context::destination(segment)
    }

    fn key_change(&self, _wqe: &Wqe) -> Option<KeyChange> {
        None
    }

    fn srq_link(&self, entry: &[u8], log_stride: u64) -> u64 {
        let offset = NEXT_OFFSET.get(entry) << NEXT_OFFSET_SHIFT;
        offset.checked_shr(log_stride as u32).unwrap_or(0)
    }

    /// The owner bit is 0 on every lap. The driver sets it again once it has read the entry.
    fn cqe(&self, completion: &Completion, _lap: u64) -> Vec<u8> {
        let opcode = match (completion.error, completion.is_send, completion.opcode) {
            (Some(_), true, _) => SEND_ERROR,
            (Some(_), false, _) => RECEIVE_ERROR,
            (None, true, opcode) => opcode,
            (None, false, opcode::SEND_IMMEDIATE) => SEND_ONLY_IMMEDIATE,
            (None, false, opcode::WRITE_IMMEDIATE) => WRITE_ONLY_IMMEDIATE,
            (None, false, _) => SEND_ONLY,
        };
        let common = [
            (CQE_QP, completion.qp),
            (CQE_WQE_OFFSET, completion.offset),
            (CQE_OPCODE, opcode),
        ];
        let mut entry = build(CQE_SIZE, &common);
        match completion.error {
            Some(syndrome) => CQE_SYNDROME.set(&mut entry, syndrome as u64),
            None => fill(
                &mut entry,
                &[
                    (CQE_SOURCE_QP, completion.source_qp),
                    (CQE_SERVICE_LEVEL, completion.service_level),
                    (CQE_HAS_GRH, completion.header.is_some().into()),
                    (CQE_SOURCE_LID, completion.source_lid),
                    (CQE_IMMEDIATE, completion.immediate),
                    (CQE_LENGTH, completion.length),
                    (CQE_IS_SEND, completion.is_send.into()),
                ],
            ),
        }
        entry
    }
}
